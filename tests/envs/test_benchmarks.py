"""The environments against the figures and the laws that define them."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.special
import scipy.stats

import bayesbandits as bb
from bayesbandits.envs import noise
from experiments.peers_ours import drawn_traffic


def test_seat_pricing_has_the_papers_revenues_and_kernel():
    sampled = drawn_traffic(bb.envs.seat_pricing(), 500, 40, seed=0)
    business = sampled["contexts"][..., 0] == 1
    np.testing.assert_allclose(sampled["rewards"][~business] - [709, 729, 702, 650], 0, atol=0.5)
    np.testing.assert_allclose(sampled["rewards"][business] - [1413, 1740, 2007, 2224], 0, atol=0.5)
    before, after = business[:, :-1], business[:, 1:]
    assert after[~before].mean() == pytest.approx(0.08, abs=0.01)
    assert after[before].mean() == pytest.approx(0.94, abs=0.01)
    seats = sampled["outcomes"][business][:, 3]
    assert (seats.mean(), seats.var()) == pytest.approx((2224 / 120, 2224 / 120), rel=0.04)


def test_random_seat_pricing_spreads_the_truth_as_stated():
    sampled = drawn_traffic(bb.envs.seat_pricing("random"), 1, 4000, seed=0)
    leisure = sampled["contexts"][:, 0, 0] == 0
    prices = np.array([60, 80, 100, 120])
    slope, base = np.polyfit(prices, np.log(sampled["rewards"][leisure, 0] / prices).T, 1)
    assert (slope.mean(), slope.std(), base.std()) == pytest.approx((-0.013, 0.004, 0.3), rel=0.06)


def test_logistic_has_the_papers_instance():
    sampled = drawn_traffic(bb.envs.logistic(), 4000, 1, seed=0)
    design = np.c_[np.ones(4000), sampled["contexts"][0]]
    fit = np.linalg.lstsq(design, scipy.special.logit(sampled["rewards"][0]), rcond=None)[0]
    assert fit[0].argmax() == 10
    np.testing.assert_allclose(fit[0, [0, 10]], [-0.4634, 1.4656], atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(fit[1:], axis=0), 0.4)
    np.testing.assert_allclose(sampled["outcomes"][0].mean(0), sampled["rewards"][0].mean(0), atol=0.03)


def test_only_a_slope_per_arm_makes_the_best_arm_depend_on_the_context():
    shared, own = (
        drawn_traffic(bb.envs.logistic("random", same), 200, 8, 0)["rewards"].argmax(-1) for same in (True, False)
    )
    assert (shared == shared[:, :1]).all() and len(set(shared[:, 0])) > 3
    assert (own != own[:, :1]).any()


def test_unit_ball_contexts_are_uniform_and_the_quadratic_reward_is_the_square():
    linear, quadratic = (drawn_traffic(bb.envs.unit_ball(reward), 500, 2, seed=0) for reward in ("linear", "quadratic"))
    assert linear["contexts"].shape == (2, 500, 4, 20)
    volume_inside = np.linalg.norm(linear["contexts"], axis=-1).ravel() ** 20
    assert scipy.stats.kstest(volume_inside, "uniform").pvalue > 0.001
    np.testing.assert_allclose(quadratic["rewards"], linear["rewards"] ** 2)
    assert (linear["outcomes"] - linear["rewards"]).std() == pytest.approx(0.1, rel=0.08)


def test_poisson_quantiles_match_scipy():
    stream = np.random.default_rng(0)
    rate, level = 10 ** stream.uniform(-4, 8, 20_000), stream.random(20_000)
    with jax.enable_x64(True):
        error = np.asarray(jax.jit(jax.vmap(noise.poisson_quantile))(level, rate)) - scipy.stats.poisson.ppf(
            level, rate
        )
    assert not error[rate <= 200].any()
    assert np.abs(error).max() <= 1 and np.mean(error[rate > 200] != 0) < 0.001


def test_classification_shows_each_row_once_in_a_runs_own_order_before_repeating():
    labels = np.array(list("cab") * 10)
    env = bb.envs.classification(np.arange(30.0)[:, None], labels)
    sampled = drawn_traffic(env, 90, 2, seed=0)
    rows = sampled["contexts"][..., 0].astype(int)
    assert env.arms.labels == ("a", "b", "c")
    assert (np.sort(rows[:, :30]) == np.arange(30)).all() and (rows[0] != rows[1]).any()
    assert len(set(rows[0, 30:])) > 15
    np.testing.assert_array_equal(sampled["rewards"], labels[rows][..., None] == np.array(["a", "b", "c"]))
    np.testing.assert_array_equal(sampled["outcomes"], sampled["rewards"])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, dict])
def test_classification_takes_any_table(frame):
    env = bb.envs.classification(frame({"size": [1.0, 2.0, 4.0], "kind": ["x", "y", "x"]}), [True, False, True])
    np.testing.assert_array_equal(env.features, [[1, 0], [2, 1], [4, 0]])
    assert env.arms.labels == (0, 1)


def test_iris_is_scikit_learns_copy():
    original, env = pytest.importorskip("sklearn.datasets").load_iris(), bb.envs.iris()
    np.testing.assert_array_equal(env.features, original.data)
    np.testing.assert_array_equal(np.array(env.arms.labels)[env.classes], original.target_names[original.target])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bb.envs.seat_pricing("papers"), "pass 'paper' or 'random'"),
        (lambda: bb.envs.unit_ball("cubic"), "pass 'linear' or 'quadratic'"),
        (lambda: bb.envs.unit_ball(context=0), "context is 0"),
        (lambda: bb.envs.logistic(arms=2.5), "arms is 2.5"),
        (lambda: bb.envs.classification(np.zeros((3, 2)), [0, 1]), "3 rows but labels of shape"),
        (lambda: bb.envs.classification(np.zeros(3), [0, 1, 0]), "rows by columns"),
        (lambda: bb.envs.classification(np.zeros((2, 1)), ["a", None]), "row 1 has no label"),
        (lambda: bb.envs.classification(np.zeros((2, 1)), [1, 1]), "at least two classes"),
        (lambda: bb.envs.classification([[0.0], [np.nan]], [0, 1]), "row 1, column 0"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
