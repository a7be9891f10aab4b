"""Small models whose posteriors are far from normal: bounded, skewed, heavy-tailed or with several modes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from experiments.accuracy.case import Case, Rows, simulated


def price_ladder(context: None, price: Array, position: Array) -> None:
    cheap = numpyro.sample("cheap", dist.Uniform(0.0, 1.0))
    dear = numpyro.sample("dear", dist.Uniform(0.0, cheap))
    numpyro.sample("y", dist.Bernoulli(jnp.stack([cheap, dear])[position]))


def ordered_rates(context: None, arm: Array) -> None:
    lo = numpyro.sample("lo", dist.Uniform(0.0, 1.0))
    hi = numpyro.sample("hi", dist.Uniform(lo, 1.0))
    numpyro.sample("y", dist.Bernoulli(jnp.stack([lo, hi])[arm]))


def ordered_rows(rng: np.random.Generator, count: int) -> Rows:
    """Rates of exactly 60% and 50%, which press against the order that the prior insists on."""
    order = rng.permutation(count)
    arms = order % 2
    return Rows(None, arms, 1.0 * (order // 2 % 10 < 6 - arms))


def vague_rates(context: None, arm: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(0.1, 0.1))
    numpyro.sample("y", dist.Poisson(rate[arm]))


def factors(context: Any, arm: Array, n_arms: int) -> None:
    with numpyro.plate("user", 6):
        u = numpyro.sample("u", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with numpyro.plate("arm", n_arms):
        v = numpyro.sample("v", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(u[context["user"]] @ v[arm], 0.5))


def users(codes: Any) -> pd.DataFrame:
    return pd.DataFrame({"user": pd.Categorical.from_codes(codes, list("abcdef"))})


def factor_outcomes(rng: np.random.Generator, contexts: pd.DataFrame, arms: np.ndarray) -> np.ndarray:
    tastes = rng.normal(size=(6, 2)) @ rng.normal(size=(2, 5))
    return rng.normal(tastes[contexts["user"].cat.codes, arms], 0.5)


def bell_curve(context: None, dose: Array) -> None:
    best = numpyro.sample("best", dist.Normal(5.0, 3.0))
    top = numpyro.sample("top", dist.Normal(0.0, 2.0))
    numpyro.sample("y", dist.Normal(top * jnp.exp(-0.5 * ((dose - best) / 1.5) ** 2), 1.0))


def bell_outcomes(rng: np.random.Generator, contexts: None, doses: np.ndarray) -> np.ndarray:
    """A dip at low doses and a peak at high ones both fit, which makes two modes.

    Each dose has exactly its mean, scaled so that a log of any length holds the evidence of 100 rows.
    """
    noise = pd.Series(rng.normal(size=len(doses)))
    means = np.take([0.03, -0.28, -0.27, 0.69, 0.15], (doses / 2.5).astype(int)) * np.sqrt(100 / len(doses))
    return means + (noise - noise.groupby(doses).transform("mean")).to_numpy()


def student_t(context: None, arm: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        centre = numpyro.sample("centre", dist.Normal(0.0, 5.0))
        spread = numpyro.sample("spread", dist.HalfNormal(2.0))
    numpyro.sample("y", dist.StudentT(3.0, centre[arm], spread[arm]))


def log_normal(context: None, arm: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        centre = numpyro.sample("centre", dist.Normal(1.0, 1.0))
        # The reward's fourth moment holds exp(2 spread²), whose mean is finite only under a scale below 0.5.
        spread = numpyro.sample("spread", dist.HalfNormal(0.4))
    numpyro.sample("y", dist.LogNormal(centre[arm], spread[arm]))


def change_point(context: None, price: Array) -> None:
    below = numpyro.sample("below", dist.Gamma(3.0, 0.5))
    kept = numpyro.sample("kept", dist.Beta(2.0, 2.0))
    threshold = numpyro.sample("threshold", dist.Uniform(10.0, 30.0))
    sales = below * (1 - (1 - kept) * jax.nn.sigmoid((price - threshold) / 0.5))
    numpyro.deterministic("expected_reward", price * sales)
    numpyro.sample("y", dist.Poisson(sales))


CASES = [
    simulated(
        "price-ladder",
        price_ladder,
        [10, 20],
        lambda rng, _, price: rng.binomial(1, np.where(price == 10, 0.5, 0.2)),
        shares=[3, 1],
        payoff=[10, 20],
        box={"cheap": (-15, 15), "dear": (-15, 15)},
    ),
    Case("ordered-rates", ordered_rates, 2, ordered_rows, box={"lo": (-15, 15), "hi": (-20, 15)}),
    simulated(
        "dead-arm",
        vague_rates,
        3,
        lambda rng, _, arm: rng.poisson(np.take([0.0, 1.0, 1.1], arm)),
        box={"rate": (-150, 5)},
    ),
    simulated(
        "factor-model",
        factors,
        5,
        factor_outcomes,
        lambda rng, count: users(rng.integers(6, size=count)),
        judged=users([0, 1, 2]),
        example=users(range(6)),
        dense=False,
    ),
    simulated(
        "bell-curve",
        bell_curve,
        [0.0, 2.5, 5.0, 7.5, 10.0],
        bell_outcomes,
        box={"best": (-13, 23), "top": (-12, 12)},
    ),
    simulated(
        "student-t",
        student_t,
        4,
        lambda rng, _, arm: 0.2 * arm + rng.standard_t(3, len(arm)),
    ),
    simulated(
        "log-normal",
        log_normal,
        4,
        lambda rng, _, arm: rng.lognormal(1.2 - 0.1 * arm, 0.4 + 0.15 * arm),
    ),
    simulated(
        "change-point",
        change_point,
        [10, 14, 18, 22, 26, 30],
        lambda rng, _, price: rng.poisson(np.where(price < 20, 5.0, 3.0)),
        shares=[1, 2, 5, 1, 2, 4],
        box={"below": (-2, 5), "kept": (-9, 9), "threshold": (-15, 15)},
    ),
]
