"""Format 2: the events of an agent's life, and the three records that lie beside them.

The kinds and field names here are the format. A field at its default is not written, so an optional one may be added.
Any other change takes a new `version` of that kind, and an `upgraded` that reads the older ones.

An event means the same whatever its writer had seen of the log: it names arms by label and decisions by id, an id is
unique to its writer, and a decision carries its own propensity. Times are seconds since 1970.
"""

import dataclasses
import functools
from typing import ClassVar, Self, dataclass_transform

import numpy as np

from bayesbandits.storage.encoding import Plain

type Label = str | int | float
# For each outcome's name, a number for each row; NaN where there is none.
type Outcomes = dict[str, list[float] | np.ndarray]

OPEN = ("pending", "held")
KINDS: dict[str, type[Event]] = {}
# The most rows in one event, which bounds the memory that reading it takes.
MOST_ROWS = 20_000


@dataclass_transform(kw_only_default=True)
class Event:
    """A subclass is a dataclass, and is registered under its kind."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind, KINDS[kind] = kind, cls
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    @property
    def keys(self) -> tuple[str, ...]:
        """What a store can find this event by."""
        return ()

    def fields(self) -> dict[str, Plain]:
        """The fields to write."""
        return {name: value for name, value in vars(self).items() if value is not None or name not in self._optional()}

    @classmethod
    def upgraded(cls, version: int, fields: dict[str, Plain]) -> Self:
        """The event from the fields that this or an earlier version wrote."""
        return cls(**fields)

    @classmethod
    @functools.cache
    def _optional(cls) -> frozenset[str]:
        return frozenset(field.name for field in dataclasses.fields(cls) if field.default is None)  # type: ignore[arg-type]


class Decisions(Event, kind="decisions"):
    """The columns that `Decided` and `Archived` share. A decision's id is `{writer}-{number}`."""

    writers: list[str]
    numbers: list[int]
    times: list[float]
    rounds: list[int]
    arms: list[Label]
    propensities: list[float]
    contexts: np.ndarray  # encoded; that of the chosen arm
    # Lists of labels, each written once, which `offered` and `described` refer to by index.
    arm_lists: list[list[Label]] | None = None
    offered: list[int | None] | None = None  # without one, the arms that the agent began with
    # Where each arm had a context of its own: the arms, and their contexts.
    described: list[int | None] | None = None
    arm_contexts: list[np.ndarray | None] | None = None
    # Each decision's place in its slate, which is the run of decisions from one of slot 0.
    slots: list[int | None] | None = None
    # Whom each decision was for, and the features of arms that came with the request, as rows under "arms".
    units: list[Label | None] | None = None
    candidates: dict[str, Plain] | None = None

    @property
    def ids(self) -> list[str]:
        """The decisions' ids."""
        return [f"{writer}-{number}" for writer, number in zip(self.writers, self.numbers, strict=True)]


class Decided(Decisions, kind="decided"):
    """Arms were chosen."""

    seen: int  # the position up to which the writer's belief had followed the log
    seed: int  # of the writer's random stream, so that a planner with a state can follow the same steps


class Archived(Decisions, kind="archived"):
    """Decisions as they stood when an agent was saved or migrated. They replace earlier ones with their ids."""

    statuses: list[str]
    outcomes: Outcomes
    played: list[Label | None] | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return _closed_ids(self)


class Settled(Event, kind="settled"):
    """The columns that `Observed` and `Closed` share: what some open decisions have become."""

    time: float
    ids: list[str]
    statuses: list[str]
    outcomes: Outcomes
    played: list[Label | None] | None = None  # where someone overrode the decision

    @property
    def keys(self) -> tuple[str, ...]:
        return _closed_ids(self)


class Observed(Settled, kind="observed"):
    """Outcomes came. They were learned together, or are held until their windows close."""


class Closed(Settled, kind="closed"):
    """Windows closed. Those decisions that were learned or defaulted were learned together."""


class Superseded(Settled, kind="superseded"):
    """Logged rows with the ids of open decisions were learned, which closes those without learning them again."""


class RowsLearned(Event, kind="rows_learned"):
    """Logged rows were learned together."""

    time: float
    arms: list[Label]
    contexts: np.ndarray
    outcomes: Outcomes
    counts: np.ndarray
    # When each was decided, by the clock and in rounds; NaN if that is not known.
    times: np.ndarray
    rounds: np.ndarray
    rounds_taken: int = 0
    slots: list[int | None] | None = None
    units: list[Label | None] | None = None


class RowsIdentified(Event, kind="rows_identified"):
    """Rows with these ids, and files with this content, are not to be learned again."""

    ids: np.ndarray  # 64-bit hashes
    files: dict[str, int]  # each one's size, by its digest

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.kind,)


class Aged(Event, kind="aged"):
    """The belief forgot what the half-life calls for, up to this time or round."""

    to: float


class ClockCorrected(Event, kind="clock_corrected"):
    """The clock was ahead. What was dated `since` or later belongs at `to`, and forgetting past `time` is undone."""

    time: float
    since: float
    to: float


class ArmAdded(Event, kind="arm_added"):
    """A new arm is on offer, or a retired one again."""

    label: Label
    features: np.ndarray | None = None  # encoded like a context
    payoff: float | None = None


class ArmRetired(Event, kind="arm_retired"):
    """An arm is no longer on offer."""

    label: Label


class ContextNamed(Event, kind="context_named"):
    """The entries of a vector context got their names."""

    titles: list[str]


class NotesChanged(Event, kind="notes_changed"):
    """Some entries of the user's notes were set, and some removed."""

    changed: dict[Plain, Plain]
    removed: list[Plain]


class StateReplaced(Event, kind="state_replaced"):
    """The events so far do not lead to the agent's state, or would take too long to. The snapshot has it."""

    reason: str


class Head(Event, kind="head"):
    """Put with every write, at the position of the last event."""

    identity: str  # changes when another agent is saved over this one
    token: str  # changes with every write
    clock: dict[str, float | None]
    shared: bool = False  # whether `Agent.open` has been used on it
    replaced_at: int = 0  # the position of the last `StateReplaced`
    backlog: float = 0  # the work of following the events since the snapshot, in rounds
    id_batches: int = 0  # the number of `RowsIdentified`


class Setup(Event, kind="setup"):
    """What an agent was built with."""

    model: dict[str, Plain]
    settings: dict[str, Plain]
    seed: int | None  # None if the user gave none
    # For each earlier model with another context: the last position that is encoded for it, and its schema.
    earlier_schemas: list[tuple[int, Plain]] | None = None


class Snapshot(Event, kind="snapshot"):
    """An agent's state at some position, from which the later events lead on."""

    arms: dict[str, Plain]
    learner: dict[str, Plain]
    open_decisions: dict[str, Plain]  # the fields of an `Archived`
    open_positions: list[int]
    made: int
    learned: int
    round: int
    pauses: list[tuple[int, int]]
    writers: dict[str, int]  # one past the last number that each has given out
    files: dict[str, int]
    titles: list[str]
    notes: dict[Plain, Plain]
    waiting: dict[str, Plain] | None = None  # the usual delay, for a planner that sees what is pending
    # Only during a migration: the updates in a file of format 1 that its learner has yet to get.
    format_1_calls: list[tuple[Plain, ...]] | None = None


del KINDS[Decisions.kind], KINDS[Settled.kind]


def _closed_ids(event: Archived | Settled) -> tuple[str, ...]:
    return tuple(id for id, status in zip(event.ids, event.statuses, strict=True) if status not in OPEN)


def indexed_lists(*columns: list[tuple[Label, ...] | None]) -> tuple[list[list[Label]] | None, list[list | None]]:
    """The distinct lists of labels in some columns, and each column as indices into them; None if it has no list."""
    distinct: dict[tuple[Label, ...], int] = {}
    indexed = []
    for column in columns:
        # By identity first, since most rows share one tuple, and hashing a long one for each would be slow.
        objects = {id(labels): labels for labels in column if labels is not None}
        index = {key: distinct.setdefault(labels, len(distinct)) for key, labels in objects.items()}
        indexed.append([index.get(id(labels)) for labels in column] if index else None)
    return [list(labels) for labels in distinct] or None, indexed
