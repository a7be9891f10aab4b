"""Decisions that wait for their outcomes, and what a belief will know once those have come."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, Context, Moments, PerArm, Scores
from bayesbandits.linalg import times, transposed_times
from bayesbandits.numerics import pytree

# So many of an arm's latest contexts stand for those of all its pending decisions.
_CONTEXTS = 2


class Pending(NamedTuple):
    """The decisions that wait for their outcomes. Its size does not depend on their number.

    Attributes:
        count: How many each arm has.
        contexts: Each arm's latest contexts, newest first. None counts all as made in the context at hand.
    """

    count: PerArm  # type: ignore[assignment]
    contexts: Float[Array, "arms latest width"] | None = None

    @classmethod
    def none(cls, arms: int, width: int) -> Self:
        """No decision is pending."""
        return cls(np.zeros(arms), np.zeros((arms, _CONTEXTS, width)) if width else None)  # type: ignore[arg-type]

    def after(self, context: Context, arm: Array) -> Pending:
        """With one more decision."""
        count = self.count + (jnp.arange(self.count.size) == arm)
        if self.contexts is None:
            return Pending(count)
        played = context if context.ndim == 1 else jax.lax.dynamic_index_in_dim(context, arm, keepdims=False)
        earlier = jax.lax.dynamic_index_in_dim(self.contexts, arm, keepdims=False)[:-1]
        latest = jnp.concatenate([played[None], earlier])
        return Pending(count, jax.lax.dynamic_update_index_in_dim(self.contexts, latest, arm, 0))

    def after_many(self, contexts: np.ndarray, arms: np.ndarray) -> Pending:
        """The same for rows of decisions on the host, oldest first."""
        added = np.bincount(arms, minlength=self.count.size)
        count = np.asarray(self.count) + added
        if self.contexts is None or not len(arms):
            return Pending(count, self.contexts)  # type: ignore[arg-type]
        age, order = np.arange(_CONTEXTS), np.argsort(arms, kind="stable")
        rows = order[np.maximum(np.cumsum(added)[:, None] - 1 - age, 0)]
        new = contexts[rows] if contexts.ndim == 2 else contexts[rows, arms[rows]]
        old = np.take_along_axis(np.asarray(self.contexts), np.maximum(age - added[:, None], 0)[..., None], 1)
        return Pending(count, np.where((age < added[:, None])[..., None], new, old))  # type: ignore[arg-type]

    def without(self, count: PerArm | np.ndarray) -> Pending:
        """With this many of each arm's decisions no longer waiting."""
        left = self.count - count
        return self._replace(count=left * (left > 0))

    def as_pulls(self, belief: Belief, context: Context) -> PerArm:
        """For each arm, how many pulls in this context would tell as much about it as its pending decisions will."""
        if self.contexts is None:
            return jnp.asarray(self.count)
        here, latest = belief.scores(context), jnp.asarray(self.contexts)

        def worth(contexts: Context) -> PerArm:
            # The score there is a multiple of the score here, plus a rest that only adds to the noise.
            there = belief.scores(contexts)
            covariance = jnp.sum(here.shared * there.shared, -1) + jnp.sum(here.own * there.own, -1)
            slope = covariance / here.sd**2
            return slope**2 * here.noise / (there.noise + jnp.maximum(there.sd**2 - slope * covariance, 0))

        def pulls() -> PerArm:
            counted = np.arange(_CONTEXTS) < self.count[:, None]
            found = jax.lax.map(worth, latest.swapaxes(0, 1)).T
            total = jnp.sum(jnp.where(counted & jnp.isfinite(found), found, 0), 1)
            return self.count * total / jnp.maximum(counted.sum(1), 1)

        return jax.lax.cond(jnp.any(self.count > 0), pulls, lambda: jnp.zeros(self.count.size))


@pytree
class Anticipated(Belief):
    """A belief as it will be if some more pulls of each arm come out as it predicts: the same means, less spread."""

    known: Belief
    pulls: PerArm
    # The same for all rows of a batch, unlike `pulls`, so that all can skip the work.
    is_waiting: Bool[Array, ""]

    @classmethod
    def of(cls, belief: Belief, pending: Pending, context: Context) -> Self:
        """This belief after the pending decisions, as seen from this context."""
        return cls(belief.arms, belief.inference, belief, pending.as_pulls(belief, context), jnp.any(pending.count > 0))

    def scores(self, context: Context) -> Scores:
        scores = self.known.scores(context)
        precision = jnp.where(self.pulls > 0, self.pulls / scores.noise, 0)
        precision = jnp.where(jnp.isfinite(scores.sd), jnp.minimum(precision, 1e200), 0)
        return _conditioned(scores, precision, self.is_waiting)

    def moments(self, context: Context) -> Moments:
        mean, sd = self.known.moments(context)
        before, after = self.known.scores(context).sd, self.scores(context).sd
        return Moments(mean, sd * jnp.where(after < before, after / before, 1))

    def predict(self, context: Context) -> tuple[Moments, Moments]:
        return self.moments(context), self.known.predict(context)[1]

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        return self.rewards(context, self.scores(context).draw(key, scale))

    def beta_counts(self) -> tuple[PerArm, PerArm] | None:
        if (counts := self.known.beta_counts()) is None:
            return None
        growth = 1 + self.pulls / (counts[0] + counts[1])
        return counts[0] * growth, counts[1] * growth

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        following, chances = self.known.successors(context, arm, pulls)
        return jax.vmap(lambda known: self.replace(known=known))(following), chances

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self.known.rewards(context, scores)

    def best_rewards(self, context: Context, scores: PerArm, reach: PerArm) -> PerArm:
        return self.known.best_rewards(context, scores, reach)

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self.known.log_likelihood(context, scores, outcome)

    def rows_seen(self, context: Context) -> Float[Array, ""] | None:
        return self.known.rows_seen(context)

    @property
    def exact_scores(self) -> bool:
        return True

    @property
    def exploration(self) -> tuple[float, float]:
        return self.known.exploration


def _conditioned(scores: Scores, precision: PerArm, is_any: Array | bool = True) -> Scores:
    """The scores after each has been seen, at its mean, with this precision."""
    own_variance = jnp.sum(scores.own**2, -1)
    kept = jnp.where(precision > 0, 1 / (1 + precision * own_variance), 1)
    shared = scores.shared
    if shared.size:
        # To the shared parameters, an arm's own variance is more noise.
        shared = jax.lax.cond(is_any, _narrowed, lambda shared, _: shared, shared, precision * kept)
    return scores._replace(shared=kept[:, None] * shared, own=jnp.sqrt(kept)[:, None] * scores.own)


def _narrowed(loadings: Float[Array, "arms shared"], precision: PerArm) -> Float[Array, "arms shared"]:
    """Loadings on standard normal variables, after each row's sum has been seen with this precision."""
    arms, size = loadings.shape
    # Potter's update acts on the loadings, or on a root that multiplies them, whichever is smaller.
    is_root = size < arms

    def potter_step(arm: Array, matrix: Array) -> Array:
        row, weight = transposed_times(matrix, loadings[arm]) if is_root else matrix[arm], precision[arm]
        growth = 1 + weight * jnp.sum(row**2)
        step = weight / (growth + jnp.sqrt(growth)) * times(matrix, row)[:, None] * row
        return jnp.where(weight > 0, matrix - step, matrix)

    found = jax.lax.fori_loop(0, arms, potter_step, jnp.eye(size) if is_root else loadings)
    return loadings @ found if is_root else found
