"""The built-in models' default: pooled arms, learned spreads, and for `linear` a noise for each arm."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import bayesbandits as bb
from bayesbandits.cli import posterior
from experiments import traffic

PAIR = bb.models.linear(["A", "B"])
DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


def exact_one_way(means, variances, origin, unit):
    """Each arm's posterior mean and sd under known noise, with the spread integrated out on a fine grid."""
    spreads, fits = np.linspace(0, 2 * unit, 4001)[1:], []
    for spread in spreads:
        prior = (10 * unit) ** 2 + spread**2 * np.eye(len(means))
        gain = np.linalg.solve(total := prior + np.diag(variances), prior).T
        log_density = -(np.linalg.slogdet(total)[1] + (means - origin) @ np.linalg.solve(total, means - origin)) / 2
        fits.append((log_density, origin + gain @ (means - origin), np.diag(prior - gain @ prior)))
    log_density, mean, variance = map(np.array, zip(*fits, strict=True))
    weights = softmax(log_density)
    return weights @ mean, np.sqrt(weights @ (variance + (mean - weights @ mean) ** 2))


@pytest.mark.parametrize("arms", [4, 700], ids=["a mixture", "one Gaussian"])
def test_spreads_are_integrated_out_as_quadrature_does(arms):
    rng, model = np.random.default_rng(0), bb.models.linear(arms, noise_sd=2.0)
    for spread in (0.0, 0.3, 2.0):
        counts = np.ceil(10 ** rng.uniform(0, 2.5, min(arms, 30)))
        means = 50 + spread * rng.normal(size=len(counts)) + rng.normal(size=len(counts)) * 2 / np.sqrt(counts)
        agent = bb.Agent(model)
        agent.update(None, np.arange(len(counts)), means, weights=counts)
        mean, sd = exact_one_way(means, 4 / counts, means[0], max(np.ptp(means) / 2, 2))
        found = agent.predict().isel(arm=slice(len(counts)))
        assert np.abs((found["mean"] - mean) / sd).max() < 0.2
        np.testing.assert_allclose(found["sd"], sd, rtol=0.2)


def test_an_arm_with_a_rare_large_reward_is_found():
    env = traffic.RarePrize()
    result = bb.simulate(env, PAIR, bb.SoftLookahead(), 3000, 20, record=True)
    assert ((result.arm == "B").mean("round") > 0.5).sum() >= 18


def test_each_arm_has_its_own_noise_and_an_arm_that_never_pays_is_given_up():
    rng, agent, arms = np.random.default_rng(0), bb.Agent(PAIR, seed=0), []
    for _ in range(400):
        arms.append((decision := agent.choose()).arm)
        agent.observe(decision, rng.normal(1, 0.1) if decision.arm == "A" else 0.0)
    assert 15 < arms.count("B") < 70
    agent = bb.Agent(PAIR)
    agent.update(None, ["A", "B"] * 2000, rng.normal(5, [1, 20] * 2000))
    np.testing.assert_allclose(agent.predict()["sd"], np.array([1.2, 20]) / 2000**0.5, rtol=0.25)
    np.testing.assert_allclose(agent.predict()["outcome_sd"], [1.1, 20], rtol=0.1)


def test_a_large_outcome_widens_its_arm_at_once():
    rng, agent = np.random.default_rng(0), bb.Agent(PAIR)
    agent.update(None, ["A", "B"] * 20, outcomes := rng.normal(np.tile([1, 3], 20), 0.1))
    agent.observe(agent.choose(available=["B"]), 300.0)
    seen = np.append(outcomes[1::2], 300)
    found = agent.predict().sel(arm="B")
    assert found["mean"] == pytest.approx(seen.mean(), rel=0.05)
    assert found["sd"] == pytest.approx(seen.std() / 21**0.5, rel=0.2)


def test_decisions_depend_on_neither_the_unit_nor_the_origin():
    def played(unit, origin):
        rng, agent, arms = np.random.default_rng(0), bb.Agent(PAIR, seed=0), []
        for _ in range(150):
            arms.append((decision := agent.choose()).arm)
            agent.observe(decision, origin + unit * rng.normal(0.3 * (decision.arm == "B")))
        return arms

    assert played(1, 1) == played(1e-6, 1e-6) == played(100, 1e7)


def test_summaries_lead_with_rewards_and_a_columns_effects_add_up_to_zero():
    rng = np.random.default_rng(0)
    table, arms = pd.DataFrame({"day": rng.choice(DAYS, 900)}), rng.choice(["a", "b"], 900)
    agent = bb.Agent(bb.models.linear(["a", "b"], table))
    agent.update(table, arms, rng.normal(100 + 3 * (arms == "b") + 14 * (table["day"] == "Sat")))
    summary = pd.DataFrame(posterior.summary(agent)).set_index("parameter")
    assert summary.index[:2].tolist() == ["expected_reward[a]", "expected_reward[b]"]
    intercepts = summary.loc[["intercept[a]", "intercept[b]"]]
    np.testing.assert_allclose(intercepts["mean"], [102, 105], atol=0.2)
    assert (intercepts["sd"] < 0.1).all()
    np.testing.assert_allclose(agent.to_arviz(groups=[]).posterior["slope"].sum("feature"), 0, atol=1e-9)


def test_a_new_arm_starts_near_the_others_and_retired_arms_still_speak_for_the_spread(tmp_path):
    rng, agent = np.random.default_rng(0), bb.Agent(bb.models.linear(4, noise_sd=2.0))
    agent.update(None, np.arange(4).repeat(400), rng.normal(7, 2, 1600))
    spreads = []
    for label in range(4, 18):
        agent.retire_arm(label - 4)
        agent.add_arm(label)
        fresh = agent.predict().sel(arm=label)
        assert fresh["mean"] == pytest.approx(7, abs=0.3)
        spreads.append(fresh["sd"].item())
        agent.update(None, [label] * 400, rng.normal(7, 2, 400))
    assert spreads[-1] < min(0.12, spreads[0] / 3)
    agent.save(tmp_path / "agent.db")
    assert bb.Agent.load(tmp_path / "agent.db").predict().equals(agent.predict())


def test_forgetting_lets_the_arms_come_apart_again():
    now, rng = [1e9], np.random.default_rng(0)
    agent = bb.Agent(PAIR, half_life=pd.Timedelta(days=1), clock=lambda: now[0])
    agent.update(None, ["A", "B"] * 2000, rng.normal(size=4000))
    before = agent.predict()["sd"]
    now[0] += 20 * 86_400
    assert (agent.predict()["sd"] > 100 * before).all()


def test_neither_a_far_arm_nor_a_forgotten_outlier_inflates_the_noise():
    rng, agent = np.random.default_rng(0), bb.Agent(PAIR)
    agent.update(None, ["A", "B"] * 100, rng.normal([0, 1e4] * 100))
    np.testing.assert_allclose(agent.predict()["sd"], 0.1, rtol=0.15)
    agent = bb.Agent(PAIR, half_life=20)
    agent.update(None, ["A"], [1e9])
    for _ in range(5):
        agent.update(None, ["A", "B"] * 200, rng.normal([0, 1] * 200))
    np.testing.assert_allclose(agent.predict()["outcome_sd"], 1, rtol=0.35)


def test_equal_outcomes_give_no_unit_and_fixed_ones_stay_finite():
    agent = bb.Agent(PAIR)
    agent.update(None, ["A", "B"] * 5, [3.0] * 10)
    assert np.isinf(agent.predict()["sd"]).all()
    agent.update(None, ["A", "B"], [3.0, 5.0], weights=[1e6, 1e6])
    np.testing.assert_allclose(agent.predict()["mean"], [3, 5], atol=1e-3)


def test_pooling_cuts_the_regret_on_arms_that_are_alike():
    env = traffic.Alike("logistic", -1.0, arms=20, width=10)
    independent = bb.models.logistic(20, 10, pooled=False)
    entries = {"default": bb.SoftLookahead(), "independent": (independent, bb.Thompson())}
    default, thompson = bb.simulate(env, None, entries, 1000, 8).regret.isel(round=-1).mean("run")
    assert default < 0.75 * thompson


def test_the_pooled_logistic_agrees_with_importance_sampling_from_its_prior():
    rng, clicks, views = np.random.default_rng(0), np.array([3, 9, 0]), np.array([30, 40, 4])
    agent = bb.Agent(bb.models.logistic(3))
    agent.update(None, [0, 0, 1, 1, 2], [1, 0, 1, 0, 0], weights=[3, 27, 9, 31, 4])
    rates = expit(rng.normal(0, 3, (10**6, 1)) + rng.uniform(0, 3, (10**6, 1)) * rng.normal(size=(10**6, 3)))
    weights = softmax(np.log(rates) @ clicks + np.log1p(-rates + 1e-300) @ (views - clicks))
    mean, found = weights @ rates, agent.predict()
    sd = np.sqrt(weights @ (rates - mean) ** 2)
    assert np.abs((found["mean"] - mean) / sd).max() < 0.15
    np.testing.assert_allclose(found["sd"], sd, rtol=0.2)


def test_settings_that_contradict_pooling_are_refused():
    with pytest.raises(ValueError, match="cannot be pooled"):
        bb.models.logistic(2, prior_sd=1.0, pooled=True)
    with pytest.raises(ValueError, match="pooled=False"):
        bb.models.linear(2, noise_sd=1.0, inference="particles")
    assert "conjugate" in bb.models.linear(2, noise_sd=1.0, prior_sd=1.0).method
