"""NumPyro's No-U-Turn sampler on the model's own function and the history's rows."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.infer import NUTS
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn

from bayesbandits.beliefs.protocol import Rows
from bayesbandits.diagnostics.outcomes import Traced, Values, latent_only
from bayesbandits.models.model import Model
from bayesbandits.models.tracing import NUMPYRO_LOCK
from bayesbandits.numerics import threefry_key

GUIDE_DRAWS = 2000
MAX_PARAMETERS = 5000
_WARMUP = 300
_TARGET_ACCEPTANCE = 0.9
# Beyond this many parameters, `GUIDE_DRAWS` draws estimate their correlations too roughly to help.
_MAX_DENSE = 200


def run_nuts(
    model: Model, guide: Values, rows: Rows, key: PRNGKeyArray, draws: int, chains: int
) -> tuple[Values, dict[str, np.ndarray]]:
    """Draws of the latent sites and the sampler's statistics, chain after chain on one leading axis.

    `guide` holds draws from an approximate posterior. The sampler runs on z, where the unconstrained parameters
    are mean + L z with the guide's mean and Cholesky factor. That leaves the target as it is, and spares the long
    trajectories that unscaled, correlated columns would need. Each chain starts at one of the guide's draws.
    """
    traced, guide = Traced.of(model), latent_only(model, guide)
    flat = np.asarray(_unconstrained(traced, guide))
    flat = flat[np.isfinite(flat).all(1)]
    mean, scale = flat.mean(0), _cholesky(flat)
    starts = np.linalg.solve(scale, (flat[:chains] - mean).T).T
    keys = jax.random.split(threefry_key(key), chains)
    example = jax.tree.map(lambda site: site[0], guide)
    runs = [
        _chain(traced, draws, example, mean, scale, start, rows, model.arms.table, key)
        for start, key in zip(starts, keys, strict=True)
    ]
    values, stats = jax.tree.map(lambda *parts: np.concatenate(parts), *runs)
    if stats["diverging"].any():
        warnings.warn(
            f"{stats['diverging'].sum()} of {draws * chains} NUTS transitions diverged, so the draws may be biased; "
            "write hierarchical sites in non-centred form (mean + spread * z), or tighten the priors",
            stacklevel=2,
        )
    return values, stats


def _cholesky(flat: Float[np.ndarray, "draws parameters"]) -> Float[np.ndarray, "parameters parameters"]:
    if flat.shape[1] > _MAX_DENSE:
        return np.diag(flat.std(0))
    return np.linalg.qr((flat - flat.mean(0)) / np.sqrt(len(flat)), mode="r").T


@functools.partial(jax.jit, static_argnums=0)
def _unconstrained(traced: Traced, values: Values) -> Float[Array, "draws parameters"]:
    with NUMPYRO_LOCK:
        return jax.vmap(lambda draw: ravel_pytree(unconstrain_fn(traced.model.prior_model(), (), {}, draw))[0])(values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _chain(
    traced: Traced,
    draws: int,
    example: Values,
    mean: Array,
    scale: Array,
    start: Array,
    rows: Rows,
    arms: ArrayLike,
    key: PRNGKeyArray,
) -> tuple[Values, dict[str, Array]]:
    model, prior = traced.model, traced.model.prior_model()

    def joint() -> None:
        values = prior()

        def row_term(row: Rows) -> Array:
            return model.outcome(values, row.context, row.arm, row.value, arms)[0].log_prob(row.outcome)

        with numpyro.handlers.block():
            terms = jax.vmap(row_term)(rows)
        numpyro.factor("log_likelihood_of_rows", jnp.sum(rows.weight * terms))

    def transition(state: Any, _: None) -> tuple[Any, tuple[Array, dict[str, Array]]]:
        state = kernel.sample(state, (), {})
        return state, (state.z, _statistics(state))

    with NUMPYRO_LOCK:
        _, unravel = ravel_pytree(unconstrain_fn(prior, (), {}, example))
        kernel = NUTS(
            potential_fn=lambda z: potential_energy(joint, (), {}, unravel(mean + scale @ z)),
            target_accept_prob=_TARGET_ACCEPTANCE,
        )
        _, trace = jax.lax.scan(transition, kernel.init(key, _WARMUP, start), length=_WARMUP + draws)
        kept, stats = jax.tree.map(lambda part: part[_WARMUP:], trace)
        return jax.vmap(lambda z: constrain_fn(prior, (), {}, unravel(mean + scale @ z)))(kept), stats


def _statistics(state: Any) -> dict[str, Array]:
    """The state's fields, under ArviZ's names."""
    return {
        "diverging": state.diverging,
        "energy": state.energy,
        "lp": -state.potential_energy,
        "acceptance_rate": state.accept_prob,
        "step_size": state.adapt_state.step_size,
        "n_steps": state.num_steps,
        "tree_depth": jnp.floor(jnp.log2(state.num_steps)).astype(int) + 1,
    }
