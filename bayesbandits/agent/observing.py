"""`observe`: match outcomes to their decisions, check them, and learn or hold them."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from bayesbandits.agent import feedback, windows
from bayesbandits.agent.decision import (
    Decision,
    Decisions,
    DuplicateOutcome,
    ExpiredDecision,
    RefusedOutcome,
    UnknownDecision,
    parse_id,
)
from bayesbandits.agent.ledger import DEFAULTED, EXPIRED, HELD, LEARNED, PENDING
from bayesbandits.agent.state import AgentState
from bayesbandits.data import BadCell, Column, TableLike, cells
from bayesbandits.data import outcomes as given_outcomes
from bayesbandits.data.checks import finite_number
from bayesbandits.data.keyed import keys_of
from bayesbandits.data.records import Label
from bayesbandits.storage import events

# Why a row or an outcome was skipped.
DUPLICATE, LATE = "duplicate", "expired"
_OBSERVED = (PENDING, HELD, LEARNED)


def observe_one(state: AgentState, decision: object, outcome: object, arm: object) -> None:
    """Take one decision's outcome, or raise."""
    names = state.base.outcomes
    is_plain = type(outcome) is float and len(names) == 1 and math.isfinite(outcome)
    outcomes: tuple[float, ...] = (outcome,) if is_plain else given_outcomes.one_row(outcome, names)  # type: ignore[assignment]
    windows.tick(state)
    ledger, model, (tag, number) = state.ledger, state.learner.model, _key(decision)
    row = ledger.find(number, tag)
    if row < 0 or ledger.status.item(row) != PENDING or windows.is_late(state, row):
        raise _refusal(state, statuses_of(state, [tag], [number])[0], tag, number, decision)
    if arm is not None:
        if not cells.is_cell(arm):
            raise ValueError(f"arm is {arm!r:.80}; for one decision, pass the label of the arm that was played")
        try:
            _take(state, np.array([row]), np.array([outcomes]), np.array([arm], object), np.ones(1, bool))
        except BadCell as bad:
            which = f"{bad.column!r}: " * (len(names) > 1)
            raise ValueError(f"{which}{bad.problem}; the decision still waits for its outcome") from None
        return
    context, position = ledger.context[row], ledger.position.item(row)
    if len(names) > 1:
        _check_several(state, row, outcomes)
    elif problem := model.outcome_problem(context, position, model.arms.table.value.item(position), outcomes[0]):
        raise ValueError(f"the outcome is {outcomes[0]:g}, but it {problem}; the decision still waits for one")
    elif model.needed_columns:
        model.warn_of_empty_numbers(context)
    if state.settings.default_outcome is None:
        feedback.learn_one(state, row, LEARNED, outcomes, None)
    else:
        ledger.mark_one(row, HELD, outcomes)
    if state.journal is not None:
        feedback.record(state, events.Observed, row)


def observe_many(
    state: AgentState, decisions: Decisions | Collection[Decision | str], outcomes: object, arms: object
) -> dict[str, str]:
    """Take the outcomes of all decisions that wait for one, and return the others' ids with the reason.

    Any other fault raises, and then no outcome is taken.
    """
    tags: np.ndarray | str
    if isinstance(decisions, Decisions):
        numbers, tags = decisions._numbers, decisions._tag
    else:
        decisions = list(decisions)
        keys = list(map(_key, decisions))
        numbers, tags = np.array([key[1] for key in keys], np.int64), np.array([key[0] for key in keys], object)
    observed = _outcomes_of(outcomes, decisions, state.base.outcomes)
    played = None if arms is None else _one_for_each(arms, decisions, "arms").astype(object)

    windows.tick(state)
    ledger, rows = state.ledger, state.ledger.find_many(numbers, tags)
    waiting = np.zeros(len(rows), bool)
    waiting[np.unique(rows, return_index=True)[1]] = True
    waiting &= rows >= 0
    waiting[waiting] = (ledger.status[rows[waiting]] == PENDING) & np.logical_not(windows.is_late(state, rows[waiting]))
    others, skipped = np.flatnonzero(~waiting), {}
    their_tags, their_numbers = np.broadcast_to(tags, len(rows))[others].tolist(), numbers[others].tolist()
    statuses = statuses_of(state, their_tags, their_numbers)
    for at, tag, number, status in zip(others.tolist(), their_tags, their_numbers, statuses, strict=True):
        if status is None and not state.has_made(tag, number):
            error = _refusal(state, status, tag, number, decisions[at])
            raise UnknownDecision(f"row {at}: {error}. No row of this batch was taken", at)
        # Without a window, a decision can only have left the ledger by having had its outcome.
        is_duplicate = status in _OBSERVED or (status is None and state.settings.expire_after is None)
        skipped[f"{tag}-{number}"] = DUPLICATE if is_duplicate else LATE
    _take(state, rows, observed, played, waiting)
    return skipped


def statuses_of(state: AgentState, tags: Sequence[str], numbers: Sequence[int]) -> list[int | None]:
    """Some decisions' statuses, from the ledger or else the store; None where neither has the decision."""
    ledger, found, gone = state.ledger, list[int | None](), {}
    for at, (tag, number) in enumerate(zip(tags, numbers, strict=True)):
        row = ledger.find(number, tag)
        found.append(ledger.status.item(row) if row >= 0 else None)
        if found[-1] == PENDING and windows.is_late(state, row):
            found[-1] = EXPIRED if state.settings.default_outcome is None else DEFAULTED
        elif row < 0 and state.has_made(tag, number):
            gone[at] = f"{tag}-{number}"
    if gone and state.archive is not None:
        stored = state.archive.statuses(set(gone.values()))
        for at, id in gone.items():
            found[at] = stored.get(id)
    return found


def _check_several(state: AgentState, row: int, outcomes: Sequence[float]) -> None:
    model, rows = state.learner.model, feedback.rows_of(state, np.array([row]), np.array([outcomes]), np.array([None]))
    if impossible := model.first_impossible(rows):
        raise ValueError(
            f"the outcome {impossible.name!r} is {impossible.outcome:g}, but it {impossible.problem}; the decision "
            "still waits for its outcomes"
        )
    model.warn_of_unlearned(rows)


def _take(
    state: AgentState, rows: np.ndarray, outcomes: np.ndarray, arms: np.ndarray | None, waiting: np.ndarray
) -> None:
    """Check every row whose decision is in the ledger, and then learn or hold those that are `waiting`."""
    ledger, model, known = state.ledger, state.learner.model, np.flatnonzero(rows >= 0)
    played = np.full(len(rows), None)
    try:
        if arms is not None:
            played[known] = _overrides(state, rows[known], arms[known])
        checked = feedback.rows_of(state, rows[known], outcomes[known], played[known])
        if impossible := model.first_impossible(checked):
            raise impossible.bad_cell()
    except BadCell as bad:
        raise BadCell(None if bad.row is None else known.item(bad.row), bad.column, bad.problem) from None
    model.warn_of_unlearned(checked)
    rows, outcomes, played = rows[waiting], outcomes[waiting], played[waiting]
    if state.settings.default_outcome is None:
        feedback.learn(state, rows, np.full(len(rows), LEARNED), outcomes, played)
    else:
        ledger.mark(rows, HELD, outcomes)
        ledger.played[rows] = played
    feedback.record(state, events.Observed, rows)


def _overrides(state: AgentState, rows: np.ndarray, arms: np.ndarray) -> np.ndarray:
    """The label or the number that was played in each row, or None where that is the decision's own arm."""
    played, known = np.full(len(rows), None), state.arms.known
    chosen = state.ledger.arm[rows]
    named = [own if cells.is_empty(arm) else arm for arm, own in zip(arms.tolist(), chosen, strict=True)]
    positions, values = known.locate(named, state.learner.model.any_number)
    for at, (position, value) in enumerate(zip(positions.tolist(), values.tolist(), strict=True)):
        label: Label = known.labels[position] if value == known.table.value[position] else value
        played[at] = None if label == chosen[at] else label
    return played


def _outcomes_of(given: TableLike, decisions: Sequence[object] | Decisions, names: Sequence[str]) -> np.ndarray:
    """The outcomes of many decisions, shaped (decisions, outcomes). Each column is read as `_one_for_each` says."""
    if isinstance(given, Mapping) and _is_keyed_by_id(given) and names[0] not in given:
        # A mapping from id to the outcomes by name.
        if len(names) > 1 or any(isinstance(each, Mapping) for each in given.values()):
            given = _in_order_of_ids(given, decisions, "outcomes")
    elif isinstance(given, pd.Series) and 0 < len(given) <= len(names) and set(given.index) <= set(names):
        given = given.to_dict()
    elif isinstance(given, pd.DataFrame) and _is_keyed_by_id(given):
        given = given.iloc[_in_order_of_ids(pd.Series(range(len(given)), given.index), decisions, "outcomes")]
    present = given_outcomes.names_in(given)
    if len(names) == 1 and names[0] not in (present or ()):
        found = Column("outcome").encode_many(_one_for_each(given, decisions, "outcomes"))[:, None]
    else:
        if isinstance(given, Mapping):
            given = {name: _one_for_each(column, decisions, f"outcomes {name!r}") for name, column in given.items()}
        if len(found := given_outcomes.table(given, names)) != len(decisions):
            raise ValueError(f"got {len(decisions)} decisions but {len(found)} rows of outcomes; pass one for each")
    for at in np.flatnonzero(np.isnan(found) & (len(names) == 1))[:1].tolist():
        raise BadCell(at, "outcome", "it is empty or NaN; correct or drop that row")
    return found


def _one_for_each(given: TableLike, decisions: Sequence[object] | Decisions, what: str) -> np.ndarray:
    """A column in the decisions' order, from one in that order, one keyed by id, or one value for all."""
    if _is_keyed_by_id(given):
        given = _in_order_of_ids(given, decisions, what)
    if cells.is_cell(given):
        return np.full(len(decisions), finite_number(given, "the outcome") if what == "outcomes" else given)
    if len(column := cells.as_column(given, what)) != len(decisions):
        raise ValueError(f"got {len(decisions)} decisions but {len(column)} {what}; pass one for each")
    return column


def _is_keyed_by_id(given: TableLike) -> bool:
    keys = list(given.index[:1]) if isinstance(given, pd.DataFrame) else keys_of(given)
    return bool(keys and parse_id(keys[0])[1] >= 0)


def _in_order_of_ids(given: TableLike, decisions: Sequence[object] | Decisions, what: str) -> list:
    keys, ids = keys_of(given) or [], [each.id if isinstance(each, Decision) else each for each in decisions]
    values = list(given.values() if isinstance(given, Mapping) else given)
    by_id = dict(zip(keys, values, strict=True))
    if keys == ids:
        return values
    if len(by_id) < len(keys):
        raise ValueError(f"the {what} repeat an id; pass one for each decision")
    # Only the decisions that were overridden need an arm.
    if odd := by_id.keys() - ids if what == "arms" else by_id.keys() ^ ids:
        differing = cells.listed(sorted(map(str, odd)))
        raise ValueError(f"the {what}' ids and the decisions differ in {differing}; pass one for each decision")
    return [by_id.get(id) for id in ids]


def _key(decision: object) -> tuple[str, int]:
    return (decision._tag, decision._number) if isinstance(decision, Decision) else parse_id(decision)


def _refusal(state: AgentState, status: int | None, tag: str, number: int, given: object) -> RefusedOutcome:
    """Why a decision cannot take an outcome. `given` is what the caller knew it by."""
    name, settings = f"{given.id if isinstance(given, Decision) else given!r:.80}", state.settings
    if status in _OBSERVED:
        return DuplicateOutcome(f"decision {name} was already observed, and is not counted twice")
    if status is not None:
        default = given_outcomes.in_words(state.base.outcomes, state.default_outcomes) if state.default_outcomes else ""
        counted = f" and counted as {default}" if status == DEFAULTED else ""
        return ExpiredDecision(
            f"decision {name} has expired{counted}, so this outcome is not learned; "
            f"if outcomes often take longer than expire_after={settings.expire_after}, raise it"
        )
    if state.has_made(tag, number):
        return ExpiredDecision(
            f"decision {name} has expired or had its outcome long ago, and has left the ledger; "
            "this outcome is not learned"
        )
    return UnknownDecision(
        f"unknown decision {name}: this agent did not make it; pass a decision from `choose`, or its `id` as text"
    )
