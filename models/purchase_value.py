"""Two outcomes of one visit: whether the visitor bought, and if so, for how much.

An offer can win by converting more visitors or by raising their orders. The mask says that a value is seen only with a
purchase, so a visit without one teaches nothing about order values.

    python models/purchase_value.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb

SPREAD = 0.4  # the sd of an order's log value


def purchase(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        logit = numpyro.sample("logit", dist.Normal(-1.0, 1.5))
        log_value = numpyro.sample("log_value", dist.Normal(3.5, 1.0))
    bought = numpyro.sample("bought", dist.Bernoulli(logits=logit[arm]))
    with numpyro.handlers.mask(mask=bought == 1):
        numpyro.sample("value", dist.LogNormal(log_value[arm], SPREAD))
    numpyro.deterministic("expected_reward", jax.nn.sigmoid(logit[arm]) * jnp.exp(log_value[arm] + SPREAD**2 / 2))


model = bb.Model(purchase, arms=["plain", "coupon", "bundle"], outcomes=["bought", "value"])


def main() -> bb.Agent:
    """Serve 1,000 made-up visitors. The coupon converts the most, but the bundle earns the most."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    truth = {"plain": (0.25, 35.0), "coupon": (0.4, 25.0), "bundle": (0.3, 60.0)}
    for _ in range(1000):
        decision = agent.choose()
        chance, median = truth[decision.arm]
        if rng.random() < chance:
            agent.observe(decision, {"bought": 1, "value": median * rng.lognormal(0, SPREAD)})
        else:
            agent.observe(decision, {"bought": 0})
    print(agent.predict().to_dataframe())
    return agent


if __name__ == "__main__":
    print(main().diagnose())
