"""Which sites are hyperparameters, which are shared, and which belong to an arm, and how they pack into vectors."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.beliefs.gaussian import Params
from bayesbandits.beliefs.structure import FEW_HYPERS, Form, Hyper, Values
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.forms import Forms
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.program import Atom, variables

_SPREADS = ("scale", "concentration", "df")


@dataclasses.dataclass(frozen=True)
class Roles:
    """The sites in each role, with their unconstrained shapes; an arm's own sites also have their arm axis."""

    hyper: dict[str, tuple[int, ...]]
    shared: dict[str, tuple[int, ...]]
    own: dict[str, tuple[tuple[int, ...], int]]
    n_arms: int

    @classmethod
    def of(cls, joint: Joint, hypers: set[str], by_arm: bool) -> Roles:
        shapes = {name: joint.free_shapes[name].shape for name in joint.latent}
        axes = {name: joint.arm_axis(name) for name in shapes if by_arm and name not in hypers}
        own = {name: (shapes[name], axis) for name, axis in axes.items() if axis is not None}
        shared = {name: shape for name, shape in shapes.items() if name not in hypers and name not in own}
        return cls({name: shape for name, shape in shapes.items() if name in hypers}, shared, own, joint.n_arms)

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of hyperparameters, of shared parameters, and of each arm's own."""
        hypers, shared = (sum(map(math.prod, part.values())) for part in (self.hyper, self.shared))
        return hypers, shared, sum(map(math.prod, self._one_arm.values()))

    @property
    def shared_names(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """The site and the entry behind each shared parameter."""
        return tuple((name, index) for name, shape in self.shared.items() for index in np.ndindex(shape))

    def split(self, hyper: Hyper, shared: Array, own: Array) -> tuple[Values, Values]:
        """The values of the sites outside the arms' plate, and one arm's entries of the others."""
        return _split(hyper, self.hyper) | _split(shared, self.shared), _split(own, self._one_arm)

    def unpack(self, hyper: Hyper, params: Params) -> Values:
        """Every site's unconstrained value."""
        own = jax.vmap(lambda row: _split(row, self._one_arm))(params.own)
        own = {name: jnp.moveaxis(own[name].squeeze(axis + 1), 0, axis) for name, (_, axis) in self.own.items()}
        return _split(hyper, self.hyper) | _split(params.shared, self.shared) | own

    def pack(self, free: Values) -> tuple[Hyper, Params]:
        """The inverse of `unpack`."""
        hyper, shared = (
            jnp.concatenate([jnp.zeros(0), *(jnp.ravel(free[name]) for name in part)])
            for part in (self.hyper, self.shared)
        )
        own = [jnp.moveaxis(free[name], axis, 0).reshape(self.n_arms, -1) for name, (_, axis) in self.own.items()]
        return hyper, Params(shared, jnp.hstack([jnp.zeros((self.n_arms, 0)), *own]))

    @property
    def _one_arm(self) -> dict[str, tuple[int, ...]]:
        return {name: (*shape[:axis], 1, *shape[axis + 1 :]) for name, (shape, axis) in self.own.items()}


def _split(vector: Array, shapes: dict[str, tuple[int, ...]]) -> Values:
    values, start = {}, 0
    for name, shape in shapes.items():
        values[name] = jax.lax.slice_in_dim(vector, start, start + math.prod(shape)).reshape(shape)
        start += math.prod(shape)
    return values


def find_hypers(joint: Joint, any_number: bool) -> tuple[set[str], bool]:
    """The hyperparameters, and whether any of them multiplies other sites.

    These are the scales, which a joint mode with the other parameters would shrink towards zero. With `any_number`,
    the spreads of effects are taken however many there are, and then the noise too.
    """
    spreads, multipliers, noise = _spreads_of_priors(joint), _multipliers(joint, any_number), _spreads_of_outcome(joint)
    common = {name for name in joint.latent if joint.arm_axis(name) is None}
    # One that a play reads directly is more than a spread, and each row should move it.
    unlimited = (spreads - joint.parents([joint.stated.likelihood, joint.stated.reward])) | (multipliers & common)
    found: set[str] = set()
    for group in (spreads, multipliers, noise):
        for name in sorted(group, key=lambda name: (joint.free_shapes[name].size, name)):
            size, held = joint.free_shapes[name].size, sum(joint.free_shapes[each].size for each in found - {name})
            fits = name in common and size + (0 if held > FEW_HYPERS else held) <= FEW_HYPERS
            if (fits or (any_number and name in unlimited)) and joint.parents(joint.stated.reward) - found - {name}:
                found.add(name)
    return found, bool(found & multipliers)


def has_funnel(joint: Joint, hypers: set[str]) -> bool:
    """Whether some prior's spread is no hyperparameter. The joint density then has no mode, as it grows toward zero."""
    return not _spreads_of_priors(joint) <= hypers


def _spreads_of_priors(joint: Joint) -> set[str]:
    """Sites that another site's prior depends on through a parameter other than its location."""
    found = set()
    for law in joint.stated.priors.values():
        inner = densities.core(law)
        location = getattr(inner, "loc", None) if type(inner) is not dist.TransformedDistribution else None
        found |= joint.parents(
            [atom for atom in jax.tree.leaves(inner) if atom is not location and atom is not _base_location(inner)]
        )
    return found


def _base_location(law: dist.Distribution) -> Atom | None:
    return getattr(getattr(law, "base_dist", None), "loc", None)


def _multipliers(joint: Joint, by_group: bool) -> set[str]:
    """Sites behind a positive factor of a group of effects, as in the non-centred form `mean + spread * z`.

    With `by_group`, the context or the arm may pick the spread, as in `spread[brand] * z[arm]`.
    """
    program, found = joint.program.giving((joint.stated.likelihood, joint.stated.reward)), set()
    unbounded = {name for name, law in joint.stated.priors.items() if densities.is_unbounded(law)}
    forms = Forms(program, joint.variables)
    for equation in program.equations:
        if equation.primitive.name not in ("mul", "div", "dot_general") or not all(
            forms[atom] for atom in equation.invars
        ):
            continue
        for factor, effects in (equation.invars, equation.invars[::-1]):
            sites, others = joint.parents(factor), joint.parents(effects)
            plain = forms[factor] <= Form.AFFINE and sites <= unbounded
            largest = max((joint.free_shapes[name].size for name in (others - sites) & unbounded), default=0)
            is_spread = not joint.reads_play(factor) or (
                by_group and all(name not in unbounded and joint.free_shapes[name].size < largest for name in sites)
            )
            if not plain and largest > 1 and forms[effects] <= Form.AFFINE and is_spread:
                found |= sites
    return found


def _spreads_of_outcome(joint: Joint) -> set[str]:
    """Sites that only set an outcome's noise or dispersion."""
    found: set[str] = set()
    for law in map(densities.core, joint.stated.likelihood.laws):
        while law is not None:
            fields = vars(law)
            location = joint.parents(fields.get("loc"))
            for name in _SPREADS:
                if variables(fields.get(name)) and (location or not joint.reads_play(fields[name])):
                    found |= joint.parents(fields[name]) - location
            law = fields.get("base_dist")
    return found
