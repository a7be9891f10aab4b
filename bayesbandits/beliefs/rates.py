"""What the conjugate beliefs about one independent rate for each arm have in common."""

import abc
from typing import Self, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs import chances
from bayesbandits.beliefs.gaussian import Scalar
from bayesbandits.beliefs.protocol import Context, Moments, PerArm
from bayesbandits.beliefs.structure import Parametric, Play, RatePrior, over_arms
from bayesbandits.numerics import pytree

# Under a prior with a smaller shape, the deviates are too rough.
_LEAST_SHAPE = 0.5


@pytree
class RateBelief(Parametric):
    """Each arm's rate has a distribution with two parameters, to which rows add."""

    prior: Float[Array, "arms 2"]
    counts: Float[Array, "arms 2"]

    @abc.abstractmethod
    def tally(self, outcome: Array, trials: Array) -> Float[Array, " 2"]:
        """What an outcome adds to its arm's parameters."""

    @abc.abstractmethod
    def unconstrained_draw(self, key: PRNGKeyArray) -> PerArm:
        """An exact draw of the rates, on the unconstrained scale."""

    @property
    @abc.abstractmethod
    def _rate_moments(self) -> tuple[PerArm, PerArm]:
        """The rates' means and variances."""

    @property
    @abc.abstractmethod
    def _trials_seen(self) -> PerArm:
        """Each arm's total of trials, or of exposure."""

    @abc.abstractmethod
    def _drawn_rates(self, key: PRNGKeyArray) -> PerArm:
        """A quick draw, for exploring."""

    @abc.abstractmethod
    def _rates_at(self, scores: PerArm) -> PerArm:
        """The inverse of the link."""

    @abc.abstractmethod
    def _deviates(self, rates: Float[Array, "points arms"]) -> Float[Array, "points arms"]:
        """The z for which each arm's rate is below these with chance Φ(z)."""

    @property
    @abc.abstractmethod
    def _rate_range(self) -> tuple[PerArm, PerArm]:
        """Rates that enclose all but a billionth of each arm's distribution."""

    def chances_of_best(self, context: Context, available: Bool[Array, " arms"], scale: float = 1.0) -> PerArm | None:
        prior = cast(RatePrior, self.structure.conjugate)
        if scale == 0 or prior.shapes[:, : 1 if prior.of_events else 2].min() < _LEAST_SHAPE:
            return None
        rate = self._rate_moments[0]
        mean, slope = jax.jvp(lambda rate: self._rewards(context, rate), (rate,), (jnp.full_like(rate, scale),))
        # Arms whose reward is fixed all get one narrow normal, which shares their ties evenly.
        is_fixed, narrow = slope == 0, 1e-10 * jnp.abs(jnp.where(available, mean, 0)).max() + 1e-100
        ends = jnp.stack([mean + slope * (end - rate) for end in self._rate_range])
        ends += is_fixed * narrow * jnp.array([[-6], [6]])

        def deviates(rewards: Array) -> Array:
            found = jnp.sign(slope) * self._deviates(rate + (rewards - mean) / slope)
            return jnp.where(is_fixed, (rewards - mean) / narrow, found)

        return chances.chances_of_best(deviates, ends.min(0), ends.max(0), available)

    def moments(self, context: Context) -> Moments:
        rate, variance = self._rate_moments
        mean, slope = jax.jvp(lambda rate: self._rewards(context, rate), (rate,), (jnp.ones_like(rate),))
        return Moments(mean, jnp.abs(slope) * jnp.sqrt(variance))

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        rate, drawn = self._rate_moments[0], self._drawn_rates(key)
        # A draw may be so far below the mean that adding their difference back would round it to zero.
        return self._rewards(context, drawn + (scale - 1) * (drawn - rate))

    def rows_seen(self, context: Context) -> Scalar:
        trials = self._counted_trials(context)
        return jnp.sum(jnp.where(trials > 1e-9, self._trials_seen / trials, 0))

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self._rewards(context, self._rates_at(scores))

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self.log_likelihood_at_index(
            jnp.zeros(0), context, self._indices(context, self._rates_at(scores)), outcome
        )

    @property
    def shapes(self) -> tuple[PerArm, PerArm]:
        """Each arm's two parameters."""
        total = jnp.asarray(self.prior) + self.counts
        return total[..., 0], total[..., 1]

    def trials(self, play: Play) -> Scalar:
        """What the rate is multiplied by for a pull's mean: its number of trials, or its exposure."""
        return 2 * jnp.asarray(self.structure.outcome(jnp.zeros(0), self._index(play, 0.5)[None], play).mean, float)

    def counted(self, arm: Array, tally: Array) -> Self:
        """This belief with a tally added to one arm."""
        return self.replace(counts=self.counts + (jnp.arange(self.n_arms) == arm)[:, None] * tally)

    def _counted_trials(self, context: Context) -> PerArm:
        return over_arms(lambda play: self.trials(play) * self.structure.worth(play), self.arms, context)

    def _rewards(self, context: Context, rates: PerArm) -> PerArm:
        return self.rewards_at_index(jnp.zeros(0), context, self._indices(context, rates))

    def _indices(self, context: Context, rates: PerArm) -> PerArm:
        return over_arms(self._index, self.arms, context, rates)

    def _index(self, play: Play, rate: Array | float) -> Scalar:
        """The structure's index, which may hold the exposure too."""
        return self.structure.index(jnp.zeros(0), jnp.zeros(0), jnp.full(1, rate, float), play)[0]
