"""The doubly robust estimator's reward model: ridge regressions, none of which predicts a row that it has seen."""

import numpy as np
from jaxtyping import Float, Int

_FOLDS = 5
# Penalties in rows' worth of evidence. The last switches a regression off.
_PENALTIES = 10.0 ** np.r_[-2:7, 30]


def cross_fitted(
    features: Float[np.ndarray, "rows *arms features"],
    arm: Int[np.ndarray, " rows"],
    reward: Float[np.ndarray, " rows"],
    arms: int,
) -> Float[np.ndarray, "rows arms"]:
    """Every arm's predicted reward in every row, from the rows of the other folds.

    One regression serves all arms, and each arm has another for what that leaves, so a rare arm falls back on the
    pooled one.
    """
    count = len(arm)
    per_arm = features if features.ndim == 3 else features[:, None]
    played = per_arm[np.arange(count), arm % per_arm.shape[1]]
    centre, spread = played.mean(0), played.std(0)
    scaled = (per_arm - centre) / np.where(spread > 1e-12 * np.abs(centre), spread, np.inf)
    design = np.concatenate([np.ones((*scaled.shape[:2], 1)), scaled], axis=-1)
    played = design[np.arange(count), arm % design.shape[1]]
    # Shuffled, since a log that takes the arms in turn would put each arm in one fold.
    fold = np.random.default_rng(0).permutation(count) % _FOLDS
    predicted = np.zeros((count, arms))
    for held in range(min(_FOLDS, count) if count > 1 else 0):
        x, a, y = played[fold != held], arm[fold != held], reward[fold != held]
        pooled = _ridge(x, y - y.mean())
        left = y - y.mean() - x @ pooled
        by_arm = np.split(np.argsort(a, kind="stable"), np.cumsum(np.bincount(a, minlength=arms))[:-1])
        weights = pooled + np.array([_own(x[rows], left[rows]) for rows in by_arm])
        rounds = design[fold == held]
        scores = rounds[:, 0] @ weights.T if rounds.shape[1] == 1 else np.einsum("nkd,kd->nk", rounds, weights)
        predicted[fold == held] = np.clip(y.mean() + scores, y.min(), y.max())
    return predicted


def _own(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """An arm's level, then its slopes: many useless slopes must not shrink the level with them."""
    level = _ridge(x[:, :1], y)
    return _ridge(x, y - level) + np.r_[level, np.zeros(x.shape[1] - 1)]


def _ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Ridge weights, with the penalty that generalised cross-validation prefers."""
    if len(y) < 2:
        return np.zeros(x.shape[1])
    values, vectors = np.linalg.eigh(x.T @ x)
    values, along = np.maximum(values, 0), vectors.T @ (x.T @ y)
    weights = along / (values + _PENALTIES[:, None])
    squares = np.maximum(y @ y - 2 * weights @ along + weights**2 @ values, 0)
    # Charging extra for each degree of freedom curbs the criterion's habit of overfitting small samples.
    free = len(y) - 1.4 * np.sum(values / (values + _PENALTIES[:, None]), 1)
    scores = np.where(free > len(y) / 4, squares / np.maximum(free, 1e-9) ** 2, np.inf)
    return vectors @ weights[np.argmin(scores)]
