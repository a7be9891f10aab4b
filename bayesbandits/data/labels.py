"""Matching a value to the label of an arm, level or column, despite differences of type or spelling."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from bayesbandits.data import cells

NOWHERE = -1
# Text with leading zeros, such as the postcode `02134`, is not a number.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?")


def loosely(text: str) -> str:
    """Text normalised for comparison: Unicode form, case, outer spaces and final dots are ignored."""
    return unicodedata.normalize("NFKC", text).strip().casefold().rstrip(".")


class Lookup:
    """Finds a value's position among labels. None matches nothing, and nor does a value that fits two labels."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        self._labels = labels
        self.positions = {label: position for position, label in enumerate(labels) if label is not None}

    def find(self, value: object) -> int:
        """The position of the label that equals the value, allowing for rounding to float32; or `NOWHERE`."""
        value = cells.plain(value)
        if value in self.positions or not isinstance(value, float):
            return self.positions.get(value, NOWHERE)
        position = self._by_number.get(_number(value), NOWHERE)
        return NOWHERE if position == NOWHERE or isinstance(self._labels[position], str) else position

    def find_spelled(self, value: object) -> int:
        """Like `find`, but also across case and type: `"Phone"` matches `"phone"`, and `2.0` matches `"2"`."""
        if (position := self.find(value)) != NOWHERE or cells.is_empty(value):
            return position
        value = cells.plain(value)
        if (position := self._by_text.get(loosely(str(value)), NOWHERE)) != NOWHERE:
            return position
        position = self._by_number.get(number := _number(value), NOWHERE)
        # Two texts such as `1.10` and `1.1` may be different version numbers, so they do not match.
        both_text = position != NOWHERE and isinstance(value, str) and isinstance(self._labels[position], str)
        return NOWHERE if both_text and number and number % 1 else position

    @functools.cached_property
    def _by_text(self) -> dict[Hashable, int]:
        return _unambiguous((loosely(str(label)), position) for label, position in self.positions.items())

    @functools.cached_property
    def _by_number(self) -> dict[Hashable, int]:
        return _unambiguous((_number(label), position) for label, position in self.positions.items())


def _unambiguous(pairs: Iterable[tuple[Hashable, int]]) -> dict[Hashable, int]:
    found: dict[Hashable, int] = {None: NOWHERE}
    for key, position in pairs:
        found[key] = NOWHERE if key in found else position
    return found


def _number(value: object) -> float | None:
    """The number that a value is or spells, as it was before any rounding to float32; None if there is none."""
    if isinstance(value, str):
        if not (match := _PLAIN_NUMBER.fullmatch(value.strip())):
            return None
        return _number(float(match[0])) if match[2] else int(match[0])
    if isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value:
        return cells.plain(np.float32(value))
    return value if isinstance(value, int | float) else None


def listed_in(text: str, arms: Lookup) -> list[cells.Cell]:
    """The entries of a list of arms that was saved as text: in JSON, as Python prints it, or as `a|b` or `{a,b}`."""
    if arms.find_spelled(text) != NOWHERE:
        return [text]
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            if text.startswith(("[", "(")) and all(map(cells.is_cell, entries := list(parse(text)))):
                return entries
    separator = next((mark for mark in "|;" if mark in text), ",")
    return [entry.strip().strip("'\"") for entry in text.strip("[](){}").split(separator)]
