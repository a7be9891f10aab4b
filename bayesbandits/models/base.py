"""What drivers need from any model: its arms, its contexts, its possible outcomes and its prior."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesbandits.arms import Arms
from bayesbandits.beliefs.protocol import Belief, Rows
from bayesbandits.tables import BadCell, Schema


class BaseModel(abc.ABC):
    """The part that a NumPyro model and a neural one have in common."""

    arms: Arms
    schema: Schema
    # For a built-in model: its name in `bb.models` and its other settings, as plain data that can be stored.
    recipe: tuple[str, dict[str, Any]] | None = None
    # Whether logged rows may hold numbers that are not on the list of arms.
    any_number: bool = False
    # Whether the prior treats all positions alike, so that an agent may keep spare ones and reuse them.
    interchangeable_arms: bool = True

    @abc.abstractmethod
    def prior(self) -> Belief:
        """The belief before any outcome."""

    @abc.abstractmethod
    def with_arms(self, arms: Arms) -> BaseModel:
        """The same model on other arms."""

    @abc.abstractmethod
    def outcome_problem(self, context: np.ndarray, arm: int, value: float, outcome: float) -> str | None:
        """Why this outcome is impossible, such as "must be 0 or 1", or None. Quick enough for a live round."""

    @abc.abstractmethod
    def possible_outcomes(self, rows: Rows) -> np.ndarray:
        """Whether each row's outcome is possible."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Plain data that tell this model from another, under any JAX version; compare numbers with a tolerance."""

    def rows(self, contexts: Any, arms: Sequence[Any], outcomes: Any, current: Arms | None = None) -> Rows:
        """Check logged rows and encode them, looking their labels up in `current` or else in the model's arms."""
        current = self.arms if current is None else current
        position, value = current.locate(arms, any_number=self.any_number)
        outcome = _outcome_column(outcomes)
        if len(outcome) != len(position):
            raise ValueError(f"got {len(position)} arms but {len(outcome)} outcomes; pass one of each for every row")
        context = self.schema.encode_many(contexts, current.labels, rows=len(position))
        if context.ndim == 3:
            context = context[np.arange(len(position)), position]
        rows = Rows(context, position, value, outcome, np.ones(len(position)))
        for row in np.flatnonzero(~self.possible_outcomes(rows))[:1]:
            problem = self.outcome_problem(context[row], position[row], value[row], outcome[row])
            raise BadCell(int(row), "outcome", f"{outcome[row]:g} {problem}; correct or drop that row")
        return rows


def _outcome_column(outcomes: Any) -> np.ndarray:
    cells = np.asarray(outcomes)
    if cells.ndim == 2 and cells.shape[1] == 1:
        cells = cells[:, 0]
    if cells.ndim != 1:
        raise ValueError(f"outcomes have shape {cells.shape}; pass one number for each row")
    if cells.dtype.kind not in "biuf":
        for row, cell in enumerate(cells.tolist()):
            try:
                float(cell)
            except TypeError, ValueError:
                raise BadCell(row, "outcome", f"{cell!r} is not a number; correct or drop it") from None
    return cells.astype(float, copy=False)
