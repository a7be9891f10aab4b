"""Between memory and events: the ledger's columns and learned rows as events, and back again from a whole log."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bayesbandits.agent.arm_set import ArmContexts
from bayesbandits.agent.ledger import HELD, LEARNED, STATUSES, Columns, taken
from bayesbandits.agent.row_ids import IdSet
from bayesbandits.data import Schema
from bayesbandits.data.cells import listed
from bayesbandits.data.records import Rows
from bayesbandits.models.base import BaseModel
from bayesbandits.storage import events
from bayesbandits.storage.encoding import Plain
from bayesbandits.storage.log import EventLog
from bayesbandits.storage.protocol import damaged

if TYPE_CHECKING:
    from bayesbandits.agent.state import AgentState

_MOST_NUMBERS = 2**23  # in one event
_PAGE = 2000
_STATUS_CODES = {name: code for code, name in enumerate(STATUSES)}
_LEDGER_EVENTS = (
    events.Decided,
    events.Archived,
    events.Observed,
    events.Closed,
    events.Superseded,
    events.ClockCorrected,
)

type Numbered = tuple[int, events.Event]


def pieces(columns: Columns) -> Iterator[Columns]:
    """Decisions, a few enough at a time for one event."""
    count, width = columns["context"].shape
    widest = max((shown.contexts.size for shown in columns["arm_contexts"] if shown is not None), default=width)
    size = _rows_at_once(widest)
    return (taken(columns, slice(start, start + size)) for start in range(0, count, size))


def ids_of(columns: Columns) -> list[str]:
    """The decisions' ids."""
    return [f"{tag}-{number}" for tag, number in zip(columns["tag"], columns["number"].tolist(), strict=True)]


def decision_fields(columns: Columns) -> dict[str, Plain]:
    """The fields of `events.Decisions`."""
    shown = columns["arm_contexts"].tolist()
    arm_lists, (offered, described) = events.indexed_lists(
        columns["available"].tolist(), [each and each.labels for each in shown]
    )
    names = {"writers": "tag", "numbers": "number", "times": "time", "rounds": "round", "arms": "arm"}
    return {field: columns[name].tolist() for field, name in names.items()} | {
        "propensities": columns["propensity"].tolist(),
        "contexts": columns["context"],
        "arm_lists": arm_lists,
        "offered": offered,
        "described": described,
        "arm_contexts": described and [each and each.contexts for each in shown],
    }


def outcome_fields(columns: Columns, names: Sequence[str]) -> dict[str, Plain]:
    """The fields that say what decisions have become."""
    played = columns["played"].tolist()
    return {
        "statuses": [STATUSES[status] for status in columns["status"].tolist()],
        "outcomes": dict(zip(names, columns["outcomes"].T.tolist(), strict=True)),
        "played": played if played.count(None) < len(played) else None,
    }


def archived(columns: Columns, names: Sequence[str]) -> events.Archived:
    """Decisions as they stand."""
    return events.Archived(**decision_fields(columns), **outcome_fields(columns, names))


def outcome_columns(event: events.Settled | events.Archived, names: Sequence[str]) -> tuple[np.ndarray, ...]:
    """The inverse of `outcome_fields`: the statuses, the outcomes, and the arms that were played instead."""
    statuses = np.array([_STATUS_CODES[status] for status in event.statuses], np.int8)
    played = np.fromiter(event.played or [None] * len(statuses), object)
    return statuses, outcome_table(event.outcomes, names), played


def outcome_table(outcomes: events.Outcomes, names: Sequence[str]) -> np.ndarray:
    """Named outcomes as columns, in the model's order.

    After a replay, the event may be another model's. An outcome that it lacks is absent, and a lone one fits any name.
    """
    if len(outcomes) == len(names) == 1:
        names = list(outcomes)
    elif outcomes.keys().isdisjoint(names):
        raise ValueError(
            f"the stored outcomes are {listed(list(outcomes))}, but the model's are {listed(names)}; give its sites "
            "the stored names, or start a new agent and pass it the ledger's rows with `update`"
        )
    absent = np.full(len(next(iter(outcomes.values()))), np.nan)
    return np.column_stack([np.asarray(outcomes.get(name, absent), float) for name in names])


def row_events(
    model: BaseModel, rows: Rows, rounds: np.ndarray, now: float, rounds_taken: int = 0
) -> Iterator[events.RowsLearned]:
    """Rows that were learned together. The first event takes all of their rounds."""
    arms, size = model.arms, _rows_at_once(model.schema.width)
    for start in range(0, len(rows.arm), size):
        piece = rows.take(slice(start, start + size))
        yield events.RowsLearned(
            time=now,
            arms=piece.value.tolist() if arms.numeric else [arms.labels[position] for position in piece.arm.tolist()],
            contexts=np.array(piece.context),
            outcomes=dict(zip(model.outcomes, np.array(piece.outcomes.T), strict=True)),
            counts=piece.count,
            times=piece.time,
            rounds=rounds[start : start + size],
            rounds_taken=0 if start else rounds_taken,
        )


def latest_row_events(state: AgentState, count: int) -> Iterator[events.RowsLearned]:
    """The last rows that were learned, as far as the history still has them."""
    rows, when = state.learner.latest(count)
    if state.forgets_by_clock:
        rows = rows._replace(time=np.where(np.isnan(rows.time), when, rows.time))
    rounds = when if state.forgets and not state.forgets_by_clock else np.full(len(when), np.nan)
    return row_events(state.learner.model, rows, rounds, state.now)


def as_cells(contexts: np.ndarray, schema: Schema) -> np.ndarray | dict:
    """Encoded contexts in a form that any model can be given. A category that was unseen is given a name."""
    if not schema.columns:
        return contexts
    cells = schema.decode(contexts)
    for index, column in enumerate(schema.columns):
        if column.levels is not None:
            cells[column.name][contexts[:, index] == len(column.levels)] = "(unseen)"
    return cells


class Reader:
    """Reads events for a model, whose context may differ from those of the models that wrote the earlier ones."""

    def __init__(self, schema: Schema, outcomes: Sequence[str], earlier: Iterable[tuple[int, Plain]] | None) -> None:
        self.schema, self.outcomes = schema, outcomes
        self.earlier = [(last, Schema.from_data(data)) for last, data in earlier or ()]

    def contexts(self, contexts: np.ndarray, position: int) -> np.ndarray:
        """The contexts in the event at this position, encoded for this model."""
        old = next((schema for last, schema in self.earlier if position <= last), self.schema)
        if old is self.schema or old == self.schema:
            return contexts
        if not self.schema.width or not len(contexts):
            return np.empty((len(contexts), self.schema.width))
        try:
            return self.schema.encode_many(as_cells(contexts, old))
        except ValueError as error:
            raise ValueError(f"the stored contexts do not fit this model: {error}") from None

    def decisions(self, numbered: Iterable[Numbered]) -> Columns:
        """The ledger that these events make, in the order of the decisions' numbers, and without their positions."""
        names = ("tag", "number", "time", "round", "arm", "propensity", "available", "arm_contexts", "status", "played")
        cells: dict[str, list] = {name: [] for name in names}
        outcomes: list[list[float]] = [[] for _ in self.outcomes]
        contexts, corrections, rows = [np.empty((0, self.schema.width))], [], dict[str, int]()
        shared_lists: dict[tuple, tuple] = {}
        for position, event in numbered:
            if isinstance(event, events.Decisions):
                rows.update(zip(event.ids, itertools.count(len(cells["tag"]))))
                contexts.append(self.contexts(event.contexts, position))
                for name, column in self._cells(event, position, shared_lists).items():
                    cells[name] += column
                for column in outcomes:
                    column += [np.nan] * len(event.numbers)
            if isinstance(event, events.Settled | events.Archived):
                settled = event.outcomes
                if settled.keys() != set(self.outcomes):
                    settled = dict(zip(self.outcomes, outcome_table(settled, self.outcomes).T, strict=True))
                for at, row in enumerate(map(rows.get, event.ids)):
                    # Of two writers that settle one decision, the first in the log counts.
                    if row is not None and cells["status"][row] < min(_STATUS_CODES[event.statuses[at]], LEARNED):
                        cells["status"][row] = _STATUS_CODES[event.statuses[at]]
                        cells["played"][row] = event.played and event.played[at]
                        for column, name in zip(outcomes, self.outcomes, strict=True):
                            column[row] = settled[name][at]
            elif isinstance(event, events.ClockCorrected):
                corrections.append((len(cells["tag"]), event))
        types = {"number": np.int64, "round": np.int64, "time": float, "propensity": float, "status": np.int8}
        columns: Columns = {
            name: np.fromiter(column, types.get(name, object), len(column)) for name, column in cells.items()
        }
        columns |= {"context": np.concatenate(contexts), "outcomes": np.array(outcomes, float).T}
        for count, correction in corrections:
            columns["time"][:count][columns["time"][:count] >= correction.since] = correction.to
        kept = np.fromiter(rows.values(), int, len(rows))
        return taken(columns, kept[np.argsort(columns["number"][kept], kind="stable")])

    def _cells(self, event: events.Decisions, position: int, shared_lists: dict[tuple, tuple]) -> Mapping[str, list]:
        nothing: list = [None] * len(event.numbers)
        lists = [shared_lists.setdefault(labels, labels) for labels in map(tuple, event.arm_lists or ())]
        shown = zip(event.described or (), event.arm_contexts or (), strict=True)
        return {
            "tag": event.writers,
            "number": event.numbers,
            "time": event.times,
            "round": event.rounds,
            "arm": event.arms,
            "propensity": event.propensities,
            "available": [None if at is None else lists[at] for at in event.offered or nothing],
            "arm_contexts": [
                None if at is None or each is None else ArmContexts(lists[at], self.contexts(each, position))
                for at, each in shown
            ]
            or nothing,
            "status": [0] * len(nothing),
            "played": nothing,
        }


class Archive:
    """What a stored agent no longer has in memory."""

    def __init__(self, log: EventLog, reader: Reader) -> None:
        self.log, self.reader = log, reader

    def statuses(self, ids: Collection[str]) -> dict[str, int]:
        """The statuses of those of these decisions that the log has closed."""
        closing = (event for event in self.log.find(ids) if isinstance(event, events.Settled | events.Archived))
        pairs = (pair for event in closing for pair in zip(event.ids, event.statuses, strict=True))
        return {id: _STATUS_CODES[status] for id, status in pairs if id in ids}

    def row_ids(self) -> IdSet:
        """The ids of all logged rows that were learned."""
        found = [
            event for event in self.log.find([events.RowsIdentified.kind]) if isinstance(event, events.RowsIdentified)
        ]
        if len(found) != self.log.head.id_batches:
            raise damaged(self.log.store, "some ids of rows are missing")
        ids = IdSet()
        ids.add(np.concatenate([np.zeros(0, np.uint64), *(event.ids for event in found)]))
        return ids

    def closed_decisions(self, last: int, numbers: range | None = None) -> Columns:
        """The decisions that were closed by this position; with `numbers`, only those, read from the log's end."""
        found: Iterable[Numbered] = self.log.events(0, last, *_LEDGER_EVENTS)
        if numbers is not None:
            pages, missing = list[list[Numbered]](), set(numbers)
            while missing and last > 0:
                pages.append(list(self.log.events(max(last - _PAGE, 0), last, *_LEDGER_EVENTS)))
                last -= _PAGE
                for _, event in pages[-1]:
                    missing.difference_update(event.numbers if isinstance(event, events.Decisions) else ())
            found = itertools.chain.from_iterable(reversed(pages))
        columns = self.reader.decisions(found)
        return taken(
            columns, (columns["status"] > HELD) & (columns["number"] >= (0 if numbers is None else numbers.start))
        )


def _rows_at_once(width: int) -> int:
    return max(1, min(events.MOST_ROWS, _MOST_NUMBERS // (width + 8)))
