"""Users' own data, stored with an agent."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from bayesbandits.storage.encoding import encode
from bayesbandits.storage.events import NotesChanged


def _written_through(change: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `dict` that changes it, followed by the write to any store."""

    def method(notes: Notes, *args: object, **kwargs: object) -> object:
        result = change(notes, *args, **kwargs)
        if notes.store is not None and (store := notes.store()) is not None:
            store()
        return result

    return method


class Notes(dict[str, Any]):
    """A dict that an agent in a store writes through. A change that the store cannot hold is refused and undone."""

    # An agent in memory has none, since it may never be saved.
    store: weakref.WeakMethod | None = None

    __setitem__ = _written_through(dict.__setitem__)
    __delitem__ = _written_through(dict.__delitem__)
    __ior__ = _written_through(dict.__ior__)
    update = _written_through(dict.update)
    setdefault = _written_through(dict.setdefault)
    clear = _written_through(dict.clear)
    pop = _written_through(dict.pop)
    popitem = _written_through(dict.popitem)

    def __reduce__(self) -> tuple[type, tuple[dict]]:
        return dict, (dict(self),)

    def replace(self, entries: Mapping[str, Any]) -> None:
        """Hold these entries in place of all others."""
        entries = dict(entries)
        dict.clear(self)
        self.update(entries)

    def apply(self, event: NotesChanged) -> None:
        """Take a change that is already stored."""
        dict.update(self, event.changed)
        for key in event.removed:
            dict.pop(self, key, None)

    def encoded(self) -> dict[str, bytes]:
        """Each entry as a store holds it. Unlike the values, which may be arrays, two of these can be compared."""
        return {key: encode((key, value)) for key, value in self.items()}
