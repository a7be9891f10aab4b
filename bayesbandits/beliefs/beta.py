"""The conjugate belief about independent success rates."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.chances import saddlepoint_deviate
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Scores
from bayesbandits.beliefs.rates import RateBelief
from bayesbandits.beliefs.structure import over_arms
from bayesbandits.numerics import pytree, standard_gamma, static


@pytree
class BetaBelief(RateBelief):
    """Rate ~ Beta(a + successes, b + failures) for each arm, with Bernoulli or binomial outcomes. Scores are logits."""

    single_trials: bool = static()

    def beta_counts(self) -> tuple[PerArm, PerArm] | None:
        return self.shapes if self.single_trials else None

    def scores(self, context: Context) -> Scores:
        (a, b), rate, trials = self.shapes, self._rate_moments[0], jnp.maximum(self._counted_trials(context), 1e-12)
        sd = jnp.sqrt(1 / a + 1 / b)
        return Scores(jnp.log(a / b), jnp.zeros((self.n_arms, 0)), sd[:, None], 1 / (trials * rate * (1 - rate)))

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        """Exact for one Bernoulli pull. For more trials, two outcomes that match the next mean's two moments."""
        (a, b), rate = self.shapes, self._rate_moments[0][arm]
        trials, seen = pulls * self._counted_trials(context)[arm], (a + b)[arm]
        reach = jnp.sqrt(trials * (seen + trials) / (seen + 1))
        successes = trials * rate + reach * (jnp.array([0.0, 1.0]) - rate)
        return jax.vmap(lambda won: self.counted(arm, self.tally(won, trials)))(successes), jnp.stack([1 - rate, rate])

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        (a, b), rate = self.shapes, self._rate_moments[0]
        trials = over_arms(self.trials, self.arms, context)
        variance = trials * rate * (1 - rate) * (a + b + trials) / (a + b + 1)
        return self.moments(context), Moments(trials * rate, jnp.sqrt(variance))

    def tally(self, outcome: Array, trials: Array) -> Float[Array, " 2"]:
        return jnp.stack([outcome, trials - outcome])

    def unconstrained_draw(self, key: PRNGKeyArray) -> PerArm:
        log_gammas = jax.random.loggamma(key, jnp.stack(self.shapes))
        return log_gammas[0] - log_gammas[1]

    @property
    def _rate_moments(self) -> tuple[PerArm, PerArm]:
        a, b = self.shapes
        return a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))

    @property
    def _rate_range(self) -> tuple[PerArm, PerArm]:
        (rate, variance), total = self._rate_moments, sum(self.shapes)
        reach = 6 * jnp.sqrt(variance) + 20 / total
        return jnp.maximum(rate - reach, 0), jnp.minimum(rate + reach, 1)

    @property
    def _trials_seen(self) -> PerArm:
        return self.counts.sum(-1)

    def _deviates(self, rates: Array) -> Array:
        a, b = self.shapes
        excess = (a + b) * jnp.clip(rates, 0, 1) - a
        deviance = -2 * (a * jnp.log1p(jnp.maximum(excess / a, -1)) + b * jnp.log1p(jnp.maximum(-excess / b, -1)))
        sd = jnp.sqrt(a * b / (a + b))
        return saddlepoint_deviate(deviance, excess / sd, (b - a) / (3 * sd * (a + b)))

    def _drawn_rates(self, key: PRNGKeyArray) -> PerArm:
        gammas = standard_gamma(key, jnp.stack(self.shapes))
        return gammas[0] / (gammas[0] + gammas[1])

    def _rates_at(self, scores: PerArm) -> PerArm:
        return jax.nn.sigmoid(scores)
