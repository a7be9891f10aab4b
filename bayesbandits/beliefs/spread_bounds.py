"""Cheap bounds on each arm's spread, with which a large batch can rule arms out.

With C a root of the arms' average covariance, write each arm's root as C M. Its spread along x is then |Mᵀ u| for
u = Cᵀ x, which lies between |u| times the least and the greatest singular value of M. Those coarse bounds cost one
product for all arms, and are tight once the arms have seen many rows. The fine ones compute |Mᵀ u| in float32, whose
error is small beside the greatest singular value however the context is scaled.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayesbandits.beliefs.gaussian import Gaussian
from bayesbandits.linalg import block_by_block, transposed_times

if TYPE_CHECKING:
    from bayesbandits.beliefs.normal import NormalBelief


class Bound(NamedTuple):
    """Stands in for a block's root: the spread is |u| (base + scale |shapeᵀ u| / |u|)."""

    base: Float[Array, "*arms"]
    scale: Float[Array, "*arms"]
    shape: Float[Array, "*arms own own"] | None

    def loadings(self, common_root: Array, on_own: Float[Array, "indices own"]) -> Float[Array, "indices 1"]:
        """One loading for each index, as large as all of its own together."""
        whitened = transposed_times(common_root, on_own)[0]
        length, share = jnp.sqrt(jnp.sum(whitened**2)), self.base
        if self.shape is not None:
            direction = (whitened / jnp.where(length > 0, length, 1)).astype(jnp.float32)
            share += self.scale * jnp.sqrt(jnp.sum((direction @ self.shape) ** 2))
        return (length * jnp.maximum(share, 0))[None, None]


def enclosing(belief: NormalBelief, fine: bool) -> jax.tree_util.Partial:
    """For a belief with one index: a function that gives two beliefs, whose arms' own spreads bound its own."""
    roots = belief.gaussian.blocks.root
    common = jnp.linalg.cholesky(jnp.mean(roots @ roots.mT / jnp.sum(roots**2, (1, 2), keepdims=True), 0))
    shapes = jnp.linalg.inv(common) @ roots
    singular = block_by_block(lambda shape: jnp.linalg.svd(shape, compute_uv=False), shapes)
    least, greatest = singular[:, -1], singular[:, 0]
    slack = greatest * roots.shape[-1] ** 1.5 * jnp.finfo(jnp.float32).eps
    shapes = (shapes / greatest[:, None, None]).astype(jnp.float32) if fine else None
    bases = (-slack, slack) if fine else (least - slack, greatest + slack)
    return jax.tree_util.Partial(_pair, belief, common, bases, greatest, shapes)


def _pair(
    belief: NormalBelief, common: Array, bases: tuple[Array, Array], scale: Array, shapes: Array | None
) -> tuple[NormalBelief, ...]:
    # Built inside the caller's program, so that XLA computes what the two have in common once.
    shared, root, blocks, _ = belief.gaussian
    bounds = (blocks._replace(root=Bound(base, scale, shapes)) for base in bases)  # type: ignore[arg-type]
    return tuple(belief.replace(gaussian=Gaussian(shared, root, bound, common)) for bound in bounds)
