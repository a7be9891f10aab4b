"""What one pull is expected to tell about a play's indices, where the likelihood is compound."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayesbandits.beliefs.structure import Hyper, Indices, Play, outcome_moments
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.likelihood import Likelihood

# Both values of a yes-or-no outcome that later ones read are followed, up to this many cases in all.
_MOST_CASES = 8


def signals(
    joint: Joint, likelihood: Callable[[Hyper, Indices, Play], Likelihood], hyper: Hyper, indices: Indices, play: Play
) -> Float[Array, "signals indices"]:
    """Rows g for which a pull is like seeing each `g @ indices` with standard normal noise.

    Each is an outcome's slope over its sd (Gauss-Newton), in one case of the earlier outcomes, times the root of that
    case's chance and weight. So an order's value tells little where few buy. Other earlier outcomes are at their means.
    """
    cases, rows = [(jnp.ones(()), jnp.full(len(joint.outcomes), jnp.nan))], []
    for at in joint.order:

        def moments(indices: Indices, outcomes: Array, at: int = at) -> tuple[Array, tuple[Array, Array]]:
            stated = likelihood(hyper, indices, play._replace(outcomes=outcomes.at[at].set(1)))
            mean, variance = outcome_moments(densities.uncensored(stated.laws[at]))
            # A site that is masked for good may stand for what a factor learns from.
            return mean, (variance, jnp.ones(()) if at in joint.unscored else stated.weights[at])

        following, is_read = [], at in joint.read_outcomes(joint.stated.likelihood.laws, joint.stated.scales)
        branches = is_read and joint.is_binary(at) and 2 * len(cases) <= _MOST_CASES
        for chance, outcomes in cases:
            (mean, (variance, weight)), slope = jax.value_and_grad(moments, has_aux=True)(indices, outcomes)
            row = slope * jnp.sqrt(chance * weight / variance)
            rows += [jnp.where(jnp.isfinite(row).all(), row, 0)] * (at in joint.informative)
            if branches:
                mean = jnp.nan_to_num(mean, nan=0.5)
                following += [(chance * (1 - mean), outcomes.at[at].set(0)), (chance * mean, outcomes.at[at].set(1))]
            else:
                following.append((chance, outcomes.at[at].set(jnp.round(mean) if joint.is_whole(at) else mean)))
        cases = following
    return jnp.stack(rows or [jnp.zeros_like(indices)])
