"""What drivers need from any model: its arms, its contexts, its possible outcomes and its prior."""

import abc
import copy
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import BadCell, Schema, cells
from bayesbandits.data import outcomes as given_outcomes
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History

# How a model is read. A stored agent keeps the edition that it was made with, since its belief rests on that.
# In the first, `handlers.scale` and `substitute` had no effect, an unexpected empty number was the example's mean,
# and the fingerprint covered five arms.
# Up to the second, every model that was not conjugate had a Laplace belief, and so had Gamma-Poisson.
FIRST_EDITION, LAPLACE_EDITION, EDITION = 1, 2, 3

ONE_OUTCOME = ("y",)

# A built-in model's name in `bb.models`, and its settings other than the arms and the context.
type Recipe = tuple[str, dict[str, str | float | None]]


class Impossible(NamedTuple):
    """An outcome that a model cannot have."""

    row: int
    name: str  # "outcome", unless the model has several
    outcome: float
    problem: str  # such as "must be 0 or 1"

    def bad_cell(self) -> BadCell:
        """The error for a row of a table."""
        return BadCell(self.row, self.name, f"{self.outcome:g} {self.problem}; correct or drop that row")


class BaseModel(abc.ABC):
    """The part that a NumPyro model and a neural one have in common."""

    arms: Arms
    schema: Schema
    # The names of what is observed of a decision.
    outcomes: tuple[str, ...] = ONE_OUTCOME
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

    def history(self, start: Belief | None = None) -> History:
        """An empty history, which starts from this belief, or else from the prior."""
        start = self.prior() if start is None else start
        history = start.inference.history(start, self.schema.width)
        if len(self.outcomes) == 1:
            return history
        return history.load(history.to_arrays() | {"rows.outcomes": np.empty((0, len(self.outcomes)))})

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

    def check_contexts(self, contexts: np.ndarray, available: np.ndarray) -> None:  # noqa: B027
        """Refuse one round's context, or those of many, if the model has no meaning there for an available arm."""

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

    def warn_of_unlearned(self, rows: Rows) -> None:
        """Say so if some of these rows, or some of their outcomes, cannot be learned from."""
        self.warn_of_empty_numbers(rows.context)

    def _empty_advice(self, name: object) -> str:
        return f"give them an effect in the model's function, which can read context.empty[{name!r}]"

    @abc.abstractmethod
    def outcome_problem(self, context: np.ndarray, arm: int, value: float, outcome: float) -> str | None:
        """Why a lone outcome is impossible, such as "must be 0 or 1", or None. Quick enough for a live round."""

    @abc.abstractmethod
    def possible_outcomes(self, rows: Rows) -> np.ndarray:
        """Whether each row's outcomes are possible."""

    def first_impossible(self, rows: Rows) -> Impossible | None:
        """The first outcome in these rows that the model cannot have."""
        for row in np.flatnonzero(~self.possible_outcomes(rows))[:1].tolist():
            (context, arm, value, *_), outcome = rows.take(row), rows.outcome.item(row)
            return Impossible(row, "outcome", outcome, str(self.outcome_problem(context, arm, value, outcome)))
        return None

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Plain data that tell this model from another, under any JAX version; compare numbers with a tolerance."""

    def rows(self, contexts: object, arms: object, outcomes: object, current: Arms | None = None) -> Rows:
        """Check logged rows and encode them, looking their labels up in `current` or else in the model's arms."""
        current = self.arms if current is None else current
        position, value = current.locate(arms, any_number=self.any_number)
        outcome = given_outcomes.table(outcomes, self.outcomes)
        if len(outcome) != len(position):
            raise ValueError(f"got {len(position)} arms but {len(outcome)} outcomes; pass one of each for every row")
        context = self.schema.encode_many(contexts, current.live, rows=len(position))
        if context.ndim == 3:
            context = context[np.arange(len(position)), position]
        rows = Rows.of(context, position, value, outcome)
        if impossible := self.first_impossible(rows):
            raise impossible.bad_cell()
        self.warn_of_unlearned(rows)
        return rows
