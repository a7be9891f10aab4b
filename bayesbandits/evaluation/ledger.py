"""An agent's ledger as the arguments of `evaluate`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandits.data import Schema, cells

_COLUMNS = ("id", "time", "arm", "propensity", "status", "outcome", "available")
# Among the other decisions, the clicks have come and their absence has not.
CLOSED = ("learned", "defaulted")


class Closed(NamedTuple):
    """The decisions that have been learned from."""

    contexts: Any
    arms: Any
    rewards: Any
    propensities: Any
    available: Any


def has_ledger_columns(header: Iterable[Any]) -> bool:
    """Whether a table with these columns is an agent's ledger."""
    return {"id", "propensity", "status", "available"} <= set(header)


def is_ledger(table: Any) -> bool:
    """Whether this is what `Agent.decisions` returned, perhaps with rows left out or columns added."""
    frame = cells.as_frame(table)
    return frame is not None and set(_COLUMNS) <= set(frame.columns)


def closed_rows(ledger: Any, rewards: Any, given: dict[str, Any], schema: Schema | None) -> Closed:
    """The rows whose window has closed. What is `given` by a column's name, unless None, stands in for that column."""
    if not is_ledger(ledger):
        raise ValueError("arms and propensities are missing; pass them, or pass `agent.decisions()` as the log")
    ledger = cells.as_pandas(cells.as_frame(ledger))  # type: ignore[arg-type]
    if np.shape(rewards) != (len(ledger),):
        raise ValueError('pass what each row of the ledger earned, such as rewards=ledger["outcome"]')
    kept = ledger["status"].isin(CLOSED).to_numpy()
    if not kept.any():
        raise ValueError("no decision in this ledger has been learned yet; wait for outcomes, or for windows to close")

    def closed(name: str, column: Any) -> Any:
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

    contexts = ledger[kept].drop(columns=list(_COLUMNS)).rename(columns={f"context_{name}": name for name in _COLUMNS})
    if schema is not None and not schema.columns:
        # A vector's entries are x0, x1 and so on, which tells them from columns that were added.
        contexts = contexts[list(schema.names)] if set(schema.names) <= set(contexts) else contexts
    arms, propensities, available = (closed(name, given[name]) for name in ("arm", "propensity", "available"))
    return Closed(
        None if contexts.columns.empty else contexts, arms, closed("rewards", rewards), propensities, available
    )
