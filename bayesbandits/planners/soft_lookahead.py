"""The default planner: `Lookahead`, with a share of decisions drawn at random so that its log can be evaluated."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from bayesbandits.beliefs.best import share_of_best
from bayesbandits.beliefs.protocol import PerArm
from bayesbandits.data.checks import real_number
from bayesbandits.planners.gaps import TINY, gaps_to_leader
from bayesbandits.planners.lookahead import Lookahead
from bayesbandits.planners.protocol import Planner, Situation, check_setting

# Of the decisions that explore, this share ignores the belief, which puts a floor under every propensity.
_UNIFORM = 0.01
# An arm that is z sds behind is drawn in proportion to Φ(-z times this). At 1, many arms that each have some chance
# of beating the leader take far more draws than their chances of being best, and regret is a tenth higher.
_SHARPNESS = 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftLookahead(Lookahead):
    """Play `Lookahead`'s arm, or with chance `explore` draw an arm that may well beat the leader.

    Every propensity is exact, and at least `explore / (100 × the number of available arms)`.

    Attributes:
        explore: The share of decisions that are drawn, from 0 to 1. More makes the log better for `evaluate`, at a
            cost in regret. At 0 an arm that is not chosen has no chance, though the planner still tries arms for
            what they teach.
        horizon: The number of decisions left, if that is known.
        discount: The discount factor per decision, in place of a horizon.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["a", "b"]), bb.SoftLookahead(explore=0.2))
        >>> _ = agent.update(None, ["a", "b"] * 50, [0, 1] * 50)
        >>> agent.probabilities(1).round(3).tolist()
        [[0.001, 0.999]]
    """

    explore: float = 0.1

    randomised: ClassVar[bool] = True
    scores = Planner.scores

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self, "explore", real_number, most=1)

    def probabilities(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        available = situation.available
        gaps = gaps_to_leader(situation.belief, situation.context, available)
        best = share_of_best(self.worth(situation, gaps), available)
        sds_behind = -gaps.mean / jnp.sqrt(gaps.variance + TINY**2)
        beats = jnp.where(available, jax.lax.erfc(_SHARPNESS * sds_behind / 2**0.5), 0)
        drawn = (1 - _UNIFORM) * beats / beats.sum() + _UNIFORM * available / available.sum()
        return (1 - self.explore) * best + self.explore * drawn
