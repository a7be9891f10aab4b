"""The true posterior of an agent's rows, by a route that does not rest on its belief being right."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Values
from bayesbandits.diagnostics import nuts, outcomes
from bayesbandits.diagnostics.outcomes import StaticModel
from bayesbandits.diagnostics.rewards import affordable_draws, count_parameters, posterior_draws
from bayesbandits.inference.automatic import MOST_PARAMETERS
from bayesbandits.inference.history import History
from bayesbandits.inference.particles import Particles
from bayesbandits.models.model import Model

MAX_PARETO_K = 0.7
_BATCHES = 4
# Importance sampling is relied on only with this many effective draws.
_ENOUGH_DRAWS = 1000
_CHAINS = 2


class Reference(NamedTuple):
    """Weighted draws of the latent sites."""

    values: Values
    weights: Float[np.ndarray, " draws"]
    effective: float  # the number of independent draws that they are worth, roughly
    method: str


def find_reference(model: Model, belief: Belief, history: History, key: PRNGKeyArray) -> tuple[Reference | None, float]:
    """The posterior of a complete history, or None if the model is too large; and the Pareto k of the belief, or NaN.

    A small model gets fresh particles, which start from the prior and so find every mode. A large one gets NUTS.
    Importance sampling from the belief is quicker, and comes first where there can be only one mode.
    """
    structure, rows = model.density.structure, outcomes.weighted_rows(model, history.rows)
    values, log_density = posterior_draws(model, belief, history, key, affordable_draws(model) * _BATCHES)
    values, k = outcomes.latent_only(model, values), np.nan
    if log_density is not None:
        log_joint = np.asarray(_log_prior(StaticModel.of(model), values))
        weights, k = _importance_weights(log_joint + outcomes.total_log_likelihood(model, values, rows) - log_density)
        effective = 1 / np.sum(weights**2)
        if structure.is_glm and structure.normal_prior and k <= MAX_PARETO_K and effective >= _ENOUGH_DRAWS:
            return Reference(values, weights, effective, "importance sampling"), k
    if count_parameters(model) <= MOST_PARAMETERS:
        method, known = Particles(), outcomes.counted_rows(history.rows)
        seed = int(jax.random.bits(key, dtype=np.uint32))
        fresh = method.learn(method.started(structure.unconstrained(), belief.arms, known, seed=seed), known)
        count = fresh.values_per_arm
        return Reference(method.draws(fresh, key, count, None).values, _even(count), count / 2, "fresh particles"), k
    if count_parameters(model) > nuts.MAX_PARAMETERS:
        return None, k
    draws = affordable_draws(model)
    values, _ = nuts.run_nuts(model, values, rows, key, draws, _CHAINS)
    return Reference(values, _even(draws * _CHAINS), draws * _CHAINS / 2, "NUTS"), k


def pareto_smoothed(log_ratios: Float[np.ndarray, " draws"]) -> tuple[Float[np.ndarray, " draws"], float]:
    """Normalised Pareto-smoothed importance weights, and the shape k of the ratios' tail (Vehtari et al., 2024)."""
    from arviz_stats.base import array_stats  # Slow to import, and a conjugate belief never gets here.

    with np.errstate(all="ignore"):
        log_weights, k = array_stats.psislw(-log_ratios)  # It negates its input, as leave-one-out needs.
    return np.exp(log_weights), float(k)


def _even(count: int) -> np.ndarray:
    return np.full(count, 1 / count)


def _importance_weights(ratios: Float[np.ndarray, " draws"]) -> tuple[Float[np.ndarray, " draws"], float]:
    finite = np.isfinite(ratios)
    if finite.mean() < 0.5:
        return _even(len(ratios)), np.inf
    ratios = np.where(finite, ratios - ratios[finite].max(), -np.inf)
    return (_even(len(ratios)), 0.0) if ratios.min() > -1e-6 else pareto_smoothed(ratios)


@functools.partial(jax.jit, static_argnums=0)
def _log_prior(static: StaticModel, values: Values) -> Float[Array, " draws"]:
    return jax.lax.map(static.model.log_prior, values)
