"""The columns of an agent's ledger, by which a table is known to be one."""

from collections.abc import Iterable, Sequence

import pandas as pd

from bayesbandits.data import Schema, cells
from bayesbandits.data.labels import loosely
from bayesbandits.data.outcomes import titles

# Beside these, a ledger has the `outcome_columns`.
COLUMNS = ("id", "time", "arm", "propensity", "status", "available")
# These two are there only if some decision was overridden, or had a context for each arm.
CHOSEN, ARM_CONTEXTS = "chosen_arm", "arm_contexts"
# Among the other decisions, the clicks have come and their absence has not.
CLOSED = ("learned", "defaulted")


def outcome_columns(names: Sequence[str]) -> list[str]:
    """The ledger's column for each of a model's outcomes."""
    return ["outcome"] if len(names) == 1 else titles(names, (*COLUMNS, "outcome", CHOSEN, ARM_CONTEXTS))


def has_ledger_columns(header: Iterable[str]) -> bool:
    """Whether a log with these columns is an agent's ledger, perhaps with some renamed or in another letter case."""
    return {"id", "propensity", "status", "available"} <= set(map(loosely, header))


def is_ledger(table: object, outcomes: Sequence[str] = ()) -> bool:
    """Whether this is what `Agent.decisions` returned, perhaps with rows left out or columns added.

    It must have the columns of these outcomes too.
    """
    return {*COLUMNS, *outcome_columns(outcomes)} <= set(cells.header(table) or ())


def ledger_contexts(ledger: object, schema: Schema | None, outcomes: Sequence[str]) -> pd.DataFrame | None:
    """The columns that hold the played arm's context, under the model's names; None if there are none."""
    frame = cells.as_frame(ledger)
    assert frame is not None
    always = [*COLUMNS, *outcome_columns(outcomes)]
    own = [*always, CHOSEN, ARM_CONTEXTS]
    kept = [
        name
        for name in frame.columns
        if name not in own
        or (schema and name in schema.names and name not in always and f"context_{name}" not in frame.columns)
    ]
    if schema is not None and not schema.columns and set(schema.names) <= set(kept):
        # A vector's entries are x0, x1 and so on, which tells them from columns that were added.
        kept = list(schema.names)
    return cells.as_pandas(frame[:, kept]).rename(columns={f"context_{name}": name for name in own}) if kept else None
