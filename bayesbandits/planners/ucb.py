"""Optimism in the face of uncertainty."""

import dataclasses
from typing import ClassVar

from jaxtyping import PRNGKeyArray

from bayesbandits.beliefs.protocol import PerArm
from bayesbandits.data.checks import real_number
from bayesbandits.planners.protocol import Planner, Situation, check_setting


@dataclasses.dataclass(frozen=True)
class UCB(Planner):
    """Play the arm whose reward can be highest within `alpha` standard deviations of its mean score.

    On the linear belief this is LinUCB, x · m + α √(xᵀ Σ x), and on the neural belief NeuralUCB. The interval is
    taken on the link scale, and the bound is the best reward that any score in it gives.

    Attributes:
        alpha: Half the interval's width, in standard deviations. By default 1.5, or less for a neural belief.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["known", "untried"]), bb.UCB(alpha=2.0))
        >>> _ = agent.update(None, ["known"] * 20, [1, 1, 1, 0] * 5)
        >>> agent.choose().arm
        'untried'
    """

    alpha: float | None = None

    randomised: ClassVar[bool] = False
    sees_pending: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.alpha is not None:
            check_setting(self, "alpha", real_number)

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        belief, context = situation.belief, situation.context
        scores = belief.scores(context)
        width = (belief.exploration[0] if self.alpha is None else self.alpha) * scores.sd
        return belief.best_rewards(context, scores.mean, width)
