"""An agent's two measures of time: a clock whose readings may be wrong, and a count of rounds."""

import collections
import dataclasses
import datetime
import math
import numbers
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bayesbandits.data.times import MOST_SECONDS

type Clock = Callable[[], float | datetime.datetime]

# A larger step between two readings is in doubt, until the clock has run on for as long or has been read this often.
_JUMP_SECONDS, _CONFIRMING_READINGS = 60.0, 32


def seconds(reading: object) -> float:
    """A clock's reading, as seconds since 1970."""
    if isinstance(reading, datetime.datetime):
        return reading.timestamp()
    if not (isinstance(reading, numbers.Real) and abs(float(reading)) < MOST_SECONDS):
        raise ValueError(f"the clock gave {reading!r:.60}; have it return seconds since 1970, or a datetime")
    return float(reading)


class Correction(NamedTuple):
    """Decisions that are dated `since` or later belong at the time `to`."""

    since: float
    to: float


@dataclasses.dataclass
class Timeline:
    """The time, from readings of which any one may be wrong.

    A jump ahead moves `now` at once and `sure` only when it is confirmed, so what cannot be undone waits for `sure`.
    A jump back moves neither until it is confirmed, unless it takes back the whole of a jump ahead that is in doubt.
    """

    now: float
    sure: float
    # The first reading after a jump that is in doubt, and the number of readings since.
    doubted: float | None = None
    readings: int = 0
    # The longest jump ahead, which is the one that a wrong clock would have made, and the time before it. Until a
    # second reading agrees with the very first, that may itself be such a jump, from any time.
    longest_jump: float = 0.0
    before_longest: float = -math.inf
    # What is added to a clock that has gone back without such a jump, so that time runs on from where it was.
    offset: float = 0.0
    # The time that last stood still for a jump back. Decisions that were dated to it may be younger.
    stalled: float | None = None
    # The time that the latest reading took back. If the next one returns to it, the latest was the wrong one.
    retracted: float | None = None

    @classmethod
    def starting(cls, reading: float) -> Timeline:
        """The time after one reading."""
        return cls(reading, reading, reading)

    @property
    def is_stalled(self) -> bool:
        """Whether a jump back is in doubt."""
        return self.doubted is not None and self.stalled == self.now and self.doubted < self.now - _JUMP_SECONDS

    def read(self, reading: float) -> Correction | None:
        """Take a reading. Returns what it shows to be wrong with the dates of earlier decisions."""
        if self.offset:
            self.offset = 0.0 if reading >= self.now - _JUMP_SECONDS else self.offset
            reading += self.offset
        step, correction, retracted, self.retracted = reading - self.now, None, self.retracted, None
        if step < -_JUMP_SECONDS:
            return Correction(self.now, self.now) if self._goes_back(reading) else None
        if step > _JUMP_SECONDS:
            if retracted is not None and -_JUMP_SECONDS <= reading - retracted <= retracted - self.now:
                correction = Correction(self.now, min(retracted, reading))
            self.sure, self.doubted, self.readings = self.now, reading, 0
            if step > self.longest_jump:
                self.longest_jump, self.before_longest = step, self.now
        elif self.doubted is not None and (not self.longest_jump or self._has_lasted(reading)):
            self.confirm()
        if step > 0:
            self.now = reading
        if self.doubted is None:
            self.sure = self.now
        return correction

    def confirm(self) -> None:
        """Believe the present time."""
        self.sure, self.doubted = self.now, None
        self.before_longest = self.before_longest if self.longest_jump else math.inf

    def _goes_back(self, reading: float) -> bool:
        """Take a reading that is well before `now`."""
        in_doubt = self.sure < self.now and reading >= self.sure - _JUMP_SECONDS
        if not (in_doubt and self._undoes(reading, self.now - self.sure)):
            if not self.is_stalled or reading < (self.doubted or 0) - _JUMP_SECONDS:
                self.doubted, self.readings, self.stalled = reading, 0, self.now
                return False
            if not self._has_lasted(reading):
                return False
        if in_doubt:
            reading, self.retracted = max(reading, self.sure), self.now
        elif reading < self.before_longest - _JUMP_SECONDS or not self._undoes(reading, self.longest_jump):
            self.offset, reading = self.offset + self.now - reading, self.now
        went_back, self.now = reading < self.now, reading
        self.confirm()
        return went_back

    def _undoes(self, reading: float, jump: float) -> bool:
        """Whether the step back to this reading is about as long as a jump ahead was."""
        return self.now - reading >= 0.9 * jump - _JUMP_SECONDS

    def _has_lasted(self, reading: float) -> bool:
        self.readings += 1
        return reading >= (self.doubted or 0) + _JUMP_SECONDS or self.readings >= _CONFIRMING_READINGS


class Pauses:
    """The runs of logged rows among the rounds. They count toward a half-life, but bring no window's end nearer."""

    def __init__(self, runs: Iterable[tuple[int, int]] = ()) -> None:
        self.runs = collections.deque(runs)  # the round that each follows, and its length
        self._total = sum(length for _, length in self.runs)

    def add(self, after: int, length: int) -> None:
        """Record that this many rows were logged after this round."""
        self._total += length
        if self.runs and sum(self.runs[-1]) == after:
            after, earlier = self.runs.pop()
            length += earlier
        self.runs.append((after, length))

    def rounds_before(self, round: int, count: float) -> float:
        """The round that lies `count` played rounds before this one. Runs before that are forgotten."""
        while self.runs and self.runs[0][0] < round - count - self._total:
            self._total -= self.runs.popleft()[1]
        return round - count - self._total
