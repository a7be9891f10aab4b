"""Time passing: the belief forgets, and decisions whose windows have ended are closed."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from bayesbandits.agent import feedback, waiting
from bayesbandits.agent.ledger import DEFAULTED, EXPIRED, FAILED, HELD, LEARNED, Columns
from bayesbandits.agent.state import AgentState
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.inference.history import History
from bayesbandits.storage import events

# Up to this many outcomes are quicker one by one than as a batch.
_FEW_ROWS = 16
# An outcome that comes right after the clock has jumped further than this gets the benefit of the doubt.
_UNLIKELY_PAUSE = 30 * 86_400


def tick(state: AgentState, upcoming: int = 0) -> None:
    """Read the clock, and close the windows that end by now or by the last of the upcoming rounds."""
    ledger, timeline = state.ledger, state.timeline
    if correction := timeline.read(state.reading()):
        correct_clock(state, *correction)
    if state.forgets and state.learner.is_due_to_age(state.clock):
        state.learner.age(state.clock)
        state.record(events.Aged(to=state.clock))
    if state.learner.live.sees_pending:
        waiting.drop_stale(state)
    if state.expires_by_clock:
        rows = ledger.overdue(ledger.time, timeline.sure - state.window)
    elif upcoming and state.expires_by_rounds:
        rows = ledger.overdue(ledger.round, state.pauses.rounds_before(state.round + upcoming, state.window))
    else:
        return
    if rows is not None:
        _close(state, rows)


def correct_clock(state: AgentState, since: float, to: float, learning: bool = True) -> None:
    """Redate what a wrong clock has dated `since` or later, and undo the forgetting that it caused."""
    state.ledger.redate(since, to)
    if learning and state.forgets_by_clock and state.learner.aged_to > state.now:
        state.learner.undo_ageing(state.now)
    state.record(events.ClockCorrected(time=state.now, since=since, to=to))


def belief(state: AgentState) -> Belief:
    """The belief as of now."""
    tick(state)
    with due_rows_supposed(state):
        return state.learner.current(state.clock)


def history(state: AgentState) -> History:
    """A copy of the history, as of the last tick."""
    with due_rows_supposed(state):
        return state.learner.current_history(state.clock)


def as_of_now(state: AgentState, decisions: Columns) -> Columns:
    """These columns of the ledger, with the windows closed that only wait for the clock to be confirmed."""
    due = (decisions["status"] <= HELD) & (decisions["time"] < _doubted_deadline(state))
    status, outcomes = decisions["status"].copy(), decisions["outcomes"].copy()
    status[due], outcomes[due] = _on_closing(state, status[due], outcomes[due])
    return decisions | {"status": status, "outcomes": outcomes}


def is_late(state: AgentState, rows: int | np.ndarray) -> bool | np.ndarray:
    """Whether open decisions are past their windows. Where the clock looks wrong, they are not."""
    timeline = state.timeline
    if not 0 < timeline.now - timeline.sure <= _UNLIKELY_PAUSE or timeline.is_stalled:
        return False
    made = state.ledger.time[rows]
    return (made < _doubted_deadline(state)) & (made != timeline.stalled)


@contextlib.contextmanager
def due_rows_supposed(state: AgentState) -> Iterator[None]:
    """While a jump of the clock is in doubt, act as if the decisions that it makes due had been learned.

    If the clock turns out wrong, they still take their outcomes.
    """
    ledger, deadline = state.ledger, _doubted_deadline(state)
    if deadline > -math.inf and state.settings.default_outcome is not None:
        rows = ledger.open_rows()
        rows = rows[ledger.time[rows] < deadline]
        outcomes = _on_closing(state, ledger.status[rows], ledger.outcomes[rows])[1]
        # A row that cannot be learned is named when its window really closes.
        with contextlib.suppress(ValueError):
            if len(rows):
                due = feedback.rows_of(state, rows, outcomes, ledger.played[rows])
                state.learner.suppose(due, feedback.when(state, rows))
    try:
        yield
    finally:
        state.learner.resume()


def _doubted_deadline(state: AgentState) -> float:
    """While a jump of the clock is in doubt: the time before which decisions are due, yet are kept open."""
    timeline = state.timeline
    return timeline.now - state.window if state.expires_by_clock and timeline.sure < timeline.now else -math.inf


def _on_closing(state: AgentState, status: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What open decisions' statuses and outcomes become when their windows close."""
    default, held = state.default_outcomes, status == HELD
    if default is None:
        return np.full(len(status), EXPIRED), np.full(outcomes.shape, np.nan)
    return np.where(held, LEARNED, DEFAULTED), np.where(held[:, None], outcomes, default)


def _close(state: AgentState, rows: np.ndarray) -> None:
    ledger, default = state.ledger, state.default_outcomes
    if default is None:
        ledger.mark(rows, EXPIRED, np.nan)
        waiting.closed(state, rows)
        feedback.record(state, events.Closed, rows)
        return
    if len(rows) > _FEW_ROWS:
        state.learner.flush()
        # If that fails, the row at fault is named and dropped below, and does not block the others for ever.
        with contextlib.suppress(ValueError):
            feedback.learn(
                state, rows, *_on_closing(state, ledger.status[rows], ledger.outcomes[rows]), ledger.played[rows]
            )
            feedback.record(state, events.Closed, rows)
            return
    for row in rows.tolist():
        is_held = ledger.status.item(row) == HELD
        outcomes = tuple(ledger.outcomes[row].tolist()) if is_held else default
        state.learner.flush()
        try:
            feedback.learn_one(state, row, LEARNED if is_held else DEFAULTED, outcomes, ledger.played[row])
        except ValueError:
            ledger.mark(row, FAILED, np.nan)
            raise
        finally:
            feedback.record(state, events.Closed, row)
