"""Every planner at its defaults on every benchmark: the mean regret and its standard error.

Unless --horizon is given, no planner knows the length of the run. A dash marks a pair that the planner refuses.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import bayesbandits as bb
from experiments import common


class Benchmark(NamedTuple):
    title: str
    env: Callable[[], bb.Env]
    rounds: int
    runs: int


BENCHMARKS = {
    "pricing": Benchmark("Seat pricing, paper's", bb.envs.seat_pricing, 500, 1024),
    "pricing-random": Benchmark("Seat pricing, random", lambda: bb.envs.seat_pricing("random"), 500, 1024),
    "logistic": Benchmark("Logistic, paper's", bb.envs.logistic, 5000, 64),
    "logistic-random": Benchmark("Logistic, random", lambda: bb.envs.logistic("random"), 5000, 64),
    "logistic-per-arm": Benchmark("Logistic, slope per arm", lambda: bb.envs.logistic("random", False), 5000, 8),
    "unit-ball": Benchmark("Unit ball, linear", bb.envs.unit_ball, 500, 128),
    "bernoulli": Benchmark("Ten Bernoulli arms", lambda: bb.envs.from_model(bb.models.bernoulli(10)), 100, 1024),
    "iris": Benchmark("Iris", bb.envs.iris, 1000, 64),
}


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument("--planners", nargs="+", choices=common.PLANNERS, default=common.PLANNERS)
    parser.add_argument("--horizon", action="store_true", help="tell the planners that can use it the run's length")
    args = parser.parse_args(argv)
    rows, ratios = [], []
    for name in args.only:
        title, make_env, rounds, runs = BENCHMARKS[name]
        env, (rounds, runs) = make_env(), (20, 4) if args.quick else (rounds, runs)
        finals = [_final_regrets(env, planner, rounds, runs, args) for planner in args.planners]
        means = np.array([np.nan if final is None else final.mean() for final in finals])
        cells = ["–" if final is None else common.estimate(final) for final in finals]
        best = np.fmin.reduce(means)
        cells = [f"**{cell}**" if mean == best else cell for cell, mean in zip(cells, means, strict=True)]
        rows.append([title, f"{runs:,} × {rounds:,}", *cells])
        ratios.append(means / max(best, 1e-12))
        print(*rows[-1], sep=" | ", file=sys.stderr)
    for title, summary in [("geometric mean", np.prod(ratios, 0) ** (1 / len(ratios))), ("worst", np.max(ratios, 0))]:
        rows.append([f"Ratio to the best: {title}", "", *("–" if np.isnan(x) else f"{x:.2f}" for x in summary)])
    name = "planners_with_horizon" if args.horizon else "planners"
    common.write_table(args.out, name, ["regret", "runs × rounds", *args.planners], rows)


def _final_regrets(env: bb.Env, name: str, rounds: int, runs: int, args: Any) -> np.ndarray | None:
    planner = common.planner_for(name, env, rounds if args.horizon else None)
    if common.refusal(env.model, planner):
        return None
    return bb.simulate(env, env.model, planner, rounds, runs, args.seed).regret.values[0, :, -1]


if __name__ == "__main__":
    main()
