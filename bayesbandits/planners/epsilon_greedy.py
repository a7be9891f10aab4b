"""Greedy play with a fixed share of random choices."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from bayesbandits.beliefs.protocol import PerArm
from bayesbandits.data.checks import real_number
from bayesbandits.planners.protocol import Planner, Situation, check_setting, share_of_best


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Planner):
    """Play the arm with the highest posterior mean reward, or with chance `epsilon` any available arm."""

    epsilon: float = 0.05

    def __post_init__(self) -> None:
        check_setting(self, "epsilon", real_number, most=1)

    def probabilities(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        available = situation.available
        greedy = share_of_best(situation.belief.moments(situation.context).mean, available)
        return (1 - self.epsilon) * greedy + self.epsilon * available / jnp.sum(available)
