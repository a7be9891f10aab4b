"""A stretch of live rounds that can be played again: a copy of the state at its start, and every message since.

A round changes its state in place, so no earlier belief survives it. Replaying the recording brings one back, which
is how a propensity costs nothing until it is read, and how a failed or interrupted round is undone.
"""

import struct
import threading
from typing import NamedTuple, cast

import jax
import numpy as np

from bayesbandits.data.records import Status
from bayesbandits.numerics import in_float64
from bayesbandits.runtime.packing import Packed, place
from bayesbandits.runtime.programs import Program, Programs, halves

FAILURES = frozenset({Status.NO_ARM.value, Status.UNHEALTHY.value})
# A sealed recording keeps only how its start differs from an earlier one's, if that is less than this share of it.
_MOST_DIFFERENT = 1 / 32
_FEW_DECISIONS = 64
_INTEGER, _FLOAT = struct.Struct("=q"), struct.Struct("=d")


class _Difference(NamedTuple):
    """Arrays, as the bytes in which they differ from some others."""

    base: Packed
    places: bytes
    values: bytes

    @classmethod
    def between(cls, base: Packed, arrays: Packed) -> _Difference | None:
        """None unless few bytes differ."""
        if [(each.shape, each.dtype) for each in base] != [(each.shape, each.dtype) for each in arrays]:
            return None
        new = _flat(arrays)
        differs = _flat(base) != new
        if np.count_nonzero(differs) > _MOST_DIFFERENT * len(new):
            return None
        return cls(base, np.flatnonzero(differs).astype(np.uint32).tobytes(), new[differs].tobytes())

    def arrays(self) -> Packed:
        flat = _flat(self.base)
        flat[np.frombuffer(self.places, np.uint32)] = np.frombuffer(self.values, np.uint8)
        parts = np.split(flat, np.cumsum([each.nbytes for each in self.base])[:-1])
        return [part.view(each.dtype).reshape(each.shape) for part, each in zip(parts, self.base, strict=True)]


def _flat(arrays: Packed) -> np.ndarray:
    return np.concatenate([np.ravel(each).view(np.uint8) for each in arrays])


class Recording:
    """The rounds since `start`, the state after them, and the propensities that have been asked for."""

    __slots__ = (
        "__weakref__",
        "_cursor",
        "_live",
        "_lock",
        "_plan",
        "_programs",
        "_propensities",
        "_sealed",
        "_start",
        "_unread",
        "entries",
    )

    def __init__(self, programs: Programs, plan: Packed, start: Packed) -> None:
        self._programs, self._plan = programs, plan
        self._start: Packed | _Difference = start
        self.entries: list[tuple[Program, bytes, int]] = []
        self._unread: dict[int, int] = {}  # each decision's number, and its entry
        self._propensities: dict[int, float] = {}
        self._live: Packed | None = None
        # The state part way through, which lets propensities be read in order at a constant cost each.
        self._cursor: tuple[int, Packed] | None = None
        self._sealed = False
        self._lock = threading.Lock()

    def play(self, program: Program, message: bytes, number: int = -1) -> int:
        """Run a message and return its result. One that fails leaves no trace."""
        with self._lock, jax.enable_x64(True):
            state, self._live = self._live or self._replayed(len(self.entries)), None
            state, answer = program.play(state, self._plan, np.frombuffer(message))
            result = _number(answer)
            if result not in FAILURES:
                self.entries.append((program, message, result))
                self._live = state
                if result >= 0 and number >= 0:
                    self._unread[number] = len(self.entries) - 1
            return result

    @in_float64
    def end(self) -> Packed:
        """A copy of the state after the last round."""
        with self._lock:
            self._live = self._live or self._replayed(len(self.entries))
            return tuple(np.array(array) for array in self._live)

    def seal(self, base: Packed) -> tuple[int, int, Packed]:
        """Take no more rounds. `base` is the start of an earlier recording, which this one may share.

        Returns the bytes that are kept for unread propensities, the number of those, and the base for the next.
        """
        with self._lock:
            self._sealed, self._live, self._cursor = True, None, None
            self._release()
            start, kept = cast(Packed, self._start), sum(len(entry[1]) for entry in self.entries)
            # When arms come and go, there is a recording for every few decisions, and little changes between them.
            if 0 < len(self._unread) <= _FEW_DECISIONS and (difference := _Difference.between(base, start)):
                self._start = difference
                return kept + len(difference.places) + len(difference.values), len(self._unread), base
            return kept + sum(array.nbytes for array in start), len(self._unread), start or base

    @in_float64
    def propensity(self, number: int) -> float:
        """The chance that this decision's arm had of being chosen."""
        with self._lock:
            if number in self._unread:
                self._propensities[number] = self._computed(self._unread[number])
                del self._unread[number]
                self._release()
            return self._propensities[number]

    def propensities(self, numbers: np.ndarray) -> np.ndarray:
        """The same for many decisions."""
        return np.array([self.propensity(number) for number in numbers.tolist()])

    def resolve(self) -> None:
        """Compute every propensity now, to free the memory."""
        for number in list(self._unread):
            self.propensity(number)

    def _computed(self, index: int) -> float:
        program, message, arm = self.entries[index]

        def chance(state: Packed) -> float:
            assert program.propensity is not None
            return _FLOAT.unpack(program.propensity(state, self._plan, np.frombuffer(message), arm))[0]

        if self._live and index == len(self.entries) - 1 and not self._programs.advances:
            return chance(self._live)
        learning, choosing = halves(message)
        state, _ = program.play(self._replayed(index), self._plan, np.frombuffer(learning))
        propensity = chance(state)
        if self._programs.advances:
            state, _ = program.play(state, self._plan, np.frombuffer(choosing))
        self._cursor = (index + 1, state)
        return propensity

    def _replayed(self, count: int) -> Packed:
        """The state after this many entries. The caller owns it."""
        cursor, self._cursor = self._cursor, None
        if cursor is None or cursor[0] > count:
            cursor = 0, place(self._start.arrays() if isinstance(self._start, _Difference) else self._start)
        done, state = cursor
        for program, message, _ in self.entries[done:count]:
            state, _ = program.play(state, self._plan, np.frombuffer(message))
        return state

    def _release(self) -> None:
        if self._sealed and not self._unread:
            self._start, self._plan, self.entries, self._cursor = (), (), [], None


def _number(answer: jax.Array) -> int:
    return _INTEGER.unpack(answer)[0]  # Through its buffer, which is several microseconds quicker than int().
