"""Hyperparameters, fitted and drawn from their marginal posterior, with the other parameters integrated out.

The marginal is Laplace's: log p(h | y) = max over θ of log p(h, θ, y) - log det(precision) / 2, as in INLA (Rue,
Martino and Chopin, 2009). Without the determinant, the best spread between arms would be zero.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayesbandits.beliefs.gaussian import Gaussian, Scalar
from bayesbandits.beliefs.structure import Hyper
from bayesbandits.inference.newton import Probe, maximise
from bayesbandits.linalg import eigen


class Fit(NamedTuple):
    """The Laplace approximation at fixed hyperparameters."""

    gaussian: Gaussian
    log_det: Scalar  # of the covariance's root
    log_marginal: Scalar
    seen: Scalar


Root = Float[Array, "hypers hypers"]
# Fits the parameters at given hyperparameters, starting from an earlier fit.
Fitter = Callable[[Hyper, Fit], Fit]

_DIFFERENCE = 0.1  # in standard deviations
_LONGEST_STEP = 2.0
# Where the marginal is measured along each axis, outward from the mode. Spreads have a long tail toward zero.
_OUTWARD = np.array([0.75, 1.5, 2.5, 4.0, 6.5, 10.0])


def optimise(fit: Fitter, start: Hyper, root: Root, earlier: Fit, frozen: Array) -> tuple[Hyper, Root, Fit]:
    """The marginal's mode, a root of its covariance, and the fit there: Newton's method on finite differences."""
    count = start.size
    first, second = np.array(list(itertools.combinations(range(count), 2)), int).reshape(-1, 2).T
    axes = np.eye(count)
    stencil = _DIFFERENCE * np.vstack([np.zeros(count), axes, -axes, axes[first] + axes[second]])

    def probe(hyper: Hyper, extra: tuple[Root, Fit]) -> Probe[Hyper, tuple[Root, Fit]]:
        root, earlier = extra

        def visit(central: Fit, point: tuple[Array, Array]) -> tuple[Fit, Array]:
            found = fit(hyper + root @ point[1], central)
            return jax.tree.map(lambda new, old: jnp.where(point[0] == 0, new, old), found, central), found.log_marginal

        central, values = jax.lax.scan(visit, earlier, (jnp.arange(len(stencil)), jnp.asarray(stencil)))
        up, down, both = jnp.split(values[1:] - values[0], [count, 2 * count])
        cross = jnp.zeros((count, count)).at[first, second].set(both - up[first] - up[second])
        bends, turn = eigen(-(jnp.diag(up + down) + cross + cross.T) / _DIFFERENCE**2)
        turn = turn / jnp.sqrt(jnp.maximum(jnp.abs(bends), 0.1))
        slope = jnp.where(frozen, 0, turn.T @ (up - down) / (2 * _DIFFERENCE))
        step = root @ turn @ slope
        step *= jnp.minimum(1, _LONGEST_STEP / jnp.abs(step).max())
        # The differences are trusted only once they are taken on the marginal's own scale.
        unsettled = ~frozen & (jnp.abs(jnp.log(jnp.abs(bends))).max() > 3)
        root = jnp.where(frozen, root, root @ turn)
        root /= jnp.maximum(1, jnp.abs(root).max() / 10)
        return Probe(values[0], step, slope @ slope + unsettled * (bends.min() > 0.1), (root, central))

    earlier = earlier._replace(log_marginal=jnp.full((), jnp.nan))
    hyper, found = maximise(probe, start, (root, earlier), tolerance=2e-3)
    root, central = found.extra
    return jnp.where(jnp.isfinite(found.value), hyper, jnp.nan), root, central


def quantiles(
    fit: Fitter, mode: Hyper, root: Root, central: Fit, levels: Float[np.ndarray, "points hypers"]
) -> Float[Array, "points hypers"]:
    """The hyperparameters at these levels of their distribution, from 0 to 1.

    The marginal is traced along each of its axes, which keeps its skew, and the axes are taken as independent.
    """
    root = jnp.linalg.cholesky(root @ root.T)
    knots = np.r_[-_OUTWARD[::-1], 0, _OUTWARD]
    edges = np.linspace(knots[0], knots[-1], 2001)
    middles = (edges[1:] + edges[:-1]) / 2

    def outward(direction: Hyper) -> Array:
        def visit(nearer: Fit, distance: Array) -> tuple[Fit, Array]:
            found = fit(mode + distance * direction, nearer)
            return found, found.log_marginal

        return jax.lax.scan(visit, central, jnp.asarray(np.r_[0, _OUTWARD]))[1]

    down, up = jnp.split(jax.lax.map(outward, jnp.vstack([-root.T, root.T])), 2)
    drop = up[:, :1] - jnp.hstack([down[:, :0:-1], up])

    def along(drop: Array, levels: Array) -> Array:
        # The signed root of the drop is linear for a normal, so it interpolates well.
        deviate = np.sign(knots) * jnp.sqrt(2 * jnp.clip(jnp.nan_to_num(drop, nan=1e3), 0, 1e3))
        log_mass = jax.nn.log_softmax(-(jnp.interp(middles, knots, deviate) ** 2) / 2)
        return jnp.interp(levels, jnp.append(0, jnp.cumsum(jnp.exp(log_mass))), edges)

    return mode + jax.vmap(along, (0, 1), 1)(drop, jnp.asarray(levels)) @ root.T
