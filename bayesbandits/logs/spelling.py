"""How a log spells its numbers and labels. What could be read in two ways is an error, never a guess."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, Self, cast

import numpy as np

from bayesbandits.data import BadCell, cells
from bayesbandits.data.cells import Cell
from bayesbandits.data.labels import NOWHERE, Lookup
from bayesbandits.data.records import Label

_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_AMOUNT = re.compile(
    r"(?P<sign>[+-]?)[$€£¥]? ?(?P<inner>-?)(?P<digits>[\d.,' ]*\d[.,]?)(?P<power>[eE][+-]?\d+)? ?(?P<unit>[$€£¥%]?)"
)
_QUANTITY = re.compile(r"-?[$€£¥]?(0|[1-9][\d.,' ]{0,14})([.,]\d+)?([eE][+-]\d+)?( ?[$€£¥])?")
# A whole number with one separator for thousands, or else a number with three decimals.
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{3}})+)([{mark}]\d*)?") for mark, other in (".,", ",.")
}
# A line of a column's text that may be a number with a mark in it, and one that is a whole number without any.
_MARKED = re.compile(r"^[^\w\n]*\d[^\n.,A-Za-z]*[.,][^\nA-DF-Za-df-z]*$|^[^\w\n]*[.,]\d+[^\w\n]*$", re.MULTILINE)
_BARE = re.compile(r"^[^\w\n.,]*\d+[^\w\n.,]*$", re.MULTILINE)
_ENOUGH_CELLS = 2000
# What a spreadsheet would run as a formula. An apostrophe in front keeps it text, and is not part of it.
FORMULA = re.compile(r"'*[=+\-@]")


def tidy(cell: Cell) -> str:
    """A cell as text, without surrounding space and with its accents in one form."""
    if not isinstance(cell, str):
        return "" if cells.is_empty(cell) else str(whole(cell))
    text = unicodedata.normalize("NFC", cell).strip().strip("\0")
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def whole(number: float) -> int | float:
    """The number, as an integer if it is one."""
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**53 else number


def _ascii(number: str) -> str:
    return unicodedata.normalize("NFKC", number).replace("−", "-")


def _amount(text: str) -> re.Match[str] | None:
    text = re.sub(r"(?<=\d[.,])(--?|[–—])", "", _ascii(text))  # a whole price, as in `800,-`
    negative = re.fullmatch(r"\((.+)\)|(.+)-", text)  # as accountants write it
    return _AMOUNT.fullmatch(f"-{negative[1] or negative[2]}" if negative else text)


def looks_like_number(text: str) -> bool:
    """Whether the text is a number or a truth value in some spelling."""
    amount = _amount(text)
    return text.lower() in _TRUTH or bool(amount and any(form.fullmatch(amount["digits"]) for form in _DIGITS.values()))


@dataclasses.dataclass(frozen=True)
class Signs:
    """What some cells show of their decimal mark. Signs combine with `|`."""

    shown: frozenset[str] = frozenset()  # the marks of cells that can be read in only one way
    unsure: frozenset[str] = frozenset()  # the marks in cells such as `1.234`
    padded: frozenset[str] = frozenset()  # those of them that end in a zero, as `1.200` does
    bare: bool = False  # whether a whole number stands without any mark

    @classmethod
    def of(cls, column: np.ndarray) -> Signs:
        """The signs in a column, which is read no further than needed."""
        text = "\n".join(dict.fromkeys(column.tolist())) if column.dtype == object else ""
        shown, unsure, padded = set[str](), set[str](), set[str]()
        for count, match in enumerate(_MARKED.finditer(text) if "." in text or "," in text else ()):
            if amount := _amount(match[0].strip()):
                digits = amount["digits"]
                if _EITHER_WAY.fullmatch(digits):
                    unsure.add(digits[-4])
                    padded.update(digits[-4] * digits.endswith("0"))
                elif len(fitting := [mark for mark, form in _DIGITS.items() if form.fullmatch(digits)]) == 1:
                    shown.update(fitting)
            if shown and count >= _ENOUGH_CELLS:
                break
        return cls(frozenset(shown), frozenset(unsure), frozenset(padded), not shown and bool(_BARE.search(text)))

    def __or__(self, other: Signs) -> Signs:
        return Signs(*(ours | theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclasses.dataclass(frozen=True)
class Spelling:
    """A decimal mark, None where nothing shows it, and the words that stand for an empty cell."""

    decimal: str | None = None
    missing: tuple[str, ...] = ()
    # Whether `1.234` is as likely to have a point between thousands as a decimal point.
    points_in_doubt: bool = False
    # Who set the mark: the user, all of a file's first rows, or one whole column.
    source: Literal["user", "file", "column"] = "user"
    separator: str = ""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark is {self.decimal!r}; pass '.' or ','")

    @property
    def is_given(self) -> bool:
        """Whether the user has named the mark."""
        return self.decimal is not None and self.source == "user"

    def fitted(self, columns: Iterable[np.ndarray], separator: str) -> Self:
        """Take the mark that a file's first rows show, for any column that shows none of its own."""
        if self.is_given:
            return self
        marks = {mark for column in columns for mark in Signs.of(column).shown}
        decimal = marks.pop() if len(marks) == 1 else None
        return dataclasses.replace(self, decimal=decimal, source="file", separator=separator)

    def settled_by(self, signs: Signs) -> Self:
        """The spelling of a column that shows these signs."""
        if signs.shown:
            decimal, in_doubt = next(iter(signs.shown)) if len(signs.shown) == 1 else None, False
        else:
            in_doubt = self._is_in_doubt(signs)
            decimal = None if in_doubt else self.decimal
        return dataclasses.replace(self, decimal=decimal, points_in_doubt=in_doubt, source="column")

    def _is_in_doubt(self, signs: Signs) -> bool:
        """Whether cells such as `1.200`, in a column that shows no mark, may well have one between thousands."""
        mark = self.decimal or "."
        if self.separator in ("", ","):
            # Points are the rule here. But what writes `800` without decimals would not write `1.200` for 1.2.
            return self.decimal is None and signs.bare and mark in signs.padded
        return mark in signs.unsure and (signs.bare or (self.decimal is None and self.separator == ";"))

    def texts(self, column: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Each cell's code and the texts that the codes index, where an empty cell is the empty text."""
        codes, values = cells.distinct(column, "a column")
        return codes, ["" if text in self.missing else text for text in map(tidy, values)]

    def plain_numbers(self, column: np.ndarray) -> np.ndarray | None:
        """The column's numbers if Python reads every cell as it stands, which is quick; else None."""
        if column.dtype != object:
            return None if self.missing or np.isinf(column).any() else column.astype(float)
        # Python would read the age group `18_24` as 1824.
        if self.missing or self.points_in_doubt or self.decimal == "," or "_" in "".join(column.tolist()):
            return None
        filled, numbers = column != "", np.full(len(column), np.nan)
        try:
            numbers[filled] = column[filled].astype(float)
        except ValueError:
            return None
        return numbers if np.array_equal(np.isfinite(numbers), filled) else None

    def numbers(self, column: np.ndarray, name: str, fix: str = "correct it") -> np.ndarray:
        """The column's numbers, NaN for an empty cell."""
        numbers = self.plain_numbers(column)
        if numbers is not None:
            return numbers
        codes, texts = self.texts(column)
        numbers = np.full(len(texts), np.nan)
        for code, text in enumerate(texts):
            try:
                numbers[code] = self.number(text, fix) if text else np.nan
            except ValueError as error:
                raise BadCell(int(np.argmax(codes == code)), name, str(error)) from None
        return numbers[codes]

    def number(self, text: str, fix: str = "correct it") -> float:
        """The number that a text spells."""
        if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        if not looks_like_number(text) or (amount := _amount(text)) is None or (amount["sign"] and amount["inner"]):
            raise ValueError(f"{text!r:.60} is not a number; {fix}")
        digits, mark = amount["digits"], self.decimal or "."
        if self.decimal is None and ("," in digits or (self.points_in_doubt and _EITHER_WAY.fullmatch(digits))):
            raise ValueError(f"{text!r} depends on the decimal mark; pass `decimal=','` or `decimal='.'`")
        if not _DIGITS[mark].fullmatch(digits):
            raise ValueError(f"{text!r} does not fit the decimal mark {mark!r}; correct it, or pass another `decimal=`")
        digits = re.sub(rf"[^\d{mark}]", "", digits).replace(mark, ".")
        number = float(f"{amount['sign']}{amount['inner']}{digits}{amount['power'] or ''}")
        if math.isinf(number):
            raise ValueError(f"{text!r:.60} is too large; {fix}")
        return number / 100 if amount["unit"] == "%" else number

    def quantity(self, text: str) -> int | float | None:
        """The number that a label is, or None if it is a name, as `007`, `1e3`, `true` and `5%` are."""
        is_quantity = _QUANTITY.fullmatch(_ascii(text)) and looks_like_number(text)
        return whole(self.number(text)) if is_quantity else None

    def matching(self, texts: Sequence[str], labels: Sequence[Label | None]) -> list[Label]:
        """The label that each text spells; a text that spells none is returned as it is."""
        known = {tidy(str(label)): label for label in labels if label is not None}
        lookup, has_numbers = Lookup(labels), any(map(cells.is_number, labels))

        def label_of(text: str) -> Label:
            if text in known:
                return known[text]
            # A float would merge long whole numbers.
            is_number = has_numbers and looks_like_number(text)
            position = lookup.find(int(text) if text.isdecimal() else self.number(text)) if is_number else NOWHERE
            position = lookup.find_spelled(text) if position == NOWHERE else position
            return text if position == NOWHERE else cast(Label, labels[position])

        return [label_of(text) for text in texts]


def labels_from(texts: Sequence[str], spelling: Spelling) -> list[Label]:
    """Arms as they were typed: numbers if every text is one, and otherwise names."""
    numbers = [spelling.quantity(text) for text in texts]
    if None in numbers:
        return list(texts)
    first: dict[float | None, str] = {}
    for text, number in zip(texts, numbers, strict=True):
        if first.setdefault(number, text) != text:
            raise ValueError(
                f"the arms {first[number]!r} and {text!r} are the same number; list the numbers in `arms=`, "
                "or name the arm column in `categorical=` to keep them apart"
            )
    return cast(list[Label], numbers)
