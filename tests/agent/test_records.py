"""Times, counts and ids of logged rows; overridden decisions; and what the ledger keeps."""

import datetime
import time
from datetime import UTC, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayesbandits as bb
from bayesbandits.agent.row_ids import IdSet, hashed
from bayesbandits.data.times import seconds_of
from bayesbandits.runtime.recording import Difference

NOW = datetime.datetime(2026, 6, 1, tzinfo=UTC)


def counts(agent):
    return np.array(agent.belief.beta_counts()) - 1


@pytest.fixture(params=["memory", "file"])
def agent_on(request, tmp_path):
    """Makes an agent, and a function that gives what another process would then see of it."""

    def make(model, planner=None, **settings):
        path, settings = tmp_path / "agent.db", {"clock": lambda: NOW, "seed": 0} | settings
        if request.param == "file":
            agent = bb.Agent.open(path, model, planner, **settings)
            follower = bb.Agent.open(path, model, planner, **settings)
            return agent, lambda: follower
        agent = bb.Agent(model, planner, **settings)
        return agent, lambda: agent.save(path) or bb.Agent.load(path, model, clock=settings["clock"])

    return make


def test_old_rows_count_by_their_own_age(pair, agent_on, tmp_path):
    agent, other = agent_on(pair, half_life=timedelta(days=14))
    rows = (None, list("aabb"), [1, 0, 1, 0])
    agent.update(*rows, weights=[500, 4500, 250, 4750], times=NOW - timedelta(days=364))
    np.testing.assert_allclose(other().predict()["mean"], 0.5, atol=0.001)
    agent.update(*rows, times=[NOW - timedelta(days=days) for days in (14, 0, 42, 28)])
    expected = np.array([[1 / 2, 1 / 8], [1, 1 / 4]]) + np.array([[500, 250], [4500, 4750]]) / 2**26
    np.testing.assert_allclose(counts(other()), expected)
    np.testing.assert_allclose(counts(bb.Agent.load(tmp_path / "agent.db", replay=True, clock=lambda: NOW)), expected)
    with pytest.raises(ValueError, match=r"row 1, column 'times'.*30 days ahead"):
        agent.update(None, ["a", "b"], [1, 1], times=[NOW, NOW + timedelta(days=30)])


def test_counts_under_a_half_life_in_rounds_keep_their_rate_and_times_give_the_order(pair):
    agent = bb.Agent(pair, half_life=1000)
    agent.update(None, ["a", "a"], [1, 0], weights=[100, 9900])
    total = np.sum(2.0 ** (-np.arange(10_000) / 1000))
    np.testing.assert_allclose(counts(agent)[:, 0], [0.01 * total, 0.99 * total])
    agent = bb.Agent(pair, half_life=1)
    agent.update(None, ["a", "b"], [1, 1], times=["2026-01-02", "2026-01-01"])
    np.testing.assert_allclose(counts(agent)[0], [1, 0.5])


@pytest.mark.parametrize("name", ["line", "demand", "default linear"])
def test_a_row_with_a_count_is_that_many_rows(request, name):
    model = bb.models.linear(2, 2) if name == "default linear" else request.getfixturevalue(name)
    rng, width, weights = np.random.default_rng(0), model.schema.width, np.array([12, 8, 0, 1, 30, 4])
    rows = rng.normal(size=(6, width)), np.resize(model.arms.labels, 6), np.array([3, 9, 1, 4, 6, 2])
    weighted, repeated = bb.Agent(model), bb.Agent(model)
    weighted.update(*rows, weights=weights)
    repeated.update(*(np.repeat(part, weights, 0) for part in rows))
    np.testing.assert_allclose(*(agent.predict(np.ones(width)).to_dataarray() for agent in (weighted, repeated)), 1e-4)


def test_the_checks_see_the_observations_behind_counts(coins):
    agent = bb.Agent(coins)
    agent.update(None, list("aabbcc"), [1, 0] * 3, weights=[100, 9900, 120, 9880, 90, 9910])
    diagnosis = agent.diagnose()
    assert diagnosis["pulls"].values.tolist() == [10_000] * 3 and "warning" not in diagnosis["status"].values


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weights": [1, -1]}, "row 1, column 'weights'"),
        ({"weights": [1, np.nan]}, "row 1, column 'weights'"),
        ({"weights": [1]}, "1 weights for 2 rows"),
        ({"times": ["2026-01-01", "soon"]}, "row 1, column 'times'"),
        ({"times": ["01/02/2026", "02/02/2026"]}, "day or the month first"),
        ({"times": [1.8e12, 1.8e12]}, "not in seconds"),
        ({"times": [NOW, None]}, "row 1.*empty"),
        ({"ids": ["x", None]}, "row 1, column 'ids'"),
        ({"ids": ["x"]}, "1 ids for 2 rows"),
        ({"ids": np.array([1.0, 2.0**60])}, "lost digits"),
    ],
)
def test_a_bad_column_is_named_and_nothing_is_learned(coins, given, message):
    agent = bb.Agent(coins)
    with pytest.raises(ValueError, match=message):
        agent.update(None, ["a", "b"], [1, 0], **{"ids": ["x", "y"]} | given)
    assert agent.history.count == 0 and agent.update(None, ["a", "b"], [1, 0], ids=["x", "y"]) == {}


def test_every_form_of_a_time_is_the_same_time(monkeypatch):
    moment = datetime.datetime(2026, 6, 25, 12, tzinfo=UTC)
    local = moment.replace(hour=8, tzinfo=None)
    zoned = [[moment], [moment.timestamp()], pd.Series([moment], [7]), pl.Series([moment]), ["2026-06-25T14:00+02:00"]]
    naive = [[local], np.array([local], "M8[ms]"), pd.DatetimeIndex([local]), pl.Series([local])]
    typed = [[text] for text in ("2026-06-25 08:00", "25.06.2026 08:00", "06/25/2026 08:00", "25 Jun 2026 08:00")]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EDT4")
        time.tzset()
        found = [seconds_of(times, "times").item() for times in zoned + naive + typed]
    time.tzset()
    assert seconds_of([20260625], "times") == seconds_of(["2026-06-25"], "times")
    assert found == [moment.timestamp()] * len(found)


def test_an_id_is_learned_once_within_a_call_and_across_them(coins, agent_on):
    agent, other = agent_on(coins)
    with pytest.warns(UserWarning, match="skipped 2 of 4 rows"):
        assert list(agent.update(None, list("abab"), [1] * 4, ids=[7, "x", 7.0, "x"])) == ["7", "x"]
    with pytest.warns(UserWarning, match="skipped 1 of 2 rows"):
        (later := other()).update(None, list("ac"), [1, 1], ids=pd.Series(["7", "007"]))
    assert counts(later)[0].tolist() == [1, 1, 1]


def test_a_set_of_ids_agrees_with_pythons():
    rng, ours, theirs = np.random.default_rng(0), IdSet(), set()
    for size in rng.integers(1, 200, 60):
        batch = np.unique(hashed(list(map(str, rng.integers(3000, size=size)))))
        assert ours.holds(batch).tolist() == [each in theirs for each in batch.tolist()]
        ours.add(batch[~ours.holds(batch)])
        theirs.update(batch.tolist())
    assert sorted(ours.hashes().tolist()) == sorted(theirs) and hashed(["7"]).item() == 9407870976149377255


@pytest.mark.filterwarnings("ignore:skipped")
def test_an_agent_given_its_own_ledger_learns_only_what_it_lacks(line, agent_on):
    agent, other = agent_on(line, expire_after=5)
    expired = agent.choose([1, 0])
    agent.observe(agent.choose_many(np.ones((5, 2))), 1.0)
    pending = agent.choose([0, 1])
    ledger = agent.decisions().fillna({"outcome": 2.0})
    for _ in range(2):
        skipped = agent.update(ledger, ledger["arm"], ledger["outcome"])
    later = other()
    assert len(skipped) == later.history.count == 7 and later.decisions()["status"].iloc[-1] == "learned"
    assert len(later.update(ledger, ledger["arm"], ledger["outcome"])) == 7
    assert later.observe([pending, expired], 1) == {pending.id: "duplicate", expired.id: "expired"}


def test_a_ledgers_open_decisions_are_not_learned(coins):
    live, other = bb.Agent(coins, expire_after=20, default_outcome=0), bb.Agent(coins)
    for _ in range(2):
        live.observe(live.choose_many(20).id[:2], 1)
    live.choose()
    ledger = live.decisions()
    with pytest.warns(UserWarning, match=r"skipped 21 of 41 rows \(21 no outcome\)"):
        other.update(ledger, ledger["arm"], ledger["outcome"])
    assert counts(other).sum(1).tolist() == [2, 18]


def test_copies_of_one_snapshot_can_learn_each_others_ledgers(coins, tmp_path):
    first = bb.Agent(coins, ledger_size=1000)
    first.observe(first.choose_many(4), 1)
    first.save(tmp_path / "agent.db")
    second = bb.Agent.load(tmp_path / "agent.db")
    for agent in (first, second):
        agent.observe(agent.choose_many(3), 0)
    ledger = first.decisions()
    with pytest.warns(UserWarning, match="skipped 4 of 7"):
        second.update(None, ledger["arm"], ledger["outcome"], ids=ledger["id"])
    assert counts(second).sum(1).tolist() == [4, 6]


def test_a_batch_skips_repeated_and_expired_ids_and_takes_the_rest(coins, agent_on):
    agent, other = agent_on(coins, expire_after=4)
    old, done, first, second, _ = agent.choose_many(5)
    agent.observe(done, 1)
    agent.choose()
    skipped = (later := other()).observe([old.id, done.id, first.id, first.id, second.id], [1, 0, 1, 0, 0])
    assert skipped == {old.id: "expired", done.id: "duplicate", first.id: "duplicate"}
    assert later.decisions()["outcome"][1:4].tolist() == [1, 1, 0] and counts(later).sum(1).tolist() == [2, 1]
    with pytest.raises(bb.ExpiredDecision):
        later.observe(old.id, 1)


@pytest.mark.parametrize("settings", [{}, {"expire_after": 3, "default_outcome": 0}])
def test_an_overridden_decision_teaches_the_arm_that_was_played(coins, agent_on, tmp_path, settings):
    agent, other = agent_on(coins, **settings)
    one, *rest = agent.choose_many(3, available=["a"])
    with pytest.raises(ValueError, match=r"'z' is not an arm.*still waits"):
        agent.observe(one, 1, arm="z")
    agent.observe(one, 1, arm="b")
    (later := other()).observe(rest, [1, 0], arm={rest[1].id: "c"})
    later.choose_many(4)
    later.save(tmp_path / "agent.db")
    for each in (later, bb.Agent.load(tmp_path / "agent.db", replay=True)):
        assert counts(each).tolist() == [[1, 1, 0], [0, 0, 1]]
        ledger = each.decisions()[:3].fillna(-1)
        assert ledger[["arm", "chosen_arm", "propensity"]].values.tolist() == [
            ["b", "a", -1],
            ["a", "a", 1],
            ["c", "a", -1],
        ]
    with pytest.warns(UserWarning, match="left out 2 decisions|cannot support"):
        assert bb.evaluate(later, later.decisions(), rewards=later.decisions()["outcome"]).attrs["rows"] == 1


def test_an_override_may_be_a_price_off_the_list_or_an_arm_with_its_own_context(demand, line, agent_on, ridge):
    agent, other = agent_on(demand)
    agent.observe(agent.choose([1]), 9, arm=72.5)
    assert other().history.rows.value.tolist() == other().decisions()["arm"].tolist() == [72.5]
    agent, contexts = bb.Agent(line), {2: [1, 0], 1: [0, 1], 0: [1, 1]}
    agent.observe(agent.choose(contexts, available=[2]), 3.0, arm=0)
    assert agent.predict([1, 2])["mean"].sel(arm=0) == pytest.approx(ridge(np.array([1, 2]), [1, 1], [3.0])[0])
    assert agent.decisions()[["x0", "x1", "arm_contexts"]].values.tolist() == [[1, 1, contexts]]


def test_a_ledger_with_a_context_for_each_arm_values_a_policy(line, agent_on, tmp_path):
    """The reward is the played arm's first number. The best of three standard normals averages 3 / (2 √π)."""
    rng, (logger, other) = np.random.default_rng(0), agent_on(line, bb.EpsilonGreedy(1.0))
    contexts = rng.normal(size=(2000, 3, 2))
    batch = logger.choose_many(contexts)
    logger.observe(batch, contexts[np.arange(2000), 2 - batch.arm, 0])
    policy, past = bb.Agent(line, bb.UCB(0)), rng.normal(size=(600, 2))
    policy.update(past, np.arange(600) % 3, past[:, 0])
    ledger = other().decisions()
    ledger.to_csv(tmp_path / "ledger.csv", index=False)
    for table in (ledger, pd.read_csv(tmp_path / "ledger.csv")):
        result = bb.evaluate(policy, table, rewards=table["outcome"])
        assert result["supported"] and result["value"].sel(estimator="dr") == pytest.approx(0.846, abs=0.05)


def test_the_ledger_keeps_fewer_closed_decisions_when_their_contexts_are_large(line, monkeypatch):
    monkeypatch.setattr("bayesbandits.agent.ledger._MOST_ARM_CONTEXT_BYTES", 48 * 10)
    agent = bb.Agent(line)
    batch = agent.choose_many(np.ones((40, 3, 2)))
    agent.observe(batch.id[5:], 0.0)
    assert agent.decisions()["id"].tolist() == [*batch.id[:5], *batch.id[-10:]]


def test_settings_left_at_their_defaults_take_the_stored_values(line, tmp_path):
    """As if `noise_sd=1, prior_sd=1, intercept=False` had been the defaults of the version that made the file."""
    with bb.Agent.open(tmp_path / "agent.db", line) as agent:
        agent.update([[1, 2]], [1], [3.0])
        expected = agent.predict([1, 1])
    for opener in (bb.Agent.open, bb.Agent.load):
        for model in (bb.models.linear([2, 1, 0], 2), bb.models.linear([2, 1, 0], 2, 1.0, prior_sd=None)):
            assert opener(tmp_path / "agent.db", model).predict([1, 1]).equals(expected)
    with pytest.raises(ValueError, match="has changed"):
        bb.Agent.load(tmp_path / "agent.db", bb.models.linear([2, 1, 0], 2, intercept=True))


def test_decisions_between_changes_of_arms_share_their_beliefs_memory_and_keep_their_propensities():
    def turnover(read):
        agent, decisions = bb.Agent(bb.models.bernoulli(200), bb.Thompson(), seed=0), []
        for label in range(200, 260):
            agent.retire_arm(label - 200)
            agent.add_arm(label)
            agent.observe(decision := agent.choose(), label % 2)
            decisions.append(decision.propensity if read else decision)
        return agent, decisions

    _, decisions = turnover(read=False)
    assert sum(isinstance(decision._source._start, Difference) for decision in decisions) > 55
    assert [decision.propensity for decision in reversed(decisions)] == turnover(read=True)[1][::-1]


def test_the_ledger_names_the_arms_on_offer_through_any_changes(coins):
    agent, rng, offered = bb.Agent(coins, bb.UCB(), seed=0), np.random.default_rng(0), []
    for label in rng.choice(list("abc"), 400).tolist():
        if label not in agent.arms:
            agent.add_arm(label)
        elif len(agent.arms) > 1:
            agent.retire_arm(label)
        agent.choose()
        offered.append(tuple(agent.arms))
    assert agent.decisions()["available"].tolist() == offered
