"""How large a belief may be. A model that is too large is refused before any of its memory is taken."""

import contextlib
import contextvars
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bayesbandits.models.analysis.roles import Roles

# A refit factorises a matrix of this side.
MAX_SHARED = 5000
MAX_BYTES = 4 * 10**9
# Measured: learning a batch holds this many arrays of the belief's size at its peak.
_WORKING_COPIES = 13
# A snapshot holds three such arrays, and every command reads it whole.
_STORABLE_BYTES = 320 * 10**6

_must_be_stored = contextvars.ContextVar("must_be_stored", default=False)


class TooLarge(ValueError):
    """A model's belief would not fit."""


@contextlib.contextmanager
def storable() -> Iterator[None]:
    """Within this, a model is also refused if its agent would be too large to load for each command."""
    token = _must_be_stored.set(True)
    try:
        yield
    finally:
        _must_be_stored.reset(token)


def check_size(roles: Roles) -> None:
    """Refuse a belief with these parameters if it is past a limit, or past the memory that this process may use."""
    _, shared, own = roles.sizes
    if shared > MAX_SHARED:
        largest = max(roles.shared, key=lambda name: np.prod(roles.shared[name]))
        raise TooLarge(
            f"the model has {shared:,} parameters that all arms share, many in site {largest!r}, and the limit "
            f'is {MAX_SHARED:,}; put per-arm sites in numpyro.plate("arm", n_arms) and read only the played arm'
        )
    size = 8 * (shared**2 + roles.n_arms * own * (own + shared))
    if size > MAX_BYTES:
        problem = f"more than {MAX_BYTES / 1e9:g} GB"
    elif size > _STORABLE_BYTES and _must_be_stored.get():
        problem = f"{size / 1e9:.2f} GB, and the command line takes a belief of {_STORABLE_BYTES / 1e9:g} GB at most"
    elif _WORKING_COPIES * size > (memory := _memory()):
        problem = f"{_WORKING_COPIES * size / 1e9:.1f} GB of memory to learn, and there are {memory / 1e9:.1f}"
    else:
        return
    raise TooLarge(
        f"{roles.n_arms:,} arms with {own:,} parameters each, and {shared:,} shared ones, would take {problem}; use "
        "fewer context columns or levels, shared_slope=True, pooled=False, or the neural model"
    )


def _memory() -> float:
    """The bytes to be had: the least of the machine's, the container's, and what `ulimit -v` leaves."""
    if os.name != "posix":
        return math.inf
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with contextlib.suppress(OSError):
            cap -= page * int(Path("/proc/self/statm").read_text().split()[0])
        limits.append(cap)
    return min(limits)
