"""Play classification data sets with the default logistic model, and count the mistakes.

A run is 10,000 shuffled rows, or all of them where there are fewer. Without --data only Iris is played, whose
150 rows are drawn again and again.
"""

import bayesbandits as bb
from experiments import common

ROUNDS = 10_000


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=["iris", *common.UCI_SETS], help="the data sets to play")
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args(argv)
    names = args.only or ["iris", *(common.UCI_SETS if args.data else ())]
    if args.data is None and names != ["iris"]:
        parser.error("only Iris ships with the package; pass the folder that holds uci/ as --data")
    planners, rows = {"UCB": bb.UCB(), "Thompson": bb.Thompson()}, []
    for name in names:
        env = bb.envs.iris() if name == "iris" else bb.envs.classification(*common.read_uci(args.data, name))
        rounds = ROUNDS if name == "iris" else min(ROUNDS, len(env.classes))
        rounds, runs = (60, 2) if args.quick else (rounds, args.runs)
        result = bb.simulate(env, env.model, planners, rounds, runs, args.seed)
        rows.append([name, f"{rounds:,}", *common.final_regrets(result).values()])
    common.write_table(args.out, "uci", [f"mistakes, mean of {runs} runs", "rounds", *planners], rows)


if __name__ == "__main__":
    main()
