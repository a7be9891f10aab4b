"""`save` and `load`: a whole agent into a store and out again."""

import contextlib
import os
from collections.abc import Callable, Container, Iterator

import numpy as np

from bayesbandits.agent import archive, identity, replay, snapshot
from bayesbandits.agent.ledger import PENDING
from bayesbandits.agent.state import AgentState
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.storage import events
from bayesbandits.storage.encoding import Plain
from bayesbandits.storage.log import EventLog
from bayesbandits.storage.protocol import StorageError, Store, Unreadable
from bayesbandits.storage.sqlite import FilePath, SQLiteStore

type Place = FilePath | Store


def check_place(place: object) -> None:
    """Refuse what is neither a path nor a store."""
    if not isinstance(place, str | os.PathLike | Store):
        raise ValueError(f"path is {place!r:.80}; pass the path of a file, or an instance of a bb.Store")


def save(
    place: Place, seen: Container[str], overwrite: bool, write: Callable[[EventLog, bool], None]
) -> tuple[str, str]:
    """Call `write` in one transaction on the place, with whether that holds one of the versions that were `seen`.

    Returns the tokens of the version that was there, and of the new one.
    """

    def into(store: Store, may_be_empty: bool) -> tuple[str, str]:
        log = EventLog(store)
        with log.transaction(write=True, may_be_empty=may_be_empty) as exists:
            token = log.head.token if exists else ""
            if exists and log.head.shared and token not in seen and not overwrite:
                raise StorageError(
                    f"{store} is in use through Agent.open, and holds work that this agent has not seen. "
                    "Open it to join in, save to another path, or pass overwrite=True to discard it"
                )
            write(log, token in seen)
        return token, log.head.token

    check_place(place)
    if isinstance(place, Store):
        return into(place, may_be_empty=True)
    # An empty file is what `tempfile` hands out.
    with SQLiteStore.creating(place, replace=os.path.isfile(place) and not os.path.getsize(place)) as draft:
        if draft is not None:
            return into(draft, may_be_empty=True)
    try:
        with contextlib.closing(SQLiteStore.existing(place)) as store:
            return into(store, may_be_empty=False)
    except Unreadable as error:
        if not overwrite:
            raise Unreadable(f"{error}. To replace it, pass overwrite=True") from None
        with SQLiteStore.creating(place, replace=True) as draft:
            assert draft is not None
            return into(draft, may_be_empty=True)


def write(state: AgentState, log: EventLog, goes_on: bool) -> None:
    """Write an agent from memory. If it `goes_on` from the store's version, that log stays and gets what is new."""
    ledger, learner, state_now = state.ledger, state.learner, snapshot.snapshot_of(state)
    rows, ids, unsaved = ledger.kept_rows(), state.row_ids.hashes(), learner.learned
    if goes_on:
        had, numbers = state.saved[log.head.token], ledger.number[rows]
        rows = rows[(numbers >= had.made) | (np.isin(numbers, had.open_numbers) & (ledger.status[rows] != PENDING))]
        unsaved -= had.learned
        stored = archive.Archive(log, archive.Reader(state.base.schema, state.base.outcomes, None))
        ids = ids[~stored.row_ids().holds(ids)] if len(ids) > had.row_ids else ids[:0]
        earlier_schemas = snapshot.schemas_before(log.get(events.Setup)[1], log.length, state.base.schema)
    else:
        earlier_schemas = None
        log.restart(snapshot.clock_of(state))
    log.append(archive.archived(piece, state.base.outcomes) for piece in archive.pieces(ledger.columns(rows)))
    log.append(archive.latest_row_events(state, unsaved))
    log.append([events.RowsIdentified(ids=ids, files={})] if len(ids) else [])
    log.append([events.StateReplaced(reason="saved from memory")])
    log.put(snapshot.setup_of(state, earlier_schemas))
    log.put(state_now)
    log.commit(clock=snapshot.clock_of(state), backlog=0)


def copy(state: AgentState, source: EventLog, target: EventLog) -> None:
    """Write an agent that lives in a store, with its whole log. Its writers go on meanwhile."""
    with source.transaction(write=False):
        head, length, setup = source.head, source.length, source.get(events.Setup)[1]
        state_then, records = source.get_record(events.Snapshot), source.records(0, length)
    target.restart(head.clock)
    target.append_records(records)
    setup.seed = state.seed if state.seeded else None
    target.put(setup)
    target.store.put(state_then)
    target.commit(backlog=head.backlog)


def load(place: Place, model: BaseModel | None, planner: Planner | None, replaying: bool) -> AgentState:
    """An agent in memory, with the latest closed decisions."""
    with _reading(place) as log:
        contents = snapshot.Contents.read(log)
        base = identity.stored_model(contents.setup.model, model, contents.labels, replaying)
        stored, made = archive.Archive(log, contents.reader(base)), contents.snapshot.made
        numbers = range(max(made - contents.setup.settings["ledger_size"], 0), made)
        closed, row_ids = stored.closed_decisions(contents.snapshot_position, numbers), stored.row_ids()
        state = replay.replayed(log, contents, base, planner, closed) if replaying else None
    state = state or snapshot.restore(contents, base, planner, closed)
    state.loaded_row_ids = row_ids
    state.mark_saved(contents.head.token)
    return state


def read_notes(place: Place) -> dict[str, Plain]:
    """The `notes` of a stored agent, without loading it."""
    with _reading(place) as log:
        return snapshot.Contents.read(log).notes


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[EventLog]:
    check_place(place)
    with contextlib.nullcontext(place) if isinstance(place, Store) else SQLiteStore.for_reading(place) as store:
        log = EventLog(store)
        with log.transaction(write=False):
            yield log
