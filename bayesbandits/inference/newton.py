"""Damped Newton ascent, for one row's update, for a refit, and for the hyperparameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Probe(NamedTuple):
    """What is known at one point."""

    value: Array
    step: Any  # Newton's step from there, shaped like the point
    decrement: Array  # gradient · step: about the squared distance to the maximum, in standard deviations
    extra: Any


def maximise(
    probe: Callable[[Any, Any], Probe],
    start: Any,
    extra: Any,
    tolerance: float = 1e-7,
    while_loop: Callable[..., Any] = jax.lax.while_loop,
) -> tuple[Any, Probe]:
    """Climb from `start`, shortening any step that does not gain. Returns the last good point and its probe.

    `probe(point, extra)` is given the extra of the last good probe, and at first `extra`. The value is not finite
    if not even the start was good.
    """

    def unfinished(state: tuple[Any, Probe, Array, Array]) -> Array:
        _, here, share, count = state
        return (count == 0) | ((here.decrement > tolerance) & (share > 1e-14) & (count < 300))

    def attempt(state: tuple[Any, Probe, Array, Array]) -> tuple[Any, Probe, Array, Array]:
        point, here, share, count = state
        trial = jax.tree.map(lambda x, step: x + share * step, point, here.step)
        there = probe(trial, here.extra)
        rounding = 1e-13 * jnp.abs(there.value)
        gained = jnp.isfinite(there.value + there.decrement) & (there.value + rounding >= here.value)
        point, here = jax.tree.map(lambda new, old: jnp.where(gained, new, old), (trial, there), (point, here))
        return point, here, jnp.where(gained, 1.0, share / 4), count + 1

    nothing = Probe(jnp.full((), -jnp.inf), jax.tree.map(jnp.zeros_like, start), jnp.zeros(()), extra)
    return while_loop(unfinished, attempt, (start, nothing, jnp.ones(()), jnp.zeros((), int)))[:2]
