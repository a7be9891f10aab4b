"""The compiled live round: learn the outcome that is waiting, then choose, in one call on packed arrays."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bayesbandits import step
from bayesbandits.agent import kernel
from bayesbandits.numerics import make_key
from bayesbandits.planners.protocol import Planner, Situation
from bayesbandits.runtime.packing import Layout

# What a round returns in place of an arm, beside `step.NO_ARM`. A drifted belief is refitted before it chooses.
IDLE, DRIFTED, UNHEALTHY = -2, -3, -4

# A round's inputs cross as one message: a header for the outcome, one for the choice, then each one's context
# and available arms. The headers hold (whether, arm, outcome, weight) and (whether, number, seed),
# where a `whether` of 2 asks for a choice even from a drifted belief.
LESSON, QUESTION = struct.Struct("=2q2d"), struct.Struct("=3q")

Program = Callable[..., tuple[tuple[Array, ...], Array]]


def mask_bits(mask: np.ndarray) -> bytes:
    """A mask over the arms, as it lies in a message."""
    return np.packbits(mask, bitorder="little").tobytes().ljust(8 * math.ceil(len(mask) / 64), b"\0")


def halves(message: bytes) -> tuple[bytes, bytes]:
    """Two messages that together do what this one does: one only learns, and one only chooses."""
    off = bytes(8)
    return message[: LESSON.size] + off + message[LESSON.size + 8 :], off + message[8:]


def decision_key(seed: Array, number: Array) -> PRNGKeyArray:
    """The key of an agent's decision, which is that of the same round in `simulate`."""
    return jax.random.fold_in(make_key(seed), number)


def advances(planner: Planner) -> bool:
    """Whether a decision alone changes the planner's state."""
    return type(planner).advance is not Planner.advance


def listens(planner: Planner) -> bool:
    """Whether an outcome changes the planner's state."""
    return type(planner).observe is not Planner.observe


def same_types(new: Any, old: Any) -> Any:
    """`new` in the dtypes of `old`, which a loop must keep."""
    return jax.tree.map(lambda new, old: new if _dtype(new) == old.dtype else jnp.asarray(new, old.dtype), new, old)


def _dtype(leaf: Any) -> Any:
    return getattr(leaf, "dtype", None)


class _Message(NamedTuple):
    learns: Array
    arm: Array
    outcome: Array
    weight: Array
    chooses: Array
    number: Array
    seed: Array
    past_context: Array
    past_available: Array
    context: Array
    available: Array


class Round:
    """The programs for one form of message."""

    def __init__(self, function: Program, propensity: Any = None) -> None:
        self._function, self.propensity = function, propensity
        self.play: Program = self._compile_and_play

    def _compile_and_play(self, *arguments: Any) -> tuple[tuple[Array, ...], Array]:
        self.play = kernel.compiled(self._function, *arguments)
        return self.play(*arguments)


class Programs:
    """The compiled code of one planner on one shape of belief."""

    def __init__(self, planner: Planner, layout: Layout, plan_layout: Layout, arms: int, width: int) -> None:
        self.planner, self.layout, self.plan_layout, self.arms, self.width = planner, layout, plan_layout, arms, width
        self.advances = advances(planner)
        # By the dimensions of the outcome's context and of the choice's: 1 if shared, 2 if each arm has its own.
        self.rounds = {(past, now): self._round(past, now) for past in (1, 2) for now in (1, 2)}
        self.forget = Round(self._forget)

    def _round(self, past: int, now: int) -> Round:
        def live_round(packed: Any, plan: Any, vector: Array) -> tuple[Any, Array]:
            return self._play(packed, plan, self._read(vector, past, now))

        def propensity(packed: Any, plan: Any, vector: Array, arm: Array) -> Array:
            belief, state = self.layout.unpack(packed)
            message = self._read(vector, past, now)
            situation = Situation(belief, message.context, message.available, self.plan_layout.unpack(plan), state)
            return step.propensity(self.planner, situation, arm, decision_key(message.seed, message.number))

        return Round(live_round, jax.jit(propensity))

    def _read(self, vector: Array, *dimensions: int) -> _Message:
        whole, position = vector.view(jnp.int64), np.arange(self.arms)
        parts, start = [whole[0], whole[1], vector[2], vector[3], whole[4], whole[5], whole[6]], 7
        for count in dimensions:
            shape = (self.arms, self.width)[-count:]
            end = start + math.prod(shape)
            words = jnp.repeat(whole[end : end + math.ceil(self.arms / 64)], 64)[: self.arms]
            parts += [vector[start:end].reshape(shape), (words >> position % 64) & 1 == 1]
            start = end + math.ceil(self.arms / 64)
        return _Message(*parts)

    def _play(self, packed: Any, packed_plan: Any, message: _Message) -> tuple[Any, Array]:
        plan = self.plan_layout.unpack(packed_plan)

        def learn(_: Array, carry: Any) -> Any:
            (belief, state), _ = carry
            situation = Situation(belief, message.past_context, message.past_available, plan, state)
            belief, state = step.observe(self.planner, situation, message.arm, message.outcome, message.weight)
            status = jnp.where(belief.healthy, jnp.where(belief.drifted, DRIFTED, IDLE), UNHEALTHY)
            return same_types(((belief, state), status), carry)

        def choose(*carry: Any) -> Any:
            situation = Situation(belief, message.context, message.available, plan, carry[1])
            return same_types(step.act(self.planner, situation, decision_key(message.seed, message.number)), carry)

        # A loop of no or one pass, because XLA changes a loop's arrays in place and would copy a branch's.
        start = (self.layout.unpack(packed), jnp.int64(IDLE))
        (belief, state), status = jax.lax.fori_loop(0, message.learns, learn, start)
        wanted = ((message.chooses > 0) & (status == IDLE)) | ((message.chooses > 1) & (status == DRIFTED))
        result, state = jax.lax.cond(wanted, choose, lambda *carry: carry, status, state)
        return self.layout.pack((belief, state), jnp), result

    def _forget(self, packed: Any, plan: Any, factor: Array) -> tuple[Any, Array]:
        belief, state = self.layout.unpack(packed)
        belief = belief.forget(factor[0])
        return self.layout.pack((belief, state), jnp), jnp.where(belief.healthy, IDLE, UNHEALTHY)


# Agents with equal planners on one model share their compiled code.
programs_for = functools.lru_cache(maxsize=64)(Programs)
