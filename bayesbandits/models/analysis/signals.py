"""What one pull is expected to tell about a play's indices, where the likelihood is compound."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayesbandits.beliefs.structure import Hyper, Indices, Play, outcome_moments
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.cases import over_cases
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.likelihood import Likelihood


def signals(
    joint: Joint, likelihood: Callable[[Hyper, Indices, Play], Likelihood], hyper: Hyper, indices: Indices, play: Play
) -> Float[Array, "signals indices"]:
    """Rows g for which a pull is like seeing each `g @ indices` with standard normal noise.

    Each is an outcome's slope over its sd (Gauss-Newton), in one case of the earlier outcomes, times the root of that
    case's chance and weight. So an order's value tells little where few buy. Other earlier outcomes are at their means.
    """

    def visit(at: int, outcomes: Array) -> tuple[Array, Array, Indices]:
        def moments(indices: Indices) -> tuple[Array, Array]:
            stated = likelihood(hyper, indices, play._replace(outcomes=outcomes.at[at].set(1)))
            mean, variance = outcome_moments(densities.uncensored(stated.laws[at]))
            # A site that is never scored may stand for what a factor learns from.
            return mean, (1 if at in joint.unscored else stated.weights[at]) / variance

        (mean, precision), slope = jax.value_and_grad(moments, has_aux=True)(indices)
        return mean, jnp.round(mean) if joint.is_whole(at) else mean, slope * jnp.sqrt(precision)

    found = over_cases(joint, visit)
    rows = [jnp.sqrt(chance) * row for at in sorted(joint.informative) for chance, row in found[at]]
    return jnp.stack([jnp.where(jnp.isfinite(row).all(), row, 0) for row in rows] or [jnp.zeros_like(indices)])
