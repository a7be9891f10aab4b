"""How far each arm trails the leader, as a joint normal in units of reward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.best import best_arms
from bayesbandits.beliefs.protocol import Belief, Context, PerArm, Scores

TINY = 1e-150  # its square does not underflow


class Gaps(NamedTuple):
    """Each arm's reward less the leader's, as a joint normal: gap = mean + slope · e_arm − leader's slope · e_leader.

    Here e is a score's deviation from its mean. An arm's reward is linearised at the score where it would tie
    with the leader, so the chance that it is the better arm is right under a curved link too.
    """

    scores: Scores
    reward: PerArm  # at the mean score
    leader: Bool[Array, " arms"]  # true for one arm
    mean: PerArm
    slope: PerArm

    @property
    def shared(self) -> Float[Array, "arms shared"]:
        """The gaps' loadings on what the arms share."""
        loadings = self.slope[:, None] * self.scores.shared
        return loadings - jnp.sum(jnp.where(self.leader[:, None], loadings, 0), 0)

    @property
    def own_variance(self) -> PerArm:
        """The part of each score's variance that no other arm shares."""
        return jnp.sum(self.scores.own**2, -1)

    @property
    def variance(self) -> PerArm:
        """Each gap's variance; zero for the leader."""
        own = self.slope**2 * self.own_variance
        return jnp.where(self.leader, 0, jnp.sum(self.shared**2, -1) + own + self.at_leader(own))

    def at_leader(self, values: Array) -> Array:
        """The leader's entry along the last axis."""
        return jnp.sum(jnp.where(self.leader, values, 0), -1)


def gaps_to_leader(belief: Belief, context: Context, available: Bool[Array, " arms"]) -> Gaps:
    """The gaps to the leader: the available arm that pays most at its mean score, or the least certain of such."""
    scores = belief.scores(context)
    reward = belief.rewards(context, scores.mean)
    leader = first(best_arms(scores.sd, best_arms(reward, available)))
    target = jnp.sum(jnp.where(leader, reward, 0))

    def with_slope(at: PerArm) -> tuple[PerArm, PerArm]:
        return jax.jvp(lambda score: belief.rewards(context, score), (at,), (jnp.ones_like(at),))

    # Halley's steps toward the tie. On a log or logit link a step is 2 tanh(distance / 2), and cannot overshoot.
    tie = scores.mean
    for _ in range(2):
        (value, slope), (_, bend) = jax.jvp(with_slope, (tie,), (jnp.ones_like(tie),))
        newton = (target - value) / _nonzero(slope)
        step = newton / jnp.maximum(1 + newton * bend / (2 * _nonzero(slope)), 0.25)
        reach = 4 * scores.sd
        tie = jnp.clip(tie + jnp.where(jnp.isfinite(step), step, 0), scores.mean - reach, scores.mean + reach)
    value, slope = with_slope(tie)
    mean = jnp.minimum(value - target + slope * (scores.mean - tie), 0)
    # An arm whose reward is flat or undefined at the tie cannot catch up.
    usable = jnp.isfinite(mean) & jnp.isfinite(slope)
    return Gaps(scores, reward, leader, jnp.where(usable, mean, reward - target), jnp.where(usable, slope, 0))


def first(mask: Bool[Array, " arms"]) -> Bool[Array, " arms"]:
    """Keep only the first true entry."""
    position = jnp.arange(mask.size)
    return position == jnp.min(jnp.where(mask, position, mask.size))


def alike(scores: Scores, reward: PerArm, arm: Bool[Array, " arms"]) -> Bool[Array, " arms"]:
    """The arms with the same reward, sd and noise as the masked one, which an approximation must treat equally."""
    traits = jnp.stack([reward, scores.sd, scores.noise])
    return jnp.isclose(traits, jnp.sum(jnp.where(arm, traits, 0), -1, keepdims=True), 1e-12, 0).all(0) | arm


def _nonzero(slope: PerArm) -> PerArm:
    return jnp.where(slope == 0, TINY, slope)
