"""The covariance of the weights under a linearised network, kept as a square root for each block: S Sᵀ = P⁻¹."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayesbandits.linalg import block_by_block, potter

Roots = Float[Array, "blocks size size"]


def loadings(roots: Roots, gradients: Float[Array, "rows size"]) -> Float[Array, "rows size"]:
    """Sᵀ g, whose length is the standard deviation: of each row in its own block, or of all in the only one."""
    return gradients @ roots[0] if len(roots) == 1 else jnp.einsum("bi,bij->bj", gradients, roots)


def observe(roots: Roots, block: Array, gradient: Float[Array, " size"], precision: Array) -> tuple[Roots, Array]:
    """Add w g gᵀ to one block's P, for a `precision` w. Also returns the standard deviation along g before that."""
    _, shrunk, variance = potter(roots[0] if len(roots) == 1 else roots[block], gradient, precision)
    return shrunk[None] if len(roots) == 1 else roots.at[block].set(shrunk), jnp.sqrt(variance)


def forget(roots: Roots, factor: Array, prior_precision: float) -> Roots:
    """Move every P to factor · P + (1 − factor) · λ I, which is S⁻ᵀ (factor · I + (1 − factor) λ Sᵀ S) S⁻¹."""

    def one(root: Array) -> Array:
        inner = factor * jnp.eye(len(root)) + (1 - factor) * prior_precision * root.T @ root
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(inner), root.T, lower=True).T

    return block_by_block(one, roots)


def reset(roots: Roots, which: Array, prior_precision: float) -> Roots:
    """Return the masked weights of a single block to the prior. The others keep their marginal covariance."""
    kept = jnp.where(which[:, None], 0, roots[0])
    return jnp.linalg.cholesky(kept @ kept.T + jnp.diag(which / prior_precision))[None]
