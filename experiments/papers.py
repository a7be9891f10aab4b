"""Regenerate every figure and table of both papers, with our defaults beside them.

Shumway's "An Exploration of Contextual Bandits", and Duijndam, Koole and van der Mei on value iteration. With
--data, the classification data sets are played too.
"""

import importlib

from experiments import common

# What each experiment redraws.
EXPERIMENTS = {
    "shumway_linear": "Shumway, figures 1 and 3",
    "neural_figure": "Shumway, figure 2",
    "seat_pricing": "Duijndam et al., figures 1a and 1c",
    "logistic": "Duijndam et al., figure 1b",
    "exact": "exact values and Gittins indices",
}
WITH_DATA = {"neural_uci": "classification with the neural model"}


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=[*EXPERIMENTS, *WITH_DATA], help="the experiments to run")
    args = parser.parse_args(argv)
    shared = ["--out", str(args.out), "--seed", str(args.seed), *["--quick"] * args.quick]
    for name in args.only or [*EXPERIMENTS, *(WITH_DATA if args.data else ())]:
        print(f"## {(EXPERIMENTS | WITH_DATA)[name]}\n", flush=True)
        data = ["--data", str(args.data)] if name in WITH_DATA and args.data else []
        importlib.import_module(f"experiments.{name}").main(shared + data)


if __name__ == "__main__":
    main()
