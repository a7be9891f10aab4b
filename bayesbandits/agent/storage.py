"""An agent's SQLite file: its tables, its transactions, and what it means when they fail."""

import contextlib
import functools
import json
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bayesbandits.agent.encoding import Encoded, decode
from bayesbandits.agent.ledger import STATUSES, Columns

FORMAT = 1
_APPLICATION = int.from_bytes(b"bbnd")
_PATIENCE_SECONDS = 300
_OPEN = "status IN ('pending', 'held')"
_TABLES = {
    "head": "identity TEXT, version TEXT, revision INTEGER, shared INTEGER, snapshot_revision INTEGER, backlog REAL, "
    "made INTEGER, round INTEGER, now REAL, learned INTEGER",
    "parts": "name TEXT PRIMARY KEY, text TEXT, arrays BLOB, checksum INTEGER",
    "changes": "revision INTEGER PRIMARY KEY, text TEXT, arrays BLOB, checksum INTEGER",
    "lessons": "sequence INTEGER PRIMARY KEY, text TEXT, arrays BLOB, checksum INTEGER",
    "decisions": "number INTEGER PRIMARY KEY, tag TEXT, time REAL, round INTEGER, arm TEXT, position INTEGER, "
    "available TEXT, context BLOB, shown BLOB, status TEXT, outcome REAL, propensity REAL",
}

type FilePath = str | os.PathLike[str]


class StorageError(ValueError, OSError):
    """An agent's file cannot be read or written as asked."""


class MissingFile(StorageError, FileNotFoundError):
    """There is no file at the path."""


class UnreadableFile(StorageError):
    """The file is damaged, is of a newer format, or is not an agent's."""


class Head(NamedTuple):
    """The file's one row of counters, which every write brings up to date."""

    identity: str  # changes when another agent is saved over this one
    version: str  # changes with every write
    revision: int  # counts the writes
    shared: bool  # whether `Agent.open` has been used on it
    snapshot_revision: int
    backlog: float  # the work in the changes since then
    made: int
    round: int
    now: float
    learned: int


class Store:
    """One connection. The rollback journal keeps all that is committed in the one file, so a copy of it is whole."""

    def __init__(self, path: FilePath, create: bool = False) -> None:
        self.path = Path(path).absolute()
        if not (self.path.parent if create else self.path).exists():
            missing = f"folder {self.path.parent}; create it" if create else f"file {self.path}; check the path"
            raise MissingFile(f"there is no {missing}")
        with self.translated():
            uri = f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}"
            self._db = sqlite3.connect(
                uri, timeout=_PATIENCE_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
            self._db.execute("PRAGMA trusted_schema = OFF")
            self._db.execute("PRAGMA synchronous = EXTRA")

    def keep_journal(self, keep: bool) -> None:
        """Reuse the journal file between writes, which halves the time of each, or else remove it."""
        with self.translated():
            self._db.execute(f"PRAGMA journal_mode = {'PERSIST' if keep else 'DELETE'}")
            self._db.execute(f"PRAGMA journal_size_limit = {2**22}")

    def close(self) -> None:
        """Let go of the file."""
        self._db.close()

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
        """Turn SQLite's errors into ones that say what to do."""
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self.damaged(str(error)) from None
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_TOOBIG:
                raise StorageError(
                    f"this agent is too large for {self.path}, where a belief with its history may take 1 GB. Nothing "
                    "was stored; use a model with fewer parameters"
                ) from None
            raise StorageError(
                f"cannot use {self.path}: {error}. This call stored nothing, and the file holds all that it did; "
                "check the disk's free space and the file's permissions, then try again"
            ) from None

    def damaged(self, sign: str) -> UnreadableFile:
        """The error for a file that cannot be an intact agent."""
        return UnreadableFile(f"{self.path} is damaged, truncated or not an agent's file ({sign}); restore a backup")

    @contextlib.contextmanager
    def transaction(self, write: bool) -> Iterator[None]:
        """Keep other writers out, and commit all or nothing."""
        with self.translated():
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                self._db.commit()
            finally:
                self._db.rollback()

    def is_blank(self) -> bool:
        """Whether the file holds nothing yet. If it holds something, that must be an agent of a known format."""
        application, version, pages, page = (
            self._one(f"PRAGMA {name}")[0] for name in ("application_id", "user_version", "page_count", "page_size")
        )
        size = self.path.stat().st_size
        if size == 0:
            return True
        if application != _APPLICATION or size < pages * page:
            raise self.damaged("it has no agent's header" if application != _APPLICATION else "its end is missing")
        if version > FORMAT:
            raise UnreadableFile(
                f"{self.path} has format {version}, from a newer version of bayesbandits than this one, which reads "
                f"format {FORMAT}; upgrade the package"
            )
        return False

    def require_agent(self) -> None:
        """Refuse a file that holds no agent."""
        if self.is_blank():
            raise self.damaged("it is empty")

    def clear(self) -> None:
        """Start with empty tables."""
        for table, columns in _TABLES.items():
            self._db.execute(f"DROP TABLE IF EXISTS {table}")
            self._db.execute(f"CREATE TABLE {table} ({columns})")
        self._db.execute(f"CREATE INDEX open_decisions ON decisions (number) WHERE {_OPEN}")
        self._db.execute(f"PRAGMA application_id = {_APPLICATION}")
        self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def head(self) -> Head:
        """The counters."""
        return Head._make(self._one("SELECT * FROM head"))

    def write_head(self, head: Head) -> None:
        """Replace the counters."""
        self._db.execute(f"REPLACE INTO head (rowid, {', '.join(Head._fields)}) VALUES (1{', ?' * len(head)})", head)

    def part(self, name: str) -> Encoded:
        """One named part of the agent."""
        return self._checked(*self._one("SELECT text, arrays, checksum FROM parts WHERE name = ?", name))

    def has_part(self, name: str) -> bool:
        """Whether the file holds a part that some files lack."""
        return self._one("SELECT count(*) FROM parts WHERE name = ?", name)[0] > 0

    def changes_after(self, revision: int) -> list[Encoded]:
        """The changes since a revision, of those that are still kept."""
        rows = self._db.execute(
            "SELECT text, arrays, checksum FROM changes WHERE revision > ? ORDER BY revision", [revision]
        )
        return [self._checked(*row) for row in rows]

    def lessons(self) -> Iterator[Encoded]:
        """Every batch of rows that was learned, oldest first."""
        rows = self._db.execute("SELECT text, arrays, checksum FROM lessons ORDER BY sequence")
        return (self._checked(*row) for row in rows)

    def latest_lessons(self, count: int) -> list[tuple[int, Encoded]]:
        """The last batches of rows that were learned, each with its place in the sequence."""
        rows = self._db.execute("SELECT * FROM lessons ORDER BY sequence DESC LIMIT ?", [count])
        return [(sequence, self._checked(*row)) for sequence, *row in rows]

    def write(self, table: str, key: str | int | None, encoded: Encoded) -> None:
        """Store a part by its name, a change by its revision, or the next lesson."""
        self._db.execute(f"REPLACE INTO {table} VALUES (?, ?, ?, ?)", (key, *encoded, _checksum(*encoded)))

    def drop_changes(self, up_to: int) -> None:
        """Delete changes that a snapshot has overtaken."""
        self._db.execute("DELETE FROM changes WHERE revision <= ?", [up_to])

    def drop_open_decisions(self) -> None:
        """Delete the decisions that the file takes to be open."""
        self._db.execute(f"DELETE FROM decisions WHERE {_OPEN}")

    def copy_log(self, source: Store) -> None:
        """Take over another file's decisions and lessons."""
        for table in ("decisions", "lessons"):
            self._insert(table, source._db.execute(f"SELECT * FROM {table}"))

    def status(self, number: int, tag: str) -> int | None:
        """The status of a decision, if the file has it."""
        row = self._db.execute("SELECT status FROM decisions WHERE number = ? AND tag = ?", (number, tag)).fetchone()
        return None if row is None else STATUSES.index(row[0])

    def write_decisions(self, columns: Columns) -> None:
        """Add decisions, or replace them by number."""
        as_json = functools.lru_cache(maxsize=None, typed=True)(json.dumps)
        cells: dict[str, Iterable[Any]] = {
            name: column.tolist() for name, column in columns.items() if column.ndim == 1
        }
        cells |= {name: map(as_json, cells[name]) for name in ("arm", "available")}
        cells |= {name: map(_blob, columns[name]) for name in ("context", "shown")}
        cells["status"] = (STATUSES[status] for status in cells["status"])
        self._insert("decisions", zip(*(cells[name] for name in _names("decisions")), strict=True))

    def decisions(self, width: int, since: int = 0, numbers: Iterable[int] | None = None) -> Columns:
        """The decisions with these numbers, or else the open ones and all from `since` on."""
        wanted = f"SELECT number FROM decisions WHERE {_OPEN} UNION SELECT number FROM decisions WHERE number >= ?"
        wanted, value = (
            (wanted, since) if numbers is None else ("SELECT value FROM json_each(?)", json.dumps([*numbers]))
        )
        rows = self._db.execute(
            f"SELECT * FROM decisions WHERE number IN ({wanted}) ORDER BY number", [value]
        ).fetchall()
        cells = {name: [row[index] for row in rows] for index, name in enumerate(_names("decisions"))}
        from_json = functools.cache(_label_or_labels)
        return {
            **{name: np.array(cells[name], np.int64) for name in ("number", "round", "position")},
            **{name: np.array(cells[name], float) for name in ("time", "outcome", "propensity")},
            **{name: np.fromiter(map(from_json, cells[name]), object) for name in ("arm", "available")},
            "tag": np.array(cells["tag"], object),
            "status": np.array([STATUSES.index(status) for status in cells["status"]], np.int8),
            "context": np.frombuffer(b"".join(cells["context"]), "<f8").reshape(len(rows), width),
            "shown": np.fromiter(
                (np.frombuffer(blob, "<f8").reshape(-1, width) if blob else None for blob in cells["shown"]), object
            ),
        }

    def _insert(self, table: str, rows: Iterable[Any]) -> None:
        self._db.executemany(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(_names(table)))})", rows)

    def _one(self, query: str, *values: Any) -> tuple[Any, ...]:
        row = self._db.execute(query, values).fetchone()
        if row is None:
            raise self.damaged("a record is missing")
        return row

    def _checked(self, text: str, arrays: bytes, checksum: int) -> Encoded:
        if not isinstance(text, str) or not isinstance(arrays, bytes) or _checksum(text, arrays) != checksum:
            raise self.damaged("a checksum does not match")
        return Encoded(text, arrays)


def read_notes(path: FilePath) -> dict[str, Any]:
    """The `notes` of a stored agent, without loading it."""
    with contextlib.closing(Store(path)) as store, store.transaction(write=False):
        store.require_agent()
        return decode(store.part("notes"))


def _names(table: str) -> list[str]:
    return [column.split()[0] for column in _TABLES[table].split(",")]


def _checksum(text: str, arrays: bytes) -> int:
    return zlib.crc32(arrays, zlib.crc32(text.encode()))


def _blob(array: np.ndarray | None) -> bytes | None:
    return None if array is None else array.astype("<f8", copy=False).tobytes()


def _label_or_labels(text: str) -> Any:
    value = json.loads(text)
    return tuple(value) if isinstance(value, list) else value
