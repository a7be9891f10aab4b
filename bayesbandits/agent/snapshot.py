"""An agent's state as a snapshot, and an agent from a snapshot and the events after it."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from bayesbandits import step
from bayesbandits.agent import archive, following, identity, migration, named, waiting
from bayesbandits.agent.arm_set import ArmSet
from bayesbandits.agent.ledger import Columns, Ledger, joined
from bayesbandits.agent.row_ids import IdSet
from bayesbandits.agent.settings import Settings, length
from bayesbandits.agent.state import AgentState
from bayesbandits.agent.timeline import Pauses, Timeline
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Label
from bayesbandits.inference.protocol import Inference
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64, named_leaves, with_named_leaves
from bayesbandits.planners.protocol import Memory, Planner
from bayesbandits.runtime.learner import Learner
from bayesbandits.runtime.packing import Packing
from bayesbandits.storage import events
from bayesbandits.storage.encoding import Plain, Unstorable, decode, encode
from bayesbandits.storage.log import EventLog


class Contents(NamedTuple):
    """What was read from a store in one transaction, before any slow work is done with it."""

    head: events.Head
    length: int
    setup: events.Setup
    snapshot: events.Snapshot
    snapshot_position: int
    later: list[archive.Numbered]

    @classmethod
    def read(cls, log: EventLog) -> Contents:
        """The caller is inside a transaction."""
        position, snapshot = log.get(events.Snapshot)
        return cls(
            log.head,
            log.length,
            log.get(events.Setup)[1],
            snapshot,
            position,
            list(log.every_event(position, log.length)),
        )

    @property
    def notes(self) -> dict[str, Plain]:
        """The user's notes."""
        notes = dict(self.snapshot.notes)
        for _, event in self.later:
            if isinstance(event, events.NotesChanged):
                notes = {key: value for key, value in (notes | event.changed).items() if key not in event.removed}
        return notes

    @property
    def labels(self) -> set[Label]:
        """The arms on offer."""
        labels = set(_arm_set(self.snapshot).labels)
        for _, event in self.later:
            if isinstance(event, events.ArmAdded):
                labels.add(event.label)
            elif isinstance(event, events.ArmRetired):
                labels.discard(event.label)
        return labels

    def reader(self, model: BaseModel) -> archive.Reader:
        """Reads the events for this model."""
        return archive.Reader(model.schema, model.outcomes, schemas_before(self.setup, self.length, model.schema))


def schemas_before(setup: events.Setup, length: int, schema: Schema) -> list[tuple[int, Plain]]:
    """The `earlier_schemas` for a model with this schema that goes on from a log of this length."""
    stored = setup.model["schema"]
    return [*(setup.earlier_schemas or ()), *[(length, stored)] * (Schema.from_data(stored) != schema)]


def setup_of(state: AgentState, earlier_schemas: list[tuple[int, Plain]] | None = None) -> events.Setup:
    """What an agent was built with."""
    model, settings = identity.describe_model(state.base), dataclasses.asdict(state.settings)
    seed = state.seed if state.seeded else None
    return events.Setup(model=model, settings=settings, seed=seed, earlier_schemas=earlier_schemas or None)


@in_float64
def snapshot_of(state: AgentState) -> events.Snapshot:
    """An agent's state, without its closed decisions and the ids of its rows."""
    learner, ledger, arms = state.learner, state.ledger, state.arms
    learner.flush()
    (belief, memory), plan, opened = learner.live.current(), learner.live.plan, ledger.open_rows()
    return events.Snapshot(
        arms={"known": arms.known.to_data(), "retired": arms.retired, "original": arms.original},
        learner={
            "arms": learner.model.arms.to_data(),
            "belief": belief.inference.to_arrays(belief),
            "history": learner.history.to_arrays(),
            "aged_to": learner.aged_to,
            "learned": learner.learned,
            "planner": identity.describe_planner(learner.planner),
            "plan": named_leaves(plan),
            "plan_structure": _structure(plan, belief),
            "state": named_leaves(memory.state),
            "pending": named_leaves(memory.pending),
        },
        open_decisions=archive.archived(ledger.columns(opened), state.base.outcomes).fields(),
        open_positions=ledger.position[opened].tolist(),
        made=ledger.made,
        learned=learner.learned,
        round=state.round,
        pauses=list(state.pauses.runs),
        writers=dict(state.writers),
        files=dict(state.files),
        titles=list(state.base.schema.titles),
        notes=dict(state.notes),
        waiting=dataclasses.asdict(state.waiting) if learner.live.sees_pending else None,
    )


def clock_of(state: AgentState) -> dict[str, float | None]:
    """The clock, as the head has it."""
    return dataclasses.asdict(state.timeline)


def restore(contents: Contents, base: BaseModel, planner: Planner | None, closed: Columns | None = None) -> AgentState:
    """The agent as it was, from the model that `identity.stored_model` gave and any `closed` decisions."""
    snapshot, half_life = contents.snapshot, length(contents.setup.settings["half_life"])
    learner = _learner(snapshot.learner, base, planner, half_life, is_migrated=snapshot.format_1_calls is not None)
    migration.repeat(learner, snapshot.format_1_calls or ())
    return around(contents, base, learner, closed, learning=True)


def around(contents: Contents, base: BaseModel, learner: Learner, closed: Columns | None, learning: bool) -> AgentState:
    """An agent with the stored books around this learner. With `learning`, that follows the later events too."""
    snapshot, settings, reader = contents.snapshot, Settings(**contents.setup.settings), contents.reader(base)
    decisions = reader.decisions([(contents.snapshot_position, events.Archived(**snapshot.open_decisions))])
    decisions["position"] = np.array(snapshot.open_positions, np.int64)
    ledger = Ledger(base.schema.width, len(base.outcomes), settings.ledger_size, snapshot.made)
    ledger.extend(decisions if closed is None else joined(decisions, closed))
    state = AgentState(base, settings, _arm_set(snapshot), learner, ledger, 0.0)
    state.reseed(contents.setup.seed)
    state.round, state.pauses = snapshot.round, Pauses(snapshot.pauses if state.expires_by_rounds else ())
    state.writers, state.files, state.loaded_row_ids = dict(snapshot.writers), dict(snapshot.files), None
    state.notes.update(snapshot.notes)
    state.name_context(tuple(snapshot.titles))
    if snapshot.waiting is None:
        waiting.recount(state)
    else:
        state.waiting = waiting.Waiting(**snapshot.waiting)
    catch_up(state, contents.later, contents.head, reader, learning)
    return state


def catch_up(
    state: AgentState, later: list[archive.Numbered], head: events.Head, reader: archive.Reader, learning: bool = True
) -> None:
    """Follow these events, which end at this head."""
    for position, event in later:
        following.follow(state, position, event, reader, learning)
    state.timeline = Timeline(**head.clock)  # type: ignore[arg-type]


def twin(state: AgentState) -> AgentState:
    """An independent agent in memory, as if this one had been saved and loaded."""
    snapshot = events.Snapshot(**decode(encode(snapshot_of(state).fields())))
    contents = Contents(events.Head(identity="", token="", clock=clock_of(state)), 0, setup_of(state), snapshot, 0, [])
    other = restore(contents, state.base, state.learner.planner, state.ledger.columns(state.ledger.closed_rows()))
    other.read_clock, other.loaded_row_ids = state.read_clock, IdSet()
    other.row_ids.add(state.row_ids.hashes())
    return other


def _arm_set(snapshot: events.Snapshot) -> ArmSet:
    return ArmSet(Arms.from_data(snapshot.arms["known"]), snapshot.arms["retired"], snapshot.arms["original"])


@in_float64
def _learner(
    stored: Mapping[str, Plain], base: BaseModel, planner: Planner | None, half_life: float, is_migrated: bool
) -> Learner:
    arms = Arms.from_data(stored["arms"])
    model = base if arms == base.arms else base.with_arms(arms)

    def filled(template: PyTree, name: str, owner: str, stored_as: Inference | None = None) -> PyTree:
        arrays = stored[name]
        with contextlib.suppress(KeyError):
            found = stored_as.from_arrays(template, arrays) if stored_as else with_named_leaves(template, arrays)
            # A plan's structure is stored without its shapes, and a migration leaves arrays under their old names too.
            if (name == "plan" or _fits(found, template)) and (is_migrated or len(arrays) <= len(named_leaves(found))):
                return jax.device_put(found)
        raise identity.ChangedModel(
            f"the stored arrays do not fit this {owner}: it has changed, or another version of bayesbandits kept "
            "them in another form; pass replay=True to learn the stored rows again"
        )

    prior = model.prior()
    belief = filled(prior, "belief", "model", prior.inference)

    def solved(planner: Planner) -> tuple[PyTree, Memory]:
        try:
            template = named.built(stored["plan_structure"], belief)
        except Unstorable:
            template = step.plan_for(planner, belief, model.schema.width, progress=True)
        plan = filled(template, "plan", "planner")
        state, pending = step.start(planner, plan, belief, model.schema.width)
        # Where none are stored, they are counted from the ledger.
        pending = filled(pending, "pending", "planner") if pending is not None and stored.get("pending") else pending
        return plan, Memory(filled(state, "state", "planner"), pending)

    learner = Learner(model, model.history().load(stored["history"]), half_life, stored["aged_to"])
    learner.attach(identity.stored_planner(stored["planner"], planner), belief, solved)
    learner.learned = stored["learned"]
    return learner


def _fits(found: PyTree, template: PyTree) -> bool:
    """Whether the arrays that both trees name have the same shapes. A belief may have changed its method."""
    shapes = {path: leaf.shape for path, leaf in named_leaves(template).items()}
    return all(shapes.get(path, leaf.shape) == leaf.shape for path, leaf in named_leaves(found).items())


def _structure(plan: PyTree, belief: Belief) -> Plain:
    """A plan without its arrays, so that loading need not solve it again; `UNKNOWN` if it cannot be built from that."""
    try:
        plain = decode(encode(named.plain(jax.tree.map(lambda _: 0, plan))))
        if Packing.of(with_named_leaves(named.built(plain, belief), named_leaves(plan))) == Packing.of(plan):
            return plain
    except ValueError, KeyError:
        pass
    return named.UNKNOWN
