"""UCB, Thompson and ε-greedy on cases with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesbandits as bb

X = [1.0, 0.5]
PLANNERS = [bb.UCB(), bb.Thompson(), bb.EpsilonGreedy(0.3)]


@pytest.fixture(scope="module")
def two_lines():
    def lines(context, arm, n_arms):
        with numpyro.plate("arm", n_arms):
            w = numpyro.sample("w", dist.Normal(0.5 * np.eye(2), np.array([[0.1], [1.0]]) ** 0.5).to_event(1))
        numpyro.sample("y", dist.Normal(w[arm] @ context, 1.0))

    return bb.Model(lines, 2, 2)


def shares(agent, contexts):
    arms = np.asarray(agent.choose_many(contexts).arm)
    return np.array([np.mean(arms == arm) for arm in agent.arms])


def test_ucb_scores(two_lines):
    with jax.enable_x64(True):
        situation = bb.Situation(two_lines.prior(), np.array(X), np.ones(2, bool))
        np.testing.assert_allclose(jax.jit(bb.UCB(1).scores)(situation, None), [0.854, 1.368], atol=5e-4)


def test_thompson_s_propensity_is_exact_between_two_normal_arms(two_lines):
    agent = bb.Agent(two_lines, bb.Thompson(), seed=0)
    assert agent.probabilities([X])[0, 0] == pytest.approx(0.584, abs=5e-4)
    assert shares(agent, np.tile(X, (20_000, 1)))[0] == pytest.approx(0.584, abs=0.012)

    def means(context, arm):
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(jnp.array([0.5, 0.0]), 1.0))[arm], 1.0))

    assert bb.Agent(bb.Model(means, 2), bb.Thompson()).probabilities(1)[0, 0] == pytest.approx(0.638, abs=5e-4)


def test_thompson_makes_one_joint_draw_for_all_arms():
    def by_feature(context, arm, features):
        numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal(0.0, 1.0)) * features[0], 1.0))

    agent = bb.Agent(bb.Model(by_feature, 3, arm_features=[-1, 0, 1]), bb.Thompson(), seed=0)
    found = shares(agent, 10_000)
    assert found[1] == 0 and found[0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("planner", PLANNERS, ids=repr)
def test_a_fresh_agent_spreads_evenly_and_later_follows_its_propensities(planner):
    agent, rows = bb.Agent(bb.models.linear(4, 1, pooled=False), planner, seed=0), np.ones((20_000, 1))
    assert agent.choose([1.0]).propensity == pytest.approx(0.25)
    np.testing.assert_allclose(shares(agent, rows), 0.25, atol=0.016)
    rng = np.random.default_rng(0)
    agent.update(rng.normal(size=(40, 1)), np.arange(40) % 4, rng.normal(size=40))
    expected = agent.allocation(len(rows), [1.0])
    np.testing.assert_allclose(shares(agent, rows), expected, atol=0.025)


def play(agent, reward, rounds):
    rng, arms = np.random.default_rng(0), []
    for context in rng.choice([-1.0, 1.0], (rounds, 1)):
        decision = agent.choose(context)
        agent.observe(decision, reward(decision.arm, context[0], rng.normal()))
        arms.append((decision.arm, context[0]))
    return np.array(arms)


@pytest.mark.parametrize("planner", PLANNERS[:2], ids=repr)
def test_dollars_and_cents_give_the_same_decisions(planner):
    model = bb.models.linear(2, 1, pooled=False)
    dollars, cents = (
        play(bb.Agent(model, planner, seed=1), lambda a, x, z: unit * (100 + 20 * a + 5 * z), 300)  # noqa: B023
        for unit in (1, 100)
    )
    np.testing.assert_array_equal(dollars, cents)
    assert dollars[100:, 0].mean() > 0.98


def test_the_best_arm_flips_with_a_feature():
    played = play(bb.Agent(bb.models.linear(2, 1), seed=0), lambda a, x, z: (2 * a - 1) * x + z, 300)[100:]
    assert np.mean((2 * played[:, 0] - 1) == played[:, 1]) > 0.95


@pytest.mark.parametrize(("cost", "best"), [(7, 12), (0, 8)])
def test_profit_and_revenue_have_different_best_prices(cost, best):
    def demand(context, price):
        base, slope = numpyro.sample("base", dist.Normal(5.0, 2.0)), numpyro.sample("slope", dist.Normal(0.0, 1.0))
        units = jnp.exp(base + slope * price)
        numpyro.deterministic("expected_reward", (price - cost) * units)
        numpyro.sample("y", dist.Poisson(units))

    agent, rng = bb.Agent(bb.Model(demand, [8, 10, 12, 14, 16]), bb.UCB()), np.random.default_rng(0)
    prices = rng.uniform(6, 18, 1000)
    agent.update(None, prices, rng.poisson(200 * np.exp(-0.2 * prices)))
    assert agent.choose().arm == best


@pytest.mark.parametrize(("kind", "value"), [(bb.UCB, -1), (bb.Thompson, np.nan), (bb.EpsilonGreedy, 2)])
def test_a_bad_setting_is_refused(kind, value):
    with pytest.raises(ValueError, match="pass a number"):
        kind(value)


def test_estimated_propensities_give_unbiased_weights(monkeypatch):
    # Few draws among many arms would make the bias of a plain estimate large.
    monkeypatch.setattr("bayesbandits.planners.thompson.PROPENSITY_DRAWS", 32)
    agent = bb.Agent(bb.models.linear(8, 1, noise_sd=1.0, pooled=False), bb.Thompson(scale=0.9), seed=0)
    decisions = agent.choose_many(np.random.default_rng(0).normal(size=(4000, 1)))
    assert np.mean(1 / 8 / decisions.propensity) == pytest.approx(1 - (7 / 8) ** 32, abs=0.04)


@pytest.mark.parametrize("planner", [bb.UCB(), bb.Gittins(horizon=100)])
def test_a_reward_that_peaks_inside_the_interval_counts_at_its_peak(planner):
    def aim(context, target):
        best = numpyro.sample("best", dist.Normal(0.0, 1.0))
        numpyro.deterministic("expected_reward", -((best - target) ** 2))
        numpyro.sample("y", dist.Normal(best, 1.0))

    agent = bb.Agent(bb.Model(aim, [-3.0, 0.3, 3.0]), planner)
    assert agent.probabilities(1).tolist() == [[0, 1, 0]]
    bounds = agent.belief.best_rewards(np.zeros(0), np.zeros(3), np.full(3, 1.5))
    np.testing.assert_allclose(bounds, [-2.25, 0, -2.25], atol=1e-6)


def test_only_a_reward_that_may_peak_pays_for_a_search():
    for model in (
        bb.models.logistic(2, payoff=[1, -2], pooled=False),
        bb.models.linear(2, 1),
        bb.envs.seat_pricing().model,
    ):
        assert model.prior().structure.monotone
