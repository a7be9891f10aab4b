"""Offline pre-training: fitted value iteration on synthetic beliefs, once for each process and setting."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float
from rich.console import Console
from rich.progress import track

from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.numerics import in_float64, make_key
from bayesbandits.planners.deep.form import ValueForm

_STEPS_PER_RECORD = 50
_FIX = "lower learning_rate, or leave it at its default"


class Pretrained(NamedTuple):
    """The weights, and the mean loss and the root mean square Bellman residual of each block of steps."""

    weights: np.ndarray
    curves: Float[np.ndarray, "2 records"]


class Schedule(NamedTuple):
    """How long and how fast to train."""

    steps: int
    batch: int
    learning_rate: float
    seed: int

    @property
    def records(self) -> np.ndarray:
        """The step at which each block ends."""
        return np.minimum(np.arange(0, self.steps, _STEPS_PER_RECORD) + _STEPS_PER_RECORD, self.steps)


def pretrain(form: ValueForm, schedule: Schedule, progress: bool) -> Pretrained:
    """Train the form's network against its own backup, or return what an earlier call trained."""
    entry = _cache_entry(form, schedule)
    if not entry:
        entry.append(_train(form, schedule, progress))
    return entry[0]


@functools.lru_cache(maxsize=32)
def _cache_entry(form: ValueForm, schedule: Schedule) -> list[Pretrained]:
    """The list that holds a result, once there is one. Separate from `pretrain`, to keep `progress` out of the key."""
    return []


@in_float64
def _train(form: ValueForm, schedule: Schedule, progress: bool) -> Pretrained:
    weights = form.initial(schedule.seed)
    if not schedule.steps:
        return Pretrained(weights, np.zeros((2, 0)))
    rate = optax.cosine_decay_schedule(schedule.learning_rate, schedule.steps, alpha=form.final_rate)
    optimiser = adam(lambda step: rate(step).astype(np.float32))

    def loss(weights: Weights, step: Array) -> tuple[Array, Array]:
        key = jax.random.fold_in(make_key(schedule.seed), step)
        return loss_and_square(form.offline_residuals(weights, key, schedule.batch))

    def descend(step: Array, carried: tuple) -> tuple:
        weights, moments, totals = carried
        measures, gradient = jax.value_and_grad(loss, has_aux=True)(weights, step)
        change, moments = optimiser.update(gradient, moments)
        return optax.apply_updates(weights, change), moments, totals + jax.numpy.stack(measures)

    run_block = jax.jit(lambda start, stop, *carried: jax.lax.fori_loop(start, stop, descend, (*carried, np.zeros(2))))
    moments, start, curves = jax.jit(optimiser.init)(weights), 0, []
    console = Console(stderr=True)
    for stop in track(schedule.records.tolist(), "Training", console=console, transient=True, disable=not progress):
        weights, moments, totals = run_block(start, stop, weights, moments)
        mean_loss, mean_square = np.asarray(totals) / (stop - start)
        if not (np.isfinite(mean_square) and np.isfinite(np.asarray(weights)).all()):
            raise ValueError(f"DeepValueIteration's training diverged by step {stop}: its loss is not finite; {_FIX}")
        curves.append((mean_loss, mean_square**0.5))
        start = stop
    if curves[-1][1] > form.tolerance:
        raise ValueError(
            f"DeepValueIteration's training diverged or stopped early: the Bellman residual ends at "
            f"{curves[-1][1]:.3g}, above {form.tolerance:g}; raise pretrain_steps, or {_FIX}"
        )
    return Pretrained(np.asarray(weights), np.array(curves).T)


def adam(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """The optimiser of both phases."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate, b2=0.99))


def loss_and_square(residuals: Array) -> tuple[Array, Array]:
    """The Huber loss that both phases minimise, and the mean squared residual."""
    return optax.huber_loss(residuals).mean(), (residuals**2).mean()
