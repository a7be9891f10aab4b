"""A belief and a planner's state, packed while live rounds are played and unpacked when someone looks."""

import collections
import struct
import weakref
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Request, Rows, Status
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Planner, Situation
from bayesbandits.runtime import batches
from bayesbandits.runtime.packing import Packed, Packing, place
from bayesbandits.runtime.programs import CHOICE, Program, Sizes, mask_bits, programs_for, row_header
from bayesbandits.runtime.recording import FAILURES, Recording, Start

# An unread propensity may hold on to this much memory. Once the excess of all passes the budget, the oldest are
# computed. A recording is long enough for its copy of the state to fit the allowance, within limits that bound
# the cost of a replay.
_ALLOWANCE, _BUDGET = 2048, 2**28
_SHORTEST_RECORDING, _LONGEST_RECORDING = 256, 8192

_NO_CHOICE = bytes(CHOICE.size)


class Feedback(NamedTuple):
    """A single row, with the request that its decision answered."""

    request: Request
    row: Rows
    decision: tuple[str, int]  # the caller's name for it


class LiveState:
    """Runs compiled code on one agent's belief and planner state. Arms are positions here, and nothing is checked."""

    def __init__(self, width: int, outcomes: int) -> None:
        self.width, self._outcomes, self._row_header = width, outcomes, row_header(outcomes)
        self.recording: Recording | None = None
        self._unpacked: tuple[Belief, PyTree] | None = None
        self._unread: collections.deque[tuple[weakref.ref, int]] = collections.deque()
        self._excess = 0
        self._last_start = Start()
        # Most requests bring the very same mask, so its bits are kept.
        self._mask, self._bits = np.zeros(0, bool), b""

    @in_float64
    def set_up(self, planner: Planner, plan: PyTree, belief: Belief, state: PyTree) -> None:
        """Take on a planner and a belief, which may differ in shape from the last."""
        packing, plan_packing, self.inference = Packing.of((belief, state)), Packing.of(plan), belief.inference
        self._programs = programs_for(planner, packing, plan_packing, Sizes(belief.n_arms, self.width, self._outcomes))
        self.planner, self.plan = planner, jax.device_put(plan)
        self._packed_plan = place(plan_packing.pack(plan, np))
        self._no_request = bytes(8 * self.width) + mask_bits(np.zeros(belief.n_arms, bool))
        self._no_row = bytes(self._row_header.size) + self._no_request
        self._recording_length = min(max(2 * packing.nbytes // _ALLOWANCE, _SHORTEST_RECORDING), _LONGEST_RECORDING)
        self.replace(belief, state)

    def replace(self, belief: Belief, state: PyTree) -> None:
        """Go on from another belief and state of the same shapes, or from a belief of another method."""
        if belief.inference != self.inference:
            self.set_up(self.planner, self.plan, belief, state)
        self._seal()
        self._unpacked = (belief, state)

    @in_float64
    def current(self) -> tuple[Belief, PyTree]:
        """The belief and the planner's state, which later rounds leave as they are."""
        if self._unpacked is None:
            self._unpacked = jax.device_put(self._programs.packing.unpack(self._packed()))
        return self._unpacked

    def round(
        self,
        feedback: Feedback | None,
        request: Request | None = None,
        number: int = 0,
        seed: int = 0,
        even_if_drifted: bool = False,
        known_arm: int = -1,
    ) -> int:
        """Learn the feedback if there is any, then choose if there is a request. Returns an arm or a `Status`."""
        if feedback is None:
            past, learning = 1, self._no_row
        else:
            (context, available), row, _ = feedback
            header = self._row_header.pack(1, row.arm, row.weight, row.time, *row.outcomes)
            past, learning = context.ndim, header + context.tobytes() + self._bits_of(available)
        if request is None:
            return self._play(self._programs.rounds[past, 1], _NO_CHOICE + learning + self._no_request)
        header, (context, available) = CHOICE.pack(1 + even_if_drifted, number, seed, known_arm), request
        message = b"".join((header, learning, context.tobytes(), self._bits_of(available)))
        return self._play(self._programs.rounds[past, context.ndim], message, number if known_arm < 0 else -1)

    def forget(self, factor: float) -> int:
        """Multiply the weight of all that was learned. Returns a `Status`."""
        return self._play(self._programs.forget, struct.pack("=d", factor))

    def situation(self, request: Request) -> Situation:
        """What the planner would see now."""
        belief, state = self.current()
        return Situation.of(belief, request, self.plan, state)

    def choose_many(
        self, requests: Request, first: int, seed: int, known_arms: np.ndarray | None = None
    ) -> tuple[np.ndarray, batches.Batch]:
        """An arm for each row, and the source of their propensities. If any is `NO_ARM`, nothing has changed."""
        situation = self.situation(requests)
        arms, state = batches.choose(self.planner, situation, seed, first, known_arms)
        batch = batches.Batch(self.planner, situation, seed, first, arms)
        if (arms != Status.NO_ARM).all():
            if self._programs.advances:
                self.replace(situation.belief, state)
            self._keep(batch, self._programs.packing.nbytes + requests.context.nbytes, len(arms))
        return arms, batch

    def _bits_of(self, mask: np.ndarray) -> bytes:
        if mask is not self._mask:
            self._mask, self._bits = mask, mask_bits(mask)
        return self._bits

    def _play(self, program: Program, message: bytes, number: int = -1) -> int:
        recording = self.recording
        if recording is None or len(recording.entries) >= self._recording_length:
            recording = self._new_recording()
        self._unpacked = None
        result = recording.play(program, message, number)
        if result in FAILURES:
            # Undoing a round replays its recording. A fresh one keeps a run of failures cheap.
            self._new_recording()
        return result

    @in_float64
    def _packed(self) -> Packed:
        return self.recording.end() if self.recording else self._programs.packing.pack(self._unpacked, np)

    def _new_recording(self) -> Recording:
        recording = Recording(self._programs, self._packed_plan, self._packed())
        self._seal(recording)
        return recording

    def _seal(self, successor: Recording | None = None) -> None:
        recording, self.recording = self.recording, successor
        if recording is not None:
            nbytes, decisions, self._last_start = recording.seal(self._last_start)
            self._keep(recording, nbytes, decisions)

    def _keep(self, source: Recording | batches.Batch, nbytes: int, decisions: int) -> None:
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
