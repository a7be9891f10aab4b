"""Each of some independent arms' chance of being the best, by quadrature over the distribution of their maximum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.protocol import PerArm

# For rewards shaped (points, 1): the z for which each arm's reward is below them with chance Φ(z).
type Deviates = Callable[[Float[Array, "points 1"]], Float[Array, "points arms"]]

# The grid is refined until its points are about evenly spaced in 12 H^¼ − log(1 − H), where H is the distribution
# function of the maximum. That reaches far into both tails, where the unlikely arms have their chances.
_POINTS, _FIRST_LEVEL, _LAST_LEVEL = (16, 32, 72), 0.6, 24.0


def chances_of_best(deviates: Deviates, low: PerArm, high: PerArm, available: Bool[Array, " arms"]) -> PerArm:
    """The chances, for rewards that lie between `low` and `high` all but surely."""

    def log_below(grid: Array) -> Array:
        z = jnp.clip(deviates(grid[:, None]), -30, 30)
        tail = jax.lax.erfc(jnp.abs(z) / np.sqrt(2)) / 2
        return jnp.where(available, jnp.log(jnp.where(z < 0, tail, 1 - tail)), 0)

    # The arm that is surest to be high may be far narrower than the widest one, so each gets half of the first grid.
    surest, top = jnp.argmax(jnp.where(available, low, -jnp.inf)), jnp.max(jnp.where(available, high, -jnp.inf))
    steps = np.linspace(0, 1, _POINTS[0] // 2)
    grid = jnp.append(low[surest] + steps * (high - low)[surest], high[surest] + steps**3 * (top - high[surest]))
    for count in _POINTS[1:]:
        total = jnp.minimum(log_below(grid).sum(1), -1e-16)
        levels = jax.lax.cummax(12 * jnp.exp(total / 4) - jnp.log(-jnp.expm1(total)))
        inner = jnp.interp(np.linspace(_FIRST_LEVEL, _LAST_LEVEL, count - 2), levels, grid)
        grid = jnp.concatenate([grid[:1], inner, grid[-1:]])
    # Between two points, arms share the maximum's mass as they share the rise in its log distribution function.
    logs = log_below(grid)
    rises, masses = jnp.maximum(jnp.diff(logs, axis=0), 0), jnp.maximum(jnp.diff(jnp.exp(logs.sum(1))), 0)
    chances = (masses / jnp.maximum(rises.sum(1), 1e-300)) @ rises
    return chances / chances.sum()


def saddlepoint_deviate(deviance: Array, standard: Array, at_centre: Array) -> Array:
    """Barndorff-Nielsen's r*, which puts a Beta or Gamma distribution function within 0.005 for shapes from 1.

    Args:
        deviance: Twice the log likelihood ratio of the point.
        standard: Its distance from the mean, in standard errors.
        at_centre: The limit of r* there.
    """
    root = jnp.sign(standard) * jnp.sqrt(jnp.maximum(deviance, 0))
    correction = jnp.where(jnp.abs(standard) < 1e-3, at_centre, jnp.log(standard / root) / root)
    return root + jnp.where(jnp.isfinite(root), correction, 0)
