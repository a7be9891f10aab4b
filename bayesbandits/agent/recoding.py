"""Stored contexts, encoded again for a changed model."""

from typing import Any

import numpy as np

from bayesbandits.agent.encoding import decode, encode
from bayesbandits.agent.storage import Store
from bayesbandits.data import Schema


def as_cells(contexts: np.ndarray, schema: Schema) -> Any:
    """Encoded contexts in a form that any model can be given. A category that was unseen is given a name."""
    if not schema.columns:
        return contexts
    cells = schema.decode(contexts)
    for index, column in enumerate(schema.columns):
        if column.levels is not None:
            cells[column.name][contexts[:, index] == len(column.levels)] = "(unseen)"
    return cells


def recoded(contexts: np.ndarray, old: Schema, new: Schema) -> np.ndarray:
    """Contexts that one schema has encoded, as another encodes them."""
    if not new.width:
        return contexts[:, :0]
    try:
        return new.encode_many(as_cells(contexts, old))
    except ValueError as error:
        raise ValueError(f"the stored contexts do not fit this model: {error}") from None


def recode_log(store: Store, old: Schema, new: Schema) -> None:
    """Rewrite the contexts in a file's log for the model that has been replayed into it."""
    decisions = store.decisions(old.width)
    contexts = {"context": recoded(decisions["context"], old, new), "shown": np.full(len(decisions["tag"]), None)}
    store.write_decisions(decisions | contexts)
    for sequence, lesson in enumerate(list(map(decode, store.lessons())), 1):
        table = np.hstack([lesson["table"][:, :3], recoded(lesson["table"][:, 3:], old, new)])
        store.write("lessons", sequence, encode(lesson | {"table": table}))
