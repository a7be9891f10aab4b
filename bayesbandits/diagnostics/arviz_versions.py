"""The two calls that differ between ArviZ 0.23 (Python 3.11) and ArviZ 1.x (Python 3.12 and later)."""

import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float


def import_arviz() -> ModuleType:
    """ArviZ, imported on first use because that takes seconds, without version 0.23's notice about 1.x."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz
    return arviz


def inference_data(groups: Mapping[str, xr.Dataset]) -> Any:
    """The container that the installed ArviZ takes: `InferenceData` before 1.0, and `xarray.DataTree` since."""
    arviz = import_arviz()
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def pareto_smoothed(log_ratios: Float[np.ndarray, " draws"]) -> tuple[Float[np.ndarray, " draws"], float]:
    """Normalised Pareto-smoothed importance weights, and the shape k of the ratios' tail."""
    arviz = import_arviz()
    with np.errstate(all="ignore"):
        if arviz.__version__.startswith("0."):
            log_weights, k = arviz.psislw(log_ratios)
        else:
            from arviz_stats.base import array_stats

            log_weights, k = array_stats.psislw(-log_ratios)  # 1.x negates its input, as for leave-one-out
    return np.exp(log_weights), float(k)
