"""Redraw figure 1b of Duijndam, Koole and van der Mei: their deep value iteration, their baselines, and our defaults.

The paper gives its linear baselines the features [x; e_a]. Their published regret is that of [1, x, a], the
features in its authors' notebook, so both are played.
"""

import bayesbandits as bb
from experiments import baselines, common

PUBLISHED = {"DVI, the paper's": 847, "Tree-UCB": 1779, "LinUCB, [1, x, a]": 1908, "LinTS, [1, x, a]": 1917}


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__).parse_args(argv)
    rounds, runs = (200, 4) if options.quick else (5000, 50)
    planners = {
        "DeepValueIteration": bb.DeepValueIteration(horizon=rounds),
        "Thompson": bb.Thompson(),
        "DVI, the paper's": bb.DeepValueIteration.paper(),
        "DVI, the paper's, no warm-up": bb.DeepValueIteration.paper(warm_up=0),
        "Tree-UCB": baselines.TreeUCB(capacity=rounds),
        "LinUCB, [1, x, a]": baselines.LinUCB(features="index"),
        "LinTS, [1, x, a]": baselines.LinTS(features="index"),
        "LinUCB, [x; e_a]": baselines.LinUCB(),
        "LinTS, [x; e_a]": baselines.LinTS(),
    }
    env = bb.envs.logistic()
    result = bb.simulate(env, env.model, planners, rounds=rounds, runs=runs, seed=options.seed)

    rows = []
    for name, regret in common.final_regrets(result).items():
        entry = result.sel(planner=name)
        seconds = [float(entry[timer]) for timer in ("solve_seconds", "compile_seconds", "seconds")]
        rows.append([name, regret, PUBLISHED.get(name, ""), *seconds, 1e6 * seconds[-1] / (rounds * runs)])
    header = ["planner", "regret", "published", "train, s", "compile, s", "play, s", "µs a decision"]
    common.write_table(options.out, "logistic", header, rows)

    figure, (ax,) = common.panels()
    bb.plot.final_regret(result, ax=ax).set_title(f"Logistic bandit, {runs} runs")
    common.save_figure(options.out, "duijndam_1b", figure)


if __name__ == "__main__":
    main()
