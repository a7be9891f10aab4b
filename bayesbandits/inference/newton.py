"""Damped Newton ascent, for one row's update, for a refit, and for the hyperparameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Probe[Point, Extra](NamedTuple):
    """The objective and its Newton step at one point."""

    value: Array
    step: Point
    decrement: Array  # gradient · step: about the squared distance to the maximum, in standard deviations
    extra: Extra  # whatever else the caller computes there


# The best point so far, its probe, the share of its step to try next, and the number of attempts.
type _Search[Point, Extra] = tuple[Point, Probe[Point, Extra], Array, Array]


def maximise[Point, Extra](
    probe: Callable[[Point, Extra], Probe[Point, Extra]],
    start: Point,
    extra: Extra,
    tolerance: float = 1e-7,
    while_loop: Callable[..., _Search[Point, Extra]] = jax.lax.while_loop,
) -> tuple[Point, Probe[Point, Extra]]:
    """Climb from `start`, shortening any step that does not gain. Returns the last good point and its probe.

    `probe(point, extra)` is given the extra of the last good probe, and at first `extra`. The value is not finite
    if not even the start was good.
    """

    def unfinished(state: _Search[Point, Extra]) -> Array:
        _, here, share, count = state
        return (count == 0) | ((here.decrement > tolerance) & (share > 1e-14) & (count < 300))

    def attempt(state: _Search[Point, Extra]) -> _Search[Point, Extra]:
        point, here, share, count = state
        trial = jax.tree.map(lambda x, step: x + share * step, point, here.step)
        there = probe(trial, here.extra)
        rounding = 1e-13 * jnp.abs(there.value)
        gained = jnp.isfinite(there.value + there.decrement) & (there.value + rounding >= here.value)
        point, here = jax.tree.map(lambda new, old: jnp.where(gained, new, old), (trial, there), (point, here))
        return point, here, jnp.where(gained, 1.0, share / 4), count + 1

    nothing = Probe(jnp.full((), -jnp.inf), jax.tree.map(jnp.zeros_like, start), jnp.zeros(()), extra)
    return while_loop(unfinished, attempt, (start, nothing, jnp.ones(()), jnp.zeros((), int)))[:2]


def python_loop[T](unfinished: Callable[[T], Array], attempt: Callable[[T], T], state: T) -> T:
    """`jax.lax.while_loop` for steps that are not traced."""
    while unfinished(state):
        state = attempt(state)
    return state
