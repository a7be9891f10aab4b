"""An agent's belief, history and planner, kept in step. Arms are positions here."""

import math
import warnings
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from bayesbandits import step
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import outcomes
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Request, Rows, Status
from bayesbandits.inference.history import History, checked
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Memory, Planner
from bayesbandits.runtime import batches
from bayesbandits.runtime.live import Feedback, LiveState
from bayesbandits.runtime.recording import Recording

# Forgetting can cost far more than a round, so decisions see it in steps of this share of a half-life (2%).
_FORGETTING_STEP = 1 / 32
# No weight falls to zero at one stroke, so that forgetting by a wrong clock can be undone.
_LEAST_FACTOR = 1e-100
# As plain integers, which a live round compares several times faster.
_NO_ARM, _DRIFTED, _UNHEALTHY = int(Status.NO_ARM), int(Status.DRIFTED), int(Status.UNHEALTHY)

_forgotten = in_float64(jax.jit(lambda belief, factor: belief.inference.forget(belief, factor)))


def aged(rows: Rows, age: np.ndarray, half_life: float) -> Rows:
    """The rows with the weights that they have at these ages."""
    if half_life == math.inf:
        return rows
    return rows._replace(weight=rows.weight * np.maximum(2.0 ** (-age / half_life), _LEAST_FACTOR))


class Learner:
    """Every method either does all of its work or raises `ValueError` and does none.

    A `clock` or a `when` is in the unit of the half-life, which is seconds or rounds.
    """

    planner: Planner

    def __init__(self, model: BaseModel, history: History, half_life: float, clock: float) -> None:
        self.model, self.history, self.half_life = model, history, half_life
        self.live = LiveState(model.schema.width, len(model.outcomes))
        # The belief and the history's weights are as of this reading of the clock.
        self.aged_to = clock
        self.learned = 0
        self.waiting: Feedback | None = None
        # Told the decision of feedback that could not be learned.
        self.on_failure: Callable[[str, int], None] = lambda tag, number: None
        self._refits, self._drifted = history.inference.refits, False
        # While rows are only supposed: the real belief and history. And the last supposition, for the next call.
        self._actual: tuple[Belief, History] | None = None
        self._supposed: tuple[object, Belief, History] | None = None

    @in_float64
    def attach(
        self, planner: Planner, belief: Belief, solved: Callable[[Planner], tuple[PyTree, Memory]] | None = None
    ) -> None:
        """Plan from this belief. `solved` gives the plan and memory of a planner that is resumed."""
        compiled = planner.for_model(self.model)
        plan, memory = solved(compiled) if solved else self._solve(compiled, belief)
        self.live.set_up(compiled, plan, belief, memory)
        self.planner, self.listens = planner, step.listens(compiled)
        self.advances = step.advances(compiled) or compiled.sees_pending

    def current(self, clock: float) -> Belief:
        """The belief, with all forgetting up to this time."""
        self.flush()
        belief, factor = self.live.current()[0], self.factor(clock - self.aged_to)
        return belief if factor == 1 else _forgotten(belief, factor)

    def current_history(self, clock: float) -> History:
        """A copy of the history, with all forgetting up to this time."""
        self.flush()
        history = self.history.copy()
        history.discount(self.factor(clock - self.aged_to))
        return history

    def latest(self, count: int) -> tuple[Rows, np.ndarray]:
        """The last rows learned, as far as the history still has them, and the `when` that their weights imply."""
        rows = self.history.rows
        rows = rows.take(slice(max(len(rows.arm) - count, 0), None))
        halvings = np.log2(np.maximum(rows.weight / rows.count, 1e-300))
        return rows, self.aged_to + halvings * (self.half_life if self.half_life < math.inf else 0)

    def factor(self, age: float) -> float:
        """The share of its weight that a row keeps at this age."""
        return max(2.0 ** (-age / self.half_life), _LEAST_FACTOR)

    def replace(self, belief: Belief, history: History, clock: float, added: int = 0) -> None:
        """Go on from this belief and history, which are as of this time and hold `added` more rows."""
        self.live.replace(checked(belief), self.live.current()[1])
        self.history, self.aged_to, self.learned = history, clock, self.learned + added

    def is_due_to_age(self, clock: float) -> bool:
        """Whether enough time has passed for a step of forgetting."""
        return clock - self.aged_to >= self.half_life * _FORGETTING_STEP

    def age(self, clock: float) -> None:
        """Forget what the time up to `clock` calls for."""
        self.flush()
        factor = self.factor(clock - self.aged_to)
        status = self.live.forget(factor)
        if status == _UNHEALTHY:
            raise ValueError(f"forgetting failed: {self.live.inference.failure}")
        self.history.discount(factor)
        self.aged_to = clock
        if self.history.refit_due(status == _DRIFTED and self.live.inference.wears_out):
            self._refit()

    def undo_ageing(self, now: float) -> None:
        """Undo the forgetting after this time, which the clock has come back to."""
        self.flush()
        (belief, memory), history = self.live.current(), self.history.copy()
        self.live.replace(history.restore(belief, self.model.prior(), self.factor(self.aged_to - now), now), memory)
        self.history, self.aged_to = history, now

    def suppose(self, rows: Rows, when: np.ndarray) -> None:
        """Until `resume`, hold the belief and history as they would be after these rows. Nothing may be learned."""
        self.flush()
        belief, memory = self.live.current()
        key = (self.history, self.history.count, self.aged_to, len(when), when.sum(), np.nansum(rows.outcomes))
        if self._supposed is None or self._supposed[0] != key:
            history = self.history.copy()
            self._supposed = (key, history.learn(belief, aged(rows, self.aged_to - when, self.half_life)), history)
        self._actual, self.history = (belief, self.history), self._supposed[2]
        self.live.replace(self._supposed[1], memory)

    def resume(self) -> None:
        """Go back to the real belief and history. What the planner has done in the meantime stays."""
        if self._actual is not None:
            (belief, self.history), self._actual = self._actual, None
            self.live.replace(belief, self.live.current()[1])

    def hold(self, feedback: Feedback) -> None:
        """Take a row, whose weight is as of `aged_to`. It is learned before anything depends on it."""
        if self.waiting is not None:
            self.flush()
        self.waiting = feedback

    def flush(self) -> None:
        """Learn the row that is waiting."""
        if self.waiting is not None:
            self._finish(self.waiting, self.live.round(self.waiting))

    def choose(self, request: Request, number: int, seed: int, known_arm: int = -1) -> tuple[int, Recording | float]:
        """An arm, and its propensity or the source of that. With a `known_arm`, the planner only follows."""
        feedback, live = self.waiting, self.live
        # A belief that stays drifted, with no refit to be had yet, would otherwise take two calls every round.
        even_if_drifted = self._drifted and not self.history.refit_due(True)
        if feedback is not None and self._refits and self.history.count + 1 >= self.history.due:
            self.flush()
            feedback = None
        arm = live.round(feedback, request, number, seed, even_if_drifted, known_arm)
        source = live.source
        if arm == _NO_ARM:
            raise self._no_arm(request.context)
        if feedback is not None:
            self._finish(feedback, arm)
            if arm == _DRIFTED:
                return self.choose(request, number, seed, known_arm)
        return arm, source

    def choose_many(
        self, requests: Request, first: int, seed: int, known_arms: np.ndarray | None = None
    ) -> tuple[np.ndarray, batches.Batch]:
        """The same for each row of a batch."""
        self.flush()
        arms, batch = self.live.choose_many(requests, first, seed, known_arms)
        for row in np.flatnonzero(arms == _NO_ARM)[:1]:
            raise ValueError(f"row {row}: {self._no_arm(requests.context[row])}")
        return arms, batch

    def learn(self, rows: Rows, when: np.ndarray, clock: float, requests: Request | None = None) -> None:
        """Learn a batch. With the `requests` that the rows answered, the planner hears of those on the list of arms."""
        self.flush()
        belief, memory = self.live.current()
        if requests is not None and (listed := _listed(rows, self.model.arms)).any():
            situation = self.live.situation(Request._make(part[listed] for part in requests))
            state = batches.observe(self.live.planner, situation, rows.arm[listed], rows.outcome[listed])
            memory = memory._replace(state=state)
        history, aged_to, self._supposed = self.history, self.aged_to, None
        if self.is_due_to_age(clock):
            belief, history, aged_to = self.current(clock), self.current_history(clock), clock
        self.live.replace(history.learn(belief, aged(rows, aged_to - when, self.half_life)), memory)
        self.history, self.aged_to, self.learned = history, aged_to, self.learned + len(when)

    @in_float64
    def move_to(self, arms: Arms, position: int) -> None:
        """Move to these arms, of which the one at `position` is new."""
        self.flush()
        model, (belief, memory), history = self.model.with_arms(arms), self.live.current(), self.history.copy()
        if position < belief.n_arms:
            belief = history.reset_arms(belief, np.arange(belief.n_arms) == position)
        belief = history.moved_to(belief, model.prior())
        compiled = self.planner.for_model(model)
        plan, fresh = self._solve(compiled.continuing(belief, memory.state), belief)
        self.live.set_up(compiled, plan, belief, Memory._make(map(_carried_over, memory, fresh, strict=True)))
        self.model, self.history = model, history

    def _solve(self, planner: Planner, belief: Belief) -> tuple[PyTree, Memory]:
        plan = step.plan_for(planner, belief, self.live.width, progress=True)
        return plan, step.start(planner, plan, belief, self.live.width)

    def _finish(self, feedback: Feedback, status: int) -> None:
        """Do the host's part after a compiled call has learned a row: record it, and refit if that is due."""
        self.waiting = None
        if status == _UNHEALTHY:
            tag, number = feedback.decision
            self.on_failure(tag, number)
            outcome = outcomes.in_words(self.model.outcomes, feedback.row.outcomes)
            raise ValueError(
                f"the outcome {outcome} of decision '{tag}-{number}' could not be learned: "
                f"{self.live.inference.failure}. It was dropped and the last good belief kept; "
                "nothing else was done, so repeat this call if it was about something else"
            )
        early = status == _DRIFTED and self.history.refit_due(True)
        self._drifted |= status == _DRIFTED
        self.history.append(feedback.row)
        self.learned += 1
        if self._refits and (early or self.history.refit_due()):
            self._refit()

    def _refit(self) -> None:
        (belief, memory), self._drifted = self.live.current(), False
        try:
            self.live.replace(self.history.refit(belief), memory)
        except ValueError as error:
            warnings.warn(f"the belief could not be refitted, and stays as it was: {error}", stacklevel=2)

    def _no_arm(self, context: np.ndarray) -> ValueError:
        try:
            self.live.planner.check_context(self.live.plan, context, self.live.current()[1].state)
        except ValueError as error:
            return error
        return ValueError(
            f"no arm could be chosen, because the scores of {type(self.planner).__name__} were NaN; "
            "check the context for extreme numbers, and the planner if it is your own"
        )


def _listed(rows: Rows, arms: Arms) -> np.ndarray:
    """Which rows are of an arm on the list, and have their first outcome."""
    return (rows.value == arms.table.value[rows.arm]) & ~np.isnan(rows.outcome)


def _carried_over(old: PyTree, fresh: PyTree) -> PyTree:
    """A planner's state for more arms: the old one, with any axis that grew filled out from a fresh one."""

    def leaf(old: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        if np.shape(old) == np.shape(fresh):
            return old
        if np.ndim(old) != np.ndim(fresh) or np.greater(np.shape(old), np.shape(fresh)).any():
            return fresh
        grown = np.array(fresh)
        grown[tuple(map(slice, np.shape(old)))] = old
        return grown

    alike = len({jax.tree.structure(old), jax.tree.structure(fresh)}) == 1
    return jax.tree.map(leaf, old, fresh) if alike else fresh
