"""Decisions and their propensities, and the agreement of the two drivers."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import bayesbandits as bb
from bayesbandits.runtime import batches, live


@dataclasses.dataclass(frozen=True)
class Rotating(bb.Planner):
    """Favours each arm in turn, the more so the larger the outcomes have been."""

    def start(self, plan, belief):
        return {"made": jnp.zeros((), int), "total": jnp.zeros((), jnp.float32), "key": jax.random.key(0)}

    def probabilities(self, situation, key):
        favoured = jnp.arange(situation.available.size) == situation.state["made"] % situation.available.size
        weights = situation.available * (1 + favoured * (1 + situation.state["total"]))
        return weights / weights.sum()

    def advance(self, situation, arm):
        return situation.state | {"made": situation.state["made"] + 1}

    def observe(self, situation, arm, outcome):
        return situation.state | {"total": situation.state["total"] + outcome.astype(jnp.float32)}


@pytest.mark.parametrize("name", ["line", "demand"])
def test_the_agent_and_simulate_play_the_same_game(request, name):
    model = request.getfixturevalue(name)
    planner = bb.Thompson() if name == "demand" else bb.Lookahead(horizon=50)
    contexts = np.random.default_rng(0).uniform(size=(5, model.schema.width))
    env = bb.envs.from_model(model, contexts=contexts)
    run = bb.simulate(env, model, {"it": planner}, rounds=60, runs=1, seed=3, record=True, progress=False).squeeze(
        ["planner", "run"]
    )
    agent = bb.Agent(model, planner, seed=int(run["agent_seed"]))
    for context, arm, outcome in zip(run["context"].values, run["arm"].values, run["outcome"].values, strict=True):
        decision = agent.choose(context)
        assert decision.arm == arm
        agent.observe(decision, outcome)
    assert len(set(run["arm"].values)) > 1


def test_a_propensity_is_that_of_the_belief_at_the_time_whenever_it_is_read(line, ridge):
    rng, agent = np.random.default_rng(0), bb.Agent(line, bb.Thompson(), seed=0)
    xs, ys, decisions = rng.normal(size=(600, 2)), rng.normal(size=600), []
    for x, y in zip(xs, ys, strict=True):
        decisions.append(agent.choose(x, available=[0, 1]))
        agent.observe(decisions[-1], y)
    arms = np.array([decision.arm for decision in decisions])
    for row in [599, 3, 300, 299, 255, 256, 0]:
        (mean, sd), (other, other_sd) = (
            ridge(xs[row], xs[:row][mask], ys[:row][mask])
            for mask in (arms[:row] == arms[row], arms[:row] != arms[row])
        )
        assert decisions[row].propensity == pytest.approx(norm.cdf((mean - other) / np.hypot(sd, other_sd)))


def test_unread_propensities_are_computed_before_their_memory_grows_too_large(line, monkeypatch):
    def play():
        agent, decisions = bb.Agent(line, bb.Thompson(), seed=0), []
        for round in range(12):
            decisions.append(agent.choose([1, round]))
            agent.update([[1, round]], [decisions[-1].arm], [1])
            agent.belief = agent.belief
        return decisions

    lazy = play()
    monkeypatch.setattr(live, "_ALLOWANCE", 1)
    monkeypatch.setattr(live, "_BUDGET", 1000)
    eager = play()
    assert not eager[0]._source.entries and lazy[0]._source.entries
    assert [decision.propensity for decision in eager] == [decision.propensity for decision in lazy]


def test_a_planners_state_follows_single_and_batched_calls_alike(coins):
    single, batched = bb.Agent(coins, Rotating(), seed=0), bb.Agent(coins, Rotating(), seed=0)
    ones, many = [], []
    for _ in range(2):
        ones += [single.choose() for _ in range(20)]
        for decision in ones[-20:]:
            single.observe(decision, 1)
        many += batched.choose_many([None] * 20)
        batched.observe(many[-20:], [1] * 20)
    assert [decision.arm for decision in ones] == [decision.arm for decision in many]
    for made in np.random.default_rng(0).permutation(40):
        weight = 2 + 20 * (made >= 20)
        expected = (weight if ones[made].arm == "abc"[made % 3] else 1) / (weight + 2)
        assert ones[made].propensity == pytest.approx(expected) == many[made].propensity


def test_frequencies_match_propensities_over_20000_rows(coins):
    agent = bb.Agent(coins, bb.Thompson(), seed=0)
    agent.update(None, list("aaabbbc"), [1, 1, 0, 1, 0, 0, 1])
    batch, chances = agent.choose_many(20_000), agent.probabilities(1)[0]
    for arm, chance in zip(agent.arms, chances, strict=True):
        # The frequency's standard error is 0.0035.
        np.testing.assert_allclose(
            np.mean(batch.arm == arm), [chance, batch.propensity[batch.arm == arm][0]], atol=0.012
        )
    assert len(set(batch.id)) == 20_000


def test_available_limits_each_row(line):
    agent, xs = bb.Agent(line, bb.EpsilonGreedy(), seed=0), np.ones((3, 2))
    only = agent.choose(xs[0], available=[1])
    assert (only.arm, only.propensity) == (1, 1)
    for available in ([[0], [2, 1], [0, 1, 2]], np.array([[0, 0, 1], [1, 1, 0], [1, 1, 1]], bool)):
        batch = agent.choose_many(xs, available)
        assert batch.arm[0] == 0 and batch.arm[1] != 0
        np.testing.assert_allclose(batch.propensity, [1, 1 / 2, 1 / 3])
        np.testing.assert_allclose(agent.probabilities(xs, available), [[0, 0, 1], [0.5, 0.5, 0], [1 / 3] * 3])
    assert agent.decisions()["available"].tolist()[-3:] == [(0,), (2, 1), (2, 1, 0)]


def test_rank_gives_distinct_arms_with_propensities_given_the_places_above(line):
    agent = bb.Agent(line, bb.UCB(), seed=0)
    assert [decision.propensity for decision in agent.rank([1, 0], 3)] == pytest.approx([1 / 3, 1 / 2, 1])
    agent.update([[1, 0]] * 30, [0, 1, 2] * 10, [2, 3, 1] * 10)
    assert [decision.arm for decision in agent.rank([1, 0])] == [1, 0, 2]
    first, second = agent.rank([1, 0], 2, available=[2, 0])
    agent.observe(second, 100)
    assert (first.arm, second.arm, agent.choose([1, 0]).arm) == (0, 2, 2)


def test_swapping_the_planner_keeps_the_belief_and_pending_decisions(coins, assert_same):
    agent = bb.Agent(coins, seed=0)
    agent.update(None, ["b"] * 9, [1] * 9)
    pending, snapshot = agent.choose(available=["a"]), agent.belief
    agent.planner = bb.UCB(0)
    assert_same(agent.belief, snapshot)
    agent.observe(pending, 0)
    assert agent.choose().arm == "b" and agent.predict()["mean"].sel(arm="a") == pytest.approx(1 / 3)
    agent.belief = snapshot
    assert agent.predict()["mean"].sel(arm="a") == 0.5 and agent.history.count == 0


def test_nan_scores_are_an_error_that_loses_no_outcome(line):
    @dataclasses.dataclass(frozen=True)
    class Logarithmic(bb.Planner):
        def scores(self, situation, key):
            return jnp.log(situation.context[0]) + jnp.arange(3)

    agent = bb.Agent(line, Logarithmic())
    agent.observe(agent.choose([1, 0]), 4)
    with pytest.raises(ValueError, match="NaN"):
        agent.choose([-1, 0])
    with pytest.raises(ValueError, match=r"row 1: .*NaN"):
        agent.choose_many([[1, 0], [-1, 0]])
    assert agent.predict([1, 0])["mean"].sel(arm=0) == pytest.approx(2) and len(agent.decisions()) == 1


def test_an_interrupted_round_leaves_the_agent_usable(line, monkeypatch, assert_same):
    agent, twin = bb.Agent(line, seed=0), bb.Agent(line, seed=0)
    for each in (agent, twin) * 5:
        each.observe(each.choose([1, 2]), 1.0)

    def interrupt(answer):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bayesbandits.runtime.recording.ANSWER", SimpleNamespace(unpack=interrupt))
        agent.choose([1, 2])
    assert agent.choose([1, 2]).arm == twin.choose([1, 2]).arm
    assert_same(agent.belief, twin.belief)


@pytest.mark.parametrize("planner", [bb.Thompson(), bb.UCB()], ids=repr)
def test_bounds_on_the_spread_settle_rows_just_as_the_exact_spread_does(planner, monkeypatch):
    monkeypatch.setattr("bayesbandits.step._LARGE_BATCH", 1000)
    monkeypatch.setattr("bayesbandits.step._BLOCKS", 10)
    rng, model = np.random.default_rng(0), bb.models.linear(5, context=9, noise_sd=1.0, pooled=False)
    # Columns that are nearly collinear, far from zero, and in very different units.
    xs = (rng.normal(size=(1500, 9)) + 5 * rng.normal(size=(1500, 1)) + 20) * np.logspace(-3, 3, 9)
    arms, screen, settled = rng.integers(5, size=1500), batches._over_rows, []

    def watched(task, *arguments, **options):
        found = screen(task, *arguments, **options)
        settled.extend([np.sum(found[0] >= 0)] * (task is batches._screen))
        return found

    def chosen(worth_screening):
        monkeypatch.setattr(batches, "_WORTH_SCREENING", worth_screening)
        agent = bb.Agent(model, planner, seed=0)
        agent.update(xs, arms, (xs[np.arange(1500), arms + 4] - xs.mean(0)[arms + 4]) / xs.std(0)[arms + 4])
        return agent.choose_many(xs, np.arange(5) != arms[:, None]).arm.tolist()

    exact = chosen(np.inf)
    monkeypatch.setattr(batches, "_over_rows", watched)
    assert chosen(1) == exact and sum(settled) > 1000


def test_propensities_survive_a_change_to_the_callers_array(line):
    agent, xs = bb.Agent(line, bb.UCB(), seed=0), np.ones((2, 2))
    agent.update([[1, 1]], [0], [9])
    batch = agent.choose_many(xs)
    xs[:] = 0
    assert batch.propensity.tolist() == [1, 1]
