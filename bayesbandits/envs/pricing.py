"""Airline seat pricing: Duijndam et al., section 3.1, with the settings of its authors' notebook."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray

from bayesbandits.beliefs.protocol import Context, PerArm
from bayesbandits.data.checks import one_of
from bayesbandits.envs import noise
from bayesbandits.envs.protocol import Env
from bayesbandits.models.model import Model

PRICES = (60, 80, 100, 120)
SITES = ("base", "slope", "business", "business_slope")
TRUTH = np.array([math.log(8) + 0.013 * 90, -0.013, 0.15, 0.009])
PRIOR_MEAN = TRUTH + np.array([-0.10, 0.008, -0.02, -0.006])
PRIOR_SD = np.array([0.3, 0.025, 0.2, 0.025])
INSTANCE_SD = np.array([0.3, 0.004, 0.2, 0.004])

World = tuple[Array, Array]  # the true coefficients, and the kind of flight


def _rate(coefficients: Array | list[Array], business: Array, price: Array) -> Array:
    base, slope, business_base, business_slope = coefficients
    return jnp.exp(base + slope * price + business * (business_base + business_slope * price))


def seat_demand(context: Array, price: Array) -> None:
    """Seats sold at a price on a leisure (0) or business (1) flight. The reward is the revenue."""
    priors = zip(SITES, PRIOR_MEAN, PRIOR_SD, strict=True)
    rate = _rate([numpyro.sample(name, dist.Normal(mean, sd)) for name, mean, sd in priors], context[0], price)
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Poisson(rate))


@functools.cache
def _model() -> Model:
    return Model(seat_demand, arms=list(PRICES), context=1)


class SeatPricing(Env):
    """Poisson demand at four prices, on flights whose kind follows a Markov chain.

    `contexts` and `transition` are the chain's states and kernel, as `ValueIteration` takes them.
    """

    def __init__(self, spread: np.ndarray) -> None:
        self.spread = spread
        self.contexts = np.array([[0.0], [1.0]])
        self.transition = np.array([[0.92, 0.08], [0.06, 0.94]])
        self.model = _model()

    def start(self, key: PRNGKeyArray) -> World:
        instance, flight = jax.random.split(key)
        stationary = self.transition[0, 1] / (self.transition[0, 1] + self.transition[1, 0])
        return TRUTH + self.spread * jax.random.normal(instance, TRUTH.shape), noise.bernoulli(flight, stationary)

    def step(self, world: World, key: PRNGKeyArray, round: Array) -> tuple[World, Context]:
        coefficients, business = world
        business = noise.bernoulli(key, jnp.where(business, self.transition[1, 1], self.transition[0, 1]))
        return (coefficients, business), business[None]

    def rewards(self, world: World, context: Context) -> PerArm:
        prices = jnp.array(PRICES, float)
        return prices * _rate(world[0], context[0], prices)

    def outcome(self, world: World, context: Context, arm: Array, key: PRNGKeyArray) -> Array:
        return noise.poisson(key, _rate(world[0], context[0], jnp.array(PRICES, float)[arm]))


def seat_pricing(instance: str = "paper") -> SeatPricing:
    """Choose among the prices 60, 80, 100 and 120 to maximise revenue (Duijndam et al., section 3.1).

    Seats sold are Poisson with log rate θ · [1, p, c, c p], where p is the price and c is 1 on a business flight.

    Args:
        instance: `"paper"` has the paper's θ in every run. `"random"` adds normal noise to it for each run, and
            keeps the model's prior.

    Returns:
        An environment whose `.contexts` and `.transition` can be passed to `ValueIteration`.

    Example:
        >>> import bayesbandits as bb
        >>> bb.envs.seat_pricing().arms.labels
        (60, 80, 100, 120)
    """
    return SeatPricing(INSTANCE_SD * (one_of(instance, "instance", "paper", "random") == "random"))
