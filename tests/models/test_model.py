"""What `Model` works out from a function, and what it refuses."""

import concurrent.futures
import time

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesbandits as bb
from bayesbandits.data import Schema
from bayesbandits.models.analysis.traced import TracedModel

COSTS = np.array([1.0, 2.0, 4.0])


def weights(n_arms, width=2):
    with numpyro.plate("arm", n_arms):
        return numpyro.sample("w", dist.Normal(0.0, 1.0).expand([width]).to_event(1))


def with_mean(mean):
    def function(context, arm, n_arms):
        numpyro.sample("y", dist.Normal(mean(weights(n_arms), context, arm), 1.0))

    return function


MEANS = {
    "row": (lambda w, x, a: w[a] @ x, True, True),
    "entries": (lambda w, x, a: w[a, 0] + w[a, 1] * x[1], True, True),
    "product first": (lambda w, x, a: (w @ x)[a], True, True),
    "transposed": (lambda w, x, a: (x @ w.T - COSTS)[a], True, True),
    "column": (lambda w, x, a: w[:, 1][a], True, True),
    "take": (lambda w, x, a: jnp.take(w, a, axis=0).sum(), True, True),
    "sum first": (lambda w, x, a: (w * x).sum(-1)[a], True, True),
    "switch": (lambda w, x, a: jnp.where(x[0] > 0, w[a, 0], w[a, 1]), True, True),
    "softplus first": (lambda w, x, a: jax.nn.softplus(w)[a] @ x, True, False),
    "clipped far out": (lambda w, x, a: jnp.clip(w[a] @ x, -1e4, 1e4), True, False),
    "against the first arm": (lambda w, x, a: (w[a] - w[0]) @ x, False, True),
    "against the mean": (lambda w, x, a: (w - w.mean(0))[a] @ x, False, True),
    "the arm before": (lambda w, x, a: w[a - 1] @ x, False, True),
    "softmax": (lambda w, x, a: jax.nn.softmax(w @ x)[a], False, False),
}


@pytest.mark.parametrize("name", MEANS)
def test_structure_is_proven_and_leaves_the_function_s_meaning_alone(name):
    mean, per_arm, conjugate = MEANS[name]
    arms = bb.models.bernoulli(3).arms
    traced = TracedModel(with_mean(mean), Schema.of(2), arms)
    structure = traced.structure
    assert (structure.own == 2, "conjugate" in traced.method) == (per_arm, conjugate)

    @jax.jit
    def both(w, x, arm):
        hyper, params = traced.roles.pack({"w": w})
        play = structure.play(arms.table, x, arm, 0.0)
        indices = structure.index(hyper, params.shared, params.own[arm], play)
        return structure.reward(hyper, indices, play), mean(w, x, arm)

    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        for arm in range(3):
            np.testing.assert_allclose(*both(rng.normal(size=(3, 2)), rng.normal(size=2), arm))


def demand(context, price):
    base, slope = numpyro.sample("base", dist.Normal(5.0, 1.0)), numpyro.sample("slope", dist.Normal(-0.2, 0.2))
    numpyro.deterministic("expected_reward", price * jnp.exp(base + slope * price))
    numpyro.sample("y", dist.Poisson(jnp.exp(base + slope * price)))


@pytest.fixture(scope="module")
def pricing():
    return bb.Model(demand, [8, 10, 12, 14, 16])


def test_a_glm_is_found_and_printed(pricing):
    assert pricing.prior().structure.indices == 1
    for text in ["base ~ Normal(loc=5, scale=1)", "y ~ Poisson", "maximises: expected_reward", "this is a GLM"]:
        assert text in repr(pricing)


def test_the_prior_s_moments_are_the_lognormal_s(pricing):
    prices, variance = np.arange(8, 17, 2), 1 + (0.2 * np.arange(8, 17, 2)) ** 2
    rate = np.exp(5 - 0.2 * prices + variance / 2)
    reward, outcome = pricing.prior().predict(np.zeros(0))
    np.testing.assert_allclose(reward, [prices * rate, prices * rate * np.sqrt(np.expm1(variance))])
    np.testing.assert_allclose(outcome, [rate, np.sqrt(rate + rate**2 * np.expm1(variance))], rtol=1e-6)


def test_logged_prices_need_not_be_on_offer(pricing):
    rng = np.random.default_rng(0)
    prices = rng.uniform(5, 20, 3000)
    rows = pricing.rows(None, prices, rng.poisson(200 * np.exp(-0.2 * prices)))
    mean = pricing.history().learn(pricing.prior(), rows).predict(np.zeros(0))[1].mean
    np.testing.assert_allclose(mean, 200 * np.exp(-0.2 * np.arange(8, 17, 2)), rtol=0.02)


@pytest.mark.parametrize("outcome", [-1, 0.5, np.nan, np.inf])
def test_an_impossible_count_is_refused(pricing, outcome):
    with pytest.raises(ValueError, match=r"row 1, column 'outcome'.*whole number of 0 or more"):
        pricing.rows(None, [8, 8], [1, outcome])


def test_a_model_and_its_belief_survive_pickling(pricing):
    model, belief = cloudpickle.loads(cloudpickle.dumps((pricing, pricing.prior())))
    assert jax.tree.structure(belief) == jax.tree.structure(pricing.prior())
    assert model.fingerprint() == pricing.fingerprint()


@pytest.mark.parametrize("plate", ["store", "other"])
def test_an_unseen_category_never_gets_another_s_effect(plate):
    def by_store(context, arm):
        with numpyro.plate(plate, 2):
            effect = numpyro.sample("effect", dist.Normal(0.0, 3.0))
        numpyro.sample("y", dist.Normal(effect[context["store"]], 0.1))

    model = bb.Model(by_store, 1, pd.DataFrame({"store": ["north", "east"]}))
    rows = model.rows({"store": ["east", "north", "west"]}, [0, 0, 0], [2.0, 6.0, 4.0])
    belief = model.history().learn(model.prior(), rows)
    mean, sd = belief.predict(model.schema.encode_one({"store": "south"}))[0]
    if plate == "store":
        assert model.sites["effect"].coords == {"store": ("east", "north")} and model.sites["effect"].shape == (2,)
        np.testing.assert_allclose([mean[0], sd[0]], [0, 3], atol=1e-9)
    else:
        assert mean[0] == pytest.approx(4, abs=0.01)


def discrete(context, arm):
    numpyro.sample("y", dist.Normal(numpyro.sample("kind", dist.Bernoulli(0.5)), 1.0))


def no_outcome(context, arm):
    numpyro.sample("sales", dist.Normal(numpyro.sample("w", dist.Normal(0.0, 1.0)), 1.0))


def moving_prior(context, arm):
    numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal(context[0], 1.0)), 1.0))


def all_arms_at_once(context, arm):
    numpyro.sample("y", dist.Normal(weights(2)[:, 0], 1.0))


def wrong_plate(context, arm):
    numpyro.sample("y", dist.Normal(weights(5)[0, 0], 1.0))


def python_branch(context, arm):
    numpyro.sample("y", dist.Normal(weights(2)[0, 0] if context[0] > 0 else 0.0, 1.0))


def indexed_by_price(context, price):
    numpyro.sample("y", dist.Normal(weights(2)[price, 0], 1.0))


def moving_range(context, arm):
    numpyro.sample("y", dist.Uniform(0.0, numpyro.sample("top", dist.Exponential(1.0))))


def without_a_mean(context, arm):
    numpyro.sample("y", dist.Cauchy(numpyro.sample("w", dist.Normal(0.0, 1.0)), 1.0))


def point_estimate(context, arm):
    numpyro.sample("y", dist.Normal(numpyro.param("w", 0.0), 1.0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (discrete, "'kind' is discrete.*sum it out"),
        (no_outcome, "no site 'y'"),
        (moving_prior, "prior of site 'w' depends on the context"),
        (all_arms_at_once, r"'y' has shape \(2,\)"),
        (wrong_plate, "'w' is in a plate of 5 arms"),
        (python_branch, "jnp.where"),
        (indexed_by_price, "`position`"),
        (moving_range, "range of site 'y'"),
        (without_a_mean, "expected_reward"),
        (point_estimate, "'w' is a numpyro.param"),
        (lambda context: None, r"takes \(context, arm\)"),
    ],
)
def test_a_model_that_cannot_work_is_refused_when_built(function, message):
    with pytest.raises(ValueError, match=message):
        bb.Model(function, [10, 20], 1)


def test_threads_that_build_models_see_only_their_own_sites():
    def build(name):
        def function(context, arm):
            first = numpyro.sample(f"{name}1", dist.Normal(0.0, 1.0))
            time.sleep(0.02)
            numpyro.sample("y", dist.Normal(first + numpyro.sample(f"{name}2", dist.Normal(0.0, 1.0)), 1.0))

        return list(bb.Model(function, 2).sites)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(build, "ab")) == [["a1", "a2"], ["b1", "b2"]]


@pytest.mark.parametrize("setting", [{"noise_sd": 0}, {"prior_sd": -1.0}, {"prior_sd": "wide"}, {"intercept": False}])
def test_a_built_in_model_checks_its_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        bb.models.linear(2, **setting)


def test_ratings_with_a_simplex_for_each_arm():
    def ratings(context, arm, n_arms):
        with numpyro.plate("arm", n_arms):
            chances = numpyro.sample("chances", dist.Dirichlet(jnp.ones(3)))
        numpyro.deterministic("expected_reward", chances[arm] @ jnp.arange(3.0))
        numpyro.sample("y", dist.Categorical(chances[arm]))

    model = bb.Model(ratings, 2)
    rows = model.rows(None, [1] * 97, np.repeat([0, 1, 2], [9, 29, 59]))
    mean, sd = model.history().learn(model.prior(), rows).predict(np.zeros(0))[0]
    assert mean[1] == pytest.approx(1.5, abs=0.01) and sd[1] == pytest.approx((0.45 / 101) ** 0.5, rel=0.03)
    with pytest.raises(ValueError, match="from 0 to 2"):
        model.rows(None, [0], [3])
