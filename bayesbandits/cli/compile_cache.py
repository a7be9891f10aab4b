"""The folder of compiled programs. Every command is a new process, which would otherwise compile them again."""

import contextlib
import glob
import os
import re
from pathlib import Path

MOST_BYTES = 2**28
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(.+?)': ")


def set_up() -> None:
    """Point JAX to the folder, and trim it. A folder that the user has named may serve other programs, and is kept."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bayesbandits", "jax")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        trim(folder)


def trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, down to the limit."""
    # Another command may be doing the same, and a cache is not worth failing for.
    with contextlib.suppress(OSError):
        entries = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
        size = 0
        for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
            size += status.st_size
            if size > MOST_BYTES:
                Path(path).unlink(missing_ok=True)


def heal(warning: str) -> bool:
    """If JAX warns of an entry that it cannot read, delete that, since JAX would never write it again.

    The warning names only the function, so its other entries go too. Returns whether the warning is dealt with.
    """
    folder, match = os.environ.get("JAX_COMPILATION_CACHE_DIR"), _UNREADABLE.match(warning)
    if not (folder and match):
        return False
    try:
        for path in Path(folder).glob(f"{glob.escape(match[1])}-*-cache"):
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
