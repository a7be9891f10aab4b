"""Particles, for small models of any shape. An outcome reweights them, and they move when too few carry weight."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from bayesbandits.beliefs.gaussian import Quadratic
from bayesbandits.beliefs.particles import ParticleBelief, PerParticle, Target, Unconstrained
from bayesbandits.beliefs.structure import Values
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference import coreset, smc
from bayesbandits.inference.history import History, checked
from bayesbandits.inference.protocol import INVALID_PRIOR, Density, Draws, Inference
from bayesbandits.numerics import in_float64, make_key, named_leaves, with_named_leaves

PARTICLES = 4096
MAX_PARAMETERS = 1000
# Up to this many distinct rows are kept as they are, and more are condensed to this many.
KEPT_ROWS = 1024
_BUFFER = 2 * KEPT_ROWS
_CONDENSING_DRAWS = 1024
# The particles move once their effective number falls below this share.
_LEAST_EFFECTIVE = 0.3


class _Terms(NamedTuple):
    """A log density: the prior without its factors, and then each of these times its weight."""

    rows: Rows
    held: ArrayLike
    folded: Quadratic
    share: ArrayLike  # of `folded`
    factors: ArrayLike
    in_other_form: ArrayLike  # whether the points are


@dataclasses.dataclass(frozen=True)
class Particles(Inference[ParticleBelief]):
    """Sequential Monte Carlo. Every move is seeded by the number of rows learned, so all copies of a belief agree."""

    name: ClassVar[str] = "particles"
    refits: ClassVar[bool] = True
    wears_out: ClassVar[bool] = True
    failure: ClassVar[str] = (
        "no value of the parameters that the belief holds possible gives it a finite likelihood; check the context "
        "and the outcome for extreme numbers, or widen the priors"
    )

    def prior(self, density: Density, arms: ArmTable) -> ParticleBelief:
        model = density.structure.unconstrained()
        if model.size > MAX_PARAMETERS:
            raise ValueError(
                f"the model has {model.size:,} parameters, and particles can follow {MAX_PARAMETERS:,} at most; "
                "pass inference='variational', or leave it out"
            )
        try:
            return self.started(model, arms, density.no_rows())
        except ValueError:
            raise ValueError(INVALID_PRIOR) from None

    def started(
        self, model: Unconstrained, arms: ArmTable, like: Rows, folded: Quadratic | None = None, seed: int = 0
    ) -> ParticleBelief:
        """Fresh particles from the prior and any evidence, for rows that have the columns of `like`."""
        points, is_valid = map(np.asarray, _from_prior(model, make_key(seed), PARTICLES))
        if folded is None:
            folded = jax.tree.map(lambda leaf: np.zeros(leaf.shape), _no_evidence.eval_shape(model))
        none, even = Rows._make(np.asarray(part)[:0] for part in like), np.full(points.shape[1], 1 / points.shape[1])
        target = Target(none.padded(_BUFFER), np.int64(0), folded, np.zeros(_BUFFER), np.zeros(()), np.ones(()))
        belief = ParticleBelief(arms, self, model.structure, points, None, even, None, target, np.int64(seed))  # type: ignore[arg-type]
        if model.has_factors or folded.weight > 0 or not is_valid:
            rng = np.random.default_rng(seed)
            belief = belief.replace(points=_carried(belief, none, none, rng, from_prior=True))
        return _resting(belief, none)

    def update(self, belief: ParticleBelief, row: Rows) -> ParticleBelief:
        terms = _of_row(belief.model, belief.arms, belief.prepared, row)
        terms, target = jnp.where(jnp.isnan(terms), -jnp.inf, terms), belief.target
        rows = jax.tree.map(
            lambda buffer, part: jax.lax.dynamic_update_index_in_dim(buffer, part.astype(buffer.dtype), target.held, 0),
            target.rows,
            Rows._make(map(jnp.asarray, row)),
        )
        counted = row.weight != 0
        target = target._replace(rows=rows, held=target.held + counted)
        return _reweighted(belief, terms).replace(target=target, count=belief.count + counted)

    def forget(self, belief: ParticleBelief, factor: Array | float) -> ParticleBelief:
        target, total = belief.target, belief.log_likelihood_sum
        rows = target.rows._replace(weight=target.rows.weight * factor)
        belief = _reweighted(belief, jnp.where(total > -jnp.inf, (factor - 1) * total, 0))
        return belief.replace(target=target._replace(rows=rows, share=target.share * factor))

    def healthy(self, belief: ParticleBelief) -> Bool[Array, ""]:
        return (jnp.sum(belief.weights) > 0) & (belief.target.held <= _BUFFER)

    def drifted(self, belief: ParticleBelief) -> Bool[Array, ""]:
        return _is_worn(belief.weights) | (belief.target.held >= _BUFFER)

    def refit(self, belief: ParticleBelief, rows: Rows | None, folded: object) -> ParticleBelief:
        """Move the particles. The belief holds all the rows that this needs."""
        return self.learn(belief, belief.target.rows.take(slice(0)))

    def learn(self, belief: ParticleBelief, rows: Rows[np.ndarray]) -> ParticleBelief:
        """Move the particles through the rows, in random blocks that double, so that most steps see few of them.

        A batch that says little only reweights them.
        """
        if 0 < len(rows.arm) <= min(max(int(belief.count) // 16, 1), _BUFFER - int(belief.target.held)):
            reweighted = super().learn(belief, rows)
            if _is_usable(reweighted):
                return reweighted
        belief = jax.tree.map(np.asarray, belief)
        rows = Rows._make(map(np.asarray, rows))
        belief = belief.replace(count=belief.count + np.count_nonzero(rows.weight))
        target, rng = belief.target, np.random.default_rng(int(belief.count))
        known = target.known
        moved = known._replace(weight=target.moved_weight[: len(known.arm)])
        order, total = rng.permutation(len(rows.arm)), rows.weight.sum()
        # Few distinct rows cost little however many they stand for.
        is_short = len(rows.arm) <= 16 or len(coreset.merged(rows)[0].arm) <= 16
        blocks = (
            1 if is_short else max(int(np.ceil(np.log2(total / max(known.weight.sum(), total * 8 / len(order))))), 1)
        )
        for left in reversed(range(blocks)):
            wanted = coreset.merged(known, rows.take(order[: len(order) >> left]))[0]
            wanted = coreset.paired(wanted) if belief.model.is_normal else wanted
            wanted = coreset.condensed(wanted, KEPT_ROWS, functools.partial(_row_terms, belief), rng)
            points, moved = _carried(belief, moved, wanted, rng, settle=not left and len(order) > 1), wanted
            belief = belief.replace(points=points, target=target._replace(moved_share=target.share))
        return _resting(belief, moved)

    def moved_to(self, belief: ParticleBelief, prior: ParticleBelief) -> ParticleBelief:
        if prior.structure is belief.structure:
            return belief.replace(arms=prior.arms)
        return self.learn(prior.replace(count=belief.count), belief.target.known)

    def draws(self, belief: ParticleBelief, key: PRNGKeyArray, count: int, history: History | None) -> Draws:
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        chosen = rng.permutation(smc.resampled(np.asarray(belief.weights), count, rng))
        return Draws(_sites(belief.model, np.asarray(belief.points)[:, chosen]))

    def history(self, belief: ParticleBelief, width: int) -> History:
        return ParticleHistory(self, width)

    def to_arrays(self, belief: ParticleBelief) -> dict[str, np.ndarray]:
        # What a function prepares depends on how JAX traces it, so that is computed again on loading.
        return named_leaves(belief.replace(prepared=None))

    def from_arrays(self, prior: ParticleBelief, arrays: Mapping[str, np.ndarray]) -> ParticleBelief:
        belief = with_named_leaves(prior.replace(prepared=None), arrays)
        if belief.points.shape != prior.points.shape:
            return belief
        return belief.replace(prepared=_prepared(belief.model, belief.points))


class ParticleHistory(History):
    """Particles hold the rows that they move by. So they are refitted whenever they are worn, and on no schedule."""

    refits_singly = True

    def refit_due(self, drifted: ArrayLike = False) -> bool:
        return bool(drifted)

    @in_float64
    def refit[B](self, belief: B) -> B:
        return checked(self.inference.refit(belief, None, None))  # type: ignore[arg-type]

    def _can_refit(self, more: int) -> bool:
        return False


@jax.jit
def _is_usable(belief: ParticleBelief) -> Bool[Array, ""]:
    return belief.inference.healthy(belief) & ~belief.inference.drifted(belief)


def _is_worn(weights: PerParticle) -> Bool[Array, ""]:
    return jnp.sum(weights**2) * (_LEAST_EFFECTIVE * weights.shape[-1]) > 1


def _reweighted(belief: ParticleBelief, terms: PerParticle) -> ParticleBelief:
    weights = belief.weights * jnp.exp(jnp.minimum(terms - jnp.max(jnp.where(belief.weights > 0, terms, -jnp.inf)), 0))
    return belief.replace(weights=weights / weights.sum(), log_likelihood_sum=belief.log_likelihood_sum + terms)


def _resting(belief: ParticleBelief, rows: Rows) -> ParticleBelief:
    """The belief whose points have just moved, by these rows."""
    model, points, buffer = belief.model, belief.points, rows.padded(_BUFFER)
    target = belief.target._replace(
        rows=buffer, held=np.int64(len(rows.arm)), moved_weight=buffer.weight.copy(), moved_share=belief.target.share
    )
    total = np.zeros(points.shape[1])
    if len(rows.arm) or target.folded.weight > 0:
        total = _log_density(
            model,
            belief.arms,
            points,
            _Terms(buffer, target.held, target.folded, target.share, np.zeros(()), np.False_),
        )[1]
    even = np.full(points.shape[1], 1 / points.shape[1])
    return belief.replace(prepared=_prepared(model, points), weights=even, log_likelihood_sum=total, target=target)


def _carried(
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
    buffer, arms, folded = jax.device_put((both.take(order).padded(_BUFFER), belief.arms, target.folded))
    ends = np.zeros((2, _BUFFER + 2))
    ends[:, : len(order)], ends[:, -2:] = weights[:, order], [[target.moved_share, not from_prior], [target.share, 1]]

    def terms(blend: np.ndarray, in_other_form: bool = False) -> _Terms:
        held = np.flatnonzero(blend[:-2]).max(initial=-1) + 1
        return _Terms(buffer._replace(weight=blend[:-2]), held, folded, blend[-2], blend[-1], np.bool(in_other_form))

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
            belief.points, smc.Bridge([form(False), *[form(True)] * model.has_other_form], change), rng, settle
        )
    except smc.Failed:
        raise ValueError(f"nothing was learned: {Particles.failure}") from None


def _possible(values: smc.PerPoint) -> smc.PerPoint:
    return np.where(np.isfinite(values), values, -np.inf)


def _row_terms(belief: ParticleBelief, rows: Rows) -> np.ndarray:
    prepared = np.asarray(_prepared(belief.model, belief.points))[:, :_CONDENSING_DRAWS]
    single = rows._replace(weight=np.ones(len(rows.arm))).padded(_BUFFER)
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
        return terms.folded.at(params.times(model.structure.scales(hyper))).value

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


def _of_row(model: Unconstrained, arms: ArmTable, prepared: Array, row: Rows) -> PerParticle:
    return jax.vmap(model.log_likelihood, (1, None, None))(prepared, arms, row)


@functools.partial(jax.jit, static_argnums=0)
def _each_row(model: Unconstrained, arms: ArmTable, prepared: Array, rows: Rows) -> Array:
    return jax.lax.map(functools.partial(_of_row, model, arms, prepared), rows)


def _over_rows[T](terms: _Terms, function: Callable[[Rows], T], start: T) -> T:
    """`start` plus the sum of `function` over the rows. Row by row is as quick as in blocks, and skips the padding."""
    return jax.lax.fori_loop(
        0, terms.held, lambda at, total: jax.tree.map(jnp.add, total, function(terms.rows.take(at))), start
    )


@functools.partial(jax.jit, static_argnums=0)
def _log_density(model: Unconstrained, arms: ArmTable, points: Array, terms: _Terms) -> tuple[PerParticle, PerParticle]:
    """The log prior without its factors, and the sum of the terms."""
    prepared, prior, rest = _before_rows(model, terms, points)
    return prior, _over_rows(terms, functools.partial(_of_row, model, arms, prepared), rest)


@functools.partial(jax.jit, static_argnums=0)
def _with_gradient(model: Unconstrained, arms: ArmTable, points: Array, terms: _Terms) -> tuple[PerParticle, Array]:
    (prepared, prior, rest), to_points = jax.vjp(functools.partial(_before_rows, model, terms), points)
    ones = jnp.ones_like(prior)

    def of_row(row: Rows) -> tuple[PerParticle, Array]:
        value, to_prepared = jax.vjp(lambda prepared: _of_row(model, arms, prepared, row), prepared)
        return value, to_prepared(ones)[0]

    value, gradient = _over_rows(terms, of_row, (prior + rest, jnp.zeros_like(prepared)))
    return value, to_points((gradient, ones, ones))[0]


@functools.partial(jax.jit, static_argnums=0)
def _prepared(model: Unconstrained, points: Array) -> Array:
    return _over_points(model, model.prepare, points)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _converted(model: Unconstrained, to_other_form: bool, points: Array) -> Array:
    convert = model.to_other_form if to_other_form else lambda other: model.from_other_form(other)[0]
    return _over_points(model, convert, points)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _from_prior(model: Unconstrained, key: PRNGKeyArray, count: int) -> tuple[Array, Bool[Array, ""]]:
    """Draws, and whether all have a finite density."""

    def one(number: Array) -> tuple[Array, Array]:
        point = model.sample(jax.random.fold_in(key, number[0]))
        return point, jnp.isfinite(model.log_prior(point)[0] + point.sum())

    points, is_finite = _over_points(model, one, jnp.arange(count)[None])
    return points, is_finite.all()


@functools.partial(jax.jit, static_argnums=0)
def _no_evidence(model: Unconstrained) -> Quadratic:
    return Quadratic.zero(model.split(jnp.zeros(model.size))[1])


@functools.partial(jax.jit, static_argnums=0)
def _sites(model: Unconstrained, points: Array) -> Values:
    return jax.vmap(lambda point: model.structure.sites(*model.split(point))[0], 1)(points)
