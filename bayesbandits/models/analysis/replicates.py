"""Draws of a play's outcomes, each given those that the function states before it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.structure import Play, Values
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.joint import Joint

type Sampler = Callable[[dist.Distribution, PRNGKeyArray], Array]


class Drawn(NamedTuple):
    """One draw of every outcome."""

    outcomes: Float[Array, " outcomes"]
    is_masked: Bool[Array, " outcomes"]  # in this row, as an order's value is where nothing was bought


def sample(law: dist.Distribution, key: PRNGKeyArray) -> Array:
    """NumPyro's own draw; for a flat distribution, which has none, a possible value."""
    return densities.Range.of(law).inside() if densities.is_flat(law) else law.sample(key)


def drawn_outcomes(joint: Joint, values: Values, play: Play, key: PRNGKeyArray, sampler: Sampler) -> Drawn:
    """Draw the outcomes at these values of the latent sites. Factors are not taken into account.

    NumPyro draws a censored outcome from its base distribution. So that the row agrees with itself, a flag that the
    model gives no chance of its own is then set to say that it was not censored.
    """
    stated, outcomes = joint.stated, jnp.full(len(joint.outcomes), jnp.nan)
    for at, own_key in zip(joint.order, jax.random.split(key, len(joint.order)), strict=True):
        law = stated.likelihood.laws[at]
        if (censoring := densities.censoring(law)) is not None:
            for flag in filter(lambda flag: is_bare_flag(joint, flag), joint.read_outcomes(censoring.censored)):
                is_censored = joint.at(censoring.censored, values, play._replace(outcomes=outcomes)).reshape(())
                outcomes = outcomes.at[flag].set(jnp.where(is_censored, 1 - outcomes[flag], outcomes[flag]))
        drawn = sampler(joint.at(law, values, play._replace(outcomes=outcomes)), own_key)
        outcomes = outcomes.at[at].set(jnp.asarray(drawn, float).reshape(()))
    scales = joint.at(stated.scales, values, play._replace(outcomes=outcomes))
    masked = [scale is not None and at not in joint.unscored and scale == 0 for at, scale in enumerate(scales)]
    return Drawn(outcomes, jnp.array(masked))


def is_bare_flag(joint: Joint, outcome: int) -> bool:
    """Whether the outcome at this place is a yes or no that the model only reads, and does not explain."""
    return outcome not in joint.informative and joint.is_binary(outcome)
