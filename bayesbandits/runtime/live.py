"""A belief and a planner's state, packed while live rounds are played and unpacked when someone looks."""

import collections
import struct
import weakref
from typing import Any

import jax
import numpy as np

from bayesbandits import step
from bayesbandits.agent import batches
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Planner, Situation
from bayesbandits.runtime.packing import Layout, place
from bayesbandits.runtime.programs import LESSON, QUESTION, UNHEALTHY, Round, mask_bits, programs_for
from bayesbandits.runtime.recording import Packed, Tape

# An unread propensity may hold on to this much memory. Once the excess of all passes the budget, the oldest are
# computed. A tape is long enough for its copy of the state to fit the allowance, within limits that bound a replay.
_ALLOWANCE, _BUDGET = 2048, 2**28
_SHORTEST_TAPE, _LONGEST_TAPE = 256, 8192

_NO_LESSON, _NO_QUESTION = bytes(LESSON.size), bytes(QUESTION.size)


class Engine:
    """Runs compiled code on one agent's state. Arms are positions here, and nothing is checked."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.tape: Tape | None = None
        self._unpacked: tuple[Belief, Any] | None = None
        self._unread: collections.deque[tuple[weakref.ref, int]] = collections.deque()
        self._excess = 0

    @in_float64
    def set_up(self, planner: Planner, plan: Any, belief: Belief, state: Any) -> None:
        """Take on a planner and a belief, which may differ in shape from the last."""
        layout, plan_layout = Layout.of((belief, state)), Layout.of(plan)
        self._programs = programs_for(planner, layout, plan_layout, belief.n_arms, self.width)
        self.planner, self.plan = planner, jax.device_put(plan)
        self._packed_plan = place(plan_layout.pack(plan, np))
        self._nothing = bytes(8 * self.width) + mask_bits(np.zeros(belief.n_arms, bool))
        self._tape_length = min(max(2 * layout.nbytes // _ALLOWANCE, _SHORTEST_TAPE), _LONGEST_TAPE)
        self.replace(belief, state)

    def replace(self, belief: Belief, state: Any) -> None:
        """Go on from another belief and state of the same shapes."""
        self._seal()
        self._unpacked = (belief, state)

    @in_float64
    def current(self) -> tuple[Belief, Any]:
        """The belief and the planner's state, which later rounds leave as they are."""
        if self._unpacked is None:
            self._unpacked = jax.device_put(self._programs.layout.unpack(self._packed()))
        return self._unpacked

    def round(
        self,
        lesson: Any,
        context: np.ndarray | None = None,
        available: bytes = b"",
        number: int = 0,
        seed: int = 0,
        even_if_drifted: bool = False,
    ) -> int:
        """Learn a `Lesson` if there is one, then choose if there is a context. Returns an arm or a status."""
        if lesson is None:
            past, head, tail = 1, _NO_LESSON, self._nothing
        else:
            past, head = lesson.shown.ndim, LESSON.pack(1, lesson.arm, lesson.outcome, lesson.weight)
            tail = lesson.shown.tobytes() + lesson.available
        if context is None:
            return self._play(self._programs.rounds[past, 1], head + _NO_QUESTION + tail + self._nothing)
        message = b"".join((head, QUESTION.pack(1 + even_if_drifted, number, seed), tail, context.tobytes(), available))
        return self._play(self._programs.rounds[past, context.ndim], message, number)

    def forget(self, factor: float) -> int:
        """Multiply the weight of all that was learned. Returns a status."""
        return self._play(self._programs.forget, struct.pack("=d", factor))

    def situation(self, contexts: Any, available: Any) -> Situation:
        """What the planner would see now."""
        belief, state = self.current()
        return Situation(belief, contexts, available, self.plan, state)

    def choose_many(self, situation: Situation, first: int, seed: int) -> tuple[np.ndarray, batches.Batch]:
        """An arm for each row, and the source of their propensities. If any is `NO_ARM`, nothing has changed."""
        arms, state = batches.choose(self.planner, situation, seed, first)
        batch = batches.Batch(self.planner, situation, seed, first, arms)
        if (arms != step.NO_ARM).all():
            if self._programs.advances:
                self.replace(situation.belief, state)
            self._keep(batch, self._programs.layout.nbytes + situation.context.nbytes, len(arms))
        return arms, batch

    def _play(self, program: Round, message: bytes, number: int = -1) -> int:
        tape = self.tape
        if tape is None or len(tape.entries) >= self._tape_length:
            tape = self._new_tape()
        self._unpacked = None
        result = tape.play(program, message, number)
        if result == step.NO_ARM or result == UNHEALTHY:
            # Undoing a round replays its tape. A fresh one keeps a run of failures cheap.
            self._new_tape()
        return result

    @in_float64
    def _packed(self) -> Packed:
        return self.tape.end() if self.tape else self._programs.layout.pack(self._unpacked, np)

    def _new_tape(self) -> Tape:
        tape = Tape(self._programs, self._packed_plan, self._packed())
        self._seal(tape)
        return tape

    def _seal(self, successor: Tape | None = None) -> None:
        tape, self.tape = self.tape, successor
        if tape is not None:
            self._keep(tape, *tape.seal())

    def _keep(self, source: Tape | batches.Batch, nbytes: int, decisions: int) -> None:
        """Account for the memory behind unread propensities, and free the oldest if there is too much."""
        excess = nbytes - _ALLOWANCE * decisions
        if excess <= 0:
            return
        self._unread.append((weakref.ref(source), excess))
        self._excess += excess
        while len(self._unread) > 1 and (self._excess > _BUDGET or self._unread[0][0]() is None):
            reference, excess = self._unread.popleft()
            self._excess -= excess
            if (oldest := reference()) is not None:
                oldest.resolve()
