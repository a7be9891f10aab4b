"""The histories of a chunk's runs, side by side, for beliefs that are relinearised at shared checkpoints."""

from typing import Any

import jax
import numpy as np

from bayesbandits.beliefs.protocol import Belief, Rows
from bayesbandits.simulation import rounds as compiled
from bayesbandits.simulation.entries import Entry


def _rung(rows: int) -> int:
    """The padded length for this many rows. Rungs lie far apart, because each one is a compile."""
    size = 64
    while size < rows:
        size *= 8
    return size


class Replay:
    """Every run's rows, which start as those of the entry's own history."""

    def __init__(self, entry: Entry, runs: int) -> None:
        def for_each_run(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (runs, *np.shape(leaf))), tree)

        self.parts = [for_each_run(entry.history.rows)]
        self.folded = for_each_run(entry.history.folded)

    def append(self, rows: Rows) -> None:
        """Add a block of rounds, runs first."""
        self.parts.append(rows)

    def refit(self, beliefs: Belief) -> Belief:
        """The beliefs, relinearised on their rows."""
        self.parts = [Rows._make(np.concatenate(part, axis=1) for part in zip(*self.parts, strict=True))]
        return compiled.refit(beliefs, self._padded(self.parts[0]), self.folded)

    def programs(self, beliefs: Any, checkpoints: list[int]) -> list[Any]:
        """The lowered programs that refits after these numbers of rounds will call."""
        held = self.parts[0]
        sizes = {_rung(held.arm.shape[1] + rounds) for rounds in checkpoints}
        return [
            compiled.refit.lower(
                beliefs,
                Rows._make(jax.ShapeDtypeStruct((len(part), size, *part.shape[2:]), part.dtype) for part in held),
                self.folded,
            )
            for size in sizes
        ]

    def _padded(self, rows: Rows) -> Rows:
        count = rows.arm.shape[1]
        index = np.arange(_rung(count))
        padded = Rows._make(part.take(index, axis=1, mode="clip") for part in rows)
        return padded._replace(weight=padded.weight * (index < count))
