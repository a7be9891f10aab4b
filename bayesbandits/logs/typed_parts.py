"""Parquet files and data frames, whose columns come with types. Numbers stay numbers, and the rest becomes text."""

import contextlib
import dataclasses
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesbandits.logs.chunks import CELLS, BadLog, Chunk, positions
from bayesbandits.logs.extras import require
from bayesbandits.logs.spelling import Spelling, tidy

# A large file is split, so that a cluster can share it.
_PART_ROWS = 2_000_000
_READ = "read_parquet($path, hive_types_autocast = false)"


@dataclasses.dataclass(frozen=True)
class ParquetRows:
    """Some rows of a Parquet file. Folders named `key=value` above it add columns."""

    path: Path
    name: str
    spelling: Spelling
    start: int = 0

    def split(self) -> list[ParquetRows]:
        """The whole file, as parts of bounded size."""
        with self._query(f"SELECT count(*) FROM {_READ}") as result:
            count = result.fetchone()[0]
        return [dataclasses.replace(self, start=start) for start in range(0, max(count, 1), _PART_ROWS)]

    def header(self) -> list[str]:
        """The columns' names."""
        return [tidy(name) for name, _ in self._types()]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, with these columns."""
        types = self._types()
        places = positions([tidy(name) for name, _ in types], names, self.name)
        # Columns go by position, so no name from the file or the user becomes SQL.
        selected = ", ".join(f"#{at + 1}{'' if types[at][1] else '::VARCHAR'}" for at in places.values())
        start = self.start
        with self._query(f"SELECT {selected} FROM {_READ} LIMIT {_PART_ROWS} OFFSET {start}") as result:
            while len(frame := result.fetch_df_chunk(max(CELLS // len(places) // 2048, 1))):
                yield _chunk(frame, list(places), self.spelling, self.name, start)
                start += len(frame)

    def _types(self) -> list[tuple[str, bool]]:
        """Each column's name, and whether it holds numbers."""
        with self._query(f"SELECT * FROM {_READ} LIMIT 0") as result:
            kinds = ("INT", "INTEGER", "FLOAT", "DOUBLE")
            return [(name, str(kind).endswith(kinds) or kind.id == "decimal") for name, kind, *_ in result.description]

    @contextlib.contextmanager
    def _query(self, sql: str) -> Iterator[Any]:
        duckdb = require("duckdb", "logs", "reading Parquet")
        # One thread reads ahead of the consumer by only one row group, which bounds the memory.
        with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
            try:
                connection.execute("SET enable_progress_bar = false")
                yield connection.execute(sql, {"path": glob.escape(str(self.path))})
            except duckdb.Error as error:
                cause = str(error).partition("\n")[0]
                raise BadLog(f"{self.name} cannot be read as Parquet ({cause}); copy or export it again") from None


@dataclasses.dataclass(frozen=True)
class FrameRows:
    """A pandas frame, such as one partition of a Dask frame."""

    frame: pd.DataFrame
    name: str
    spelling: Spelling

    def header(self) -> list[str]:
        """The columns' names."""
        return [tidy(str(name)) for name in self.frame.columns]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, with these columns."""
        places = positions(self.header(), names, self.name)
        size = max(CELLS // len(places), 1)
        for start in range(0, len(self.frame), size):
            rows = self.frame.iloc[start : start + size, list(places.values())]
            yield _chunk(rows, list(places), self.spelling, self.name, start)


def _chunk(frame: pd.DataFrame, names: list[str], spelling: Spelling, source: str, start: int) -> Chunk:
    columns = {name: _cells(frame.iloc[:, at]) for at, name in enumerate(names)}
    return Chunk(columns, spelling, source, start, len(frame))


def _cells(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
    codes, values = pd.factorize(column)
    return np.array([*map(str, values), ""], object)[codes]
