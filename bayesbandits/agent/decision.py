"""What an agent hands back: one decision, a batch of them, or the reason why one cannot take an outcome."""

import functools
import operator
import secrets
import string
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from bayesbandits.data.records import Label


class Source(Protocol):
    """Whatever can work out the propensities of some decisions, by their numbers."""

    def propensity(self, number: int) -> float: ...

    def propensities(self, numbers: np.ndarray) -> np.ndarray: ...


def new_tag() -> str:
    """The part of an id that no other agent object shares. Only letters, so that no tool reads an id as a number."""
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(12))


def parse_id(text: object) -> tuple[str, int]:
    """An id's tag and number. What is not an id gets a number that no decision has."""
    tag, _, digits = text.rpartition("-") if isinstance(text, str) else ("", "", "")
    return (tag, int(digits)) if digits.isdecimal() and len(digits) < 19 else ("", -1)


class Decision:
    """One choice of an arm. Pass it, or its `id`, to `Agent.observe` when the outcome is known.

    Attributes:
        arm: The label of the chosen arm.
    """

    __slots__ = ("_number", "_source", "_tag", "arm")

    def __init__(self, arm: Label, tag: str, number: int, source: Source | float) -> None:
        self.arm, self._tag, self._number, self._source = arm, tag, number, source

    @property
    def id(self) -> str:
        """Text that names this decision, and no other of any agent."""
        return f"{self._tag}-{self._number}"

    @property
    def propensity(self) -> float:
        """The chance that this arm had of being chosen.

        It is exact where the planner has a formula, as the default has. Otherwise it is estimated, with a standard
        error of about 0.008 at most, and is never zero.
        """
        source = self._source
        if not isinstance(source, float):
            source = self._source = source.propensity(self._number)
        return source

    def __repr__(self) -> str:
        return f"Decision(arm={self.arm!r}, id={self.id!r}, propensity={self.propensity:.4g})"

    def __reduce__(self) -> tuple[type, tuple[Label, str, int, float]]:
        return Decision, (self.arm, self._tag, self._number, self.propensity)


class Decisions:
    """A batch of decisions as arrays. Indexing or iterating gives each as a `Decision`.

    Attributes:
        arm: The label of each row's arm.
    """

    def __init__(self, arm: np.ndarray, tag: str, first: int, source: Source | None) -> None:
        self.arm, self._tag, self._numbers, self._source = arm, tag, first + np.arange(len(arm)), source

    @functools.cached_property
    def id(self) -> np.ndarray:
        """Each decision's id."""
        return np.array([f"{self._tag}-{number}" for number in self._numbers.tolist()], str)

    @functools.cached_property
    def propensity(self) -> np.ndarray:
        """Each decision's propensity, worked out when they are first read."""
        return self._source.propensities(self._numbers) if self._source else np.empty(0)

    def __len__(self) -> int:
        return len(self.arm)

    def __getitem__(self, row: int) -> Decision:
        row = operator.index(row)
        return Decision(self.arm.item(row), self._tag, self._numbers.item(row), self._source)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Decision]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Decisions(arm={self.arm!r})"


class RefusedOutcome(ValueError):
    """A decision cannot take an outcome. In a batch, `row` says which."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class DuplicateOutcome(RefusedOutcome):
    """The decision already has its outcome. A service that retries its calls can ignore this."""


class ExpiredDecision(RefusedOutcome):
    """The outcome came after the decision's window had closed."""


class UnknownDecision(RefusedOutcome):
    """The agent holds no decision with this id."""
