"""The shape of a model's context, and the encoding of contexts in all their forms."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bayesbandits.data import cells
from bayesbandits.data.cells import ColumnName, TableLike
from bayesbandits.data.columns import Column
from bayesbandits.data.keyed import in_arm_order, is_labelled, row_order
from bayesbandits.data.labels import NOWHERE, Lookup
from bayesbandits.data.records import NO_ARMS, Label, LiveArms
from bayesbandits.data.titles import in_entry_order, titles_in

# The most indicators of unexpected empty numbers. Each costs a weight for every arm, and most tables need none.
_MOST_GAPS = 8


class _Feature(NamedTuple):
    name: str
    source: int
    level: float = math.nan  # the code that this feature indicates; NaN for a number
    mean: float = 0.0
    sd: float = 1.0
    marks_empty: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    """No context, a vector of `width` numbers, or a table with `columns`.

    The raw encoding has one float for each column: a number unscaled, NaN if it is empty, and a category as its
    position among the levels. `features` turns that into what the built-in models regress on.
    """

    width: int = 0
    columns: tuple[Column, ...] = ()
    # The names of a vector's entries, taken from the first table that an agent was given.
    titles: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, context: TableLike) -> Schema:
        """The schema of None, of a length, or of an example table."""
        if isinstance(context, Schema):
            return context
        if context is None:
            return cls()
        if isinstance(context, int | np.integer) and not isinstance(context, bool) and context >= 0:
            return cls(int(context))
        if isinstance(context, Mapping) and all(map(cells.is_cell, context.values())):
            context = [context]
        table = cells.columns_of(context)
        if table is None:
            raise ValueError(
                f"context is {context!r:.80}; pass None, the length of a context vector, or an example table"
            )
        if any(len(column) == 0 for column in table.values()):
            raise ValueError("the example table has no rows; pass some, so that scales and categories can be read")
        columns = [Column.of(name, column, cells.declared_levels(context, name)) for name, column in table.items()]
        return cls(len(columns), tuple(columns))

    @functools.cached_property
    def names(self) -> tuple[ColumnName, ...]:
        """The columns' names; for a vector, `x0`, `x1` and so on."""
        return tuple(column.name for column in self.columns) or tuple(f"x{index}" for index in range(self.width))

    @property
    def typical(self) -> Float[np.ndarray, " width"]:
        """An ordinary encoded context: the example's means and first levels, or a vector of ones."""
        return np.array([column.mean for column in self.columns] or np.ones(self.width))

    def titled(self, titles: Sequence[str]) -> Schema:
        """This schema with names for its vector's entries, unless it has some or these do not fit."""
        fits = not (self.columns or self.titles) and len(titles) == self.width > 1 and set(titles) != set(self.names)
        return dataclasses.replace(self, titles=tuple(titles)) if fits else self

    def is_many(self, context: TableLike, arms: LiveArms) -> bool:
        """Whether this is a table of several rows that are not labelled by arm, so that each may be one round."""
        if cells.header(context) is not None:
            return len(context) > 1 and not is_labelled(context, arms.labels)
        if isinstance(context, Mapping):
            columns = [context.get(column.name, "") for column in self.columns]
            is_table = bool(columns) and not any(map(cells.is_cell, columns)) and len(columns[0]) > 1
            return is_table and not all(is_labelled(column, arms.labels) for column in columns)
        return type(context) in (list, tuple) and len(context) > 1 and cells.as_mapping(context[0]) is not None

    def encode_one(self, context: TableLike, arms: LiveArms = NO_ARMS) -> Float[np.ndarray, "*arms width"]:
        """One round's context as a new array: a single row, or one for each arm's position."""
        if context is None:
            if self.width:
                raise ValueError(f"no context was given, but the model needs {self._wanted}; pass one")
            return np.empty(0)
        if self.columns:
            return self._one_from_table(context, arms)
        if isinstance(context, Mapping):
            return self._by_label(context, arms)
        vector = self._numbers(context)
        if vector.shape == (self.width,) and math.isfinite(sum(vector.tolist())):
            return vector.copy()
        if vector.ndim == 2 and vector.shape[1] == self.width:
            return self._rows_to_arms(self._finite(vector.copy()), arms, context)
        if vector.ndim > 1 or vector.size != self.width:
            raise self._wrong_shape(vector.shape)
        return self._finite(vector.flatten())

    def encode_many(
        self, contexts: TableLike, arms: LiveArms = NO_ARMS, rows: int | None = None
    ) -> Float[np.ndarray, "rows *arms width"]:
        """Many rounds' contexts, `rows` of them if that is given. A clean float64 array is returned as it is."""
        if contexts is None:
            if self.width and rows != 0:
                raise ValueError(f"no contexts were given, but the model needs {self._wanted}; pass one for each row")
            if rows is None:
                raise ValueError("the number of rows is unknown; without a context, pass a list of that many None")
            return np.empty((rows, self.width))
        encoded = self._many(contexts, arms)
        if rows is not None and len(encoded) != rows:
            raise ValueError(f"got {len(encoded)} contexts for {rows} rows; pass one context for each row")
        return encoded

    def features(self, raw: Float[ArrayLike, "... width"], xp: ModuleType = jnp) -> Float[Array, "... features"]:
        """Standardised numbers and an indicator for each level, computed with the array module `xp`.

        An empty number counts as the example's mean, and sets an indicator if the example had empty cells. An
        unseen category sets no indicator. A vector is its own features.
        """
        if not self.columns:
            return xp.asarray(raw)
        _, source, level, mean, sd, marks_empty = map(np.array, zip(*self._features, strict=True))
        value = xp.asarray(raw)[..., source]
        empty = xp.isnan(value)
        number = (xp.where(empty, mean, value) - mean) / sd
        return xp.where(marks_empty, empty, xp.where(np.isnan(level), number, value == level))

    def centred(self, values: Float[Array, "... features"]) -> Float[Array, "... features"]:
        """Features, or their weights, less the mean over the levels of each category column."""
        sources = np.array([feature.source if feature.level >= 0 else -1 for feature in self._features], int)
        if not (columns := np.unique(sources[sources >= 0])).size:
            return values
        members = (sources[:, None] == columns).astype(float)
        return values - values @ (members / members.sum(0)) @ members.T

    def gaps(self, raw: Float[ArrayLike, "... width"]) -> Float[Array, "... gaps"]:
        """Indicators of empty numbers in the columns for which `features` has none, named by `gap_names`."""
        empty = jnp.isnan(jnp.asarray(raw))
        return jnp.stack([empty[..., group].any(-1) for group in self.gap_columns], -1).astype(float)

    @functools.cached_property
    def gap_columns(self) -> list[np.ndarray]:
        """The number columns that had no empty cell in the example, in at most `_MOST_GAPS` groups of neighbours."""
        full = [at for at, column in enumerate(self.columns) if column.levels is None and not column.has_empty]
        return np.array_split(full, min(len(full), _MOST_GAPS)) if full else []

    @property
    def gap_names(self) -> tuple[str, ...]:
        """The names of what `gaps` returns."""
        return tuple(" or ".join(str(self.names[at]) for at in group) for group in self.gap_columns)

    def filled(self, raw: Float[ArrayLike, "... width"]) -> Float[Array, "... width"]:
        """The raw encoding with each empty number replaced by the example's mean."""
        if not self.columns:
            return jnp.asarray(raw)
        return jnp.where(jnp.isnan(raw), np.array([column.mean for column in self.columns]), raw)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of what `features` returns, such as `age` and `device=phone`."""
        return tuple(feature.name for feature in self._features) or self.names

    def decode(self, raw: Float[np.ndarray, "... width"]) -> dict[ColumnName, np.ndarray]:
        """The columns behind encoded rows."""
        columns = self.columns or map(Column, self.names)
        return {column.name: column.decode(np.asarray(raw)[..., index]) for index, column in enumerate(columns)}

    def to_data(self) -> dict[str, Any]:
        """Plain data for JSON."""
        columns = [
            dataclasses.asdict(column) | {"levels": None if column.levels is None else list(column.levels)}
            for column in self.columns
        ]
        return {"width": self.width, "columns": columns}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_data`."""
        columns = [
            Column(**column | {"levels": None if column["levels"] is None else tuple(column["levels"])})
            for column in data["columns"]
        ]
        return cls(data["width"], tuple(columns))

    @functools.cached_property
    def _features(self) -> list[_Feature]:
        features = []
        for source, column in enumerate(self.columns):
            if column.levels is None:
                features.append(_Feature(str(column.name), source, mean=column.mean, sd=column.sd))
                if column.has_empty:
                    features.append(_Feature(f"{column.name}=(empty)", source, marks_empty=True))
            for code, level in enumerate(column.levels or ()):
                features.append(_Feature(f"{column.name}={'(empty)' if level is None else level}", source, code))
        return features

    @property
    def _wanted(self) -> str:
        if self.columns:
            return f"the columns {cells.listed(self.names)}"
        return f"a vector of length {self.width}" if self.width else "no context"

    def _wrong_shape(self, shape: tuple[int, ...]) -> ValueError:
        return ValueError(
            f"the context has shape {shape}, but the model was built for {self._wanted}; "
            "pass that, or build the model with another `context`"
        )

    def _numbers(self, context: TableLike) -> np.ndarray:
        if self.width > 1 and (titles := titles_in(context)):
            context = in_entry_order(context, self.titled(titles).titles, self.names)
        try:
            return np.asarray(context, float)
        except TypeError, ValueError, OverflowError:
            grid = np.array(context, object)
        for index, cell in np.ndenumerate(grid):
            if not cells.is_cell(cell):
                raise ValueError(f"the context's rows differ in form; each must be {self._wanted}")
            if not cells.is_number(cell):
                raise ValueError(
                    f"{_place(index)}: {cell!r} is not a number; correct it, or build the model with an example table"
                )
        raise ValueError(f"the context holds a number too large for a float; pass {self._wanted}")

    def _finite(self, numbers: np.ndarray) -> np.ndarray:
        # A finite sum proves that every number is finite, and needs no temporary array as large as the batch.
        with np.errstate(all="ignore"):
            is_finite = math.isfinite(numbers.sum()) or np.isfinite(numbers).all()
        if not is_finite:
            index = tuple(np.argwhere(~np.isfinite(numbers))[0].tolist())
            raise ValueError(f"{_place(index)}: {numbers[index]} is not a finite number; correct it")
        return numbers

    def _one_from_table(self, context: TableLike, arms: LiveArms) -> np.ndarray:
        mapping = context if type(context) is dict else cells.as_mapping(context)
        if mapping is None:
            if cells.is_cell(context):
                context = [context]
            if cells.as_frame(context) is not None or not all(map(cells.is_cell, context)):
                return self._rows_to_arms(self._many(context, NO_ARMS), arms, context)
            if len(context) != self.width:
                raise self._wrong_shape((len(context),))
            mapping = dict(zip(self.names, context, strict=True))
        try:
            return np.array([column.encode(mapping[column.name]) for column in self.columns], float)
        except KeyError:
            if self._is_by_label(mapping, arms):
                return self._by_label(mapping, arms)
        except ValueError:
            if all(cells.is_cell(mapping.get(name)) for name in self.names):
                raise
        # Some columns hold a cell for each arm, and the others hold one for all.
        row = {
            name: in_arm_order(mapping[name], arms.labels, f"column {name!r}")
            for name in cells.require(mapping, self.names)
        }
        count = max((len(value) for value in row.values() if not cells.is_cell(value)), default=1)
        table = {name: [value] * count if cells.is_cell(value) else value for name, value in row.items()}
        return self._rows_to_arms(self._many(table, NO_ARMS), arms)

    def _is_by_label(self, mapping: Mapping[ColumnName | Label, TableLike], arms: LiveArms) -> bool:
        has_columns = bool(self.columns) and all(name in mapping for name in self.names)
        return not has_columns and max(map(Lookup(list(mapping)).find_spelled, arms.labels), default=NOWHERE) != NOWHERE

    def _by_label(
        self, mapping: Mapping[ColumnName | Label, TableLike], arms: LiveArms, many: bool = False
    ) -> np.ndarray:
        live, keys, contexts = arms.labels, Lookup(list(mapping)), list(mapping.values())
        missing = [label for label in live if keys.find_spelled(label) == NOWHERE]
        if len(missing) == len(live):
            raise ValueError(
                f"the context is a mapping with the keys {cells.listed(list(mapping))}, but the model was built for "
                f"{self._wanted}; pass that, or build the model with an example table"
            )
        if missing:
            raise ValueError(f"there is no context for arm {cells.listed(missing)}; pass one for every arm")
        parts, schema = [], self.titled(titles_in(mapping))
        for label in live:
            context = contexts[keys.find_spelled(label)]
            try:
                parts.append(schema._many(context, NO_ARMS) if many else schema.encode_one(context))
            except ValueError as error:
                raise ValueError(f"arm {label!r}, {error}") from None
        if len({part.shape for part in parts}) > 1:
            raise ValueError("the arms have different numbers of contexts; pass one for every arm in every row")
        return _at_positions(np.stack(parts, axis=-2), arms)

    def _rows_to_arms(self, rows: np.ndarray, arms: LiveArms, table: TableLike = None) -> np.ndarray:
        if len(rows) == 1:
            return rows[0]
        order = row_order(table, arms.labels, "the context")
        return _at_positions(rows if order is None else rows[order], arms)

    def _many(self, contexts: TableLike, arms: LiveArms) -> np.ndarray:
        if cells.is_cell(contexts):
            raise ValueError(f"contexts is {contexts!r}; pass one context for each row")
        if isinstance(contexts, Mapping) and (not self.columns or self._is_by_label(contexts, arms)):
            return self._by_label(contexts, arms, many=True)
        if isinstance(contexts, list | tuple):
            if not contexts:
                return np.empty((0, self.width))
            if self._needs_row_by_row(contexts[0]):
                return self._row_by_row(contexts, arms)
        if self.columns:
            return self._many_from_table(contexts, arms)
        numbers = self._numbers(contexts)
        if numbers.ndim == 1 and (self.width == 1 or not len(numbers)):
            numbers = numbers.reshape(len(numbers), self.width)
        if numbers.ndim not in (2, 3) or numbers.shape[-1] != self.width:
            raise self._wrong_shape(numbers.shape)
        return self._finite(numbers) if numbers.ndim == 2 else _at_positions(self._finite(numbers), arms)

    def _needs_row_by_row(self, first: TableLike) -> bool:
        """Whether a list that starts with this context is neither an array nor a list of plain table rows."""
        if not self.columns:
            return first is None or isinstance(first, Mapping) or cells.header(first) is not None
        row = cells.as_mapping(first)
        return row is None or not all(name in row and cells.is_cell(row[name]) for name in self.names)

    def _row_by_row(self, contexts: TableLike, arms: LiveArms) -> np.ndarray:
        rows, schema = [], self.titled(titles_in(contexts))
        for number, context in enumerate(contexts):
            try:
                rows.append(schema.encode_one(context, arms))
            except ValueError as error:
                raise ValueError(f"row {number}, {error}") from None
        shape = max((row.shape for row in rows), key=len, default=(self.width,))
        return np.array([np.broadcast_to(row, shape) for row in rows]).reshape(len(rows), *shape)

    def _many_from_table(self, contexts: TableLike, arms: LiveArms) -> np.ndarray:
        table = cells.columns_of(contexts, self.names)
        if table is None:
            grid = np.asarray(contexts)
            if grid.ndim != 2:
                return self._row_by_row(grid, arms)
            if grid.shape[1] != self.width:
                raise self._wrong_shape(grid.shape)
            table = dict(zip(self.names, grid.T, strict=True))
        return np.stack([column.encode_many(table[column.name]) for column in self.columns], axis=-1)


def _at_positions(per_arm: np.ndarray, arms: LiveArms) -> np.ndarray:
    """Spread the live arms' contexts over all positions. A spare position borrows a live arm's, to stay valid."""
    live = arms.mask
    if per_arm.shape[-2] != live.sum():
        fix = f"one, or one for each of the {live.sum()} arms" if live.any() else "one"
        raise ValueError(f"got {per_arm.shape[-2]} contexts for one round; pass {fix}")
    return per_arm if live.all() else per_arm[..., np.maximum(np.cumsum(live) - 1, 0), :]


def _place(index: tuple[int, ...]) -> str:
    axes = {1: ("column",), 2: ("row", "column")}.get(len(index), ("row", "arm", "column"))
    return ", ".join(f"{axis} {at}" for axis, at in zip(axes, index or (0,), strict=False)) + " of the context"
