"""Checks of scalar arguments. Each returns a plain Python value, or raises an error that names the argument."""

import math
import numbers

import numpy as np

from bayesbandits.data import cells


def whole_number(value: object, name: str, least: int = 1, most: float = math.inf) -> int:
    """An integer from `least` to `most`."""
    plain = cells.plain(value)
    if isinstance(plain, bool) or not isinstance(plain, numbers.Integral) or not least <= int(plain) <= most:
        upper = f" to {most:,}" if most < math.inf else ""
        raise ValueError(f"{name} is {value!r:.80}; pass a whole number from {least}{upper}")
    return int(plain)


def real_number(value: object, name: str, least: float = 0, most: float = math.inf) -> float:
    """A finite number from `least` to `most`."""
    if not least <= (number := _real(value)) <= most:
        wanted = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise ValueError(f"{name} is {value!r:.80}; pass a number {wanted}")
    return number


def positive_number(value: object, name: str) -> float:
    """A finite number above zero."""
    if not (number := _real(value)) > 0:
        raise ValueError(f"{name} is {value!r:.80}; pass a positive number")
    return number


def open_probability(value: object, name: str) -> float:
    """A number strictly between 0 and 1, such as the level of an interval."""
    if not 0 < (number := _real(value)) < 1:
        raise ValueError(f"{name} is {value!r:.80}; pass a probability between 0 and 1, such as 0.95")
    return number


def finite_number(value: object, name: str) -> float:
    """One finite number in any form that data come in, such as a boolean, text or an array of one."""
    try:
        number = float(value if cells.is_cell(value) else np.asarray(value).item())  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} is {value!r:.80}; pass one finite number")
    return number


def one_of[T](value: T, name: str, *choices: object) -> T:
    """One of a few fixed values."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r:.80}; pass {' or '.join(map(repr, choices))}")
    return value


def _real(value: object) -> float:
    """The value as a float, or NaN unless it is a finite number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    return float(value) if abs(value) < 1e300 else math.nan  # type: ignore[operator]
