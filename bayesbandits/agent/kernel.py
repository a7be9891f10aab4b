"""Compile a small function into a single kernel.

XLA runs a CPU program as a graph of kernels, and hands some to another thread whenever more than eight are ready.
For a live round, that costs three times the arithmetic. XLA avoids it for small loops by marking them to be compiled
whole, and the same mark works on any call made of plain array operations.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params

# The mark is not a documented interface, so it is used only with the versions of JAX that the tests have run on.
_TESTED = jax.__version_info__ < (0, 13)
# Past this size, an array is better served by XLA's threads and matrix libraries.
_LARGEST = 2**14
# What needs no library at run time, unlike sorting, a general scatter, or linear algebra.
_PLAIN = frozenset(
    """
    abs add add_any and argmax argmin bitcast_convert_type broadcast_in_dim ceil clamp closed_call concatenate cond
    convert_element_type copy cos cumsum custom_jvp_call digamma div dot_general dynamic_slice dynamic_update_slice eq
    erf erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt
    max min mul ne neg not or pad platform_index pow random_bits random_fold_in random_seed random_split random_unwrap
    random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt scan
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze stack
    stop_gradient sub tanh tile transpose unstack while xor
    """.split()  # noqa: SIM905
)


def compiled(function: Callable[..., tuple[Any, jax.Array]], *arguments: Any) -> Callable[..., tuple[Any, jax.Array]]:
    """`function`, which returns its first argument's successor and a scalar, compiled for arguments like these."""
    inner = jax.jit(function)

    def marked(*arguments: Any) -> tuple[Any, jax.Array]:
        state, result = inner(*arguments)
        return state, set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    if _TESTED and _is_small(inner.trace(*arguments).jaxpr.jaxpr):
        return jax.jit(marked, donate_argnums=0, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})
    return jax.jit(lambda *arguments: inner(*arguments), donate_argnums=0)


def _is_small(jaxpr: Any) -> bool:
    return all(
        equation.primitive.name in _PLAIN
        and all(math.prod(result.aval.shape) <= _LARGEST for result in equation.outvars)
        and all(map(_is_small, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
