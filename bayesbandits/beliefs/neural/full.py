"""NeuralUCB and NeuralTS as in Shumway's "An Exploration of Contextual Bandits" (2025), appendices D and E."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayesbandits.beliefs.neural import uncertainty
from bayesbandits.beliefs.neural.base import NeuralBelief
from bayesbandits.beliefs.neural.network import Heads, Inputs, Network, Weights
from bayesbandits.beliefs.neural.replay import Examples
from bayesbandits.numerics import pytree

_CHUNK = 256
_HALVINGS = 6


@pytree
class FullBelief(NeuralBelief):
    """Z = λ I + Σ g gᵀ / m over all the weights, σ² = gᵀ Z⁻¹ g / m, and the loss ½ Σ (f − r)² + (m λ / 2) ‖θ − θ₀‖².

    The precision that is kept is P = m Z. It is also the Gauss-Newton matrix of the loss, so each row is followed
    by one step along −P⁻¹ ∇loss, halved until the loss falls. For a linear network that step lands on the minimum.
    The paper leaves the optimiser open. With binary outcomes the loss is logistic, and g gᵀ is weighted by p (1 − p).
    """

    _independent: ClassVar[bool] = True

    @staticmethod
    def covariance_shape(network: Network) -> tuple[int, int]:
        return 1, network.size

    @property
    def weights(self) -> Weights:
        return self.learner

    @property
    def exploration(self) -> tuple[float, float]:
        return 1.0, 1.0

    @staticmethod
    def _learner_at(weights: np.ndarray) -> Weights:
        return jnp.asarray(weights)

    def _linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        return self.settings.network.linearised(self.weights, inputs, head)

    def _roots_without(self, heads: Array) -> uncertainty.Roots:
        return uncertainty.reset(self.roots, self.settings.network.owned_by(heads), self.settings.prior_precision)

    def _trained(self) -> Weights:
        settings, (root,) = self.settings, self.roots
        # Once rows are overwritten, those that are held stand in for them.
        stand_in = self.replay.mass / self._summed(lambda rows: rows.weight.sum())

        def misfit(weights: Weights, rows: Examples) -> Array:
            output = settings.network.scores(weights, self._inputs(rows.raw), self._head(rows.arm)).astype(float)
            return -stand_in * rows.weight @ settings.likelihood.log_likelihood(self.tally, output, rows.outcome)

        def penalty(weights: Weights) -> Array:
            return settings.prior_precision / 2 * jnp.sum((weights.astype(float) - settings.network.start()) ** 2)

        def loss(weights: Weights) -> Array:
            return penalty(weights) + self._summed(lambda rows: misfit(weights, rows))

        before, gradient = self._summed(lambda rows: jax.value_and_grad(misfit)(self.weights, rows))
        before, gradient = before + penalty(self.weights), gradient + jax.grad(penalty)(self.weights)
        step = (settings.learning_rate * root @ (gradient @ root)).astype(jnp.float32)

        def halved(search: tuple[Array, Array]) -> tuple[Array, Array]:
            # The slack is float32's rounding, which would otherwise reject a small but exact step.
            tries = search[0] + 1
            return tries, loss(self.weights - jnp.ldexp(step, -tries)) <= before + 1e-7 * jnp.abs(before)

        start = jnp.int32(-1), jnp.array(False)
        tries, fell = jax.lax.while_loop(lambda search: ~search[1] & (search[0] < _HALVINGS), halved, start)
        # A step that is not finite is taken too, so that it is reported.
        return jnp.where(fell | ~jnp.isfinite(step), self.weights - jnp.ldexp(step, -tries), self.weights)

    def _summed(self, function: Callable[[Examples], Any]) -> Any:
        """The sum of `function` over the replay, in as many chunks as hold rows."""

        def chunk(index: Array | int) -> Any:
            return function(self.replay.at_ages(index * _CHUNK + np.arange(_CHUNK)))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, 0))
        count = (self.replay.held + _CHUNK - 1) // _CHUNK
        return jax.lax.fori_loop(0, count, lambda index, total: jax.tree.map(jnp.add, total, chunk(index)), zeros)
