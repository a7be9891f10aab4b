"""The Laplace belief: a normal at the posterior's mode, for any differentiable model."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs import hyper as hyperparameters
from bayesbandits.beliefs.arrow import Block, Gaussian, Params, Quadratic, Scalar, times, transposed_times
from bayesbandits.beliefs.indexed import Indexed, Marginal
from bayesbandits.beliefs.likelihood import derivatives, expansion
from bayesbandits.beliefs.newton import Probe, eigen, maximise, root_and_inverse
from bayesbandits.beliefs.protocol import Rows
from bayesbandits.beliefs.structure import Hyper, Indices, Play, Structure
from bayesbandits.numerics import in_float64, make_key, pytree

# Old rows were linearised where the belief stood at its last refit. If it has moved z standard deviations since,
# and their curvature has changed by a share c, the mode is off by about z c / 2 standard deviations.
_DRIFT = 0.4


class Fit(NamedTuple):
    """The Laplace approximation at fixed hyperparameters."""

    gaussian: Gaussian
    log_det: Scalar  # of the covariance's root
    log_marginal: Scalar
    seen: Scalar


@pytree
class Laplace(Indexed):
    """A normal at the mode of the parameters, given hyperparameters at the mode of their marginal posterior.

    Each row is solved to the mode by damped Newton steps in the space of its indices. `refit` then linearises all
    rows again at one point, and moves the hyperparameters.
    """

    hyper_root: Float[Array, "hypers hypers"]
    fitted: Params  # the mean at the last refit
    prior_variance: Params  # of each parameter; `own` has one row for all arms
    drift: Scalar

    relinearises: ClassVar[bool] = True

    @staticmethod
    @in_float64
    @functools.partial(jax.jit, static_argnums=0)
    def of(structure: Structure, arms: Array) -> "Laplace":  # Quoted, since jit reads it at once.
        """The prior."""
        hyper, start = structure.start()
        _, border, own = Quadratic.zero(start).precision
        gaussian = Gaussian(start.shared, jnp.zeros((start.shared.size,) * 2), Block(start.own, border, own))
        zero = jnp.zeros(())
        belief = Laplace(arms, structure, gaussian, hyper, zero, jnp.eye(hyper.size), start, start, zero)
        belief = belief._refitted(None, Quadratic.zero(start), move_hypers=True)
        shared, own = belief.gaussian.variance
        return belief.replace(prior_variance=Params(shared, own.mean(0, keepdims=True)))

    def condition(self, row: Rows) -> Self:
        play = self.structure.play(self.arms, row.context, row.arm, row.value)
        row = self.structure.weighted(row, play)
        marginal = self._marginal(play, self.gaussian.block(row.arm))
        root, inverse = root_and_inverse(marginal.covariance)
        count, counted = self.structure.indices, row.weight != 0
        unresolved = self._unresolved(play)

        def expanded(move: Indices) -> tuple[Scalar, Indices, Array]:
            """The row's log likelihood, in units in which the belief about its indices is standard normal."""

            def log_likelihood(move: Indices) -> Scalar:
                indices = marginal.mean + times(root, move)
                total = self.structure.log_likelihood(self.hyper, indices, play, row.outcome)
                return total - jnp.log1p(unresolved(indices)) / 2 if unresolved else total

            return jax.tree.map(
                lambda part: jnp.where(counted, row.weight * part, 0), derivatives(log_likelihood, move)
            )

        def probe(move: Indices, _: object) -> Probe:
            value, gradient, curvature = expanded(move)
            bends, axes = eigen(curvature)
            step = times(axes, transposed_times(axes, gradient - move) / jnp.maximum(jnp.abs(1 + bends), 0.1))
            reach = (3 + 2 * jnp.sqrt(jnp.sum(move**2))) / jnp.sqrt(jnp.sum(step**2))
            decrement = jnp.sum(step * (gradient - move))
            return Probe(value - jnp.sum(move**2) / 2, step * jnp.minimum(reach, 1), decrement, (bends, axes))

        # Off centre, since the mean of a product of parameters is a saddle.
        start = jnp.asarray(0.1 * np.cos(np.arange(count)) * (count > 1))
        move, found = maximise(probe, start, (jnp.full(count, jnp.nan), jnp.eye(count)))
        (bends, axes), move = found.extra, jnp.where(counted, move + found.step, 0)
        weights, observed = jnp.maximum(bends, 0), bends.sum()
        if count > 1 and unresolved is None:
            # One row's own curvature is mostly noise here, so it gives its expected information (Gauss-Newton).
            signal, variance = self._signal(play, marginal._replace(mean=marginal.mean + times(root, move)))
            signal = transposed_times(root, signal)
            information = jnp.where(counted, row.weight / variance * signal * signal[:, None], 0)
            weights, axes = eigen(information + 0 * observed)  # NaN, if the search has failed

        def tilt(gaussian: Gaussian, along: tuple[Array, Array]) -> tuple[Gaussian, None]:
            axis, weight = along
            on_shared, on_own = (
                transposed_times(part, transposed_times(inverse, axis)) for part in marginal.design[1:]
            )
            return gaussian.tilted(row.arm, on_shared, on_own, (1 + weight) * jnp.sum(axis * move), weight), None

        gaussian, _ = jax.lax.scan(tilt, self.gaussian, (axes.T, weights), unroll=count <= 4 or 1)
        offset, on_shared, on_own = marginal.design
        fitted = offset + times(on_shared, self.fitted.shared) + times(on_own, jnp.asarray(self.fitted.own)[row.arm])
        before = times(inverse, fitted - marginal.mean)
        then, now = jnp.trace(expanded(before)[2]), observed
        change = 2 * jnp.abs(then - now) / (jnp.abs(then) + jnp.abs(now) + 1e-300)
        drift = jnp.nan_to_num(change * jnp.sqrt(jnp.sum((move - before) ** 2)))
        return self.replace(gaussian=gaussian, seen=self.seen + row.weight, drift=jnp.maximum(self.drift, drift))

    @property
    def drifted(self) -> Bool[Array, ""]:
        return self.drift > _DRIFT

    @jax.jit
    def refit(self, rows: Rows | None, folded: Quadratic) -> Self:
        belief = self._refitted(rows, folded, move_hypers=rows is not None)
        return belief if rows is not None else belief.replace(fitted=self.fitted, drift=self.drift)

    def moved_to(self, prior: Self) -> Self:
        evidence = self.carried_to(self.evidence(), prior)
        moved = prior.replace(hyper=self.hyper, hyper_root=self.hyper_root, fitted=evidence.centre)
        return moved.centred_on(evidence.centre).refit(None, evidence)

    def centred_on(self, mean: Params) -> Self:
        """This belief with its mean moved."""
        return self.replace(gaussian=self.gaussian.centred_on(mean))

    def fitter(self, rows: Rows | None, folded: Quadratic) -> Callable[[Hyper, Fit], Fit]:
        """The function that fits the parameters at given hyperparameters, starting from an earlier fit."""
        structure = self.structure
        likelihood = None if rows is None else expansion(structure, self.arms, rows)

        def fit(hyper: Hyper, earlier: Fit) -> Fit:
            def term(hyper: Hyper, row: Rows, play: Play) -> Callable[[Indices], Scalar]:
                unresolved = self.replace(gaussian=earlier.gaussian, hyper=hyper)._unresolved(play)
                exact = structure.row_likelihood(hyper, row, play)
                return lambda indices: exact(indices) - unresolved(indices) / 2 if unresolved else exact(indices)

            start = earlier.gaussian.mean
            log_prior = functools.partial(Quadratic.of, functools.partial(structure.log_prior, hyper))
            fixed = log_prior(start).plus(folded) if structure.normal_prior else folded

            def probe(point: Params, _: Fit) -> Probe:
                total = fixed.at(point)
                total = total if structure.normal_prior else total.plus(log_prior(point))
                total = total if likelihood is None else total.plus(likelihood(hyper, point, term))
                gaussian, step, log_det = total.normalised()
                gain = total.gradient.dot(step)
                return Probe(
                    total.value, step, gain, Fit(gaussian, log_det, total.value + gain / 2 + log_det, total.weight)
                )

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

    def at_mean(self, rows: Rows) -> Self:
        """The same normal moved from the posterior's mode toward its mean, by the rows' third derivatives.

        The shift is Σ ∇ Σ_rows ℓ''(η) v / 2, where v is the variance of the row's index η (Lindley, 1980).
        """
        if self.structure.indices > 1:
            return self

        def term(hyper: Hyper, row: Rows, play: Play) -> Callable[[Indices], Scalar]:
            variance = self._marginal(play, self.gaussian.block(row.arm)).covariance[0, 0]
            exact = self.structure.row_likelihood(hyper, row, play)
            return lambda indices: -derivatives(exact, indices)[2][0, 0] * variance / 2

        mode = self.gaussian.mean
        shift = self.gaussian.covariance_times(
            expansion(self.structure, self.arms, rows)(self.hyper, mode, term).gradient
        )
        # The expansion overshoots where a vague prior has met few rows. No unimodal mean lies much further out.
        size = jnp.sqrt(
            jnp.hstack([(a**2 / b).ravel() for a, b in zip(shift, self.gaussian.variance, strict=True)]).max()
        )
        return self.centred_on(mode.plus(shift, jnp.minimum(1, 1 / size)))

    def frozen_by(self, folded: Quadratic) -> Bool[Array, ""]:
        """Whether the hyperparameters must stay put, since moving them would change what this evidence means."""
        blocks = folded.precision.own if self.structure.own else folded.precision.shared
        return self.structure.rescaling & jnp.any(blocks != 0)

    @property
    def current_fit(self) -> Fit:
        """This belief, as the start of a search."""
        return Fit(self.gaussian, jnp.zeros(()), jnp.zeros(()), self.seen)

    def _refitted(self, rows: Rows | None, folded: Quadratic, move_hypers: bool) -> Self:
        fit, frozen = self.fitter(rows, folded), self.frozen_by(folded)

        def search(start: tuple[Hyper, Array, Params]) -> tuple[Hyper, Array, Fit]:
            hyper, root, point = start
            first = self.centred_on(point).current_fit
            if self.structure.hypers and move_hypers:
                return hyperparameters.optimise(fit, hyper, root, first, frozen)
            return hyper, root, fit(hyper, first)

        here = (self.hyper, self.hyper_root, self.gaussian.mean)
        if self.structure.multimodal and rows is not None:
            # Early rows may have led to a poor mode, so the search also starts afresh. Both start off any saddle.
            nudge = self.gaussian.sample(make_key(0), 0.1)[0].plus(self.gaussian.mean, -1)
            hyper, centre = self.structure.start()
            afresh = (
                jnp.where(frozen, self.hyper, hyper),
                jnp.where(frozen, self.hyper_root, jnp.eye(hyper.size)),
                centre,
            )
            hypers, roots, points = jax.tree.map(lambda *both: jnp.stack(both), here, afresh)
            both = jax.lax.map(search, (hypers, roots, points.plus(nudge)))
            marginals = jnp.nan_to_num(both[2].log_marginal, nan=-jnp.inf)
            hyper, root, found = jax.tree.map(lambda pair: pair[(marginals[1] > marginals[0] + 0.1).astype(int)], both)
        else:
            hyper, root, found = search(here)
        changes = {"gaussian": found.gaussian, "fitted": found.gaussian.mean, "seen": found.seen}
        return self.replace(hyper=hyper, hyper_root=root, drift=jnp.zeros(()), **changes)

    def _unresolved(self, play: Play) -> Callable[[Indices], Scalar] | None:
        """The variance of a play's location, in squared scales, if the indices move the outcome's scale too.

        The joint mode would fit an arm's first outcomes exactly and shrink its scale to nothing. Charging for this
        variance integrates the location out instead.
        """
        parameters = self.structure.location_and_scale
        if parameters is None:
            return None
        marginal = self._marginal(play, self.gaussian.block(play.position))
        slope = jax.grad(lambda indices: parameters(self.hyper, indices, play)[0].sum())(marginal.mean)
        variance = jnp.sum(slope * times(marginal.covariance, slope))
        return lambda indices: variance / parameters(self.hyper, indices, play)[1].sum() ** 2

    def _near(self, function: Callable[[Indices], Scalar], marginal: Marginal, count: int) -> Callable[[Array], Scalar]:
        """The function with its curvature faded as far as the data have narrowed its slope.

        Data may pin a product a · b and leave the factors free. The posterior then follows a curve, while the
        normal follows its tangent, so a plain draw would stray from the product by more than the data allow.
        """
        exact = super()._near(function, marginal, count)
        if count == 1:
            return exact
        centre, slope = jax.value_and_grad(exact)(jnp.zeros(count))
        on_shared, on_own = (transposed_times(part[:count], slope) for part in marginal.design[1:])
        prior = jnp.sum(on_shared**2 * self.prior_variance.shared) + jnp.sum(on_own**2 * self.prior_variance.own)
        now = jnp.sum(slope * times(marginal.covariance[:count, :count], slope))
        kept = jnp.where(now < prior, jnp.sqrt(now / prior), 1)
        return lambda move: kept * exact(move) + (1 - kept) * (centre + jnp.sum(slope * move))
