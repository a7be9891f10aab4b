import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import matplotlib
import pytest

matplotlib.use("Agg")
# The tests spend most of their time compiling, and older XLA has a second code generator that takes half as long.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")


def pytest_configure(config):
    """Let workers and subprocesses share what they compile, in a folder that lasts for one run."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ.update(JAX_COMPILATION_CACHE_DIR=folder.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1")


@pytest.fixture(scope="session")
def data_dir():
    folder = Path(os.environ.get("BAYESBANDITS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; name their folder in BAYESBANDITS_DATA")
    return folder
