"""The forms that a table may take, reduced to NumPy columns and plain cells."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Number
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

# A table, column or context in any form that users pass: a frame, series, xarray, array, list or mapping. These have
# no common base class, so the code that takes one finds out at run time which it is.
type TableLike = Any
# One entry of such a table, before it is checked.
type Cell = Any
# Nearly always text, but pandas lets any hashable value name a column.
type ColumnName = Any


class BadCell(ValueError):
    """A cell that cannot be used. It keeps its row, so that a reader of chunks can renumber it for the whole log."""

    def __init__(self, row: int | None, column: ColumnName, problem: str) -> None:
        super().__init__(row, column, problem)
        self.row, self.column, self.problem = row, column, problem

    def __str__(self) -> str:
        return f"{'' if self.row is None else f'row {self.row}, '}column {self.column!r}: {self.problem}"


def plain(cell: Cell) -> Cell:
    """The Python value of a NumPy or JAX scalar. A float32 gives the number that it prints as, such as 19.99."""
    if getattr(cell, "ndim", None) != 0:
        return cell
    return float(str(np.float32(cell))) if cell.dtype == np.float32 else cell.item()


def is_number(cell: object) -> bool:
    """Whether a cell holds a real number or a boolean."""
    return isinstance(cell, Number | np.bool_) and not isinstance(cell, complex)


def is_empty(cell: object) -> bool:
    """Whether a cell is None, NaN, pandas' NA or the empty string."""
    if cell is None or isinstance(cell, str):
        return not cell
    return (plain(cell) == plain(cell)) is not True


def is_cell(value: object) -> bool:
    """Whether a value is a single cell, as opposed to a row or a column of them."""
    return isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0 or not hasattr(value, "__len__")


def as_frame(table: TableLike) -> nw.DataFrame | None:
    """A pandas, Polars or Arrow table behind one interface, or None for anything else."""
    return nw.from_native(table, eager_only=True) if nw.dependencies.is_into_dataframe(table) else None


def header(table: TableLike) -> list[ColumnName] | None:
    """A frame's column names, or None for anything else. Unlike `as_frame`, it allows duplicate names."""
    if isinstance(table, pd.DataFrame):
        return list(table.columns)
    return None if (frame := as_frame(table)) is None else frame.columns


def as_pandas(frame: nw.DataFrame) -> pd.DataFrame:
    """A frame of any library as one of pandas. The libraries' own conversions need PyArrow."""
    if frame.implementation.is_pandas():
        return frame.to_native()
    columns = {
        name: np.fromiter(series.to_list(), object) if series.dtype.is_nested() else series_cells(series)
        for name, series in frame.to_dict().items()
    }
    named = {name: "category" for name, dtype in frame.schema.items() if dtype in (nw.Categorical, nw.Enum)}
    return pd.DataFrame(columns).astype(named)


def as_mapping(row: TableLike) -> Mapping[ColumnName, Cell] | None:
    """A mapping, a named tuple or a pandas row as a mapping, or None for anything else."""
    if isinstance(row, Mapping):
        return row
    if nw.dependencies.is_pandas_series(row):
        return row.to_dict()
    return row._asdict() if hasattr(row, "_asdict") else None


def as_column(cells: TableLike, what: str) -> np.ndarray:
    """A one-dimensional array. A list's cells keep their own types, where NumPy would turn a mix into text."""
    if nw.dependencies.is_into_series(cells):
        column = series_cells(nw.from_native(cells, series_only=True))
    elif hasattr(cells, "__array__"):
        column = np.asarray(cells)
    elif is_cell(cells) or isinstance(cells, Mapping | set | frozenset):
        raise ValueError(f"{what} is {cells!r}; pass a list with one entry for each row")
    else:
        column = np.array(list(cells), dtype=object)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        raise ValueError(f"{what} has shape {column.shape}; pass one entry for each row")
    return column


def series_cells(series: nw.Series) -> np.ndarray:
    """A series as an array. Integers with empty cells stay integers, since floats would merge large ones."""
    column = series.to_numpy()
    is_rounded = column.dtype.kind == "f" and not series.dtype.is_float() and (np.abs(column) >= 2**53).any()
    return np.array(series.to_list(), object) if is_rounded else column


def distinct(column: np.ndarray, what: str) -> tuple[np.ndarray, list[Cell]]:
    """Each cell's code and the values that the codes index. The last value is None, for missing cells."""
    try:
        codes, values = pd.factorize(column.astype(object) if column.dtype.kind in "UST" else column)
    except TypeError:
        raise ValueError(f"{what} holds lists or mappings; each entry must be one name or number") from None
    return codes, [*map(plain, values if values.dtype == np.float32 else values.tolist()), None]


def columns_of(table: TableLike, names: Sequence[ColumnName] | None = None) -> dict[ColumnName, np.ndarray] | None:
    """The columns `names` (by default all) of a frame, a mapping of columns or a list of rows; else None."""
    frame = as_frame(table)
    if frame is not None:
        return {name: series_cells(frame.get_column(name)) for name in require(frame.columns, names)}
    if isinstance(table, Mapping):
        columns = {name: as_column(table[name], f"column {name!r}") for name in require(table, names)}
        if len({len(column) for column in columns.values()}) > 1:
            lengths = {name: len(column) for name, column in columns.items()}
            raise ValueError(f"the columns differ in length ({lengths}); give each one cell for every row")
        return columns
    if not isinstance(table, list | tuple) or not table or as_mapping(table[0]) is None:
        return None
    rows = [as_mapping(row) or {} for row in table]
    names = list(rows[0]) if names is None else names
    try:
        return {name: as_column([row[name] for row in rows], f"column {name!r}") for name in names}
    except KeyError:
        for number, row in enumerate(rows):
            require(row, names, f"row {number}")
        raise


def declared_levels(table: TableLike, name: ColumnName) -> list[Cell] | None:
    """The levels that a frame declares for a categorical column, or None if the column is of another type."""
    frame = as_frame(table)
    if frame is None:
        return None
    series = frame.get_column(name)
    if series.dtype not in (nw.Categorical, nw.Enum):
        return None
    # Polars shares one list of categories among all its categorical columns.
    is_own_list = series.dtype == nw.Enum or frame.implementation.is_pandas_like()
    return series.cat.get_categories().to_list() if is_own_list else []


def require(
    present: Collection[ColumnName], names: Sequence[ColumnName] | None, where: str = "the context"
) -> list[ColumnName]:
    """The wanted names, or all that are present; an error names any that are missing."""
    if names is None:
        return list(present)
    missing = [name for name in names if name not in present]
    if missing:
        raise ValueError(
            f"{where} lacks the column {listed(missing)} (it has {listed(list(present))}); add it, even if empty"
        )
    return list(names)


def listed(values: Sequence[object], most: int = 12) -> str:
    """Values for a message, cut short if they are many."""
    shown = ", ".join(map(repr, values[:most])) or "none"
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"
