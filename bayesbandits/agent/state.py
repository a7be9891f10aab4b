"""All that one agent holds. The modules beside this one change it, each for one kind of call."""

import functools
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bayesbandits.agent.arm_set import ArmSet
from bayesbandits.agent.decision import new_tag
from bayesbandits.agent.ledger import FAILED, PENDING, Ledger
from bayesbandits.agent.notes import Notes
from bayesbandits.agent.row_ids import IdSet
from bayesbandits.agent.settings import Settings, by_clock, length, stream
from bayesbandits.agent.timeline import Clock, Pauses, Timeline, seconds
from bayesbandits.agent.waiting import Waiting
from bayesbandits.data import outcomes
from bayesbandits.data.records import Label, Rows
from bayesbandits.data.titles import titles_in
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.learner import Learner
from bayesbandits.storage import events

if TYPE_CHECKING:
    from bayesbandits.agent.archive import Archive


class Saved(NamedTuple):
    """How far an agent had come when it read or wrote a store. A later `save` to it adds only the rest."""

    learned: int
    made: int
    open_numbers: np.ndarray
    row_ids: int


class AgentState:
    """Whoever touches it holds the agent's lock."""

    def __init__(
        self, base: BaseModel, settings: Settings, arms: ArmSet, learner: Learner, ledger: Ledger, now: float
    ) -> None:
        self.base = base  # the model on the arms that the agent began with
        self.settings, self.arms, self.ledger = settings, arms, ledger
        self.default_outcomes = _default_outcomes(settings, base)
        self.use(learner)
        self.tag = new_tag()
        self.reseed(None)
        self.notes, self.waiting = Notes(), Waiting()
        self.round, self.pauses, self.timeline = 0, Pauses(), Timeline.starting(now)
        self.read_clock: Clock | None = None
        # For each tag that has decided, in this process or before it was saved: one past its last number.
        self.writers: dict[str, int] = {}
        self.files: dict[str, int] = {}  # the size of each log file that was learned, by its digest
        self.saved: dict[str, Saved] = {}  # by the token of that version of the store
        # Only for an agent that lives in a store: what this call has done, and what is no longer in memory.
        self.journal: list[events.Event] | None = None
        self.archive: Archive | None = None
        self.loaded_row_ids: IdSet | None = IdSet()

        self.forgets, self.forgets_by_clock = settings.half_life is not None, by_clock(settings.half_life)
        self.window, self.expires_by_clock = length(settings.expire_after), by_clock(settings.expire_after)
        self.expires_by_rounds = settings.expire_after is not None and not self.expires_by_clock

    @classmethod
    def new(cls, model: BaseModel, planner: Planner, settings: Settings, clock: Clock | None) -> AgentState:
        """An agent that has seen nothing."""
        if (default := _default_outcomes(settings, model)) is not None:
            typical = Rows.of(
                model.schema.typical[None], np.zeros(1, int), model.arms.table.value[:1], np.array([default])
            )
            if impossible := model.first_impossible(typical):
                which = "an outcome" if len(default) == 1 else repr(impossible.name)
                shown = outcomes.in_words(model.outcomes, default)
                raise ValueError(f"default_outcome is {shown}, but {which} {impossible.problem}")
        learner = Learner(model, model.history(), length(settings.half_life), 0)
        learner.attach(planner, model.prior())
        ledger = Ledger(model.schema.width, len(model.outcomes), settings.ledger_size)
        state = cls(model, settings, ArmSet(model.arms), learner, ledger, _reading(clock))
        state.read_clock, learner.aged_to = clock, state.clock
        return state

    def use(self, learner: Learner) -> None:
        """Learn with this learner from now on."""
        after_failure = PENDING if self.settings.default_outcome is None else FAILED
        self.learner, learner.on_failure = learner, functools.partial(self.ledger.take_back, status=after_failure)
        self._model_of: tuple[ArmSet, BaseModel] | None = None

    @property
    def now(self) -> float:
        """The time in seconds, as of the last reading."""
        return self.timeline.now

    @property
    def clock(self) -> float:
        """The time, in the unit of the half-life."""
        return self.timeline.now if self.forgets_by_clock else self.round

    @property
    def model(self) -> BaseModel:
        """The model on the arms that are on offer."""
        if not self.arms.retired:
            return self.learner.model
        if self._model_of is None or self._model_of[0] is not self.arms:
            self._model_of = (self.arms, self.base.with_arms(self.arms.on_offer))
        return self._model_of[1]

    @property
    def row_ids(self) -> IdSet:
        """The ids of the logged rows that were learned. A store's are read when they are first needed."""
        if self.loaded_row_ids is None:
            assert self.archive is not None
            self.loaded_row_ids = self.archive.row_ids()
        return self.loaded_row_ids

    def has_made(self, tag: str, number: int) -> bool:
        """Whether this is one of the agent's own decisions, in the ledger or not."""
        return 0 <= number < self.writers.get(tag, 0)

    def reading(self) -> float:
        """What the clock says."""
        return _reading(self.read_clock)

    def reseed(self, seed: int | None) -> None:
        """Start this random stream, or a fresh one."""
        self.seed, self.seeded = stream(seed), seed is not None

    def record(self, event: events.Event) -> None:
        """Keep an event for the store, if there is one."""
        if self.journal is not None:
            self.journal.append(event)

    def mark_saved(self, token: str, replaced: str = "") -> None:
        """Remember that the store's version with this token holds the agent as it is now."""
        self.saved.pop(replaced, None)
        ledger, ids = self.ledger, len(self.loaded_row_ids or ())
        self.saved[token] = Saved(self.learner.learned, ledger.made, ledger.number[ledger.open_rows()], ids)

    def note_titles(self, contexts: object) -> None:
        """Remember the first column names that come with a vector context."""
        schema = self.base.schema
        if schema.width > 1 and not (schema.titles or schema.columns) and (titles := titles_in(contexts)):
            self.name_context(titles)

    def name_context(self, titles: tuple[str, ...]) -> None:
        """Name the entries of a vector context, if they have no names yet."""
        if self.base.schema.titled(titles) is not self.base.schema:
            self.base, self.learner.model = self.base.titled(titles), self.learner.model.titled(titles)
            self._model_of = None
            self.record(events.ContextNamed(titles=list(titles)))

    def add_arm(self, label: Label, features: object, payoff: float | None, learning: bool = True) -> None:
        """Offer a new arm, or a retired one again. Without `learning`, the learner is left as it is."""
        ledger, learner, rows = self.ledger, self.learner, self.ledger.open_rows()
        played = [self.arms.known.lookup.find(label) for label in set(ledger.played[rows]) - {None}]
        busy = {*np.unique(ledger.position[rows]).tolist(), *played}
        arms, position = self.arms.adding(label, features, payoff, busy, self.base.interchangeable_arms)
        if position is not None and learning:
            learner.flush()
            # The rows of the position's last arm leave the history, and so no later `save` can add them.
            unsaved = {token: learner.latest(learner.learned - had.learned)[0] for token, had in self.saved.items()}
            learner.move_to(arms.known, position)
            for token, lost in unsaved.items() if position not in learner.history.rows.arm else ():
                had = self.saved[token]
                self.saved[token] = had._replace(learned=had.learned + int(np.sum(lost.arm == position)))
        self.arms = arms
        if self.journal is not None:
            known, at = arms.known, arms.position(label)
            encoded = None if features is None else known.feature_schema.encode_one(features)
            worth = None if payoff is None else known.table.payoff.item(at)
            self.record(events.ArmAdded(label=known.label(at), features=encoded, payoff=worth))

    def retire_arm(self, label: Label) -> None:
        """Stop offering an arm."""
        label = self.arms.known.label(self.arms.position(label))
        self.arms = self.arms.without(label)
        self.record(events.ArmRetired(label=label))


def _default_outcomes(settings: Settings, model: BaseModel) -> tuple[float, ...] | None:
    default = settings.default_outcome
    return None if default is None else outcomes.one_row(default, model.outcomes, "default_outcome")


def _reading(clock: Clock | None) -> float:
    return time.time() if clock is None else seconds(clock())
