"""Worlds like real traffic, for the defaults: arms that are much alike, rare clicks, and rare prizes."""

import jax
import jax.numpy as jnp
import numpy as np

import bayesbandits as bb
from bayesbandits.envs import noise

NOISE_SD = 1.0


class Alike(bb.Env):
    """A score is `base + N(0, 0.4)` for each arm, plus normal features with slopes of `N(0, 0.3) + N(0, 0.1)`.

    The first part of a slope is common to all arms. The family is that of a built-in model.
    """

    def __init__(self, family: str, base: float, arms: int = 30, width: int = 6) -> None:
        self.family, self.base, self.shape = family, base, (arms, width)
        self.model = getattr(bb.models, family)(arms, width)

    def start(self, key):
        (arms, width), keys = self.shape, jax.random.split(key, 3)
        slopes = 0.3 * jax.random.normal(keys[1], (width,)) + 0.1 * jax.random.normal(keys[2], self.shape)
        return self.base + 0.4 * jax.random.normal(keys[0], (arms,)), slopes

    def step(self, world, key, round):
        return world, jax.random.normal(key, self.shape[1:], jnp.float32)

    def rewards(self, world, context):
        link = {"logistic": jax.nn.sigmoid, "poisson": jnp.exp, "linear": jnp.asarray}[self.family]
        return link(world[0] + jnp.sum(world[1] * context, -1))

    def outcome(self, world, context, arm, key):
        mean = self.rewards(world, context)[arm]
        if self.family == "linear":
            return mean + NOISE_SD * jax.random.normal(key)
        return (noise.bernoulli if self.family == "logistic" else noise.poisson)(key, mean)


def clicks() -> Alike:
    """30 arms with click rates near 3%, and 6 features."""
    return Alike("logistic", -3.5)


class RarePrize(bb.Env):
    """Arm A pays N(1, 0.1). Arm B pays 30 one time in ten, and otherwise nothing."""

    def __init__(self) -> None:
        self.model = bb.models.linear(["A", "B"])

    def step(self, world, key, round):
        return world, jnp.zeros(0)

    def rewards(self, world, context):
        return jnp.asarray(np.array([1.0, 3.0]))

    def outcome(self, world, context, arm, key):
        return jnp.where(arm == 0, 1 + 0.1 * jax.random.normal(key), 30 * noise.bernoulli(key, jnp.asarray(0.1)))
