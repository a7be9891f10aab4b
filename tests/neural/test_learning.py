"""What the default network learns, whatever the units, the order of the rows or their number."""

import jax
import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits import step
from bayesbandits.numerics import make_key

ROWS = 1024
MODEL = bb.models.neural(2, 2, replay=ROWS)
PROBES = np.random.default_rng(9).uniform(-1.5, 1.5, size=(40, 2))


def truth(x):
    return np.stack([x[..., 0] ** 2, 1 + x[..., 0] * x[..., 1]], -1)


def logged(seed, truth=truth, noise=0.1):
    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=(ROWS, 2)), rng.integers(2, size=ROWS)
    return MODEL.rows(x, arm, truth(x)[np.arange(ROWS), arm] + noise * rng.normal(size=ROWS))


def learn(belief, rows):
    return belief.inference.learn(belief, rows)


def moments(belief, probes=PROBES):
    scores = [belief.scores(x) for x in probes]
    return np.array([each.mean for each in scores]), np.array([each.sd for each in scores])


def error(belief, truth=truth):
    return np.sqrt(np.mean((moments(belief)[0] - truth(PROBES)) ** 2))


@pytest.fixture(scope="module")
def trained():
    return learn(MODEL.prior(), logged(0))


def test_it_learns_a_curve_and_an_interaction(trained):
    assert error(trained) < 0.08


@pytest.mark.parametrize(("unit", "origin"), [(100.0, 0.0), (1e-9, 0.0), (1e8, 3e12)])
def test_units_change_nothing(trained, unit, origin):
    rows, scales, shifts = logged(0), np.array([unit, 1 / unit]), np.array([origin, 0])
    other = learn(
        MODEL.prior(), rows._replace(context=rows.context * scales + shifts, outcomes=rows.outcomes * unit + origin)
    )
    (mean, sd), (their_mean, their_sd) = moments(trained), moments(other, PROBES * scales + shifts)
    # Training amplifies rounding, but the two stay far closer to each other than to the truth.
    assert np.sqrt(np.mean(((their_mean - origin) / unit - mean) ** 2)) < 0.025
    assert np.median(their_sd / unit / sd) == pytest.approx(1, abs=0.15)


def test_a_log_sorted_by_arm_is_learned_too():
    rows = logged(0)
    assert error(learn(MODEL.prior(), rows.take(np.argsort(rows.arm, kind="stable")))) < 0.15


def test_a_batch_equals_its_rows_one_by_one_and_padding_is_ignored():
    rows, single = logged(1).take(slice(20)), MODEL.prior()
    for index in range(20):
        single = single.inference.update(single, rows.take(index))
    np.testing.assert_allclose(moments(learn(MODEL.prior(), rows.padded(ROWS))), moments(single), atol=1e-4)


def test_work_and_memory_stop_growing_once_the_replay_is_full(trained):
    beliefs = [trained]
    for seed in range(1, 4):
        beliefs.append(learn(beliefs[-1], logged(seed)))
    steps = np.diff([int(belief.learner.adam.count) for belief in beliefs])
    assert np.ptp(steps) < 0.05 * steps.mean()
    assert jax.tree.map(np.shape, beliefs[-1].replay).table == MODEL.prior().replay.table.shape
    assert error(beliefs[-1]) < 0.08


def test_it_wakes_up_after_a_long_stretch_of_pure_noise():
    belief = MODEL.prior()
    for seed in range(3):
        belief = learn(belief, logged(seed, lambda x: 0 * x, noise=1.0))
    assert error(belief, lambda x: 0 * x) < 0.15
    for seed in range(3, 6):
        belief = learn(belief, logged(seed))
    assert error(belief) < 0.15


def test_forgetting_widens_the_belief_and_lets_it_change_its_mind(trained):
    def flipped(x):
        return truth(x)[..., ::-1]

    forgotten, few = trained.inference.forget(trained, 1e-3), logged(4, flipped).take(slice(300)).padded(ROWS)
    assert (moments(forgotten)[1] > 2 * moments(trained)[1]).all()
    assert error(learn(forgotten, few), flipped) < 0.25 < error(learn(trained, few), flipped)


def test_a_reset_arm_is_uncertain_and_the_other_is_untouched(trained):
    reset = trained.inference.reset_arms(trained, np.array([False, True]))
    (mean, sd), (after, after_sd) = moments(trained), moments(reset)
    np.testing.assert_array_equal([after[:, 0], after_sd[:, 0]], [mean[:, 0], sd[:, 0]])
    assert (after_sd[:, 1] > 10 * sd[:, 1]).all()


def test_forecasts_were_made_before_their_rows(trained):
    rows, forecast = trained.forecasts()
    np.testing.assert_array_equal(rows.outcome, logged(0).outcome[ROWS // 2 :])
    before = learn(MODEL.prior(), logged(0).take(slice(ROWS - 1)).padded(ROWS)).predict(rows.context[-1])[1]
    np.testing.assert_allclose(np.array(forecast)[:, -1], np.array(before)[:, rows.arm[-1]], rtol=1e-4)


@pytest.mark.parametrize(
    "planner", [bb.EpsilonGreedy(0.01), bb.InformationDirected(), bb.Lookahead(horizon=50), bb.Gittins(discount=0.9)]
)
def test_other_planners_choose_the_clear_winner(trained, planner):
    with jax.enable_x64(True):
        plan = step.plan_for(planner, trained, 2)
        situation = bb.Situation(trained, np.zeros(2), np.ones(2, bool), plan, planner.start(plan, trained))
        assert jax.jit(step.act, static_argnums=0)(planner, situation, make_key(0))[0].arm == 1


def test_iris_is_played_with_few_mistakes():
    env = bb.envs.iris()
    result = bb.simulate(env, bb.models.neural(env.arms, env.schema, "binary"), bb.Thompson(), rounds=2000, runs=3)
    assert result.regret[..., -1].mean() < 60
