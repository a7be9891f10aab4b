"""Particles, for small models of any shape. An outcome reweights them, and they move when too few carry weight."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from bayesbandits.beliefs.gaussian import Quadratic
from bayesbandits.beliefs.particles import ParticleBelief, PerParticle, Target, Unconstrained
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import HyperEvidence, Values
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference import coreset, moves, smc
from bayesbandits.inference.history import History, checked
from bayesbandits.inference.moves import BUFFER
from bayesbandits.inference.protocol import INVALID_PRIOR, Density, Draws, Inference
from bayesbandits.numerics import in_float64, make_key, named_leaves, with_named_leaves

PARTICLES = 4096
MAX_PARAMETERS = 1000
# Up to this many distinct rows are kept as they are, and more are condensed to this many.
KEPT_ROWS = BUFFER // 2
# The particles move once their effective number falls below this share.
_LEAST_EFFECTIVE = 0.3


@dataclasses.dataclass(frozen=True)
class Particles(Inference[ParticleBelief]):
    """Sequential Monte Carlo. Every move is seeded by the number of rows learned, so all copies of a belief agree."""

    name: ClassVar[str] = "particles"
    refits: ClassVar[bool] = True
    wears_out: ClassVar[bool] = True
    failure: ClassVar[str] = moves.FAILURE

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
        self,
        model: Unconstrained,
        arms: ArmTable,
        like: Rows,
        folded: Quadratic | None = None,
        retired: HyperEvidence | None = None,
        seed: int = 0,
    ) -> ParticleBelief:
        """Fresh particles from the prior and any evidence, for rows that have the columns of `like`."""
        points, is_valid = map(np.asarray, moves.prior_points(model, make_key(seed), PARTICLES))
        if folded is None:
            folded = jax.tree.map(lambda leaf: np.zeros(leaf.shape), _no_evidence.eval_shape(model))
        none, even = like.take(slice(0)), np.full(PARTICLES, 1 / PARTICLES)
        retired = retired or HyperEvidence.none(model.structure.hypers)
        target = Target(none.padded(BUFFER), np.int64(0), folded, retired, np.zeros(BUFFER), np.zeros(()), np.ones(()))
        belief = ParticleBelief(arms, self, model.structure, points, None, even, None, target, np.int64(seed))  # type: ignore[arg-type]
        if model.has_factors or folded.weight > 0 or not is_valid:
            rng = np.random.default_rng(seed)
            belief = belief.replace(points=moves.carried(belief, none, none, rng, from_prior=True))
        return _resting(belief, none)

    def update(self, belief: ParticleBelief, row: Rows) -> ParticleBelief:
        terms = moves.row_likelihood(belief.model, belief.arms, belief.prepared, row)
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
        return (jnp.sum(belief.weights) > 0) & (belief.target.held <= BUFFER)

    def drifted(self, belief: ParticleBelief) -> Bool[Array, ""]:
        return _is_worn(belief.weights) | (belief.target.held >= BUFFER)

    def moved(self, belief: ParticleBelief) -> ParticleBelief:
        """The same posterior with equal weights. The belief holds all the rows that this needs."""
        return self.learn(belief, belief.target.known.take(slice(0)))

    def learn(self, belief: ParticleBelief, rows: Rows[np.ndarray]) -> ParticleBelief:
        """Move the particles through the rows, in random blocks that double, so that most steps see few of them.

        A batch that says little only reweights them.
        """
        if 0 < len(rows.arm) <= min(max(int(belief.count) // 16, 1), BUFFER - int(belief.target.held)):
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
            wanted = Rows.joined([known, rows.take(order[: len(order) >> left])])
            wanted = coreset.distinct(wanted, belief.model.is_normal)
            wanted = coreset.condensed(wanted, KEPT_ROWS, functools.partial(moves.row_terms, belief), rng)
            points, moved = moves.carried(belief, moved, wanted, rng, settle=not left and len(order) > 1), wanted
            belief = belief.replace(points=points, target=target._replace(moved_share=target.share))
        return _resting(belief, moved)

    def moved_to(self, belief: ParticleBelief, prior: ParticleBelief) -> ParticleBelief:
        if prior.structure is belief.structure:
            return belief.replace(arms=prior.arms)
        return self.learn(prior.replace(count=belief.count), belief.target.known)

    def draws(self, belief: ParticleBelief, key: PRNGKeyArray, count: int) -> Draws:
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
        return belief.replace(prepared=moves.prepare(belief.model, belief.points))


class ParticleHistory(History):
    """Particles hold the rows that they move by. So they are refitted whenever they are worn, and on no schedule."""

    refits_singly = True

    def refit_due(self, drifted: ArrayLike = False) -> bool:
        return bool(drifted)

    @in_float64
    def refit(self, belief: Belief) -> Belief:
        return checked(cast(Particles, self.inference).moved(cast(ParticleBelief, belief)))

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
    model, points, buffer = belief.model, belief.points, rows.padded(BUFFER)
    target = belief.target._replace(
        rows=buffer, held=np.int64(len(rows.arm)), moved_weight=buffer.weight.copy(), moved_share=belief.target.share
    )
    even = np.full(points.shape[1], 1 / points.shape[1])
    belief = belief.replace(prepared=moves.prepare(model, points), weights=even, target=target)
    return belief.replace(log_likelihood_sum=moves.log_likelihood_sum(belief))


@functools.partial(jax.jit, static_argnums=0)
def _no_evidence(model: Unconstrained) -> Quadratic:
    return Quadratic.zero(model.split(jnp.zeros(model.size))[1])


@functools.partial(jax.jit, static_argnums=0)
def _sites(model: Unconstrained, points: Array) -> Values:
    return jax.vmap(lambda point: model.structure.sites(*model.split(point))[0], 1)(points)
