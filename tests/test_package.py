"""The package as a whole: its public names, the direction of its imports, and what importing it costs."""

import ast
import subprocess
import sys
from pathlib import Path

import bayesbandits as bb

LAYERS = """
code_memory jax_internals forks numerics linalg data beliefs inference models planners step envs simulation
diagnostics plot runtime storage agent evaluation logs demo cli
"""


def test_every_public_name_resolves():
    for module in (bb, bb.models):
        for name in module.__all__:
            assert getattr(module, name) is not None
    assert callable(bb.models.neural)


def test_imports_run_one_way():
    layers, root, backward = LAYERS.split(), Path(bb.__file__).parent, []
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).parts[0].removesuffix(".py")
        assert layer in layers or layer == "__init__", f"give {layer} its place in LAYERS"
        module = ast.parse(path.read_text("utf-8"))
        # Imports that only annotations need may point back.
        module.body = [node for node in module.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(module):
            if layer in layers and isinstance(node, ast.ImportFrom) and node.module.startswith("bayesbandits"):
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                backward += [(path.name, target) for target in targets if target in layers[layers.index(layer) + 1 :]]
    assert not backward


def test_storage_needs_no_jax_and_the_runtime_no_storage():
    script = "import sys, bayesbandits.storage.sqlite\nassert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    runtime = Path(bb.__file__).parent / "runtime"
    assert not any("bayesbandits.storage" in path.read_text("utf-8") for path in runtime.glob("*.py"))


def test_importing_changes_no_setting_and_starts_no_backend():
    script = """
import sys, bayesbandits as bb
assert "jax" not in sys.modules
import jax, jax._src.xla_bridge as bridge
before = dict(jax.config.values)
bb.Agent, bb.Model, bb.simulate, bb.models.linear, bb.Lookahead
assert not bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
