"""Numbers that tell one model from another: its densities at fixed points, the same under any version of JAX."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayesbandits.beliefs.structure import Play, Values
from bayesbandits.data import Schema
from bayesbandits.data.records import ArmTable
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.base import FIRST_EDITION

if TYPE_CHECKING:
    from bayesbandits.models.analysis.traced import TracedModel

# How many contexts mix levels and empty cells pseudo-randomly. Further ones go through each column's levels in turn.
_MIXED = 48
# Every arm is probed in every context up to this many plays. Past it, each arm and context is still probed.
_MOST_PLAYS = 4096
# More numbers than this are stored as sums.
_MOST_STORED = 2048
# The outcomes that are probed, by whether they are whole numbers.
_OUTCOMES = {True: (0.0, 1.0, 3.0), False: (0.25, 0.75, 3.0)}
# The key of the rewards at extreme contexts and parameters, which reveal thresholds and caps. Compare them loosely.
FAR = "far rewards"


def fingerprint(traced: TracedModel, arms: ArmTable, is_custom: bool) -> dict[str, list[float | None]]:
    """The priors, rewards and likelihoods at two points of the parameters, for every arm and every level."""
    schema = traced.joint.schema
    if traced.joint.edition == FIRST_EDITION:
        numbers = np.asarray(_probe(traced, arms, *_first_plays(schema, len(arms.value))))
        return {"densities": np.nan_to_num(numbers, True, -1e300, 1e300, -1e300).tolist()}
    # arcsinh compresses the numbers, so that a huge one does not swamp the others in a sum.
    numbers = np.nan_to_num(
        np.arcsinh(_probe(traced, arms, *probing_plays(schema, len(arms.value)))), True, -1.5, 2.5, -2.5
    )
    places = np.arange(len(numbers))
    found = {"densities": np.bincount(places % _MOST_STORED, numbers * (2 + np.sin(places))).tolist()}
    if is_custom:
        reach = 10.0 ** (np.arange(_MIXED) % 6 * 0.8)[:, None]
        far = _far_rewards(traced, arms, _contexts(schema, reach), np.arange(_MIXED) % len(arms.value))
        found[FAR] = [number if abs(number) < 1e12 else None for number in np.ravel(far).tolist()]
    return found


def _contexts(schema: Schema, reach: np.ndarray) -> np.ndarray:
    """A context for each row of `reach`, with its numbers up to that many sds from their means."""
    # A fixed scramble, since NumPy's random streams may change with its version.
    shares = (np.arange(1, len(reach) * schema.width + 1) ** 3 % 1009 / 1009).reshape(len(reach), schema.width)
    contexts = reach * (2 * shares - 1)
    for at, column in enumerate(schema.columns):
        numbers = np.where(shares[:, at] < 0.1, np.nan, column.mean + column.sd * contexts[:, at])
        contexts[:, at] = np.floor(shares[:, at] * len(column.levels)) if column.levels else numbers
    return contexts


def probing_plays(schema: Schema, arms: int) -> tuple[np.ndarray, np.ndarray]:
    """The contexts and positions to probe, which cover every level and every arm."""
    levels = [len(column.levels or ()) for column in schema.columns]
    contexts = _contexts(schema, np.full((max(levels, default=0) + _MIXED if schema.width else 1, 1), 2.0))
    for at in np.flatnonzero(levels):
        contexts[: levels[at], at] = np.arange(levels[at])
    count = len(contexts)
    plays = np.arange(max(min(arms * count, _MOST_PLAYS), arms, count))
    return contexts[plays // arms if len(plays) == arms * count else plays % count], plays % arms


def _first_plays(schema: Schema, arms: int) -> tuple[np.ndarray, np.ndarray]:
    """The contexts and positions that the first edition probed."""
    context = [len(column.levels) - 1 if column.levels else column.mean + column.sd / 2 for column in schema.columns]
    contexts = np.array([context]) if context else 0.2 + np.cos(np.arange(3 * schema.width)).reshape(3, -1) ** 2
    positions = np.unique(np.linspace(0, arms - 1, 5).astype(int))
    return np.repeat(contexts, len(positions), 0), np.tile(positions, len(contexts))


@functools.partial(jax.jit, static_argnums=0)
def _probe(traced: "TracedModel", arms: ArmTable, contexts: Array, positions: Array) -> Array:
    joint = traced.joint
    is_first = joint.edition == FIRST_EDITION

    def at_point(turn: Array) -> Array:
        free = {
            name: at + 0.01 * turn * jnp.sin(turn + place + np.arange(at.size)).reshape(at.shape)
            for place, (name, at) in enumerate(joint.start().items())
        }
        values = joint.constrain(free)

        def one(context: Array, position: Array) -> Array:
            play = Play.at(arms, context, position)
            if joint.compound:
                return jnp.hstack([*_compound_terms(joint, values, play), joint.weight(play)])
            law, reward = joint.play(values, play)
            outcomes = jnp.array(_OUTCOMES[joint.is_whole(0)])
            densities = jax.vmap(lambda outcome: law.log_prob(outcome).reshape(()))(outcomes)
            return jnp.hstack([reward, densities] if is_first else [reward, densities, joint.weight(play)])

        parts = [joint.log_prior(values)[None], jax.vmap(one)(contexts, positions)]
        if not is_first:
            # Entry by entry, since a change to one arm's prior is lost in the rounding of a sum over thousands.
            parts += [
                part
                for name in joint.latent
                for part in (values[name], joint.prior(name, values).log_prob(values[name]))
            ]
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    return jax.vmap(at_point)(jnp.array([1.0, 2.0])).ravel()


def _compound_terms(joint: Joint, values: Values, play: Play) -> tuple[Array, Array]:
    """The reward, and every term of the likelihood at each pair of probes for neighbouring outcomes."""
    places = range(len(joint.outcomes))
    probes = [[_OUTCOMES[joint.is_whole(at)][pair[at % 2]] for at in places] for pair in np.ndindex(3, 3)]
    terms = jax.vmap(lambda probe: joint.row(values, play._replace(outcomes=probe))[0].terms(probe))(jnp.array(probes))
    return joint.row(values, play)[1], terms.ravel()


@functools.partial(jax.jit, static_argnums=0)
def _far_rewards(traced: "TracedModel", arms: ArmTable, contexts: Array, positions: Array) -> Array:
    joint = traced.joint

    def one(shift: Array, context: Array, position: Array) -> Array:
        return joint.play(joint.shifted_start(shift), Play.at(arms, context, position))[1]

    return jax.vmap(jax.vmap(one, (None, 0, 0)), (0, None, None))(jnp.array([-3.0, 0.1, 3.0]), contexts, positions)
