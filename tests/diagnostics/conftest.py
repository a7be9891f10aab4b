"""Agents that the tests share, because each model costs its own compiles. Tests must not change them."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesbandits as bb


def _demand(context, price):
    with numpyro.plate("region", 2):
        base = numpyro.sample("base", dist.Normal(3.0, 1.0))
    slope = numpyro.sample("slope", dist.Normal(-0.1, 0.2))
    warmth = numpyro.sample("warmth", dist.Normal(0.0, 0.5))
    rate = jnp.exp(base[context["region"]] + slope * price + warmth * context["heat"])
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Poisson(rate))


@pytest.fixture(scope="session")
def sales():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"region": rng.choice(["east", "west"], 400), "heat": rng.normal(size=400)})
    table["price"] = rng.choice([4, 8, 16], 400)
    table["rate"] = np.exp(np.where(table.region == "east", 3.0, 3.5) - 0.125 * table.price + 0.3 * table.heat)
    return table.assign(units=rng.poisson(table.rate))


@pytest.fixture(scope="session")
def fit_sales(sales):
    model = bb.Model(_demand, arms=[4, 8, 16], context=sales[["region", "heat"]])

    def fit(units=sales.units, rows=slice(None)):
        agent = bb.Agent(model, bb.Thompson(), seed=0)
        agent.update(sales[rows], sales.price[rows], units[rows])
        return agent

    return fit


@pytest.fixture(scope="session")
def shop(fit_sales):
    return fit_sales()


@pytest.fixture(scope="session")
def fit_coins():
    model = bb.models.bernoulli(["red", "$5 off$", "blue"])

    def fit(wins, losses, **settings):
        agent = bb.Agent(model, bb.Thompson(), seed=0, **settings)
        arms = np.repeat(model.arms.labels * 2, [*wins, *losses])
        order = np.random.default_rng(0).permutation(len(arms))
        agent.update(None, arms[order], order < sum(wins))
        return agent

    return fit


@pytest.fixture(scope="session")
def coins(fit_coins):
    return fit_coins([30, 12, 2], [30, 18, 18])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
