"""Files that an agent has learned, known by their content: whole, or as the start of one that has since grown."""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesbandits.data.labels import loosely
from bayesbandits.logs.chunks import Chunk, Part
from bayesbandits.logs.sources import Source

# Two files may begin alike by chance if that part is so short, or so regular, that it packs into fewer bytes.
_TELLING_BYTES = 128


class _Content(NamedTuple):
    digest: str
    size: int
    known_lines: int  # how many of its first lines made up a file that was learned


@dataclasses.dataclass(frozen=True)
class _After:
    """The rows of a text file that lie below a line."""

    part: Part
    line: int

    def header(self) -> list[str]:
        return self.part.header()

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        for chunk in self.part.chunks(names):
            if (kept := np.array(chunk.lines) > self.line).any():
                yield chunk if kept.all() else chunk.only(kept)


def without_known(source: Source, roles: Sequence[str], known: Mapping[str, int]) -> tuple[Source, dict[str, int]]:
    """The log without what `known` stands for, and the sizes of its other files by their digests.

    The same file teaches something else with another column as its arm or outcome, so `roles` count as content.
    """
    contents: dict[Path, _Content | None] = {}
    parts, new = [], dict[str, int]()
    for part in source.parts:
        if source.delayed or not hasattr(part, "content"):
            parts.append(part)
            continue
        if part.path not in contents:
            content = _scanned(part.content(), roles, known)
            contents[part.path] = None if content.digest in known or content.digest in new else content
            new |= {} if content.digest in known else {content.digest: content.size}
        if found := contents[part.path]:
            parts.append(_After(part, found.known_lines) if found.known_lines else part)
    is_whole = len(parts) == len(source.parts) and not any(found and found.known_lines for found in contents.values())
    return source if is_whole else dataclasses.replace(source, parts=parts), new


def _scanned(blocks: Iterator[bytes], roles: Sequence[str], known: Mapping[str, int]) -> _Content:
    digest = hashlib.sha256("\0".join(map(loosely, roles)).encode() + b"\n")
    ends, start, size, lines, known_lines = sorted(set(known.values()), reverse=True), b"", 0, 0, 0
    for block in blocks:
        start = start or block
        while block:
            piece = block[: ends[-1] - size] if ends else block
            digest.update(piece)
            block, size, lines = block[len(piece) :], size + len(piece), lines + piece.count(b"\n")
            if ends and size == ends[-1]:
                ends.pop()
                if digest.hexdigest() in known and len(zlib.compress(start[:size], 1)) >= _TELLING_BYTES:
                    known_lines = lines
    return _Content(digest.hexdigest(), size, known_lines)
