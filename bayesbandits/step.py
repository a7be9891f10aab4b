"""The round, written once: `simulate` scans these functions and `Agent` calls them."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from bayesbandits.beliefs.best import best_arms, share_of_best
from bayesbandits.beliefs.pending import Anticipated, Pending
from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.data.records import Info, Rows, Status
from bayesbandits.numerics import in_float64, plain_leaf, same_types, with_usable_key
from bayesbandits.planners.protocol import PROPENSITY_DRAWS, Memory, Planner, Situation, drawn_scores

# In a larger batch, a planner without a state looks at what is pending only at the start of each of some blocks.
_LARGE_BATCH, _BLOCKS = 4096, 64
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


def advances(planner: Planner) -> bool:
    """Whether a decision alone changes the planner's own state."""
    return type(planner).advance is not Planner.advance


def listens(planner: Planner) -> bool:
    """Whether an outcome changes the planner's state."""
    return type(planner).observe is not Planner.observe


def has_free_propensity(planner: Planner) -> bool:
    """Whether a decision gives its propensity on the way: the planner states its chances, or draws nothing."""
    kind = type(planner)
    return kind.scores is Planner.scores or (not planner.randomised and kind.probabilities is Planner.probabilities)


def start(planner: Planner, plan: PyTree, belief: Belief, width: int) -> Memory:
    """The memory before the first decision."""
    return Memory(planner.start(plan, belief), Pending.none(belief.n_arms, width) if planner.sees_pending else None)


def anticipating(situation: Situation) -> Situation:
    """The situation as a planner scores it: with the belief that the pending decisions will leave."""
    belief, pending = situation.belief, situation.pending
    if pending is None:
        return situation
    return situation._replace(belief=Anticipated.of(belief, pending, situation.context))


def block_size(planner: Planner, batch: int, arms: int) -> int:
    """How many decisions of a batch see the same pending ones, and so can be made together."""
    if advances(planner):
        return 1
    if not planner.sees_pending:
        return batch
    # A propensity that is worked out later replays the decisions one by one.
    return math.ceil(batch / max(_BLOCKS, 2 * arms)) if batch > _LARGE_BATCH and has_free_propensity(planner) else 1


def for_block(situation: Situation) -> Pending | None:
    """The pending decisions as a whole block sees them, which is as its first row does."""
    pending = situation.pending
    return None if pending is None else Pending(pending.as_pulls(situation.belief, situation.context))


def act(planner: Planner, situation: Situation, key: PRNGKeyArray, known_arm: Array | int = -1) -> tuple[Info, Memory]:
    """Choose an arm, and return it with the next memory.

    With a `known_arm`, the decision was made by another copy of the agent, and the planner only follows it.
    """
    (explore, tie, onward), seen = round_keys(key), anticipating(situation)
    chances: PerArm | None
    if type(planner).scores is Planner.scores and type(planner).probabilities is not Planner.probabilities:
        chances = with_usable_key(lambda key: planner.probabilities(seen, key), explore)
        scores = drawn_scores(chances, explore)
    else:
        scores = with_usable_key(lambda key: planner.scores(seen, key), explore)
        chances = share_of_best(scores, situation.available) if has_free_propensity(planner) else None
    arm = jnp.where(known_arm >= 0, known_arm, pick(scores, situation.available, tie))
    chance = jnp.full((), jnp.nan) if chances is None else _chance_of(chances, arm)
    info = Info(arm, scores, jnp.where(arm < 0, Status.NO_ARM, Status.OK), chance)
    return info, advance(planner, situation, arm, onward)


def advance(planner: Planner, situation: Situation, arm: Array, key: PRNGKeyArray) -> Memory:
    """The memory after a decision."""
    state = with_usable_key(lambda key: planner.advance(situation._replace(key=key), arm), key)
    return Memory(state, None if situation.pending is None else situation.pending.after(situation.context, arm))


def observe(planner: Planner, situation: Situation, row: Rows) -> tuple[Belief, Memory]:
    """Learn a single row, in the situation of its decision. It is for the caller to take it off the pending ones."""
    belief = situation.belief
    return belief.inference.update(belief, row), Memory(hear(planner, situation, row), situation.pending)


def hear(planner: Planner, situation: Situation, row: Rows) -> PyTree:
    """The planner's state after a row."""

    def heard() -> PyTree:
        return same_types(planner.observe(situation, row.arm, row.outcome), situation.state)

    # Of several outcomes a planner hears the first, if the row has it.
    return heard() if len(row.outcomes) == 1 else jax.lax.cond(jnp.isnan(row.outcome), lambda: situation.state, heard)


def status(belief: Belief) -> Array:
    """The `Status` of a belief that has just learned or forgotten."""
    inference = belief.inference
    return jnp.where(
        inference.healthy(belief), jnp.where(inference.drifted(belief), Status.DRIFTED, Status.OK), Status.UNHEALTHY
    )


def probabilities(planner: Planner, situation: Situation, key: PRNGKeyArray) -> PerArm:
    """Each arm's chance of being chosen."""
    return with_usable_key(lambda key: planner.probabilities(anticipating(situation), key), key)


def propensity(planner: Planner, situation: Situation, arm: Array, key: PRNGKeyArray) -> Array:
    """The chance that `act` had of choosing `arm`, given the same key."""
    return _chance_of(probabilities(planner, situation, round_keys(key)[0]), arm)


def _chance_of(chances: PerArm, arm: Array) -> Array:
    """The arm was played, so its chance is never zero."""
    chance = jax.lax.dynamic_index_in_dim(jnp.asarray(chances, float), arm, keepdims=False)
    return jnp.where(chance > 0, chance, 1 / (PROPENSITY_DRAWS + 1))
