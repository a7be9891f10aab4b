"""Mappings, tables and masks that are keyed by arm, put in the arms' order."""

from collections.abc import Hashable, Mapping, Sequence

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import xarray as xr

from bayesbandits.data import cells
from bayesbandits.data.cells import Cell, TableLike
from bayesbandits.data.labels import NOWHERE, Lookup
from bayesbandits.data.records import Label


def in_arm_order(given: TableLike, labels: Sequence[Label], what: str) -> TableLike:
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


def row_order(
    table: TableLike, labels: Sequence[Label], what: str, among_more: bool = False, axis: str = ""
) -> list[int] | None:
    """Each arm's row in a table whose index, or column `arm`, holds the arms' labels; None for any other table.

    An unnamed index of integers may hold row numbers that a filter or a sort has left. It is read as labels only if it
    holds exactly the arms' labels, or, with `among_more`, at least those. An ambiguous index is an error.
    """
    if (column := _arm_column(table, labels)) is not None:
        return _order(column, labels, what)
    if (index := _index(table)) is None:
        return None
    keys = _keys_in(index)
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
        f"the index of {what} is {cells.listed(keys)}, which may be a count or name the arms "
        f"{cells.listed(labels)}; pass it through .rename_axis('arm'{axis}) if those are labels, or "
        f".set_axis(arms{axis}) if it is in the arms' order"
    )


def is_labelled(table: TableLike, labels: Sequence[Label]) -> bool:
    """Whether a table's rows are certainly labelled by arm. If the arms are 0, 1, 2, ..., the index needs a name."""
    index = _index(table)
    in_doubt = index is not None and _may_count_rows(index) and set(labels) == set(range(len(labels)))
    return _arm_column(table, labels) is not None or (
        not in_doubt and row_order(table, labels, "the context") is not None
    )


def columns_in_arm_order(table: TableLike, labels: Sequence[Label], what: str) -> TableLike:
    """A frame or xarray with a column for each arm, as an array in the order of `labels`. All else is left as it is."""
    if isinstance(table, xr.DataArray):
        table = table.transpose(..., "arm") if "arm" in table.dims else table
    elif cells.as_frame(table) is None:
        return table
    elif not nw.dependencies.is_pandas_dataframe(table):
        columns = cells.columns_of(table) or {}
        table = xr.DataArray(np.column_stack(list(columns.values())), {"arm": list(columns)}, ("row", "arm"))
    order = row_order(table[:0].T if table.ndim == 2 else table, labels, f"the columns of {what}", axis=", axis=1")
    return np.asarray(table)[..., slice(None) if order is None else order]


def mask_in_arm_order(available: TableLike, labels: Sequence[Label]) -> TableLike:
    """A table of truth values with a column for each arm, as a mask over `labels`. All else is left as it is."""
    if isinstance(available, Mapping) and not any(map(cells.is_cell, available.values())):
        available = pd.DataFrame(available)
    if cells.as_frame(available) is None and not (isinstance(available, xr.DataArray) and available.ndim == 2):
        return available
    keys = keys_of(available.T) if isinstance(available, xr.DataArray) else cells.header(available)
    if keys and all(isinstance(key, str) for key in keys) and _order(keys, labels, "available") is None:
        raise ValueError(
            f"available has the columns {cells.listed(keys)}; name them by the arms, {cells.listed(labels)}"
        )
    table = columns_in_arm_order(available, labels, "available")
    if not np.isin(table, (0, 1)).all():
        raise ValueError("available is a table, but not of True and False; pass such a mask, or lists of labels")
    return table.astype(bool)


def marked_labels(available: TableLike) -> TableLike:
    """The keys that a mapping or a series marks True or 1, or else the collection itself."""
    keys = keys_of(available)
    if keys is None:
        return available
    is_mapping = isinstance(available, Mapping)
    marks = [*map(cells.plain, available.values() if is_mapping else available)]
    if not all(cells.is_cell(mark) and (cells.is_empty(mark) or mark in (0, 1)) for mark in marks):
        return available
    # A filtered series of the arm labels 0 and 1 looks like a mask, but is a list of arms.
    lists_arms = not is_mapping and {*map(type, [*keys, *marks])} == {int} and len(set(marks)) == len(marks)
    if lists_arms or all(map(cells.is_empty, marks)):
        return available
    return [key for key, mark in zip(keys, marks, strict=True) if not cells.is_empty(mark) and mark]


def keys_of(given: TableLike) -> list[Cell] | None:
    """The keys of a mapping, or the index of a pandas table or xarray unless it only counts the rows."""
    if isinstance(given, Mapping):
        return list(given)
    index = _index(given)
    return None if index is None or _only_counts(index) else _keys_in(index)


def _keys_in(index: pd.Index) -> list[Hashable]:
    return [*map(cells.plain, index.to_numpy())]


def _index(table: TableLike) -> pd.Index | None:
    if isinstance(table, xr.DataArray):
        return table.indexes.get(table.dims[0]) if table.ndim else None
    is_pandas = nw.dependencies.is_pandas_dataframe(table) or nw.dependencies.is_pandas_series(table)
    return table.index if is_pandas else None


def _arm_column(table: TableLike, labels: Sequence[Label]) -> list[Cell] | None:
    """A frame's column `arm`, if it holds each label once."""
    if "arm" not in (cells.header(table) or ()) or len(table) != len(labels):
        return None
    column = [*map(cells.plain, cells.as_column(table["arm"], "the column 'arm'"))]
    return column if all(map(cells.is_cell, column)) and set(column) == set(labels) else None


def _may_count_rows(index: pd.Index) -> bool:
    return index.name is None and index.dtype.kind in "iu"


def _only_counts(index: pd.Index) -> bool:
    """Whether this is pandas' default index. Evenly spaced labels, such as 49 and 99, are kept as a range too."""
    return index.name is None and (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)


def _order(keys: Sequence[Hashable], labels: Sequence[Label], what: str) -> list[int] | None:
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
