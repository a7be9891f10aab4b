"""The built-in models: NumPyro functions like any other, with default priors."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.beliefs.mixture import MixtureBelief
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import Schema, TableLike
from bayesbandits.data.arms import Arms, ArmsLike
from bayesbandits.data.checks import one_of, positive_number
from bayesbandits.data.records import Rows
from bayesbandits.inference.pooled_linear import PooledLinear
from bayesbandits.inference.protocol import Inference
from bayesbandits.models.analysis.traced import TracedModel
from bayesbandits.models.base import FIRST_EDITION, Recipe
from bayesbandits.models.model import Model
from bayesbandits.models.pooled import PooledRegression
from bayesbandits.models.recipes import notes_given_settings
from bayesbandits.models.regression import GAP_PLATE, GAP_SITE, Regression

type Method = Inference | str | None


class BuiltIn(Model):
    """A model that can be stored as its name and settings. Equal ones share their analysis and their compiles."""

    def __init__(self, fn: Callable[..., None], arms: Arms, schema: Schema, recipe: Recipe, inference: Method) -> None:
        # A method of the user's own is code, which a file does not hold.
        if not isinstance(inference, Inference):
            self.recipe = recipe if inference is None else (recipe[0], recipe[1] | {"inference": inference})
        coords = {"feature": schema.feature_names, "arm_feature": arms.feature_names, GAP_PLATE: schema.gap_names}
        super().__init__(fn, arms, schema, coords=coords, inference=inference)

    def given(self, belief: Belief) -> Model:
        if isinstance(belief.inference, PooledLinear):
            return _in_units(self, *belief.inference.scale(cast(MixtureBelief, belief)))
        if not getattr(self.fn, "learns_its_unit", False):
            return self
        return _in_units(self, *belief.origin_and_unit)  # type: ignore[attr-defined]

    def in_edition(self, edition: int) -> Self:
        other = copy.copy(self)
        if isinstance(self.fn, Regression):
            other.fn = dataclasses.replace(self.fn, gaps=edition > FIRST_EDITION)
        return Model.in_edition(other, edition)

    def hidden_sites(self, rows: Rows | None) -> list[str]:
        hidden, gaps = [name for name in self.sites if name.startswith("_")], self.schema.gap_columns
        if rows is not None and gaps and not np.isnan(rows.context[:, np.hstack(gaps)]).any():
            return hidden + [name for name in self.sites if name.endswith(GAP_SITE)]
        return hidden

    def _new_traced(self) -> TracedModel:
        arms = self.arms
        return _shared_traced(
            self.fn,
            self.schema,
            len(arms),
            arms.table.features.shape[1],
            arms.has_payoff,
            self.edition,
            self._inference,
        )


class _InUnits(Model):
    """A built-in model with the scale of its priors fixed."""

    def _check(self) -> None:
        """It is known to work, and its prior belief is seldom needed."""


@functools.lru_cache(maxsize=8)
def _in_units(model: BuiltIn, *scale: float) -> Model:
    fields = dict(zip(("origin", "unit", "pooled_noise_sd"), scale, strict=False))
    return _InUnits(dataclasses.replace(cast(Any, model.fn), **fields), model.arms, model.schema, coords=model._coords)


@functools.lru_cache(maxsize=64)
def _shared_traced(
    fn: Callable[..., None], schema: Schema, count: int, features: int, payoff: bool, edition: int, inference: Method
) -> TracedModel:
    arms = Arms.of(count, [[0.0] * features] * count if features else None, [1.0] * count if payoff else None)
    anchor = ("baseline" if features else "intercept") if getattr(fn, "learns_its_unit", False) else None
    if isinstance(fn, PooledRegression):
        anchor, inference = anchor and "baseline", inference or fn.method
    return TracedModel(fn, schema, arms, anchor, edition, inference)


def _regression(
    family: str,
    arms: ArmsLike,
    context: TableLike,
    arm_features: TableLike,
    payoff: TableLike,
    inference: Method,
    pooled: bool | None,
    **settings: Any,
) -> Model:
    arms, schema = Arms.of(arms, arm_features, payoff), Schema.of(context)
    for name in ("noise_sd", "prior_sd"):
        if settings.get(name) is not None:
            settings[name] = positive_number(settings[name], name)
    settings |= {name: bool(settings[name]) for name in ("intercept", "shared_slope")}
    if not (settings["intercept"] or schema.width or arms.feature_names):
        raise ValueError("with intercept=False and no context there is nothing to learn; pass a context, or keep it")
    if pooled and settings["prior_sd"] is not None:
        raise ValueError(
            "prior_sd fixes the prior of independent arms, so they cannot be pooled; leave one of them out"
        )
    pooled = settings["prior_sd"] is None if pooled is None else one_of(pooled, "pooled", True, False)
    regression: Regression | PooledRegression = Regression(family, schema, **settings)
    if pooled and (settings["intercept"] or (schema.width and not settings["shared_slope"])):
        regression = PooledRegression(
            family, schema, **{name: settings[name] for name in settings.keys() - {"prior_sd"}}
        )
    if regression.learns_its_unit and inference is not None:
        raise ValueError(
            "this model takes its priors' scale from the outcomes, which only its own method can do; leave "
            "inference out, or give prior_sd, or noise_sd with pooled=False"
        )
    return BuiltIn(regression, arms, schema, (family, settings | {"pooled": bool(pooled)}), inference)


@notes_given_settings
def linear(
    arms: ArmsLike,
    context: TableLike = None,
    noise_sd: float | None = None,
    *,
    pooled: bool | None = None,
    prior_sd: float | None = None,
    intercept: bool = True,
    shared_slope: bool = False,
    arm_features: TableLike = None,
    payoff: TableLike = None,
    inference: Method = None,
) -> Model:
    """Normal outcomes whose mean is linear in the context, with an intercept and slopes for each arm.

    The arms are pooled: they share a baseline and common slopes, and how far they differ from those is learned. So
    is each arm's noise. The priors take their origin and unit from the outcomes, so dollars and cents give the same
    decisions. An arm whose outcomes are all equal is tried for longer, in case it pays a rare prize.

    Args:
        arms: a count, or a list of names or numbers.
        context: None, the length of a vector, or an example table, whose columns are scaled and encoded.
        noise_sd: the outcome's standard deviation, if it is known.
        pooled: False makes the arms independent, with fixed priors and one noise for all.
        prior_sd: the prior standard deviation of every coefficient, around zero. It implies `pooled=False`.
        intercept: whether each arm has one.
        shared_slope: whether all arms have the same slopes.
        arm_features: a row for each arm. Their slopes are shared, which gives a new arm a warm start.
        payoff: each arm's value per unit of outcome, such as its price.
        inference: as for `bb.Model`.

    Returns:
        A `bb.Model`, which can be stored without its code.

    Example:
        >>> linear(["old", "new"], context={"age": [20, 60], "device": ["phone", "desk"]}).method
        'Gaussian with learned spreads, as the arms are pooled'
    """
    settings = {"noise_sd": noise_sd, "prior_sd": prior_sd, "intercept": intercept, "shared_slope": shared_slope}
    return _regression("linear", arms, context, arm_features, payoff, inference, pooled, **settings)


@notes_given_settings
def logistic(
    arms: ArmsLike,
    context: TableLike = None,
    *,
    pooled: bool | None = None,
    prior_sd: float | None = None,
    intercept: bool = True,
    shared_slope: bool = False,
    arm_features: TableLike = None,
    payoff: TableLike = None,
    inference: Method = None,
) -> Model:
    """Outcomes of 0 or 1 whose logit is linear in the context. The arguments are those of `linear`.

    The baseline's prior standard deviation is 3 and a common slope's is 1. The arms' spreads around them are uniform
    up to 3 and 2.
    """
    settings = {"prior_sd": prior_sd, "intercept": intercept, "shared_slope": shared_slope}
    return _regression("logistic", arms, context, arm_features, payoff, inference, pooled, **settings)


@notes_given_settings
def poisson(
    arms: ArmsLike,
    context: TableLike = None,
    *,
    pooled: bool | None = None,
    prior_sd: float | None = None,
    intercept: bool = True,
    shared_slope: bool = False,
    arm_features: TableLike = None,
    payoff: TableLike = None,
    inference: Method = None,
) -> Model:
    """Counts whose log rate is linear in the context. The arguments are those of `linear`.

    The priors are those of `logistic`, but the baseline's sd is 5, and the spreads' bounds are 1.5 and 0.5.
    """
    settings = {"prior_sd": prior_sd, "intercept": intercept, "shared_slope": shared_slope}
    return _regression("poisson", arms, context, arm_features, payoff, inference, pooled, **settings)


def _success_rates(context: None, arm: Array, position: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Beta(1.0, 1.0))
    numpyro.sample("y", dist.Bernoulli(rate[position]))


@notes_given_settings
def bernoulli(arms: ArmsLike, *, payoff: TableLike = None, inference: Method = None) -> Model:
    """Outcomes of 0 or 1 with no context: a Beta(1, 1) success rate for each arm, times its `payoff` if given."""
    return BuiltIn(_success_rates, Arms.of(arms, None, payoff), Schema(), ("bernoulli", {}), inference)
