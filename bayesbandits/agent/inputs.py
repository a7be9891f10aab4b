"""The forms that callers give outcomes, rows and beliefs in, checked and reduced to what the desk takes."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bayesbandits.agent.decision import Decision, Decisions, parse_id
from bayesbandits.agent.settings import finite_number, whole_number
from bayesbandits.agent.state import Desk
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import BadCell, Column, cells
from bayesbandits.data.keyed import keys_of
from bayesbandits.data.records import Rows


def observe(desk: Desk, decision: Any, outcome: Any) -> None:
    """Hand one decision's outcome to the desk, or those of many."""
    if type(decision) is Decision or cells.is_cell(decision):
        if type(outcome) is not float or not math.isfinite(outcome):
            outcome = finite_number(outcome, "the outcome")
        tag, number = _key(decision)
        desk.settle(number, tag, outcome, decision)
        return
    outcome = _in_decision_order(outcome, decision)
    if cells.is_cell(outcome):
        outcome = np.full(len(decision), finite_number(outcome, "the outcome"))
    outcomes = Column("outcome").encode_many(cells.as_column(outcome, "outcomes"))
    for row in np.flatnonzero(np.isnan(outcomes))[:1].tolist():
        raise BadCell(row, "outcome", "it is empty or NaN; correct or drop that row")
    if len(outcomes) != len(decision):
        raise ValueError(f"got {len(decision)} decisions but {len(outcomes)} outcomes; pass one outcome for each")
    if isinstance(decision, Decisions):
        desk.settle_many(decision._numbers, decision._tag, outcomes, decision)
        return
    names = list(decision)
    keys = [_key(name) for name in names]
    numbers, tags = np.array([key[1] for key in keys], np.int64), np.array([key[0] for key in keys], object)
    desk.settle_many(numbers, tags, outcomes, names)


def contexts(desk: Desk, given: Any) -> np.ndarray:
    """Many rounds' contexts, encoded. A model without a context may be given their number."""
    schema = desk.base.schema
    if not schema.width and given is not None and cells.is_cell(given):
        return np.empty((whole_number(given, "the number of rows", least=0), 0))
    return schema.encode_many(given, desk.roster.live.labels)


def one_round(desk: Desk, given: Any) -> np.ndarray:
    """One round's context, encoded, where a table of several rows must be labelled by arm."""
    schema, labels = desk.base.schema, desk.roster.live.labels
    if schema.is_many(given, labels):
        raise ValueError(
            "predict takes one round's context, and this table has several rows; call it for each row. If the rows are "
            "the arms' own contexts, label them: pass a mapping from arm to row, or put the arms in a pandas index "
            "named 'arm'"
        )
    return schema.encode_one(given, labels)


def rows(desk: Desk, contexts: Any, arms: Any, outcomes: Any) -> Rows:
    """Logged rows, encoded. They may name retired arms; then a context for each arm covers those too."""
    roster = desk.roster
    named = set(cells.distinct(cells.as_column(arms, "arms"), "arms")[1]) if roster.retired else set()
    retired = any(roster.known.labels[position] in named for position in roster.retired)
    return desk.learner.model.rows(contexts, arms, outcomes, roster.known if retired else roster.live)


def belief(given: Any, current: Belief) -> Belief:
    """A belief that can take the place of the current one."""
    leaves, structure = jax.tree.flatten(current)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(given)]
    if type(given) is not type(current) or shapes != [np.shape(leaf) for leaf in leaves]:
        raise ValueError(
            f"a {type(given).__name__} of these shapes does not fit this agent's model; "
            "assign a belief from `model.prior()`, or from an agent with the same model and arms"
        )
    if not np.array_equal(given.arms, current.arms, equal_nan=True):
        raise ValueError("that belief is about other arms; assign one from an agent with the same model and arms")
    return jax.tree.unflatten(structure, jax.tree.leaves(given))


def _in_decision_order(outcomes: Any, decisions: Any) -> Any:
    """Outcomes that are keyed by id, as a list in the order of the decisions."""
    keys = keys_of(outcomes)
    if not keys or parse_id(keys[0])[1] < 0:
        return outcomes
    ids = [each.id if isinstance(each, Decision) else each for each in decisions]
    by_id = dict(zip(keys, outcomes.values() if isinstance(outcomes, Mapping) else outcomes, strict=True))
    if len(by_id) < len(keys) or (odd := by_id.keys() ^ set(ids)):
        problem = (
            "repeat an id" if len(by_id) < len(keys) else f"and the decisions differ in {cells.listed(sorted(odd))}"
        )
        raise ValueError(f"the outcomes' ids {problem}; pass one outcome for each decision")
    return [by_id[id] for id in ids]


def _key(decision: Any) -> tuple[str, int]:
    return (decision._tag, decision._number) if isinstance(decision, Decision) else parse_id(decision)
