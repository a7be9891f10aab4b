"""The conjugate beliefs against dense closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats

import bayesbandits as bb
from bayesbandits.numerics import make_key, standard_gamma


def in_one_batch(model, rows):
    return model.history().learn(model.prior(), rows)


def one_by_one(model, rows):
    with jax.enable_x64(True):
        return jax.lax.scan(lambda belief, row: (belief.inference.update(belief, row), None), model.prior(), rows)[0]


def mixed(context, arm, n_arms):
    common = numpyro.sample("common", dist.Normal(jnp.array([0.5, -1.0]), 2.0))
    with numpyro.plate("arm", n_arms):
        level = numpyro.sample("level", dist.Normal(common[0], 1.5))
        own = numpyro.sample("own", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(3 + level[arm] + own[arm] @ context + common[1] * context[0], 0.5))


@pytest.fixture(scope="module")
def mixed_case():
    """The model, rows, and the dense posterior over (common, level, own)."""
    rng, model = np.random.default_rng(0), bb.Model(mixed, 3, 2)
    x, arm, y = rng.normal(size=(60, 2)), rng.integers(3, size=60), rng.normal(size=60)

    def design(x, arm):
        hot = np.eye(3)[arm]
        return np.r_[0, x[0], hot, np.kron(hot, x)]

    root = np.diag(np.r_[2, 2, [1.5] * 3, [1] * 6])
    root[2:5, 0] = 2
    mean, precision = np.r_[0.5, -1, [0.5] * 3, [0] * 6], np.linalg.inv(root @ root.T)
    features = np.array(list(map(design, x, arm, strict=True)))
    covariance = np.linalg.inv(precision + features.T @ features / 0.25)
    mean = covariance @ (precision @ mean + features.T @ (y - 3) / 0.25)
    at = np.array([design(x[0], arm) for arm in range(3)])
    return model, model.rows(x, arm, y), x[0], 3 + at @ mean, at @ covariance @ at.T


@pytest.mark.parametrize("learn", [in_one_batch, one_by_one])
def test_shared_and_per_arm_parameters_match_the_dense_posterior(mixed_case, learn):
    model, rows, context, mean, covariance = mixed_case
    assert "conjugate" in model.method and model.prior().structure.own == 3
    with jax.enable_x64(True):
        scores = jax.jit(lambda belief: belief.scores(context))(learn(model, rows))
        np.testing.assert_allclose(scores.mean, mean, atol=1e-9)
        np.testing.assert_allclose(scores.covariance, covariance, atol=1e-9)


def test_draws_and_successors_have_the_posterior_s_moments(mixed_case):
    model, rows, context, mean, covariance = mixed_case
    belief = in_one_batch(model, rows)
    with jax.enable_x64(True):
        draws = jax.jit(jax.vmap(lambda key: belief.draw(key, context)))(jax.random.split(make_key(0), 40_000))
        following, weights = jax.jit(lambda: belief.successors(context, 1))()
        means, sds = map(np.asarray, jax.jit(jax.vmap(lambda each: each.moments(context)))(following))
    np.testing.assert_allclose(np.asarray(draws).mean(0), mean, atol=0.005)
    np.testing.assert_allclose(np.cov(np.asarray(draws).T), covariance, atol=0.001)
    weights = np.asarray(weights)
    np.testing.assert_allclose(weights @ means, mean, atol=1e-9)
    np.testing.assert_allclose(weights @ (sds**2 + (means - mean) ** 2), np.diag(covariance), atol=1e-9)
    np.testing.assert_allclose(sds[0, 1] ** -2, 1 / covariance[1, 1] + 4)


def test_forgetting_is_learning_with_smaller_weights(mixed_case):
    model, rows, context, *_ = mixed_case
    belief = in_one_batch(model, rows)
    faded = belief.inference.forget(belief, 0.3).predict(context)
    np.testing.assert_allclose(faded, in_one_batch(model, rows._replace(weight=0.3 * rows.weight)).predict(context))
    np.testing.assert_allclose(belief.inference.forget(belief, 0.0).predict(context), model.prior().predict(context))


def test_a_reset_arm_keeps_what_it_taught_about_shared_parameters(mixed_case):
    model, rows, context, *_ = mixed_case
    belief, wider = in_one_batch(model, rows), model.with_arms(model.arms.padded(4))
    moved = np.array(belief.inference.moved_to(belief, wider.prior()).predict(context)[0])
    np.testing.assert_allclose(moved[:, :3], belief.predict(context)[0])
    reset = np.array(belief.inference.reset_arms(belief, np.array([False, True, False])).predict(context)[0])
    np.testing.assert_allclose(reset, moved[:, [0, 3, 2]])


def test_coupled_arms_get_the_dense_posterior():
    def staircase(context, arm, n_arms):
        with numpyro.plate("arm", n_arms):
            step = numpyro.sample("step", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(jnp.cumsum(step)[arm], 1.0))

    model = bb.Model(staircase, 3)
    mean, sd = model.prior().update([], 1, 3.0).predict(np.zeros(0))[0]
    np.testing.assert_allclose(mean, [1, 2, 2])
    np.testing.assert_allclose(np.square(sd), [2 / 3, 2 / 3, 5 / 3])


def scaled_by_precision(context, arm, n_arms):
    sd = numpyro.sample("precision", dist.Gamma(3.0, 2.0)) ** -0.5
    with numpyro.plate("arm", n_arms):
        mean = numpyro.sample("mean", dist.Normal(1.0, 2 * sd))
    numpyro.sample("y", dist.Normal(mean[arm], sd))


@pytest.mark.parametrize("learn", [in_one_batch, one_by_one])
def test_unknown_noise_matches_the_normal_gamma_posterior(learn):
    model = bb.Model(scaled_by_precision, 1)
    y = np.random.default_rng(1).normal(4, 3, 12)
    belief = learn(model, model.rows(None, [0] * 12, y))
    strength, shape = 0.25 + 12, 3 + 6
    rate = 2 + (np.sum((y - y.mean()) ** 2) + 0.25 * 12 / strength * (y.mean() - 1) ** 2) / 2
    law = scipy.stats.t(2 * shape, (0.25 + y.sum()) / strength, np.sqrt(rate / shape / strength))
    reward, outcome = belief.predict(np.zeros(0))
    np.testing.assert_allclose(np.ravel(reward), [law.mean(), law.std()])
    np.testing.assert_allclose(outcome.sd, np.sqrt(law.var() + rate / (shape - 1)))
    draws = model.posterior_draws(belief, make_key(0), 4000).values
    assert scipy.stats.kstest(np.ravel(draws["mean"]), law.cdf).pvalue > 0.001
    assert (
        scipy.stats.kstest(np.asarray(draws["precision"]), scipy.stats.gamma(shape, scale=1 / rate).cdf).pvalue > 0.001
    )


def test_a_linear_model_without_a_scale_follows_any_unit_and_origin():
    rng, model = np.random.default_rng(2), bb.models.linear(2, 1, pooled=False)
    x, arm, y = rng.normal(size=(50, 1)), rng.integers(2, size=50), np.r_[np.zeros(25), rng.normal(size=25)]
    mean, sd = in_one_batch(model, model.rows(x, arm, y)).predict(x[0])[0]
    for learn in (in_one_batch, one_by_one):
        other = learn(model, model.rows(x, arm, 1e6 + 1e-2 * y)).predict(x[0])[0]
        np.testing.assert_allclose((np.asarray(other.mean) - 1e6) / 1e-2, mean, atol=1e-6)
        np.testing.assert_allclose(np.asarray(other.sd) / 1e-2, sd, rtol=1e-6)


@pytest.mark.parametrize("learn", [in_one_batch, one_by_one])
def test_collinear_columns_and_a_long_run_match_a_batch_solve(learn):
    rng, model = np.random.default_rng(3), bb.models.linear(1, 9, noise_sd=0.01, prior_sd=10.0, intercept=False)
    column = rng.normal(size=100_000)
    x = np.column_stack([column, column, np.ones_like(column), np.zeros((100_000, 6))])
    y = 2 * column + 1 + 0.01 * rng.normal(size=100_000)
    belief = learn(model, model.rows(x, np.zeros(100_000, int), y))
    stacked = np.vstack([x / 0.01, np.eye(9) / 10])
    mean, root = np.linalg.lstsq(stacked, np.r_[y / 0.01, np.zeros(9)])[0], np.linalg.inv(np.linalg.qr(stacked, "r"))
    for probe in (x[0], np.eye(9)[0] - np.eye(9)[1]):
        found, sd = np.ravel(belief.predict(probe)[0]), np.linalg.norm(probe @ root)
        assert abs(found[0] - probe @ mean) < 1e-3 * sd
        np.testing.assert_allclose(found[1], sd, rtol=1e-3)


@pytest.mark.parametrize("learn", [in_one_batch, one_by_one])
def test_binomial_counts_give_the_beta_posterior(learn):
    def conversions(context, arm, n_arms):
        with numpyro.plate("arm", n_arms):
            rate = numpyro.sample("rate", dist.Beta(2.0, 30.0))
        numpyro.deterministic("expected_reward", 10 * rate[arm])
        numpyro.sample("y", dist.Binomial(context[0], rate[arm]))

    model = bb.Model(conversions, 2, 1)
    reward, outcome = learn(model, model.rows([[10], [20]], [1, 1], [3, 4])).predict(np.array([5.0]))
    law = scipy.stats.beta([2, 9], [30, 53])
    np.testing.assert_allclose(reward, [10 * law.mean(), 10 * law.std()])
    np.testing.assert_allclose(outcome.sd, scipy.stats.betabinom(5, [2, 9], [30, 53]).std())
    with pytest.raises(ValueError, match=r"row 1.*from 0 to 20"):
        model.rows([[10], [20]], [1, 1], [3, 21])


def test_gamma_draws_have_their_distribution():
    shapes = np.array([0.2, 1.0, 4.5, 1e6])
    with jax.enable_x64(True):
        draws = np.asarray(jax.jit(standard_gamma)(make_key(0), np.tile(shapes, (20_000, 1))))
    for shape, column in zip(shapes, draws.T, strict=True):
        assert scipy.stats.kstest(column, scipy.stats.gamma(shape).cdf).pvalue > 0.001
