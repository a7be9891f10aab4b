"""Whether the model describes the outcomes: their averages, their distribution and their spread."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from bayesbandits.beliefs.protocol import Moments
from bayesbandits.beliefs.structure import Values
from bayesbandits.data.records import Rows
from bayesbandits.diagnostics import outcomes
from bayesbandits.diagnostics.labelled import arm_coordinate
from bayesbandits.diagnostics.rewards import count_parameters, pulled_arms
from bayesbandits.diagnostics.verdict import Finding
from bayesbandits.models.analysis import densities
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model

DRAWS = 200
MIN_ROWS = 8
MAX_ROWS = 20_000
_REPLICATED_ROWS = 2000
_FALSE_ALARMS = 0.001  # the chance that a right model is flagged for bias in any group at all
_MAX_DISPERSION = 1.5
_MAX_DISPERSION_BY_OUTLIERS = 3.0  # looser, since a few outliers give only a rough estimate
_MIN_DISPERSION = 0.5
_MAX_COLUMNS = 100
_CHECKS = ("calibration", "dispersion")

PerRow = Float[np.ndarray, " rows"]


class _Forecasts(NamedTuple):
    """What the posterior predicts for each row."""

    rows: Rows
    mean: PerRow
    variance: PerRow
    # The context's columns, by place, that say which rows were censored, and so depend on the outcome.
    flags: Collection[int] = ()


class _Grouping(NamedTuple):
    group: np.ndarray  # of each row; -1 for none
    descriptions: list[str]
    advice: str


def check_model(model: Model, values: Values, rows: Rows, key: PRNGKeyArray) -> dict[str, Finding]:
    """Posterior predictive checks of a NumPyro model, from draws of its sites.

    Each of several outcomes is checked in the rows where it counts, given the earlier outcomes as they were observed.
    """
    joint, weights, found = model.joint, outcomes.term_weights(model, values, rows), {}
    for at, name in enumerate(model.outcomes):
        own = outcomes.counted_rows(rows._replace(weight=rows.weight * weights[:, at]))
        if at in joint.unscored or at not in joint.informative:
            reason = "The model reads it, and has no distribution for it to check."
        elif at in joint.read_outcomes(joint.stated.likelihood.factors):
            reason = "A factor reads it, so its own distribution is not all that the model says of it."
        elif len(own.arm) < MIN_ROWS:
            reason = f"This needs {MIN_ROWS} rows that have it, and there are {len(own.arm)}."
        else:
            found[name] = _check_outcome(model, at, values, own, jax.random.fold_in(key, at) if at else key)
            continue
        found[name] = dict.fromkeys(_CHECKS, Finding("skipped", reason))
    if len(found) == 1:
        return found[model.outcomes[0]]
    return {check: _gathered({name: each[check] for name, each in found.items()}) for check in _CHECKS}


def _gathered(findings: Mapping[str, Finding]) -> Finding:
    """One check's findings on several outcomes. The worst status stands for all, and the figures run over `outcome`."""
    status = min((found.status for found in findings.values()), key=("warning", "ok", "skipped").index)
    text = " ".join(f"{name}: {found.finding}" for name, found in findings.items())
    advice = " ".join(f"for {name}, {found.advice}" for name, found in findings.items() if found.advice)
    figures = {
        figure: xr.DataArray([each.figures.get(figure, np.nan) for each in findings.values()], {"outcome": [*findings]})
        for found in findings.values()
        for figure in found.figures
    }
    return Finding(status, text, advice, figures)


def _check_outcome(model: Model, at: int, values: Values, rows: Rows, key: PRNGKeyArray) -> dict[str, Finding]:
    is_censored = densities.censoring(model.joint.stated.likelihood.laws[at]) is not None
    if is_censored:  # Every row then needs replicates.
        rows = rows.take(outcomes.spread_positions(len(rows.arm), _REPLICATED_ROWS))
    moments = outcomes.over_rows(outcomes.mean_and_variance, model, values, rows, term=at)
    means, variances = np.moveaxis(moments, -1, 0)
    some = outcomes.spread_positions(len(rows.arm), _REPLICATED_ROWS)
    replicates = outcomes.over_rows(outcomes.replicate, model, values, rows.take(some), key, at).astype(float)
    observed, flags = _completed(model, at, values, rows, replicates) if is_censored else (rows.outcomes[:, at], [])
    rows = rows._replace(outcomes=observed[:, None])
    forecasts, sample = _Forecasts(rows, means.mean(0), variances.mean(0) + means.var(0), flags), rows.take(some)
    if _is_binary(sample.outcome) and _is_binary(replicates):
        return {"calibration": _calibration(model, forecasts, None), "dispersion": _BINARY}
    # The randomised rank of an outcome among its replicates is uniform under the model, for counts too.
    below, tied = np.sum(replicates < sample.outcome, 0), np.sum(replicates == sample.outcome, 0)
    ranks = (below + np.random.default_rng(0).random(len(some)) * (tied + 1)) / (len(replicates) + 1)
    shape = _shape(ranks, sample.weight, in_sample_slack=count_parameters(model) / len(rows.arm))
    dispersion = _dispersion(sample, replicates, means[:, some], variances[:, some])
    return {"calibration": _calibration(model, forecasts, shape), "dispersion": dispersion}


def _completed(model: Model, at: int, values: Values, rows: Rows, replicates: np.ndarray) -> tuple[PerRow, list[int]]:
    """The outcomes with each censored one replaced by a replicate beyond it, and the columns that flag those rows.

    If the model is right, the completed outcomes are distributed as its uncensored replicates are.
    """

    def side_in(contexts: np.ndarray) -> np.ndarray:
        draw = outcomes.first_draw(values)
        return outcomes.over_rows(outcomes.censored_side, model, draw, rows._replace(context=contexts), term=at)[0]

    rng, observed, side = np.random.default_rng(1), rows.outcomes[:, at], side_in(rows.context)
    beyond = ((side > 0) & (replicates > observed)) | ((side < 0) & (replicates <= observed))
    drawn = replicates[np.argmax(beyond * rng.uniform(1, 2, beyond.shape), 0), np.arange(len(observed))]
    shuffled, places = rng.permutation(rows.context), np.arange(model.schema.width)
    flags = [
        column
        for column in places[:_MAX_COLUMNS].tolist()
        if (side_in(np.where(places == column, shuffled, rows.context)) != side).any()
    ]
    return np.where(beyond.any(0), drawn, observed), flags


def check_forecasts(model: BaseModel, rows: Rows, forecasts: Moments) -> Finding:
    """Calibration from the mean and sd that were forecast for each row before it was learned."""
    later = slice(-MAX_ROWS, None)
    rows, (mean, sd) = rows.take(later), (np.asarray(part, float)[later] for part in forecasts)
    shape = None
    if not _is_binary(rows.outcome):
        shape = _shape(special.ndtr((rows.outcome - mean) / sd), rows.weight, in_sample_slack=0)
    return _calibration(model, _Forecasts(rows, mean, sd**2), shape)


_BINARY = Finding("skipped", "A yes-or-no outcome has no spread apart from its mean.")


def _is_binary(outcome: np.ndarray) -> bool:
    return bool(np.all((outcome == 0) | (outcome == 1)))


def _calibration(model: BaseModel, forecasts: _Forecasts, shape: Finding | None) -> Finding:
    """Report a bias in preference to a wrong shape, since a bias also distorts the shape."""
    figures = shape.figures if shape else {}
    bias = _worst_bias(model, forecasts) if np.isfinite(forecasts.mean).all() else None
    if bias:
        return bias._replace(figures=figures)
    rows = forecasts.rows
    seen, predicted = (np.average(part, weights=rows.weight) for part in (rows.outcome, forecasts.mean))
    agreement = f"Outcomes average {_figure(seen)} against {_figure(predicted)} predicted, and no group of rows is off."
    return shape or Finding("ok", agreement)


def _worst_bias(model: BaseModel, forecasts: _Forecasts) -> Finding | None:
    """Test each group's summed residual, against the larger of its predicted and its observed variance."""
    rows, mean, variance, _ = forecasts
    residual, variance = rows.outcome - mean, np.where(np.isfinite(variance), variance, 0)
    groupings = list(_groupings(model, forecasts))
    tests = sum(len(grouping.descriptions) for grouping in groupings)
    highest, worst = -special.ndtri(_FALSE_ALARMS / 2 / tests), None
    for group, descriptions, advice in groupings:
        count, seen, predicted, stated, observed = (
            np.bincount(group + 1, rows.weight * part, len(descriptions) + 1)[1:]
            for part in (np.ones_like(mean), rows.outcome, mean, variance, residual**2)
        )
        gap = np.abs(seen - predicted)
        # With enough rows any bias is significant, so report only one above a fifth of an sd or a tenth of the mean.
        matters = (gap > 0.2 * np.sqrt(observed * count)) | (gap > 0.1 * np.abs(predicted))
        z = matters * gap / np.sqrt(np.maximum(np.maximum(stated, observed), np.finfo(float).tiny))
        if z.max() > highest:
            at, highest = np.argmax(z), z.max()
            finding = (
                f"The model is miscalibrated {descriptions[at]}: outcomes average {_figure(seen[at] / count[at])} "
                f"where it predicts {_figure(predicted[at] / count[at])}."
            )
            worst = Finding("warning", finding, advice)
    return worst


def _groupings(model: BaseModel, forecasts: _Forecasts) -> Iterator[_Grouping]:
    rows = forecasts.rows
    count = len(rows.arm)
    yield _Grouping(
        np.zeros(count, int),
        ["overall"],
        "centre the priors on a typical outcome, let the arms share a baseline, or check the unit.",
    )
    yield _Grouping(
        pulled_arms(model, rows),
        [f"for arm {label!r}" for label in arm_coordinate(model).tolist()],
        "let the model bend more between arms, or centre this arm's prior nearer its outcomes.",
    )
    yield _Grouping(
        np.arange(count) * 4 // count,
        [f"in the {place} quarter of the rows" for place in ("first", "second", "third", "last")],
        "if rewards drift, give the agent a half_life; if the log is sorted, add what it is sorted by as context.",
    )
    yield _quantile_groups(forecasts.mean, "its prediction", "try another link, or a more flexible mean.")
    for index, name in enumerate(model.schema.names[:_MAX_COLUMNS]):
        if index in forecasts.flags:
            continue
        cells, advice = rows.context[:, index], f"give {name!r} a term of its own, or a more flexible one."
        levels = model.schema.columns[index].levels if model.schema.columns else None
        if levels is None:
            yield _quantile_groups(cells, repr(name), advice)
        else:
            descriptions = [f"where {name!r} is {level!r}" for level in levels] + [f"where {name!r} is new"]
            yield _Grouping(cells.astype(int), descriptions, advice)


def _quantile_groups(numbers: PerRow, name: str, advice: str) -> _Grouping:
    known = np.isfinite(numbers)
    tops = np.unique(np.quantile(numbers[known], np.linspace(0.2, 1, 5), method="higher")) if known.any() else [0.0]
    group = np.where(known, np.searchsorted(tops, numbers), -1)
    descriptions = []
    for index, top in enumerate(tops):
        low = np.min(numbers[group == index], initial=top)
        span = _figure(top) if low == top else f"between {_figure(low)} and {_figure(top)}"
        descriptions.append(f"where {name} is {span}")
    return _Grouping(group, descriptions, advice)


def _shape(ranks: PerRow, weight: PerRow, in_sample_slack: float) -> Finding:
    """The Kolmogorov distance of the outcomes' predictive ranks from uniform, beyond chance and a margin of 0.05."""
    order = np.argsort(ranks)
    distance = np.abs(np.cumsum(weight[order]) / weight.sum() - ranks[order]).max()
    coverage = np.average(np.abs(ranks - 0.5) <= 0.45, weights=weight)
    figures, covered = {"coverage": coverage}, f"90% predictive intervals hold {coverage:.0%} of the outcomes"
    if distance <= 0.05 + 1.6 * np.sqrt(np.sum(weight**2)) / weight.sum() + in_sample_slack / 2:
        return Finding("ok", f"{covered}, and no group of rows is off.", "", figures)
    return Finding(
        "warning",
        f"The outcomes' distribution has another shape than the model's: {covered}, and some quantile is off by "
        f"{100 * distance:.0f} points.",
        "plot the posterior predictive in ArviZ, and try an outcome with the skew, tails or zeros that it shows.",
        figures,
    )


def _dispersion(rows: Rows, replicates: np.ndarray, means: np.ndarray, variances: np.ndarray) -> Finding:
    """The mean squared Pearson residual of the outcomes, against that of each draw's replicates."""
    if not (np.isfinite(means).all() and np.isfinite(variances).all() and (variances > 0).all()):
        return Finding("skipped", "The outcome's distribution has no finite, positive variance to compare with.")
    squares = np.stack([(y - means) ** 2 / variances for y in (rows.outcome, replicates)])
    observed, replicated = np.average(squares, -1, rows.weight)
    # Replicates of heavy-tailed outcomes usually fall short of their variance, and rare events may not occur at all.
    ratio = float(np.median(observed) / np.clip(np.median(replicated), 0.5, 1.0))
    figures, varies = {"dispersion": ratio}, f"vary {_figure(ratio)} times as much as the model allows"
    if ratio < _MIN_DISPERSION and np.mean(replicated <= observed) < 0.01:
        advice = "the agent explores longer than it needs to. Lower the noise, or let the model learn it."
        return Finding("warning", f"The outcomes are underdispersed: they {varies}.", advice, figures)
    if ratio <= _MAX_DISPERSION or np.mean(replicated >= observed) >= 0.01:
        return Finding("ok", f"The outcomes' variance is {ratio:.2f} times the model's.", "", figures)
    capped = np.minimum(squares, np.quantile(squares, 0.99, -1, keepdims=True))
    bulk, replicated_bulk = np.median(np.average(capped, -1, rows.weight), -1)
    if bulk > _MAX_DISPERSION * replicated_bulk:
        advice = f"the belief is too sure of itself. Use {_wider(replicates, means, variances)}, or add context."
        return Finding("warning", f"The outcomes are overdispersed: they {varies}.", advice, figures)
    finding = f"The spread fits 99% of the rows, but with the outliers the outcomes {varies}."
    if ratio <= _MAX_DISPERSION_BY_OUTLIERS:
        return Finding("ok", finding, "", figures)
    advice = "look at the most extreme rows. Correct them, explain them with context, or use heavier tails."
    return Finding("warning", finding, advice, figures)


def _wider(replicates: np.ndarray, means: np.ndarray, variances: np.ndarray) -> str:
    """The usual wider alternative to the outcome's distribution, whose family is guessed from its draws."""
    if np.any(replicates % 1):
        return "a larger or learned noise"
    if np.allclose(means, variances):
        return "a negative binomial outcome (dist.NegativeBinomial2)"
    return "a beta-binomial outcome (dist.BetaBinomial)" if np.all(variances < means) else "a wider outcome"


def _figure(number: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{number:,.0f}" if abs(number) >= 999.5 else f"{number:.3g}"
