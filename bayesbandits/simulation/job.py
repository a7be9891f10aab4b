"""One entry's runs, played a chunk at a time: the host's loop around the compiled blocks of rounds."""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Rows, Status
from bayesbandits.inference.history import History
from bayesbandits.jax_internals import calls_lapack
from bayesbandits.linalg import LAPACK_TURN
from bayesbandits.numerics import in_float64, padded_size
from bayesbandits.simulation import rounds as compiled
from bayesbandits.simulation.entries import Entry
from bayesbandits.simulation.rounds import BLOCK, Played, Setup

# The shortest buffer of rows that a refit is compiled for.
_LEAST_ROWS = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """All that a thread or a worker needs to play some of an entry's runs."""

    entry: Entry
    setup: Setup
    state: PyTree
    rounds: int
    refits: list[int]  # the numbers of rounds after which the beliefs are relinearised
    chunk: int
    record: bool

    @functools.cached_property
    @in_float64
    def programs(self) -> list[jax.stages.Lowered]:
        """Every program that `play` will call, lowered, so that they can be compiled ahead and side by side."""
        start = (self.setup, self.entry.belief, self.state, np.zeros((self.chunk, 2), np.int64))
        runs = compiled.begin.eval_shape(*start)
        programs = [compiled.begin.lower(*start), compiled.advance.lower(self.setup, runs, np.int64(0), np.int64(0))]
        if self.refits:
            programs.append(self._histories().program(runs.belief))
        return programs

    @in_float64
    def play(self, first_run: int, seeds: np.ndarray, tick: Callable[[int], object] = int) -> Played:
        """Play the runs with these seeds, and return their rounds, runs first.

        Without `record`, every field but `regret` is empty. `tick` is called with the number of new decisions.
        """
        size = len(seeds)
        padded = np.pad(seeds, [(0, self.chunk - size), (0, 0)], "edge")
        with LAPACK_TURN:
            runs = jax.block_until_ready(compiled.begin(self.setup, self.entry.belief, self.state, padded))
        histories, kept = self._histories() if self.refits else None, []
        for first, last in itertools.pairwise(sorted({*range(0, self.rounds, BLOCK), *self.refits, self.rounds})):
            with LAPACK_TURN if self._rounds_call_lapack else contextlib.nullcontext():
                runs, log, healthy = compiled.advance(self.setup, runs, np.int64(first), np.int64(last - first))
                played = Played._make(np.asarray(part)[: last - first].swapaxes(0, 1) for part in log)
            self._check(played, np.asarray(healthy), runs.state, first_run, first)
            if histories and last <= self.refits[-1]:
                histories.append(self._rows(played))
                if last in self.refits:
                    runs = runs._replace(belief=histories.refit(runs.belief))
            kept.append([np.array(part[:size]) for part in played[: None if self.record else 1]])
            tick(size * (last - first))
        parts = [np.concatenate(blocks, axis=1) for blocks in zip(*kept, strict=True)]
        return Played(*parts) if self.record else Played(parts[0], *[np.empty(0)] * 3)

    @functools.cached_property
    def _rounds_call_lapack(self) -> bool:
        return calls_lapack(self.programs[1])

    def _histories(self) -> Histories:
        return Histories(self.entry.history, self.refits[-1], self.chunk)

    def _rows(self, played: Played) -> Rows:
        value = self.entry.model.arms.table.value[played.arm]
        return Rows.of(played.context, played.arm, value, played.outcomes)

    def _check(self, played: Played, healthy: np.ndarray, states: PyTree, first_run: int, first_round: int) -> None:
        """Turn the first sign of trouble into an error that names its cause."""
        name, model = self.entry.name, self.entry.model
        failed = played.arm == Status.NO_ARM
        # Of several outcomes, NaN is one that is absent.
        unusable = np.isinf(played.outcomes) if len(model.outcomes) > 1 else ~np.isfinite(played.outcomes)
        trouble = failed | unusable.any(-1) | ~np.isfinite(played.regret) | ~healthy[:, None]
        if first_round < BLOCK or trouble.any():
            # Outcomes that the model cannot have appear early, so check the first block, and any that fails.
            rows = self._rows(played).take(np.cumsum(failed, axis=1) == 0)
            if impossible := model.first_impossible(rows):
                raise ValueError(
                    f"{name!r} cannot play here: the environment gave the {impossible.name} {impossible.outcome:g}, "
                    f"which for this model {impossible.problem}; use env.model, or a model of such outcomes"
                )
        for run in np.flatnonzero(trouble.any(axis=1))[:1]:
            round = first_round + (np.argmax(trouble[run]) if healthy[run] else trouble.shape[1] - 1) + 1
            if not healthy[run]:
                cause = self.entry.belief.inference.failure
            elif failed[run, at := round - first_round - 1]:
                state = jax.tree.map(operator.itemgetter(run), states)
                self.setup.planner.check_context(self.setup.plan, played.context[run, at], state)
                cause = "no arm could be chosen: none was available, or the planner's scores were NaN; check both"
            else:
                cause = "the environment's rewards are not finite; check its `rewards`, or narrow the model's priors"
            raise ValueError(f"{name!r} failed in run {first_run + run} by round {round}: {cause}")


def blank_rows(history: History, rounds: int) -> Rows:
    """One run's rows before its first round. They are padded to their final length, so refits compile once."""
    held = history.rows
    return held.padded(padded_size(len(held.arm) + rounds, _LEAST_ROWS))


class Histories:
    """The rows of a chunk's runs, stacked, for beliefs that are refitted at shared checkpoints.

    Each run has the rows of the history that it starts from, and then up to `rounds` of its own.
    """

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

    def program(self, beliefs: Belief) -> jax.stages.Lowered:
        """The lowered program that `refit` calls."""
        return compiled.refit.lower(beliefs, self.rows, self.folded)


def bytes_of(tree: PyTree) -> int:
    """The memory that a pytree's arrays take."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(lambda: tree)))
