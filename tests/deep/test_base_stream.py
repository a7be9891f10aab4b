"""The pre-trained base stream against answers found without a network."""

import jax
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from bayesbandits.numerics import in_float64
from bayesbandits.planners.deep import one_armed, training
from bayesbandits.planners.deep.per_arm import PerArmForm
from bayesbandits.planners.deep.planner import DeepValueIteration

DEFAULT = DeepValueIteration()


@in_float64
def learned_bonus(seen, rounds, discounted=False):
    form = PerArmForm(DEFAULT.embedding, DEFAULT.hidden, DEFAULT.fusion, discounted)
    schedule = training.Schedule(DEFAULT.pretrain_steps, DEFAULT.batch, DEFAULT.learning_rate, DEFAULT.seed)
    weights = training.pretrain(form, schedule, False).weights
    bonus = jax.jit(lambda *state: one_armed.bonus(form.modules(weights, weights[:0], 0).base, *state))
    return np.asarray(bonus(np.asarray(seen, float), np.asarray(rounds, float)))


def exact_bonus(seen, rounds):
    """Backward induction on a fine grid of means, for an arm with sd 1 against a price of 0."""
    mean, spacing = np.linspace(-6, 6, 2401, retstep=True)
    value = np.zeros_like(mean)
    for pulls in seen + np.arange(rounds)[::-1]:
        pull = mean + gaussian_filter1d(value, np.sqrt(seen / pulls / (pulls + 1)) / spacing, mode="nearest")
        value = np.maximum(pull, 0)
    return -np.interp(0, pull, mean)


def test_the_bonus_is_the_finite_horizon_index():
    states = [(seen, rounds) for seen in (0.2, 1, 4, 30, 300) for rounds in (2, 10, 60, 1000)]
    expected = [exact_bonus(*state) for state in states]
    np.testing.assert_allclose(learned_bonus(*np.transpose(states)), expected, atol=0.08)


def test_the_discounted_bonus_is_the_gittins_index():
    seen = np.array([1, 5, 20, 1, 5, 20])
    index = learned_bonus(seen, np.repeat([20, 100], 3), discounted=True) / np.sqrt(seen)
    np.testing.assert_allclose(index, [0.9956, 0.3281, 0.1058, 1.5758, 0.5747, 0.2094], rtol=0.06)


def test_the_bonus_is_sensible_far_outside_the_training_range():
    seen, rounds = np.meshgrid(np.logspace(-6, 12, 19), [1, 2, 10, 1e3, 1e5, 1e8, 1e15])
    bonus = learned_bonus(seen, rounds)
    assert ((bonus >= 0) & (bonus < 7)).all()
    assert bonus[0].max() < 0.01, "nothing learned in the last round can be used"
    assert np.diff(bonus, axis=0).min() > -0.05, "more rounds make information worth more"


@pytest.mark.parametrize("rate", [30.0, 1e30])
def test_pretraining_that_diverges_is_an_error(rate):
    with pytest.raises(ValueError, match=r"diverged.*lower learning_rate"):
        training.pretrain(PerArmForm(2, 2, 2, False), training.Schedule(100, 8, rate, 0), False)
