"""The true posterior of an agent's rows, by a route that does not rest on its belief being right."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.particles import ParticleBelief
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Structure, Values
from bayesbandits.diagnostics import nuts, outcomes
from bayesbandits.diagnostics.outcomes import StaticModel
from bayesbandits.diagnostics.rewards import affordable_draws, count_parameters, posterior_draws
from bayesbandits.inference.agreement import unconstrained_draws
from bayesbandits.inference.automatic import can_afford_particles
from bayesbandits.inference.evidence import Summing
from bayesbandits.inference.history import History
from bayesbandits.inference.particles import Particles
from bayesbandits.inference.pooled import Pooled
from bayesbandits.models.model import Model

MAX_PARETO_K = 0.7
_BATCHES = 4
# Importance sampling is relied on only with this many effective draws.
_ENOUGH_DRAWS = 1000
# For each chain: in most models, and in large ones.
_CHAINS, _NUTS_DRAWS = 2, (1000, 500)
_MOST_FOR_PARTICLES, _MOST_DENSE = 128, 200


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
    size, count, known = count_parameters(model), affordable_draws(model), outcomes.counted_rows(history.rows)
    values, log_density = posterior_draws(model, belief, key, count * _BATCHES)
    values, k = outcomes.latent_only(model, values), np.nan
    proposed = values
    if (
        log_density is None
        and structure.is_near_normal
        and isinstance(belief.inference, Summing)
        and size <= _MOST_DENSE
    ):
        proposed, log_density = _from_one_normal(belief, structure, count * _BATCHES)
    if log_density is not None:
        log_joint = np.asarray(_log_prior(StaticModel.of(model), proposed))
        weights, k = _importance_weights(
            log_joint + outcomes.total_log_likelihood(model, proposed, rows) - np.asarray(log_density)
        )
        effective = 1 / np.sum(weights**2)
        if structure.is_near_normal and k <= MAX_PARETO_K and effective >= _ENOUGH_DRAWS:
            return Reference(proposed, weights, effective, "importance sampling"), k
    # A pooled model has one mode, which NUTS finds far sooner than particles do.
    may_have_modes = not isinstance(belief.inference, Pooled) and size <= _MOST_FOR_PARTICLES
    if isinstance(belief, ParticleBelief) or (may_have_modes and can_afford_particles(structure, known)):
        method = Particles()
        seed = int(jax.random.bits(key, dtype=np.uint32))
        fresh = method.learn(method.started(structure.unconstrained(), belief.arms, known, seed=seed), known)
        count = fresh.values_per_arm
        return Reference(method.draws(fresh, key, count).values, _even(count), count / 2, "fresh particles"), k
    if size > nuts.MAX_PARAMETERS:
        return None, k
    draws = min(count, _NUTS_DRAWS[size > 500])
    values, _ = nuts.run_nuts(model, values, rows, key, draws, _CHAINS)
    return Reference(values, _even(draws * _CHAINS), draws * _CHAINS / 2, "NUTS"), k


def pareto_smoothed(log_ratios: Float[np.ndarray, " draws"]) -> tuple[Float[np.ndarray, " draws"], float]:
    """Normalised Pareto-smoothed importance weights, and the shape k of the ratios' tail (Vehtari et al., 2024)."""
    from arviz_stats.base import array_stats  # Slow to import, and a conjugate belief never gets here.

    with np.errstate(all="ignore"):
        log_weights, k = array_stats.psislw(-log_ratios)  # It negates its input, as leave-one-out needs.
    return np.exp(log_weights), float(k)


def _from_one_normal(belief: Belief, structure: Structure, count: int) -> tuple[Values, Array]:
    """For a belief without a density: draws of the sites from a normal with its moments, and their log density."""
    points = np.asarray(unconstrained_draws(belief, 8 * count))
    noise = np.random.default_rng(0).standard_normal((count, points.shape[1]))
    values, log_jacobian = _as_sites(
        structure, points.mean(0) + noise @ np.linalg.qr((points - points.mean(0)) / np.sqrt(len(points)), "r")
    )
    return values, -log_jacobian - np.sum(noise**2, 1) / 2


@functools.partial(jax.jit, static_argnums=0)
def _as_sites(structure: Structure, points: Array) -> tuple[Values, Array]:
    return jax.vmap(lambda point: structure.sites(*structure.unconstrained().split(point)))(points)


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
