"""When and how the beliefs of a chunk's runs are refitted. Beliefs and rows have the runs on their leading axis."""

import bisect

import jax
import numpy as np

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History
from bayesbandits.linalg import LAPACK_TURN
from bayesbandits.numerics import padded_size
from bayesbandits.simulation import rounds as compiled

# The shortest buffer of rows that a refit is compiled for.
_LEAST_ROWS = 512


def blank_rows(history: History, rounds: int) -> Rows:
    """One run's rows before its first round. They are padded to their final length, so refits compile once."""
    held = history.rows
    return held.padded(padded_size(len(held.arm) + rounds, _LEAST_ROWS))


class SharedSchedule:
    """All runs are refitted together, after these numbers of rounds. Each starts with the rows of one history."""

    def __init__(self, history: History, refits: list[int], runs: int) -> None:
        self._refits, self._held = refits, len(history.rows.arm)
        if refits:
            start = blank_rows(history, refits[-1]), history.folded
            self._rows, self._folded = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], runs, 0), start)

    def until_refit(self, played: int) -> int:
        """The most rounds that may follow this many."""
        later = self._refits[bisect.bisect(self._refits, played) :]
        return later[0] - played if later else compiled.BLOCK

    def wants_rows(self, played: int) -> bool:
        """Whether a refit is still to come, or is due, after this many rounds."""
        return played <= max(self._refits, default=0)

    def takes_whole(self, played: int) -> bool:
        """Whether `after` can learn the batch that ends with this round by itself."""
        return played in self._refits

    def after(self, rows: Rows, beliefs: Belief, played: int, is_learned: bool = True) -> Belief:
        """Record a block of rounds, and return the beliefs to go on with."""
        start, self._held = self._held, self._held + rows.arm.shape[1]
        for buffer, part in zip(self._rows, rows, strict=True):
            buffer[:, start : self._held] = part
        if played not in self._refits:
            return beliefs
        # JAX may read the buffers in place, so it must finish before they change.
        with LAPACK_TURN:
            return jax.block_until_ready(compiled.refit(beliefs, self._rows, self._folded))

    def program(self, beliefs: Belief) -> jax.stages.Lowered:
        """The lowered program of a refit."""
        return compiled.refit.lower(beliefs, self._rows, self._folded)


class OwnHistory:
    """The same for a single run, which is refitted when its history says so, as an agent is."""

    def __init__(self, history: History) -> None:
        self._history = history.copy()

    def until_refit(self, played: int) -> int:
        return max(self._history.due - self._history.count, 0) or compiled.BLOCK

    def wants_rows(self, played: int) -> bool:
        return True

    def takes_whole(self, played: int) -> bool:
        return True

    def after(self, rows: Rows, beliefs: Belief, played: int, is_learned: bool = True) -> Belief:
        history, belief = self._history, jax.tree.map(lambda leaf: np.array(leaf)[0], beliefs)
        if is_learned:
            history.extend(rows.take(0))
            if not history.refit_due(belief.inference.wears_out and belief.inference.drifted(belief)):
                return beliefs
        belief = history.refit(belief) if is_learned else history.learn(belief, rows.take(0))
        return jax.tree.map(lambda leaf: jax.device_put(np.array(leaf)[None]), belief)
