"""Answers that are known exactly, and the ten-armed Bernoulli task, beside what the planners find."""

from collections.abc import Sequence

import bayesbandits as bb
from experiments import common

OPTIMAL_TOTALS = {2: 13 / 12, 3: 5 / 3, 4: 41 / 18, 10: 6.0217857, 60: 38.5623432}
BETA_INDICES = {
    (0.9, 1, 1): 0.7029,
    (0.9, 2, 1): 0.8001,
    (0.9, 3, 1): 0.8452,
    (0.9, 1, 2): 0.5001,
    (0.9, 2, 2): 0.6346,
    (0.9, 1, 3): 0.3796,
    (0.9, 3, 3): 0.6010,
    (0.99, 1, 1): 0.8699,
}
NORMAL_INDICES = {
    (0.95, 1): 0.9956,
    (0.95, 5): 0.3281,
    (0.95, 20): 0.1058,
    (0.99, 1): 1.5758,
    (0.99, 5): 0.5747,
    (0.99, 20): 0.2094,
}
ARMS, ROUNDS = 10, 100
# The best of n uniform rates has the mean n / (n + 1). Subtracting regret from that removes most of the noise.
ORACLE_TOTAL = ROUNDS * ARMS / (ARMS + 1)


def known_answers(quick: bool) -> list[tuple[str, str, str]]:
    """Rows of the question, its known answer, and ours."""
    model, rows, few = bb.models.bernoulli(2), [], slice(1 if quick else None)
    for horizon, known in list(OPTIMAL_TOTALS.items())[few]:
        found = bb.ValueIteration(horizon=horizon).solution(model).start_value.item()
        rows.append((f"best total of two uniform arms in {horizon} rounds", f"{known:.7f}", f"{found:.7f}"))
    for (discount, a, b), known in list(BETA_INDICES.items())[few]:
        found = bb.Gittins(discount=discount).beta_index(a, b)
        rows.append((f"index of Beta({a}, {b}), discount {discount}", f"{known:.4f}", f"{found:.4f}"))
    for (discount, pulls), known in list(NORMAL_INDICES.items())[few]:
        found = bb.Gittins(discount=discount).normal_index(0, pulls**-0.5)
        rows.append((f"index of a normal arm after {pulls}, discount {discount}", f"{known:.4f}", f"{found:.4f}"))
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    args = common.parser(__doc__).parse_args(argv)
    common.write_table(args.out, "exact", ["question", "known", "found"], known_answers(args.quick))
    planners: dict[str, bb.Planner] = {"Gittins(horizon=100)": bb.Gittins(horizon=ROUNDS)}
    if not args.quick:
        planners |= {
            "Gittins(discount=0.95)": bb.Gittins(discount=0.95),
            "Lookahead(horizon=100)": bb.Lookahead(horizon=ROUNDS),
            "InformationDirected()": bb.InformationDirected(),
            "Thompson()": bb.Thompson(),
        }
    env = bb.envs.from_model(bb.models.bernoulli(ARMS))
    result = bb.simulate(env, None, planners, ROUNDS, runs=20 if args.quick else 5000, seed=args.seed)
    totals = map(common.estimate, ORACLE_TOTAL - result.regret.values[..., -1])
    common.write_table(args.out, "ten_arms", ["planner", "total reward"], zip(planners, totals, strict=True))


if __name__ == "__main__":
    main()
