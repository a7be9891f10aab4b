import numpy as np
import pandas as pd
import pytest

import bayesbandits as bb

ROWS = 400


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(20, 25, ROWS), "device": rng.choice(["phone", "desk", None], ROWS)})
    arms = rng.choice([2, 1, 0], ROWS)
    return table, arms, (arms == 2) * np.where(table["device"].isna(), 3, -1) + rng.normal(size=ROWS)


@pytest.fixture(scope="module")
def model(log):
    return bb.models.linear([2, 1, 0], log[0], noise_sd=1.0, pooled=False)


def trained(model, log):
    agent = bb.Agent(model, bb.UCB(), seed=0)
    agent.update(*(part[:200] for part in log))
    return agent


def later(log):
    return (*(part[200:] for part in log), np.full(200, 1 / 3))


def test_an_agent_is_valued_by_what_it_would_choose_and_is_left_alone(model, log):
    agent, twin = trained(model, log), trained(model, log)
    table, arms, rewards, propensities = later(log)
    table = table.replace({"device": {"desk": "watch"}})  # an unseen level is not an empty cell
    result = bb.evaluate(agent, table, arms, rewards, propensities)
    assert (agent.history.count, len(agent.decisions())) == (200, 0)
    chosen = np.array(agent.arms)[agent.probabilities(table).argmax(1)]
    np.testing.assert_array_equal(agent.choose_many(table).arm, twin.choose_many(table).arm)
    assert result["value"].sel(estimator="ips") == pytest.approx(np.mean(3 * (chosen == arms) * rewards))


def test_an_agent_chooses_only_among_the_arms_on_offer(model, log):
    table, arms, rewards, _ = later(log)
    result = bb.evaluate(trained(model, log), table, arms, rewards, np.ones(200), available=[[arm] for arm in arms])
    assert result["value"].values == pytest.approx(rewards.mean())


def test_an_agent_that_has_seen_the_rows_is_caught(model, log):
    with pytest.warns(UserWarning, match="has learned from these rows"):
        assert not bb.evaluate(trained(model, log), *log, np.full(ROWS, 1 / 3))["supported"]


def test_a_ledger_with_added_and_retired_arms_evaluates_its_own_policy(model, log):
    agent, table = bb.Agent(model, bb.EpsilonGreedy(1.0), seed=0), log[0]
    agent.add_arm(7)
    agent.retire_arm(1)
    agent.observe(agent.choose_many(table), log[2])
    ledger = agent.decisions()
    with pytest.warns(UserWarning, match="has learned"):
        result = bb.evaluate(
            agent, ledger, ledger["arm"], ledger["outcome"], ledger["propensity"], available=ledger["available"]
        )
    assert result["value"].sel(estimator="ips") == pytest.approx(log[2].mean())


def test_a_context_for_each_arm():
    rng = np.random.default_rng(1)
    contexts, arms = rng.normal(size=(ROWS, 2, 1)), rng.integers(2, size=ROWS)
    rewards = contexts[np.arange(ROWS), arms, 0] + rng.normal(0, 0.1, ROWS)
    agent = trained(bb.models.linear(2, 1, noise_sd=0.1, pooled=False), (contexts, arms, rewards))
    result = bb.evaluate(agent, contexts[200:], arms[200:], rewards[200:], np.full(200, 0.5))
    assert result["value"].sel(estimator="dr") == pytest.approx(contexts[200:].max(1).mean(), abs=0.04)
