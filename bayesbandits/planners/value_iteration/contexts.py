"""The finite contexts of a belief MDP, and the Markov kernel that moves between them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.protocol import Context

MOST_CONTEXTS = 256

# A listed context is a tuple of numbers, or of (column, cell) pairs: plain data that can be hashed and stored.
type Entry = float | tuple[str, object]
type Listed = tuple[tuple[Entry, ...], ...]


def listed(contexts: Any) -> Listed:
    """Contexts given as a table, or as a list of numbers, vectors or mappings."""
    frame = nw.from_native(contexts, eager_only=True, pass_through=True)
    if isinstance(contexts, Mapping):
        frame = [dict(zip(contexts, cells, strict=True)) for cells in zip(*contexts.values(), strict=True)]
    if isinstance(frame, str) or not hasattr(frame, "__len__") or not 0 < len(frame) <= MOST_CONTEXTS:
        raise ValueError(
            f"contexts is {contexts!r:.60}; list from 1 to {MOST_CONTEXTS} contexts, such as [[0.0], [1.0]], "
            "or use bb.Lookahead, which takes any context"
        )
    rows = tuple(map(_row, frame.rows(named=True) if isinstance(frame, nw.DataFrame) else frame))
    if len({len(row) for row in rows}) > 1 or len(set(rows)) < len(rows):
        raise ValueError(f"contexts is {contexts!r:.60}; list each context once, all with the same length")
    return rows


def _row(context: object) -> tuple[Entry, ...]:
    if isinstance(context, Mapping) or (isinstance(context, tuple) and context and isinstance(context[0], tuple)):
        return tuple((name, np.asarray(cell).item()) for name, cell in dict(context).items())
    try:
        row = np.atleast_1d(np.asarray(context, float))
    except TypeError, ValueError:
        row = np.array([np.nan])
    if row.ndim != 1 or not np.isfinite(row).all():
        raise ValueError(f"the listed context {context!r:.60} is not a vector of numbers or a mapping from columns")
    return tuple(row.tolist())


def as_given(rows: Listed) -> list[dict[str, object] | list[Entry]]:
    """The contexts in the form that an agent takes."""
    return [dict(entry for entry in row if isinstance(entry, tuple)) or list(row) for row in rows]


def names(rows: Listed) -> list[str]:
    """A short label for each context."""

    def text(cell: Entry) -> str:
        return f"{cell[0]}={cell[1]}" if isinstance(cell, tuple) else f"{cell:.12g}"

    return [", ".join(map(text, row)) or "none" for row in rows]


def checked_kernel(transition: object, count: int) -> tuple[tuple[float, ...], ...]:
    """A Markov kernel over `count` contexts, as plain data."""
    try:
        kernel = np.asarray(transition, float)
    except TypeError, ValueError:
        raise ValueError(f"transition is {transition!r:.60}; pass a square matrix of probabilities") from None
    if kernel.shape != (count, count):
        raise ValueError(
            f"transition has shape {kernel.shape}, but contexts lists {count}; "
            "pass contexts, and a row and a column of transition for each"
        )
    for row, chances in enumerate(kernel):
        if not ((chances >= 0).all() and abs(chances.sum() - 1) <= 1e-6):
            raise ValueError(
                f"row {row} of transition is {chances.tolist()}, which sums to {chances.sum():g}; each row holds the "
                "chances of the next context, so none may be negative and they must sum to one"
            )
    return tuple(map(tuple, kernel.tolist()))


def matches(contexts: Float[np.ndarray, "contexts width"], context: Context | np.ndarray) -> Bool[Array, " contexts"]:
    """Which listed context this is, allowing for float32. It takes NumPy arrays as well as traced ones."""
    rows = context if context.ndim == 2 else context[None]
    return (abs(rows - contexts[:, None]) <= 1e-6 * abs(contexts[:, None]) + 1e-9).all((1, 2))


def position(contexts: Float[np.ndarray, "contexts width"], context: Context) -> Array:
    """The position of the listed context that this is, or -1."""
    return jnp.max(jnp.where(matches(contexts, context), jnp.arange(len(contexts)), -1))


def long_run_shares(kernel: Float[np.ndarray, "contexts contexts"], rounds: float) -> Float[np.ndarray, " contexts"]:
    """The share of about this many rounds that each context gets, from an even start."""
    return np.linalg.inv(np.eye(len(kernel)) - (1 - 1 / rounds) * kernel).mean(0) / rounds
