"""NumPyro's No-U-Turn sampler on the model's own function and the history's rows."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Normal
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn

from bayesbandits.beliefs.structure import Values
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.diagnostics.outcomes import StaticModel, latent_only
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.tracing import NUMPYRO_LOCK
from bayesbandits.models.model import Model
from bayesbandits.numerics import threefry_key

MAX_PARAMETERS = 5000
_WARMUP = 200
_ACCEPTANCE = 0.85
_ACCEPTANCE_IN_A_FUNNEL = 0.97
# Beyond this many parameters, the guide's draws estimate their correlations too roughly to help.
_MAX_DENSE = 150


def run_nuts(
    model: Model, guide: Values, rows: Rows, key: PRNGKeyArray, draws: int, chains: int
) -> tuple[Values, dict[str, np.ndarray]]:
    """Draws of the latent sites and the sampler's statistics, chain after chain on one leading axis.

    `guide` holds draws from an approximate posterior. The sampler runs on z, where the unconstrained parameters
    are mean + L z with the guide's mean and Cholesky factor. That leaves the target as it is, and avoids the long
    trajectories that unscaled, correlated columns would need. Each chain starts at one of the guide's draws.
    """
    static, guide = StaticModel.of(model), latent_only(model, guide)
    centred, flat = jax.tree.map(np.asarray, _unconstrained(static, guide))
    flat = flat[np.isfinite(flat).all(1)]
    mean, scale = flat.mean(0), _cholesky(flat)
    starts = np.linalg.solve(scale, (flat[np.arange(chains) % len(flat)] - mean).T).T
    keys = jax.random.split(threefry_key(key), chains)
    example = jax.tree.map(lambda site: site[0], guide)
    acceptance = _ACCEPTANCE_IN_A_FUNNEL if any((c < 0.95).any() for c in centred.values()) else _ACCEPTANCE
    fixed = example, centred, acceptance, mean, scale, rows, model.arms.table
    # The chains run in turn, because jaxlib deadlocks when all of its threads are inside batched LAPACK calls.
    runs = [_chain(static, draws, *fixed, start, key) for start, key in zip(starts, keys, strict=True)]
    values, stats = jax.tree.map(lambda *parts: np.concatenate(parts), *runs)
    if stats["diverging"].any():
        warnings.warn(
            f"{stats['diverging'].sum()} of {draws * chains} NUTS transitions diverged, so the draws may be biased; "
            "tighten the priors, or write the model so that its parameters depend less on one another",
            stacklevel=2,
        )
    return values, stats


def _cholesky(flat: Float[np.ndarray, "draws parameters"]) -> Float[np.ndarray, "parameters parameters"]:
    if flat.shape[1] > _MAX_DENSE:
        return np.diag(flat.std(0))
    return np.transpose(np.linalg.qr((flat - flat.mean(0)) / np.sqrt(len(flat)), mode="r"))


def _group_effects(model: Model, values: Values) -> dict[str, tuple[Array, Array]]:
    """The prior's location and scale for each normal site, at these values of the others."""
    with numpyro.handlers.block():
        trace = numpyro.handlers.trace(numpyro.handlers.substitute(model.prior_model(), values)).get_trace()
    laws = {name: densities.core(trace[name]["fn"]) for name in values}
    return {name: (law.loc, law.scale) for name, law in laws.items() if isinstance(law, Normal)}


@functools.partial(jax.jit, static_argnums=0)
def _unconstrained(static: StaticModel, guide: Values) -> tuple[Values, Float[Array, "draws parameters"]]:
    """How centred each normal site should be, from 0 to 1, and the guide's draws in the sampler's coordinates.

    A group effect that the data determine samples best in the centred form. One that stays near its prior samples best
    non-centred, as mean + spread * z. Its centring is set to the share of its prior variance that the data remove.
    """
    with NUMPYRO_LOCK:
        priors = jax.vmap(functools.partial(_group_effects, static.model))(guide)
        centred, moved = {}, dict(guide)
        for name, parts in priors.items():
            loc, scale = (
                jax.vmap(lambda part, like: jnp.broadcast_to(part, like.shape))(p, guide[name]) for p in parts
            )
            share = jnp.clip(1 - guide[name].var(0) / jnp.mean(scale**2, 0), 0, 1)
            centred[name] = jnp.where(jnp.ptp(scale, 0) > 0, share, 1)
            moved[name] = centred[name] * loc + (guide[name] - loc) * scale ** (centred[name] - 1)
        prior = _recentred(static.model, centred)
        return centred, jax.vmap(lambda draw: ravel_pytree(unconstrain_fn(prior, (), {}, _renamed(draw, centred)))[0])(
            moved
        )


def _recentred(model: Model, centred: Values) -> Callable[[], Values]:
    return numpyro.handlers.reparam(model.prior_model(), {name: LocScaleReparam(c) for name, c in centred.items()})


def _renamed(values: Values, centred: Values) -> Values:
    return {f"{name}_decentered" if name in centred else name: value for name, value in values.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _chain(
    static: StaticModel,
    draws: int,
    example: Values,
    centred: Values,
    acceptance: float,
    mean: Array,
    scale: Array,
    rows: Rows,
    arms: ArmTable,
    start: Array,
    key: PRNGKeyArray,
) -> tuple[Values, dict[str, Array]]:
    model, prior = static.model, _recentred(static.model, centred)

    def joint() -> None:
        values = prior()

        def row_term(row: Rows) -> Array:
            return model.likelihood(values, row, arms).total(row.outcomes)

        with numpyro.handlers.block():
            terms = jax.vmap(row_term)(rows)
        numpyro.factor("log_likelihood_of_rows", jnp.sum(rows.weight * terms))

    def transition(state: HMCState, _: None) -> tuple[HMCState, tuple[Array, dict[str, Array]]]:
        state = kernel.sample(state, (), {})
        return state, (state.z, _statistics(state))

    with NUMPYRO_LOCK:
        _, unravel = ravel_pytree(unconstrain_fn(prior, (), {}, _renamed(example, centred)))
        kernel = NUTS(
            potential_fn=lambda z: potential_energy(joint, (), {}, unravel(mean + scale @ z)),
            target_accept_prob=acceptance,
        )
        _, trace = jax.lax.scan(transition, kernel.init(key, _WARMUP, start), length=_WARMUP + draws)
        kept, stats = jax.tree.map(lambda part: part[_WARMUP:], trace)
        sites = jax.vmap(lambda z: constrain_fn(prior, (), {}, unravel(mean + scale @ z), return_deterministic=True))(
            kept
        )
    return {name: sites[name] for name in example}, stats


def _statistics(state: HMCState) -> dict[str, Array]:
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
