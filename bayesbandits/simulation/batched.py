"""The compiled part of a simulation whose decisions come in batches, or whose outcomes come late."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from bayesbandits import step
from bayesbandits.beliefs.pending import Pending
from bayesbandits.data.records import Request
from bayesbandits.numerics import same_types
from bayesbandits.planners.protocol import Memory, Situation
from bayesbandits.simulation import rounds
from bayesbandits.simulation.rounds import Played, Run, Setup


class Batch(NamedTuple):
    """Decisions whose outcomes are on their way. Each array runs over the runs, and then over the decisions."""

    played: Played
    requests: Request | None  # only for a planner that hears of outcomes


@functools.partial(jax.jit, donate_argnames="runs")
def decide(setup: Setup, runs: Run, first: Array, count: Array, block: Array) -> tuple[Run, Batch]:
    """Make `count` decisions in each run, as `Agent.choose_many` does in blocks of this size."""
    planner = setup.planner
    in_blocks = planner.sees_pending and step.block_size(planner, setup.batch, runs.belief.n_arms) > 1

    @jax.jit
    def one(index: Array, run: Run, seen: Pending | None) -> tuple[Run, Pending | None, Batch]:
        shown = rounds.show(setup, run, first + index)
        if in_blocks:
            situation, pending = Situation.of(run.belief, shown.request, setup.plan, run.memory), run.memory.pending
            seen = jax.lax.cond(index % block == 0, lambda: step.for_block(situation), lambda: seen)
            run = run._replace(memory=Memory(run.memory.state, seen))
        run, played = rounds.decide(setup, run, first + index, shown)
        if in_blocks:
            run = run._replace(memory=Memory(run.memory.state, pending.after(played.context, played.arm)))  # type: ignore[union-attr]
        return run, seen, Batch(played, shown.request if step.listens(planner) else None)

    def turn(index: Array, carry: tuple[Run, Pending | None, Batch]) -> tuple[Run, Pending | None, Batch]:
        run, seen, made = one(index, *carry[:2])
        store = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return *same_types((run, seen), carry[:2]), jax.tree.map(store, carry[2], made)

    def batch(run: Run) -> tuple[Run, Batch]:
        seen = Pending(jnp.zeros(run.belief.n_arms)) if in_blocks else None
        log = jax.tree.map(
            lambda part: jnp.zeros((setup.batch, *part.shape), part.dtype), one.eval_shape(count, run, seen)[2]
        )
        run, _, log = jax.lax.fori_loop(jnp.zeros_like(count), count, turn, (run, seen, log))
        return run, log

    return rounds.over_runs(batch, len(runs.env_stream))(runs)


@functools.partial(jax.jit, donate_argnames="runs")
def arrive(setup: Setup, runs: Run, batch: Batch, learns: Array) -> tuple[Run, Array]:
    """The runs once a whole batch's outcomes have come, and their beliefs' health.

    Without `learns` the beliefs are left as they are, for a refit that takes in these rows.
    """

    def one(pair: tuple[Run, Batch]) -> tuple[Run, Array]:
        run, batch = pair

        def hear(index: Array, state: PyTree) -> PyTree:
            played, request = jax.tree.map(lambda part: part[index], batch)
            situation = Situation.of(run.belief, request, setup.plan, Memory(state))
            return step.hear(setup.planner, situation, rounds.row_of(run.belief, played))

        def learn(index: Array, belief: PyTree) -> PyTree:
            row = rounds.row_of(belief, jax.tree.map(lambda part: part[index], batch.played))
            return same_types(belief.inference.update(belief, row), belief)

        state, pending = run.memory
        if batch.requests is not None:
            state = jax.lax.fori_loop(0, setup.batch, hear, state)
        if pending is not None:
            pending = pending.without(jnp.bincount(batch.played.arm, length=run.belief.n_arms))
        belief = jax.lax.fori_loop(0, setup.batch * learns, learn, run.belief)
        return run._replace(belief=belief, memory=Memory(state, pending)), belief.inference.healthy(belief)

    return rounds.over_runs(one, len(runs.env_stream))((runs, batch))
