"""Expectations over a play's outcomes, where later ones depend on earlier ones."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from bayesbandits.models.analysis.joint import Joint

_MOST_CASES = 8


def over_cases[T](joint: Joint, visit: Callable[[int, Array], tuple[Array, Array, T]]) -> list[list[tuple[Array, T]]]:
    """For each outcome, what `visit` finds in each case of the earlier outcomes, with the chance of that case.

    Both values of a yes-or-no outcome that later ones read are followed, so that a rare one is not missed.

    Args:
        joint: The model.
        visit: From an outcome's place and the earlier outcomes to its mean, the value to go on with if it is not
            followed both ways, and a result.
    """
    read = joint.read_outcomes(joint.stated.likelihood.laws, joint.stated.scales)
    cases = [(jnp.ones(()), jnp.full(len(joint.outcomes), jnp.nan))]
    found: list[list[tuple[Array, T]]] = [[] for _ in joint.outcomes]
    for at in joint.order:
        following, branches = [], at in read and joint.is_binary(at) and 2 * len(cases) <= _MOST_CASES
        for chance, outcomes in cases:
            mean, value, result = visit(at, outcomes)
            found[at].append((chance, result))
            if branches:
                mean = jnp.nan_to_num(mean, nan=0.5)
                following += [(chance * (1 - mean), outcomes.at[at].set(0)), (chance * mean, outcomes.at[at].set(1))]
            else:
                following.append((chance, outcomes.at[at].set(value)))
        cases = following
    return found
