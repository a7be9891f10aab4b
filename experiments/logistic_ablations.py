"""What each part of `DeepValueIteration` adds: its regret with that part taken away, on the same runs."""

import dataclasses
from typing import Any

import numpy as np

import bayesbandits as bb
from experiments import common


@dataclasses.dataclass(frozen=True, kw_only=True)
class Zeroed(bb.DeepValueIteration):
    """Every weight of the base stream is zero, so no information has any value."""

    def solve(self, belief: bb.Belief, width: int, progress: bool) -> Any:
        plan = super().solve(belief, width, progress)
        return dataclasses.replace(plan, base=np.zeros_like(plan.base))


def segments(arms: int = 10, rare: int = 15) -> bb.Env:
    """Unrelated click rates in each segment of visitors. One segment makes 80% of the rounds, and many the rest."""
    model = bb.models.logistic(arms, 1 + rare, intercept=False, prior_sd=1.0)
    return bb.envs.from_model(model, contexts=np.repeat(np.eye(1 + rare), [4 * rare] + [1] * rare, axis=0))


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__).parse_args(argv)
    tasks = {
        "shared slope": (bb.envs.logistic("random"), 5000, 64),
        "a slope per arm": (bb.envs.logistic("random", shared_slope=False), 5000, 32),
        "segments": (segments(), 2000, 128),
    }
    columns = {}
    for task, (env, rounds, runs) in list(tasks.items())[: 1 if options.quick else None]:
        rounds, runs = (100, 4) if options.quick else (rounds, runs)
        planners = {
            "the whole planner": bb.DeepValueIteration(horizon=rounds),
            "no context stream": bb.DeepValueIteration(horizon=rounds, context_stream=False),
            "no online phase": bb.DeepValueIteration(horizon=rounds, online=False),
            **{
                f"untrained, seed {seed}": bb.DeepValueIteration(
                    horizon=rounds, online=False, pretrain_steps=0, seed=seed
                )
                for seed in range(1 if options.quick else 3)
            },
            "zeroed": Zeroed(horizon=rounds, online=False),
        }
        result = bb.simulate(env, env.model, planners, rounds=rounds, runs=runs, seed=options.seed)
        whole, *ablated = result.regret.values[..., -1]
        # All planners meet the same instances, so the differences are paired.
        columns[f"{task}, {runs} runs"] = [common.estimate(whole), *(common.estimate(each - whole) for each in ablated)]
    names = [name if index == 0 else f"{name}: added" for index, name in enumerate(planners)]
    common.write_table(
        options.out, "logistic_ablations", ["regret", *columns], zip(names, *columns.values(), strict=True)
    )


if __name__ == "__main__":
    main()
