"""The round, written once: `simulate` scans these functions and `Agent` calls them."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from bayesbandits.beliefs.best import best_arms
from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.data.records import Info, Rows, Status
from bayesbandits.numerics import in_float64, plain_leaf, same_types, with_usable_key
from bayesbandits.planners.protocol import PROPENSITY_DRAWS, Planner, Situation

_PLANS_KEPT = 16
_plans: OrderedDict[Hashable, PyTree] = OrderedDict()
_plans_lock = threading.RLock()


@in_float64
def plan_for(planner: Planner, belief: Belief, width: int, progress: bool = False) -> PyTree:
    """The planner's plan for this starting belief, solved once and then shared among agents and runs."""
    if type(planner).solve is Planner.solve:
        return None
    leaves, structure = jax.tree.flatten(belief)
    digest = hashlib.blake2b(b"".join(np.asarray(plain_leaf(leaf)).tobytes() for leaf in leaves)).digest()
    key = (planner, structure, width, digest)
    with _plans_lock:
        if key not in _plans:
            _plans[key] = planner.solve(belief, width, progress)
        _plans.move_to_end(key)
        if len(_plans) > _PLANS_KEPT:
            _plans.popitem(last=False)
        return _plans[key]


def pick(scores: PerArm, available: Array, key: PRNGKeyArray) -> Array:
    """The best available arm, ties broken at random; `Status.NO_ARM` if a score is NaN."""
    best = best_arms(scores, available)
    # The position rides in the low bits of a random number, so one plain maximum does the work of an argmax.
    lots = jax.random.bits(key, best.shape, jnp.uint32).astype(jnp.int64) << 24
    winner = jnp.max(jnp.where(best, lots | jnp.arange(best.size), -1))
    failed = (winner < 0) | jnp.any(available & jnp.isnan(scores))
    return jnp.where(failed, Status.NO_ARM, winner & 0xFFFFFF)


def round_keys(key: PRNGKeyArray) -> PRNGKeyArray:
    """A decision's keys: for the planner's scores, for ties, and for its next state."""
    return jax.random.split(key, 3)


def act(planner: Planner, situation: Situation, key: PRNGKeyArray, known_arm: Array | int = -1) -> tuple[Info, PyTree]:
    """Choose an arm, and return it with the planner's next state.

    With a `known_arm`, the decision was made by another copy of the agent, and the planner only follows it.
    """
    explore, tie, onward = round_keys(key)
    scores = with_usable_key(lambda key: planner.scores(situation, key), explore)
    arm = jnp.where(known_arm >= 0, known_arm, pick(scores, situation.available, tie))
    state = with_usable_key(lambda key: planner.advance(situation._replace(key=key), arm), onward)
    return Info(arm, scores, jnp.where(arm < 0, Status.NO_ARM, Status.OK)), state


def observe(planner: Planner, situation: Situation, row: Rows) -> tuple[Belief, PyTree]:
    """Learn a single row, in the situation of its decision. Returns the next belief and the planner's next state."""
    belief = situation.belief

    def heard() -> PyTree:
        return same_types(planner.observe(situation, row.arm, row.outcome), situation.state)

    # Of several outcomes a planner hears the first, if the row has it.
    state = heard() if len(row.outcomes) == 1 else jax.lax.cond(jnp.isnan(row.outcome), lambda: situation.state, heard)
    return belief.inference.update(belief, row), state


def status(belief: Belief) -> Array:
    """The `Status` of a belief that has just learned or forgotten."""
    inference = belief.inference
    return jnp.where(
        inference.healthy(belief), jnp.where(inference.drifted(belief), Status.DRIFTED, Status.OK), Status.UNHEALTHY
    )


def probabilities(planner: Planner, situation: Situation, key: PRNGKeyArray) -> PerArm:
    """Each arm's chance of being chosen."""
    return with_usable_key(lambda key: planner.probabilities(situation, key), key)


def propensity(planner: Planner, situation: Situation, arm: Array, key: PRNGKeyArray) -> Array:
    """The chance that `act` had of choosing `arm`, given the same key. The arm was played, so it is never zero."""
    chance = probabilities(planner, situation, round_keys(key)[0])[arm]
    return jnp.where(chance > 0, chance, 1 / (PROPENSITY_DRAWS + 1))
