"""Ordinary models on which a mode gives wrong decisions, each against an oracle of its own."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesbandits as bb
from experiments import exact_thompson
from experiments.accuracy import awkward, hierarchies

# Over the same users, from two chains of 1,000 NUTS draws, which differ by 1%.
NUTS_AVERAGE = 0.00390


def learned(model, contexts, arms, outcomes):
    agent = bb.Agent(model, bb.Thompson(), seed=0)
    agent.update(contexts, arms, outcomes)
    return agent


def assert_close(agent, mean, sd, context=None, within=0.1):
    found = agent.predict(context)
    np.testing.assert_allclose((found["mean"] - mean) / sd, 0, atol=within)
    np.testing.assert_allclose(found["sd"] / sd, 1, atol=within)


def moments(values, log_weights, axis=0):
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum(axis, keepdims=True)
    mean = np.sum(weights * values, axis)
    return mean, np.sqrt(np.sum(weights * values**2, axis) - mean**2)


def approximation(agent):
    found = agent.diagnose().sel(check="approximation")
    return f"{found['status'].item()}: {found['finding'].item()} {found['advice'].item()}"


def test_a_rate_that_bounds_another_keeps_its_spread_and_its_arm():
    env = exact_thompson.TASKS["price ladder"].env
    assert bb.Agent(env.model).predict()["sd"][0] == pytest.approx(10 / 12**0.5, rel=0.03)
    played = bb.simulate(env, None, bb.UCB(), rounds=400, runs=30, record=True).arm
    assert ((played[..., 200:] == 10).mean("round") > 0.5).sum() >= 22


def test_ordered_rates_against_their_order():
    def ordered(context, arm):
        lo = numpyro.sample("lo", dist.Uniform(0.0, 1.0))
        hi = numpyro.sample("hi", dist.Uniform(lo, 1.0))
        numpyro.sample("y", dist.Bernoulli(jnp.stack([lo, hi])[arm]))

    rows = None, [0] * 10 + [1] * 10, [1] * 6 + [0] * 4 + [1] * 5 + [0] * 5
    np.testing.assert_allclose(learned(bb.Model(ordered, 2), *rows).predict()["sd"], 0.11, atol=0.012)
    verdict = approximation(learned(bb.Model(ordered, 2, inference="laplace"), *rows))
    assert verdict.startswith("warning") and "leave inference='laplace' out" in verdict


@pytest.mark.parametrize("inference", [None, "particles"])
def test_a_dead_arm_under_a_vague_prior_looks_dead(inference):
    model = bb.Model(exact_thompson.vague_rates, 2, inference=inference)
    agent = learned(model, None, [0] * 7 + [1] * 7, [0] * 7 + [1, 0, 0, 1, 0, 0, 1])
    assert_close(agent, np.array([0.1, 3.1]) / 7.1, np.sqrt([0.1, 3.1]) / 7.1, within=0.2 if inference else 1e-9)
    agent.planner = bb.UCB()
    assert agent.choose().arm == 1


@pytest.mark.parametrize(("inference", "rows"), [(None, 20), ("variational", 150)])
def test_a_factor_model_agrees_with_a_gibbs_sampler(inference, rows):
    rng = np.random.default_rng(0)
    user, arm = rng.integers(6, size=rows), rng.integers(5, size=rows)
    y = awkward.factor_outcomes(rng, awkward.users(user), arm)
    counts, sums = np.zeros((2, 6, 5))
    np.add.at(counts, (user, arm), 1), np.add.at(sums, (user, arm), y)

    def given(other, counts, sums):
        precision = np.eye(2) + 4 * np.einsum("ij,cja,cjb->ciab", counts, other, other)
        pull = 4 * np.einsum("ij,cja->cia", sums, other)[..., None]
        return np.linalg.solve(precision, pull + np.linalg.cholesky(precision) @ rng.normal(size=pull.shape))[..., 0]

    v, draws = rng.normal(size=(400, 5, 2)), []
    for _ in range(200):
        u = given(v, counts, sums)
        v = given(u, counts.T, sums.T)
        draws.append(np.einsum("ca,cja->cj", u[:, 0], v))
    agent = learned(
        bb.Model(awkward.factors, 5, awkward.users(range(6)), inference=inference), awkward.users(user), arm, y
    )
    assert_close(agent, np.mean(draws[100:], (0, 1)), np.std(draws[100:], (0, 1)), {"user": "a"}, within=0.15)


def test_a_second_mode_keeps_its_chance_and_is_seen_when_missed():
    doses, means = [0.0, 2.5, 5.0, 7.5, 10.0], np.array([0.03, -0.28, -0.27, 0.69, 0.15])
    rows = None, np.repeat(doses, 20), np.repeat(means, 20) + np.tile([-1, 1], 50)
    exact = exact_thompson.BellCurve().chances(np.full(5, 20), 20 * means)
    agent = learned(exact_thompson.TASKS["bell curve"].env.model, *rows)
    assert exact[4] == pytest.approx(0.185, abs=0.01) and approximation(agent).startswith("ok")
    np.testing.assert_allclose(agent.probabilities([None])[0], exact, atol=0.02)
    assert approximation(learned(bb.Model(awkward.bell_curve, doses, inference="laplace"), *rows)).startswith("warning")


def test_student_t_outcomes_carry_the_doubt_about_their_scale():
    def robust(context, arm, n_arms):
        scale = numpyro.sample("scale", dist.HalfNormal(2.0))
        with numpyro.plate("arm", n_arms):
            mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
        numpyro.sample("y", dist.StudentT(3.0, mean[arm], scale))

    y = np.random.default_rng(0).standard_t(3, (4, 5))
    scale, mean = np.linspace(0.02, 6, 150)[:, None, None], np.linspace(-9, 9, 600)
    joint = stats.t.logpdf(y[..., None], 3, mean, scale[..., None]).sum(2) + stats.norm.logpdf(mean, 0, 3)
    each = np.log(np.exp(joint).sum(-1, keepdims=True))
    joint += each.sum(1, keepdims=True) - each + stats.halfnorm.logpdf(scale, 0, 2)
    agent = learned(bb.Model(robust, 4), None, np.repeat(range(4), 5), y.ravel())
    assert_close(agent, *moments(mean, joint, (0, 2)))


def test_log_normal_outcomes_with_a_spread_for_each_arm():
    def skewed(context, arm, n_arms):
        with numpyro.plate("arm", n_arms):
            loc, scale = numpyro.sample("loc", dist.Normal(0.0, 1.0)), numpyro.sample("scale", dist.Uniform(0.0, 1.2))
        numpyro.sample("y", dist.LogNormal(loc[arm], scale[arm]))

    y = np.random.default_rng(0).normal(0.3, 0.6, (4, 5))
    scale, loc = np.linspace(0.005, 1.2, 150)[:, None, None], np.linspace(-4, 4, 500)
    joint = stats.norm.logpdf(y[..., None], loc, scale[..., None]).sum(2) + stats.norm.logpdf(loc)
    agent = learned(bb.Model(skewed, 4), None, np.repeat(range(4), 5), np.exp(y).ravel())
    assert_close(agent, *moments(np.exp(loc + scale**2 / 2), joint, (0, 2)), within=0.15)


def test_a_hierarchy_with_fourteen_spreads():
    rng = np.random.default_rng(0)
    arm, y = rng.choice(42, 20, replace=False), rng.normal(0.5, 1.6, 20)
    # Given the spreads the posterior is normal, so only they are sampled.
    own = np.repeat(np.abs(rng.normal(size=(50_000, 14))), 3, 1) ** 2
    precisions = 1 / (own[:, arm] + 1)
    variance = 1 / (0.25 + precisions.sum(1, keepdims=True))
    typical = variance * (precisions @ y)[:, None]
    log_weights = (
        (np.log(precisions).sum(1) - precisions @ y**2)[:, None] / 2 + typical**2 / variance / 2 + np.log(variance) / 2
    )
    seen, outcome = np.isin(np.arange(42), arm), np.bincount(arm, y, 42)
    gain = seen * own / (own + 1)
    mean, spread = moments(typical + gain * (outcome - typical), log_weights)
    within = moments((1 - gain) * own + (1 - gain) ** 2 * variance, log_weights)[0]
    agent = learned(bb.Model(hierarchies.many_scales, 42), None, arm, y)
    assert_close(agent, mean, np.sqrt(spread**2 + within), within=0.12)


@pytest.mark.parametrize("pooled, expected, within", [(False, NUTS_AVERAGE, 0.1), (True, 0.0038, 0.2)])
def test_rare_clicks_with_many_features_are_predicted_as_by_nuts_and_as_observed(data_dir, pooled, expected, within):
    log = pd.read_csv(data_dir / "obd" / "random_all.csv.gz")
    items = pd.read_csv(data_dir / "obd" / "item_context_random_all.csv.gz", index_col="item_id")
    users = log.filter(like="user_feature")
    agent = learned(
        bb.models.logistic(80, users, arm_features=items, pooled=pooled), users, log["item_id"], log["click"]
    )
    predicted = np.mean([agent.predict(user)["mean"] for user in users[::50].to_dict("records")])
    assert predicted == pytest.approx(expected, rel=within)
