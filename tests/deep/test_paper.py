"""The paper's configuration."""

import itertools

import jax
import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits import step
from bayesbandits.numerics import in_float64, make_key

PLANNER = bb.DeepValueIteration.paper(warm_up=20)


@in_float64
def test_its_values_are_the_backup_through_the_whole_network():
    """Against V evaluated afresh, in NumPy, on every successor's counts."""
    counts, context = np.array([[3.0, 9], [7, 2], [1, 1]]), np.array([0.5, -1.0])
    belief = bb.models.logistic(3, 2, pooled=False).prior()
    plan = step.plan_for(PLANNER, belief, 2)
    networks = PLANNER._form(3, 2).modules(plan.base, plan.correction, 2)

    def dense(perceptron, values):
        for index, (kernel, bias) in enumerate(zip(perceptron.kernels, perceptron.offsets, strict=True)):
            values = (np.maximum(values, 0) if index else values) @ kernel[...] + bias[...]
        return values

    def value(counts):
        base = dense(networks.base.head, dense(networks.base.embed, counts).mean(0))
        # Until it has seen contexts to standardise by, the stream reads zeros, as it did offline.
        return dense(networks.correction.fusion, np.append(base, dense(networks.correction.context, np.zeros(2))))[0]

    expected = counts[:, 0] / counts.sum(1)
    for arm, side in itertools.product(range(3), range(2)):
        following = counts.copy()
        following[arm, side] += 1
        expected[arm] += 0.98 * counts[arm, side] / counts[arm].sum() * value(following)
    state = PLANNER.start(plan, belief)._replace(tally=counts, counts=np.array([60, 0, 32]))
    situation = bb.Situation(belief, context, np.ones(3, bool), plan, state)
    np.testing.assert_allclose(jax.jit(PLANNER.scores)(situation, make_key(0)), expected, rtol=1e-5)


def test_it_warms_up_at_random_and_then_learns_the_value_of_its_play():
    agent, random = bb.Agent(bb.models.logistic(3, 2, pooled=False), PLANNER, seed=0), np.random.default_rng(0)
    for _ in range(1000):
        decision = agent.choose(random.normal(size=2))
        agent.observe(decision, int(random.random() < (0.2, 0.8, 0.4)[decision.arm]))
    log, curves = agent.decisions(), agent.planning()
    np.testing.assert_allclose(log.propensity[:60], 1 / 3)
    assert (log.arm[60:] == 1).mean() > 0.9
    assert curves.online_loss[-1] < curves.online_loss[0]


def test_it_refuses_outcomes_that_are_not_binary():
    with pytest.raises(ValueError, match=r"outcome of 0 or 1.*form='per_arm'"):
        bb.Agent(bb.envs.seat_pricing().model, PLANNER)
