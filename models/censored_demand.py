"""How much to stock, when a day that sells out hides how much more would have sold.

Taking sales for demand would underestimate it, and so stock too little, and sell out again. Here a sold-out day says
only that demand was above its sales. The flag is an outcome that the model reads but does not explain, so it is masked.

    python models/censored_demand.py
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.stats import norm

import bayesbandits as bb

STOCKS = [30, 40, 50, 60, 70]  # in kilograms
PRICE, COST = 5.0, 2.5


def newsvendor(context, stock):
    mean = numpyro.sample("mean", dist.Normal(40.0, 20.0))
    sd = numpyro.sample("sd", dist.LogNormal(2.0, 0.7))
    sold_out = numpyro.sample("sold_out", dist.Bernoulli(0.5).mask(False))
    numpyro.sample("sales", dist.RightCensoredDistribution(dist.Normal(mean, sd), censored=sold_out))
    z = (stock - mean) / sd
    left_over = sd * (z * norm.cdf(z) + norm.pdf(z))  # the mean of max(stock - demand, 0)
    numpyro.deterministic("expected_reward", PRICE * (stock - left_over) - COST * stock)


model = bb.Model(newsvendor, arms=STOCKS, outcomes=["sales", "sold_out"])


def main() -> bb.Agent:
    """Stock a made-up stall for a year. Demand is 50 ± 10, so the best stock is 50, which often sells out."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    for _ in range(365):
        decision, demand = agent.choose(), rng.normal(50, 10)
        agent.observe(decision, {"sales": min(demand, decision.arm), "sold_out": demand >= decision.arm})
    print(agent.predict().to_dataframe())
    return agent


if __name__ == "__main__":
    print(main().diagnose())
