"""What drivers need from any model: its arms, its contexts, its possible outcomes and its prior."""

import abc
import copy
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import BadCell, Schema, cells
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History

# How a model is read. A stored agent keeps the edition that it was made with, since its belief rests on that.
# In the first, `handlers.scale` and `substitute` had no effect, an unexpected empty number was the example's mean,
# and the fingerprint covered five arms.
FIRST_EDITION, EDITION = 1, 2

# A built-in model's name in `bb.models`, and its settings other than the arms and the context.
type Recipe = tuple[str, dict[str, str | float | None]]


class BaseModel(abc.ABC):
    """The part that a NumPyro model and a neural one have in common."""

    arms: Arms
    schema: Schema
    # The names of what is observed of a decision.
    outcomes: tuple[str, ...] = ("y",)
    # For a built-in model only.
    recipe: Recipe | None = None
    given_settings: frozenset[str] = frozenset()
    # Whether logged rows may hold numbers that are not on the list of arms.
    any_number: bool = False
    # Whether the prior treats all positions alike, so that an agent may keep spare ones and reuse them.
    interchangeable_arms: bool = True
    edition: int = EDITION
    # The number columns, by place, without which a row teaches this model nothing.
    needed_columns: tuple[int, ...] = ()

    @abc.abstractmethod
    def prior(self) -> Belief:
        """The belief before any outcome."""

    def history(self) -> History:
        """An empty history, which starts from the prior."""
        prior = self.prior()
        return prior.inference.history(prior, self.schema.width)

    @abc.abstractmethod
    def with_arms(self, arms: Arms) -> BaseModel:
        """The same model on other arms."""

    @abc.abstractmethod
    def in_edition(self, edition: int) -> BaseModel:
        """The same model, read as that edition reads it."""

    def titled(self, titles: Sequence[str]) -> Self:
        """The same model, with names for the entries of its context vector."""
        model = copy.copy(self)
        model.schema = self.schema.titled(titles)
        return model

    def weights(self, rows: Rows) -> np.ndarray:
        """Each row's weight in the likelihood."""
        return rows.weight * ~np.isnan(rows.context[:, list(self.needed_columns)]).any(1)

    def warn_of_empty_numbers(self, contexts: np.ndarray) -> None:
        """Say so if some of these contexts, or this one, cannot be learned from."""
        if self.needed_columns and (empty := np.isnan(contexts)).any():
            names = [self.schema.names[at] for at in self.needed_columns if empty[..., at].any()]
            if names:
                warnings.warn(
                    f"rows with an empty {cells.listed(names)} are not learned from, since a stand-in for that number "
                    f"would bias the other rows. To learn from them, {self._empty_advice(names[0])}",
                    stacklevel=2,
                )

    def _empty_advice(self, name: object) -> str:
        return f"give them an effect in the model's function, which can read context.empty[{name!r}]"

    @abc.abstractmethod
    def outcome_problem(self, context: np.ndarray, arm: int, value: float, outcome: float) -> str | None:
        """Why this outcome is impossible, such as "must be 0 or 1", or None. Quick enough for a live round."""

    @abc.abstractmethod
    def possible_outcomes(self, rows: Rows) -> np.ndarray:
        """Whether each row's outcome is possible."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Plain data that tell this model from another, under any JAX version; compare numbers with a tolerance."""

    def rows(self, contexts: object, arms: object, outcomes: object, current: Arms | None = None) -> Rows:
        """Check logged rows and encode them, looking their labels up in `current` or else in the model's arms."""
        current = self.arms if current is None else current
        position, value = current.locate(arms, any_number=self.any_number)
        outcome = _outcome_column(outcomes)
        if len(outcome) != len(position):
            raise ValueError(f"got {len(position)} arms but {len(outcome)} outcomes; pass one of each for every row")
        context = self.schema.encode_many(contexts, current.live, rows=len(position))
        if context.ndim == 3:
            context = context[np.arange(len(position)), position]
        rows = Rows.of(context, position, value, outcome)
        for row in np.flatnonzero(~self.possible_outcomes(rows))[:1]:
            problem = self.outcome_problem(context[row], position[row], value[row], outcome[row])
            raise BadCell(int(row), "outcome", f"{outcome[row]:g} {problem}; correct or drop that row")
        self.warn_of_empty_numbers(context)
        return rows


def _outcome_column(outcomes: object) -> np.ndarray:
    column = np.asarray(outcomes)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        raise ValueError(f"outcomes have shape {column.shape}; pass one number for each row")
    if column.dtype.kind not in "biuf":
        for row, cell in enumerate(column.tolist()):
            try:
                float(cell)
            except TypeError, ValueError:
                raise BadCell(row, "outcome", f"{cell!r} is not a number; correct or drop it") from None
    return column.astype(float, copy=False)
