"""The NumPyro function of the built-in regressions whose arms are pooled."""

import dataclasses

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.data import Schema, TableLike
from bayesbandits.inference.pooled import Pooled
from bayesbandits.inference.pooled_linear import FIRST_NOISE, NOISE_ROWS, PooledLinear
from bayesbandits.models.regression import GAP_PLATE, GAP_SITE, sample_outcome

# The prior sd of the baseline and of a common slope, and the upper bound of the arms' spread around each: on the link
# scale, or in half the range of the outcomes. With unbounded spreads, nearly separable rows drive them ever wider.
# Behind a log link, a wider bound would give an untried arm a mean many times that of all the others.
_SCALES = {"logistic": (3.0, 1.0, 3.0, 2.0), "poisson": (5.0, 1.0, 1.5, 0.5), "linear": (10.0, 1.0, 2.0, 1.0)}


@dataclasses.dataclass(frozen=True)
class PooledRegression:
    """Each arm has a common baseline and common slopes, plus offsets of its own whose spreads are learned."""

    family: str
    schema: Schema
    intercept: bool
    shared_slope: bool
    noise_sd: float | None = None
    # What a linear model has taken from its outcomes.
    origin: float = 0.0
    unit: float = 1.0
    pooled_noise_sd: float = FIRST_NOISE

    def __call__(
        self, context: TableLike, arm: Array, position: Array, n_arms: int, features: Array | None = None
    ) -> None:
        wide, narrow, widest_intercepts, widest_slopes = (self.unit * scale for scale in _SCALES[self.family])
        score: Array | float = 0.0
        if self.intercept:
            spread = numpyro.sample("intercept_spread", dist.Uniform(0.0, widest_intercepts))
            baseline = numpyro.sample("baseline", dist.Normal(self.origin, wide))
            with numpyro.plate("arm", n_arms):
                offset = numpyro.sample("_intercept", dist.Normal(0.0, spread))
                numpyro.deterministic("intercept", baseline + offset)
            score += baseline + offset[position]
        if features is not None:
            with numpyro.plate("arm_feature", len(features)):
                score += numpyro.sample("arm_slope", dist.Normal(0.0, narrow)) @ features
        if self.schema.width:
            spread = None if self.shared_slope else numpyro.sample("slope_spread", dist.Uniform(0.0, widest_slopes))
            inputs = self.schema.features(context.raw) if self.schema.columns else context
            score += self._effects("slope", "feature", inputs, narrow, spread, position, n_arms)
            if self.schema.gap_columns:
                score += self._effects(
                    GAP_SITE, GAP_PLATE, self.schema.gaps(context.raw), narrow, spread, position, n_arms
                )
        sample_outcome(self.family, score, self._noise_sd(position, n_arms))

    @property
    def method(self) -> Pooled:
        """The inference that suits it."""
        return PooledLinear(self.noise_sd) if self.family == "linear" else Pooled()

    @property
    def learns_its_unit(self) -> bool:
        return self.family == "linear"

    def _effects(
        self, site: str, plate: str, inputs: Array, sd: float, spread: Array | None, position: Array, n_arms: int
    ) -> Array:
        """The inputs times their weights. A site whose name starts with an underscore is not shown."""
        # Beside an intercept, only the differences between a column's levels are identified.
        centred = self.schema.centred if self.intercept and plate == "feature" else lambda values: values
        with numpyro.plate(plate, len(inputs)):
            weights = common = numpyro.sample(f"_common_{site}", dist.Normal(0.0, sd))
            numpyro.deterministic(site if spread is None else f"common_{site}", centred(common))
            if spread is not None:
                with numpyro.plate("arm", n_arms):
                    offset = numpyro.sample(f"_{site}", dist.Normal(0.0, spread))
                    numpyro.deterministic(site, centred(common + offset))
                weights += offset[position]
        return jnp.sum(weights * centred(inputs))

    def _noise_sd(self, position: Array, n_arms: int) -> Array | float | None:
        if self.family != "linear" or self.noise_sd is not None:
            return self.noise_sd
        prior = dist.InverseGamma(1 + NOISE_ROWS / 2, NOISE_ROWS / 2 * self.pooled_noise_sd**2)
        with numpyro.plate("arm", n_arms):
            variance = numpyro.sample("_noise_variance", prior)
            numpyro.deterministic("noise_sd", jnp.sqrt(variance))
        return jnp.sqrt(variance[position])
