"""CSV files, read as text: the header is the first row that holds the wanted columns."""

import _csv
import bz2
import codecs
import contextlib
import csv
import dataclasses
import gzip
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from pathlib import Path
from typing import IO

import numpy as np

from bayesbandits.data.labels import loosely
from bayesbandits.logs.chunks import CELLS, BadLog, Chunk, positions
from bayesbandits.logs.spelling import Spelling, looks_like_number, tidy
from bayesbandits.logs.totals import total_among_last

OPENERS: dict[str, Callable[..., IO]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_SEPARATORS = ",;\t|"
_TITLE_LINES = 100
_SAMPLE_ROWS = 2000


@dataclasses.dataclass(frozen=True)
class CsvFile:
    """A file whose header holds the columns `wanted`."""

    path: Path
    name: str
    wanted: tuple[str, ...]
    encoding: str
    spelling: Spelling

    def header(self) -> list[str]:
        """The columns' names."""
        return self._find_header()[2]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, with these columns. Empty rows are passed over."""
        above, separator, header = self._find_header()
        places, spelling, start = positions(header, names, self.name), None, 0
        for grid, lines, blank in self._grids(above, separator, header):
            spelling = spelling or self.spelling.fitted(grid[:_SAMPLE_ROWS].T, separator)
            columns = {name: grid[:, at] for name, at in places.items()}
            yield Chunk(columns, spelling, self.name, start, len(grid), lines, passed_over=blank)
            start += len(grid)

    def content(self) -> Iterator[bytes]:
        """The text in blocks, the same however the file is packed or encoded and its lines are ended."""
        block = ""
        with self._opened() as text:
            for block in iter(lambda: text.read(2**20), ""):
                yield block.encode(errors="surrogatepass")
        yield b"" if block.endswith("\n") else b"\n"

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[str]]:
        try:
            encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
            with OPENERS.get(self.path.suffix.lower(), open)(self.path, "rt", encoding=encoding) as text:
                yield text
        except LookupError:
            raise BadLog(f"{self.encoding!r} is not a text encoding; pass `encoding='cp1252'`, say") from None
        except UnicodeError:
            raise BadLog(
                f"{self.name} is not {self.encoding.upper()} text; pass its encoding, such as `encoding='cp1252'` "
                "or `encoding='utf-16'`, or save it as CSV in UTF-8"
            ) from None
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
            raise BadLog(f"{self.name} cannot be unpacked ({error}); copy or export it again") from None

    def _find_header(self) -> tuple[int, str, list[str]]:
        """The number of lines above the header, the separator, and the header."""
        with self._opened() as text:
            lines = [text.readline(csv.field_size_limit()) for _ in range(_TITLE_LINES)]
        if not "".join(lines).strip():
            raise BadLog(f"{self.name} is empty; pass a file with a header and rows")
        if "\0" in lines[0]:
            raise BadLog(f"{self.name} is not {self.encoding.upper()} text; try `encoding='utf-16-le'`")
        wanted = {loosely(tidy(name)) for name in self.wanted}

        def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
            above, _, header = candidate
            found = len(wanted & set(map(loosely, header)))
            # The first of two headers wins, or the rows between them would pass for a title.
            return found, -above * (found > 1), sum(map(bool, header)), -above

        above, separator, header = max(
            (
                (above, separator, list(map(tidy, next(csv.reader([line], _dialect(separator, strict=False)), []))))
                for (above, line), separator in itertools.product(enumerate(lines), _SEPARATORS)
            ),
            key=merit,
        )
        positions(header, self.wanted, self.name)
        # A lone column has no separator, and a comma in it belongs to a cell.
        return above, separator if len(header) > 1 else "\t", header

    def _grids(self, above: int, separator: str, header: list[str]) -> Iterator[tuple[np.ndarray, list[int], int]]:
        """Blocks of cells, the line on which each row starts, and the number of empty rows among them."""
        width, flat, lines, line = len(header), list[str](), list[int](), above + 2
        blank = blank_above = 0
        with self._opened() as text:
            reader = csv.reader(itertools.islice(text, above + 1, None), _dialect(separator, strict=True))
            try:
                for row in reader:
                    following = reader.line_num + above + 2
                    if following > line + 1:
                        self._refuse_merged(row, separator, line, following - 1)
                    if any(row) and (len(row) == width or (row := self._fitted(row, header, line))):
                        if len(flat) >= CELLS:
                            yield np.array(flat, object).reshape(-1, width), lines, blank_above
                            flat, lines, blank = [], [], blank - blank_above
                        flat += row
                        lines.append(line)
                        blank_above = blank
                    else:
                        blank += 1
                    line = following
            except csv.Error as error:
                raise BadLog(f"{self.name}, line {line}: {error}; check that row's quotation marks") from None
        if lines:
            grid = np.array(flat, object).reshape(-1, width)
            # The first column that is wanted is the arm, whose totals the survey finds with more to go on.
            others = np.delete(grid, list(positions(header, self.wanted[:1], self.name).values()), 1)
            if total := total_among_last(others):
                raise BadLog(f"{self.name}, line {lines[total[0]]}: the row {total[1]!r} holds totals; delete it")
            yield grid, lines, blank_above

    def _refuse_merged(self, row: list[str], separator: str, first: int, last: int) -> None:
        """A stray quotation mark, as in `55"`, closes another far above it, and the rows between become one cell."""
        numbers = [at for at, cell in enumerate(row) if looks_like_number(cell.strip())]
        lines = (line.split(separator) for line in separator.join(row).split("\n"))
        like_rows = [
            cells
            for cells in lines
            if len(cells) == len(row) > 1 and all(looks_like_number(cells[at].strip() or "0") for at in numbers)
        ]
        # In prose, a space follows the separator, as in `Main St, 12`.
        is_prose = len(like_rows) == 2 and any(cell.startswith(" ") for cells in like_rows for cell in cells[1:])
        if len(like_rows) > 1 and not is_prose:
            raise BadLog(
                f"{self.name}, line {first}: a quotation mark there joins lines {first} to {last} into one cell, but "
                'they look like rows; remove it, or put such cells in quotation marks and write each " inside as ""'
            )

    def _fitted(self, row: list[str], header: list[str], line: int) -> list[str]:
        """A row that differs from the header's width only by empty cells at its end; nothing for a blank one."""
        if not "".join(row).strip():
            return []
        needed = max(at for at, title in enumerate(header) if title) + 1
        if len(row) < needed or "".join(row[len(header) :]).strip():
            fix = "complete or drop that row" if len(row) < needed else "quote any cell that holds the separator"
            raise BadLog(f"{self.name}, line {line}: the header has {needed} cells and this row {len(row)}; {fix}")
        return (row + [""] * len(header))[: len(header)]


def _dialect(separator: str, strict: bool) -> _csv.Dialect:
    return csv.reader([], delimiter=separator, skipinitialspace=True, strict=strict).dialect
