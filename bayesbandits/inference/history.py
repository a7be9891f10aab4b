"""The rows behind a belief, and the schedule on which it is refitted to them."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Rows
from bayesbandits.numerics import in_float64, named_leaves, padded_rows, padded_size, with_named_leaves

if TYPE_CHECKING:
    from bayesbandits.inference.evidence import Evidence, EvidenceHistory
    from bayesbandits.inference.protocol import Inference

_MOST_ROWS = 2**17
_MOST_NUMBERS = 2**21
_CHUNK = 2**14
# Early refits have a budget, in rows processed. Each new row adds this much, so a round's mean cost is constant.
_CREDIT = 8
_REFIT_OVERHEAD = 256  # a refit's fixed cost, in rows
# Scheduled refits lie close together up to here, so none is made early.
_FIRST_EARLY_REFIT = 64

_is_healthy = in_float64(jax.jit(lambda belief: belief.inference.healthy(belief)))


def checked[B: Belief](belief: B) -> B:
    """The belief, or a `ValueError` if it has failed numerically."""
    if not _is_healthy(belief):
        raise ValueError(f"nothing was learned: {belief.inference.failure}")
    return belief


def next_checkpoint(count: int) -> int:
    """The first number of rows above `count` at which a belief is refitted. They grow by half each time."""
    checkpoint = 2
    while checkpoint <= count:
        checkpoint += checkpoint // 2
    return checkpoint


def _is_large(batch: int, held: int) -> bool:
    """A small batch beside a long history is learned row by row, so that its cost depends only on its own size."""
    return 16 * batch >= held


def padded(rows: Rows) -> Rows[np.ndarray]:
    """The rows padded to one of a few lengths, to limit recompiling."""
    return rows.padded(padded_rows(len(rows.arm)))


def chunks(rows: Rows) -> Iterator[Rows]:
    """The rows in padded pieces."""
    for start in range(0, len(rows.arm), _CHUNK):
        piece = rows.take(slice(start, start + _CHUNK))
        yield piece if len(piece.arm) == _CHUNK else padded(piece)


class History:
    """A window of the latest rows that a belief has learned.

    Methods that take a belief return the next one. If they raise, the history is as it was.

    Attributes:
        capacity: The most rows in the window: 131,072, or fewer for contexts wider than 12.
        count: The rows learned, in the window or not.
        due: The count at which the next refit is scheduled.
        from_prior: False if the first row was learned by a belief that the user had assigned.
    """

    # Whether `simulate` must give each run a history of its own, and cannot refit all at shared checkpoints.
    refits_singly = False

    def __init__(self, inference: Inference[Any, Any], width: int) -> None:
        self.inference = inference
        self.capacity = min(_MOST_ROWS, max(4096, padded_size(_MOST_NUMBERS // (width + 4) + 1) // 2))
        self.count = 0
        self.due = next_checkpoint(0)
        self.from_prior = True
        # The stored weights and evidence are to be multiplied by this.
        self._scale = 1.0
        self._buffer = Rows.of(np.empty((0, width)), np.empty(0, int), np.empty(0), np.empty(0))
        self._folded: Evidence | None = None
        self._held = self._refitted_at = self._credit = 0

    @property
    def rows(self) -> Rows[np.ndarray]:
        """The window, oldest first. Later calls do not change these arrays."""
        self._settle()
        return self._buffer.take(slice(self._held))

    @property
    def folded(self) -> Evidence | None:
        """The evidence of the rows that have left the window, if the inference method keeps any."""
        self._settle()
        return self._folded

    @property
    def summing(self) -> EvidenceHistory | None:
        """This history, if it can learn a log from sums over its parts."""
        return None

    @property
    def complete(self) -> bool:
        """Whether the window holds every row that was learned."""
        return self._held == self.count and self.from_prior

    def start(self, prior: Belief) -> Belief:
        """The belief before the rows in the window, as far as that is known."""
        return prior

    def append(self, row: Rows) -> None:
        """Record a single row that the belief has already learned."""
        if self._held == len(self._buffer.arm):
            self._store(Rows._make(np.asarray(part)[None] for part in row), None)
            return
        at, (context, arm, value, outcomes, weight, count, time) = self._held, self._buffer
        context[at], arm[at], value[at], observed, weight[at], count[at], time[at] = row
        for column, outcome in enumerate(observed):  # Several times as fast as assigning a short sequence.
            outcomes[at, column] = outcome
        if self._scale != 1:
            weight[at] /= self._scale
        self._held += 1
        self.count += 1

    def extend(self, rows: Rows) -> None:
        """Record rows that the belief has already learned."""
        self._store(rows, None)

    def checkpoints(self, rounds: int, batch: int = 1) -> list[int]:
        """After how many of this many more rows, in batches of this size, the belief is scheduled to be refitted."""
        counts = [0]
        while True:
            last = counts[-1]
            batches = math.ceil((next_checkpoint(self.count + last) - self.count - last) / batch)
            more = last + batch * (1 if batch > 1 and _is_large(batch, self._held + last) else batches)
            if more >= rounds or not self._can_refit(more):
                return counts[1:]
            counts.append(more)

    def refit_due(self, drifted: ArrayLike = False) -> bool:
        """Whether to refit the belief now: on schedule, or after it has drifted if that is affordable."""
        if not self._can_refit(0):
            return False
        if self.count >= self.due:
            return True
        return bool(drifted) and self.count > _FIRST_EARLY_REFIT and self._budget >= self._held + _REFIT_OVERHEAD

    @in_float64
    def refit(self, belief: Belief) -> Belief:
        """The belief, fitted afresh to the window."""
        spent = (self._held + _REFIT_OVERHEAD) * (self.count < self.due)
        try:
            belief = checked(self.inference.refit(belief, padded(self.rows), self.folded))
        finally:  # A refit that fails is not tried again in every round.
            self._note_refit(belief, spent)
        return belief

    @in_float64
    def learn(self, belief: Belief, rows: Rows) -> Belief:
        """Record a batch of rows, and return the belief after them."""
        rows, count = Rows._make(map(np.asarray, rows)), len(rows.arm)
        if not count:
            return belief
        if self._can_refit(count) and (_is_large(count, self._held) or self.count + count >= self.due):
            belief = checked(self.inference.refit(belief, padded(Rows.joined([self.rows, rows])), self.folded))
            self._store(rows, belief)
            self._note_refit(belief)
            return belief
        belief = self._added(belief, rows)
        return self.refit(belief) if self._can_refit(0) and self.refit_due(self.inference.drifted(belief)) else belief

    @in_float64
    def forget(self, belief: Belief, factor: float) -> Belief:
        """Multiply the weight of everything learned by `factor`."""
        belief = checked(belief.inference.forget(belief, factor))
        self.discount(factor)
        is_worn = belief.inference.wears_out and belief.inference.drifted(belief)
        return self.refit(belief) if self.refit_due(is_worn) else belief

    def discount(self, factor: float) -> None:
        """Record, in constant time, that the belief has forgotten by this factor."""
        self._scale *= factor
        if self._scale < 1e-100:
            self._settle()

    @in_float64
    def restore(self, belief: Belief, prior: Belief, factor: float, now: float) -> Belief:
        """Undo forgetting by `factor`, after the clock was set back to `now`. No row exceeds its full weight.

        The belief is fitted again, since forgetting has cost it precision that the history still has.
        """
        rows = self.rows
        rows = rows._replace(weight=np.minimum(rows.weight / factor, rows.count), time=np.minimum(rows.time, now))
        belief = self._relearned(belief, prior, rows, factor)
        self._buffer = rows
        return belief

    @in_float64
    def reset_arms(self, belief: Belief, which: np.ndarray) -> Belief:
        """Return these arms to the prior. Their rows leave the window, but keep informing shared parameters."""
        belief = checked(self.inference.reset_arms(belief, which))
        if (theirs := which[self.rows.arm]).any():
            self._keep(self.rows.take(~theirs), len(self._buffer.arm))
        return belief

    @in_float64
    def moved_to(self, belief: Belief, prior: Belief) -> Belief:
        """The belief on the arms of `prior`."""
        if (moved := self.inference.moved_to(belief, prior)) is not None:
            return checked(moved)
        if not self.complete:
            raise ValueError(
                f"{type(self.inference).__name__} can only take a new arm by learning every row again, and the history "
                "does not hold them all; define its moved_to()"
            )
        return self._relearned(belief, prior, self.rows, 1.0)

    def copy(self) -> Self:
        """An independent history."""
        self._settle()
        twin = copy.copy(self)
        twin._buffer = self.rows  # Full, so the twin's first new row moves it to arrays of its own.
        return twin

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The whole state, by name."""
        return named_leaves(self._state())

    def load(self, arrays: Mapping[str, np.ndarray]) -> Self:
        """Take the state that `to_arrays` gave."""
        self._set_state(
            jax.tree.map(np.array, with_named_leaves(self._state(), {"from_prior": np.array(True), **arrays}))
        )
        return self

    def _state(self) -> dict[str, PyTree]:
        counters = np.array([self.count, self._refitted_at, self._credit, self.due])
        return {"rows": self.rows, "counters": counters, "from_prior": self.from_prior}

    def _set_state(self, state: dict[str, PyTree]) -> None:
        self._buffer, self._held = state["rows"], len(state["rows"].arm)
        self.count, self._refitted_at, self._credit, self.due = state["counters"].tolist()
        self.from_prior = bool(state["from_prior"])

    def _can_refit(self, more: int) -> bool:
        """Whether a refit after this many more rows would have all that the belief has learned."""
        return self.inference.refits and self.complete and self._held + more <= self.capacity

    def _added(self, belief: Belief, rows: Rows) -> Belief:
        """Learn and store rows, without a refit."""
        belief = checked(self.inference.learn(belief, rows))
        self._store(rows, belief)
        return belief

    def _relearned(self, belief: Belief, prior: Belief, rows: Rows, factor: float) -> Belief:
        """The belief fitted to `rows`, which replace the window after forgetting by `factor` was undone."""
        return checked(self.inference.learn(prior, rows))

    @property
    def _budget(self) -> int:
        """The rows that early refits may still process."""
        return min(self._credit + _CREDIT * (self.count - self._refitted_at), _CREDIT * (self._held + _REFIT_OVERHEAD))

    def _settle(self) -> None:
        """Apply the pending forgetting factor to the stored weights and evidence."""
        if self._scale != 1:
            self._buffer = self._buffer._replace(weight=self._buffer.weight * self._scale)
            self._folded = None if self._folded is None else jax.tree.map(np.array, self._folded * self._scale)
            self._scale = 1.0

    def _note_refit(self, belief: Belief, spent: int = 0) -> None:
        self._credit, self._refitted_at = self._budget - spent, self.count
        # Rows are folded at the last refit's mode, so a long history is refitted at least once a window.
        self.due = min(next_checkpoint(self.count), self.count + self.capacity // 2)

    def _leaving(self, more: int) -> int:
        """How many of the oldest rows must leave the window for this many more. Some may be among the new ones."""
        total = self._held + more
        return 0 if total <= self.capacity else total - self.capacity * 3 // 4

    def _store(self, rows: Rows, belief: Belief | None) -> None:
        """Add rows to the window. `belief` has learned them, and is None if it is not at hand."""
        self._settle()
        leaving = self._leaving(len(rows.arm))
        self.count += len(rows.arm)
        rows = rows.take(slice(max(leaving - self._held, 0), None))
        total = max(self._held - leaving, 0) + len(rows.arm)
        if leaving or total > len(self._buffer.arm):
            self._keep(self.rows.take(slice(leaving, None)), padded_size(total))
        for buffer, part in zip(self._buffer, rows, strict=True):
            buffer[self._held : total] = part
        self._held = total

    def _keep(self, rows: Rows, size: int) -> None:
        self._held = len(rows.arm)
        self._buffer = Rows._make(np.zeros((size, *part.shape[1:]), part.dtype) for part in rows)
        for buffer, part in zip(self._buffer, rows, strict=True):
            buffer[: self._held] = part
