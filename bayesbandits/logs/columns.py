"""Which columns of a log hold what a model learns from, and the rows that they make."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from bayesbandits.agent.inputs import with_counts
from bayesbandits.agent.updating import Dating
from bayesbandits.data import BadCell, TableLike
from bayesbandits.data.records import Rows
from bayesbandits.data.times import ISO
from bayesbandits.logs.chunks import BadLog, Chunk
from bayesbandits.models.base import BaseModel

# From rows and their ids to a mask of those that are to be learned.
type Filter = Callable[[Rows, Sequence[str]], np.ndarray]


class Block(NamedTuple):
    """Encoded rows, and the number of the log's rows behind them: one with trials makes several."""

    rows: Rows
    size: int


@dataclasses.dataclass(frozen=True)
class Columns:
    """The column in each role. Those that a log lacks are None."""

    arm: str
    outcomes: Mapping[str, str]  # by the model's name for each
    context: tuple[str, ...]
    time: str | None = None
    time_format: str = ISO
    # Otherwise times were not asked for and change no weight, so those that cannot be read are done without.
    needs_times: bool = False
    id: str | None = None
    trials: str | None = None
    weight: str | None = None

    @property
    def names(self) -> list[str]:
        """All those columns."""
        further = filter(None, [self.time, self.id, self.trials, self.weight])
        return [self.arm, *self.outcomes.values(), *self.context, *further]

    @property
    def outcome(self) -> str:
        """The column of the first outcome."""
        return next(iter(self.outcomes.values()))

    @property
    def roles(self) -> dict[str, str]:
        """The column behind each name that a `BadCell` may have."""
        return {"arm": self.arm, "outcome": self.outcome, "times": self.time or "", **self.outcomes}

    def cells(self, chunk: Chunk, model: BaseModel) -> tuple[dict | np.ndarray | None, np.ndarray, dict]:
        """A chunk's contexts, arms and outcomes, as `Agent.update` takes them."""
        as_numbers = model.any_number and model.arms.numeric
        arms = chunk.numbers(self.arm) if as_numbers else chunk.labels(self.arm, model.arms.live.labels)
        contexts = chunk.contexts(model.schema, self.context)
        outcomes = chunk.outcomes(list(self.outcomes.values()), required=len(model.outcomes) == 1)
        return contexts, arms, dict(zip(self.outcomes, outcomes.T, strict=True))

    def block(self, chunk: Chunk, model: BaseModel, dating: Dating, unseen: Filter | None = None) -> Block:
        """A chunk's rows, checked, encoded and dated. If they have ids, only those that `unseen` lets through."""
        with chunk.located(**self.roles):
            outcomes: TableLike
            contexts, arms, outcomes = self.cells(chunk, model)
            if self.trials is not None:
                totals, trials = next(iter(outcomes.values())), chunk.numbers(self.trials)
                outcomes = self._checked_least(totals, trials, model)
            rows = model.rows(contexts, arms, outcomes)
            if self.time is not None:
                with contextlib.nullcontext() if self.needs_times else contextlib.suppress(BadLog):
                    rows = rows._replace(time=chunk.times(self.time, self.time_format))
            if self.weight is not None:
                rows = with_counts(rows, chunk.numbers(self.weight), self.weight)
            rows = dating.dated(rows)
        kept = np.ones(chunk.size, bool) if self.id is None or unseen is None else unseen(rows, chunk.ids(self.id))
        size = int(kept.sum())
        if self.trials is not None:
            source, outcomes, counts = _unpooled(totals, trials, is_poisson=_is_poisson(model))
            rows = rows.take(source)._replace(outcomes=outcomes[:, None], weight=counts, count=counts)
            kept = kept[source]
        kept &= rows.count > 0
        return Block(rows if kept.all() else rows.take(kept), size)

    def _checked_least(self, totals: np.ndarray, trials: np.ndarray, model: BaseModel) -> np.ndarray:
        """Check aggregated rows, and return an outcome that one trial of each could have had."""
        assert self.trials is not None
        if len(model.outcomes) > 1:
            raise ValueError(
                "`trials=` needs a model with one outcome, since totals do not say which outcomes came together; pass "
                "the single rows, or name in `weight=` how often each row occurred"
            )
        typical, value = model.schema.typical, model.arms.table.value.item(0)
        possible = [model.outcome_problem(typical, 0, value, outcome) is None for outcome in (0, 0.5, 1, 2)]
        is_binary = possible == [True, False, True, False]
        if not (is_binary or _is_poisson(model)):
            raise ValueError(
                "`trials=` needs outcomes of 0 or 1, or the poisson model, since a total says nothing of the spread of "
                "other outcomes; pass the single rows, or name in `weight=` how often each row occurred"
            )
        for name, column in ((self.trials, trials), (self.outcome, totals)):
            for row in np.flatnonzero((column < 0) | (column % 1 != 0) | (column > 1e15))[:1].tolist():
                raise BadCell(
                    row, name, f"{column[row]:g} is not a count; with `trials=`, pass whole numbers, not rates"
                )
        for row in np.flatnonzero((totals > trials) & (is_binary | (trials == 0)))[:1].tolist():
            raise BadCell(row, self.outcome, f"{totals[row]:g} cannot come of {trials[row]:g} trials; correct that row")
        return totals // np.maximum(trials, 1)


def _is_poisson(model: BaseModel) -> bool:
    return model.recipe is not None and model.recipe[0] == "poisson"


def _unpooled(totals: np.ndarray, trials: np.ndarray, is_poisson: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Single trials behind totals: the total's row, an outcome, and how many of the trials had that outcome.

    The likelihood depends on nothing but the total. Given that, a Poisson trial's count is binomial, and spreading the
    trials so keeps the checks of the model from finding them too even.
    """
    if not is_poisson:
        rows = np.repeat(np.arange(len(totals)), 2)
        return rows, np.tile([0.0, 1.0], len(totals)), np.column_stack([trials - totals, totals]).ravel()
    share = 1 / np.maximum(trials, 1)
    sd = np.sqrt(totals * share * (1 - share))
    step, reach = np.maximum(sd // 1.5, 1), (7 * sd + 7) * (sd > 0)
    least = np.maximum(np.floor(totals * share - reach), 0)
    sizes = ((np.minimum(totals * share + reach, totals) - least) // step + 1).astype(int)
    rows = np.repeat(np.arange(len(totals)), sizes)
    outcomes = least[rows] + step[rows] * (np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes))
    chances = scipy.stats.binom.pmf(outcomes, totals[rows], share[rows])
    return rows, outcomes, trials[rows] * chances / np.bincount(rows, chances)[rows]
