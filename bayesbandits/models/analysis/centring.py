"""A hierarchy's other form: non-centred if it was written centred, and the reverse.

Samplers mix well in the non-centred form where groups have few rows, and in the centred form where they have many
(Papaspiliopoulos, Roberts and Sköld, 2007). Any one-to-one map would be correct, so these need only be roughly right.
"""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.distributions.transforms import AffineTransform, LowerCholeskyAffine, Transform

from bayesbandits.beliefs.structure import Values
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.joint import Joint

_LOCATION_AND_SCALE = (dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
_KNOWN = (*_LOCATION_AND_SCALE, dist.MultivariateNormal, dist.Beta, dist.Gamma, dist.HalfNormal, dist.HalfCauchy)


def centred_sites(joint: Joint) -> list[str]:
    """The sites whose prior is set by other sites, and can be standardised."""
    return [
        name for name, law in joint.stated.priors.items() if type(densities.core(law)) in _KNOWN and joint.parents(law)
    ]


def standardised(joint: Joint, free: Values) -> Values:
    """The non-centred form of unconstrained values."""
    values = joint.constrain(free)
    return free | {name: _from_standard(joint.prior(name, values)).inv(free[name]) for name in centred_sites(joint)}


def restored(joint: Joint, standard: Values) -> tuple[Values, Array]:
    """The inverse of `standardised`, and its log Jacobian."""
    free, values, log_jacobian, centred = dict(standard), {}, jnp.zeros(()), centred_sites(joint)  # type: ignore[var-annotated]
    for name in joint.latent:
        law = joint.prior(name, values)
        if name in centred:
            transform = _from_standard(law)
            free[name] = transform(standard[name])
            log_jacobian += jnp.sum(transform.log_abs_det_jacobian(standard[name], free[name]))
        values[name] = dist.biject_to(law.support)(free[name])
    return free, log_jacobian


def _from_standard(law: dist.Distribution) -> Transform:
    """From about zero mean and unit variance to a prior, on the unconstrained scale."""
    match law := densities.core(law):
        case dist.MultivariateNormal() if law.scale_tril.ndim == 2:
            return LowerCholeskyAffine(law.loc, law.scale_tril)
        case dist.MultivariateNormal():
            return AffineTransform(law.loc, 1.0)
        case dist.Beta(concentration1=a, concentration0=b):
            return AffineTransform(jnp.log(a / b), jnp.sqrt(1 / a + 1 / b))
        case dist.Gamma(concentration=a, rate=b):
            return AffineTransform(jnp.log(a / b), jax.lax.rsqrt(jnp.asarray(a, float)))
        case dist.HalfNormal() | dist.HalfCauchy():
            return AffineTransform(jnp.log(law.scale), 1.0)
    return AffineTransform(law.loc, law.scale)
