"""Seat pricing: figures 1a and 1c of Duijndam, Koole and van der Mei, with this package's defaults beside them.

Every method plays the paper's instance and random ones, 2,500 runs of 500 rounds each.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import bayesbandits as bb
from experiments import baselines, common

ROUNDS, RUNS = 500, 2500
PUBLISHED = {
    "CVI (paper)": 10_464,
    "LinUCB (notebook)": 17_111,
    "LinTS (notebook)": 34_702,
    "Tree-UCB (notebook)": 35_941,
    "ε-greedy": 48_981,
}
# A revenue's noise, roughly. The notebook's baselines explore as if it were 1.
_NOISE_SD = 400.0


@dataclasses.dataclass(frozen=True)
class ZeroedTable(bb.ValueIteration):
    """Value iteration with nothing in its table, to show what the table is worth."""

    def solve(self, belief: bb.Belief, width: int, progress: bool) -> Any:
        table: Any = super().solve(belief, width, progress)
        return dataclasses.replace(table, values=0 * table.values)


def methods(env: Any, rounds: int) -> dict[str, dict[str, Any]]:
    """The methods, in groups: ours, the paper's as its notebook ran them, and its baselines given a fair chance."""
    chain, payoff = (env.contexts, env.transition), tuple(map(float, env.arms.labels))
    revenue = bb.models.linear(env.arms.labels, context=1, payoff=payoff, pooled=False)
    # One binary column allows one split, so these are the same trees as the notebook's of depth 5.
    trees = baselines.TreeUCB(payoff=payoff, capacity=rounds, depth=1, bins=2)
    return {
        "ours": {
            "Lookahead": bb.Lookahead(horizon=rounds),
            "ValueIteration": bb.ValueIteration(*chain, horizon=rounds),
            "ValueIteration, table zeroed": ZeroedTable(*chain, horizon=rounds),
            "Thompson": bb.Thompson(),
        },
        "paper": {
            "CVI (paper)": bb.ValueIteration.paper(*chain),
            "LinUCB (notebook)": baselines.LinUCB(payoff=payoff, features="index"),
            "LinTS (notebook)": baselines.LinTS(payoff=payoff, features="index"),
            "Tree-UCB (notebook)": trees,
            "ε-greedy": baselines.ContextualEpsilonGreedy(payoff=payoff),
        },
        "fair": {
            "contextual Thompson": baselines.ContextualThompson(payoff=payoff),
            "LinUCB (a line per price)": (revenue, bb.UCB()),
            "LinTS (a line per price)": (revenue, bb.Thompson()),
            "Tree-UCB (bonus to scale)": dataclasses.replace(trees, alpha=_NOISE_SD),
        },
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=["ours", "paper", "fair"], help="play only these groups")
    args = parser.parse_args(argv)
    rounds, runs = (30, 4) if args.quick else (ROUNDS, RUNS)
    envs = [bb.envs.seat_pricing(instance) for instance in ("paper", "random")]
    groups = methods(envs[0], rounds)
    planners = {name: each for group in args.only or groups for name, each in groups[group].items()}
    if args.quick:
        planners = {
            name: planners[name] for name in ("Lookahead", "CVI (paper)", "ε-greedy") if name in planners
        } or planners
    paper, random = (bb.simulate(env, None, planners, rounds, runs, args.seed) for env in envs)

    regrets = common.final_regrets(paper), common.final_regrets(random)
    rows = [
        (name, f"{PUBLISHED[name]:,}" if name in PUBLISHED else "", *(r[name] for r in regrets)) for name in planners
    ]
    common.write_table(args.out, "seat_pricing", ["method", "published", "paper's instance", "random instances"], rows)
    timers = paper.solve_seconds.values, paper.compile_seconds.values, paper.seconds.values
    header = ["method", "solve s", "compile s", "play s", "µs a decision"]
    times = zip(planners, *timers, 1e6 * timers[-1] / (rounds * runs), strict=True)
    common.write_table(args.out, "seat_pricing_seconds", header, times)

    for name, draw in [("duijndam_1a", bb.plot.final_regret), ("duijndam_1c", bb.plot.regret)]:
        figure, axes = common.panels(2)
        for ax, result, title in zip(axes, (paper, random), ("The paper's instance", "Random instances"), strict=True):
            draw(result, ax=ax).set_title(title)
        if legend := axes[0].get_legend():
            figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
            legend.remove()
            axes[1].get_legend().remove()
        figure.set_size_inches(13, 5)
        common.save_figure(args.out, name, figure)


if __name__ == "__main__":
    main()
