"""The default training: Adam on small replayed batches."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool

from bayesbandits.beliefs.neural import uncertainty
from bayesbandits.beliefs.neural.forms import LastLayerBelief, Training
from bayesbandits.beliefs.neural.network import Network
from bayesbandits.beliefs.neural.perceptron import Weights, cut
from bayesbandits.inference.neural.base import NeuralInference
from bayesbandits.numerics import make_key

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
# A weight this large means that training has diverged.
_WILD_WEIGHT = 1e4


class ReplayedAdam(NeuralInference[LastLayerBelief, Training]):
    """A few steps for each row, with a moving average of the weights, and a covariance for each head."""

    belief_type = LastLayerBelief

    def healthy(self, belief: LastLayerBelief) -> Bool[Array, ""]:
        return super().healthy(belief) & (jnp.max(jnp.abs(belief.weights)) < _WILD_WEIGHT)

    def _covariance_shape(self, network: Network) -> tuple[int, int]:
        return network.heads, network.head_size

    def _untrained(self, weights: np.ndarray) -> Training:
        return Training(jnp.asarray(weights), jnp.asarray(weights), _ADAM.init(weights))

    def _roots_without(self, belief: LastLayerBelief, heads: Array) -> uncertainty.Roots:
        prior = jnp.eye(belief.roots.shape[-1]) * belief.settings.prior_precision**-0.5
        return jnp.where(heads[:, None, None], prior, belief.roots)

    def _trained(self, belief: LastLayerBelief) -> Training:
        settings, network, rows = belief.settings, belief.settings.network, belief.replay.span
        key, slowing = jax.random.fold_in(make_key(settings.seed), belief.replay.count), 1 + rows / _EARLY_ROWS
        schedule = settings.learning_rate / slowing**0.6, 1 / (1 + rows / 50), _penalty(belief)
        rate, averaging, penalty = (number.astype(jnp.float32) for number in schedule)
        # A head sees one row in K, so it takes longer steps.
        head_rate = jnp.sqrt(jnp.minimum(1.0 if network.shared else belief.tally.arms, 36)).astype(jnp.float32)
        in_heads = network.owned_by(np.ones(network.heads, bool))

        def step(index: Array, learner: Training) -> Training:
            batch = belief.replay.draw(jax.random.fold_in(key, index), _BATCH, with_newest=index == 0)
            inputs, head = belief.inputs(batch.raw), belief.head(batch.arm)
            output, pull_back = jax.vjp(lambda weights: network.scores(weights, inputs, head), learner.weights)
            shares = batch.weight / jnp.maximum(batch.weight.sum(), 1e-300)
            residual = settings.likelihood.residual(belief.tally, output, batch.outcome)
            (gradient,) = pull_back((shares * residual).astype(jnp.float32))
            gradient += penalty * _penalty_gradient(network, learner.weights)
            direction, adam = _ADAM.update(gradient, learner.adam)
            weights = learner.weights - rate * jnp.where(in_heads, head_rate, 1) * _relative_rates(network) * direction
            return Training(weights, optax.incremental_update(weights, learner.average, averaging), adam)

        # More steps early on, when each row changes much. The fraction is rounded at random.
        steps = 1 + 8 / slowing + jax.random.uniform(key)
        return jax.lax.fori_loop(0, steps.astype(int), step, belief.learner)


def _penalty(belief: LastLayerBelief) -> Array:
    """The strength of regularisation, which rises with noise and overconfidence, and falls as rows accumulate."""
    likelihood, rows = belief.settings.likelihood, belief.replay.span
    noise = 5 * likelihood.noisiness(belief.tally) + 0.002
    caution = jnp.exp(jnp.minimum(15 * likelihood.overconfidence(belief.tally, rows), 3))
    return belief.settings.regularisation * noise * caution / (belief.tally.arms * (rows + 500))


def _input_layer(network: Network) -> int | None:
    """Which of the trunk's parameters has a row for each input."""
    shapes = enumerate(network.body.trunk_shapes)
    return next((index for index, shape in shapes if len(shape) == 2 and shape[0] == network.body.inputs), None)


def _penalty_gradient(network: Network, weights: Weights) -> Weights:
    """Weight decay, and a group lasso on each input's weights, which drives those of useless inputs to zero."""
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
