"""A model's likelihood, evaluated for every posterior draw on every row."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.structure import Values, outcome_moments
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.protocol import Density
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.likelihood import Likelihood
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model
from bayesbandits.numerics import make_key, padded_size, threefry_key

# What to compute from one row's likelihood, the place of one of its terms, the observed outcomes and a key.
Measure = Callable[[Likelihood, int, Array, PRNGKeyArray], Array]

_CHUNK = 2048


@dataclasses.dataclass(frozen=True)
class StaticModel:
    """A model as a static argument of `jit`. Models that differ only in their arms' labels share compiled code."""

    density: Density
    model: Model = dataclasses.field(compare=False)

    @classmethod
    def of(cls, model: Model) -> StaticModel:
        return cls(model.density, model)


def log_likelihood(stated: Likelihood, term: int, observed: Array, key: PRNGKeyArray) -> Array:
    """The log density of an observed outcome, or a factor's, without its weight."""
    count = len(stated.laws)
    return stated.laws[term].log_prob(observed[term]) if term < count else stated.factors[term - count]


def replicate(stated: Likelihood, term: int, observed: Array, key: PRNGKeyArray) -> Array:
    """A fresh outcome, given the earlier ones as they were observed. It is not censored."""
    return stated.laws[term].sample(key)


def mean_and_variance(stated: Likelihood, term: int, observed: Array, key: PRNGKeyArray) -> Array:
    """An outcome's two moments before any censoring; NaN for a distribution that does not state them."""
    return jnp.stack(outcome_moments(densities.uncensored(stated.laws[term])))


def censored_side(stated: Likelihood, term: int, observed: Array, key: PRNGKeyArray) -> Array:
    """1 if the true outcome lies above the observed one, -1 if it lies at or below it, and 0 if it is not censored."""
    censoring = densities.censoring(stated.laws[term])
    assert censoring is not None
    return censoring.censored.reshape(()) * (1 if isinstance(censoring, dist.RightCensoredDistribution) else -1)


def over_rows(
    measure: Measure, model: Model, values: Values, rows: Rows, key: PRNGKeyArray | None = None, term: int = 0
) -> Float[np.ndarray, "draws rows *measure"]:
    """`measure` of one term for every draw and row."""
    return np.concatenate([measured for _, measured in _in_chunks(measure, term, model, values, rows, key)], axis=1)


def total_log_likelihood(model: Model, values: Values, rows: Rows) -> Float[np.ndarray, " draws"]:
    """Each draw's weighted log likelihood of all rows, in memory that does not grow with the rows."""
    return np.sum([terms @ part.weight for part, terms in _in_chunks(_total, 0, model, values, rows, None)], 0)


def term_weights(model: Model, values: Values, rows: Rows) -> Float[np.ndarray, "rows terms"]:
    """The weight of each outcome, and then of each factor, within each row. It is 0 where that one is left out."""
    if not model.joint.compound:
        return np.ones((len(rows.arm), 1))
    return over_rows(_weights, model, first_draw(values), rows)[0]


def first_draw(values: Values) -> Values:
    """One draw, which is enough to measure what does not depend on the latent sites."""
    return jax.tree.map(lambda draws: np.asarray(draws)[:1], values)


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


def _total(stated: Likelihood, term: int, observed: Array, key: PRNGKeyArray) -> Array:
    return stated.total(observed)


def _weights(stated: Likelihood, term: int, observed: Array, key: PRNGKeyArray) -> Array:
    return jnp.stack(stated.weights)


def _in_chunks(
    measure: Measure, term: int, model: Model, values: Values, rows: Rows, key: PRNGKeyArray | None
) -> Iterator[tuple[Rows, np.ndarray]]:
    count = len(rows.arm)
    key = make_key(0) if key is None else key
    latent, static = latent_only(model, values), StaticModel.of(model)
    size = min(padded_size(count), _CHUNK)
    for start in range(0, count, size):
        part = rows.take(slice(start, start + size))
        chunk_key = threefry_key(jax.random.fold_in(key, start))
        measured = _measured(measure, term, static, latent, part.padded(size), model.arms.table, chunk_key)
        yield part, np.asarray(measured)[:, : len(part.arm)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _measured(
    measure: Measure, term: int, static: StaticModel, values: Values, rows: Rows, arms: ArmTable, key: PRNGKeyArray
) -> Array:
    def one_row(draw: Values, row: Rows, key: PRNGKeyArray) -> Array:
        return measure(static.model.likelihood(draw, row, arms), term, row.outcomes, key)

    def one_draw(draw: Values, key: PRNGKeyArray) -> Array:
        return jax.vmap(one_row, (None, 0, 0))(draw, rows, jax.random.split(key, len(rows.arm)))

    count = len(next(iter(values.values())))
    return jax.lax.map(lambda pair: one_draw(*pair), (values, jax.random.split(key, count)))
