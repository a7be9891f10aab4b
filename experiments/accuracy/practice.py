"""Models from practice: exposures, survival times, choices, dose curves, ratings and demand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from experiments.accuracy.case import Case, Rows, flag, simulated

GP_PRICES = np.arange(10.0, 26.0, 2.0)


def exposure(context: Any, arm: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(1.0, 2.0))
    numpyro.sample("y", dist.Poisson(rate[arm] * context["hours"]))


def survival(context: Any, arm: Array, n_arms: int) -> None:
    """Months until a subscriber leaves. The reward is the chance of staying for a year."""
    shape = numpyro.sample("shape", dist.LogNormal(0.0, 0.5))
    with numpyro.plate("arm", n_arms):
        scale = numpyro.sample("scale", dist.LogNormal(2.5, 1.0))
    lifetime = dist.Weibull(scale[arm], shape)
    numpyro.deterministic("expected_reward", 1 - lifetime.cdf(12.0))
    numpyro.sample("y", dist.RightCensoredDistribution(lifetime, censored=context["censored"] > 0))


def survival_rows(rng: np.random.Generator, count: int) -> Rows:
    arms = rng.choice(3, count, p=[0.2, 0.3, 0.5])
    lifetimes, watched = np.take([10.0, 13.0, 14.0], arms) * rng.weibull(1.4, count), rng.uniform(3, 24, count)
    return Rows(pd.DataFrame({"censored": 1 * (lifetimes > watched)}), arms, np.minimum(lifetimes, watched))


def choice(context: Any, price: Array) -> None:
    """A visitor buys nothing, the basic plan at 10, or the premium plan at the arm's price."""
    appeal = numpyro.sample("appeal", dist.Normal(0.0, 2.0).expand([2]))
    sensitivity = numpyro.sample("sensitivity", dist.LogNormal(-2.5, 0.7))
    business = numpyro.sample("business", dist.Normal(0.0, 1.0))
    prices = jnp.array([10.0, price])
    utility = jnp.append(0.0, appeal + business * context["business"] - sensitivity * prices)
    numpyro.deterministic("expected_reward", jax.nn.softmax(utility)[1:] @ prices)
    numpyro.sample("y", dist.Categorical(logits=utility))


def choices(rng: np.random.Generator, contexts: pd.DataFrame, prices: np.ndarray) -> np.ndarray:
    lift = 0.7 * contexts["business"]
    utility = np.column_stack([0 * lift, lift - 0.3, lift + 1.8 - 0.1 * prices])
    return np.argmax(utility + rng.gumbel(size=utility.shape), 1)


def hill(context: None, dose: Array) -> None:
    floor = numpyro.sample("floor", dist.Beta(1.0, 6.0))
    gain = numpyro.sample("gain", dist.Beta(2.0, 2.0))
    half = numpyro.sample("half", dist.LogNormal(3.0, 1.0))
    steepness = numpyro.sample("steepness", dist.LogNormal(0.5, 0.5))
    responds = floor + (1 - floor) * gain / (1 + (half / dose) ** steepness)
    numpyro.deterministic("expected_reward", responds - 0.002 * dose)
    numpyro.sample("y", dist.Bernoulli(responds))


def gaussian_process(context: None, price: Array, position: Array) -> None:
    length = numpyro.sample("length", dist.LogNormal(1.5, 0.5))
    height = numpyro.sample("height", dist.LogNormal(0.0, 0.5))
    noise = numpyro.sample("noise", dist.HalfNormal(2.0))
    z = numpyro.sample("z", dist.Normal(0.0, 1.0).expand([len(GP_PRICES)]))
    kernel = jnp.exp(-0.5 * ((GP_PRICES[:, None] - GP_PRICES) / length) ** 2) + 1e-3 * jnp.eye(len(GP_PRICES))
    profit = 5 + height * jnp.linalg.cholesky(kernel) @ z
    numpyro.sample("y", dist.Normal(profit[position], noise))


def negative_binomial(context: Any, arm: Array, n_arms: int) -> None:
    concentration = numpyro.sample("concentration", dist.Exponential(0.2))
    holiday = numpyro.sample("holiday", dist.Normal(0.0, 0.5))
    with numpyro.plate("arm", n_arms):
        level = numpyro.sample("level", dist.Normal(1.0, 1.0))
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(level[arm] + holiday * context["holiday"]), concentration))


def mixture(context: None, arm: Array, n_arms: int) -> None:
    """Visitors skim or read, and a layout changes how many read."""
    skim = numpyro.sample("skim", dist.Normal(1.0, 1.0))
    extra = numpyro.sample("extra", dist.LogNormal(1.0, 0.5))
    spreads = numpyro.sample("spreads", dist.LogNormal(0.0, 0.4).expand([2]))
    with numpyro.plate("arm", n_arms):
        reads = numpyro.sample("reads", dist.Beta(2.0, 2.0))
    kind = dist.Categorical(jnp.array([1 - reads[arm], reads[arm]]))
    numpyro.sample("y", dist.MixtureSameFamily(kind, dist.Normal(jnp.array([skim, skim + extra]), spreads)))


def minutes(rng: np.random.Generator, contexts: None, arms: np.ndarray) -> np.ndarray:
    reads = rng.binomial(1, np.take([0.3, 0.4, 0.45], arms))
    return rng.normal(1 + 3 * reads, 0.6 + 0.5 * reads)


def ratings(context: None, arm: Array, n_arms: int) -> None:
    steps = dist.Normal(jnp.array([-2.0, 0.0, 0.0, 0.0]), 1.0).to_event(1)
    cuts = numpyro.sample("cuts", dist.TransformedDistribution(steps, dist.transforms.OrderedTransform()))
    with numpyro.plate("arm", n_arms):
        quality = numpyro.sample("quality", dist.Normal(0.0, 1.0))
    numpyro.deterministic("expected_reward", 1 + jnp.sum(jax.nn.sigmoid(quality[arm] - cuts)))
    numpyro.sample("y", dist.OrderedLogistic(quality[arm], cuts))


CASES = [
    simulated(
        "gamma-poisson-exposure",
        exposure,
        5,
        lambda rng, x, arm: rng.poisson((0.2 + 0.05 * arm) * x["hours"]),
        lambda rng, count: pd.DataFrame({"hours": rng.choice([0.5, 1.0, 2.0, 8.0], count)}),
        shares=[1, 1, 2, 4, 8],
        judged=pd.DataFrame({"hours": [1.0, 8.0]}),
    ),
    Case(
        "weibull-censored",
        survival,
        3,
        survival_rows,
        judged=pd.DataFrame({"censored": [0]}),
        example=pd.DataFrame({"censored": [0, 1]}),
    ),
    simulated("multinomial-logit", choice, [15, 20, 25, 30, 40], choices, **flag("business", 0.3)),
    simulated(
        "hill-curve",
        hill,
        [2, 10, 20, 40, 80, 160],
        lambda rng, _, dose: rng.binomial(1, 0.1 + 0.6 / (1 + (25 / dose) ** 2)),
        shares=[1, 1, 2, 4, 4, 1],
    ),
    simulated(
        "gaussian-process",
        gaussian_process,
        GP_PRICES.tolist(),
        lambda rng, _, price: rng.normal(5 + np.cos((price - 17) / 3), 1.5),
        shares=[1, 1, 2, 5, 5, 2, 1, 1],
    ),
    simulated(
        "negative-binomial",
        negative_binomial,
        4,
        lambda rng, x, arm: rng.negative_binomial(1.5, 1.5 / (1.5 + (4 - 0.6 * arm) * 1.4 ** x["holiday"])),
        **flag("holiday", 0.2),
        payoff=[5, 6, 7, 8],
    ),
    simulated("two-part-mixture", mixture, 3, minutes),
    simulated(
        "ordered-logit",
        ratings,
        4,
        lambda rng, _, arm: np.digitize(rng.logistic(0.2 * arm), [-2.0, -1.2, -0.2, 1.0]),
        shares=[1, 2, 3, 4],
    ),
]
