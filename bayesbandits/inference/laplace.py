"""The Laplace approximation, for any differentiable model."""

import functools
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from bayesbandits.beliefs.approximate import ApproximateBelief
from bayesbandits.beliefs.gaussian import Block, Gaussian, Params, Quadratic, Scalar
from bayesbandits.beliefs.structure import Hyper, HyperEvidence, Indices, Play, Structure
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference import hyper as hyperparameters
from bayesbandits.inference.history import checked
from bayesbandits.inference.hyper import Fit, Fitter
from bayesbandits.inference.likelihood import derivatives, expansion
from bayesbandits.inference.newton import Probe, maximise, python_loop
from bayesbandits.inference.normal import NormalInference
from bayesbandits.inference.protocol import Density
from bayesbandits.linalg import eigen, root_and_inverse, times, transposed_times
from bayesbandits.numerics import compiled_method, make_key

# Old rows were linearised where the belief stood at its last refit. If it has moved z standard deviations since,
# and their curvature has changed by a share c, the mode is off by about z c / 2 standard deviations.
_DRIFT = 0.4

# A row's log likelihood, gradient and negated Hessian, in units in which the belief about its indices is standard.
type Expanded = Callable[[Indices], tuple[Scalar, Indices, Array]]


class Laplace(NormalInference[ApproximateBelief]):
    """Updates for each row by damped Newton steps to the mode, in the space of that row's indices.

    `refit` then linearises all rows again at one point, and moves the hyperparameters.
    """

    name = "Laplace"
    refits = True

    def prior(self, density: Density, arms: ArmTable) -> ApproximateBelief:
        return self.started(arms, density.structure)

    def update(self, belief: ApproximateBelief, row: Rows) -> ApproximateBelief:
        return self.updated(belief, row)[0]

    def updated(self, belief: ApproximateBelief, row: Rows) -> tuple[ApproximateBelief, Scalar]:
        """The belief after a row, and the row's log density under the belief before."""
        row, play = belief.structure.weighted_play(belief.arms, row)
        marginal = belief.marginal(play, belief.gaussian.block(row.arm))
        root, inverse = root_and_inverse(marginal.covariance)
        count, counted = belief.structure.indices, row.weight != 0
        unresolved = _unresolved(belief, play)

        def expanded(move: Indices) -> tuple[Scalar, Indices, Array]:
            """The row's log likelihood, in units in which the belief about its indices is standard normal."""

            def log_likelihood(move: Indices) -> Scalar:
                indices = marginal.mean + times(root, move)
                total = belief.structure.log_likelihood(belief.hyper, indices, play, row.outcome)
                return total - jnp.log1p(unresolved(indices)) / 2 if unresolved else total

            return jax.tree.map(
                lambda part: jnp.where(counted, row.weight * part, 0), derivatives(log_likelihood, move)
            )

        def probe(move: Indices, _: object) -> Probe[Indices, tuple[Array, Array]]:
            value, gradient, curvature = expanded(move)
            bends, axes = eigen(curvature)
            step = times(axes, transposed_times(axes, gradient - move) / jnp.maximum(jnp.abs(1 + bends), 0.1))
            reach = (3 + 2 * jnp.sqrt(jnp.sum(move**2))) / jnp.sqrt(jnp.sum(step**2))
            decrement = jnp.sum(step * (gradient - move))
            return Probe(value - jnp.sum(move**2) / 2, step * jnp.minimum(reach, 1), decrement, (bends, axes))

        # Start away from the mean, which is a saddle point for a product of parameters.
        start = jnp.asarray(0.1 * np.cos(np.arange(count)) * (count > 1))
        move, found = maximise(probe, start, (jnp.full(count, jnp.nan), jnp.eye(count)))
        (bends, axes), move = found.extra, jnp.where(counted, move + found.step, 0)
        weights, observed = jnp.maximum(bends, 0), bends.sum()
        log_density = found.value - jnp.log1p(weights).sum() / 2
        if count == 1:
            move, weights = self._settled(belief, expanded, move, weights)
        elif unresolved is None and belief.structure.signals is None:
            # One row's own curvature is mostly noise here, so it gives its expected information (Gauss-Newton).
            signal, variance = belief.signal(play, marginal._replace(mean=marginal.mean + times(root, move)))
            signal = transposed_times(root, signal)
            information = jnp.where(counted, row.weight / variance * signal * signal[:, None], 0)
            weights, axes = eigen(information + 0 * observed)  # NaN, if the search has failed

        def tilt(gaussian: Gaussian, along: tuple[Array, Array]) -> tuple[Gaussian, None]:
            axis, weight = along
            on_shared, on_own = (
                transposed_times(part, transposed_times(inverse, axis)) for part in marginal.design[1:]
            )
            return gaussian.tilted(row.arm, on_shared, on_own, (1 + weight) * jnp.sum(axis * move), weight), None

        gaussian, _ = jax.lax.scan(tilt, belief.gaussian, (axes.T, weights), unroll=count <= 4 or 1)
        offset, on_shared, on_own = marginal.design
        fitted = (
            offset + times(on_shared, belief.fitted.shared) + times(on_own, jnp.asarray(belief.fitted.own)[row.arm])
        )
        before = times(inverse, fitted - marginal.mean)
        then, now = jnp.trace(expanded(before)[2]), observed
        change = 2 * jnp.abs(then - now) / (jnp.abs(then) + jnp.abs(now) + 1e-300)
        drift = jnp.nan_to_num(change * jnp.sqrt(jnp.sum((move - before) ** 2)))
        drift = jnp.maximum(belief.drift, drift)
        return belief.replace(gaussian=gaussian, seen=belief.seen + row.weight, drift=drift), log_density

    def drifted(self, belief: ApproximateBelief) -> Bool[Array, ""]:
        return belief.drift > _DRIFT

    @compiled_method
    def refit(self, belief: ApproximateBelief, rows: Rows | None, folded: Quadratic) -> ApproximateBelief:  # type: ignore[override]
        refitted = self._fitted(belief, rows, folded, move_hypers=rows is not None)
        return refitted if rows is not None else refitted.replace(fitted=belief.fitted, drift=belief.drift)

    def moved_to(self, belief: ApproximateBelief, prior: ApproximateBelief) -> ApproximateBelief:
        evidence = self.carried_to(belief, self.evidence(belief), prior)
        moved = prior.replace(hyper=belief.hyper, hyper_root=belief.hyper_root, fitted=evidence.centre)
        return self.refit(moved.centred_on(evidence.centre), None, evidence)

    def fit_in_passes(
        self,
        belief: ApproximateBelief,
        summarise_all: Callable[[ApproximateBelief], Quadratic],
        start: ApproximateBelief,
    ) -> ApproximateBelief:
        """One pass for each damped Newton step."""
        known = self.evidence(belief)

        def probe(point: Params, _: Quadratic) -> Probe[Params, Quadratic]:
            here = start.centred_on(point)
            evidence = summarise_all(here).plus(known)
            total = self.log_prior(here).plus(evidence)
            step = _newton_step(total)
            return Probe(total.value, step, total.gradient.dot(step), evidence)

        point, found = maximise(probe, start.gaussian.mean, known, tolerance=1e-4, while_loop=python_loop)
        if not found.value > -math.inf:
            raise ValueError(f"nothing was learned: {self.failure}")
        return checked(self.refit(start.centred_on(point), None, found.extra))

    def sample(self, belief: ApproximateBelief, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        first, second = jax.random.split(key)
        params, log_density = belief.gaussian.sample(first)
        move = times(belief.hyper_root, jax.random.normal(second, belief.hyper.shape))
        return *belief.structure.with_hyper(belief.hyper, params, belief.hyper + move), log_density

    def _settled(
        self, belief: ApproximateBelief, row: Expanded, move: Indices, weights: Array
    ) -> tuple[Indices, Array]:
        """The mean and the added precision of a row's one index, given those at the mode."""
        return move, weights

    def _fitted(
        self, belief: ApproximateBelief, rows: Rows | None, folded: Quadratic, move_hypers: bool
    ) -> ApproximateBelief:
        return at_mode(belief, rows, folded, move_hypers)

    @jax.jit(static_argnums=(0, 2, 3))
    def started(self, arms: ArmTable, structure: Structure, seeks_hypers: bool = True) -> ApproximateBelief:
        """The prior belief. Without `seeks_hypers`, no fit of it moves the hyperparameters."""
        (hyper, start), zero = structure.start(), jnp.zeros(())
        _, border, own = Quadratic.zero(start).precision
        gaussian = Gaussian(start.shared, jnp.zeros((start.shared.size,) * 2), Block(start.own, border, own))
        root = jnp.eye(hyper.size, hyper.size if seeks_hypers else 0)
        belief = ApproximateBelief(arms, self, structure, gaussian, hyper, zero, root, start, start, zero)
        belief = self._fitted(belief, None, Quadratic.zero(start), move_hypers=True)
        shared, own = belief.gaussian.variance
        return belief.replace(prior_variance=Params(shared, own.mean(0, keepdims=True)))


def fitter(
    belief: ApproximateBelief,
    rows: Rows | None,
    folded: Quadratic,
    centred: bool,
    retired: HyperEvidence | None = None,
) -> Fitter:
    """The function that fits the parameters at given hyperparameters, starting from an earlier fit.

    With `centred`, the folded evidence is about the parameters times their `Structure.scales`. `retired` counts
    toward the hyperparameters' marginal.
    """
    structure = belief.structure
    likelihood = None if rows is None else expansion(structure, belief.arms, rows)

    def fit(hyper: Hyper, earlier: Fit) -> Fit:
        def term(hyper: Hyper, row: Rows, play: Play) -> Callable[[Indices], Scalar]:
            unresolved = _unresolved(belief.replace(gaussian=earlier.gaussian, hyper=hyper), play)
            exact = structure.row_likelihood(hyper, row, play)
            return lambda indices: exact(indices) - unresolved(indices) / 2 if unresolved else exact(indices)

        start = earlier.gaussian.mean
        log_prior = functools.partial(Quadratic.of, functools.partial(structure.log_prior, hyper))
        fixed = folded.of_scaled(structure.scales(hyper)) if centred and structure.scaling else folded
        if structure.normal_prior:
            fixed = cast(Laplace, belief.inference).log_prior(belief.replace(hyper=hyper).centred_on(start)).plus(fixed)

        def probe(point: Params, _: Fit) -> Probe[Params, Fit]:
            total = fixed.at(point)
            total = total if structure.normal_prior else total.plus(log_prior(point))
            total = total if likelihood is None else total.plus(likelihood(hyper, point, term))
            gaussian, step, log_det = total.normalised()
            gain = total.gradient.dot(step)
            log_marginal = total.value + gain / 2 + log_det + (0 if retired is None else retired.at(hyper))
            return Probe(total.value, step, gain, Fit(gaussian, log_det, log_marginal, total.weight))

        if likelihood is None and structure.normal_prior:
            return probe(start, earlier).extra
        failed = jax.tree.map(lambda part: jnp.full_like(part, jnp.nan), earlier)
        return maximise(probe, start, failed, 1e-10 if structure.hypers else 1e-7)[1].extra

    def settled(hyper: Hyper, earlier: Fit) -> Fit:
        """Expectation-maximisation: each fit takes the locations' variances from the one before."""

        def moving(state: tuple[Fit, Array, Array]) -> Array:
            return (jnp.abs(state[0].log_det - state[1]) > 1e-3) & (state[2] < 30)

        def again(state: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
            return fit(hyper, state[0]), state[0].log_det, state[2] + 1

        first = earlier._replace(log_det=jnp.full((), 1e300))
        return jax.lax.while_loop(moving, again, (first, jnp.zeros(()), jnp.zeros((), int)))[0]

    return fit if rows is None or structure.location_and_scale is None else settled


def frozen_by(belief: ApproximateBelief, folded: Quadratic, centred: bool) -> Bool[Array, ""]:
    """Whether the hyperparameters must stay fixed, since moving them would change what this evidence means."""
    blocks = folded.precision.own if belief.structure.own else folded.precision.shared
    return (belief.structure.rescaling and not (centred and belief.structure.scaling)) & jnp.any(blocks != 0)


def current_fit(belief: ApproximateBelief) -> Fit:
    """The belief, as the start of a search."""
    return Fit(belief.gaussian, jnp.zeros(()), jnp.zeros(()), belief.seen)


def at_mode(
    belief: ApproximateBelief,
    rows: Rows | None,
    folded: Quadratic,
    move_hypers: bool,
    centred: bool = False,
    retired: HyperEvidence | None = None,
) -> ApproximateBelief:
    """The belief at the posterior's mode, given the prior, the rows and the folded evidence."""
    fit, frozen = fitter(belief, rows, folded, centred, retired), frozen_by(belief, folded, centred)
    stays = frozen | (belief.hyper_root.size < belief.hyper.size)

    def search(start: tuple[Hyper, Array, Params]) -> tuple[Hyper, Array, Fit]:
        hyper, root, point = start
        first = current_fit(belief.centred_on(point))
        if belief.hyper_root.size and move_hypers:
            return hyperparameters.optimise(fit, hyper, root, first, frozen)
        return hyper, root, fit(hyper, first)

    here = (belief.hyper, belief.hyper_root, belief.gaussian.mean)
    if belief.structure.multimodal and rows is not None:
        # Early rows may have led to a poor mode, so the search also starts afresh. Both start off any saddle.
        nudge = belief.gaussian.sample(make_key(0), 0.1)[0].plus(belief.gaussian.mean, -1)
        hyper, centre = belief.structure.start()
        afresh = (
            jnp.where(stays, belief.hyper, hyper),
            jnp.where(stays, belief.hyper_root, jnp.eye(hyper.size, belief.hyper_root.shape[1])),
            centre,
        )
        hypers, roots, points = jax.tree.map(lambda *both: jnp.stack(both), here, afresh)
        both = jax.lax.map(search, (hypers, roots, points.plus(nudge)))
        marginals = jnp.nan_to_num(both[2].log_marginal, nan=-jnp.inf)
        hyper, root, found = jax.tree.map(lambda pair: pair[(marginals[1] > marginals[0] + 0.1).astype(int)], both)
    else:
        hyper, root, found = search(here)
    changes = {"gaussian": found.gaussian, "fitted": found.gaussian.mean, "seen": found.seen}
    return belief.replace(hyper=hyper, hyper_root=root, drift=jnp.zeros(()), **changes)


def _unresolved(belief: ApproximateBelief, play: Play) -> Callable[[Indices], Scalar] | None:
    """The variance of a play's location, in squared scales, if the indices move the outcome's scale too.

    The joint mode would fit an arm's first outcomes exactly and shrink its scale to nothing. Penalising this
    variance integrates the location out instead.
    """
    parameters = belief.structure.location_and_scale
    if parameters is None:
        return None
    marginal = belief.marginal(play, belief.gaussian.block(play.position))
    slope = jax.grad(lambda indices: parameters(belief.hyper, indices, play)[0].sum())(marginal.mean)
    variance = jnp.sum(slope * times(marginal.covariance, slope))
    return lambda indices: variance / parameters(belief.hyper, indices, play)[1].sum() ** 2


_newton_step = jax.jit(lambda total: total.normalised()[1])
