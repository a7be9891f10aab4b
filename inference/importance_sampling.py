"""A new inference method: fixed draws from the prior, weighted by their likelihood.

It needs no gradient and no normal approximation, so it follows skewed posteriors and those with several modes. It suits
models with a few parameters and up to some hundreds of rows; after that, too few of the draws keep any weight.

    python inference/importance_sampling.py
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb


@bb.pytree
class WeightedDraws(bb.Belief):
    """What planners see."""

    values: dict[str, jax.Array]  # each latent site's draws
    log_weights: jax.Array
    density: bb.Density = bb.static()

    def predict(self, context: jax.Array) -> tuple[bb.Moments, bb.Moments]:
        rewards, outcomes = jax.vmap(self.density.forecast, (0, None, None))(self.values, self.arms, context)
        weights = jax.nn.softmax(self.log_weights)

        def moments(means: jax.Array, variances: jax.Array | float) -> bb.Moments:
            mean = weights @ means
            return bb.Moments(mean, jnp.sqrt(weights @ ((means - mean) ** 2 + variances)))

        return moments(rewards, 0.0), moments(outcomes.mean, outcomes.sd**2)

    def draw(self, key: jax.Array, context: jax.Array, scale: float = 1.0) -> jax.Array:
        rewards = self.density.forecast(self.resampled(key, ()), self.arms, context)[0]
        mean = self.moments(context).mean
        return rewards if scale == 1 else mean + scale * (rewards - mean)

    def resampled(self, key: jax.Array, shape: tuple[int, ...]) -> dict[str, jax.Array]:
        """Values of the sites, picked by their weights."""
        picked = jax.random.choice(key, len(self.log_weights), shape, p=jax.nn.softmax(self.log_weights))
        return {name: jnp.asarray(draws)[picked] for name, draws in self.values.items()}


@dataclasses.dataclass(frozen=True)
class ImportanceSampling(bb.Inference):
    """How rows change that belief."""

    size: int = 4000

    def prior(self, density: bb.Density, arms: bb.ArmTable) -> WeightedDraws:
        values = jax.vmap(density.sample_prior)(jax.random.split(jax.random.key(0), self.size))
        return WeightedDraws(arms, self, values, jnp.zeros(self.size), density)

    def update(self, belief: WeightedDraws, row: bb.Rows) -> WeightedDraws:
        gained = jax.vmap(belief.density.log_likelihood, (0, None, None))(belief.values, belief.arms, row)
        return belief.replace(log_weights=belief.log_weights + gained)

    def forget(self, belief: WeightedDraws, factor: jax.Array) -> WeightedDraws:
        return belief.replace(log_weights=factor * belief.log_weights)

    def draws(self, belief: WeightedDraws, key: jax.Array, count: int) -> bb.Draws:
        return bb.Draws(belief.resampled(key, (count,)))

    def healthy(self, belief: WeightedDraws) -> jax.Array:
        # A draw that cannot have given the outcomes has no weight, which is no failure while others have some.
        return jnp.isfinite(belief.log_weights.max())


def nested_rates(context: None, price: jax.Array) -> None:
    """Whoever buys at 20 would have bought at 10. The bound of one rate is the other, which no normal follows well."""
    cheap = numpyro.sample("cheap", dist.Uniform(0.0, 1.0))
    dear = numpyro.sample("dear", dist.Uniform(0.0, cheap))
    rate = jnp.where(price > 15, dear, cheap)
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Bernoulli(rate))


model = bb.Model(nested_rates, [10, 20], inference=ImportanceSampling())

if __name__ == "__main__":
    agent, rng = bb.Agent(model, seed=0), np.random.default_rng(0)
    for _ in range(300):
        decision = agent.choose()
        agent.observe(decision, rng.random() < {10: 0.5, 20: 0.2}[decision.arm])
    print(agent.predict().to_dataframe())
