"""Release compiled code before it uses up the process's memory mappings.

XLA maps each CPU kernel on its own, and JAX keeps compiled code even after its model is gone. A model takes some
hundreds of mappings, Linux allows 65,530 by default, and XLA aborts the process when it can get no more.
"""

import gc
import itertools
from pathlib import Path

import jax
import jax.monitoring

_LIMIT = Path("/proc/sys/vm/max_map_count")
_MAPPINGS = Path("/proc/self/maps")
_COMPILED = "/jax/core/compile/backend_compile_duration"
# Counting mappings takes as long as a small compile.
_COMPILES_BETWEEN_COUNTS = 8
_SHARE_OF_ROOM = 0.75


class MappingGuard:
    """A listener to JAX's events that clears its caches near the limit. What is still in use compiles again."""

    def __init__(self, limit: int) -> None:
        self.limit, self.threshold = limit, _SHARE_OF_ROOM * limit
        self._compiles = itertools.count(1)

    def __call__(self, event: str, duration_secs: float, **_: str | int) -> None:
        if event != _COMPILED or next(self._compiles) % _COMPILES_BETWEEN_COUNTS or count_mappings() < self.threshold:
            return
        jax.clear_caches()
        gc.collect()
        # What remains is not JAX's to release, and must not cause a clearing at every count.
        remaining = count_mappings()
        self.threshold = remaining + _SHARE_OF_ROOM * (self.limit - remaining)


def count_mappings() -> int:
    """How many memory mappings this process has."""
    return _MAPPINGS.read_bytes().count(b"\n")


def guard_mappings() -> None:
    """Watch this process's compiles, where the system has such a limit."""
    try:
        limit = int(_LIMIT.read_bytes())
    except OSError:
        return
    jax.monitoring.register_event_duration_secs_listener(MappingGuard(limit))
