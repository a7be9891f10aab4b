"""How far an approximate belief is from the exact posterior, by Pareto-smoothed importance sampling.

Draws from the belief q get the log ratios  log p(θ) + Σ w log p(y | θ) − log q(θ).  The shape k of their upper tail
says whether reweighting can be relied on (Vehtari et al., "Pareto smoothed importance sampling", as ArviZ computes
it). A small k does not make the belief itself right, so the reweighted moments are compared with its own as well.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Values
from bayesbandits.data.records import Rows
from bayesbandits.diagnostics import outcomes
from bayesbandits.diagnostics.labelled import element_names
from bayesbandits.diagnostics.outcomes import StaticModel
from bayesbandits.diagnostics.rewards import (
    Contexts,
    affordable_draws,
    count_parameters,
    posterior_draws,
    rewards_from_sites,
    sites_and_rewards,
)
from bayesbandits.diagnostics.verdict import Finding
from bayesbandits.inference.history import History
from bayesbandits.models.model import Model

MAX_PARETO_K = 0.7
MAX_MEAN_SHIFT = 0.25  # in posterior standard deviations
MAX_SD_ERROR = 0.25
_BATCHES = 4
_MOST_ROWS_FOR_ALL_BATCHES = 4000
# k ignores the scale of the ratios, so it is noise when they are nearly equal. It is not used when the effective
# sample size is above this share of the draws.
_EVEN_WEIGHTS = 0.9
_ADVICE = "report from to_arviz(method='nuts'). More rows, tighter priors or fewer parameters bring the belief closer."


class _Gap(NamedTuple):
    """The largest difference of one kind between the belief and the reweighted draws."""

    name: str
    size: float
    beyond_limit: bool


def check_approximation(
    model: Model, belief: Belief, history: History, rows: Rows, contexts: Contexts, key: PRNGKeyArray
) -> Finding:
    """Compare the belief with the exact posterior of the same rows, in each site and each arm's expected reward."""
    if belief.inference.exact:
        return Finding("ok", "The posterior is exact.")
    if not len(rows.arm):
        return Finding("skipped", "There are no rows to check the belief against.")
    scope = ""
    if not history.complete:
        # Older rows are gone, so check a fit to those that are kept. Fewer rows are usually harder to approximate.
        window, history = history.rows, model.history()
        belief = history.learn(model.prior(), window)
        scope = f" Checked on a fit to the window of the latest {len(rows.arm):,} rows."
    count = affordable_draws(model) * (_BATCHES if len(rows.arm) <= _MOST_ROWS_FOR_ALL_BATCHES else 1)
    values, log_density = posterior_draws(model, belief, history, key, count)
    if log_density is None:
        return Finding("skipped", "This inference method gives no density for its draws, so they cannot be checked.")
    log_joint = np.asarray(_log_prior(StaticModel.of(model.given(belief)), outcomes.latent_only(model, values)))
    ratios = log_joint + outcomes.total_log_likelihood(model, values, rows) - np.asarray(log_density)
    weights, k = _importance_weights(ratios)
    if not (k <= MAX_PARETO_K or 1 / np.sum(weights**2) > _EVEN_WEIGHTS * len(weights)):
        many = " That is usual with so many parameters, even if each is close." if count_parameters(model) > 50 else ""
        finding = f"The approximation is unreliable: Pareto k is {k:.2f}, above {MAX_PARETO_K}.{many}{scope}"
        return Finding("warning", finding, _ADVICE, {"pareto_k": k})
    shift, spread = _largest_gaps(
        sites_and_rewards(model, values, rewards_from_sites(model, values, contexts)), weights
    )
    figures = {"pareto_k": k, "mean_shift": abs(shift.size)}
    if shift.beyond_limit:
        finding = f"The approximation misses the mean of {shift.name} by {abs(shift.size):.2f} sd (Pareto k {k:.2f})."
        return Finding("warning", finding + scope, _ADVICE, figures)
    if spread.beyond_limit:
        finding = f"The approximation misses the sd of {spread.name} by {spread.size:+.0%} (Pareto k {k:.2f})."
        return Finding("warning", finding + scope, _ADVICE, figures)
    tail = f"Pareto k is {k:.2f}" if k <= MAX_PARETO_K else "the importance weights are nearly equal"
    finding = f"Close to the exact posterior: {tail}, and means differ by {abs(shift.size):.2f} sd at most."
    return Finding("ok", finding + scope, "", figures)


def _importance_weights(ratios: Float[np.ndarray, " draws"]) -> tuple[Float[np.ndarray, " draws"], float]:
    finite = np.isfinite(ratios)
    if finite.mean() < 0.5:
        return np.ones(len(ratios)), np.inf
    ratios = np.where(finite, ratios - ratios[finite].max(), -np.inf)
    if ratios.min() > -1e-6:
        return np.full(len(ratios), 1 / len(ratios)), 0.0
    return pareto_smoothed(ratios)


def pareto_smoothed(log_ratios: Float[np.ndarray, " draws"]) -> tuple[Float[np.ndarray, " draws"], float]:
    """Normalised Pareto-smoothed importance weights, and the shape k of the ratios' tail."""
    from arviz_stats.base import array_stats  # Slow to import, and a conjugate belief never gets here.

    with np.errstate(all="ignore"):
        log_weights, k = array_stats.psislw(-log_ratios)  # It negates its input, as leave-one-out needs.
    return np.exp(log_weights), float(k)


def _largest_gaps(sites: xr.Dataset, weights: Float[np.ndarray, " draws"]) -> tuple[_Gap, _Gap]:
    """The worst shift of a mean, in sds, and the worst relative error of an sd. Monte Carlo error is allowed for."""
    names = np.array([name for site in sites.values() for name in element_names(site.isel(draw=0))])
    draws = np.column_stack([site.values.reshape(len(weights), -1) for site in sites.values()]).astype(float)
    varies = np.isfinite(draws).all(0) & (draws != draws[0]).any(0)
    names, draws = names[varies], draws[:, varies]
    z = draws - weights @ draws
    z /= np.sqrt(weights @ z**2)
    shift, spread = z.mean(0), z.std(0) - 1
    allowance = np.sqrt(2 * np.log(2 * len(names)))
    squared_change = (weights - 1 / len(weights)) ** 2
    shift_excess = np.abs(shift) - allowance * np.sqrt(squared_change @ z**2) / 2 - MAX_MEAN_SHIFT
    spread_excess = np.abs(spread) - allowance * np.sqrt(squared_change @ (z**2 - 1) ** 2) / 2 - MAX_SD_ERROR
    worst = np.argmax(shift_excess if shift_excess.max() > 0 else np.abs(shift)), np.argmax(spread_excess)
    return (
        _Gap(names[worst[0]], shift[worst[0]], shift_excess[worst[0]] > 0),
        _Gap(names[worst[1]], spread[worst[1]], spread_excess[worst[1]] > 0),
    )


@functools.partial(jax.jit, static_argnums=0)
def _log_prior(static: StaticModel, values: Values) -> Float[Array, " draws"]:
    return jax.vmap(static.model.log_prior)(values)
