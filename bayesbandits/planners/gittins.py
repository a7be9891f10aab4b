"""The Gittins index, discounted or with a finite horizon."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, Context, PerArm
from bayesbandits.data.checks import positive_number
from bayesbandits.planners import beta_index, normal_index
from bayesbandits.planners.beta_index import BetaIndex
from bayesbandits.planners.horizon import HorizonPlanner
from bayesbandits.planners.protocol import Situation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gittins(HorizonPlanner):
    """Play the arm with the highest Gittins index: the fixed reward at which retiring from that arm breaks even.

    With a discount and independent arms this is the Bayes-optimal policy, and with a horizon it is close to it.
    Beta-Bernoulli arms get their own index. Every other arm gets that of an independent normal arm on the link
    scale, so where arms share parameters or contexts vary, `Lookahead` does better.

    Attributes:
        horizon: The number of decisions left, if that is known.
        discount: The discount factor per decision, in place of a horizon. With neither, it plans for 400 decisions,
            or for as many as it has made once that is more.

    Example:
        >>> import bayesbandits as bb
        >>> round(bb.Gittins(discount=0.9).beta_index(1, 1), 4)
        0.7029
    """

    randomised: ClassVar[bool] = False
    sees_pending: ClassVar[bool] = True

    def solve(self, belief: Belief, width: int, progress: bool) -> BetaIndex | None:
        counts = belief.beta_counts()
        return None if counts is None else beta_index.table_for(*counts, self.discount)

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        belief, context, rounds = situation.belief, situation.context, self.rounds_left(situation.state)
        if situation.plan is not None:
            return beta_indices(situation.plan, belief, context, rounds)
        scores = belief.scores(context)
        reach = scores.sd * normal_index.bonus(normal_index.pulls_seen(scores), rounds, self.discount is not None)
        return belief.best_rewards(context, scores.mean, reach)

    def beta_index(self, a: float, b: float) -> float:
        """The index of a Bernoulli arm whose rate is Beta(a, b), at the first decision, to five digits.

        Args:
            a: The Beta distribution's first parameter: prior plus observed successes.
            b: Its second: prior plus observed failures.

        Returns:
            The index, as a success rate.
        """
        a, b = positive_number(a, "Gittins.beta_index's a"), positive_number(b, "Gittins.beta_index's b")
        return beta_index.solve_index(a, b, self.first_rounds, self.discount is not None)

    def normal_index(self, mean: float, sd: float, noise_sd: float = 1.0) -> float:
        """The index of a normal arm whose mean has this posterior, at the first decision, to four digits.

        Args:
            mean: The posterior mean of the arm's expected reward.
            sd: Its posterior standard deviation.
            noise_sd: The standard deviation of one outcome.

        Returns:
            The index, in units of reward.
        """
        sd = positive_number(sd, "Gittins.normal_index's sd")
        noise_sd = positive_number(noise_sd, "Gittins.normal_index's noise_sd")
        bonus = normal_index.solve_bonus((noise_sd / sd) ** 2, self.first_rounds, self.discount is not None)
        return mean + sd * bonus.item() * (self.first_rounds > 1)


def beta_indices(table: BetaIndex, belief: Belief, context: Context, rounds: Array) -> PerArm:
    """Each Beta arm's index, in units of reward."""
    a, b = belief.beta_counts()  # type: ignore[misc]
    mean, sd = belief.moments(context)
    rising = belief.rewards(context, jnp.ones_like(a)) >= belief.rewards(context, -jnp.ones_like(a))
    return mean + sd * table.bonus(jnp.where(rising, a, b), jnp.where(rising, b, a), rounds)
