"""A run of rows from any kind of log, which turns its cells into what a model takes and knows where they came from."""

import contextlib
import dataclasses
import difflib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pandas as pd

from bayesbandits.agent.row_ids import id_texts
from bayesbandits.data import BadCell, Schema, cells
from bayesbandits.data.labels import loosely
from bayesbandits.data.records import Label
from bayesbandits.data.times import ISO, MOST_SECONDS, seconds_of
from bayesbandits.logs.spelling import Spelling, tidy

# A million cells of text take about 60 MB.
CELLS = 1_000_000


class BadLog(ValueError):
    """A fault in a log, with its place."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Columns of numbers or of text, by name. An empty cell is NaN or the empty text."""

    columns: dict[str, np.ndarray]
    spelling: Spelling
    source: str
    start: int  # the number of rows before these in the source
    size: int
    lines: Sequence[int] | None = None
    # The columns that a frame or a Parquet file declares to be categories, and those that it declares to be text.
    categories: frozenset[str] = frozenset()
    typed_text: frozenset[str] = frozenset()
    # How many empty rows among these were passed over.
    passed_over: int = 0
    # If some rows were left out: each row's place among those that were read.
    offsets: np.ndarray | None = None
    settle: Callable[[str], Spelling] | None = None

    def spelling_of(self, name: str) -> Spelling:
        """How one column spells its numbers."""
        return self.spelling if self.settle is None or self.spelling.is_given else self.settle(name)

    def only(self, kept: np.ndarray) -> Chunk:
        """The rows that a mask selects, which keep their places."""
        columns = {name: column[kept] for name, column in self.columns.items()}
        offsets = np.flatnonzero(kept) if self.offsets is None else self.offsets[kept]
        return dataclasses.replace(self, columns=columns, size=len(offsets), offsets=offsets)

    def place(self, row: int) -> str:
        """Where a user finds a row."""
        row = row if self.offsets is None else int(self.offsets[row])
        number = self.start + row + 1
        return f"{self.source}, " + (f"line {self.lines[row]} (data row {number})" if self.lines else f"row {number}")

    @contextlib.contextmanager
    def located(self, /, **names: str) -> Iterator[None]:
        """Report a bad cell by its place in the source. `names` maps roles, such as `arm`, to their columns."""
        try:
            yield
        except BadCell as bad:
            where = self.source if bad.row is None else self.place(bad.row)
            raise BadLog(f"{where}, column {names.get(bad.column, bad.column)!r}: {bad.problem}") from None

    def numbers(self, name: str) -> np.ndarray:
        """A column that must hold a number in every row."""
        with self.located():
            numbers = self.spelling_of(name).numbers(self.columns[name], name)
            self._require_filled(name, np.isnan(numbers))
        return numbers

    def outcomes(self, names: Sequence[str], required: bool) -> np.ndarray:
        """Columns of outcomes, shaped (rows, outcomes). Unless they are `required`, an empty cell is an absent one."""
        if required:
            return np.column_stack([self.numbers(name) for name in names])
        fix = "correct it, or if it means an absent outcome, leave it empty or name it in `missing=`"
        with self.located():
            return np.column_stack([self.spelling_of(name).numbers(self.columns[name], name, fix) for name in names])

    def quantities(self, name: str) -> np.ndarray:
        """A context column of numbers, which may have empty cells."""
        fix = "correct it, name it in `missing=` if it means an empty cell, or list the column in `categorical=`"
        with self.located():
            return self.spelling_of(name).numbers(self.columns[name], name, fix)

    def times(self, name: str, form: str) -> np.ndarray:
        """A column of times in this form, as seconds since 1970. Numbers count from then, in seconds or finer units."""
        column = self.columns[name]
        numbers = self.spelling.plain_numbers(column) if form == ISO else None
        if numbers is not None and numbers.min() >= MOST_SECONDS / 1000:
            return numbers / 1000.0 ** np.floor(np.log10(numbers / MOST_SECONDS) / 3 + 1)
        if column.dtype == object:
            # Most logs need no tidying, which costs more than the parsing.
            with contextlib.suppress(ValueError):
                return seconds_of(pd.to_datetime(column, format=form), name)
        codes, texts = self.spelling.texts(column)
        with self.located():
            self._require_filled(name, np.array([not text for text in texts])[codes])
            try:
                return seconds_of(texts[: codes.max() + 1], name, form)[codes]
            except BadCell as bad:
                fix = "pass its form, such as `time_format='%d/%m/%Y %H:%M'`, or `time='none'` to do without times"
                raise BadCell(
                    int(np.argmax(codes == bad.row)), name, f"{bad.problem.partition(';')[0]}; {fix}"
                ) from None

    def ids(self, name: str) -> list[str]:
        """A column of row ids."""
        with self.located():
            return id_texts(self.texts(name) if self.columns[name].dtype == object else self.columns[name], name)

    def texts(self, name: str) -> np.ndarray:
        """A column as text."""
        codes, texts = self.spelling.texts(self.columns[name])
        return np.array(texts, object)[codes]

    def labels(self, name: str, labels: Sequence[Label | None], required: bool = True) -> np.ndarray:
        """A column with each cell replaced by the label that it spells, if there is one."""
        codes, texts = self.spelling.texts(self.columns[name])
        found = np.empty(len(texts), object)
        with self.located():
            self._require_filled(name, np.array([required and not text for text in texts])[codes])
            try:
                found[:] = self.spelling_of(name).matching(texts, labels)
            except ValueError as error:
                raise BadCell(None, name, str(error)) from None
        return found[codes]

    def contexts(self, schema: Schema, names: Sequence[str]) -> dict | np.ndarray | None:
        """What a model with this schema takes as contexts, from the columns `names` in the schema's order."""
        if not schema.columns:
            return np.column_stack([self.numbers(name) for name in names]) if names else None
        return {
            column.name: self.quantities(name) if column.levels is None else self._levels(name, column.levels)
            for column, name in zip(schema.columns, names, strict=True)
        }

    def _levels(self, name: str, levels: Sequence[Label | None]) -> np.ndarray:
        found = self.labels(name, levels, required=False)
        if unseen := sorted(set(found) - {*levels, ""}):
            known = cells.listed([level for level in levels if level is not None], 6)
            warnings.warn(
                f"{cells.listed(unseen)} in {name!r} is new, so its effect is unknown; the model has {known}",
                stacklevel=2,
            )
        return found

    @staticmethod
    def _require_filled(name: str, empty: np.ndarray) -> None:
        if empty.any():
            raise BadCell(int(empty.argmax()), name, "the cell is empty; fill it in or drop that row")


class Part(Protocol):
    """A piece of a log that can be read by itself, on any machine that sees it."""

    def header(self) -> list[str]:
        """The columns' names."""

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, with these columns."""


def title_in(header: Sequence[str], name: str) -> str | None:
    """How a header spells this name, in whatever letter case; None if it has no such column."""
    return name if name in header else next((title for title in header if loosely(title) == loosely(name)), None)


def positions(header: Sequence[str], names: Sequence[str], source: str) -> Mapping[str, int]:
    """Where each name is in a header. Letter case counts only where it tells two columns apart."""
    found = {}
    for name in names:
        exact = [at for at, title in enumerate(header) if title == tidy(name)]
        matches = exact or [at for at, title in enumerate(header) if loosely(title) == loosely(tidy(name))]
        if len(matches) > 1:
            raise BadLog(f"{source} has {len(matches)} columns named {name!r}; rename all but one")
        if not matches:
            close = difflib.get_close_matches(name, header, 1)
            fix = f"did you mean {close[0]!r}?" if close else "add it, or name another"
            raise BadLog(f"{source} has no column {name!r} (it has {cells.listed(header)}); {fix}")
        found[name] = matches[0]
    return found
