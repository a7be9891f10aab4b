"""An agent's ledger as the arguments of `evaluate`."""

from typing import Any, NamedTuple

import numpy as np

_COLUMNS = ("id", "time", "arm", "propensity", "status", "outcome", "available")


class Closed(NamedTuple):
    """The decisions that have been learned from."""

    contexts: Any
    arms: Any
    rewards: Any
    propensities: Any
    available: Any


def closed_rows(ledger: Any, rewards: Any, as_vectors: bool) -> Closed:
    """The rows whose window has closed. Among open ones, clicks have come and their absence has not yet."""
    if tuple(getattr(ledger, "columns", ()))[: len(_COLUMNS)] != _COLUMNS:
        raise ValueError("arms and propensities are missing; pass them, or pass `agent.decisions()` as the log")
    if np.shape(rewards) != (len(ledger),):
        raise ValueError('pass what each row of the ledger earned, such as rewards=ledger["outcome"]')
    kept = ledger["status"].isin(["learned", "defaulted"]).to_numpy()
    if not kept.any():
        raise ValueError("no decision in this ledger has been learned yet; wait for outcomes, or for windows to close")
    rows = ledger[kept]
    contexts = rows.iloc[:, len(_COLUMNS) :].rename(columns={f"context_{name}": name for name in _COLUMNS})
    contexts = None if contexts.columns.empty else contexts.to_numpy() if as_vectors else contexts
    return Closed(contexts, rows["arm"], np.asarray(rewards)[kept], rows["propensity"], rows["available"])
