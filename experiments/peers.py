"""Time bayesbandits beside its peers, on the same data and the same cores.

The first call installs the peers from PyPI into an environment of their own, `OUT/peers-env`; contextualbandits
needs a C compiler. Each side of each row then runs in a fresh process, one at a time.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bayesbandits.envs import pricing
from experiments import common, peers_ours
from experiments.peers_harness import Timing

PEERS = (
    "bayesianbandits==1.5.0",
    "contextualbandits==0.3.30",
    "mabwiser==2.7.4",
    "river==0.28.0",
    "vowpalwabbit==9.11.9",
)

Players = dict[str, tuple[str, dict[str, Any]]]  # by label: a function of that side's module, and its settings


class Row(NamedTuple):
    """One kind of work. Ratios are against the first of the rivals."""

    task: str
    rounds: int
    runs: int
    ours: Players
    rivals: Players
    # Their task, where no peer can state our model. Only the times are then comparable.
    rivals_task: str | None = None


def rows(seed: int, quick: bool) -> dict[str, Row]:
    """The benchmark's rows, by the name that `--only` takes."""
    prior = {"prices": pricing.PRICES, "prior_mean": list(pricing.PRIOR_MEAN), "prior_sd": list(pricing.PRIOR_SD)}
    on_logistic = {"bayesianbandits": ("bayesianbandits_glm", {}), "NumPy floor": ("numpy_glm", {})}
    on_pricing = {label: (name, {"pricing": prior}) for label, (name, _) in on_logistic.items()}
    learned = {"learned": 2000}

    def live(*planners: str) -> Players:
        return {planner: ("live", {"planner": planner}) for planner in planners}

    def simulated(runs: int, *planners: str) -> Players:
        settings = {"runs": 4 if quick else runs, "seed": seed}
        return {planner: ("simulated", {"planner": planner, **settings}) for planner in planners}

    def vowpal(options: str, best: float = 0.0) -> tuple[str, dict[str, Any]]:
        return "vowpal_wabbit", {"options": options, "best": best}

    def batch(work: str, *libraries: str, **settings: Any) -> Players:
        names = {"mabwiser": "MABWiser", "numpy": "NumPy floor"}
        return {names.get(each, each): (work, {"library": each, **settings}) for each in libraries}

    def many(planner: str) -> Row:
        rivals = batch("choose_many", "contextualbandits", "mabwiser", "numpy", thompson=planner != "UCB", **learned)
        return Row("wide", 200_000, 2, {planner: ("choose_many", {"planner": planner, **learned})}, rivals)

    on_linear = {
        "river": ("river", {}),
        "Vowpal Wabbit, SquareCB": vowpal("--cb_explore_adf --squarecb --gamma_scale 1000 -q xa -l 2"),
        "Vowpal Wabbit, ε-greedy": vowpal("--cb_explore 4 --epsilon 0.05"),
        "MABWiser": ("mabwiser", {}),
        "bayesianbandits": ("bayesianbandits_linear", {}),
        "NumPy floor": ("numpy_linear", {}),
    }
    square_cb = {"Vowpal Wabbit, SquareCB": vowpal("--cb_explore_adf --squarecb --gamma_scale 100", best=1.0)}
    planning = ("Lookahead", "Gittins", "InformationDirected", "DeepValueIteration")
    return {
        "live-linear": Row("linear", 2000, 5, live("UCB", "Thompson"), on_linear),
        "live-logistic": Row("logistic", 5000, 3, live("UCB", "Thompson"), square_cb | on_logistic),
        "live-particles": Row("ladder", 2000, 5, live("Thompson"), on_logistic, "logistic"),
        "live-planning-pricing": Row("pricing", 500, 10, live("ValueIteration", "Lookahead"), on_pricing),
        "live-planning-logistic": Row("logistic", 5000, 2, live(*planning), on_logistic),
        "simulate": Row("logistic", 5000, 2, simulated(200, "Thompson"), on_logistic),
        "simulate-planning": Row("pricing", 500, 10, simulated(2500, "ValueIteration", "Lookahead"), on_pricing),
        "simulate-deep": Row("logistic", 5000, 2, simulated(50, "DeepValueIteration"), on_logistic),
        "update": Row(
            "wide", 200_000, 3, {"UCB": ("update", {})}, batch("update", "mabwiser", "contextualbandits", "numpy")
        ),
        "choose-many-ucb": many("UCB"),
        "choose-many-thompson": many("Thompson"),
    }


def install_peers(folder: Path) -> Path:
    """The Python of the peers' environment, which is made if it is absent or holds other versions."""
    python, stamp = folder / "bin" / "python", folder / "peers.txt"
    if not stamp.is_file() or stamp.read_text().split() != list(PEERS):
        print(f"Installing the peers into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
        stamp.write_text("\n".join(PEERS))
    return python.absolute()


def save_traffic(task: str, rounds: int, runs: int, seed: int, folder: Path) -> None:
    np.savez(folder / "traffic.npz", **peers_ours.drawn_traffic(peers_ours.env_of(task), rounds, runs, seed))


def time_side(python: Path | str, module: str, task: str, players: Players, folder: Path) -> dict[str, Timing]:
    """Time one side's players in a fresh process, on the traffic in `folder`."""
    order = {"module": f"experiments.{module}", "task": task, "players": list(players.values())}
    (folder / "order.json").write_text(json.dumps(order))
    subprocess.run([python, "-m", "experiments.peers_harness", folder], cwd=Path(__file__).parents[1], check=True)
    return dict(zip(players, map(Timing._make, json.loads((folder / "timings.json").read_text())), strict=True))


def table_lines(name: str, ours: dict[str, Timing], rivals: dict[str, Timing]) -> list[list[Any]]:
    """A line for each player. End to end, the reference peer is charged for as much work as the player did."""
    (label, reference), lines = next(iter(rivals.items())), []
    for player, timing in ({f"**{planner}**": timing for planner, timing in ours.items()} | rivals).items():
        whole = (reference.once + reference.steady * timing.units) / (timing.once + timing.steady * timing.units)
        ratios = [f"{common.number(ratio)}×" for ratio in (reference.steady / timing.steady, whole)]
        regret = f"{common.estimate(timing.regrets)} ({len(timing.regrets):,})"
        title = "" if lines else f"`{name}`, against {label}"
        lines.append([title, player, timing.steady * 1e6, ratios[0], f"{timing.once:.1f}", ratios[1], regret])
    return lines


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", action="extend", choices=list(rows(0, True)), help="the rows to time")
    parser.add_argument("--env", type=Path, help="the folder of the peers' environment")
    parser.add_argument("--cores", type=int, help="hold both sides to this many cores (Linux)")
    args = parser.parse_args(argv)
    python = install_peers(args.env or args.out / "peers-env")
    if args.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    if not args.quick:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # so that compile times are a first user's

    lines, rivals = [], {}
    for name, row in rows(args.seed, args.quick).items():
        if args.only and name not in args.only:
            continue
        print(f"Timing {name}", file=sys.stderr)
        size = (row.rounds // 10, 2) if args.quick else (row.rounds, row.runs)
        with tempfile.TemporaryDirectory() as folder:
            save_traffic(row.task, *size, args.seed, Path(folder))
            ours = time_side(sys.executable, "peers_ours", row.task, row.ours, Path(folder))
            same = (task := row.rivals_task or row.task, size, repr(row.rivals))  # some rows differ only on our side
            if same not in rivals:
                if task != row.task:
                    save_traffic(task, *size, args.seed, Path(folder))
                rivals[same] = time_side(python, "peers_rivals", task, row.rivals, Path(folder))
        for line in table_lines(name, ours, rivals[same]):
            print(f"  {line[1]}: {line[2]:.3g} µs, {line[3]}", file=sys.stderr)
            lines.append(line)
    header = ["work", "player", "µs each", "speed", "one-off s", "end to end", "regret (runs)"]
    common.write_table(args.out, "peers", header, lines)


if __name__ == "__main__":
    main()
