"""Parquet files and data frames, whose columns come with types. Numbers stay numbers, and the rest becomes text."""

import contextlib
import dataclasses
import glob
import json
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesbandits.data.cells import Cell
from bayesbandits.data.labels import loosely
from bayesbandits.logs.chunks import CELLS, BadLog, Chunk, positions
from bayesbandits.logs.extras import require
from bayesbandits.logs.spelling import Spelling, tidy

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# A large file is split, so that a cluster can share it.
_PART_ROWS = 2_000_000
_READ = "read_parquet($path, hive_partitioning = false)"
_NUMBERS = ("int", "integer", "float", "double", "decimal")
_EMPTY_PARTITION = ("NULL", "__HIVE_DEFAULT_PARTITION__")


@dataclasses.dataclass(frozen=True)
class ParquetRows:
    """Some rows of a Parquet file. Folders named `key=value` above it add the columns that it lacks."""

    path: Path
    name: str
    spelling: Spelling
    start: int = 0

    def split(self) -> list[ParquetRows]:
        """The whole file, as parts of bounded size."""
        with self._query(f"SELECT count(*) FROM {_READ}") as result:
            count = result.fetchall()[0][0]
        return [dataclasses.replace(self, start=start) for start in range(0, max(count, 1), _PART_ROWS)]

    def header(self) -> list[str]:
        """The columns' names."""
        own = [name for name, _ in self._columns()]
        return [*own, *self._partitions(own)]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, with these columns."""
        own, kinds = zip(*self._columns(), strict=True)
        partitions = self._partitions(own)
        places, values = positions([*own, *partitions], names, self.name), [*own, *partitions.values()]
        read = {name: at for name, at in places.items() if at < len(own)}
        typed_text = frozenset(name for name, at in read.items() if kinds[at] == "varchar" and len(set(kinds)) > 1)
        declared = self._categories()
        categories = frozenset(name for name, at in read.items() if own[at] in declared)
        # Columns go by position, so no name from the file or the user becomes SQL.
        selected = (
            ", ".join(f"#{at + 1}{'' if kinds[at].endswith(_NUMBERS) else '::VARCHAR'}" for at in read.values()) or "1"
        )
        start = self.start
        with self._query(f"SELECT {selected} FROM {_READ} LIMIT {_PART_ROWS} OFFSET {start}") as result:
            while len(frame := result.fetch_df_chunk(max(CELLS // len(places) // 2048, 1))):
                columns = {name: _cells(frame.iloc[:, at]) for at, name in enumerate(read)}
                columns |= {
                    name: np.full(len(frame), values[at], object) for name, at in places.items() if name not in read
                }
                yield Chunk(
                    columns, self.spelling, self.name, start, len(frame), categories=categories, typed_text=typed_text
                )
                start += len(frame)

    def content(self) -> Iterator[bytes]:
        """The whole file in blocks, and the columns that its folders give it."""
        yield repr(self._partitions(())).encode()
        with self.path.open("rb") as file:
            yield from iter(lambda: file.read(2**20), b"")

    def _columns(self) -> list[tuple[str, str]]:
        """Each column's name and DuckDB type. A query renames `y` beside `Y`, so the names come from the schema."""
        with self._query("SELECT name, num_children FROM parquet_schema($path)") as result:
            names, inside = [], 0
            for name, children in result.fetchall()[1:]:
                names += [] if inside else [tidy(name)]
                inside += (children or 0) - bool(inside)
        with self._query(f"SELECT * FROM {_READ} LIMIT 0") as result:
            return list(zip(names, (kind.id for _, kind, *_ in result.description), strict=True))

    def _categories(self) -> set[str]:
        """The columns that were categorical when pandas wrote the file. Parquet's own types cannot say that."""
        with self._query("SELECT value FROM parquet_kv_metadata($path) WHERE key = 'pandas'") as result:
            columns = [column for (text,) in result.fetchall() for column in json.loads(text).get("columns", ())]
        return {tidy(str(column.get("name"))) for column in columns if column.get("pandas_type") == "categorical"}

    def _partitions(self, own: Sequence[str]) -> dict[str, str]:
        pairs = (
            map(urllib.parse.unquote, folder.split("=")) for folder in self.path.parent.parts if folder.count("=") == 1
        )
        found = {tidy(key): "" if value in _EMPTY_PARTITION else value for key, value in pairs}
        return {key: value for key, value in found.items() if key and loosely(key) not in map(loosely, own)}

    @contextlib.contextmanager
    def _query(self, sql: str) -> Iterator[DuckDBPyConnection]:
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
        # In a frame of nothing but text, text is no declaration.
        is_typed = any(dtype.kind in "biuf" for dtype in self.frame.dtypes)
        for start in range(0, len(self.frame), size):
            rows = self.frame.iloc[start : start + size, list(places.values())]
            columns = {name: rows.iloc[:, at] for at, name in enumerate(places)}
            yield Chunk(
                {name: _cells(column) for name, column in columns.items()},
                self.spelling,
                self.name,
                start,
                len(rows),
                categories=frozenset(name for name, column in columns.items() if column.dtype == "category"),
                typed_text=frozenset(name for name, column in columns.items() if is_typed and _is_text(column)),
            )


def _is_text(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) == "string"


def _as_text(cell: Cell) -> str:
    return str(cell.tolist() if isinstance(cell, np.ndarray) else cell)


def _cells(column: pd.Series) -> np.ndarray:
    # An empty cell would turn integers into floats, which merges the large ones.
    is_rounded = column.dtype.kind in "iu" and column.hasnans and (column.abs() >= 2**53).any()
    if column.dtype.kind in "iuf" and not is_rounded:
        floats = np.float32 if column.dtype.kind == "f" and column.dtype.itemsize == 4 else float
        return column.to_numpy(floats, na_value=np.nan) if column.hasnans else column.to_numpy()
    kind = pd.api.types.infer_dtype(column) if column.dtype == object else ""
    if kind in ("decimal", "floating", "mixed-integer-float"):
        return column.to_numpy(float, na_value=np.nan)
    codes, values = pd.factorize(column.map(_as_text, na_action="ignore") if kind == "mixed" else column)
    return np.array([*map(str, values), ""], object)[codes]
