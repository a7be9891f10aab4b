"""Lookahead: the value of information of a block of pulls, for problems of any size."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayesbandits.beliefs.best import best_arms
from bayesbandits.beliefs.protocol import Belief, PerArm, Scores
from bayesbandits.numerics import pytree, static
from bayesbandits.planners.backup import expected_gain
from bayesbandits.planners.gaps import TINY, Gaps, first, gaps_to_leader
from bayesbandits.planners.horizon import HorizonPlanner
from bayesbandits.planners.normal_index import bonus, pulls_seen
from bayesbandits.planners.protocol import Situation

# A fixed block of pulls undervalues information, since play could stop early: the exact discounted index has about
# twice the bonus. This factor makes up part of the difference. With a horizon it did not lower regret.
DISCOUNTED_GAIN = 3.0
# With no horizon, the run may end sooner than is planned for, and what is learned too early is then wasted.
_OPEN_ENDED_GAIN = 0.8
# A block has `_BLOCK` pulls plus `_BLOCK_GROWTH` for each pull seen, and at most `_LONGEST_BLOCK` of the later rounds.
_BLOCK, _BLOCK_GROWTH, _LONGEST_BLOCK = 2.0, 0.5, 0.2
_ANCHOR_ROUNDS = 16  # how often the state's `anchor` is replaced
_OVERLAP_MEMORY = 256  # about how many rounds its `overlap` averages over


@pytree
class _Plan:
    width: int = static()


class _State(NamedTuple):
    made: Int[Array, ""]
    # The mean squared correlation between a gap in one round's context and in another's.
    overlap: Float[Array, ""]
    anchor: Float[Array, "arms width"]  # the earlier context that each new one is compared with


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookahead(HorizonPlanner):
    """A multi-step knowledge gradient: play the arm with the highest reward plus value of information.

    Information about an arm's own parameters is valued by its index: the policy of pulling it for as long as it may
    be the best. Information about shared parameters is valued by how far a block of pulls would move the gaps to the
    leading arm, so an arm may be played for what it tells about another. Later rounds count in proportion to how
    correlated their contexts are with this one. It runs on every belief, at a cost linear in the number of arms.

    Attributes:
        horizon: The number of decisions left, if that is known.
        discount: The discount factor per decision, in place of a horizon. With neither, it plans for 400 decisions,
            or for as many as the belief has rows, pending ones included, once that is more.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["known", "untried"]), bb.Lookahead(horizon=500))
        >>> _ = agent.update(None, ["known"] * 20, [1, 1, 1, 0, 0] * 4)
        >>> agent.choose().arm
        'untried'
    """

    randomised: ClassVar[bool] = False
    sees_pending: ClassVar[bool] = True

    def solve(self, belief: Belief, width: int, progress: bool) -> _Plan:
        return _Plan(width)

    def start(self, plan: _Plan, belief: Belief) -> _State:
        return _State(jnp.zeros((), int), jnp.ones(()), jnp.zeros((belief.n_arms, plan.width)))

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        return self.worth(situation, gaps_to_leader(situation.belief, situation.context, situation.available))

    def worth(self, situation: Situation, gaps: Gaps) -> PerArm:
        """Each arm's reward plus the value of its information."""
        made, overlap, _ = situation.state
        later, gain = self.later_rounds(situation, made) * overlap, 1 if self.discount is None else DISCOUNTED_GAIN
        # Behind a convex link, an uncertain arm pays more than at its mean score, and its pulls tell as much more.
        mean = situation.belief.moments(situation.context).mean
        excess = jnp.where(mean > gaps.reward + 1e-9 * jnp.abs(mean), jnp.nan_to_num(mean - gaps.reward, posinf=0), 0)
        noise = gaps.scores.noise * jnp.where((excess > 0) & (gaps.reward > 0), gaps.reward / mean, 1)
        gaps = gaps._replace(scores=gaps.scores._replace(noise=noise))
        own_gain = _OPEN_ENDED_GAIN if self.horizon is None and self.discount is None else 1
        return excess + worth_of_arms(gaps, situation.available, later, gain, own_gain)

    def later_rounds(self, situation: Situation, made: Array) -> Float[Array, ""]:
        """The decisions that can use what this one teaches."""
        waiting = 0 if situation.pending is None else situation.pending.count.sum()
        if self.horizon is not None:
            # As many decisions as wait now will be made before this one's outcome is known.
            return jnp.maximum(self.rounds_left(made) - 1 - jnp.where(made < self.horizon, waiting, 0), 0)
        seen = situation.belief.rows_seen(situation.context)
        return self.rounds_left(made if seen is None else seen + waiting) - 1

    def advance(self, situation: Situation, arm: Array) -> _State:
        (made, overlap, anchor), context = situation.state, situation.context
        if not context.size:
            return _State(made + 1, overlap, anchor)
        here, there = (situation.belief.scores(at) for at in (context, anchor if context.ndim == 2 else anchor[0]))
        total, count = _squared_correlations(here, there, situation.available, arm)
        rate = jnp.where((made > 0) & (count > 0), 1 / jnp.minimum(made + 1, _OVERLAP_MEMORY), 0)
        overlap += rate * (total / jnp.maximum(count, 1) - overlap)
        return _State(made + 1, overlap, jnp.where(made % _ANCHOR_ROUNDS == 0, context, anchor))


def worth_of_arms(
    gaps: Gaps, available: Bool[Array, " arms"], later: Array, gain: float = 1, own_gain: float = 1
) -> PerArm:
    """Each arm's reward plus the value of its information, when that can be used in `later` more rounds."""
    worth = gaps.at_leader(gaps.reward) + gaps.mean
    if gaps.scores.own.size:
        own_sd = jnp.abs(gaps.slope) * gaps.own_variance / jnp.maximum(gaps.scores.sd, TINY)
        worth += own_gain * own_sd * bonus(pulls_seen(gaps.scores), 1 + later, discounted=False)
    if gaps.scores.shared.size:
        worth += _knowledge_gradient(gaps, available, later, gain)
    return worth


def block_of_pulls(scores: Scores, later: Array) -> PerArm:
    """How many pulls of each arm to look ahead by. One alone seldom changes a decision, so it would look worthless."""
    return jnp.clip(jnp.minimum(_BLOCK + _BLOCK_GROWTH * pulls_seen(scores), _LONGEST_BLOCK * later), 1)


def _knowledge_gradient(gaps: Gaps, available: Bool[Array, " arms"], later: Array, gain: float) -> PerArm:
    """The knowledge gradient of a block of k pulls, per pull, for the parameters that arms share.

    The block moves gap j with sd σ = |cov(gap j, score)| / √(var(score) + noise / k), which gains σ ψ(gap / σ) in
    every later round. An arm gets the larger gain of its own gap and the strongest rival's. The leader gets the
    largest of all.
    """
    scores, loadings, seen = gaps.scores, gaps.shared, pulls_seen(gaps.scores)
    pulls = block_of_pulls(scores, later)
    scale = 1 / jnp.maximum(scores.sd * jnp.sqrt(1 + seen / pulls), TINY)

    def expected_improvement(gap: Array, covariance: PerArm, scale: Array) -> PerArm:
        moved = jnp.maximum(jnp.abs(covariance) * scale, TINY)
        return moved * expected_gain(jnp.maximum(gap / moved, -30))

    rivals, repeats = available & ~gaps.leader, gain * later / pulls
    direct = expected_improvement(gaps.mean, jnp.sum(loadings * scores.shared, -1), scale)
    free = expected_improvement(
        gaps.mean, jnp.sum(loadings * gaps.at_leader(scores.shared.T), -1), gaps.at_leader(scale)
    )
    rival = first(best_arms(gaps.mean + repeats * direct, rivals))
    covariance = jnp.sum(jnp.sum(jnp.where(rival[:, None], loadings, 0), 0) * scores.shared, -1)
    indirect = expected_improvement(jnp.sum(jnp.where(rival, gaps.mean, 0)), covariance, scale)
    return repeats * jnp.where(gaps.leader, jnp.max(jnp.where(rivals, free, 0)), jnp.maximum(direct, indirect))


def _squared_correlations(here: Scores, there: Scores, available: Array, arm: Array) -> tuple[Array, Array]:
    """The sum of corr²(gap here, gap there) over the other arms' gaps to `arm`, and the number of its terms."""

    def covariance(one: Scores, other: Scores) -> PerArm:
        own = jnp.sum(one.own * other.own, -1)
        return jnp.sum((one.shared - one.shared[arm]) * (other.shared - other.shared[arm]), -1) + own + own[arm]

    variances = covariance(here, here) * covariance(there, there)
    counted = available & (jnp.arange(available.size) != arm) & (variances > 0) & jnp.isfinite(variances)
    return jnp.sum(jnp.where(counted, covariance(here, there) ** 2 / variances, 0)), counted.sum()
