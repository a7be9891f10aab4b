"""The models in the repository's models/ folder, on logs like those of their own examples."""

import numpy as np
import pandas as pd
from scipy.special import expit

from experiments.accuracy.case import flag, simulated
from models import click_rates, dose_response, price_elasticity, smooth_prices, zero_inflated_revenue


def sales(rng: np.random.Generator, contexts: pd.DataFrame, prices: np.ndarray) -> np.ndarray:
    mean = 80 * (prices / 3) ** -3.0 * 1.5 ** contexts["weekend"]
    return rng.poisson(mean * rng.gamma(6, 1 / 6, len(prices)))


def baskets(rng: np.random.Generator, contexts: None, arms: np.ndarray) -> np.ndarray:
    return rng.binomial(1, np.take([0.2, 0.35, 0.25], arms)) * rng.poisson(np.take([2.0, 2.0, 5.0], arms))


CASES = [
    simulated(
        "gallery-click-rates",
        click_rates.clicks,
        20,
        lambda rng, _, arm: rng.binomial(1, expit(np.linspace(-4.0, -2.0, 20)[arm])),
        shares=np.geomspace(1, 10, 20),
        decentre=["log_odds"],
        dense=False,
    ),
    simulated(
        "gallery-dose-response",
        dose_response.response,
        dose_response.DOSES,
        lambda rng, _, dose: rng.normal(1 + 10 * dose / (20 + dose), 1.5),
    ),
    simulated(
        "gallery-price-elasticity",
        price_elasticity.demand,
        price_elasticity.PRICES,
        sales,
        **flag("weekend", 2 / 7),
        shares=[1, 5, 3, 1, 1],
    ),
    simulated(
        "gallery-smooth-prices",
        smooth_prices.demand,
        smooth_prices.PRICES.tolist(),
        lambda rng, _, price: rng.poisson(3 + 17 * expit((22 - price) / 2)),
        shares=0.2 + np.exp(-0.5 * ((smooth_prices.PRICES - 18) / 3) ** 2),
    ),
    simulated(
        "gallery-zero-inflated",
        zero_inflated_revenue.basket,
        3,
        baskets,
        shares=[1, 2, 3],
        arm_features=[[price] for price in zero_inflated_revenue.PRICE_PER_ITEM.values()],
    ),
]
