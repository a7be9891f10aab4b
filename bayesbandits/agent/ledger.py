"""The decisions in memory, as columns: all that are still open, and the latest closed ones."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bayesbandits.agent.arm_set import Change, Lineup
from bayesbandits.agent.decision import Source
from bayesbandits.data.records import Label

# A decision is open while it is pending or held. A held outcome is learned when the decision's window closes.
STATUSES = ("pending", "held", "learned", "expired", "defaulted", "failed")
PENDING, HELD, LEARNED, EXPIRED, DEFAULTED, FAILED = range(len(STATUSES))

Columns = dict[str, np.ndarray]

# Each column's type, and what it holds until it is written.
_COLUMNS: dict[str, tuple[type, float | None]] = {
    "number": (np.int64, 0),
    "tag": (object, None),
    "time": (float, 0),
    "round": (np.int64, 0),  # the rounds played and rows logged up to this one; a slate's places share one
    "arm": (object, None),
    "position": (np.int64, 0),
    "available": (object, None),
    "context": (float, 0),  # of the arm that was chosen
    "arm_contexts": (object, None),  # every arm's context, if each had its own
    "played": (object, None),  # the arm that was played instead, if the decision was overridden
    "status": (np.int8, PENDING),
    "outcomes": (float, np.nan),
    "propensity": (float, np.nan),
    "source": (object, None),  # of a propensity that is not known yet
}
_MOST_ARM_CONTEXT_BYTES = 2**28
# A stored agent asks for the same labels in call after call.
_labels_of = functools.lru_cache(maxsize=4)(tuple)


def taken(columns: Columns, rows: np.ndarray | slice) -> Columns:
    """Some rows of these columns."""
    return {name: column[rows] for name, column in columns.items()}


def present(column: np.ndarray) -> np.ndarray:
    """Where a column of objects is not None. Most are None throughout, which is quick to see."""
    cells = column.tolist()
    if cells.count(None) == len(cells):
        return np.zeros(len(cells), bool)
    return np.array([cell is not None for cell in cells])


def joined(opened: Columns, closed: Columns) -> Columns:
    """Open and closed decisions, in the order of their numbers. A closed one needs no position."""
    closed = {"position": np.zeros_like(closed["number"])} | closed
    columns = {name: np.concatenate([column, closed[name]]) for name, column in opened.items()}
    return taken(columns, np.argsort(columns["number"], kind="stable"))


class Ledger:
    """Rows in the order of their numbers. A row's index holds only until more decisions are added."""

    number: np.ndarray
    tag: np.ndarray
    time: np.ndarray
    round: np.ndarray
    arm: np.ndarray
    position: np.ndarray
    available: np.ndarray
    context: np.ndarray
    arm_contexts: np.ndarray
    played: np.ndarray
    status: np.ndarray
    outcomes: np.ndarray
    propensity: np.ndarray
    source: np.ndarray

    def __init__(self, width: int, outcomes: int, keep: int, made: int = 0) -> None:
        self.keep, self.made, self._widths = keep, made, {"context": (width,), "outcomes": (outcomes,)}
        self.size = 0
        # No row before this one is open past its deadline.
        self._front = 0
        vars(self).update(self._blank(0))

    def add(
        self,
        tag: str,
        time: float,
        round: int,
        arm: Label,
        position: int,
        available: Lineup | None,
        context: np.ndarray,
        source: Source | float,
    ) -> int:
        """Record the next decision, and return its index."""
        if self.size == len(self.number):
            self._make_room(1)
        row = self.size
        self.number[row], self.tag[row], self.time[row], self.round[row] = self.made, tag, time, round
        self.arm[row], self.position[row], self.available[row] = arm, position, available
        self.context[row] = context
        (self.propensity if type(source) is float else self.source)[row] = source
        self.size, self.made = row + 1, self.made + 1
        return row

    def extend(self, columns: Mapping[str, object]) -> None:
        """Record many decisions, whose numbers rise from past the last one held."""
        count = len(numbers := np.asarray(columns["number"]))
        if self.size + count > len(self.number):
            self._make_room(count)
        for name, values in columns.items():
            getattr(self, name)[self.size : self.size + count] = values
        self.size, self.made = self.size + count, max(self.made, int(numbers.max(initial=-1)) + 1)

    def index_from(self, number: int) -> int:
        """The index of the first decision with this number or a later one."""
        row = number - self.made + self.size
        if 0 <= row < self.size and self.number.item(row) == number:
            return row
        return int(self.number[: self.size].searchsorted(number))

    def find(self, number: int, tag: str) -> int:
        """A decision's index, or -1."""
        row = self.index_from(number)
        return row if row < self.size and self.number.item(row) == number and self.tag[row] == tag else -1

    def find_many(self, numbers: np.ndarray, tags: np.ndarray | str) -> np.ndarray:
        """`find` for many."""
        if not self.size:
            return np.full(len(numbers), -1)
        rows = np.minimum(self.number[: self.size].searchsorted(numbers), self.size - 1)
        return np.where((self.number[rows] == numbers) & (self.tag[rows] == tags), rows, -1)

    def mark(self, rows: int | np.ndarray, status: ArrayLike, outcomes: ArrayLike) -> None:
        """Set the status and outcomes at an index, or at an array of them."""
        self.status[rows], self.outcomes[rows] = status, outcomes

    def mark_one(self, row: int, status: int, outcomes: Sequence[float]) -> None:
        """The same for a live round, where writing number by number is several times as fast."""
        self.status[row] = status
        for column, outcome in enumerate(outcomes):
            self.outcomes[row, column] = outcome

    def redate(self, since: float, to: float) -> None:
        """Correct the time of the decisions that a wrong clock has dated `since` or later."""
        rows = np.flatnonzero(self.time[: self.size] >= since)
        self.time[rows] = to

    def take_back(self, tag: str, number: int, status: int) -> None:
        """Drop an outcome that could not be learned."""
        if (row := self.find(number, tag)) >= 0:
            self.mark(row, status, np.nan)
            self._front = min(self._front, row)

    def overdue(self, column: np.ndarray, deadline: float) -> np.ndarray | None:
        """The open rows whose `time` or `round` lies before the deadline, if any."""
        while self._front < self.size and column.item(self._front) < deadline:
            if self.status.item(self._front) <= HELD:
                end = self._front + column[self._front : self.size].searchsorted(deadline)
                return self._front + (self.status[self._front : end] <= HELD).nonzero()[0]
            self._front += 1
        return None

    def open_rows(self) -> np.ndarray:
        """The indices of the decisions that may still be learned from."""
        return np.flatnonzero(self.status[: self.size] <= HELD)

    def closed_rows(self) -> np.ndarray:
        """The indices of the closed decisions among the latest `keep`, or of fewer if they hold every arm's context."""
        rows = np.flatnonzero((self.status[: self.size] > HELD) & (self.number[: self.size] >= self.made - self.keep))
        shown, sizes = self.arm_contexts[rows], np.zeros(len(rows))
        has_own = present(shown)
        sizes[has_own] = [each.contexts.nbytes for each in shown[has_own]]
        return rows[np.cumsum(sizes[::-1])[::-1] <= _MOST_ARM_CONTEXT_BYTES]

    def kept_rows(self) -> np.ndarray:
        """The indices of the open decisions, and of the closed ones that are kept."""
        return np.sort(np.concatenate([self.open_rows(), self.closed_rows()]))

    def made_from(self, number: int) -> np.ndarray:
        """The indices of the decisions from this number on."""
        return np.arange(self.index_from(number), self.size)

    def columns(self, rows: np.ndarray) -> Columns:
        """These rows, with their propensities worked out."""
        unread = rows[np.isnan(self.propensity[rows])]
        sources = self.source[unread]
        for run in np.split(unread, np.flatnonzero(sources[1:] != sources[:-1]) + 1) if len(unread) else ():
            self.propensity[run] = self.source[run[0]].propensities(self.number[run])
            self.source[run] = None
        columns = {name: getattr(self, name)[rows] for name in _COLUMNS if name != "source"}
        offers = columns["available"].tolist()
        if changes := {offer for offer in offers if type(offer) is Change}:
            labels = {change: _labels_of(change) for change in changes}
            columns["available"] = np.fromiter(
                (labels[each] if type(each) is Change else each for each in offers), object
            )
        return columns

    def _blank(self, capacity: int) -> Columns:
        columns: Columns = {}
        for name, (dtype, blank) in _COLUMNS.items():
            shape = (capacity, *self._widths.get(name, ()))
            columns[name] = np.full(shape, blank, dtype) if blank != 0 else np.zeros(shape, dtype)
        return columns

    def _make_room(self, count: int) -> None:
        rows = self.kept_rows()
        grown = self._blank(len(rows) + max(count, len(rows) // 2, 256))
        for name, column in grown.items():
            column[: len(rows)] = getattr(self, name)[rows]
        vars(self).update(grown, size=len(rows), _front=int(rows.searchsorted(self._front)))
