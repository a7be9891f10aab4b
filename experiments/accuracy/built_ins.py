"""The built-in regressions. Each is restated as a plain function, which only the reference calls."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import expit

import bayesbandits as bb
from experiments.accuracy.case import Case, normal_vectors, simulated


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


def pooled_score(
    context: Array | None, arm: Array, n_arms: int, baseline_sd: float, bounds: tuple[float, float]
) -> Array:
    baseline, spread = (
        numpyro.sample("baseline", dist.Normal(0.0, baseline_sd)),
        numpyro.sample("spread", dist.Uniform(0, bounds[0])),
    )
    total = baseline + spread * numpyro.sample("z", dist.Normal().expand([n_arms]))[arm]
    if context is None:
        return total
    common = numpyro.sample("common", dist.Normal().expand([len(context)]))
    own = numpyro.sample("slope_z", dist.Normal().expand([n_arms, len(context)]))[arm]
    return total + (common + numpyro.sample("slope_spread", dist.Uniform(0, bounds[1])) * own) @ context


def pooled_logistic(context: Array | None, arm: Array, n_arms: int) -> None:
    numpyro.sample("y", dist.Bernoulli(logits=pooled_score(context, arm, n_arms, 3.0, (3.0, 2.0))))


def pooled_poisson(context: Array | None, arm: Array, n_arms: int) -> None:
    numpyro.sample("y", dist.Poisson(jnp.exp(pooled_score(context, arm, n_arms, 5.0, (1.5, 0.5)))))


def pooled(family: str, name: str, arms: int, width: int, typical: float, unevenness: float = 1.0) -> Case:
    """A pooled model's case, whose last arm is played `unevenness` times as often as its first."""

    def outcomes(rng: np.random.Generator, contexts: np.ndarray | None, played: np.ndarray) -> np.ndarray:
        scores = true_scores(rng, np.zeros((len(played), 0)) if contexts is None else contexts, played, typical)
        return rng.binomial(1, expit(scores)) if family == "logistic" else rng.poisson(np.exp(scores))

    return simulated(
        f"pooled-{family}-{name}",
        pooled_logistic if family == "logistic" else pooled_poisson,
        arms,
        outcomes,
        **normal_vectors(width) if width else {},
        shares=None if unevenness == 1 else np.geomspace(1, unevenness, arms),
        built_in=functools.partial(getattr(bb.models, family), arms, width or None),
        dense=False,
    )


def true_scores(rng: np.random.Generator, contexts: np.ndarray, arms: np.ndarray, typical: float) -> np.ndarray:
    weights = rng.normal(0.0, 0.3, (arms.max() + 1, 1 + contexts.shape[1]))[arms]
    return typical + weights[:, 0] + np.sum(weights[:, 1:] * contexts, 1)


CASES = [
    pooled("logistic", "pair", 2, 0, -2.0),
    pooled("logistic", "uneven", 8, 0, -1.0, 50),
    pooled("logistic", "rare", 4, 3, -4.2),
    pooled("logistic", "many", 30, 0, -2.5, 10),
    pooled("logistic", "clicks", 30, 6, -3.0, 10),
    pooled("logistic", "wide", 20, 10, -0.5, 10),
    pooled("poisson", "small", 3, 2, 0.7),
    simulated(
        "built-in-logistic-rare",
        logistic,
        4,
        lambda rng, x, arm: rng.binomial(1, expit(true_scores(rng, x, arm, -4.2))),
        **normal_vectors(3),
        built_in=functools.partial(bb.models.logistic, 4, 3, pooled=False),
        dense=False,
    ),
    simulated(
        "built-in-logistic-wide",
        logistic,
        20,
        lambda rng, x, arm: rng.binomial(1, expit(true_scores(rng, x, arm, -0.5))),
        **normal_vectors(10),
        shares=np.geomspace(1, 10, 20),
        built_in=functools.partial(bb.models.logistic, 20, 10, pooled=False),
        dense=False,
        acceptance=0.8,
    ),
    simulated(
        "built-in-poisson",
        poisson,
        3,
        lambda rng, x, arm: rng.poisson(np.exp(true_scores(rng, x, arm, 0.7))),
        **normal_vectors(2),
        built_in=functools.partial(bb.models.poisson, 3, 2, pooled=False),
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
