"""What an agent shows of itself: predictions as xarray, and the ledger as a table."""

import jax
import numpy as np
import pandas as pd
import xarray as xr

from bayesbandits.agent.arm_set import Roster
from bayesbandits.agent.ledger import STATUSES, Columns
from bayesbandits.agent.state import Desk
from bayesbandits.agent.storage import Store
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import cells
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64

_predicted = in_float64(jax.jit(lambda belief, context: jax.tree.leaves(belief.predict(context))))


def prediction(belief: Belief, context: np.ndarray, roster: Roster) -> xr.Dataset:
    """The moments of each live arm's expected reward, and of its next outcome."""
    named = zip(("mean", "sd", "outcome_mean", "outcome_sd"), _predicted(belief, context), strict=True)
    variables = {name: ("arm", np.asarray(values)[roster.positions]) for name, values in named}
    return xr.Dataset(variables, {"arm": roster.label_array[roster.positions]})


def ledger_table(columns: Columns, base: BaseModel) -> pd.DataFrame:
    """Decisions as a frame, with their contexts decoded. `base` is the model on the arms that the agent began with."""
    table = {
        "id": [f"{tag}-{number}" for tag, number in zip(columns["tag"], columns["number"].tolist(), strict=True)],
        "time": pd.to_datetime((columns["time"] * 1e6).astype(np.int64), unit="us", utc=True),
        "arm": columns["arm"].tolist(),
        "propensity": columns["propensity"],
        "status": np.array(STATUSES)[columns["status"]],
        "outcome": columns["outcome"],
        "available": np.fromiter((labels or base.arms.labels for labels in columns["available"]), object),
    }
    context = base.schema.decode(columns["context"])
    return pd.DataFrame(
        table | {f"context_{name}" if name in table else name: cells for name, cells in context.items()}
    )


def overview(desk: Desk, store: Store | None) -> str:
    """The planner, the counts, the settings and the model, for printing."""
    learner, ledger = desk.learner, desk.ledger
    learned = learner.learned + (learner.waiting is not None)
    lines = [
        f"Agent with {learner.planner!r} on the arms {cells.listed(desk.roster.labels)}",
        f"{ledger.made:,} decisions, {len(ledger.open_rows()):,} of them open; {learned:,} rows learned",
        ", ".join(f"{name}={value}" for name, value in vars(desk.settings).items() if value is not None),
        *([f"stored in {store.path}"] if store else []),
    ]
    return "\n  ".join(lines) + f"\n{desk.model!r}"
