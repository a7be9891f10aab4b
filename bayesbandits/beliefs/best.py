"""Which arms are best, for planners that choose one and beliefs that give each its chance."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from bayesbandits.beliefs.protocol import PerArm


def best_arms(scores: PerArm, available: Bool[Array, " arms"]) -> Bool[Array, " arms"]:
    """The available arms that share the highest score, up to rounding; none if a score is NaN."""
    best = jnp.max(jnp.where(available, scores, -jnp.inf))
    return available & ((scores == best) | (scores >= best - 1e-12 * jnp.abs(best)))


def share_of_best(scores: PerArm, available: Bool[Array, " arms"]) -> PerArm:
    """Equal chances for the available arms with the highest score."""
    best = best_arms(scores, available)
    return best / jnp.sum(best, dtype=float)
