"""The two forms of the neural belief: a covariance for each output layer, or one over all the weights."""

from typing import ClassVar, NamedTuple

import optax
from jaxtyping import Array

from bayesbandits.beliefs.neural.base import NeuralBelief
from bayesbandits.beliefs.neural.network import Heads, Inputs
from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.numerics import pytree


class Training(NamedTuple):
    """The weights being trained, their moving average, which makes the decisions, and Adam's moments."""

    weights: Weights
    average: Weights
    adam: optax.OptState


@pytree
class LastLayerBelief(NeuralBelief[Training]):
    """The default form, whose uncertainty comes from the gradient of the output layer alone.

    Each head has a full covariance of its own, so a round's cost is linear in the size of the trunk.
    """

    @property
    def weights(self) -> Weights:
        return self.learner.average

    @property
    def exploration(self) -> tuple[float, float]:
        return 1.25, 0.4

    def linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        return self.settings.network.linearised_in_heads(self.weights, inputs, head)


@pytree
class FullBelief(NeuralBelief[Weights]):
    """NeuralUCB and NeuralTS as in Shumway's "An Exploration of Contextual Bandits" (2025), appendices D and E.

    Z = λ I + Σ g gᵀ / m over all the weights, and σ² = gᵀ Z⁻¹ g / m.
    """

    _independent: ClassVar[bool] = True

    @property
    def weights(self) -> Weights:
        return self.learner

    @property
    def exploration(self) -> tuple[float, float]:
        return 1.0, 1.0

    def linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        return self.settings.network.linearised(self.weights, inputs, head)
