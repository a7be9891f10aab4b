"""The check of the exposures that a Gamma-Poisson model takes from its context. This runs on the host."""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.gamma import GammaBelief
from bayesbandits.beliefs.structure import over_arms
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import ArmTable
from bayesbandits.numerics import in_float64

_ROWS_AT_ONCE = 256


@in_float64
def check_exposures(
    prior: GammaBelief, arms: Arms, contexts: Float[np.ndarray, "rows ..."], available: Bool[np.ndarray, "rows arms"]
) -> None:
    """Refuse rounds in which an available arm has an exposure that no outcome could be learned from."""
    size = 1 if len(contexts) == 1 else _ROWS_AT_ONCE
    for start in range(0, len(contexts), size):
        # The last piece is filled up, so that every batch shares one compiled program.
        rows = np.minimum(np.arange(start, start + size), len(contexts) - 1)
        exposures = np.asarray(_exposures(prior, arms.table, contexts[rows]))
        is_bad = available[rows] & ~(np.isfinite(exposures) & (exposures >= 0))
        for at, position in np.argwhere(is_bad)[:1].tolist():
            where = f"row {rows[at]}: " * (len(contexts) > 1)
            raise ValueError(
                f"{where}the exposure is negative or not finite ({exposures[at, position]:g} for arm "
                f"{arms.label(position)!r}); correct the context"
            )


@jax.jit
def _exposures(prior: GammaBelief, arms: ArmTable, contexts: Array) -> Float[Array, "rows arms"]:
    return jax.vmap(lambda context: over_arms(prior.trials, arms, context))(contexts)
