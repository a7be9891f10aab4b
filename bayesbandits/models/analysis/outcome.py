"""An outcome's distribution as one over a single float, which is how outcomes are held."""

import copy
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.models.analysis import densities

_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)
_OF_TRIALS = (dist.BinomialProbs, dist.BinomialLogits, dist.BetaBinomial)


def as_scalar(law: dist.Distribution) -> dist.Distribution:
    """The distribution itself, unless it is over an array of one number or takes only integers."""
    if isinstance(law, _OF_TRIALS):
        # NumPyro's sampler indexes a table with the number of trials, and a context holds floats.
        law = copy.copy(law)
        law.total_count = jnp.asarray(law.total_count).astype(int)
    return Scalar(law) if law.shape() or isinstance(law, _CATEGORICAL) else law


class Scalar(dist.Distribution):
    """Another distribution, with its shape dropped, and a category read as its number."""

    pytree_data_fields = ("inner",)

    def __init__(self, inner: dist.Distribution) -> None:
        self.inner = inner
        super().__init__(validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return densities.scalar_support(self.inner)

    @property
    def mean(self) -> Array:
        return self._moment(0.0, 1) if self._is_categorical else jnp.reshape(self.inner.mean, ())

    @property
    def variance(self) -> Array:
        return self._moment(self.mean, 2) if self._is_categorical else jnp.reshape(self.inner.variance, ())

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.reshape(self.inner.sample(key, sample_shape), sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        value = jnp.asarray(value, int if self._is_categorical else float)
        return jnp.reshape(self.inner.log_prob(value.reshape(value.shape + self.inner.shape())), value.shape)

    @property
    def _is_categorical(self) -> bool:
        return isinstance(self.inner, _CATEGORICAL)

    def _moment(self, about: Array | float, power: int) -> Array:
        chances = densities.core(self.inner).probs.ravel()
        return jnp.sum(chances * (jnp.arange(chances.size) - about) ** power)
