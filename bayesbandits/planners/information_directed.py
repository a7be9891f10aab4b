"""Information-directed sampling, in its variance-based form."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.best import best_arms
from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.data.checks import whole_number
from bayesbandits.numerics import make_key
from bayesbandits.planners.gaps import TINY, alike, first
from bayesbandits.planners.protocol import Planner, Situation, check_setting

_MOST_DRAWS = 2**16


@dataclasses.dataclass(frozen=True)
class InformationDirected(Planner):
    """Mix at most two arms, so as to minimise (expected regret)² / (information about which arm is best).

    An arm's information is Var(E[score | best arm]) / (var(score) + noise). It needs no horizon, and will play an
    arm that cannot be the best when that is the cheapest way to learn.

    Attributes:
        draws: The number of joint posterior draws behind both estimates. They change only after an outcome, so the
            mixture is a function of the planner's state, and propensities are exact.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["a", "b"]), bb.InformationDirected(), seed=0)
        >>> _ = agent.update(None, ["a", "b"] * 20, [0, 1] * 20)
        >>> agent.choose().arm
        'b'
    """

    draws: int = 128

    sees_pending: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_setting(self, "draws", whole_number, 8, _MOST_DRAWS)

    def start(self, plan: None, belief: Belief) -> Array:
        return jnp.zeros((), int)

    def observe(self, situation: Situation, arm: Array, outcome: Array) -> Array:
        return situation.state + 1

    def probabilities(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        belief, context, available = situation.belief, situation.context, situation.available
        scores = belief.scores(context)
        moves = scores.moves(make_key(situation.state), self.draws // 2)
        rewards = jax.vmap(lambda move: belief.rewards(context, scores.mean + move))(moves)
        rewards = jnp.where(available, rewards, -jnp.inf)
        regret = jnp.mean(rewards.max(-1, keepdims=True) - rewards, 0)
        information = _explained_variance(moves, rewards.argmax(-1)) / jnp.maximum(scores.sd**2 + scores.noise, TINY)

        one, other, share = least_ratio(regret, information, available)
        reward = belief.rewards(context, scores.mean)
        twins = (available & alike(scores, reward, arm) for arm in (one, other))
        one, other = (mask / jnp.sum(mask, dtype=float) for mask in twins)
        return jnp.where(jnp.isnan(regret).any(), jnp.nan, (1 - share) * one + share * other)


def least_ratio(regret: PerArm, information: PerArm, available: Bool[Array, " arms"]) -> tuple[Array, Array, Array]:
    """The two arms, as masks, and the second one's chance, that minimise regret² / information.

    The best mixture lies on an edge of the arms' convex hull. From the greedy arm, finding the best partner of the
    last one found reaches that edge in a few passes, each linear in the number of arms.
    """
    regret = jnp.where(available, regret, 0)
    regret /= jnp.maximum(regret.max(), TINY)
    information = information / jnp.maximum(information.max(), TINY) + 1e-12
    one = other = first(best_arms(-regret, available))
    for _ in range(3):
        one = other
        cost, gain = (jnp.sum(jnp.where(one, part, 0)) for part in (regret, information))
        extra_cost, extra_gain = regret - cost, information - gain
        # The ratio is convex in the share, and stationary at cost / extra_cost - 2 gain / extra_gain.
        inner = jnp.clip(cost / extra_cost - 2 * gain / extra_gain, 0, 1)
        share = jnp.where(extra_cost * extra_gain > 0, inner, (extra_cost < 0) | (extra_gain > 0))
        other = first(best_arms(-((cost + share * extra_cost) ** 2) / (gain + share * extra_gain), available))
    return one, other, jnp.sum(jnp.where(other, share, 0))


def _explained_variance(moves: Float[Array, "draws arms"], best: Array) -> PerArm:
    """Var(E[move | best arm]), for moves whose mean is zero."""
    draws, arms = moves.shape
    # With more arms than draws, groups are numbered by their first draw, so the cost stays linear in the arms.
    group = best if arms <= draws else (best[:, None] == best).argmax(-1)
    members = (group == jnp.arange(min(arms, draws))[:, None]).astype(float)
    return jnp.sum((members @ moves) ** 2 / jnp.maximum(members.sum(-1, keepdims=True), 1), 0) / draws
