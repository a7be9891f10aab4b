"""How a call gets at an agent's state: under a lock, and for an agent on a file, inside a transaction too."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from bayesbandits.agent import files, snapshot
from bayesbandits.agent.arm_set import Roster
from bayesbandits.agent.encoding import Encoded, Unstorable, decode, encode
from bayesbandits.agent.ledger import Columns
from bayesbandits.agent.replay import replayed
from bayesbandits.agent.state import Desk
from bayesbandits.agent.storage import FilePath, Head, StorageError, Store
from bayesbandits.forks import refuse_if_forked
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.learner import Journal

# A new snapshot is written after about this many rounds' work, which bounds the time to open the file.
_MOST_BACKLOG = 1000


class Access:
    """`with access as desk:` lets one thread at a time at an agent in memory."""

    store: Store | None = None

    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self._lock = threading.RLock()

    def __enter__(self) -> Desk:
        refuse_if_forked()
        self._lock.acquire()
        return self.desk

    def __exit__(self, *error: Any) -> None:
        self._lock.release()

    def decisions(self) -> Columns:
        """The ledger. The caller is inside the `with`."""
        return self.desk.ledger.columns(self.desk.ledger.kept_rows())

    def write(self) -> None:
        """Write what this call has done so far to any file."""

    def close(self) -> None:
        """Let go of any file."""


class SharedAccess(Access):
    """The same for an agent on a file: each call catches up with the other processes, and commits before it returns."""

    store: Store

    def __init__(self, store: Store, desk: Desk, head: Head, planner: Planner | None) -> None:
        super().__init__(desk)
        self.store, self._head, self._planner = store, head, planner
        self._calls: list[contextlib.AbstractContextManager[Any]] = []
        self._closed = False
        # Whether memory may differ from the file's version in `_head`, after a write that failed.
        self._stale = False
        self._adopt(desk)

    def __enter__(self) -> Desk:
        refuse_if_forked()
        self._lock.acquire()
        try:
            call = contextlib.nullcontext() if self._calls else self._call()
            call.__enter__()
        except BaseException:
            self._lock.release()
            raise
        self._calls.append(call)
        return self.desk

    def __exit__(self, *error: Any) -> None:
        try:
            self._calls.pop().__exit__(*error)
        finally:
            self._lock.release()

    def decisions(self) -> Columns:
        """Every decision in the file."""
        self.write()
        return self.store.decisions(self.desk.ledger.width)

    def close(self) -> None:
        """Store any change to the notes, and let go of the file."""
        refuse_if_forked()
        with self._lock:
            try:
                if not self._closed and self._checked_notes() != self._notes:
                    with self:
                        pass
                if not self._closed:
                    self.store.keep_journal(False)
            finally:
                self._closed = True
                self.store.close()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        if self._closed:
            raise StorageError(f"this agent was closed; open {self.store.path} again")
        refusal, notes_edited = None, self._checked_notes() != self._notes
        with self.store.transaction(write=True):
            self._catch_up(notes_edited)
            self._stale = True
            try:
                yield
            except ValueError as error:
                # A refused call has changed nothing itself, but windows that closed before it must be stored.
                refusal = error
            self.write()
        self._stale = False
        if refusal is not None:
            raise refusal

    def _checked_notes(self) -> Encoded:
        """The notes as the file would hold them. An edit that it cannot hold is undone."""
        try:
            return self.desk.notes.encoded()
        except Unstorable as error:
            self.desk.notes.replace(decode(self._notes))
            raise Unstorable(f"in the notes, {error}. They are back as they were, and this call did nothing") from None

    def _adopt(self, desk: Desk) -> None:
        """Make a freshly read agent the one in use. Closed decisions stay in the file only."""
        for own in ("seed", "seeded", "tag", "read_clock"):
            setattr(desk, own, getattr(self.desk, own))
        desk.archive, desk.ledger.keep, desk.notes.checked = self.store.status, 0, True
        self.desk, self._notes, self._tracked = desk, desk.notes.encoded(), files.tracking(desk)
        self._has_tracking = False
        self._start_journal()

    def _start_journal(self) -> None:
        self.desk.learner.journal, self.desk.ledger.changed, self._roster = Journal(), set(), self.desk.roster

    def _catch_up(self, notes_edited: bool) -> None:
        head = self.store.head()
        if head.version == self._head.version and not self._stale:
            return
        if head.identity != self._head.identity:
            raise StorageError(f"another agent was saved over {self.store.path}; open it again to go on with that one")
        notes = self.desk.notes
        changes = self.store.changes_after(self._head.revision)
        can_follow, self._stale = not self._stale and len(changes) == head.revision - self._head.revision > 0, True
        if can_follow:
            self._follow([decode(change) for change in changes], head)
        else:
            self._reload()
        if not notes_edited:
            self._notes = self.store.part("notes")
            notes.replace(decode(self._notes))
        self.desk.notes, self._head, self._stale = notes, head, False

    def _follow(self, changes: list[dict[str, Any]], head: Head) -> None:
        desk = self.desk
        desk.learner.journal = desk.ledger.changed = None
        files.repeat(desk.learner, (call for change in changes for call in change["calls"]))
        numbers = {number for change in changes for number in change["decisions"]}
        desk.ledger.merge(self.store.decisions(desk.ledger.width, numbers=numbers))
        if any(change["roster"] for change in changes):
            desk.roster = Roster(*decode(self.store.part("roster")))
        if any(change.get("tracking") for change in changes):
            self._tracked = decode(self.store.part("tracking"))
        files.track(desk, head, self._tracked)
        self._start_journal()

    def _reload(self) -> None:
        contents = files.read(self.store, closed=False)
        # Another process may have swapped the planner. One of our own is needed only if that is a custom one.
        described, ours = contents.parts["learner"]["planner"], (self.desk.learner.planner, self._planner)
        custom = [] if described["built_in"] else [each for each in ours if type(each).__name__ == described["name"]]
        self._adopt(files.restore(contents, self.desk.base, custom[0] if custom else None))

    def write(self) -> None:
        """Write what this call has done so far. It takes effect when the call's transaction ends."""
        desk, store, journal = self.desk, self.store, self.desk.learner.journal
        assert journal is not None
        numbers = sorted(desk.ledger.changed or ())
        notes, tracked = desk.notes.encoded(), files.tracking(desk)
        new_roster, new_notes = desk.roster is not self._roster, notes != self._notes
        if not (numbers or journal.calls or new_roster or new_notes or tracked["titles"] != self._tracked["titles"]):
            return
        head = files.next_head(desk, self._head)
        head = head._replace(backlog=head.backlog + max(journal.work, 1))
        rows = desk.ledger.number[: desk.ledger.size].searchsorted(numbers)
        store.write_decisions(desk.ledger.columns(rows))
        for lesson in journal.lessons:
            files.write_lesson(store, *lesson)
        if any(call[:1] == ("unage",) for call in journal.calls):
            files.redate_lessons(store, desk.now)
        if new_roster:
            store.write("parts", "roster", files.encoded_roster(desk.roster))
        if new_notes:
            store.write("parts", "notes", notes)
        # A file without this part implies it from its decisions, which holds only until the first slate.
        new_tracking = tracked != self._tracked or not self._has_tracking
        if new_tracking:
            store.write("parts", "tracking", encode(tracked))
        if journal.work <= _MOST_BACKLOG:
            # Without this record the others find a gap, and load the snapshot below instead.
            change = {"calls": journal.calls, "decisions": numbers, "roster": new_roster, "tracking": new_tracking}
            store.write("changes", head.revision, encode(change))
        if head.backlog > _MOST_BACKLOG:
            store.write("parts", "learner", encode(snapshot.describe(desk.learner)))
            store.drop_changes(head.snapshot_revision)
            head = head._replace(snapshot_revision=head.revision, backlog=0)
        store.write_head(head)
        self._head, self._notes, self._tracked, self._has_tracking = head, notes, tracked, True
        self._start_journal()


def open_file(
    path: FilePath, model: BaseModel | None, planner: Planner | None, new: Callable[[], Desk], replay: bool
) -> SharedAccess:
    """Join the agent in a file. With a model, a file that is absent or blank is first given a `new` agent."""
    refuse_if_forked()
    with contextlib.ExitStack() as on_error:
        desk = new() if model is not None and not os.path.exists(path) else None
        store = on_error.enter_context(contextlib.closing(Store(path, create=desk is not None)))
        with store.transaction(write=True):
            if model is not None and store.is_blank():
                desk = desk or new()
                head = files.write(store, desk, None)
            else:
                desk, contents = None, files.read(store, closed=False)
                head = contents.head
                if replay:
                    desk = replayed(store, contents, model, planner)
                    head = files.write(store, desk, head)
            if not head.shared:
                head = head._replace(shared=True)
                store.write_head(head)
        # Compiling takes seconds, so it is done after the other processes have the file back.
        access = SharedAccess(store, desk or files.restore(contents, model, planner), head, planner)
        store.keep_journal(True)
        on_error.pop_all()
    return access
