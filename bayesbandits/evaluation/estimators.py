"""IPS, self-normalised IPS and doubly robust estimates, their intervals, and whether the log supports them."""

import warnings

import numpy as np
import xarray as xr
from scipy.special import stdtrit

from bayesbandits.data import TableLike
from bayesbandits.data.keyed import columns_in_arm_order
from bayesbandits.data.labels import NOWHERE, listed_in
from bayesbandits.data.ledger import is_ledger
from bayesbandits.data.records import Label
from bayesbandits.evaluation.ledger import closed_rows
from bayesbandits.evaluation.logged import Chooser, Logged, logged
from bayesbandits.evaluation.reward_model import cross_fitted

ESTIMATORS = ("ips", "snips", "dr")
_ENOUGH_ROWS = 30
_ENOUGH_EVENTS = 10


class WeakEvidenceWarning(UserWarning):
    """The log cannot support an estimate of the policy's value."""


def evaluate(
    policy: TableLike,
    contexts: TableLike,
    arms: TableLike = None,
    rewards: TableLike = None,
    propensities: TableLike = None,
    *,
    available: TableLike = None,
    labels: TableLike = None,
    predictions: TableLike = None,
    level: float = 0.95,
) -> xr.Dataset:
    """Estimate a policy's mean reward from a log that another policy made.

    With weights w = π(a|x) / propensity, IPS is mean(w r), SNIPS is sum(w r) / sum(w), and the doubly robust
    estimate is mean(Σₐ π(a|x) q(x, a) + w (r − q(x, a))), where q is a cross-fitted reward model.

    Args:
        policy: An agent, which is left as it is, or probabilities shaped (rows, arms), or one row of them for all.
        contexts: Each row's context, or None; or a ledger from `agent.decisions()`, which needs only `rewards`.
        arms: The label of the arm that was played in each row.
        rewards: What each row earned, as one number. With several outcomes, compute it from them.
        propensities: The chance that the logging policy had of playing that arm.
        available: The arms on offer: a list of labels for each row, or a mask shaped (rows, arms).
        labels: The labels of the probabilities' columns. By default a frame's column names, or 0, 1, 2 and so on.
        predictions: Your own q, shaped (rows, arms), which must not have been fitted to these rows.
        level: The intervals' coverage.

    Returns:
        `value`, `lower` and `upper` over `estimator`; `gain`, `gain_lower` and `gain_upper`, the same for the
        difference from `logged`, the log's own mean reward; `ess`, the effective sample size; and `supported`,
        with the `verdict` in words. An answer that is not supported also raises a warning.

    Example:
        >>> result = evaluate([1, 0], None, [0, 1] * 50, [1, 0, 0, 0] * 25, [0.5] * 100)
        >>> float(result["value"].sel(estimator="ips"))
        0.5
    """
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}; pass a coverage between 0 and 1, such as 0.95")
    retired: list[Label] = []
    if is_ledger(contexts) or (arms is None and propensities is None):
        model = policy.model if isinstance(policy, Chooser) else None
        given = {"arm": arms, "propensity": propensities, "available": available}
        contexts, arms, rewards, propensities, available = closed_rows(contexts, rewards, given, model)
        if model is not None and given["available"] is None:
            lookup = model.arms.lookup
            offers = dict.fromkeys(each if isinstance(each, str) else tuple(each) for each in available)
            offered = [
                label for each in offers for label in (listed_in(each, lookup) if isinstance(each, str) else each)
            ]
            retired = [label for label in dict.fromkeys(offered) if lookup.find_spelled(label) == NOWHERE]
    log = logged(policy, contexts, arms, rewards, propensities, available, labels, retired)
    rows, reward = np.arange(len(log.arm)), log.reward
    weight = log.policy[rows, log.arm] / log.propensity
    predicted = _predicted(log, predictions)
    normalised = np.average(reward, weights=weight) if weight.any() else np.nan
    # Each estimate is the mean of its row of terms; for SNIPS they are the ratio's linear expansion.
    terms = np.stack(
        [
            weight * reward,
            normalised + weight * (reward - normalised) / (weight.mean() or 1),
            np.sum(log.policy * predicted, 1) + weight * (reward - predicted[rows, log.arm]),
        ]
    )
    ess = _effective(weight)
    # One reward, however often it is seen, says nothing about the spread.
    freedom = ess - 1 if len(np.unique(reward[weight > 0])) > 1 else 0
    gaps = reward - _usual(reward)
    unseen = gaps.sum() / (np.count_nonzero(gaps) * ess or 1)
    value, gain = (
        _with_missed_rows(_interval(each, freedom, level, unseen), weight, reward) for each in (terms, terms - reward)
    )
    doubts = _doubts(log, weight)
    verdict = _verdict(doubts, value[:, -1], gain[:, -1], reward, level)
    if doubts:
        warnings.warn(verdict, WeakEvidenceWarning, stacklevel=2)
    names = ("value", "lower", "upper", "gain", "gain_lower", "gain_upper")
    return xr.Dataset(
        {name: ("estimator", figures) for name, figures in zip(names, [*value, *gain], strict=True)}
        | {"ess": ess, "logged": reward.mean(), "mean_weight": weight.mean()}
        | {"supported": not doubts, "verdict": verdict},
        {"estimator": list(ESTIMATORS)},
        {"rows": len(rows), "level": level},
    )


def _predicted(log: Logged, predictions: TableLike) -> np.ndarray:
    if predictions is None:
        return cross_fitted(log.features, log.arm, log.reward, log.policy.shape[1])
    predicted = np.asarray(columns_in_arm_order(predictions, log.labels, "predictions"), float)
    if predicted.shape != log.policy.shape or not np.isfinite(predicted).all():
        raise ValueError(f"predictions have shape {predicted.shape}; pass finite numbers shaped {log.policy.shape}")
    return predicted


def _effective(weight: np.ndarray) -> float:
    """The number of equally weighted rows that would be as precise: (Σw)² / Σw²."""
    scaled = weight / (weight.max(initial=0) or 1)
    return float(scaled.sum() ** 2 / (np.sum(scaled**2) or 1))


def _usual(reward: np.ndarray) -> float:
    """The reward that most rows have, if there is one, such as 0 in a log of clicks."""
    return float(np.quantile(reward, 0.5, method="lower"))


def _interval(terms: np.ndarray, freedom: float, level: float, unseen: float = 0.0) -> np.ndarray:
    """The mean along the last axis, and the ends of its interval, stacked.

    Rare rewards and large weights skew the terms, and a sample that misses them understates mean and variance
    together. With κ = m₃ / (n m₂), the centre moves by the Cornish-Fisher term κ (2t² + 1) / 6, and the half-width
    √(t² s² + (t² κ / 2)²) is that of a score interval. `unseen` is what one more rare reward would add to the mean:
    even a log without any leaves room for three, so that side is widened.
    """
    mean, count = terms.mean(-1), terms.shape[-1]
    if freedom < 1:
        return np.stack([mean, np.full_like(mean, -np.inf), np.full_like(mean, np.inf)])
    second, third = (np.mean((terms - mean[..., None]) ** power, -1) for power in (2, 3))
    t, skew = stdtrit(freedom, (1 + level) / 2), third / np.where(second > 0, second, 1) / count
    centre, half = mean + skew * (2 * t**2 + 1) / 6, np.sqrt(t**2 * second / (count - 1) + (t**2 * skew / 2) ** 2)
    room, plain = -np.log(1 - level) * unseen, t * np.sqrt(second / (count - 1))
    lower, upper = centre - np.hypot(half, min(room, 0)), centre + np.hypot(half, max(room, 0))
    # Where one heavy row is most of the spread, the sign of the skew is that row's luck, so that end is not drawn in.
    heaviest = np.max((terms - mean[..., None]) ** 2, -1) / np.where(second > 0, second, 1) / count
    trusted = np.clip(1 - 4 * heaviest, 0, 1)
    lower = trusted * lower + (1 - trusted) * np.minimum(lower, mean - plain)
    return np.stack([mean, lower, trusted * upper + (1 - trusted) * np.maximum(upper, mean + plain)])


def _with_missed_rows(interval: np.ndarray, weight: np.ndarray, reward: np.ndarray) -> np.ndarray:
    """The estimators' intervals, widened if the weights fall short of their mean of 1.

    The shortfall lies in heavy rows that did not come up, as when the logging policy has all but dropped an arm. Their
    mean reward is taken to be known within half an sd of the rewards. IPS has also counted them as earning nothing.
    """
    missed, (mean, lower, upper) = max(1 - weight.mean(), 0), interval
    lost = missed * np.average(reward, weights=weight if weight.any() else None) * (np.array(ESTIMATORS) == "ips")
    below, above = (np.hypot(side, missed * reward.std() / 2) for side in (mean - lower, upper - mean))
    return np.stack([mean, mean - below + np.minimum(lost, 0), mean + above + np.maximum(lost, 0)])


def _doubts(log: Logged, weight: np.ndarray) -> list[str]:
    """Each reason not to trust the intervals."""
    doubts, ess = [], _effective(weight)
    if log.seen:
        doubts.append("the agent has learned from these rows, which flatters it (evaluate it on later ones)")
    if not weight.any():
        return [*doubts, "the policy would have played none of the logged arms"]
    if ess < _ENOUGH_ROWS:
        doubts.append(f"its {len(weight):,} rows count as only {ess:.1f} for this policy ({_ENOUGH_ROWS} are needed)")
    usual = _usual(log.reward[weight > 0])
    unusual = log.reward != usual
    if not (events := _effective(weight[unusual])) and unusual.any():
        doubts.append(f"none of its {unusual.sum():,} rewards other than {usual:g} came from this policy's choices")
    elif events < _ENOUGH_EVENTS:
        doubts.append(
            f"it has {unusual.sum():,} rewards other than {usual:g}, which count as {events:.1f} for this policy "
            f"({_ENOUGH_EVENTS} are needed)"
        )
    mean, lower, upper = _interval(weight, len(weight) - 1, 0.999)
    if abs(mean - 1) > 0.02 and not lower <= 1 <= upper:
        cause = "the policy plays arms that the log seldom or never tried, or " if mean < 1 else ""
        doubts.append(f"the weights average {mean:.2f} instead of 1, so {cause}the propensities are wrong")
    return doubts


def _verdict(doubts: list[str], value: np.ndarray, gain: np.ndarray, reward: np.ndarray, level: float) -> str:
    if doubts:
        return f"This log cannot support an answer: {'; '.join(doubts)}."
    # Two digits of the interval's width.
    decimals = int(np.clip(1 - np.floor(np.log10(value[2] - value[1] or 1)), 0, 15))
    mean, lower, upper, before = (f"{figure:,.{decimals}f}" for figure in (*value, reward.mean()))
    relation = "more than" if gain[1] > 0 else "less than" if gain[2] < 0 else "and this log cannot tell that from"
    events = np.count_nonzero(reward != _usual(reward))
    basis = f" This rests on only {events} rewards other than {_usual(reward):g} in {len(reward):,} rows."
    return (
        f"The policy earns about {mean} a round ({100 * level:g}% interval {lower} to {upper}), {relation} the logging "
        f"policy's {before} (a difference of {gain[1]:+,.{decimals}f} to {gain[2]:+,.{decimals}f})."
    ) + basis * bool(events < min(100, len(reward) / 10))
