import functools

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats

import bayesbandits as bb
from bayesbandits.data.records import Request
from bayesbandits.planners.value_iteration.grid import Grid
from experiments import exact

KERNEL = [[0.9, 0.1], [0.4, 0.6]]


def paid_by_context(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Beta(0.5, 2.0))
    numpyro.deterministic("expected_reward", rate[arm] * (1 + context[0] * arm))
    numpyro.sample("y", dist.Bernoulli(rate[arm]))


@pytest.fixture(scope="module")
def contextual_coins():
    return bb.Model(paid_by_context, arms=["a", "b", "c"], context=1)


@functools.cache
def enumerated(counts, context, left):
    """Each arm's Q on `contextual_coins`, by walking the whole tree."""

    def value(arm, won):
        after = tuple((a + won, b + 1 - won) if each == arm else (a, b) for each, (a, b) in enumerate(counts))
        return sum(chance * max(enumerated(after, c, left - 1)) for c, chance in enumerate(KERNEL[context]))

    means = [a / (a + b) for a, b in counts]
    later = [p * value(arm, 1) + (1 - p) * value(arm, 0) if left > 1 else 0 for arm, p in enumerate(means)]
    return [p * (1 + context * arm) + later[arm] for arm, p in enumerate(means)]


@pytest.mark.parametrize(("horizon", "known"), [(1, 0.5), *exact.OPTIMAL_TOTALS.items()])
def test_bayes_optimal_totals_of_two_uniform_arms(two_coins, horizon, known):
    solution = bb.ValueIteration(horizon=horizon).solution(two_coins)
    assert solution.start_value.item() == pytest.approx(known, abs=1e-7)
    assert solution.residual == 0 and solution.converged


def test_an_agent_follows_the_enumerated_optimum_and_plays_on_past_its_horizon(contextual_coins):
    planner, rng, start = bb.ValueIteration([0, 1], KERNEL, horizon=6), np.random.default_rng(0), ((0.5, 2.0),) * 3
    optimum = [max(enumerated(start, context, 6)) for context in (0, 1)]
    np.testing.assert_allclose(planner.solution(contextual_coins).start_value, optimum)
    for seed in range(12):
        agent, counts = bb.Agent(contextual_coins, planner, seed=seed), np.array(start)
        for left in range(6, 0, -1):
            context, won = int(rng.integers(2)), int(rng.integers(2))
            worth = np.array(enumerated(tuple(map(tuple, counts)), context, left))
            decision = agent.choose([context])
            arm = "abc".index(decision.arm)
            assert worth[arm] == pytest.approx(worth.max())
            assert decision.propensity == pytest.approx(1 / np.isclose(worth, worth.max(), 1e-12).sum())
            agent.observe(decision, won)
            counts[arm, 1 - won] += 1
    played = []
    for _ in range(100):
        played.append(decision := agent.choose([0]))
        agent.observe(decision, decision.arm == "b")
    assert [decision.arm for decision in played[-50:]] == ["b"] * 50


def test_the_discounted_lattice_plays_the_highest_gittins_index(two_coins):
    solution = bb.ValueIteration(discount=0.7).solution(two_coins).isel(state=slice(126), context=0)
    index = functools.cache(bb.Gittins(discount=0.7).beta_index)
    for won, lost, arm in zip(solution.successes.values, solution.failures.values, solution.policy.values, strict=True):
        indices = [index(1 + a, 1 + b) for a, b in zip(won.tolist(), lost.tolist(), strict=True)]
        assert indices[arm] >= max(indices) - 1e-6
    assert 0 < solution.residual < 1e-4


def test_planning_starts_from_the_belief_held_and_is_shared_among_agents(two_coins):
    agents = [bb.Agent(two_coins, bb.ValueIteration(horizon=3), seed=seed) for seed in range(2)]
    assert np.shares_memory(*(agent.planning().value.values for agent in agents))
    agents[0].update(None, [0] * 8, [1] * 8)
    agents[0].planner = bb.ValueIteration(horizon=1)
    assert agents[0].planning().start_value.item() == pytest.approx(0.9)


def test_a_learned_kernel_reaches_arviz(contextual_coins):
    agent = bb.Agent(contextual_coins, bb.ValueIteration([0, 1], horizon=3))
    agent.choose([0])
    agent.choose_many([[0], [0], [1], [1], [0], [0]])
    np.testing.assert_array_equal(agent.planning().transition_counts, [[4, 2], [2, 2]])
    data = agent.to_arviz()
    np.testing.assert_allclose(
        data.posterior["transition"].mean(("chain", "draw")), [[2 / 3, 1 / 3], [0.5, 0.5]], atol=0.03
    )
    assert len(az.summary(data, var_names="transition", kind="stats")) == 4
    with pytest.raises(ValueError, match=r"not among the contexts that ValueIteration lists \(0; 1\)"):
        agent.choose([0.5])
    with pytest.raises(ValueError, match="not among the contexts"):
        agent.choose_many([[0], [2]])
    assert agent.planning().transition_counts.sum() == 10


def test_the_ladder_matches_quadrature_on_two_normal_arms():
    """With two rounds left the total is E max(m', 0), where m' is normal with sd 1 / √2."""
    solution = bb.ValueIteration(horizon=2).solution(bb.models.linear(2, noise_sd=1.0, prior_sd=1.0))
    assert solution.start_value.item() == pytest.approx(scipy.stats.norm.pdf(0) / 2**0.5, rel=0.08)
    last = solution.sel(round=2).squeeze()
    np.testing.assert_allclose(last.value - last.value.min(), np.abs(last.gap_0), atol=1e-6)
    assert len(bb.plot.policy_map(solution).axes) == 1
    plt.close("all")


def test_a_table_of_contexts_is_encoded_as_the_model_does_and_units_do_not_matter():
    days = pd.DataFrame({"day": ["weekday", "weekend"]})
    model, played = bb.models.linear(["old", "new"], context=days), []
    for unit in (1, 100):
        agent, rng = (
            bb.Agent(model, bb.ValueIteration(days, KERNEL, horizon=60, points=41), seed=0),
            np.random.default_rng(0),
        )
        for day in ["weekday", "weekend"] * 40:
            decision = agent.choose({"day": day})
            agent.observe(decision, unit * (rng.normal(100, 5) + 20 * ((decision.arm == "new") == (day == "weekend"))))
        played.append(list(agent.decisions().arm))
    assert played[0] == played[1] and played[0][40:] == ["old", "new"] * 20
    with pytest.raises(ValueError, match="day=weekday; day=weekend"):
        agent.choose({"day": "holiday"})


def test_the_papers_table_matches_a_direct_implementation(pricing):
    from bayesbandits.envs.pricing import PRICES, PRIOR_MEAN, PRIOR_SD

    axis, counts = np.linspace(-1.5, 1.5, 5), np.arange(13)
    means = np.stack(np.meshgrid(*[axis] * 4, indexing="ij"), -1).reshape(-1, 4)
    values = np.zeros((625, 2))
    for _ in range(4):
        worth = np.zeros((625, 2, 4))
        for context, arm in np.ndindex(2, 4):
            features = np.array([1, PRICES[arm], context, context * PRICES[arm]])
            rate, loadings = np.exp((PRIOR_MEAN + PRIOR_SD * means) @ features)[:, None], features * PRIOR_SD
            chances = np.where(counts < 12, scipy.stats.poisson.pmf(counts, rate), scipy.stats.poisson.sf(11, rate))
            moved = means[:, None] + ((counts - rate) / (1 + rate * (loadings @ loadings)))[..., None] * loadings
            cells = np.abs(moved[..., None] - axis).argmin(-1) @ [125, 25, 5, 1]
            later = np.sum(chances * (values @ pricing.transition[context])[cells], -1)
            worth[:, context, arm] = PRICES[arm] * rate[:, 0] + 0.99 * later
        values = worth.max(-1)
    solution = bb.ValueIteration.paper(pricing.contexts, pricing.transition, sweeps=4).solution(pricing.model)
    np.testing.assert_allclose(solution.value.values.reshape(625, 2), values, rtol=1e-6)
    np.testing.assert_array_equal(solution.policy.values.reshape(625, 2), np.array(PRICES)[worth.argmax(-1)])
    assert solution.sweeps == 4 and not solution.converged
    assert len(bb.plot.policy_map(solution, mean_0=0.0).axes) == 2
    plt.close("all")


@pytest.mark.parametrize("dimensions", [1, 3])
def test_a_grid_reads_linear_functions_exactly_inside_and_out(dimensions):
    rng = np.random.default_rng(dimensions)
    grid = Grid.around(rng.normal(size=dimensions), np.full(dimensions, 3.0), np.full(dimensions, 0.4), 7, True)
    slopes, at = rng.normal(size=(dimensions, 2)), rng.normal(0, 4, (50, dimensions))
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(grid.read)(grid.cells @ slopes, at), at @ slopes, atol=1e-9)


def test_the_lattice_map_shows_the_better_arm(two_coins):
    figure = bb.plot.policy_map(bb.ValueIteration(horizon=10).solution(two_coins), round=7)
    best = figure.axes[0].collections[0].get_array()
    np.testing.assert_array_equal(best, np.tril(np.ones((4, 4)), -1))
    plt.close(figure)


def test_problems_too_large_for_a_table_are_refused_with_their_size():
    with pytest.raises(ValueError, match=r"100 pulls of 10 arms: about 10\^22 states .* use bb.Gittins"):
        bb.ValueIteration(horizon=100).solution(bb.models.bernoulli(10))
    with pytest.raises(ValueError, match=r"in each of 7 directions.* states and .* MiB.* use bb.Lookahead"):
        bb.Agent(bb.models.linear(8, noise_sd=1.0, pooled=False), bb.ValueIteration(horizon=100))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"contexts": [0, 1], "transition": [[0.5, 0.4], [0, 1]]}, "row 0 .* sums to 0.9"),
        ({"contexts": [0, 1], "transition": [[1, 0], [1.5, -0.5]]}, "row 1 .* negative"),
        ({"contexts": [0, 1, 2], "transition": KERNEL}, "contexts lists 3"),
        ({"transition": KERNEL}, "pass contexts"),
        ({"contexts": [0, 0]}, "each context once"),
        ({"contexts": []}, "list from 1"),
        ({"contexts": [np.nan]}, "not a vector"),
        ({"contexts": [[0, 1]]}, "do not fit the model"),
        ({}, "pass every context"),
        ({"covariance": "fixed"}, "needs a discount"),
        ({"max_count": 12}, "covariance='fixed'"),
        ({"points": 1}, "from 2"),
    ],
)
def test_bad_settings_name_their_fix(pricing, settings, message):
    with pytest.raises(ValueError, match=message):
        bb.Agent(pricing.model, bb.ValueIteration(**settings))


def test_the_lattice_stays_exact_after_an_arm_is_added():
    agent = bb.Agent(bb.models.bernoulli(["a", "b"]), bb.ValueIteration(horizon=9), seed=0)
    for outcome in (1, 0, 1):
        agent.observe(agent.choose(), outcome)
    agent.add_arm("c")

    @functools.cache
    def worth(counts, arm, left):
        """Of pulling this arm and then playing on at best, by brute force."""
        chance, total = counts[arm][0] / sum(counts[arm]), 0.0
        for won, odds in ((1, chance), (0, 1 - chance)):
            after = tuple((a + won, b + 1 - won) if at == arm else (a, b) for at, (a, b) in enumerate(counts))
            total += odds * (won + (left > 1 and max(worth(after, each, left - 1) for each in range(3))))
        return total

    for left, outcome in zip(range(6, 0, -1), (0, 1, 0, 0, 1, 1), strict=True):
        counts = tuple(zip(*(part.tolist() for part in agent.belief.beta_counts()), strict=True))
        live = agent._access.state.learner.live
        with jax.enable_x64(True):
            values = live.planner.scores(live.situation(Request(np.zeros(0), np.ones(3, bool))), None)
        np.testing.assert_allclose(values, [worth(counts, arm, left) for arm in range(3)])
        agent.observe(agent.choose(), outcome)
