import os
import random
import tempfile
from pathlib import Path

import matplotlib
import pytest

matplotlib.use("Agg")

# Most tests spend their time compiling, which takes a third less without LLVM's optimiser. These files compute for
# longer than they compile, or test the compiled round itself, so they are compiled as a user's code is.
OPTIMISED = (
    "agent/test_choices.py",
    "diagnostics/test_checks.py",
    "diagnostics/test_posteriors.py",
    "gallery/test_models.py",
    "inference/test_faults.py",
    "inference/test_methods.py",
    "neural/test_learning.py",
    "planning/test_benchmarks.py",
    "test_jax_internals.py",
)


def pytest_configure(config):
    """Let workers and subprocesses share what they compile, in a folder that lasts for one run."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ.update(JAX_COMPILATION_CACHE_DIR=folder.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.03")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Agents and simulations without a seed still differ from one another, but draw the same in every run."""
    import jax  # Only now, since it reads the cache's folder when it is imported.

    is_quick = not item.path.as_posix().endswith(OPTIMISED)
    jax.config.update("jax_disable_most_optimizations", is_quick)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))
        patch.setattr("secrets.randbits", random.Random(item.nodeid).getrandbits)
        return (yield)


@pytest.fixture(scope="session")
def data_dir():
    folder = Path(os.environ.get("BAYESBANDITS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; name their folder in BAYESBANDITS_DATA")
    return folder
