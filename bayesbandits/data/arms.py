"""A model's arms: the labels that users see, and the positions and numbers that compiled code works with."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from bayesbandits.data import BadCell, Column, Schema, TableLike, cells, checks
from bayesbandits.data.keyed import in_arm_order
from bayesbandits.data.labels import NOWHERE, Lookup
from bayesbandits.data.records import ArmTable, Label, LiveArms

MAX_ARMS = 1_000_000

# A number of arms, or their labels in a list, an array or a series.
type ArmsLike = int | Sequence[Label] | Arms | TableLike


@dataclasses.dataclass(frozen=True, eq=False)
class Arms:
    """A label and a row of `table` for each position. A spare position has no label; `live` leaves those out."""

    labels: tuple[Label | None, ...]
    # Whether the arms were given as a list of numbers, which the model then sees.
    numeric: bool
    table: ArmTable[np.ndarray]
    feature_schema: Schema = dataclasses.field(default_factory=Schema)
    has_payoff: bool = False

    def __post_init__(self) -> None:
        for part in self.table:
            part.setflags(write=False)

    @classmethod
    def of(cls, arms: ArmsLike, features: TableLike = None, payoff: TableLike = None) -> Arms:
        """Arms from a count or a list of labels. Features and payoffs come in the same order, or by label."""
        if isinstance(arms, Arms):
            if features is not None or payoff is not None:
                raise ValueError("these arms already carry their features and payoffs; pass a list of labels instead")
            return arms
        labels, numeric = _labels(arms)
        schema, columns = _features(features, labels)
        numbers = np.array(labels if numeric else range(len(labels)), float)
        table = ArmTable(numbers, np.array(_payoffs(payoff, labels)), np.array(columns, float))
        return cls(labels, numeric, table, schema, payoff is not None)

    def __len__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arms) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[object, ...]:
        return self.labels, self.numeric, b"".join(part.tobytes() for part in self.table), self.feature_schema

    @functools.cached_property
    def lookup(self) -> Lookup:
        """Finds a label's position."""
        return Lookup(self.labels)

    @functools.cached_property
    def live(self) -> LiveArms:
        """The arms without the spare positions."""
        return LiveArms.among(self.labels)

    @functools.cached_property
    def live_index(self) -> Int[np.ndarray, " arms"]:
        """Each position's index among the live arms, or -1 for a spare position."""
        return np.where(self.live.mask, np.cumsum(self.live.mask) - 1, -1)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the table's features."""
        return self.feature_schema.feature_names

    def label(self, position: int) -> Label:
        """The label of the arm at a position that is in use."""
        label = self.labels[position]
        assert label is not None
        return label

    def position(self, label: object) -> int:
        """The position of the arm with this label."""
        if type(label) is str:
            position = self.lookup.positions.get(label, NOWHERE)
        else:
            position = self.lookup.find(label) if cells.is_cell(label) else NOWHERE
        if position == NOWHERE:
            raise ValueError(self._unknown(label))
        return position

    def locate(
        self, labels: TableLike, any_number: bool = False
    ) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        """Each label's position and number. With `any_number`, a number that is no arm is allowed, at position 0."""
        column = cells.as_column(labels, "arms")
        if any_number and self.numeric:
            return self._locate_numbers(column)
        codes, values = cells.distinct(column, "arms")
        positions = np.array([self.lookup.find(value) for value in values])[codes]
        for row in np.flatnonzero(positions == NOWHERE)[:1]:
            raise BadCell(int(row), "arm", self._unknown(column[row]))
        return positions, self.table.value[positions]

    def nearest(self, numbers: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
        """The position of the live arm whose number is closest to each of these."""
        rising = self.live.positions[np.argsort(self.table.value[self.live.positions])]
        listed = self.table.value[rising]
        return rising[np.searchsorted((listed[1:] + listed[:-1]) / 2, numbers)]

    def with_arm(self, position: int, label: object, features: TableLike = None, payoff: float | None = None) -> Self:
        """These arms with a new one at a spare position, or at the end."""
        label = _checked(label)
        if self.lookup.find(label) != NOWHERE:
            raise ValueError(f"there is already an arm {label!r}; give the new one another label")
        if self.numeric and not _is_quantity(label):
            raise ValueError(f"the model reads its arms as numbers, and {label!r} is not one; pass a number")
        if features is None and self.feature_schema.width:
            raise ValueError(f"the other arms have features; pass `features` for arm {label!r} too")
        if features is not None and not self.feature_schema.width:
            raise ValueError(f"the model has no arm features; add arm {label!r} without them")
        if payoff is None and self.has_payoff:
            raise ValueError(f"the other arms have a payoff; pass `payoff` for arm {label!r} too")
        try:
            columns = self.feature_schema.features(self.feature_schema.encode_one(features), np)
        except ValueError as error:
            raise ValueError(f"the features of arm {label!r} do not fit: {error}") from None
        grown = self.padded(position + 1)
        if grown.labels[position] is not None:
            raise ValueError(f"position {position} holds arm {grown.labels[position]!r}; choose a spare one")
        table: ArmTable[np.ndarray] = ArmTable._make(map(np.array, grown.table))
        worth = _payoffs(None if payoff is None else [payoff], [label])
        table.value[position] = label if self.numeric else position
        table.payoff[position], table.features[position] = worth.item(), columns
        return dataclasses.replace(self, labels=grown._relabelled(position, label), table=table)

    def without(self, position: int) -> Self:
        """These arms with one position made spare."""
        return dataclasses.replace(self, labels=self._relabelled(position, None))

    def padded(self, size: int) -> Self:
        """These arms followed by spare positions. Their rows copy the last, so that a model stays finite there."""
        if size <= len(self):
            return self
        table = self.table.take(np.minimum(np.arange(size), len(self) - 1))
        if not self.numeric:
            table = table._replace(value=np.arange(size, dtype=float))
        return dataclasses.replace(self, labels=self.labels + (None,) * (size - len(self)), table=table)

    def to_data(self) -> dict[str, Any]:
        """Plain data for JSON. Each row of `table` has an arm's value, its payoff and then its features."""
        return {
            "labels": list(self.labels),
            "numeric": self.numeric,
            "table": np.column_stack(self.table).tolist(),
            "feature_schema": self.feature_schema.to_data(),
            "has_payoff": self.has_payoff,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_data`."""
        schema = Schema.from_data(data["feature_schema"])
        numbers = np.array(data["table"], float)
        table = ArmTable(numbers[:, 0].copy(), numbers[:, 1].copy(), numbers[:, 2:].copy())
        return cls(tuple(data["labels"]), data["numeric"], table, schema, data["has_payoff"])

    def _relabelled(self, position: int, label: Label | None) -> tuple[Label | None, ...]:
        return (*self.labels[:position], label, *self.labels[position + 1 :])

    def _unknown(self, label: object) -> str:
        return f"{cells.plain(label)!r} is not an arm; use one of {cells.listed(self.live.labels)}"

    def _locate_numbers(self, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        numbers = Column("arm").encode_many(column)
        for row in np.flatnonzero(np.isnan(numbers))[:1]:
            raise BadCell(int(row), "arm", "the cell is empty; fill it in or drop that row")
        nearest = self.nearest(numbers)
        listed = self.table.value[nearest]
        with np.errstate(over="ignore"):
            on_list = (numbers == listed) | (numbers == listed.astype(np.float32))
        return np.where(on_list, nearest, 0), np.where(on_list, listed, numbers)


def _is_quantity(label: object) -> bool:
    return isinstance(label, int | float) and not isinstance(label, bool)


def _checked(label: object) -> Label:
    label = cells.plain(label)
    if not isinstance(label, str | int | float) or (isinstance(label, float) and not math.isfinite(label)):
        raise ValueError(f"{label!r} cannot label an arm; use a name or a finite number")
    return label


def _labels(arms: TableLike) -> tuple[tuple[Label, ...], bool]:
    """The labels, and whether they are a list of numbers."""
    is_count = type(cells.plain(arms)) is int
    if not is_count and (cells.is_cell(arms) or isinstance(arms, set | frozenset)):
        raise ValueError(f"arms is {arms!r}; pass a count, or a list of names or numbers")
    count = checks.whole_number(int(arms) if is_count else len(arms), "the number of arms", most=MAX_ARMS)
    if is_count:
        return tuple(range(count)), False
    labels = tuple(map(_checked, cells.as_column(arms, "arms") if hasattr(arms, "__array__") else arms))
    seen: set[Label] = set()
    for label in labels:
        if label in seen:
            raise ValueError(f"arm {label!r} is listed twice; give each arm its own label")
        seen.add(label)
    return labels, all(map(_is_quantity, labels))


def _payoffs(payoff: TableLike, labels: Sequence[Label]) -> Float[np.ndarray, " arms"]:
    if payoff is None:
        return np.ones(len(labels))
    numbers = Column("payoff").encode_many(cells.as_column(in_arm_order(payoff, labels, "payoff"), "payoff"))
    if len(numbers) != len(labels) or np.isnan(numbers).any():
        raise ValueError(f"payoff is {payoff!r:.80}; pass one number for each of the {len(labels)} arms")
    return numbers


def _features(features: TableLike, labels: Sequence[Label]) -> tuple[Schema, Float[np.ndarray, "arms features"]]:
    if features is None:
        return Schema(), np.empty((len(labels), 0))
    features = in_arm_order(features, labels, "arm_features")
    try:
        if cells.columns_of(features) is not None:
            schema = Schema.of(features)
        else:
            shape = np.shape(features)
            schema = Schema(shape[1] if len(shape) > 1 else 1)
        raw = schema.encode_many(features)
    except ValueError as error:
        raise ValueError(f"arm_features do not fit: {error}") from None
    if len(raw) != len(labels):
        raise ValueError(f"arm_features has {len(raw)} rows for {len(labels)} arms; pass one row for each arm")
    return schema, np.asarray(schema.features(raw, np))
