"""Rounds, random streams, and clocks that go wrong."""

import copy
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesbandits as bb
from bayesbandits.agent.timeline import Pauses

MINUTE, DAY = 60, 86_400
YEAR = 365 * DAY
BY_CLOCK = {"expire_after": timedelta(minutes=30), "default_outcome": 0, "half_life": timedelta(days=7)}


class Clock:
    def __init__(self):
        self.now, self.error = 1.8e9, 0

    def __call__(self):
        return self.now + self.error


@pytest.fixture(params=["in memory", "shared", "reopened"])
def agents(request, tmp_path):
    """Makes a function that gives the agent for the next call: the same object, two workers in turn, or a new one."""

    def make(model, planner=None, **settings):
        if request.param == "in memory":
            agent = bb.Agent(model, planner, **settings)
            return lambda: agent

        def opened():
            return bb.Agent.open(tmp_path / "agent.db", model, planner, **settings)

        workers = [opened(), opened()]
        return opened if request.param == "reopened" else lambda: workers.reverse() or workers[0]

    return make


CALLS = {
    "choose": lambda agent, pending: agent.choose(),
    "rank": lambda agent, pending: agent.rank(),
    "choose_many": lambda agent, pending: agent.choose_many(2),
    "predict": lambda agent, pending: agent.predict(),
    "decisions": lambda agent, pending: agent.decisions(),
    "update": lambda agent, pending: agent.update(None, ["b"], [1]),
}


@pytest.mark.parametrize("error", [YEAR, 2 * 3600, -YEAR, -1.8e9])
@pytest.mark.parametrize("call", CALLS)
def test_one_wrong_reading_does_no_lasting_harm(coins, agents, call, error):
    agent = agents(coins, clock=(clock := Clock()), **BY_CLOCK)
    agent().update(None, ["a"] * 1000, [1] * 300 + [0] * 700)
    pending = agent().choose(available=["c"])
    clock.error = error
    CALLS[call](agent(), pending)
    clock.error, clock.now = 0, clock.now + 1
    agent().observe(pending.id, 1)
    assert_allclose(agent().history.rows.weight, 1, rtol=0.01)
    assert_allclose(agent().predict()["mean"][0], 301 / 1002, rtol=1e-4)
    later = agent().choose()
    clock.now += 31 * MINUTE
    ledger = agent().decisions()
    assert ledger["status"].tolist() == ["learned", *["defaulted"] * (len(ledger) - 1)]
    assert ledger["time"].max().timestamp() <= clock.now
    assert agent().history.count == 1000 + (call == "update") + len(ledger)
    with pytest.raises(bb.ExpiredDecision, match="counted as 0"):
        agent().observe(later.id, 1)


def test_an_outcome_that_comes_with_the_wrong_reading_is_kept(coins, agents):
    agent = agents(coins, clock=(clock := Clock()), expire_after=timedelta(minutes=30), half_life=timedelta(hours=1))
    pending = agent().choose(available=["c"])
    clock.error = YEAR
    agent().observe(pending.id, 1)
    clock.error = 0
    assert_allclose(agent().predict()["mean"], [1 / 2, 1 / 2, 2 / 3])


@pytest.mark.parametrize("family", ["linear", "logistic", "neural"])
def test_every_kind_of_belief_comes_back(family):
    rng, clock = np.random.default_rng(0), Clock()
    model = getattr(bb.models, family)(["a", "b"], 1, **({"width": 4, "replay": 256} if family == "neural" else {}))
    agent = bb.Agent(model, half_life=timedelta(days=7), clock=clock)
    agent.update(rng.normal(size=200), ["a", "b"] * 100, rng.random(200) < [0.2, 0.7] * 100)
    before, clock.error = agent.predict([1.0]), YEAR
    assert (agent.predict([1.0])["sd"] > 2 * before["sd"]).all()
    clock.error = 0
    assert_allclose(agent.predict([1.0]).to_dataarray(), before.to_dataarray(), rtol=1e-3)


@pytest.mark.parametrize("error", [YEAR, -YEAR])
def test_windows_close_and_weights_return_after_a_clock_was_wrong_for_a_while(coins, error):
    agent = bb.Agent(coins, clock=(clock := Clock()), **BY_CLOCK)
    agent.update(None, ["a"] * 1000, [1] * 300 + [0] * 700)
    for clock.error in (error, 0):
        for _ in range(10):
            clock.now += 50
            agent.choose(available=["b"])
    clock.now += 31 * MINUTE
    assert set(agent.decisions()["status"]) == {"defaulted"}
    assert agent.history.rows.weight[:1000] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("wrong_call", "hours"), [("after", 8), ("after", 1), ("deciding", 8)])
def test_a_reading_that_is_behind_does_not_take_back_a_real_pause(coins, agents, wrong_call, hours):
    agent = agents(coins, clock=(clock := Clock()), **BY_CLOCK)
    agent().choose()
    clock.now += hours * 3600
    if wrong_call == "after":
        pending = agent().choose()
        clock.error = -3600
        agent().choose()
    else:
        clock.error = -YEAR
        pending = agent().choose()
    clock.error, clock.now = 0, clock.now + 5
    agent().observe(pending.id, 1)
    assert agent().decisions()["outcome"][1] == 1


def test_a_clock_that_is_behind_for_a_while_forgets_nothing_even_after_a_real_pause(coins):
    agent = bb.Agent(coins, clock=(clock := Clock()), **BY_CLOCK)
    clock.now += 14 * DAY
    agent.update(None, ["a"] * 1000, [1] * 1000)
    for clock.error in (0, -10 * DAY, 0):
        for _ in range(40):
            clock.now += 10
            agent.predict()
    assert agent.history.rows.weight.sum() == pytest.approx(1000, rel=0.01)


def test_a_wrong_first_reading_leaves_no_date_in_the_future(coins, tmp_path):
    (clock := Clock()).error = YEAR
    with bb.Agent.open(tmp_path / "agent.db", coins, clock=clock, **BY_CLOCK) as agent:
        clock.error = 0
        agent.update(None, ["a"] * 1000, [1] * 1000)
        for _ in range(3):
            clock.now += MINUTE
            agent.choose()
        assert agent.decisions()["time"].max().timestamp() == clock.now
        clock.now += 7 * DAY
        agent.choose()
    for replay in (False, True):
        loaded = bb.Agent.load(tmp_path / "agent.db", replay=replay, clock=clock)
        assert_allclose(loaded.history.rows.weight[:1000], 0.5, rtol=1e-3)


def test_a_real_pause_counts_from_the_first_call_after_it(coins, agents):
    """As for a job that runs once a day, whose decisions must rest on yesterday's outcomes."""
    agent = agents(coins, bb.Gittins(horizon=1000), clock=(clock := Clock()), **BY_CLOCK)
    for day in range(1, 4):
        batch = agent().choose_many(90, available=[["a"], ["b"], ["c"]] * 30)
        agent().observe(batch.id[1::3], 1)
        clock.now += DAY
        assert agent().choose().arm == "b"
        assert agent().history.count == 91 * day - 1
    weights = 30 * 2.0 ** (-np.arange(1, 4) / 7)
    assert_allclose(agent().predict()["mean"][0], 1 / (2 + weights.sum()))


def test_a_clock_gives_seconds_or_a_datetime(coins):
    moment = datetime(2030, 1, 1, tzinfo=UTC)
    agent = bb.Agent(coins, clock=lambda: moment)
    copy.deepcopy(agent).choose(), agent.choose()
    assert agent.decisions()["time"].tolist() == [moment]
    for clock in (5.0, lambda: "noon", lambda: np.nan, lambda: 1.8e12):
        with pytest.raises(ValueError, match="clock"):
            bb.Agent(coins, clock=clock)


def test_a_slate_is_one_round(agents):
    agent = agents(bb.models.bernoulli(4), expire_after=2, default_outcome=0, half_life=10)
    slate = agent().rank(k=4)
    agent().update(None, [0] * 5, [0] * 5)
    agent().rank(k=4), agent().choose()
    agent().observe(slate[0].id, 1)
    assert agent().decisions()["status"].tolist() == ["held", *["pending"] * 8]
    agent().choose()
    assert agent().decisions()["status"].tolist() == ["learned", *["defaulted"] * 3, *["pending"] * 6]
    assert_allclose(agent().history.rows.weight[-4:], 2 ** (-8 / 10))


def test_logged_rows_bring_no_window_nearer():
    rng, pauses, played, round = np.random.default_rng(0), Pauses(), [], 0
    for _ in range(300):
        if rng.random() < 0.4:
            pauses.add(round, logged := int(rng.integers(1, 9)))
            round += logged
        else:
            deadline = pauses.rounds_before(round := round + 1, 5)
            assert [each for each in played if each >= deadline] == played[-5:]
            played.append(round)
    assert len(pauses.runs) <= 6


def test_only_a_seeded_agent_repeats_itself_when_loaded(coins, tmp_path):
    def arms_chosen(seed, load):
        agent = bb.Agent(coins, seed=seed)
        agent.save(tmp_path / "agent.db")
        return {load(agent).choose().arm for _ in range(30)}, agent.choose().arm

    for load in (lambda agent: bb.Agent.load(tmp_path / "agent.db"), copy.deepcopy):
        assert len(arms_chosen(None, load)[0]) > 1
        repeated, own = arms_chosen(0, load)
        assert repeated == {own}
