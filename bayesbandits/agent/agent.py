"""`Agent`: a model and a planner run live, with checked inputs, a ledger of decisions and a file to live in."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesbandits.agent import batches, files, identity, inputs, reports
from bayesbandits.agent.access import Access, open_file
from bayesbandits.agent.decision import Decision, Decisions
from bayesbandits.agent.replay import replayed
from bayesbandits.agent.settings import LEDGER_SIZE, Duration, Settings, whole_number
from bayesbandits.agent.state import Desk
from bayesbandits.agent.storage import FilePath, Store
from bayesbandits.agent.timeline import Clock
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.forks import refuse_if_forked
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Planner
from bayesbandits.planners.thompson import Thompson


class Agent:
    """Chooses arms and learns from their outcomes, however late they come.

    Bad input raises `ValueError` and changes nothing. Threads may share an agent; processes share one through `open`.
    A duration is a number of rounds, or clock time as a `datetime.timedelta`.

    Args:
        model: A `bb.Model`, or one from `bb.models`.
        planner: How to choose; by default `bb.Thompson()`.
        seed: The same seed, calls and outcomes give the same decisions.
        expire_after: How long a decision waits for its outcome. Without it, for ever.
        default_outcome: What a decision counts as if no outcome came, such as 0 for no click. Every decision is then
            learned when its window closes, so that quick outcomes do not get ahead of missing ones.
        half_life: The age at which an outcome counts half, measured from its decision. Without it, none is forgotten.
        ledger_size: How many of the latest closed decisions `decisions()` remembers. An opened file keeps them all.
        clock: A function that gives the time, as seconds since 1970 or as a `datetime`; by default the system's.
    """

    def __init__(
        self,
        model: BaseModel,
        planner: Planner | None = None,
        seed: int | None = None,
        expire_after: Duration | None = None,
        default_outcome: float | None = None,
        half_life: Duration | None = None,
        *,
        ledger_size: int = LEDGER_SIZE,
        clock: Clock | None = None,
    ) -> None:
        settings = Settings(expire_after, default_outcome, half_life, ledger_size)
        self._access = Access(_new(model, planner, seed, settings, _checked_clock(clock)))

    def choose(self, context: Any = None, available: Collection[Any] | None = None) -> Decision:
        """Choose an arm for this context, from the labels in `available` or else from all."""
        with self._access as desk:
            roster = desk.roster
            offer = roster.everything if available is None else roster.offer(available)
            decision = desk.decide(desk.base.schema.encode_one(context, roster.live.labels), offer)
            desk.note_titles(context)
            return decision

    def choose_many(self, contexts: Any, available: Any = None) -> Decisions:
        """Choose for many rows at once, with an independent draw for each.

        Args:
            contexts: A context for each row; for a model without one, the number of rows.
            available: One list of labels, a list for each row, or a boolean table with a column for each of `arms`.
        """
        with self._access as desk:
            encoded = inputs.contexts(desk, contexts)
            decisions = desk.decide_many(encoded, *desk.roster.offers(available, len(encoded)))
            desk.note_titles(contexts)
            return decisions

    def rank(
        self, context: Any = None, k: int | None = None, available: Collection[Any] | None = None
    ) -> list[Decision]:
        """The top `k` distinct arms, best first; all of them by default.

        Each place is a decision of its own among the arms not yet placed. Its propensity is the chance of that arm
        given the places above it, so the product of the propensities is the chance of the whole list. The list
        is one round, for `expire_after` and `half_life`.
        """
        with self._access as desk:
            roster = desk.roster
            left = list(roster.labels if available is None else roster.offer(available).labels or ())
            count = len(left) if k is None else whole_number(k, "k", least=1)
            if count > len(left):
                raise ValueError(f"k is {k}, but only {len(left)} arms are available; ask for at most that many")
            slate = desk.decide_slate(desk.base.schema.encode_one(context, roster.live.labels), left, count)
            desk.note_titles(context)
            return slate

    def observe(self, decision: Decision | str | Decisions | Collection[Decision | str], outcome: Any) -> None:
        """Learn the outcome of a decision, given as itself or as its id; or those of many, all or none.

        Raises:
            DuplicateOutcome: if the decision already has one.
            ExpiredDecision: if its window has closed.
            UnknownDecision: if this agent did not make it.
        """
        with self._access as desk:
            inputs.observe(desk, decision, outcome)

    def update(self, contexts: Any, arms: Any, outcomes: Any) -> None:
        """Learn from logged rows, oldest first. `contexts` is None for a model without a context."""
        with self._access as desk:
            desk.update(inputs.rows(desk, contexts, arms, outcomes))
            desk.note_titles(contexts)

    def absorb(self, change: Callable[[Belief, History], Belief], titles: Sequence[str] = ()) -> None:
        """Take the belief that `change(belief, history)` returns, with the history as it leaves it.

        This is how a log too large for `update` is learned. If `change` raises, the agent stays as it was.
        `titles` are the log's names for the entries of a vector context.
        """
        with self._access as desk:
            desk.tick()
            belief, history = desk.learner.current(desk.clock), desk.learner.current_history(desk.clock)
            count, revised = history.count, in_float64(change)(belief, history)
            desk.learner.replace(inputs.belief(revised, belief), history, desk.clock, history.count - count)
            desk.entitle(tuple(titles))

    def add_arm(self, arm: Any, features: Any = None, payoff: float | None = None) -> None:
        """Offer a new arm, keeping all that was learned. A retired label comes back with what was known of it."""
        with self._access as desk:
            desk.add_arm(arm, features, payoff)

    def retire_arm(self, arm: Any) -> None:
        """Stop offering an arm. The outcomes of its earlier decisions are still learned."""
        with self._access as desk:
            desk.roster = desk.roster.without(arm)

    def predict(self, context: Any = None) -> xr.Dataset:
        """Over `arm`: the expected reward's `mean` and `sd`, and the next outcome's `outcome_mean` and `outcome_sd`."""
        with self._access as desk:
            encoded = inputs.one_round(desk, context)
            return reports.prediction(desk.belief(), encoded, desk.roster)

    def probabilities(self, contexts: Any, available: Any = None) -> np.ndarray:
        """Each of `arms`' chance of being chosen in each row. Takes what `choose_many` does, but decides nothing."""
        with self._access as desk:
            encoded, roster, engine = inputs.contexts(desk, contexts), desk.roster, desk.learner.engine
            masks, belief = roster.offers(available, len(encoded))[0], desk.belief()
            planner, situation = engine.planner, engine.situation(encoded, masks)._replace(belief=belief)
        if not len(encoded):
            return np.empty((0, len(roster.labels)))
        return batches.probabilities(planner, situation)[:, roster.positions]

    def decisions(self) -> pd.DataFrame:
        """The ledger: `id`, `time`, `arm`, `propensity`, `status`, `outcome`, `available` and the context's columns."""
        with self._access as desk:
            desk.tick()
            desk.learner.flush()
            return reports.ledger_table(desk.as_of_now(self._access.decisions()), desk.base)

    def to_arviz(self, draws: int = 1000, method: str = "belief", context: Any = None, **options: Any) -> xr.DataTree:
        """The posterior for ArviZ, drawn from the `"belief"` or by `"nuts"`; with `context`, each arm's reward too.

        The options are `groups`, `max_rows`, `chains` and `seed`.
        """
        from bayesbandits.diagnostics.export import to_arviz

        return to_arviz(
            *self._state(), draws=draws, method=method, context=context, planning=self.planning(), **options
        )

    def diagnose(self) -> xr.Dataset:
        """Whether the approximation and the model can be trusted, and what to do if not. It prints as a verdict."""
        from bayesbandits.diagnostics.checks import diagnose

        return diagnose(*self._state())

    def path(self, context: Any = None, points: int = 40) -> xr.Dataset:
        """What was believed after each of up to `points` numbers of outcomes."""
        from bayesbandits.diagnostics.path import belief_path

        model, _, history = self._state()
        return belief_path(model, history, context=context, points=points)

    @in_float64
    def planning(self) -> xr.Dataset:
        """What the planner has solved and learned, such as its value table or its training losses."""
        with self._access as desk:
            desk.learner.flush()
            engine = desk.learner.engine
            return engine.planner.describe(engine.plan, engine.current()[1])

    @property
    def model(self) -> BaseModel:
        """The model, on the arms that are on offer now."""
        with self._access as desk:
            return desk.model

    @property
    def arms(self) -> list[Any]:
        """The labels of the arms on offer."""
        with self._access as desk:
            return list(desk.roster.labels)

    @property
    def planner(self) -> Planner:
        """How arms are chosen. A planner that is assigned starts afresh, from the belief held now."""
        with self._access as desk:
            return desk.learner.planner

    @planner.setter
    def planner(self, planner: Planner) -> None:
        with self._access as desk:
            desk.tick()
            desk.learner.flush()
            desk.learner.attach(identity.check_planner(planner), desk.learner.engine.current()[0])

    @property
    def belief(self) -> Belief:
        """What is known now, as an immutable snapshot. Assigning one starts a new history from it."""
        with self._access as desk:
            return desk.belief()

    @belief.setter
    def belief(self, belief: Belief) -> None:
        with self._access as desk:
            belief = inputs.belief(belief, desk.belief())
            # The belief may hold the decisions that were due, so they must not be learned after it.
            desk.timeline.confirm()
            desk.tick()
            desk.learner.replace(belief, History(belief, desk.ledger.width), desk.clock)

    @property
    def history(self) -> History:
        """A copy of the recent rows behind the belief."""
        with self._access as desk:
            desk.tick()
            return desk.history()

    @property
    def notes(self) -> dict[str, Any]:
        """Plain data of your own, stored with the agent."""
        return self._access.desk.notes

    @notes.setter
    def notes(self, notes: dict[str, Any]) -> None:
        self._access.desk.notes.replace(notes)

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write a snapshot to one SQLite file, completely or not at all.

        It replaces an earlier snapshot. A file that is not an agent's, or that holds work done through `open` which
        this agent has not seen, is replaced only with `overwrite=True`.
        """
        with self._access as desk:
            store = self._access.store
            if store is None or not (os.path.exists(path) and store.path.samefile(path)):
                self._access.write()
                files.save(desk, path, overwrite, store)

    @classmethod
    def load(
        cls,
        path: FilePath,
        model: BaseModel | None = None,
        planner: Planner | None = None,
        *,
        seed: int | None = None,
        replay: bool = False,
        clock: Clock | None = None,
    ) -> Self:
        """Read an agent into memory. Its pending decisions still count.

        One that was given a seed goes on exactly as it would have. Any other draws afresh each time that it is loaded.

        Args:
            path: A file from `save` or `open`.
            model: Needed if the model is a custom one, since a file holds no code. It is checked against the file.
            planner: The same for a custom planner.
            seed: Starts another random stream.
            replay: Accept a changed model or planner, and learn the stored rows again from its prior.
            clock: As for `Agent`.
        """
        refuse_if_forked()
        with contextlib.closing(Store(path)) as store, store.transaction(write=False):
            contents = files.read(store, closed=True)
            desk = replayed(store, contents, model, planner) if replay else None
        desk = desk or files.restore(contents, model, planner)
        desk.read_clock = _checked_clock(clock)
        if seed is not None:
            desk.reseed(seed)
        return cls._over(Access(desk))

    @classmethod
    def open(
        cls,
        path: FilePath,
        model: BaseModel | None = None,
        planner: Planner | None = None,
        *,
        seed: int | None = None,
        replay: bool = False,
        clock: Clock | None = None,
        **settings: Any,
    ) -> Self:
        """An agent that lives in a file, created if absent, and that any number of processes may share.

        Each call first catches up with the others, and stores its result before it returns. Each opener has a random
        stream of its own. `settings` are those of `Agent`, which must match the file's if it exists; the other
        arguments are those of `load`.
        """
        asked, clock = Settings(**settings), _checked_clock(clock)
        seed = seed if seed is None else whole_number(seed, "seed", least=0)
        access = open_file(path, model, planner, lambda: _new(model, planner, seed, asked, clock), replay)
        access.desk.read_clock = clock
        access.desk.reseed(seed)
        for name in settings:
            if getattr(asked, name) != (stored := getattr(access.desk.settings, name)):
                access.close()
                raise ValueError(f"{name} is {settings[name]}, but {path} was created with {stored}; leave it out")
        return cls._over(access)

    def close(self) -> None:
        """Let go of an opened file, as leaving `with agent:` does. Nothing is lost without it."""
        self._access.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        with self._access as desk:
            return reports.overview(desk, self._access.store)

    def __deepcopy__(self, memo: Any) -> Self:
        with self._access as desk:
            return self._over(Access(files.twin(desk)))

    def __reduce__(self) -> Any:
        raise TypeError("an Agent cannot be pickled; use save and Agent.load, or Agent.open in each process")

    @classmethod
    def _over(cls, access: Access) -> Self:
        agent = object.__new__(cls)
        agent._access = access
        return agent

    def _state(self) -> tuple[BaseModel, Belief, History]:
        with self._access as desk:
            return desk.model, desk.belief(), desk.history()


def _new(model: Any, planner: Planner | None, seed: int | None, settings: Settings, clock: Clock | None) -> Desk:
    refuse_if_forked()
    planner = Thompson() if planner is None else planner
    desk = Desk.new(identity.check_model(model), identity.check_planner(planner), settings, clock)
    desk.reseed(seed)
    return desk


def _checked_clock(clock: Any) -> Clock | None:
    if clock is not None and not callable(clock):
        raise ValueError(f"clock is {clock!r:.80}; pass a function that gives the time, such as time.time")
    return clock
