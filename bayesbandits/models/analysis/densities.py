"""What the beliefs need to know about NumPyro's distributions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.distributions import constraints

# A flat prior is given these standard deviations, on the unconstrained scale, so that there is a first belief.
FLAT_SD = 1e6
FLAT_CONSTRAINED_SD = 3.0

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent)


def core(law: dist.Distribution) -> Any:
    """The distribution inside `expand`, `to_event` and `outcome.Scalar`."""
    inner = law.base_dist if isinstance(law, _WRAPPERS) else vars(law).get("inner")
    return law if inner is None else core(inner)


def is_flat(law: dist.Distribution) -> bool:
    """Whether this is an improper flat prior, as `ImproperUniform` or `.mask(False)` states it."""
    law = core(law)
    return isinstance(law, dist.ImproperUniform) or (isinstance(law, dist.MaskedDistribution) and law._mask is False)


def scalar_support(law: dist.Distribution) -> Any:
    """The constraint on each entry."""
    support = law.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_unbounded(law: dist.Distribution) -> bool:
    """Whether any real numbers are possible."""
    return isinstance(scalar_support(law), type(constraints.real))


def smooth_log_density(law: dist.Distribution, value: Array) -> Array:
    """The log density, summed, in a form whose derivatives Newton's method can use."""
    inner = core(law)
    if isinstance(inner, dist.Laplace):
        # Its kink has no curvature to give. This twin has the same tails.
        return jnp.sum(dist.SoftLaplace(inner.loc, inner.scale, validate_args=False).log_prob(value))
    if isinstance(inner, dist.BernoulliLogits | dist.BinomialLogits):
        return binomial_logit(inner.logits, getattr(inner, "total_count", 1), value)
    return jnp.sum(law.log_prob(value))


def binomial_logit(logit: Array, trials: Array | int, successes: Array) -> Array:
    """The log likelihood of a logit. NumPyro's own has the wrong gradient at a logit of exactly zero."""
    return jnp.sum(successes * logit - trials * jax.nn.softplus(logit))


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
    """The possible outcomes: whole numbers from `lower` to `upper`, or any number between them."""

    lower: Any
    upper: Any
    whole: bool
    # Whether a continuous outcome may equal each bound.
    has_lower: Any = False
    has_upper: Any = False

    @classmethod
    def of(cls, law: dist.Distribution) -> Range:
        support = scalar_support(law)
        if isinstance(support, type(constraints.boolean)):
            return cls(0, 1, True)
        return cls(
            getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf), support.is_discrete
        )

    def holds(self, outcome: Any) -> Any:
        """For a number or an array."""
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
