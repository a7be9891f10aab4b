"""The interface between a form of the value function, its two phases of training, and the planner."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.planners.deep.network import Networks
from bayesbandits.planners.protocol import Situation


class Outlook(NamedTuple):
    """What a form is given in one round."""

    situation: Situation
    networks: Networks
    rounds: Array  # the decisions left, this one included
    tally: PyTree  # what `ValueForm.count` returned last


@dataclasses.dataclass(frozen=True)
class ValueForm(abc.ABC):
    """How the networks represent the value of a belief. Equal forms share their pre-training."""

    embedding: int
    hidden: int
    fusion: int

    # The root mean square Bellman residual above which pre-training has failed.
    tolerance: ClassVar[float]
    # The share of the learning rate that is left when pre-training ends.
    final_rate: ClassVar[float]
    # The numbers that a row of the replay holds after its context.
    extra_columns: ClassVar[int] = 0

    def check(self, belief: Belief, width: int) -> None:  # noqa: B027
        """Raise `ValueError` if this form cannot plan on the belief."""

    @abc.abstractmethod
    def initial(self, seed: int) -> np.ndarray:
        """The weights that pre-training starts from."""

    @abc.abstractmethod
    def offline_residuals(self, weights: Weights, key: PRNGKeyArray, batch: int) -> Array:
        """The Bellman residuals on a batch of synthetic beliefs."""

    @abc.abstractmethod
    def split(self, trained: np.ndarray, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the base stream, which are frozen from here on, and those that go on learning, if any."""

    @abc.abstractmethod
    def modules(self, base: Weights, correction: Weights, width: int) -> Networks:
        """The networks with these weights."""

    @abc.abstractmethod
    def action_values(self, outlook: Outlook) -> PerArm:
        """Each arm's worth in this round, up to a common constant."""

    @abc.abstractmethod
    def transition(self, outlook: Outlook, arm: Array, outcome: Array, key: PRNGKeyArray) -> Float[Array, " columns"]:
        """The row that the replay keeps of an outcome. It starts with a context."""

    @abc.abstractmethod
    def online_residuals(self, outlook: Outlook, rows: Float[Array, "batch columns"], key: PRNGKeyArray) -> Array:
        """The temporal-difference errors on rows of the replay."""

    def interval(self, stored: Array) -> Array | int:
        """The outcomes between one step of online training and the next, after `stored` of them."""
        return 1

    def tally(self, belief: Belief) -> PyTree:
        """The statistics that the form keeps for itself, before any outcome."""
        return None

    def count(self, tally: PyTree, arm: Array, outcome: Array) -> PyTree:
        """Those statistics after an outcome."""
        return tally
