"""How a network's output describes an outcome, and the running statistics that set its scale."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bayesbandits.beliefs.neural.inputs import running_moments
from bayesbandits.beliefs.protocol import Moments
from bayesbandits.numerics import normal_quadrature

# How far below its origin a logit can fall. An arm whose logit fell further would never be tried again.
_FLOOR = 4.0
# Overconfidence is shrunk as if by this many calibrated rows, and is ignored once the skill score reaches this value.
_BENEFIT_OF_DOUBT, _CLEAR_SKILL = 500, 0.1


class Tally(NamedTuple):
    """Running statistics. The last four are means over recent forecasts, each made before its row was learned."""

    arms: Array  # how many there were at the start
    mean: Array
    variance: Array
    error: Array  # the squared residual
    baseline: Array  # the same, had `mean` been the forecast
    overshoot: Array  # the residual times the output, which averages zero for calibrated forecasts
    signal: Array  # the squared output


def _recency(share: Array) -> Array:
    """The rate of a moving average over about the latest quarter of the rows, plus ten for its starting value."""
    return 4 * share / (1 + 40 * share)


@dataclasses.dataclass(frozen=True)
class Normal:
    """The output is the outcome's mean, and the loss is half the squared error.

    If `standardised`, outputs are in standard units and the noise is learned. Otherwise its variance is 1.
    """

    standardised: bool

    def start(self, arms: int) -> Tally:
        """The statistics before any outcome."""
        return Tally(*jnp.array([arms, 0, 0, 1, 1, 0, 0], float))

    def frame(self, tally: Tally) -> tuple[Array | float, Array | float]:
        """The origin and the unit of outputs, on the scale of scores."""
        if not self.standardised:
            return 0.0, 1.0
        # While all outcomes are equal, any unit gives the same targets and the same decisions.
        size = jnp.where(tally.mean != 0, jnp.abs(tally.mean), 1)
        return tally.mean, jnp.where(tally.variance > 0, jnp.sqrt(tally.variance), size)

    def score(self, tally: Tally, output: Array) -> Array:
        """The mean score that an output stands for."""
        origin, unit = self.frame(tally)
        return origin + unit * output

    def mean(self, score: Array) -> Array:
        """The expected outcome at a score."""
        return score

    def residual(self, tally: Tally, output: Array, outcome: Array) -> Array:
        """The derivative of the loss with respect to the output."""
        origin, unit = self.frame(tally)
        return output - (outcome - origin) / unit

    def information(self, tally: Tally, output: Array) -> Array:
        """What one outcome tells about the output, as a precision."""
        return jnp.ones_like(output) / (tally.error + 1e-4 if self.standardised else 1.0)

    def log_likelihood(self, tally: Tally, score: Array, outcome: Array | float) -> Array:
        """The log density of the outcome at each score."""
        sd = self.frame(tally)[1] * jax.lax.rsqrt(self.information(tally, score))
        return jax.scipy.stats.norm.logpdf(outcome, score, sd)

    def moments(self, score: Moments) -> Moments:
        """The moments of the expected outcome."""
        return score

    def forecast(self, tally: Tally, score: Moments) -> Moments:
        """The moments of the next outcome. The recent error holds the noise and the usual uncertainty already."""
        return Moments(score.mean, jnp.maximum(score.sd, jnp.sqrt(tally.error) * self.frame(tally)[1]))

    def tallied(self, tally: Tally, output: Array, outcome: Array, share: Array) -> Tally:
        """The statistics after an outcome that was forecast by `output`, and holds `share` of all weight so far."""
        mean, variance = running_moments(tally.mean, tally.variance, outcome, self._settling(share))
        tally = tally._replace(mean=mean, variance=variance)
        residual, clipped = self.residual(tally, output, outcome), jnp.clip(output, -2, 2)
        latest = residual**2, ((outcome - mean) / self.frame(tally)[1]) ** 2, residual * clipped, clipped**2
        recent = (old + _recency(share) * (new - old) for old, new in zip(tally[3:], latest, strict=True))
        return Tally(*tally[:3], *recent)

    def noisiness(self, tally: Tally) -> Array:
        """From 0 for outcomes that are predicted exactly, to 1 for those that are not predicted at all."""
        return jnp.minimum(tally.error / self._spread(tally), 1)

    def overconfidence(self, tally: Tally, rows: Array) -> Array:
        """The share by which recent outputs were too large, unless they clearly beat the mean outcome even so."""
        doubt = _BENEFIT_OF_DOUBT * _recency(1 / rows) * tally.error
        excess = tally.overshoot / (self._spread(tally) * tally.signal + doubt + 1e-30)
        skill = 1 - tally.error / (tally.baseline + 1e-30)
        return jnp.maximum(excess, 0) * jnp.clip(1 - skill / _CLEAR_SKILL, 0, 1)

    def _settling(self, share: Array) -> Array:
        return share

    def _spread(self, tally: Tally) -> Array | float:
        """The variance of the targets, which is also the curvature of the loss."""
        return 1.0


@dataclasses.dataclass(frozen=True)
class Binary(Normal):
    """The output is a logit, and the loss is logistic.

    If `standardised`, outputs count from the odds of one arm in K, or from the success rate where that is lower.
    """

    def start(self, arms: int) -> Tally:
        return Tally(*jnp.array([arms, 0.5, 0.25, 0.25, 0.25, 0, 0], float))

    def frame(self, tally: Tally) -> tuple[Array | float, Array | float]:
        return jax.scipy.special.logit(_rate(tally, tally.arms)) if self.standardised else 0.0, 1.0

    def score(self, tally: Tally, output: Array) -> Array:
        return super().score(tally, jax.nn.softplus(output + _FLOOR) - _FLOOR if self.standardised else output)

    def mean(self, score: Array) -> Array:
        return jax.nn.sigmoid(score)

    def residual(self, tally: Tally, output: Array, outcome: Array) -> Array:
        return self.mean(output + self.frame(tally)[0]) - outcome

    def information(self, tally: Tally, output: Array) -> Array:
        if self.standardised:
            return jnp.full_like(output, self._spread(tally))
        return jnp.maximum(self.mean(output) * self.mean(-output), 1e-12)

    def log_likelihood(self, tally: Tally, score: Array, outcome: Array | float) -> Array:
        return outcome * score - jax.nn.softplus(score)

    def moments(self, score: Moments) -> Moments:
        nodes, weights = normal_quadrature(32)
        chances = self.mean(score.mean[..., None] + score.sd[..., None] * nodes)
        mean = jnp.sum(chances * weights, -1)
        return Moments(mean, jnp.sqrt(jnp.sum((chances - mean[..., None]) ** 2 * weights, -1)))

    def forecast(self, tally: Tally, score: Moments) -> Moments:
        chance = self.moments(score).mean
        return Moments(chance, jnp.sqrt(jnp.maximum(chance * (1 - chance), 0)))

    def _settling(self, share: Array) -> Array:
        # The starting rate counts as four rows, so that early failures do not send the rate to zero.
        return share / (1 + 4 * share)

    def _spread(self, tally: Tally) -> Array:
        """A quarter, or less where successes are rare: then a row says little, however small its error."""
        return _rate(tally, 2) * (1 - _rate(tally, 2))


def _rate(tally: Tally, arms: Array | int) -> Array:
    return jnp.clip(tally.mean, 1e-6, 1 / jnp.maximum(arms, 2))
