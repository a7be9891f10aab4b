"""What both forms of the neural belief share: the replay, the scales, and the `Belief` protocol."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.neural import uncertainty
from bayesbandits.beliefs.neural.inputs import Encoder, Scales
from bayesbandits.beliefs.neural.network import Heads, Inputs, Network, Weights
from bayesbandits.beliefs.neural.outcomes import Binary, Normal, Tally
from bayesbandits.beliefs.neural.replay import Examples, Replay
from bayesbandits.beliefs.protocol import Belief, Context, Moments, PerArm, Rows, Scores
from bayesbandits.numerics import in_float64, pytree, static

# Forgetting costs the covariance a factorisation, so that waits until this much has built up.
_FORGETTING_DUE = 0.95
_QUANTILE_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Settings:
    """The part of a neural belief that never changes."""

    network: Network
    encoder: Encoder
    likelihood: Normal
    has_payoff: bool
    regularisation: float
    prior_precision: float
    learning_rate: float
    capacity: int
    seed: int


@pytree
class NeuralBelief(Belief):
    """A network's output is each arm's mean score, and its gradient g gives the variance, gᵀ P⁻¹ g.

    P starts at a multiple of the identity, and each outcome adds g gᵀ times its information.
    """

    learner: Any  # a pytree whose vectors run over the weights
    roots: uncertainty.Roots
    owed: Float[Array, ""]  # the forgetting that the roots have yet to undergo
    replay: Replay
    scales: Scales
    tally: Tally
    settings: Settings = static()

    failure: ClassVar[str] = (
        "the network's training diverged; lower `learning_rate`, and look for extreme outcomes or contexts "
        "and for operations in the network that can overflow"
    )
    # Whether arms are drawn independently even where they share their uncertain weights.
    _independent: ClassVar[bool] = False

    @classmethod
    @in_float64
    def start(cls, arms: np.ndarray, live_arms: int, settings: Settings) -> Self:
        """The belief before any outcome. No two leaves share a buffer, so drivers can donate them all."""
        blocks, size = cls.covariance_shape(settings.network)
        roots = np.tile(np.eye(size) * settings.prior_precision**-0.5, (blocks, 1, 1))
        parts = arms, cls._learner_at(settings.network.start()), roots, np.ones(())
        replay, scales = Replay.empty(settings.capacity, settings.encoder.raw_width), settings.encoder.start()
        arms, learner, roots, owed, scales = jax.tree.map(jnp.array, (*parts, scales))
        return cls(arms, learner, roots, owed, replay, scales, settings.likelihood.start(live_arms), settings)  # type: ignore[arg-type]

    # What a form defines.

    @staticmethod
    @abc.abstractmethod
    def covariance_shape(network: Network) -> tuple[int, int]:
        """The number of independent blocks of uncertain weights, and the size of each."""

    @property
    @abc.abstractmethod
    def weights(self) -> Weights:
        """The weights that make the decisions."""

    @staticmethod
    @abc.abstractmethod
    def _learner_at(weights: np.ndarray) -> Any:
        """A learner that has taken no step."""

    @abc.abstractmethod
    def _linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Float[Array, "rows size"]]:
        """The outputs, and their gradients with respect to one block."""

    @abc.abstractmethod
    def _trained(self) -> Any:
        """The learner after training on the replay, whose newest row it has not seen."""

    @abc.abstractmethod
    def _roots_without(self, heads: Array) -> uncertainty.Roots:
        """The roots with the masked heads back at the prior."""

    # For planners.

    def scores(self, context: Context) -> Scores:
        return _scores(self, jnp.asarray(context, float))

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self.arms[:, 1] * self.settings.likelihood.mean(scores)

    def moments(self, context: Context) -> Moments:
        return self.predict(context)[0]

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        return self.rewards(context, self.scores(context).draw(key, scale))

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self.settings.likelihood.log_likelihood(self.tally, scores, outcome)

    def ranking(self, context: Context) -> Scores | None:
        scores, payoff = self.scores(context), self.arms[:, 1:2]
        if isinstance(self.settings.likelihood, Binary):
            return None if self.settings.has_payoff else scores
        return scores._replace(mean=payoff[:, 0] * scores.mean, shared=payoff * scores.shared, own=payoff * scores.own)

    @property
    def exact_scores(self) -> bool:
        return True

    # For drivers.

    def predict(self, context: Context) -> tuple[Moments, Moments]:
        scores, likelihood, payoff = self.scores(context), self.settings.likelihood, self.arms[:, 1]
        score = Moments(scores.mean, scores.sd)
        mean, sd = likelihood.moments(score)
        return Moments(payoff * mean, jnp.abs(payoff) * sd), likelihood.forecast(self.tally, score)

    def forecasts(self) -> tuple[Rows, Moments]:
        """The later half of the replay's rows, oldest first, and what was forecast for each before it was learned.

        A network fits its own rows too well to be judged on them, and its early forecasts say little about it now.
        """
        ages = np.arange(self.settings.capacity)[::-1]
        held = Examples._make(map(np.asarray, self.replay.at_ages(ages)))
        wanted = (held.weight > 0) & (held.arm >= 0) & (2 * ages < int(self.replay.count))
        held = Examples._make(part[wanted] for part in held)
        context, value = held.raw[:, : self.settings.encoder.schema.width], np.asarray(self.arms)[held.arm, 0]
        return Rows(context, held.arm, value, held.outcome, held.weight), Moments(held.forecast_mean, held.forecast_sd)

    def condition(self, row: Rows) -> Self:
        return _condition(self, row)

    def learn(self, rows: Rows) -> Self:
        """The belief after each of the rows in turn, exactly as if they had come one by one."""
        return _learn(self, rows) if len(rows.arm) else self

    def forget(self, factor: Array | float) -> Self:
        return _forget(self, jnp.asarray(factor, float))

    def reset_arms(self, which: Bool[Array, " arms"]) -> Self:
        return _reset_arms(self, jnp.asarray(which))

    def moved_to(self, prior: Self) -> Self:
        def extended(known: Array, fresh: Array) -> Array:
            return jax.lax.dynamic_update_slice(fresh, known, (0,) * known.ndim)

        learner, roots = jax.tree.map(extended, (self.learner, self.roots), (prior.learner, prior.roots))
        return self.replace(arms=prior.arms, learner=learner, roots=roots, settings=prior.settings)

    @property
    @in_float64
    def healthy(self) -> Bool[Array, ""]:
        # Not the replay, which is large and holds NaN for empty cells, nor the roots, which only ever shrink.
        return jnp.isfinite(sum(jnp.sum(leaf) for leaf in jax.tree.leaves((self.learner, self.scales, self.tally))))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_arms} arms, {self.settings.network.size:,} weights)"

    # Inside.

    def _head(self, arm: Array) -> Heads:
        return jnp.zeros_like(arm) if self.settings.network.shared else arm

    def _inputs(self, raw: Array) -> Inputs:
        return self.settings.encoder.inputs(self.scales, raw)

    def _with_row(self, row: Rows) -> Self:
        """The belief with one more row in its replay, scales and covariance, before any training on it."""
        encoder, likelihood = self.settings.encoder, self.settings.likelihood
        raw, head = _raw(row.context[None], self.arms[row.arm][None]), self._head(row.arm[None])
        (output,), (gradient,) = self._linearised(self._inputs(raw), head)
        output, share = output.astype(float), row.weight / (self.replay.mass + row.weight)
        tally = likelihood.tallied(self.tally, output, row.outcome, share)
        precision = row.weight * likelihood.information(tally, output)
        roots, sd = uncertainty.observe(self.roots, jnp.minimum(head[0], len(self.roots) - 1), gradient, precision)
        score = Moments(likelihood.score(self.tally, output), likelihood.frame(self.tally)[1] * sd)
        forecast = likelihood.forecast(self.tally, score)
        replay = self.replay.add(Examples(raw[0], row.arm, row.outcome, row.weight, *forecast))

        def with_quantiles(scales: Scales) -> Scales:
            return encoder.with_quantiles(scales, replay.spread(_QUANTILE_ROWS).raw)

        scales = encoder.observe(self.scales, raw[0], share, replay.count == 1)
        if encoder.scaling == "ranked":
            # At 1, 2, 4, … rows, and then at even intervals.
            due = (replay.count & (replay.count - 1) == 0) | (replay.count % _QUANTILE_ROWS == 0)
            scales = jax.lax.cond(due, with_quantiles, lambda scales: scales, scales)
        return self.replace(roots=roots, replay=replay, scales=scales, tally=tally)


def _only_if(condition: Array, function: Any, state: Any) -> Any:
    """A loop of no or one pass, since XLA changes a loop's arrays in place and would copy a branch's."""
    return jax.lax.fori_loop(0, condition.astype(int), function, state)


def _raw(contexts: Array, arms: Array) -> Array:
    """Each context followed by its arm's features. Without features, one context stays one row."""
    if arms.shape[1] == 2:
        return contexts
    return jnp.hstack([jnp.broadcast_to(contexts, (len(arms), contexts.shape[1])), arms[:, 2:]])


@jax.jit
def _scores(belief: NeuralBelief, context: Context) -> Scores:
    likelihood, tally, arms = belief.settings.likelihood, belief.tally, belief.n_arms
    inputs = belief._inputs(_raw(jnp.atleast_2d(context), belief.arms))
    output, gradient = belief._linearised(inputs, belief._head(jnp.arange(arms)))
    output, unit = output.astype(float), likelihood.frame(tally)[1]
    loadings, none = unit * uncertainty.loadings(belief.roots, gradient), jnp.zeros((arms, 0))
    shared, own = (loadings, none) if len(belief.roots) == 1 and not belief._independent else (none, loadings)
    return Scores(likelihood.score(tally, output), shared, own, unit**2 / likelihood.information(tally, output))


@jax.jit
def _condition(belief: NeuralBelief, row: Rows) -> Any:
    def learned(_: Array, belief: NeuralBelief) -> NeuralBelief:
        belief = belief._with_row(row)
        return belief.replace(learner=belief._trained())

    # A diverged belief learns no more. That also keeps XLA from inlining the loop, and then copying the replay.
    counted = (row.weight > 0) & belief.settings.encoder.can_learn(row.context)
    return _only_if(counted & jnp.isfinite(belief.tally.error), learned, belief)


@jax.jit
def _learn(belief: NeuralBelief, rows: Rows) -> Any:
    return jax.lax.scan(lambda belief, row: (_condition(belief, row), None), belief, rows)[0]


@jax.jit
def _forget(belief: NeuralBelief, factor: Array) -> Any:
    def settled(_: Array, debt: tuple[Array, Array]) -> tuple[Array, Array]:
        return uncertainty.forget(*debt, belief.settings.prior_precision), jnp.ones(())

    owed = belief.owed * factor
    roots, owed = _only_if(owed < _FORGETTING_DUE, settled, (belief.roots, owed))
    return belief.replace(roots=roots, owed=owed, replay=belief.replay.forget(factor))


@jax.jit
def _reset_arms(belief: NeuralBelief, which: Array) -> Any:
    network, belief = belief.settings.network, belief.replace(replay=belief.replay.orphan(which))
    if network.shared:
        return belief
    own, fresh = network.owned_by(which), belief._learner_at(network.start())
    learner = jax.tree.map(lambda old, new: jnp.where(own, new, old) if old.ndim else old, belief.learner, fresh)
    return belief.replace(learner=learner, roots=belief._roots_without(which))
