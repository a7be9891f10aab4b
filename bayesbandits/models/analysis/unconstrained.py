"""A model on one vector of real numbers, as particles need it."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jaxtyping import Array, PRNGKeyArray, PyTree

from bayesbandits.beliefs.gaussian import Params, Scalar
from bayesbandits.beliefs.particles import Point, Prepared
from bayesbandits.beliefs.structure import Hyper, Play, Structure, Values, outcome_moments
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.models.analysis import centring, densities
from bayesbandits.models.analysis.forms import Forms
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.program import Atoms, steady_power, variables
from bayesbandits.models.analysis.roles import Roles
from bayesbandits.numerics import threefry_key

_FACTORISATIONS = frozenset({"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd"})
_DEAR = (dist.GammaPoisson, dist.BetaBinomial, dist.Beta)
# A draw from a very vague prior may round to the edge of its support. It is moved this far inside.
_FARTHEST = 300.0


class UnconstrainedModel:
    """The `Unconstrained` form of a traced model. A point holds the hyper, the shared and the arms' own parameters."""

    def __init__(self, joint: Joint, roles: Roles, structure: Structure) -> None:
        self.structure, self._joint, self._roles = structure, joint, roles
        hypers, shared, own = roles.sizes
        self.size, self.has_factors = (
            hypers + shared + roles.n_arms * own,
            bool(joint.stated.factors)
            or any(densities.is_flat(law) and not densities.is_unbounded(law) for law in joint.stated.priors.values()),
        )
        reads_hyper = not joint.parents(joint.stated.reward).isdisjoint(roles.hyper)
        self.has_link = structure.monotone and structure.normal_prior and (structure.indices == 1 or not reads_hyper)
        self.is_normal = not joint.compound and type(densities.core(joint.stated.outcome)) is dist.Normal
        self._is_centred = bool(centring.centred_sites(joint))
        self.has_other_form = self._is_centred or structure.scaling is not None

        whole = joint.program.giving((joint.stated.likelihood, joint.stated.reward))
        latent, played = Forms(whole, joint.variables), Forms(whole, whole.inputs[1])
        used = variables([whole.outputs, *(each.invars for each in whole.equations if played[each.outvars])])
        ordered = [*joint.variables.values(), *(result for each in whole.equations for result in each.outvars)]
        cut = [variable for variable in ordered if variable in used and latent[variable] and not played[variable]]
        # A table of all pairs, such as users by arms, is cheaper to look up entry by entry than to keep.
        is_small = sum(math.prod(shape) for shape in _shapes(cut)) <= 8 * self.size + 256
        self._cut = cut if is_small else list(joint.variables.values())
        self._head = whole.giving(self._cut)
        self._tail = whole.giving(whole.outputs, (self._cut, whole.inputs[1]))
        traced = jax.make_jaxpr(lambda point: (self.prepare(point), self.log_prior(point)))(np.zeros(self.size))
        self.calls_lapack = any(each.primitive.name in _FACTORISATIONS for each in _operations(traced.jaxpr))
        # These have gamma functions of the parameters, which cost more than all the rest.
        inner = [vars(law).get("base_dist", law) for law in map(densities.core, joint.stated.likelihood.laws)]
        self.row_cost = sum(10 if isinstance(law, _DEAR) else 1 for law in inner)

    def sample(self, key: PRNGKeyArray) -> Point:
        joint, free, values = self._joint, {}, {}  # type: ignore[var-annotated]
        for name, each in zip(joint.latent, jax.random.split(threefry_key(key), len(joint.latent)), strict=True):
            law = joint.prior(name, values)
            transform = dist.biject_to(law.support)
            if densities.is_flat(law):
                free[name] = densities.flat_sd(law) * jax.random.normal(each, joint.free_shapes[name].shape)
            else:
                free[name] = transform.inv(jnp.asarray(law.sample(each), float))
                free[name] = free[name] if densities.is_unbounded(law) else free[name].clip(-_FARTHEST, _FARTHEST)
            values[name] = transform(free[name])
        return self._point(free)

    def log_prior(self, point: Point) -> tuple[Scalar, Scalar]:
        joint, free = self._joint, self._free(point)
        values = joint.constrain(free)
        total, factors = jnp.zeros(()), joint.log_factors(values)
        for name in joint.latent:
            law = joint.prior(name, values)
            jacobian = jnp.sum(dist.biject_to(law.support).log_abs_det_jacobian(free[name], values[name]))
            if densities.is_flat(law):
                total, factors = total - jnp.sum((free[name] / densities.flat_sd(law)) ** 2) / 2, factors + jacobian
            else:
                total += densities.log_density(law, values[name]) + jacobian
        return total, factors

    def prepare(self, point: Point) -> Prepared:
        parts = self._head(self._joint.constrain(self._free(point)), None, apply=steady_power)
        return jnp.concatenate([part.astype(float).ravel() for part in parts])

    def log_likelihood(self, prepared: Prepared, arms: ArmTable, row: Rows) -> Scalar:
        row, play = self.structure.weighted_play(arms, row)
        total = self._at(self._tail.outputs[0], prepared, play).total(row.outcomes, densities.log_density)
        return jnp.where(row.weight == 0, 0, row.weight * total)

    def reward(self, prepared: Prepared, play: Play) -> Scalar:
        return play.arm.payoff * self._at(self._tail.outputs[1], prepared, play).reshape(())

    def outcome_moments(self, prepared: Prepared, play: Play) -> tuple[Scalar, Scalar]:
        return outcome_moments(self._at(self._joint.stated.outcome, prepared, play))

    def split(self, point: Point) -> tuple[Hyper, Params]:
        hypers, shared, own = self._roles.sizes
        hyper, common, rest = jnp.split(point, [hypers, hypers + shared])
        return hyper, Params(common, rest.reshape(self._roles.n_arms, own))

    def to_other_form(self, point: Point) -> Point:
        if self._is_centred:
            return self._point(centring.standardised(self._joint, self._free(point)))
        return point * self._scales(point)

    def from_other_form(self, other: Point) -> tuple[Point, Scalar]:
        if self._is_centred:
            free, log_jacobian = centring.restored(self._joint, self._free(other))
            return self._point(free), log_jacobian
        scales = self._scales(other)
        return other / scales, -jnp.log(jnp.abs(scales)).sum()

    def _scales(self, point: Point) -> Point:
        hyper, params = self.split(point)
        return jnp.append(
            jnp.ones_like(hyper), jax.tree.map(jnp.ones_like, params).times(self.structure.scales(hyper)).flat()
        )

    def _point(self, free: Values) -> Point:
        hyper, params = self._roles.pack(free)
        return jnp.append(hyper, params.flat())

    def _free(self, point: Point) -> Values:
        return self._roles.unpack(*self.split(point))

    def _at(self, outputs: Atoms, prepared: Array, play: Play) -> PyTree:
        shapes = _shapes(self._cut)
        parts = jnp.split(prepared, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        cut = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        return self._joint.run(self._tail.giving(outputs), cut, self._joint.inputs(play), {}, steady_power)  # type: ignore[arg-type]


def _shapes(cut: list[Var]) -> list[tuple[int, ...]]:
    return [variable.aval.shape for variable in cut]  # type: ignore[attr-defined]


def _operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _operations(inner)
