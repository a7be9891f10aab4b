"""`choose`, `rank` and `choose_many`: ask the learner for arms, and enter the decisions in the ledger."""

import numpy as np

from bayesbandits.agent import archive, windows
from bayesbandits.agent.arm_set import Offer
from bayesbandits.agent.decision import Decision, Decisions
from bayesbandits.agent.state import AgentState
from bayesbandits.data.records import Label, Request
from bayesbandits.storage import events


def decide(state: AgentState, context: np.ndarray, offer: Offer) -> Decision:
    """One decision, which is one round."""
    state.learner.model.check_contexts(context, offer.mask)
    windows.tick(state, upcoming=1)
    if state.timeline.doubted is None:
        decision = _decide(state, context, offer)
    else:
        with windows.due_rows_supposed(state):
            decision = _decide(state, context, offer)
    state.round += 1
    if state.journal is not None:
        _record(state, 1)
    return decision


def decide_slate(state: AgentState, context: np.ndarray, labels: list[Label], count: int) -> list[Decision]:
    """Fill `count` places from these arms, best first. They are decisions of their own, in one round."""
    if count:
        state.learner.model.check_contexts(context, state.arms.offer(labels).mask)
    windows.tick(state, upcoming=count > 0)
    left, slate = list(labels), list[Decision]()
    try:
        with windows.due_rows_supposed(state):
            for _ in range(count):
                slate.append(_decide(state, context, state.arms.offer(left)))
                left.remove(slate[-1].arm)
    finally:
        state.round += bool(slate)
        _record(state, len(slate), is_slate=True)
    return slate


def decide_many(state: AgentState, requests: Request, offered: np.ndarray) -> Decisions:
    """A decision, and a round, for each row. `offered` has each row's `Offer.labels`."""
    ledger, arms, (contexts, masks) = state.ledger, state.arms, requests
    count, first, steps = len(contexts), ledger.made, np.arange(len(contexts))
    if not count:
        return Decisions(arms.label_array[:0], state.tag, first, None)
    state.learner.model.check_contexts(contexts, masks)
    windows.tick(state, upcoming=count)
    contexts = contexts if contexts.ndim == 2 else contexts.copy()
    with windows.due_rows_supposed(state):
        positions, source = state.learner.choose_many(Request(contexts, masks), first, state.seed)
    columns = {
        "number": first + steps,
        "tag": state.tag,
        "time": state.now,
        "round": state.round + 1 + steps,
        "arm": np.fromiter(arms.known.labels, object)[positions],
        "position": positions,
        "available": offered,
        "context": contexts if contexts.ndim == 2 else contexts[steps, positions],
        "source": source,
    }
    if contexts.ndim == 3:
        columns["arm_contexts"] = np.fromiter(map(arms.by_label, contexts), object)
    ledger.extend(columns)
    if contexts.ndim == 2:
        source.keep(ledger.context[ledger.size - count : ledger.size])
    state.round += count
    state.writers[state.tag] = ledger.made
    _record(state, count)
    return Decisions(arms.label_array[positions], state.tag, first, source)


def _decide(state: AgentState, context: np.ndarray, offer: Offer) -> Decision:
    ledger, tag, number = state.ledger, state.tag, state.ledger.made
    position, source = state.learner.choose(Request(context, offer.mask), number, state.seed)
    arm, played = state.arms.known.label(position), context if context.ndim == 1 else context[position]
    row = ledger.add(tag, state.timeline.now, state.round + 1, arm, position, offer.labels, played, source)
    if played is not context:
        ledger.arm_contexts[row] = state.arms.by_label(context)
    state.writers[tag] = number + 1
    return Decision(arm, tag, number, source)


def _record(state: AgentState, count: int, is_slate: bool = False) -> None:
    """Put the latest decisions in the journal, which works out their propensities."""
    if state.journal is None or not count:
        return
    assert state.archive is not None
    columns = state.ledger.columns(state.ledger.made_from(state.ledger.made - count))
    for piece in [columns] if is_slate else archive.pieces(columns):
        fields, slots = archive.decision_fields(piece), list[int | None](range(count)) if is_slate else None
        state.journal.append(events.Decided(**fields, slots=slots, seen=state.archive.log.length, seed=state.seed))
