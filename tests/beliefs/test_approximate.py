"""Approximate beliefs against known modes and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

import bayesbandits as bb
from bayesbandits.linalg import eigen
from bayesbandits.numerics import make_key

NOTHING = np.zeros(0)
condition = jax.jit(lambda belief, row: belief.inference.update(belief, row))
scores = jax.jit(lambda belief, context: belief.scores(context))


def batch(model, contexts, arms, outcomes):
    history = model.history()
    return history.learn(model.prior(), model.rows(contexts, arms, outcomes)), history


def live(model, contexts, arms, outcomes):
    """Row by row, with the refits that an agent makes."""
    belief, rows = model.prior(), model.rows(contexts, arms, outcomes)
    history = model.history()
    with jax.enable_x64(True):
        for row in map(rows.take, range(len(arms))):
            belief = condition(belief, row)
            history.append(row)
            belief = history.refit(belief) if history.refit_due(belief.inference.drifted(belief)) else belief
    return belief, history


def link(belief, context=NOTHING):
    with jax.enable_x64(True):
        found = scores(belief, context)
        return np.asarray(found.mean), np.asarray(found.sd)


@pytest.mark.parametrize("learn", [batch, live])
@pytest.mark.parametrize(("count", "mode", "sd"), [(500, 6.2146, 0.0100), (10**8, np.log(1e8), 2e9**-0.5)])
def test_large_counts_under_a_vague_prior(learn, count, mode, sd):
    found = link(learn(bb.models.poisson(1, prior_sd=10), None, [0] * 20, [count] * 20)[0])
    assert found[0] == pytest.approx(mode, abs=sd / 100) and found[1] == pytest.approx(sd, rel=0.01)


@pytest.mark.parametrize("order", ["zeros first", "ones first", "shuffled"])
def test_the_order_of_rows_hardly_matters(order):
    y = np.r_[np.zeros(980), np.ones(20)]
    y = {"zeros first": y, "ones first": y[::-1], "shuffled": np.random.default_rng(0).permutation(y)}[order]
    mean, sd = link(live(bb.models.logistic(1, prior_sd=3), None, [0] * 1000, y)[0])
    assert mean == pytest.approx(-3.870, abs=0.223 / 4) and sd == pytest.approx(0.223, abs=0.223 / 4)


def test_a_fresh_logistic_belief_moves_on_a_zero():
    model = bb.models.logistic(1, prior_sd=3, inference="laplace")
    mode = scipy.optimize.brentq(lambda z: -scipy.special.expit(z) - z / 9, -9, 0)
    for learn in (batch, live):
        assert link(learn(model, None, [0], [0])[0])[0] == pytest.approx(mode, abs=1e-4)


def test_a_rare_click_is_estimated_accurately():
    y = np.arange(100_000) % 5000 == 0
    mean, sd = batch(bb.models.logistic(1, prior_sd=3), None, np.zeros(100_000, int), y)[0].predict(NOTHING)[0]
    assert mean[0] == pytest.approx(0.0002095, rel=0.01) and sd[0] == pytest.approx(0.0002095 / 21**0.5, rel=0.02)


@pytest.fixture(scope="module")
def clicks():
    rng = np.random.default_rng(1)
    x, arm = rng.normal(size=(6000, 9)), rng.integers(3, size=6000)
    return bb.models.logistic(3, 9, prior_sd=1.0), x, arm, rng.random(6000) < scipy.special.expit(x[:, 0] * arm - 1)


def test_a_logistic_regression_has_the_mode_and_curvature_of_its_posterior(clicks):
    _, x, arm, y = clicks
    model = bb.models.logistic(3, 9, prior_sd=1.0, inference="laplace")
    features, hits = np.c_[np.ones(6000), x][arm == 2], y[arm == 2]
    weights = np.zeros(10)
    for _ in range(30):
        chance = scipy.special.expit(features @ weights)
        precision = np.eye(10) + features.T * chance * (1 - chance) @ features
        weights += np.linalg.solve(precision, features.T @ (hits - chance) - weights)
    mean, sd = link(batch(model, x, arm, y)[0], x[0])
    at = np.r_[1, x[0]]
    np.testing.assert_allclose([mean[2], sd[2] ** 2], [at @ weights, at @ np.linalg.solve(precision, at)], rtol=1e-4)


def test_folded_rows_and_passes_agree_with_one_fit(clicks):
    model, x, arm, y = clicks
    mean, sd = link(batch(model, x, arm, y)[0], x[0])
    rows, belief = model.rows(x, arm, y), model.prior()
    history = model.history()
    history.capacity = 2048
    for start in range(0, 6000, 1000):
        belief = history.learn(belief, rows.take(slice(start, start + 1000)))
    assert not history.complete and history.count == 6000 and len(history.rows.arm) <= 2048
    assert np.abs((link(belief, x[0])[0] - mean) / sd).max() < 0.25
    halves = rows.take(slice(3000)), rows.take(slice(3000, None))
    prior, inference = model.prior(), belief.inference

    def summarise_all(each):
        return inference.summarise(each, halves[0]) + inference.summarise(each, halves[1])

    fitted = inference.fit_in_passes(prior, summarise_all, start=prior)
    np.testing.assert_allclose(link(fitted, x[0]), (mean, sd), rtol=2e-3)


def test_a_history_is_restored_from_its_arrays(clicks):
    model, x, arm, y = clicks
    belief, history = batch(model, x[:500], arm[:500], y[:500])
    history.discount(0.5)
    restored = model.history().load(history.to_arrays())
    assert restored.due == history.due and restored.rows.weight.sum() == 250
    np.testing.assert_array_equal(link(restored.refit(belief), x[0]), link(history.refit(belief), x[0]))


def test_a_product_leaves_its_saddle_and_is_learned():
    def product(context, arm):
        a, b = (numpyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
        numpyro.sample("y", dist.Normal(a * b, 0.5))

    model = bb.Model(product, 1, inference="laplace")
    with jax.enable_x64(True):
        draws = jax.jit(jax.vmap(lambda belief, key: belief.draw(key, NOTHING), (None, 0)))
        keys = jax.random.split(make_key(0), 2000)
        assert np.std(draws(model.prior(), keys)) == pytest.approx(1, abs=0.1)
        for learn in (batch, live):
            after = np.asarray(draws(learn(model, None, [0] * 100, [-2.0] * 100)[0], keys))
            assert after.mean() == pytest.approx(-2, abs=0.02) and after.std() == pytest.approx(0.05, rel=0.2)


def centred(context, arm, n_arms):
    mean, spread = numpyro.sample("mean", dist.Normal(0.0, 5.0)), numpyro.sample("spread", dist.HalfNormal(2.0))
    with numpyro.plate("arm", n_arms):
        effect = numpyro.sample("effect", dist.Normal(mean, spread))
    numpyro.sample("y", dist.Normal(effect[arm], 1.0))


def non_centred(context, arm, n_arms):
    mean, spread = numpyro.sample("mean", dist.Normal(0.0, 5.0)), numpyro.sample("spread", dist.HalfNormal(2.0))
    with numpyro.plate("arm", n_arms):
        effect = numpyro.deterministic("effect", mean + spread * numpyro.sample("z", dist.Normal(0.0, 1.0)))
    numpyro.sample("y", dist.Normal(effect[arm], 1.0))


@pytest.mark.parametrize("function", [centred, non_centred])
def test_a_hierarchy_keeps_its_spread(function):
    y, spreads = np.array([0.3, 1.1, 0.6, 2.4, 0.9, -0.2]), np.linspace(1e-3, 10, 2000)
    priors = 25 + spreads[:, None, None] ** 2 * np.eye(6)
    weights = scipy.stats.halfnorm(0, 2).pdf(spreads) * [
        scipy.stats.multivariate_normal(cov=p + np.eye(6)).pdf(y) for p in priors
    ]
    weights /= weights.sum()
    gains = priors @ np.linalg.inv(priors + np.eye(6))
    mean = weights @ (gains @ y)
    sd = np.sqrt(weights @ (gains.diagonal(0, 1, 2) + (gains @ y - mean) ** 2))

    model = bb.Model(function, 6)
    belief, _ = batch(model, None, range(6), y)
    assert model.prior().structure.own == 1
    assert np.abs((link(belief)[0] - mean) / sd).max() < 0.25 and np.abs(link(belief)[1] / sd - 1).max() < 0.25
    draws = jax.tree.map(np.asarray, model.posterior_draws(belief, make_key(0), 4000).values)
    assert draws["spread"].min() > 0 and draws["spread"].mean() == pytest.approx(weights @ spreads, rel=0.06)
    np.testing.assert_allclose(draws["effect"].mean(0), mean, atol=0.05)
    np.testing.assert_allclose(draws["effect"].std(0), sd, rtol=0.06)


def test_each_arm_s_own_noise_survives_its_first_outcome():
    def own_noise(context, arm, n_arms):
        with numpyro.plate("arm", n_arms):
            mean, sd = numpyro.sample("mean", dist.Normal(0.0, 10.0)), numpyro.sample("sd", dist.HalfNormal(2.0))
        numpyro.sample("y", dist.Normal(mean[arm], sd[arm]))

    model = bb.Model(own_noise, 3, inference="laplace")
    y = np.random.default_rng(0).normal(5, 0.3, 60)
    for learn in (batch, live):
        mean, sd = link(learn(model, None, [0] + [1] * 60, np.r_[3.0, y])[0])
        assert 1 < sd[0] < 3 and sd[1] == pytest.approx(y.std(ddof=1) / 60**0.5, rel=0.1)
        assert mean[1] == pytest.approx(y.mean(), abs=0.01)


def test_an_outlier_under_student_s_t_moves_little_and_bounded_sites_stay_bounded():
    def robust(context, arm):
        share, scale = numpyro.sample("share", dist.Beta(2.0, 2.0)), numpyro.sample("scale", dist.Exponential(1.0))
        numpyro.sample("y", dist.StudentT(3.0, 10 * share, scale))

    model, y = bb.Model(robust, 1, inference="laplace"), np.r_[np.random.default_rng(0).normal(9, 0.5, 40), -500]
    belief, history = live(model, None, [0] * 41, y)
    draws = jax.tree.map(np.asarray, model.posterior_draws(belief, make_key(0), 500).values)
    assert draws["share"].max() < 1 and draws["scale"].min() > 0 and history.complete
    assert 10 * draws["share"].mean() == pytest.approx(np.median(y), abs=0.15)


def test_a_row_with_no_finite_likelihood_changes_nothing():
    def on_log_scale(context, arm):
        numpyro.sample("y", dist.Poisson(jnp.exp(numpyro.sample("w", dist.Normal(0.0, 1.0)) * jnp.log(context[0]))))

    model = bb.Model(on_log_scale, 1, 1)
    history = model.history()
    with pytest.raises(ValueError, match="nothing was learned"):
        history.learn(model.prior(), model.rows([[1.0], [-1.0]], [0, 0], [1, 1]))
    assert history.count == 0


def test_an_outlying_first_outcome_is_outgrown():
    def robust(context, arm):
        numpyro.sample("y", dist.StudentT(3.0, numpyro.sample("mean", dist.Normal(0.0, 200.0)), 5.0))

    y = np.r_[300, np.random.default_rng(0).normal(50, 5, 29)]
    assert link(live(bb.Model(robust, 1, inference="laplace"), None, [0] * 30, y)[0])[0] == pytest.approx(
        np.median(y), abs=1.5
    )


@pytest.mark.parametrize("size", [2, 3, 4])
def test_small_eigenproblems_match_lapack(size):
    matrices = np.random.default_rng(size).normal(size=(200, size, size))
    matrices = np.r_[matrices + matrices.mT, [np.zeros((size, size)), np.eye(size), np.ones((size, size))]]
    with jax.enable_x64(True):
        values, vectors = map(np.asarray, jax.jit(jax.vmap(eigen))(matrices))
    np.testing.assert_allclose(np.sort(values), np.linalg.eigvalsh(matrices), atol=1e-9)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=1e-7)


def test_a_hill_curve_with_a_placebo_is_steady_between_refits():
    def hill(context, dose):
        floor, gain = numpyro.sample("floor", dist.Normal(-1.0, 1.0)), numpyro.sample("gain", dist.Normal(1.0, 2.0))
        half, power = numpyro.sample("half", dist.LogNormal(3.0, 1.0)), numpyro.sample("power", dist.LogNormal(0, 0.5))
        ratio = (dose / half) ** power
        numpyro.sample("y", dist.Bernoulli(logits=floor + gain * ratio / (1 + ratio)))

    model, rng = bb.Model(hill, [0, 20, 80], inference="laplace"), np.random.default_rng(0)
    doses = np.r_[rng.choice([0, 20, 80], 55), [20] * 5]
    y = np.r_[rng.random(55) < 0.2 + 0.6 * doses[:55] / (doses[:55] + 15), [0] * 5]
    (mean, sd), (online, spread) = (link(learn(model, None, doses, y)[0]) for learn in (batch, live))
    assert np.abs((online - mean) / sd).max() < 0.5 and np.abs(spread / sd - 1).max() < 0.25
