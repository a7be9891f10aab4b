"""Users' own data, stored with an agent."""

import weakref
from collections.abc import Mapping
from typing import Any

from bayesbandits.storage.encoding import encode
from bayesbandits.storage.events import NotesChanged


class Notes(dict[str, Any]):
    """A dict that an agent in a store writes through, and that then refuses what a store cannot hold."""

    # Called after an entry is set or deleted. An agent in memory has none, since it may never be saved.
    store: weakref.WeakMethod | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        self._check({key: value})
        super().__setitem__(key, value)
        self._changed()

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self._changed()

    def __reduce__(self) -> tuple[type, tuple[dict]]:
        return dict, (dict(self),)

    def replace(self, entries: Mapping[str, Any]) -> None:
        """Hold these entries in place of all others."""
        entries = dict(entries)
        self._check(entries)
        self.clear()
        self.update(entries)
        self._changed()

    def apply(self, event: NotesChanged) -> None:
        """Take a change that is already stored."""
        self.update(event.changed)
        for key in event.removed:
            self.pop(key, None)

    def encoded(self) -> dict[str, bytes]:
        """Each entry as a store holds it. Unlike the values, which may be arrays, two of these can be compared."""
        return {key: encode((key, value)) for key, value in self.items()}

    def _check(self, entries: dict[str, Any]) -> None:
        if self.store is not None:
            encode(entries)

    def _changed(self) -> None:
        if self.store is not None and (store := self.store()) is not None:
            store()
