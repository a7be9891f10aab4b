"""The components of a pooled model's belief: normal, under a prior that stands in for the unknown spreads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.approximate import ApproximateBelief
from bayesbandits.beliefs.gaussian import Block, Gaussian, Params, Precision, Quadratic, Scalar
from bayesbandits.beliefs.normal import Marginal
from bayesbandits.beliefs.protocol import Context, Moments, PerArm
from bayesbandits.beliefs.structure import Hierarchy, Indices, Play
from bayesbandits.numerics import pytree

# A log density of each spread, on a grid.
type OverSpreads = Float[Array, "spreads grid"]


class Factors(NamedTuple):
    """An independent normal factor for each parameter θ: exp(pull · θ - precision · θ² / 2)."""

    precision: Params
    pull: Params

    def normal(self) -> Gaussian:
        """Their product, normalised."""
        (shared, own), mean = jax.tree.map(jax.lax.rsqrt, self.precision), self.pull.over(self.precision)
        blocks = Block(mean.own, jnp.zeros((*own.shape, shared.size)), own[..., None] * jnp.eye(own.shape[-1]))
        return Gaussian(mean.shared, jnp.diag(shared), blocks)

    def around(self, centre: Params) -> Quadratic:
        """Their log, up to a constant."""
        zero, (shared, own) = Quadratic.zero(centre), self.precision
        precision = Precision(jnp.diag(shared), zero.precision.border, own[..., None] * jnp.eye(own.shape[-1]))
        return Quadratic(centre, zero.value, self.pull.plus(self.precision.times(centre), -1), precision, zero.weight)


@pytree
class PooledBelief(ApproximateBelief):
    """The normal is `prior` times the rows' evidence."""

    prior: Factors
    spreads: OverSpreads  # their posterior at the last refit
    retired: OverSpreads  # their log likelihood from arms whose positions have been reused

    @property
    def hierarchy(self) -> Hierarchy:
        """Which parameters each spread governs."""
        assert self.structure.hierarchy is not None
        return self.structure.hierarchy


class Tally(NamedTuple):
    """Each arm's weighted sums."""

    count: PerArm  # type: ignore[assignment]
    total: PerArm  # of its outcomes
    squares: PerArm  # of their residuals


@pytree
class PooledLinearBelief(PooledBelief):
    """The same for a linear model, whose priors take their origin and unit from the outcomes.

    Rows are weighted by each arm's noise at the last refit, which `hyper` holds. If an arm has been noisier since, or
    all its outcomes are equal, it is given more spread than the normal has.
    """

    origin: Scalar  # the first outcome
    span: Float[Array, " 2"]  # the least and the greatest outcome
    unit: Scalar  # half the span, at the last refit
    extremes: Float[Array, "arms 2"]  # each arm's span
    tally: Tally
    absorbed: PerArm  # the sum of squares that fitting the parameters took out of the residuals
    noise: PerArm  # each arm's variance, as of now
    doubt: PerArm  # the sd that is added to an arm whose outcomes are all equal

    @property
    def has_unit(self) -> Bool[Array, ""]:
        """Whether the noise is known, or two outcomes have differed."""
        return (self.span[1] > self.span[0]) | (not self.hierarchy.learns_noise)

    @property
    def fitted_noise(self) -> PerArm:
        """Each arm's variance at the last refit."""
        return jnp.exp(self.hyper[len(self.hierarchy.bounds) :]) if self.hierarchy.learns_noise else self.noise

    @property
    def widening(self) -> PerArm:
        """What each arm's own sd is multiplied by."""
        return jnp.where(self.tally.count > 0, jnp.sqrt(jnp.maximum(self.noise / self.fitted_noise, 1)), 1)

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        reward, outcome = super().predict(context)
        # Until two outcomes differ, nothing gives the spread a unit.
        unknown = jnp.where(self.has_unit, 0, jnp.inf)
        return reward._replace(sd=reward.sd + unknown), outcome._replace(sd=outcome.sd + unknown)

    def marginal(self, play: Play, block: Block) -> Marginal:
        found = super().marginal(play, block)
        if not self.hierarchy.learns_noise:
            return found
        own = self.widening[play.position] * found.own
        return found._replace(own=jnp.hstack([own, jnp.reshape(jnp.asarray(self.doubt)[play.position], (1, 1))]))

    def outcome_moments(self, play: Play, indices: Indices) -> tuple[Scalar, Scalar]:
        return super().outcome_moments(play, indices)[0], jnp.asarray(self.noise)[play.position]

    def signal(self, play: Play, marginal: Marginal) -> tuple[Indices, Scalar]:
        signal, variance = super().signal(play, marginal)
        # One more equal outcome takes away only a little of the doubt.
        return signal, variance + jnp.asarray(self.doubt**2 * (self.tally.count + 2))[play.position]
