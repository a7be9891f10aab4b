"""The conjugate belief about independent rates of events."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.chances import saddlepoint_deviate
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Scores
from bayesbandits.beliefs.rates import RateBelief
from bayesbandits.beliefs.structure import over_arms
from bayesbandits.numerics import pytree, standard_gamma


@pytree
class GammaBelief(RateBelief):
    """Rate ~ Gamma(a + events, b + exposure) for each arm, with Poisson outcomes.

    Scores are the rates' square roots. On a log scale, an arm without events would have a huge upper bound.
    """

    def scores(self, context: Context) -> Scores:
        (a, b), exposure = self.shapes, jnp.maximum(self._counted_trials(context), 1e-12)
        return Scores(jnp.sqrt(a / b), jnp.zeros((self.n_arms, 0)), jax.lax.rsqrt(4 * b)[:, None], 1 / (4 * exposure))

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        """Two counts with the first three moments of the next one, which is negative binomial."""
        a, b = (part[arm] for part in self.shapes)
        exposure = jnp.maximum(pulls * self._counted_trials(context)[arm], 1e-12)
        mean, odds = exposure * a / b, exposure / b
        reach = jnp.sqrt(mean * (1 + odds) + (0.5 + odds) ** 2)
        moves = 0.5 + odds + reach * jnp.array([-1.0, 1.0])
        following = jax.vmap(lambda move: self.counted(arm, self.tally(mean + move, exposure)))(moves)
        return following, jnp.abs(moves[::-1]) / (2 * reach)

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        (rate, variance), exposure = self._rate_moments, over_arms(self.trials, self.arms, context)
        return self.moments(context), Moments(exposure * rate, jnp.sqrt(exposure * rate + exposure**2 * variance))

    def tally(self, outcome: Array, trials: Array) -> Float[Array, " 2"]:
        return jnp.stack([outcome, trials])

    def unconstrained_draw(self, key: PRNGKeyArray) -> PerArm:
        a, b = self.shapes
        return jax.random.loggamma(key, a) - jnp.log(b)

    @property
    def _rate_moments(self) -> tuple[PerArm, PerArm]:
        a, b = self.shapes
        return a / b, a / b**2

    @property
    def _rate_range(self) -> tuple[PerArm, PerArm]:
        a, b = self.shapes
        return jnp.maximum(a - 6 * jnp.sqrt(a), 0) / b, (a + 6 * jnp.sqrt(a) + 20) / b

    @property
    def _trials_seen(self) -> PerArm:
        return self.counts[..., 1]

    def _deviates(self, rates: Array) -> Array:
        a, b = self.shapes
        excess = b * jnp.maximum(rates, 0) - a
        return saddlepoint_deviate(
            2 * (excess - a * jnp.log1p(excess / a)), excess / jnp.sqrt(a), 1 / (3 * jnp.sqrt(a))
        )

    def _drawn_rates(self, key: PRNGKeyArray) -> PerArm:
        a, b = self.shapes
        return standard_gamma(key, a) / b

    def _rates_at(self, scores: PerArm) -> PerArm:
        return jnp.maximum(scores, 0) ** 2
