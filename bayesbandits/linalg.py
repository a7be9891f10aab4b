"""Small linear algebra that XLA can fuse, and the guards against a deadlock in LAPACK.

jaxlib spreads a large batched LAPACK call over XLA's thread pool, and the calling thread, itself one of the pool,
waits for the parts. If every thread of the pool is waiting so, none is left to do the work. There are two guards:
`block_by_block` avoids the batched call, and `LAPACK_TURN` keeps a thread free where `vmap` makes one regardless.
"""

import itertools
import os
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

CORES = os.process_cpu_count() or 1
# Hold this while running a program that may call LAPACK on a batch, beside other threads that do.
LAPACK_TURN = threading.Semaphore(max(CORES - 1, 1))


def times(matrix: Array, vector: Array | np.ndarray) -> Array:
    """`matrix @ vector` over any leading axes. A short product is written out, so that XLA fuses it."""
    if vector.shape[-1] <= 16:
        return jnp.sum(matrix * vector[..., None, :], -1)
    return jnp.einsum("...ij,...j->...i", matrix, vector)


def transposed_times(matrix: Array, vector: Array) -> Array:
    """`matrix.T @ vector` over any leading axes."""
    if vector.shape[-1] <= 16:
        return jnp.sum(matrix * vector[..., None], -2)
    return jnp.einsum("...ij,...i->...j", matrix, vector)


def inverse_root(precision: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """A triangular R with R Rᵀ the inverse of the precision; NaN unless that is positive definite."""
    if precision.shape[-1] <= 1:
        return jax.lax.rsqrt(precision)

    def one(block: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(block.shape[-1]), block.shape)
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(block), identity, lower=True).mT

    return each_block(one, precision)


def block_by_block(function: Callable[[Array], Array], blocks: Float[Array, "blocks n n"]) -> Array:
    """Apply a function that calls LAPACK to one matrix at a time, which cannot deadlock."""
    return jax.lax.map(function, blocks)


def each_block(function: Callable[[Array], Array], blocks: Float[Array, "*batch n n"]) -> Array:
    """Like `block_by_block`, but in one call if the batch is so small that jaxlib would not spread it."""
    large = blocks.ndim > 2 and blocks.size * blocks.shape[-1] > 50_000
    return block_by_block(function, blocks) if large else function(blocks)


def potter(
    root: Float[Array, "n n"], direction: Float[Array, " n"], weight: Float[Array, ""]
) -> tuple[Float[Array, " n"], Float[Array, "n n"], Float[Array, ""]]:
    """Add w g gᵀ to the precision whose inverse is S Sᵀ, for a `root` S, a `direction` g and a `weight` w.

    This is Potter's square-root update, under which rounding cannot make the covariance indefinite. With v = Sᵀ g
    and q = 1 + w vᵀ v, the new root is S − w (S v) vᵀ / (q + √q).

    Returns:
        The gain S v / q, the new root, and the variance vᵀ v along the direction before the update.
    """
    loading = transposed_times(root, direction)
    variance = jnp.sum(loading**2)
    growth, spread = 1 + weight * variance, times(root, loading)
    return spread / growth, root - (weight / (growth + jnp.sqrt(growth)) * spread)[:, None] * loading, variance


def fewest_columns(loadings: Float[Array, "rows columns"]) -> Float[Array, "rows fewer"]:
    """Loadings with the same inner products between rows, and no more columns than rows (Gram-Schmidt)."""
    rows, columns = loadings.shape
    if columns <= rows:
        return loadings

    def take_out(rest: Array, row: Array) -> tuple[Array, Array]:
        length = jnp.sqrt(jnp.sum(rest[row] ** 2))
        direction = jnp.where(length > 1e-140, rest[row] / length, 0)
        column = times(rest, direction)
        return rest - column[:, None] * direction, column

    return jax.lax.scan(take_out, jnp.where(jnp.isfinite(loadings), loadings, 0), jnp.arange(rows))[1].T


def eigen(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """A symmetric matrix's eigenvalues and eigenvectors.

    Small ones use Jacobi rotations, since one call to LAPACK takes as long as the rest of a live round.
    """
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
