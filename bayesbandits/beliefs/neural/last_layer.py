"""The default form: Adam on small replayed batches, and uncertainty from the output layer's gradient."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool

from bayesbandits.beliefs.neural import uncertainty
from bayesbandits.beliefs.neural.base import NeuralBelief
from bayesbandits.beliefs.neural.network import Heads, Inputs, Network, Weights, cut
from bayesbandits.numerics import make_key, pytree

# The width at which the defaults were chosen. Wider layers are scaled to behave like it.
WIDTH = 64
_BATCH = 32
# The large epsilon lets the weights come to rest once the gradients are small.
_ADAM = optax.scale_by_adam(0.9, 0.99, 1e-4)
# The number of rows after which training starts to slow down.
_EARLY_ROWS = 300
_DECAY, _GROUP_LASSO = 1.2, 1.5
# Hidden layers decay toward this share of their initial weights: at zero a network has no gradient to recover by.
_ANCHOR = 0.5
# No weight of a network that still learns comes near this.
_WILD_WEIGHT = 1e4


class Learner(NamedTuple):
    """The weights being trained, their moving average, which makes the decisions, and Adam's moments."""

    weights: Weights
    average: Weights
    adam: optax.OptState


@pytree
class LastLayerBelief(NeuralBelief):
    """Each head has a full covariance of its own, so a round's cost is linear in the size of the trunk."""

    @staticmethod
    def covariance_shape(network: Network) -> tuple[int, int]:
        return network.heads, network.head_size

    @property
    def weights(self) -> Weights:
        return self.learner.average

    @property
    def exploration(self) -> tuple[float, float]:
        return 1.25, 0.4

    @property
    def healthy(self) -> Bool[Array, ""]:
        return super().healthy & (jnp.max(jnp.abs(self.weights)) < _WILD_WEIGHT)

    @staticmethod
    def _learner_at(weights: np.ndarray) -> Learner:
        return Learner(jnp.asarray(weights), jnp.asarray(weights), _ADAM.init(weights))

    def _linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        return self.settings.network.linearised_in_heads(self.weights, inputs, head)

    def _roots_without(self, heads: Array) -> uncertainty.Roots:
        prior = jnp.eye(self.roots.shape[-1]) * self.settings.prior_precision**-0.5
        return jnp.where(heads[:, None, None], prior, self.roots)

    @property
    def _penalty(self) -> Array:
        """Noisy outcomes and overconfident forecasts call for a smoother network, and more rows for less of a prior."""
        likelihood, rows = self.settings.likelihood, self.replay.span
        noise = 5 * likelihood.noisiness(self.tally) + 0.002
        caution = jnp.exp(jnp.minimum(15 * likelihood.overconfidence(self.tally, rows), 3))
        return self.settings.regularisation * noise * caution / (self.tally.arms * (rows + 500))

    def _trained(self) -> Learner:
        settings, network, rows = self.settings, self.settings.network, self.replay.span
        key, slowing = jax.random.fold_in(make_key(settings.seed), self.replay.count), 1 + rows / _EARLY_ROWS
        schedule = settings.learning_rate / slowing**0.6, 1 / (1 + rows / 50), self._penalty
        rate, averaging, penalty = (number.astype(jnp.float32) for number in schedule)
        # A head sees one row in K, so it takes longer steps.
        haste = jnp.sqrt(jnp.minimum(1.0 if network.shared else self.tally.arms, 36)).astype(jnp.float32)
        in_heads = network.owned_by(np.ones(network.heads, bool))

        def step(index: Array, learner: Learner) -> Learner:
            batch = self.replay.draw(jax.random.fold_in(key, index), _BATCH, with_newest=index == 0)
            inputs, head = self._inputs(batch.raw), self._head(batch.arm)
            output, pull_back = jax.vjp(lambda weights: network.scores(weights, inputs, head), learner.weights)
            shares = batch.weight / jnp.maximum(batch.weight.sum(), 1e-300)
            residual = settings.likelihood.residual(self.tally, output, batch.outcome)
            (gradient,) = pull_back((shares * residual).astype(jnp.float32))
            gradient += penalty * _penalty_gradient(network, learner.weights)
            direction, adam = _ADAM.update(gradient, learner.adam)
            weights = learner.weights - rate * jnp.where(in_heads, haste, 1) * _relative_rates(network) * direction
            return Learner(weights, optax.incremental_update(weights, learner.average, averaging), adam)

        # More steps early on, when each row changes much. The fraction is rounded at random.
        steps = 1 + 8 / slowing + jax.random.uniform(key)
        return jax.lax.fori_loop(0, steps.astype(int), step, self.learner)


def _input_layer(network: Network) -> int | None:
    """Which of the trunk's parameters has a row for each input."""
    shapes = enumerate(network.body.trunk_shapes)
    return next((index for index, shape in shapes if len(shape) == 2 and shape[0] == network.body.inputs), None)


def _penalty_gradient(network: Network, weights: Weights) -> Weights:
    """Weight decay, and a group lasso on each input's weights, which silences the inputs that do not help."""
    parts, starts = cut(weights, network.shapes), np.split(network.start(), np.cumsum(_sizes(network)))
    pulls = [_DECAY * (part.ravel() - _ANCHOR * start) for part, start in zip(parts, starts, strict=False)]
    if (index := _input_layer(network)) is not None:
        inverse_length = jax.lax.rsqrt(jnp.sum(parts[index] ** 2, -1, keepdims=True) + 1e-8)
        pulls[index] = (parts[index] * (_DECAY + _GROUP_LASSO * inverse_length)).ravel()
    return jnp.concatenate(pulls)


def _relative_rates(network: Network) -> np.ndarray:
    """Adam moves every weight about equally far, so a unit that reads a wide layer must take smaller steps."""
    fans = [math.prod(shape[:-1]) for shape in network.body.trunk_shapes] + [network.head_size - 1]
    if (index := _input_layer(network)) is not None:
        fans[index] = 1
    return np.repeat((WIDTH / np.maximum(fans, WIDTH)).astype(np.float32), _sizes(network))


def _sizes(network: Network) -> list[int]:
    return [math.prod(shape) for shape in network.shapes]
