"""Every use of a JAX or XLA name that is not a documented interface. Each has a test that fails if JAX changes it."""

import functools
import os
from collections.abc import Callable

import jax
from jax._src import xla_bridge
from jax.experimental.xla_metadata import set_xla_metadata
from jaxlib import xla_client
from jaxtyping import Array, PyTree

# The mark in `as_one_kernel` and the option below are used only with the versions of JAX that the tests have run on.
CAN_MARK_KERNELS = jax.__version_info__ < (0, 13)
_WITHOUT_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}
# On a single core, YNNPACK's kernels hold memory until their program ends, which in a long loop comes to gigabytes.
FOR_LONG_LOOPS = _WITHOUT_YNNPACK if os.process_cpu_count() == 1 and CAN_MARK_KERNELS else None


def has_started() -> bool:
    """Whether JAX has started a backend, and so its threads."""
    return xla_bridge.backends_are_initialized()


@functools.cache
def inline_cpu() -> jax.Device:
    """A CPU device that runs each call in the calling thread.

    JAX's own client hands each call to another thread, which triples the time of a live round. The setting that
    stops it is global and is read once, so this device has a client of its own.
    """
    return xla_client.make_cpu_client(asynchronous=False).devices()[0]  # type: ignore[attr-defined]


def as_one_kernel(function: Callable[..., tuple[PyTree, Array]]) -> jax.stages.Wrapped:
    """A jitted `function` of plain array operations, compiled whole. Its first argument is donated.

    XLA runs a CPU program as a graph of kernels, and hands some to another thread whenever more than eight are ready.
    For a live round, that costs three times the arithmetic. XLA avoids it for small loops by marking them to be
    compiled whole, and the same mark works on a call.
    """

    def marked(*arguments: PyTree) -> tuple[PyTree, Array]:
        state, result = function(*arguments)
        return state, set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return jax.jit(marked, donate_argnums=0, compiler_options=_WITHOUT_YNNPACK)


def calls_lapack(program: jax.stages.Lowered) -> bool:
    """Whether a program calls LAPACK, as the names of its custom calls show."""
    return "@lapack_" in program.as_text()
