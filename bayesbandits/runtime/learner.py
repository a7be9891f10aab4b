"""The learning half of an agent: its belief, history and planner, kept in step. Arms are positions here."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesbandits import step
from bayesbandits.agent import batches
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.live import Engine
from bayesbandits.runtime.programs import DRIFTED, UNHEALTHY, advances, listens

# Forgetting can cost far more than a round, so decisions see it in steps of this share of a half-life (2%).
_FORGETTING_STEP = 1 / 32
# No weight falls to zero at one stroke, so that forgetting by a wrong clock can be undone.
_LEAST_FACTOR = 1e-100

_forgotten = in_float64(jax.jit(lambda belief, factor: belief.forget(factor)))
_healthy = in_float64(jax.jit(lambda belief: belief.healthy))


class Lesson(NamedTuple):
    """One decision's outcome, waiting to be learned in the next compiled call."""

    shown: np.ndarray
    available: bytes
    arm: int
    outcome: float
    when: float
    weight: float
    number: int
    tag: str


@dataclasses.dataclass
class Journal:
    """What one call has done to a learner, for its file."""

    # Calls to the learner's methods that bring another copy of it to the same state.
    calls: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    # The rows learned, each batch with its arms and its times.
    lessons: list[tuple[Arms, Rows, np.ndarray]] = dataclasses.field(default_factory=list)
    # About how many rounds' work repeating the calls would be; infinite if only a snapshot can tell the change.
    work: float = 0


class Learner:
    """Every method either does all of its work or raises `ValueError` and does none."""

    # The methods that a journal may name.
    JOURNALLED = ("age", "hold", "choose", "choose_many", "learn", "rearm", "unage", "suppose", "resume")

    planner: Planner

    def __init__(self, model: BaseModel, history: History, half_life: float, clock: float) -> None:
        self.model, self.history, self.half_life = model, history, half_life
        self.engine = Engine(model.schema.width)
        # The belief and the history's weights are as of this reading of the clock.
        self.aged_to = clock
        self.learned = 0
        self._drifted = False
        self.waiting: Lesson | None = None
        self.journal: Journal | None = None
        # While rows are only supposed: the real belief and history. And the last supposition, for the next call.
        self._actual: tuple[Belief, History] | None = None
        self._supposed: tuple[Any, Belief, History] | None = None
        self.on_failure: Callable[[int, str], None] = lambda number, tag: None

    @in_float64
    def attach(
        self, planner: Planner, belief: Belief, solved: Callable[[Planner], tuple[Any, Any]] | None = None
    ) -> None:
        """Plan from this belief. `solved` gives the plan and state of a planner that is resumed."""
        compiled = planner.for_model(self.model)
        plan, state = solved(compiled) if solved else self._solve(compiled, belief)
        self.engine.set_up(compiled, plan, belief, state)
        self.planner, self.listens, self._relinearises = planner, listens(compiled), belief.relinearises
        self._record(math.inf)

    def current(self, clock: float) -> Belief:
        """The belief, with all forgetting up to this time."""
        self.flush()
        belief, factor = self.engine.current()[0], self._factor(clock)
        return belief if factor == 1 else _forgotten(belief, factor)

    def current_history(self, clock: float) -> History:
        """A copy of the history, with all forgetting up to this time."""
        self.flush()
        history = self.history.copy()
        history.discount(self._factor(clock))
        return history

    def latest(self, count: int) -> tuple[Arms, Rows, np.ndarray]:
        """The last rows learned, as far as the history still has them, in the form of a journal's lesson."""
        rows = self.history.rows
        rows = rows.take(slice(max(len(rows.arm) - count, 0), None))
        return self.model.arms, rows, np.full(len(rows.arm), self.aged_to, float)

    def replace(self, belief: Belief, history: History, clock: float, added: int = 0) -> None:
        """Go on from this belief and history, which are as of this time and hold `added` more rows."""
        if not _healthy(belief):
            raise ValueError(f"{belief.failure}. The agent keeps the belief that it had")
        self.engine.replace(belief, self.engine.current()[1])
        self.history, self.aged_to, self.learned = history, clock, self.learned + added
        if self.journal:
            self.journal.lessons.append(self.latest(added))
            self._record(math.inf)

    def age(self, clock: float) -> None:
        """Forget what the time since the last step calls for."""
        if clock - self.aged_to >= self.half_life * _FORGETTING_STEP:
            self.flush()
            if self.engine.forget(self._factor(clock)) == UNHEALTHY:
                raise ValueError(f"forgetting failed: {self.engine.current()[0].failure}")
            self.history.discount(self._factor(clock))
            self.aged_to = clock
            self._record(1, "age", clock)

    def unage(self, clock: float) -> None:
        """Undo the forgetting after this time, which the clock has come back to."""
        self.flush()
        (belief, state), history = self.engine.current(), self.history.copy()
        factor = max(2.0 ** ((clock - self.aged_to) / self.half_life), _LEAST_FACTOR)
        self.engine.replace(history.restore(belief, self.model.prior(), factor), state)
        self.history, self.aged_to = history, clock
        self._record(50, "unage", clock)

    def suppose(self, columns: Any, when: np.ndarray, deciding: bool) -> None:
        """Until `resume`, hold the belief and history as they would be after these `Rows`. Nothing may be learned."""
        self.flush()
        belief, state = self.engine.current()
        key = (self.history, self.history.count, self.aged_to, len(when), when.sum(), Rows._make(columns).outcome.sum())
        if self._supposed is None or self._supposed[0] != key:
            history = self.history.copy()
            self._supposed = (key, history.learn(belief, self._aged(Rows._make(columns), when, self.aged_to)), history)
        self._actual, self.history = (belief, self.history), self._supposed[2]
        self.engine.replace(self._supposed[1], state)
        if deciding and advances(self.engine.planner):
            self._record(20 + len(when), "suppose", tuple(columns), when, deciding)

    def resume(self, deciding: bool) -> None:
        """Go back to the real belief and history. What the planner has done in the meantime stays."""
        if self._actual is not None:
            (belief, self.history), self._actual = self._actual, None
            self.engine.replace(belief, self.engine.current()[1])
            if deciding and advances(self.engine.planner):
                self._record(1, "resume", deciding)

    def hold(
        self, shown: np.ndarray, available: bytes, arm: int, outcome: float, when: float, number: int, tag: str
    ) -> None:
        """Take the outcome of a decision made at `when`. It is learned before anything depends on it."""
        if self.waiting is not None:
            self.flush()
        weight = max(2.0 ** ((when - self.aged_to) / self.half_life), _LEAST_FACTOR)
        self.waiting = Lesson(shown, available, arm, outcome, when, weight, number, tag)

    def flush(self) -> None:
        """Learn the outcome that is waiting."""
        if self.waiting is not None:
            self._digest(self.waiting, self.engine.round(self.waiting))

    def choose(self, context: np.ndarray, available: bytes, number: int, seed: int) -> tuple[int, Any]:
        """An arm, and the source of its propensity."""
        lesson, engine = self.waiting, self.engine
        # A belief that stays drifted, with no refit to be had yet, would otherwise take two calls every round.
        even_if_drifted = self._drifted and not self.history.refit_due(True)
        if lesson is not None and (self.journal or (self._relinearises and self.history.count + 1 >= self.history.due)):
            self.flush()
            lesson = None
        arm = engine.round(lesson, context, available, number, seed, even_if_drifted)
        tape = engine.tape
        if arm == step.NO_ARM:
            raise self._no_arm(context)
        if lesson is not None:
            self._digest(lesson, arm)
            if arm == DRIFTED:
                return self.choose(context, available, number, seed)
        if self.journal and advances(engine.planner):
            self._record(1, "choose", context, available, number, seed)
        return arm, tape

    def choose_many(self, contexts: np.ndarray, available: np.ndarray, first: int, seed: int) -> tuple[np.ndarray, Any]:
        """An arm for each row, and the source of their propensities."""
        self.flush()
        arms, batch = self.engine.choose_many(self.engine.situation(contexts, available), first, seed)
        for row in np.flatnonzero(arms == step.NO_ARM)[:1]:
            raise ValueError(f"row {row}: {self._no_arm(contexts[row])}")
        if advances(self.engine.planner):
            self._record(len(arms), "choose_many", contexts, available, first, seed)
        return arms, batch

    def learn(self, columns: Any, when: np.ndarray, clock: float, shown: Any = None, available: Any = None) -> None:
        """Learn from `Rows` made at these times. If they were decisions, the planner hears what each was shown."""
        self.flush()
        rows, (belief, state) = Rows._make(columns), self.engine.current()
        if shown is not None:
            state = batches.observe(
                self.engine.planner, self.engine.situation(shown, available), rows.arm, rows.outcome
            )
        history, aged_to, self._supposed = self.history, self.aged_to, None
        if clock - aged_to >= self.half_life * _FORGETTING_STEP:
            belief, history, aged_to = self.current(clock), self.current_history(clock), clock
        self.engine.replace(history.learn(belief, self._aged(rows, when, aged_to)), state)
        self.history, self.aged_to, self.learned = history, aged_to, self.learned + len(when)
        if self.journal:
            self.journal.lessons.append((self.model.arms, rows, when))
            self._record(20 + len(when), "learn", tuple(rows), when, clock, shown, available)

    @in_float64
    def rearm(self, arms: Arms, position: int) -> None:
        """Move to these arms, of which the one at `position` is new."""
        self.flush()
        model, (belief, state), history = self.model.with_arms(arms), self.engine.current(), self.history.copy()
        if position < belief.n_arms:
            belief = history.reset_arms(belief, np.arange(belief.n_arms) == position)
        belief = history.moved_to(belief, model.prior())
        compiled = self.planner.for_model(model)
        plan, fresh = self._solve(compiled.continuing(belief, state), belief)
        self.engine.set_up(compiled, plan, belief, _carried_over(state, fresh))
        self.model, self.history = model, history
        self._record(50, "rearm", arms, position)

    def _solve(self, planner: Planner, belief: Belief) -> tuple[Any, Any]:
        plan = step.plan_for(planner, belief, self.engine.width, progress=True)
        return plan, planner.start(plan, belief)

    def _factor(self, clock: float) -> float:
        return max(2.0 ** ((self.aged_to - clock) / self.half_life), _LEAST_FACTOR)

    def _aged(self, rows: Rows, when: np.ndarray, clock: float) -> Rows:
        if self.half_life == math.inf:
            return rows
        return rows._replace(weight=rows.weight * np.maximum(2.0 ** ((when - clock) / self.half_life), _LEAST_FACTOR))

    def _digest(self, lesson: Lesson, status: int) -> None:
        """Finish what a compiled call began when it learned a lesson."""
        self.waiting = None
        shown, available, arm, outcome, when, weight, number, tag = lesson
        if status == UNHEALTHY:
            self.on_failure(number, tag)
            raise ValueError(
                f"the outcome {outcome:g} of decision '{tag}-{number}' could not be learned: "
                f"{self.engine.current()[0].failure}. It was dropped and the last good belief kept; "
                "nothing else was done, so repeat this call if it was about something else"
            )
        row = Rows(shown if shown.ndim == 1 else shown[arm], arm, self.model.arms.table.item(arm, 0), outcome, weight)
        early = status == DRIFTED and self.history.refit_due(True)
        self._drifted |= status == DRIFTED
        self.history.append(row)
        self.learned += 1
        if self.journal:
            rows = Rows._make(np.asarray(part)[None] for part in row._replace(weight=1.0))
            self.journal.lessons.append((self.model.arms, rows, np.array([when])))
            self._record(1, "hold", shown, available, arm, outcome, when, number, tag)
        if self._relinearises and (early or self.history.refit_due()):
            (belief, state), self._drifted = self.engine.current(), False
            try:
                self.engine.replace(self.history.refit(belief), state)
            except ValueError as error:
                warnings.warn(f"the belief could not be refitted, and stays as it was: {error}", stacklevel=2)

    def _no_arm(self, context: np.ndarray) -> ValueError:
        try:
            self.engine.planner.check_context(self.engine.plan, context, self.engine.current()[1])
        except ValueError as error:
            return error
        return ValueError(
            f"no arm could be chosen, because the scores of {type(self.planner).__name__} were NaN; "
            "check the context for extreme numbers, and the planner if it is your own"
        )

    def _record(self, work: float, *call: Any) -> None:
        if self.journal:
            self.journal.calls.append(call)
            self.journal.work += work


def _carried_over(old: Any, fresh: Any) -> Any:
    """A planner's state for more arms: the old one, with any axis that grew filled out from a fresh one."""

    def leaf(old: Any, fresh: Any) -> Any:
        if np.shape(old) == np.shape(fresh):
            return old
        if np.ndim(old) != np.ndim(fresh) or np.greater(np.shape(old), np.shape(fresh)).any():
            return fresh
        grown = np.array(fresh)
        grown[tuple(map(slice, np.shape(old)))] = old
        return grown

    alike = len({jax.tree.structure(old), jax.tree.structure(fresh)}) == 1
    return jax.tree.map(leaf, old, fresh) if alike else fresh
