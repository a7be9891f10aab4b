"""A model's outcome distribution, evaluated for every posterior draw on every row."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution

from bayesbandits.beliefs.structure import Values, outcome_moments
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.protocol import Density
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model
from bayesbandits.numerics import make_key, padded_size, threefry_key

# What to compute from one row's outcome distribution, its observed outcome and a key.
Measure = Callable[[Distribution, Array, PRNGKeyArray], Array]

_CHUNK = 2048


@dataclasses.dataclass(frozen=True)
class StaticModel:
    """A model as a static argument of `jit`. Models that differ only in their arms' labels share compiled code."""

    density: Density
    model: Model = dataclasses.field(compare=False)

    @classmethod
    def of(cls, model: Model) -> StaticModel:
        return cls(model.density, model)


def log_likelihood(distribution: Distribution, outcome: Array, key: PRNGKeyArray) -> Array:
    """The log density of the observed outcome."""
    return distribution.log_prob(outcome)


def replicate(distribution: Distribution, outcome: Array, key: PRNGKeyArray) -> Array:
    """A fresh outcome."""
    return distribution.sample(key)


def mean_and_variance(distribution: Distribution, outcome: Array, key: PRNGKeyArray) -> Array:
    """The outcome's two moments; NaN for a distribution that does not state them."""
    return jnp.stack(outcome_moments(distribution))


def over_rows(
    measure: Measure, model: Model, values: Values, rows: Rows, key: PRNGKeyArray | None = None
) -> Float[np.ndarray, "draws rows *measure"]:
    """`measure` for every draw and row."""
    return np.concatenate([measured for _, measured in _in_chunks(measure, model, values, rows, key)], axis=1)


def total_log_likelihood(model: Model, values: Values, rows: Rows) -> Float[np.ndarray, " draws"]:
    """Each draw's weighted log likelihood of all rows, in memory that does not grow with the rows."""
    return np.sum([terms @ part.weight for part, terms in _in_chunks(log_likelihood, model, values, rows, None)], 0)


def is_discrete(model: Model, values: Values, rows: Rows) -> bool:
    """Whether the model's outcomes are whole numbers."""

    def marker(draw: Values, row: Rows) -> Array:
        distribution, _ = model.outcome(draw, row.context, row.arm, row.value, model.arms.table)
        return jnp.zeros((), int if distribution.support.is_discrete else float)

    first = jax.tree.map(lambda draws: np.asarray(draws)[0], latent_only(model, values))
    return jnp.issubdtype(jax.eval_shape(marker, first, rows.take(0)).dtype, int)


def latent_only(model: Model, values: Values) -> Values:
    """The draws without the deterministic sites."""
    return {name: values[name] for name, site in model.sites.items() if site.latent}


def counted_rows(rows: Rows) -> Rows:
    """The rows whose weight is above zero, as NumPy arrays."""
    rows = Rows._make(np.asarray(part) for part in rows)
    return rows.take(rows.weight > 0)


def weighted_rows(model: BaseModel, rows: Rows) -> Rows:
    """`counted_rows`, with the model's own weights applied. Do not learn from these: that applies them twice."""
    return counted_rows(rows._replace(weight=model.weights(rows)))


def single_rows(rows: Rows, limit: int) -> tuple[Rows, np.ndarray]:
    """At most `limit` single observations from all over these rows, which may have counts, and their positions."""
    if (rows.count != 1).any():
        rows = rows.unrolled(limit)
    positions = spread_positions(len(rows.arm), limit)
    return rows.take(positions), positions


def observations(rows: Rows) -> int:
    """How many observations the rows stand for."""
    return round(rows.count.sum())


def spread_positions(count: int, limit: int) -> np.ndarray:
    """At most `limit` positions from all over `range(count)`, in order.

    They are random, so that no period in a log lines up with them, but always the same: two models that are
    compared on one log are scored on the same rows.
    """
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, limit, replace=False))


def _in_chunks(
    measure: Measure, model: Model, values: Values, rows: Rows, key: PRNGKeyArray | None
) -> Iterator[tuple[Rows, np.ndarray]]:
    count = len(rows.arm)
    key = make_key(0) if key is None else key
    latent = latent_only(model, values)
    size = min(padded_size(count), _CHUNK)
    for start in range(0, count, size):
        part = rows.take(slice(start, start + size))
        chunk_key = threefry_key(jax.random.fold_in(key, start))
        measured = _measured(measure, StaticModel.of(model), latent, part.padded(size), model.arms.table, chunk_key)
        yield part, np.asarray(measured)[:, : len(part.arm)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measured(
    measure: Measure, static: StaticModel, values: Values, rows: Rows, arms: ArmTable, key: PRNGKeyArray
) -> Array:
    def one_row(draw: Values, row: Rows, key: PRNGKeyArray) -> Array:
        distribution, _ = static.model.outcome(draw, row.context, row.arm, row.value, arms)
        return measure(distribution, row.outcome, key)

    def one_draw(draw: Values, key: PRNGKeyArray) -> Array:
        return jax.vmap(one_row, (None, 0, 0))(draw, rows, jax.random.split(key, len(rows.arm)))

    count = len(next(iter(values.values())))
    return jax.lax.map(lambda pair: one_draw(*pair), (values, jax.random.split(key, count)))
