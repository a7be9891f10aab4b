"""A log as a list of parts, and sums over those parts, here or on a Dask cluster."""

import dataclasses
import functools
import glob
import itertools
import operator
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import narwhals.stable.v2 as nw
import pandas as pd

from bayesbandits.data import cells
from bayesbandits.data.cells import TableLike
from bayesbandits.logs.chunks import BadLog, Chunk, Part
from bayesbandits.logs.csv_files import OPENERS, CsvFile
from bayesbandits.logs.decimal_marks import Marks, Settled
from bayesbandits.logs.extras import require
from bayesbandits.logs.spelling import Spelling
from bayesbandits.logs.typed_parts import FrameRows, ParquetRows

if TYPE_CHECKING:
    from distributed import Client

_LOG_NAME = re.compile(rf".*\.(parquet|pq|[ct]sv({'|'.join(map(re.escape, OPENERS))})?)", re.IGNORECASE)
# In a folder, these would be rows that go missing, and those are surely no rows.
_OTHER_TABLE = re.compile(
    r".*\.(gz|bz2|xz|zstd?|zip|7z|lz4|br|snappy|xls[xmb]?|ods|orc|avro|feather|arrow)", re.IGNORECASE
)
_NO_TABLE = re.compile(
    r"(readme|licen[cs]e).*|.*\.(md|py|ipynb|html|png|pdf|crc|db|db-(journal|wal|shm))", re.IGNORECASE
)
_FAN_IN = 8


@dataclasses.dataclass(frozen=True)
class Source:
    """The parts of a log in order. Those of a Dask frame are delayed."""

    name: str
    header: list[str]
    parts: list[Any]  # each a `Part`, or a Dask task that gives one
    delayed: bool = False
    # What each part is read through, such as a filter of its rows.
    through: Callable[[Part], Part] | None = None

    @classmethod
    def of(cls, source: TableLike, wanted: Sequence[str], encoding: str, spelling: Spelling, name: str = "") -> Source:
        """A file, a folder, a glob pattern, a list of those, or a frame. `wanted` marks a CSV file's header."""
        if nw.dependencies.is_dask_dataframe(source):
            rows = require("dask", "dask", "a Dask frame").delayed(FrameRows)
            parts = [rows(part, f"partition {at}", spelling) for at, part in enumerate(source.to_delayed())]
            return cls("the frame", FrameRows(pd.DataFrame(columns=source.columns), "", spelling).header(), parts, True)
        if (frame := cells.as_frame(source)) is not None:
            whole = FrameRows(cells.as_pandas(frame), "the frame", spelling)
            return cls(whole.name, whole.header(), [whole])
        patterns = source if isinstance(source, list | tuple) else [source]
        if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
            raise ValueError(f"the log is {source!r:.80}; pass a file, a folder, a glob pattern or a data frame")
        parts, paths = [], [path for pattern in patterns for path in _files(Path(pattern))]
        for path, count in Counter(path.resolve() for path in paths).most_common(1):
            if count > 1:
                raise BadLog(f"{path} is in the log twice, and its rows would count twice; name each file once")
        for path in paths:
            with path.open("rb") as file:
                start = file.read(4)
            if start == b"PK\3\4":
                raise BadLog(f"{path} is a workbook or a zip archive; save the table as CSV")
            # Workers of a cluster have their own working directories.
            if start == b"PAR1":
                parts += ParquetRows(path.absolute(), name or str(path), spelling).split()
            else:
                parts.append(CsvFile(path.absolute(), name or str(path), tuple(wanted), encoding, spelling))
        return cls(name or ", ".join(map(str, patterns)), parts[0].header(), parts)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """All rows in order, with these columns, one part in memory at a time."""
        for part in self._here():
            yield from part.chunks(names)

    def count(self, name: str) -> int:
        """The number of rows, found by reading one column."""
        return sum(chunk.size for chunk in self.chunks([name]))

    def total[T](self, summarise: Callable[[Part], T], client: Client | None = None) -> T:
        """The sum of `summarise` over the parts. With a client, Dask repeats the work of a worker that is lost."""
        if client is None:
            return functools.reduce(operator.add, map(summarise, self._here()))
        dask = require("dask", "dask", "a cluster")
        task = dask.delayed(summarise, traverse=False)
        if self.delayed:
            parts = [dask.delayed(_alone)(part, self.through) for part in self.parts]
        else:
            parts = [dask.delayed(part, traverse=False) for part in self._here()]
        sums = [task(part) for part in parts]
        while len(sums) > 1:
            groups = itertools.batched(sums, _FAN_IN, strict=False)
            sums = [dask.delayed(functools.reduce)(operator.add, list(group)) for group in groups]
        return client.compute(sums[0]).result()

    @functools.cached_property
    def _marks(self) -> Marks:
        return Marks(self.parts)

    def _here(self) -> Iterator[Part]:
        for number, part in enumerate(self.parts):
            if self.delayed:
                yield _alone(part.compute(), self.through)
            else:
                settled = Settled(part, number, self._marks)
                yield self.through(settled) if self.through else settled


def _alone(part: Part, through: Callable[[Part], Part] | None) -> Part:
    """A partition of a Dask frame, whose numbers are settled without computing the others."""
    settled = Settled(part, 0, Marks([part]))
    return through(settled) if through else settled


def _files(path: Path) -> list[Path]:
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    matches = [match for match in matches if match == path or match.name[0] not in "_~"]
    if not matches:
        raise BadLog(f"there is no file {path}; check the path")
    found = dict.fromkeys(file for match in matches for file in (_logs_in(match) if match.is_dir() else [match]))
    if not found:
        raise BadLog(f"the folder {path} holds no Parquet or CSV file; pass another")
    for file in found:
        if file.suffix.lower() in OPENERS and file.with_suffix("") in found:
            raise BadLog(f"{file} looks like a packed copy of {file.stem}, whose rows would count twice; remove one")
    # part.10 comes after part.9.
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _logs_in(folder: Path) -> list[Path]:
    # Spark and Delta Lake keep unfinished work and checkpoints in folders such as `_temporary`, and Office its locks.
    files = [
        file
        for file in folder.rglob("*", recurse_symlinks=True)
        if file.is_file() and not any(step[0] in "._~" for step in file.relative_to(folder).parts)
    ]
    others = sorted(file for file in files if not (_LOG_NAME.fullmatch(file.name) or _NO_TABLE.fullmatch(file.name)))
    for file in others:
        if _OTHER_TABLE.fullmatch(file.name):
            raise BadLog(
                f"{file} is of a kind that cannot be read; save it as CSV or Parquet, or pass a pattern such as "
                f"{folder / '*.csv'} that leaves it out"
            )
    if others:
        names = cells.listed([str(file.relative_to(folder)) for file in others], 6)
        warnings.warn(f"{names} in {folder} is not named as a CSV or Parquet file, and is left out", stacklevel=2)
    return [file for file in files if _LOG_NAME.fullmatch(file.name)]
