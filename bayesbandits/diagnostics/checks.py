"""`diagnose`: checks of the approximate posterior, of the model's fit, and of each arm's exploration."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
import numpy as np
import xarray as xr
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from bayesbandits.beliefs.protocol import Belief, Moments
from bayesbandits.data import cells
from bayesbandits.data.records import Rows
from bayesbandits.diagnostics import fit, outcomes, rewards
from bayesbandits.diagnostics.approximation import check_approximation
from bayesbandits.diagnostics.labelled import arm_coordinate
from bayesbandits.diagnostics.verdict import Diagnosis, Finding
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model
from bayesbandits.numerics import in_float64, make_key

_FIGURES = ("pareto_k", "mean_shift", "sd_error", "chance_error", "coverage", "dispersion")
_FEW_PULLS = 10
_WORTH_A_LOOK = 0.05  # warn if the best arm is among the little-explored ones with this probability


@runtime_checkable
class Forecaster(Protocol):
    """A belief that keeps what it forecast for each row, as a neural one does."""

    def forecasts(self) -> tuple[Rows, Moments]: ...


@in_float64
def diagnose(model: BaseModel, belief: Belief, history: History, *, seed: int = 0) -> Diagnosis:
    """Check the belief against the exact posterior, the model against the outcomes, and the arms' exploration.

    The result is an `xarray.Dataset` that prints as a verdict, with what to do next. A model without NumPyro sites,
    such as a neural one, is checked for calibration and exploration. On a terminal it shows its progress.
    """
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)
    ) as bar:
        task = bar.add_task("Drawing from the belief", total=None)
        return _diagnosed(model, belief, history, seed, lambda stage: bar.update(task, description=stage))


def _diagnosed(model: BaseModel, belief: Belief, history: History, seed: int, show: Callable[[str], None]) -> Diagnosis:
    ratio_key, draw_key, copy_key = jax.random.split(make_key(seed), 3)
    rows = outcomes.weighted_rows(model, history.rows)
    sample = outcomes.single_rows(rows, fit.MAX_ROWS)[0]
    enough = len(sample.arm) >= fit.MIN_ROWS
    too_few = Finding("skipped", f"This needs {fit.MIN_ROWS} rows, and there are {len(sample.arm)}.")
    has_contexts = len(rows.arm) > 0 or not model.schema.width
    contexts = rewards.contexts_or_recent(model, None, rows) if has_contexts else np.zeros((1, model.schema.width))
    drawn, draws = rewards.values_and_rewards(model, belief, draw_key, contexts)
    if isinstance(model, Model):
        show("Comparing the belief with the true posterior")
        approximation, truer = check_approximation(model, belief, history, contexts, ratio_key)
        show("Comparing the model with the outcomes")
        # Under a poor belief the model would be blamed for the approximation's faults.
        values = jax.tree.map(lambda draws: np.asarray(draws)[: fit.DRAWS], truer or drawn)
        findings = {"approximation": approximation}
        unchecked = {"calibration": too_few, "dispersion": too_few}
        findings |= fit.check_model(model, values, sample, copy_key) if enough else unchecked
    else:
        findings = {"calibration": too_few}
        if not isinstance(belief, Forecaster):
            findings["calibration"] = Finding("skipped", "This belief keeps no forecasts to check.")
        elif enough:
            findings["calibration"] = fit.check_forecasts(model, *belief.forecasts())
    findings["exploration"] = _check_exploration(model, rows, rewards.chance_of_best(draws), history.complete)
    diagnosis = Diagnosis.of(findings, dict.fromkeys(_FIGURES, np.nan))
    diagnosis.attrs |= {"rows_learned": history.count, "rows_used": len(rows.arm)}
    return diagnosis


def _check_exploration(model: BaseModel, rows: Rows, chance: np.ndarray, complete: bool) -> Finding:
    """An arm with few rows is a problem if it has none, or if it may well be best."""
    labels, pulls = arm_coordinate(model), rewards.count_pulls(model, rows)
    share = pulls / max(outcomes.observations(rows), 1)
    few = (pulls < _FEW_PULLS) | (share < 0.1 / len(labels))
    promising = few & (chance > np.maximum(share, 0.1 / len(labels)))
    untried = (pulls == 0) & complete
    per_arm = {"pulls": pulls, "probability_best": chance, "hardly_explored": few}
    figures = {name: xr.DataArray(figure, {"arm": labels}) for name, figure in per_arm.items()}
    rows_meant = "rows" if complete else "rows in the window"

    def named(which: np.ndarray) -> str:
        likeliest_first = np.flatnonzero(which)[np.argsort(-chance[which], kind="stable")]
        low, high = pulls[which].min(), pulls[which].max()
        counts = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        noun = "arms" if which.sum() > 1 else "arm"
        return f"{noun} {cells.listed(labels[likeliest_first].tolist(), 6)} ({rows_meant}: {counts})"

    if chance[promising].sum() >= _WORTH_A_LOOK:
        finding = f"Hardly explored, yet best with probability {chance[promising].sum():.2g}: {named(promising)}."
        advice = "keep them on offer under a planner that explores, such as the default, and do not name a winner yet."
        return Finding("warning", finding, advice, figures)
    if untried.any():
        finding = f"Unexplored, and ruled out only by the prior and the other arms: {named(untried)}."
        return Finding("warning", finding, "play them a few times, to test the model where it extrapolates.", figures)
    if few.any():
        return Finding("ok", f"Seldom played, and unlikely to be best: {named(few)}.", "", figures)
    return Finding("ok", f"Every arm has {pulls.min():,} or more {rows_meant}.", "", figures)
