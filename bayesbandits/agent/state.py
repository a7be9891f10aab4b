"""The bookkeeping half of an agent: it gives out decisions, takes in outcomes, and closes overdue windows."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bayesbandits.agent.arm_set import Offer, Roster
from bayesbandits.agent.decision import Decision, Decisions, new_tag
from bayesbandits.agent.ledger import DEFAULTED, EXPIRED, FAILED, HELD, LEARNED, PENDING, Columns, Ledger
from bayesbandits.agent.notes import Notes
from bayesbandits.agent.refusals import DuplicateOutcome, ExpiredDecision, RefusedOutcome, UnknownDecision
from bayesbandits.agent.settings import Settings, by_clock, length, stream
from bayesbandits.agent.timeline import Clock, Pauses, Timeline, seconds
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import BadCell
from bayesbandits.data.records import Rows
from bayesbandits.data.titles import titles_in
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.learner import Learner
from bayesbandits.runtime.programs import mask_bits

# An outcome this large may overflow the update, so it is learned at once and not with the next choice.
_EXTREME = 1e12
# Up to this many outcomes are quicker one by one than as a batch.
_FEW_ROWS = 16
# An outcome that comes right after the clock has jumped further than this gets the benefit of the doubt.
_UNLIKELY_PAUSE = 30 * 86_400


class Desk:
    """All of one agent's state. Its caller holds the lock, and has encoded the contexts."""

    def __init__(
        self, base: BaseModel, settings: Settings, roster: Roster, learner: Learner, ledger: Ledger, now: float
    ) -> None:
        self.base, self.settings = base, settings
        self.roster, self.learner, self.ledger = roster, learner, ledger
        self.tag = new_tag()
        self.reseed(None)
        self.notes = Notes()
        self.round, self.pauses, self.timeline = 0, Pauses(), Timeline.starting(now)
        self.read_clock: Clock | None = None
        # For an agent on a file: the status of a decision that is no longer in memory.
        self.archive: Callable[[int, str], int | None] = lambda number, tag: None
        # The versions of files that this agent has read or written, and how many rows it had learned by then.
        self.seen: dict[str, int] = {}
        self._forgets, self._forgets_by_clock = settings.half_life is not None, by_clock(settings.half_life)
        self._window, self._expires_by_clock = length(settings.expire_after), by_clock(settings.expire_after)
        self.expires_by_rounds = settings.expire_after is not None and not self._expires_by_clock
        self._model_of: tuple[Roster, BaseModel] | None = None
        after_failure = PENDING if settings.default_outcome is None else FAILED
        learner.on_failure = functools.partial(ledger.take_back, status=after_failure)

    @classmethod
    def new(cls, model: BaseModel, planner: Planner, settings: Settings, clock: Clock | None) -> Desk:
        """An agent that has seen nothing."""
        belief, width = model.prior(), model.schema.width
        if settings.default_outcome is not None:
            typical = model.schema.typical
            if problem := model.outcome_problem(typical, 0, model.arms.table.item(0, 0), settings.default_outcome):
                raise ValueError(f"default_outcome is {settings.default_outcome:g}, but an outcome {problem}")
        learner = Learner(model, History(belief, width), length(settings.half_life), 0)
        learner.attach(planner, belief)
        now = time.time() if clock is None else seconds(clock())
        desk = cls(model, settings, Roster(model.arms), learner, Ledger(width, settings.ledger_size), now)
        desk.read_clock, learner.aged_to = clock, desk.clock
        return desk

    def reseed(self, seed: int | None) -> None:
        """Start this random stream, or a fresh one."""
        self.seed, self.seeded = stream(seed), seed is not None

    def note_titles(self, contexts: Any) -> None:
        """Remember the first column names that come with a vector context."""
        schema = self.base.schema
        if schema.width > 1 and not (schema.titles or schema.columns) and (titles := titles_in(contexts)):
            self.entitle(titles)

    def entitle(self, titles: tuple[str, ...]) -> None:
        """Name the entries of a vector context, if they have no names yet."""
        if self.base.schema.titled(titles) is not self.base.schema:
            self.base, self.learner.model = self.base.titled(titles), self.learner.model.titled(titles)
            self._model_of = None

    @property
    def now(self) -> float:
        """The time in seconds, as of the last tick."""
        return self.timeline.now

    @property
    def clock(self) -> float:
        """The time, in the unit of the half-life."""
        return self.timeline.now if self._forgets_by_clock else self.round

    @property
    def model(self) -> BaseModel:
        """The model on the arms that are on offer."""
        if not self.roster.retired:
            return self.learner.model
        if self._model_of is None or self._model_of[0] is not self.roster:
            self._model_of = (self.roster, self.base.with_arms(self.roster.live))
        return self._model_of[1]

    def belief(self) -> Belief:
        """The belief as of now."""
        self.tick()
        with self._due_rows_supposed(deciding=False):
            return self.learner.current(self.clock)

    def history(self) -> History:
        """A copy of the history, as of the last tick."""
        with self._due_rows_supposed(deciding=False):
            return self.learner.current_history(self.clock)

    def as_of_now(self, decisions: Columns) -> Columns:
        """These columns of the ledger, with the windows closed that only wait for the clock to be confirmed."""
        due = (decisions["status"] <= HELD) & (decisions["time"] < self._doubted_deadline())
        status, outcome = decisions["status"].copy(), decisions["outcome"].copy()
        status[due], outcome[due] = self._on_closing(status[due], outcome[due])
        return decisions | {"status": status, "outcome": outcome}

    def tick(self, upcoming: int = 0) -> None:
        """Read the clock, and close the windows that end by now or by the last of the upcoming rounds."""
        ledger, timeline = self.ledger, self.timeline
        if correction := timeline.read(time.time() if self.read_clock is None else seconds(self.read_clock())):
            ledger.redate(*correction)
            if self._forgets_by_clock and self.learner.aged_to > timeline.now:
                self.learner.unage(timeline.now)
        if self._forgets:
            self.learner.age(self.clock)
        if self._expires_by_clock:
            rows = ledger.overdue(ledger.time, timeline.sure - self._window)
        elif upcoming and self.expires_by_rounds:
            rows = ledger.overdue(ledger.round, self.pauses.rounds_before(self.round + upcoming, self._window))
        else:
            return
        if rows is not None:
            self._close(rows)

    def decide(self, context: np.ndarray, offer: Offer) -> Decision:
        """Make and record one decision."""
        self.tick(1)
        if self.timeline.doubted is None:
            decision = self._decide(context, offer)
        else:
            with self._due_rows_supposed(deciding=True):
                decision = self._decide(context, offer)
        self.round += 1
        return decision

    def decide_slate(self, context: np.ndarray, labels: list[Any], count: int) -> list[Decision]:
        """Fill `count` places from these arms, best first. They are decisions of their own, in one round."""
        self.tick(count > 0)
        left, slate = list(labels), list[Decision]()
        try:
            with self._due_rows_supposed(deciding=True):
                for _ in range(count):
                    slate.append(self._decide(context, self.roster.offer(left)))
                    left.remove(slate[-1].arm)
        finally:
            self.round += bool(slate)
        return slate

    def decide_many(self, contexts: np.ndarray, masks: np.ndarray, offered: np.ndarray) -> Decisions:
        """Make and record a decision for each row."""
        count, first, steps = len(contexts), self.ledger.made, np.arange(len(contexts))
        if not count:
            return Decisions(self.roster.label_array[:0], self.tag, first, None)
        self.tick(count)
        contexts = contexts if contexts.ndim == 2 else contexts.copy()
        with self._due_rows_supposed(deciding=True):
            positions, source = self.learner.choose_many(contexts, masks, first, self.seed)
        columns = {
            "number": first + steps,
            "tag": self.tag,
            "time": self.now,
            "round": self.round + 1 + steps,
            "arm": np.fromiter(self.roster.known.labels, object)[positions],
            "position": positions,
            "available": offered,
            "context": contexts if contexts.ndim == 2 else contexts[steps, positions],
            "source": source,
        }
        if contexts.ndim == 3 and self.learner.listens:
            columns["shown"] = np.fromiter(contexts, object)
        self.ledger.extend(columns)
        if contexts.ndim == 2:
            source.keep(self.ledger.context[self.ledger.size - count : self.ledger.size])
        self.round += count
        return Decisions(self.roster.label_array[positions], self.tag, first, source)

    def settle(self, number: int, tag: str, outcome: float, name: Any) -> None:
        """Take one decision's outcome. `name` is what the caller knew the decision by."""
        self.tick()
        ledger, model = self.ledger, self.learner.model
        row = ledger.find(number, tag)
        if row < 0 or ledger.status.item(row) != PENDING or self._is_late(row):
            raise self._refusal(row, number, tag, name)
        position = ledger.position.item(row)
        problem = model.outcome_problem(ledger.context[row], position, model.arms.table.item(position, 0), outcome)
        if problem is not None:
            raise ValueError(f"the outcome is {outcome:g}, but it {problem}; the decision still waits for one")
        if model.needed_columns:
            model.warn_of_empty_numbers(ledger.context[row])
        if self.settings.default_outcome is None:
            self._learn_one(row, outcome, LEARNED)
        else:
            ledger.mark(row, HELD, outcome)

    def settle_many(self, numbers: np.ndarray, tags: Any, outcomes: np.ndarray, names: Any) -> None:
        """Take the outcomes of many decisions, or of none if any is wrong."""
        self.tick()
        ledger, model = self.ledger, self.learner.model
        rows = ledger.find_many(numbers, tags)
        waiting = np.zeros(len(rows), bool)
        waiting[np.unique(rows, return_index=True)[1]] = True
        waiting[rows >= 0] &= ledger.status[rows[rows >= 0]] == PENDING
        waiting[rows >= 0] &= np.logical_not(self._is_late(rows[rows >= 0]))
        for at in np.flatnonzero(~waiting | (rows < 0))[:1].tolist():
            error = self._refusal(rows[at], int(numbers[at]), tags if isinstance(tags, str) else tags[at], names[at])
            raise type(error)(f"row {at}: {error}. No row of this batch was taken", at)
        checked = self._rows(rows, outcomes)
        for at in np.flatnonzero(~model.possible_outcomes(checked))[:1].tolist():
            problem = model.outcome_problem(*checked.take(at)[:-1])
            raise BadCell(at, "outcome", f"{outcomes[at]:g} {problem}; correct or drop that row")
        model.warn_of_empty_numbers(checked.context)
        if self.settings.default_outcome is None:
            self._learn_many(rows, outcomes, LEARNED)
        else:
            ledger.mark(rows, HELD, outcomes)

    def update(self, rows: Rows) -> None:
        """Learn from logged rows, each of which counts as a round that has just been played."""
        self.tick()
        count = len(rows.arm)
        when = np.full(count, self.now) if self._forgets_by_clock else self.round + 1.0 + np.arange(count)
        if count:
            self.learner.learn(rows, when, when.item(-1))
            if self.expires_by_rounds:
                self.pauses.add(self.round, count)
            self.round += count

    def add_arm(self, label: Any, features: Any, payoff: float | None) -> None:
        """Offer a new arm, or a retired one again."""
        self.tick()
        busy = set(np.unique(self.ledger.position[self.ledger.open_rows()]).tolist())
        roster, position = self.roster.adding(label, features, payoff, busy, self.base.interchangeable_arms)
        if position is not None:
            self.learner.flush()
            # The rows of the position's last arm leave the history, and so will not be added to any file.
            unsaved = {
                version: self.learner.latest(self.learner.learned - had)[1] for version, had in self.seen.items()
            }
            self.learner.rearm(roster.known, position)
            for version, rows in unsaved.items() if position not in self.learner.history.rows.arm else ():
                self.seen[version] += int(np.sum(rows.arm == position))
        self.roster = roster

    def _decide(self, context: np.ndarray, offer: Offer) -> Decision:
        number, now = self.ledger.made, self.timeline.now
        position, source = self.learner.choose(context, offer.bits, number, self.seed)
        arm, played = self.roster.known.labels[position], context if context.ndim == 1 else context[position]
        row = self.ledger.add(self.tag, now, self.round + 1, arm, position, offer.labels, played, source)
        if played is not context and self.learner.listens:
            self.ledger.shown[row] = context
        return Decision(arm, self.tag, number, source)

    def _doubted_deadline(self) -> float:
        """While a jump of the clock is in doubt: the time before which decisions are due, yet are kept open."""
        timeline = self.timeline
        return timeline.now - self._window if self._expires_by_clock and timeline.sure < timeline.now else -math.inf

    def _is_late(self, rows: Any) -> Any:
        """Whether open decisions are past their windows. Where the clock looks wrong, they are not."""
        timeline = self.timeline
        if not 0 < timeline.now - timeline.sure <= _UNLIKELY_PAUSE or timeline.is_stalled:
            return False
        made = self.ledger.time[rows]
        return (made < self._doubted_deadline()) & (made != timeline.stalled)

    @contextlib.contextmanager
    def _due_rows_supposed(self, deciding: bool) -> Iterator[None]:
        """Act as if those decisions had been learned. If the clock turns out wrong, they still take their outcomes."""
        ledger, deadline = self.ledger, self._doubted_deadline()
        if deadline > -math.inf and self.settings.default_outcome is not None:
            rows = ledger.open_rows()
            rows = rows[ledger.time[rows] < deadline]
            outcomes = self._on_closing(ledger.status[rows], ledger.outcome[rows])[1]
            # A row that cannot be learned is named when its window really closes.
            with contextlib.suppress(ValueError):
                if len(rows):
                    self.learner.suppose(self._rows(rows, outcomes), self._when(rows), deciding)
        try:
            yield
        finally:
            self.learner.resume(deciding)

    def _on_closing(self, status: np.ndarray, outcome: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What open decisions' statuses and outcomes become when their windows close."""
        default = self.settings.default_outcome
        if default is None:
            return np.full(len(status), EXPIRED), np.full(len(status), np.nan)
        return np.where(status == HELD, LEARNED, DEFAULTED), np.where(status == HELD, outcome, default)

    def _close(self, rows: np.ndarray) -> None:
        ledger, default = self.ledger, self.settings.default_outcome
        if default is None:
            ledger.mark(rows, EXPIRED, np.nan)
            return
        if len(rows) > _FEW_ROWS:
            self.learner.flush()
            status, outcomes = self._on_closing(ledger.status[rows], ledger.outcome[rows])
            try:
                self._learn_many(rows, outcomes, status)
                return
            except ValueError:
                pass  # One by one, the row at fault is named and dropped, and does not block the others for ever.
        for row in rows.tolist():
            if ledger.status.item(row) == HELD:
                self._learn_one(row, ledger.outcome.item(row), LEARNED)
            else:
                self._learn_one(row, default, DEFAULTED)

    def _learn_one(self, row: int, outcome: float, status: int) -> None:
        ledger, learner = self.ledger, self.learner
        shown, available = ledger.context[row], self.roster.everything.bits
        if learner.listens:
            shown, available = self._shown(row), mask_bits(self.roster.mask_of(ledger.available[row]))
        when = (ledger.time if self._forgets_by_clock else ledger.round).item(row)
        learner.hold(
            shown, available, ledger.position.item(row), outcome, when, ledger.number.item(row), ledger.tag[row]
        )
        ledger.mark(row, status, outcome)
        if learner.journal or abs(outcome) > _EXTREME:
            learner.flush()

    def _learn_many(self, rows: np.ndarray, outcomes: np.ndarray, status: Any) -> None:
        if not len(rows):
            return
        ledger, shown, available = self.ledger, None, None
        if self.learner.listens:
            shown = np.stack(np.broadcast_arrays(*map(self._shown, rows)))
            available = np.stack(list(map(functools.cache(self.roster.mask_of), ledger.available[rows])))
        self.learner.learn(self._rows(rows, outcomes), self._when(rows), self.clock, shown, available)
        ledger.mark(rows, status, outcomes)

    def _when(self, rows: np.ndarray) -> np.ndarray:
        return (self.ledger.time if self._forgets_by_clock else self.ledger.round)[rows].astype(float)

    def _rows(self, rows: np.ndarray, outcomes: np.ndarray) -> Rows:
        positions, table = self.ledger.position[rows], self.roster.known.table
        return Rows(self.ledger.context[rows], positions, table[positions, 0], outcomes, np.ones(len(rows)))

    def _shown(self, row: int) -> np.ndarray:
        """A decision's whole context. Arms added since then borrow the last one's."""
        shown = self.ledger.shown[row]
        if shown is None:
            return self.ledger.context[row]
        return shown[np.minimum(np.arange(len(self.roster.known)), len(shown) - 1)]

    def _refusal(self, row: int, number: int, tag: str, name: Any) -> RefusedOutcome:
        """Why a decision cannot take an outcome."""
        status = self.ledger.status.item(row) if row >= 0 else self.archive(number, tag)
        if status == PENDING and self._is_late(row):
            status = EXPIRED if self.settings.default_outcome is None else DEFAULTED
        name = f"{name.id if isinstance(name, Decision) else name!r:.80}"
        if status in (PENDING, HELD, LEARNED):
            return DuplicateOutcome(f"decision {name} was already observed, and is not counted twice")
        if status is not None:
            counted = f" and counted as {self.settings.default_outcome:g}" if status == DEFAULTED else ""
            return ExpiredDecision(
                f"decision {name} has expired{counted}, so this outcome is not learned; "
                f"if outcomes often take longer than expire_after={self.settings.expire_after}, raise it"
            )
        if tag == self.tag and 0 <= number < self.ledger.made:
            return ExpiredDecision(
                f"decision {name} has expired or had its outcome long ago, and has left the ledger; "
                "this outcome is not learned"
            )
        return UnknownDecision(
            f"unknown decision {name}: this agent did not make it, or it was closed long ago; "
            "pass a decision from `choose`, or its `id` as text"
        )
