"""Results go to standard output; notes, progress and errors go to standard error."""

import contextlib
import csv
import json
import math
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping

from rich.console import Console
from rich.text import Text

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
# What a terminal would obey, and what reorders the text around it. Tabs and line ends are harmless.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")
# How the log reader's messages name an argument, such as `again=True`, `time='none'` or `id=`.
_ARGUMENT = re.compile(r"`([a-z_]+)=(?:True|'([^'`]*)')?`")


def with_flags(message: str) -> str:
    """A message of the Python interface, with each argument that it names written as the option of that name."""

    def flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')}" + (f" {shlex.quote(match[2])}" if match[2] else "")

    return _ARGUMENT.sub(flag, message)


def printable(text: str) -> str:
    """The text with its control characters written as escapes, in the form that JSON reads back."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def result(*lines: str) -> None:
    """Print lines of a result."""
    print(printable("\n".join(lines)))


def note(message: str) -> None:
    """Tell the user something that is no result."""
    print(printable(message), file=sys.stderr)


@contextlib.contextmanager
def working(message: str) -> Iterator[None]:
    """Show a spinner, in a terminal only."""
    with Console(stderr=True).status(Text(message)):
        yield


def counted(count: int, noun: str) -> str:
    """Such as `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(columns: Mapping[str, Iterable[object]], format: str) -> None:
    """Print columns as CSV, or as one JSON object for each row."""
    rows = zip(*(map(_plain, column) for column in columns.values()), strict=True)
    if format == "json":
        for row in rows:
            finite = (None if isinstance(cell, float) and math.isinf(cell) else cell for cell in row)
            result(json.dumps(dict(zip(columns, finite, strict=True)), ensure_ascii=False, default=str))
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_inert, columns))
        writer.writerows(map(_inert, row) for row in rows)


def _plain(cell: object) -> object:
    if isinstance(cell, dict):
        return {key: _plain(item) for key, item in cell.items()}
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # type: ignore[attr-defined]
    return None if cell != cell else cell


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which the log reader takes off again."""
    if isinstance(cell, list | tuple | dict):
        return printable(json.dumps(cell, ensure_ascii=False))
    if not isinstance(cell, str):
        return cell
    return printable(f"'{cell}" if _FORMULA.match(cell) else cell)
