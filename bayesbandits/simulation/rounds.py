"""The compiled part of a simulation: `step.act` and `step.observe`, looped over rounds and mapped over runs."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayesbandits import step
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import cells
from bayesbandits.data.records import Request, Rows
from bayesbandits.envs.protocol import Env
from bayesbandits.inference.evidence import Evidence
from bayesbandits.jax_internals import FOR_LONG_LOOPS
from bayesbandits.numerics import make_key, pytree, same_types, static, with_usable_key
from bayesbandits.planners.protocol import Memory, Planner, Situation

# The most rounds in one compiled call. Their number is data, so one program serves every length of run.
BLOCK = 256


@pytree
class Setup:
    """What all runs of one entry share."""

    env: Env
    # For each of the model's positions, the environment's position of that arm, or -1 for a spare one.
    env_positions: Int[Array | np.ndarray, " arms"]
    plan: PyTree
    planner: Planner = static()
    width: int = static()
    # Whether the model and the environment list the same arms in the same order.
    aligned: bool = static()
    outcomes: tuple[str, ...] = static()  # the environment's name for each of the model's outcomes
    batch: int = static()


class Run(NamedTuple):
    """What one run carries from round to round."""

    world: PyTree
    belief: Belief
    memory: Memory
    env_stream: PRNGKeyArray
    planner_stream: PRNGKeyArray


class Played[A: (np.ndarray, Array)](NamedTuple):
    """What happened in one round, or in many."""

    regret: Float[A, "*rounds"]
    reward: Float[A, "*rounds"]
    arm: Int[A, "*rounds"]
    outcomes: Float[A, "*rounds outcomes"]
    context: Float[A, "*rounds width"]  # of the arm that was played


def over_runs[T](function: Callable[[PyTree], T], runs: int) -> Callable[[PyTree], T]:
    """`vmap`, except for a single run, which then skips the branches and loop passes that it does not need."""
    if runs > 1:
        return jax.vmap(function)
    return lambda run: jax.tree.map(lambda x: jnp.asarray(x)[None], function(jax.tree.map(lambda x: x[0], run)))


def run_seeds(entropy: int, runs: int) -> Int[np.ndarray, "runs 3"]:
    """Each run's seeds for the environment and for the planner, and its number. None depends on how many there are."""
    words = np.random.SeedSequence(entropy).generate_state(2 * runs, np.uint64)
    return np.column_stack([(words >> np.uint64(1)).astype(np.int64).reshape(runs, 2), np.arange(runs)])


def start_world(env: Env, seed: Array, run: Array | int = 0) -> tuple[PyTree, PRNGKeyArray]:
    """A run's world, and the stream of its contexts and noise."""

    def start(key: PRNGKeyArray) -> tuple[PyTree, PRNGKeyArray]:
        world_key, stream = jax.random.split(key)
        world = env.start_run(world_key, jnp.asarray(run))
        # Trace a round too: if its samplers need another kind of key, the whole run must use that kind.
        jax.eval_shape(a_round, world, stream)
        return world, stream

    def a_round(world: PyTree, stream: PRNGKeyArray) -> PyTree:
        world, context, key = show_round(env, world, stream, jnp.zeros((), int))
        return env.outcome(world, context, jnp.zeros((), int), key)

    return with_usable_key(start, make_key(seed))


def show_round(env: Env, world: PyTree, stream: PRNGKeyArray, round: Array) -> tuple[PyTree, Array, PRNGKeyArray]:
    """The world in this round, its context, and the key of its outcome, whichever arm is played."""
    context_key, noise_key = jax.random.split(jax.random.fold_in(stream, round))
    moved, context = env.step(world, context_key, round)
    return same_types(moved, world), jnp.zeros(0) if context is None else jnp.asarray(context, float), noise_key


def play_round(setup: Setup, run: Run, round: Array) -> tuple[Run, Played]:
    """One decision, whose outcome is learned at once."""
    shown = show(setup, run, round)
    run, played = decide(setup, run, round, shown)
    situation = Situation.of(run.belief, shown.request, setup.plan, run.memory)
    belief, memory = step.observe(setup.planner, situation, row_of(run.belief, played))
    return run._replace(belief=belief, memory=memory), played


def row_of(belief: Belief, played: Played) -> Rows:
    """What one round teaches."""
    return belief.row(played.context, played.arm, played.outcomes, jnp.ones(()))


class Shown(NamedTuple):
    """A round before its decision."""

    world: PyTree
    context: Array  # as the environment has it
    rewards: Array
    best: Array
    noise_key: PRNGKeyArray
    request: Request


def show(setup: Setup, run: Run, round: Array) -> Shown:
    """Move a run's world to this round."""
    env, positions = setup.env, setup.env_positions
    world, shown, noise_key = show_round(env, run.world, run.env_stream, round)
    rewards, available = jnp.asarray(env.rewards(world, shown), float), jnp.asarray(env.available(world, shown), bool)
    _check_shapes(env, setup.width, shown, rewards)
    best = jnp.max(jnp.where(available, rewards, -jnp.inf))

    context = shown if setup.width else jnp.zeros(0)
    if not setup.aligned:
        context, available = (
            context[positions] if context.ndim == 2 else context,
            available[positions] & (positions >= 0),
        )
    return Shown(world, shown, rewards, best, noise_key, Request(context, available))


def decide(setup: Setup, run: Run, round: Array, shown: Shown) -> tuple[Run, Played]:
    """One decision, and the outcome that it will have."""
    env, context = setup.env, shown.request.context
    situation = Situation.of(run.belief, shown.request, setup.plan, run.memory)
    info, memory = step.act(setup.planner, situation, jax.random.fold_in(run.planner_stream, round))
    env_arm = info.arm if setup.aligned else setup.env_positions[info.arm]
    drawn = env.outcome(shown.world, shown.context, env_arm, shown.noise_key)
    played_context, reward = context if context.ndim == 1 else context[info.arm], shown.rewards[env_arm]
    played = Played(shown.best - reward, reward, info.arm, _outcomes(setup, drawn), played_context)
    world = env.react(shown.world, shown.context, env_arm, drawn)
    if len({jax.tree.structure(world), jax.tree.structure(shown.world)}) > 1:
        raise ValueError(
            f"{type(env).__name__}.react gave {world!r:.60}; return the next world, in the form that it got"
        )
    return run._replace(world=same_types(world, shown.world), memory=memory), played


def _outcomes(setup: Setup, drawn: Array | Mapping[str, Array]) -> Float[Array, " outcomes"]:
    """What the environment drew, in the model's order."""
    names = setup.env.outcomes
    if len(names) == 1 and not isinstance(drawn, Mapping):
        drawn = {names[0]: drawn}
    if not isinstance(drawn, Mapping) or set(drawn) != set(names):
        raise ValueError(
            f"{type(setup.env).__name__}.outcome must give the outcomes {cells.listed(names)}; return a mapping with "
            "those keys, and NaN for one that is absent"
        )
    return jnp.stack([jnp.asarray(drawn[name], float).reshape(()) for name in setup.outcomes])


def _check_shapes(env: Env, width: int, context: Array, rewards: Array) -> None:
    name, arms = type(env).__name__, len(env.arms)
    if width and context.shape not in [(width,), (arms, width)]:
        raise ValueError(f"{name}.step gave a context of shape {context.shape}; return {(width,)} or {(arms, width)}")
    if rewards.shape != (arms,):
        raise ValueError(f"{name}.rewards gave shape {rewards.shape}; return one number for each of the {arms} arms")


@jax.jit
def begin(setup: Setup, belief: Belief, memory: Memory, seeds: Int[Array, "runs 3"]) -> Run:
    """Fresh runs, from their `run_seeds`."""

    def one(seeds: Array) -> Run:
        world, env_stream = start_world(setup.env, seeds[0], seeds[2])
        return Run(world, belief, memory, env_stream, make_key(seeds[1]))

    return over_runs(one, len(seeds))(seeds)


@functools.partial(jax.jit, donate_argnames="runs")
def advance(setup: Setup, runs: Run, first: Array, count: Array) -> tuple[Run, Played, Array, Array]:
    """Play `count` rounds, at most `BLOCK`, or until a belief has worn out.

    Returns the runs, their rounds (time first), the number of those, and the beliefs' health.
    """
    size = len(runs.env_stream)
    traced = jax.jit(lambda runs, round: over_runs(lambda run: play_round(setup, run, round), size)(runs))

    inference = runs.belief.inference

    def goes_on(carry: tuple[Array, Run, Played]) -> Array:
        index, runs, _ = carry
        is_worn = over_runs(inference.drifted, size)(runs.belief).any() if inference.wears_out else False
        return (index < count) & ~((index > 0) & is_worn)

    def play(carry: tuple[Array, Run, Played]) -> tuple[Array, Run, Played]:
        index, runs, log = carry
        runs, played = traced(runs, first + index)
        store = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return index + 1, runs, jax.tree.map(store, log, same_types(played, log))

    number = jnp.zeros((BLOCK, size))
    outcomes, contexts = (jnp.zeros((BLOCK, size, width)) for width in (len(setup.outcomes), setup.width))
    log = Played(number, number, number.astype(jnp.int32), outcomes, contexts)
    count, runs, log = jax.lax.while_loop(goes_on, play, (jnp.zeros((), int), runs, log))
    return runs, log, count, over_runs(inference.healthy, size)(runs.belief)


@jax.jit(compiler_options=FOR_LONG_LOOPS)
def refit(beliefs: Belief, rows: Rows, folded: Evidence | None) -> Belief:
    """Relinearise each run's belief. One run at a time, so that each takes only the Newton steps that it needs."""
    return jax.lax.map(lambda run: beliefs.inference.refit(*run), (beliefs, rows, folded))
