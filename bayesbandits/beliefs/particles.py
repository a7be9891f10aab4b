"""The particle belief: weighted draws of the parameters, which can follow a posterior of any shape."""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayesbandits.beliefs.best import best_arms
from bayesbandits.beliefs.gaussian import Params, Quadratic, Scalar
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Scores
from bayesbandits.beliefs.structure import Hyper, HyperEvidence, Parametric, Play, Structure, over_arms
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.numerics import pytree

Point = Float[Array, " parameters"]
Prepared = Float[Array, " prepared"]
PerParticle = Float[Array, " particles"]

# The correlations between arms come from this many of the particles.
_LOADINGS = 256
_SUCCESSORS = 8
# A particle is drawn by finding its block of this size first, which is far quicker than one long running sum.
_BLOCK = 64


class Unconstrained(Protocol):
    """A model whose parameters are one vector of real numbers, a *point*. Its methods are pure."""

    structure: Structure
    size: int
    # Whether the prior has factors, which `sample` leaves out.
    has_factors: bool
    # Whether `prepare` or `log_prior` factorises a matrix, and so must take one point at a time.
    calls_lapack: bool
    # Whether the posterior is near normal in the one index behind the reward, so that it can serve as the score.
    has_link: bool
    # Whether a row's likelihood is that of one normal outcome.
    is_normal: bool
    # Roughly what a row's likelihood costs, where a normal or Bernoulli one costs 1.
    row_cost: int
    # Whether it is a hierarchy, which has a centred and a non-centred form.
    has_other_form: bool

    def sample(self, key: PRNGKeyArray) -> Point:
        """A draw from the prior, without its factors."""

    def log_prior(self, point: Point) -> tuple[Scalar, Scalar]:
        """The log density of `sample`, and what the factors add to it."""

    def prepare(self, point: Point) -> Prepared:
        """All that the model's function computes from a point before it looks at a play."""

    def log_likelihood(self, prepared: Prepared, arms: ArmTable, row: Rows) -> Scalar:
        """A single row's log likelihood, times its weight."""

    def reward(self, prepared: Prepared, play: Play) -> Scalar:
        """A play's expected reward."""

    def outcome_moments(self, prepared: Prepared, play: Play) -> tuple[Scalar, Scalar]:
        """The mean and variance of a play's first outcome."""

    def to_other_form(self, point: Point) -> Point:
        """A point in the form in which the hierarchy was not written."""

    def from_other_form(self, other: Point) -> tuple[Point, Scalar]:
        """The inverse of that, and its log Jacobian."""

    def split(self, point: Point) -> tuple[Hyper, Params]:
        """A point as the structure takes it."""


class Target[A: np.ndarray | np.int64 | Array](NamedTuple):
    """What the particles have learned, which they must see again whenever they move."""

    rows: Rows  # a buffer of fixed length; the first `held` count
    held: Int[A, ""]
    folded: Quadratic  # the evidence of rows that are no longer at hand
    retired: HyperEvidence  # what those rows say about the hyperparameters
    # The weights that the rows and that evidence had at the last move. The particles' own weights make up the rest.
    moved_weight: Float[A, " rows"]
    moved_share: Float[A, ""]
    share: Float[A, ""]  # of that evidence, after forgetting

    @property
    def known(self) -> Rows[np.ndarray]:
        """The rows that count."""
        return Rows._make(np.asarray(part)[: int(self.held)] for part in self.rows)


@pytree
class ParticleBelief(Parametric):
    """Draws of the parameters, as columns, with weights that add up to one.

    The score is the index behind the reward, if the model `has_link`, and otherwise the reward itself.
    """

    points: Float[Array, "parameters particles"]
    prepared: Float[Array, "prepared particles"]
    weights: PerParticle
    log_likelihood_sum: PerParticle  # of all that was learned, which forgetting takes a share of
    target: Target
    count: Int[Array, ""]  # of the rows learned; it seeds the moves

    def moments(self, context: Context) -> Moments:
        return _moments(self._rewards(context), self.weights)

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        prepared = jnp.asarray(self.prepared)[:, self.drawn(key)]
        rewards = over_arms(lambda play: self.model.reward(prepared, play), self.arms, context)
        return rewards if isinstance(scale, float) and scale == 1 else self._widened(rewards, context, scale)

    def chances_of_best(self, context: Context, available: Bool[Array, " arms"], scale: float = 1.0) -> PerArm:
        rewards = self._rewards(context)
        rewards = rewards if scale == 1 else self._widened(rewards.T, context, scale).T
        best = jax.vmap(best_arms, (1, None), 1)(rewards, available)
        return jnp.sum(best * (self.weights / jnp.maximum(best.sum(0), 1)), 1)

    def scores(self, context: Context) -> Scores:
        scores = self._scores(context)
        mean, sd = _moments(scores, self.weights)
        weights = self.weights[:_LOADINGS] / jnp.maximum(self.weights[:_LOADINGS].sum(), 1e-300)
        loadings = _directions(scores[:, :_LOADINGS], weights)
        signals, noise = self._signals(context, weights)
        spread = _moments(signals, weights).sd ** 2
        # The share of the score's variance that each signal removes; a half, if the outcome has no moments.
        share = jnp.sum(loadings * _directions(signals, weights), -1) ** 2 * spread / (spread + noise)
        share = jnp.clip(jnp.nan_to_num(share, nan=0.5), 1e-12, 1 - 1e-12)
        loadings, none = sd[:, None] * loadings, jnp.zeros((self.n_arms, 0))
        independent = not (self.structure.hypers or self.structure.shared_names)
        shared, own = (none, loadings) if independent else (loadings, none)
        return Scores(mean, shared, own, jnp.maximum(sd**2, 1e-100) / jnp.sum(share / (1 - share), 0))

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self.rewards_at_index(self._hyper, context, scores) if self.model.has_link else scores

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        if not self.model.has_link:
            return super().log_likelihood(context, scores, outcome)
        return self.log_likelihood_at_index(self._hyper, context, scores, outcome)

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        """The particles reweighted by each of a few ranges in which a noisy look at the arm's score may fall."""
        mean, _, _, noise = summary = self.scores(context)
        noise = noise[arm] / pulls
        edges = scipy.stats.norm.ppf(np.linspace(0, 1, _SUCCESSORS + 1))[:, None]
        edges = mean[arm] + edges * jnp.sqrt(summary.sd[arm] ** 2 + noise)
        below = jax.scipy.special.ndtr((edges - self._scores(context)[arm]) / jnp.sqrt(noise))
        joint = jnp.diff(below, axis=0) * self.weights + 1e-300
        return jax.vmap(lambda weights: self.replace(weights=weights / weights.sum()))(joint), joint.sum(1)

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        signal, noise = self._outcomes(context, slice(None))
        mean, sd = _moments(signal, self.weights)
        return self.moments(context), Moments(mean, jnp.sqrt(sd**2 + noise @ self.weights))

    @property
    def model(self) -> Unconstrained:
        """The model whose points these are."""
        return self.structure.unconstrained()

    def rows_seen(self, context: Context) -> Scalar:
        return jnp.asarray(self.count, float)

    @property
    def values_per_arm(self) -> int:
        return self.weights.shape[-1]

    def drawn(self, key: PRNGKeyArray) -> Int[Array, ""]:
        """The position of a particle, drawn by its weight."""

        def among(weights: Array, lot: Array) -> Array:
            ends = jnp.sum(np.tri(len(weights)) * weights, 1)
            return jnp.minimum(jnp.sum(ends <= lot * ends[-1]), len(weights) - 1)

        blocks, lots = jnp.reshape(self.weights, (-1, _BLOCK)), jax.random.uniform(key, (2,))
        block = among(blocks.sum(1), lots[0])
        return block * _BLOCK + among(blocks[block], lots[1])

    @property
    def _hyper(self) -> Hyper:
        return self.model.split(jnp.asarray(self.points) @ self.weights)[0]

    def _rewards(self, context: Context) -> Float[Array, "arms particles"]:
        each = jax.vmap(self.model.reward, (1, None))
        return over_arms(lambda play: each(self.prepared, play), self.arms, context)

    def _scores(self, context: Context) -> Float[Array, "arms particles"]:
        if not self.model.has_link:
            return self._rewards(context)

        return over_arms(lambda play: self._indices(play, slice(None))[0], self.arms, context)

    def _indices(self, play: Play, which: slice) -> Float[Array, "indices particles"]:
        def one(point: Point) -> Array:
            hyper, params = self.model.split(point)
            return self.structure.index(hyper, params.shared, params.own[play.position], play)

        return jax.vmap(one, 1, 1)(self.points[:, which])

    def _signals(self, context: Context, weights: Array) -> tuple[Float[Array, "signals arms particles"], Array]:
        """What a pull of each arm shows of the first particles, which have these weights, and its noise variance."""
        first, signals = slice(len(weights)), self.structure.signals
        worth = over_arms(lambda play: jnp.asarray(self.structure.worth(play)), self.arms, context)
        if signals is None:
            mean, variance = self._outcomes(context, first)
            return mean[None], variance @ weights / worth

        def one(play: Play) -> Array:
            indices = self._indices(play, first)
            return signals(self._hyper, indices @ weights, play) @ indices

        return over_arms(one, self.arms, context).swapaxes(0, 1), 1 / worth

    def _outcomes(self, context: Context, which: slice) -> tuple[Array, Array]:
        each = jax.vmap(self.model.outcome_moments, (1, None))
        return over_arms(lambda play: each(self.prepared[:, which], play), self.arms, context)

    def _widened(self, rewards: Array, context: Context, scale: float) -> Array:
        mean = self.moments(context).mean
        return mean + scale * (rewards - mean)


def _moments(values: Float[Array, "arms particles"], weights: PerParticle) -> Moments:
    # A particle that the rows have ruled out may have a reward that overflows.
    values = jnp.where(weights > 0, values, 0)
    mean = jnp.sum(values * weights, -1)
    return Moments(mean, jnp.sqrt(jnp.sum((values - mean[..., None]) ** 2 * weights, -1)))


def _directions(values: Float[Array, "arms particles"], weights: PerParticle) -> Float[Array, "arms particles"]:
    """Unit vectors whose inner products are the arms' correlations."""
    mean, sd = _moments(values, weights)
    deviations = jnp.where(weights > 0, values - mean[..., None], 0) * jnp.sqrt(weights)
    return deviations / jnp.maximum(sd, 1e-300)[..., None]
