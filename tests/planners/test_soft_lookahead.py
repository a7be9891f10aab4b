"""The default planner's propensities, and the logs that it leaves."""

import numpy as np
import pytest

import bayesbandits as bb

COINS = bb.models.bernoulli(3)
RATES = np.array([0.30, 0.26, 0.1])


def test_it_is_the_default_and_no_available_arm_falls_below_the_floor():
    agent = bb.Agent(COINS)
    assert agent.planner == bb.SoftLookahead()
    agent.update(None, [0, 1, 2], [1, 0, 0], weights=[1e6] * 3)
    np.testing.assert_allclose(agent.probabilities(1), [[1 - 0.2 / 300, 0.1 / 300, 0.1 / 300]])
    np.testing.assert_allclose(agent.probabilities(1, available=[0, 2]), [[1 - 0.1 / 200, 0, 0.1 / 200]])


def test_without_a_share_that_explores_it_is_lookahead():
    env = bb.envs.from_model(COINS)
    planners = {"soft": bb.SoftLookahead(explore=0), "plain": bb.Lookahead()}
    agents = [bb.Agent(env.model, planner) for planner in planners.values()]
    for agent in agents:
        agent.update(None, [0] * 20 + [1] * 3 + [2], [1, 0] * 12)
    np.testing.assert_array_equal(*(agent.probabilities(1) for agent in agents))
    with pytest.raises(ValueError, match="explore"):
        bb.SoftLookahead(explore=1.5)


@pytest.mark.filterwarnings("ignore:This log cannot support")
def test_in_batches_frequencies_match_propensities_and_evaluate_covers_another_policys_value():
    rng, covered, weights = np.random.default_rng(0), [], []
    target = np.array([0.6, 0.4, 0.0])
    for seed in range(80):
        agent = bb.Agent(COINS, bb.SoftLookahead(explore=0.3), seed=seed)
        for _ in range(4):
            batch = agent.choose_many(500)
            agent.observe(batch, rng.random(500) < RATES[batch.arm])
        log = agent.decisions()
        arms, chances = log["arm"].to_numpy(int), log["propensity"].to_numpy()
        # Whatever the chances were, an arm's inverse propensity has a mean of one over all decisions.
        weights.append(np.bincount(arms, 1 / chances, 3)[:2] / len(log))
        found = bb.evaluate(np.tile(target, (len(log), 1)), None, arms, log["outcome"], chances)
        if found["supported"]:
            covered.append(((found["lower"] <= target @ RATES) & (target @ RATES <= found["upper"])).values)
    np.testing.assert_allclose(np.mean(weights, 0), 1, atol=0.08)
    assert len(covered) > 40 and np.mean(covered, 0).min() > 0.88
