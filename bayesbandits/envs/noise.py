"""Outcomes drawn by inverse transform sampling: cheap under `vmap`, with common random numbers for all planners."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

_LARGEST_SUMMED_RATE = 200.0
_TERMS_PER_PASS = 16


def bernoulli(key: PRNGKeyArray, chance: Array | float) -> Array:
    """1 with the given chance, and otherwise 0."""
    return (jax.random.uniform(key) < chance).astype(float)


def poisson(key: PRNGKeyArray, rate: Array) -> Array:
    """A Poisson count."""
    return poisson_quantile(jax.random.uniform(key, minval=1e-14, maxval=1 - 1e-12), rate)


def poisson_quantile(level: Array, rate: Array) -> Array:
    """The least count whose cumulative probability reaches `level`.

    Small rates sum the probabilities. Large ones use the Cornish-Fisher expansion of the quantile, which from a
    rate of 200 is off by one count in under one draw of 1,000.
    """
    summed = rate <= _LARGEST_SUMMED_RATE
    small = jnp.where(summed, rate, 0.0)

    def add_terms(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mass, total = state
        for _ in range(_TERMS_PER_PASS):
            short = total < level
            mass = mass * small / (count + 1)
            count, total = count + short, total + mass
        return count, mass, total

    none = jnp.exp(-small)
    count, _, _ = jax.lax.while_loop(lambda state: state[2] < level, add_terms, (jnp.zeros_like(none), none, none))
    z, sd = jax.scipy.special.ndtri(level), jnp.sqrt(rate)
    return jnp.where(summed, count, jnp.floor(rate + sd * z + (2 + z**2) / 6 - (2 * z + z**3) / (72 * sd)))
