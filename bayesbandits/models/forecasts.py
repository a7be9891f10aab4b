"""Each arm's forecast of every one of a model's several outcomes, from draws of a belief."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, Context, Moments
from bayesbandits.beliefs.structure import Play, Values, outcome_moments, over_arms
from bayesbandits.data.records import ArmTable
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.cases import over_cases
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.replicates import sample
from bayesbandits.models.model import Model
from bayesbandits.numerics import in_float64, make_key, threefry_key

_DRAWS, _FEWEST_DRAWS = 4096, 256
_MOST_NUMBERS = 20_000_000


@in_float64
def outcome_forecasts(model: Model, belief: Belief, context: np.ndarray) -> Moments:
    """The mean and sd of each next outcome, shaped (arms, outcomes), from draws with a fixed seed.

    One that may be masked is forecast given that it is not, and a censored one before censoring. Both figures are NaN
    for an outcome that the model reads but does not explain.
    """
    size = belief.n_arms * len(model.outcomes) + sum(math.prod(site.shape) for site in model.sites.values())
    count = int(np.clip(_MOST_NUMBERS // size, _FEWEST_DRAWS, _DRAWS))
    values = model.posterior_draws(belief, make_key(0), count).values
    return _forecasts(model.joint, values, belief.arms, context, jax.random.split(threefry_key(make_key(1)), count))


@functools.partial(jax.jit, static_argnums=0)
def _forecasts(joint: Joint, values: Values, arms: ArmTable, context: Context, keys: PRNGKeyArray) -> Moments:
    def of_play(play: Play) -> Moments:
        moments = []
        for found in jax.vmap(functools.partial(_in_each_case, joint, play))(values, keys):
            weight, means, variances = found.reshape(-1, 3).T
            means, variances = (jnp.where(weight > 0, part, 0) for part in (means, variances))
            mean = jnp.average(means, weights=weight)
            moments.append([mean, jnp.sqrt(jnp.average(variances + (means - mean) ** 2, weights=weight))])
        return Moments(*jnp.array(moments).T)

    return over_arms(of_play, arms, context)


def _in_each_case(joint: Joint, play: Play, values: Values, key: PRNGKeyArray) -> list[Float[Array, "cases 3"]]:
    """For each outcome and each case of the earlier ones: the chance of seeing it so, its mean and its variance."""
    stated = joint.stated

    def visit(at: int, outcomes: Array) -> tuple[Array, Array, Array]:
        law, scale = joint.at((stated.likelihood.laws[at], stated.scales[at]), values, play._replace(outcomes=outcomes))
        mean, variance = outcome_moments(densities.uncensored(law))
        is_seen = at in joint.informative if at in joint.unscored else scale is None or scale != 0
        return mean, sample(law, jax.random.fold_in(key, at)), jnp.array([is_seen, mean, variance])

    return [jnp.stack([found.at[0].mul(chance) for chance, found in cases]) for cases in over_cases(joint, visit)]
