"""Matching by label: which arm, level or column a value names, and which entry of a keyed table belongs to it."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import xarray as xr

from bayesbandits.tables import cells

NOWHERE = -1
# Without leading zeros, which make a code of `02134`.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?")


def loosely(text: str) -> str:
    """What two spellings of one word have in common."""
    return unicodedata.normalize("NFKC", text).strip().casefold().rstrip(".")


class Lookup:
    """Finds values among labels, of which None is never found. A value that could mean two labels finds neither."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self._labels = labels
        self.positions = {label: position for position, label in enumerate(labels) if label is not None}

    def find(self, value: Any) -> int:
        """The position of the label that equals the value, as far as a float32 can tell; or `NOWHERE`."""
        value = cells.plain(value)
        if value in self.positions or not isinstance(value, float):
            return self.positions.get(value, NOWHERE)
        position = self._by_number.get(_number(value), NOWHERE)
        return NOWHERE if position == NOWHERE or isinstance(self._labels[position], str) else position

    def find_spelled(self, value: Any) -> int:
        """The same, or else the label that the value spells in another case or type: `Phone`, or `2.0` for `"2"`."""
        if (position := self.find(value)) != NOWHERE or cells.is_empty(value):
            return position
        value = cells.plain(value)
        if (position := self._by_text.get(loosely(str(value)), NOWHERE)) != NOWHERE:
            return position
        position = self._by_number.get(number := _number(value), NOWHERE)
        # As texts, `1.10` and `1.1` may be two versions.
        both_text = position != NOWHERE and isinstance(value, str) and isinstance(self._labels[position], str)
        return NOWHERE if both_text and number % 1 else position

    @functools.cached_property
    def _by_text(self) -> dict[Any, int]:
        return _unambiguous((loosely(str(label)), position) for label, position in self.positions.items())

    @functools.cached_property
    def _by_number(self) -> dict[Any, int]:
        return _unambiguous((_number(label), position) for label, position in self.positions.items())


def _unambiguous(pairs: Iterable[tuple[Any, int]]) -> dict[Any, int]:
    found: dict[Any, int] = {None: NOWHERE}
    for key, position in pairs:
        found[key] = NOWHERE if key in found else position
    return found


def _number(value: Any) -> Any:
    """The number that a value is or spells, as it was before any rounding to float32; None if there is none."""
    if isinstance(value, str):
        match = _PLAIN_NUMBER.fullmatch(value.strip())
        return match and (_number(float(match[0])) if match[2] else int(match[0]))
    if isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value:
        return cells.plain(np.float32(value))
    return value if isinstance(value, int | float) else None


def in_arm_order(given: Any, labels: Sequence[Any], what: str) -> Any:
    """A mapping, table or xarray that is keyed by arm, in the order of `labels`. All else is left as it is."""
    if isinstance(given, Mapping):
        keys, values = Lookup(list(given)), list(given.values())
        if not (all(map(cells.is_cell, values)) or any(keys.find(label) != NOWHERE for label in labels)):
            # A mapping of columns, each of which may be keyed.
            return {name: in_arm_order(column, labels, what) for name, column in given.items()}
        order = _order(list(given), labels, what)
        return given if order is None else [values[at] for at in order]
    order = row_order(given, labels, what, among_more=True)
    if order is None:
        return given
    return given.iloc[order] if hasattr(given, "iloc") else given[order]


def row_order(table: Any, labels: Sequence[Any], what: str, among_more: bool = False) -> list[int] | None:
    """Each arm's row in a table whose index, or column `arm`, holds the arms' labels; None for any other table.

    An unnamed index of integers may hold row numbers that a filter or a sort has left. It counts as labels if it holds
    just those, or with `among_more`, all of them.
    """
    if (column := _arm_column(table, labels)) is not None:
        return _order(column, labels, what)
    if (index := _index(table)) is None:
        return None
    keys = [*map(cells.plain, index.to_numpy())]
    if not _may_count_rows(index):
        return _order(keys, labels, what)
    shared, counting = len(set(keys) & set(labels)), set(range(len(keys)))
    if shared == len(labels) and not _only_counts(index):
        return _order(keys, labels, what) if among_more or len(keys) == len(labels) else None
    if len(keys) != len(labels) or 2 * shared < len(labels) or list(labels) == sorted(counting):
        return None
    if shared < len(labels) and set(keys) == counting:
        return None
    raise ValueError(
        f"the index of {what} is {cells.listed(keys)}, which may count its rows or name the arms "
        f"{cells.listed(labels)}; pass it through .rename_axis('arm') if those are labels, or .set_axis(arms) if its "
        "rows are in the arms' order"
    )


def is_labelled(table: Any, labels: Sequence[Any]) -> bool:
    """Whether a table's rows are surely labelled by arm. Where the arms are 0, 1, 2, that takes a named index."""
    index = _index(table)
    in_doubt = index is not None and _may_count_rows(index) and set(labels) == set(range(len(labels)))
    return _arm_column(table, labels) is not None or (
        not in_doubt and row_order(table, labels, "the context") is not None
    )


def columns_in_arm_order(table: Any, labels: Sequence[Any], what: str) -> Any:
    """A frame or xarray with a column for each arm, as an array in the order of `labels`. All else is left as it is."""
    if isinstance(table, xr.DataArray):
        table = table.transpose(..., "arm") if "arm" in table.dims else table
    elif cells.as_frame(table) is None:
        return table
    elif not nw.dependencies.is_pandas_dataframe(table):
        columns = cells.columns_of(table) or {}
        table = xr.DataArray(np.column_stack(list(columns.values())), {"arm": list(columns)}, ("row", "arm"))
    order = row_order(table.T, labels, what)
    return np.asarray(table)[..., slice(None) if order is None else order]


def mask_in_arm_order(available: Any, labels: Sequence[Any]) -> Any:
    """A table of truth values with a column for each arm, as a mask over `labels`. All else is left as it is."""
    if isinstance(available, Mapping) and not any(map(cells.is_cell, available.values())):
        available = pd.DataFrame(available)
    if cells.as_frame(available) is None and not (isinstance(available, xr.DataArray) and available.ndim == 2):
        return available
    keys = keys_of(available.T) if isinstance(available, xr.DataArray) else list(available.columns)
    if keys and all(isinstance(key, str) for key in keys) and _order(keys, labels, "available") is None:
        raise ValueError(
            f"available has the columns {cells.listed(keys)}; name them by the arms, {cells.listed(labels)}"
        )
    table = columns_in_arm_order(available, labels, "available")
    if not np.isin(table, (0, 1)).all():
        raise ValueError("available is a table, but not of True and False; pass such a mask, or lists of labels")
    return table.astype(bool)


def marked_labels(available: Any) -> Any:
    """The keys that a mapping or a series marks True or 1, or else the collection itself."""
    keys = keys_of(available)
    if keys is None:
        return available
    is_mapping = isinstance(available, Mapping)
    marks = [*map(cells.plain, available.values() if is_mapping else available)]
    if not all(cells.is_cell(mark) and (cells.is_empty(mark) or mark in (0, 1)) for mark in marks):
        return available
    # A series may list the arms 0 and 1, under the row numbers that a filter has left.
    lists_arms = not is_mapping and {*map(type, [*keys, *marks])} == {int} and len(set(marks)) == len(marks)
    if lists_arms or all(map(cells.is_empty, marks)):
        return available
    return [key for key, mark in zip(keys, marks, strict=True) if not cells.is_empty(mark) and mark]


def listed_in(text: str, arms: Lookup) -> list[Any]:
    """The entries of a list of arms that was saved as text: in JSON, as Python prints it, or as `a|b` or `{a,b}`."""
    if arms.find_spelled(text) != NOWHERE:
        return [text]
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            if text.startswith(("[", "(")) and all(map(cells.is_cell, entries := list(parse(text)))):
                return entries
    separator = next((mark for mark in "|;" if mark in text), ",")
    return [entry.strip().strip("'\"") for entry in text.strip("[](){}").split(separator)]


def keys_of(given: Any) -> list[Any] | None:
    """The keys of a mapping, or the index of a pandas table or xarray unless it only counts the rows."""
    if isinstance(given, Mapping):
        return list(given)
    index = _index(given)
    return None if index is None or _only_counts(index) else [*map(cells.plain, index.to_numpy())]


def _index(table: Any) -> Any:
    if isinstance(table, xr.DataArray):
        return table.indexes.get(table.dims[0]) if table.ndim else None
    is_pandas = nw.dependencies.is_pandas_dataframe(table) or nw.dependencies.is_pandas_series(table)
    return table.index if is_pandas else None


def _arm_column(table: Any, labels: Sequence[Any]) -> list[Any] | None:
    """A frame's column `arm`, if it holds each label once."""
    frame = cells.as_frame(table)
    if frame is None or "arm" not in frame.columns or len(frame) != len(labels):
        return None
    column = [*map(cells.plain, cells.series_cells(frame.get_column("arm")))]
    return column if all(map(cells.is_cell, column)) and set(column) == set(labels) else None


def _may_count_rows(index: Any) -> bool:
    return index.name is None and index.dtype.kind in "iu"


def _only_counts(index: Any) -> bool:
    """Whether this is pandas' default index. Evenly spaced labels, such as 49 and 99, are kept as a range too."""
    return index.name is None and (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)


def _order(keys: list[Any], labels: Sequence[Any], what: str) -> list[int] | None:
    """Each label's place among the keys; None if the keys are not labels."""
    lookup = Lookup(keys)
    order = [lookup.find_spelled(label) for label in labels]
    missing = [label for label, place in zip(labels, order, strict=True) if place == NOWHERE]
    if len(missing) == len(labels):
        return None
    if missing:
        raise ValueError(f"{what} lacks arm {cells.listed(missing)} (it has {cells.listed(keys)}); give each an entry")
    if len(lookup.positions) < len(keys) or len(set(order)) < len(order):
        raise ValueError(f"{what} has an arm twice among {cells.listed(keys)}; give each arm one entry")
    return order
