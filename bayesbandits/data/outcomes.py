"""Outcomes as users give them: one number or column, or several by name. Of several, an absent one is NaN."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from bayesbandits.data import cells
from bayesbandits.data.cells import BadCell, TableLike
from bayesbandits.data.checks import finite_number
from bayesbandits.data.columns import Column

# Known at once, for the sake of a live round.
_NUMBERS = (int, float, np.generic)


def checked_names(names: object) -> tuple[str, ...]:
    """A model's `outcomes`. A single name may come without its list."""
    listed = [names] if isinstance(names, str) else list(names) if isinstance(names, Sequence | np.ndarray) else []
    if not listed or not all(isinstance(name, str) and name for name in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"outcomes is {names!r:.80}; list the names of the observed sites, each once, such as ['y']")
    return tuple(map(str, listed))


def one_row(given: object, names: Sequence[str], what: str = "the outcome") -> tuple[float, ...]:
    """One decision's outcomes, from a mapping by name. A model's only outcome may be a plain number."""
    row = None if isinstance(given, _NUMBERS) else cells.as_mapping(given)
    if len(names) == 1 and (row is None or names[0] not in row):
        return (finite_number(given, what),)
    if row is None:
        raise ValueError(
            f"{what} is {given!r:.80}, but the model has the outcomes {cells.listed(names)}; pass a mapping from "
            f"their names to numbers, such as {{{names[0]!r}: 0}}, and leave out any that is absent"
        )
    if unknown := [name for name in row if name not in names]:
        raise ValueError(f"{what} names {cells.listed(unknown)}, which the model lacks; use {cells.listed(names)}")
    return tuple(
        np.nan if len(names) > 1 and _is_absent(row.get(name)) else finite_number(row[name], f"{what} {name!r}")
        for name in names
    )


def table(given: TableLike, names: Sequence[str]) -> Float[np.ndarray, "rows outcomes"]:
    """Many rows' outcomes, from a frame, a mapping of columns or a list of mappings. A lone one may be a column.

    A table may have other columns too if it has all of these. Otherwise they may be misspelt, and are refused.
    """
    present = names_in(given)
    if len(names) == 1:
        return _only_column(_columns(given, names)[names[0]] if present and names[0] in present else given)[:, None]
    if present is None:
        raise ValueError(
            f"the model has the outcomes {cells.listed(names)}; pass a table with a column of each name, with empty "
            "cells for those that are absent"
        )
    if (missing := [name for name in names if name not in present]) and not set(present) <= set(names):
        raise ValueError(
            f"the outcomes lack the column {cells.listed(missing)} (they have {cells.listed(present)}); add it, even "
            "if empty, or pass only the model's outcomes"
        )
    if isinstance(given, list | tuple) and not set(present) <= set(names):
        for at, row in enumerate(_rows(given)):
            if (unknown := [name for name in row if name not in names]) and not set(names) <= set(row):
                raise BadCell(at, "outcome", f"the model lacks {cells.listed(unknown)}; use {cells.listed(names)}")
    columns = _columns(given, [name for name in names if name in present])
    count = len(next(iter(columns.values()))) if columns else len(given)
    absent = np.full(count, np.nan)
    return np.column_stack([Column(name).encode_many(columns.get(name, absent)) for name in names])


def names_in(given: TableLike) -> list[object] | None:
    """The names of a table's columns; None for anything else."""
    if isinstance(given, list | tuple):
        if given and cells.as_mapping(given[0]) is None:
            return None
        return list(dict.fromkeys(name for row in _rows(given) for name in row))
    return list(given) if isinstance(given, Mapping) else cells.header(given)


def titles(names: Iterable[str], taken: Collection[str]) -> list[str]:
    """The columns for several outcomes, in a table whose own columns have these names."""
    return [f"outcome_{name}" if name in taken else name for name in names]


def in_words(names: Sequence[str], outcomes: Sequence[float] | np.ndarray) -> str:
    """One decision's outcomes, for a message."""
    if len(names) == 1:
        return f"{outcomes[0]:g}"
    pairs = zip(names, outcomes, strict=True)
    return ", ".join(f"{name}={outcome:g}" for name, outcome in pairs if not np.isnan(outcome)) or "absent"


def _is_absent(cell: object) -> bool:
    return cells.is_cell(cell) and cells.is_empty(cell)


def _rows(given: Sequence[object]) -> list[TableLike]:
    rows = list(map(cells.as_mapping, given))
    for at in [at for at, row in enumerate(rows) if row is None][:1]:
        raise BadCell(at, "outcome", f"{given[at]!r:.80} is not a mapping by name, as the other rows are; pass one")
    return rows


def _columns(given: TableLike, names: Sequence[str]) -> dict[str, np.ndarray]:
    if isinstance(given, list | tuple):
        rows = _rows(given)
        return {name: cells.as_column([row.get(name) for row in rows], f"column {name!r}") for name in names}
    return cells.columns_of(given, names) or {}


def _only_column(outcomes: object) -> np.ndarray:
    column = np.asarray(outcomes)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        raise ValueError(f"outcomes have shape {column.shape}; pass one number for each row")
    if column.dtype.kind not in "biuf":
        for row, cell in enumerate(column.tolist()):
            try:
                float(cell)
            except TypeError, ValueError:
                raise BadCell(row, "outcome", f"{cell!r} is not a number; correct or drop it") from None
    return column.astype(float, copy=False)
