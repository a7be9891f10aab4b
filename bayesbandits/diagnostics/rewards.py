"""Posterior draws of each arm's expected reward, for any model."""

import functools
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Values
from bayesbandits.data import TableLike
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.diagnostics.labelled import arm_coordinate, site_dataset
from bayesbandits.diagnostics.outcomes import StaticModel, latent_only, spread_positions
from bayesbandits.inference.protocol import Draws
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model

Contexts = Float[np.ndarray, "contexts *arms width"]
RewardDraws = Float[np.ndarray, "draws contexts live_arms"]

# Draws are made in batches of this size, so that the belief's sampler is compiled only once.
DRAWS = 1000
_TYPICAL_CONTEXTS = 32
_RECENT_ROWS = 2000
_NUMBERS_IN_MEMORY = 10_000_000


def encode_contexts(model: BaseModel, context: TableLike) -> Contexts:
    """One round's context in any form that `choose` takes, or else many rounds' contexts."""
    if model.schema.is_many(context, model.arms.live):
        return model.schema.encode_many(context, model.arms.live)
    try:
        return model.schema.encode_one(context, model.arms.live)[None]
    except ValueError as error:
        try:
            return model.schema.encode_many(context, model.arms.live)
        except ValueError:
            raise error from None


def contexts_or_recent(model: BaseModel, context: TableLike, rows: Rows, count: int = _TYPICAL_CONTEXTS) -> Contexts:
    """The given contexts, or by default a sample of the recent ones."""
    if context is not None or not model.schema.width or not len(rows.arm):
        return encode_contexts(model, context)
    recent = np.asarray(rows.context)[-_RECENT_ROWS:]
    return recent[spread_positions(len(recent), count)]


def count_parameters(model: BaseModel) -> int:
    """The number of scalars in the latent sites; zero for a model that has no sites."""
    sites = model.sites.values() if isinstance(model, Model) else ()
    return sum(math.prod(site.shape) for site in sites if site.latent)


def affordable_draws(model: BaseModel) -> int:
    """`DRAWS`, or as many as fit in memory for a model with very many parameters or arms."""
    size = count_parameters(model) + _TYPICAL_CONTEXTS * len(model.arms)
    return min(DRAWS, max(100, _NUMBERS_IN_MEMORY // size))


def drawn[T](draw: Callable[[PRNGKeyArray, int], T], model: BaseModel, key: PRNGKeyArray, count: int) -> T:
    """`count` draws as NumPy arrays, made in batches of one size, which bounds the memory and the compiles."""
    size, whole = affordable_draws(model), None
    for start in range(0, count, size):
        batch = draw(jax.random.fold_in(key, start), size)
        if whole is None:
            whole = jax.tree.map(lambda part: np.empty((count, *part.shape[1:]), part.dtype), batch)
        for array, part in zip(jax.tree.leaves(whole), jax.tree.leaves(batch), strict=True):
            array[start : start + size] = np.asarray(part)[: count - start]
    return cast(T, whole)


def posterior_draws(model: Model, belief: Belief, key: PRNGKeyArray, count: int) -> Draws:
    """Any number of draws of the sites."""
    return drawn(lambda key, size: model.posterior_draws(belief, key, size), model, key, count)


def rewards_from_sites(model: Model, values: Values, contexts: Contexts) -> RewardDraws:
    """The expected rewards that these draws of the sites imply."""
    draws = _from_sites(StaticModel.of(model), latent_only(model, values), contexts, model.arms.table)
    return np.asarray(draws)[..., model.arms.live.positions]


def rewards_from_belief(model: BaseModel, belief: Belief, key: PRNGKeyArray, n: int, contexts: Contexts) -> RewardDraws:
    """Draws through the `Belief` protocol alone, which serves a model without sites."""
    return np.asarray(_from_belief(belief, jax.random.split(key, n), contexts))[..., model.arms.live.positions]


def values_and_rewards(
    model: BaseModel, belief: Belief, key: PRNGKeyArray, contexts: Contexts
) -> tuple[Values, RewardDraws]:
    """One batch of posterior draws: of the sites, if the model has any, and of the expected rewards."""
    count = affordable_draws(model)
    if not isinstance(model, Model):
        return {}, rewards_from_belief(model, belief, key, count, contexts)
    values = model.posterior_draws(belief, key, count).values
    return values, rewards_from_sites(model, values, contexts)


def sites_and_rewards(model: BaseModel, values: Values, draws: RewardDraws) -> xr.Dataset:
    """The draws of the sites, if the model has any, and of each arm's reward averaged over the contexts."""
    sites = site_dataset(model, values, ("draw",)) if isinstance(model, Model) else xr.Dataset()
    return sites.assign(expected_reward=xr.DataArray(draws.mean(1), {"arm": arm_coordinate(model)}, ("draw", "arm")))


def shares_of_best(draws: RewardDraws) -> RewardDraws:
    """One for the best arm in each draw and context, and zero for the others; ties are shared."""
    best = draws == draws.max(-1, keepdims=True)
    return best / np.maximum(best.sum(-1, keepdims=True), 1)


def chance_of_best(draws: RewardDraws) -> Float[np.ndarray, " live_arms"]:
    """The probability that each arm has the highest expected reward, averaged over the contexts."""
    return shares_of_best(draws).mean((0, 1))


def pulled_arms(model: BaseModel, rows: Rows) -> Int[np.ndarray, " rows"]:
    """Each row's index among the live arms, or -1 for a retired arm.

    A logged number that is not on the list counts for the nearest arm, if it lies within half the usual gap.
    """
    arms = model.arms
    if not model.any_number:
        return arms.live_index[rows.arm]
    numbers, nearest = np.sort(arms.table.value[arms.live.positions]), arms.nearest(rows.value)
    reach = np.median(np.diff(numbers)) / 2 if len(numbers) > 1 else 0.0
    return np.where(np.abs(rows.value - arms.table.value[nearest]) <= reach, arms.live_index[nearest], -1)


def count_pulls(model: BaseModel, rows: Rows) -> Int[np.ndarray, " live_arms"]:
    """How many of the observations each live arm has."""
    pulls = np.bincount(pulled_arms(model, rows) + 1, rows.count, len(model.arms.live.labels) + 1)[1:]
    return pulls.round().astype(int)


@functools.partial(jax.jit, static_argnums=0)
def _from_sites(static: StaticModel, values: Values, contexts: Array, arms: ArmTable) -> Array:
    def all_arms(draw: Values, context: Array) -> Array:
        def one_arm(context: Array, position: Array) -> Array:
            return static.model.outcome(draw, context, position, arms.value[position], arms, fresh=True)[1]

        return jax.vmap(one_arm, (0 if context.ndim == 2 else None, 0))(context, jnp.arange(len(arms.value)))

    return jax.lax.map(lambda draw: jax.vmap(all_arms, (None, 0))(draw, contexts), values)


@jax.jit
def _from_belief(belief: Belief, keys: PRNGKeyArray, contexts: Array) -> Array:
    return jax.lax.map(lambda context: jax.vmap(belief.draw, (0, None))(keys, context), contexts).swapaxes(0, 1)
