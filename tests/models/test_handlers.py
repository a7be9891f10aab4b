"""A traced model is the one that NumPyro reads, or is refused."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import integrate, stats

import bayesbandits as bb
from bayesbandits.data.records import Rows

ARMS = 3
EXAMPLE = pd.DataFrame({"x": [-1.0, 1.0], "shop": ["p", "q"]})
PRIORS = [
    lambda near: dist.Normal(near, 1.5),
    lambda near: dist.StudentT(4.0, near, 1.0),
    lambda near: dist.Gamma(3.0, 2.0 + near**2),
    lambda near: dist.Beta(2.0, 3.0),
    lambda near: dist.LogNormal(0.3 * near, 0.5),
]
OUTCOMES = [
    (lambda score: dist.Normal(score, 0.7), 0.4),
    (lambda score: dist.Bernoulli(logits=score), 1.0),
    (lambda score: dist.Poisson(jnp.exp(score)), 2.0),
    (lambda score: dist.HurdleLogNormal(jax.nn.sigmoid(score), score, 0.5), 0.0),
    (lambda score: dist.TruncatedNormal(score, 1.0, low=0.0), 0.0),
]
# Handlers and plates to put a latent site under, from its name.
AROUND_LATENT = [
    lambda name: handlers.scale(scale=0.5),
    lambda name: handlers.mask(mask=True),
    lambda name: handlers.seed(rng_seed=0),
    lambda name: handlers.condition(data={name: 0.6}),
    lambda name: handlers.infer_config(config_fn=lambda site: {"note": 1}),
    lambda name: numpyro.plate("arm", ARMS),
    lambda name: numpyro.plate("group", 2),
    lambda name: handlers.scope(prefix="part"),
]
AROUND_OUTCOME = [
    lambda context, arm: handlers.scale(scale=0.01),
    lambda context, arm: handlers.scale(scale=1.0 + context["x"] ** 2 + arm),
    lambda context, arm: handlers.mask(mask=context["x"] > 0),
    lambda context, arm: handlers.mask(mask=arm != 1),
    lambda context, arm: numpyro.plate("one", 1),
]


def generated(seed):
    """A model with a random chain of sites, each under random handlers; and an outcome that it allows."""
    rng = np.random.default_rng(seed)

    def some(options):
        return [options[at] for at in rng.permutation(len(options))[: rng.integers(4)]]

    sites = [(f"site{at}", PRIORS[rng.integers(len(PRIORS))], some(AROUND_LATENT)) for at in range(3)]
    (law, outcome), around, scale = OUTCOMES[seed % len(OUTCOMES)], some(AROUND_OUTCOME), rng.uniform(0.2, 3)

    def model(context, arm):
        with handlers.reparam(config={"root": LocScaleReparam(0)}), handlers.scale(scale=scale if seed % 2 else 1.0):
            near = score = numpyro.sample("root", dist.Normal(0.2, 0.8), sample_shape=(2,) * (seed % 3 == 0)).sum()
        for name, prior, wrappers in sites:
            with contextlib.ExitStack() as stack:
                entered = [stack.enter_context(wrapper(name)) for wrapper in wrappers]
                value = numpyro.sample(name, prior(near))
            if jnp.ndim(value):
                # The first plate that is entered takes the last axis.
                sizes = [len(each) for each in entered if isinstance(each, jax.Array)]
                value = value[tuple(arm if size == ARMS else context["shop"] for size in reversed(sizes))]
            else:
                near = value
            score += 0.3 * value * context["x"]
        with handlers.scale(scale=scale):
            numpyro.sample("earlier", dist.Normal(near, 2.0), obs=jnp.array([0.5, -0.2]))
            numpyro.factor("penalty", -0.1 * near**2)
        with contextlib.ExitStack() as stack:
            for wrapper in around:
                stack.enter_context(wrapper(context, arm))
            numpyro.sample("y", law(score))

    return model, outcome


@pytest.mark.parametrize("seed", range(15))
def test_the_density_is_numpyros_on_generated_models(seed):
    (function, outcome), rng = generated(seed), np.random.default_rng(seed)
    model = bb.Model(function, ARMS, EXAMPLE)

    @jax.jit
    def densities(free, x, shop, arm):
        values = model._traced.joint.constrain(free)
        law = model.outcome(values, jnp.array([x, shop]), arm, arm, model.arms.table)[0]
        theirs = log_density(function, ({"x": x, "shop": shop}, arm), {}, values | {"y": outcome})[0]
        return model.log_prior(values), law.log_prob(outcome), theirs

    with jax.enable_x64(True):
        for x, shop, arm in [(-0.7, 0, 0), (1.3, 1, 1), (0.4, 1, 2)]:
            free = {name: rng.normal(0, 0.5, each.shape) for name, each in model._traced.joint.free_shapes.items()}
            prior, likelihood, theirs = densities(free, x, shop, arm)
            weight = model.weights(Rows.of([[x, shop]], [arm], [arm], [outcome])).item()
            assert_allclose(prior + weight * likelihood, theirs, rtol=1e-10)


def mean_with(outcome, arms=1, context=None):
    def model(context, arm):
        outcome(numpyro.sample("mean", dist.Normal(0.0, 1.0)), context)

    return bb.Agent(bb.Model(model, arms, context), seed=0)


def posterior(agent, context=None):
    return agent.predict(context)[["mean", "sd"]].to_dataarray().values[:, 0]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_scaled_likelihood_is_learned_as_scaled(one_by_one):
    agent = mean_with(handlers.scale(lambda mean, _: numpyro.sample("y", dist.Normal(mean, 1.0)), 0.01))
    for _ in range(100 * one_by_one):
        agent.observe(agent.choose(), 2.0)
    agent.update(None, [0] * 100 * (not one_by_one), [2.0] * 100 * (not one_by_one))
    assert_allclose(posterior(agent), [1.0, 0.5**0.5])
    assert "exact" in agent.model.method
    if not one_by_one:
        draws = agent.to_arviz(draws=500, method="nuts", groups=[]).posterior["mean"]
        assert_allclose([draws.mean(), draws.std()], [1.0, 0.5**0.5], atol=0.1)
        assert_allclose(agent.path()["mean"].sel(statistic="mean")[-1], 1.0, atol=0.1)


@pytest.mark.parametrize("kind", ["beta", "laplace"])
def test_a_scale_counts_as_that_many_rows_in_every_belief(kind):
    def model(context, arm, scale):
        prior, link = (dist.Beta(1.0, 1.0), lambda x: x) if kind == "beta" else (dist.Normal(0, 2), jax.nn.sigmoid)
        with numpyro.plate("arm", 1):
            rate = link(numpyro.sample("rate", prior))
        with handlers.scale(scale=scale):
            numpyro.sample("y", dist.Bernoulli(rate[arm]))

    scaled, plain = (bb.Agent(bb.Model(lambda context, arm, s=s: model(context, arm, s), 1)) for s in (3.0, 1.0))
    scaled.update(None, [0] * 10, [1, 1] + [0] * 8)
    plain.update(None, [0] * 30, [1] * 6 + [0] * 24)
    assert_allclose(posterior(scaled), posterior(plain), rtol=1e-4)
    noises = [agent.belief.scores(np.zeros(0)).noise.item() for agent in (scaled, plain)]
    assert_allclose(3 * noises[0], noises[1], rtol=1e-4)


def test_a_plate_of_categories_keeps_its_prior_and_its_scale():
    def model(context, arm):
        with numpyro.plate("shop", 2):
            level = numpyro.sample("level", dist.Normal(0.0, 1.0))
            with handlers.scale(scale=4.0):
                tight = numpyro.sample("tight", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal((level + tight)[context["shop"]], 1.0))

    agent = bb.Agent(bb.Model(model, 1, EXAMPLE[["shop"]], inference="laplace"))
    for shop in ("p", "new"):
        assert_allclose(posterior(agent, {"shop": shop}), [0, 1.25**0.5], atol=1e-6)


def test_a_substituted_site_is_fixed():
    def outcome(mean, _):
        with handlers.substitute(data={"shift": 5.0}):
            numpyro.sample("y", dist.Normal(mean + numpyro.sample("shift", dist.Normal(0.0, 9.0)), 1.0))

    assert_allclose(posterior(mean_with(outcome)), [5, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("law", "density"),
    [
        (lambda mean: dist.TruncatedNormal(mean, 1.0, low=0.0), lambda y, m: stats.truncnorm(-m, np.inf, m).pdf(y)),
        (
            lambda mean: dist.HurdleLogNormal(jax.nn.sigmoid(mean), 0.0, 1.0),
            lambda y, m: np.where(y == 0, 1, np.exp(-m)) / (1 + np.exp(-m)),
        ),
        (
            lambda mean: dist.HurdleGamma(jax.nn.sigmoid(mean), 2.0, 1.0),
            lambda y, m: np.where(y == 0, 1, np.exp(-m)) / (1 + np.exp(-m)),
        ),
    ],
)
def test_an_outcome_on_a_closed_bound_is_learned(law, density):
    agent = mean_with(lambda mean, _: numpyro.sample("y", law(numpyro.deterministic("expected_reward", mean))))
    outcomes = np.r_[np.zeros(29), np.linspace(0.2, 2, 10), 0]
    agent.update(None, [0] * 39, outcomes[:-1])
    agent.observe(agent.choose(), 0)
    grid = np.linspace(-4, 4, 401)
    weights = stats.norm.pdf(grid) * [density(outcomes, mean).prod() for mean in grid]
    mean, square = (integrate.trapezoid(grid**k * weights) / integrate.trapezoid(weights) for k in (1, 2))
    sd = (square - mean**2) ** 0.5
    assert_allclose(posterior(agent), [mean, sd], atol=0.2 * sd)
    with pytest.raises(ValueError, match="must be a finite number of 0 or more"):
        agent.update(None, [0], [-0.1])


@pytest.mark.parametrize(
    ("law", "bound"),
    [
        (lambda mean: dist.LogNormal(mean, 1.0), 0),
        (lambda mean: dist.Gamma(jnp.exp(mean), 1.0), 0),
        (lambda mean: dist.Beta(jnp.exp(mean), 2.0), 1),
        (lambda mean: dist.Beta(1.0, jnp.exp(mean)), 0),
    ],
)
def test_a_bound_without_a_usable_density_stays_out(law, bound):
    with pytest.raises(ValueError, match="must be a finite number above 0"):
        mean_with(lambda mean, _: numpyro.sample("y", law(mean))).update(None, [0], [bound])


def walk(mean, context):
    def step(level, _):
        level = numpyro.sample("level", dist.Normal(level, 1.0))
        return level, level

    numpyro.sample("y", dist.Normal(scan(step, mean, None, length=3)[1][0], 1.0))


def branch(mean, context):
    drawn = cond(mean > 0, *[lambda _: numpyro.sample("level", dist.Normal(0.0, 1.0))] * 2, None)
    numpyro.sample("y", dist.Normal(mean + drawn, 1.0))


def after_outcome(statement):
    return lambda mean, _: statement(mean, numpyro.sample("y", dist.Normal(mean, 1.0)))


def subsampled(mean, context):
    with numpyro.plate("group", 10, subsample_size=2):
        numpyro.sample("y", dist.Normal(mean, 1.0))


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (walk, "'level'.*scan.*cumsum"),
        (handlers.seed(walk, 0), "'level'.*scan.*cumsum"),
        (handlers.seed(branch, 0), "'level'.*cond"),
        (after_outcome(lambda mean, y: numpyro.deterministic("expected_reward", mean * y)), "reads the outcome"),
        (after_outcome(lambda mean, y: numpyro.sample("more", dist.Normal(y))), "'more' reads the outcome"),
        (lambda mean, _: numpyro.sample("y", dist.ZeroInflatedDistribution(dist.LogNormal(mean), gate=0.5)), "HurdleL"),
        (lambda mean, _: numpyro.sample("y", dist.TruncatedDistribution(dist.Poisson(mean), 1.0)), "NumPyro's"),
        (lambda mean, _: numpyro.sample("y", dist.Normal(mean, 1.0), sample_shape=(3,)), r"shape \(3,\)"),
        (lambda mean, _: handlers.scale(numpyro.sample, jnp.exp(mean))("y", dist.Normal(mean)), "scale or mask"),
        (handlers.seed(subsampled, 0), "subsample_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_fix(outcome, message):
    with pytest.raises(ValueError, match=message):
        mean_with(outcome)


def test_scan_without_latent_sites_and_annotations_for_type_checkers_are_fine():
    def model(context: OnlyForTypeCheckers, arm):
        with numpyro.plate("step", 3):
            steps = numpyro.sample("steps", dist.Normal(0.0, 1.0))
        y = numpyro.sample("y", dist.Normal(scan(lambda level, step: (level + step, None), 0.0, steps)[0], 1.0))
        numpyro.deterministic("residual", y - steps.sum())

    built = bb.Model(model, 1)
    assert list(built.sites) == ["steps"]
    assert_allclose(posterior(bb.Agent(built)), [0, 3**0.5], atol=1e-6)


def test_a_row_that_lacks_a_number_teaches_only_a_function_that_asks():
    def blind(mean, context):
        numpyro.sample("y", dist.Normal(mean + 0 * context["x"], 1.0))

    def asking(mean, context):
        numpyro.sample("y", dist.Normal(mean + context["x"] + 9 * context.empty["x"], 1.0))

    example, rows = {"x": [-1, 1], "unread": [0, 1]}, {"x": [0, None, None], "unread": [None, 0, 0]}
    agent = mean_with(blind, context=example)
    with pytest.warns(UserWarning, match=r"empty 'x' are not learned from.*context.empty\['x'\]"):
        agent.update(rows, [0] * 3, [2, 11, 11])
    with pytest.warns(UserWarning, match="empty 'x'"):
        agent.observe(agent.choose({"x": None, "unread": 0}), 11)
    assert_allclose(posterior(agent, {"x": None, "unread": 0}), [1, 0.5**0.5])
    agent = mean_with(asking, context=example)
    agent.update(rows, [0] * 3, [2, 11, 11])
    assert_allclose(posterior(agent, {"x": 0, "unread": 0}), [1.5, 0.5])


def test_an_array_over_a_column_gives_an_empty_category_its_mean():
    def outcome(mean, context):
        numpyro.sample("y", dist.Normal(mean + jnp.array([10.0, 20.0])[context["shop"]], 1.0))

    agent = mean_with(outcome, context={"shop": ["p", "q", None]})
    assert_allclose([posterior(agent, {"shop": shop})[0] for shop in ("p", "q", None, "new")], [10, 20, 15, 15])


@pytest.mark.parametrize(
    ("effect", "is_fine"),
    [
        (lambda effects, context, arm: jnp.where(arm < 2, effects[arm], 0), True),
        (lambda effects, context, arm: (arm < 2) * effects[arm], True),
        (lambda effects, context, arm: jnp.where(arm == 0, 0, effects[arm - 1]), True),
        (lambda effects, context, arm: effects[context["hour"].astype(int) // 12], True),
        (lambda effects, context, arm: effects[arm], False),
        (lambda effects, context, arm: jnp.where(arm == 0, 0, effects[arm + 1 - 1]), False),
        (lambda effects, context, arm: effects[context["shop"]], False),
    ],
)
def test_a_lookup_past_an_arrays_end_is_refused_if_it_counts(effect, is_fine):
    def model(context, arm):
        effects = numpyro.sample("effects", dist.Normal(0.0, 1.0).expand([2]))
        numpyro.sample("y", dist.Normal(effect(effects, context, arm), 1.0))

    with contextlib.nullcontext() if is_fine else pytest.raises(ValueError, match="past the end of an array of 2"):
        assert len(bb.Model(handlers.seed(model, 0), 3, {"shop": list("pqr"), "hour": [0, 12, 23]}).arms) == 3


def test_a_row_without_its_number_of_trials_is_skipped_and_not_refused():
    def outcome(mean, context):
        numpyro.sample("y", dist.Binomial(context["n"].astype(int), logits=mean))

    agent = mean_with(outcome, context={"n": [10, 20]})
    with pytest.warns(UserWarning, match="empty 'n'"):
        agent.update({"n": [10, None]}, [0, 0], [5, 18])
    assert posterior(agent, {"n": 10})[0] == pytest.approx(5)


def test_a_lookup_with_a_fill_value_keeps_it():
    def model(context, arm):
        cost = jnp.array([1.0, 2.0]).at[arm].get(mode="fill", fill_value=9.0)
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 1.0)) - cost, 1.0))

    assert_allclose(bb.Agent(bb.Model(model, 3)).predict()["mean"], [-1, -2, -9])
