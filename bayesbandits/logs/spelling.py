"""How a log spells its numbers and labels. What could be read in two ways is an error, never a guess."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from bayesbandits.tables import BadCell, cells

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
# What a spreadsheet would run as a formula. An apostrophe in front keeps it text, and is not part of it.
FORMULA = re.compile(r"'*[=+\-@]")


def tidy(cell: Any) -> str:
    """A cell as text, without surrounding space and with its accents in one form."""
    if not isinstance(cell, str):
        return "" if cells.is_empty(cell) else str(whole(cell))
    text = unicodedata.normalize("NFC", cell).strip().strip("\0")
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def whole(number: float) -> int | float:
    """The number, as an integer if it is one."""
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**53 else number


def loosely(text: str) -> str:
    """What two spellings of one word have in common."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _ascii(number: str) -> str:
    return unicodedata.normalize("NFKC", number).replace("−", "-")


def _amount(text: str) -> re.Match[str] | None:
    text = _ascii(text)
    negative = re.fullmatch(r"\((.+)\)|(.+)-", text)  # as accountants write it
    return _AMOUNT.fullmatch(f"-{negative[1] or negative[2]}" if negative else text)


def looks_like_number(text: str) -> bool:
    """Whether the text is a number or a truth value in some spelling."""
    amount = _amount(text)
    return text.lower() in _TRUTH or bool(amount and any(form.fullmatch(amount["digits"]) for form in _DIGITS.values()))


@dataclasses.dataclass(frozen=True)
class Spelling:
    """A file's decimal mark, None where nothing shows it, and the words that stand for an empty cell."""

    decimal: str | None = None
    missing: tuple[str, ...] = ()
    # Whether `1.234` is as likely to have a point between thousands as a decimal point.
    points_in_doubt: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark is {self.decimal!r}; pass '.' or ','")

    def fitted(self, columns: Iterable[Iterable[str]], separator: str) -> Self:
        """Take the decimal mark from the cells of a file's first rows that can be read in only one way."""
        if self.decimal:
            return self
        marks, mixed = set(), False
        for column in columns:
            digits = {amount["digits"] for text in set(column) if (amount := _amount(text.strip()))}
            bare, unsure = set(filter(str.isdigit, digits)), set(filter(_EITHER_WAY.fullmatch, digits))
            mixed |= bool(bare and unsure)
            for text in digits - bare - unsure:
                fitting = [mark for mark, form in _DIGITS.items() if form.fullmatch(text)]
                marks.update(fitting if len(fitting) == 1 else [])
        in_doubt = separator == ";" and mixed and not marks
        return dataclasses.replace(self, decimal=marks.pop() if len(marks) == 1 else None, points_in_doubt=in_doubt)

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
            raise ValueError(f"{text!r} depends on the decimal mark; pass --decimal , or --decimal .")
        if not _DIGITS[mark].fullmatch(digits):
            raise ValueError(f"{text!r} does not fit the decimal mark {mark!r}; correct it, or pass another --decimal")
        digits = re.sub(rf"[^\d{mark}]", "", digits).replace(mark, ".")
        number = float(f"{amount['sign']}{amount['inner']}{digits}{amount['power'] or ''}")
        if math.isinf(number):
            raise ValueError(f"{text!r:.60} is too large; {fix}")
        return number / 100 if amount["unit"] == "%" else number

    def quantity(self, text: str) -> int | float | None:
        """The number that a label is, or None if it is a name, as `007`, `1e3`, `true` and `5%` are."""
        is_quantity = _QUANTITY.fullmatch(_ascii(text)) and looks_like_number(text)
        return whole(self.number(text)) if is_quantity else None

    def matching(self, texts: Sequence[str], labels: Sequence[Any]) -> list[Any]:
        """The label that each text spells; a text that spells none is returned as it is."""
        known = {tidy(str(label)): label for label in labels if label is not None}
        numbers = {label: label for label in labels if cells.is_number(label)}

        def label_of(text: str) -> Any:
            if text in known or not numbers or not looks_like_number(text):
                return known.get(text, text)
            return numbers.get(self.number(text), text)

        return [label_of(text) for text in texts]


def labels_from(texts: Sequence[str], spelling: Spelling) -> list[Any]:
    """Arms as they were typed: numbers if every text is one, and otherwise names."""
    numbers = [spelling.quantity(text) for text in texts]
    if None in numbers:
        return list(texts)
    first: dict[Any, str] = {}
    for text, number in zip(texts, numbers, strict=True):
        if first.setdefault(number, text) != text:
            raise ValueError(
                f"the arms {first[number]!r} and {text!r} are the same number; list the numbers in --arms, "
                "or name the arm column in --categorical to keep them apart"
            )
    return numbers
