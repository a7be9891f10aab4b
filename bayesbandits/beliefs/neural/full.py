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

    The paper leaves the optimiser open. The precision that is kept, P = m Z, is also the Gauss-Newton matrix of the
    loss, so the weights step along −P⁻¹ ∇loss, which for a linear network lands on the minimum. With binary
    outcomes the loss is logistic, and g gᵀ is weighted by p (1 − p).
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
        # A pass over c chunks comes every c rows, so a row costs one chunk on average.
        return jax.lax.cond(self.replay.count % self._chunks == 0, self._refitted, self._filtered)

    def _filtered(self) -> Weights:
        """A step that takes the earlier rows to be fitted already, which leaves the newest row's gradient."""
        return self.weights - self._step(jax.grad(self._misfit)(self.weights, self.replay.at_ages(np.arange(1))))

    def _refitted(self) -> Weights:
        """A step on the whole loss, halved until that falls."""
        settings = self.settings
        # Once rows are overwritten, those that are held stand in for them.
        stand_in = self.replay.mass / self._summed(lambda rows: rows.weight.sum())

        def misfit(weights: Weights, rows: Examples) -> Array:
            return stand_in * self._misfit(weights, rows)

        def penalty(weights: Weights) -> Array:
            return settings.prior_precision / 2 * jnp.sum((weights.astype(float) - settings.network.start()) ** 2)

        def loss(weights: Weights) -> Array:
            return penalty(weights) + self._summed(lambda rows: misfit(weights, rows))

        before, gradient = self._summed(lambda rows: jax.value_and_grad(misfit)(self.weights, rows))
        before, gradient = before + penalty(self.weights), gradient + jax.grad(penalty)(self.weights)
        step = self._step(gradient)

        def halved(search: tuple[Array, Array]) -> tuple[Array, Array]:
            # The slack is float32's rounding, which would otherwise reject a small but exact step.
            tries = search[0] + 1
            return tries, loss(self.weights - jnp.ldexp(step, -tries)) <= before + 1e-7 * jnp.abs(before)

        start = jnp.int32(-1), jnp.array(False)
        tries, fell = jax.lax.while_loop(lambda search: ~search[1] & (search[0] < _HALVINGS), halved, start)
        # A step that is not finite is taken too, so that it is reported.
        return jnp.where(fell | ~jnp.isfinite(step), self.weights - jnp.ldexp(step, -tries), self.weights)

    def _misfit(self, weights: Weights, rows: Examples) -> Array:
        output = self.settings.network.scores(weights, self._inputs(rows.raw), self._head(rows.arm)).astype(float)
        return -rows.weight @ self.settings.likelihood.log_likelihood(self.tally, output, rows.outcome)

    def _step(self, gradient: Weights) -> Weights:
        return (self.settings.learning_rate * (self.roots[0] @ (gradient @ self.roots[0]))).astype(jnp.float32)

    @property
    def _chunks(self) -> Array:
        return (self.replay.held + _CHUNK - 1) // _CHUNK

    def _summed(self, function: Callable[[Examples], Any]) -> Any:
        """The sum of `function` over the replay, in as many chunks as hold rows."""

        def chunk(index: Array | int) -> Any:
            return function(self.replay.at_ages(index * _CHUNK + np.arange(_CHUNK)))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, 0))
        return jax.lax.fori_loop(
            0, self._chunks, lambda index, total: jax.tree.map(jnp.add, total, chunk(index)), zeros
        )
