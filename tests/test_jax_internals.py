"""Each fails if a JAX release changes what `jax_internals` relies on."""

import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np

from bayesbandits import jax_internals


def test_a_started_backend_is_seen():
    script = "from bayesbandits.jax_internals import has_started, jax\n"
    script += "assert not has_started()\njax.devices()\nassert has_started()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_inline_device_runs_a_call_in_the_calling_thread():
    device, threads = jax_internals.inline_cpu(), []

    @jax.jit
    def large(x):
        jax.debug.callback(lambda: threads.append(threading.get_ident()))
        return x @ x

    result = large(jax.device_put(np.ones((300, 300), np.float32), device))
    assert result.is_ready() and result.devices() == {device} and threads == [threading.get_ident()]
    assert device not in jax.devices()


def test_a_marked_function_stays_one_call():
    assert jax_internals.CAN_MARK_KERNELS, "check the live round's speed under this JAX, and then raise the bound"
    function = jax_internals.as_one_kernel(jax.jit(lambda x: (jnp.cumsum(x), jnp.sum(jnp.tanh(x) * x.max()))))
    text = function.lower(jnp.ones(4)).compile().as_text()
    assert 'xla_cpu_small_call="true"' in text[text.index("ENTRY") :] and " fusion(" not in text[text.index("ENTRY") :]
    assert function(jnp.ones(4))[0].tolist() == [1, 2, 3, 4]


def test_lapack_calls_are_seen():
    found = [jax_internals.calls_lapack(jax.jit(each).lower(jnp.eye(3))) for each in (jnp.linalg.cholesky, jnp.exp)]
    assert found == [True, False]
