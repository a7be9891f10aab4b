"""Options that several commands share, in groups."""

import csv
from collections.abc import Sequence
from typing import NamedTuple


def split(values: Sequence[str] | None) -> tuple[str, ...]:
    """The entries of a repeated, comma-separated option. Double quotes protect a comma, as in CSV."""
    rows = csv.reader((value.replace("\n", " ") for value in values or ()), skipinitialspace=True)
    return tuple(entry.strip() for row in rows for entry in row if entry.strip())


class Reading(NamedTuple):
    """How files are written."""

    encoding: str = "utf-8"
    decimal: str | None = None
    missing: tuple[str, ...] = ()


class Roles(NamedTuple):
    """What a log's columns are. A context of None is inferred."""

    arm: str
    outcome: str
    context: tuple[str, ...] | None
    categorical: tuple[str, ...]
    time: str | None = None
    time_format: str = "ISO8601"
    id: str | None = None
    trials: str | None = None
    weight: str | None = None

    @classmethod
    def of(
        cls, arm: str, outcome: str, context: list[str] | None, categorical: list[str] | None, *others: str | None
    ) -> Roles:
        """Roles from the options as they were typed."""
        names = None if context is None else () if context == ["none"] else split(context)
        return cls(arm, outcome, names, split(categorical), *others)  # type: ignore[arg-type]


class Declared(NamedTuple):
    """The agent that the options describe."""

    model: str | None
    planner: str | None
    arms: tuple[str, ...] = ()
    payoff: tuple[str, ...] = ()
    half_life: str | None = None
