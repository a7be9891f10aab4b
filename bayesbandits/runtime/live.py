"""A belief and a planner's state, packed while live rounds are played and unpacked when someone looks."""

import collections
import math
import struct
import weakref
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from bayesbandits.beliefs.pending import Pending
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Request, Rows, Status
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Memory, Planner, Situation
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
        self.sees_pending = False
        # Of the last single decision: its propensity, or the recording that can work that out.
        self.source: Recording | float = math.nan
        self._unpacked: tuple[Belief, Memory] | None = None
        # The arms of decisions that are no longer pending, which compiled code hears of with the next choice.
        self._released: list[int] = []
        self._unread: collections.deque[tuple[weakref.ref, int]] = collections.deque()
        self._excess = 0
        self._last_start = Start()
        # Most requests bring the very same mask, so its bits are kept.
        self._mask, self._bits = np.zeros(0, bool), b""

    @in_float64
    def set_up(self, planner: Planner, plan: PyTree, belief: Belief, memory: Memory) -> None:
        """Take on a planner and a belief, which may differ in shape from the last."""
        packing, plan_packing, self.inference = Packing.of((belief, memory)), Packing.of(plan), belief.inference
        self._programs = programs_for(planner, packing, plan_packing, Sizes(belief.n_arms, self.width, self._outcomes))
        self.planner, self.plan, self.sees_pending = planner, jax.device_put(plan), planner.sees_pending
        self._packed_plan = place(plan_packing.pack(plan, np))
        self._no_request = bytes(8 * self.width) + mask_bits(np.zeros(belief.n_arms, bool))
        self._no_row = bytes(self._row_header.size) + self._no_request
        self._recording_length = min(max(2 * packing.nbytes // _ALLOWANCE, _SHORTEST_RECORDING), _LONGEST_RECORDING)
        self.replace(belief, memory)

    def replace(self, belief: Belief, memory: Memory) -> None:
        """Go on from another belief and memory of the same shapes, or from a belief of another method."""
        if belief.inference != self.inference:
            self.set_up(self.planner, self.plan, belief, memory)
        self._seal()
        self._unpacked, self._released = (belief, memory), []

    @in_float64
    def current(self) -> tuple[Belief, Memory]:
        """The belief and the planner's memory, which later rounds leave as they are."""
        if self._unpacked is None:
            self._unpacked = jax.device_put(self._programs.packing.unpack(self._packed()))
        belief, memory = self._unpacked
        if self._released and memory.pending is not None:
            pending = memory.pending._replace(count=np.asarray(memory.pending.count))  # type: ignore[arg-type]
            memory = memory._replace(pending=pending.without(self._released_counts))
        return belief, memory

    def release_one(self, arm: int) -> None:
        """One decision for this arm is no longer pending."""
        self._released.append(arm)

    def release(self, arms: np.ndarray) -> None:
        """The same for many."""
        self._released += arms.tolist()

    def restart_pending(self, contexts: np.ndarray, arms: np.ndarray) -> None:
        """These decisions are pending, and no others."""
        belief, memory = self.current()
        self.replace(
            belief, memory._replace(pending=Pending.none(belief.n_arms, self.width).after_many(contexts, arms))
        )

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
        released, (context, available) = self._released, request
        if len(released) > 1:
            self._play(self._programs.release, self._released_counts.tobytes())
            released.clear()
        header = CHOICE.pack(1 + even_if_drifted, number, seed, known_arm, released[0] if released else -1)
        message = b"".join((header, learning, context.tobytes(), self._bits_of(available)))
        result = self._play(self._programs.rounds[past, context.ndim], message, number if known_arm < 0 else -1)
        if released and result >= 0:
            released.clear()
        return result

    def forget(self, factor: float) -> int:
        """Multiply the weight of all that was learned. Returns a `Status`."""
        return self._play(self._programs.forget, struct.pack("=d", factor))

    def situation(self, request: Request) -> Situation:
        """What the planner would see now."""
        belief, memory = self.current()
        return Situation.of(belief, request, self.plan, memory)

    def choose_many(
        self, requests: Request, first: int, seed: int, known_arms: np.ndarray | None = None
    ) -> tuple[np.ndarray, batches.Batch]:
        """An arm for each row, and the source of their propensities. If any is `NO_ARM`, nothing has changed."""
        situation = self.situation(requests)
        arms, propensities, memory = batches.choose(self.planner, situation, seed, first, known_arms)
        batch = batches.Batch(self.planner, situation, seed, first, arms, propensities)
        if (arms != Status.NO_ARM).all():
            if self._programs.advances:
                self.replace(situation.belief, memory)
            self._keep(batch, self._programs.packing.nbytes + requests.context.nbytes, len(arms))
        return arms, batch

    @property
    def _released_counts(self) -> np.ndarray:
        return np.bincount(self._released, minlength=self._programs.sizes.arms).astype(float)

    def _bits_of(self, mask: np.ndarray) -> bytes:
        if mask is not self._mask:
            self._mask, self._bits = mask, mask_bits(mask)
        return self._bits

    def _play(self, program: Program, message: bytes, number: int = -1) -> int:
        recording = self.recording
        if recording is None or len(recording.entries) >= self._recording_length:
            recording = self._new_recording()
        self._unpacked = None
        result, propensity = recording.play(program, message, number)
        if result >= 0:
            self.source = recording if math.isnan(propensity) else propensity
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
