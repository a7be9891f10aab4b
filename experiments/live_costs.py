"""What an agent's bookkeeping costs: a propensity, a stored round, and 20,000 arms that come and go."""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import bayesbandits as bb
from experiments import common

LIVE_ARMS = 200


def _microseconds(call: Callable[[], Any], repeats: int) -> list[float]:
    """The median, the mean and the 99th percentile, after the first calls have compiled."""
    times = []
    for _ in range(repeats + 5):
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return [float(np.median(times[5:])), float(np.mean(times[5:])), float(np.percentile(times[5:], 99))]


def _play(agent: bb.Agent, context: np.ndarray | None, read: bool) -> float:
    decision = agent.choose(context)
    propensity = read and decision.propensity
    agent.observe(decision, 0.0)
    return propensity


def rounds(folder: Path, repeats: int, seed: int) -> list[list[Any]]:
    """`choose` and `observe` on a linear model with 4 arms and 20 features."""
    rng, model, lines = np.random.default_rng(seed), bb.models.linear(4, context=20, noise_sd=1.0, pooled=False), []
    context = rng.normal(size=20)
    for planner in (bb.SoftLookahead(), bb.Thompson()):
        name = type(planner).__name__
        in_memory, stored = bb.Agent(model, planner, seed), bb.Agent.open(folder / f"{name}.db", model, planner)
        ways = {"in memory": (in_memory, False), "reading the propensity": (in_memory, True), "stored": (stored, True)}
        for way, (agent, read) in ways.items():
            lines.append([name, way, *_microseconds(functools.partial(_play, agent, context, read), repeats)])
        stored.close()
    return lines


def propensities(repeats: int, seed: int) -> list[list[Any]]:
    """A round on Beta arms that have 20 rows each, with and without reading its propensity."""
    rng, lines = np.random.default_rng(seed), []
    for planner, arms in itertools.product((bb.SoftLookahead(), bb.Thompson()), (4, 100, 1000)):
        agent = bb.Agent(bb.models.bernoulli(arms), planner, seed)
        agent.update(None, rng.integers(arms, size=20 * arms), rng.random(20 * arms) < 0.1)
        alone, read = (_microseconds(functools.partial(_play, agent, None, read), repeats)[0] for read in (False, True))
        lines.append([type(planner).__name__, arms, alone, read])
    return lines


def turnover(arms: int, seed: int) -> list[list[Any]]:
    """Retire the oldest arm, add a new one and play a round, until this many have been offered."""
    agent, lines = bb.Agent(bb.models.bernoulli(LIVE_ARMS), seed=seed), []
    labels = iter(range(LIVE_ARMS, 2 * arms))

    def replace_one() -> None:
        label = next(labels)
        agent.retire_arm(label - LIVE_ARMS)
        agent.add_arm(label)
        agent.observe(agent.choose(), label % 2)

    for _ in range(4):
        median = _microseconds(replace_one, (arms - LIVE_ARMS) // 4 - 5)[0]
        lines.append([max(agent.arms) + 1, median, agent.belief.n_arms, common.peak_bytes() / 1e6])
    return lines


def main(argv: list[str] | None = None) -> None:
    """Print the tables. The file is written under `--out`, whose disk decides the cost of a stored round."""
    args = common.parser(__doc__).parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out) as folder:
        lines = rounds(Path(folder), 20 if args.quick else 1200, args.seed)
    common.write_table(args.out, "stored_round", ["planner", "round", "median µs", "mean µs", "99th µs"], lines)
    header = ["planner", "arms", "µs a round", "with its propensity"]
    common.write_table(args.out, "propensities", header, propensities(20 if args.quick else 400, args.seed))
    header = ["arms so far", "µs to replace an arm and play", "positions", "peak MB"]
    common.write_table(args.out, "arm_turnover", header, turnover(400 if args.quick else 20_000, args.seed))


if __name__ == "__main__":
    main()
