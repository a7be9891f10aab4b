"""Doing to an agent what an event says that another copy of it did."""

import numpy as np

from bayesbandits.agent import archive, feedback, updating, waiting, windows
from bayesbandits.agent.decision import parse_id
from bayesbandits.agent.ledger import DEFAULTED, HELD, LEARNED
from bayesbandits.agent.state import AgentState
from bayesbandits.data.records import Rows
from bayesbandits.storage import events


def follow(
    state: AgentState, position: int, event: events.Event, reader: archive.Reader, learning: bool = True
) -> None:
    """Apply the event at this position. Without `learning`, only the books are kept, and the learner is left alone."""
    if isinstance(event, events.Settled | events.RowsLearned | events.ClockCorrected):
        state.timeline.now = event.time
    match event:
        case events.Decided():
            _decided(state, position, event, reader, learning)
        case events.Settled():
            _settled(state, event, learning)
        case events.RowsLearned() if learning:
            model, outcomes = state.learner.model, archive.outcome_table(event.outcomes, state.base.outcomes)
            positions, values = model.arms.locate(event.arms, model.any_number)
            rows = Rows(event.contexts, positions, values, outcomes, event.counts, event.counts, event.times)
            updating.learn_rows(state, rows, event.rounds, event.rounds_taken)
        case events.RowsLearned():
            updating.pass_rounds(state, event.rounds_taken)
        case events.RowsIdentified():
            updating.identify(state, event)
        case events.Aged() if learning:
            state.learner.age(event.to)
        case events.ClockCorrected():
            windows.correct_clock(state, event.since, event.to, learning)
        case events.ArmAdded():
            schema = state.arms.known.feature_schema
            features = None if event.features is None else archive.as_cells(event.features[None], schema)
            state.add_arm(event.label, features, event.payoff, learning)
        case events.ArmRetired():
            state.retire_arm(event.label)
        case events.ContextNamed():
            state.name_context(tuple(event.titles))
        case events.NotesChanged():
            state.notes.apply(event)


def work_of(state: AgentState, event: events.Event) -> float:
    """About how many rounds' work it is to follow an event."""
    match event:
        case events.Decided():
            return 1 + len(event.numbers) * (1 if state.learner.advances else 0.02)
        case events.Settled():
            return 1 if len(event.ids) == 1 else 20 + len(event.ids)
        case events.RowsLearned():
            # One that may be a piece of a batch cannot be followed by itself.
            return 20 + len(event.arms) + event.contexts.size / 1000
        case events.ArmAdded() | events.ClockCorrected():
            return 50
    return 1


def _decided(state: AgentState, position: int, event: events.Decided, reader: archive.Reader, learning: bool) -> None:
    ledger, learner, first = state.ledger, state.learner, event.numbers[0]
    columns = reader.decisions([(position, event)])
    positions = np.array([state.arms.known.lookup.positions[arm] for arm in event.arms])
    ledger.extend(columns | {"position": positions})
    state.round, state.writers[event.writers[0]] = max(state.round, event.rounds[-1]), event.numbers[-1] + 1
    if not (learning and learner.advances):
        return
    rows = ledger.made_from(first)
    if len(rows) > 1 and event.slots is None:
        learner.choose_many(feedback.requests_of(state, rows), first, event.seed, positions)
        return
    for row, number, arm in zip(rows.tolist(), event.numbers, positions.tolist(), strict=True):
        learner.choose(feedback.request_of(state, row), number, event.seed, arm)


def _settled(state: AgentState, event: events.Settled, learning: bool) -> None:
    ledger, (tags, numbers) = state.ledger, zip(*map(parse_id, event.ids), strict=True)
    rows = ledger.find_many(np.array(numbers), np.array(tags, object))
    statuses, outcomes, played = archive.outcome_columns(event, state.base.outcomes)
    # Of two writers that settle one decision, the first in the log counts.
    is_open = rows >= 0
    is_open[is_open] = ledger.status[rows[is_open]] < np.minimum(statuses[is_open], LEARNED)
    rows, statuses, outcomes, played = (part[is_open] for part in (rows, statuses, outcomes, played))
    if learning and not isinstance(event, events.Superseded) and np.isin(statuses, (LEARNED, DEFAULTED)).all():
        feedback.learn(state, rows, statuses, outcomes, played)
    else:
        ledger.mark(rows, statuses, outcomes)
        ledger.played[rows] = played
        waiting.closed(state, rows[statuses > HELD])
