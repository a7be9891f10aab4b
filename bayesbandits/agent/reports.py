"""What an agent shows of itself: predictions as xarray, and the ledger as a table."""

import jax
import numpy as np
import pandas as pd
import xarray as xr

from bayesbandits.agent.archive import as_cells, ids_of
from bayesbandits.agent.arm_set import ArmContexts, ArmSet
from bayesbandits.agent.ledger import STATUSES, Columns, present
from bayesbandits.agent.state import AgentState
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import Schema, cells
from bayesbandits.data.ledger import ARM_CONTEXTS, CHOSEN, outcome_columns
from bayesbandits.data.records import Label
from bayesbandits.models.base import BaseModel
from bayesbandits.models.forecasts import outcome_forecasts
from bayesbandits.models.model import Model
from bayesbandits.numerics import in_float64
from bayesbandits.storage.protocol import Store

_predicted = in_float64(jax.jit(lambda belief, context: jax.tree.leaves(belief.predict(context))))


def prediction(model: BaseModel, belief: Belief, context: np.ndarray, arms: ArmSet) -> xr.Dataset:
    """The moments of each live arm's expected reward, and of its next outcome."""
    named = zip(("mean", "sd", "outcome_mean", "outcome_sd"), _predicted(belief, context), strict=True)
    variables = {name: ("arm", np.asarray(values)[arms.positions]) for name, values in named}
    dataset = xr.Dataset(variables, {"arm": arms.label_array[arms.positions]})
    if len(model.outcomes) > 1 and isinstance(model, Model):
        for name, values in zip(("outcome_mean", "outcome_sd"), outcome_forecasts(model, belief, context), strict=True):
            dataset[name] = (("arm", "outcome"), np.asarray(values)[arms.positions])
        dataset.coords["outcome"] = list(model.outcomes)
    return dataset


def ledger_table(columns: Columns, base: BaseModel) -> pd.DataFrame:
    """Decisions as a frame, with their contexts decoded. `base` is the model on the arms that the agent began with."""
    played, shown, contexts = columns["played"], columns["arm_contexts"], columns["context"].copy()
    overridden, described = present(played), present(shown)
    for row in np.flatnonzero(overridden & described).tolist():
        contexts[row] = shown[row].contexts[shown[row].labels.index(played[row])]
    table = {
        "id": ids_of(columns),
        "time": pd.to_datetime((columns["time"] * 1e6).astype(np.int64), unit="us", utc=True),
        "arm": np.where(overridden, played, columns["arm"]).tolist(),
        "propensity": np.where(overridden, np.nan, columns["propensity"]),
        "status": np.array(STATUSES)[columns["status"]],
        **dict(zip(outcome_columns(base.outcomes), columns["outcomes"].T, strict=True)),
        "available": np.fromiter((labels or base.arms.labels for labels in columns["available"]), object),
    }
    last = {CHOSEN: columns["arm"].tolist()} if overridden.any() else {}
    if described.any():
        last[ARM_CONTEXTS] = [each and _decoded(each, base.schema) for each in shown]
    context = base.schema.decode(contexts)
    named = {f"context_{name}" if name in table or name in last else name: cells for name, cells in context.items()}
    return pd.DataFrame(table | named | last)


def _decoded(shown: ArmContexts, schema: Schema) -> dict[Label, list | dict]:
    """Each arm's context, in a form that `choose` takes."""
    if not schema.columns:
        return dict(zip(shown.labels, shown.contexts.tolist(), strict=True))
    table = {name: column.tolist() for name, column in as_cells(shown.contexts, schema).items()}  # type: ignore[union-attr]
    return {label: {name: column[at] for name, column in table.items()} for at, label in enumerate(shown.labels)}


def overview(state: AgentState, store: Store | None) -> str:
    """The planner, the counts, the settings and the model, for printing."""
    learner, ledger = state.learner, state.ledger
    learned = learner.learned + (learner.waiting is not None)
    lines = [
        f"Agent with {learner.planner!r} on the arms {cells.listed(state.arms.labels)}",
        f"{ledger.made:,} decisions, {len(ledger.open_rows()):,} of them open; {learned:,} rows learned",
        ", ".join(f"{name}={value}" for name, value in vars(state.settings).items() if value is not None),
        *([f"belief: {name}"] if (name := learner.live.inference.name) else []),
        *([f"stored in {store}"] if store else []),
    ]
    return "\n  ".join(lines) + f"\n{state.model!r}"
