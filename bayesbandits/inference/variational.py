"""A variational Gaussian: Laplace's method with each slope and curvature averaged over the belief itself.

At the fixed point (Opper and Archambeau, 2009) the predicted outcomes add up to the observed ones, less the prior's
pull. A mode does not do that, which is why it overstates rare events.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bayesbandits.beliefs.approximate import ApproximateBelief
from bayesbandits.beliefs.gaussian import Gaussian, Precision, Quadratic, Scalar
from bayesbandits.beliefs.normal import quadrature
from bayesbandits.beliefs.structure import Hyper, Indices, Parametric, Play
from bayesbandits.data.records import Rows
from bayesbandits.inference.evidence import Evidence, Summing
from bayesbandits.inference.history import checked
from bayesbandits.inference.laplace import Expanded, Laplace, at_mode
from bayesbandits.inference.likelihood import Term, derivatives, expansion
from bayesbandits.linalg import root_and_inverse, times
from bayesbandits.numerics import compiled_method, normal_quadrature, stratified_noise

_NODES = 8
# A few rare events cut the posterior off on one side. A normal with the index's variance reaches past that edge, and
# overstates a rate's sd by half or more. Raising a row's curvature c by the factor Var(ℓ') / (c² Var(index)) gives an
# arm without features exactly the sd of its rate. With many features that is too much, so this power of it is used.
_TRUNCATION, _MOST_TRUNCATION = 0.65, 5.0
# The iteration ends once no mean moves by this many sds, and no sd by this share.
_TOLERANCE = 0.06
_MOST_ITERATIONS = 80
_PRIOR_DRAWS = 16


class _Iteration(NamedTuple):
    gaussian: Gaussian
    precision: Precision
    seen: Scalar
    change: Scalar  # that of the last step, had it been a whole one
    share: Scalar  # of the next step, to take
    number: Array


class Variational(Laplace):
    """For a model without hyperparameters, or for one value of them."""

    name = "variational Gaussian"

    @compiled_method
    def summarise(self, belief: ApproximateBelief, rows: Rows) -> Quadratic:
        return expansion(belief.structure, belief.arms, rows)(
            belief.hyper, belief.gaussian.mean, _averaged(belief, self._truncation(belief))
        )

    def log_prior(self, belief: ApproximateBelief) -> Quadratic:
        if belief.structure.normal_prior:
            return super().log_prior(belief)
        gaussian, log_prior = belief.gaussian, functools.partial(belief.structure.log_prior, belief.hyper)

        def add(total: Quadratic, noise: Array) -> tuple[Quadratic, None]:
            return jax.tree.map(
                lambda a, b: a + b / _PRIOR_DRAWS, total, Quadratic.of(log_prior, gaussian.at(noise))
            ), None

        zero = Quadratic.zero(jax.tree.map(jnp.zeros_like, gaussian.mean))
        return jax.lax.scan(add, zero, jnp.asarray(stratified_noise(_PRIOR_DRAWS, gaussian.mean.flat().size)))[0]

    def fit_in_passes(
        self,
        belief: ApproximateBelief,
        summarise_all: Callable[[ApproximateBelief], Quadratic],
        start: ApproximateBelief,
    ) -> ApproximateBelief:
        return in_passes(self, belief, summarise_all, start, lambda belief: belief.gaussian)

    def from_mode(self, belief: ApproximateBelief, rows: Rows | None, folded: Quadratic) -> ApproximateBelief:
        """The fixed point near a Laplace belief."""
        return self.refined(_bounded(belief) if _is_curved(belief, rows) else belief, rows, folded)

    def refined(self, belief: ApproximateBelief, rows: Rows | None, folded: Quadratic) -> ApproximateBelief:
        """The fixed point near this belief, at its hyperparameters; the belief itself if the iteration fails."""
        structure = belief.structure
        likelihood = None if rows is None else expansion(structure, belief.arms, rows)
        fixed = self.log_prior(belief).plus(folded) if structure.normal_prior else folded
        is_curved = _is_curved(belief, rows)

        def step(state: _Iteration) -> _Iteration:
            here, mean = belief.replace(gaussian=state.gaussian), state.gaussian.mean
            total = fixed.at(mean) if structure.normal_prior else self.log_prior(here).plus(fixed)
            total = (
                total
                if likelihood is None
                else total.plus(likelihood(belief.hyper, mean, _averaged(here, self._truncation(here))))
            )
            precision = jax.tree.map(lambda old, new: old + state.share * (new - old), state.precision, total.precision)
            gaussian, move, _ = Quadratic(mean, total.value, total.gradient, precision, total.weight).normalised()
            before, after = state.gaussian.variance.flat(), gaussian.variance.flat()
            distance = jnp.max(jnp.abs(move.flat()) * jax.lax.rsqrt(jnp.maximum(before, after)))
            change = jnp.maximum(distance, jnp.max(jnp.abs(jnp.log(after / before))) / 2 / state.share)
            gaussian = gaussian.centred_on(mean.plus(move, jnp.minimum(state.share, 4 / distance)))
            # Whole steps are quickest while they shrink fast. Otherwise they swing around the fixed point.
            share = jnp.where(change < state.change, state.share, jnp.maximum(0.7 * state.share, 0.1))
            share = jnp.minimum(share, jnp.where(change < jnp.minimum(state.change / 2, 0.5), 1, 0.5))
            following = _Iteration(gaussian, precision, total.weight, change, share, state.number + 1)
            if not is_curved:
                return following
            # A step toward a curvature that is not concave can widen the belief without bound.
            again = state._replace(share=state.share / 2, number=state.number + 1)
            return jax.tree.map(functools.partial(jnp.where, jnp.max(after / before) < 2), following, again)

        def unfinished(state: _Iteration) -> Array:
            return (state.change > _TOLERANCE) & (state.number < _MOST_ITERATIONS)

        first = belief.gaussian.log_density() if is_curved else Quadratic.zero(belief.gaussian.mean)
        share = jnp.full((), 0.5 if is_curved else 1.0)
        start = _Iteration(
            belief.gaussian, first.precision, belief.seen, jnp.full((), jnp.inf), share, jnp.zeros((), int)
        )
        end = jax.lax.while_loop(unfinished, step, start)
        found = belief.replace(gaussian=end.gaussian, fitted=end.gaussian.mean, seen=end.seen, drift=jnp.zeros(()))
        if structure.is_funnel or is_curved:  # The mode is nothing to fall back on.
            return found
        return jax.tree.map(functools.partial(jnp.where, end.change < 1), found, belief)

    def _truncation(self, belief: ApproximateBelief) -> float:
        return _TRUNCATION

    def _fitted(
        self, belief: ApproximateBelief, rows: Rows | None, folded: Quadratic, move_hypers: bool
    ) -> ApproximateBelief:
        structure = belief.structure
        if structure.is_funnel:
            return self.refined(_narrowed(belief), rows, folded)
        if rows is None and structure.normal_prior:
            return at_mode(belief, None, folded, move_hypers)
        if rows is None or structure.multimodal or not structure.is_glm:
            return self.from_mode(at_mode(belief, rows, folded, move_hypers), rows, folded)
        # A belief that has learned these rows one by one is nearer the fixed point than the mode is.
        is_near = (belief.drift < 6) & jnp.isclose(belief.seen, folded.weight + rows.weight.sum())
        start = jax.lax.cond(is_near, lambda: belief, lambda: at_mode(belief, rows, folded, move_hypers))
        return self.refined(start, rows, folded)

    def _settled(
        self, belief: ApproximateBelief, row: Expanded, move: Indices, weights: Array
    ) -> tuple[Indices, Array]:
        def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            mean, precision, _, number = state
            _, slope, curvature = _averaged_along(row, mean, jax.lax.rsqrt(precision), self._truncation(belief))
            wanted = 1 + jnp.maximum(curvature[0], 0)
            move = (slope - mean) / jnp.maximum(wanted, precision)
            change = jnp.maximum(jnp.abs(move) * jnp.sqrt(precision), jnp.abs(wanted / precision - 1)).sum()
            is_close = change < 0.2
            precision = jnp.where(is_close, wanted, precision * (wanted / precision) ** 0.4)
            return mean + move, precision, is_close | jnp.isnan(change), number + 1

        start = (move, 1 + weights, jnp.asarray(False), jnp.zeros((), int))
        mean, precision, _, _ = jax.lax.while_loop(lambda state: ~state[2] & (state[3] < 30), step, start)
        is_good = jnp.isfinite(mean + precision)
        return jnp.where(is_good, mean, move), jnp.where(is_good, precision - 1, weights)


def in_passes[B: Parametric, E: Evidence](
    inference: Summing[B, E],
    belief: B,
    summarise_all: Callable[[B], E],
    start: B,
    gaussian: Callable[[B], Gaussian],
) -> B:
    """`Summing.fit_in_passes` for a variational belief: one pass for each step toward the fixed point."""
    known, evidence = inference.evidence(belief), None
    for number in range(_MOST_ITERATIONS):
        found = summarise_all(start)
        evidence = found if evidence is None or number < 4 else (evidence + found) * 0.5
        before, start = gaussian(start), checked(inference.refit(start, None, known + evidence))
        after = gaussian(start)
        moves = after.mean.plus(before.mean, -1).flat() / jnp.sqrt(after.variance.flat())
        if jnp.abs(moves).max() < 0.1:
            break
    return start


def _is_curved(belief: ApproximateBelief, rows: Rows | None) -> bool:
    """Whether the rows may confine the parameters to a curve, as they do the factors of a product."""
    return belief.structure.reward_indices > 1 and rows is not None


def _bounded(belief: ApproximateBelief) -> ApproximateBelief:
    """The belief, made narrower than the prior in every direction.

    At the mode of a product, such as u · v, turning both factors changes nothing, so there is no curvature that way.
    """
    density, (shared, own) = belief.gaussian.log_density(), belief.prior_variance
    precision = density.precision
    precision = precision._replace(
        shared=precision.shared + jnp.diag(2 / shared), own=precision.own + jnp.diag(2 / own[0])
    )
    return belief.replace(gaussian=dataclasses.replace(density, precision=precision).normalised()[0])


def _narrowed(belief: ApproximateBelief) -> ApproximateBelief:
    """The belief; or if it has no spread yet, as before its prior is fitted, one with a small spread."""
    shared, root, blocks, _ = belief.gaussian

    def filled(root: Array) -> Array:
        return jnp.where(root.any(), root, 0.1 * jnp.eye(root.shape[-1]))

    return belief.replace(gaussian=Gaussian(shared, filled(root), blocks._replace(root=filled(blocks.root))))


def _averaged(belief: ApproximateBelief, truncation: float) -> Term:
    """A row's log likelihood as the quadratic that has its mean value, slope and curvature under the belief."""

    def term(hyper: Hyper, row: Rows, play: Play) -> Callable[[Indices], Scalar]:
        marginal = belief.marginal(play, belief.gaussian.block(play.position))
        expanded = functools.partial(derivatives, belief.structure.row_likelihood(hyper, row, play))
        root, centre = root_and_inverse(marginal.covariance)[0], marginal.mean
        if len(centre) == 1:
            value, slope, curvature = _averaged_along(expanded, centre, root[0], truncation)
        else:
            nodes, weights = quadrature(len(centre), fine=False)
            found = jax.vmap(expanded)(centre + times(root, nodes))
            value, slope, curvature = (jnp.tensordot(weights, part, 1) for part in found)
        return lambda at: value + jnp.sum((at - centre) * (slope - times(curvature, at - centre) / 2))

    return term


def _averaged_along(expanded: Expanded, mean: Indices, sd: Array, truncation: float) -> tuple[Scalar, Indices, Array]:
    """The same means for a single index."""
    nodes, weights = normal_quadrature(_NODES)
    slopes, curvatures = (part.ravel() for part in jax.vmap(expanded)(mean + sd * nodes[:, None])[1:])
    # The value is needed only to show a failure, and would cost a logarithm at each node.
    value, slope, curvature = expanded(mean)[0], jnp.sum(weights * slopes), jnp.sum(weights * curvatures)
    excess = jnp.sum(weights * (slopes - slope) ** 2) / jnp.maximum((curvature * sd[0]) ** 2, 1e-300)
    is_cut = (curvatures.min() >= 0) & (curvature * sd[0] > 1e-12 * jnp.abs(slope))
    factor = jnp.where(is_cut, jnp.clip(excess**truncation, 1, _MOST_TRUNCATION), 1)
    return value, slope[None], (factor * curvature)[None, None]
