"""`bb.models.neural` as a user meets it: in an agent, on a table, and with bad arguments."""

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import bayesbandits as bb


def visitors(count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"income": rng.lognormal(10, 1, count), "device": rng.choice(["phone", "desk"], count)})
    table.loc[::17, "income"] = np.nan
    return table


MODEL = bb.models.neural(["short", "long"], visitors(200, 0), "binary", width=16, replay=2048)
PHONE, DESK = {"income": 2e4, "device": "phone"}, {"income": None, "device": "desk"}


@pytest.fixture
def agent():
    rng, table = np.random.default_rng(1), visitors(1000, 1)
    arms = rng.choice(["short", "long"], 1000)
    agent = bb.Agent(MODEL, bb.UCB(), seed=0)
    agent.update(table, arms, rng.random(1000) < np.where((arms == "short") == (table.device == "phone"), 0.7, 0.2))
    return agent


def test_a_warm_start_predicts_diagnoses_and_exports(agent):
    predicted = agent.predict(PHONE)
    np.testing.assert_allclose(predicted["mean"], [0.7, 0.2], atol=0.1)
    assert [agent.choose(context).arm for context in (PHONE, DESK)] == ["short", "long"]
    draws = agent.to_arviz(context=PHONE).posterior["expected_reward"]
    np.testing.assert_allclose(draws.mean(("chain", "draw")), predicted["mean"], atol=0.01)
    np.testing.assert_allclose(draws.std(("chain", "draw")), predicted["sd"], rtol=0.15)
    assert "No problem found" in str(agent.diagnose())


def test_a_loaded_agent_goes_on_as_if_it_had_not_stopped(agent, tmp_path):
    agent.save(tmp_path / "agent.db")
    loaded = bb.Agent.load(tmp_path / "agent.db")
    for each in (agent, loaded):
        for outcome in (1, 0, 1):
            each.observe(each.choose(PHONE), outcome)
    assert loaded.predict(DESK).equals(agent.predict(DESK))


def test_a_new_arm_is_explored_and_the_others_keep_what_they_knew(agent):
    before = agent.predict(PHONE)
    agent.add_arm("video")
    after = agent.predict(PHONE)
    np.testing.assert_allclose(after["mean"][:2], before["mean"], rtol=1e-5)
    assert after["sd"].sel(arm="video") > 2 * before["sd"].max()


def test_impossible_outcomes_are_refused(agent):
    with pytest.raises(ValueError, match="must be 0 or 1"):
        agent.observe(agent.choose(PHONE), 2)
    with pytest.raises(ValueError, match=r"row 1.*must be a finite number"):
        bb.Agent(bb.models.neural(2, 1)).update([[0.0], [1.0]], [0, 1], [1.0, np.inf])


def test_divergence_is_an_error_and_the_last_good_belief_is_kept():
    agent = bb.Agent(bb.models.neural(2, 1, width=4, learning_rate=1e6, replay=8), bb.UCB(), seed=0)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        for index in range(20):
            good = agent.belief
            agent.observe(agent.choose([index]), index % 3)
            assert agent.belief.inference.healthy(agent.belief)
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, agent.belief, good)))
    assert agent.choose([1.0]).arm in (0, 1)


def test_one_head_tells_arms_apart_by_their_features_and_draws_them_jointly():
    layers = nnx.Linear(2, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)), nnx.tanh
    network = nnx.Sequential(*layers, nnx.Linear(8, 1, rngs=nnx.Rngs(2)))
    model = bb.models.neural(4, 1, network=network, shared_head=True, arm_features=[-1, 0, 1, 1], payoff=[1, 1, 1, 2])
    rng = np.random.default_rng(0)
    x, arms = rng.normal(size=(600, 1)), rng.integers(3, size=600)
    belief = model.history().learn(model.prior(), model.rows(x, arms, arms + 0.5 * x[:, 0]))
    np.testing.assert_allclose(belief.moments(np.zeros(1)).mean, [0, 1, 2, 4], atol=0.2)
    draw = belief.draw(jax.random.key(0), np.zeros(1))
    assert draw[3] == pytest.approx(2 * float(draw[2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"form": "paper", "width": 128, "depth": 2}, "full Z matrix.*form='default'"),
        ({"form": "paper", "width": 10**6, "depth": 8}, "full Z matrix.*form='default'"),
        ({"form": "paper", "width": 7}, "even number"),
        ({"arms": 100_000}, "shared_head=True"),
        ({"replay": 10**9}, "lower `replay`"),
        ({"outcome": "count"}, "'normal' or 'binary'"),
        ({"context": None}, "needs a context"),
        ({"width": 2.5}, "whole number"),
        ({"regularisation": 0}, "positive number"),
        ({"network": nnx.Linear}, "instance of"),
        ({"network": nnx.Linear(5, 3, rngs=nnx.Rngs(0))}, "build it for 4 inputs"),
        ({"network": nnx.Linear(4, 2, rngs=nnx.Rngs(0))}, "one for each of the 3 arms"),
        ({"network": nnx.Linear(4, 1, rngs=nnx.Rngs(0)), "depth": 1}, "built-in network"),
        ({"network": nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.softmax)}, "no softmax"),
    ],
)
def test_a_model_that_cannot_work_is_refused_with_the_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        bb.models.neural(**{"arms": 3, "context": 4} | arguments)


@pytest.mark.filterwarnings("ignore:rows with an empty 'age' are not learned")
@pytest.mark.parametrize("own_network", [False, True])
def test_rows_with_an_empty_number_do_not_bias_complete_ones(own_network):
    rng = np.random.default_rng(0)
    ages, lost = rng.normal(40, 10, 1000), rng.random(1000) < 0.5
    options = {"network": nnx.Linear(1, 1, rngs=nnx.Rngs(0))} if own_network else {"width": 16}
    agent = bb.Agent(bb.models.neural(1, {"age": ages}, replay=1024, **options))
    agent.update({"age": np.where(lost, np.nan, ages)}, [0] * 1000, 5 * lost + rng.normal(0, 0.1, 1000))
    assert agent.predict({"age": ages.mean()})["mean"].item() == pytest.approx(0, abs=0.2)
