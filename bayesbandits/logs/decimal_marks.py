"""Each column's decimal mark, settled by all of its cells, in every file of a log."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from bayesbandits.logs.chunks import Chunk, Part
from bayesbandits.logs.spelling import Signs, Spelling


class Marks:
    """Reads ahead in a log's parts, but only for a column whose cells so far leave its mark in doubt."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._signs: dict[tuple[int, str], tuple[Signs, str]] = {}
        self._spellings: dict[tuple[int, str], Spelling] = {}

    def spelling(self, part: int, chunk: Chunk, name: str) -> Spelling:
        """How a column of this chunk, from the part with this number, spells its numbers."""
        if (part, name) not in self._spellings:
            here = Signs.of(chunk.columns[name])
            if not (here.shown or here.unsure):
                return chunk.spelling
            signs = here if here.shown and not chunk.start else self._scanned(part, name)[0]
            # Another file says nothing about this one if it has another separator, and so another origin.
            for other in range(len(self._parts)):
                if not signs.shown and (found := self._scanned(other, name))[1] == chunk.spelling.separator:
                    signs |= found[0]
            self._spellings[part, name] = chunk.spelling.settled_by(signs)
        return self._spellings[part, name]

    def _scanned(self, part: int, name: str) -> tuple[Signs, str]:
        """What a part's column shows, up to the first cells that settle it; and the part's separator."""
        if (part, name) not in self._signs:
            signs, separator = Signs(), ""
            for chunk in self._parts[part].chunks([name]):
                signs, separator = signs | Signs.of(chunk.columns[name]), chunk.spelling.separator
                if signs.shown or chunk.columns[name].dtype != object:
                    break
            self._signs[part, name] = signs, separator
        return self._signs[part, name]


@dataclasses.dataclass(frozen=True)
class Settled:
    """A part whose chunks know each column's own spelling."""

    part: Part
    number: int
    marks: Marks

    def header(self) -> list[str]:
        """The columns' names."""
        return self.part.header()

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, with these columns."""
        for chunk in self.part.chunks(names):
            yield dataclasses.replace(chunk, settle=functools.partial(self.marks.spelling, self.number, chunk))
