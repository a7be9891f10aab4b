"""The Gittins indices, against published values and against plain recursions."""

import functools

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import bayesbandits as bb
from bayesbandits.planners import beta_index, normal_index
from experiments import exact


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(("case", "known"), exact.BETA_INDICES.items())
def test_beta_indices_match_published_values(case, known):
    discount, a, b = case
    assert bb.Gittins(discount=discount).beta_index(a, b) == pytest.approx(known, abs=6e-5)
    table = beta_index.table_for(np.ones(1), np.ones(1), discount)
    bonus = table.bonus(np.array([a], float), np.array([b], float), 1 / (1 - discount)).item()
    assert scipy.stats.beta.mean(a, b) + bonus * scipy.stats.beta.std(a, b) == pytest.approx(known, abs=5e-4)


def test_normal_indices_match_published_values():
    (discount, pulls), known = np.transpose(list(exact.NORMAL_INDICES)), list(exact.NORMAL_INDICES.values())
    rounds = 1 / (1 - discount)
    np.testing.assert_allclose(normal_index.solve_bonus(pulls, rounds, True) / pulls**0.5, known, atol=3e-4)
    np.testing.assert_allclose(normal_index.bonus(pulls, rounds, True) / pulls**0.5, known, rtol=0.01)


def test_the_normal_index_with_two_rounds_left_solves_its_closed_form():
    moved = 2**2 / np.hypot(2, 3)  # the sd of the next mean
    gap = scipy.optimize.brentq(lambda z: z + z * scipy.stats.norm.cdf(z) + scipy.stats.norm.pdf(z), -3, 0)
    assert bb.Gittins(horizon=2).normal_index(5, sd=2, noise_sd=3) == pytest.approx(5 - gap * moved, abs=1e-4)
    assert bb.Gittins(horizon=1).normal_index(5, sd=2) == 5


def test_the_normal_table_is_close_everywhere():
    rng = np.random.default_rng(0)
    seen, rounds = np.exp(rng.uniform(-4, 8, 30)), np.round(1 + np.exp(rng.uniform(0, 10, 30)))
    solved = normal_index.solve_bonus(seen, rounds, False, steps=150)
    np.testing.assert_allclose(normal_index.bonus(seen, rounds, False), solved, rtol=0.03)


@pytest.mark.parametrize(("a", "b", "horizon"), [(1, 1, 1), (1, 1, 2), (4, 2, 7), (2, 9, 30), (40, 30, 25)])
def test_finite_horizon_beta_indices_match_a_recursion(a, b, horizon):
    def advantage(price):
        @functools.cache
        def pull(a, b, left):
            mean = a / (a + b)
            later = [max(pull(*counts, left - 1), 0) for counts in [(a + 1, b), (a, b + 1)]] if left > 1 else [0, 0]
            return mean - price + mean * later[0] + (1 - mean) * later[1]

        return pull(a, b, horizon)

    index, law = scipy.optimize.brentq(advantage, 0, 1), scipy.stats.beta(a, b)
    assert bb.Gittins(horizon=horizon).beta_index(a, b) == pytest.approx(index, abs=1e-6)
    bonus = beta_index.table_for(np.ones(1), np.ones(1), None).bonus(
        np.array([a], float), np.array([b], float), horizon
    )
    assert law.mean() + law.std() * bonus.item() == pytest.approx(index, abs=1.5e-3)


def test_the_finite_horizon_index_reaches_83_5_on_ten_arms():
    env = bb.envs.from_model(bb.models.bernoulli(exact.ARMS))
    result = bb.simulate(env, None, bb.Gittins(horizon=exact.ROUNDS), exact.ROUNDS, runs=5000, seed=1)
    assert exact.ORACLE_TOTAL - result.regret[..., -1].mean() >= 83.5


def test_gittins_gives_up_a_normal_arm_at_its_index():
    """Arm 1 is all but known, and arm 0 has mean 0 after one pull, so its index is 0.9956."""
    model = bb.models.linear(2, noise_sd=1.0, prior_sd=1.0)
    for price, arm in [(0.98, 0), (1.01, 1)]:
        agent = bb.Agent(model, bb.Gittins(discount=0.95))
        agent.update(None, np.ones(4000, int), np.full(4000, price))
        assert agent.choose().arm == arm


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": 0}, "whole number from 1"),
        ({"horizon": 2.5}, "whole number from 1"),
        ({"discount": 1}, "below 1"),
        ({"discount": float("nan")}, "from 0 to 1"),
        ({"horizon": 5, "discount": 0.9}, "both"),
    ],
)
@pytest.mark.parametrize("planner", [bb.Gittins, bb.Lookahead, bb.ValueIteration])
def test_bad_horizons_are_refused(planner, settings, message):
    with pytest.raises(ValueError, match=message):
        planner(**settings)
