"""The value, gradient and Hessian of many rows' log likelihood, in constant memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayesbandits.beliefs.gaussian import Params, Precision, Quadratic
from bayesbandits.beliefs.structure import Hyper, Indices, Play, Structure
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.linalg import times

# From the hyperparameters, a row and its play to a function of the row's indices.
Term = Callable[[Hyper, Rows, Play], Callable[[Indices], Array]]

_TILE, _LEAST_TILE = 128, 32
# Above this many entries in an arm's blocks, sorting the rows by arm pays for itself in matrix products.
_SCATTERED = 64


def derivatives(function: Callable[[Indices], Array], point: Indices) -> tuple[Array, Indices, Array]:
    """A scalar function's value, gradient and negated Hessian."""

    def column(direction: Array) -> tuple[Array, Indices, Array]:
        (value, gradient), (_, curvature) = jax.jvp(jax.value_and_grad(function), (point,), (direction,))
        return value, gradient, -curvature

    if point.size == 1:
        value, gradient, curvature = column(jnp.ones(1))
        return value, gradient, curvature[None]
    return jax.vmap(column, out_axes=(None, None, 0))(jnp.eye(point.size))


def expansion(structure: Structure, arms: ArmTable, rows: Rows) -> Callable[..., Quadratic]:
    """The function that expands a weighted sum over these rows around a point. Trailing padding is skipped.

    It takes the hyperparameters, the point, and the `Term` to sum, which is the log likelihood by default.
    """
    rows = Rows._make(jnp.asarray(part, int if name == "arm" else float) for name, part in rows._asdict().items())
    size, counted = len(rows.arm), rows.weight != 0
    by_arm = structure.own * (structure.own + len(structure.shared_names)) > _SCATTERED
    if by_arm:
        order = jnp.sort(jnp.where(counted, rows.arm, len(arms.value)) * size + jnp.arange(size)) % size
        end, length = counted.sum(), int(np.clip(size // (8 * _LEAST_TILE * len(arms.value)), 1, 12)) * _LEAST_TILE
    else:
        end, length = jnp.max(jnp.where(counted, jnp.arange(size) + 1, 0)), _TILE

    def expand(hyper: Hyper, centre: Params, term: Term = structure.row_likelihood) -> Quadratic:
        def terms(row: Rows) -> tuple[Array, ...]:
            row, play = structure.weighted_play(arms, row)
            offset, on_shared, on_own = structure.design(hyper, play)
            indices = offset + times(on_shared, centre.shared) + times(on_own, centre.own[row.arm])
            found = derivatives(term(hyper, row, play), indices)
            value, slope, curvature = (jnp.where(row.weight == 0, 0, row.weight * part) for part in found)
            on_shared, on_own = (jnp.where(row.weight == 0, 0, part) for part in (on_shared, on_own))
            bent = [jnp.sum(curvature[..., None] * part, 1) for part in (on_shared, on_own)]
            return row.weight, value, slope, on_shared, on_own, *bent

        def add_tile(state: tuple[Array, Quadratic]) -> tuple[Array, Quadratic]:
            first, total = state
            places = first + jnp.arange(min(length, size))
            inside, places = places < end, jnp.minimum(places, size - 1)
            tile = rows.take(order[places] if by_arm else places)
            if by_arm:
                inside &= tile.arm == tile.arm[0]
                tile = tile._replace(arm=tile.arm[0])
            tile = tile._replace(weight=tile.weight * inside)
            axes: Rows = Rows._make(None if by_arm and name == "arm" else 0 for name in Rows._fields)
            weights, value, slope, on_shared, on_own, bent_shared, bent_own = jax.vmap(terms, (axes,))(tile)

            def to_arms(blocks: Array, right: Array) -> Array:
                if by_arm:
                    return blocks.at[tile.arm].add(jnp.einsum("nri,nrj->ij", on_own, right))
                return blocks.at[tile.arm].add(jnp.sum(on_own[..., None] * right[:, :, None], 1))

            gradient = Params(
                total.gradient.shared + jnp.sum(on_shared * slope[..., None], (0, 1)),
                to_arms(total.gradient.own[..., None], slope[..., None])[..., 0],
            )
            shared, border, own = total.precision
            shared += jnp.einsum("nri,nrj->ij", on_shared, bent_shared)
            precision = Precision(shared, to_arms(border, bent_shared), to_arms(own, bent_own))
            weight = total.weight + weights.sum()
            return first + inside.sum(), Quadratic(centre, total.value + value.sum(), gradient, precision, weight)

        start = (jnp.zeros((), int), Quadratic.zero(centre))
        return jax.lax.while_loop(lambda state: state[0] < end, add_tile, start)[1]

    return expand
