import numpy as np
import pytest

import bayesbandits as bb


def fitted(jump=0.0):
    rng = np.random.default_rng(0)
    contexts, arms = rng.normal(size=(512, 2)), rng.integers(2, size=512)
    outcomes = rng.normal(contexts[:, 0] * (2 * arms - 1), 0.3) + jump * (np.arange(512) >= 490)
    agent = bb.Agent(bb.models.neural(["left", "right"], 2), bb.Thompson(), seed=0)
    agent.update(contexts, np.array(["left", "right"])[arms], outcomes)
    return agent


@pytest.fixture(scope="module")
def agent():
    return fitted()


def test_the_export_holds_each_arms_reward_at_the_given_contexts(agent):
    reward = agent.to_arviz(context=[[1.0, 0.0], [-1.0, 0.0], [0.0, 0.0]])["posterior"]["expected_reward"]
    assert reward.arm.values.tolist() == ["left", "right"]
    np.testing.assert_allclose(reward.mean(("chain", "draw")), [[-1, 1], [1, -1], [0, 0]], atol=0.25)
    np.testing.assert_allclose(reward.isel(context=0).std(("chain", "draw")), agent.predict([1, 0])["sd"], rtol=0.15)


@pytest.mark.parametrize("arguments", [{"method": "nuts"}, {"groups": "log_likelihood"}])
def test_what_needs_sites_is_refused(agent, arguments):
    with pytest.raises(ValueError, match="NumPyro"):
        agent.to_arviz(**arguments)


def test_calibration_is_judged_on_forecasts(agent):
    diagnosis = agent.diagnose()
    assert diagnosis["ok"] and diagnosis["coverage"] == pytest.approx(0.9, abs=0.08)
    assert fitted(jump=5.0).diagnose()["status"].sel(check="calibration") == "warning"


def test_the_path_ends_near_the_agents_belief(agent):
    last = agent.path([1.0, 0.0], points=2).isel(round=-1)
    np.testing.assert_allclose(last["expected_reward"].sel(statistic="mean"), agent.predict([1, 0])["mean"], atol=0.15)
    assert last["probability_best"].sel(arm="right") > 0.99


def test_calibration_reads_the_whole_later_half(agent):
    rows, (mean, sd) = agent.belief.forecasts()
    assert len(rows.arm) == 256
    assert agent.diagnose()["coverage"] == pytest.approx(np.mean(np.abs(rows.outcome - mean) <= 1.644854 * sd))
