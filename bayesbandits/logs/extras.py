"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        fix = f'run pip install ".[{extra}]" in the folder that bayesbandits was installed from'
        raise ImportError(f"{purpose} needs the extra bayesbandits[{extra}]; {fix}") from error
