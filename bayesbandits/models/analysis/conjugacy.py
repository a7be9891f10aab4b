"""Proofs that a model is conjugate, from the operations of its function."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesbandits.beliefs.structure import Form, NoisePrior, RatePrior
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.forms import Forms, power_of
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.roles import Roles
from bayesbandits.models.analysis.split import Local, Split, localise

_TRIALS = (dist.BernoulliProbs, dist.BinomialProbs)
# For each prior of a rate: the outcomes that it is conjugate to.
_OUTCOMES = {dist.Beta: _TRIALS, dist.Uniform: _TRIALS, dist.Gamma: (dist.Poisson,), dist.Exponential: (dist.Poisson,)}


def rate_prior(joint: Joint) -> tuple[Local, RatePrior] | None:
    """If each arm's rate of successes or of events has a conjugate prior, and is the only unknown: that prior.

    It comes with the program whose one parameter is the rate.
    """
    name, *others = joint.latent
    kind, outcome = type(densities.core(joint.stated.priors[name])), type(densities.core(joint.stated.outcome))
    shape = joint.sites[name].shape
    if others or joint.compound or joint.stated.factors or np.prod(shape) != joint.n_arms:
        return None
    if outcome not in _OUTCOMES.get(kind, ()):
        return None
    local = localise(joint, set(), lambda values: values)
    rate, stated = local.program.inputs[2], densities.core(local.program.outputs[0].laws[0])
    forms, law = Forms(local.program, rate), densities.core(joint.prior(name, {}))
    if local.roles.sizes != (0, 0, 1) or forms[local.program.outputs[1]] > Form.AFFINE:
        return None
    is_plain = (
        power_of(local.program, stated.rate, rate) == 1 if outcome is dist.Poisson else forms[stated.probs] == Form.COPY
    )
    if not is_plain or (kind is dist.Uniform and not (np.all(law.low == 0) and np.all(law.high == 1))):
        return None
    if outcome is dist.Poisson:
        pair = getattr(law, "concentration", 1.0), law.rate
    else:
        pair = getattr(law, "concentration1", 1.0), getattr(law, "concentration0", 1.0)
    shapes = np.stack([np.broadcast_to(np.asarray(part, float), shape).ravel() for part in pair], 1)
    return local, RatePrior(
        shapes, outcome is dist.Poisson, outcome is dist.BernoulliProbs and joint.stated.weight is None
    )


def noise_prior(joint: Joint, roles: Roles, split: Split, anchor: str | None) -> NoisePrior | None:
    """The noise's prior, if the one hyperparameter is a variance or a precision that scales all the rest."""
    (name,) = roles.hyper
    kind, base = type(joint.stated.priors[name]), joint.variables[name]
    if kind not in (dist.InverseGamma, dist.Gamma) or joint.sites[name].shape or joint.stated.factors:
        return None
    power = 1 if kind is dist.InverseGamma else -1
    others = [law for other, law in joint.stated.priors.items() if other != name]
    for law in map(densities.core, [*others, joint.stated.outcome]):
        if (
            type(law) is not dist.Normal
            or name in joint.parents(law.loc)
            or power_of(joint.program, law.scale, base) != power / 2
        ):
            return None
    if name in joint.parents(joint.stated.reward) or split.forms[split.reward_atom] > Form.AFFINE:
        return None
    law, anchored = joint.prior(name, {}), None
    if anchor is not None:
        marks = roles.pack(
            {site: jnp.full(shape.shape, site == anchor, float) for site, shape in joint.free_shapes.items()}
        )[1]
        anchored = tuple(marks.own[0].tolist()), tuple(marks.shared.tolist())
    return NoisePrior(float(law.concentration), float(law.rate), power, anchored)
