"""The compiled live round: learn the row that is waiting, then choose, in one call on packed arrays."""

import functools
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, PRNGKeyArray, PyTree

from bayesbandits import jax_internals, step
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Request, Status
from bayesbandits.numerics import make_key, same_types
from bayesbandits.planners.protocol import Memory, Planner, Situation
from bayesbandits.runtime.packing import Packed, Packing

# A round's inputs cross as one message of 8-byte words: this header for the choice, a header for the row, and then
# the context and the available arms of each. It holds (whether to choose, number, seed, an arm that is already
# known or -1, an arm with one decision fewer pending or -1). A `whether` of 2 asks for a choice even from a drifted
# belief.
CHOICE = struct.Struct("=5q")
# What a program returns: an arm or a `Status`, and the arm's propensity or NaN.
ANSWER = struct.Struct("=2d")

# Past this size, an array is better served by XLA's threads and matrix libraries.
_LARGEST = 2**14
# What needs no library at run time, unlike sorting, a general scatter, or linear algebra.
_PLAIN = frozenset(
    """
    abs add add_any and argmax argmin bitcast_convert_type broadcast_in_dim ceil clamp closed_call concatenate cond
    convert_element_type copy cos cumsum custom_jvp_call digamma div dot_general dynamic_slice dynamic_update_slice eq
    erf erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt
    max min mul ne neg not or pad platform_index pow random_bits random_fold_in random_seed random_split random_unwrap
    random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt scan
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze stack
    stop_gradient sub tanh tile transpose unstack while xor
    """.split()  # noqa: SIM905
)

type Function = Callable[[Packed, Packed, Array | np.ndarray], tuple[Packed, Array]]


def row_header(outcomes: int) -> struct.Struct:
    """The header for a row: (whether to learn, arm, weight, time, each outcome)."""
    return struct.Struct(f"=2q{2 + outcomes}d")


def mask_bits(mask: np.ndarray) -> bytes:
    """A mask over the arms, as it lies in a message."""
    return np.packbits(mask, bitorder="little").tobytes().ljust(8 * math.ceil(len(mask) / 64), b"\0")


def halves(message: bytes) -> tuple[bytes, bytes]:
    """Two messages that together do what this one does: one only learns, and one only chooses."""
    off = bytes(8)
    return off + message[8:], message[: CHOICE.size] + off + message[CHOICE.size + 8 :]


def decision_key(seed: Array, number: Array) -> PRNGKeyArray:
    """The key of an agent's decision, which is that of the same round in `simulate`."""
    return jax.random.fold_in(make_key(seed), number)


class Sizes(NamedTuple):
    """What fixes the length of a message."""

    arms: int
    width: int
    outcomes: int


class _Message(NamedTuple):
    chooses: Array
    number: Array
    seed: Array
    known_arm: Array
    released: Array
    learns: Array
    arm: Array
    weight: Array
    time: Array
    outcomes: Array
    past: Request  # of the row's own decision
    request: Request

    def situation(self, belief: Belief, plan: PyTree, memory: Memory) -> Situation:
        """That of the choice."""
        if memory.pending is not None:
            memory = memory._replace(pending=memory.pending.without(jnp.arange(belief.n_arms) == self.released))
        return Situation.of(belief, self.request, plan, memory)


class Program:
    """One form of message, played by a function that is compiled when it is first called."""

    def __init__(self, function: Function, propensity: Callable[..., Array] | None = None) -> None:
        self._function, self.propensity = jax.jit(function), propensity
        self.play: Function = self._compile_and_play

    def _compile_and_play(self, packed: Packed, plan: Packed, message: Array | np.ndarray) -> tuple[Packed, Array]:
        function = self._function
        if jax_internals.CAN_MARK_KERNELS and _is_small(function.trace(packed, plan, message).jaxpr.jaxpr):
            self.play = jax_internals.as_one_kernel(function)
        else:
            self.play = jax.jit(lambda *arguments: function(*arguments), donate_argnums=0)
        return self.play(packed, plan, message)


def _is_small(jaxpr: Jaxpr) -> bool:
    """Whether a program is better run as a single kernel."""
    return all(
        equation.primitive.name in _PLAIN
        and all(math.prod(result.aval.shape) <= _LARGEST for result in equation.outvars)  # type: ignore[attr-defined]
        and all(map(_is_small, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


class Programs:
    """The compiled code of one planner on one shape of belief."""

    def __init__(self, planner: Planner, packing: Packing, plan_packing: Packing, sizes: Sizes) -> None:
        self.planner, self.packing, self.plan_packing, self.sizes = planner, packing, plan_packing, sizes
        self.advances = step.advances(planner) or planner.sees_pending
        # By the dimensions of the row's context and of the choice's: 1 if shared, 2 if each arm has its own.
        self.rounds = {(past, now): self._round(past, now) for past in (1, 2) for now in (1, 2)}
        self.forget, self.release = Program(self._forget), Program(self._release)

    def _round(self, past: int, now: int) -> Program:
        def live_round(packed: Packed, plan: Packed, vector: Array | np.ndarray) -> tuple[Packed, Array]:
            return self._play(packed, plan, self._read(jnp.asarray(vector), past, now))

        def propensity(packed: Packed, plan: Packed, vector: Array, arm: Array) -> Array:
            (belief, memory), message = self.packing.unpack(packed), self._read(vector, past, now)
            situation = message.situation(belief, self.plan_packing.unpack(plan), memory)
            return step.propensity(self.planner, situation, arm, decision_key(message.seed, message.number))

        return Program(live_round, jax.jit(propensity))

    def _read(self, vector: Array, *dimensions: int) -> _Message:
        (arms, width, outcomes), whole = self.sizes, vector.view(jnp.int64)
        start, words, requests = 9 + outcomes, math.ceil(arms / 64), []
        for count in dimensions:
            shape = (arms, width)[-count:]
            end = start + math.prod(shape)
            bits = jnp.repeat(whole[end : end + words], 64)[:arms] >> np.arange(arms) % 64
            requests.append(Request(vector[start:end].reshape(shape), bits & 1 == 1))
            start = end + words
        return _Message._make([*(whole[at] for at in range(7)), *vector[7:9], vector[9 : 9 + outcomes], *requests])

    def _play(self, packed: Packed, packed_plan: Packed, message: _Message) -> tuple[Packed, Array]:
        plan = self.plan_packing.unpack(packed_plan)

        def learn(_: Array, carry: tuple[Belief, Memory, Array]) -> tuple[Belief, Memory, Array]:
            belief, memory, _ = carry
            row = belief.row(message.past.context, message.arm, message.outcomes, message.weight, message.time)
            belief, memory = step.observe(self.planner, Situation.of(belief, message.past, plan, memory), row)
            return same_types((belief, memory, step.status(belief)), carry)

        def choose(answer: Array, memory: Memory) -> tuple[Array, Memory]:
            situation, key = message.situation(belief, plan, memory), decision_key(message.seed, message.number)
            info, following = step.act(self.planner, situation, key, message.known_arm)
            return same_types((_answer(info.arm, info.propensity), following), (answer, memory))

        # A loop of no or one pass, because XLA changes a loop's arrays in place and would copy a branch's.
        start = (*self.packing.unpack(packed), jnp.int64(Status.OK))
        belief, memory, status = jax.lax.fori_loop(0, message.learns, learn, start)
        wanted = ((message.chooses > 0) & (status == Status.OK)) | ((message.chooses > 1) & (status == Status.DRIFTED))
        answer, memory = jax.lax.cond(wanted, choose, lambda *carry: carry, _answer(status), memory)
        return self.packing.pack((belief, memory), jnp), answer

    def _forget(self, packed: Packed, plan: Packed, factor: Array | np.ndarray) -> tuple[Packed, Array]:
        belief, memory = self.packing.unpack(packed)
        belief = belief.inference.forget(belief, factor[0])
        return self.packing.pack((belief, memory), jnp), _answer(step.status(belief))

    def _release(self, packed: Packed, plan: Packed, counts: Array | np.ndarray) -> tuple[Packed, Array]:
        belief, memory = self.packing.unpack(packed)
        memory = memory._replace(pending=memory.pending.without(counts))
        return self.packing.pack((belief, memory), jnp), _answer(Status.OK)


def _answer(result: Array | int, propensity: Array | float = jnp.nan) -> Array:
    return jnp.stack([jnp.asarray(result, float), jnp.asarray(propensity, float)])


# Agents with equal planners on one model share their compiled code.
programs_for = functools.lru_cache(maxsize=64)(Programs)
