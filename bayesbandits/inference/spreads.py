"""The spreads of a pooled model, by expectation propagation (Minka, 2001) on evidence that is a quadratic.

An effect's prior, Normal(0, spread), is replaced by a normal factor that gives it the mean and variance it would have
with the spread integrated out. That takes a few fits, however many effects and spreads there are. It is rough where a
spread has few effects, so such a spread is measured exactly and becomes the components of a mixture.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayesbandits.beliefs.gaussian import Gaussian, Params, Quadratic, Scalar
from bayesbandits.beliefs.pooled import Factors, OverSpreads, PooledBelief
from bayesbandits.beliefs.structure import Hierarchy
from bayesbandits.numerics import normal_quadrature

# A spread's grid, as shares of its upper bound.
EDGES = np.r_[0, np.geomspace(3e-4, 1, 64)]
_GRID, LOG_PRIOR = (EDGES[1:] + EDGES[:-1]) / 2, np.log(np.diff(EDGES))
_MEASURED = np.r_[0, 12, 20, 26:64:3, 63]  # the points at which a marginal is measured exactly
_FEW_EFFECTS = 20
# With up to the first of these many numbers a belief can afford components anyway, and past the second it has one.
_FEW_NUMBERS, _MOST_NUMBERS = 2**11, 2**17
_DAMPING, _TOLERANCE, _MOST_STEPS = 0.3, 0.03, 25


def first_factors(hierarchy: Hierarchy, origin: Array | float, unit: Array | float) -> Factors:
    """The priors, with each spread at its root mean square."""
    variances = np.append(hierarchy.bounds**2 / 3, 1)
    variance = jax.tree.map(lambda group, sd: variances[group] * sd**2, hierarchy.group, hierarchy.sd)
    precision = jax.tree.map(lambda variance: 1 / (unit**2 * jnp.asarray(variance)), variance)
    return Factors(precision, jax.tree.map(lambda part, mask: part * mask * origin, precision, hierarchy.anchored))


@jax.jit
def distance(before: Gaussian, after: Gaussian) -> Scalar:
    """The largest move of a mean, in sds, or of the logarithm of an sd."""
    was, now = before.variance.flat(), after.variance.flat()
    moves = after.mean.plus(before.mean, -1).flat() * jax.lax.rsqrt(jnp.maximum(was, now))
    return jnp.maximum(jnp.abs(moves).max(), jnp.abs(jnp.log(now / was)).max() / 2)


@jax.jit
def propagated[B: PooledBelief](belief: B, evidence: Quadratic, unit: Array | float) -> B:
    """The belief with its factors matched to this evidence, and its normal their product."""

    def step(state: tuple[B, Factors, Array, Array]) -> tuple[B, Factors, Array, Array]:
        before, factors, _, number = state
        belief = before.replace(gaussian=fit(factors, evidence)[0], prior=factors)
        factors, spreads = _matched(belief, unit)
        change = jnp.where(number > 0, distance(before.gaussian, belief.gaussian), jnp.inf)
        return belief.replace(spreads=spreads), factors, change, number + 1

    start = (belief, belief.prior, jnp.full((), jnp.inf), jnp.zeros((), int))
    belief = jax.lax.while_loop(lambda state: (state[2] > _TOLERANCE) & (state[3] < _MOST_STEPS), step, start)[0]
    return belief.replace(seen=evidence.weight)


def fit(factors: Factors, evidence: Quadratic) -> tuple[Gaussian, Scalar]:
    """Their product, and its log integral less the factors' log value at the evidence's centre."""
    total = factors.around(evidence.centre).plus(evidence)
    gaussian, step, log_det = total.normalised()
    return gaussian, total.gradient.dot(step) / 2 + log_det


def log_likelihood(belief: PooledBelief, unit: Array | float, which: Params | None = None) -> OverSpreads:
    """What the effects say of their spreads; or only those that a mask selects."""
    group, precision, pull, variances = _cavities(belief, unit)
    terms = (pull**2 * variances / (1 + precision * variances) - jnp.log1p(precision * variances)) / 2
    members = group == np.arange(len(belief.hierarchy.bounds))[:, None]
    return (members if which is None else members & (which.flat() > 0)).astype(float) @ terms


def components[B: PooledBelief](belief: B, evidence: Quadratic | None, unit: Array | float) -> tuple[B, np.ndarray]:
    """The belief at quadrature nodes of the spreads that have few effects, stacked, and the nodes' weights."""
    hierarchy, groups = belief.hierarchy, mixed_groups(belief)
    if not groups:
        return jax.tree.map(lambda part: jnp.asarray(part)[None], belief.replace(arms=None)), np.ones(1)

    bounds = unit * jnp.append(hierarchy.bounds, 1)
    centre = belief.gaussian.mean if evidence is None else evidence.centre

    def at(given: Float[Array, " groups"]) -> tuple[Factors, Gaussian, Scalar]:
        """The fit with these spreads fixed at a share of their bounds. One that is NaN keeps its factors."""
        # The last entry is for the parameters without a spread.
        shares = jnp.full(len(bounds), jnp.nan).at[np.array(groups)].set(given)
        is_fixed = jax.tree.map(lambda group: ~jnp.isnan(shares[group]), hierarchy.group)
        precision = jax.tree.map(lambda group: (shares[group] * bounds[group]) ** -2, hierarchy.group)
        fixed = Factors(precision, Params(*np.zeros(2)))
        factors = jax.tree.map(jnp.where, Factors(is_fixed, is_fixed), fixed, belief.prior)
        if evidence is None:
            return factors, factors.normal(), jnp.zeros(())
        gaussian, log_integral = fit(factors, evidence)
        density = jnp.log(precision.flat()) - precision.flat() * centre.flat() ** 2
        return factors, gaussian, log_integral + jnp.sum(jnp.where(is_fixed.flat(), density, 0)) / 2

    alone = np.where(np.eye(len(groups))[:, None], _GRID[_MEASURED][:, None], np.nan).reshape(-1, len(groups))
    measured = jax.lax.map(lambda shares: at(shares)[2], jnp.asarray(alone)).reshape(len(groups), -1)
    found = jax.vmap(functools.partial(jnp.interp, np.arange(len(_GRID)), _MEASURED))(measured)
    marginals = jax.nn.log_softmax(found + LOG_PRIOR + belief.retired[np.array(groups)])
    belief = belief.replace(spreads=belief.spreads.at[np.array(groups)].set(marginals), arms=None)

    nodes, weights = normal_quadrature(5 if len(groups) == 1 else 3)
    shares = jax.vmap(quantiles, (0, None))(marginals, jax.scipy.special.ndtr(nodes))
    grid = np.array(list(itertools.product(range(len(nodes)), repeat=len(groups))))

    def component(shares: Array) -> B:
        factors, gaussian, _ = at(shares)
        return belief.replace(prior=factors, gaussian=gaussian, fitted=gaussian.mean)

    return jax.lax.map(component, shares[np.arange(len(groups)), grid]), weights[grid].prod(1)


def mixed_groups(belief: PooledBelief) -> list[int]:
    """The spreads that the mixture runs over."""
    numbers = sum(part.size for part in jax.tree.leaves(belief.gaussian))
    effects = np.bincount(_flat(belief.hierarchy.group) + 1)[1:]
    is_mixed = (effects < _FEW_EFFECTS) | ((effects == effects.min()) & (numbers <= _FEW_NUMBERS))
    return np.flatnonzero(is_mixed & (numbers <= _MOST_NUMBERS)).tolist()


def quantiles(log_chances: Float[Array, " grid"], levels: Array) -> Array:
    """A spread at these levels of its distribution, as a share of its bound."""
    return jnp.maximum(jnp.interp(levels, jnp.append(0, jnp.cumsum(jnp.exp(log_chances))), EDGES), _GRID[0])


def _flat(params: Params) -> np.ndarray:
    return np.append(params.shared, params.own)


def _cavities(belief: PooledBelief, unit: Array | float) -> tuple[np.ndarray, Array, Array, Array]:
    """For each parameter: its group, what all but its own factor says of it, and its prior variance along the grid."""
    group, (precision, pull) = _flat(belief.hierarchy.group), (part.flat() for part in belief.prior)
    mean, variance = belief.gaussian.mean.flat(), belief.gaussian.variance.flat()
    variances = (unit * belief.hierarchy.bounds[group][:, None] * _GRID) ** 2
    return group, jnp.maximum(1 / variance - precision, 0)[:, None], (mean / variance - pull)[:, None], variances


def _matched(belief: PooledBelief, unit: Array | float) -> tuple[Factors, OverSpreads]:
    """The next factors, and the spreads' posterior."""
    spreads = jax.nn.log_softmax(log_likelihood(belief, unit) + LOG_PRIOR + belief.retired)
    group, precision, pull, variances = _cavities(belief, unit)
    weights, given = jnp.exp(spreads)[group], variances / (1 + precision * variances)
    expected = jnp.sum(weights * given, 1, keepdims=True)
    variance = expected + pull**2 * jnp.sum(weights * (given - expected) ** 2, 1, keepdims=True)
    new_precision = jnp.clip(1 / variance - precision, 1 / variances[:, -1:], 1 / variances[:, :1])
    new_pull = pull * (expected * (precision + new_precision) - 1)
    old_precision, old_pull = (part.flat() for part in belief.prior)
    new_precision = old_precision**_DAMPING * new_precision[:, 0] ** (1 - _DAMPING)
    new_pull = _DAMPING * old_pull + (1 - _DAMPING) * new_pull[:, 0]

    def shaped(new: Array, old: Params) -> Params:
        flat = jnp.where(group >= 0, new, old.flat())
        return Params(flat[: old.shared.size], flat[old.shared.size :].reshape(old.own.shape))

    return Factors(shaped(new_precision, belief.prior.precision), shaped(new_pull, belief.prior.pull)), spreads
