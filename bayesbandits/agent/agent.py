"""`Agent`: a model and a planner run live, with checked inputs, a ledger of decisions and a file to live in."""

import collections
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, Self, cast

import numpy as np
import pandas as pd
import xarray as xr

from bayesbandits.agent import (
    deciding,
    identity,
    inputs,
    observing,
    reports,
    saving,
    snapshot,
    updating,
    waiting,
    windows,
)
from bayesbandits.agent.access import Access, open_store
from bayesbandits.agent.decision import Decision, Decisions
from bayesbandits.agent.saving import Place
from bayesbandits.agent.settings import LEDGER_SIZE, Default, Duration, Settings
from bayesbandits.agent.state import AgentState
from bayesbandits.agent.timeline import Clock
from bayesbandits.agent.updating import Intake
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import TableLike, cells
from bayesbandits.data.checks import whole_number
from bayesbandits.data.records import Label, Request
from bayesbandits.forks import refuse_if_forked
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Planner
from bayesbandits.planners.soft_lookahead import SoftLookahead
from bayesbandits.runtime import batches
from bayesbandits.storage.events import StateReplaced


class Agent:
    """Chooses arms and learns from their outcomes, however late they come.

    Bad input raises `ValueError` and changes nothing. Threads may share an agent; processes share one through `open`.
    A duration is a number of rounds, or clock time as a `datetime.timedelta`.

    Args:
        model: A `bb.Model`, or one from `bb.models`.
        planner: How to choose; by default `bb.SoftLookahead()`.
        seed: The same seed, calls and outcomes give the same decisions.
        expire_after: How long a decision waits for its outcome. Without it, for ever.
        default_outcome: What a decision counts as if no outcome came, such as 0 for no click. Every decision is then
            learned when its window closes, so that quick outcomes do not get ahead of missing ones. For several
            outcomes it is a mapping, such as `{"bought": 0}`, and those that it leaves out are absent.
        half_life: The age at which an outcome counts half, measured from its decision. Without it, none is forgotten.
        ledger_size: How many of the latest closed decisions `decisions()` remembers. An opened file keeps them all.
        clock: A function that gives the time, as seconds since 1970 or as a `datetime`; by default the system's.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["news", "sport"]), seed=0)
        >>> decision = agent.choose()
        >>> agent.observe(decision, 1)
        {}
        >>> agent.decisions()["status"].tolist()
        ['learned']
    """

    def __init__(
        self,
        model: BaseModel,
        planner: Planner | None = None,
        seed: int | None = None,
        expire_after: Duration | None = None,
        default_outcome: Default | None = None,
        half_life: Duration | None = None,
        *,
        ledger_size: int = LEDGER_SIZE,
        clock: Clock | None = None,
    ) -> None:
        settings = Settings(expire_after, default_outcome, half_life, ledger_size)
        self._access = Access(_new(model, planner, seed, settings, _checked_clock(clock)))

    def choose(self, context: TableLike = None, available: Collection[Label] | None = None) -> Decision:
        """Choose an arm.

        Args:
            context: A vector or a table's row, or one for each arm; None for a model without a context.
            available: The labels to choose among; by default all.

        Returns:
            The decision, with its `arm`, `id` and `propensity`.
        """
        with self._access as state:
            arms = state.arms
            offer = arms.everything if available is None else arms.offer(available)
            decision = deciding.decide(state, state.base.schema.encode_one(context, arms.live), offer)
            state.note_titles(context)
            return decision

    def choose_many(self, contexts: TableLike, available: TableLike = None) -> Decisions:
        """Choose for many rows at once, each as if it were asked for after the one before.

        Args:
            contexts: A context for each row; for a model without one, the number of rows.
            available: One list of labels, a list for each row, or a boolean table with a column for each of `arms`.

        Returns:
            The decisions, with `arm`, `id` and `propensity` as arrays.
        """
        with self._access as state:
            encoded = inputs.contexts(state, contexts)
            masks, offered = state.arms.offers(available, len(encoded))
            decisions = deciding.decide_many(state, Request(encoded, masks), offered)
            state.note_titles(contexts)
            return decisions

    def rank(
        self, context: TableLike = None, k: int | None = None, available: Collection[Label] | None = None
    ) -> list[Decision]:
        """The top `k` distinct arms, best first; all of them by default.

        Each place is a decision of its own among the arms not yet placed. Its propensity is the chance of that arm
        given the places above it, so the product of the propensities is the chance of the whole list. The list
        is one round, for `expire_after` and `half_life`.

        Args:
            context: As for `choose`.
            k: The length of the list.
            available: The labels to choose among; by default all.
        """
        with self._access as state:
            arms = state.arms
            left = list(arms.labels if available is None else arms.offer(available).labels or ())
            count = len(left) if k is None else whole_number(k, "k", least=1)
            if count > len(left):
                raise ValueError(f"k is {k}, but only {len(left)} arms are available; ask for at most that many")
            slate = deciding.decide_slate(state, state.base.schema.encode_one(context, arms.live), left, count)
            state.note_titles(context)
            return slate

    def observe(
        self,
        decision: Decision | str | Decisions | Collection[Decision | str],
        outcome: TableLike,
        *,
        arm: TableLike = None,
    ) -> dict[str, str]:
        """Learn the outcome of a decision, or those of many.

        In a batch, decisions that already have an outcome or have expired are skipped, and the others are taken. Any
        other fault in it raises, and then none is taken.

        Args:
            decision: A decision or its id; or a batch, or a list of either.
            outcome: A number. For many, one for each, in their order or keyed by id, or one for all. A model's
                several outcomes go in a mapping by name, where one that is left out, None or NaN is absent; for many
                decisions, in a table or a list of such mappings.
            arm: The arm that was really played, if someone overrode the decision. For many, it is given like the
                outcomes, with None for a decision that was followed.

        Returns:
            The ids that a batch skipped, each with `"duplicate"` or `"expired"`.

        Raises:
            DuplicateOutcome: if a single decision already has an outcome.
            ExpiredDecision: if its window has closed.
            UnknownDecision: if this agent did not make a decision.
        """
        with self._access as state:
            if type(decision) is not Decision and not cells.is_cell(decision):
                return observing.observe_many(
                    state, cast(Decisions | Collection[Decision | str], decision), outcome, arm
                )
            observing.observe_one(state, decision, outcome, arm)
            return {}

    def update(
        self,
        contexts: TableLike,
        arms: TableLike,
        outcomes: TableLike,
        *,
        times: TableLike = None,
        weights: TableLike = None,
        ids: TableLike = None,
    ) -> dict[str, str]:
        """Learn from logged rows, oldest first.

        Args:
            contexts: A context for each row, or None for a model without one. A ledger from `decisions()` brings
                its own `times` and `ids`, and its decisions without a final outcome are skipped.
            arms: The label of the arm that was played in each row.
            outcomes: Each row's outcome. For a model's several outcomes, a table with a column of each name, where an
                empty cell is absent.
            times: When each was decided, or one time for all: datetimes, ISO text, or seconds since 1970. By
                default, now. The rows of one call are then taken in order of time.
            weights: How many equal rows each stands for, so that 100 clicks in 10,000 are two rows.
            ids: An id for each row. One that this agent has learned from, as a row or as a decision, is skipped.

        Returns:
            The ids that were skipped, each with `"duplicate"` or `"no outcome"`. A warning counts their rows.
        """
        with self._access as state:
            skipped = updating.update(state, contexts, arms, outcomes, times, weights, ids)
        if skipped:
            reasons = collections.Counter(reason for _, reason in skipped)
            counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
            warnings.warn(f"skipped {len(skipped):,} of {len(arms):,} rows ({counts})", stacklevel=2)
        return dict(skipped)

    def absorb(self, change: Callable[[Belief, History], Belief], titles: Sequence[str] = ()) -> None:
        """Take the belief that `change(belief, history)` returns, with the history as it leaves it.

        This is how a log too large for `update` is learned. If `change` raises, the agent stays as it was.
        `titles` are the log's names for the entries of a vector context.
        """
        with self._access as state:
            Intake(state).absorb(change)
            state.name_context(tuple(titles))

    def add_arm(self, arm: Label, features: TableLike = None, payoff: float | None = None) -> None:
        """Offer a new arm, keeping all that was learned. A retired label comes back with what was known of it.

        Args:
            arm: Its label.
            features: Its row of features, if the model has `arm_features`.
            payoff: Its value per unit of reward, if the model has payoffs.
        """
        with self._access as state:
            windows.tick(state)
            state.add_arm(arm, features, payoff)

    def retire_arm(self, arm: Label) -> None:
        """Stop offering an arm. The outcomes of its earlier decisions are still learned."""
        with self._access as state:
            state.retire_arm(arm)

    def predict(self, context: TableLike = None) -> xr.Dataset:
        """What each arm is expected to give in one round's context.

        Returns:
            Over `arm`: the expected reward's `mean` and `sd`, and the next outcome's `outcome_mean` and `outcome_sd`.
            With several outcomes those two also run over `outcome`, and are estimated from draws with a fixed seed.
        """
        with self._access as state:
            encoded = inputs.one_round(state, context)
            state.learner.model.check_contexts(encoded, state.arms.mask)
            return reports.prediction(state.learner.model, windows.belief(state), encoded, state.arms)

    def probabilities(self, contexts: TableLike, available: TableLike = None) -> np.ndarray:
        """Each of `arms`' chance of being chosen in each row. Takes what `choose_many` does, but decides nothing."""
        with self._access as state:
            encoded, arms, live = inputs.contexts(state, contexts), state.arms, state.learner.live
            requests, belief = Request(encoded, arms.offers(available, len(encoded))[0]), windows.belief(state)
            state.learner.model.check_contexts(*requests)
            planner, situation = live.planner, live.situation(requests)._replace(belief=belief)
        if not len(encoded):
            return np.empty((0, len(arms.labels)))
        return batches.probabilities(planner, situation)[:, arms.positions]

    def allocation(self, n: int, context: TableLike = None, available: Collection[Label] | None = None) -> pd.Series:
        """Each arm's expected share of the next `n` decisions, for a team that splits its traffic elsewhere.

        It decides nothing. The shares allow for `n`: each arm in doubt gets the decisions that it takes to judge it,
        as far as there are enough, and the leader gets the rest.

        Args:
            n: How many decisions will be made before more outcomes are learned.
            context: As for `choose`.
            available: The labels to share among; by default all.

        Returns:
            The shares by arm, which add up to 1.

        Example:
            >>> import bayesbandits as bb
            >>> bb.Agent(bb.models.bernoulli(["a", "b"])).allocation(1000).round(2).to_dict()
            {'a': 0.5, 'b': 0.5}
        """
        n = whole_number(n, "n", least=1)
        with self._access as state:
            arms, live = state.arms, state.learner.live
            offer = arms.everything if available is None else arms.offer(available)
            request, belief = Request(inputs.one_round(state, context), offer.mask), windows.belief(state)
            state.learner.model.check_contexts(*request)
            planner, situation = live.planner, live.situation(request)._replace(belief=belief)
        shares = batches.allocation(planner, situation, n)[arms.positions]
        return pd.Series(shares, pd.Index(arms.labels, name="arm"), name="share")

    def decisions(self) -> pd.DataFrame:
        """The ledger: `id`, `time`, `arm`, `propensity`, `status`, `outcome`, `available` and the context's columns.

        `chosen_arm` follows if any decision was overridden, and `arm_contexts` if any had a context for each arm.
        Several outcomes have a column each, under their names, in place of `outcome`.
        """
        return reports.ledger_table(self._access.decisions(), self._access.state.base)

    def to_arviz(
        self, draws: int = 1000, method: str = "belief", context: TableLike = None, **options: Any
    ) -> xr.DataTree:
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

    def path(self, context: TableLike = None, points: int = 40) -> xr.Dataset:
        """What was believed after each of up to `points` numbers of outcomes."""
        from bayesbandits.diagnostics.path import belief_path

        model, _, history = self._state()
        return belief_path(model, history, context=context, points=points)

    @in_float64
    def planning(self) -> xr.Dataset:
        """What the planner has solved and learned, such as its value table or its training losses."""
        with self._access as state:
            state.learner.flush()
            live = state.learner.live
            return live.planner.describe(live.plan, live.current()[1].state)

    @property
    def model(self) -> BaseModel:
        """The model, on the arms that are on offer now."""
        with self._access as state:
            return state.model

    @property
    def arms(self) -> list[Label]:
        """The labels of the arms on offer."""
        with self._access as state:
            return list(state.arms.labels)

    @property
    def planner(self) -> Planner:
        """How arms are chosen. A planner that is assigned starts afresh, from the belief held now."""
        with self._access as state:
            return state.learner.planner

    @planner.setter
    def planner(self, planner: Planner) -> None:
        with self._access as state:
            windows.tick(state)
            state.learner.flush()
            state.learner.attach(identity.check_planner(planner), state.learner.live.current()[0])
            waiting.recount(state)
            state.record(StateReplaced(reason="another planner"))

    @property
    def belief(self) -> Belief:
        """What is known now, as an immutable snapshot. Assigning one starts a new history from it."""
        with self._access as state:
            return windows.belief(state)

    @belief.setter
    def belief(self, belief: Belief) -> None:
        with self._access as state:
            belief = inputs.belief(belief, windows.belief(state))
            # The belief may hold the decisions that were due, so they must not be learned after it.
            state.timeline.confirm()
            windows.tick(state)
            history = state.learner.model.history(belief)
            history.from_prior = False
            state.learner.replace(belief, history, state.clock)
            state.record(StateReplaced(reason="a belief was assigned"))

    @property
    def history(self) -> History:
        """A copy of the recent rows behind the belief."""
        with self._access as state:
            windows.tick(state)
            return windows.history(state)

    @property
    def notes(self) -> dict[str, Any]:
        """Plain data of your own, stored with the agent."""
        return self._access.notes()

    @notes.setter
    def notes(self, notes: dict[str, Any]) -> None:
        self._access.notes().replace(notes)

    def save(self, path: Place, *, overwrite: bool = False) -> None:
        """Write the agent to one SQLite file or to a `Store`, completely or not at all.

        It replaces an earlier snapshot. A file that is not an agent's, or that holds work done through `open` which
        this agent has not seen, is replaced only with `overwrite=True`.
        """
        self._access.save(path, overwrite)

    @classmethod
    def load(
        cls,
        path: Place,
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
            path: A file from `save` or `open`, or a `Store`.
            model: Needed if the model is a custom one, since a file holds no code. It is checked against the file.
            planner: The same for a custom planner.
            seed: Starts another random stream.
            replay: Accept a changed model or planner, and learn the stored rows again from its prior.
            clock: As for `Agent`.
        """
        refuse_if_forked()
        state = saving.load(path, model, planner, replay)
        state.read_clock = _checked_clock(clock)
        if seed is not None:
            state.reseed(seed)
        return cls._over(Access(state))

    @classmethod
    def open(
        cls,
        path: Place,
        model: BaseModel | None = None,
        planner: Planner | None = None,
        *,
        seed: int | None = None,
        replay: bool = False,
        clock: Clock | None = None,
        **settings: Any,
    ) -> Self:
        """An agent that lives in a file or a `Store`, created if absent, and that any number of processes may share.

        Each call first catches up with the others, and stores its result before it returns. Each opener has a random
        stream of its own. `settings` are those of `Agent`, which must match the file's if it exists; the other
        arguments are those of `load`.
        """
        asked, clock = Settings(**settings), _checked_clock(clock)
        seed = seed if seed is None else whole_number(seed, "seed", least=0)
        access = open_store(path, model, planner, lambda: _new(model, planner, seed, asked, clock), replay)
        access.state.read_clock = clock
        access.state.reseed(seed)
        for name in settings:
            if getattr(asked, name) != (stored := getattr(access.state.settings, name)):
                access.close()
                raise ValueError(f"{name} is {settings[name]}, but {path} was created with {stored}; leave it out")
        return cls._over(access)

    def close(self) -> None:
        """Let go of an opened file, as leaving `with agent:` does. No call is lost without it."""
        self._access.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        with self._access as state:
            return reports.overview(state, self._access.store)

    def __deepcopy__(self, memo: object) -> Self:
        with self._access as state:
            return self._over(Access(snapshot.twin(state)))

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Agent cannot be pickled; use save and Agent.load, or Agent.open in each process")

    @classmethod
    def _over(cls, access: Access) -> Self:
        agent = object.__new__(cls)
        agent._access = access
        return agent

    def _state(self) -> tuple[BaseModel, Belief, History]:
        with self._access as state:
            return state.model, windows.belief(state), windows.history(state)


def access_of(agent: Agent) -> Access:
    """The way to an agent's state, for the other parts of this package."""
    return agent._access


def _new(
    model: object, planner: Planner | None, seed: int | None, settings: Settings, clock: Clock | None
) -> AgentState:
    refuse_if_forked()
    planner = SoftLookahead() if planner is None else planner
    state = AgentState.new(identity.check_model(model), identity.check_planner(planner), settings, clock)
    state.reseed(seed)
    return state


def _checked_clock(clock: Clock | None) -> Clock | None:
    if clock is not None and not callable(clock):
        raise ValueError(f"clock is {clock!r:.80}; pass a function that gives the time, such as time.time")
    return clock
