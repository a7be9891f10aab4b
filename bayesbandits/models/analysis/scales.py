"""What the spreads multiply each parameter by, in a hierarchy that is written as `mean + spread * z`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayesbandits.beliefs.gaussian import Params
from bayesbandits.beliefs.structure import Hyper, Play, Structure
from bayesbandits.data import Schema
from bayesbandits.data.records import ArmTable
from bayesbandits.models.analysis.fingerprint import probing_plays

_AT_ONCE = 256


def find_scales(structure: Structure, arms: ArmTable, schema: Schema) -> Callable[[Hyper], Params] | None:
    """The function that gives each parameter's factor, or None if the hyperparameters do more than scale them.

    It is read off plays of every arm and level, and checked on them.
    """
    shared, reference = len(structure.shared_names), np.zeros(structure.hypers)
    contexts, positions = probing_plays(schema, len(arms.value))
    unseen = [len(column.levels) if column.levels else column.mean for column in schema.columns] or contexts[0]
    # One more play has every category unseen.
    contexts, positions = np.vstack([contexts, unseen]), np.append(positions, 0)

    def slopes(hyper: Hyper, context: Array, position: Array) -> Array:
        """Of each index, in the shared parameters and then in the arm's own."""
        return jnp.hstack(structure.design(hyper, Play.at(arms, structure.pooled(context), position))[1:])

    @jax.jit
    def probe() -> tuple[Array, Array]:
        other = reference + 0.3 + 0.2 * np.cos(np.arange(reference.size))
        here, there = (
            jax.lax.map(lambda play, hyper=hyper: slopes(hyper, *play), (contexts, positions), batch_size=_AT_ONCE)
            for hyper in (reference, other)
        )
        factors = jnp.nansum(here * there, (0, 1)) / jnp.maximum(jnp.nansum(here**2, (0, 1)), 1e-300)
        fits = jnp.allclose(there, factors * here, 1e-8, 1e-12, equal_nan=True)
        return fits, jnp.argmax(jnp.nan_to_num(jnp.abs(here)).max(1), 0)

    fits, strongest = probe()
    if not fits:
        return None
    chosen, place = np.unique(strongest, return_inverse=True)

    def scales(hyper: Hyper) -> Params:
        def read(hyper: Hyper) -> Array:
            return jax.vmap(slopes, (None, 0, 0))(hyper, contexts[chosen], positions[chosen])[
                place, :, np.arange(len(place))
            ]

        here, there = read(jnp.asarray(reference)), read(hyper)
        size = jnp.sum(here**2, 1)
        factors = jnp.where(size > 0, jnp.sum(here * there, 1) / jnp.where(size > 0, size, 1), 1)
        return Params(factors[:shared], factors[None, shared:])

    return scales
