"""The two papers' benchmarks on random contexts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bayesbandits import models
from bayesbandits.beliefs.protocol import Context, PerArm, standard_normal
from bayesbandits.data.checks import one_of, whole_number
from bayesbandits.envs import noise
from bayesbandits.envs.protocol import Env
from bayesbandits.models.model import Model

SLOPE_NORM = 0.4
NOISE_SD = 0.1

Coefficients = tuple[Array, Array]  # each arm's intercept, and one row of slopes or a row for each arm


@functools.cache
def _logistic_model(arms: int, width: int, shared_slope: bool) -> Model:
    return models.logistic(arms, width, shared_slope=shared_slope, prior_sd=1.0)


@functools.cache
def _linear_model(arms: int, width: int) -> Model:
    return models.linear(arms, width, noise_sd=NOISE_SD, prior_sd=1.0, intercept=False)


class Logistic(Env):
    """Bernoulli rewards whose logit is an intercept plus slopes on a standard normal context."""

    def __init__(self, random: bool, shared_slope: bool, arms: int, width: int) -> None:
        # In the paper's order, so that both variants have its intercepts and its slope.
        stream = np.random.RandomState(42)
        slopes, self.intercepts = stream.randn(1, width), stream.randn(arms)
        self.slopes = slopes if shared_slope else np.vstack([slopes, stream.randn(arms - 1, width)])
        self.random = np.array(random)
        self.model = _logistic_model(arms, width, shared_slope)

    def start(self, key: PRNGKeyArray) -> Coefficients:
        intercepts, slopes = (
            jnp.where(self.random, jax.random.normal(key, fixed.shape), fixed)
            for key, fixed in zip(jax.random.split(key), (self.intercepts, self.slopes), strict=True)
        )
        return intercepts, SLOPE_NORM * slopes / jnp.linalg.norm(slopes, axis=1, keepdims=True)

    def step(self, world: Coefficients, key: PRNGKeyArray, round: Array) -> tuple[Coefficients, Context]:
        return world, standard_normal(key, self.slopes.shape[1])

    def rewards(self, world: Coefficients, context: Context) -> PerArm:
        intercepts, slopes = world
        return jax.nn.sigmoid(intercepts + jnp.sum(slopes * context, -1))

    def outcome(self, world: Coefficients, context: Context, arm: Array, key: PRNGKeyArray) -> Array:
        return noise.bernoulli(key, self.rewards(world, context)[arm])


class UnitBall(Env):
    """A context for each arm, uniform in the unit ball, and a reward that is a power of a linear score."""

    def __init__(self, power: int, arms: int, width: int) -> None:
        self.power, self.shape = power, (arms, width)
        self.model = _linear_model(arms, width)

    def start(self, key: PRNGKeyArray) -> Array:
        return jax.random.normal(key, self.shape)

    def step(self, world: Array, key: PRNGKeyArray, round: Array) -> tuple[Array, Context]:
        # A point on the sphere in d + 2 dimensions, less two coordinates, is uniform in the ball.
        arms, width = self.shape
        points = standard_normal(key, arms * (width + 2)).reshape(arms, -1)
        return world, points[:, :width] / jnp.linalg.norm(points, axis=1, keepdims=True)

    def rewards(self, world: Array, context: Context) -> PerArm:
        return jnp.sum(world * context, -1) ** self.power

    def outcome(self, world: Array, context: Context, arm: Array, key: PRNGKeyArray) -> Array:
        return self.rewards(world, context)[arm] + NOISE_SD * standard_normal(key, 1)[0]


def logistic(instance: str = "paper", shared_slope: bool = True, arms: int = 20, context: int = 10) -> Logistic:
    """The logistic bandit of Duijndam et al., section 3.2: P(y = 1) = σ(α[arm] + β · x), with x ~ N(0, I).

    The intercepts α are standard normal, and β is a random direction of length 0.4.

    Args:
        instance: `"paper"` has the paper's one draw of α and β in every run. `"random"` draws them for each run.
        shared_slope: Whether all arms have one β, in which case the best arm never depends on the context.
        arms: The number of arms.
        context: The length of x.

    Returns:
        An environment whose `.model` is the matching logistic regression.

    Example:
        >>> import bayesbandits as bb
        >>> env = bb.envs.logistic("random", arms=5, context=3)
        >>> len(env.arms), env.schema.width
        (5, 3)
    """
    random = one_of(instance, "instance", "paper", "random") == "random"
    return Logistic(random, shared_slope, whole_number(arms, "arms"), whole_number(context, "context"))


def unit_ball(reward: str = "linear", arms: int = 4, context: int = 20) -> UnitBall:
    """Shumway's synthetic task (section 3.5, appendix C): the reward is x[arm] · θ[arm], or its square.

    Each arm has a context of its own, θ ~ N(0, I) is drawn for each run, and the noise has sd 0.1.

    Args:
        reward: `"linear"`, or `"quadratic"` for the square.
        arms: The number of arms.
        context: The length of each arm's context.

    Returns:
        An environment whose `.model` is linear with this noise, and so is misspecified for the quadratic reward.

    Example:
        >>> import bayesbandits as bb
        >>> env = bb.envs.unit_ball("quadratic")
        >>> len(env.arms), env.schema.width
        (4, 20)
    """
    power = 1 if one_of(reward, "reward", "linear", "quadratic") == "linear" else 2
    return UnitBall(power, whole_number(arms, "arms"), whole_number(context, "context"))
