"""The built-in regressions. Each is restated as a plain function, which only the reference calls."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import expit

import bayesbandits as bb
from experiments.accuracy.case import normal_vectors, simulated


def score(context: Array, arm: Array, n_arms: int, intercept_sd: float, slope_sd: float) -> Array:
    intercept = numpyro.sample("intercept", dist.Normal(0.0, intercept_sd).expand([n_arms]))
    slope = numpyro.sample("slope", dist.Normal(0.0, slope_sd).expand([n_arms, len(context)]))
    return intercept[arm] + slope[arm] @ context


def logistic(context: Array, arm: Array, n_arms: int) -> None:
    numpyro.sample("y", dist.Bernoulli(logits=score(context, arm, n_arms, 3.0, 1.0)))


def poisson(context: Array, arm: Array, n_arms: int) -> None:
    numpyro.sample("y", dist.Poisson(jnp.exp(score(context, arm, n_arms, 5.0, 1.0))))


def linear(context: Array, arm: Array, n_arms: int) -> None:
    noise = numpyro.sample("noise", dist.LogNormal(np.log(2.0), 2.0))
    numpyro.sample("y", dist.Normal(score(context, arm, n_arms, 2.0, 2.0), noise))


def true_scores(rng: np.random.Generator, contexts: np.ndarray, arms: np.ndarray, typical: float) -> np.ndarray:
    weights = rng.normal(0.0, 0.3, (arms.max() + 1, 1 + contexts.shape[1]))[arms]
    return typical + weights[:, 0] + np.sum(weights[:, 1:] * contexts, 1)


CASES = [
    simulated(
        "built-in-logistic-rare",
        logistic,
        4,
        lambda rng, x, arm: rng.binomial(1, expit(true_scores(rng, x, arm, -4.2))),
        **normal_vectors(3),
        built_in=functools.partial(bb.models.logistic, 4, 3),
        dense=False,
    ),
    simulated(
        "built-in-logistic-wide",
        logistic,
        20,
        lambda rng, x, arm: rng.binomial(1, expit(true_scores(rng, x, arm, -0.5))),
        **normal_vectors(10),
        shares=np.geomspace(1, 10, 20),
        built_in=functools.partial(bb.models.logistic, 20, 10),
        dense=False,
        acceptance=0.8,
    ),
    simulated(
        "built-in-poisson",
        poisson,
        3,
        lambda rng, x, arm: rng.poisson(np.exp(true_scores(rng, x, arm, 0.7))),
        **normal_vectors(2),
        built_in=functools.partial(bb.models.poisson, 3, 2),
    ),
    simulated(
        "built-in-linear",
        linear,
        3,
        lambda rng, x, arm: rng.normal(true_scores(rng, x, arm, 1.0), 1.0),
        **normal_vectors(2),
        shares=[1, 2, 3],
        built_in=functools.partial(bb.models.linear, 3, 2, prior_sd=2.0),
    ),
]
