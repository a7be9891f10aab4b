"""From raw contexts to a network's inputs, on scales that are learned from the contexts themselves."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import ndtr

from bayesbandits.data import Schema

# The rank of a number is interpolated between the quantiles that a standard normal has at these points.
_KNOTS = np.linspace(-2.4, 2.4, 17)
_LIMIT = 3.0
# The rows of a table of scales. The quantiles follow them.
_MEAN, _VARIANCE, _LOW, _HIGH, _TWO_VALUED, _QUANTILES = range(6)

Scales = Float[Array, "statistics numbers"]


def running_moments(mean: Array, variance: Array, value: Array, share: Array) -> tuple[Array, Array]:
    """Welford's update, for a value that holds `share` of all the weight so far."""
    gap = value - mean
    return mean + share * gap, (1 - share) * (variance + share * gap * gap)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns a raw context, followed by its arm's features, into inputs that no column's unit or origin changes.

    `"squashed"` gives a number the input 3 tanh(z / 3), where z is its standard score. `"ranked"` adds its rank,
    mapped to a normal, which sees detail that outliers would flatten. `"plain"` leaves numbers as the schema has
    them. Categories, and numbers that have only ever taken two values, are indicators.
    """

    schema: Schema
    arm_features: int
    scaling: Literal["plain", "squashed", "ranked"]
    # What an empty number does in a column that the example had full: it sets an input of its own, keeps its row
    # from being learned, or counts as the example's mean.
    gaps: Literal["marked", "skipped", "filled"]

    @property
    def _is_number(self) -> np.ndarray:
        numbers = {str(column.name) for column in self.schema.columns if column.levels is None}
        own = [name in numbers or not self.schema.columns for name in self.schema.feature_names]
        return np.array(own + [True] * self.arm_features, bool)

    @property
    def raw_width(self) -> int:
        """The length of a raw context with its arm's features."""
        return self.schema.width + self.arm_features

    @property
    def size(self) -> int:
        """The number of inputs."""
        return len(self._is_number) + int(self._is_number.sum()) * (self.scaling == "ranked") + self.gap_inputs

    @property
    def gap_inputs(self) -> int:
        """How many of the inputs, which come last, mark empty numbers."""
        return len(self.schema.gap_columns) * (self.gaps == "marked")

    def can_learn(self, context: Float[Array, " width"]) -> Array | bool:
        """Whether a row with this context is learned."""
        return ~self.schema.gaps(context).any() if self.gaps == "skipped" and self.schema.gap_columns else True

    def start(self) -> np.ndarray:
        """The scales before any context."""
        scales = np.zeros((_QUANTILES + len(_KNOTS), self._is_number.sum()))
        scales[_TWO_VALUED] = 1
        return scales

    def observe(self, scales: Scales, raw: Float[Array, " raw"], share: Array, first: Array) -> Scales:
        """The scales after one more context, but for the quantiles."""
        value = self._features(raw)[self._is_number]
        low, high = jnp.where(first, value, scales[_LOW]), jnp.where(first, value, scales[_HIGH])
        two_valued = scales[_TWO_VALUED] * ((low == high) | (value == low) | (value == high))
        moments = running_moments(scales[_MEAN], scales[_VARIANCE], value, share)
        running = jnp.stack([*moments, jnp.minimum(low, value), jnp.maximum(high, value), two_valued])
        return jnp.concatenate([running, scales[_QUANTILES:]])

    def with_quantiles(self, scales: Scales, sample: Float[Array, "rows raw"]) -> Scales:
        """The scales with the quantiles of a sample of contexts."""
        ordered = jnp.sort(self._features(sample)[:, self._is_number], axis=0)
        return scales.at[_QUANTILES:].set(ordered[(ndtr(_KNOTS) * len(sample)).astype(int)])

    def inputs(self, scales: Scales, raw: Float[Array, "rows raw"]) -> Float[Array, "rows inputs"]:
        """The network's inputs, in float32."""
        scaled = self._scaled(scales, self._features(raw))
        return jnp.hstack([scaled, self.schema.gaps(raw).astype(jnp.float32)]) if self.gap_inputs else scaled

    def _scaled(self, scales: Scales, features: Float[Array, "rows features"]) -> Float[Array, "rows inputs"]:
        if self.scaling == "plain":
            return features.astype(jnp.float32)
        if self.scaling == "squashed":
            squashed = _squashed(scales, features[:, self._is_number])
            return features.astype(jnp.float32).at[:, self._is_number].set(squashed)
        numbers, indicators = features[:, self._is_number], features[:, ~self._is_number]
        return jnp.hstack([_squashed(scales, numbers), _ranked(scales, numbers), indicators.astype(jnp.float32)])

    def _features(self, raw: Float[Array, "... raw"]) -> Float[Array, "... features"]:
        if not self.schema.columns:
            return raw
        return jnp.concatenate([self.schema.features(raw[..., : self.schema.width]), raw[..., self.schema.width :]], -1)


def _squashed(scales: Scales, numbers: Float[Array, "rows numbers"]) -> Float[Array, "rows numbers"]:
    two_valued = scales[_TWO_VALUED] > 0
    origin = jnp.where(two_valued, scales[_LOW], scales[_MEAN])
    unit = jnp.where(two_valued, scales[_HIGH] - scales[_LOW], jnp.sqrt(scales[_VARIANCE]))
    score = ((numbers - origin) * jnp.where(unit > 0, 1 / unit, 0)).astype(jnp.float32)
    return _LIMIT * jnp.tanh(score / _LIMIT)


def _ranked(scales: Scales, numbers: Float[Array, "rows numbers"]) -> Float[Array, "rows numbers"]:
    below, above = scales[_QUANTILES:-1], scales[_QUANTILES + 1 :]
    # A tie between quantiles is a step, and a number on it is half way up.
    slope = jnp.where(above > below, 1 / (above - below), 1e150)
    passed = sum(
        jnp.clip((numbers - middle) * rise, -0.5, 0.5) for middle, rise in zip((below + above) / 2, slope, strict=True)
    )
    return (passed * (_KNOTS[1] - _KNOTS[0]) * (1 - scales[_TWO_VALUED])).astype(jnp.float32)
