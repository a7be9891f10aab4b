"""Each arm's expected reward and chance of being best, against long NUTS runs or quadrature.

A line has the worst error over the arms and the judged contexts: of a mean in reference sds, of an sd relative to the
reference's, and of Thompson's chance. The must is 0.25, 25% and 0.05, and the goal is 0.1, 10% and 0.02. The seconds
include compiling. References are kept in the folder references/ under --out.

With --data, it reads posteriordb/ and german_credit/ from that folder too. With --held-out, the cases are the list
`CASES` in the module held_out.py of this package.
"""

import argparse
import importlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

import bayesbandits as bb
from experiments import common
from experiments.accuracy.case import Case, Contexts, Rows
from experiments.accuracy.reference import Reference, reference

THEMES = ("awkward", "hierarchies", "gallery", "practice", "built_ins")
QUICK = ("ordered-rates",)
MUST, GOAL = (0.25, 0.25, 0.05), (0.1, 0.1, 0.02)
HEADER = ["case", "rows", "mean, in sds", "sd", "chance", "must", "goal", "method", "seconds"]
REFERENCE_HEADER = ["case", "rows", "mean, in sds", "sd", "chance", "ESS", "R-hat", "divergent", "method", "seconds"]


class Result(NamedTuple):
    errors: tuple[float, float, float]  # the worst of a mean, an sd and a chance
    method: str
    seconds: float
    status: str | None  # of the approximation check

    def within(self, limits: Sequence[float]) -> bool:
        return bool(np.all(np.less_equal(self.errors, limits)))


def _row(contexts: Contexts, index: int) -> Contexts:
    return None if contexts is None else contexts[index : index + 1]


def _predictions(agent: bb.Agent, judged: Contexts) -> np.ndarray:
    """The means, the sds and Thompson's chances, shaped (3, contexts, arms)."""
    if judged is None:
        contexts = [None]
    else:
        contexts = judged.to_dict("records") if isinstance(judged, pd.DataFrame) else list(judged)
    moments = [agent.predict(context) for context in contexts]
    chances = agent.probabilities(contexts if judged is None else judged)
    return np.array([[each["mean"].values for each in moments], [each["sd"].values for each in moments], chances])


def measure(case: Case, rows: Rows, right: Reference, args: argparse.Namespace) -> Result:
    agent = bb.Agent(case.model(args.inference), bb.Thompson(), seed=args.seed)
    started = time.perf_counter()
    if args.live:
        for index in range(len(rows.arms)):
            agent.update(*(_row(column, index) for column in rows))
    else:
        agent.update(*rows)
    belief = jax.block_until_ready(agent.belief)
    seconds = time.perf_counter() - started
    # A reward that is certain has no sd to measure in, so rounding must not count against it.
    unit = np.maximum(right.sd, 1e-4 * right.sd.max())
    gaps = np.abs(_predictions(agent, case.judged) - [right.mean, right.sd, right.chance])
    errors = float(np.max(gaps[0] / unit)), float(np.max(gaps[1] / unit)), float(np.max(gaps[2]))
    status = agent.diagnose()["status"].sel(check="approximation").item() if args.diagnose else None
    return Result(errors, belief.inference.name, seconds, status)


def _error_cells(mean: float, sd: float, chance: float) -> list[str]:
    return [f"{mean:.2f}" if mean < 1000 else f"{mean:.1e}", f"{sd:.0%}" if sd < 1000 else f"{sd:.1e}", f"{chance:.3f}"]


def _cells(result: Result) -> list[str]:
    verdicts = ["yes" if result.within(limits) else "no" for limits in (MUST, GOAL)]
    status = [] if result.status is None else [result.status]
    return [*_error_cells(*result.errors), *verdicts, result.method, f"{result.seconds:.1f}", *status]


def _reference_cells(case: Case, right: Reference, seconds: float) -> list[str]:
    errors = [f"{right.mean_error.max():.3f}", f"{right.sd_error.max():.1%}", f"{right.chance_error.max():.3f}"]
    checks = [f"{right.ess:,.0f}", f"{right.r_hat:.3f}", f"{right.divergent:.2%}"]
    return [*errors, *checks, "quadrature" if case.box else "NUTS", f"{seconds:.1f}"]


def _totals(results: Sequence[Result], count: int, diagnosed: bool) -> str:
    good, goal = ([result for result in results if result.within(limits)] for limits in (MUST, GOAL))
    text = f"Of {count}, {len(good)} are within the must, {len(goal)} within the goal; {count - len(results)} failed."
    if diagnosed:
        flagged, alarms = (sum(result.status == "warning" for result in each) for each in (results, good))
        bad = len(results) - len(good)
        text += f"\ndiagnose() flags {flagged - alarms} of {bad} bad cases and {alarms} of {len(good)} good ones."
    return text


def _cases(args: argparse.Namespace) -> list[Case]:
    def module(name: str) -> Any:
        return importlib.import_module(f"experiments.accuracy.{name}")

    themes = ("held_out",) if args.held_out else THEMES
    cases = [case for theme in themes for case in module(theme).CASES]
    if args.data and not args.held_out:
        cases += module("published").cases(args.data)
    if args.cases:
        return [case for case in cases if any(part in case.name for part in args.cases)]
    if args.quick:
        return cases[:1] if args.held_out else [case for case in cases if case.name in QUICK]
    return cases


def _logs(case: Case, counts: Sequence[int], seed: int) -> Iterator[Rows]:
    """A log for each count, but only one for all the counts that a data set falls short of."""
    logs = (case.rows(np.random.default_rng([seed, count]), count) for count in counts)
    yield from {len(rows.arms): rows for rows in logs}.values()


def _parser() -> argparse.ArgumentParser:
    parser = common.parser(__doc__, data=True)
    parser.add_argument("--cases", nargs="+", metavar="TEXT", help="only the cases whose names hold one of these")
    parser.add_argument("--rows", nargs="+", type=int, help="the lengths of the logs; by default 20 and 500")
    parser.add_argument("--inference", help="the model's argument of that name, such as laplace")
    parser.add_argument("--live", action="store_true", help="learn each row by an update of its own")
    parser.add_argument("--diagnose", action="store_true", help="add the status of diagnose()'s approximation check")
    parser.add_argument("--references-only", action="store_true", help="fill the cache, and show Monte Carlo errors")
    parser.add_argument("--held-out", action="store_true", help="run the cases of held_out.py instead")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    counts = args.rows or ([20] if args.quick else [20, 500])
    if min(counts) < 1:
        parser.error("--rows takes counts of 1 or more")
    try:
        cases = _cases(args)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        parser.error(str(error))
    if not cases:
        parser.error("no case has such a name; those on published data need --data")
    header = REFERENCE_HEADER if args.references_only else HEADER + ["diagnose()"] * args.diagnose
    lines, results = [], []
    print(*header, sep=" | ", flush=True)
    for case in cases:
        for rows in _logs(case, counts, args.seed):
            try:
                started = time.perf_counter()
                right = reference(case, rows, args.seed, args.out / "references")
                if args.references_only:
                    cells = _reference_cells(case, right, time.perf_counter() - started)
                else:
                    results.append(measure(case, rows, right, args))
                    cells = _cells(results[-1])
            except Exception as error:
                reason = " ".join(f"failed: {type(error).__name__}: {error}".replace("|", "/").split())
                cells = [reason[:200], *[""] * (len(header) - 3)]
            lines.append([case.name, len(rows.arms), *cells])
            print(*lines[-1], sep=" | ", flush=True)
        if len(cases) > 1:
            jax.clear_caches()  # the compiled code of every case together takes gigabytes
    print()
    variant = ["held_out" * args.held_out, args.inference, "live" * args.live]
    parts = [variant[0], "references"] if args.references_only else variant
    common.write_table(args.out, "_".join(filter(None, ["accuracy", *parts])), header, lines)
    if not args.references_only:
        print(_totals(results, len(lines), args.diagnose))


if __name__ == "__main__":
    main()
