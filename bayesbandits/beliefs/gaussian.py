"""Normal distributions and quadratics over shared and per-arm parameters.

Arms are independent given the shared parameters, so a precision matrix is block-arrowhead: a shared block,
a block for each arm, and the border between them. Time and memory are linear in the number of arms. A model that
couples its arms keeps every parameter in the shared block.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.linalg import each_block, inverse_root, potter, times, transposed_times
from bayesbandits.numerics import pytree

Scalar = Float[Array, ""]
# A try at factorising: the damping to try next, and the shared root, the slopes, the arms' roots and the log det.
type _Attempt = tuple[Scalar, tuple[Array, Array, Array, Scalar]]


class Params(NamedTuple):
    """A value for every parameter, on the unconstrained scale."""

    shared: Float[Array, " shared"]
    own: Float[Array, "arms own"]

    def plus(self, other: Params, share: Array | float = 1.0) -> Params:
        """These plus `share` times the others."""
        return Params(self.shared + share * other.shared, self.own + share * other.own)

    def times(self, other: Params) -> Params:
        """The product, entry by entry."""
        return Params(self.shared * other.shared, self.own * other.own)

    def over(self, other: Params) -> Params:
        """The quotient, entry by entry."""
        return Params(self.shared / other.shared, self.own / other.own)

    def flat(self) -> Float[Array, " parameters"]:
        """All values in one vector."""
        return jnp.append(self.shared, self.own)

    def dot(self, other: Params) -> Scalar:
        """The inner product."""
        return jnp.sum(self.shared * other.shared) + jnp.sum(self.own * other.own)


class Precision(NamedTuple):
    """The blocks of a symmetric block-arrowhead matrix."""

    shared: Float[Array, "shared shared"]
    border: Float[Array, "arms own shared"]
    own: Float[Array, "arms own own"]

    def times(self, vector: Params) -> Params:
        """The matrix-vector product."""
        shared = times(self.shared, vector.shared) + transposed_times(self.border, vector.own).sum(0)
        return Params(shared, times(self.border, vector.shared) + times(self.own, vector.own))

    def damped(self, share: Array) -> Precision:
        """With `share` times its own size added to each diagonal entry (Marquardt, 1963)."""

        def raised(block: Array) -> Array:
            return block + share * jnp.eye(block.shape[-1]) * jnp.where(block == 0, 1, jnp.abs(block))

        return Precision(raised(self.shared), self.border, raised(self.own))


@pytree
class Quadratic:
    """f(x) = value + gradient · (x - centre) - (x - centre)ᵀ precision (x - centre) / 2, from rows of this weight.

    It is held around a centre near the posterior, where an expansion around zero would lose digits.
    """

    centre: Params
    value: Scalar
    gradient: Params
    precision: Precision
    weight: Scalar

    @classmethod
    def zero(cls, centre: Params) -> Self:
        """The function that is zero everywhere."""
        (arms, own), shared = centre.own.shape, centre.shared.size
        precision = Precision(jnp.zeros((shared, shared)), jnp.zeros((arms, own, shared)), jnp.zeros((arms, own, own)))
        return cls(centre, jnp.zeros(()), jax.tree.map(jnp.zeros_like, centre), precision, jnp.zeros(()))

    @classmethod
    def of(cls, function: Callable[[Params], Scalar], centre: Params) -> Self:
        """Expand a function with a block-arrowhead Hessian. One product gives the same column of every arm's block."""
        (arms, own), shared = centre.own.shape, centre.shared.size

        def column(direction: Array) -> tuple[Scalar, Params, Params]:
            tangent = Params(direction[:shared], jnp.broadcast_to(direction[shared:], (arms, own)))
            (value, gradient), (_, curvature) = jax.jvp(jax.value_and_grad(function), (centre,), (tangent,))
            return value, gradient, curvature

        value, gradient, columns = jax.vmap(column, out_axes=(None, None, -1))(-jnp.eye(shared + own))
        precision = Precision(columns.shared[:, :shared], columns.own[..., :shared], columns.own[..., shared:])
        return cls(centre, value, gradient, precision, jnp.zeros(()))

    def at(self, centre: Params) -> Quadratic:
        """The same function around another centre."""
        move = centre.plus(self.centre, -1)
        pull = self.precision.times(move)
        value = self.value + self.gradient.dot(move) - pull.dot(move) / 2
        return Quadratic(centre, value, self.gradient.plus(pull, -1), self.precision, self.weight)

    def plus(self, other: Quadratic, share: Array | float = 1.0) -> Quadratic:
        """This plus a multiple of the other, around this one's centre."""
        other = other.at(self.centre)
        return Quadratic(self.centre, *jax.tree.map(lambda a, b: a + share * b, self._terms, other._terms))

    def __add__(self, other: Quadratic) -> Quadratic:
        with jax.enable_x64(True):
            return _sum(self, other)

    def __mul__(self, factor: Array | float) -> Quadratic:
        with jax.enable_x64(True):
            return Quadratic(self.centre, *jax.tree.map(lambda term: factor * term, self._terms))

    def of_scaled(self, scales: Params) -> Quadratic:
        """The function x ↦ f(scales · x), entry by entry."""
        shared, own = scales.shared, scales.own[..., None]
        factors = Precision(shared[:, None] * shared, own * shared, own * own.mT)
        precision = jax.tree.map(jnp.multiply, self.precision, factors)
        return Quadratic(self.centre.over(scales), self.value, self.gradient.times(scales), precision, self.weight)

    def concave(self) -> Quadratic:
        """This, with enough added to the diagonal that it curves upward nowhere. It takes the dense matrix."""
        shared, border, own = map(np.asarray, self.precision)
        size, below = len(shared), border.reshape(own.shape[0] * own.shape[1], len(shared))
        bends, axes = np.linalg.eigh(np.block([[shared, below.T], [below, scipy.linalg.block_diag(*own)]]))
        upward = axes * np.maximum(-bends, 0) @ axes.T
        # Gershgorin's bound, in units that make the diagonal one.
        units = np.sqrt(np.diag(upward)) + 1e-150
        extra = units * (np.abs(upward) @ (1 / units))
        own = own + extra[size:].reshape(*own.shape[:2], 1) * np.eye(own.shape[1])
        precision = Precision(shared + np.diag(extra[:size]), border, own)  # type: ignore[arg-type]
        return Quadratic(self.centre, self.value, self.gradient, precision, self.weight)

    def maximised_over(self, arms: Bool[Array, " arms"]) -> Quadratic:
        """The profile function: maximised over these arms' own parameters, for each value of the shared ones."""
        chosen, (shared, border, own) = arms[:, None, None], self.precision
        root = inverse_root(jnp.where(chosen, own, jnp.eye(own.shape[-1]))) * chosen
        slope, coupling = transposed_times(root, self.gradient.own), root.mT @ border
        gradient = Params(self.gradient.shared - jnp.einsum("kqp,kq->p", coupling, slope), self.gradient.own)
        shared = shared - jnp.einsum("kqi,kqj->ij", coupling, coupling)
        return Quadratic(
            self.centre,
            self.value + jnp.sum(slope**2) / 2,
            gradient._replace(own=gradient.own * ~arms[:, None]),
            Precision(shared, border * ~chosen, own * ~chosen),
            self.weight,
        )

    def normalised(self) -> tuple[Gaussian, Params, Scalar]:
        """The normal whose log density this is, the step from the centre to its mean, and log det of its root.

        Where the function is not concave, the least damping that makes it so is applied first.
        """

        def factorise(state: _Attempt) -> _Attempt:
            share = state[0]
            shared, border, own = self.precision.damped(share)
            own_root = inverse_root(own)
            coupling = own_root.mT @ border
            root = inverse_root(shared - jnp.einsum("kqi,kqj->ij", coupling, coupling))
            log_det = jnp.log(jnp.diagonal(root)).sum() + jnp.log(jnp.diagonal(own_root, 0, 1, 2)).sum()
            following = jnp.where(share < 1e-6, jnp.maximum(share * 1e3, 1e-14), share * 4)
            return following, (root, -own_root @ coupling, own_root, log_det)

        def failed(state: _Attempt) -> Array:
            return ~jnp.isfinite(state[1][-1]) & (state[0] < 1e6) & jnp.isfinite(self.value)

        unknown = jax.tree.map(lambda block: jnp.full_like(block, jnp.nan), (*self.precision, self.value))
        _, (root, slope, own_root, log_det) = jax.lax.while_loop(failed, factorise, (jnp.zeros(()), unknown))
        spread = Gaussian(self.centre.shared, root, Block(self.centre.own, slope, own_root))
        step = spread.covariance_times(self.gradient)
        return spread.centred_on(self.centre.plus(step)), step, log_det

    @property
    def _terms(self) -> tuple[Scalar, Params, Precision, Scalar]:
        return self.value, self.gradient, self.precision, self.weight


@jax.jit
def _sum(first: Quadratic, second: Quadratic) -> Quadratic:
    centre = jax.tree.map(lambda a, b: jnp.where(first.weight >= second.weight, a, b), first.centre, second.centre)
    return first.at(centre).plus(second)


class Block(NamedTuple):
    """An arm's own parameters given the shared ones s: Normal(offset + slope @ s, root @ root.T)."""

    offset: Float[Array, "*arms own"]
    slope: Float[Array, "*arms own shared"]
    root: Float[Array, "*arms own own"]


class Gaussian(NamedTuple):
    """Shared parameters ~ Normal(shared, root @ root.T), and a block for each arm.

    Updates act on the square roots (Potter's form), so the covariance stays positive definite however long it runs.
    """

    shared: Float[Array, " shared"]
    root: Float[Array, "shared shared"]
    blocks: Block
    # Only in `spread_bounds`, where each block's `root` is a bound relative to this one.
    common_root: Float[Array, "own own"] | None = None

    @property
    def mean(self) -> Params:
        """Each parameter's marginal mean."""
        return Params(self.shared, self.blocks.offset + times(self.blocks.slope, self.shared))

    @property
    def variance(self) -> Params:
        """Each parameter's marginal variance."""
        own = jnp.sum(self.blocks.root**2, -1) + jnp.sum((self.blocks.slope @ self.root) ** 2, -1)
        return Params(jnp.sum(self.root**2, -1), own)

    def covariance_times(self, vector: Params) -> Params:
        """The product of the full covariance and a vector."""
        _, slope, own_root = self.blocks
        shared = times(
            self.root, transposed_times(self.root, vector.shared + transposed_times(slope, vector.own).sum(0))
        )
        return Params(shared, times(own_root, transposed_times(own_root, vector.own)) + times(slope, shared))

    def mean_of(self, quadratic: Quadratic) -> Scalar:
        """A quadratic's expected value."""
        (_, slope, own_root), (shared, border, own) = self.blocks, quadratic.precision
        loadings = slope @ self.root
        trace = jnp.sum(self.root * (shared @ self.root)) + jnp.sum(own_root * (own @ own_root))
        trace += jnp.sum(loadings * (2 * border @ self.root + own @ loadings))
        return quadratic.at(self.mean).value - trace / 2

    def centred_on(self, mean: Params) -> Gaussian:
        """The normal with this covariance and another mean."""
        offset = mean.own - times(self.blocks.slope, mean.shared)
        return Gaussian(mean.shared, self.root, self.blocks._replace(offset=offset))

    def block(self, arm: Array) -> Block:
        """One arm's block."""
        return Block._make(jax.lax.dynamic_index_in_dim(part, arm, keepdims=False) for part in self.blocks)

    def with_block(self, arm: Array, block: Block) -> Block:
        """All arms' blocks, with one replaced."""
        return jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, arm, 0), self.blocks, block)

    def tilted(self, arm: Array, on_shared: Array, on_own: Array, pull: Array, weight: Array) -> Gaussian:
        """Multiply the density by exp(pull · d - weight · d² / 2), and normalise it.

        Here d is `on_shared @ shared + on_own @ own[arm]`, less its mean.
        """
        offset, slope, own_root = self.block(arm)
        through = on_shared + transposed_times(slope, on_own)
        gain, own_root, variance = potter(own_root, on_own, weight)
        growth = 1 + weight * variance
        offset = offset + gain * (pull + weight * jnp.sum(through * self.shared))
        block = Block(offset, slope - weight * gain[:, None] * through, own_root)
        gain, root, _ = potter(self.root, through, weight / growth)
        return Gaussian(self.shared + gain * pull / growth, root, self.with_block(arm, block))

    def log_density(self) -> Quadratic:
        """The log density, less its maximum."""
        shared, own = (
            each_block(jnp.linalg.inv, root) if root.size else root for root in (self.root, self.blocks.root)
        )
        coupling = own @ self.blocks.slope
        shared = shared.T @ shared + jnp.einsum("kqi,kqj->ij", coupling, coupling)
        zero = Quadratic.zero(self.mean)
        precision = Precision(shared, -own.mT @ coupling, own.mT @ own)
        return Quadratic(zero.centre, zero.value, zero.gradient, precision, zero.weight)

    def sample(self, key: PRNGKeyArray, scale: Array | float = 1.0) -> tuple[Params, Scalar]:
        """A draw with its spread multiplied by `scale`, and its log density at a scale of one, up to a constant."""
        noise = jax.random.normal(key, (self.shared.size + self.blocks.offset.size,))
        return self.at(scale * noise), -jnp.sum(noise**2) / 2

    def at(self, noise: Float[Array, " parameters"]) -> Params:
        """The draw that this standard normal noise gives."""
        shared = self.shared + times(self.root, noise[: self.shared.size])
        own = times(self.blocks.root, noise[self.shared.size :].reshape(self.blocks.offset.shape))
        return Params(shared, self.blocks.offset + times(self.blocks.slope, shared) + own)
