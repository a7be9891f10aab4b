"""Options that several commands share, in groups."""

import csv
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple


def split(values: Sequence[str] | None) -> tuple[str, ...]:
    """The entries of a repeated, comma-separated option. Double quotes protect a comma, as in CSV."""
    rows = csv.reader((value.replace("\n", " ") for value in values or ()), skipinitialspace=True)
    return tuple(entry.strip() for row in rows for entry in row if entry.strip())


def is_custom(spec: str | None) -> bool:
    """Whether a model or planner is named as FILE.py:NAME."""
    return spec is not None and (".py:" in spec or spec.endswith(".py"))


def outcome_columns(values: Sequence[str], model: str | None) -> str | dict[str, str]:
    """What `--outcome` names: one column, or each outcome's column by its name.

    Only a custom model has several, so for any other a lone value is a column's name, whatever it holds.
    """
    if len(values) == 1 and not (is_custom(model) and re.search("[,=]", values[0])):
        return values[0]
    entries = [entry.partition("=") for entry in split(values)]
    columns = {name.strip(): column.strip() or name.strip() for name, _, column in entries}
    if not entries or len(columns) < len(entries) or "" in columns:
        raise ValueError(f"--outcome is {', '.join(values)!r}; name each outcome once, as COLUMN or NAME=COLUMN")
    return columns


class Reading(NamedTuple):
    """How files are written."""

    encoding: str = "utf-8"
    decimal: str | None = None
    missing: tuple[str, ...] = ()


class Roles(NamedTuple):
    """What a log's columns are. A context of None is inferred."""

    arm: str
    outcome: str | Mapping[str, str]
    context: tuple[str, ...] | None
    categorical: tuple[str, ...]
    time: str | None = None
    time_format: str = "ISO8601"
    id: str | None = None
    trials: str | None = None
    weight: str | None = None

    @classmethod
    def of(
        cls,
        arm: str,
        outcome: str | Mapping[str, str],
        context: list[str] | None,
        categorical: list[str] | None,
        *others: str | None,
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
