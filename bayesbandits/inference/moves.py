"""What particles move by: the compiled log density of some rows at many points, and the bridge between two such."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from bayesbandits.beliefs.gaussian import Quadratic
from bayesbandits.beliefs.particles import ParticleBelief, PerParticle, Unconstrained
from bayesbandits.beliefs.structure import HyperEvidence
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference import coreset, smc

# Rows are padded to this many, so that each model compiles once.
BUFFER = 2048
FAILURE = (
    "no value of the parameters that the belief holds possible gives it a finite likelihood; check the context and "
    "the outcome for extreme numbers, or widen the priors"
)
_CONDENSING_DRAWS = 1024


class _Terms(NamedTuple):
    """A log density: the prior without its factors, and then each of these times its weight."""

    rows: Rows
    held: ArrayLike
    folded: Quadratic
    retired: HyperEvidence
    share: ArrayLike  # of those two
    factors: ArrayLike
    in_other_form: ArrayLike  # whether the points are


def carried(
    belief: ParticleBelief,
    old: Rows,
    new: Rows,
    rng: np.random.Generator,
    settle: bool = True,
    from_prior: bool = False,
) -> smc.Points:
    """The belief's points, which follow the posterior of the old rows, moved to that of the new."""
    model, target = belief.model, belief.target
    both, weights = coreset.merged(old, new)
    # The rows that only the old density has come last, so that the moves at the new one can stop before them.
    order = np.argsort(weights[1] == 0, kind="stable")
    buffer, arms, folded = jax.device_put((both.take(order).padded(BUFFER), belief.arms, target.folded))
    ends = np.zeros((2, BUFFER + 2))
    ends[:, : len(order)], ends[:, -2:] = (
        weights[:, order],
        np.array([[target.moved_share, not from_prior], [target.share, 1]]),
    )

    def terms(blend: np.ndarray, in_other_form: bool = False) -> _Terms:
        held = np.flatnonzero(blend[:-2]).max(initial=-1) + 1
        rows = buffer._replace(weight=blend[:-2])
        return _Terms(rows, held, folded, target.retired, blend[-2], blend[-1], np.bool(in_other_form))

    def form(is_other: bool) -> smc.Form:
        at = functools.lru_cache(1)(
            lambda share: jax.device_put(terms((1 - share) * ends[0] + share * ends[1], is_other))
        )

        def value(points: smc.Points, share: float) -> smc.PerPoint:
            return _possible(np.add(*map(np.asarray, _log_density(model, arms, points, at(share)))))

        def with_gradient(points: smc.Points, share: float) -> tuple[smc.PerPoint, smc.Points]:
            values, gradient = map(np.asarray, _with_gradient(model, arms, points, at(share)))
            return _possible(values), np.where(np.isfinite(gradient), gradient, 0)

        if not is_other:
            return smc.Form(value, with_gradient)
        enter, leave = (lambda points, way=way: np.asarray(_converted(model, way, points)) for way in (True, False))
        return smc.Form(value, with_gradient, enter, leave)

    def change(points: smc.Points) -> smc.PerPoint:
        prior, rest = map(np.asarray, _log_density(model, arms, points, terms(ends[1] - ends[0])))
        return np.where(np.isfinite(prior), rest, -np.inf)

    try:
        return smc.carried(
            np.asarray(belief.points),
            smc.Bridge([form(False), *[form(True)] * model.has_other_form], change),
            rng,
            settle,
        )
    except smc.Failed:
        raise ValueError(f"nothing was learned: {FAILURE}") from None


def log_likelihood_sum(belief: ParticleBelief) -> ArrayLike:
    """Each particle's log likelihood of all that the belief has learned."""
    rows, held, folded, retired, _, _, share = belief.target
    if not (held or folded.weight > 0):
        return np.zeros(belief.points.shape[1])
    return _log_density(
        belief.model, belief.arms, belief.points, _Terms(rows, held, folded, retired, share, np.zeros(()), np.False_)
    )[1]


def _possible(values: smc.PerPoint) -> smc.PerPoint:
    return np.where(np.isfinite(values), values, -np.inf)


def row_terms(belief: ParticleBelief, rows: Rows) -> np.ndarray:
    """Each row's log likelihood at a weight of one, at some of the particles."""
    prepared = np.asarray(prepare(belief.model, belief.points))[:, :_CONDENSING_DRAWS]
    single = rows._replace(weight=np.ones(len(rows.arm))).padded(BUFFER)
    return np.asarray(_each_row(belief.model, belief.arms, prepared, single))[: len(rows.arm)]


def _over_points[T](model: Unconstrained, function: Callable[[Array], T], points: Array) -> T:
    """`function` of each column, as columns."""
    if model.calls_lapack:
        return jax.tree.map(jnp.transpose, jax.lax.map(function, points.T))
    return jax.vmap(function, 1, -1)(points)


def _before_rows(model: Unconstrained, terms: _Terms, points: Array) -> tuple[Array, PerParticle, PerParticle]:
    """What the points prepare, their log prior without its factors, and the other terms that need no row."""

    def folded(point: Array) -> Array:
        hyper, params = model.split(point)
        return terms.folded.at(params.times(model.structure.scales(hyper))).value + terms.retired.at(hyper)

    def from_other_form(points: Array) -> tuple[Array, PerParticle]:
        return _over_points(model, model.from_other_form, points)

    log_jacobian = jnp.zeros(points.shape[1])
    if model.has_other_form:
        points, log_jacobian = jax.lax.cond(
            terms.in_other_form, from_other_form, lambda same: (same, log_jacobian), points
        )
    prepared, (prior, factors) = _over_points(
        model, lambda point: (model.prepare(point), model.log_prior(point)), points
    )
    has_evidence = (terms.folded.weight > 0) & (terms.share != 0)
    rest = jax.lax.cond(has_evidence, jax.vmap(folded, 1), lambda points: jnp.zeros(points.shape[1]), points)
    return (
        prepared,
        prior + log_jacobian,
        terms.share * rest + jnp.where(terms.factors == 0, 0, terms.factors * factors),
    )


def row_likelihood(model: Unconstrained, arms: ArmTable, prepared: Array, row: Rows) -> PerParticle:
    """A single row's weighted log likelihood at each particle."""
    return jax.vmap(model.log_likelihood, (1, None, None))(prepared, arms, row)


@functools.partial(jax.jit, static_argnums=0)
def _each_row(model: Unconstrained, arms: ArmTable, prepared: Array, rows: Rows) -> Array:
    return jax.lax.map(functools.partial(row_likelihood, model, arms, prepared), rows)


def _over_rows[T](terms: _Terms, function: Callable[[Rows], T], start: T) -> T:
    """`start` plus the sum of `function` over the rows. Row by row is as quick as in blocks, and skips the padding."""
    return jax.lax.fori_loop(
        0, terms.held, lambda at, total: jax.tree.map(jnp.add, total, function(terms.rows.take(at))), start
    )


@functools.partial(jax.jit, static_argnums=0)
def _log_density(model: Unconstrained, arms: ArmTable, points: Array, terms: _Terms) -> tuple[PerParticle, PerParticle]:
    """The log prior without its factors, and the sum of the terms."""
    prepared, prior, rest = _before_rows(model, terms, points)
    return prior, _over_rows(terms, functools.partial(row_likelihood, model, arms, prepared), rest)


@functools.partial(jax.jit, static_argnums=0)
def _with_gradient(model: Unconstrained, arms: ArmTable, points: Array, terms: _Terms) -> tuple[PerParticle, Array]:
    (prepared, prior, rest), to_points = jax.vjp(functools.partial(_before_rows, model, terms), points)
    ones = jnp.ones_like(prior)

    def of_row(row: Rows) -> tuple[PerParticle, Array]:
        value, to_prepared = jax.vjp(lambda prepared: row_likelihood(model, arms, prepared, row), prepared)
        return value, to_prepared(ones)[0]

    value, gradient = _over_rows(terms, of_row, (prior + rest, jnp.zeros_like(prepared)))
    return value, to_points((gradient, ones, ones))[0]


@functools.partial(jax.jit, static_argnums=0)
def prepare(model: Unconstrained, points: Array) -> Array:
    """What each point prepares."""
    return _over_points(model, model.prepare, points)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _converted(model: Unconstrained, to_other_form: bool, points: Array) -> Array:
    convert = model.to_other_form if to_other_form else lambda other: model.from_other_form(other)[0]
    return _over_points(model, convert, points)


@functools.partial(jax.jit, static_argnums=(0, 2))
def prior_points(model: Unconstrained, key: PRNGKeyArray, count: int) -> tuple[Array, Bool[Array, ""]]:
    """Draws, and whether all have a finite density."""

    def one(number: Array) -> tuple[Array, Array]:
        point = model.sample(jax.random.fold_in(key, number[0]))
        return point, jnp.isfinite(model.log_prior(point)[0] + point.sum())

    points, is_finite = _over_points(model, one, jnp.arange(count)[None])
    return points, is_finite.all()
