"""Where chunks of runs are played: on this machine's cores, or on a Dask cluster."""

import functools
import pickle
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING

import numpy as np

from bayesbandits.linalg import CORES
from bayesbandits.numerics import in_float64
from bayesbandits.simulation.job import Job
from bayesbandits.simulation.rounds import Played

if TYPE_CHECKING:
    from distributed import Client

# Called with the number of decisions made since the last call.
Tick = Callable[[int], object]
# Each chunk's first run and its rounds, in the order that they finish.
Chunks = Generator[tuple[int, Played]]


def compile_ahead(job: Job) -> None:
    """Fill JAX's cache with the job's programs."""
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(in_float64(lambda program: program.compile()), job.programs))


def on_threads(job: Job, seeds: np.ndarray, tick: Tick) -> Chunks:
    """One chunk on each core at a time. Compiled code releases the GIL."""
    stopped = threading.Event()

    def tick_or_stop(decisions: int) -> None:
        if stopped.is_set():
            raise CancelledError
        tick(decisions)

    pool = ThreadPoolExecutor(CORES)
    try:
        futures = {
            pool.submit(job.play, first, seeds[first : first + job.chunk], tick_or_stop): first
            for first in range(0, len(seeds), job.chunk)
        }
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def on_cluster(client: Client, job: Job, seeds: np.ndarray, tick: Tick) -> Chunks:
    """One task for each chunk. Dask plays a lost worker's chunks again elsewhere, from the same seeds."""
    import cloudpickle
    import distributed

    # A task rather than scattered data, so that Dask can recompute it too. It travels as bytes, because Dask
    # would unpickle it outside float64, where JAX rounds its arrays.
    shared = client.submit(functools.partial(bytes, cloudpickle.dumps(job)), pure=False)
    futures = {
        client.submit(_play_pickled, shared, first, seeds[first : first + job.chunk], pure=False): first
        for first in range(0, len(seeds), job.chunk)
    }
    try:
        for future in distributed.as_completed(futures, loop=client.loop):
            played = future.result()
            tick(played.regret.size)
            yield futures.pop(future), played
    finally:
        client.cancel([*futures, shared])


def _play_pickled(job: bytes, first_run: int, seeds: np.ndarray) -> Played:
    return _unpickled(job).play(first_run, seeds)


# A worker keeps its copy of the job, and so compiles it once.
_unpickled = functools.lru_cache(maxsize=2)(in_float64(pickle.loads))
