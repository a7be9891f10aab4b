"""Training as in Shumway's "An Exploration of Contextual Bandits" (2025), appendices D and E."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayesbandits.beliefs.neural import uncertainty
from bayesbandits.beliefs.neural.forms import FullBelief
from bayesbandits.beliefs.neural.network import Network
from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.beliefs.neural.replay import Examples
from bayesbandits.inference.neural.base import NeuralInference

_CHUNK = 256
_HALVINGS = 6


class GaussNewton(NeuralInference[FullBelief, Weights]):
    """Minimises ½ Σ (f − r)² + (m λ / 2) ‖θ − θ₀‖².

    The paper leaves the optimiser open. The precision that is kept, P = m Z, is also the Gauss-Newton matrix of the
    loss, so the weights step along −P⁻¹ ∇loss, which for a linear network lands on the minimum. With binary
    outcomes the loss is logistic, and g gᵀ is weighted by p (1 − p).
    """

    belief_type = FullBelief

    def _covariance_shape(self, network: Network) -> tuple[int, int]:
        return 1, network.size

    def _untrained(self, weights: np.ndarray) -> Weights:
        return jnp.asarray(weights)

    def _trained(self, belief: FullBelief) -> Weights:
        # A pass over c chunks comes every c rows, so a row costs one chunk on average.
        is_due = belief.replay.count % _chunks(belief) == 0
        return jax.lax.cond(is_due, lambda: _refitted(belief), lambda: _filtered(belief))

    def _roots_without(self, belief: FullBelief, heads: Array) -> uncertainty.Roots:
        return uncertainty.reset(belief.roots, belief.settings.network.owned_by(heads), belief.settings.prior_precision)


def _filtered(belief: FullBelief) -> Weights:
    """A step on the newest row's gradient alone, which assumes that the earlier rows are already fitted."""
    return belief.weights - _step(
        belief, jax.grad(_misfit, 1)(belief, belief.weights, belief.replay.at_ages(np.arange(1)))
    )


def _refitted(belief: FullBelief) -> Weights:
    """A step on the whole loss, halved until the loss falls."""
    settings = belief.settings
    # Once rows are overwritten, those that remain are weighted up to the total.
    upweight = belief.replay.mass / _summed(belief, lambda rows: rows.weight.sum())

    def misfit(weights: Weights, rows: Examples) -> Array:
        return upweight * _misfit(belief, weights, rows)

    def penalty(weights: Weights) -> Array:
        return settings.prior_precision / 2 * jnp.sum((weights.astype(float) - settings.network.start()) ** 2)

    def loss(weights: Weights) -> Array:
        return penalty(weights) + _summed(belief, lambda rows: misfit(weights, rows))

    before, gradient = _summed(belief, lambda rows: jax.value_and_grad(misfit)(belief.weights, rows))
    before, gradient = before + penalty(belief.weights), gradient + jax.grad(penalty)(belief.weights)
    step = _step(belief, gradient)

    def halved(search: tuple[Array, Array]) -> tuple[Array, Array]:
        # The slack is float32's rounding, which would otherwise reject a small but exact step.
        tries = search[0] + 1
        return tries, loss(belief.weights - jnp.ldexp(step, -tries)) <= before + 1e-7 * jnp.abs(before)

    start = jnp.int32(-1), jnp.array(False)
    tries, fell = jax.lax.while_loop(lambda search: ~search[1] & (search[0] < _HALVINGS), halved, start)
    # A step that is not finite is taken too, so that it is reported.
    return jnp.where(fell | ~jnp.isfinite(step), belief.weights - jnp.ldexp(step, -tries), belief.weights)


def _misfit(belief: FullBelief, weights: Weights, rows: Examples) -> Array:
    output = belief.settings.network.scores(weights, belief.inputs(rows.raw), belief.head(rows.arm)).astype(float)
    return -rows.weight @ belief.settings.likelihood.log_likelihood(belief.tally, output, rows.outcome)


def _step(belief: FullBelief, gradient: Weights) -> Weights:
    return (belief.settings.learning_rate * (belief.roots[0] @ (gradient @ belief.roots[0]))).astype(jnp.float32)


def _chunks(belief: FullBelief) -> Array:
    return (belief.replay.held + _CHUNK - 1) // _CHUNK


def _summed[T](belief: FullBelief, function: Callable[[Examples], T]) -> T:
    """The sum of `function` over the replay, in as many chunks as hold rows."""

    def chunk(index: Array | int) -> T:
        return function(belief.replay.at_ages(index * _CHUNK + np.arange(_CHUNK)))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, 0))
    return jax.lax.fori_loop(0, _chunks(belief), lambda index, total: jax.tree.map(jnp.add, total, chunk(index)), zeros)
