"""The paper's baselines learn what their definitions say."""

import types

import jax
import numpy as np
import pytest

import bayesbandits as bb
from experiments import baselines

BELIEF = types.SimpleNamespace(n_arms=2)
BOTH = np.ones(2, bool)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def taught(planner, contexts, arms, outcomes):
    """The planner's situation in a context, after these rows."""

    def observe(state, row):
        return planner.observe(bb.Situation(BELIEF, row[0], BOTH, None, state), *row[1:]), None

    state = jax.lax.scan(observe, planner.start(np.zeros(contexts.shape[1]), BELIEF), (contexts, arms, outcomes))[0]
    return lambda context: bb.Situation(BELIEF, np.array(context), BOTH, None, state)


def test_linucb_is_ridge_regression_on_revenue():
    rng, planner = np.random.default_rng(0), baselines.LinUCB(payoff=(1.0, 3.0), alpha=2.0)
    contexts, arms, outcomes = rng.normal(size=(30, 2)), rng.integers(2, size=30), rng.normal(size=30)
    design, asked = np.hstack([contexts, np.eye(2)[arms]]), np.hstack([np.ones((2, 2)), np.eye(2)])
    inverse = np.linalg.inv(np.eye(4) + design.T @ design)
    bound = asked @ inverse @ design.T @ (outcomes * (1 + 2 * arms)) + 2 * np.diag(asked @ inverse @ asked.T) ** 0.5
    np.testing.assert_allclose(planner.scores(taught(planner, contexts, arms, outcomes)([1.0, 1.0]), None), bound)


def test_tree_ucb_finds_a_step():
    rng, planner = np.random.default_rng(0), baselines.TreeUCB(capacity=200, depth=1, alpha=0.0)
    contexts, arms = rng.uniform(-1, 1, (200, 2)), rng.integers(2, size=200)
    situation = taught(planner, contexts, arms, 1.0 * ((contexts[:, 1] > 0) == arms))
    np.testing.assert_allclose(planner.scores(situation([0.0, 0.8]), None), [0, 1], atol=0.1)
    np.testing.assert_allclose(planner.scores(situation([0.0, -0.8]), None), [1, 0], atol=0.1)


def test_epsilon_greedy_keeps_contexts_apart():
    planner = baselines.ContextualEpsilonGreedy()
    situation = taught(planner, np.array([[0.0], [1.0]]), np.array([1, 0]), np.ones(2))
    np.testing.assert_allclose(planner.probabilities(situation([0.0]), None), [0.05, 0.95])
    np.testing.assert_allclose(planner.probabilities(situation([1.0]), None), [0.95, 0.05])
