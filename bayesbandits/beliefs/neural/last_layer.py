"""The default form: uncertainty from the output layer's gradient."""

from typing import NamedTuple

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
class LastLayerBelief(NeuralBelief):
    """Each head has a full covariance of its own, so a round's cost is linear in the size of the trunk."""

    @property
    def weights(self) -> Weights:
        return self.learner.average

    @property
    def exploration(self) -> tuple[float, float]:
        return 1.25, 0.4

    def linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        return self.settings.network.linearised_in_heads(self.weights, inputs, head)
