"""The built-in models: NumPyro functions like any other, with default priors."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import Schema, TableLike
from bayesbandits.data.arms import Arms, ArmsLike
from bayesbandits.data.checks import positive_number
from bayesbandits.data.records import Rows
from bayesbandits.inference.protocol import Inference
from bayesbandits.models.analysis.traced import TracedModel
from bayesbandits.models.base import FIRST_EDITION, Recipe
from bayesbandits.models.model import Model
from bayesbandits.models.recipes import notes_given_settings

type Method = Inference | str | None

# Default prior sds of an intercept and of a slope: on the link scale, or in noise sds for the linear model.
_DEFAULT_SDS = {"logistic": (3.0, 1.0), "poisson": (5.0, 1.0), "linear": (30.0, 3.0)}
# Known noise gives no origin, and cannot grow to cover a prior that is too tight.
_SDS_UNDER_KNOWN_NOISE = (1000.0, 30.0)
# The noise variance's prior has the weight of three rows, and its mean is the variance of the first outcomes.
_NOISE_SHAPE = 1.5
_GAP_SITE, _GAP_PLATE = "effect_if_empty", "empty_column"


@dataclasses.dataclass(frozen=True)
class Regression:
    """The NumPyro function of the linear, logistic and Poisson models."""

    family: str
    schema: Schema
    prior_sd: float | None
    intercept: bool
    shared_slope: bool
    noise_sd: float | None = None
    origin: float = 0.0
    unit: float = 1.0
    # Whether an empty number has an effect of its own even where the example had none.
    gaps: bool = True

    def __call__(
        self, context: TableLike, arm: Array, position: Array, n_arms: int, features: Array | None = None
    ) -> None:
        noise_sd, (wide, narrow) = self._scales()
        score: Array | float = 0.0
        if features is not None:
            # The arms' features explain most of what sets them apart, which is a new arm's warm start.
            with numpyro.plate("arm_feature", len(features)):
                score += numpyro.sample("arm_slope", dist.Normal(0.0, narrow)) @ features
            if self.intercept:
                score += numpyro.sample("baseline", dist.Normal(self.origin, wide))
        if self.intercept:
            centre, sd = (self.origin, wide) if features is None else (0.0, narrow)
            with numpyro.plate("arm", n_arms):
                score += numpyro.sample("intercept", dist.Normal(centre, sd))[position]
        if self.schema.width:
            inputs = self.schema.features(context.raw) if self.schema.columns else context
            score += self._effects("slope", "feature", inputs, narrow, position, n_arms)
        if self.gaps and self.schema.gap_columns:
            score += self._effects(_GAP_SITE, _GAP_PLATE, self.schema.gaps(context.raw), narrow, position, n_arms)
        if self.family == "linear":
            numpyro.sample("y", dist.Normal(score, noise_sd))
        elif self.family == "logistic":
            numpyro.sample("y", dist.Bernoulli(logits=score))
        else:
            numpyro.sample("y", dist.Poisson(jnp.exp(score)))

    @property
    def learns_its_unit(self) -> bool:
        return self.family == "linear" and self.noise_sd is None and self.prior_sd is None

    def _effects(self, site: str, plate: str, inputs: Array, sd: Array | float, position: Array, n_arms: int) -> Array:
        """The inputs times their weights, which each arm has for itself unless slopes are shared."""
        with numpyro.plate(plate, len(inputs)):
            if self.shared_slope:
                return jnp.sum(numpyro.sample(site, dist.Normal(0.0, sd)) * inputs)
            with numpyro.plate("arm", n_arms):
                return jnp.sum(numpyro.sample(site, dist.Normal(0.0, sd))[position] * inputs)

    def _scales(self) -> tuple[Array | float | None, tuple[Array | float, ...]]:
        noise_sd, (wide, narrow) = self.noise_sd, _DEFAULT_SDS[self.family]
        if self.learns_its_unit:
            prior = dist.InverseGamma(_NOISE_SHAPE, (_NOISE_SHAPE - 1) * self.unit**2)
            noise_sd = numpyro.deterministic("noise_sd", jnp.sqrt(numpyro.sample("noise_variance", prior)))
            return noise_sd, (wide * noise_sd, narrow * noise_sd)
        if self.prior_sd is None:
            return noise_sd, (wide, narrow) if noise_sd is None else tuple(
                sd * noise_sd for sd in _SDS_UNDER_KNOWN_NOISE
            )  # type: ignore[return-value]
        if self.family == "linear" and noise_sd is None:
            noise_sd = numpyro.sample("noise_sd", dist.LogNormal(math.log(self.prior_sd), 2.0))
        return noise_sd, (self.prior_sd, self.prior_sd)


class BuiltIn(Model):
    """A model that can be stored as its name and settings. Equal ones share their analysis and their compiles."""

    def __init__(self, fn: Callable[..., None], arms: Arms, schema: Schema, recipe: Recipe, inference: Method) -> None:
        # A method of the user's own is code, which a file does not hold.
        if not isinstance(inference, Inference):
            self.recipe = recipe if inference is None else (recipe[0], recipe[1] | {"inference": inference})
        coords = {"feature": schema.feature_names, "arm_feature": arms.feature_names, _GAP_PLATE: schema.gap_names}
        super().__init__(fn, arms, schema, coords=coords, inference=inference)

    def given(self, belief: Belief) -> Model:
        if not getattr(self.fn, "learns_its_unit", False):
            return self
        return _in_units(self, *belief.origin_and_unit)  # type: ignore[attr-defined]

    def in_edition(self, edition: int) -> Self:
        other = copy.copy(self)
        if isinstance(self.fn, Regression):
            other.fn = dataclasses.replace(self.fn, gaps=edition > FIRST_EDITION)
        return Model.in_edition(other, edition)

    def idle_sites(self, rows: Rows) -> list[str]:
        is_idle = _GAP_SITE in self.sites and not np.isnan(rows.context[:, np.hstack(self.schema.gap_columns)]).any()
        return [_GAP_SITE] * is_idle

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


@functools.lru_cache(maxsize=8)
def _in_units(model: BuiltIn, origin: float, unit: float) -> Model:
    regression = cast(Regression, model.fn)
    return Model(
        dataclasses.replace(regression, origin=origin, unit=unit), model.arms, model.schema, coords=model._coords
    )


@functools.lru_cache(maxsize=64)
def _shared_traced(
    fn: Callable[..., None], schema: Schema, count: int, features: int, payoff: bool, edition: int, inference: Method
) -> TracedModel:
    arms = Arms.of(count, [[0.0] * features] * count if features else None, [1.0] * count if payoff else None)
    anchor = ("baseline" if features else "intercept") if getattr(fn, "learns_its_unit", False) else None
    return TracedModel(fn, schema, arms, anchor, edition, inference)


def _regression(
    family: str,
    arms: ArmsLike,
    context: TableLike,
    arm_features: TableLike,
    payoff: TableLike,
    inference: Method,
    **settings: Any,
) -> Model:
    arms, schema = Arms.of(arms, arm_features, payoff), Schema.of(context)
    for name in ("noise_sd", "prior_sd"):
        if settings.get(name) is not None:
            settings[name] = positive_number(settings[name], name)
    settings |= {name: bool(settings[name]) for name in ("intercept", "shared_slope")}
    if not (settings["intercept"] or schema.width or arms.feature_names):
        raise ValueError("with intercept=False and no context there is nothing to learn; pass a context, or keep it")
    regression = Regression(family, schema, **settings)
    if regression.learns_its_unit and inference is not None:
        raise ValueError(
            "this model takes its priors' scale from the first outcomes, which only its exact method can do; leave "
            "inference out, or give noise_sd or prior_sd"
        )
    return BuiltIn(regression, arms, schema, (family, settings), inference)


@notes_given_settings
def linear(
    arms: ArmsLike,
    context: TableLike = None,
    noise_sd: float | None = None,
    *,
    prior_sd: float | None = None,
    intercept: bool = True,
    shared_slope: bool = False,
    arm_features: TableLike = None,
    payoff: TableLike = None,
    inference: Method = None,
) -> Model:
    """Normal outcomes whose mean is linear in the context, with an intercept and slopes for each arm.

    With no scale given, the noise is learned, and the prior takes its origin and unit from the first outcomes, so
    dollars and cents give the same decisions. Until the outcomes vary, choices are spread evenly.

    Args:
        arms: a count, or a list of names or numbers.
        context: None, the length of a vector, or an example table, whose columns are scaled and encoded.
        noise_sd: the outcome's standard deviation, if it is known.
        prior_sd: the prior standard deviation of every coefficient, around zero.
        intercept: whether each arm has one.
        shared_slope: whether all arms have the same slopes.
        arm_features: a row for each arm. Their slopes are shared, which gives a new arm a warm start.
        payoff: each arm's value per unit of outcome, such as its price.
        inference: as for `bb.Model`.

    Returns:
        A `bb.Model`, which can be stored without its code.

    Example:
        >>> linear(["old", "new"], context={"age": [20, 60], "device": ["phone", "desk"]}).method
        'conjugate normal-inverse-gamma (exact)'
    """
    settings = {"noise_sd": noise_sd, "prior_sd": prior_sd, "intercept": intercept, "shared_slope": shared_slope}
    return _regression("linear", arms, context, arm_features, payoff, inference, **settings)


@notes_given_settings
def logistic(
    arms: ArmsLike,
    context: TableLike = None,
    *,
    prior_sd: float | None = None,
    intercept: bool = True,
    shared_slope: bool = False,
    arm_features: TableLike = None,
    payoff: TableLike = None,
    inference: Method = None,
) -> Model:
    """Outcomes of 0 or 1 whose logit is linear in the context. The arguments are those of `linear`.

    By default an intercept's prior standard deviation is 3 and a slope's is 1.
    """
    settings = {"prior_sd": prior_sd, "intercept": intercept, "shared_slope": shared_slope}
    return _regression("logistic", arms, context, arm_features, payoff, inference, **settings)


@notes_given_settings
def poisson(
    arms: ArmsLike,
    context: TableLike = None,
    *,
    prior_sd: float | None = None,
    intercept: bool = True,
    shared_slope: bool = False,
    arm_features: TableLike = None,
    payoff: TableLike = None,
    inference: Method = None,
) -> Model:
    """Counts whose log rate is linear in the context. The arguments are those of `linear`.

    By default an intercept's prior standard deviation is 5 and a slope's is 1.
    """
    settings = {"prior_sd": prior_sd, "intercept": intercept, "shared_slope": shared_slope}
    return _regression("poisson", arms, context, arm_features, payoff, inference, **settings)


def _success_rates(context: None, arm: Array, position: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Beta(1.0, 1.0))
    numpyro.sample("y", dist.Bernoulli(rate[position]))


@notes_given_settings
def bernoulli(arms: ArmsLike, *, payoff: TableLike = None, inference: Method = None) -> Model:
    """Outcomes of 0 or 1 with no context: a Beta(1, 1) success rate for each arm, times its `payoff` if given."""
    return BuiltIn(_success_rates, Arms.of(arms, None, payoff), Schema(), ("bernoulli", {}), inference)
