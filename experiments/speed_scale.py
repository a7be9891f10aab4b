"""Scale: the memory that 1,000 arms of 50 features take, and the cost of a round after a million of them."""

import time
from typing import Any

import numpy as np

import bayesbandits as bb
from experiments import common

MODELS = ("linear", "logistic")


def _task(name: str, arms: int, width: int, seed: int) -> tuple[bb.Agent, np.ndarray, np.ndarray]:
    """An agent on the default model, 10,000 contexts, and each arm's chance of paying 1."""
    stream = np.random.default_rng(seed)
    contexts = stream.normal(size=(10_000, width)) / np.sqrt(width)
    return bb.Agent(getattr(bb.models, name)(arms, width), bb.Thompson(), seed=seed), contexts, stream.random(arms)


def _play(agent: bb.Agent, contexts: np.ndarray, chances: np.ndarray, rounds: int, seed: int) -> np.ndarray:
    """The seconds that each round takes."""
    times, luck = np.empty(rounds), np.random.default_rng(seed).random(rounds)
    for round in range(rounds):
        context, start = contexts[round % len(contexts)], time.perf_counter()
        decision = agent.choose(context)
        agent.observe(decision, float(luck[round] < chances[decision.arm]))
        times[round] = time.perf_counter() - start
    return times


def many_arms(name: str, quick: bool, seed: int) -> list[Any]:
    """Learn from a log, play live, choose for a batch and predict, all in this process."""
    arms, width, rows = (30, 5, 100) if quick else (1000, 50, 10_000)
    agent, contexts, chances = _task(name, arms, width, seed)
    logged = np.arange(rows) % arms
    agent.update(contexts[:rows], logged, np.random.default_rng(seed).random(rows) < chances[logged])
    times = _play(agent, contexts, chances, rows // 50, seed)
    agent.choose_many(contexts[: rows // 10])
    agent.predict(contexts[0])
    return [name, f"{arms:,} × {width}", np.median(times) * 1e6, common.peak_bytes() / 1e6]


def many_rounds(name: str, quick: bool, seed: int) -> list[Any]:
    """The median of 10,000 rounds, early and late, and the mean of all that lie between, refits included."""
    stretch = 50 if quick else 10_000
    agent, contexts, chances = _task(name, 4, 20, seed)
    early = _play(agent, contexts, chances, 2 * stretch, seed)[stretch:]
    held = common.peak_bytes()
    later = _play(agent, contexts, chances, (3 if quick else 99) * stretch, seed + 1)
    times = np.array([np.median(early), np.median(later[-stretch:]), later.mean()]) * 1e6
    return [name, *times, held / 1e6, common.peak_bytes() / 1e6]


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=["arms", "rounds"], default=["arms", "rounds"])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args(argv)
    headers = {
        "arms": ["model", "arms × features", "round, µs", "peak MB"],
        "rounds": ["model", "µs after 10⁴", "µs after 10⁶", "mean µs", "peak MB, early", "peak MB, late"],
    }
    for part in args.only:
        measure = many_arms if part == "arms" else many_rounds
        lines = [common.in_fresh_process(measure, name, args.quick, args.seed) for name in args.model]
        common.write_table(args.out, f"scale_{part}", headers[part], lines)


if __name__ == "__main__":
    main()
