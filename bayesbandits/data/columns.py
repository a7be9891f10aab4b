"""One column of a context table: its scale or levels, read from the example table, and its encoding as numbers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from bayesbandits.data.cells import BadCell, Cell, ColumnName, distinct, is_empty, is_number, plain
from bayesbandits.data.labels import NOWHERE, Lookup
from bayesbandits.data.records import Label

# Every level costs a weight for each arm, and a belief's size is quadratic in those weights.
MAX_LEVELS = 256


@dataclasses.dataclass(frozen=True)
class Column:
    """A number column, with the example's mean and spread, or a category column, with its sorted levels.

    If the example had empty cells in a category column, its last level is None and stands for them.
    """

    name: ColumnName
    levels: tuple[Label | None, ...] | None = None
    mean: float = 0.0
    sd: float = 1.0
    has_empty: bool = False

    @classmethod
    def of(cls, name: ColumnName, cells: np.ndarray, declared: Sequence[Cell] | None = None) -> Self:
        """Describe a column from example cells. `declared` levels make it a category whatever it holds."""
        if declared is None and cells.dtype.kind in "biuf":
            return cls._of_numbers(name, cells)
        if cells.dtype.kind in "mMc":
            raise ValueError(f"column {name!r} holds {cells.dtype}; turn it into numbers or names, such as the weekday")
        codes, values = distinct(cells, f"column {name!r}")
        filled = [value for value in values if not is_empty(value)]
        for value in filled:
            if not isinstance(value, str) and not is_number(value):
                raise ValueError(f"column {name!r} holds {value!r}; turn it into numbers or names, or drop it")
        words = [value for value in filled if isinstance(value, str)]
        if declared is None and not words:
            return cls._of_numbers(name, cells)
        if declared is None and len(words) < len(filled):
            row = int(np.argmax(codes == values.index(words[0])))
            raise BadCell(row, name, f"{words[0]!r} stands among numbers; correct it, or make every cell text")
        has_empty = bool(np.array([is_empty(value) for value in values])[codes].any())
        return cls.of_levels(name, [*filled, *(declared or [])], has_empty)

    @classmethod
    def of_levels(cls, name: ColumnName, levels: Sequence[Cell], has_empty: bool) -> Self:
        """A category column with these levels, in any order."""
        unique = {plain(level) for level in levels if not is_empty(level)}
        if not all(isinstance(level, str | int | float) for level in unique):
            raise ValueError(f"the categories of column {name!r} are not names or numbers; use `.astype(str)`")
        if len(unique) > MAX_LEVELS:
            raise ValueError(
                f"column {name!r} has more than {MAX_LEVELS} different values, like an id; "
                "drop it, or group its rare values"
            )
        ordered = sorted(unique, key=lambda level: (isinstance(level, str), level))
        return cls(name, (*ordered, *[None] * has_empty), has_empty=has_empty)

    @classmethod
    def of_moments(cls, name: ColumnName, mean: float, sd: float, has_empty: bool) -> Self:
        """A number column. A constant one has no sd, so it is scaled by its magnitude to stay free of units."""
        return cls(name, None, mean, sd if sd > 1e-12 * abs(mean) else abs(mean) or 1.0, has_empty)

    @classmethod
    def _of_numbers(cls, name: ColumnName, cells: np.ndarray) -> Self:
        numbers = cls(name).encode_many(cells)
        known = numbers[~np.isnan(numbers)]
        mean, sd = (float(known.mean()), float(known.std())) if len(known) else (0.0, 1.0)
        return cls.of_moments(name, mean, sd, len(known) < len(numbers))

    @functools.cached_property
    def lookup(self) -> Lookup:
        """Finds a cell among the levels."""
        return Lookup(self.levels or ())

    def encode(self, cell: Cell, row: int | None = None) -> float:
        """A number as it is, NaN if empty; a category as its position, or one past the last if it is unseen."""
        if self.levels is not None:
            if type(cell) is str and (code := self.lookup.positions.get(cell)) is not None:
                return code
            cell = plain(cell)
            if hasattr(cell, "__len__") and not isinstance(cell, str):
                raise BadCell(row, self.name, f"{cell!r} is not a single value; pass one")
            if is_empty(cell):
                return len(self.levels) - self.has_empty
            code = self.lookup.find_spelled(cell)
            return len(self.levels) if code == NOWHERE else code
        try:
            number = float(cell)
        except TypeError, ValueError, OverflowError:
            if getattr(cell, "ndim", 0) == 0 and is_empty(cell):
                return math.nan
            raise BadCell(row, self.name, f"{cell!r} is not a number; correct it") from None
        if math.isinf(number):
            raise BadCell(row, self.name, f"{number} is not finite; correct it or leave it empty")
        return number

    def encode_many(self, cells: np.ndarray) -> Float[np.ndarray, " rows"]:
        """`encode` for a whole column."""
        if cells.dtype.kind in "mMc":
            raise ValueError(f"column {self.name!r} holds {cells.dtype}; pass numbers or names")
        if self.levels is not None:
            codes, values = distinct(cells, f"column {self.name!r}")
            return np.array([self.encode(value) for value in values], float)[codes]
        try:
            numbers = cells.astype(float, copy=False)
            if not np.isinf(numbers).any():
                return numbers
        except TypeError, ValueError, OverflowError:
            pass
        return np.array([self.encode(cell, row) for row, cell in enumerate(cells.tolist())], float)

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """The cells behind encoded values. An unseen category comes back as None."""
        return raw if self.levels is None else np.array([*self.levels, None], object)[raw.astype(int)]
