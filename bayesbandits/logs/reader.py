"""`read_log`: a log with its columns' roles, ready to build a model from and to learn from."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesbandits.data import Schema, cells
from bayesbandits.data.ledger import has_ledger_columns
from bayesbandits.data.records import Rows
from bayesbandits.data.titles import entry_order
from bayesbandits.logs.chunks import BadLog, Chunk, positions
from bayesbandits.logs.sources import Source
from bayesbandits.logs.spelling import Spelling
from bayesbandits.logs.survey import Survey, role_by_name
from bayesbandits.models.base import BaseModel


def read_log(
    source: Any,
    arm: str,
    outcome: str,
    context: Sequence[str] | None = None,
    *,
    categorical: Sequence[str] = (),
    encoding: str = "utf-8",
    decimal: str | None = None,
    missing: Sequence[str] = (),
    client: Any = None,
) -> Log:
    """Open a log of any size. Only its header is read until the rows are needed.

    Args:
        source: A CSV or Parquet file, a folder or glob pattern of them, a list of those, or a pandas or Dask frame.
        arm: The column of arms that were played.
        outcome: The column of their outcomes.
        context: The context's columns. By default all the others, less ids, times and propensities.
        categorical: Columns whose numbers are names, such as a store's number.
        encoding: The encoding of CSV files.
        decimal: The decimal mark, `"."` or `","`, for files whose cells do not show it.
        missing: Words that stand for an empty cell, such as `"NA"`.
        client: A `distributed.Client`, whose workers then read the rows. They must see the same paths.
    """
    context, categorical = None if context is None else _names(context), _names(categorical)
    wanted = [arm, outcome, *(context or ()), *categorical]
    opened = Source.of(source, wanted, encoding, Spelling(decimal, _names(missing)))
    return Log(opened, arm, outcome, context, categorical, client)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """A log and the roles of its columns. `arms`, `context`, `count` and `left_out` share one pass over the rows."""

    source: Source
    arm: str
    outcome: str
    context_names: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    client: Any = None
    # Columns with another role, such as the propensity, which are therefore no context.
    reserved: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        roles = [self.arm, self.outcome, *(self.context_names or ())]
        if len(self._titles(roles)) < len(roles):
            raise ValueError(f"the arm, outcome and context are {cells.listed(roles)}; name each column only once")

    def __repr__(self) -> str:
        return f"Log({self.source.name!r}, arm={self.arm!r}, outcome={self.outcome!r})"

    @property
    def count(self) -> int:
        """The number of rows."""
        return self._survey.count

    @functools.cached_property
    def arms(self) -> list[Any]:
        """The sorted labels of the arms that were played: numbers if all are, and otherwise names as typed."""
        if self._survey.summary_row:
            raise BadLog(self._survey.summary_row)
        return self._survey.tallies[self.arm].arms(self.arm, self.spelling, self.is_categorical(self.arm))

    @property
    def spelling(self) -> Spelling:
        """How the log writes numbers."""
        return self._survey.spelling or Spelling()

    @functools.cached_property
    def context(self) -> Schema:
        """The context's columns with their scales and categories, to pass as a model's `context`."""
        names = [name for name in self._candidates if name not in self.left_out]
        columns = tuple(self._survey.tallies[name].column(name, self.is_categorical(name)) for name in names)
        return Schema(len(columns), columns)

    @functools.cached_property
    def left_out(self) -> dict[str, str]:
        """The columns that were not taken as context, each with the reason. Empty if the context was named."""
        if self.context_names is not None:
            return {}
        reasons = {
            name: self._survey.tallies[name].role(name) if name in self._candidates else self._role(name)
            for name in self._others
            if not self.is_categorical(name)
        }
        return {name: reason for name, reason in reasons.items() if reason}

    def table(self) -> pd.DataFrame:
        """The arm, outcome and context of every row, in memory."""
        arms = self.arms
        frames = [
            pd.DataFrame(
                {self.arm: chunk.labels(self.arm, arms), self.outcome: chunk.numbers(self.outcome)}
                | (chunk.contexts(self.context, self.context.names) or {})
            )
            for chunk in self.source.chunks([self.arm, self.outcome, *self.context.names])
        ]
        table = pd.concat(frames, ignore_index=True).infer_objects()
        # Or a model built from this table would take them for quantities.
        numbered = [column.name for column in self.context.columns if any(map(cells.is_number, column.levels or ()))]
        return table.assign(**{name: table[name].replace("", None).astype("category") for name in numbered})

    def layout(self, model: BaseModel) -> Layout:
        """The columns that hold what this model learns from."""
        schema = model.schema
        if schema.columns or not schema.width:
            return Layout(self.arm, self.outcome, tuple(map(str, schema.names)))
        names = self.context.names if self.context_names is None else self.context_names
        if self.context_names is None and schema.titles and set(schema.titles) <= set(self.source.header):
            names = schema.titles
        if len(names) != schema.width:
            raise ValueError(
                f"the model takes a vector of {schema.width} numbers, but the log's context is {cells.listed(names)}; "
                "name that many columns in --context, in the model's order"
            )
        order = entry_order(names, schema.titles, schema.names)
        return Layout(self.arm, self.outcome, tuple(names[at] for at in order))

    def _titles(self, names: Sequence[str]) -> set[str]:
        return {self.source.header[at] for at in positions(self.source.header, names, self.source.name).values()}

    def is_categorical(self, name: str) -> bool:
        """Whether this column was declared to hold names."""
        return self._titles([name]) <= self._titles(self.categorical)

    def _role(self, name: str) -> str | None:
        is_ledger = has_ledger_columns(self.source.header)
        return "the ledger's own" if is_ledger and name in ("status", "available") else role_by_name(name)

    @functools.cached_property
    def _others(self) -> list[str]:
        taken = self._titles([self.arm, self.outcome, *self.reserved])
        return [title for title in self.source.header if title and title not in taken]

    @functools.cached_property
    def _candidates(self) -> Sequence[str]:
        if self.context_names is not None:
            return self.context_names
        return [name for name in self._others if self.is_categorical(name) or not self._role(name)]

    @functools.cached_property
    def _survey(self) -> Survey:
        summarise = functools.partial(Survey.of, arm=self.arm, outcome=self.outcome, others=self._candidates)
        survey = self.source.total(summarise, self.client)
        if not survey.count:
            raise BadLog(f"{self.source.name} has a header but no rows; pass a log with some")
        return survey


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns that hold a model's arm, outcome and context."""

    arm: str
    outcome: str
    context: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        """All those columns."""
        return [self.arm, self.outcome, *self.context]

    def cells(self, chunk: Chunk, model: BaseModel) -> tuple[Any, Any, np.ndarray]:
        """A chunk's contexts, arms and outcomes, as `Agent.update` takes them."""
        as_numbers = model.any_number and model.arms.numeric
        arms = chunk.numbers(self.arm) if as_numbers else chunk.labels(self.arm, model.arms.labels)
        return chunk.contexts(model.schema, self.context), arms, chunk.numbers(self.outcome)

    def rows(self, chunk: Chunk, model: BaseModel) -> Rows:
        """A chunk's rows, checked and encoded."""
        with chunk.located(arm=self.arm, outcome=self.outcome):
            return model.rows(*self.cells(chunk, model))


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))
