"""The Gittins index of a Beta-Bernoulli arm: the highest price λ per pull at which a pull is still worth making.

C(a, b, h) = a / (a + b) - λ + γ E max{0, C(a', b', h - 1)}, and the index is the λ that makes C zero.
"""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from bayesbandits.beliefs.protocol import PerArm
from bayesbandits.numerics import in_float64, pytree, static
from bayesbandits.planners import normal_index
from bayesbandits.planners.backup import BetaArm, Numbers, backup, expected_gain

_COUNTS = 24  # the table's most successes, and its most failures
_DEPTH = 160
_PRICES = np.sin(np.linspace(0, np.pi / 2, 192)) ** 2


def solve_index(a: float, b: float, rounds: float, discounted: bool) -> float:
    """The index of Beta(a, b) to five digits. `rounds` is the horizon, or 1 / (1 - discount)."""
    depth = min(math.ceil(10 * rounds if discounted else rounds - 1), 2000)

    def worth(price: float) -> float:
        *_, (_, root) = _layers(a, b, rounds, discounted, depth, np.array([price]))
        return root.item()

    return scipy.optimize.brentq(worth, 0, 1, xtol=1e-7)


@pytree
class BetaIndex:
    """A table of indices for small counts, each stored as the ratio of its bonus to an equally precise normal arm's.

    The ratio varies slowly, so it interpolates well between counts, and extrapolates to counts past the table.
    """

    ratio: Float[Array, "spans successes failures"]
    # The first axis: 1 / (1 - discount), or else the rounds left plus the counts, a sum that a pull does not change.
    spans: tuple[float, ...] = static()
    corner: tuple[float, float] = static()  # the Beta parameters at zero counts
    discounted: bool = static()

    def bonus(self, a: PerArm, b: PerArm, rounds: Array) -> PerArm:
        """How many sds each arm's index lies above its mean."""
        won, lost = (jnp.clip(shape - least, 0, _COUNTS) for shape, least in zip((a, b), self.corner, strict=True))
        span = 1 + (rounds - 1) * (won + lost + sum(self.corner)) / (a + b) + (0 if self.discounted else won + lost)
        spans = np.array(self.spans)
        where = jnp.sum(jnp.clip((span[:, None] - spans[:-1]) / np.diff(spans), 0, 1), -1)
        ratio = map_coordinates(jnp.asarray(self.ratio), [where, won, lost], 1, "nearest")
        return ratio * normal_index.bonus(a + b, rounds, self.discounted)


def table_for(a: Numbers, b: Numbers, discount: float | None) -> BetaIndex:
    """The table whose counts start from the smallest of these Beta parameters, and so usually pass through them all."""
    least = (float(np.min(shapes)) for shapes in (a, b))
    return _table(tuple(shape if shape < 1 else 1.0 for shape in least), discount)


@functools.lru_cache(8)
@in_float64
def _table(corner: tuple[float, float], discount: float | None) -> BetaIndex:
    discounted = discount is not None
    if discount is None:
        spans = np.append(np.arange(2.0, 2 * _COUNTS + 4), np.round((2 * _COUNTS + 4) * 1.5 ** np.arange(12)))
    else:
        later = max(discount / (1 - discount), 1e-6)
        spans = 1 + later / 3.0 ** np.arange(max(math.log(later, 3) + 1, 1))[::-1]
    won, lost = np.indices((_COUNTS + 1,) * 2)
    index = np.full((len(spans), *won.shape), np.nan)
    for table, span in zip(index, spans, strict=True):
        depth = _DEPTH if discounted else min(int(span) - 1, _DEPTH)
        for pulls, worth in _layers(*corner, span, discounted, depth, _PRICES):
            if pulls < depth and pulls <= 2 * _COUNTS:
                layer = won + lost == pulls
                table[layer] = _crossing(worth[:, won[layer]])

    a, b, rounds = won + corner[0], lost + corner[1], spans[:, None, None] - (0 if discounted else won + lost)
    normal = jax.jit(normal_index.bonus, static_argnums=2)(a + b + 0 * rounds, rounds, discounted)
    ratio = np.maximum(index - a / (a + b), 0) / np.sqrt(a * b / (a + b + 1)) * (a + b) / np.asarray(normal)
    for shorter in reversed(range(len(spans) - 1)):  # in the last round there is no bonus to take a ratio of
        ratio[shorter] = np.where(np.isnan(ratio[shorter]), ratio[shorter + 1], ratio[shorter])
    return BetaIndex(jnp.asarray(ratio), tuple(spans.tolist()), corner, discounted)


def _layers(
    a: float, b: float, rounds: float, discounted: bool, depth: int, prices: np.ndarray
) -> Iterator[tuple[int, Float[np.ndarray, "prices successes"]]]:
    """C after each number of pulls, from `depth` back to none."""

    def arms(pulls: int) -> BetaArm:
        return BetaArm(a + np.arange(pulls + 1), b + np.arange(pulls, -1, -1))

    # Past the last layer, the plan is one more block of pulls and then a final choice.
    mean, seen, left = np.asarray(arms(depth).mean), a + b + depth, rounds if discounted else rounds - depth
    block = (left - 1) * seen / (left + seen) / 2 + 1e-12
    margin, moved = mean - prices[:, None], np.sqrt(mean * (1 - mean) / (seen + 1) * block / (seen + block))
    worth = np.maximum(left * margin, block * margin + (left - block) * moved * expected_gain(margin / moved))
    worth = worth if left > 1 else margin
    yield depth, worth
    for pulls in reversed(range(depth)):
        here, kept = arms(pulls), np.maximum(worth, 0)
        # NumPy sums over the two outcomes far faster when they lie apart in memory.
        following = np.moveaxis(np.stack([kept[:, :-1], kept[:, 1:]]), 0, -1)
        successors = following, np.asfortranarray(here.successors()[1])
        worth = backup(here.mean - prices[:, None], successors, np.asarray, 1 - 1 / rounds if discounted else 1)
        yield pulls, worth


def _crossing(worth: Float[np.ndarray, "prices states"]) -> np.ndarray:
    """The price at which each column falls through zero."""
    below, column = np.clip((worth > 0).sum(0), 1, len(_PRICES) - 1), np.arange(worth.shape[1])
    high, low = worth[below - 1, column], worth[below, column]
    return _PRICES[below - 1] + (_PRICES[below] - _PRICES[below - 1]) * high / (high - low)
