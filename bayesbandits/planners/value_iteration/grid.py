"""A tensor grid over a belief's mean, and reading a table between its points."""

import itertools
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayesbandits.numerics import pytree, static
from bayesbandits.planners.backup import Numbers


@pytree
class Grid:
    """Along each axis, x = centre + width u / (1 - crowding |u|) for evenly spaced u in [-1, 1].

    With no crowding the points are even. With more, they gather near the centre, where the decisions are close.
    """

    centre: tuple[float, ...] = static()
    width: tuple[float, ...] = static()
    crowding: tuple[float, ...] = static()
    points: int = static()
    interpolate: bool = static()

    @classmethod
    def around(cls, centre: np.ndarray, reach: np.ndarray, width: np.ndarray, points: int, interpolate: bool) -> Self:
        """A grid over centre ± reach, whose central spacing is that of an even grid over centre ± width."""
        return cls(
            tuple(centre.tolist()), tuple(width.tolist()), tuple((1 - width / reach).tolist()), points, interpolate
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of points along each axis."""
        return (self.points,) * len(self.centre)

    @property
    def axes(self) -> Float[np.ndarray, "dimensions points"]:
        """The points along each axis."""
        return np.stack([self._knot(axis, np.arange(self.points)) for axis in range(len(self.centre))])

    @property
    def cells(self) -> Float[np.ndarray, "cells dimensions"]:
        """Every point, in the order of a table's rows."""
        return np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.centre))

    def spacing(self, at: Float[Array, " dimensions"]) -> Float[Array, " dimensions"]:
        """The distance between neighbouring points near `at`."""
        width = np.array(self.width)
        return (
            2 / (self.points - 1) * (width + np.array(self.crowding) * jnp.abs(at - np.array(self.centre))) ** 2 / width
        )

    def read(
        self, table: Float[Array, "rows columns"], at: Float[Array, "*batch dimensions"], first_row: Array | int = 0
    ) -> Float[Array, "*batch columns"]:
        """The table's nearest row, or else its multilinear interpolant, which goes on linearly outside the grid."""
        row, shares, strides = jnp.asarray(first_row, jnp.int32), [], self.points ** np.arange(at.shape[-1])[::-1]
        for axis, stride in enumerate(strides):
            offset = at[..., axis] - self.centre[axis]
            where = (offset / (self.width[axis] + self.crowding[axis] * jnp.abs(offset)) + 1) * (self.points - 1) / 2
            if self.interpolate:
                where = jnp.clip(jnp.floor(where), 0, self.points - 2)
                low, high = self._knot(axis, where), self._knot(axis, where + 1)
                shares.append(((at[..., axis] - low) / (high - low))[..., None])
            row += int(stride) * jnp.clip(jnp.round(where), 0, self.points - 1).astype(jnp.int32)
        corners = itertools.product(*[(0, int(stride)) for stride in strides[: len(shares)]])
        found = [table.at[row + sum(corner)].get(mode="clip", wrap_negative_indices=False) for corner in corners]
        for share in reversed(shares):
            found = [low + share * (high - low) for low, high in zip(found[::2], found[1::2], strict=True)]
        return found[0]

    def _knot(self, axis: int, index: Numbers) -> Numbers:
        even = index * (2 / (self.points - 1)) - 1
        return self.centre[axis] + self.width[axis] * even / (1 - self.crowding[axis] * abs(even))
