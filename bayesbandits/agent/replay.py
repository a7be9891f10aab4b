"""An agent from a store's rows, learned afresh by a model and planner that may differ from those it had."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayesbandits.agent import archive, identity, snapshot, waiting
from bayesbandits.agent.arm_set import ArmSet
from bayesbandits.agent.ledger import Columns
from bayesbandits.agent.settings import length
from bayesbandits.agent.state import AgentState
from bayesbandits.data import cells
from bayesbandits.data.arms import Arms
from bayesbandits.models.base import ONE_OUTCOME, BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.learner import Learner, aged
from bayesbandits.storage import events
from bayesbandits.storage.log import EventLog

_MOST_PAST_NUMBERS = 1000


class _Logged(NamedTuple):
    """Rows by label, as columns."""

    arms: np.ndarray
    contexts: np.ndarray
    outcomes: np.ndarray
    counts: np.ndarray
    times: np.ndarray
    rounds: np.ndarray


def replayed(
    log: EventLog, contents: snapshot.Contents, base: BaseModel, planner: Planner | None, closed: Columns | None
) -> AgentState:
    """The agent with its stored rows learned from the prior of `base`."""
    contents = contents._replace(setup=_with_default_for(base, contents.setup))
    half_life, reader = length(contents.setup.settings["half_life"]), contents.reader(base)
    state = snapshot.around(contents, base, Learner(base, base.history(), half_life, 0), closed, learning=False)
    if state.arms.original:
        state.arms = ArmSet(base.arms)
    elif base.arms != Arms.from_data(contents.setup.model["arms"]):
        raise ValueError("this agent's arms were added or retired, so a replay cannot change their features or payoffs")
    model = state.base if state.arms.original else state.base.with_arms(state.arms.known)
    model, state.arms = _with_past_numbers(_blocks(log, contents.length, reader), model, state.arms)
    belief, learner = model.prior(), Learner(model, model.history(), half_life, state.clock)
    left_out = []
    for block in _blocks(log, contents.length, reader):
        learner.learned += len(block.arms)
        if not model.any_number:
            kept = np.array([arm in model.arms.lookup.positions for arm in block.arms], bool)
            left_out += block.arms[~kept].tolist()
            block = _Logged._make(part[kept] for part in block)
        if len(model.outcomes) == 1:
            # It may have been one of several, and absent.
            block = _Logged._make(part[~np.isnan(block.outcomes[:, 0])] for part in block)
        contexts = archive.as_cells(block.contexts, model.schema) if model.schema.width else None
        rows = model.rows(contexts, block.arms.tolist(), dict(zip(model.outcomes, block.outcomes.T, strict=True)))
        rows = rows._replace(weight=block.counts, count=block.counts, time=block.times)
        age = np.nan_to_num(state.clock - (block.times if state.forgets_by_clock else block.rounds))
        belief = learner.history.learn(belief, aged(rows, np.maximum(age, 0), half_life))
    _warn_if_partial(learner.learned, _learned(contents), left_out)
    learner.attach(planner or identity.stored_planner(contents.snapshot.learner["planner"], None), belief)
    state.use(learner)
    waiting.recount(state)
    return state


def _with_default_for(model: BaseModel, setup: events.Setup) -> events.Setup:
    """The setup with its default outcome matched to this model's outcomes, as the stored rows are."""
    default, names = setup.settings["default_outcome"], model.outcomes
    stored = tuple(setup.model["fingerprint"].get("outcomes", ONE_OUTCOME))
    if default is None or stored == names:
        return setup
    by_name = default if isinstance(default, dict) else {stored[0]: default}
    if len(stored) == len(names) == 1:
        matched = {names[0]: default[stored[0]]} if isinstance(default, dict) else default
    elif not (matched := {name: outcome for name, outcome in by_name.items() if name in names}):
        raise ValueError(
            f"the stored default_outcome is for {cells.listed(list(by_name))}, but the model's outcomes are "
            f"{cells.listed(names)}; give its sites the stored names, or start a new agent and pass it the ledger's "
            "rows with `update`"
        )
    return dataclasses.replace(setup, settings=setup.settings | {"default_outcome": matched})


def _learned(contents: snapshot.Contents) -> int:
    """How many rows the stored agent had learned."""
    later = [event for _, event in contents.later]
    logged = sum(len(event.arms) for event in later if isinstance(event, events.RowsLearned))
    return contents.snapshot.learned + logged + sum(len(_teaching(event)) for event in later)


def _warn_if_partial(stored: int, learned: int, left_out: list[object]) -> None:
    if stored < learned:
        warnings.warn(
            f"the file holds {stored:,} of the {learned:,} rows that the agent had learned, and only those were "
            "replayed. The others are older, or of retired arms; add those that you have with `update`",
            stacklevel=5,
        )
    if left_out:
        warnings.warn(
            f"{len(left_out):,} of the {stored:,} stored rows were not replayed, since this model has no place for "
            f"their arms, {cells.listed(list(dict.fromkeys(left_out)))}",
            stacklevel=5,
        )


def _teaching(event: events.Event) -> list[int]:
    """The indices of the decisions that were learned with this event."""
    statuses = event.statuses if isinstance(event, events.Observed | events.Closed) else ()
    return [at for at, status in enumerate(statuses) if status in ("learned", "defaulted")]


def _blocks(log: EventLog, last: int, reader: archive.Reader) -> Iterator[_Logged]:
    """Every row that was learned, in that order, some thousands at a time."""
    corrections = list(log.events(0, last, events.ClockCorrected))
    parts, size = list[_Logged](), 0
    for position, part in itertools.chain(_learned_rows(log, last, reader), [(last, None)]):
        if part is not None:
            for at, correction in corrections:
                part.times[(part.times >= correction.since) & (at > position)] = correction.to
            parts.append(part)
            size += len(part.arms)
        if parts and (part is None or size >= events.MOST_ROWS):
            yield _Logged._make(map(np.concatenate, zip(*parts, strict=True)))
            parts, size = [], 0


def _learned_rows(log: EventLog, last: int, reader: archive.Reader) -> Iterator[tuple[int, _Logged]]:
    """Rows as they were learned, each with the position of the event that dated it."""
    decided: dict[str, tuple[int, events.Decisions, int]] = {}
    for position, event in log.every_event(0, last):
        if isinstance(event, events.RowsLearned):
            outcomes = archive.outcome_table(event.outcomes, reader.outcomes)
            contexts = reader.contexts(event.contexts, position)
            yield (
                position,
                _Logged(np.fromiter(event.arms, object), contexts, outcomes, event.counts, event.times, event.rounds),
            )
        elif isinstance(event, events.Decisions):
            event.contexts = reader.contexts(event.contexts, position)
            decided |= {id: (position, event, at) for at, id in enumerate(event.ids)}
        elif isinstance(event, events.Settled) and (
            taught := [at for at in _teaching(event) if event.ids[at] in decided]
        ):
            _, outcomes, played = archive.outcome_columns(event, reader.outcomes)
            sources = [decided[event.ids[at]] for at in taught]
            found = [_decision(*source, played[at], reader) for at, source in zip(taught, sources, strict=True)]
            arms, contexts, times, rounds = zip(*found, strict=True)
            rest = np.array(contexts), outcomes[taught], np.ones(len(taught)), np.array(times), np.array(rounds, float)
            yield min(source[0] for source in sources), _Logged(np.fromiter(arms, object), *rest)
        for id in event.keys:
            decided.pop(id, None)


def _decision(
    position: int, event: events.Decisions, at: int, played: events.Label | None, reader: archive.Reader
) -> tuple[events.Label, np.ndarray, float, int]:
    """The arm that was played for one decision, that arm's context, and the decision's time and round."""
    arm, context = event.arms[at] if played is None else played, event.contexts[at]
    if played is not None and event.described and (described := event.described[at]) is not None:
        assert event.arm_lists and event.arm_contexts
        context = reader.contexts(np.asarray(event.arm_contexts[at]), position)[event.arm_lists[described].index(arm)]
    return arm, context, event.times[at], event.rounds[at]


def _with_past_numbers(blocks: Iterator[_Logged], model: BaseModel, arms: ArmSet) -> tuple[BaseModel, ArmSet]:
    """Give a model with per-arm sites a retired arm for each logged number, such as a price, that is off its list.

    They come last, so a model in which the arms' order matters cannot take them.
    """
    known = arms.known
    if model.any_number or not known.numeric or known.feature_names or not model.interchangeable_arms:
        return model, arms
    past = sorted({arm for block in blocks for arm in block.arms} - set(known.labels))
    if not 0 < len(past) <= _MOST_PAST_NUMBERS:
        return model, arms
    for label in past:
        # It needs a payoff only if it comes back, and `add_arm` then asks for one.
        known = known.with_arm(len(known), label, payoff=0 if known.has_payoff else None)
    try:
        return model.with_arms(known), ArmSet(known, (*arms.retired, *range(len(arms.known), len(known))), False)
    except ValueError:  # The function is written for fewer arms, or the belief would be too large.
        return model, arms
