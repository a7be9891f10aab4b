"""Figure 2 of Shumway's "An Exploration of Contextual Bandits": linear and neural bandits where rewards bend.

It draws the paper's four methods on the quadratic reward and on Iris, and our default network beside them.
"""

import bayesbandits as bb
from experiments import common

ROUNDS = 5000
# The paper states neither α nor ν. Its equations assume noise of sd 1, so we take each task's largest noise sd.
EXPLORATION = {"quadratic": 0.1, "Iris": 0.5}


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args(argv)
    rounds, runs = (40, 2) if args.quick else (ROUNDS, args.runs)
    tasks = {"quadratic": (bb.envs.unit_ball("quadratic"), "normal"), "Iris": (bb.envs.iris(), "binary")}
    if args.quick:
        del tasks["quadratic"]
    figure, axes = common.panels(len(tasks))
    columns = {}
    for ax, (name, (env, outcome)) in zip(axes, tasks.items(), strict=True):
        linear = (
            env.model if outcome == "normal" else bb.models.linear(env.arms, env.schema, noise_sd=1.0, prior_sd=1.0)
        )
        paper = bb.models.neural(env.arms, env.schema, form="paper")
        default = bb.models.neural(env.arms, env.schema, outcome)
        planners = {
            "LinUCB": (linear, bb.UCB()),
            "LinTS": (linear, bb.Thompson()),
            "NeuralUCB, paper's form": (paper, bb.UCB(EXPLORATION[name])),
            "NeuralTS, paper's form": (paper, bb.Thompson(EXPLORATION[name])),
            "NeuralUCB, default": (default, bb.UCB()),
            "NeuralTS, default": (default, bb.Thompson()),
        }
        result = bb.simulate(env, None, planners, rounds, runs, args.seed)
        bb.plot.regret(result, ax=ax).set_title(name)
        columns[name] = common.final_regrets(result)
    common.save_figure(args.out, "shumway_figure_2", figure)
    rows = [[name, *(column[name] for column in columns.values())] for name in planners]
    common.write_table(args.out, "shumway_figure_2", [f"regret, {runs} runs of {rounds:,}", *columns], rows)


if __name__ == "__main__":
    main()
