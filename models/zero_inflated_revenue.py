"""Revenue from offers that most visitors ignore, while the rest buy several items.

An offer can win by drawing more shoppers or by filling their baskets, so each has both parameters. The outcome
is the number of items, and the reward is what they bring in.

    python models/zero_inflated_revenue.py
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb

PRICE_PER_ITEM = {"full price": 10.0, "coupon": 8.0, "bulk deal": 7.0}


def basket(context, arm, n_arms, features):
    with numpyro.plate("arm", n_arms):
        shops = numpyro.sample("shops", dist.Beta(2.0, 6.0))
        items = numpyro.sample("items", dist.LogNormal(1.0, 0.7))
    numpyro.deterministic("expected_reward", features[0] * shops[arm] * items[arm])
    numpyro.sample("y", dist.ZeroInflatedPoisson(gate=1 - shops[arm], rate=items[arm]))


model = bb.Model(basket, arms=list(PRICE_PER_ITEM), arm_features=[[price] for price in PRICE_PER_ITEM.values()])


def main() -> bb.Agent:
    """Serve 1,500 made-up visitors. The coupon draws the most shoppers, but the bulk deal earns the most."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    truth = {"full price": (0.2, 2.0), "coupon": (0.35, 2.0), "bulk deal": (0.25, 5.0)}
    for _ in range(1500):
        decision = agent.choose()
        shops, items = truth[decision.arm]
        agent.observe(decision, rng.poisson(items) if rng.random() < shops else 0)
    print(agent.predict().to_dataframe())
    return agent


if __name__ == "__main__":
    print(main().diagnose())
