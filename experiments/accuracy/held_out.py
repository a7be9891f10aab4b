"""Ten models on which no setting of the inference methods was tuned."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy import special

from experiments.accuracy.case import flag, normal_vectors, simulated


def saturating_spend(context: None, spend: Array) -> None:
    """Sales from advertising, with diminishing returns. The reward is what is left after the spend."""
    ceiling, rate = numpyro.sample("ceiling", dist.LogNormal(4.0, 0.7)), numpyro.sample("rate", dist.Exponential(20.0))
    sales = ceiling * -jnp.expm1(-rate * spend)
    numpyro.deterministic("expected_reward", sales - spend)
    numpyro.sample("y", dist.Normal(sales, numpyro.sample("noise", dist.HalfNormal(15.0))))


def falling_conversion(context: None, price: Array, position: Array, n_arms: int) -> None:
    """Each step up in price loses an unknown share of the buyers."""
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(n_arms + 1)))
    rate = (1 - jnp.cumsum(shares))[position]
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Bernoulli(rate))


def best_hour(context: None, hour: Array) -> None:
    """Opens of a newsletter over the day, around an unknown peak."""
    peak, swing = numpyro.sample("peak", dist.Uniform(0.0, 24.0)), numpyro.sample("swing", dist.HalfNormal(1.0))
    level = numpyro.sample("level", dist.Normal(-1.0, 1.0))
    numpyro.sample("y", dist.Bernoulli(logits=level + swing * jnp.cos((hour - peak) * jnp.pi / 12)))


def share_watched(context: Any, arm: Array, n_arms: int) -> None:
    precision = numpyro.sample("precision", dist.Gamma(2.0, 0.3))
    phone = numpyro.sample("phone", dist.Normal(0.0, 0.5))
    with numpyro.plate("arm", n_arms):
        level = numpyro.sample("level", dist.Normal(0.0, 1.0))
    mean = jax.nn.sigmoid(level[arm] + phone * context["phone"])
    numpyro.sample("y", dist.Beta(mean * precision, (1 - mean) * precision))


def claims(context: None, arm: Array, n_arms: int) -> None:
    """Rates of events whose Gamma prior is itself learned."""
    shape, mean = numpyro.sample("shape", dist.LogNormal(1.0, 0.7)), numpyro.sample("mean", dist.Exponential(0.5))
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(shape, shape / mean))
    numpyro.sample("y", dist.Poisson(rate[arm]))


def robust_slopes(context: Array, arm: Array, n_arms: int) -> None:
    """Double exponential priors and noise."""
    slopes = numpyro.sample("slopes", dist.Laplace(0.0, 0.5).expand([4]))
    with numpyro.plate("arm", n_arms):
        level = numpyro.sample("level", dist.Laplace(0.0, 1.0))
    numpyro.sample("y", dist.Laplace(level[arm] + slopes @ context, numpyro.sample("noise", dist.Exponential(1.0))))


def two_segments(context: None, price: Array) -> None:
    """Two kinds of customer with their own willingness to pay. Their labels can switch."""
    share = numpyro.sample("share", dist.Beta(2.0, 2.0))
    limits = numpyro.sample("limits", dist.Normal(30.0, 12.0).expand([2]))
    rate = jnp.stack([share, 1 - share]) @ jax.nn.sigmoid((limits - price) / 3)
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Bernoulli(rate))


def correlated_effects(context: Any, arm: Array, n_arms: int) -> None:
    """Each arm has a level and a weekend effect, with learned spreads and a learned correlation."""
    spreads = numpyro.sample("spreads", dist.HalfNormal(1.0).expand([2]))
    root = numpyro.sample("root", dist.LKJCholesky(2, 2.0))
    with numpyro.plate("arm", n_arms):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    level, weekend = spreads * (root @ z[arm])
    numpyro.sample("y", dist.Normal(level + weekend * context["weekend"], 1.0))


def crossed_counts(context: Any, arm: Array, n_arms: int) -> None:
    """Counts with an effect for each of 30 arms and of 8 regions, each with a learned spread."""
    spreads = [numpyro.sample(f"{name}_spread", dist.HalfNormal(0.4)) for name in ("arm", "region")]
    with numpyro.plate("arm", n_arms):
        own = numpyro.sample("own", dist.Normal(0.0, 1.0))
    with numpyro.plate("region", 8):
        local = numpyro.sample("local", dist.Normal(0.0, 1.0))
    score = (
        numpyro.sample("level", dist.Normal(0.0, 1.0)) + spreads[0] * own[arm] + spreads[1] * local[context["region"]]
    )
    numpyro.sample("y", dist.Poisson(jnp.exp(score)))


def probit(context: Array, arm: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        weights = numpyro.sample("weights", dist.Normal(0.0, 0.7).expand([4]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(jax.scipy.special.ndtr(weights[arm] @ jnp.append(1.0, context))))


def regions(codes: Any) -> pd.DataFrame:
    return pd.DataFrame({"region": pd.Categorical.from_codes(codes, list("abcdefgh"))})


CASES = [
    simulated(
        "saturating-spend", saturating_spend, [5, 15, 30, 60], lambda rng, _, s: rng.normal(-70 * np.expm1(-s / 22), 10)
    ),
    simulated("falling-conversion", falling_conversion, [5, 8, 12, 20], lambda rng, _, p: rng.binomial(1, 3.2 / p)),
    simulated(
        "best-hour",
        best_hour,
        [3, 7, 11, 15, 19, 23],
        lambda rng, _, hour: rng.binomial(1, special.expit(-1 + 0.5 * np.cos((hour - 9) * np.pi / 12))),
    ),
    simulated(
        "share-watched",
        share_watched,
        3,
        lambda rng, x, arm: rng.beta(2 + arm / 8, 3 + x["phone"]),
        **flag("phone", 0.6),
    ),
    simulated("claims", claims, 10, lambda rng, _, arm: rng.poisson(rng.gamma(4, 0.4, 10)[arm]), dense=False),
    simulated(
        "robust-slopes",
        robust_slopes,
        3,
        lambda rng, x, arm: rng.laplace(0.1 * arm + x[:, 0] - 0.3 * x[:, 1], 0.8),
        **normal_vectors(4),
    ),
    simulated(
        "two-segments",
        two_segments,
        [15, 22, 29, 36, 43],
        lambda rng, _, p: rng.binomial(1, 0.6 * special.expit((22 - p) / 3) + 0.4 * special.expit((40 - p) / 3)),
        box={"share": (-6, 6), "limits": (-20, 80)},
    ),
    simulated(
        "correlated-effects",
        correlated_effects,
        6,
        lambda rng, x, arm: rng.normal(rng.normal(0, 0.4, 6)[arm] * (1 + x["weekend"])),
        **flag("weekend", 0.3),
    ),
    simulated(
        "crossed-counts",
        crossed_counts,
        30,
        lambda rng, x, arm: rng.poisson(
            rng.lognormal(0, 0.3, 30)[arm] * rng.lognormal(0, 0.4, 8)[x["region"].cat.codes]
        ),
        lambda rng, count: regions(rng.integers(8, size=count)),
        judged=regions([0, 5]),
        example=regions(range(8)),
        dense=False,
    ),
    simulated(
        "probit",
        probit,
        4,
        lambda rng, x, arm: rng.binomial(1, special.ndtr(x[:, 0] * (arm - 1.5) / 3 - 0.5)),
        **normal_vectors(3),
    ),
]
