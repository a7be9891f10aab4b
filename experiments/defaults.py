"""The regret of a user who sets nothing, one decision at a time and in batches. No planner is told the run's length.

Beside the defaults stand Thompson sampling with independent arms, and an even split. The headline tests and the UCI
sets need --data.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import bayesbandits as bb
from experiments import common, traffic


class World(NamedTuple):
    title: str
    env: Callable[[], bb.Env]
    family: str
    rounds: int
    runs: int = 64


WORLDS = [
    World("Logistic, random", lambda: bb.envs.logistic("random"), "logistic", 5000),
    World("Logistic, slope per arm", lambda: bb.envs.logistic("random", False), "logistic", 5000),
    World("Clicks", traffic.clicks, "logistic", 20_000),
    World("Linear", lambda: traffic.Alike("linear", 10.0), "linear", 5000),
    World("Counts", lambda: traffic.Alike("poisson", 0.0), "poisson", 5000),
    World("Iris", bb.envs.iris, "logistic", 1000),
    World("Rare prize", traffic.RarePrize, "linear", 3000, 400),
]
HEADLINE_RUNS = [(50_000, 2000, 0), (100_000, 10_000, 0), (50_000, 1000, 4)]  # views, batch, delay
# The tests before this one were used to choose the settings.
FIRST_TEST = 64


def headline_table(data: Any, first: int = FIRST_TEST) -> pd.DataFrame:
    table = pd.read_csv(data / "upworthy" / "headline_tests.csv.gz")
    return table[pd.factorize(table["test"])[0] >= first]


def _uci(args: Any) -> list[World]:
    def env_of(name: str) -> Callable[[], bb.Env]:
        return lambda: bb.envs.classification(*common.read_uci(args.data, name))

    sets = common.UCI_SETS if args.data else ()
    return [World(name.title(), env_of(name), "logistic", 8124 if name == "mushroom" else 10_000, 6) for name in sets]


def _one_at_a_time(worlds: list[World], args: Any) -> Iterator[list[str]]:
    for title, make_env, family, rounds, runs in worlds:
        env, (rounds, runs) = make_env(), (30, 2) if args.quick else (rounds, runs)
        pooled, independent = (getattr(bb.models, family)(env.arms, env.schema, pooled=each) for each in (None, False))
        entries = {"independent": (independent, bb.Thompson()), "defaults": (pooled, bb.SoftLookahead())}
        regrets = common.final_regrets(bb.simulate(env, None, entries, rounds, runs, args.seed))
        yield [title, f"{runs:,} × {rounds:,}", *regrets.values()]


def _in_batches(args: Any) -> Iterator[list[str]]:
    pricing = bb.envs.seat_pricing("random")
    rows = [
        ("Seat pricing, random", pricing, 500, 2500, 25, 0),
        ("Seat pricing, random", pricing, 500, 2500, 5, 5),
        ("Logistic, random", bb.envs.logistic("random"), 5000, 256, 100, 0),
    ]
    if args.data:
        env = bb.envs.headline_tests(headline_table(args.data))
        rows += [("Headline tests", env, views, args.tests, batch, delay) for views, batch, delay in HEADLINE_RUNS]
    planners = {"even": bb.EpsilonGreedy(1.0), "Thompson": bb.Thompson(), "default": bb.SoftLookahead()}
    for title, env, rounds, runs, batch, delay in rows:
        rounds, runs = (2 * batch, 2) if args.quick else (rounds, runs)
        result = bb.simulate(env, None, planners, rounds, runs, args.seed, batch=batch, delay=delay)
        _, thompson, default = result.regret.values[..., -1]
        ratio = default.mean() / thompson.mean()
        error = np.std(default - ratio * thompson, ddof=1) / np.sqrt(runs) / thompson.mean()
        regrets = common.final_regrets(result).values()
        yield [title, f"{runs:,} × {rounds:,}", f"{batch:,}, {delay}", *regrets, f"{ratio:.2f} ± {error:.2f}"]


def _coverage(args: Any) -> Iterator[list[str]]:
    """`evaluate` on logs of the default planner: 4 arms, 2 features, 10 batches of 500."""
    model, runs = bb.models.logistic(4, 2), 2 if args.quick else 120
    names, rng = ("an even split", "the first arm", "the best arm in each context"), np.random.default_rng(args.seed)
    for explore in (0.1, 0.4):
        found: dict[str, list[Any]] = {name: [] for name in names}
        for _ in range(runs):
            agent = bb.Agent(model, bb.SoftLookahead(explore=explore), seed=int(rng.integers(2**32)))
            weights, contexts = rng.normal(0, [0.2, 0.1, 0.1], (4, 3)), rng.normal(size=(5000, 2))
            rates = 1 / (1 + np.exp(2 - weights[:, 0] - contexts @ weights[:, 1:].T))
            for rows in np.split(np.arange(5000), 10):
                batch = agent.choose_many(contexts[rows])
                agent.observe(batch, rng.random(500) < rates[rows, batch.arm])
            log, arms = agent.decisions(), np.eye(4)
            policies = np.full(rates.shape, 0.25), arms[np.zeros(5000, int)], arms[rates.argmax(1)]
            for name, policy in zip(names, policies, strict=True):
                with warnings.catch_warnings(action="ignore"):
                    result = bb.evaluate(policy, contexts, log["arm"], log["outcome"], log["propensity"])
                value = np.sum(policy * rates, 1).mean()
                if result["supported"]:
                    found[name].append(((result["lower"] <= value) & (value <= result["upper"])).values)
        for name, covered in found.items():
            shares = [f"{share:.0%}" for share in np.mean(covered, 0)] if covered else ["–"] * 3
            yield [str(explore), name, f"{len(covered)} of {runs}", *shares]


def main(argv: list[str] | None = None) -> None:
    parser, parts = common.parser(__doc__, data=True), ["worlds", "uci", "batches", "coverage"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tests", type=int, default=250, help="how many headline tests to play")
    args = parser.parse_args(argv)
    for part, worlds in [("worlds", WORLDS), ("uci", _uci(args))]:
        if part in args.only and worlds:
            header = ["regret", "runs × rounds", "independent arms, Thompson", "nothing set"]
            common.write_table(args.out, f"defaults_{part}", header, _one_at_a_time(worlds, args))
    if "batches" in args.only:
        header = ["regret", "runs × rounds", "batch, delay", "even split", "Thompson", "default", "over Thompson's"]
        common.write_table(args.out, "defaults_batches", header, _in_batches(args))
    if "coverage" in args.only:
        header = ["explore", "policy", "supported", "covered: ips", "snips", "doubly robust"]
        common.write_table(args.out, "defaults_coverage", header, _coverage(args))


if __name__ == "__main__":
    main()
