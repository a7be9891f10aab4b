"""Many rows against one belief, in chunks of a few fixed sizes so that compiles stay few."""

import functools
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from bayesbandits import step
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Status
from bayesbandits.numerics import in_float64, same_types
from bayesbandits.planners.protocol import PROPENSITY_DRAWS, Memory, Planner, Situation
from bayesbandits.planners.thompson import Thompson
from bayesbandits.planners.ucb import UCB
from bayesbandits.runtime.programs import decision_key

_SMALL_CHUNK, _LARGE_CHUNK = 32, 512
_NUMBERS_PER_CHUNK = 2**21
_ALLOCATION_STEPS = 4096
# The multiplications behind a batch's exact spreads, and the share of rows that bounds must settle, to be worth trying.
_WORTH_SCREENING, _LEAST_SETTLED = 2**29, 0.4
# The scores that move one way with an arm's own spread, so that bounds on that are bounds on them.
_MONOTONE = (UCB.scores, Thompson.scores)

_for_block = in_float64(jax.jit(step.for_block))
_spread_bounds = in_float64(jax.jit(lambda belief, fine: belief.spread_bounds(fine), static_argnums=1))

# From the planner, one row's situation, the seed and that row's own values, to a result and the next memory.
_Task = Callable[..., tuple[Array, Memory]]


def _choose(
    planner: Planner, situation: Situation, seed: Array, number: Array, arm: Array | int = -1
) -> tuple[Array, Memory]:
    """The arm and its propensity."""
    info, memory = step.act(planner, situation, decision_key(seed, number), arm)
    return jnp.stack([info.arm.astype(float), info.propensity]), memory


def _screen(planner: Planner, situation: Situation, seed: Array, number: Array) -> tuple[Array, Memory]:
    """The arm that `_choose` would play, if the bounds from a pair of beliefs leave only one; else `NO_ARM`."""
    key, available = step.round_keys(decision_key(seed, number))[0], situation.available
    pair = (step.anticipating(situation._replace(belief=belief)) for belief in situation.belief())  # type: ignore[operator]
    one, other = (planner.scores(each, key) for each in pair)
    floor = jnp.max(jnp.where(available, jnp.minimum(one, other), -jnp.inf))
    rivals = available & ~(jnp.maximum(one, other) < floor - 1e-9 * jnp.abs(floor))
    sure = (rivals.sum() == 1) & jnp.isfinite(floor)
    return jnp.where(sure, jnp.sum(rivals * jnp.arange(rivals.size)), Status.NO_ARM), situation.memory


def _propensity(planner: Planner, situation: Situation, seed: Array, number: Array, arm: Array) -> tuple[Array, Memory]:
    key = decision_key(seed, number)
    return step.propensity(planner, situation, arm, key), step.advance(planner, situation, arm, step.round_keys(key)[2])


def _probabilities(planner: Planner, situation: Situation, seed: Array, number: Array) -> tuple[Array, Memory]:
    return step.probabilities(planner, situation, decision_key(seed, number)), situation.memory


def _allocate(
    planner: Planner, situation: Situation, seed: Array, number: Array, copies: Array
) -> tuple[Array, Memory]:
    """Each arm's chance in a decision that stands for several, and the memory with those shared out by the chances."""
    key, pending = decision_key(seed, number), situation.pending
    chances = step.probabilities(planner, situation, key)
    memory = step.advance(planner, situation, step.pick(chances, situation.available, key), key)
    if pending is None:
        return chances, memory
    return chances, memory._replace(pending=pending._replace(count=pending.count + copies * chances))


def _observe(planner: Planner, situation: Situation, seed: Array, arm: Array, outcome: Array) -> tuple[Array, Memory]:
    return arm, Memory(planner.observe(situation, arm, outcome), situation.pending)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _chunk(
    task: _Task, planner: Planner, in_turn: bool, shared: Situation, seed: Array, rows: list[Array], count: Array
) -> tuple[Array, Memory]:
    def one(row: list[Array], memory: Memory) -> tuple[Array, Memory]:
        context, available, *values = row
        return task(planner, shared._replace(context=context, available=available).remembering(memory), seed, *values)

    if not in_turn:
        return jax.vmap(lambda row: one(row, shared.memory)[0])(rows), shared.memory
    traced = jax.jit(lambda index, memory: one([part[index] for part in rows], memory))

    def turn(index: Array, carry: tuple[Array, Memory]) -> tuple[Array, Memory]:
        result, memory = traced(index, carry[1])
        return same_types((carry[0].at[index].set(result.astype(float)), memory), carry)

    results = jnp.zeros((len(rows[0]), *traced.eval_shape(count, shared.memory)[0].shape))
    return jax.lax.fori_loop(jnp.zeros_like(count), count, turn, (results, shared.memory))


@in_float64
def _over_rows(
    task: _Task, planner: Planner, situation: Situation, seed: int, *values: np.ndarray, in_turn: bool, draws: int = 1
) -> tuple[np.ndarray, Memory]:
    """Run a task on each row of a situation whose `context` and `available` have a leading axis of rows."""
    columns: tuple[Array | np.ndarray, ...] = (situation.context, situation.available, *values)
    count, arms = situation.available.shape
    per_row = arms * (situation.context.shape[-1] + 8)
    if isinstance(belief := situation.belief, Belief):
        per_row = max(per_row, arms * belief.values_per_arm, draws * belief.values_per_draw)
    fitting = max(1, _NUMBERS_PER_CHUNK // per_row)
    size = min(_LARGE_CHUNK if in_turn or count > 4 * _SMALL_CHUNK else _SMALL_CHUNK, 1 << fitting.bit_length() - 1)
    shared, results = situation._replace(context=None, available=None), []  # type: ignore[arg-type]
    for start in range(0, count, size):
        held = min(size, count - start)
        index = slice(start, start + size) if held == size else np.minimum(start + np.arange(size), count - 1)
        result, memory = _chunk(task, planner, in_turn, shared, seed, [part[index] for part in columns], np.int64(held))
        shared = shared.remembering(memory)
        results.append(result)
    return np.concatenate(results)[:count], shared.memory


def _draws(planner: Planner) -> int:
    return 1 if step.has_free_propensity(planner) else PROPENSITY_DRAWS


def choose(
    planner: Planner, situation: Situation, seed: int, first: int, known_arms: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, Memory]:
    """The arms of decisions numbered from `first`, their propensities if those are free, and the memory after them.

    With `known_arms`, a planner that has a memory only follows those decisions.
    """
    numbers, pending = first + np.arange(len(situation.context)), situation.pending
    size = step.block_size(planner, len(numbers), situation.belief.n_arms)
    if size == 1 and (step.advances(planner) or pending is not None):
        known = np.full(len(numbers), -1) if known_arms is None else known_arms
        found, memory = _over_rows(_choose, planner, situation, seed, numbers, known, in_turn=True)
        return found[:, 0].astype(int), found[:, 1], memory
    if known_arms is not None and pending is not None:
        memory = Memory(situation.state, pending.after_many(np.asarray(situation.context), known_arms))
        return known_arms, np.full(len(numbers), np.nan), memory
    arms, propensities, bounds = np.empty(len(numbers), int), np.ones(len(numbers)), None
    for start in range(0, len(numbers), size):
        rows = slice(start, start + size)
        seen = None if pending is None else _for_block(_part(situation, start)._replace(pending=pending))
        left = _part(situation, rows)._replace(pending=seen)
        bounds = _useful_bounds(planner, situation._replace(pending=seen), seed, numbers) if bounds is None else bounds
        open_rows = numbers[rows] - first
        for pair in bounds:
            if len(open_rows):
                found = _over_rows(
                    _screen, planner, left._replace(belief=pair), seed, first + open_rows, in_turn=False
                )[0]
                arms[open_rows], unsettled = found, found == Status.NO_ARM
                left, open_rows = _part(left, unsettled), open_rows[unsettled]
        if len(open_rows):
            found = _over_rows(_choose, planner, left, seed, first + open_rows, in_turn=False)[0]
            arms[open_rows], propensities[open_rows] = found.T
        if pending is not None:
            pending = pending.after_many(np.asarray(situation.context[rows]), np.maximum(arms[rows], 0))
    return arms, propensities, Memory(situation.state, pending)


def _useful_bounds(planner: Planner, situation: Situation, seed: int, numbers: np.ndarray) -> list[PyTree]:
    """The bounds on the spread, coarse and then fine, that settle enough of these rows to be worth trying."""
    useful, share = [], 1.0
    size = situation.context.size * situation.context.shape[-1] * situation.belief.n_arms
    if situation.context.ndim > 2 or type(planner).scores not in _MONOTONE:
        return []
    sample, numbers = _part(situation, slice(_LARGE_CHUNK)), numbers[:_LARGE_CHUNK]
    for fine in (False, True):
        if size * share < _WORTH_SCREENING or (pair := _spread_bounds(situation.belief, fine)) is None:
            break
        unsettled = _over_rows(_screen, planner, sample._replace(belief=pair), seed, numbers, in_turn=False)[0] < 0
        if 1 - unsettled.mean() >= _LEAST_SETTLED:
            useful.append(pair)
            sample, numbers, share = _part(sample, unsettled), numbers[unsettled], share * unsettled.mean()
    return useful


def _part(situation: Situation, rows: np.ndarray | slice | int | None) -> Situation:
    return situation._replace(context=situation.context[rows], available=situation.available[rows])


def probabilities(planner: Planner, situation: Situation) -> np.ndarray:
    """Each arm's chance in each row, if that row were the next decision."""
    numbers = np.arange(len(situation.context))
    return _over_rows(_probabilities, planner, situation, 0, numbers, in_turn=False, draws=_draws(planner))[0]


def allocation(planner: Planner, situation: Situation, count: int) -> np.ndarray:
    """Each arm's expected share of this many decisions, all for the one request of a situation."""
    steps = min(count, _ALLOCATION_STEPS) if step.advances(planner) or planner.sees_pending else 1
    repeated = _part(situation._replace(pending=_for_block(situation)), np.newaxis)
    repeated = _part(repeated, np.zeros(steps, int))
    values = np.arange(steps), np.full(steps, count / steps)
    return _over_rows(_allocate, planner, repeated, 0, *values, in_turn=True, draws=_draws(planner))[0].mean(0)


def observe(planner: Planner, situation: Situation, arms: np.ndarray, outcomes: np.ndarray) -> PyTree:
    """The planner's state after these outcomes."""
    return _over_rows(_observe, planner, situation, 0, arms, outcomes, in_turn=True)[1].state


class Batch:
    """What a batch of decisions was made from, kept until their propensities are read."""

    def __init__(
        self, planner: Planner, situation: Situation, seed: int, first: int, arms: np.ndarray, propensities: np.ndarray
    ) -> None:
        self._inputs = None if step.has_free_propensity(planner) else (planner, situation, seed, arms)
        self._first, self._propensities = first, propensities
        self._lock = threading.Lock()

    def keep(self, contexts: np.ndarray) -> None:
        """Read the contexts from this copy of them, since their caller may change its own."""
        if self._inputs is not None:
            planner, situation, seed, arms = self._inputs
            self._inputs = (planner, situation._replace(context=contexts), seed, arms)  # type: ignore[arg-type]

    def propensity(self, number: int) -> float:
        """The chance that this decision's arm had of being chosen."""
        self.resolve()
        return self._propensities.item(number - self._first)

    def propensities(self, numbers: np.ndarray) -> np.ndarray:
        """The same for many decisions."""
        self.resolve()
        return self._propensities[numbers - self._first]

    @in_float64
    def resolve(self) -> None:
        """Compute every propensity now, to free the memory."""
        with self._lock:
            if self._inputs is not None:
                self._propensities, self._inputs = self._computed(*self._inputs), None

    def _computed(self, planner: Planner, situation: Situation, seed: int, arms: np.ndarray) -> np.ndarray:
        rows = spread = np.arange(len(arms))
        in_turn = step.advances(planner) or planner.sees_pending
        if planner.randomised and not in_turn:
            # An estimate takes thousands of draws, so equal rows share one.
            parts = [np.reshape(part, (len(arms), -1)) for part in (situation.context, situation.available, arms)]
            table = np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts])
            _, rows, spread = np.unique(table.view(f"V{table.shape[1]}")[:, 0], return_index=True, return_inverse=True)
            situation = _part(situation, rows)
        values = (self._first + rows, arms[rows])
        found, _ = _over_rows(_propensity, planner, situation, seed, *values, in_turn=in_turn, draws=_draws(planner))
        return found[spread]
