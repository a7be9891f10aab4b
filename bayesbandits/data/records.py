"""The records that pass between the layers. Each holds NumPy arrays on the host, and JAX arrays in compiled code."""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

type Label = str | int | float


class ArmTable[A: np.ndarray | Array](NamedTuple):
    """What a model may read of each arm. Without the leading axis, a single arm."""

    value: Float[A, " arms"]  # its number, such as a price; its position, if the arms are not numbers
    payoff: Float[A, " arms"]  # its worth for each unit of reward
    features: Float[A, "arms features"]

    def take(self, index: ArrayLike) -> ArmTable:
        """The arm at a position, or the arms at several."""
        return ArmTable._make(part[index] for part in self)  # type: ignore[index]


class LiveArms(NamedTuple):
    """The arms that are in use. An agent may keep spare positions between them, for arms to come."""

    labels: tuple[Label, ...] = ()
    positions: Int[np.ndarray, " live"] = np.zeros(0, int)
    mask: Bool[np.ndarray, " arms"] = np.zeros(0, bool)

    @classmethod
    def among(cls, labels: Sequence[Label | None]) -> LiveArms:
        """From the label at each position, where a spare one has None."""
        mask = np.array([label is not None for label in labels], bool)
        return cls(tuple(label for label in labels if label is not None), np.flatnonzero(mask), mask)


NO_ARMS = LiveArms()


class Request[A: np.ndarray | Array](NamedTuple):
    """What a decision is asked for. With a leading axis of rows, a batch of them."""

    context: Float[A, "*arms width"]  # one for all arms, or one for each
    available: Bool[A, " arms"]


class Rows[A: np.ndarray | Array](NamedTuple):
    """Observations, oldest first. Without the leading axis, a single one.

    Attributes:
        context: The encoded context of the arm that was played.
        arm: That arm's position.
        value: Its number, which a logged row may take from outside the list of arms.
        outcomes: One for each name in the model's `outcomes`. Of several, an absent one is NaN.
        weight: What the row's log likelihood is multiplied by: `count`, less what is forgotten. Padding has 0.
        count: How many equal observations the row stands for.
        time: When its decision was made, in seconds since 1970; NaN if that is not known.
    """

    context: Float[A, "rows width"]
    arm: Int[A, " rows"]
    value: Float[A, " rows"]
    outcomes: Float[A, "rows outcomes"]
    weight: Float[A, " rows"]
    count: Float[A, " rows"]  # type: ignore[assignment]
    time: Float[A, " rows"]

    @classmethod
    def of(cls, context: ArrayLike, arm: ArrayLike, value: ArrayLike, outcome: ArrayLike) -> Rows[np.ndarray]:
        """Rows that count once each, with no time. `outcome` is one number for each, or has a last axis of outcomes."""
        ones, outcomes = np.ones(np.shape(arm)), np.asarray(outcome, float)
        outcomes = outcomes[..., None] if outcomes.ndim == ones.ndim else outcomes
        return Rows(np.asarray(context), np.asarray(arm), np.asarray(value, float), outcomes, ones, ones, ones * np.nan)

    @classmethod
    def joined(cls, blocks: Iterable[Rows]) -> Rows[np.ndarray]:
        """Blocks of rows, end to end."""
        return Rows._make(np.concatenate(parts) for parts in zip(*blocks, strict=True))

    @property
    def outcome(self) -> Float[A, " rows"]:
        """The first of the outcomes."""
        return self.outcomes[..., 0]  # type: ignore[return-value]

    def take(self, index: ArrayLike | slice) -> Rows:
        """The rows that a slice, a mask or an array of positions selects."""
        return Rows._make(part[index] for part in self)  # type: ignore[index]

    def padded(self, size: int) -> Rows[np.ndarray]:
        """Extend to `size` rows of NumPy arrays, with weightless copies of the last row."""
        held = len(self.arm)
        grown: Rows[np.ndarray] = Rows._make(np.empty((size, *part.shape[1:]), part.dtype) for part in self)
        for buffer, part in zip(grown, self, strict=True):
            buffer[:held], buffer[held:] = part, part[-1] if held else 0
        grown.weight[held:] = 0
        return grown

    def unrolled(self, most: int) -> Rows[np.ndarray]:
        """The single observations behind rows with counts, or an even sample of `most` of them.

        Rows of one time are shuffled, since a table of counts says nothing of their order.
        """
        ends = np.cumsum(self.count)
        size = min(most, math.ceil(ends[-1]))
        rows = self.take(np.searchsorted(ends, (np.arange(size) + 0.5) * ends[-1] / size))
        time = np.nan_to_num(rows.time)
        order = np.lexsort((np.random.default_rng(0).random(size), np.cumsum(np.diff(time, prepend=0) != 0)))
        return rows._replace(weight=rows.weight / rows.count, count=np.ones(size)).take(order)


class Status(enum.IntEnum):
    """How a step in compiled code ended. All are negative, so that one number can be an arm or a status."""

    NO_ARM = -1  # a score was NaN, or nothing was available
    OK = -2
    DRIFTED = -3  # the belief has moved so far that it should be refitted early
    UNHEALTHY = -4  # the belief is no longer finite


class Info(NamedTuple):
    """What a decision leaves to inspect."""

    arm: Int[Array, ""]  # -1 unless the status is OK
    scores: Float[Array, " arms"]
    status: Int[Array, ""]
    propensity: Float[Array, ""]  # NaN where it costs more than the decision; `step.propensity` then gives it
