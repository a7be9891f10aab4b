"""Many rows against one belief, in chunks of a few fixed sizes so that compiles stay few."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayesbandits import step
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import PROPENSITY_DRAWS, Planner, Situation
from bayesbandits.planners.thompson import Thompson
from bayesbandits.planners.ucb import UCB
from bayesbandits.runtime.programs import advances, decision_key, same_types

_SMALL_CHUNK, _LARGE_CHUNK = 32, 512
_NUMBERS_PER_CHUNK = 2**21
# The multiplications behind a batch's exact spreads, and the share of rows that bounds must settle, to be worth trying.
_WORTH_SCREENING, _LEAST_SETTLED = 2**29, 0.4
# The scores that move one way with an arm's own spread, so that bounds on that are bounds on them.
_MONOTONE = (UCB.scores, Thompson.scores)

_bracket = in_float64(jax.jit(lambda belief, fine: belief.bracket(fine), static_argnums=1))

# From the planner, one row's situation, the seed and that row's own values, to a result and the planner's next state.
_Task = Callable[..., tuple[Any, Any]]


def _choose(planner: Planner, situation: Situation, seed: Array, number: Array) -> tuple[Any, Any]:
    return step.act(planner, situation, decision_key(seed, number))


def _screen(planner: Planner, situation: Situation, seed: Array, number: Array) -> tuple[Any, Any]:
    """The arm that `_choose` would play, if the bounds from a pair of beliefs leave only one; else `NO_ARM`."""
    key, available = step.round_keys(decision_key(seed, number))[0], situation.available
    one, other = (planner.scores(situation._replace(belief=belief), key) for belief in situation.belief())  # type: ignore[operator]
    floor = jnp.max(jnp.where(available, jnp.minimum(one, other), -jnp.inf))
    rivals = available & ~(jnp.maximum(one, other) < floor - 1e-9 * jnp.abs(floor))
    sure = (rivals.sum() == 1) & jnp.isfinite(floor)
    return jnp.where(sure, jnp.sum(rivals * jnp.arange(rivals.size)), step.NO_ARM), situation.state


def _propensity(planner: Planner, situation: Situation, seed: Array, number: Array, arm: Array) -> tuple[Any, Any]:
    return step.propensity(planner, situation, arm, decision_key(seed, number)), planner.advance(situation, arm)


def _probabilities(planner: Planner, situation: Situation, seed: Array, number: Array) -> tuple[Any, Any]:
    return step.probabilities(planner, situation, decision_key(seed, number)), situation.state


def _observe(planner: Planner, situation: Situation, seed: Array, arm: Array, outcome: Array) -> tuple[Any, Any]:
    return arm, planner.observe(situation, arm, outcome)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _chunk(
    task: _Task, planner: Planner, in_turn: bool, shared: Situation, seed: Array, rows: Any, count: Array
) -> Any:
    def one(row: Any, state: Any) -> tuple[Any, Any]:
        context, available, *values = row
        return task(planner, shared._replace(context=context, available=available, state=state), seed, *values)

    if not in_turn:
        return jax.vmap(lambda row: one(row, shared.state)[0])(rows), shared.state

    def turn(index: Array, carry: Any) -> Any:
        result, state = one([part[index] for part in rows], carry[1])
        return same_types((carry[0].at[index].set(result.astype(float)), state), carry)

    return jax.lax.fori_loop(0, count, turn, (jnp.zeros(len(rows[0])), shared.state))


@in_float64
def _over_rows(
    task: _Task, planner: Planner, situation: Situation, seed: int, *values: np.ndarray, in_turn: bool, draws: int = 1
) -> tuple[np.ndarray, Any]:
    """Run a task on each row of a situation whose `context` and `available` have a leading axis of rows."""
    columns: tuple[Any, ...] = (situation.context, situation.available, *values)
    count, arms = situation.available.shape
    fitting = max(1, _NUMBERS_PER_CHUNK // (arms * max(draws, situation.context.shape[-1] + 8)))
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


def choose(planner: Planner, situation: Situation, seed: int, first: int) -> tuple[np.ndarray, Any]:
    """The arms that single decisions numbered from `first` would choose, and the planner's state after them."""
    numbers = first + np.arange(len(situation.context))
    if advances(planner):
        arms, state = _over_rows(_choose, planner, situation, seed, numbers, in_turn=True)
        return arms.astype(int), state
    arms, left = np.full(len(numbers), step.NO_ARM), situation
    for fine in (False, True):
        if (found := _screened(planner, left, seed, numbers, fine)) is not None:
            arms[numbers - first], unsettled = found, found == step.NO_ARM
            left, numbers = _part(left, unsettled), numbers[unsettled]
    if len(numbers):
        arms[numbers - first] = _over_rows(_choose, planner, left, seed, numbers, in_turn=False)[0]
    return arms, situation.state


def _screened(planner: Planner, situation: Situation, seed: int, numbers: np.ndarray, fine: bool) -> np.ndarray | None:
    """The arms that bounds on the spread are enough to find, or None if trying would not pay."""
    contexts, arms = situation.context, situation.belief.n_arms
    large = contexts.ndim == 2 and contexts.size * contexts.shape[1] * arms >= _WORTH_SCREENING
    bracket = _bracket(situation.belief, fine) if large and type(planner).scores in _MONOTONE else None
    if bracket is None:
        return None
    bounds, sample = situation._replace(belief=bracket), slice(_LARGE_CHUNK)
    trial, _ = _over_rows(_screen, planner, _part(bounds, sample), seed, numbers[sample], in_turn=False)
    if np.mean(trial != step.NO_ARM) < _LEAST_SETTLED:
        return None
    return _over_rows(_screen, planner, bounds, seed, numbers, in_turn=False)[0]


def _part(situation: Situation, rows: Any) -> Situation:
    return situation._replace(context=situation.context[rows], available=situation.available[rows])


def probabilities(planner: Planner, situation: Situation) -> np.ndarray:
    """Each arm's chance in each row, if that row were the next decision."""
    numbers = np.arange(len(situation.context))
    return _over_rows(_probabilities, planner, situation, 0, numbers, in_turn=False, draws=_draws(planner))[0]


def observe(planner: Planner, situation: Situation, arms: np.ndarray, outcomes: np.ndarray) -> Any:
    """The planner's state after these outcomes."""
    return _over_rows(_observe, planner, situation, 0, arms, outcomes, in_turn=True)[1]


class Batch:
    """What a batch of decisions was made from, kept until their propensities are read."""

    def __init__(self, planner: Planner, situation: Situation, seed: int, first: int, arms: np.ndarray) -> None:
        self._inputs: tuple[Planner, Situation, int, np.ndarray] | None = (planner, situation, seed, arms)
        self._first, self._propensities = first, np.empty(0)
        self._lock = threading.Lock()

    def keep(self, contexts: Any) -> None:
        """Read the contexts from this copy of them, since their caller may change its own."""
        if self._inputs is not None:
            planner, situation, seed, arms = self._inputs
            self._inputs = (planner, situation._replace(context=contexts), seed, arms)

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
