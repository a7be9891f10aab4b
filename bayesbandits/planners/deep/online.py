"""The online phase: each agent's replay, and the temporal-difference steps that train its context stream."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.planners.deep.training import adam, loss_and_square

# Losses are averaged between successive powers of two of the outcomes seen, so a fixed record covers any run.
STRETCHES = 40
# Healthy weights are of order one. Larger ones than this have diverged, even if saturation keeps the outputs finite.
_LARGEST_WEIGHT = 1e3


class OnlineState(NamedTuple):
    """All that an online step changes. It is packed into one vector, since each array adds to a live round's time."""

    weights: Weights
    moments: optax.OptState
    centre: Float[Array, " width"]
    gain: Float[Array, " width"]
    totals: Float[Array, "stretches 3"]  # of the loss, the mean squared residual and the number of steps


@dataclasses.dataclass(frozen=True)
class OnlinePhase:
    """The settings and shapes of online training."""

    weights: int
    width: int
    batch: int
    learning_rate: float
    reads_context: bool

    def start(self, weights: Weights) -> Float[Array, " packed"]:
        """The packed state before any context. Its `gain` is zero, so the context stream reads nothing yet."""
        return ravel_pytree(self._blank()._replace(weights=weights))[0]

    def unpack(self, packed: Float[Array, " packed"]) -> OnlineState:
        """The state that a vector holds."""
        return ravel_pytree(self._blank())[1](packed)

    def step(
        self,
        packed: Float[Array, " packed"],
        replay: Float[Array, "capacity columns"],
        stored: Array,
        key: PRNGKeyArray,
        residuals: Callable[[OnlineState, Float[Array, "batch columns"], PRNGKeyArray], Array],
    ) -> Float[Array, " packed"]:
        """One step of Adam on rows drawn from the replay, which has been given `stored` rows.

        Weights that diverge become NaN, so that the next round fails and does not play on with them.
        """
        online, filled = self.unpack(packed), jnp.minimum(stored, len(replay))
        if self.reads_context:
            contexts, used = replay[:, : self.width], jnp.arange(len(replay))[:, None] < filled
            centre, spread = jnp.mean(contexts, 0, where=used), jnp.std(contexts, 0, where=used)
            # A column that varies only by rounding is ignored.
            online = online._replace(centre=centre, gain=jnp.where(spread > 1e-5 * jnp.abs(centre), 1 / spread, 0))
        draw, rest = jax.random.split(key)
        rows = replay[jax.random.randint(draw, (self.batch,), 0, filled)]
        (loss, square), gradient = jax.value_and_grad(
            lambda weights: loss_and_square(residuals(online._replace(weights=weights), rows, rest)), has_aux=True
        )(online.weights)
        change, moments = adam(self.learning_rate).update(gradient, online.moments)
        # A mask, because a scatter would stop the live round from compiling into one kernel.
        stretch = stored >> np.arange(STRETCHES)[:, None] == 1
        totals = online.totals + jnp.where(stretch, jnp.array([loss, square, 1], jnp.float32), 0)
        weights = jnp.asarray(optax.apply_updates(online.weights, change))
        weights = jnp.where(jnp.max(jnp.abs(weights)) < _LARGEST_WEIGHT, weights, jnp.nan)
        return ravel_pytree(online._replace(weights=weights, moments=moments, totals=totals))[0]

    def _blank(self) -> OnlineState:
        weights, columns = jnp.zeros(self.weights, jnp.float32), np.zeros(self.width, np.float32)
        moments = adam(self.learning_rate).init(weights)
        return OnlineState(weights, moments, columns, columns, np.zeros((STRETCHES, 3), np.float32))  # type: ignore[arg-type]
