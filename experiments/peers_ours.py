"""Our side of `experiments.peers`: the tasks, and the players, which use only the public interface."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import bayesbandits as bb
from bayesbandits.envs.synthetic import UnitBall
from bayesbandits.numerics import in_float64
from bayesbandits.simulation.rounds import run_seeds, show_round, start_world
from experiments import exact_thompson
from experiments.common import planner_for
from experiments.peers_harness import JUDGED_ROWS, Timing, Traffic, Work, rounds


class OneContext(UnitBall):
    """The linear unit-ball task with one context for all arms, which is the form that every peer takes."""

    def step(self, world: jax.Array, key: jax.Array, round: jax.Array) -> tuple[jax.Array, jax.Array]:
        world, contexts = super().step(world, key, round)
        return world, contexts[0]


TASKS = {
    "linear": lambda: OneContext(1, 4, 20),
    "logistic": bb.envs.logistic,
    "pricing": bb.envs.seat_pricing,
    "ladder": lambda: exact_thompson.TASKS["price ladder"].env,
    "wide": lambda: OneContext(1, 20, 50),
}


@functools.cache
def env_of(task: str) -> bb.Env:
    return TASKS[task]()


@in_float64
def drawn_traffic(env: bb.Env, rounds: int, runs: int, seed: int) -> dict[str, np.ndarray]:
    """The runs that `bb.simulate` plays from this seed, with every arm's outcome in every round."""

    def run(seed: jax.Array) -> Any:
        world, stream = start_world(env, seed)

        def one_round(world: Any, round: jax.Array) -> Any:
            world, context, noise = show_round(env, world, stream, round)
            outcomes = jax.vmap(lambda arm: env.outcome(world, context, arm, noise))(jnp.arange(len(env.arms)))
            return world, {"contexts": context, "rewards": env.rewards(world, context), "outcomes": outcomes}

        return jax.lax.scan(one_round, world, jnp.arange(rounds))[1]

    return jax.device_get(jax.lax.map(run, run_seeds(seed, runs)[:, 0]))


def _agent(traffic: Traffic, planner: str) -> bb.Agent:
    env = env_of(traffic.task)
    return bb.Agent(env.model, planner_for(planner, env, len(traffic.contexts)), seed=traffic.seed)


def live(traffic: Traffic, planner: str) -> Work:
    agent, position = _agent(traffic, planner), {label: at for at, label in enumerate(env_of(traffic.task).arms.labels)}

    def play(context: np.ndarray, outcomes: list[float]) -> int:
        decision = agent.choose(context)
        arm = position[decision.arm]
        agent.observe(decision, outcomes[arm])
        return arm

    return rounds(play, traffic.contexts, traffic)


def update(traffic: Traffic) -> Work:
    agent, log = _agent(traffic, "UCB"), traffic.log()

    def work() -> Any:
        agent.update(*log)
        jax.block_until_ready(agent.belief)
        return lambda: agent.choose_many(traffic.contexts[-JUDGED_ROWS:]).arm

    return work


def choose_many(traffic: Traffic, planner: str, learned: int) -> Work:
    agent = _agent(traffic, planner)
    agent.update(*(part[:learned] for part in traffic.log()))
    return lambda: agent.choose_many(traffic.contexts).arm


def simulated(traffic: Traffic, planner: str, runs: int, seed: int) -> Timing:
    """Solving or training counts as steady time here, together with whatever it compiles."""
    env, length = env_of(traffic.task), len(traffic.contexts)
    result = bb.simulate(env, env.model, planner_for(planner, env, length), length, runs, seed).isel(planner=0)
    steady = float(result.seconds + result.solve_seconds) / (runs * length)
    return Timing(steady, float(result.compile_seconds), runs * length, result.regret.values[:, -1].tolist())
