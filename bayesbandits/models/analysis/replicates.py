"""Draws of a play's outcomes, each given those that the function states before it."""

from collections.abc import Callable, Mapping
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


def drawn_outcomes(
    joint: Joint, values: Values, play: Play, key: PRNGKeyArray, sampler: Sampler, limits: Mapping[int, Array]
) -> Drawn:
    """Draw the outcomes at these values of the latent sites. Factors are not taken into account.

    NumPyro draws a censored outcome from its base distribution. `limits` has a limit for each such outcome, by its
    place. A draw beyond a finite one is replaced by it, and the outcome's `censoring_flag` is set to say which it was.
    """
    stated, outcomes = joint.stated, jnp.full(len(joint.outcomes), jnp.nan)
    for at, own_key in zip(joint.order, jax.random.split(key, len(joint.order)), strict=True):
        law = stated.likelihood.laws[at]
        drawn = sampler(joint.at(law, values, play._replace(outcomes=outcomes)), own_key)
        drawn = jnp.asarray(drawn, float).reshape(())
        if (censoring := densities.censoring(law)) is not None:
            limit, flag = limits[at], censoring_flag(joint, at)
            # NumPyro scores a censored outcome by P(X > limit) on the right, and by P(X <= limit) on the left.
            is_beyond = drawn > limit if isinstance(censoring, dist.RightCensoredDistribution) else drawn <= limit
            is_censored = is_beyond & jnp.isfinite(limit)
            says = joint.at(censoring.censored, values, play._replace(outcomes=outcomes)).reshape(()) != 0
            outcomes = outcomes.at[flag].set(jnp.where(says == is_censored, outcomes[flag], 1 - outcomes[flag]))
            drawn = jnp.where(is_censored, limit, drawn)
        outcomes = outcomes.at[at].set(drawn)
    scales = joint.at(stated.scales, values, play._replace(outcomes=outcomes))
    masked = [scale is not None and at not in joint.unscored and scale == 0 for at, scale in enumerate(scales)]
    return Drawn(outcomes, jnp.array(masked))


def censored_outcomes(joint: Joint) -> list[int]:
    """The places of the outcomes whose distribution is censored."""
    return [at for at, law in enumerate(joint.stated.likelihood.laws) if densities.censoring(law) is not None]


def censoring_flag(joint: Joint, outcome: int) -> int | None:
    """The place of the bare flag that says whether this outcome is censored; None if something else says so."""
    censoring = densities.censoring(joint.stated.likelihood.laws[outcome])
    flags = [] if censoring is None else joint.read_outcomes(censoring.censored)
    return flags[0] if len(flags) == 1 and is_bare_flag(joint, flags[0]) else None


def is_bare_flag(joint: Joint, outcome: int) -> bool:
    """Whether the outcome at this place is a yes or no that the model only reads, and does not explain."""
    return outcome not in joint.informative and joint.is_binary(outcome)
