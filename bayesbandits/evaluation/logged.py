"""The arguments of `evaluate`, checked and turned into arrays."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from bayesbandits.data import BadCell, Column, Schema, TableLike, cells
from bayesbandits.data.arms import Arms
from bayesbandits.data.cells import ColumnName
from bayesbandits.data.keyed import columns_in_arm_order, in_arm_order, keys_of, marked_labels, mask_in_arm_order
from bayesbandits.data.labels import NOWHERE, listed_in
from bayesbandits.data.outcomes import names_in
from bayesbandits.data.records import Label
from bayesbandits.evaluation.ledger import EncodedContexts
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel

_MAX_NUMBERS = 250_000_000  # 2 GB for the policy's probabilities
_RUN = 100


@runtime_checkable
class Chooser(Protocol):
    """What evaluation reads from an `Agent`."""

    @property
    def model(self) -> BaseModel: ...

    @property
    def history(self) -> History: ...

    def probabilities(self, contexts: TableLike, available: TableLike = None) -> np.ndarray: ...


class Logged(NamedTuple):
    """A log beside the policy to be evaluated."""

    policy: Float[np.ndarray, "rows arms"]
    arm: Int[np.ndarray, " rows"]
    reward: Float[np.ndarray, " rows"]
    propensity: Float[np.ndarray, " rows"]
    features: Float[np.ndarray, "rows *arms features"]
    # Whether the policy is an agent that has learned from these very rows.
    seen: bool
    labels: tuple[Label, ...]


def logged(
    policy: TableLike,
    contexts: TableLike,
    arms: TableLike,
    rewards: TableLike,
    propensities: TableLike,
    available: TableLike,
    labels: TableLike,
    retired: list[Label],
) -> Logged:
    """Check everything cheap first, and only then ask an agent for its probabilities. It plays no `retired` arm."""
    if len(columns := names_in(rewards) or ()) > 1:
        raise ValueError(
            f"rewards has the columns {cells.listed(columns)}, and a model does not say what a row's outcomes earned; "
            "pass one number for each row, computed from them"
        )
    reward, propensity = _numbers(rewards, "reward"), checked_propensities(propensities)
    count = len(cells.as_column(arms, "arms"))
    if not count == len(reward) == len(propensity) or not count:
        raise ValueError(
            f"got {count} arms, {len(reward)} rewards and {len(propensity)} propensities; "
            "pass one of each for every row, and at least one row"
        )
    is_agent = isinstance(policy, Chooser)
    if is_agent:
        if labels is not None:
            raise ValueError("an agent has its own labels; leave `labels` out")
        live = policy.model.arms.live.labels
        known, schema = Arms.of([*live, *retired]), policy.model.schema
        if count * len(known) > _MAX_NUMBERS:
            raise ValueError(f"{count:,} rows of {len(known):,} arms would not fit in memory; evaluate on a sample")
    else:
        chances, known = _given_policy(policy, labels, count)
        schema = _schema_of(contexts)
    arm, _ = known.locate(arms)
    offered = _offered(available, known, arm)
    if isinstance(contexts, EncodedContexts):
        # A retired arm matters only in the rows where it was played.
        encoded = np.concatenate([contexts.live, np.repeat(contexts.played[:, None], len(retired), 1)], 1)
    else:
        encoded = schema.encode_many(contexts, known.live, rows=count)
    if is_agent:
        chances = np.pad(
            _agent_policy(policy, encoded[:, : len(live)] if encoded.ndim == 3 else encoded, offered[:, : len(live)]),
            [(0, 0), (0, len(retired))],
        )
    for row in np.flatnonzero((chances * ~offered).sum(1) > 1e-6)[:1]:
        raise BadCell(int(row), "policy", "it may play an arm that was not available; give that arm probability 0")
    seen = is_agent and _was_learned(policy, known, encoded, arm, reward)
    return Logged(
        chances, arm, reward, propensity, np.asarray(schema.features(encoded, np), float), seen, known.live.labels
    )


def checked_propensities(given: TableLike) -> np.ndarray:
    """Propensities as an array; an error names the first row with an impossible one."""
    propensity = _numbers(given, "propensity")
    for row in np.flatnonzero((propensity <= 0) | (propensity > 1 + 1e-9))[:1]:
        problem = f"{propensity[row]:g} cannot be the chance of an arm that was played; it must be above 0, at most 1"
        raise BadCell(int(row), "propensity", problem)
    return propensity


def _numbers(given: TableLike, name: str) -> np.ndarray:
    numbers = Column(name).encode_many(cells.as_column(given, f"the {name} column"))
    for row in np.flatnonzero(np.isnan(numbers))[:1]:
        raise BadCell(int(row), name, "the cell is empty or NaN; fill it in or drop that row")
    return numbers


def _given_policy(policy: TableLike, labels: TableLike, count: int) -> tuple[np.ndarray, Arms]:
    frame, keys = cells.as_frame(policy), keys_of(policy)
    if frame is not None or getattr(policy, "ndim", 1) == 2:
        keys = frame.columns if frame is not None else keys_of(policy.T)
        policy = policy if labels is None else columns_in_arm_order(policy, Arms.of(labels).live.labels, "policy")
    elif keys is not None:
        policy = in_arm_order(policy, keys if labels is None else Arms.of(labels).live.labels, "policy")
    try:
        chances = np.asarray(policy, float)
    except TypeError, ValueError:
        raise ValueError(f"policy is {policy!r:.80}; pass an agent, or each row's probability of each arm") from None
    if chances.ndim == 1:
        chances = np.broadcast_to(chances, (count, len(chances)))
    if chances.ndim != 2 or len(chances) != count:
        raise ValueError(f"policy has shape {chances.shape}; pass ({count}, arms) probabilities, or one row for all")
    if labels is None:
        labels = chances.shape[1] if keys is None else keys
    known = Arms.of(labels)
    if len(known) != chances.shape[1]:
        raise ValueError(f"policy has {chances.shape[1]} columns for {len(known)} labels; pass one for each")
    for row in np.flatnonzero(~((chances >= 0).all(1) & (np.abs(chances.sum(1) - 1) < 1e-4)))[:1]:
        problem = (
            f"{cells.listed(chances[row].tolist())} are not probabilities; none may be negative, and they sum to 1"
        )
        raise BadCell(int(row), "policy", problem)
    return chances, known


def _schema_of(contexts: TableLike) -> Schema:
    if contexts is None or cells.columns_of(contexts) is not None:
        return Schema.of(contexts)
    shape = np.shape(contexts)
    return Schema(shape[-1] if len(shape) > 1 else int(bool(shape) and contexts[0] is not None))


def _offered(available: TableLike, known: Arms, arm: np.ndarray) -> Bool[np.ndarray, "rows arms"]:
    """A mask from a mask, or from each row's list of labels, where None stands for all."""
    shape = (len(arm), len(known))
    if available is None:
        return np.ones(shape, bool)
    available = mask_in_arm_order(available, known.live.labels)
    if cells.is_cell(available) or len(available) != len(arm):
        raise ValueError(f"available needs an entry for each of the {len(arm)} rows: a list of labels, or a mask")
    rows = available.to_numpy() if hasattr(available, "to_numpy") else available
    if not cells.is_cell(rows[0]) and keys_of(rows[0]) is None and np.asarray(rows[0]).dtype == bool:
        if any(len(row) != len(known) for row in rows):
            raise ValueError(f"the mask `available` must have shape {shape}; give it a column for each arm")
        offered = np.asarray(rows, bool)
    else:
        offered = np.array([_mask(labels, known, row) for row, labels in enumerate(rows)])
    for row in np.flatnonzero(~offered[np.arange(len(arm)), arm])[:1]:
        raise BadCell(int(row), "available", f"it lacks {known.labels[arm[row]]!r}, which was played; correct that row")
    return offered


def _mask(labels: Sequence[Label] | None, known: Arms, row: int) -> np.ndarray:
    if labels is None:
        return np.ones(len(known), bool)
    if isinstance(labels, str):
        found = [(known.lookup.find_spelled(entry), entry) for entry in listed_in(labels, known.lookup)]
        labels = [entry if position == NOWHERE else known.label(position) for position, entry in found]
    if cells.is_cell(labels):
        raise BadCell(row, "available", f"{labels!r} is not a list; pass a list of labels for each row")
    mask = np.zeros(len(known), bool)
    try:
        mask[[known.position(label) for label in marked_labels(labels)]] = True
    except ValueError as error:
        raise BadCell(row, "available", str(error)) from None
    return mask


def _agent_policy(agent: Chooser, encoded: np.ndarray, offered: np.ndarray) -> np.ndarray:
    """Ask once for each different round: a planner's probabilities may take thousands of draws."""
    rounds = np.column_stack([encoded.reshape(len(encoded), -1), np.packbits(offered, axis=1)])
    _, first, back = np.unique(_keys(rounds), return_index=True, return_inverse=True)
    schema = agent.model.schema
    if not schema.width:
        contexts: TableLike = [None] * len(first)
    elif not schema.columns:
        contexts = encoded[first]
    else:
        contexts = (
            [_table(schema, row) for row in encoded[first]] if encoded.ndim == 3 else _table(schema, encoded[first])
        )
    return np.asarray(agent.probabilities(contexts, None if offered.all() else offered[first]))[back]


def _table(schema: Schema, encoded: np.ndarray) -> dict[ColumnName, np.ndarray]:
    """Columns that encode to the same again. An unseen level must not come back as an empty cell."""
    table = schema.decode(encoded)
    for at, column in enumerate(schema.columns):
        if column.levels is not None:
            table[column.name][encoded[:, at] == len(column.levels)] = "\0unseen"
    return table


def _keys(rows: np.ndarray) -> np.ndarray:
    """Each row as one value that can be sorted and compared, NaN included."""
    return np.ascontiguousarray(rows, float).view(f"V{8 * rows.shape[1]}")[:, 0]


def _was_learned(agent: Chooser, known: Arms, encoded: np.ndarray, arm: np.ndarray, reward: np.ndarray) -> bool:
    """Whether a run of rows at either end of the log or of the agent's history stands in the other too."""
    learned = agent.history.rows
    played = encoded[np.arange(len(arm)), arm] if encoded.ndim == 3 else encoded
    # Retired arms all count as -1.
    labels = agent.model.arms.labels
    places = {label: place for place, label in enumerate(labels)}
    position = np.array([places.get(label, -1) for label in known.labels])[arm]
    held = np.where(agent.model.arms.live.mask[learned.arm], learned.arm, -1)
    # How a reward follows from several outcomes is not known, so then the contexts and arms alone are compared.
    is_lone = len(agent.model.outcomes) == 1
    here = _keys(np.column_stack([played, position, (reward != 0) & is_lone]))
    there = _keys(np.column_stack([learned.context, held, (learned.outcome != 0) & is_lone]))
    length = min(_RUN, len(here), len(there))
    for ends, whole in ((here, there), (there, here)):
        for run in (ends[:length], ends[len(ends) - length :]):
            # A run that hardly varies, or only takes turns, turns up by chance.
            is_telling = min(np.sum(run[step:] != run[:-step]) for step in range(1, 9)) >= 15
            if is_telling and run.tobytes() in whole.tobytes():
                return True
    return False
