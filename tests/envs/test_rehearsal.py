import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats

import bayesbandits as bb
from experiments.peers_ours import drawn_traffic


def test_a_models_truth_comes_from_its_prior():
    sampled = drawn_traffic(bb.envs.from_model(bb.models.bernoulli(3)), 100, 300, seed=0)
    chances = sampled["rewards"][:, 0]
    assert scipy.stats.kstest(chances.ravel(), "uniform").pvalue > 0.001
    assert np.abs(sampled["outcomes"].mean(1) - chances).mean() < 0.045


def test_an_agents_truth_comes_from_its_posterior():
    agent = bb.Agent(bb.models.bernoulli(["a", "b"]))
    agent.update(None, ["a"] * 40, [1] * 30 + [0] * 10)
    chances = drawn_traffic(bb.envs.from_model(agent), 1, 300, seed=0)["rewards"][:, 0]
    assert scipy.stats.kstest(chances[:, 0], scipy.stats.beta(31, 11).cdf).pvalue > 0.001
    assert scipy.stats.kstest(chances[:, 1], "uniform").pvalue > 0.001


def test_a_custom_model_gives_its_own_rewards_and_outcomes_on_the_rows_of_a_table():
    def spend(context, price):
        level = numpyro.sample("level", dist.Normal(0.0, 0.001))
        mean = jnp.exp(level + context["member"]) / price
        numpyro.deterministic("expected_reward", price**2 * mean)
        numpyro.sample("y", dist.Gamma(4.0, 4.0 / mean))

    table = pd.DataFrame({"member": [0.0, 1.0]})
    sampled = drawn_traffic(bb.envs.from_model(bb.Model(spend, [2, 5], table), table), 4000, 1, seed=0)
    np.testing.assert_allclose(sampled["rewards"], np.exp(sampled["contexts"]) * [2, 5], rtol=0.01)
    relative = sampled["outcomes"] * [2, 5] / np.exp(sampled["contexts"])
    assert (relative.mean(), relative.std()) == pytest.approx((1.0, 0.5), abs=0.03)


def test_what_cannot_be_a_truth_is_refused():
    with pytest.raises(ValueError, match="pass rows as contexts="):
        bb.envs.from_model(bb.envs.seat_pricing().model)
    with pytest.raises(ValueError, match="pass a NumPyro model"):
        bb.envs.from_model("linear")
