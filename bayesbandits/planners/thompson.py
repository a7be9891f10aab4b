"""Posterior sampling."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from bayesbandits.beliefs.best import share_of_best
from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.data.checks import real_number
from bayesbandits.planners.protocol import PROPENSITY_DRAWS, Planner, Situation, check_setting


@dataclasses.dataclass(frozen=True)
class Thompson(Planner):
    """Play the best arm under one joint draw from the belief: LinTS on the linear belief, NeuralTS on the neural.

    The propensity is exact on particles and between two arms whose difference is normal. It is found by quadrature
    for independent Beta and Gamma arms, and is otherwise estimated from draws.

    Attributes:
        scale: Multiplies the standard deviation of the draw. By default 1, or less for a neural belief.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["a", "b"]), bb.Thompson(), seed=0)
        >>> _ = agent.update(None, ["a", "b"] * 20, [0, 1] * 20)
        >>> agent.choose().arm
        'b'
    """

    scale: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None:
            check_setting(self, "scale", real_number)

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        return situation.belief.draw(key, situation.context, self._scale(situation.belief))

    def probabilities(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        belief, available = situation.belief, situation.available
        if type(self).scores is not Thompson.scores:
            return super().probabilities(situation, key)
        if (exact := belief.chances_of_best(situation.context, available, self._scale(belief))) is not None:
            return exact

        def estimated() -> PerArm:
            # As in `Planner.probabilities`, the decision's own draw is one of the draws.
            others = belief.estimated_chances(
                jax.random.fold_in(key, 2), situation.context, available, self._scale(belief), PROPENSITY_DRAWS
            )
            return others + (share_of_best(self.scores(situation, key), available) - others) / PROPENSITY_DRAWS

        if (ranking := belief.ranking(situation.context)) is None:
            return estimated()
        sign = available * (3 - 2 * jnp.cumsum(available))  # +1 for the first available arm, -1 for the second
        gap = sign @ jnp.where(available, ranking.mean, 0)
        shared, own = (jnp.where(available[:, None], part, 0) for part in (ranking.shared, ranking.own))
        sd = self._scale(belief) * jnp.sqrt(jnp.sum((sign @ shared) ** 2) + jnp.sum(own**2))
        pair = available * jax.scipy.special.ndtr(sign * jnp.where(gap == 0, 0, gap / sd))
        return jax.lax.cond(available.sum() == 2, lambda: pair, estimated)

    def _scale(self, belief: Belief) -> float:
        return belief.exploration[1] if self.scale is None else self.scale
