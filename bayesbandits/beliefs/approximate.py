"""A normal fitted to the posterior of any differentiable model, by Laplace's method or the variational one."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayesbandits.beliefs.gaussian import Params, Scalar
from bayesbandits.beliefs.normal import Marginal, NormalBelief
from bayesbandits.beliefs.structure import Indices
from bayesbandits.linalg import times, transposed_times
from bayesbandits.numerics import pytree


@pytree
class ApproximateBelief(NormalBelief):
    """A normal over the parameters, given one value of the hyperparameters."""

    hyper_root: Float[Array, "hypers hypers"]  # of their covariance; without columns, they are set from outside
    fitted: Params  # the mean at the last refit
    prior_variance: Params  # of each parameter; `own` has one row for all arms
    drift: Scalar  # how far, in standard deviations, the fit may have strayed since

    def centred_on(self, mean: Params) -> Self:
        """This belief with its mean moved."""
        return self.replace(gaussian=self.gaussian.centred_on(mean))

    def _near(self, function: Callable[[Indices], Scalar], marginal: Marginal, count: int) -> Callable[[Array], Scalar]:
        """The function, blended with its tangent in proportion to how far the data have narrowed its value.

        Data may determine a product a · b and leave the factors free. The posterior then follows a curve, while the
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
