"""NeuralUCB and NeuralTS as in Shumway's "An Exploration of Contextual Bandits" (2025), appendices D and E."""

from typing import ClassVar

from jaxtyping import Array

from bayesbandits.beliefs.neural.base import NeuralBelief
from bayesbandits.beliefs.neural.network import Heads, Inputs
from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.numerics import pytree


@pytree
class FullBelief(NeuralBelief):
    """Z = λ I + Σ g gᵀ / m over all the weights, σ² = gᵀ Z⁻¹ g / m."""

    _independent: ClassVar[bool] = True

    @property
    def weights(self) -> Weights:
        return self.learner

    @property
    def exploration(self) -> tuple[float, float]:
        return 1.0, 1.0

    def linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        return self.settings.network.linearised(self.weights, inputs, head)
