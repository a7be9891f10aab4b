"""One entry's runs, played a chunk at a time: the host's loop around the compiled blocks of rounds."""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import PyTree

from bayesbandits import step
from bayesbandits.data.records import Rows, Status
from bayesbandits.jax_internals import calls_lapack
from bayesbandits.linalg import LAPACK_TURN
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Memory
from bayesbandits.simulation import batched
from bayesbandits.simulation import rounds as compiled
from bayesbandits.simulation.entries import Entry
from bayesbandits.simulation.refits import OwnHistory, SharedSchedule
from bayesbandits.simulation.rounds import BLOCK, Played, Run, Setup


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """All that a thread or a worker needs to play some of an entry's runs."""

    entry: Entry
    setup: Setup
    memory: Memory
    rounds: int
    delay: int
    refits: list[int]  # the numbers of outcomes after which the beliefs are relinearised
    chunk: int
    record: bool

    @functools.cached_property
    @in_float64
    def programs(self) -> list[jax.stages.Lowered]:
        """Every program that `play` will call, lowered, so that they can be compiled ahead and side by side."""
        start = (self.setup, self.entry.belief, self.memory, np.zeros((self.chunk, 3), np.int64))
        runs, zero = compiled.begin.eval_shape(*start), np.int64(0)
        programs = [compiled.begin.lower(*start)]
        if self._is_batched:
            deciding = batched.decide.lower(self.setup, runs, zero, zero, zero)
            programs += [deciding, batched.arrive.lower(self.setup, runs, deciding.out_info[1], zero)]
        else:
            programs.append(compiled.advance.lower(self.setup, runs, zero, zero))
        if self.refits:
            programs.append(SharedSchedule(self.entry.history, self.refits, self.chunk).program(runs.belief))
        return programs

    @in_float64
    def play(self, first_run: int, seeds: np.ndarray, tick: Callable[[int], object] = int) -> Played:
        """Play the runs with these seeds, and return their rounds, runs first.

        Without `record`, every field but `regret` and `reward` is empty. `tick` is called with the number of
        new decisions.
        """
        size = len(seeds)
        padded = np.pad(seeds, [(0, self.chunk - size), (0, 0)], "edge")
        with LAPACK_TURN:
            runs = jax.block_until_ready(compiled.begin(self.setup, self.entry.belief, self.memory, padded))
        kept = []
        for played in (self._in_batches if self._is_batched else self._in_turn)(runs, first_run):
            kept.append([np.array(part[:size]) for part in played[: None if self.record else 2]])
            tick(size * played.regret.shape[1])
        parts = [np.concatenate(blocks, axis=1) for blocks in zip(*kept, strict=True)]
        return Played._make(parts + [np.empty(0)] * (len(Played._fields) - len(parts)))

    def _in_turn(self, runs: Run, first_run: int) -> Iterator[Played]:
        histories, first = self._histories(), 0
        while first < self.rounds:
            count = min(BLOCK - first % BLOCK, self.rounds - first, histories.until_refit(first))
            with self._turn:
                runs, log, done, healthy = compiled.advance(self.setup, runs, np.int64(first), np.int64(count))
                played = Played._make(np.asarray(part)[: int(done)].swapaxes(0, 1) for part in log)
            self._check(played, np.asarray(healthy), runs.memory.state, first_run, first)
            first += int(done)
            if first < self.rounds and histories.wants_rows(first):
                runs = runs._replace(belief=histories.after(self._rows(played), runs.belief, first))
            yield played

    def _in_batches(self, runs: Run, first_run: int) -> Iterator[Played]:
        setup, size, histories = self.setup, self.setup.batch, self._histories()
        late, healthy = collections.deque[tuple[int, batched.Batch, Played]](), np.ones(self.chunk, bool)
        for first in range(0, self.rounds, size):
            if len(late) > self.delay:
                made, batch, played = late.popleft()
                # As in `Agent.observe`, a batch that calls for a refit is learned by that alone.
                is_whole = size > 1 and histories.takes_whole(made + size)
                with self._turn:
                    runs, found = batched.arrive(setup, runs, batch, np.int64(not is_whole))
                    healthy = np.asarray(found)
                if not healthy.all():
                    self._check(played, healthy, runs.memory.state, first_run, made)
                if histories.wants_rows(made + size):
                    belief = histories.after(self._rows(played), runs.belief, made + size, is_learned=not is_whole)
                    runs = runs._replace(belief=belief)
            count = min(size, self.rounds - first)
            block = step.block_size(setup.planner, count, self.entry.belief.n_arms)
            with self._turn:
                runs, batch = batched.decide(setup, runs, *np.array([first, count, block], np.int64))
                played = Played._make(np.asarray(part)[:, :count] for part in batch.played)
            self._check(played, healthy, runs.memory.state, first_run, first)
            late.append((first, batch, played))
            yield played

    @property
    def _is_batched(self) -> bool:
        return self.setup.batch > 1 or self.delay > 0

    @functools.cached_property
    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """To be held while rounds are played."""
        rounds = self.programs[1 : 2 + self._is_batched]
        return LAPACK_TURN if any(map(calls_lapack, rounds)) else contextlib.nullcontext()

    def _histories(self) -> SharedSchedule | OwnHistory:
        history = self.entry.history
        return OwnHistory(history) if history.refits_singly else SharedSchedule(history, self.refits, self.chunk)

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


def bytes_of(tree: PyTree) -> int:
    """The memory that a pytree's arrays take."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(lambda: tree)))
