"""The NumPyro function of the built-in regressions whose arms are independent."""

import dataclasses
import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.data import Schema, TableLike

# Default prior sds of an intercept and of a slope: on the link scale, or in noise sds for the linear model.
_DEFAULT_SDS = {"logistic": (3.0, 1.0), "poisson": (5.0, 1.0), "linear": (30.0, 3.0)}
# Known noise gives no origin, and cannot grow to cover a prior that is too tight.
_SDS_UNDER_KNOWN_NOISE = (1000.0, 30.0)
# The noise variance's prior has the weight of three rows, and its mean is the variance of the first outcomes.
_NOISE_SHAPE = 1.5
GAP_SITE, GAP_PLATE = "effect_if_empty", "empty_column"


@dataclasses.dataclass(frozen=True)
class Regression:
    """Each arm has an intercept and slopes of its own, with fixed priors."""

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
            score += self._effects(GAP_SITE, GAP_PLATE, self.schema.gaps(context.raw), narrow, position, n_arms)
        sample_outcome(self.family, score, noise_sd)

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


def sample_outcome(family: str, score: Array | float, noise_sd: Array | float | None) -> None:
    """State the outcome of a linear, logistic or Poisson model."""
    if family == "linear":
        numpyro.sample("y", dist.Normal(score, noise_sd))
    elif family == "logistic":
        numpyro.sample("y", dist.Bernoulli(logits=score))
    else:
        numpyro.sample("y", dist.Poisson(jnp.exp(score)))
