"""What the spreads multiply each parameter by, in a hierarchy that is written as `mean + spread * z`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayesbandits.beliefs.gaussian import Params
from bayesbandits.beliefs.structure import Hyper, Play, Structure
from bayesbandits.data import Schema
from bayesbandits.data.records import ArmTable
from bayesbandits.models.analysis.fingerprint import probing_plays

Slopes = Float[np.ndarray, "plays indices parameters"]

_AT_ONCE = 256


def find_scales(structure: Structure, arms: ArmTable, schema: Schema) -> Callable[[Hyper], Params] | None:
    """The function that gives each parameter's factor, or None if the hyperparameters do more than scale them.

    It is read off plays of every arm and level, and checked on them.
    """
    count, shared, reference = len(arms.value), len(structure.shared_names), np.zeros(structure.hypers)
    contexts, positions = probing_plays(schema, count)
    unseen = [len(column.levels) if column.levels else column.mean for column in schema.columns] or contexts[0]
    # One more play of each arm has every category unseen.
    contexts, positions = np.vstack([contexts, np.tile(unseen, (count, 1))]), np.append(positions, np.arange(count))

    @jax.jit
    def slopes(hyper: Hyper, contexts: Array, positions: Array) -> Array:
        """Of each play's indices, in the shared parameters and then in the arm's own."""

        def one(play: tuple[Array, Array]) -> Array:
            return jnp.hstack(structure.design(hyper, Play.at(arms, structure.pooled(play[0]), play[1]))[1:])

        return jax.lax.map(one, (contexts, positions), batch_size=_AT_ONCE)

    other = reference + 0.3 + 0.2 * np.cos(np.arange(reference.size))
    here, there = (np.nan_to_num(slopes(hyper, contexts, positions)) for hyper in (reference, other))
    on_shared = _telling_plays(here[..., :shared], there[..., :shared], np.zeros_like(positions))
    on_own = _telling_plays(here[..., shared:], there[..., shared:], np.zeros_like(positions))
    if on_own is None:  # Each arm may have factors of its own, such as its brand's spread.
        on_own = _telling_plays(here[..., shared:], there[..., shared:], positions)
    if on_shared is None or on_own is None:
        return None
    chosen = np.union1d(on_shared, on_own)

    def scales(hyper: Hyper) -> Params:
        found = slopes(hyper, contexts[chosen], positions[chosen])

        def factors(plays: np.ndarray, first: int) -> Array:
            entries = first + np.arange(plays.shape[1])
            return _ratio(found[np.searchsorted(chosen, plays), :, entries], here[plays, :, entries])

        return Params(factors(on_shared, 0)[0], factors(on_own, shared))

    return scales


def _telling_plays(here: Slopes, there: Slopes, groups: np.ndarray) -> np.ndarray | None:
    """For each group of plays and each parameter, a play that shows its factor; None unless that fits all."""
    strength = np.abs(here).max(1)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    plays, entries = np.array([each[strength[each].argmax(0)] for each in members]), np.arange(here.shape[2])
    is_seen, factors = strength[plays, entries] > 0, _ratio(there[plays, :, entries], here[plays, :, entries])
    fits = np.allclose(there, np.asarray(factors)[groups, None] * here, 1e-8, 1e-12)
    return plays if fits and (is_seen == is_seen[0]).all() else None


def _ratio(new: Array | np.ndarray, old: np.ndarray) -> Array:
    """The factor between vectors along the last axis; one, where the old is zero."""
    size = np.sum(old**2, -1)
    return jnp.where(size > 0, jnp.sum(new * old, -1) / np.where(size > 0, size, 1), 1)
