"""JAX's threads do not survive a fork, so a forked child that computes may hang. Refuse instead."""

import os
import sys

from bayesbandits.jax_internals import has_started

_started_before_fork = False
_unusable = False


def _before_fork() -> None:
    global _started_before_fork
    _started_before_fork = _unusable or has_started()


def _in_child() -> None:
    global _unusable
    _unusable = _started_before_fork


def refuse_if_forked() -> None:
    """Raise if this process is a fork of one in which JAX had already run."""
    if not _unusable:
        return
    if any("multiprocessing.forkserver" in argument for argument in sys.orig_argv):
        raise RuntimeError(
            "multiprocessing's fork server has preloaded a module that builds a model or runs JAX, and JAX cannot run "
            "in the workers that it forks; leave that module out of set_forkserver_preload, or use "
            "multiprocessing.get_context('spawn')"
        )
    raise RuntimeError(
        "this process was forked after JAX had started, and JAX cannot run in it. Build models and agents after "
        "the fork (for gunicorn, leave out --preload), or start processes with "
        "multiprocessing.get_context('spawn'); they can share an agent through bb.Agent.open"
    )


if os.name == "posix":
    from multiprocessing import forkserver

    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
    # By default the fork server imports the main module, and a model built there would start JAX before every
    # worker's fork. Each worker imports it for itself instead. A list that the program has set is left alone.
    if forkserver._forkserver._preload_modules == ["__main__"]:  # type: ignore[attr-defined]
        forkserver.set_forkserver_preload([])
