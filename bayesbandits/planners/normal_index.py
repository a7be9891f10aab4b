"""The Gittins index of a normal arm: the highest price per pull at which a pull is still worth making.

With its mean m above the price, as precise as n pulls would make it, and h rounds left, a pull is worth

    C(m, n, h) = m + γ E max{0, C(m', n + 1, h - 1)},

and the index is the price that makes C zero. Under a discount, h = 1 / (1 - γ) is constant.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array

from bayesbandits.beliefs.protocol import PerArm, Scores
from bayesbandits.planners.backup import Numbers, backup

# Stopping only between blocks of pulls moves a Brownian boundary by -ζ(1/2) / √(2π) of a block's sd.
_OVERSHOOT = 0.5826
_POINTS, _DEPTH = 20, 9.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)
_TAIL = 5.5
_SPENT = 1e-6  # stands for no later rounds at all
# The table's axes: log((h - 1) / (n + 1)), and 1 / √min(n + 1, h - 1), in which the index is nearly linear.
_REACH, _GRAIN = np.linspace(-4, 14, 37), np.linspace(0, 1, 9)


def bonus(seen: Numbers | float, rounds: Numbers | float, discounted: bool) -> Array:
    """How many sds the index lies above the mean, read from a table that is solved once and is good to about 1%."""
    later = jnp.maximum(rounds - 1, 1e-300)
    reach = (jnp.log(later / (seen + 1)) - _REACH[0]) / (_REACH[1] - _REACH[0])
    grain = jnp.minimum(seen + 1, later) ** -0.5 / _GRAIN[1]
    where = [jnp.clip(reach, 0, _REACH.size - 1), jnp.minimum(grain, _GRAIN.size - 1)]
    return map_coordinates(_table(discounted), where, 1, "nearest") * jnp.sqrt(later / (later + seen))


def pulls_seen(scores: Scores) -> PerArm:
    """n: the number of pulls that would make each score as precise as it is."""
    return jnp.clip(jnp.nan_to_num(scores.noise / scores.sd**2, nan=jnp.inf), 1e-12, 1e30)


def solve_bonus(seen: Numbers | float, rounds: Numbers | float, discounted: bool, steps: int = 600) -> np.ndarray:
    """The same as `bonus`, by backward induction: to four digits with the default number of `steps`.

    A step is one pull, or a block of them once a single pull gives almost no information.
    """
    seen, later = (np.ravel(part)[:, None].astype(float) for part in np.broadcast_arrays(seen, np.asarray(rounds) - 1))
    stages: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    for share in np.exp(3 * np.arange(steps) / steps) / steps:
        if stages and np.all(later <= _SPENT):
            break
        later = np.maximum(later, _SPENT)
        pulls = np.maximum(share * seen * later / (seen + later), 1 if discounted else np.minimum(later, 1))
        stages.append((seen, later, pulls))
        seen, later = seen + pulls, later if discounted else later - pulls

    curve = _Curve(np.zeros_like(seen), np.ones_like(seen), (later + 1) * np.linspace(0, 1, _POINTS) ** 2)
    for seen, later, pulls in reversed(stages):
        discount = (later / (later + 1)) ** pulls if discounted else np.ones_like(pulls)
        paid = (later + 1) * (1 - discount) if discounted else pulls
        earlier = curve.earlier(paid, discount, _moved(seen, pulls), _DEPTH * _moved(seen, later))
        curve = _Curve._make(np.where(later > _SPENT, new, old) for new, old in zip(earlier, curve, strict=True))
    overshoot = _OVERSHOOT * np.maximum(_moved(seen, pulls) - _moved(seen, np.ones(1)), 0)
    return ((overshoot - curve.boundary) * np.sqrt(seen))[:, 0]


class _Curve(NamedTuple):
    """C on m = boundary + width t², for evenly spaced t in [0, 1]: a row for each problem, in units of the noise."""

    boundary: np.ndarray
    width: np.ndarray
    values: np.ndarray

    def at(self, mean: np.ndarray) -> np.ndarray:
        """Cubic interpolation in t, and a straight line past the last point."""
        depth = np.maximum(mean.reshape(len(mean), -1) - self.boundary, 0) / self.width
        where = np.sqrt(np.minimum(depth, 1)) * (_POINTS - 1)
        start = np.clip(where.astype(int) - 1, 0, _POINTS - 4)
        t, index = where - start, start + _POINTS * np.arange(len(mean))[:, None]
        steps = [np.pad(np.diff(self.values, order), [(0, 0), (0, order)]).take(index) for order in range(4)]
        inside = steps[0] + t * (steps[1] + (t - 1) / 2 * (steps[2] + (t - 2) / 3 * steps[3]))
        slope = np.diff(self.values[:, -2:]) / (1 - ((_POINTS - 2) / (_POINTS - 1)) ** 2)
        return (inside + slope * np.maximum(depth - 1, 0)).reshape(mean.shape)

    def earlier(self, paid: np.ndarray, discount: np.ndarray, moved: np.ndarray, width: np.ndarray) -> _Curve:
        """The curve one step earlier, where the step pays `paid` times the mean and moves it with sd `moved`."""

        def worth(mean: np.ndarray) -> np.ndarray:
            # The nodes cover only the means at which play goes on, so the integrand is smooth.
            low = np.clip((self.boundary - mean) / moved, -_TAIL, _TAIL)[..., None]
            draws = low + (_TAIL - low) * (_NODES + 1) / 2
            weights = _WEIGHTS * (_TAIL - low) / 2 * np.exp(-(draws**2) / 2) / np.sqrt(2 * np.pi)
            return backup(paid * mean, (mean[..., None] + moved[..., None] * draws, weights), self.at, discount)

        # C is convex and rising, so secant steps from above cannot overshoot.
        above = np.minimum(self.boundary, 0) + moved * np.array([2.0, 1.0])
        (last, boundary), (before, now) = above.T[..., None], worth(above).T[..., None]
        for _ in range(24):
            step = np.divide(now * (boundary - last), now - before, np.zeros_like(now), where=now != before)
            last, before, boundary = boundary, now, boundary - step
            if np.all(np.abs(step) <= 1e-4 * moved):
                break
            now = worth(boundary)
        return _Curve(boundary, width, worth(boundary + width * np.linspace(0, 1, _POINTS) ** 2))


def _moved(seen: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    """The sd of the change in the mean after this many pulls."""
    return np.sqrt(pulls / (seen + pulls) / seen)


@functools.cache
def _table(discounted: bool) -> np.ndarray:
    """The bonus in units of the sd by which all remaining rounds could move the mean."""
    ratio, smaller = np.exp(_REACH)[:, None], np.maximum(_GRAIN, 0.01) ** -2
    seen = np.maximum(smaller / np.minimum(ratio, 1) - 1, 1e-9)
    later = smaller * np.maximum(ratio, 1)
    return solve_bonus(seen, later + 1, discounted, steps=24).reshape(seen.shape) * np.sqrt((later + seen) / later)
