"""`simulate`: check the arguments, play each entry, and gather the result."""

import contextlib
import functools
import math
import secrets
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
import xarray as xr
from rich.console import Console
from rich.progress import Progress

from bayesbandits import step
from bayesbandits.data.checks import whole_number
from bayesbandits.data.outcomes import titles
from bayesbandits.envs.protocol import Env
from bayesbandits.envs.rehearsal import AgentLike
from bayesbandits.linalg import CORES
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Planner
from bayesbandits.simulation import executors
from bayesbandits.simulation.entries import Entry, entries_of
from bayesbandits.simulation.job import Job, bytes_of
from bayesbandits.simulation.refits import blank_rows
from bayesbandits.simulation.rounds import Played, Setup, run_seeds

if TYPE_CHECKING:
    from distributed import Client

MAX_RESULT_BYTES = 8 * 2**30
# A chunk's beliefs should fit a core's cache. Past this many runs, vectorising gains nothing more.
_CHUNK_BYTES = 2**20
_WIDEST_CHUNK = 64
_REPLAY_BYTES = 2**27
_TIMERS = ("seconds", "solve_seconds", "compile_seconds")
_TOTALS = ("regret", "reward")
_OWN_NAMES = (*_TIMERS, *_TOTALS, "arm", "position", "context", "planner", "run", "round", "column", "agent_seed")

Source = BaseModel | AgentLike | None


@in_float64
def simulate[Name: Hashable](
    env: Env,
    model: Source,
    planners: Mapping[Name, Planner | tuple[Source, Planner]] | Planner,
    rounds: int = 1000,
    runs: int = 20,
    seed: int | None = 0,
    *,
    batch: int = 1,
    delay: int = 0,
    record: bool = False,
    progress: bool | None = None,
    client: "Client | None" = None,
    chunk: int | None = None,
) -> xr.Dataset:
    """Play each planner for `runs` independent runs of `rounds` rounds, on the same instances, contexts and noise.

    Args:
        env: One from `bb.envs`, or your own `Env`.
        model: The planners' model, or an agent, whose belief starts every run and is left unchanged. None
            stands for `env.model`.
        planners: Planners by name. A pair `(model, planner)` brings a model of its own.
        rounds: Decisions in each run.
        runs: Independent repetitions. Run `r` is the same however many there are.
        seed: Fixes all randomness; None draws a fresh one.
        batch: How many decisions are made before any of their outcomes is learned.
        delay: How many batches later than that the outcomes come. With `batch=1`, it is a number of rounds.
        record: Also keep each round's `arm`, its `position`, its encoded `context` and the `outcome`. Several
            outcomes have a variable each, under their names.
        progress: Whether to show a bar on standard error. By default, only in a terminal or a notebook.
        client: A `distributed.Client`, to play the runs on its workers with the same result.
        chunk: Runs that are vectorised together. The default suits the belief's size and the number of cores.

    Returns:
        `regret` and `reward`, cumulative and expected, over `(planner, run, round)`. For each planner, the `seconds`
        spent playing, and apart from those the `solve_seconds` of its plan and its `compile_seconds`.

    Example:
        >>> import bayesbandits as bb
        >>> env = bb.envs.from_model(bb.models.bernoulli(3))
        >>> result = bb.simulate(env, env.model, {"ucb": bb.UCB()}, rounds=50, runs=2)
        >>> dict(result.regret.sizes)
        {'planner': 1, 'run': 2, 'round': 50}
    """
    rounds, runs = whole_number(rounds, "rounds"), whole_number(runs, "runs")
    batch, delay = min(whole_number(batch, "batch"), rounds), whole_number(delay, "delay", least=0)
    chunk = None if chunk is None else min(whole_number(chunk, "chunk"), runs)
    seed = secrets.randbits(63) if seed is None else whole_number(seed, "seed", least=0)
    entries = entries_of(env, model, planners)
    result = _empty_result(entries, runs, rounds, record)
    seeds = run_seeds(seed, runs)
    result = result.assign_coords(agent_seed=("run", seeds[:, 1])).assign_attrs(seed=seed, batch=batch, delay=delay)

    console = Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if progress is None else progress
    # Every plan is solved before any run, so that a planner that cannot work is refused at once.
    jobs = []
    for index, entry in enumerate(entries):
        with _timed(result.solve_seconds, index):
            jobs.append(_job(entry, rounds, runs, batch, delay, chunk, record, shown))
    with Progress(console=console, disable=not shown, transient=progress is None) as bar:
        for index, job in enumerate(jobs):
            tick = functools.partial(bar.advance, bar.add_task("", total=runs * rounds))
            bar.update(bar.task_ids[-1], description=str(job.entry.name).replace("[", r"\["))
            if client is None:
                with _timed(result.compile_seconds, index):
                    executors.compile_ahead(job)
            play = executors.on_threads if client is None else functools.partial(executors.on_cluster, client)
            with _timed(result.seconds, index), contextlib.closing(play(job, seeds, tick)) as chunks:
                for first, played in chunks:
                    _store(result, (index, slice(first, first + job.chunk)), played, job.entry)
    return result


def recorded_outcomes(names: Sequence[str], all_names: Sequence[str]) -> list[str]:
    """The variables of a result that hold these among all of an environment's outcomes."""
    return ["outcome"] if len(all_names) == 1 else titles(names, _OWN_NAMES)


@contextlib.contextmanager
def _timed(timers: xr.DataArray, index: int) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timers.values[index] = time.perf_counter() - start


def _job(
    entry: Entry, rounds: int, runs: int, batch: int, delay: int, chunk: int | None, record: bool, progress: bool
) -> Job:
    width = entry.model.schema.width
    planner = entry.planner.for_model(entry.model)
    plan = step.plan_for(planner, entry.belief, width, progress)
    memory = step.start(planner, plan, entry.belief, width)
    if batch == 1 and not delay:
        memory = memory._replace(pending=None)
    aligned = np.array_equal(entry.env_positions, np.arange(len(entry.env.arms)))
    setup = jax.device_put(
        Setup(entry.env, entry.env_positions, plan, planner, width, aligned, entry.env_outcomes, batch)
    )
    if entry.history.refits_singly:
        return Job(entry, setup, memory, rounds, delay, [], 1, record)
    refits = entry.history.checkpoints(rounds - batch * delay, batch)
    replay_bytes = bytes_of(blank_rows(entry.history, refits[-1])) if refits else 1
    row_bytes = 8 * (3 + len(entry.env_outcomes) + width + step.listens(planner) * len(entry.env_positions) * width)
    replay_bytes += min(batch * (delay + 1), rounds) * row_bytes
    widest = min(_WIDEST_CHUNK, _CHUNK_BYTES // bytes_of((entry.belief, memory)), _REPLAY_BYTES // replay_bytes)
    return Job(entry, setup, memory, rounds, delay, refits, chunk or _chunk_size(runs, widest), record)


def _chunk_size(runs: int, widest: int) -> int:
    """Equal chunks that keep every core busy. Large beliefs are not vectorised, since `vmap` runs both branches."""
    if widest < 4:
        return 1
    waves = math.ceil(runs / (widest * CORES))
    return math.ceil(runs / (waves * CORES))


def _empty_result(entries: list[Entry], runs: int, rounds: int, record: bool) -> xr.Dataset:
    dims, shape = ("planner", "run", "round"), (len(entries), runs, rounds)
    schema = max((entry.model.schema for entry in entries), key=lambda schema: schema.width)
    outcomes = {name for entry in entries for name in recorded_outcomes(entry.env_outcomes, entry.env.outcomes)}
    size = 8 * math.prod(shape) * (4 + len(outcomes) + schema.width if record else 2)
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"the result would take {size / 2**30:,.0f} GiB, over the limit of {MAX_RESULT_BYTES / 2**30:.0f}; "
            "ask for fewer runs or rounds in each call, each with its own seed"
        )
    names = np.fromiter((entry.name for entry in entries), object)
    result = xr.Dataset(
        {total: (dims, np.empty(shape)) for total in _TOTALS}
        | {timer: ("planner", np.zeros(len(entries))) for timer in _TIMERS},
        {"planner": names, "run": np.arange(runs), "round": np.arange(1, rounds + 1)},
    )
    if not record:
        return result
    labels = [label for entry in entries for label in entry.model.arms.live.labels]
    numeric = all(isinstance(label, int | float) for label in labels)
    return (
        result.assign({name: (dims, np.full(shape, np.nan)) for name in sorted(outcomes)})
        .assign(
            arm=(dims, np.empty(shape, np.array(labels).dtype if numeric else object)),
            position=(dims, np.empty(shape, np.int32)),
            context=((*dims, "column"), np.full((*shape, schema.width), np.nan)),
        )
        .assign_coords(column=list(schema.names))
    )


def _store(result: xr.Dataset, where: tuple[int, slice], played: Played, entry: Entry) -> None:
    for total in _TOTALS:
        np.cumsum(getattr(played, total), axis=1, out=result.variables[total].values[where])
    if played.arm.size:
        result.arm.values[where] = np.array(entry.model.arms.labels, object)[played.arm]
        result.position.values[where] = played.arm
        for at, name in enumerate(recorded_outcomes(entry.env_outcomes, entry.env.outcomes)):
            result[name].values[where] = played.outcomes[..., at]
        result.context.values[where][..., : played.context.shape[-1]] = played.context
