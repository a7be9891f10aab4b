"""A ring buffer of the latest rows, from which the network is trained."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayesbandits.numerics import pytree

NO_ARM = -1
# Rows older than this many spans hold under 2% of the weight, and are not drawn.
_SPANS_DRAWN = 4


class Examples(NamedTuple):
    """Replayed rows. Without the leading axis, a single one."""

    raw: Float[Array, "rows raw"]  # the context, followed by the arm's features
    arm: Int[Array, " rows"]  # `NO_ARM` once the arm's position has been given to another
    outcome: Float[Array, " rows"]
    weight: Float[Array, " rows"]
    forecast_mean: Float[Array, " rows"]  # of the outcome, made before the row was learned
    forecast_sd: Float[Array, " rows"]


_SCALARS = len(Examples._fields) - 1


@pytree
class Replay:
    """The rows in one table, which compiled code changes in place."""

    table: Float[Array, "capacity columns"]
    count: Int[Array, ""]  # the rows ever added
    remembered: Float[Array, ""]  # their number, less what was forgotten
    mass: Float[Array, ""]  # their weight, less what was forgotten
    # The log of all forgetting. Weights are stored as logs against it, so that forgetting touches no row.
    decay: Float[Array, ""]

    @classmethod
    def empty(cls, capacity: int, width: int) -> Self:
        """Room for `capacity` rows, each with `width` raw numbers."""
        return cls(jnp.zeros((capacity, width + _SCALARS)), jnp.zeros((), int), *jnp.zeros(3))

    @property
    def held(self) -> Int[Array, ""]:
        """The number of rows that are not overwritten."""
        return jnp.minimum(self.count, len(self.table))

    @property
    def span(self) -> Float[Array, ""]:
        """The number of rows that are neither forgotten nor overwritten."""
        return jnp.minimum(self.remembered, len(self.table))

    def add(self, example: Examples) -> Self:
        """The replay with one more row, whose weight is positive."""
        stored = example._replace(weight=jnp.log(example.weight) - self.decay)
        row = jnp.concatenate([stored.raw, jnp.stack(stored[1:])])
        table = jax.lax.dynamic_update_index_in_dim(self.table, row, self.count % len(self.table), 0)
        return type(self)(table, self.count + 1, self.remembered + 1, self.mass + example.weight, self.decay)

    def forget(self, factor: Array) -> Self:
        """The replay with every weight multiplied by `factor`."""
        decay = self.decay + jnp.log(jnp.maximum(factor, 1e-300))
        return type(self)(self.table, self.count, self.remembered * factor, self.mass * factor, decay)

    def orphan(self, arms: Array) -> Self:
        """The replay with the rows of the masked arms no longer belonging to any arm."""
        arm = self.table[:, -_SCALARS].astype(int)
        return dataclasses.replace(self, table=self.table.at[:, -_SCALARS].set(jnp.where(arms[arm], NO_ARM, arm)))

    def at_ages(self, ages: Int[Array | np.ndarray, " rows"]) -> Examples:
        """Rows by their age, where 0 is the newest. Those that are not held have no weight."""
        positions = (self.count - 1 - jnp.minimum(ages, self.held - 1)) % len(self.table)
        rows = jnp.asarray(self.table).at[positions].get(mode="promise_in_bounds")
        arm, outcome, log_weight, mean, sd = rows[:, -_SCALARS:].T
        weight = jnp.where(ages < self.held, jnp.exp(log_weight + self.decay), 0)
        return Examples(rows[:, :-_SCALARS], arm.astype(jnp.int32), outcome, weight, mean, sd)

    def draw(self, key: PRNGKeyArray, size: int, with_newest: Array) -> Examples:
        """A random batch, which may be made to start with the newest row."""
        ages = (jax.random.uniform(key, (size,)) * self._window).astype(int)
        return self.at_ages(jnp.where(with_newest & (np.arange(size) == 0), 0, ages))

    def spread(self, size: int) -> Examples:
        """Evenly spread rows. Their ages step by the golden ratio, which avoids aliasing with any period."""
        return self.at_ages((np.arange(size) * (5**0.5 - 1) / 2 % 1 * self._window).astype(int))

    @property
    def _window(self) -> Array:
        return jnp.minimum(self.held, jnp.ceil(_SPANS_DRAWN * self.span))
