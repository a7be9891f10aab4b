"""Posterior draws of a model's sites, with its hyperparameters integrated over."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs import hyper as hyperparameters
from bayesbandits.beliefs.arrow import Params, Quadratic
from bayesbandits.beliefs.history import History, rung
from bayesbandits.beliefs.laplace import Laplace
from bayesbandits.beliefs.parametric import Parametric
from bayesbandits.beliefs.protocol import Rows
from bayesbandits.beliefs.structure import Hyper
from bayesbandits.models.engine import Engine
from bayesbandits.models.tracing import Values
from bayesbandits.numerics import threefry_key

# Each value of the hyperparameters needs a fit of its own. A few seconds' worth of operations are spent on them.
_BUDGET = 2e9
_FEWEST_FITS = 32


class Draws(NamedTuple):
    """Each site's draws, and their log density under the belief, up to a constant; None if the belief is exact."""

    values: Values
    log_density: Float[Array, " draws"] | None


def posterior_draws(
    engine: Engine, belief: Parametric, key: PRNGKeyArray, count: int, history: History | None
) -> Draws:
    """Draw from the belief. Without a history, the hyperparameters stay at their fitted values."""
    key, structure = threefry_key(key), belief.structure
    if not (isinstance(belief, Laplace) and structure.hypers and history is not None):
        if isinstance(belief, Laplace) and history is not None and len(history.rows.arm):
            belief = _at_mean(belief, history.rows.padded(rung(len(history.rows.arm))))
        values, log_density = _to_sites(engine, *_sampled(belief, key, count))
        return Draws(values, log_density if isinstance(belief, Laplace) else None)
    rows, size = history.rows, len(structure.shared_names) + structure.own
    cost = (
        len(rows.arm) * (size**2 / 10 + 100)
        + len(structure.shared_names) ** 3
        + belief.n_arms * structure.own * size**2
    )
    fits = count if cost * count <= _BUDGET else min(count, max(_FEWEST_FITS, 2 ** int(np.log2(_BUDGET / cost + 1))))
    seed = int(jax.random.bits(key))
    levels = scipy.stats.qmc.LatinHypercube(structure.hypers, seed=seed).random(fits)
    drawn = _integrated(belief, rows.padded(rung(len(rows.arm))), history.folded, levels, key, -(-count // fits))
    return Draws(*_to_sites(engine, *jax.tree.map(lambda part: np.asarray(part)[:count], drawn)))


_at_mean = jax.jit(Laplace.at_mean)


@functools.partial(jax.jit, static_argnums=2)
def _sampled(belief: Parametric, key: PRNGKeyArray, count: int) -> Any:
    return jax.vmap(belief.sample)(jax.random.split(key, count))


@functools.partial(jax.jit, static_argnums=5)
def _integrated(belief: Laplace, rows: Rows, folded: Quadratic, levels: Array, key: PRNGKeyArray, each: int) -> Any:
    fit, central = belief.fitter(rows, folded), belief.current_fit
    hypers, log_mass = hyperparameters.quantiles(fit, belief.hyper, belief.hyper_root, central, levels)
    hypers = jnp.where(belief.frozen_by(folded), belief.hyper, hypers)

    def given(draw: tuple[Hyper, Array, PRNGKeyArray]) -> Any:
        hyper, log_mass, key = draw
        found = fit(hyper, central)
        # Far in a tail the fit may fail; the mode stands in.
        hyper, found = jax.tree.map(
            lambda a, b: jnp.where(jnp.isfinite(found.log_marginal), a, b), (hyper, found), (belief.hyper, central)
        )
        gaussian = belief.replace(hyper=hyper, gaussian=found.gaussian).at_mean(rows).gaussian
        params, log_density = jax.vmap(gaussian.sample)(jax.random.split(key, each))
        return jnp.broadcast_to(hyper, (each, hyper.size)), params, log_density - found.log_det + log_mass

    drawn = jax.lax.map(given, (hypers, log_mass, jax.random.split(key, len(levels))))
    return jax.tree.map(lambda part: part.swapaxes(0, 1).reshape(len(levels) * each, *part.shape[2:]), drawn)


@functools.partial(jax.jit, static_argnums=0)
def _to_sites(engine: Engine, hyper: Array, params: Params, log_density: Array) -> tuple[Values, Array]:
    def one(hyper: Hyper, params: Params) -> tuple[Values, Array]:
        free = engine.layout.unpack(hyper, params)
        values = engine.joint.constrain(free)
        return values | engine.joint.derived(values, None), engine.joint.log_jacobian(free, values)

    values, log_jacobian = jax.vmap(one)(hyper, params)
    return values, log_density - log_jacobian
