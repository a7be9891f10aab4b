"""The histories of a chunk's runs, side by side, for beliefs that are relinearised at shared checkpoints."""

from typing import Any

import jax
import numpy as np

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History
from bayesbandits.linalg import LAPACK_TURN
from bayesbandits.numerics import padded_size
from bayesbandits.simulation import rounds as compiled

_LEAST_ROWS = 512


def blank_rows(history: History, rounds: int) -> Rows:
    """One run's rows before its first round. Their length never changes, so that one program makes every refit."""
    held = history.rows
    return held.padded(padded_size(len(held.arm) + rounds, _LEAST_ROWS))


class Histories:
    """Every run's rows: those of the history that it starts from, and then up to `rounds` of its own."""

    def __init__(self, history: History, rounds: int, runs: int) -> None:
        self.rows, self.folded = jax.tree.map(
            lambda leaf: np.repeat(np.asarray(leaf)[None], runs, axis=0), (blank_rows(history, rounds), history.folded)
        )
        self._held = len(history.rows.arm)

    def append(self, rows: Rows) -> None:
        """Add a block of rounds, runs first."""
        start, self._held = self._held, self._held + rows.arm.shape[1]
        for buffer, part in zip(self.rows, rows, strict=True):
            buffer[:, start : self._held] = part

    def refit(self, beliefs: Belief) -> Belief:
        """The beliefs, relinearised on their rows."""
        # JAX may read the buffers in place, so it must finish before they change.
        with LAPACK_TURN:
            return jax.block_until_ready(compiled.refit(beliefs, self.rows, self.folded))

    def program(self, beliefs: Any) -> Any:
        """The lowered program that `refit` calls."""
        return compiled.refit.lower(beliefs, self.rows, self.folded)
