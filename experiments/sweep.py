"""Time every belief with every planner through Agent, choose_many, simulate and the command line.

Each combination of size, belief and planner gets a fresh process, which tries the drivers in turn. The whole
sweep takes about an hour, so pick with the filters.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb
from experiments import common, peers_ours

SIZES = {"small": (3, 1), "large": (50, 20)}  # arms, and the length of a context
FEW_CONTEXTS = np.array([[0.0], [1.0]])  # those of the small size, so that value iteration can list them
DRIVERS = ("agent", "many", "simulate", "cli")
# Prints a command's seconds and peak memory. A child's peak starts from its parent's, so the parent must be small.
_WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss])
"""


def overdispersed(context: Any, arm: Any, n_arms: int) -> None:
    slope = numpyro.sample("slope", dist.Normal(0.0, 0.3).expand(context.shape).to_event(1))
    concentration = numpyro.sample("concentration", dist.LogNormal(1.0, 1.0))
    with numpyro.plate("arm", n_arms):
        base = numpyro.sample("base", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(base[arm] + context @ slope), concentration))


def pooled(context: Any, arm: Any, n_arms: int) -> None:
    mean, spread = numpyro.sample("mean", dist.Normal(0.0, 1.0)), numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", n_arms):
        logit = numpyro.sample("logit", dist.Normal(mean, spread))
    numpyro.sample("y", dist.Bernoulli(logits=logit[arm]))


TRUTHS: dict[str, Callable[[int, int], Any]] = {
    "normal": lambda arms, width: bb.models.linear(arms, width, noise_sd=1.0, prior_sd=1.0),
    "binary": lambda arms, width: bb.models.logistic(arms, width, prior_sd=1.0),
    "count": lambda arms, width: bb.models.poisson(arms, width, prior_sd=0.3),
}
# Each belief's model, and the truth that it plays against.
BELIEFS: dict[str, tuple[Callable[[int, int], Any], str]] = {
    "linear": (lambda arms, width: bb.models.linear(arms, width), "normal"),
    "known-noise": (TRUTHS["normal"], "normal"),
    "bernoulli": (lambda arms, width: bb.models.bernoulli(arms), "binary"),
    "logistic": (lambda arms, width: bb.models.logistic(arms, width), "binary"),
    "poisson": (lambda arms, width: bb.models.poisson(arms, width), "count"),
    "general": (lambda arms, width: bb.Model(overdispersed, arms, width), "count"),
    "hierarchical": (lambda arms, width: bb.Model(pooled, arms), "binary"),
    "neural": (lambda arms, width: bb.models.neural(arms, width), "normal"),
}


class Figures(NamedTuple):
    """Seconds for the first call, and then for each decision: the mean, and the 99th percentile of calls."""

    first: float
    steady: float
    tail: float | None
    peak_bytes: int


class Cell:
    """One size, belief and planner. Each method times a driver."""

    def __init__(self, size: str, belief: str, planner: str, args: argparse.Namespace) -> None:
        (arms, width), (build, truth) = SIZES[size], BELIEFS[belief]
        self.rounds, self.rows, self.runs = (20, 50, 2) if args.quick else (1000, 10_000, 8)
        contexts = np.random.default_rng(args.seed).normal(size=(1000, width)) / np.sqrt(width)
        self.env = bb.envs.from_model(TRUTHS[truth](arms, width), FEW_CONTEXTS if size == "small" else contexts)
        traffic = peers_ours.drawn_traffic(self.env, self.rows, 1, args.seed)
        start = time.perf_counter()
        self.model, self.seed = build(arms, width), args.seed
        self.contexts, self.outcomes = (
            traffic["contexts"][0][:, : self.model.schema.width],
            traffic["outcomes"][0].tolist(),
        )
        listed = planner == "ValueIteration" and size == "small" and self.model.schema.width
        self.planner = getattr(bb, planner)(**({"contexts": FEW_CONTEXTS} if listed else {}))
        self.refusal = common.refusal(self.model, self.planner)
        self.set_up = time.perf_counter() - start

    def agent(self) -> Figures:
        """A round is `choose` and `observe`. The first call is a whole first run, with all that it compiles."""
        first = sum(self._rounds())
        calls = list(self._rounds())
        return Figures(first, np.mean(calls), np.quantile(calls, 0.99), common.peak_bytes())

    def many(self) -> Figures:
        agent = self._new_agent()
        first, *calls = (_seconds(lambda: agent.choose_many(self.contexts)) for _ in range(4))
        return Figures(first, np.mean(calls) / self.rows, None, common.peak_bytes())

    def simulate(self) -> Figures:
        start = time.perf_counter()
        result = bb.simulate(self.env, self.model, self.planner, self.rounds, self.runs, self.seed)
        first = time.perf_counter() - start
        return Figures(first, result.seconds.item() / (self.rounds * self.runs), None, common.peak_bytes())

    def cli(self) -> Figures:
        """`bayesbandits choose` on a saved agent: first with an empty compilation cache, and then with its own."""
        with tempfile.TemporaryDirectory() as folder:
            self._new_agent().save(state := Path(folder, "agent.db"))
            command = [sys.executable, "-c", _WATCHER, sys.executable, "-m", "bayesbandits.cli", "choose", state]
            command += [
                f"--context={name}={value}"
                for name, value in zip(self.model.schema.names, self.contexts[0], strict=True)
            ]
            if self.model.recipe is None:
                command += ["--model", f"{__file__}:{self.model.fn.__name__}"]
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_ENABLE_COMPILATION_CACHE": "true"}
            first, *calls = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(3))
        seconds, peak = np.mean(calls, axis=0)
        return Figures(first[0], seconds, None, peak * common.RSS_UNIT)

    def _new_agent(self) -> bb.Agent:
        return bb.Agent(self.model, self.planner, seed=self.seed)

    def _rounds(self) -> Iterator[float]:
        agent = self._new_agent()
        for context, outcomes in zip(self.contexts[: self.rounds], self.outcomes, strict=False):
            start = time.perf_counter()
            decision = agent.choose(context if context.size else None)
            agent.observe(decision, outcomes[decision.arm])
            yield time.perf_counter() - start


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def lines_of(names: tuple[str, str, str], args: argparse.Namespace) -> list[list[Any]]:
    """The table's lines for one size, belief and planner."""
    cell = Cell(*names, args)
    if cell.refusal:
        return [[*names, "refused", cell.set_up, "", "", "", ""]]
    lines = []
    for driver in args.driver:
        first, steady, tail, peak = getattr(cell, driver)()
        lines.append([*names, driver, cell.set_up, first, steady * 1e6, tail * 1e6 if tail else "", peak / 1e6])
    return lines


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    for name, choices in [("size", SIZES), ("belief", BELIEFS), ("planner", common.PLANNERS), ("driver", DRIVERS)]:
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    args = parser.parse_args(argv)
    if not args.quick:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # so that first calls are a first user's
    lines = []
    for names in itertools.product(args.size, args.belief, args.planner):
        print("Timing", *names, file=sys.stderr)
        lines += common.in_fresh_process(lines_of, names, args)
    header = ["size", "belief", "planner", "driver", "model and plan, s", "first call, s", "µs each", "p99, µs", "MB"]
    common.write_table(args.out, "sweep", header, lines)


if __name__ == "__main__":
    main()
