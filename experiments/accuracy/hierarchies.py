"""Arms or coefficients that share strength through spreads that are learned."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import expit

from experiments.accuracy.case import flag, normal_vectors, simulated


def centred(context: None, arm: Array, n_arms: int) -> None:
    typical = numpyro.sample("typical", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    noise = numpyro.sample("noise", dist.HalfNormal(2.0))
    with numpyro.plate("arm", n_arms):
        effect = numpyro.sample("effect", dist.Normal(typical, spread))
    numpyro.sample("y", dist.Normal(effect[arm], noise))


def non_centred(context: None, arm: Array, n_arms: int) -> None:
    typical = numpyro.sample("typical", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    noise = numpyro.sample("noise", dist.HalfNormal(2.0))
    with numpyro.plate("arm", n_arms):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(typical + spread * z[arm], noise))


def normal_outcomes(rng: np.random.Generator, contexts: None, arms: np.ndarray) -> np.ndarray:
    return rng.normal(rng.normal(0.5, 0.5, arms.max() + 1)[arms], 1.0)


def many_scales(context: None, arm: Array, n_arms: int) -> None:
    """Products in brands of three, and a spread for each brand."""
    typical = numpyro.sample("typical", dist.Normal(0.0, 2.0))
    with numpyro.plate("brand", n_arms // 3):
        spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", n_arms):
        effect = numpyro.sample("effect", dist.Normal(typical, jnp.repeat(spread, 3)))
    numpyro.sample("y", dist.Normal(effect[arm], 1.0))


def many_scales_non_centred(context: None, arm: Array, n_arms: int) -> None:
    typical = numpyro.sample("typical", dist.Normal(0.0, 2.0))
    noise = numpyro.sample("noise", dist.HalfNormal(2.0))
    with numpyro.plate("brand", n_arms // 6):
        spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", n_arms):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(typical + spread[arm // 6] * z[arm], noise))


def spread_for_each_arm(context: Array, arm: Array, n_arms: int) -> None:
    """Some adverts' clicks depend on the context much more than others'."""
    typical = numpyro.sample("typical", dist.Normal(-1.0, 1.0))
    with numpyro.plate("arm", n_arms):
        spread = numpyro.sample("spread", dist.LogNormal(-1.0, 0.7))
        slopes = numpyro.sample("slopes", dist.Normal(0.0, spread[:, None]).expand([n_arms, len(context)]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=typical + context @ slopes[arm]))


def beta_binomial(context: Any, arm: Array, n_arms: int) -> None:
    typical = numpyro.sample("typical", dist.Beta(2.0, 8.0))
    strength = numpyro.sample("strength", dist.LogNormal(3.0, 1.0))
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Beta(typical * strength, (1 - typical) * strength))
    numpyro.deterministic("expected_reward", rate[arm])
    numpyro.sample("y", dist.Binomial(context["sent"], rate[arm]))


def horseshoe(context: Array, arm: Array) -> None:
    """A treatment whose effect depends on a few of the features, under the regularised horseshoe."""
    x = jnp.concatenate([context, arm * context, jnp.array([arm])])
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 2.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 0.5))
    overall = numpyro.sample("overall", dist.HalfCauchy(0.2))
    with numpyro.plate("term", len(x)):
        scale = overall * numpyro.sample("local", dist.HalfCauchy(1.0))
        weights = numpyro.sample("z", dist.Normal(0.0, 1.0)) * scale / jnp.sqrt(1 + (scale / 2) ** 2)
    numpyro.sample("y", dist.Normal(intercept + x @ weights, noise))


def clicks(context: Any, arm: Array, n_arms: int) -> None:
    typical = numpyro.sample("typical", dist.Normal(-2.0, 1.5))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    mobile = numpyro.sample("mobile", dist.Normal(0.0, 1.0))
    with numpyro.plate("arm", n_arms):
        logit = numpyro.sample("logit", dist.Normal(typical, spread))
    numpyro.sample("y", dist.Bernoulli(logits=logit[arm] + mobile * context["mobile"]))


def zipf(arms: int) -> np.ndarray:
    """Shares under which a few arms get most of the rows, and many get few or none."""
    return 1 / np.arange(1, arms + 1)


CASES = [
    simulated("twelve-arms-centred", centred, 12, normal_outcomes, shares=zipf(12), decentre=["effect"]),
    simulated("twelve-arms-non-centred", non_centred, 12, normal_outcomes, shares=zipf(12)),
    simulated("fourteen-scales", many_scales, 42, normal_outcomes, decentre=["effect"], dense=False),
    simulated(
        "beta-binomial",
        beta_binomial,
        8,
        lambda rng, x, arm: rng.binomial(x["sent"], rng.beta(4, 26, 8)[arm]),
        lambda rng, count: pd.DataFrame({"sent": rng.choice([5, 10, 20], count)}),
        shares=zipf(8),
        judged=pd.DataFrame({"sent": [10]}),
        example=pd.DataFrame({"sent": [5, 20]}),
    ),
    simulated(
        "horseshoe",
        horseshoe,
        2,
        lambda rng, x, arm: rng.normal(1 + x[:, 0] + arm * (0.1 + 0.4 * x[:, 1]), 1.0),
        **normal_vectors(5),
        dense=False,
        acceptance=0.98,
    ),
    simulated(
        "large-normal-hierarchy", centred, 200, normal_outcomes, shares=zipf(200), decentre=["effect"], dense=False
    ),
    simulated("fifty-scales", many_scales, 150, normal_outcomes, shares=zipf(150), decentre=["effect"], dense=False),
    simulated("many-scales-non-centred", many_scales_non_centred, 150, normal_outcomes, shares=zipf(150), dense=False),
    simulated(
        "spread-for-each-arm",
        spread_for_each_arm,
        20,
        lambda rng, x, arm: rng.binomial(1, expit(np.sum(x * rng.normal(0, 0.5, (20, 8))[arm], 1) - 0.5)),
        **normal_vectors(8),
        decentre=["slopes"],
        dense=False,
    ),
    simulated(
        "large-horseshoe",
        horseshoe,
        2,
        lambda rng, x, arm: rng.normal(1 + x[:, 0] + arm * (0.1 + 0.4 * x[:, 1]), 1.0),
        **normal_vectors(35),
        dense=False,
        acceptance=0.98,
    ),
    simulated(
        "large-logistic-hierarchy",
        clicks,
        200,
        lambda rng, x, arm: rng.binomial(1, expit(rng.normal(-1.8, 0.7, 200)[arm] + 0.4 * x["mobile"])),
        **flag("mobile", 0.6),
        shares=zipf(200),
        decentre=["logit"],
        dense=False,
    ),
]
