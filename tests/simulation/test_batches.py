"""Simulations in batches and with late outcomes, worlds that react, and logged tests."""

import jax.numpy as jnp
import numpy as np
import pytest

import bayesbandits as bb

TESTS = {"Test": ["x", "y", "x", "y", "y"], "impressions": [100] * 5, "clicks": [10, 5, 30, 20, 50]}


@pytest.mark.parametrize(
    "env, planner, rounds, batch, delay",
    [
        (bb.envs.seat_pricing, bb.SoftLookahead(), 63, 5, 2),
        (bb.envs.seat_pricing, bb.InformationDirected(), 40, 1, 3),
        (lambda: bb.envs.from_model(bb.models.bernoulli(3)), bb.UCB(), 9000, 4400, 0),
    ],
)
def test_an_agent_makes_the_same_decisions(env, planner, rounds, batch, delay):
    env = env()
    run = bb.simulate(env, None, planner, rounds, 2, batch=batch, delay=delay, record=True).isel(planner=0, run=1)
    agent, late = bb.Agent(env.model, planner, seed=int(run.agent_seed)), []
    for first in range(0, rounds, batch):
        if len(late) > delay:
            agent.observe(*late.pop(0))
        part = run.isel(round=slice(first, first + batch))
        decisions = agent.choose_many(part.context.values if env.schema.width else part.sizes["round"])
        np.testing.assert_array_equal(decisions.arm, part.arm)
        late.append((decisions, part.outcome.values))


def test_the_default_planner_halves_thompsons_regret_on_batches_of_prices():
    planners = {"default": bb.SoftLookahead(), "Thompson": bb.Thompson()}
    result = bb.simulate(bb.envs.seat_pricing("random"), None, planners, 500, 64, batch=25)
    default, thompson = result.regret.isel(round=-1).mean("run")
    assert default < 6000 and default < thompson / 2
    np.testing.assert_allclose(*(result.regret + result.reward))


class Tiring(bb.Env):
    """An arm pays less the more it has been played."""

    model = bb.models.linear(2, noise_sd=1.0, prior_sd=1.0)

    def start(self, key):
        return jnp.zeros(2)

    def step(self, world, key, round):
        return world, None

    def rewards(self, world, context):
        return -world

    def outcome(self, world, context, arm, key):
        return -world[arm]

    def react(self, world, context, arm, outcome):
        return world.at[arm].add(1)


def test_a_world_reacts_to_each_play_before_its_outcome_is_learned():
    run = bb.simulate(Tiring(), None, bb.Thompson(), 30, 1, batch=4, delay=1, record=True).isel(planner=0, run=0)
    earlier = [np.sum(run.arm.values[:round] == arm) for round, arm in enumerate(run.arm.values)]
    np.testing.assert_array_equal(run.reward, -np.cumsum(earlier))


def test_each_run_plays_the_next_test_on_its_own_variants():
    env = bb.envs.headline_tests(TESTS)
    result = bb.simulate(env, None, bb.Thompson(), 200, 3, batch=50, record=True).isel(planner=0)
    assert env.tests == ("x", "y") and result.arm.max("round").values.tolist() == [1, 2, 1]
    np.testing.assert_allclose((result.regret + result.reward)[:, -1], [60, 100, 60])


@pytest.mark.parametrize(
    "change, message",
    [({"clicks": [10, 5, 300, 20, 50]}, "row 2.*clicks"), ({"impressions": [0] * 5}, "row 0.*impressions")],
)
def test_impossible_counts_and_missing_columns_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        bb.envs.headline_tests(TESTS | change)
    with pytest.raises(ValueError, match="lacks 'impressions'"):
        bb.envs.headline_tests({"test": [1], "clicks": [1]})
