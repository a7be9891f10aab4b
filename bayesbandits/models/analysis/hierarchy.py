"""A pooled built-in model's priors, read off its function."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesbandits.beliefs.gaussian import Params
from bayesbandits.beliefs.structure import Hierarchy
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.roles import Roles


def scale_sites(joint: Joint) -> set[str]:
    """The spreads, which are uniform, and any noise. Every other site is normal around zero or the origin."""
    return {name for name, law in joint.stated.priors.items() if type(densities.core(law)) is not dist.Normal}


def hierarchy_of(joint: Joint, roles: Roles, anchor: str | None, noise_sd: float | None) -> Hierarchy:
    """`anchor` names the site whose prior mean is the origin."""
    with jax.ensure_compile_time_eval():
        ones = {name: jnp.ones(shape.shape) for name, shape in joint.free_shapes.items()}
        laws = {name: densities.core(joint.prior(name, ones)) for name in joint.latent}
        names = tuple(name for name in roles.hyper if isinstance(laws[name], dist.Uniform))

        def packed(values: dict[str, object]) -> Params:
            free = {name: one * np.asarray(values.get(name, 0), float) for name, one in ones.items()}
            return jax.tree.map(np.asarray, roles.pack(free)[1])

        parents = {name: joint.parents(joint.stated.priors[name]) for name in laws.keys() - roles.hyper}
        group = packed({name: names.index(min(found)) if found else -1 for name, found in parents.items()})
        return Hierarchy(
            names=names,
            bounds=np.array([float(laws[name].high) for name in names]),
            group=jax.tree.map(lambda part: part.astype(int), group),
            sd=packed({name: laws[name].scale for name in parents}),
            anchored=packed({anchor: 1} if anchor else {}),
            learns_noise=len(names) < len(roles.hyper),
            noise_sd=noise_sd,
        )
