"""NumPyro's distributions as inference needs them: unwrapped, smooth, scalar, and with their range of outcomes."""

import copy
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree
from numpyro.distributions import constraints

# A flat prior is replaced by a normal with these sds on the unconstrained scale, so that the prior belief is proper.
FLAT_SD = 1e6
FLAT_CONSTRAINED_SD = 3.0

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent)
_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)
_CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
_OF_TRIALS = (dist.BinomialProbs, dist.BinomialLogits, dist.BetaBinomial)


def core(law: dist.Distribution) -> dist.Distribution:
    """The distribution inside `expand`, `to_event` and `Scalar`."""
    inner = law.base_dist if isinstance(law, _WRAPPERS) else vars(law).get("inner")
    return law if inner is None else core(inner)


def is_flat(law: dist.Distribution) -> bool:
    """Whether this is an improper flat prior, as `ImproperUniform` or `.mask(False)` states it."""
    law = core(law)
    return isinstance(law, dist.ImproperUniform) or (isinstance(law, dist.MaskedDistribution) and law._mask is False)


def flat_sd(law: dist.Distribution) -> float:
    """The sd of the normal on the unconstrained scale that makes a flat prior proper."""
    return FLAT_SD if is_unbounded(law) else FLAT_CONSTRAINED_SD


def scalar_support(law: dist.Distribution) -> constraints.Constraint:
    """The constraint on each entry."""
    support = law.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_unbounded(law: dist.Distribution) -> bool:
    """Whether any real numbers are possible."""
    return isinstance(scalar_support(law), type(constraints.real))


def censoring(law: dist.Distribution) -> dist.Distribution | None:
    """The left- or right-censored distribution that this is, if it is one."""
    return inner if isinstance(inner := core(law), _CENSORED) else None


def uncensored(law: dist.Distribution) -> dist.Distribution:
    """An outcome's distribution before any censoring, which is also what NumPyro draws from."""
    censored = censoring(law)
    if censored is None:
        return law
    return Scalar(censored.base_dist) if censored.base_dist.shape() else censored.base_dist


def log_density(law: dist.Distribution, value: Array) -> Array:
    """The log density, summed, with all of its constants."""
    return jnp.sum(law.log_prob(value))


def smooth_log_density(law: dist.Distribution, value: Array) -> Array:
    """The log density, summed, in a form whose derivatives Newton's method can use."""
    inner = core(law)
    if isinstance(inner, dist.Laplace):
        # The Laplace density has no curvature for Newton's method to use. SoftLaplace is smooth, with the same tails.
        return jnp.sum(dist.SoftLaplace(inner.loc, inner.scale, validate_args=False).log_prob(value))
    if isinstance(inner, dist.BernoulliLogits | dist.BinomialLogits):
        return binomial_logit(inner.logits, getattr(inner, "total_count", 1), value)
    return log_density(law, value)


def binomial_logit(logit: Array, trials: Array | int, successes: Array) -> Array:
    """The log likelihood of a logit. NumPyro's own has the wrong gradient at a logit of exactly zero."""
    return jnp.sum(successes * logit - trials * _softplus(jnp.asarray(logit, float)))


# Its slope is one exponential this way. JAX's own needs the value too, and so a logarithm.
_softplus = jax.custom_jvp(jax.nn.softplus)
_softplus.defjvps(lambda tangent, _, logit: tangent * jax.nn.sigmoid(logit))


def typical_value(law: dist.Distribution) -> Array:
    """A central point of a prior, on the unconstrained scale."""
    inverse = dist.biject_to(law.support).inv
    zero = jnp.zeros(inverse.forward_shape(law.shape()))
    try:
        centre = core(law).loc if is_unbounded(law) and hasattr(core(law), "loc") else law.mean
    except NotImplementedError:
        return zero
    unconstrained = inverse(jnp.broadcast_to(jnp.asarray(centre, float), law.shape()))
    return jnp.where(jnp.isfinite(unconstrained), unconstrained, zero)


class Range(NamedTuple):
    """The possible outcomes: whole numbers from `lower` to `upper`, or any number between them.

    The fields are plain numbers, arrays with an entry for each row, or the atoms of a traced program.
    """

    lower: PyTree
    upper: PyTree
    whole: bool
    # Whether a continuous outcome may equal each bound.
    has_lower: PyTree = False
    has_upper: PyTree = False

    @classmethod
    def of(cls, law: dist.Distribution) -> Range:
        support = scalar_support(law)
        if isinstance(support, type(constraints.boolean)):
            return cls(0, 1, True)
        return cls(
            getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf), support.is_discrete
        )

    def plain(self) -> Range:
        """This range, whose fields hold one number each, as Python numbers."""
        return Range(*(np.asarray(part).item() for part in self))

    def inside(self) -> Array:
        """A possible outcome, away from the bounds unless it is a whole number."""
        lower, upper = (jnp.asarray(bound, float).reshape(()) for bound in self[:2])
        if self.whole:
            return jnp.clip(1.0, lower, upper)
        margin = jnp.minimum((upper - lower) / 2, 1)
        return jnp.clip(1.0, lower + margin, upper - margin)

    def holds[T: (float, np.ndarray)](self, outcome: T) -> T:
        """Whether the outcome is possible, or for an array, whether each one is."""
        if self.whole:
            return (self.lower <= outcome) & (outcome <= self.upper) & (outcome < 2**53) & (outcome % 1 == 0)
        above = (self.lower < outcome) | (self.has_lower & (self.lower == outcome))
        below = (outcome < self.upper) | (self.has_upper & (outcome == self.upper))
        return above & below & (abs(outcome) < 1e100)

    def __str__(self) -> str:
        lower, upper = self.lower, self.upper
        if self.whole:
            bounds = f"from {lower:g} to {upper:g}" if upper < math.inf else f"of {lower:g} or more"
            return "0 or 1" if (lower, upper) == (0, 1) else f"a whole number {bounds}"
        above = f" of {lower:g} or more" if self.has_lower else f" above {lower:g}"
        below = f" of {upper:g} or less" if self.has_upper else f" below {upper:g}"
        bounds = " and".join([above] * (lower > -math.inf) + [below] * (upper < math.inf))
        return f"a finite number{bounds or ', below 1e100 in size'}"


def as_scalar(law: dist.Distribution) -> dist.Distribution:
    """An outcome's distribution as one over a single float, which is how outcomes are stored."""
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
    def support(self) -> constraints.Constraint:
        return scalar_support(self.inner)

    @property
    def mean(self) -> Array:
        return self._moment(0.0, 1) if self._is_categorical else jnp.reshape(self.inner.mean, ())

    @property
    def variance(self) -> Array:
        return self._moment(self.mean, 2) if self._is_categorical else jnp.reshape(self.inner.variance, ())

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.reshape(self.inner.sample(key, sample_shape), sample_shape)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        value = jnp.asarray(value, int if self._is_categorical else float)
        return jnp.reshape(self.inner.log_prob(value.reshape(value.shape + self.inner.shape())), value.shape)

    @property
    def _is_categorical(self) -> bool:
        return isinstance(self.inner, _CATEGORICAL)

    def _moment(self, about: Array | float, power: int) -> Array:
        chances = core(self.inner).probs.ravel()
        return jnp.sum(chances * (jnp.arange(chances.size) - about) ** power)
