"""The conjugate belief about independent success rates."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.arrow import Params, Scalar
from bayesbandits.beliefs.parametric import Parametric
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Rows, Scores
from bayesbandits.beliefs.structure import Hyper, Play, over_arms
from bayesbandits.numerics import pytree, standard_gamma, static

_NO_HYPER: Any = ()


@pytree
class Counts:
    """Each arm's weighted successes and failures."""

    table: Float[Array, "arms 2"]

    @property
    def weight(self) -> Scalar:
        return self.table.sum()

    def __add__(self, other: Counts) -> Counts:
        with jax.enable_x64(True):
            return Counts(self.table + other.table)

    def __mul__(self, factor: Array | float) -> Counts:
        with jax.enable_x64(True):
            return Counts(self.table * factor)


@pytree
class BetaBernoulli(Parametric):
    """Rate ~ Beta(a + successes, b + failures) for each arm, with Bernoulli or binomial outcomes. Scores are logits."""

    prior: Float[Array, "arms 2"]
    counts: Float[Array, "arms 2"]
    single_trials: bool = static()

    def beta_counts(self) -> tuple[PerArm, PerArm] | None:
        return self._shapes if self.single_trials else None

    def moments(self, context: Context) -> Moments:
        rate, variance = self._rate_moments
        mean, slope = jax.jvp(lambda rate: self._rewards(context, rate), (rate,), (jnp.ones_like(rate),))
        return Moments(mean, jnp.abs(slope) * jnp.sqrt(variance))

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        rate, gammas = self._rate_moments[0], standard_gamma(key, jnp.stack(self._shapes))
        return self._rewards(context, rate + scale * (gammas[0] / (gammas[0] + gammas[1]) - rate))

    def scores(self, context: Context) -> Scores:
        (a, b), rate = self._shapes, self._rate_moments[0]
        trials = jnp.maximum(over_arms(self._counted_trials, self.arms, context), 1e-12)
        sd = jnp.sqrt(1 / a + 1 / b)
        return Scores(jnp.log(a / b), jnp.zeros((self.n_arms, 0)), sd[:, None], 1 / (trials * rate * (1 - rate)))

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self._rewards(context, jax.nn.sigmoid(scores))

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        """Exact for one Bernoulli pull. For more trials, two outcomes that match the next mean's two moments."""
        (a, b), rate = self._shapes, self._rate_moments[0][arm]
        trials, seen = pulls * over_arms(self._counted_trials, self.arms, context)[arm], (a + b)[arm]
        reach = jnp.sqrt(trials * (seen + trials) / (seen + 1))
        successes = trials * rate + reach * (jnp.array([0.0, 1.0]) - rate)
        following = jax.vmap(lambda won: self._counted(arm, jnp.stack([won, trials - won])))(successes)
        return following, jnp.stack([1 - rate, rate])

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self._of_outcomes(context, jax.nn.sigmoid(scores), lambda law: law.log_prob(outcome))

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        (a, b), rate = self._shapes, self._rate_moments[0]
        trials = over_arms(self._trials, self.arms, context)
        variance = trials * rate * (1 - rate) * (a + b + trials) / (a + b + 1)
        return self.moments(context), Moments(trials * rate, jnp.sqrt(variance))

    def condition(self, row: Rows) -> Self:
        return self._counted(row.arm, self._tally(row))

    @jax.jit
    def summarise(self, rows: Rows) -> Counts:
        return Counts(jax.ops.segment_sum(jax.vmap(self._tally)(rows), rows.arm, self.n_arms))

    def evidence(self) -> Counts:
        return Counts(self.counts)

    def refit(self, rows: Rows | None, folded: Counts) -> Self:
        return self.replace(counts=jnp.array((folded if rows is None else folded + self.summarise(rows)).table))

    def without_arms(self, evidence: Counts, which: Bool[Array, " arms"]) -> Counts:
        return Counts(jnp.where(which[:, None], 0, evidence.table))

    def carried_to(self, evidence: Counts, prior: Self) -> Counts:
        return Counts(jnp.pad(evidence.table, [(0, prior.n_arms - self.n_arms), (0, 0)]))

    def treats_arms_like(self, other: Self) -> bool:
        return bool((self.prior == other.prior[0]).all())

    def sample(self, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        log_gammas = jax.random.loggamma(key, jnp.stack(self._shapes))
        return jnp.zeros(0), Params(jnp.zeros(0), (log_gammas[0] - log_gammas[1])[:, None]), jnp.zeros(())

    @property
    def _shapes(self) -> tuple[PerArm, PerArm]:
        total = jnp.asarray(self.prior) + self.counts
        return total[..., 0], total[..., 1]

    @property
    def _rate_moments(self) -> tuple[PerArm, PerArm]:
        a, b = self._shapes
        return a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))

    def _rewards(self, context: Context, rates: PerArm) -> PerArm:
        return over_arms(
            lambda play, rate: self.structure.reward(_NO_HYPER, rate[None], play), self.arms, context, rates
        )

    def _of_outcomes(self, context: Context, rates: PerArm, measure: Callable[[Any], Array]) -> PerArm:
        def one(play: Play, rate: Array) -> Scalar:
            return measure(self.structure.outcome(_NO_HYPER, rate[None], play)).reshape(())

        return over_arms(one, self.arms, context, rates)

    def _trials(self, play: Play) -> Scalar:
        law = self.structure.outcome(_NO_HYPER, jnp.full(1, 0.5), play)
        return 2 * jnp.asarray(law.mean, float)

    def _counted_trials(self, play: Play) -> Scalar:
        return self._trials(play) * self.structure.worth(play)

    def _tally(self, row: Rows) -> Float[Array, " 2"]:
        play = self.structure.play(self.arms, row.context, row.arm, row.value)
        row, trials = self.structure.weighted(row, play), self._trials(play)
        return jnp.where(row.weight == 0, 0, row.weight * jnp.stack([row.outcome, trials - row.outcome]))

    def _counted(self, arm: Array, tally: Array) -> Self:
        return self.replace(counts=self.counts + (jnp.arange(self.n_arms) == arm)[:, None] * tally)
