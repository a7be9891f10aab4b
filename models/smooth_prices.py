"""A Gaussian-process prior over prices: demand may take any shape, so long as it is smooth.

Near prices have correlated log sales, and so each day informs its price's neighbours too. That makes a fine list
of prices affordable without assuming a demand curve.

    python models/smooth_prices.py
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb

PRICES = np.arange(10, 31)
# Log sales differ by about 1 between far prices, and move together within about 5 dollars.
COVARIANCE = np.exp(-0.5 * ((PRICES[:, None] - PRICES) / 5.0) ** 2) + 1e-4 * np.eye(len(PRICES))


def demand(context, price, position):
    log_sales = numpyro.sample("log_sales", dist.MultivariateNormal(np.full(len(PRICES), 2.0), COVARIANCE))
    sales = jnp.exp(log_sales[position])
    numpyro.deterministic("expected_reward", price * sales)
    numpyro.sample("y", dist.Poisson(sales))


model = bb.Model(demand, arms=PRICES)


def main() -> bb.Agent:
    """Price a made-up product for 300 days. Sales drop off above 20 dollars, and revenue peaks at 18."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    for _ in range(300):
        decision = agent.choose()
        agent.observe(decision, rng.poisson(3 + 17 / (1 + np.exp((decision.arm - 22) / 2))))
    print(agent.predict().to_dataframe().nlargest(5, "mean"))
    return agent


if __name__ == "__main__":
    print(main().diagnose())
