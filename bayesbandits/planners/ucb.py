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

    On the linear belief this is LinUCB, x · m + α √(xᵀ Σ x), and on the neural belief NeuralUCB. The bound is
    taken on the link scale and then turned into a reward: the best that any score in the interval gives.

    Attributes:
        alpha: the width of the bound. By default the belief's own: 1.5, or less for a neural one.
    """

    alpha: float | None = None

    randomised: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.alpha is not None:
            check_setting(self, "alpha", real_number)

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        belief, context = situation.belief, situation.context
        scores = belief.scores(context)
        width = (belief.exploration[0] if self.alpha is None else self.alpha) * scores.sd
        return belief.best_rewards(context, scores.mean, width)
