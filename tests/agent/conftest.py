"""Models that the agent's tests share, so that each is compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesbandits as bb
from bayesbandits.data.arms import Arms


@pytest.fixture(scope="session")
def coins():
    return bb.models.bernoulli(["a", "b", "c"])


@pytest.fixture(scope="session")
def pair(coins):
    """Two arms of `coins`. Grown to three, it finds that model's compiled code."""
    return coins.with_arms(Arms.of(["a", "b"]))


@pytest.fixture(scope="session")
def line():
    """Each arm's outcome is x @ w + N(0, 1), with w ~ N(0, I)."""
    return bb.models.linear([2, 1, 0], context=2, noise_sd=1.0, prior_sd=1.0, intercept=False)


@pytest.fixture(scope="session")
def ridge():
    """The exact posterior of one arm of `line`, as its mean and sd at a context."""

    def at(context, xs, ys, weights=1.0):
        xs = np.reshape(xs, (-1, 2))
        weighted = xs.T * weights
        covariance = np.linalg.inv(np.eye(2) + weighted @ xs)
        return context @ covariance @ weighted @ ys, np.sqrt(context @ covariance @ context)

    return at


@pytest.fixture(scope="session")
def demand_with():
    def build(base_sd):
        def demand(context, price):
            base = numpyro.sample("base", dist.Normal(3.0, base_sd))
            slope = numpyro.sample("slope", dist.Normal(-0.01, 0.02))
            weekend = numpyro.sample("weekend", dist.Normal(0.0, 0.5))
            rate = jnp.exp(base + slope * price + weekend * context[0])
            numpyro.deterministic("expected_reward", price * rate)
            numpyro.sample("y", dist.Poisson(rate))

        return bb.Model(demand, arms=[60, 80, 100, 120], context=1)

    return build


@pytest.fixture(scope="session")
def demand(demand_with):
    return demand_with(1.0)


@pytest.fixture(scope="session")
def people():
    rng = np.random.default_rng(0)
    columns = {"age": rng.uniform(20, 70, 60), "income": rng.uniform(2e4, 2e5, 60)}
    return pd.DataFrame(columns | {"device": rng.choice(["phone", "laptop"], 60)})


@pytest.fixture(scope="session")
def tabular(people):
    return bb.models.linear(["news", "sport"], context=people, noise_sd=1.0, pooled=False)


@pytest.fixture
def clock(monkeypatch):
    """The system's clock as agents see it, which a test moves by adding to `clock.now`."""

    class Clock:
        now = 1.8e9

        @classmethod
        def time(cls):
            return cls.now

    monkeypatch.setattr("bayesbandits.agent.state.time", Clock)
    return Clock


@pytest.fixture
def compiles():
    """A list that gains an entry each time JAX lowers a program."""
    seen = []

    def listener(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture(scope="session")
def assert_same():
    """Checks that two beliefs hold the same numbers."""

    def check(first, second, rtol=0.0):
        for ours, theirs in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol)

    return check
