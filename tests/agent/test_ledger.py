"""Late, repeated and missing outcomes."""

import copy
import datetime
import gc
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits import DuplicateOutcome, ExpiredDecision, UnknownDecision

MINUTE = datetime.timedelta(minutes=1)


def test_late_outcomes_reach_their_own_context_and_arm(line, ridge):
    rng, agent = np.random.default_rng(0), bb.Agent(line, seed=0)
    xs, ys, buffer = rng.normal(size=(60, 2)), rng.normal(size=60), np.empty(2)
    decisions = []
    for x in xs[:40]:
        buffer[:] = x  # Callers reuse their arrays.
        decisions.append(agent.choose(buffer))
    decisions += agent.choose_many(xs[40:])
    order = rng.permutation(60)
    for row in order[:30]:
        agent.observe(decisions[row] if row % 2 else json.loads(json.dumps(decisions[row].id)), ys[row])
    agent.observe([decisions[row].id for row in order[30:]], ys[order[30:]])

    arms, at = np.array([decision.arm for decision in decisions]), np.array([1.0, -2.0])
    for arm in (0, 1, 2):
        found = agent.predict(at).sel(arm=arm)
        np.testing.assert_allclose([found["mean"], found["sd"]], ridge(at, xs[arms == arm], ys[arms == arm]))
    table = agent.decisions()
    assert table["id"].tolist() == [decision.id for decision in decisions]
    assert table["propensity"].tolist() == [decision.propensity for decision in decisions]
    np.testing.assert_array_equal(table[["x0", "x1", "outcome", "arm"]], np.c_[xs, ys, arms])
    assert set(table["status"]) == {"learned"} and set(table["available"]) == {(2, 1, 0)}


def test_repeated_unknown_and_expired_ids_each_get_their_own_error(coins, assert_same):
    agent, other = bb.Agent(coins, seed=0, expire_after=3), bb.Agent(coins, seed=0)
    done, late, last = agent.choose(), agent.choose(), agent.choose()
    agent.observe(done, 1)
    for _ in range(3):
        agent.choose()
    before = agent.belief
    with pytest.raises(DuplicateOutcome, match="already observed"):
        agent.observe(done.id, 1)
    with pytest.raises(ExpiredDecision, match="has expired"):
        agent.observe(late, 1)
    for stranger in (other.choose(), "nonsense", 2, None, last.id + "0", "x-" + "9" * 5000):
        with pytest.raises(UnknownDecision, match="unknown decision"):
            agent.observe(stranger, 1)
    assert_same(agent.belief, before)
    agent.observe(last, 1)
    assert agent.history.count == 2


def test_a_malformed_batch_of_outcomes_changes_nothing(coins):
    agent = bb.Agent(coins, seed=0)
    batch = agent.choose_many(4)
    for ids, outcomes, message in [
        (batch, [1, 0, 2, 0], "row 2, column 'outcome'"),
        (batch, [1, np.nan, 0, 0], "row 1, column 'outcome'"),
        (batch, [1, 0], "4 decisions but 2 outcomes"),
        (batch.id[[0, 1, 0]], [1, 0, 2], "row 2, column 'outcome'"),
        ([batch[0], "stranger"], [1, 0], "row 1: unknown"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.observe(ids, outcomes)
    assert agent.history.count == 0
    agent.observe([], [])
    agent.observe(batch, np.array([[True], [False], [True], [True]]))
    assert agent.decisions()["outcome"].tolist() == [1, 0, 1, 1] and agent.history.count == 4


@pytest.mark.parametrize("count", [3, 40])
def test_a_missing_outcome_expires_as_the_default(coins, clock, count):
    agent = bb.Agent(coins, seed=0, expire_after=10 * MINUTE, default_outcome=0)
    batch = agent.choose_many(count, available=["a"])
    clock.now += 60
    agent.observe(batch[0], 1)
    with pytest.raises(DuplicateOutcome):
        agent.observe(batch[0], 1)
    assert agent.predict()["mean"].sel(arm="a") == 0.5
    assert agent.decisions()["status"].tolist()[:2] == ["held", "pending"]
    clock.now += 541
    np.testing.assert_allclose(agent.predict()["mean"].sel(arm="a"), 2 / (count + 2))
    assert agent.decisions()["status"].tolist()[:2] == ["learned", "defaulted"]
    with pytest.raises(ExpiredDecision, match="counted as 0"):
        agent.observe(batch[1], 1)


@pytest.mark.parametrize("default", [None, 0])
def test_memory_stays_bounded_when_no_outcome_ever_comes(coins, default):
    agent = bb.Agent(coins, seed=0, expire_after=50, default_outcome=default, ledger_size=100)
    first = agent.choose().id

    def held_after(rounds):
        for _ in range(rounds):
            agent.choose()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(100)
    tracemalloc.start()
    early, late = held_after(1000), held_after(4000)
    tracemalloc.stop()
    # An unbounded ledger would add about 400 bytes a round. The history's window, still filling, adds 32 to 64.
    assert late - early < 4000 * 120
    assert len(agent.decisions()) == 100 and agent.history.count == (0 if default is None else 5101 - 51)
    with pytest.raises(ExpiredDecision, match="left the ledger"):
        agent.observe(first, 1)


def test_a_pending_decision_outlives_the_ledgers_window(coins):
    agent = bb.Agent(coins, seed=0, ledger_size=10)
    first = agent.choose()
    for _ in range(700):
        agent.observe(agent.choose(), 0)
    agent.observe(first.id, 1)
    assert agent.history.count == 701 and first.propensity == pytest.approx(1 / 3, abs=0.03)


def test_quick_clicks_do_not_overrate_a_new_arm(pair, clock):
    rng = np.random.default_rng(0)
    agent = bb.Agent(pair, seed=0, expire_after=30 * MINUTE, default_outcome=0)
    agent.update(None, ["a", "b"] * 1000, rng.random(2000) < 0.1)
    agent.add_arm("c")
    means = []
    for _ in range(90):
        batch = agent.choose_many(20)
        clock.now += 60
        clicked = batch.id[rng.random(20) < 0.1]
        agent.observe(clicked, 1)
        means.append(float(agent.predict()["mean"].sel(arm="c")))
    # Learning the clicks as they came would have put it near 0.98 until the first window closed.
    assert max(means) == 0.5 and max(means[35:]) < 0.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"default_outcome": 0}, "pass expire_after"),
        ({"default_outcome": 2, "expire_after": 5}, "default_outcome is 2"),
        ({"default_outcome": np.nan, "expire_after": 5}, "finite"),
        ({"expire_after": 0}, "expire_after"),
        ({"expire_after": 2.5}, "timedelta"),
        ({"half_life": -MINUTE}, "half_life"),
        ({"seed": "x"}, "seed"),
        ({"planner": bb.UCB}, "instance"),
    ],
)
def test_bad_settings_are_refused(coins, settings, message):
    with pytest.raises(ValueError, match=message):
        bb.Agent(coins, **settings)


def test_a_copy_goes_its_own_way_and_a_decision_can_travel(coins):
    agent = bb.Agent(coins, seed=0)
    decision = pickle.loads(pickle.dumps(agent.choose()))
    twin = copy.deepcopy(agent)
    twin.observe(decision, 1)
    assert (agent.history.count, twin.history.count) == (0, 1)
    assert "1 decisions, 1 of them open" in repr(agent) and decision.id in repr(decision)
    with pytest.raises(TypeError, match="use save"):
        pickle.dumps(agent)
