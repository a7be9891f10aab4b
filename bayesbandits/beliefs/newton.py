"""Damped Newton ascent, for one row's update, for a refit, and for the hyperparameters."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayesbandits.beliefs.arrow import times


class Probe(NamedTuple):
    """What is known at one point."""

    value: Array
    step: Any  # Newton's step from there, shaped like the point
    decrement: Array  # gradient · step: about the squared distance to the maximum, in standard deviations
    extra: Any


def maximise(
    probe: Callable[[Any, Any], Probe],
    start: Any,
    extra: Any,
    tolerance: float = 1e-7,
    while_loop: Callable[..., Any] = jax.lax.while_loop,
) -> tuple[Any, Probe]:
    """Climb from `start`, shortening any step that does not gain. Returns the last good point and its probe.

    `probe(point, extra)` is given the extra of the last good probe, and at first `extra`. The value is not finite
    if not even the start was good.
    """

    def unfinished(state: tuple[Any, Probe, Array, Array]) -> Array:
        _, here, share, count = state
        return (count == 0) | ((here.decrement > tolerance) & (share > 1e-14) & (count < 300))

    def attempt(state: tuple[Any, Probe, Array, Array]) -> tuple[Any, Probe, Array, Array]:
        point, here, share, count = state
        trial = jax.tree.map(lambda x, step: x + share * step, point, here.step)
        there = probe(trial, here.extra)
        rounding = 1e-13 * jnp.abs(there.value)
        gained = jnp.isfinite(there.value + there.decrement) & (there.value + rounding >= here.value)
        point, here = jax.tree.map(lambda new, old: jnp.where(gained, new, old), (trial, there), (point, here))
        return point, here, jnp.where(gained, 1.0, share / 4), count + 1

    nothing = Probe(jnp.full((), -jnp.inf), jax.tree.map(jnp.zeros_like, start), jnp.zeros(()), extra)
    return while_loop(unfinished, attempt, (start, nothing, jnp.ones(()), jnp.zeros((), int)))[:2]


def eigen(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """A symmetric matrix's eigenvalues and eigenvectors; by Jacobi's rotations if small, as LAPACK costs a round."""
    size = len(matrix)
    if size == 1:
        return matrix[0], jnp.ones((1, 1))
    if size > 4:
        return jnp.linalg.eigh(matrix)

    def sweep(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, vectors = state
        for p, q in itertools.combinations(range(size), 2):
            off, half = matrix[p, q], (matrix[q, q] - matrix[p, p]) / 2
            denominator = half + jnp.where(half < 0, -1, 1) * jnp.sqrt(half**2 + off**2)
            tangent = jnp.where(denominator == 0, 0, off / denominator)
            cosine, (first, second) = jax.lax.rsqrt(1 + tangent**2), np.eye(size)[[p, q]]
            turn = np.outer(second, first) - np.outer(first, second)
            transposed = np.eye(size) + (cosine - 1) * np.diag(first + second) + cosine * tangent * turn
            matrix, vectors = times(transposed, times(transposed, matrix).T), times(transposed, vectors)
        return matrix, vectors

    matrix, vectors = jax.lax.fori_loop(0, 1 if size == 2 else size + 1, sweep, (matrix, jnp.eye(size)))
    return jnp.sum(matrix * np.eye(size), 1), vectors


def root_and_inverse(covariance: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """C with C Cᵀ the covariance, and a left inverse of C. Directions without variance are zero in both."""
    sd = jnp.sqrt(jnp.diagonal(covariance))
    per_sd = jnp.where(sd > 0, 1 / sd, 0)
    if len(sd) == 1:
        return sd[None], per_sd[None]
    variances, axes = eigen(covariance * per_sd * per_sd[:, None])
    lengths = jnp.sqrt(jnp.where(variances > 1e-14, variances, 0))
    return sd[:, None] * axes * lengths, jnp.where(lengths > 0, 1 / lengths, 0)[:, None] * axes.T * per_sd
