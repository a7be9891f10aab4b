"""The conjugate beliefs of a linear model with normal noise, known or unknown."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.gaussian import Gaussian, Scalar
from bayesbandits.beliefs.normal import NormalBelief
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Scores
from bayesbandits.beliefs.structure import NoisePrior
from bayesbandits.data.records import Rows
from bayesbandits.numerics import pytree, standard_gamma, static

# How many outcomes set the unit of a model without a scale. If they are all equal, the first other one counts too.
OPENING_ROWS = 20


@pytree
class LinearBelief(NormalBelief):
    """The exact posterior under a normal prior and known noise: P' = P + x xᵀ / σ², m' = m + P'⁻¹ x (y - x·m) / σ²."""

    # The least sum of squares of the residuals, in noise sds, and of the parameters, in prior sds.
    squares: Scalar


class Opening(NamedTuple):
    """The first outcomes, which give a model without a scale its origin and its unit."""

    origin: Scalar  # the very first
    size: Scalar
    total: Scalar  # of their differences from the origin
    squares: Scalar

    @property
    def variance(self) -> Scalar:
        """The sample variance of these outcomes."""
        return (self.squares - self.total**2 / jnp.maximum(self.size, 1)) / jnp.maximum(self.size - 1, 1)

    def after(self, rows: Rows) -> Opening:
        """The opening after these rows, or after this single one."""
        outcome, count = jnp.ravel(rows.outcome), jnp.ravel(jnp.where(rows.weight > 0, rows.count, 0))
        earlier = _before_each(count)
        first = (count > 0) & (_before_each(count > 0) == 0)
        origin = jnp.where(self.size > 0, self.origin, jnp.sum(jnp.where(first, outcome, 0)))
        difference = jnp.where(count > 0, outcome - origin, 0)
        varied = (self.squares > 0) | (_before_each(difference != 0) > 0)
        count *= (self.size + earlier < OPENING_ROWS) | ~varied
        size, total, squares = (jnp.sum(jnp.where(count > 0, count * difference**power, 0)) for power in range(3))
        return Opening(origin, self.size + size, self.total + total, self.squares + squares)


def _before_each(amounts: Array) -> Array:
    return jnp.cumsum(amounts) - amounts if amounts.size > 1 else jnp.zeros(1)


@pytree
class UnknownNoiseBelief(LinearBelief):
    """The exact posterior when the noise variance is unknown and scales the prior too.

    The normal is held for a variance of one. With n rows, σ² ~ InverseGamma(shape + n / 2, rate + squares / 2).
    """

    opening: Opening | None
    noise: NoisePrior = static()

    def moments(self, context: Context) -> Moments:
        return self._level(self._plugged_in(self._variance).moments(context))

    def draw(self, key: PRNGKeyArray, context: Context, scale: Array | float = 1.0) -> PerArm:
        first, second = jax.random.split(key)
        sd = jnp.sqrt(self.rate / standard_gamma(first, self.shape))
        return jnp.where(self._unscaled, 0, super().draw(second, context, scale * sd))

    def estimated_chances(
        self, key: PRNGKeyArray, context: Context, available: Bool[Array, " arms"], scale: float, count: int
    ) -> PerArm:
        found = super().estimated_chances(key, context, available, scale, count)
        return jnp.where(self._unscaled, available / available.sum(), found)

    def _spread_factors(self, key: PRNGKeyArray, count: int) -> Float[Array, "draws 1"]:
        return jnp.sqrt(self.rate / standard_gamma(key, jnp.full((count, 1), self.shape)))

    def scores(self, context: Context) -> Scores:
        mean, shared, own, noise = super().scores(context)
        sd = jnp.sqrt(self._variance)
        # Until the outcomes vary there is no scale: all arms get one score, so that every planner spreads evenly.
        blank = [jnp.full_like(own, 1 / max(own.shape[1], 1) ** 0.5), jnp.ones_like(noise)]
        own, noise = (jnp.where(self._unscaled, *pair) for pair in zip(blank, [sd * own, sd**2 * noise], strict=True))
        return Scores(jnp.where(self._unscaled, 0, mean), jnp.where(self._unscaled, 0, sd * shared), own, noise)

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return jnp.where(self._unscaled, scores, super().rewards(context, scores))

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
        sd = jnp.where((self.shape > 1) & ~self._unscaled, jnp.sqrt(self.rate / (self.shape - 1)), jnp.inf)
        reward, outcome = self._plugged_in(jnp.ones(())).predict(context)
        return reward._replace(sd=jnp.where(reward.sd > 0, sd * reward.sd, 0)), outcome._replace(sd=sd * outcome.sd)

    @property
    def origin_and_unit(self) -> tuple[float, float]:
        """What a model without a scale has taken from its first outcomes."""
        with jax.enable_x64(True):
            return (
                (0.0, 1.0) if self.opening is None else (float(self.opening.origin), float(self._unit_variance) ** 0.5)
            )

    @property
    def _unscaled(self) -> Array:
        """Whether the model has no scale yet, because all outcomes so far are equal."""
        return (
            jnp.asarray(False)
            if self.opening is None
            else (self.opening.squares == 0) & (self.seen <= self.opening.size + 1e-6)
        )

    @property
    def _unit_variance(self) -> Array | float:
        return 1.0 if self.opening is None else jnp.where(self.opening.squares > 0, self.opening.variance, 1)

    @property
    def shape(self) -> Scalar:
        """The shape of the noise variance's posterior."""
        return self.noise.shape + self.seen / 2

    @property
    def rate(self) -> Scalar:
        """The rate of the noise variance's posterior."""
        return self.noise.rate * self._unit_variance + self.squares / 2

    @property
    def _variance(self) -> Scalar:
        """The mean of σ², or a finite substitute while the shape is too small for it to exist."""
        return self.rate / jnp.maximum(self.shape - 1, self.shape / 3)

    def _plugged_in(self, variance: Scalar) -> LinearBelief:
        hyper, gaussian = self.noise.power * jnp.log(variance)[None], _widened(self.gaussian, jnp.sqrt(variance))
        return LinearBelief(self.arms, self.inference, self.structure, gaussian, hyper, self.seen, self.squares)

    def _level(self, moments: Moments) -> Moments:
        return Moments(jnp.where(self._unscaled, 0, moments.mean), jnp.where(self._unscaled, 1, moments.sd))

    def with_opening(self, opening: Opening | None) -> Self:
        """This belief with its prior moved to the origin of another opening."""
        if opening is None or self.opening is None:
            return self
        return self.replace(opening=opening, gaussian=self.shifted(self.gaussian, opening.origin - self.opening.origin))

    def shifted(self, gaussian: Gaussian, by: Scalar) -> Gaussian:
        """A normal with the parameters that start at the origin moved by this much."""
        own, shared = map(jnp.array, self.noise.anchored or ())
        blocks = gaussian.blocks._replace(offset=gaussian.blocks.offset + by * own)
        return Gaussian(gaussian.shared + by * shared, gaussian.root, blocks)


def _widened(gaussian: Gaussian, factor: Scalar) -> Gaussian:
    return Gaussian(
        gaussian.shared, factor * gaussian.root, gaussian.blocks._replace(root=factor * gaussian.blocks.root)
    )
