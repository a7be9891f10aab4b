"""Greedy play with a fixed share of random choices."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from bayesbandits.beliefs.best import share_of_best
from bayesbandits.beliefs.protocol import PerArm
from bayesbandits.data.checks import real_number
from bayesbandits.planners.protocol import Planner, Situation, check_setting


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Planner):
    """Play the arm with the highest posterior mean reward, or with chance `epsilon` any available arm.

    Attributes:
        epsilon: The probability of choosing uniformly at random, from 0 to 1.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["a", "b"]), bb.EpsilonGreedy(0.1), seed=0)
        >>> _ = agent.update(None, ["a", "b"], [0, 1])
        >>> decision = agent.choose()
        >>> decision.arm, round(decision.propensity, 2)
        ('b', 0.95)
    """

    epsilon: float = 0.05

    def __post_init__(self) -> None:
        check_setting(self, "epsilon", real_number, most=1)

    def probabilities(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        available = situation.available
        greedy = share_of_best(situation.belief.moments(situation.context).mean, available)
        return (1 - self.epsilon) * greedy + self.epsilon * available / jnp.sum(available)
