"""Arms that come and go, and rewards that drift."""

import datetime

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesbandits as bb


def play(agent, rates, rounds, rng):
    arms = []
    for _ in range(rounds):
        decision = agent.choose()
        agent.observe(decision, rng.random() < rates[decision.arm])
        arms.append(decision.arm)
    return np.array(arms)


def test_a_late_arm_is_explored_and_the_others_keep_what_they_knew(pair):
    rng, agent, rates = (
        np.random.default_rng(0),
        bb.Agent(pair, seed=0),
        {"a": 0.3, "b": 0.5},
    )
    play(agent, rates, 1000, rng)
    before, pending = agent.predict(), agent.choose()
    agent.add_arm("c")
    assert agent.predict().sel(arm=["a", "b"]).equals(before) and agent.predict()["mean"].sel(arm="c") == 0.5
    agent.observe(pending, 1)
    assert np.mean(play(agent, rates | {"c": 0.8}, 200, rng) == "c") > 0.8
    assert agent.model.arms.labels == ("a", "b", "c") and agent.history.count == 1201
    assert agent.decisions()["available"].iloc[[0, -1]].tolist() == [("a", "b"), ("a", "b", "c")]


def test_a_retired_arm_is_not_chosen_but_its_outcomes_are_learned(coins):
    agent = bb.Agent(coins, seed=0)
    pending = agent.choose(available=["b"])
    agent.retire_arm("b")
    assert set(agent.choose_many(100).arm) == {agent.choose().arm for _ in range(30)} == {"a", "c"}
    assert agent.arms == agent.predict()["arm"].values.tolist() == ["a", "c"]
    agent.observe(pending, 1)
    agent.update(None, ["b"], [1])
    for call, message in [
        (lambda: agent.choose(available=["b"]), "retired"),
        (lambda: agent.retire_arm("z"), "not an arm"),
        (lambda: agent.add_arm("a"), "already"),
        (lambda: agent.add_arm("z", features=[1]), "no arm features"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    agent.add_arm("b")
    assert agent.predict()["mean"].sel(arm="b") == 0.75
    agent.retire_arm("a")
    agent.retire_arm("b")
    with pytest.raises(ValueError, match="only arm"):
        agent.retire_arm("c")


def test_features_give_a_new_arm_a_warm_start():
    sizes = {f"arm {index}": [size] for index, size in enumerate(np.linspace(-1, 1, 8))}
    agent = bb.Agent(bb.models.linear(list(sizes), arm_features=sizes, noise_sd=1.0, pooled=False))
    agent.update(None, list(sizes) * 50, [3 * size for (size,) in sizes.values()] * 50)
    agent.add_arm("large", features=[1.0])
    agent.add_arm("small", features=[-1.0])
    mean = agent.predict()["mean"]
    assert mean.sel(arm="large") > 1.5 and mean.sel(arm="small") < -1.5 and len(mean) == 10


def test_positions_are_reused_so_that_memory_and_compiles_stay_flat(compiles):
    agent = bb.Agent(bb.models.bernoulli(200), seed=0)
    straggler = agent.choose(available=[0])

    def churn(labels):
        for label in labels:
            agent.retire_arm(label - 200)
            agent.add_arm(label)
            agent.observe(agent.choose(available=[label]), label % 2)

    churn(range(200, 480))
    settled = len(compiles)
    churn(range(480, 700))
    assert len(compiles) == settled and agent.belief.n_arms == 256
    agent.observe(straggler, 1)
    mean = agent.predict()["mean"]
    assert sorted(mean["arm"].values) == list(range(500, 700))
    np.testing.assert_allclose(mean, (1 + mean["arm"] % 2) / 3)
    agent.add_arm(0)
    assert agent.predict()["mean"].sel(arm=0) == pytest.approx(2 / 3)


def test_forgetting_recovers_from_a_change_and_never_passes_the_prior(coins):
    def share_of_best(half_life):
        rng, agent = np.random.default_rng(0), bb.Agent(coins, bb.Thompson(), seed=0, half_life=half_life)
        play(agent, {"a": 0.7, "b": 0.3, "c": 0.1}, 1500, rng)
        return agent, np.mean(play(agent, {"a": 0.4, "b": 0.3, "c": 0.8}, 600, rng)[300:] == "c")

    (agent, share), (_, stubborn) = share_of_best(100), share_of_best(None)
    assert share > 0.75 and share > stubborn
    prior = bb.Agent(coins).predict()["sd"]
    for rounds in (100, 500, 20_000):
        agent.choose_many(rounds)
        assert (agent.predict()["sd"] <= prior + 1e-12).all()
    np.testing.assert_allclose(agent.predict()["sd"], prior)


@pytest.mark.parametrize("half_life", [10, 640, datetime.timedelta(seconds=70)])
def test_each_outcome_is_weighted_by_the_time_of_its_decision(line, ridge, clock, half_life):
    rng, agent = np.random.default_rng(0), bb.Agent(line, seed=0, half_life=half_life)
    xs, ys, decisions = rng.normal(size=(50, 2)), rng.normal(size=50), []
    for x in xs:
        clock.now += 7
        decisions.append(agent.choose(x, available=[1]))
        if len(decisions) == 30:
            for row in rng.permutation(20):
                agent.observe(decisions[row], ys[row])
    agent.observe(decisions[:19:-1], ys[:19:-1])
    weights, at = 0.5 ** (np.arange(49, -1, -1) / (640 if half_life == 640 else 10)), np.array([1.0, 2.0])
    found = agent.predict(at).sel(arm=1)
    np.testing.assert_allclose([found["mean"], found["sd"]], ridge(at, xs, ys, weights))
    np.testing.assert_allclose(np.sort(agent.history.rows.weight), weights)
    if isinstance(half_life, int):
        logged = bb.Agent(line, half_life=half_life)
        for rows in (slice(0, 1), slice(1, 5), slice(5, 50)):
            logged.update(xs[rows], [1] * len(ys[rows]), ys[rows])
        np.testing.assert_allclose(logged.predict(at)["mean"], agent.predict(at)["mean"], atol=1e-12)


@pytest.mark.parametrize("where", ["prior", "lookup"])
def test_a_function_with_an_array_over_its_arms_says_why_it_takes_no_more(where):
    def model(context, arm, n_arms, known=np.array([1.0, 2.0])):  # noqa: B008
        with numpyro.plate("arm", n_arms):
            mean = numpyro.sample("mean", dist.Normal(known if where == "prior" else 0.0, 1.0))
        numpyro.sample("y", dist.Normal(mean[arm] + (jnp.asarray(known)[arm] if where == "lookup" else 0), 1.0))

    agent = bb.Agent(bb.Model(model, ["a", "b"]))
    with pytest.raises(ValueError, match=r"written for 2 arms.*Size its arrays by `n_arms`"):
        agent.add_arm("c")
    assert agent.predict()["mean"].values.tolist() == [1, 2]
