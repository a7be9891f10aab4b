"""The few directions of a normal belief's mean that change a decision, and how pulls would narrow them."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.planners.gaps import TINY, Gaps, gaps_to_leader

_NEGLIGIBLE = 1e-3  # a direction's sd, relative to the largest


def gaps_everywhere(belief: Belief, contexts: Array, available: np.ndarray) -> Gaps:
    """The gaps in each context, stacked."""
    return jax.vmap(lambda context: gaps_to_leader(belief, context, jnp.asarray(available)))(contexts)


class Directions:
    """A few gaps x that determine all others: gaps = origin + basis · x. Vectors run over (context, arm) pairs.

    Here a gap is an arm's reward less the mean over the arms in its context.

    Args:
        gaps: What `gaps_everywhere` gave, in NumPy.
        live: Whether each position holds an arm.
        pulls: How many pulls a round gives each pair.
    """

    def __init__(self, gaps: Gaps, live: np.ndarray, pulls: Float[np.ndarray, "contexts arms"]) -> None:
        (contexts, arms), pairs = pulls.shape, pulls.size
        shared, own = gaps.scores.shared.reshape(pairs, -1), gaps.scores.own.reshape(pairs, -1)
        self._covariance = shared @ shared.T + own @ own.T * np.tile(np.eye(arms), (contexts, contexts))
        self._noise = np.clip(gaps.scores.noise.ravel(), TINY, 1 / TINY)
        centring = np.kron(np.eye(contexts), live[:, None] * (np.eye(arms) - live / live.sum()))
        self._to_gaps, self.origin = centring * gaps.slope.ravel(), centring @ gaps.mean.ravel()

        spread = self._to_gaps @ self._covariance @ self._to_gaps.T
        largest = np.diag(spread).reshape(contexts, arms).max(-1).repeat(arms)
        weight = np.maximum(largest, 1e-12 * largest.max() + TINY) ** -0.5
        _, order, rank, _ = scipy.linalg.lapack.dpstrf(weight[:, None] * spread * weight, _NEGLIGIBLE**2)
        self.chosen = chosen = np.sort(order[: max(rank, 1)] - 1)
        self.basis = np.linalg.lstsq(spread[np.ix_(chosen, chosen)], spread[chosen], rcond=None)[0].T
        self.projection = np.linalg.pinv(weight[:, None] * self.basis) * weight

        root = np.sqrt(pulls.ravel() / self._noise)
        self._strength, axes = np.linalg.eigh(root[:, None] * self._covariance * root)
        self._informed = (self._covariance * root) @ axes

    @property
    def tie(self) -> Float[np.ndarray, " dimensions"]:
        """Where the arms come closest to being equal."""
        return -self.projection @ self.origin

    @property
    def can_all_tie(self) -> bool:
        """Whether the arms are equal at `tie`."""
        return bool(np.abs(self.origin + self.basis @ self.tie).max() <= _NEGLIGIBLE * self.sd(0).max())

    def sd(self, rounds: float) -> Float[np.ndarray, " dimensions"]:
        """The sd of each direction after this many rounds."""
        return np.maximum(self.gap_sd(rounds)[self.chosen], TINY**0.5)

    def gap_sd(self, rounds: float) -> Float[np.ndarray, " pairs"]:
        """The sd of each gap after this many rounds."""
        return np.sqrt(np.abs(np.sum(self._to_gaps @ self._after(rounds) * self._to_gaps, -1)))

    def moves(self, rounds: float, pulls: float) -> Float[np.ndarray, "pairs dimensions"]:
        """After this many rounds, how far more pulls of each pair move x when their outcome is one sd high."""
        known = self._after(rounds)
        return (self._to_gaps[self.chosen] @ known / np.sqrt(np.abs(np.diag(known)) + self._noise / pulls)).T

    def _after(self, rounds: float) -> Float[np.ndarray, "pairs pairs"]:
        """The scores' covariance, (Σ⁻¹ + rounds · information)⁻¹, in a form that allows a singular Σ."""
        learned = self._informed * rounds / (1 + rounds * np.maximum(self._strength, 0))
        return self._covariance - learned @ self._informed.T
