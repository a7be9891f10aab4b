"""The stopwatch of `experiments.peers`. It needs only NumPy, so that both sides' environments run the same one."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The log's last contexts, on which a policy is judged after a timed `update`.
JUDGED_ROWS = 2000


class Traffic(NamedTuple):
    """One run of a task, with what every arm would have shown."""

    task: str
    seed: int
    contexts: np.ndarray  # (rounds, width)
    rewards: np.ndarray  # (rounds, arms), expected: only for measuring regret
    outcomes: np.ndarray  # (rounds, arms)

    @property
    def arms(self) -> int:
        return self.rewards.shape[1]

    @property
    def width(self) -> int:
        return self.contexts.shape[1]

    def log(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The contexts, arms and outcomes that a uniformly random policy would have logged."""
        arms = np.random.default_rng(self.seed).integers(self.arms, size=len(self.contexts))
        return self.contexts, arms, self.outcomes[np.arange(len(arms)), arms]


class Timing(NamedTuple):
    """One player's figures."""

    steady: float  # seconds for each decision or row
    once: float  # seconds that only the first use pays: compiling, and solving if `steady` leaves that out
    units: int  # the decisions or rows that were timed
    regrets: list[float]


# A player prepares, off the clock, and returns the work to time. That returns the arms it chose for the traffic's
# last rows, or a function that chooses them off the clock.
Work = Callable[[], Any]


def rounds(play: Callable[[Any, list[float]], int], contexts: Any, traffic: Traffic) -> Work:
    """The work of a live run: `play(context, outcomes)` chooses an arm, learns its outcome and returns the arm."""
    contexts, outcomes = list(contexts), traffic.outcomes.tolist()
    return lambda: list(map(play, contexts, outcomes, strict=True))


def measure(player: Callable[..., Work], samples: list[Traffic], settings: dict[str, Any]) -> Timing:
    """Play the first sample of traffic to warm up, and then time each. The median resists a stray interruption."""
    timed, whole, regrets = [], [], []
    for traffic in [samples[0], *samples]:
        start = time.perf_counter()
        work = player(traffic, **settings)
        ready = time.perf_counter()
        chosen = work()
        end = time.perf_counter()
        timed.append(end - ready)
        whole.append(end - start)
        chosen = np.asarray(chosen() if callable(chosen) else chosen, int)
        rewards = traffic.rewards[-len(chosen) :]
        regrets.append(float(np.sum(rewards.max(1) - rewards[np.arange(len(chosen)), chosen])))
    size, once = len(samples[0].contexts), max(whole[0] - float(np.median(whole[1:])), 0.0)
    return Timing(float(np.median(timed[1:])) / size, once, size * len(samples), regrets[1:])


def main(folder: Path) -> None:
    """Time the players that `folder/order.json` lists, and write `folder/timings.json`."""
    order = json.loads((folder / "order.json").read_text())
    with np.load(folder / "traffic.npz") as file:
        runs = zip(file["contexts"], file["rewards"], file["outcomes"], strict=True)
        samples = [Traffic(order["task"], seed, *run) for seed, run in enumerate(runs)]
    module, timings = importlib.import_module(order["module"]), []
    for name, settings in order["players"]:
        player = getattr(module, name)
        # `simulate` plays all runs at once, and keeps its own time.
        timings.append(player(samples[0], **settings) if name == "simulated" else measure(player, samples, settings))
    (folder / "timings.json").write_text(json.dumps(timings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
