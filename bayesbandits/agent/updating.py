"""`update` and logs: rows that were not this agent's decisions, each learned once and at its own age."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bayesbandits.agent import archive, feedback, inputs, observing, waiting, windows
from bayesbandits.agent.decision import parse_id
from bayesbandits.agent.ledger import EXPIRED, FAILED, LEARNED, PENDING
from bayesbandits.agent.row_ids import IdSet, hashed
from bayesbandits.agent.state import AgentState
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import BadCell, TableLike
from bayesbandits.data.ledger import is_ledger, ledger_contexts
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History
from bayesbandits.numerics import in_float64
from bayesbandits.runtime.learner import aged
from bayesbandits.storage import events

# A time may lie this far ahead through its time zone alone.
_MOST_AHEAD = 86_400


@dataclasses.dataclass(frozen=True)
class Dating:
    """Gives rows their times and ages. It needs nothing of the agent, so the workers of a cluster can have it."""

    now: float
    half_life: float  # in seconds; infinite unless the agent forgets by the clock

    def dated(self, rows: Rows) -> Rows:
        """The rows, where those without a time are of now."""
        time = np.where(np.isnan(rows.time), self.now, rows.time)
        if self.half_life == math.inf:
            return rows._replace(time=time)
        for row in np.flatnonzero(time > self.now + _MOST_AHEAD)[:1].tolist():
            days = (time[row] - self.now) / 86_400
            raise BadCell(row, "times", f"it lies {days:,.0f} days ahead of the clock; correct it, or the clock")
        return rows._replace(time=np.minimum(time, self.now))

    def aged(self, rows: Rows) -> Rows:
        """Dated rows, with the weights that they have now."""
        return aged(rows, self.now - rows.time, self.half_life)


class Intake:
    """One call's logged rows. Pass blocks through `unseen`, learn them in one of three ways, and `finish`."""

    def __init__(self, state: AgentState) -> None:
        windows.tick(state)
        self._state, self._ids = state, IdSet()
        self.dating = Dating(state.now, state.learner.half_life if state.forgets_by_clock else math.inf)
        # The agent's own open decisions that are among the rows, as indices into the ledger, and their outcomes.
        self._superseded: dict[int, np.ndarray] = {}

    def unseen(self, rows: Rows, ids: Sequence[str]) -> np.ndarray:
        """Which rows have an id that the agent has not learned from, and that no earlier row of this call has."""
        state, hashes, is_new = self._state, hashed(ids), np.zeros(len(ids), bool)
        is_new[np.unique(hashes, return_index=True)[1]] = True
        is_new &= ~(state.row_ids.holds(hashes) | self._ids.holds(hashes))
        keys = {at: parse_id(id) for at, id in enumerate(ids) if id.partition("-")[0] in state.writers and is_new[at]}
        own = {at: key for at, key in keys.items() if state.has_made(*key)}
        statuses = observing.statuses_of(state, [tag for tag, _ in own.values()], [key[1] for key in own.values()])
        for (at, (tag, number)), status in zip(own.items(), statuses, strict=True):
            is_new[at] = status in (PENDING, EXPIRED, FAILED)
            if is_new[at] and (row := state.ledger.find(number, tag)) >= 0 and state.ledger.status[row] == PENDING:
                self._superseded[row] = rows.outcomes[at]
        self._ids.add(hashes[is_new])
        return is_new

    def learn(self, rows: Rows, has_times: bool) -> None:
        """Learn dated rows as one batch."""
        state = self._state
        if not len(rows.arm):
            return
        rows, rounds, taken = _in_rounds(rows, has_times, state.round, self._half_life_in_rounds)
        learn_rows(state, rows, rounds, taken)
        if state.journal is not None:
            state.journal += archive.row_events(state.learner.model, rows, rounds, state.now, taken)

    def learn_in_turn(self, blocks: Iterable[Rows], has_times: bool) -> None:
        """Learn blocks of dated rows one after another, all or none."""
        half_life, taken = self._half_life_in_rounds, 0

        def change(belief: Belief, history: History) -> Belief:
            nonlocal taken
            for rows in (rows for rows in blocks if len(rows.arm)):
                rows, rounds, count = _in_rounds(rows, has_times, 0, half_life)
                if half_life < math.inf:
                    belief = history.forget(belief, self._state.learner.factor(count))
                belief = history.learn(belief, aged(self.dating.aged(rows), count - rounds, half_life))
                taken += count
            return belief

        self.absorb(change, lambda: taken)

    def absorb(self, change: Callable[[Belief, History], Belief], rounds_taken: Callable[[], int] = int) -> None:
        """Take the belief that `change` returns, with the history as it leaves it. Both are as of its last round."""
        state, learner = self._state, self._state.learner
        belief, history = learner.current(state.clock), learner.current_history(state.clock)
        count, revised = history.count, inputs.belief(in_float64(change)(belief, history), belief)
        taken = rounds_taken()
        learner.replace(revised, history, state.clock + taken * (not state.forgets_by_clock), history.count - count)
        pass_rounds(state, taken)
        waiting.logged(state, max(taken, history.count - count))
        if state.journal is not None:
            state.journal += archive.latest_row_events(state, history.count - count)
            state.journal.append(events.StateReplaced(reason="a log was summed up"))

    def finish(self, files: dict[str, int] | None = None) -> None:
        """Remember the ids that were learned, and the digests of these files."""
        state = self._state
        if self._superseded:
            rows = np.array(list(self._superseded))
            state.ledger.mark(rows, LEARNED, np.array(list(self._superseded.values())))
            waiting.closed(state, rows)
            feedback.record(state, events.Superseded, rows)
        if len(self._ids) or files:
            identify(state, event := events.RowsIdentified(ids=self._ids.hashes(), files=files or {}))
            state.record(event)

    @property
    def _half_life_in_rounds(self) -> float:
        return math.inf if self._state.forgets_by_clock else self._state.learner.half_life


def update(
    state: AgentState,
    contexts: TableLike,
    arms: TableLike,
    outcomes: TableLike,
    times: TableLike,
    weights: TableLike,
    ids: TableLike,
) -> list[tuple[str, str]]:
    """Learn what `Agent.update` was given. Returns the id of each row that was skipped, with the reason."""
    unfinished = np.zeros(0, int)
    if is_ledger(contexts, state.base.outcomes):
        times, ids = contexts["time"] if times is None else times, contexts["id"] if ids is None else ids
        outcomes, unfinished = inputs.final_outcomes(state, contexts, outcomes)
        contexts = ledger_contexts(contexts, state.base.schema, state.base.outcomes)
    rows, intake, skipped = inputs.rows(state, contexts, arms, outcomes, times, weights), Intake(state), []
    rows = intake.dating.dated(rows)
    if ids is not None:
        ids = np.array(inputs.ids(ids, len(rows.arm)), object)
        skipped = [(id, "no outcome") for id in ids[unfinished]]
        finished = np.delete(np.arange(len(ids)), unfinished)
        is_new = intake.unseen(rows.take(finished) if len(unfinished) else rows, ids[finished].tolist())
        skipped += [(id, observing.DUPLICATE) for id in ids[finished[~is_new]]]
        rows = rows.take(finished[is_new])
    intake.learn(rows if weights is None else rows.take(rows.count > 0), has_times=times is not None)
    intake.finish()
    state.note_titles(contexts)
    return skipped


def learn_rows(state: AgentState, rows: Rows, rounds: np.ndarray, taken: int) -> None:
    """Learn rows that were played in these rounds, of which they took so many."""
    when, clock = (rows.time, state.now) if state.forgets_by_clock else (rounds, state.round + taken)
    state.learner.learn(rows, when, clock)
    pass_rounds(state, taken)
    waiting.logged(state, taken)


def pass_rounds(state: AgentState, count: int) -> None:
    """Count logged rows as rounds. They age what was learned, but bring no window's end nearer."""
    if state.expires_by_rounds and count:
        state.pauses.add(state.round, count)
    state.round += count


def identify(state: AgentState, event: events.RowsIdentified) -> None:
    """Remember ids and files. Ids that a store has yet to be asked for will come with the others."""
    if state.loaded_row_ids is not None:
        state.loaded_row_ids.add(event.ids)
    state.files |= event.files


def _in_rounds(rows: Rows, has_times: bool, start: int, half_life: float) -> tuple[Rows, np.ndarray, int]:
    """The rows in order of time, the round that each counts as played in, and the number of rounds that they take.

    Rows of one time, and rows with counts, have no order among them. Each such group is spread over its rounds.
    """
    if not has_times and (rows.count == 1).all():
        return rows, start + 1.0 + np.arange(len(rows.arm)), len(rows.arm)
    if (np.diff(rows.time) < 0).any():
        rows = rows.take(np.argsort(rows.time, kind="stable"))
    group = np.cumsum(np.diff(rows.time, prepend=rows.time[0]) > 0)
    spans = np.bincount(group, rows.count)
    rounds = start + np.cumsum(spans)
    taken = math.ceil(rounds[-1] - start - 1e-6)
    if half_life < math.inf:
        # The round whose weight is the mean over the span.
        rate, spans = math.log(2) / half_life, np.maximum(spans, 1)
        rounds += np.log(np.expm1(-rate * spans) / (spans * np.expm1(-rate))) / rate
    return rows, rounds[group], taken
