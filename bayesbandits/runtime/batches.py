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
from bayesbandits.planners.protocol import PROPENSITY_DRAWS, Planner, Situation
from bayesbandits.planners.thompson import Thompson
from bayesbandits.planners.ucb import UCB
from bayesbandits.runtime.programs import advances, decision_key

_SMALL_CHUNK, _LARGE_CHUNK = 32, 512
_NUMBERS_PER_CHUNK = 2**21
# The multiplications behind a batch's exact spreads, and the share of rows that bounds must settle, to be worth trying.
_WORTH_SCREENING, _LEAST_SETTLED = 2**29, 0.4
# The scores that move one way with an arm's own spread, so that bounds on that are bounds on them.
_MONOTONE = (UCB.scores, Thompson.scores)

_spread_bounds = in_float64(jax.jit(lambda belief, fine: belief.spread_bounds(fine), static_argnums=1))

# From the planner, one row's situation, the seed and that row's own values, to a result and the planner's next state.
_Task = Callable[..., tuple[Array, PyTree]]


def _choose(
    planner: Planner, situation: Situation, seed: Array, number: Array, arm: Array | int = -1
) -> tuple[Array, PyTree]:
    info, state = step.act(planner, situation, decision_key(seed, number), arm)
    return info.arm, state


def _screen(planner: Planner, situation: Situation, seed: Array, number: Array) -> tuple[Array, PyTree]:
    """The arm that `_choose` would play, if the bounds from a pair of beliefs leave only one; else `NO_ARM`."""
    key, available = step.round_keys(decision_key(seed, number))[0], situation.available
    one, other = (planner.scores(situation._replace(belief=belief), key) for belief in situation.belief())  # type: ignore[operator]
    floor = jnp.max(jnp.where(available, jnp.minimum(one, other), -jnp.inf))
    rivals = available & ~(jnp.maximum(one, other) < floor - 1e-9 * jnp.abs(floor))
    sure = (rivals.sum() == 1) & jnp.isfinite(floor)
    return jnp.where(sure, jnp.sum(rivals * jnp.arange(rivals.size)), Status.NO_ARM), situation.state


def _propensity(planner: Planner, situation: Situation, seed: Array, number: Array, arm: Array) -> tuple[Array, PyTree]:
    return step.propensity(planner, situation, arm, decision_key(seed, number)), planner.advance(situation, arm)


def _probabilities(planner: Planner, situation: Situation, seed: Array, number: Array) -> tuple[Array, PyTree]:
    return step.probabilities(planner, situation, decision_key(seed, number)), situation.state


def _observe(planner: Planner, situation: Situation, seed: Array, arm: Array, outcome: Array) -> tuple[Array, PyTree]:
    return arm, planner.observe(situation, arm, outcome)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _chunk(
    task: _Task, planner: Planner, in_turn: bool, shared: Situation, seed: Array, rows: list[Array], count: Array
) -> tuple[Array, PyTree]:
    def one(row: list[Array], state: PyTree) -> tuple[Array, PyTree]:
        context, available, *values = row
        return task(planner, shared._replace(context=context, available=available, state=state), seed, *values)

    if not in_turn:
        return jax.vmap(lambda row: one(row, shared.state)[0])(rows), shared.state

    def turn(index: Array, carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        result, state = one([part[index] for part in rows], carry[1])
        return same_types((carry[0].at[index].set(result.astype(float)), state), carry)

    return jax.lax.fori_loop(0, count, turn, (jnp.zeros(len(rows[0])), shared.state))


@in_float64
def _over_rows(
    task: _Task, planner: Planner, situation: Situation, seed: int, *values: np.ndarray, in_turn: bool, draws: int = 1
) -> tuple[np.ndarray, PyTree]:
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
        result, state = _chunk(task, planner, in_turn, shared, seed, [part[index] for part in columns], held)
        shared = shared._replace(state=state)
        results.append(result)
    return np.concatenate(results)[:count], shared.state


def _draws(planner: Planner) -> int:
    return PROPENSITY_DRAWS if planner.randomised else 1


def choose(
    planner: Planner, situation: Situation, seed: int, first: int, known_arms: np.ndarray | None = None
) -> tuple[np.ndarray, PyTree]:
    """The arms that single decisions numbered from `first` would choose, and the planner's state after them.

    With `known_arms`, a planner that has a state only follows those decisions.
    """
    numbers = first + np.arange(len(situation.context))
    if advances(planner):
        known = np.full(len(numbers), -1) if known_arms is None else known_arms
        arms, state = _over_rows(_choose, planner, situation, seed, numbers, known, in_turn=True)
        return arms.astype(int), state
    arms, left = np.full(len(numbers), int(Status.NO_ARM)), situation
    for fine in (False, True):
        if (found := _screened(planner, left, seed, numbers, fine)) is not None:
            arms[numbers - first], unsettled = found, found == Status.NO_ARM
            left, numbers = _part(left, unsettled), numbers[unsettled]
    if len(numbers):
        arms[numbers - first] = _over_rows(_choose, planner, left, seed, numbers, in_turn=False)[0]
    return arms, situation.state


def _screened(planner: Planner, situation: Situation, seed: int, numbers: np.ndarray, fine: bool) -> np.ndarray | None:
    """The arms that bounds on the spread are enough to find, or None if trying would not pay."""
    contexts, arms = situation.context, situation.belief.n_arms
    large = contexts.ndim == 2 and contexts.size * contexts.shape[1] * arms >= _WORTH_SCREENING
    pair = _spread_bounds(situation.belief, fine) if large and type(planner).scores in _MONOTONE else None
    if pair is None:
        return None
    bounds, sample = situation._replace(belief=pair), slice(_LARGE_CHUNK)
    trial, _ = _over_rows(_screen, planner, _part(bounds, sample), seed, numbers[sample], in_turn=False)
    if np.mean(trial != Status.NO_ARM) < _LEAST_SETTLED:
        return None
    return _over_rows(_screen, planner, bounds, seed, numbers, in_turn=False)[0]


def _part(situation: Situation, rows: np.ndarray | slice) -> Situation:
    return situation._replace(context=situation.context[rows], available=situation.available[rows])


def probabilities(planner: Planner, situation: Situation) -> np.ndarray:
    """Each arm's chance in each row, if that row were the next decision."""
    numbers = np.arange(len(situation.context))
    return _over_rows(_probabilities, planner, situation, 0, numbers, in_turn=False, draws=_draws(planner))[0]


def observe(planner: Planner, situation: Situation, arms: np.ndarray, outcomes: np.ndarray) -> PyTree:
    """The planner's state after these outcomes."""
    return _over_rows(_observe, planner, situation, 0, arms, outcomes, in_turn=True)[1]


class Batch:
    """What a batch of decisions was made from, kept until their propensities are read."""

    def __init__(self, planner: Planner, situation: Situation, seed: int, first: int, arms: np.ndarray) -> None:
        self._inputs: tuple[Planner, Situation, int, np.ndarray] | None = (planner, situation, seed, arms)
        self._first, self._propensities = first, np.empty(0)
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
        if planner.randomised and not advances(planner):
            # An estimate takes thousands of draws, so equal rows share one.
            parts = [np.reshape(part, (len(arms), -1)) for part in (situation.context, situation.available, arms)]
            table = np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts])
            _, rows, spread = np.unique(table.view(f"V{table.shape[1]}")[:, 0], return_index=True, return_inverse=True)
            situation = _part(situation, rows)
        values = (self._first + rows, arms[rows])
        found, _ = _over_rows(
            _propensity, planner, situation, seed, *values, in_turn=advances(planner), draws=_draws(planner)
        )
        return found[spread]
