"""What a table is solved for, and what every kind of table offers."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Array, Float, PyTree
from rich.console import Console
from rich.progress import track

from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.data.records import Label
from bayesbandits.numerics import pytree, static
from bayesbandits.planners.horizon import HorizonPlanner
from bayesbandits.planners.protocol import Situation

MOST_BYTES = 2**28


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(HorizonPlanner):
    """The settings of `ValueIteration` that shape its table; it documents them."""

    covariance: str = "shrinking"
    points: int | None = None
    span: float = 4.0
    interpolate: bool = True
    max_count: int | None = None
    jitter: float = 0.0
    sweeps: int = 5000


class Problem(NamedTuple):
    """A belief MDP, with encoded contexts."""

    settings: Settings
    belief: Belief
    contexts: Float[np.ndarray, "contexts width"]
    kernel: Float[np.ndarray, "contexts contexts"]
    live: tuple[bool, ...]  # whether each position holds an arm
    progress: bool

    def shown[T](self, sweeps: Sequence[T]) -> Iterable[T]:
        """The sweeps, behind a progress bar if one was asked for."""
        console = Console(stderr=True)
        return (
            track(sweeps, "Value iteration", console=console, transient=console.is_terminal)
            if self.progress
            else sweeps
        )


class Step(NamedTuple):
    """Where a round stands in the belief MDP."""

    made: Array
    rounds_left: Array
    here: Array  # the position of its context
    kernel: Float[Array, " contexts"]  # the chances of the next context
    share: Array  # this context's long-run share of the rounds
    memory: PyTree  # the state of the table's own filter, if it has one


@pytree
class Table(abc.ABC):
    """A solved value function."""

    live: tuple[bool, ...] = static()  # whether each position holds an arm
    discount: float = static()

    @abc.abstractmethod
    def action_values(self, situation: Situation, step: Step) -> PerArm:
        """Q for each arm, up to a constant."""

    @abc.abstractmethod
    def describe(self, arms: Sequence[Label], contexts: Sequence[str]) -> xr.Dataset:
        """`value`, `policy` (the best arm's position), `start_value` and `residual`, with these labels."""

    def start(self) -> PyTree:
        """The memory of a table that follows a filter of its own, and not the agent's belief."""
        return None

    def advance(self, situation: Situation, step: Step) -> PyTree:
        """The memory after a decision."""
        return step.memory

    def observe(self, situation: Situation, step: Step, arm: Array, outcome: Array) -> PyTree:
        """The memory after an outcome."""
        return step.memory


def refuse_if_large(what: str, states: int, size: int, instead: str) -> None:
    """Refuse a table whose solving would take `size` bytes, if that is too many."""
    if size > MOST_BYTES:
        raise ValueError(
            f"ValueIteration would need {what}: {_amount(states)} states and {_amount(size >> 20)} MiB of memory, "
            f"over its limit of {MOST_BYTES >> 20} MiB; use {instead}"
        )


def _amount(count: int) -> str:
    """A count as text. It may be too large for a float."""
    return f"{count:,}" if count < 10**12 else f"about 10^{math.log10(count):.0f}"
