"""JAX's threads do not survive a fork, so a forked child that computes may hang. Refuse instead."""

import os

from jax._src import xla_bridge

_started_before_fork = False
_unusable = False


def _before_fork() -> None:
    global _started_before_fork
    _started_before_fork = _unusable or xla_bridge.backends_are_initialized()


def _in_child() -> None:
    global _unusable
    _unusable = _started_before_fork


def refuse_if_forked() -> None:
    """Raise if this process is a fork of one in which JAX had already run."""
    if _unusable:
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX cannot run in it. Build models and agents after "
            "the fork (for gunicorn, leave out --preload), or start processes with "
            "multiprocessing.get_context('spawn'); they can share an agent through bb.Agent.open"
        )


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
