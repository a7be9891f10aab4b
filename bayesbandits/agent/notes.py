"""Users' own data, stored with an agent."""

from typing import Any

from bayesbandits.agent.encoding import Encoded, encode


class Notes(dict[str, Any]):
    """A dict that can refuse an entry which a file cannot hold, at the line that sets it."""

    # True for an agent that lives in a file. One in memory may never be saved.
    checked = False

    def __setitem__(self, key: str, value: Any) -> None:
        if self.checked:
            encode({key: value})
        super().__setitem__(key, value)

    def encoded(self) -> Encoded:
        """As a file holds them. Unlike the values, which may be arrays, two of these can be compared."""
        return encode(dict(self))

    def replace(self, entries: dict[str, Any]) -> None:
        """Hold these entries in place of all others."""
        entries = dict(entries)
        if self.checked:
            encode(entries)
        self.clear()
        self.update(entries)
