"""Which open decisions a planner still counts on. One that is much older than the usual delay is taken as abandoned.

The planner's own count goes up in compiled code, with each decision. The functions here take decisions off it.
"""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from bayesbandits.agent.ledger import HELD

if TYPE_CHECKING:
    from bayesbandits.agent.state import AgentState

# A decision counts for this many usual delays, plus some decisions or some seconds.
_PATIENCE, _SPARE_DECISIONS, _SPARE_SECONDS = 4, 16, 3600
# Until an outcome has come, there is no usual delay.
_FIRST_WAIT = 30 * 86_400
_MEMORY = 64  # about how many outcomes the usual delay averages over


@dataclasses.dataclass(slots=True)
class Waiting:
    """The usual delay of an outcome, and the oldest decision that still counts as pending."""

    oldest: int = 0  # a decision's number
    outcomes: int = 0
    decisions: float = 0.0  # made between a decision and its outcome
    seconds: float = 0.0

    def note(self, count: int, decisions: float, seconds: float) -> None:
        """Take in this many outcomes with these mean delays."""
        rate = count / (min(self.outcomes, _MEMORY) + count)
        self.outcomes += count
        self.decisions += rate * (decisions - self.decisions)
        self.seconds += rate * (seconds - self.seconds)


def recount(state: AgentState) -> None:
    """Tell a planner that has just been attached of the decisions that are open."""
    if state.learner.live.sees_pending:
        rows = _counted(state, state.ledger.open_rows())
        state.learner.live.restart_pending(state.ledger.context[rows], state.ledger.position[rows])


def answered_one(state: AgentState, row: int) -> None:
    """`answered` for a live round."""
    ledger, waiting = state.ledger, state.waiting
    number = ledger.number.item(row)
    if number >= waiting.oldest:
        state.learner.live.release_one(ledger.position.item(row))
    waiting.note(1, ledger.made - 1 - number, state.timeline.now - ledger.time.item(row))
    _drop_overtaken(state, number)


def answered(state: AgentState, rows: np.ndarray) -> None:
    """These rows of the ledger have just been closed, and their outcomes learned."""
    if state.learner.live.sees_pending and len(rows):
        ledger, numbers = state.ledger, state.ledger.number[rows]
        closed(state, rows)
        state.waiting.note(
            len(rows), ledger.made - 1 - numbers.mean().item(), state.now - ledger.time[rows].mean().item()
        )
        _drop_overtaken(state, int(numbers.min()))


def closed(state: AgentState, rows: np.ndarray) -> None:
    """These rows of the ledger have just been closed."""
    if state.learner.live.sees_pending:
        state.learner.live.release(state.ledger.position[_counted(state, rows)])


def logged(state: AgentState, count: int) -> None:
    """This many rows came as a log. They stand for the oldest decisions, which may never be observed by their ids."""
    if state.learner.live.sees_pending:
        _drop_before(state, min(state.waiting.oldest + count, state.ledger.made))


def drop_stale(state: AgentState) -> None:
    """Stop counting the decisions that the clock has left behind."""
    ledger, waiting = state.ledger, state.waiting
    deadline = state.timeline.now - (_PATIENCE * waiting.seconds + _SPARE_SECONDS if waiting.outcomes else _FIRST_WAIT)
    if state.expires_by_clock:  # While a jump of the clock is in doubt, these stay open.
        deadline = max(deadline, state.timeline.now - state.window)
    first = ledger.index_from(waiting.oldest)
    if first < ledger.size and ledger.time.item(first) < deadline:
        last = first + ledger.time[first : ledger.size].searchsorted(deadline) - 1
        _drop_before(state, ledger.number.item(last) + 1)


def _drop_overtaken(state: AgentState, answered: int) -> None:
    """Only an outcome for a later decision shows that one is overdue. Without any, it may be part of a long batch."""
    waiting = state.waiting
    oldest = min(answered, state.ledger.made - int(_PATIENCE * waiting.decisions) - _SPARE_DECISIONS)
    # In steps, to spare most rounds the work.
    if oldest >= waiting.oldest + _SPARE_DECISIONS:
        _drop_before(state, oldest)


def _drop_before(state: AgentState, number: int) -> None:
    ledger = state.ledger
    rows = slice(ledger.index_from(state.waiting.oldest), ledger.index_from(number))
    state.learner.live.release(ledger.position[rows][ledger.status[rows] <= HELD])
    state.waiting.oldest = max(state.waiting.oldest, number)


def _counted(state: AgentState, rows: np.ndarray) -> np.ndarray:
    return rows[state.ledger.number[rows] >= state.waiting.oldest]
