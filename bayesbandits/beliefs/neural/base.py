"""What both forms of the neural belief share: the replay, the scales, and the `Belief` protocol."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.neural import uncertainty
from bayesbandits.beliefs.neural.inputs import Encoder, Scales
from bayesbandits.beliefs.neural.network import Heads, Inputs, Network
from bayesbandits.beliefs.neural.outcomes import Binary, Normal, Tally
from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.beliefs.neural.replay import Examples, Replay
from bayesbandits.beliefs.protocol import Belief, Context, Moments, PerArm, Scores
from bayesbandits.data.records import Rows
from bayesbandits.numerics import pytree, static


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
class NeuralBelief[Trained](Belief):
    """A network's output is each arm's mean score, and its gradient g gives the variance, gᵀ P⁻¹ g.

    P starts at a multiple of the identity, and each outcome adds g gᵀ times its information.
    """

    learner: Trained  # the state of training: a pytree whose vectors run over the weights
    roots: uncertainty.Roots
    owed: Float[Array, ""]  # the forgetting factor that has not yet been applied to the roots
    replay: Replay
    scales: Scales
    tally: Tally
    settings: Settings = static()

    def rows_seen(self, context: Context) -> Float[Array, ""]:
        return self.replay.mass

    # Whether arms are drawn independently even where they share their uncertain weights.
    _independent: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def weights(self) -> Weights:
        """The weights that make the decisions."""

    @abc.abstractmethod
    def linearised(self, inputs: Inputs, head: Heads) -> tuple[Array, Float[Array, "rows size"]]:
        """The outputs, and their gradients with respect to one block."""

    def scores(self, context: Context) -> Scores:
        return _scores(self, jnp.asarray(context, float))

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self.arms.payoff * self.settings.likelihood.mean(scores)

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        return self.rewards(context, self.scores(context).draw(key, scale))

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self.settings.likelihood.log_likelihood(self.tally, scores, outcome)

    def ranking(self, context: Context) -> Scores | None:
        scores, payoff = self.scores(context), self.arms.payoff[:, None]
        if isinstance(self.settings.likelihood, Binary):
            return None if self.settings.has_payoff else scores
        return scores._replace(mean=payoff[:, 0] * scores.mean, shared=payoff * scores.shared, own=payoff * scores.own)

    @property
    def exact_scores(self) -> bool:
        return True

    def predict(self, context: Context) -> tuple[Moments, Moments]:
        scores, likelihood, payoff = self.scores(context), self.settings.likelihood, self.arms.payoff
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
        context, value = held.raw[:, : self.settings.encoder.schema.width], np.asarray(self.arms.value)[held.arm]
        rows = Rows.of(context, held.arm, value, held.outcome)._replace(weight=np.asarray(held.weight))
        return rows, Moments(held.forecast_mean, held.forecast_sd)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_arms} arms, {self.settings.network.size:,} weights)"

    def head(self, arm: Array) -> Heads:
        """The output layer that scores each of these arms."""
        return jnp.zeros_like(arm) if self.settings.network.shared else arm

    def inputs(self, raw: Array) -> Inputs:
        """The network's inputs for these raw contexts and arm features."""
        return self.settings.encoder.inputs(self.scales, raw)


def with_features(contexts: Array, features: Array) -> Array:
    """Each context followed by its arm's features. Without features, one context stays one row."""
    if not features.shape[1]:
        return contexts
    return jnp.hstack([jnp.broadcast_to(contexts, (len(features), contexts.shape[1])), features])


@jax.jit
def _scores(belief: NeuralBelief, context: Context) -> Scores:
    likelihood, tally, arms = belief.settings.likelihood, belief.tally, belief.n_arms
    inputs = belief.inputs(with_features(jnp.atleast_2d(context), belief.arms.features))
    output, gradient = belief.linearised(inputs, belief.head(jnp.arange(arms)))
    output, unit = output.astype(float), likelihood.frame(tally)[1]
    loadings, none = unit * uncertainty.loadings(belief.roots, gradient), jnp.zeros((arms, 0))
    shared, own = (loadings, none) if len(belief.roots) == 1 and not belief._independent else (none, loadings)
    return Scores(likelihood.score(tally, output), shared, own, unit**2 / likelihood.information(tally, output))
