"""An agent's settings, checked once: how long it waits for outcomes and how fast it forgets."""

import dataclasses
import datetime
import math
import secrets
from collections.abc import Mapping

import numpy as np

from bayesbandits.data import cells
from bayesbandits.data.checks import finite_number, whole_number

Duration = int | datetime.timedelta
# A number, or for several outcomes, a number for each of some of them by name.
Default = float | Mapping[str, float | None]
LEDGER_SIZE = 20_000


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `Agent` that stay fixed for its life."""

    expire_after: Duration | None = None
    default_outcome: Default | None = None
    half_life: Duration | None = None
    ledger_size: int = LEDGER_SIZE

    def __post_init__(self) -> None:
        for name in ("expire_after", "half_life"):
            object.__setattr__(self, name, _duration(name, getattr(self, name)))
        if self.default_outcome is not None:
            if self.expire_after is None:
                raise ValueError("default_outcome is what an expired decision counts as; pass expire_after too")
            object.__setattr__(self, "default_outcome", _default(self.default_outcome))
        object.__setattr__(self, "ledger_size", whole_number(self.ledger_size, "ledger_size", least=0))


def length(duration: Duration | None) -> float:
    """A duration in its own unit, rounds or seconds."""
    if duration is None:
        return math.inf
    return duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration


def by_clock(duration: Duration | None) -> bool:
    """Whether a duration is clock time, as opposed to rounds."""
    return isinstance(duration, datetime.timedelta)


def stream(seed: object) -> int:
    """The 63 bits that name a random stream; fresh ones without a seed."""
    return secrets.randbits(63) if seed is None else whole_number(seed, "seed", least=0) % 2**63


def _default(given: object) -> Default:
    if (named := cells.as_mapping(given)) is None:
        return finite_number(given, "default_outcome")
    present = {name: cell for name, cell in named.items() if not (cells.is_cell(cell) and cells.is_empty(cell))}
    if not present:
        raise ValueError("default_outcome gives no number; name at least one outcome, or leave it out")
    return {name: finite_number(cell, f"default_outcome {name!r}") for name, cell in present.items()}


def _duration(name: str, value: object) -> Duration | None:
    if isinstance(value, np.timedelta64):
        value = value.astype("timedelta64[us]").item()
    if isinstance(value, datetime.timedelta) and value.total_seconds() > 0:
        return datetime.timedelta(seconds=value.total_seconds())
    try:
        return None if value is None else whole_number(value, name)
    except ValueError as error:
        raise ValueError(f"{error} for rounds, or a positive datetime.timedelta") from None
