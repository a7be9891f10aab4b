"""Exact inference for a linear model with normal noise, known or unknown."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from bayesbandits.beliefs.gaussian import Gaussian, Params, Quadratic, Scalar
from bayesbandits.beliefs.linear import LinearBelief, Opening, UnknownNoiseBelief
from bayesbandits.beliefs.structure import Hyper, NoisePrior, Structure
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.likelihood import derivatives
from bayesbandits.inference.normal import NormalInference
from bayesbandits.inference.protocol import Density
from bayesbandits.linalg import times, transposed_times
from bayesbandits.numerics import compiled_method


class LinearGaussian[B: LinearBelief](NormalInference[B]):
    """Known noise: a rank-one update for each row, and one solve for a batch."""

    name = "linear-Gaussian"
    exact = True

    def prior(self, density: Density, arms: ArmTable) -> B:
        structure, zero = density.structure, jnp.zeros(())
        return cast(B, LinearBelief(arms, self, structure, _prior(structure), jnp.zeros(structure.hypers), zero, zero))

    def update(self, belief: B, row: Rows) -> B:
        row, play = belief.structure.weighted_play(belief.arms, row)
        marginal = belief.marginal(play, belief.gaussian.block(row.arm))
        found = derivatives(belief.structure.row_likelihood(belief.hyper, row, play), marginal.mean)
        value, slope, curvature = (jnp.where(row.weight == 0, 0, row.weight * part) for part in found)
        if belief.structure.indices == 1:
            signal, pull, weight = jnp.ones(1), slope[0], curvature[0, 0]
        else:
            signal, variance = belief.signal(play, marginal)
            weight = row.weight / variance
            pull = jnp.where(
                row.weight == 0, 0, weight * (row.outcome - belief.outcome_moments(play, marginal.mean)[0])
            )
        on_shared, on_own = (transposed_times(part, signal) for part in marginal.design[1:])
        growth = 1 + weight * jnp.sum(signal * times(marginal.covariance, signal))
        gaussian = belief.gaussian.tilted(row.arm, on_shared, on_own, pull, weight)
        return belief.replace(
            gaussian=gaussian, seen=belief.seen + row.weight, squares=belief.squares - 2 * value / growth
        )

    def healthy(self, belief: B) -> Bool[Array, ""]:
        return super().healthy(belief) & jnp.isfinite(belief.squares)

    @compiled_method
    def refit(self, belief: B, rows: Rows | None, folded: Quadratic) -> B:  # type: ignore[override]
        total = self.log_prior(belief).plus(folded)
        total = total if rows is None else total.plus(self.summarise(belief, rows))
        gaussian, step, _ = total.normalised()
        squares = jnp.maximum(-2 * total.value - total.gradient.dot(step), 0)
        return belief.replace(gaussian=gaussian, seen=total.weight, squares=squares)

    def log_prior(self, belief: B) -> Quadratic:
        return _prior(belief.structure).log_density().at(belief.gaussian.mean)

    def _log_posterior(self, belief: B) -> Quadratic:
        shape = belief.gaussian.log_density()
        return Quadratic(shape.centre, -belief.squares / 2, shape.gradient, shape.precision, shape.weight)


class NormalInverseGamma(LinearGaussian[UnknownNoiseBelief]):
    """Unknown noise that scales the prior too: the same updates, at a variance of one."""

    name = "normal-inverse-gamma"

    def prior(self, density: Density, arms: ArmTable) -> UnknownNoiseBelief:
        noise = cast(NoisePrior, density.structure.conjugate)
        opening = Opening._make(jnp.zeros(()) for _ in Opening._fields) if noise.anchored else None
        return UnknownNoiseBelief(**vars(super().prior(density, arms)), opening=opening, noise=noise)

    def update(self, belief: UnknownNoiseBelief, row: Rows) -> UnknownNoiseBelief:
        return super().update(_opened(belief, row), row)

    @compiled_method
    def prepared_for(self, belief: UnknownNoiseBelief, rows: Rows) -> UnknownNoiseBelief:
        return _opened(belief, rows)

    def moved_to(self, belief: UnknownNoiseBelief, prior: UnknownNoiseBelief) -> UnknownNoiseBelief:
        evidence = self.carried_to(belief, self.evidence(belief), prior)
        return self.refit(prior.with_opening(belief.opening), None, evidence)

    def sample(self, belief: UnknownNoiseBelief, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        first, second = jax.random.split(key)
        variance = belief.rate / jax.random.gamma(first, belief.shape)
        return belief.noise.power * jnp.log(variance)[None], *belief.gaussian.sample(second, jnp.sqrt(variance))

    def log_prior(self, belief: UnknownNoiseBelief) -> Quadratic:
        prior = _prior(belief.structure)
        prior = prior if belief.opening is None else belief.shifted(prior, belief.opening.origin)
        return prior.log_density().at(belief.gaussian.mean)


@jax.jit(static_argnums=0)
def _prior(structure: Structure) -> Gaussian:
    """The parameters' prior, with any hyperparameter at an unconstrained value of zero."""
    log_prior = functools.partial(structure.log_prior, jnp.zeros(structure.hypers))
    return Quadratic.of(log_prior, structure.start()[1]).normalised()[0]


def _opened(belief: UnknownNoiseBelief, rows: Rows) -> UnknownNoiseBelief:
    """The belief after these rows have been counted toward its origin and unit, if it takes those from the data."""
    return belief if belief.opening is None else belief.with_opening(belief.opening.after(rows))
