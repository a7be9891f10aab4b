"""A few weighted rows with the log likelihood of many, which keeps the cost of moving particles flat."""

from collections.abc import Callable

import numpy as np
import scipy
from jaxtyping import Float

from bayesbandits.data.records import Rows

# Each row's log likelihood at a weight of one, at each of some posterior draws.
Terms = Callable[[Rows], Float[np.ndarray, "rows draws"]]

_CHUNK = 2048
# How strongly a weight is held at its unbiased value, relative to one row's effect on the fit.
_RIDGE = 1e-4


def merged(*blocks: Rows) -> tuple[Rows[np.ndarray], Float[np.ndarray, "blocks rows"]]:
    """The distinct rows in these blocks, with their total weights, and the part of those that each block gives."""
    rows = Rows.joined(blocks)
    first, place = _distinct(rows.arm, rows.value, rows.context, rows.outcomes)
    block = np.repeat(np.arange(len(blocks)), [len(each.arm) for each in blocks])
    weights = np.bincount(block * len(first) + place, rows.weight, len(blocks) * len(first)).reshape(
        len(blocks), len(first)
    )
    kept = weights.any(0)
    return rows.take(first[kept])._replace(weight=weights.sum(0)[kept]), weights[:, kept]


def paired(rows: Rows) -> Rows[np.ndarray]:
    """For a normal outcome: at most two rows for each play, at the mean of its outcomes plus and minus their sd.

    They have exactly the likelihood of these rows, whose weights must be above zero.
    """
    first, place = _distinct(rows.arm, rows.value, rows.context)
    weight = np.bincount(place, rows.weight)
    mean = np.bincount(place, rows.weight * rows.outcome) / weight
    sd = np.sqrt(np.bincount(place, rows.weight * (rows.outcome - mean[place]) ** 2) / weight)
    is_many = np.bincount(place) > 2
    plays = rows.take(first)._replace(weight=weight / 2)
    pairs = (plays._replace(outcomes=(mean + side * sd)[:, None]).take(is_many) for side in (-1, 1))
    return Rows.joined([rows.take(~is_many[place]), *pairs])


def distinct(rows: Rows, is_normal: bool) -> Rows[np.ndarray]:
    """The fewest rows with exactly the likelihood of these: `merged` and, for a normal outcome, `paired`."""
    rows = merged(rows)[0]
    return paired(rows) if is_normal else rows


def condensed(rows: Rows, size: int, terms: Terms, rng: np.random.Generator) -> Rows[np.ndarray]:
    """At most `size` of these distinct rows, weighted so that their log likelihood varies over the draws as all do.

    A row is kept with a chance in proportion to how much it says, so those of a seldom played arm all stay. The
    weights of the others are then calibrated to the whole sum, as a survey's are (Deville and Särndal, 1992).
    """
    if len(rows.arm) <= size:
        return rows
    total, spreads = np.zeros(()), []
    for start in range(0, len(rows.arm), _CHUNK):
        piece = rows.take(slice(start, start + _CHUNK))
        centred = _centred(terms(piece)) * piece.weight[:, None]
        total = total + centred.sum(0)
        spreads.append(np.sqrt(np.mean(centred**2, 1)))
    # The second term keeps rows that say little now, but may matter once the posterior has moved.
    spread = np.concatenate(spreads)
    chance = _chances(spread / (spread.sum() + 1e-300) + rows.weight / rows.weight.sum(), size)
    ends = np.floor(np.cumsum(chance) + rng.random() * (1 - 1e-9))
    kept = np.flatnonzero(np.diff(ends, prepend=0))[:size]
    rows = rows.take(kept)._replace(weight=(rows.weight / chance)[kept])
    factors = _calibrated(_centred(terms(rows)) * rows.weight[:, None], total, free=chance[kept] < 1)
    return rows._replace(weight=rows.weight * factors).take(factors > 0)


def _distinct(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and each row's kind. Rows are compared by their bytes, so NaN equals NaN."""
    table = np.column_stack(columns).astype(float, order="C")
    return np.unique(table.view(f"V{8 * table.shape[1]}")[:, 0], return_index=True, return_inverse=True)[1:]


def _centred(terms: Float[np.ndarray, "rows draws"]) -> Float[np.ndarray, "rows draws"]:
    # A draw may lie so far out for a row that it has not yet learned that the density underflows.
    terms = np.nan_to_num(terms, nan=-1e30, neginf=-1e30).clip(-1e30)
    return terms - terms.mean(1, keepdims=True)


def _chances(sizes: np.ndarray, total: int) -> np.ndarray:
    """Chances that add up to `total`, in proportion to the sizes as far as none exceeds one."""
    falling = np.sort(sizes)[::-1]
    per_size = (total - np.arange(total)) / np.cumsum(falling[::-1])[::-1][:total]
    return np.minimum(sizes * per_size[np.argmax(per_size * falling[:total] <= 1 + 1e-12)], 1)


def _calibrated(terms: Float[np.ndarray, "rows draws"], total: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Factors near one, and none below zero, that bring the sum of the terms close to the total."""
    gram, factors = terms @ terms.T, np.ones(len(terms))
    ridge = _RIDGE * np.median(np.diag(gram)) + 1e-100
    for _ in range(8):
        factors[free] = 1
        system = gram[np.ix_(free, free)] + ridge * np.eye(free.sum())
        factors[free] += scipy.linalg.lu_solve(scipy.linalg.lu_factor(system), terms[free] @ (total - factors @ terms))
        if (factors >= 0).all():
            break
        factors, free = np.maximum(factors, 0), free & (factors > 0)
    return factors
