"""The conjugate beliefs of a linear model with normal noise, known or unknown."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.arrow import Gaussian, Params, Quadratic, Scalar, times, transposed_times
from bayesbandits.beliefs.indexed import Indexed
from bayesbandits.beliefs.likelihood import derivatives
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Rows, Scores
from bayesbandits.beliefs.structure import Hyper, Structure
from bayesbandits.numerics import in_float64, pytree, standard_gamma, static

# How many outcomes set the unit of a model without a scale. If they are all equal, the first other one counts too.
OPENING_ROWS = 20


@pytree
class LinearGaussian(Indexed):
    """The exact posterior under a normal prior and known noise: P' = P + x xᵀ / σ², m' = m + P'⁻¹ x (y - x·m) / σ²."""

    # The least sum of squares of the residuals, in noise sds, and of the parameters, in prior sds.
    squares: Scalar

    @staticmethod
    @in_float64
    @functools.partial(jax.jit, static_argnums=0)
    def of(structure: Structure, arms: Array) -> "LinearGaussian":  # Quoted, since jit reads it at once.
        """The prior, with any hyperparameter at an unconstrained value of zero."""
        hyper, zero = jnp.zeros(structure.hypers), jnp.zeros(())
        gaussian = Quadratic.of(functools.partial(structure.log_prior, hyper), structure.start()[1]).normalised()[0]
        return LinearGaussian(arms, structure, gaussian, hyper, zero, zero)

    def condition(self, row: Rows) -> Self:
        play = self.structure.play(self.arms, row.context, row.arm, row.value)
        row = self.structure.weighted(row, play)
        marginal = self._marginal(play, self.gaussian.block(row.arm))
        found = derivatives(self.structure.row_likelihood(self.hyper, row, play), marginal.mean)
        value, slope, curvature = (jnp.where(row.weight == 0, 0, row.weight * part) for part in found)
        if self.structure.indices == 1:
            signal, pull, weight = jnp.ones(1), slope[0], curvature[0, 0]
        else:
            signal, variance = self._signal(play, marginal)
            weight = row.weight / variance
            pull = jnp.where(row.weight == 0, 0, weight * (row.outcome - self._outcome(play, marginal.mean)[0]))
        on_shared, on_own = (transposed_times(part, signal) for part in marginal.design[1:])
        growth = 1 + weight * jnp.sum(signal * times(marginal.covariance, signal))
        gaussian = self.gaussian.tilted(row.arm, on_shared, on_own, pull, weight)
        return self.replace(gaussian=gaussian, seen=self.seen + row.weight, squares=self.squares - 2 * value / growth)

    @property
    def healthy(self) -> Array:
        return super().healthy & jnp.isfinite(self.squares)

    @jax.jit
    def refit(self, rows: Rows | None, folded: Quadratic) -> Self:
        total = self.log_prior().plus(folded)
        total = total if rows is None else total.plus(self.summarise(rows))
        gaussian, step, _ = total.normalised()
        squares = jnp.maximum(-2 * total.value - total.gradient.dot(step), 0)
        return self.replace(gaussian=gaussian, seen=total.weight, squares=squares)

    def log_prior(self) -> Quadratic:
        return LinearGaussian.of(self.structure, self.arms).gaussian.log_density().at(self.gaussian.mean)

    def _log_posterior(self) -> Quadratic:
        shape = self.gaussian.log_density()
        return Quadratic(shape.centre, -self.squares / 2, shape.gradient, shape.precision, shape.weight)


class Opening(NamedTuple):
    """The first outcomes, which give a model without a scale its origin and its unit."""

    origin: Scalar  # the very first
    size: Scalar
    total: Scalar  # of their differences from the origin
    squares: Scalar

    @property
    def variance(self) -> Scalar:
        return (self.squares - self.total**2 / jnp.maximum(self.size, 1)) / jnp.maximum(self.size - 1, 1)

    def after(self, outcome: Float[Array, " rows"], weight: Float[Array, " rows"]) -> Opening:
        counted = weight > 0
        earlier = _before_each(counted)
        origin = jnp.where(self.size > 0, self.origin, jnp.sum(jnp.where(counted & (earlier == 0), outcome, 0)))
        difference = jnp.where(counted, outcome - origin, 0)
        varied = (self.squares > 0) | (_before_each(difference != 0) > 0)
        counted &= (self.size + earlier < OPENING_ROWS) | ~varied
        difference *= counted
        return Opening(
            origin, self.size + counted.sum(), self.total + difference.sum(), self.squares + jnp.sum(difference**2)
        )


def _before_each(flags: Array) -> Array:
    return jnp.cumsum(flags) - flags if flags.size > 1 else jnp.zeros(1)


class NoisePrior(NamedTuple):
    """σ² ~ InverseGamma(shape, rate), where the model's own site is σ² raised to `power`."""

    shape: float
    rate: float
    power: int
    # For a model without a scale: the rate is in the opening's unit, and these own and shared parameters start at
    # its origin.
    anchored: tuple[tuple[float, ...], tuple[float, ...]] | None = None


@pytree
class NormalInverseGamma(LinearGaussian):
    """The exact posterior when the noise variance is unknown and scales the prior too.

    The normal is held for a variance of one. With n rows, σ² ~ InverseGamma(shape + n / 2, rate + squares / 2).
    """

    opening: Opening | None
    noise: NoisePrior = static()

    @staticmethod
    @in_float64
    def around(unit: LinearGaussian, noise: NoisePrior) -> NormalInverseGamma:
        """The prior, from that at a variance of one."""
        opening = Opening(*(jnp.zeros(()) for _ in range(4))) if noise.anchored else None
        return NormalInverseGamma(**vars(unit), opening=opening, noise=noise)

    def moments(self, context: Context) -> Moments:
        return self._level(self._plugged_in(self._variance).moments(context))

    def draw(self, key: PRNGKeyArray, context: Context, scale: Array | float = 1.0) -> PerArm:
        first, second = jax.random.split(key)
        sd = jnp.sqrt(self._rate / standard_gamma(first, self._shape))
        return jnp.where(self._blind, 0, super().draw(second, context, scale * sd))

    def scores(self, context: Context) -> Scores:
        mean, shared, own, noise = super().scores(context)
        sd = jnp.sqrt(self._variance)
        # Until the outcomes vary there is no scale: all arms get one score, so that every planner spreads evenly.
        blank = [jnp.full_like(own, 1 / max(own.shape[1], 1) ** 0.5), jnp.ones_like(noise)]
        own, noise = (jnp.where(self._blind, *pair) for pair in zip(blank, [sd * own, sd**2 * noise], strict=True))
        return Scores(jnp.where(self._blind, 0, mean), jnp.where(self._blind, 0, sd * shared), own, noise)

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return jnp.where(self._blind, scores, super().rewards(context, scores))

    def ranking(self, context: Context) -> Scores | None:
        return None

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        following, weights = self._plugged_in(self._variance).successors(context, arm, pulls)
        sd = jnp.sqrt(self._variance)
        return jax.vmap(lambda gaussian: self.replace(gaussian=_widened(gaussian, 1 / sd)))(following.gaussian), weights

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self._plugged_in(self._variance).log_likelihood(context, scores, outcome)

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        sd = jnp.where((self._shape > 1) & ~self._blind, jnp.sqrt(self._rate / (self._shape - 1)), jnp.inf)
        reward, outcome = self._plugged_in(jnp.ones(())).predict(context)
        return reward._replace(sd=jnp.where(reward.sd > 0, sd * reward.sd, 0)), outcome._replace(sd=sd * outcome.sd)

    def condition(self, row: Rows) -> Self:
        return LinearGaussian.condition(self._opened(jnp.reshape(row.outcome, 1), jnp.reshape(row.weight, 1)), row)

    @jax.jit
    def prepared_for(self, rows: Rows) -> Self:
        return self._opened(jnp.asarray(rows.outcome, float), jnp.asarray(rows.weight))

    def moved_to(self, prior: Self) -> Self:
        evidence = self.carried_to(self.evidence(), prior)
        return prior._with_opening(self.opening).refit(None, evidence)

    def sample(self, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        first, second = jax.random.split(key)
        variance = self._rate / jax.random.gamma(first, self._shape)
        return self.noise.power * jnp.log(variance)[None], *self.gaussian.sample(second, jnp.sqrt(variance))

    @property
    def origin_and_unit(self) -> tuple[float, float]:
        """What a model without a scale has taken from its first outcomes."""
        with jax.enable_x64(True):
            return (
                (0.0, 1.0) if self.opening is None else (float(self.opening.origin), float(self._unit_variance) ** 0.5)
            )

    @property
    def _blind(self) -> Array:
        return (
            jnp.asarray(False)
            if self.opening is None
            else (self.opening.squares == 0) & (self.seen <= self.opening.size + 1e-6)
        )

    @property
    def _unit_variance(self) -> Array | float:
        return 1.0 if self.opening is None else jnp.where(self.opening.squares > 0, self.opening.variance, 1)

    @property
    def _shape(self) -> Scalar:
        return self.noise.shape + self.seen / 2

    @property
    def _rate(self) -> Scalar:
        return self.noise.rate * self._unit_variance + self.squares / 2

    @property
    def _variance(self) -> Scalar:
        """The mean of σ², or a stand-in for it while the shape is too small for one."""
        return self._rate / jnp.maximum(self._shape - 1, self._shape / 3)

    def _plugged_in(self, variance: Scalar) -> LinearGaussian:
        hyper, gaussian = self.noise.power * jnp.log(variance)[None], _widened(self.gaussian, jnp.sqrt(variance))
        return LinearGaussian(self.arms, self.structure, gaussian, hyper, self.seen, self.squares)

    def _level(self, moments: Moments) -> Moments:
        return Moments(jnp.where(self._blind, 0, moments.mean), jnp.where(self._blind, 1, moments.sd))

    def _opened(self, outcome: Array, weight: Array) -> Self:
        return self if self.opening is None else self._with_opening(self.opening.after(outcome, weight))

    def _with_opening(self, opening: Opening | None) -> Self:
        if opening is None or self.opening is None:
            return self
        return self.replace(
            opening=opening, gaussian=self._shifted(self.gaussian, opening.origin - self.opening.origin)
        )

    def _shifted(self, gaussian: Gaussian, by: Scalar) -> Gaussian:
        own, shared = map(jnp.array, self.noise.anchored or ())
        blocks = gaussian.blocks._replace(offset=gaussian.blocks.offset + by * own)
        return Gaussian(gaussian.shared + by * shared, gaussian.root, blocks)

    def log_prior(self) -> Quadratic:
        prior = LinearGaussian.of(self.structure, self.arms).gaussian
        prior = prior if self.opening is None else self._shifted(prior, self.opening.origin)
        return prior.log_density().at(self.gaussian.mean)


def _widened(gaussian: Gaussian, factor: Scalar) -> Gaussian:
    return Gaussian(
        gaussian.shared, factor * gaussian.root, gaussian.blocks._replace(root=factor * gaussian.blocks.root)
    )
