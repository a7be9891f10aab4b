import jax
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


def demand(side):
    def stall(context, stock):
        mean = numpyro.deterministic("expected_reward", numpyro.sample("mean", dist.Normal(50.0, 1e-6)))
        is_exact = numpyro.sample("is_exact", dist.Bernoulli(0.5).mask(False))
        numpyro.sample("sales", side(dist.Normal(mean, 10.0), censored=is_exact == 0))

    return bb.Model(stall, [40, 60], outcomes=["sales", "is_exact"], inference="laplace")


@pytest.mark.parametrize(
    ("side", "clip", "shares"),
    [
        (dist.RightCensoredDistribution, np.minimum, scipy.stats.norm.sf([-1, 1])),
        (dist.LeftCensoredDistribution, np.maximum, scipy.stats.norm.cdf([-1, 1])),
    ],
)
def test_a_censored_outcome_stops_at_its_arms_limit(side, clip, shares):
    model, keys = demand(side), jax.random.split(jax.random.key(0), 4000)

    @jax.jit
    def drawn(env):
        def both_arms(key):
            return jax.vmap(lambda arm: env.outcome({"mean": 50.0}, jnp.zeros(0), arm, key))(jnp.arange(2))

        return jax.vmap(both_arms)(keys)

    with jax.enable_x64(True):
        whole, cut = (
            jax.device_get(drawn(bb.envs.from_model(model, censor_at=limit))) for limit in (np.inf, {60: 60, 40: 40})
        )
    assert whole["is_exact"].all()
    np.testing.assert_array_equal(cut["sales"], clip(whole["sales"], [40, 60]))
    np.testing.assert_array_equal(cut["is_exact"], cut["sales"] == whole["sales"])
    np.testing.assert_allclose(1 - cut["is_exact"].mean(0), shares, atol=0.025)


def test_censoring_that_cannot_be_simulated_is_refused():
    def watched(context, arm):
        lifetime = dist.Normal(numpyro.deterministic("expected_reward", numpyro.sample("mean", dist.Normal())), 1.0)
        numpyro.sample("y", dist.RightCensoredDistribution(lifetime, censored=context[0] > 0))

    model = demand(dist.RightCensoredDistribution)
    for limit, message in [(None, "'sales' is censored.*pass censor_at="), ([40], "2 arms"), (np.nan, "2 arms")]:
        with pytest.raises(ValueError, match=message):
            bb.envs.from_model(model, censor_at=limit)
    with pytest.raises(ValueError, match=r"cannot censor 'y'.*bb\.Env"):
        bb.envs.from_model(bb.Model(watched, 1, 1, inference="laplace"), [[1.0]])
    with pytest.raises(ValueError, match="this model has none"):
        bb.envs.from_model(bb.models.bernoulli(2), censor_at=1)
