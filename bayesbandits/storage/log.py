"""Events in any store: numbered, checksummed, and read back only if they are whole."""

import contextlib
import dataclasses
import itertools
import secrets
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import cast

from bayesbandits.storage.encoding import decode, encode
from bayesbandits.storage.events import KINDS, Event, Head, RowsIdentified, StateReplaced
from bayesbandits.storage.protocol import Record, StorageError, Store, Unreadable, damaged

# A long read takes this many records, or about this many bytes, in one transaction.
_PAGE, _PAGE_BYTES = 2000, 2**25


def new_token() -> str:
    """Text that no other write or agent has."""
    return secrets.token_hex(8)


class EventLog:
    """A store's events. Its `head` and `length` are those of the present or the last transaction."""

    head: Head

    def __init__(self, store: Store) -> None:
        self.store, self.length = store, 0
        self.lock = threading.RLock()
        self._is_inside = False

    @contextlib.contextmanager
    def transaction(self, write: bool, may_be_empty: bool = False) -> Iterator[bool]:
        """Yields whether the store holds an agent. Inside another transaction, it is part of that one."""
        with self.lock:
            if self._is_inside:
                yield True
                return
            with self.store.transaction(write):
                self._is_inside = True
                try:
                    exists = not (may_be_empty and self.store.get(Head.kind) is None)
                    if exists:
                        self.length, self.head = self.get(Head)
                    yield exists
                finally:
                    self._is_inside = False

    def restart(self, clock: dict[str, float | None]) -> None:
        """Empty the store, for another agent."""
        self.store.clear()
        self.length, self.head = 0, Head(identity=new_token(), token="", clock=clock)

    def append(self, events: Iterable[Event]) -> None:
        """Add events. They count once `commit` has put the head."""
        self.append_records(map(self._next_record, events))

    def append_records(self, records: Iterable[Record]) -> None:
        """Add events that are already encoded, from the next position on."""

        def counted(record: Record) -> Record:
            self.length = record.position
            if record.kind == StateReplaced.kind:
                self.head = dataclasses.replace(self.head, replaced_at=record.position)
            elif record.kind == RowsIdentified.kind:
                self.head = dataclasses.replace(self.head, id_batches=self.head.id_batches + 1)
            return record

        self.store.append(map(counted, records))

    def commit(self, **changes: object) -> None:
        """Put the head, with a new token and these other changes."""
        self.head = dataclasses.replace(self.head, **{"token": new_token()} | changes)  # type: ignore[arg-type]
        self.put(self.head)

    def put(self, event: Event) -> None:
        """Replace the head, the setup or the snapshot, as of the log's present length."""
        self.store.put(_record(self.length, event))

    def get[E: Event](self, kind: type[E]) -> tuple[int, E]:
        """The head, the setup or the snapshot, and the length of the log that it describes."""
        record = self.get_record(kind)
        return record.position, cast(E, self.event(record))

    def get_record(self, kind: type[Event]) -> Record:
        """The same, not decoded."""
        record = self.store.get(kind.kind)
        if record is None and kind is Head:
            raise Unreadable(
                f"{self.store} holds no agent, as it has no head; if it should, restore a backup, and if it is a new "
                "store, pass a model to `open`"
            )
        if record is None:
            raise damaged(self.store, f"it has no {kind.kind}")
        return self._checked(record)

    def records(self, after: int, last: int) -> Iterator[Record]:
        """The records past one position and up to another. Outside a transaction, others go on between its pages."""
        return itertools.chain.from_iterable(self._pages(after, last, self.head.identity))

    def every_event(self, after: int, last: int) -> Iterator[tuple[int, Event]]:
        """The same, decoded and with their positions."""
        return ((record.position, self.event(record)) for record in self.records(after, last))

    def events[E: Event](self, after: int, last: int, *kinds: type[E]) -> Iterator[tuple[int, E]]:
        """Only those of some kinds."""
        names = {kind.kind for kind in kinds}
        chosen = (record for record in self.records(after, last) if record.kind in names)
        return ((record.position, cast(E, self.event(record))) for record in chosen)

    def find(self, keys: Collection[str]) -> Iterator[Event]:
        """The events that have any of these keys, in order."""
        with self.transaction(write=False):
            positions = [at for at in self.store.find(keys) if type(at) is int and 0 < at <= self.length]
        return (event for position in positions for event in map(self.event, self.records(position - 1, position)))

    def event(self, record: Record) -> Event:
        """A checked record, decoded."""
        kind = KINDS.get(record.kind)
        if kind is not None and record.version <= kind.version:
            with contextlib.suppress(TypeError):  # It has a field that this version lacks.
                return kind.upgraded(record.version, decode(record.data, 4))
        raise Unreadable(
            f"{self.store} holds an event {record.kind!r:.40} from a newer version of bayesbandits; upgrade the package"
        )

    def _next_record(self, event: Event) -> Record:
        return _record(self.length + 1, event)

    def _pages(self, after: int, last: int, identity: str) -> Iterator[list[Record]]:
        while after < last:
            page, size, end = list[Record](), 0, min(after + _PAGE, last)
            with self.transaction(write=False):
                if self.head.identity != identity:
                    raise StorageError(f"another agent was saved over {self.store} while it was read; open it again")
                for record in self.store.read(after + 1, end):
                    if self._checked(record).position != after + len(page) + 1:
                        raise damaged(self.store, "some events are missing")
                    page.append(record)
                    if (size := size + len(record.data)) > _PAGE_BYTES:
                        break
            if not page:
                raise damaged(self.store, "some events are missing")
            after += len(page)
            yield page

    def _checked(self, record: Record) -> Record:
        data = record.data
        if type(data) is not bytes or data[:4] != _checksum(*record[:4], memoryview(data)[4:]):
            raise damaged(self.store, "a checksum does not match")
        return record


def _record(position: int, event: Event) -> Record:
    described, body = (position, event.kind, event.version, event.keys), encode(event.fields())
    return Record(*described, _checksum(*described, body) + body)


def _checksum(position: int, kind: str, version: int, keys: Iterable[str], body: bytes | memoryview) -> bytes:
    return zlib.crc32(body, zlib.crc32(f"{position} {kind} {version} {' '.join(keys)}".encode())).to_bytes(4)
