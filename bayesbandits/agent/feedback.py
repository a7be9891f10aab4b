"""From decisions in the ledger to rows that the learner learns. `rows` are indices into the ledger here."""

import functools
from collections.abc import Sequence

import numpy as np

from bayesbandits.agent import archive, waiting
from bayesbandits.agent.ledger import present
from bayesbandits.agent.state import AgentState
from bayesbandits.data import BadCell
from bayesbandits.data.records import Label, Request, Rows
from bayesbandits.runtime.live import Feedback
from bayesbandits.storage import events

# An outcome this large may overflow the update, so it is learned at once and not with the next choice.
_EXTREME = 1e12


def learn_one(state: AgentState, row: int, status: int, outcomes: Sequence[float], played: Label | None) -> None:
    """Close one decision and learn its row: in memory with the next compiled call, and in a store at once."""
    if played is not None:
        learn(state, np.array([row]), np.array([status]), np.array([outcomes]), np.array([played], object))
        return
    ledger, learner = state.ledger, state.learner
    context, position, time = ledger.context[row], ledger.position.item(row), ledger.time.item(row)
    request = request_of(state, row) if learner.listens else Request(context, state.arms.mask)
    weight = 1.0
    if state.forgets:
        weight = learner.factor(learner.aged_to - (time if state.forgets_by_clock else ledger.round.item(row)))
    learned = Rows(context, position, state.arms.known.table.value.item(position), outcomes, weight, 1.0, time)  # type: ignore[type-var]
    learner.hold(Feedback(request, learned, (ledger.tag[row], ledger.number.item(row))))
    ledger.mark_one(row, status, outcomes)
    if learner.live.sees_pending:
        waiting.answered_one(state, row)
    if state.archive is not None or abs(outcomes[0]) > _EXTREME or (len(outcomes) > 1 and _has_extreme(outcomes)):
        learner.flush()


def learn(state: AgentState, rows: np.ndarray, statuses: np.ndarray, outcomes: np.ndarray, played: np.ndarray) -> None:
    """Close these decisions, and learn their rows together before returning."""
    if len(rows) == 1 and played[0] is None:
        learn_one(state, rows.item(), statuses.item(), outcomes[0].tolist(), None)
        state.learner.flush()
    elif len(rows):
        requests = requests_of(state, rows) if state.learner.listens else None
        state.learner.learn(rows_of(state, rows, outcomes, played), when(state, rows), state.clock, requests)
        state.ledger.mark(rows, statuses, outcomes)
        state.ledger.played[rows] = played
        waiting.answered(state, rows)


def rows_of(state: AgentState, rows: np.ndarray, outcomes: np.ndarray, played: np.ndarray) -> Rows:
    """What these decisions teach. `played` has the arm that was played instead, or None."""
    ledger, known, ones = state.ledger, state.arms.known, np.ones(len(rows))
    context, position = ledger.context[rows], ledger.position[rows]
    value = known.table.value[position]
    overridden = np.flatnonzero(present(played))
    if len(overridden):
        position[overridden], value[overridden] = known.locate(played[overridden], state.learner.model.any_number)
    for at in overridden.tolist():
        if (shown := ledger.arm_contexts[rows[at]]) is not None:
            if played[at] not in shown.labels:
                problem = f"each arm had its own context, and {played[at]!r} had none; pass that row to `update`"
                raise BadCell(at, "arm", problem)
            context[at] = shown.contexts[shown.labels.index(played[at])]
    return Rows(context, position, value, outcomes, ones, ones, ledger.time[rows])


def when(state: AgentState, rows: np.ndarray) -> np.ndarray:
    """When these decisions were made, in the unit of the half-life."""
    return (state.ledger.time if state.forgets_by_clock else state.ledger.round)[rows].astype(float)


def request_of(state: AgentState, row: int) -> Request:
    """The request that a decision answered, on the positions that the arms have now."""
    return Request(_context_of(state, row), state.arms.mask_of(state.ledger.available[row]))


def requests_of(state: AgentState, rows: np.ndarray) -> Request:
    """The same for many."""
    contexts = np.stack(np.broadcast_arrays(*(_context_of(state, row) for row in rows.tolist())))
    return Request(contexts, np.stack(list(map(functools.cache(state.arms.mask_of), state.ledger.available[rows]))))


def record(state: AgentState, kind: type[events.Settled], rows: int | np.ndarray) -> None:
    """Put in the journal what these decisions have become."""
    if state.journal is not None and np.size(rows):
        ledger, rows = state.ledger, np.atleast_1d(rows)
        columns = {name: getattr(ledger, name)[rows] for name in ("tag", "number", "status", "outcomes", "played")}
        fields = archive.outcome_fields(columns, state.base.outcomes)
        state.journal.append(kind(time=state.now, ids=archive.ids_of(columns), **fields))


def _has_extreme(outcomes: Sequence[float]) -> bool:
    return any(abs(outcome) > _EXTREME for outcome in outcomes)


def _context_of(state: AgentState, row: int) -> np.ndarray:
    shown = state.ledger.arm_contexts[row]
    return state.ledger.context[row] if shown is None else state.arms.by_position(shown)
