"""What every experiment shares: its command line, its tables and its figures."""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import bayesbandits as bb
from bayesbandits import step

UCI_SETS = ("mushroom", "shuttle", "adult", "magic", "letter")
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
HORIZON_PLANNERS = ("Lookahead", "Gittins", "DeepValueIteration", "ValueIteration")
PLANNERS = ("SoftLookahead", "Thompson", "UCB", "EpsilonGreedy", "InformationDirected", *HORIZON_PLANNERS)


def parser(description: str | None, data: bool = False) -> argparse.ArgumentParser:
    """A parser with `--quick`, `--out` and `--seed`, and `--data` for an experiment on public data sets."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a few short runs, to check that the script works")
    parser.add_argument("--out", type=Path, default=Path("output"), help="the folder for tables and figures")
    parser.add_argument("--seed", type=int, default=0)
    if data:
        parser.add_argument("--data", type=Path, help="the folder that holds the data sets, such as uci/adult.csv.gz")
    return parser


def number(value: float) -> str:
    """Three significant digits, or the whole number from 100 up."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def estimate(samples: Any) -> str:
    """The mean and its standard error, such as `4,333 ± 52`, rounded to the error's precision."""
    samples = np.ravel(samples)
    if samples.size < 2:
        return number(samples[0])
    mean, error = samples.mean(), samples.std(ddof=1) / np.sqrt(samples.size)
    digits = 0 if error >= 2 or error == 0 else 1 if error >= 0.2 else 2
    return f"{mean:,.{digits}f} ± {error:,.{digits}f}"


def final_regrets(result: xr.Dataset) -> dict[Any, str]:
    """Each planner's regret after the last round of `bb.simulate`, as an `estimate`."""
    return dict(zip(result.planner.values, map(estimate, result.regret.values[..., -1]), strict=True))


def write_table(out: Path, name: str, header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    """Print a Markdown table and save it as `out/name.md`. Returns its text."""
    lines = [header, ["---"] * len(header), *rows]
    text = "".join(
        "| " + " | ".join(number(cell) if isinstance(cell, float) else str(cell) for cell in line) + " |\n"
        for line in lines
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.md").write_text(text, encoding="utf-8")
    print(text, flush=True)
    return text


def panels(count: int = 1) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes in a row. It needs no screen."""
    figure = Figure(figsize=(5.5 * count, 4), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def save_figure(out: Path, name: str, figure: Figure) -> Path:
    """Save a figure as `out/name.png`."""
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := out / f"{name}.png", dpi=130)
    print(f"Wrote {path}", flush=True)
    return path


def read_uci(data: Path, name: str) -> tuple[pd.DataFrame, pd.Series]:
    """The features and the labels in `data/uci/name.csv.gz`, whose column `label` is the class."""
    path = data / "uci" / f"{name}.csv.gz"
    if not path.is_file():
        raise SystemExit(f"{path} does not exist; pass the folder that holds uci/ as --data")
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    return table.drop(columns="label"), table["label"]


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a module's function in a new interpreter, which has compiled nothing and holds no memory yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_bytes() -> int:
    """The most memory that this process has held."""
    import resource  # not on Windows, where the other experiments still run

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT


def planner_for(name: str, env: Any, horizon: int | None) -> bb.Planner:
    """One of `PLANNERS` at its defaults, told the horizon and the chain of contexts if it can use them."""
    settings = {"horizon": horizon} if name in HORIZON_PLANNERS else {}
    if name == "ValueIteration" and hasattr(env, "transition"):
        settings |= {"contexts": env.contexts, "transition": env.transition}
    return getattr(bb, name)(**settings)


def refusal(model: Any, planner: bb.Planner) -> str | None:
    """Why the planner cannot plan on this model, or None once its plan is solved."""
    try:
        step.plan_for(planner.for_model(model), model.prior(), model.schema.width)
    except ValueError as error:
        return str(error)
    return None
