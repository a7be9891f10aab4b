"""Overdispersed demand with a constant price elasticity, priced for profit.

Real sales vary far more than a Poisson count does. A model that denies it is too sure of itself and stops
exploring early, so the outcome here is negative binomial and its spread is learned.

    python models/price_elasticity.py
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb

PRICES = [2.5, 3.0, 3.5, 4.0, 5.0]
UNIT_COST = 2.0
USUAL_PRICE = 3.0


def demand(context, price):
    base = numpyro.sample("base", dist.Normal(4.0, 1.5))  # log sales at the usual price
    elasticity = numpyro.sample("elasticity", dist.Normal(-2.0, 1.0))
    weekend = numpyro.sample("weekend", dist.Normal(0.0, 0.5))
    concentration = numpyro.sample("concentration", dist.LogNormal(2.0, 1.0))  # the larger, the closer to Poisson
    units = jnp.exp(base + elasticity * jnp.log(price / USUAL_PRICE) + weekend * context["weekend"])
    numpyro.deterministic("expected_reward", (price - UNIT_COST) * units)
    numpyro.sample("y", dist.NegativeBinomial2(units, concentration))


model = bb.Model(demand, arms=PRICES, context={"weekend": [0, 1]})


def main() -> bb.Agent:
    """Price a made-up product for a year. Its elasticity is -3, which makes 3.0 the best price."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    for day in range(365):
        weekend = day % 7 >= 5
        decision = agent.choose({"weekend": weekend})
        mean = 80 * (decision.arm / USUAL_PRICE) ** -3 * (1.5 if weekend else 1)
        agent.observe(decision, rng.poisson(mean * rng.gamma(6, 1 / 6)))
    print(agent.predict({"weekend": 0}).to_dataframe())
    return agent


if __name__ == "__main__":
    print(main().diagnose())
