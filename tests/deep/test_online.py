"""The online phase, and what an agent keeps of both phases."""

import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits.planners.deep import training

ENV = bb.envs.logistic("random", shared_slope=False, arms=6, context=8)
PLANNER = bb.DeepValueIteration(horizon=600)


def play(agent, rounds, seed=0):
    random, arms = np.random.default_rng(seed), []
    for _ in range(rounds):
        decision = agent.choose(random.normal(size=8))
        agent.observe(decision, int(random.random() < 0.2 + 0.1 * decision.arm))
        arms.append(decision.arm)
    return arms


@pytest.fixture(scope="module")
def result():
    planners = {"online": PLANNER, "offline": bb.DeepValueIteration(horizon=600, online=False)}
    return bb.simulate(ENV, None, planners, rounds=600, runs=64, record=True)


def test_learning_online_helps_where_lessons_do_not_carry_over(result):
    online, offline = result.regret.values[..., -1]
    gain = offline - online
    assert gain.mean() > 2 * gain.std() / len(gain) ** 0.5


def test_an_agent_plays_as_simulate_does(result):
    run = result.sel(planner="online", run=0).isel(round=slice(60))
    agent = bb.Agent(ENV.model, PLANNER, seed=int(run.agent_seed))
    for context, arm, outcome in zip(run.context.values, run.arm.values, run.outcome.values, strict=True):
        decision = agent.choose(context)
        assert decision.arm == arm
        agent.observe(decision, outcome)


def test_losses_are_kept_and_a_saved_agent_is_not_trained_again(tmp_path, monkeypatch):
    agent = bb.Agent(ENV.model, PLANNER, seed=0)
    play(agent, 200)
    curves = agent.planning()
    assert curves.step[-1] == PLANNER.pretrain_steps
    assert curves.outcomes.values.tolist() == [15, 31, 63, 127, 200]
    assert curves.pretrain_residual[-1] < curves.pretrain_residual[0] / 2
    assert curves.online_loss[-1] < curves.online_loss[0] / 2

    agent.save(tmp_path / "agent.db")
    monkeypatch.setattr(bb.DeepValueIteration, "solve", lambda *_: pytest.fail("the plan was saved"))
    monkeypatch.setattr(bb.step, "_plans", type(bb.step._plans)())
    loaded = bb.Agent.load(tmp_path / "agent.db")
    assert play(loaded, 50, seed=1) == play(agent, 50, seed=1)
    assert loaded.planning().identical(agent.planning())


def test_one_pretraining_serves_every_model_and_horizon(monkeypatch):
    first = PLANNER.solve(ENV.model.prior(), 8, False)
    monkeypatch.setattr(training, "_train", lambda *_: pytest.fail("trained again"))
    second = bb.DeepValueIteration().solve(bb.models.bernoulli(50).prior(), 0, False)
    np.testing.assert_array_equal(first.base, second.base)


def test_online_training_that_diverges_is_an_error():
    agent = bb.Agent(ENV.model, bb.DeepValueIteration(online_rate=1e4), seed=0)
    with pytest.raises(ValueError, match=r"diverged.*online_rate"):
        play(agent, 50)
