"""The slope of the hyperparameters' log marginal, which costs the same however many there are.

By Fisher's identity, it is the mean slope of the log joint density under the belief at those hyperparameters.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.approximate import ApproximateBelief
from bayesbandits.beliefs.gaussian import Quadratic, Scalar
from bayesbandits.beliefs.normal import quadrature
from bayesbandits.beliefs.structure import Hyper, HyperEvidence
from bayesbandits.data.records import Rows
from bayesbandits.linalg import root_and_inverse, times

Nodes = Float[Array, "nodes hypers"]

_TILE = 32
# The search ends once no mean moves by this many sds, and no sd by this share.
_TOLERANCE = 0.04
_MOST_ITERATIONS, _DAMPING, _LONGEST_STEP = 40, 0.7, 1.5
# Evidence is given enough precision that its peak lies no farther off than this, so no posterior becomes improper.
_FARTHEST_PEAK = 3.0


def slope(belief: ApproximateBelief, rows: Rows | None, folded: Quadratic) -> Hyper:
    """The part of the slope that comes from the prior, these padded rows, and evidence about the centred parameters."""
    structure, gaussian = belief.structure, belief.gaussian

    def without_rows(hyper: Hyper) -> Scalar:
        prior = Quadratic.of(functools.partial(structure.log_prior, hyper), gaussian.mean)
        return gaussian.mean_of(prior.plus(folded.of_scaled(structure.scales(hyper))))

    def of_row(row: Rows) -> Hyper:
        row, play = structure.weighted_play(belief.arms, row)
        block, (points, weights) = gaussian.block(row.arm), quadrature(structure.indices, fine=False)
        here = belief.marginal(play, block)
        inverse = root_and_inverse(here.covariance)[1]

        def expected(hyper: Hyper) -> Scalar:
            # The indices at these hyperparameters, regressed on their standardised values at the belief's own.
            there = belief.replace(hyper=hyper).marginal(play, block)
            root = times(inverse, times(here.shared, there.shared) + times(here.own, there.own))
            return jax.vmap(structure.row_likelihood(hyper, row, play))(there.mean + times(root, points)) @ weights

        return jnp.where(row.weight == 0, 0, row.weight * jax.grad(expected)(belief.hyper))

    total = jax.grad(without_rows)(belief.hyper)
    if rows is None:
        return total
    tiles = jax.tree.map(lambda part: jnp.reshape(part, (len(part) // _TILE, _TILE, *part.shape[1:])), rows)
    end = jnp.max(jnp.where(tiles.weight.any(1), jnp.arange(len(tiles.arm)) + 1, 0))
    return jax.lax.fori_loop(0, end, lambda at, total: total + jax.vmap(of_row)(tiles.take(at)).sum(0), total)


def fitted(
    slope: Callable[[Hyper], Hyper], earlier: Nodes, noise: Nodes, count: Array, frozen: Bool[Array, ""]
) -> tuple[Hyper, Hyper]:
    """The means and sds of independent normals, fitted to the marginal of many hyperparameters.

    The fit is variational: it ends where the slope averages zero over the nodes, and falls across them as a normal's.
    The nodes are the first `count` of these standard normal draws.
    """

    def step(state: tuple[Hyper, Hyper, Array, Array]) -> tuple[Hyper, Hyper, Array, Array]:
        mean, sd, _, number = state
        points = mean + sd * noise
        slopes = jax.lax.fori_loop(0, count, lambda at, found: found.at[at].set(slope(points[at])), 0 * points)
        level, curvature = _line(points, (jnp.arange(len(points)) < count) / count, slopes)
        growth = jnp.clip(curvature * sd**2, 0.25, 100)
        sd *= growth ** (-_DAMPING / 2)
        move = jnp.clip(level * sd**2 / jnp.maximum(growth, 1) ** (1 - _DAMPING), -_LONGEST_STEP, _LONGEST_STEP)
        change = jnp.maximum(jnp.abs(move / sd), jnp.abs(jnp.log(growth)) / 2).max()
        return mean + _DAMPING * move, sd, change, number + 1

    def unfinished(state: tuple[Hyper, Hyper, Array, Array]) -> Array:
        return ~frozen & (state[2] > _TOLERANCE) & (state[3] < _MOST_ITERATIONS)

    sd = earlier.std(0) if len(earlier) > 1 else jnp.full(earlier.shape[1], 0.3)
    return jax.lax.while_loop(unfinished, step, (earlier.mean(0), sd, jnp.full((), jnp.inf), jnp.zeros((), int)))[:2]


def with_more(evidence: HyperEvidence, points: Nodes, weights: Array, slopes: Nodes) -> HyperEvidence:
    """The evidence, plus a log likelihood that has these slopes at these weighted points."""
    mean, (level, curvature) = weights @ points, _line(points, weights, slopes)
    # Where the points coincide, the squared slope estimates the curvature.
    curvature = jnp.where(jnp.ptp(points, 0) > 0, curvature, level**2)
    level += jax.grad(evidence.at)(mean)
    precision = jnp.maximum(evidence.precision + curvature, jnp.abs(level) / _FARTHEST_PEAK)
    return HyperEvidence(level + precision * mean, precision)


def _line(points: Nodes, weights: Array, slopes: Nodes) -> tuple[Hyper, Hyper]:
    """For each hyperparameter, its mean slope and how fast that falls, by least squares. Failed fits are left out."""
    is_good = jnp.isfinite(slopes).all(1)
    weights, slopes = weights * is_good / (weights @ is_good), jnp.where(is_good[:, None], slopes, 0)
    away = points - weights @ points
    return weights @ slopes, -weights @ (away * slopes) / (weights @ away**2)
