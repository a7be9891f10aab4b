"""Rows of totals and averages, which would pass for one more arm with an enormous outcome."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from bayesbandits.logs.chunks import Chunk
from bayesbandits.logs.spelling import tidy
from bayesbandits.tables.labels import loosely

# As spreadsheets and their users write them, in several languages.
_TOTALS = frozenset(
    word.replace("_", " ")
    for word in """total totals grand_total subtotal sub-total sum summe gesamt gesamtsumme gesamtergebnis ergebnis
    zwischensumme insgesamt total_général somme sous-total total_general suma totale totale_complessivo somma
    total_geral soma totaal eindtotaal summa totalt razem celkem toplam итого итог общий_итог всего 合計 総計 集計
    合计 总计 汇总 합계 총합계""".split()  # noqa: SIM905
)
_STATISTICS = frozenset(
    """average avg mean median count min max minimum maximum std stdev sd all overall mittelwert durchschnitt anzahl
    moyenne promedio media média gemiddelde medel średnia среднее 平均 平均值 평균""".split()  # noqa: SIM905
)
_LAST_ROWS = 8
# So many outcomes do not add up to the next one by chance.
_FEWEST_SUMMED = 5


def total_among_last(grid: np.ndarray) -> tuple[int, str] | None:
    """The row and the cell, if one of a table's last rows has a word for a total that no other row has."""
    for row in range(max(len(grid) - 3, 0), len(grid)):
        for column in grid.T:
            if _word(tidy(column[row])) in _TOTALS and np.count_nonzero(column == column[row]) == 1:
                return row, column[row]
    return None


class SummaryRows:
    """Looks through one part of a log for an arm that is played once, and whose name or outcome shows a summary."""

    def __init__(self) -> None:
        self._named: dict[str, str] = {}  # each arm that has the word for a total in it, and its first place
        self._last: collections.deque[tuple[str, float, str]] = collections.deque(maxlen=_LAST_ROWS)
        self._sum, self._summed = 0.0, 0

    def add(self, chunk: Chunk, arm: str, outcomes: np.ndarray) -> None:
        """Take the next rows."""
        codes, texts = chunk.spelling.texts(chunk.columns[arm])
        for code, text in enumerate(texts):
            if text not in self._named and not _TOTALS.isdisjoint(_splits(text)) and code in codes:
                self._named[text] = chunk.place(int(np.argmax(codes == code)))
        for row in range(max(chunk.size - _LAST_ROWS, 0), chunk.size):
            self._last.append((texts[codes[row]], outcomes[row], chunk.place(row)))
        self._sum, self._summed = self._sum + outcomes.sum(), self._summed + int(np.count_nonzero(outcomes))

    def problem(self, plays: collections.Counter[str]) -> str:
        """The first such row as an error message, given how often each arm was played; or the empty text."""
        arms, found = set(map(_word, plays)), []
        for text, place in self._named.items():
            splits = _splits(text)
            if plays[text] == 1 and any(word in _TOTALS and splits[word] in (*arms, "") for word in splits):
                found.append((text, place))
        above = self._sum - sum(outcome for _, outcome, _ in self._last)
        for text, outcome, place in self._last:
            is_sum = (
                self._summed > _FEWEST_SUMMED + 1 and abs(outcome) > 1 and math.isclose(outcome, above, rel_tol=1e-6)
            )
            if plays[text] == 1 < max(plays.values()) and (is_sum or _word(text) in _STATISTICS):
                found.append((text, place))
            above += outcome
        return next(
            (
                f"{place}: the row {text!r} holds totals or averages; delete it, or if it is an arm, list the arms "
                "yourself (--arms)"
                for text, place in found
            ),
            "",
        )


def _word(text: str) -> str:
    return loosely(text).rstrip(":").strip()


def _splits(text: str) -> dict[str, str]:
    """The whole text, its first word and its last word, each with what is left beside it."""
    words: Sequence[str] = _word(text).replace(":", " ").split() or [""]
    return {words[0]: " ".join(words[1:]), words[-1]: " ".join(words[:-1]), " ".join(words): ""}
