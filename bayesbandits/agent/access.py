"""How a call gets at an agent's state: under a lock, and for an agent in a store, inside a transaction too."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from bayesbandits.agent import archive, following, identity, replay, saving, snapshot, windows
from bayesbandits.agent.ledger import Columns, joined
from bayesbandits.agent.notes import Notes
from bayesbandits.agent.state import AgentState
from bayesbandits.forks import refuse_if_forked
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.storage import events
from bayesbandits.storage.encoding import Unstorable, decode
from bayesbandits.storage.log import EventLog
from bayesbandits.storage.protocol import StorageError, Store
from bayesbandits.storage.sqlite import SQLiteStore

# A new snapshot is written after about this many rounds' work, which bounds the time to open the store. A snapshot
# holds every open decision, so with many of those it is written less often.
_MOST_BACKLOG, _BACKLOG_PER_OPEN_DECISION = 1000, 0.1


class Access:
    """`with access as state:` lets one thread at a time at an agent in memory."""

    store: Store | None = None

    def __init__(self, state: AgentState) -> None:
        self.state = state
        self._lock = threading.RLock()

    def __enter__(self) -> AgentState:
        refuse_if_forked()
        self._lock.acquire()
        return self.state

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def notes(self) -> Notes:
        """The user's notes."""
        return self.state.notes

    def decisions(self) -> Columns:
        """The ledger."""
        with self as state:
            windows.tick(state)
            state.learner.flush()
            return windows.as_of_now(state, state.ledger.columns(state.ledger.kept_rows()))

    def save(self, place: saving.Place, overwrite: bool) -> None:
        """Write the agent to a file or a store."""
        with self as state:
            old, new = saving.save(place, state.saved, overwrite, functools.partial(saving.write, state))
            state.mark_saved(new, replaced=old)

    def close(self) -> None:
        """Let go of any store."""


class StoredAccess(Access):
    """The same for an agent in a store: each call follows the others' events, and commits its own before it returns."""

    store: Store
    # The head that memory has followed the log to.
    _position: int
    _identity: str
    _token: str

    def __init__(self, log: EventLog, state: AgentState, contents: snapshot.Contents, planner: Planner | None) -> None:
        super().__init__(state)
        self.store, self._log, self._lock, self._planner = log.store, log, log.lock, planner
        self._calls: list[contextlib.AbstractContextManager[None]] = []
        self._closed = False
        # Whether memory may differ from the log up to `_position`, after a write that failed.
        self._stale = False
        self._adopt(state, contents)
        # The user edits a copy of the stored notes. What differs from the last one that was handed over is an edit.
        self._notes, self._notes_handed_over = Notes(), dict[str, bytes]()
        self._hand_over_notes({})
        self._notes.store = weakref.WeakMethod(self._sync)

    def __enter__(self) -> AgentState:
        refuse_if_forked()
        self._lock.acquire()
        try:
            call = contextlib.nullcontext() if self._calls else self._call()
            call.__enter__()
        except BaseException:
            self._lock.release()
            raise
        self._calls.append(call)
        return self.state

    def __exit__(self, *error: object) -> None:
        try:
            self._calls.pop().__exit__(*error)  # type: ignore[arg-type]
        finally:
            self._lock.release()

    def notes(self) -> Notes:
        if not self._closed:
            self._sync()
        return self._notes

    def decisions(self) -> Columns:
        """Every decision in the store. The closed ones are read while other calls go on."""
        with self._lock:
            with self as state:
                windows.tick(state)
                opened = windows.as_of_now(state, state.ledger.columns(state.ledger.open_rows()))
            stored, position = state.archive, self._position
        assert stored is not None
        return joined(opened, stored.closed_decisions(position))

    def save(self, place: saving.Place, overwrite: bool) -> None:
        saving.check_place(place)
        self._sync()
        own_file = getattr(self.store, "path", None)
        if isinstance(place, Store):
            is_own = place is self.store
        else:
            is_own = own_file is not None and os.path.exists(place) and os.path.samefile(own_file, place)
        if not is_own:
            state = self.state
            old, new = saving.save(place, state.saved, overwrite, lambda log, _: saving.copy(state, self._log, log))
            with self._lock:
                self.state.mark_saved(new, replaced=old)

    def close(self) -> None:
        """Store any change to the notes, and let go of the store."""
        refuse_if_forked()
        with self._lock:
            try:
                if not self._closed and self._encoded_notes() != self._notes_handed_over:
                    self._sync()
            finally:
                self._closed = True
                self.store.close()

    def _sync(self) -> None:
        with self:
            pass

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        if self._closed:
            raise StorageError(f"this agent was closed; open {self.store} again")
        refusal, notes = None, self._encoded_notes()
        with self._log.transaction(write=True):
            has_followed = self._catch_up()
            self._stale, self.state.journal = True, []
            has_edits = notes != self._notes_handed_over
            if has_edits:
                self._record_edits(notes)
            try:
                yield
            except ValueError as error:
                # A refused call has changed nothing itself, but windows that closed before it must be stored.
                if isinstance(error, StorageError):
                    raise
                refusal = error
            self._commit()
        self._stale = False
        if has_edits or has_followed:
            self._hand_over_notes(notes)
        if refusal is not None:
            raise refusal

    def _catch_up(self) -> bool:
        """Follow what others have written. Returns whether there was any."""
        log, state = self._log, self.state
        if log.head.token == self._token and not self._stale:
            return False
        if log.head.identity != self._identity:
            raise StorageError(f"another agent was saved over {self.store}; open it again to go on with that one")
        behind = log.length - self._position
        can_follow = not self._stale and log.head.replaced_at <= self._position and 0 < behind <= 2 * _MOST_BACKLOG
        self._stale, state.journal = True, None
        if can_follow:
            assert state.archive is not None
            snapshot.catch_up(state, list(log.every_event(self._position, log.length)), log.head, state.archive.reader)
            self._position, self._token = log.length, log.head.token
            return True
        contents = snapshot.Contents.read(log)
        # Another process may have swapped the planner. One of our own is needed only if that is a custom one.
        described, ours = contents.snapshot.learner["planner"], (state.learner.planner, self._planner)
        custom = [] if described["built_in"] else [each for each in ours if type(each).__name__ == described["name"]]
        base = identity.stored_model(contents.setup.model, state.base, contents.labels, replay=False)
        self._adopt(snapshot.restore(contents, base, custom[0] if custom else None), contents)
        return True

    def _adopt(self, state: AgentState, contents: snapshot.Contents) -> None:
        """Make a freshly read agent the one in use. Closed decisions stay in the store only."""
        for own in ("seed", "seeded", "tag", "read_clock", "saved"):
            setattr(state, own, getattr(self.state, own))
        state.archive, state.ledger.keep = archive.Archive(self._log, contents.reader(state.base)), 0
        self.state, self._position = state, contents.length
        self._identity, self._token = contents.head.identity, contents.head.token

    def _commit(self) -> None:
        """Write this call's events, and a snapshot if one is due."""
        log, state, journal = self._log, self.state, self.state.journal
        if not journal:
            return
        work, opened = sum(following.work_of(state, event) for event in journal), state.ledger.size
        if work > _MOST_BACKLOG:
            journal.append(events.StateReplaced(reason="a large batch"))
        log.append(journal)
        backlog = log.head.backlog + work
        if log.head.replaced_at > self._position or backlog > max(_MOST_BACKLOG, _BACKLOG_PER_OPEN_DECISION * opened):
            log.put(snapshot.snapshot_of(state))
            backlog = 0
        log.commit(clock=snapshot.clock_of(state), backlog=backlog)
        self._position, self._token = log.length, log.head.token

    def _encoded_notes(self) -> dict[str, bytes]:
        """The user's notes as the store would hold them. An edit that it cannot hold is undone."""
        try:
            return self._notes.encoded()
        except Unstorable as error:
            before = dict(map(decode, self._notes_handed_over.values()))
            self._notes.apply(events.NotesChanged(changed=before, removed=list(self._notes.keys() - before.keys())))
            raise Unstorable(f"in the notes, {error}. They are back as they were, and this call did nothing") from None

    def _record_edits(self, notes: dict[str, bytes]) -> None:
        before = self._notes_handed_over
        changed = dict(decode(entry) for key, entry in notes.items() if entry != before.get(key))
        event = events.NotesChanged(changed=changed, removed=[key for key in before if key not in notes])
        self.state.notes.apply(event)
        self.state.record(event)

    def _hand_over_notes(self, held: dict[str, bytes]) -> None:
        """Bring the user's notes, which were `held`, up to date. Entries that stay the same stay the same objects."""
        stored = self.state.notes.encoded()
        changed = dict(decode(entry) for key, entry in stored.items() if entry != held.get(key))
        self._notes.apply(events.NotesChanged(changed=changed, removed=[key for key in held if key not in stored]))
        self._notes_handed_over = stored


def open_store(
    place: saving.Place,
    model: BaseModel | None,
    planner: Planner | None,
    new: Callable[[], AgentState],
    replaying: bool,
) -> StoredAccess:
    """Join the agent in a file or a store. With a model, one that is absent is first given a `new` agent."""
    refuse_if_forked()
    saving.check_place(place)
    if model is not None and not isinstance(place, Store) and not os.path.exists(place):
        fresh = new()
        with SQLiteStore.creating(place) as draft:
            if draft is not None:
                _create(EventLog(draft), lambda: fresh)
    with contextlib.ExitStack() as on_error:
        file = (
            None
            if isinstance(place, Store)
            else on_error.enter_context(contextlib.closing(SQLiteStore.existing(place)))
        )
        log, state = EventLog(file or place), None  # type: ignore[arg-type]
        if model is not None and file is None:
            _create(log, new)
        with log.transaction(write=True):
            contents = snapshot.Contents.read(log)
            base = identity.stored_model(contents.setup.model, model, contents.labels, replaying)
            if replaying:
                state = replay.replayed(log, contents, base, planner, None)
                log.append([events.StateReplaced(reason="replayed with another model")])
                log.put(snapshot.setup_of(state, snapshot.schemas_before(contents.setup, contents.length, base.schema)))
            elif contents.snapshot.format_1_calls is not None:
                # Inside the migration's transaction, so that a file which cannot be opened stays as it was.
                state = snapshot.restore(contents, base, planner)
            if state is not None:
                log.put(snapshot.snapshot_of(state))
                log.commit(backlog=0, shared=True)
                contents = snapshot.Contents.read(log)
            elif not log.head.shared:
                log.commit(shared=True, token=log.head.token)
        # Compiling takes seconds, so it is done after the other processes have the store back.
        access = StoredAccess(log, state or snapshot.restore(contents, base, planner), contents, planner)
        if file is not None:
            file.share()
        on_error.pop_all()
    return access


def _create(log: EventLog, new: Callable[[], AgentState]) -> None:
    with log.transaction(write=True, may_be_empty=True) as exists:
        if not exists:
            saving.write(new(), log, goes_on=False)
