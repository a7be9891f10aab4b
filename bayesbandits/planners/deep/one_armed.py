"""The value of one normal arm against a price, as the base stream represents it, and its Bellman equation.

With h rounds left, an arm whose score has mean m above the price, sd s and the precision of n pulls is worth

    U(m, s, n, h) = max{0, m + E U(m', s', n + 1, h - 1)} = h s̃ ψ(u) g,   s̃ = s √((h - 1) / (h - 1 + n)),   u = m / s̃.

h s̃ ψ(u) is its worth if all the information of the remaining rounds came at once, so the share g lies in [0, 1] in
any units. From (n, h) the network gives the whole curve g(u): the point -b where it leaves zero, and its shape.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.planners.backup import NormalArm, backup, expected_gain
from bayesbandits.planners.deep.network import BaseStream, soft_sign

FEATURES, OUTPUTS = 3, 4

_NODES = 24
# One backup plays this share of the pulls that would halve the remaining uncertainty, so that values cross a
# million rounds in about a hundred backups.
_BLOCK = 0.15
# Stopping only between blocks moves a Brownian boundary by -ζ(1/2) / √(2π) of a block's sd.
_OVERSHOOT = 0.5826
# The logs of n and of h - 1 that training covers.
_LOG_SEEN, _LOG_LATER = (-5.0, 10.0), (-2.0, 14.0)
# How far above the boundary, in units of s̃, each state's sampled means may lie.
_DEPTHS = np.array([0.0, 1.0, 3.0, 6.0], np.float32)


def embed(base: BaseStream, seen: Array, rounds: Array) -> Float[Array, "*batch embedding"]:
    """The base stream's embedding of arms. Its inputs saturate, so any n and h are safe."""
    later = jnp.maximum(rounds - 1, 0)
    reach = jnp.minimum(jnp.log1p(later / seen), _LOG_LATER[1] - _LOG_SEEN[0])
    features = reach / 4, 2 * jax.lax.rsqrt(1 + seen), 2 * jax.lax.rsqrt(1 + later)
    return soft_sign(base.embed(jnp.stack(jnp.broadcast_arrays(*features), -1) - 1))


def bonus(base: BaseStream, seen: Array, rounds: Array) -> Array:
    """How many sds above its mean the price may be before an arm is no longer worth a pull."""
    boundary = base.head(embed(base, seen, rounds))[..., 0]
    pulls = _block(seen, rounds)
    overshoot = _OVERSHOOT * (jnp.sqrt(pulls / (seen + pulls)) - jax.lax.rsqrt(seen + 1))
    # The bonus cannot be negative. The correction for blocks goes to zero with the boundary that it corrects.
    return jnp.maximum(boundary, 0) * _learnable(seen, rounds) + overshoot * jnp.clip(4 * boundary, 0, 1)


def bellman_residuals(base: BaseStream, key: PRNGKeyArray, batch: int, discounted: bool) -> Float[Array, "batch means"]:
    """The network's distance from its own backup on random states: in b at the boundary, and in g above it.

    No gradient passes through the backup. With `discounted`, h is constant and the discount is 1 - 1 / h.
    """
    uniform = jax.random.uniform(key, (batch, 2 + len(_DEPTHS)), jnp.float32)
    seen = jnp.exp(_LOG_SEEN[0] + (_LOG_SEEN[1] - _LOG_SEEN[0]) * uniform[:, :1])
    rounds = 1 + jnp.exp(_LOG_LATER[0] + (_LOG_LATER[1] - _LOG_LATER[0]) * uniform[:, 1:2])
    curve = base.head(embed(base, seen, rounds))
    fixed, spread = jax.lax.stop_gradient(curve), _learnable(seen, rounds)
    u = uniform[:, 2:] ** 2 * _DEPTHS - fixed[..., 0]

    pulls = _block(seen, rounds)
    discount = jnp.exp(pulls * jnp.log1p(-1 / rounds)) if discounted else 1.0
    paid, left = (rounds * (1 - discount), rounds) if discounted else (pulls, rounds - pulls)
    following = base.head(embed(base, seen + pulls, left))[..., None, :]

    def value(arm: NormalArm) -> Array:
        scale = arm.sd * _learnable(arm.seen, left[..., None])
        standardised = (arm.mean / scale).astype(jnp.float32)
        return left[..., None] * scale * expected_gain(standardised) * _share(following, standardised)

    successors = NormalArm(u * spread, jnp.ones_like(seen), seen).successors(pulls, _NODES)
    bound = rounds * spread * expected_gain(u)
    target = jax.lax.stop_gradient(backup(paid * u * spread, successors, value, discount) / bound)

    # At the boundary the backup should be zero: one damped Newton step says how far the boundary is off.
    slope = paid * spread / bound[:, :1] + _share(fixed, u[:, :1] + 0.3) / 0.6
    misplaced = curve[..., 0] - fixed[..., 0] - jnp.clip(target[:, :1] / slope, -0.5, 0.5)
    # Small shares decide where the boundary lies, so their errors count for more.
    share = _share(curve, u[:, 1:])
    misshapen = (share - jnp.clip(target[:, 1:], 0, 1)) * jax.lax.rsqrt(jax.lax.stop_gradient(share) + 0.02)
    return jnp.concatenate([misplaced, misshapen / (len(_DEPTHS) - 1) ** 0.5], -1)


def _share(curve: Float[Array, "*batch outputs"], u: Array) -> Array:
    """g(u), which is zero up to the boundary and then rises toward one."""
    depth = jnp.maximum(u + curve[..., 0], 0)
    linear, square, bend = jnp.moveaxis(jax.nn.softplus(curve[..., 1:] - 1), -1, 0)
    return 1 - jnp.exp(-depth * (linear + depth * square / (1 + depth * bend)))


def _learnable(seen: Array, rounds: Array) -> Array:
    """s̃ / s, which is almost zero in the last round."""
    later = jnp.maximum(rounds - 1, 1e-12)
    return jnp.sqrt(later / (later + seen))


def _block(seen: Array, rounds: Array) -> Array:
    return jnp.maximum(1, _BLOCK * seen * rounds / (seen + rounds))
