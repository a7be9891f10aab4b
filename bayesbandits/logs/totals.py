"""Rows of totals and averages, which would pass for one more arm with an enormous outcome."""

import collections
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from bayesbandits.data.labels import loosely
from bayesbandits.logs.chunks import Chunk
from bayesbandits.logs.spelling import tidy

# As spreadsheets and their users write them, in several languages.
_TOTALS = frozenset(
    word.replace("_", " ")
    for word in """total totals grand_total subtotal sub-total sum summe gesamt gesamtsumme gesamtergebnis ergebnis
    zwischensumme insgesamt total_général somme sous-total total_general suma totale totale_complessivo somma
    total_geral soma totaal eindtotaal summa totalt razem celkem toplam итого итог общий_итог всего 合計 総計 集計
    合计 总计 汇总 합계 총합계""".split()  # noqa: SIM905
)
_AVERAGES = frozenset(
    """average avg mean median overall ø mittelwert durchschnitt moyenne promedio média gemiddelde medel średnia среднее
    平均 平均值 평균""".split()  # noqa: SIM905
)
# These name a summary only when they stand alone, unlike the `Max` of a phone.
_STATISTICS = frozenset(
    {"all", "all arms", "count", "min", "max", "minimum", "maximum", "std", "stdev", "sd", "anzahl"}
)
# These are no other column's value.
_PLAIN_TOTALS = frozenset({"total", "totals", "grand total", "sum", "summe"})
_LAST_ROWS = 8
# So many outcomes do not add up to the next one by chance.
_FEWEST_SUMMED = 5


def total_among_last(grid: np.ndarray) -> tuple[int, str] | None:
    """The row and the cell, if one of a table's last two rows has a word for a total that no other row has."""
    for row in range(max(len(grid) - 2, 0), len(grid)):
        for column in grid.T:
            if " ".join(_words(tidy(column[row]))) in _PLAIN_TOTALS and np.count_nonzero(column == column[row]) == 1:
                return row, column[row]
    return None


class SummaryRows:
    """Looks through one part of a log for arms whose names or outcomes show that they are summaries."""

    def __init__(self) -> None:
        # Each arm with a word for a total in it: its first place, and how often its outcome was the sum of the rows
        # since the last such arm, and how often not.
        self._places: dict[str, str] = {}
        self._sums, self._other = collections.Counter[str](), collections.Counter[str]()
        self._open = np.zeros(2)  # those rows' sum so far, and how many of them are not zero
        self._last: collections.deque[tuple[str, float, str]] = collections.deque(maxlen=_LAST_ROWS)
        self._total, self._summed = 0.0, 0

    def add(self, chunk: Chunk, arm: str, outcomes: np.ndarray) -> None:
        """Take the next rows."""
        codes, texts = chunk.spelling.texts(chunk.columns[arm])
        named = np.flatnonzero(np.array([not _TOTALS.isdisjoint(_splits(text)) for text in texts])[codes])
        terms = np.column_stack([outcomes, outcomes != 0])
        terms[named] = 0
        running = np.vstack([-self._open, terms.cumsum(0)[named], terms.sum(0)])
        *blocks, self._open = np.diff(running, axis=0)
        for row, (total, count) in zip(named.tolist(), blocks, strict=True):
            if (text := texts[codes[row]]) not in self._places:
                self._places[text] = chunk.place(row)
            if total or outcomes[row]:
                (self._sums if count > 1 and _is_close(outcomes[row], total) else self._other)[text] += 1
        for row in range(max(chunk.size - _LAST_ROWS, 0), chunk.size):
            self._last.append((texts[codes[row]], outcomes[row], chunk.place(row)))
        self._total, self._summed = self._total + outcomes.sum(), self._summed + int(np.count_nonzero(outcomes))

    def problem(self, plays: collections.Counter[str]) -> str:
        """The first such row as an error message, given how often each arm was played; or the empty text."""
        for text, place in (*self._totals(plays), *self._at_the_end(plays)):
            return (
                f"{place}: the row {text!r} holds totals or averages; delete such rows, or if it is an arm, list the "
                "arms yourself in `arms=`"
            )
        return ""

    def _totals(self, plays: collections.Counter[str]) -> Iterator[tuple[str, str]]:
        """Rows such as `Total` or `a Total`, anywhere."""
        arms = {"", *(" ".join(_words(text)) for text in plays)}
        for text, place in self._places.items():
            is_lone = plays[text] == 1 and any(word in _TOTALS and rest in arms for word, rest in _splits(text).items())
            if is_lone or self._sums[text] >= max(self._other[text], 1):
                yield text, place

    def _at_the_end(self, plays: collections.Counter[str]) -> Iterator[tuple[str, str]]:
        """Last rows whose arms are played only there, with the name of a summary or the sum of the rows above."""
        ending = list(itertools.takewhile(lambda row: plays[row[0]] == 1, reversed(self._last)))[::-1]
        above = self._total - sum(outcome for _, outcome, _ in ending)
        for text, outcome, place in ending if max(plays.values(), default=0) > 1 else ():
            is_sum = self._summed > _FEWEST_SUMMED + 1 and abs(outcome) > 1 and _is_close(outcome, above)
            if is_sum or " ".join(_words(text)) in _STATISTICS or not (_TOTALS | _AVERAGES).isdisjoint(_splits(text)):
                yield text, place
            above += outcome


def _is_close(stated: float, total: float) -> bool:
    """Allowing for a total that was rounded."""
    return math.isclose(stated, total, rel_tol=2e-3)


def _words(text: str) -> list[str]:
    return re.findall(r"[\w-]+", loosely(text)) or [""]


def _splits(text: str) -> dict[str, str]:
    """The whole text, its first word and its last word, each with what is left beside it."""
    words = _words(text)
    return {words[0]: " ".join(words[1:]), words[-1]: " ".join(words[:-1]), " ".join(words): ""}
