"""A stretch of live rounds that can be played again: a copy of the state at its start, and every message since.

A round changes its state in place, so no earlier belief survives it. Replaying the recording brings one back, which
is how a propensity costs nothing until it is read, and how a failed or interrupted round is undone.
"""

import math
import struct
import threading
from typing import NamedTuple, cast

import jax
import numpy as np

from bayesbandits.data.records import Status
from bayesbandits.numerics import in_float64
from bayesbandits.runtime.packing import Packed, place
from bayesbandits.runtime.programs import ANSWER, Program, Programs, halves

FAILURES = frozenset({Status.NO_ARM.value, Status.UNHEALTHY.value})
# A sealed recording keeps only how its start differs from an earlier one's, if that is less than this share of it.
_MOST_DIFFERENT = 1 / 32
_FEW_DECISIONS, _LONGEST_CHAIN = 64, 256
_FLOAT = struct.Struct("=d")


class Difference(NamedTuple):
    """Arrays, as the bytes in which they differ from earlier ones."""

    earlier: Packed | Difference
    places: bytes
    values: bytes
    depth: int

    @property
    def nbytes(self) -> int:
        """The memory that this link of the chain takes."""
        return len(self.places) + len(self.values)

    def arrays(self) -> Packed:
        """The arrays themselves."""
        chain = [self]
        while isinstance(whole := chain[-1].earlier, Difference):
            chain.append(whole)
        flat = _flat(whole)
        for link in reversed(chain):
            flat[np.frombuffer(link.places, np.uint32)] = np.frombuffer(link.values, np.uint8)
        parts = np.split(flat, np.cumsum([each.nbytes for each in whole])[:-1])
        return [part.view(each.dtype).reshape(each.shape) for part, each in zip(parts, whole, strict=True)]


class Start(NamedTuple):
    """The start of a sealed recording, and the form in which that keeps it."""

    arrays: Packed = ()
    kept: Packed | Difference = ()

    def followed_by(self, arrays: Packed) -> Start:
        """A later start, kept as its difference from this one if that is small."""
        depth = self.kept.depth + 1 if isinstance(self.kept, Difference) else 1
        if depth > _LONGEST_CHAIN or _forms(self.arrays) != _forms(arrays):
            return Start(arrays, arrays)
        new = _flat(arrays)
        differs = _flat(self.arrays) != new
        if np.count_nonzero(differs) > _MOST_DIFFERENT * len(new):
            return Start(arrays, arrays)
        places = np.flatnonzero(differs).astype(np.uint32)
        return Start(arrays, Difference(self.kept, places.tobytes(), new[places].tobytes(), depth))


def _forms(arrays: Packed) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(each.shape, each.dtype) for each in arrays]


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
        self._start: Packed | Difference = start
        self.entries: list[tuple[Program, bytes, int]] = []
        self._unread: dict[int, int] = {}  # each decision's number, and its entry
        self._propensities: dict[int, float] = {}
        self._live: Packed | None = None
        # The state part way through, which lets propensities be read in order at a constant cost each.
        self._cursor: tuple[int, Packed] | None = None
        self._sealed = False
        self._lock = threading.Lock()

    def play(self, program: Program, message: bytes, number: int = -1) -> tuple[int, float]:
        """Run a message and return its `ANSWER`. One that fails leaves no trace."""
        with self._lock, jax.enable_x64(True):
            state, self._live = self._live or self._replayed(len(self.entries)), None
            state, answer = program.play(state, self._plan, np.frombuffer(message))
            # Through its buffer, which is several microseconds quicker than float().
            result, propensity = ANSWER.unpack(answer)
            result = int(result)
            if result not in FAILURES:
                self.entries.append((program, message, result))
                self._live = state
                if result >= 0 and number >= 0 and math.isnan(propensity):
                    self._unread[number] = len(self.entries) - 1
            return result, propensity

    @in_float64
    def end(self) -> Packed:
        """A copy of the state after the last round."""
        with self._lock:
            self._live = self._live or self._replayed(len(self.entries))
            return tuple(np.array(array) for array in self._live)

    def seal(self, earlier: Start) -> tuple[int, int, Start]:
        """Take no more rounds. The recording may share memory with an `earlier` start.

        Returns the bytes that are kept for unread propensities, the number of those, and the start for the next.
        """
        with self._lock:
            self._sealed, self._live, self._cursor = True, None, None
            self._release()
            arrays, unread = cast(Packed, self._start), len(self._unread)
            # When arms come and go, there is a recording for every few decisions, and little changes between them.
            start = earlier.followed_by(arrays) if 0 < unread <= _FEW_DECISIONS else Start(arrays, arrays)
            kept = self._start = start.kept
            size = kept.nbytes if isinstance(kept, Difference) else sum(array.nbytes for array in arrays)
            return size + sum(len(entry[1]) for entry in self.entries), unread, start if unread else earlier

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
            cursor = 0, place(self._start.arrays() if isinstance(self._start, Difference) else self._start)
        done, state = cursor
        for program, message, _ in self.entries[done:count]:
            state, _ = program.play(state, self._plan, np.frombuffer(message))
        return state

    def _release(self) -> None:
        if self._sealed and not self._unread:
            self._start, self._plan, self.entries, self._cursor = (), (), [], None
