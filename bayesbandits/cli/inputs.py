"""Opening the files that commands are given."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bayesbandits.cli.settings import Reading
from bayesbandits.data import BadCell
from bayesbandits.data.cells import TableLike
from bayesbandits.logs.chunks import Chunk
from bayesbandits.logs.sources import Source
from bayesbandits.logs.spelling import Spelling


@contextlib.contextmanager
def source(path: str, wanted: Sequence[str], reading: Reading) -> Iterator[Source]:
    """The file with these columns. A pipe is copied first, since a log is read more than once."""
    spelling = Spelling(reading.decimal, reading.missing)
    if path != "-" and not Path(path).is_fifo():
        yield Source.of(path, wanted, reading.encoding, spelling)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        with (
            contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as pipe,
            copy.open("wb") as file,
        ):
            shutil.copyfileobj(pipe, file)
        yield Source.of(copy, wanted, reading.encoding, spelling, "standard input" if path == "-" else path)


def joined(pieces: Sequence[TableLike]) -> TableLike:
    """The chunks' arrays, or mappings of arrays, end to end. None if there are none."""
    if not pieces or pieces[0] is None:
        return None
    if isinstance(pieces[0], dict):
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    return np.concatenate(pieces)


@contextlib.contextmanager
def located(chunks: Sequence[Chunk], rows: np.ndarray, /, **names: str) -> Iterator[None]:
    """Report a bad cell by its place in the file, where `rows` are the positions of the rows that were passed on."""
    try:
        yield
    except BadCell as bad:
        if bad.row is None:
            raise
        row = int(rows[bad.row])
        for chunk in chunks:
            if row < chunk.size:
                with chunk.located(**names):
                    raise BadCell(row, bad.column, bad.problem) from None
            row -= chunk.size
        raise
