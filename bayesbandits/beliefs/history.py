"""The rows behind a belief: the latest in a window, and older ones folded into evidence."""

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from bayesbandits.beliefs.parametric import Evidence, Parametric
from bayesbandits.beliefs.protocol import Belief, Rows
from bayesbandits.numerics import in_float64, padded_size

_MOST_ROWS = 2**17
_MOST_NUMBERS = 2**21
_CHUNK = 2**14
# Each row earns this many rows of early refitting, which keeps the mean cost of a round constant.
_CREDIT = 8
_REFIT_OVERHEAD = 256
# Checkpoints lie close together up to here.
_FIRST_EARLY_REFIT = 64


def next_checkpoint(count: int) -> int:
    """The first number of rows above `count` at which a belief is relinearised. They grow by half each time."""
    checkpoint = 2
    while checkpoint <= count:
        checkpoint += checkpoint // 2
    return checkpoint


def rung(rows: int) -> int:
    """The padded length for this many rows. Rungs lie far apart, since each is a compile and padding is skipped."""
    return 2 ** (4 * math.ceil((math.log2(max(rows, 1024)) - 2) / 4) + 2) if rows <= 2**14 else padded_size(rows, 2**17)


def chunks(rows: Rows) -> Iterator[Rows]:
    """The rows in padded pieces of a few sizes."""
    for start in range(0, len(rows.arm), _CHUNK):
        piece = rows.take(slice(start, start + _CHUNK))
        yield piece if len(piece.arm) == _CHUNK else piece.padded(rung(len(piece.arm)))


class History:
    """Up to `capacity` recent rows, and the evidence of all earlier ones.

    Methods that take a belief return the next one. If they raise, the history is as it was.

    Attributes:
        capacity: the most rows in the window: 131,072, or fewer for contexts wider than 12.
        count: the rows learned, in the window or not.
        due: the count at which the next refit is scheduled.
    """

    @in_float64
    def __init__(self, belief: Belief, width: int) -> None:
        self.capacity = min(_MOST_ROWS, max(4096, padded_size(_MOST_NUMBERS // (width + 4) + 1) // 2))
        self.count = 0
        # Stored weights and evidence are to be multiplied by this.
        self._scale = 1.0
        self._folded: Evidence = _on_host(belief.evidence()) if isinstance(belief, Parametric) else None
        # Where the rows that leave the window are linearised. It is on the host, since drivers donate their arrays.
        self._reference = _on_host(belief)
        self._buffer = Rows(np.empty((0, width)), np.empty(0, int), *np.empty((3, 0)))
        self._held = self._refitted_at = self._credit = 0
        self.due = next_checkpoint(0)

    @property
    def rows(self) -> Rows:
        """The window, oldest first. Later calls do not change these arrays."""
        self._settle()
        return self._buffer.take(slice(self._held))

    @property
    def folded(self) -> Evidence:
        """The evidence of rows that have left the window; None for a belief that has no such summary."""
        self._settle()
        return self._folded

    @property
    def complete(self) -> bool:
        """Whether the window holds every row that was learned."""
        return self._held == self.count and (self.folded is None or not self.folded.weight > 0)

    @property
    def start(self) -> Belief:
        """The belief before the rows in the window."""
        return self._reference if self.folded is None else self._reference.refit(None, self.folded)

    def append(self, rows: Rows) -> None:
        """Record one row, or a block of them, that the belief has already learned."""
        if getattr(rows.arm, "ndim", 0) == 0 and self._held < len(self._buffer.arm):
            context, arm, value, outcome, weight = self._buffer
            at = self._held
            context[at], arm[at], value[at], outcome[at], weight[at] = rows
            if self._scale != 1:
                weight[at] /= self._scale
            self._held += 1
            self.count += 1
            return
        rows = Rows._make(np.asarray(part)[None] if np.ndim(rows.arm) == 0 else np.asarray(part) for part in rows)
        self._store(rows, *self._overflow(self._reference, rows))

    def refit_due(self, drifted: Any = False) -> bool:
        """Whether the belief should be relinearised now: at a checkpoint, or after drifting if that is affordable."""
        if not self._reference.relinearises:
            return False
        if self.count >= self.due:
            return True
        return bool(drifted) and self.count > _FIRST_EARLY_REFIT and self._budget >= self._held + _REFIT_OVERHEAD

    @in_float64
    def refit(self, belief: Any) -> Any:
        """The belief, relinearised on the window."""
        spent = (self._held + _REFIT_OVERHEAD) * (self.count < self.due)
        try:
            belief = _checked(belief.refit(self.rows.padded(rung(self._held)), self.folded))
        finally:  # A refit that fails is not tried again in every round.
            self._note_refit(belief, spent)
        return belief

    @in_float64
    def learn(self, belief: Any, rows: Rows) -> Any:
        """Record a batch of rows, and return the belief after them."""
        rows, count = Rows._make(map(np.asarray, rows)), len(rows.arm)
        if not count:
            return belief
        if self.folded is None:
            belief = _checked(belief.learn(rows.padded(padded_size(count))))
            self._store(rows, *self._overflow(belief, rows))
        elif belief.relinearises:
            # A small batch beside a long history is filtered in, so that its cost follows its own size.
            refit = 16 * count >= self._held or self.count + count >= self.due
            if refit:
                together = _joined(self.rows, rows)
                belief = _checked(belief.refit(together.padded(rung(len(together.arm))), self.folded))
            else:
                belief = _checked(_filtered(belief, rows.padded(rung(count)), count))
            self._store(rows, *self._overflow(belief, rows))
            if refit:
                self._note_refit(belief)
            elif self.refit_due(belief.drifted):
                belief = self.refit(belief)
        else:
            for piece in chunks(rows._replace(context=rows.context[:, :0])):
                belief = belief.prepared_for(piece)
            leaving, folded, early = self._overflow(belief, rows)
            evidence = _summed(belief, rows.take(slice(max(leaving - self._held, 0), None)), early)
            belief = _checked(belief.absorb(evidence))
            self._store(rows, leaving, folded, early)
            self._reference = _on_host(belief)
        return belief

    @in_float64
    def count_folded(self, belief: Parametric, count: int, recent: Rows | None = None) -> None:
        """Record that the belief has learned `count` more rows as evidence. The `recent` ones enter the window."""
        if recent is not None:
            kept = _joined(self.rows, recent).take(slice(-self.capacity, None))
            self._keep(kept, padded_size(len(kept.arm)))
        self.count += count
        evidence, window = belief.evidence(), _summed(belief, self.rows, None)
        rest = evidence if window is None else evidence + window * -1.0
        self._folded = _on_host(rest * float(rest.weight > 1e-9 * evidence.weight))
        self._note_refit(belief)

    @in_float64
    def forget(self, belief: Any, factor: float) -> Any:
        """Multiply the weight of everything learned by `factor`."""
        belief = _checked(belief.forget(factor))
        self.discount(factor)
        return belief

    def discount(self, factor: float) -> None:
        """Record, in constant time, that the belief has forgotten by this factor."""
        self._scale *= factor
        if self._scale < 1e-100:
            self._settle()

    @in_float64
    def restore(self, belief: Any, prior: Belief, factor: float) -> Any:
        """Undo forgetting by `factor`. Rows that were learned since then keep their full weight, and gain no more.

        The belief is fitted again, since it has lost the digits that the history still has.
        """
        rows, folded = self.rows, self.folded
        weight = rows.weight / factor
        rows = rows._replace(weight=np.minimum(weight, 1))
        if folded is None:
            belief = _checked(prior.learn(rows.padded(padded_size(self._held))))
        else:
            # If even the window's oldest row is new, so are some of the folded ones.
            folded = folded if (weight[:1] > 2).any() else _on_host(folded * (1 / factor))
            belief = _checked(belief.refit(rows.padded(rung(self._held)), folded))
            self._note_refit(belief)
        self._buffer, self._folded = rows, folded
        return belief

    @in_float64
    def reset_arms(self, belief: Any, which: np.ndarray) -> Any:
        """Return these arms to the prior. Their rows leave the window, but keep informing shared parameters."""
        which = np.asarray(which, bool)
        reset, theirs = _checked(belief.reset_arms(which)), which[self.rows.arm]
        if self.folded is not None:
            if not belief.structure.own and belief.arms.shape[1] == 2:
                return reset  # A row's own number says all that the model reads of its arm.
            evidence = _summed(belief, self.rows.take(theirs), self.folded)
            self._folded = _on_host(belief.without_arms(evidence, which))
        if theirs.any():
            self._keep(self.rows.take(~theirs), len(self._buffer.arm))
        self._reference = _on_host(reset)
        return reset

    @in_float64
    def moved_to(self, belief: Any, prior: Any) -> Any:
        """The belief on the arms of `prior`."""
        moved = _checked(belief.moved_to(prior))
        if self.folded is not None:
            self._folded = _on_host(belief.carried_to(self.folded, prior))
        self._reference = _on_host(moved)
        return moved

    def copy(self) -> Self:
        """An independent history."""
        self._settle()
        twin = copy.copy(self)
        twin._buffer = self.rows  # Full, so the twin's first new row moves it to arrays of its own.
        return twin

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The whole state, by name."""
        counters = np.array([self.count, self._refitted_at, self._credit, self.due])
        state = {"rows": self.rows, "folded": self.folded, "reference": self._reference, "counters": counters}
        return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(state)}

    @classmethod
    def from_arrays(cls, prior: Belief, width: int, arrays: dict[str, np.ndarray]) -> Self:
        """The inverse of `to_arrays`."""
        history = cls(prior, width)
        state = {"rows": history.rows, "folded": history.folded, "reference": history._reference, "counters": 0}
        state = jax.tree.map_with_path(lambda path, _: np.array(arrays[_name(path)]), state)
        history._buffer, history._folded, history._reference = state["rows"], state["folded"], state["reference"]
        history._held = len(history._buffer.arm)
        history.count, history._refitted_at, history._credit, history.due = state["counters"].tolist()
        return history

    @property
    def _budget(self) -> int:
        return min(self._credit + _CREDIT * (self.count - self._refitted_at), _CREDIT * (self._held + _REFIT_OVERHEAD))

    def _settle(self) -> None:
        if self._scale != 1:
            self._buffer = self._buffer._replace(weight=self._buffer.weight * self._scale)
            self._folded = None if self._folded is None else _on_host(self._folded * self._scale)
            self._scale = 1.0

    def _note_refit(self, belief: Belief, spent: int = 0) -> None:
        self._credit, self._refitted_at = self._budget - spent, self.count
        # Rows are folded at the last refit's mode, so a long history is refitted at least once a window.
        self.due = min(next_checkpoint(self.count), self.count + self.capacity // 2)
        self._reference = _on_host(belief)

    @in_float64
    def _overflow(self, belief: Any, rows: Rows) -> tuple[int, Evidence, Evidence]:
        """How many of the oldest rows must leave for these, the folded evidence then, and the new rows' part of it."""
        total = self._held + len(rows.arm)
        leaving = 0 if total <= self.capacity else total - self.capacity * 3 // 4
        if not leaving or self.folded is None:
            return leaving, self.folded, None
        early = _summed(belief, rows.take(slice(max(leaving - self._held, 0))), None)
        folded = _summed(belief, self.rows.take(slice(leaving)), self.folded)
        return leaving, _on_host(folded if early is None else folded + early), early

    def _store(self, rows: Rows, leaving: int, folded: Evidence, _: Evidence) -> None:
        self._settle()
        self.count += len(rows.arm)
        rows = rows.take(slice(max(leaving - self._held, 0), None))
        total = max(self._held - leaving, 0) + len(rows.arm)
        if leaving or total > len(self._buffer.arm):
            self._keep(self.rows.take(slice(leaving, None)), padded_size(total))
        for buffer, part in zip(self._buffer, rows, strict=True):
            buffer[self._held : total] = part
        self._held, self._folded = total, folded

    def _keep(self, rows: Rows, size: int) -> None:
        self._held = len(rows.arm)
        self._buffer = Rows._make(np.zeros((size, *part.shape[1:]), part.dtype) for part in rows)
        for buffer, part in zip(self._buffer, rows, strict=True):
            buffer[: self._held] = part


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


def _joined(first: Rows, second: Rows) -> Rows:
    return Rows._make(np.concatenate(pair) for pair in zip(first, second, strict=True))


def _summed(belief: Parametric, rows: Rows, total: Evidence) -> Evidence:
    for piece in chunks(rows):
        total = belief.summarise(piece) if total is None else total + belief.summarise(piece)
        jax.block_until_ready(total)  # So that each piece reuses the memory of the last.
    return total


def _checked(belief: Any) -> Any:
    if not _healthy(belief):
        raise ValueError(f"nothing was learned: {belief.failure}")
    return belief


_healthy = jax.jit(lambda belief: belief.healthy)


@jax.jit
def _filtered(belief: Belief, rows: Rows, count: int) -> Belief:
    return jax.lax.fori_loop(0, count, lambda row, belief: belief.condition(rows.take(row)), belief)
