"""Figures of simulations, posteriors and policies. A function that takes `ax` draws on it, or on a new figure."""

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
import xarray as xr
from matplotlib.axes import Axes

from bayesbandits.data import checks
from bayesbandits.diagnostics.posterior_plots import (
    expected_rewards,
    plain_text,
    posterior_over_time,
    probability_best,
    pull_shares,
)
from bayesbandits.planners.value_iteration.plot import policy_map

__all__ = [
    "expected_rewards",
    "final_regret",
    "policy_map",
    "posterior_over_time",
    "probability_best",
    "pull_shares",
    "regret",
]

_MOST_POINTS = 500
_DASHES = ("-", "--", ":", "-.")


def regret(result: xr.Dataset, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Each planner's mean cumulative regret by round, with a confidence band for the mean.

    Args:
        result: What `simulate` returned.
        level: The confidence level. A single run has no interval.
        ax: The axes to draw on. By default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import bayesbandits as bb
        >>> model = bb.models.bernoulli(["red", "blue"])
        >>> result = bb.simulate(bb.envs.from_model(model), model, bb.Thompson(), rounds=20, runs=2)
        >>> bb.plot.regret(result).get_ylabel()
        'cumulative regret'
    """
    curves = _regret_of(result, level)
    count = curves.sizes["round"]
    curves = curves.isel(round=np.unique(np.linspace(0, count - 1, _MOST_POINTS).round().astype(int)))
    mean, margin = _mean_and_margin(curves.values, level)
    ax = ax or plt.subplots(layout="constrained")[1]
    rounds, lines = curves["round"].values, []
    for index in range(len(mean)):
        # The colours repeat after ten.
        lines += ax.plot(rounds, mean[index], _DASHES[index // 10 % len(_DASHES)], label=_names(curves)[index])
        band = mean[index] - margin[index], mean[index] + margin[index]
        ax.fill_between(rounds, *band, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel="round", ylabel="cumulative regret")
    ax.margins(x=0)
    ax.legend(lines, _names(curves), frameon=False)
    return ax


def final_regret(result: xr.Dataset, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Each planner's mean regret after the last round, best on top, with a confidence interval.

    Args:
        result: What `simulate` returned.
        level: The confidence level. A single run has no interval.
        ax: The axes to draw on. By default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import bayesbandits as bb
        >>> model = bb.models.bernoulli(["red", "blue"])
        >>> result = bb.simulate(bb.envs.from_model(model), model, bb.Thompson(), rounds=20, runs=2)
        >>> bb.plot.final_regret(result).get_xlabel()
        'regret after 20 rounds'
    """
    curves = _regret_of(result, level)
    mean, margin = _mean_and_margin(curves.values[..., -1], level)
    order = np.argsort(-mean, kind="stable")
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.barh(range(len(order)), mean[order], xerr=margin[order], color=[f"C{index}" for index in order], capsize=3)
    for row, index in enumerate(order):
        text = f"{mean[index]:,.0f}" if mean[index] >= 100 else f"{mean[index]:.3g}"
        ax.annotate(text, (mean[index] + margin[index], row), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(order)), [_names(curves)[index] for index in order])
    ax.set_xlabel(f"regret after {curves['round'].values[-1]:,} rounds")
    ax.margins(x=0.18)
    return ax


def _regret_of(result: object, level: float) -> xr.DataArray:
    """The regret over (planner, run, round), even if one planner or one run was selected."""
    checks.open_probability(level, "level")
    curves = result.get("regret") if isinstance(result, xr.Dataset) else result
    if not isinstance(curves, xr.DataArray) or "round" not in curves.dims or "planner" not in curves.coords:
        raise ValueError("there is no regret by planner and round here; pass the result of bb.simulate")
    missing = [dim for dim in ("planner", "run") if dim not in curves.dims]
    return curves.expand_dims(missing).transpose("planner", "run", "round")


def _names(curves: xr.DataArray) -> list[str]:
    return [plain_text(name) for name in curves.planner.values]


def _mean_and_margin(regrets: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean over runs, which are on the second axis, and half the width of Student's interval."""
    mean, runs = regrets.mean(1), regrets.shape[1]
    if runs < 2:
        return mean, np.zeros_like(mean)
    return mean, scipy.stats.t.ppf((1 + level) / 2, runs - 1) * regrets.std(1, ddof=1) / np.sqrt(runs)
