"""What both ways of training a neural belief share: the replay, the scales and the covariance."""

import abc
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from bayesbandits.beliefs.neural import uncertainty
from bayesbandits.beliefs.neural.base import NeuralBelief, Settings, with_features
from bayesbandits.beliefs.neural.inputs import Scales
from bayesbandits.beliefs.neural.network import Network
from bayesbandits.beliefs.neural.replay import Examples, Replay
from bayesbandits.beliefs.protocol import Moments
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.protocol import Draws, Inference
from bayesbandits.numerics import compiled_method

# Forgetting needs a factorisation of the covariance, so it is deferred until the pending factor falls below this.
_FORGETTING_DUE = 0.95
_QUANTILE_ROWS = 256


class NeuralInference[B: NeuralBelief, Trained](Inference[B, Settings]):
    """Adds each row to the replay and the covariance, and then trains. `Trained` is the belief's `learner`."""

    failure = (
        "the network's training diverged; lower `learning_rate`, and look for extreme outcomes or contexts "
        "and for operations in the network that can overflow"
    )
    belief_type: ClassVar[type[NeuralBelief]]

    @abc.abstractmethod
    def _covariance_shape(self, network: Network) -> tuple[int, int]:
        """The number of independent blocks of uncertain weights, and the size of each."""

    @abc.abstractmethod
    def _untrained(self, weights: np.ndarray) -> Trained:
        """The state of training before any step."""

    @abc.abstractmethod
    def _trained(self, belief: B) -> Trained:
        """That state after training on the replay, whose newest row it has not seen."""

    @abc.abstractmethod
    def _roots_without(self, belief: B, heads: Array) -> uncertainty.Roots:
        """The roots with the masked heads back at the prior."""

    def prior(self, density: Settings, arms: ArmTable, live_arms: int | None = None) -> B:
        """The untrained belief. No two of its leaves share a buffer, so drivers can donate them all."""
        settings, (blocks, size) = density, self._covariance_shape(density.network)
        roots = np.tile(np.eye(size) * settings.prior_precision**-0.5, (blocks, 1, 1))
        parts = arms, self._untrained(settings.network.start()), roots, np.ones(()), settings.encoder.start()
        arms, learner, roots, owed, scales = jax.tree.map(jnp.array, parts)
        replay = Replay.empty(settings.capacity, settings.encoder.raw_width)
        tally = settings.likelihood.start(live_arms or len(arms.value))
        return self.belief_type(arms, self, learner, roots, owed, replay, scales, tally, settings)  # type: ignore[arg-type, return-value]

    @compiled_method
    def update(self, belief: B, row: Rows) -> B:
        def learned(_: Array, belief: B) -> B:
            belief = _with_row(belief, row)
            return belief.replace(learner=self._trained(belief))

        # A diverged belief learns no more. That also keeps XLA from inlining the loop, and then copying the replay.
        counted = (row.weight > 0) & belief.settings.encoder.can_learn(row.context)
        return _only_if(counted & jnp.isfinite(belief.tally.error), learned, belief)

    def learn(self, belief: B, rows: Rows[np.ndarray]) -> B:
        """The rows in turn, as if they had come one by one. A row with a count needs as many steps of training."""
        if (rows.count > 1).any():
            single = rows.unrolled(max(belief.settings.capacity, 4 * len(rows.arm)))
            rows = single._replace(weight=single.weight * rows.count.sum() / len(single.arm))
        return super().learn(belief, rows)

    @compiled_method
    def forget(self, belief: B, factor: Array | float) -> B:
        def settled(_: Array, debt: tuple[Array, Array]) -> tuple[Array, Array]:
            return uncertainty.forget(*debt, belief.settings.prior_precision), jnp.ones(())

        owed = belief.owed * factor
        roots, owed = _only_if(owed < _FORGETTING_DUE, settled, (belief.roots, owed))
        return belief.replace(roots=roots, owed=owed, replay=belief.replay.forget(jnp.asarray(factor, float)))

    @compiled_method
    def reset_arms(self, belief: B, which: Bool[np.ndarray, " arms"]) -> B:
        network, heads = belief.settings.network, jnp.asarray(which)
        belief = belief.replace(replay=belief.replay.orphan(heads))
        if network.shared:
            return belief
        own, fresh = network.owned_by(heads), self._untrained(network.start())
        learner = jax.tree.map(lambda old, new: jnp.where(own, new, old) if old.ndim else old, belief.learner, fresh)
        return belief.replace(learner=learner, roots=self._roots_without(belief, heads))

    def moved_to(self, belief: B, prior: B) -> B:
        def extended(known: Array, fresh: Array) -> Array:
            return jax.lax.dynamic_update_slice(fresh, known, (0,) * known.ndim)

        learner, roots = jax.tree.map(extended, (belief.learner, belief.roots), (prior.learner, prior.roots))
        return belief.replace(arms=prior.arms, learner=learner, roots=roots, settings=prior.settings)

    def healthy(self, belief: B) -> Bool[Array, ""]:
        # Not the replay, which is large and holds NaN for empty cells, nor the roots, which only ever shrink.
        return jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves((belief.learner, belief.scales, belief.tally)))))

    def draws(self, belief: B, key: PRNGKeyArray, count: int) -> Draws:
        """A network has no named sites."""
        return Draws({})


def _with_row[B: NeuralBelief](belief: B, row: Rows) -> B:
    """The belief with one more row in its replay, scales and covariance, before any training on it."""
    encoder, likelihood = belief.settings.encoder, belief.settings.likelihood
    raw, head = (
        with_features(row.context[None], jnp.asarray(belief.arms.features)[row.arm][None]),
        belief.head(row.arm[None]),
    )
    (output,), (gradient,) = belief.linearised(belief.inputs(raw), head)
    output, share = output.astype(float), row.weight / (belief.replay.mass + row.weight)
    tally = likelihood.tallied(belief.tally, output, row.outcome, share)
    precision = row.weight * likelihood.information(tally, output)
    roots, sd = uncertainty.observe(belief.roots, jnp.minimum(head[0], len(belief.roots) - 1), gradient, precision)
    score = Moments(likelihood.score(belief.tally, output), likelihood.frame(belief.tally)[1] * sd)
    forecast = likelihood.forecast(belief.tally, score)
    replay = belief.replay.add(Examples(raw[0], row.arm, row.outcome, row.weight, *forecast))

    def with_quantiles(scales: Scales) -> Scales:
        return encoder.with_quantiles(scales, replay.spread(_QUANTILE_ROWS).raw)

    scales = encoder.observe(belief.scales, raw[0], share, replay.count == 1)
    if encoder.scaling == "ranked":
        # At 1, 2, 4, … rows, and then at even intervals.
        due = (replay.count & (replay.count - 1) == 0) | (replay.count % _QUANTILE_ROWS == 0)
        scales = jax.lax.cond(due, with_quantiles, lambda scales: scales, scales)
    return belief.replace(roots=roots, replay=replay, scales=scales, tally=tally)


def _only_if[T](condition: Array, function: Callable[[Array, T], T], state: T) -> T:
    """A conditional written as a loop of zero or one pass: XLA updates a loop's arrays in place, but not a cond's."""
    return jax.lax.fori_loop(0, condition.astype(int), function, state)
