"""One pass over a log, in bounded memory, that finds its arms and what each other column holds."""

import contextlib
import dataclasses
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from bayesbandits.data import MAX_LEVELS, Column
from bayesbandits.data.cells import Cell
from bayesbandits.data.labels import loosely
from bayesbandits.data.records import Label
from bayesbandits.logs.chunks import BadLog, Chunk, Part
from bayesbandits.logs.spelling import Spelling, labels_from, looks_like_number
from bayesbandits.logs.totals import SummaryRows

MAX_ARMS = 10_000
_MAX_PRICES = 100
_DATE = re.compile(
    r"\d{1,4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{2,4}\b|\d\d?:\d\d\b|(\d\d? [A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?,?) \d{4}\b"
    r"|(19|20)\d\d((0[1-9]|1[0-2])([0-2]\d|3[01])|-(0[1-9]|1[0-2]|W\d\d|Q\d))$"
)
_THINGS = (
    "user|session|customer|client|visitor|member|account|order|request|event|impression|transaction|cookie|decision|row"
)
# Names that mean an id if the column holds long whole numbers.
_MAY_BE_ID = re.compile(
    rf"({_THINGS}|sku)(no|nr|num|number|key)?|(.* )?(no|nr|number|key|code|sku)|.*nummer|(.* )?id( .*)?"
    r"|(?!.*(paid|bid|valid|liquid|fluid|solid|grid|acid)$).*id"
)
_ROLES = {
    "an id": rf"(.* )?(({_THINGS})?id|uuid|guid)|index|row|row number|unnamed \d+|index level \d+|null dask index",
    "a time": r"(.* )?(timestamp|datetime|date|ts|at)|((event|decision|outcome|log|start|end|date) )?time",
    "a propensity": r"(.* )?(propensity|propensities|pscore)( .*)?|((action|arm|logging) )?(prob|probability)",
}


def role_by_name(name: str) -> str | None:
    """`"an id"`, `"a time"` or `"a propensity"` if the column's name says so."""
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, _words(name))), None)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def is_time(text: str) -> bool:
    """Whether a text starts like a date or a time of day."""
    return bool(_DATE.match(text))


@dataclasses.dataclass(frozen=True)
class Tally:
    """What a column holds. Tallies add."""

    most: int  # the number of different texts worth keeping
    empty: int = 0
    numbers: int = 0
    mean: float = 0.0
    squares: float = 0.0  # about the mean
    different_numbers: int = 0  # at least
    words: int = 0
    different_words: int = 0  # at least
    texts: Counter[str] = dataclasses.field(default_factory=Counter)
    # The first cell that is no number, as an error.
    stray: str = ""
    # What the source says that the column is.
    declared_category: bool = False
    declared_text: bool = False

    @classmethod
    def of(cls, chunk: Chunk, name: str, most: int) -> Tally:
        """The tally of one chunk's column."""
        column, spelling = chunk.columns[name], chunk.spelling_of(name)
        numbers = spelling.plain_numbers(column)
        # The first cells of a measured quantity show that it is no category, which spares listing the rest.
        is_measure = numbers is not None and len(np.unique(numbers[: 4 * most])) > most + 1
        codes, texts = spelling.texts(column[: 4 * most] if is_measure else column)
        counts: Counter[str] = Counter()
        for text, count in zip(texts, np.bincount(codes % len(texts), minlength=len(texts)).tolist(), strict=True):
            counts[text] += count
        counts = +counts
        empty, stray = counts.pop("", 0), ""
        words = [] if numbers is not None else [text for text in counts if not looks_like_number(text)]
        word_count = sum(counts[word] for word in words)
        if numbers is None:
            try:
                numbers = chunk.quantities(name)
            except BadLog as error:
                stray = str(error)
        known = np.empty(0) if numbers is None else numbers[~np.isnan(numbers)]
        mean = float(known.mean()) if len(known) else 0.0
        empty = empty if numbers is None else chunk.size - len(known)
        figures = (chunk.size - empty - word_count, mean, float(np.sum((known - mean) ** 2)), len(counts) - len(words))
        declared = name in chunk.categories, name in chunk.typed_text and not spelling.missing
        return cls(most, empty, *figures, word_count, len(words), _capped(counts, most), stray, *declared)

    def __add__(self, other: Tally) -> Tally:
        numbers, gap = self.numbers + other.numbers, other.mean - self.mean
        share = other.numbers / max(numbers, 1)
        return Tally(
            self.most,
            self.empty + other.empty,
            numbers,
            self.mean + share * gap,
            self.squares + other.squares + gap**2 * self.numbers * share,
            max(self.different_numbers, other.different_numbers),
            self.words + other.words,
            max(self.different_words, other.different_words),
            _capped(self.texts + other.texts, self.most),
            self.stray or other.stray,
            self.declared_category or other.declared_category,
            self.declared_text or other.declared_text,
        )

    @property
    def holds_numbers(self) -> bool:
        """Whether most cells, or most different values, are numbers. Any word among them is then a mistake."""
        return not self.holds_codes and (self.numbers >= self.words or self.different_numbers > self.different_words)

    @property
    def holds_codes(self) -> bool:
        """Whether any numbers here are names: by the column's type, or since they are like `02134` or too long."""
        if self.declared_category or not self._digits:
            return self.declared_category
        is_padded = min(self._digits) == max(self._digits) >= 5 and any(text[0] == "0" for text in self.texts)
        return is_padded or (len(self.texts) <= MAX_LEVELS and (self.declared_text or min(self._digits) >= 16))

    @property
    def _digits(self) -> list[int]:
        """The length of each different cell, if all are whole numbers."""
        return [len(text) for text in self.texts] if all(map(str.isdecimal, self.texts)) else []

    def role(self, name: str) -> str | None:
        """Why the cells show that this column is no context, or None."""
        count = self.numbers + self.words
        if not count:
            return "empty"
        if 2 * sum(map(is_time, self.texts)) > len(self.texts):
            return "a time"
        if not self.holds_numbers:
            all_differ = len(self.texts) == count >= 20
            return "an id or free text" if all_differ or len(self.texts) > MAX_LEVELS else None
        # A few rows may hold a stand-in, such as 0 or -1.
        fewest = 5 if _MAY_BE_ID.fullmatch(_words(name)) else 13
        if sum(text.isdecimal() and len(text) >= fewest for text in self.texts) > 0.8 * len(self.texts):
            return "an id"
        counts_rows = min(abs(self.mean - (count + first) / 2) for first in (-1, 1)) < 1e-6
        return "a row number" if count >= 20 and counts_rows and math.isclose(self.sd**2, (count**2 - 1) / 12) else None

    @property
    def sd(self) -> float:
        """The numbers' standard deviation."""
        return math.sqrt(self.squares / max(self.numbers, 1))

    def column(self, name: str, categorical: bool) -> Column:
        """The column as a model's context."""
        if categorical or not self.holds_numbers:
            _warn_of_twins(name, self.texts)
            levels: list[Cell] = list(self.texts)
            if self.declared_category and not categorical:
                # Numbers again, so that they sort as they do in the frame.
                with contextlib.suppress(ValueError):
                    levels = labels_from(levels, Spelling("."))
            return Column.of_levels(name, levels, self.empty > 0)
        if self.stray:
            raise BadLog(self.stray)
        return Column.of_moments(name, self.mean, self.sd, self.empty > 0)

    def arms(self, name: str, spelling: Spelling, categorical: bool) -> list[Label]:
        """The column's labels, sorted."""
        labels = list(self.texts) if categorical else labels_from(list(self.texts), spelling)
        if len(labels) > (_MAX_PRICES if any(isinstance(label, float) for label in labels) else MAX_ARMS):
            raise BadLog(
                f"column {name!r} has {len(labels):,} or more different values, too many for an arm each; list the "
                "arms on offer in `arms=`, and use a model that reads the arm as a number"
            )
        if self.words and self.different_numbers > self.different_words and not categorical:
            # A word in many rows is an arm such as `control`, and a word in very few is a mistake.
            if self.words <= max(self.numbers // 100, self.numbers >= 10):
                raise BadLog(self.stray)
            word = next(text for text in self.texts if not looks_like_number(text))
            warnings.warn(f"column {name!r} has {word!r} among numbers, so every arm is read as a name", stacklevel=2)
        _warn_of_twins(name, self.texts)
        return sorted(labels)


@dataclasses.dataclass(frozen=True)
class Survey:
    """The tallies of a log's columns. Surveys add."""

    count: int
    tallies: dict[str, Tally]
    spelling: Spelling | None = None  # of the arms
    # The first row of totals, as an error.
    summary_row: str = ""

    @classmethod
    def of(cls, part: Part, arm: str, outcomes: Sequence[str], others: Sequence[str]) -> Survey:
        """Survey one part. The arm and outcome of every row are checked first, as their faults explain the others."""
        limits = dict.fromkeys(others, MAX_LEVELS) | {arm: MAX_ARMS}
        total = cls(0, {name: Tally(most) for name, most in limits.items()})
        summaries = SummaryRows()
        for chunk in part.chunks([*limits, *outcomes]):
            summaries.add(chunk, arm, np.nansum(chunk.outcomes(outcomes, required=len(outcomes) == 1), 1))
            tallies = {name: Tally.of(chunk, name, most) for name, most in limits.items()}
            if tallies[arm].empty:
                chunk.labels(arm, ())
            total += cls(chunk.size, tallies, chunk.spelling_of(arm))
        return dataclasses.replace(total, summary_row=summaries.problem(total.tallies[arm].texts))

    def __add__(self, other: Survey) -> Survey:
        tallies = {name: tally + other.tallies[name] for name, tally in self.tallies.items()}
        spellings = [spelling for spelling in (self.spelling, other.spelling) if spelling]
        spelling = max(spellings, key=lambda spelling: spelling.source == "column", default=None)
        return Survey(self.count + other.count, tallies, spelling, self.summary_row or other.summary_row)


def _capped(texts: Counter[str], most: int) -> Counter[str]:
    """One text more than the limit is enough to show that it was passed."""
    return texts if len(texts) <= most else Counter(dict(list(texts.items())[: most + 1]))


def _warn_of_twins(name: str, texts: Iterable[str]) -> None:
    first: dict[str, str] = {}
    for text in texts:
        if (twin := first.setdefault(loosely(text), text)) != text:
            warnings.warn(
                f"column {name!r} has both {twin!r} and {text!r}, kept apart; spell them alike if they are one",
                stacklevel=2,
            )
