"""`read_log`: a log with its columns' roles, ready to build a model from and to learn from."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesbandits.data import Schema, cells
from bayesbandits.data.cells import TableLike
from bayesbandits.data.labels import loosely
from bayesbandits.data.ledger import ARM_CONTEXTS, CHOSEN, CLOSED, has_ledger_columns, outcome_columns
from bayesbandits.data.outcomes import checked_names
from bayesbandits.data.records import Label
from bayesbandits.data.times import ISO
from bayesbandits.data.titles import entry_order
from bayesbandits.logs.chunks import BadLog, Chunk, Part, positions, title_in
from bayesbandits.logs.columns import Columns
from bayesbandits.logs.sources import Source
from bayesbandits.logs.spelling import Spelling, tidy
from bayesbandits.logs.survey import Survey, is_time, role_by_name
from bayesbandits.models.base import BaseModel

if TYPE_CHECKING:
    from distributed import Client

_SAMPLE = 200
# Dates that describe a person or a product, and so are not when the decision was made.
_OTHER_TIME = re.compile(r"birth|\bdob\b|sign.?up|regist|join|since|expir|releas|publish", re.IGNORECASE)


def read_log(
    source: TableLike,
    arm: str,
    outcome: str | Sequence[str] | Mapping[str, str],
    context: Sequence[str] | None = None,
    *,
    categorical: Sequence[str] = (),
    time: str | None = None,
    time_format: str = ISO,
    id: str | None = None,
    trials: str | None = None,
    weight: str | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    missing: Sequence[str] = (),
    client: Client | None = None,
) -> Log:
    """Open a log of any size. Only its header is read until the rows are needed.

    Args:
        source: A CSV or Parquet file, a folder or glob pattern of them, a list of those, or a pandas or Dask frame.
        arm: The column of arms that were played.
        outcome: The column of their outcomes. For a model's several outcomes, a list of columns that have their names,
            or a mapping from each name to its column; an empty cell is then an absent outcome.
        context: The context's columns. By default all the others, less ids, times and propensities.
        categorical: Columns whose numbers are names, such as a store's number.
        time: The column of the decisions' times, or `"none"`. By default it is found by its name or its cells.
        time_format: How they are written, such as `"%d/%m/%Y"`, where that could be read in two ways.
        id: A column of row ids, each of which an agent learns only once. Only an agent's ledger has one by default.
        trials: For aggregated rows: the column of trials, whose total is then in `outcome`.
        weight: The column that says how many equal rows each stands for.
        encoding: The encoding of CSV files.
        decimal: The decimal mark, `"."` or `","`, for files whose cells do not show it.
        missing: Words that stand for an empty cell, such as `"NA"`.
        client: A `distributed.Client`, whose workers then read the rows. They must see the same paths.

    Returns:
        The log, whose `arms` and `context` build a model, and which `learn_from_log` learns.

    Example:
        >>> import pandas as pd
        >>> daily = pd.DataFrame({"offer": ["a", "b"], "views": [1000, 900], "clicks": [12, 30]})
        >>> read_log(daily, arm="offer", outcome="clicks", trials="views").arms
        ['a', 'b']
    """
    context, categorical = None if context is None else _names(context), _names(categorical)
    outcome = outcome if isinstance(outcome, str) else _named_columns(outcome)
    wanted = [
        arm,
        *columns_by_outcome(outcome).values(),
        *(context or ()),
        *categorical,
        *filter(None, [id, trials, weight]),
    ]
    opened = Source.of(source, wanted, encoding, Spelling(decimal, _names(missing)))
    return Log(opened, arm, outcome, context, categorical, client, (), time, time_format, id, trials, weight)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """A log and the roles of its columns. `arms`, `context`, `count` and `left_out` share one pass over the rows."""

    source: Source
    arm: str
    outcome: str | Mapping[str, str]  # one column, or a column for each outcome's name
    context_names: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    client: Client | None = None
    # Columns with another role, such as the propensity, which are therefore no context.
    reserved: tuple[str, ...] = ()
    time: str | None = None
    time_format: str = ISO
    id: str | None = None
    trials: str | None = None
    weight: str | None = None

    def __post_init__(self) -> None:
        own = [self.arm, *self.outcomes.values()]
        roles = [*own, *(self.context_names or ())]
        if len(self._titles(roles)) < len(roles):
            raise ValueError(f"the arm, outcome and context are {cells.listed(roles)}; name each column only once")
        if self.trials and self.weight:
            raise ValueError("`trials=` and `weight=` both say how often a row counts; pass one of them")
        if len(self._titles([*own, *self._further])) < len(own) + len(self._further):
            raise ValueError(f"{cells.listed([*own, *self._further])} need a column each; name others")
        if self.is_ledger and self.source.through is None:
            closed = functools.partial(ClosedDecisions, outcomes=tuple(own[1:]))
            object.__setattr__(self, "source", dataclasses.replace(self.source, through=closed))

    def __repr__(self) -> str:
        return f"Log({self.source.name!r}, arm={self.arm!r}, outcome={self.outcome!r})"

    @property
    def outcomes(self) -> dict[str, str]:
        """The column of each outcome, by its name. A ledger gives a prefix to one that is named like its own."""
        columns = columns_by_outcome(self.outcome)
        if len(columns) == 1 or not self.is_ledger:
            return columns
        titles = zip(columns.items(), outcome_columns(list(columns.values())), strict=True)
        return {name: title_in(self.source.header, title) or column for (name, column), title in titles}

    @property
    def count(self) -> int:
        """The number of rows."""
        return self._survey.count

    @functools.cached_property
    def arms(self) -> list[Label]:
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
        arms, titles = self.arms, list(self.outcomes.values())
        frames = [
            pd.DataFrame(
                {self.arm: chunk.labels(self.arm, arms)}
                | dict(zip(titles, chunk.outcomes(titles, required=len(titles) == 1).T, strict=True))
                | (chunk.contexts(self.context, self.context.names) or {})
            )
            for chunk in self.source.chunks([self.arm, *titles, *self.context.names])
        ]
        table = pd.concat(frames, ignore_index=True).infer_objects()
        # Or a model built from this table would take them for quantities.
        numbered = [column.name for column in self.context.columns if any(map(cells.is_number, column.levels or ()))]
        return table.assign(**{name: table[name].replace("", None).astype("category") for name in numbered})

    def columns(self, model: BaseModel, forgets: bool = False, needs_times: bool = False) -> Columns:
        """The columns that hold what this model learns from.

        Cells are searched for times only if the agent `forgets`. With `needs_times`, doubtful times are an error.
        """
        context, time = self.context_for(model), None
        needs_times |= self.time is not None
        with contextlib.nullcontext() if needs_times else contextlib.suppress(BadLog):
            time = self.time_column(by_cells=forgets)
        time = None if self.time is None and time in context else time
        id = self.id or ("id" if self.is_ledger else None)
        outcomes = self.outcomes_for(model)
        return Columns(self.arm, outcomes, context, time, self.time_format, needs_times, id, self.trials, self.weight)

    def outcomes_for(self, model: BaseModel) -> dict[str, str]:
        """The column of each of this model's outcomes that the log has. Several are matched by name, never by order."""
        given, wanted = self.outcomes, model.outcomes
        if len(given) == len(wanted) == 1:
            return {wanted[0]: next(iter(given.values()))}
        spelled = {loosely(name): name for name in wanted}
        found = {name if name in wanted else spelled.get(loosely(name)): column for name, column in given.items()}
        # An outcome may go unnamed only if the log has no column for it.
        titles = set(map(loosely, self.source.header))
        if None in found or len(found) < len(given) or any(loosely(name) in titles for name in set(wanted) - {*found}):
            fix = "name one column" if len(wanted) == 1 else "name them all, as NAME=COLUMN or a mapping if they differ"
            raise ValueError(
                f"the model has the outcomes {cells.listed(wanted)}, but the log's are {cells.listed(list(given))}; "
                + fix
            )
        return {name: found[name] for name in wanted if name in found}

    def time_column(self, by_cells: bool = True) -> str | None:
        """The column that was named for the times, or else the one that holds some, by its name or its first cells."""
        if self.time is not None:
            return None if self.time == "none" else self.time
        if self.is_ledger and (time := title_in(self.source.header, "time")):
            return time
        titles = [title for title in self.source.header if self.source.header.count(title) == 1]
        first = next(self.source.chunks(titles), None) if by_cells else None

        def holds_times(title: str) -> bool:
            texts = [] if first is None else [tidy(cell) for cell in first.columns[title][:_SAMPLE].tolist()]
            return role_by_name(title) == "a time" or 2 * sum(map(is_time, texts)) > len(texts)

        own = self._titles([self.arm, *self.outcomes.values()])
        found = [title for title in titles if title not in own and holds_times(title) and not _OTHER_TIME.search(title)]
        if len(found) > 1:
            raise BadLog(
                f"{cells.listed(found)} all hold times; name that of the decision in `time=`, or pass `time='none'`"
            )
        return found[0] if found else None

    @property
    def is_ledger(self) -> bool:
        """Whether the log is an agent's ledger."""
        return has_ledger_columns(self.source.header)

    def title_of(self, name: str) -> str:
        """The column of a context's entry. A ledger gives a prefix to one that is named like its own."""
        return (title_in(self.source.header, f"context_{name}") or name) if self.is_ledger else name

    def context_for(self, model: BaseModel) -> tuple[str, ...]:
        """The columns that hold this model's context, in its order."""
        schema = model.schema
        if schema.columns or not schema.width:
            return tuple(map(self.title_of, map(str, schema.names)))
        names = self.context.names if self.context_names is None else self.context_names
        if self.context_names is None and schema.titles and set(schema.titles) <= set(self.source.header):
            names = schema.titles
        if len(names) != schema.width:
            raise ValueError(
                f"the model takes a vector of {schema.width} numbers, but the log's context is {cells.listed(names)}; "
                "name that many columns in `context=`, in the model's order"
            )
        order = entry_order(names, schema.titles, schema.names)
        return tuple(names[at] for at in order)

    @property
    def _further(self) -> list[str]:
        return [name for name in (self.time, self.id, self.trials, self.weight) if name not in (None, "none")]  # type: ignore[misc]

    def _titles(self, names: Sequence[str]) -> set[str]:
        return {self.source.header[at] for at in positions(self.source.header, names, self.source.name).values()}

    def is_categorical(self, name: str) -> bool:
        """Whether this column was declared to hold names."""
        return self._titles([name]) <= self._titles(self.categorical)

    def _role(self, name: str) -> str | None:
        own = (title_in(self.source.header, title) for title in ("status", "available", CHOSEN, ARM_CONTEXTS))
        is_own = self.is_ledger and name in own
        return "the ledger's own" if is_own else role_by_name(name)

    @functools.cached_property
    def _others(self) -> list[str]:
        taken = self._titles([self.arm, *self.outcomes.values(), *self.reserved, *self._further])
        return [title for title in self.source.header if title and title not in taken]

    @functools.cached_property
    def _candidates(self) -> Sequence[str]:
        if self.context_names is not None:
            return self.context_names
        return [name for name in self._others if self.is_categorical(name) or not self._role(name)]

    @functools.cached_property
    def _survey(self) -> Survey:
        outcomes = list(self.outcomes.values())
        summarise = functools.partial(Survey.of, arm=self.arm, outcomes=outcomes, others=self._candidates)
        survey = self.source.total(summarise, self.client)
        if not survey.count:
            raise BadLog(f"{self.source.name} has a header but no rows; pass a log with some")
        return survey


@dataclasses.dataclass(frozen=True)
class ClosedDecisions:
    """A ledger without its open decisions, unless the user has filled their outcomes in."""

    part: Part
    outcomes: tuple[str, ...]
    # With this column named, decisions that were overridden are left out too, since they have none.
    propensity: str | None = None

    def header(self) -> list[str]:
        return self.part.header()

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        for chunk in self.part.chunks([*names, "status", *self.outcomes, *filter(None, [self.propensity])]):
            status, is_own = chunk.texts("status"), len(self.outcomes) > 1 or loosely(self.outcomes[0]) == "outcome"
            is_filled = np.any([chunk.texts(name) != "" for name in self.outcomes], 0)
            kept = np.isin(status, CLOSED) | (is_filled & ~(is_own & (status == "held")))
            if self.propensity is not None and title_in(self.header(), CHOSEN):
                kept &= chunk.texts(self.propensity) != ""
            if kept.any():
                yield chunk.only(kept)


def columns_by_outcome(outcome: str | Mapping[str, str]) -> dict[str, str]:
    """The column of each outcome, by its name. A lone column is its own name."""
    return {outcome: outcome} if isinstance(outcome, str) else dict(outcome)


def _named_columns(given: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    names = checked_names(list(given) if isinstance(given, Mapping | pd.Index) else given)
    return {name: str(given[name]) if isinstance(given, Mapping) else name for name in names}


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))
