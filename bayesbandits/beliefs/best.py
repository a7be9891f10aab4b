"""Which arms are best, for planners that choose one and beliefs that give each its chance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

PerArm = Float[Array, " arms"]

_NUMBERS_AT_ONCE = 2**23


def best_arms(scores: PerArm, available: Bool[Array, " arms"]) -> Bool[Array, " arms"]:
    """The available arms that share the highest score, up to rounding; none if a score is NaN."""
    best = jnp.max(jnp.where(available, scores, -jnp.inf))
    return available & ((scores == best) | (scores >= best - 1e-12 * jnp.abs(best)))


def share_of_best(scores: PerArm, available: Bool[Array, " arms"]) -> PerArm:
    """Equal chances for the available arms with the highest score."""
    best = best_arms(scores, available)
    return best / jnp.sum(best, dtype=float)


def summed_over_draws(shares: Callable[[PRNGKeyArray], PerArm], keys: PRNGKeyArray, values_per_draw: int) -> PerArm:
    """The sum of a function that draws this many numbers, over as many keys at a time as memory allows."""
    at_once = max(_NUMBERS_AT_ONCE // values_per_draw, 1)
    return (jax.vmap(shares)(keys) if at_once >= len(keys) else jax.lax.map(shares, keys, batch_size=at_once)).sum(0)
