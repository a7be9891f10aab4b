"""How far one belief's decisions are from another's: in each arm's expected reward, and its chance of being best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.best import share_of_best, summed_over_draws
from bayesbandits.beliefs.particles import ParticleBelief
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.numerics import in_float64, make_key, threefry_key

Table = Float[np.ndarray, "contexts arms"]

_DRAWS = 8192


class Summary(NamedTuple):
    """What decisions use of a belief, or the error in each of those."""

    mean: Table
    sd: Table
    chance: Table

    def errors(self, truth: Summary) -> Summary:
        """That of a mean in true sds, that of an sd as a share, and that of a chance."""
        with np.errstate(all="ignore"):
            # An arm whose reward is known for certain, such as a price of zero, has only rounding error.
            sd = np.maximum(truth.sd, 1e-9 * np.abs(truth.mean).max() + 1e-300)
            found = (self.mean - truth.mean) / sd, (self.sd - truth.sd) / sd, self.chance - truth.chance
        return Summary._make(np.nan_to_num(each, nan=np.inf) for each in found)


# The errors under which a Gaussian replaces particles. They include the particles' own Monte Carlo error.
_CLOSE = (0.15, 0.12, 0.04)
# Its parameters must be roughly right too, or it would fail in contexts and arms that are still to come.
_ROUGHLY = 0.35


@in_float64
def summary(belief: Belief, contexts: np.ndarray, available: np.ndarray) -> Summary:
    """`predict`, and Thompson's chances, in each context."""
    return Summary._make(
        np.array(each) for each in zip(*(_summary(belief, at, available) for at in contexts), strict=True)
    )


@in_float64
def can_replace(gaussian: Belief, particles: ParticleBelief, contexts: np.ndarray) -> bool:
    """Whether the Gaussian agrees with the particles in these contexts."""
    contexts, everyone = np.unique(contexts, axis=0), np.ones(particles.n_arms, bool)
    errors = summary(gaussian, contexts, everyone).errors(summary(particles, contexts, everyone))
    if not all(np.abs(error).max() <= limit for error, limit in zip(errors, _CLOSE, strict=True)):
        return False
    points, weights, drawn = (
        np.asarray(particles.points),
        np.asarray(particles.weights),
        np.asarray(unconstrained_draws(gaussian, 2048)),
    )
    mean = points @ weights
    sd = np.sqrt((points - mean[:, None]) ** 2 @ weights)
    return bool((np.abs([drawn.mean(0) - mean, drawn.std(0) - sd]) <= _ROUGHLY * sd).all())


@jax.jit
def _summary(belief: Belief, context: Array, available: Bool[Array, " arms"]) -> tuple[Array, Array, Array]:
    def shares(key: Array) -> Array:
        return jnp.nan_to_num(share_of_best(belief.draw(key, context), available))

    chance = belief.chances_of_best(context, available)
    if chance is None:
        chance = summed_over_draws(shares, jax.random.split(make_key(0), _DRAWS), belief.values_per_draw) / _DRAWS
    return *belief.predict(context)[0], chance


@jax.jit(static_argnums=1)
def unconstrained_draws(belief: Belief, count: int) -> Float[Array, "draws parameters"]:
    """Draws from a Gaussian belief, laid out as particles' points are."""

    def one(key: Array) -> Array:
        hyper, params, _ = belief.inference.sample(belief, key)  # type: ignore[attr-defined]
        return jnp.append(hyper, params.flat())

    return jax.vmap(one)(jax.random.split(threefry_key(make_key(0)), count))
