"""Which arm, level or column a value names, in whatever type or spelling it comes."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bayesbandits.data import cells

NOWHERE = -1
# Without leading zeros, which make a code of `02134`.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?")


def loosely(text: str) -> str:
    """What two spellings of one word have in common."""
    return unicodedata.normalize("NFKC", text).strip().casefold().rstrip(".")


class Lookup:
    """Finds values among labels, of which None is never found. A value that could mean two labels finds neither."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self._labels = labels
        self.positions = {label: position for position, label in enumerate(labels) if label is not None}

    def find(self, value: Any) -> int:
        """The position of the label that equals the value, as far as a float32 can tell; or `NOWHERE`."""
        value = cells.plain(value)
        if value in self.positions or not isinstance(value, float):
            return self.positions.get(value, NOWHERE)
        position = self._by_number.get(_number(value), NOWHERE)
        return NOWHERE if position == NOWHERE or isinstance(self._labels[position], str) else position

    def find_spelled(self, value: Any) -> int:
        """The same, or else the label that the value spells in another case or type: `Phone`, or `2.0` for `"2"`."""
        if (position := self.find(value)) != NOWHERE or cells.is_empty(value):
            return position
        value = cells.plain(value)
        if (position := self._by_text.get(loosely(str(value)), NOWHERE)) != NOWHERE:
            return position
        position = self._by_number.get(number := _number(value), NOWHERE)
        # As texts, `1.10` and `1.1` may be two versions.
        both_text = position != NOWHERE and isinstance(value, str) and isinstance(self._labels[position], str)
        return NOWHERE if both_text and number % 1 else position

    @functools.cached_property
    def _by_text(self) -> dict[Any, int]:
        return _unambiguous((loosely(str(label)), position) for label, position in self.positions.items())

    @functools.cached_property
    def _by_number(self) -> dict[Any, int]:
        return _unambiguous((_number(label), position) for label, position in self.positions.items())


def _unambiguous(pairs: Iterable[tuple[Any, int]]) -> dict[Any, int]:
    found: dict[Any, int] = {None: NOWHERE}
    for key, position in pairs:
        found[key] = NOWHERE if key in found else position
    return found


def _number(value: Any) -> Any:
    """The number that a value is or spells, as it was before any rounding to float32; None if there is none."""
    if isinstance(value, str):
        match = _PLAIN_NUMBER.fullmatch(value.strip())
        return match and (_number(float(match[0])) if match[2] else int(match[0]))
    if isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value:
        return cells.plain(np.float32(value))
    return value if isinstance(value, int | float) else None


def listed_in(text: str, arms: Lookup) -> list[Any]:
    """The entries of a list of arms that was saved as text: in JSON, as Python prints it, or as `a|b` or `{a,b}`."""
    if arms.find_spelled(text) != NOWHERE:
        return [text]
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            if text.startswith(("[", "(")) and all(map(cells.is_cell, entries := list(parse(text)))):
                return entries
    separator = next((mark for mark in "|;" if mark in text), ",")
    return [entry.strip().strip("'\"") for entry in text.strip("[](){}").split(separator)]
