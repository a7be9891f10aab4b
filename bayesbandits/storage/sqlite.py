"""The default store: one SQLite file."""

import contextlib
import itertools
import json
import os
import sqlite3
import time
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from bayesbandits.storage import format_1
from bayesbandits.storage.protocol import MissingFile, Record, StorageError, Store, Unreadable, damaged

FORMAT = 2
_APPLICATION = int.from_bytes(b"bbnd")
_PATIENCE_SECONDS = 300
# SQLite limits a value to 1 GB, so a snapshot is kept in pieces.
_PIECE_BYTES = 2**26
_TABLES = {
    "events": "(position INTEGER PRIMARY KEY, kind TEXT, version INTEGER, keys TEXT, data BLOB)",
    "event_keys": "(key TEXT, position INTEGER, PRIMARY KEY (key, position)) WITHOUT ROWID",
    "latest": "(kind TEXT, piece INTEGER, position INTEGER, version INTEGER, data BLOB, PRIMARY KEY (kind, piece))",
}
# What SQLite makes of a damaged file. Its general error is a table or a column that is not there.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)

type FilePath = str | os.PathLike[str]


class SQLiteStore(Store):
    """One connection to an agent's file. A transaction that writes first migrates a file of format 1."""

    def __init__(self, path: Path, db: sqlite3.Connection) -> None:
        self.path, self._db = path, db
        self._is_whole = False
        # Closing folds the write-ahead log into the file, so it is done at exit too.
        self._close = weakref.finalize(self, _close_in, os.getpid(), db)

    @classmethod
    def existing(cls, path: FilePath) -> SQLiteStore:
        """Connect to a file."""
        path = Path(path).absolute()
        if not path.exists():
            raise MissingFile(f"there is no file {path}; check the path")
        # A file in WAL mode can only be read without its side files if SQLite is told that nothing will change it.
        is_frozen = not os.access(path.parent, os.W_OK) and not any(side.exists() for side in _side_files(path))
        return cls(path, _connect(path, path.as_uri() + ("?mode=ro&immutable=1" if is_frozen else "?mode=rw")))

    @classmethod
    @contextlib.contextmanager
    def creating(cls, path: FilePath, replace: bool = False) -> Iterator[SQLiteStore | None]:
        """An empty store, which takes its name only if the block succeeds; None if a file is there and is to stay."""
        path = Path(os.path.realpath(path))
        if not path.parent.is_dir():
            raise MissingFile(f"there is no folder {path.parent}; create it")
        with _sole_creator(path.parent) as is_sole:
            if path.exists() and not replace:
                yield None
                return
            # Under the lock one name serves, so that what a killed process left is cleared by the next.
            draft = path.with_name(path.name + ("-draft" if is_sole else f"-draft-{os.getpid()}"))
            try:
                _remove(path, [draft, *_side_files(draft)])
                with contextlib.closing(cls._blank(path, draft.as_uri())) as store:
                    yield store
                # SQLite would apply the log of an earlier file with this name to the new one.
                _remove(path, _side_files(path))
                with _translated(path):
                    draft.replace(path)
            finally:
                _remove(path, [draft, *_side_files(draft)])

    @classmethod
    @contextlib.contextmanager
    def for_reading(cls, path: FilePath) -> Iterator[SQLiteStore]:
        """A file that is to stay as it is. One of format 1 is migrated into a temporary copy."""
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(contextlib.closing(cls.existing(path)))
            with store._transaction(write=False) as format:
                if format == 1:
                    old, store = store, stack.enter_context(contextlib.closing(cls._blank(store.path, "")))
                    with store.transaction(write=True):
                        format_1.migrate(old._db, store)
            yield store

    def share(self) -> None:
        """Turn on write-ahead logging, under which readers and the writer never wait for each other."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with _translated(self.path):
            while True:
                try:
                    self._db.execute("PRAGMA journal_mode = WAL").fetchall()
                    break
                except sqlite3.OperationalError as error:
                    # For this statement, SQLite does not always wait for other connections by itself.
                    if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)
            self._db.execute(f"PRAGMA journal_size_limit = {2**23}").fetchall()

    @contextlib.contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        with self._transaction(write) as format:
            if format == 1:
                self._create_tables()
                format_1.migrate(self._db, self)
                format_1.drop_tables(self._db)
            yield

    def append(self, records: Iterable[Record]) -> None:
        for record in records:
            position, kind, version, keys, data = record
            self._db.execute(
                "INSERT INTO events VALUES (?, ?, ?, ?, ?)", (position, kind, version, "\n".join(keys), data)
            )
            if keys:
                self._db.executemany("INSERT INTO event_keys VALUES (?, ?)", zip(keys, itertools.repeat(position)))

    def read(self, first: int, last: int) -> Iterator[Record]:
        query = "SELECT position, kind, version, keys, data FROM events WHERE position BETWEEN ? AND ? ORDER BY 1"
        for position, kind, version, keys, data in self._db.execute(query, (first, last)):
            yield Record(position, kind, version, tuple(str(keys).split("\n")) if keys else (), data)

    def find(self, keys: Collection[str]) -> list[int]:
        query = "SELECT DISTINCT position FROM event_keys WHERE key IN (SELECT value FROM json_each(?)) ORDER BY 1"
        return [position for (position,) in self._db.execute(query, [json.dumps(list(keys))])]

    def put(self, record: Record) -> None:
        position, kind, version, _, data = record
        pieces = [memoryview(data)[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
        self._db.execute("DELETE FROM latest WHERE kind = ?", [kind])
        rows = [(kind, index, position, version, piece) for index, piece in enumerate(pieces)]
        self._db.executemany("INSERT INTO latest VALUES (?, ?, ?, ?, ?)", rows)

    def get(self, kind: str) -> Record | None:
        query = "SELECT position, version, CAST(data AS BLOB) FROM latest WHERE kind = ? ORDER BY piece"
        rows = self._db.execute(query, [kind]).fetchall()
        return Record(rows[0][0], kind, rows[0][1], (), b"".join(row[2] or b"" for row in rows)) if rows else None

    def clear(self) -> None:
        for table in _TABLES:
            self._db.execute(f"DELETE FROM {table}")

    def close(self) -> None:
        self._close()

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def _blank(cls, path: Path, uri: str) -> SQLiteStore:
        """Empty tables at `uri`, or in a temporary file if that is empty. Messages name `path`."""
        store = cls(path, _connect(path, uri))
        store._is_whole = True
        with _translated(path), store._db:
            store._db.execute("BEGIN")
            store._create_tables()
        return store

    def _create_tables(self) -> None:
        for table, columns in _TABLES.items():
            self._db.execute(f"CREATE TABLE {table} {columns}")
        self._db.execute(f"PRAGMA application_id = {_APPLICATION}")
        self._db.execute(f"PRAGMA user_version = {FORMAT}")

    @contextlib.contextmanager
    def _transaction(self, write: bool) -> Iterator[int]:
        """Yields the file's format."""
        with _translated(self.path, sqlite3.Error):
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield self._format()
                self._db.commit()
            finally:
                self._db.rollback()

    def _format(self) -> int:
        format = self._pragma("user_version")
        if not self._is_whole:
            size, page, log = self.path.stat().st_size, self._pragma("page_size"), _side_files(self.path)[0]
            if not size:
                raise damaged(self, "it is empty")
            if self._pragma("application_id") != _APPLICATION or format < 1:
                raise damaged(self, "it has no agent's header")
            # The last pages may still be in the write-ahead log.
            if size < self._pragma("page_count") * page and not (log.exists() and log.stat().st_size):
                raise damaged(self, "its end is missing")
            self._is_whole = True
        if format > FORMAT:
            raise Unreadable(
                f"{self} has format {format}, from a newer version of bayesbandits than this one, which reads "
                f"format {FORMAT}; upgrade the package"
            )
        return format

    def _pragma(self, name: str) -> int:
        return self._db.execute(f"PRAGMA {name}").fetchone()[0]


def _connect(path: Path, uri: str) -> sqlite3.Connection:
    with _translated(path):
        db = sqlite3.connect(uri, timeout=_PATIENCE_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        # So that damaged text reaches the checksum.
        db.text_factory = lambda text: text.decode(errors="replace")
        try:
            # Without `fullfsync`, macOS may acknowledge a write that is still in the drive's cache.
            for setting in ("trusted_schema = OFF", "synchronous = EXTRA", "fullfsync = ON"):
                db.execute(f"PRAGMA {setting}")
        except UnicodeDecodeError:  # SQLite's message quotes a damaged table.
            raise damaged(path, "its tables are malformed") from None
    return db


def _close_in(process: int, db: sqlite3.Connection) -> None:
    """Close a connection, unless this is a fork of its process, whose locks and log are not ours to give up."""
    if os.getpid() == process:
        with contextlib.suppress(sqlite3.Error):
            # Only the last connection does this by itself.
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")
        db.close()


@contextlib.contextmanager
def _translated(path: Path, errors: type | tuple[type, ...] = (sqlite3.Error, OSError)) -> Iterator[None]:
    """Turn the errors of SQLite and of the file system into ones that say what to do."""
    try:
        yield
    except StorageError:
        raise
    except errors as error:  # type: ignore[misc]
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
            raise damaged(path, str(error)) from None
        raise StorageError(
            f"cannot use {path}: {error}. This call stored nothing, and the file holds all that it did; "
            "check the disk's free space and the file's permissions, then try again"
        ) from None


def _side_files(path: Path) -> list[Path]:
    path = Path(os.path.realpath(path))
    return [path.with_name(path.name + suffix) for suffix in ("-wal", "-shm", "-journal")]


def _remove(path: Path, files: Iterable[Path]) -> None:
    with _translated(path):
        for file in files:
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def _sole_creator(folder: Path) -> Iterator[bool]:
    """Keep others from creating files here, and make new names durable. Yields False where folders cannot be locked."""
    if os.name != "posix":
        yield False
        return
    import fcntl

    with _translated(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_sole = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_sole = True
        yield is_sole
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
