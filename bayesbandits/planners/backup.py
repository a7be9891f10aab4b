"""The Bellman backup that value iteration, lookahead, the Gittins index and deep value iteration share.

Everything here broadcasts, and takes NumPy arrays (to solve tables) as well as JAX arrays (inside a round).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array

from bayesbandits.numerics import normal_quadrature

# Tables are solved in NumPy and read in JAX, with the same code.
type Numbers = Array | np.ndarray


def backup[State, A: (np.ndarray, Array)](
    reward: Numbers | float,
    successors: tuple[State, Numbers],
    value: Callable[[State], A],
    discount: Numbers | float = 1.0,
    kernel: Numbers | None = None,
) -> A:
    """The value of an action in the belief MDP (Duijndam, Koole and van der Mei, section 2.1).

        Q(s, c, a) = R(s, c, a) + γ Σ_s' P(s' | s, c, a) Σ_c' μ(c' | c) V(s', c')

    Args:
        reward: R, shaped `(...)`.
        successors: The states s' that may follow, in any form, and their probabilities, shaped `(..., nodes)`.
        value: V, from those states to `(..., nodes)`; with a kernel, to `(..., nodes, contexts)`.
        discount: γ.
        kernel: μ( · | c), shaped `(..., contexts)`.
    """
    states, probabilities = successors
    following = value(states)
    if kernel is not None:
        following = (following * kernel[..., None, :]).sum(-1)
    return reward + discount * (probabilities * following).sum(-1)  # type: ignore[return-value]


class NormalArm(NamedTuple):
    """A normal belief about one score, as precise as `seen` pulls would make it: seen = noise variance / sd²."""

    mean: Array
    sd: Array
    seen: Array

    def successors(self, pulls: Numbers | float = 1.0, nodes: int = 8) -> tuple[NormalArm, np.ndarray]:
        """The beliefs after k more pulls, with a new last axis of Gauss-Hermite nodes Z, and the nodes' weights.

        mean' = mean + sd Z √(k / (n + k)),  sd' = sd √(n / (n + k)),  n' = n + k. Only the mean varies with Z.
        """
        draws, weights = normal_quadrature(nodes)
        mean, sd, seen, block = (jnp.asarray(part)[..., None] for part in (*self, pulls))
        total = seen + block
        return NormalArm(mean + sd * (block / total) ** 0.5 * draws, sd * (seen / total) ** 0.5, total), weights


class BetaArm(NamedTuple):
    """A Beta belief about one arm's chance of success."""

    successes: Numbers
    failures: Numbers

    @property
    def mean(self) -> Numbers:
        """The chance that the next pull succeeds."""
        return self.successes / (self.successes + self.failures)

    def successors(self) -> tuple[BetaArm, Numbers]:
        """The beliefs after a failure and after a success, on a new last axis, and their probabilities."""
        outcome = np.array([0.0, 1.0])
        successes, failures, chance = (part[..., None] for part in (*self, self.mean))
        return BetaArm(successes + outcome, failures + 1 - outcome), outcome * chance + (1 - outcome) * (1 - chance)


def expected_gain[A: (np.ndarray, Array)](z: A) -> A:
    """ψ(z) = E max(z + Z, 0) = z Φ(z) + φ(z), for a standard normal Z."""
    exp, erfc = (jnp.exp, jax.lax.erfc) if isinstance(z, jax.Array) else (np.exp, scipy.special.erfc)
    return z * erfc(-z / 2**0.5) / 2 + exp(-(z**2) / 2) / (2 * np.pi) ** 0.5
