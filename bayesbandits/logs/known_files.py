"""Files that an agent has learned, known by their content: whole, or as the start of one that has since grown."""

import dataclasses
import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesbandits.data.labels import loosely
from bayesbandits.logs.chunks import Chunk, Part
from bayesbandits.logs.sources import Source

# Two files may begin alike by chance if that part is so short, or so regular, that it packs into fewer bytes.
_TELLING_BYTES = 64


class Unlearned(NamedTuple):
    """A log without what an agent has learned of it."""

    source: Source
    files: dict[str, int]  # what to remember of the rest: each file's size by its digest, and a digest of its path
    known: list[str]  # the names of the files that were left out, whole or in part
    rewritten: list[str]  # those at the path of a learned file, which they do not begin with


class _Content(NamedTuple):
    digest: str
    size: int
    is_telling: bool
    known_lines: int  # how many of its first lines made up a file that was learned


@dataclasses.dataclass(frozen=True)
class _After:
    """The rows of a text file that lie below a line."""

    part: Part
    line: float

    def header(self) -> list[str]:
        return self.part.header()

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        for chunk in self.part.chunks(names):
            if (kept := np.array(chunk.lines) > self.line).any():
                yield chunk if kept.all() else chunk.only(kept)


def without_known(source: Source, roles: Sequence[str], learned: Mapping[str, int], again: bool) -> Unlearned:
    """Leave out the files that `learned` stands for, unless they are wanted `again`.

    The same file teaches something else with another column as its arm or outcome, so `roles` count as content.
    """
    prefix = "\0".join(map(loosely, roles)).encode() + b"\n"
    files = {} if source.delayed else {part.path: part for part in source.parts if hasattr(part, "content")}
    new, repeats, skipped_lines, rewritten = dict[str, int](), Counter[str](), dict[Path, float](), []
    known = {} if again else dict(learned)
    # The smallest first, since yesterday's copy may lie beside a file that has grown.
    for path in sorted(files, key=lambda path: path.stat().st_size):
        place = hashlib.sha256(prefix + bytes(path)).hexdigest()
        content = _scanned(files[path].content(), prefix, known, is_same_path=place in known)
        # Two days' small tables may be equal by chance, so those are told apart by their order.
        repeats[content.digest] += not content.is_telling
        digest = content.digest + f"-{repeats[content.digest]}" * (repeats[content.digest] > 1)
        if digest in known or content.known_lines:
            skipped_lines[path] = math.inf if digest in known else content.known_lines
        elif place in known:
            rewritten.append(files[path].name)
        added = {key: size for key, size in {digest: content.size, place: 0}.items() if key not in learned}
        new |= added
        if not again:
            known |= added
    if skipped_lines:
        lines = [(part, skipped_lines.get(part.path, 0)) for part in source.parts]
        parts = [_After(part, line) if line else part for part, line in lines if line < math.inf]
        source = dataclasses.replace(source, parts=parts)
    return Unlearned(source, new, [files[path].name for path in skipped_lines], rewritten)


def _scanned(blocks: Iterator[bytes], prefix: bytes, known: Mapping[str, int], is_same_path: bool) -> _Content:
    def is_telling() -> bool:
        return len(zlib.compress(start[: min(size, 2**16)])) >= _TELLING_BYTES

    digest, ends = hashlib.sha256(prefix), sorted(set(known.values()) - {0}, reverse=True)
    start, size, lines, known_size, known_lines = b"", 0, 0, 0, 0
    for block in blocks:
        start += block[: 2**16 - len(start)]
        while block:
            piece = block[: ends[-1] - size] if ends else block
            digest.update(piece)
            block, size, lines = block[len(piece) :], size + len(piece), lines + piece.count(b"\n")
            if ends and size == ends[-1]:
                ends.pop()
                if digest.hexdigest() in known and (is_same_path or is_telling()):
                    known_size, known_lines = size, lines
    return _Content(digest.hexdigest(), size, is_telling(), known_lines if known_size < size else 0)
