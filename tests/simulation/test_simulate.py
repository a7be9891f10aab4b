import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import bayesbandits as bb
from bayesbandits.linalg import CORES
from experiments.peers_ours import drawn_traffic

BALL = bb.envs.unit_ball(arms=3, context=2)
PRICING = bb.envs.seat_pricing()
COINS = bb.models.bernoulli(["a", "b", "c"])


class Coins(bb.Env):
    """A user's environment. The last coin is away in odd rounds."""

    def __init__(self, chances=(0.2, 0.5, 0.9)):
        self.model, self.chances = COINS, np.array(chances)

    def start(self, key):
        return 0

    def step(self, world, key, round):
        return round, None

    def rewards(self, world, context):
        return self.chances

    def outcome(self, world, context, arm, key):
        return jax.random.bernoulli(key, self.chances[arm])

    def available(self, world, context):
        return jnp.array([True, True, world % 2 == 0])


@pytest.fixture(scope="module")
def pricing():
    return bb.simulate(PRICING, PRICING.model, {"ts": bb.Thompson()}, 60, 4, seed=3, record=True, chunk=2)


def test_the_result_is_cumulative_expected_regret(pricing):
    assert pricing.regret.dims == ("planner", "run", "round") and pricing.regret.shape == (1, 4, 60)
    assert pricing.seconds.item() > 0
    prices, business = np.array([60, 80, 100, 120]), pricing.context.values
    revenue = prices * np.exp(np.log(8) - 0.013 * (prices - 90) + business * (0.15 + 0.009 * prices))
    lost = revenue.max(-1) - np.sum(revenue * (prices == pricing.arm.values[..., None]), -1)
    np.testing.assert_allclose(pricing.regret, lost.cumsum(-1))


@pytest.mark.parametrize("run", range(4))
def test_an_agent_makes_the_same_decisions(pricing, run):
    played = pricing.isel(planner=0, run=run)
    agent = bb.Agent(PRICING.model, bb.Thompson(), seed=played.agent_seed.item())
    for context, arm, outcome in zip(played.context.values, played.arm.values, played.outcome.values, strict=True):
        decision = agent.choose(context)
        assert decision.arm == arm
        agent.observe(decision, outcome)


def test_ucb_on_the_unit_ball_is_linucb():
    arms = bb.simulate(BALL, BALL.model, bb.UCB(2.0), 300, 2, record=True).arm.values[0, 1]
    sampled = {name: runs[1] for name, runs in drawn_traffic(BALL, 300, 2, seed=0).items()}
    precision, shift = np.tile(np.eye(2), (3, 1, 1)), np.zeros((3, 2))
    for contexts, outcomes, arm in zip(sampled["contexts"], sampled["outcomes"], arms, strict=True):
        solved = np.linalg.solve(precision, contexts[..., None])[..., 0]
        assert arm == np.argmax((solved * shift).sum(1) + 2 * np.sqrt((solved * contexts).sum(1)))
        precision[arm] += np.outer(contexts[arm], contexts[arm]) / 0.01
        shift[arm] += contexts[arm] * outcomes[arm] / 0.01


def test_a_run_depends_only_on_the_seed_and_its_number(pricing):
    def regret(rounds, runs, seed):
        return bb.simulate(PRICING, None, {"ts": bb.Thompson()}, rounds, runs, seed, chunk=2).regret

    xr.testing.assert_equal(regret(40, 3, 3), pricing.regret[:, :3, :40])
    assert (regret(60, 4, 4)[..., -1].values != pricing.regret[..., -1].values).all()


def test_chunks_do_not_change_the_result():
    alone, together = (bb.simulate(Coins(), COINS, bb.Thompson(), 300, 3, chunk=chunk).regret for chunk in (1, 2))
    xr.testing.assert_equal(alone, together)


def test_a_fresh_seed_is_reported():
    first = bb.simulate(Coins(), COINS, bb.Thompson(), 30, 2, seed=None, chunk=2)
    xr.testing.assert_equal(first.regret, bb.simulate(Coins(), COINS, bb.Thompson(), 30, 2, first.seed, chunk=2).regret)


def test_entries_share_their_noise_and_arms_are_matched_by_label():
    planners = {"plain": bb.Thompson(), "reversed": (bb.models.bernoulli(["c", "b", "a"]), bb.Thompson())}
    result = bb.simulate(Coins(), COINS, planners, 300, 4, record=True, chunk=2)
    same = (result.arm[0] == result.arm[1]).values
    assert same.mean() > 0.8
    np.testing.assert_array_equal(result.outcome.values[0][same], result.outcome.values[1][same])
    assert (result.arm[..., 1::2] != "c").all() and (result.arm[..., 200::2] == "c").mean() > 0.9
    assert result.regret[..., -1].max() < 25  # an arm that is away is no part of the regret


def test_an_agent_starts_every_run_from_its_belief_and_is_left_alone():
    agent = bb.Agent(COINS)
    agent.update(None, list("abc") * 500, [1, 0, 0] * 500)
    before = agent.predict()
    result = bb.simulate(Coins(), agent, bb.Thompson(), 20, 4, record=True, chunk=2)
    assert (result.arm == "a").all()
    xr.testing.assert_equal(agent.predict(), before)


def test_a_warm_agent_is_refitted_on_its_own_rows_too(pricing):
    agent = bb.Agent(PRICING.model)
    played = pricing.isel(planner=0, run=0)
    agent.update(played.context.values, played.arm.values, played.outcome.values)
    warm, cold = (
        bb.simulate(PRICING, start, bb.Thompson(), 60, 40, chunk=2).regret[..., -1].mean()
        for start in (agent, PRICING.model)
    )
    assert warm < 0.6 * cold


def test_the_progress_bar_goes_to_standard_error_and_shows_names_as_text(capsys):
    bb.simulate(Coins(), COINS, {"[/bold] ts": bb.Thompson()}, 10, 2, progress=True, chunk=2)
    printed = capsys.readouterr()
    assert "[/bold] ts" in printed.err and "100%" in printed.err and not printed.out


@dataclasses.dataclass(frozen=True)
class Broken(bb.Planner):
    def scores(self, situation, key):
        return jnp.full(3, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Factorising(bb.Planner):
    """Its batch of Cholesky factors is large enough for XLA to share it among its threads."""

    def scores(self, situation, key):
        return jnp.linalg.cholesky(jnp.eye(100) * jax.random.uniform(key, (3, 1, 1))).sum((1, 2))


def test_linear_algebra_on_every_core_at_once_does_not_deadlock():
    result = bb.simulate(Coins(), COINS, Factorising(), 200, 2 * CORES, record=True, chunk=2)
    assert set(result.arm.values.ravel()) == {"a", "b", "c"}


class TooFewRewards(Coins):
    def rewards(self, world, context):
        return self.chances[:2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rounds": 0}, "rounds is 0"),
        ({"runs": 2.5}, "runs is 2.5"),
        ({"seed": -1}, "seed is -1"),
        ({"rounds": 10**9, "runs": 10**6}, "over the limit"),
        ({"env": bb.envs.seat_pricing}, "pass one from bb.envs"),
        ({"planners": {}}, "pass a dict"),
        ({"planners": {"ts": bb.Thompson}}, "'ts' is not a planner"),
        ({"model": "linear"}, "pass a bb.Model"),
        ({"model": bb.models.bernoulli(5)}, "has the 3 arms .* but the model has the 5"),
        ({"env": PRICING, "model": BALL.model}, "length 1, but the model takes length 2"),
        ({"env": BALL}, "for this model must be 0 or 1"),
        ({"planners": Broken()}, "run 0 by round 1: no arm could be chosen"),
        ({"env": Coins((0.1, np.inf, 0.3))}, "rewards are not finite"),
        ({"env": TooFewRewards()}, "one number for each of the 3 arms"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"env": Coins(), "model": COINS, "planners": bb.Thompson(), "rounds": 10, "runs": 2, "chunk": 2}
    with pytest.raises(ValueError, match=message):
        bb.simulate(**arguments | changes)


def test_a_users_environment_and_planner_can_draw_poisson_counts():
    class Shop(Coins):
        def start(self, key):
            return 0 * jax.random.poisson(key, 1.0)

        def outcome(self, world, context, arm, key):
            return jax.random.poisson(key, self.chances[arm]) > 0

    class Erratic(bb.Planner):
        def scores(self, situation, key):
            return jax.random.poisson(key, 5.0, (3,)).astype(float)

    result = bb.simulate(Shop(), None, Erratic(), 200, 8, record=True)
    assert result.outcome.where(result.arm == "b").mean() == pytest.approx(1 - np.exp(-0.5), abs=0.06)
    assert bb.Agent(COINS, Erratic()).choose().propensity == pytest.approx(1 / 3, abs=0.04)
