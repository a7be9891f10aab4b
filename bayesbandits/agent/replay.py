"""An agent from a file's rows, learned afresh by a model and planner that may differ from those it had."""

import itertools
import warnings

import numpy as np

from bayesbandits.agent import files, identity
from bayesbandits.agent.arm_set import Roster
from bayesbandits.agent.encoding import decode
from bayesbandits.agent.recoding import as_cells, recoded
from bayesbandits.agent.settings import length
from bayesbandits.agent.state import Desk
from bayesbandits.agent.storage import Store
from bayesbandits.data import cells
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.learner import Learner

_MOST_PAST_NUMBERS = 1000


def replayed(store: Store, contents: files.Contents, model: BaseModel | None, planner: Planner | None) -> Desk:
    """The agent with its stored rows learned from the prior."""
    setup, roster, head = contents.parts["setup"], Roster(*contents.parts["roster"]), contents.head
    base, old = identity.stored_model(setup["model"], model, roster, replay=True), setup["model"]["schema"]
    if roster.original:
        roster = Roster(base.arms)
    elif base.arms != setup["model"]["arms"]:
        raise ValueError("this agent's arms were added or retired, so a replay cannot change their features or payoffs")
    model, roster = _with_past_numbers(store, base if roster.original else base.with_arms(roster.known), roster)
    belief, width = model.prior(), model.schema.width
    learner = Learner(model, History(belief, width), length(setup["settings"]["half_life"]), 0)
    decisions = contents.decisions | {"context": recoded(contents.decisions["context"], old, model.schema)}
    decisions["shown"] = np.fromiter(
        (shown if shown is None else recoded(shown, old, model.schema) for shown in decisions["shown"]), object
    )
    desk = files.desk_around(contents._replace(decisions=decisions), base, roster, learner)
    stored, left_out = 0, []
    for group in itertools.batched(map(decode, store.lessons()), files.LESSONS_AT_ONCE, strict=False):
        arms = np.fromiter(itertools.chain.from_iterable(lesson["arms"] for lesson in group), object)
        table = np.concatenate([lesson["table"] for lesson in group])
        stored += len(arms)
        if not model.any_number:
            kept = np.array([arm in model.arms.lookup.positions for arm in arms], bool)
            left_out += arms[~kept].tolist()
            arms, table = arms[kept], table[kept]
        outcome, weight, when = table[:, :3].T
        rows = model.rows(as_cells(table[:, 3:], old) if width else None, arms.tolist(), outcome)
        # A wrong clock may have dated a row to the future.
        weight = np.minimum(weight * 2.0 ** np.minimum((when - desk.clock) / learner.half_life, 333), 1)
        belief = learner.history.learn(belief, rows._replace(weight=weight))
    if stored < head.learned:
        warnings.warn(
            f"the file holds {stored:,} of the {head.learned:,} rows that the agent had learned, and only those were "
            "replayed; add the others with `update`",
            stacklevel=4,
        )
    if left_out:
        warnings.warn(
            f"{len(left_out):,} of the {stored:,} stored rows were not replayed, since this model has no place for "
            f"their arms, {cells.listed(list(dict.fromkeys(left_out)))}",
            stacklevel=4,
        )
    learner.aged_to, learner.learned = desk.clock, stored
    learner.attach(planner or identity.stored_planner(contents.parts["learner"]["planner"], None), belief)
    desk.seen[head.version] = stored
    return desk


def _with_past_numbers(store: Store, model: BaseModel, roster: Roster) -> tuple[BaseModel, Roster]:
    """Give a model with per-arm sites a retired arm for each logged number, such as a price, that is off its list.

    They come last, so a model in which the arms' order matters cannot take them.
    """
    known = roster.known
    if model.any_number or not known.numeric or known.feature_names or not model.interchangeable_arms:
        return model, roster
    logged = {arm for lesson in map(decode, store.lessons()) for arm in lesson["arms"]}
    past = sorted(logged - set(known.labels))
    if not 0 < len(past) <= _MOST_PAST_NUMBERS:
        return model, roster
    for label in past:
        # It needs a payoff only if it comes back, and `add_arm` then asks for one.
        known = known.with_arm(len(known), label, payoff=0 if known.has_payoff else None)
    try:
        return model.with_arms(known), Roster(known, (*roster.retired, *range(len(roster.known), len(known))), False)
    except ValueError:  # The function is written for fewer arms, or the belief would be too large.
        return model, roster
