"""An agent's ledger as the arguments of `evaluate`."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesbandits.data import BadCell, Schema, TableLike, cells
from bayesbandits.data.labels import NOWHERE, Lookup
from bayesbandits.data.ledger import ARM_CONTEXTS, CHOSEN, CLOSED, is_ledger, ledger_contexts
from bayesbandits.data.records import Label
from bayesbandits.models.base import ONE_OUTCOME, BaseModel


class Closed(NamedTuple):
    """The decisions that have been learned from."""

    contexts: TableLike
    arms: TableLike
    rewards: TableLike
    propensities: TableLike
    available: TableLike


def closed_rows(ledger: TableLike, rewards: TableLike, given: dict[str, TableLike], model: BaseModel | None) -> Closed:
    """The rows whose window has closed. What is `given` by a column's name, unless None, stands in for that column."""
    if not is_ledger(ledger):
        raise ValueError("arms and propensities are missing; pass them, or pass `agent.decisions()` as the log")
    ledger = cells.as_pandas(cells.as_frame(ledger))  # type: ignore[arg-type]
    if np.shape(rewards) != (len(ledger),):
        example = 'ledger["outcome"]' if "outcome" in ledger else 'ledger["value"].fillna(0), as one number a row'
        raise ValueError(f"pass what each row of the ledger earned, such as rewards={example}")
    kept = ledger["status"].isin(CLOSED).to_numpy()
    schema, labels = (None, ()) if model is None else (model.schema, model.arms.live.labels)
    if (
        CHOSEN in ledger
        and given["propensity"] is None
        and (overridden := kept & ledger["propensity"].isna().to_numpy()).any()
    ):
        warnings.warn(
            f"left out {overridden.sum():,} decisions that were overridden, as they have no propensity", stacklevel=3
        )
        kept = kept & ~overridden
    if not kept.any():
        raise ValueError("no decision in this ledger has been learned yet; wait for outcomes, or for windows to close")

    def closed(name: str, column: TableLike) -> TableLike:
        """A column's closed rows. A series of the ledger's rows in another order is matched by its index."""
        column = ledger[name] if column is None else column
        if isinstance(column, pd.Series) and ledger.index.is_unique and set(column.index) == set(ledger.index):
            column = column.loc[ledger.index]
        if len(column) != len(ledger):
            raise ValueError(f"the ledger has {len(ledger)} rows, and {name} has {len(column)}; pass one for each")
        return (
            column[kept]
            if isinstance(column, np.ndarray | pd.Series | pd.DataFrame)
            else [cell for cell, keep in zip(column, kept, strict=True) if keep]
        )

    contexts: object = ledger_contexts(ledger[kept], schema, ONE_OUTCOME if model is None else model.outcomes)
    if schema is None and "outcome" not in ledger:
        contexts = None  # Nothing tells several outcomes from the context, and a reward model must not see them.
    if ARM_CONTEXTS in ledger:
        if schema is None:
            contexts = None  # The played arm's context gives that arm away, which would bias the reward model.
        elif schema.width:
            contexts = with_arm_contexts(ledger[ARM_CONTEXTS][kept], schema.encode_many(contexts), schema, labels)
    arms, propensities, available = (closed(name, given[name]) for name in ("arm", "propensity", "available"))
    return Closed(contexts, arms, closed("rewards", rewards), propensities, available)


class EncodedContexts(NamedTuple):
    """Each live arm's context in each row, and that of the arm which was played, already encoded for the policy."""

    live: np.ndarray
    played: np.ndarray


def with_arm_contexts(
    column: Iterable[object], played: np.ndarray, schema: Schema, labels: Sequence[Label]
) -> EncodedContexts:
    """Contexts from a ledger's `arm_contexts`. An arm without one there has the row's `played` context."""
    live = np.repeat(played[:, None], len(labels), 1)
    places, given, arms = [], [], Lookup(labels)
    for row, cell in enumerate(column):
        for label, context in _mapping(cell, row).items():
            if (at := arms.find_spelled(label)) != NOWHERE:
                places.append((row, at))
                given.append(context)
    if places:
        live[*np.transpose(places)] = schema.encode_many(given)
    return EncodedContexts(live, played)


def _mapping(cell: object, row: int) -> Mapping:
    """A cell of `arm_contexts`, which a CSV file holds as JSON, or as Python writes a dict."""
    if isinstance(cell, str) and cell.strip():
        for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"(?<=: )nan(?=[,}])", "None", text))):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                cell = parse(cell)
                break
    if isinstance(cell, Mapping):
        # Parquet gives every row all the keys.
        return {label: context for label, context in cell.items() if context is not None}
    if cells.is_cell(cell) and cells.is_empty(cell):
        return {}
    raise BadCell(row, ARM_CONTEXTS, f"{cell!r:.60} is not a mapping from each arm to its context; correct that row")
