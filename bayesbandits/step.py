"""The round, written once: `simulate` scans these functions and `Agent` calls them."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.numerics import in_float64, with_usable_key
from bayesbandits.planners.protocol import PROPENSITY_DRAWS, Planner, Situation, best_arms

NO_ARM = -1
_PLANS_KEPT = 16
_plans: OrderedDict[Any, Any] = OrderedDict()
_plans_lock = threading.RLock()


@in_float64
def plan_for(planner: Planner, belief: Belief, width: int, progress: bool = False) -> Any:
    """The planner's plan for this starting belief, solved once and then shared among agents and runs."""
    if type(planner).solve is Planner.solve:
        return None
    leaves, structure = jax.tree.flatten(belief)
    digest = hashlib.blake2b(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).digest()
    key = (planner, structure, width, digest)
    with _plans_lock:
        if key not in _plans:
            _plans[key] = planner.solve(belief, width, progress)
        _plans.move_to_end(key)
        if len(_plans) > _PLANS_KEPT:
            _plans.popitem(last=False)
        return _plans[key]


def pick(scores: PerArm, available: Array, key: PRNGKeyArray) -> Array:
    """The best available arm, ties broken at random; `NO_ARM` if a score is NaN."""
    best = best_arms(scores, available)
    # The position rides in the low bits of a random number, so one plain maximum does the work of an argmax.
    lots = jax.random.bits(key, best.shape, jnp.uint32).astype(jnp.int64) << 24
    winner = jnp.max(jnp.where(best, lots | jnp.arange(best.size), -1))
    failed = (winner < 0) | jnp.any(available & jnp.isnan(scores))
    return jnp.where(failed, NO_ARM, winner & 0xFFFFFF)


def round_keys(key: PRNGKeyArray) -> PRNGKeyArray:
    """A decision's keys: for the planner's scores, for ties, and for its next state."""
    return jax.random.split(key, 3)


def act(planner: Planner, situation: Situation, key: PRNGKeyArray) -> tuple[Array, Any]:
    """Choose an arm. Returns its position, or `NO_ARM` after a numerical failure, and the planner's next state."""
    explore, tie, onward = round_keys(key)
    arm = pick(with_usable_key(lambda key: planner.scores(situation, key), explore), situation.available, tie)
    return arm, with_usable_key(lambda key: planner.advance(situation._replace(key=key), arm), onward)


def observe(
    planner: Planner, situation: Situation, arm: Array, outcome: Array, weight: Array | float = 1.0
) -> tuple[Belief, Any]:
    """Learn from an outcome, in the context of its decision. Returns the next belief and planner state.

    A weight of zero changes neither, so compiled code needs no branch for a round without an outcome.
    """
    learned = planner.observe(situation, arm, outcome)
    state = jax.tree.map(lambda new, old: jnp.where(weight > 0, new, old), learned, situation.state)
    return situation.belief.update(situation.context, arm, outcome, weight), state


def probabilities(planner: Planner, situation: Situation, key: PRNGKeyArray) -> PerArm:
    """Each arm's chance of being chosen."""
    return with_usable_key(lambda key: planner.probabilities(situation, key), key)


def propensity(planner: Planner, situation: Situation, arm: Array, key: PRNGKeyArray) -> Array:
    """The chance that `act` had of choosing `arm`, given the same key. The arm was played, so it is never zero."""
    chance = probabilities(planner, situation, round_keys(key)[0])[arm]
    return jnp.where(chance > 0, chance, 1 / (PROPENSITY_DRAWS + 1))
