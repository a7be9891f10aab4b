"""What a store is: a log of records that only grows, beside a few records that are replaced."""

import abc
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple


class StorageError(ValueError, OSError):
    """An agent's file or store cannot be read or written as asked."""


class MissingFile(StorageError, FileNotFoundError):
    """There is no file at the path."""


class Unreadable(StorageError):
    """What is stored is damaged, is of a newer format, or is not an agent."""


def damaged(store: object, sign: str) -> Unreadable:
    """The error for a store that cannot hold an intact agent."""
    return Unreadable(f"{store} is damaged, truncated or not an agent's file ({sign}); restore a backup")


class Record(NamedTuple):
    """One event, as a store keeps it.

    Attributes:
        position: Its place in the log, from 1. For a record that is `put`, the length of the log that it describes.
        kind: The event's name, such as `"decided"`.
        version: The version of that kind's fields.
        keys: What `find` finds it by, such as the ids of the decisions that it closes. None holds a line break.
        data: The fields, with a checksum of the whole record.
    """

    position: int
    kind: str
    version: int
    keys: tuple[str, ...]
    data: bytes


class Store(abc.ABC):
    """Where an agent lives. Pass an instance of a subclass to `Agent.open`, `load` or `save` in place of a path.

    A store only keeps records and gives them back unchanged. The agent numbers them and checks them. All methods but
    `close` are called inside `transaction`, by one thread at a time. A failure should raise `bb.StorageError`, and
    `str(store)` should name the store for messages.
    """

    @abc.abstractmethod
    def transaction(self, write: bool) -> AbstractContextManager[None]:
        """A block that sees one state of the store.

        With `write`, other writers wait. Its changes are durable once it ends, and are all undone if it raises.
        """

    @abc.abstractmethod
    def append(self, records: Iterable[Record]) -> None:
        """Add records to the log. Their positions follow on from the last."""

    @abc.abstractmethod
    def read(self, first: int, last: int) -> Iterable[Record]:
        """The log's records from position `first` to `last`, both included, in order."""

    @abc.abstractmethod
    def find(self, keys: Collection[str]) -> Sequence[int]:
        """The positions of the log's records that have any of these keys, in order."""

    @abc.abstractmethod
    def put(self, record: Record) -> None:
        """Keep a record outside the log, in place of any earlier one of its kind. It has no keys."""

    @abc.abstractmethod
    def get(self, kind: str) -> Record | None:
        """The record of this kind that was put last."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Remove every record."""

    def close(self) -> None:  # noqa: B027
        """Let go of any connection. `Agent.close` calls this."""
