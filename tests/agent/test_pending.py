"""What planners see of the decisions that wait for their outcomes."""

import copy
import dataclasses
from datetime import timedelta

import jax
import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits.agent.agent import access_of
from bayesbandits.beliefs.pending import Anticipated, Pending, _conditioned


@dataclasses.dataclass(frozen=True)
class LeastKnown(bb.Planner):
    randomised = False
    sees_pending = True

    def scores(self, situation, key):
        return situation.belief.moments(situation.context).sd


def pending(agent):
    with access_of(agent) as state:
        state.learner.flush()
        return np.asarray(state.learner.live.current()[1].pending.count)[state.arms.positions].tolist()


def open_decisions(agent):
    ledger = agent.decisions()
    return [int((ledger["status"].isin(["pending", "held"]) & (ledger["arm"] == arm)).sum()) for arm in agent.arms]


@pytest.mark.parametrize("arms, shared", [(5, 3), (4, 9), (40, 3), (6, 0)])
def test_conditioning_the_scores_is_a_kalman_update(arms, shared):
    rng = np.random.default_rng(arms)
    scores = bb.Scores(*(rng.normal(size=shape) for shape in (arms, (arms, shared), (arms, 2), arms)))
    precision = rng.exponential(5, arms) * (np.arange(arms) % 3 > 0)
    with jax.enable_x64(True):
        after = jax.jit(_conditioned)(scores, precision)
    expected = np.linalg.inv(np.linalg.inv(scores.covariance) + np.diag(precision))
    np.testing.assert_allclose(after.covariance, expected, atol=1e-9)
    np.testing.assert_array_equal(after.mean, scores.mean)


@pytest.mark.parametrize("there, count", [([1.0, 2.0], 7), ([2.0, -1.0], 7), ([3.0, 0.5], 1)])
def test_pending_decisions_narrow_the_belief_as_their_outcomes_will(line, ridge, there, count):
    here, belief = np.array([1.0, 2.0]), line.prior()
    waiting = Pending.none(3, 2).after_many(np.tile(there, (count, 1)), np.zeros(count, int))
    with jax.enable_x64(True):
        sd = jax.jit(lambda belief, waiting: Anticipated.of(belief, waiting, here).moments(here).sd)
        found = sd(belief, waiting)
    np.testing.assert_allclose(found, [ridge(here, [there] * count, np.zeros(count))[1], 5**0.5, 5**0.5])


def test_a_batch_is_the_same_as_single_decisions_and_leaves_the_belief_alone(line):
    xs = np.random.default_rng(0).normal(size=(30, 2))
    single, whole = bb.Agent(line, seed=0), bb.Agent(line, seed=0)
    decisions, batch = [single.choose(x) for x in xs], whole.choose_many(xs)
    assert [each.arm for each in decisions] == batch.arm.tolist()
    np.testing.assert_allclose([each.propensity for each in decisions], batch.propensity)
    assert whole.predict(xs[0]).equals(bb.Agent(line).predict(xs[0]))


def test_a_custom_planner_opts_in_and_workers_see_each_others_decisions(coins, tmp_path):
    workers = [bb.Agent.open(tmp_path / "agent.db", coins, LeastKnown(), seed=seed) for seed in range(3)]
    for _ in range(4):
        assert sorted(worker.choose().arm for worker in workers) == ["a", "b", "c"]
    assert pending(bb.Agent.load(tmp_path / "agent.db", planner=LeastKnown())) == [4, 4, 4]


def test_thompson_ignores_what_is_pending(coins):
    agent = bb.Agent(coins, bb.Thompson(), seed=0)
    agent.choose_many(50, available=["a"])
    np.testing.assert_allclose(agent.probabilities(1), 1 / 3)
    agent.planner = bb.UCB()
    np.testing.assert_allclose(agent.probabilities(1), [[0, 0.5, 0.5]])


@pytest.mark.parametrize("settings", [{}, {"expire_after": 6}, {"expire_after": 6, "default_outcome": 0}], ids=str)
def test_the_count_follows_the_ledger_through_any_calls(pair, settings, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "agent.db"
    workers = [bb.Agent.open(path, pair, seed=seed, **settings) for seed in range(2)]
    for agents in ([bb.Agent(pair, seed=0, **settings)], workers):
        for turn in range(60):
            agent = agents[turn % len(agents)]
            waiting = agent.decisions().query("status == 'pending'")["id"].tolist()
            match rng.integers(4) if len(waiting) < 8 else 3:
                case 0:
                    agent.choose()
                case 1:
                    agent.choose_many(3)
                case 2 if waiting:
                    agent.observe(waiting[0], 1)
                case _:
                    agent.observe(waiting[:4], 0)
            if turn == 30:
                agent.add_arm("c")
            assert pending(agents[0]) == open_decisions(agent)
        assert pending(copy.deepcopy(agent)) == pending(agent)


def test_decisions_that_later_outcomes_have_overtaken_stop_counting(coins):
    agent = bb.Agent(coins, seed=0)
    abandoned = agent.choose_many(300, available=["c"])
    assert pending(agent) == [0, 0, 300]
    agent.observe(agent.choose(available=["a"]), 1)
    assert pending(agent)[2] <= 16
    for _ in range(40):
        agent.observe(agent.choose(available=["a"]), 1)
    waiting = agent.choose(available=["c"])
    agent.observe(abandoned, 0)
    assert pending(agent) == [0, 0, 1]
    agent.observe(waiting, 0)
    assert pending(agent) == [0, 0, 0]


def test_decisions_stop_counting_when_the_clock_or_a_log_passes_them(coins):
    now = [1e9]
    agent = bb.Agent(coins, seed=0, clock=lambda: now[0])
    first = agent.choose()
    now[0] += 3600
    agent.observe(first, 1)
    agent.choose_many(10, available=["a"])
    for hours, left in [(4, 10), (2, 0)]:
        now[0] += 3600 * hours
        agent.predict()
        assert pending(agent) == [left, 0, 0]
    arms = agent.choose_many(10).arm
    agent.update(None, arms[:7], [0] * 7)
    assert sum(pending(agent)) == 3


def test_expired_decisions_stop_counting_while_the_clock_is_still_in_doubt(coins):
    now = [1e9]
    agent = bb.Agent(coins, expire_after=timedelta(minutes=30), clock=lambda: now[0])
    agent.choose_many(50, available=["a"])
    now[0] += 3600
    np.testing.assert_allclose(agent.probabilities(1), 1 / 3)


def test_an_allocation_is_the_mean_split_of_a_batch_and_decides_nothing(coins):
    agent = bb.Agent(coins, seed=0)
    agent.update(None, list("aabbcc"), [1, 0] * 3, weights=[30, 970, 27, 973, 5, 995])
    for count in (200, 20_000):
        shares = agent.allocation(count)
        assert shares.index.tolist() == ["a", "b", "c"] and shares.sum() == pytest.approx(1)
        arms = copy.deepcopy(agent).choose_many(count).arm
        np.testing.assert_allclose([np.mean(arms == arm) for arm in shares.index], shares, atol=0.04)
    assert shares["a"] > shares["b"] > 0.01 > shares["c"] > 0 and agent.decisions().empty
    assert agent.allocation(10, available=["b", "c"])["a"] == 0
    with pytest.raises(ValueError, match="n is 0"):
        agent.allocation(0)
