"""The conjugate belief about independent success rates."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution

from bayesbandits.beliefs.gaussian import Scalar
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Scores
from bayesbandits.beliefs.structure import Hyper, Parametric, Play, over_arms
from bayesbandits.numerics import pytree, standard_gamma, static


@pytree
class BetaBelief(Parametric):
    """Rate ~ Beta(a + successes, b + failures) for each arm, with Bernoulli or binomial outcomes. Scores are logits."""

    prior: Float[Array, "arms 2"]
    counts: Float[Array, "arms 2"]
    single_trials: bool = static()

    def beta_counts(self) -> tuple[PerArm, PerArm] | None:
        return self.shapes if self.single_trials else None

    def moments(self, context: Context) -> Moments:
        rate, variance = self._rate_moments
        mean, slope = jax.jvp(lambda rate: self._rewards(context, rate), (rate,), (jnp.ones_like(rate),))
        return Moments(mean, jnp.abs(slope) * jnp.sqrt(variance))

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        rate, gammas = self._rate_moments[0], standard_gamma(key, jnp.stack(self.shapes))
        return self._rewards(context, rate + scale * (gammas[0] / (gammas[0] + gammas[1]) - rate))

    def scores(self, context: Context) -> Scores:
        (a, b), rate = self.shapes, self._rate_moments[0]
        trials = jnp.maximum(over_arms(self._counted_trials, self.arms, context), 1e-12)
        sd = jnp.sqrt(1 / a + 1 / b)
        return Scores(jnp.log(a / b), jnp.zeros((self.n_arms, 0)), sd[:, None], 1 / (trials * rate * (1 - rate)))

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self._rewards(context, jax.nn.sigmoid(scores))

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        """Exact for one Bernoulli pull. For more trials, two outcomes that match the next mean's two moments."""
        (a, b), rate = self.shapes, self._rate_moments[0][arm]
        trials, seen = pulls * over_arms(self._counted_trials, self.arms, context)[arm], (a + b)[arm]
        reach = jnp.sqrt(trials * (seen + trials) / (seen + 1))
        successes = trials * rate + reach * (jnp.array([0.0, 1.0]) - rate)
        following = jax.vmap(lambda won: self.counted(arm, jnp.stack([won, trials - won])))(successes)
        return following, jnp.stack([1 - rate, rate])

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self._of_outcomes(context, jax.nn.sigmoid(scores), lambda law: law.log_prob(outcome))

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        (a, b), rate = self.shapes, self._rate_moments[0]
        trials = over_arms(self.trials, self.arms, context)
        variance = trials * rate * (1 - rate) * (a + b + trials) / (a + b + 1)
        return self.moments(context), Moments(trials * rate, jnp.sqrt(variance))

    @property
    def shapes(self) -> tuple[PerArm, PerArm]:
        """Each arm's two Beta parameters."""
        total = jnp.asarray(self.prior) + self.counts
        return total[..., 0], total[..., 1]

    @property
    def _hyper(self) -> Hyper:
        """A Beta-Bernoulli model has no hyperparameters."""
        return jnp.zeros(0)

    @property
    def _rate_moments(self) -> tuple[PerArm, PerArm]:
        a, b = self.shapes
        return a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))

    def _rewards(self, context: Context, rates: PerArm) -> PerArm:
        return over_arms(
            lambda play, rate: self.structure.reward(self._hyper, rate[None], play), self.arms, context, rates
        )

    def _of_outcomes(self, context: Context, rates: PerArm, measure: Callable[[Distribution], Array]) -> PerArm:
        def one(play: Play, rate: Array) -> Scalar:
            return measure(self.structure.outcome(self._hyper, rate[None], play)).reshape(())

        return over_arms(one, self.arms, context, rates)

    def trials(self, play: Play) -> Scalar:
        """The number of Bernoulli trials in one pull."""
        law = self.structure.outcome(self._hyper, jnp.full(1, 0.5), play)
        return 2 * jnp.asarray(law.mean, float)

    def _counted_trials(self, play: Play) -> Scalar:
        return self.trials(play) * self.structure.worth(play)

    def counted(self, arm: Array, tally: Array) -> Self:
        """This belief with more successes and failures for one arm."""
        return self.replace(counts=self.counts + (jnp.arange(self.n_arms) == arm)[:, None] * tally)
