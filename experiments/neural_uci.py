"""Play the quadratic task and classification data sets with the default neural model.

A run is 10,000 shuffled rows, or all of them where there are fewer. The quadratic task and Iris, whose 150 rows
are drawn again and again, get 5,000 rounds and need no --data. Regret on a data set counts the mistakes.
"""

import bayesbandits as bb
from experiments import common

BUILT_IN = ("quadratic", "iris")


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=[*BUILT_IN, *common.UCI_SETS], help="the tasks to play")
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args(argv)
    names = args.only or (["iris"] if args.quick else [*BUILT_IN, *(common.UCI_SETS if args.data else ())])
    if args.data is None and not set(names) <= set(BUILT_IN):
        parser.error("only Iris ships with the package; pass the folder that holds uci/ as --data")
    planners, rows = {"UCB": bb.UCB(), "Thompson": bb.Thompson()}, []
    for name in names:
        if name in BUILT_IN:
            env, rounds = bb.envs.iris() if name == "iris" else bb.envs.unit_ball("quadratic"), 5000
        else:
            env = bb.envs.classification(*common.read_uci(args.data, name))
            rounds = min(10_000, len(env.classes))
        model = bb.models.neural(env.arms, env.schema, "normal" if name == "quadratic" else "binary")
        rounds, runs = (40, 2) if args.quick else (rounds, args.runs)
        result = bb.simulate(env, model, planners, rounds, runs, args.seed)
        worst, seconds = float(result.regret[..., -1].max()), float(result.seconds.mean()) / runs
        rows.append([name, f"{rounds:,}", *common.final_regrets(result).values(), worst, seconds])
    header = [f"regret, mean of {runs} runs", "rounds", *planners, "worst run", "seconds a run"]
    common.write_table(args.out, "neural_uci", header, rows)


if __name__ == "__main__":
    main()
