"""`DeepValueIteration` at its defaults beside `Thompson`: the mean regret and the worst runs, on four tasks."""

import numpy as np

import bayesbandits as bb
from experiments import common


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__).parse_args(argv)
    tasks = {
        "logistic, the paper's instance": (bb.envs.logistic(), 5000, 500),
        "logistic, random instances": (bb.envs.logistic("random"), 5000, 500),
        "a slope per arm, random instances": (bb.envs.logistic("random", shared_slope=False), 5000, 50),
        "seat pricing, random instances": (bb.envs.seat_pricing("random"), 500, 2500),
    }
    rows = []
    for task, (env, rounds, runs) in list(tasks.items())[-1 if options.quick else 0 :]:
        rounds, runs = (100, 4) if options.quick else (rounds, runs)
        planners = {
            "told the horizon": bb.DeepValueIteration(horizon=rounds),
            "not told": bb.DeepValueIteration(),
            "`Thompson`": bb.Thompson(),
        }
        result = bb.simulate(env, env.model, planners, rounds=rounds, runs=runs, seed=options.seed)
        for name, regrets in zip(planners, result.regret.values[..., -1], strict=True):
            rows.append([task, runs, name, common.estimate(regrets), *np.quantile(regrets, [0.5, 0.99, 1])])
    header = ["task", "runs", "planner", "mean regret", "median", "99th percentile", "worst"]
    common.write_table(options.out, "logistic_defaults", header, rows)


if __name__ == "__main__":
    main()
