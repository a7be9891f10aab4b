"""A log as a list of parts, and sums over those parts, here or on a Dask cluster."""

import dataclasses
import functools
import glob
import itertools
import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd

from bayesbandits.logs.chunks import BadLog, Chunk, Part
from bayesbandits.logs.csv_files import CsvFile
from bayesbandits.logs.extras import require
from bayesbandits.logs.spelling import Spelling
from bayesbandits.logs.typed_parts import FrameRows, ParquetRows
from bayesbandits.tables import cells

_LOG_NAME = re.compile(r"[^._].*\.(parquet|pq|[ct]sv(\.gz|\.bz2|\.xz)?)", re.IGNORECASE)
_FAN_IN = 8


@dataclasses.dataclass(frozen=True)
class Source:
    """The parts of a log in order. Those of a Dask frame are delayed."""

    name: str
    header: list[str]
    parts: list[Any]
    delayed: bool = False

    @classmethod
    def of(cls, source: Any, wanted: Sequence[str], encoding: str, spelling: Spelling, name: str = "") -> Source:
        """A file, a folder, a glob pattern, a list of those, or a frame. `wanted` marks a CSV file's header."""
        if nw.dependencies.is_dask_dataframe(source):
            rows = require("dask", "dask", "a Dask frame").delayed(FrameRows)
            parts = [rows(part, f"partition {at}", spelling) for at, part in enumerate(source.to_delayed())]
            return cls("the frame", FrameRows(pd.DataFrame(columns=source.columns), "", spelling).header(), parts, True)
        if (frame := cells.as_frame(source)) is not None:
            whole = FrameRows(frame.to_pandas(), "the frame", spelling)
            return cls(whole.name, whole.header(), [whole])
        patterns = source if isinstance(source, list | tuple) else [source]
        if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
            raise ValueError(f"the log is {source!r:.80}; pass a file, a folder, a glob pattern or a data frame")
        parts = []
        for path in (path for pattern in patterns for path in _files(Path(pattern))):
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

    def total[T](self, summarise: Callable[[Part], T], client: Any = None) -> T:
        """The sum of `summarise` over the parts. With a client, Dask repeats the work of a worker that is lost."""
        if client is None:
            return functools.reduce(operator.add, map(summarise, self._here()))
        dask = require("dask", "dask", "a cluster")
        task = dask.delayed(summarise, traverse=False)
        sums = [task(part if self.delayed else dask.delayed(part, traverse=False)) for part in self.parts]
        while len(sums) > 1:
            groups = itertools.batched(sums, _FAN_IN, strict=False)
            sums = [dask.delayed(functools.reduce)(operator.add, list(group)) for group in groups]
        return client.compute(sums[0]).result()

    def _here(self) -> Iterator[Part]:
        return (part.compute() if self.delayed else part for part in self.parts)


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = [file for file in path.rglob("*") if _LOG_NAME.fullmatch(file.name) and file.is_file()]
        # Spark and Delta Lake keep unfinished work and checkpoints in folders such as `_temporary`.
        found = [file for file in found if not any(step[0] in "._" for step in file.relative_to(path).parts)]
        if not found:
            raise BadLog(f"the folder {path} holds no Parquet or CSV file; pass another")
    else:
        found = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
        if not found:
            raise BadLog(f"there is no file {path}; check the path")
    # part.10 comes after part.9.
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
