"""Figures 1 and 3 of Shumway's "An Exploration of Contextual Bandits": LinUCB and LinTS."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb
from experiments import common

# Appendix B: the context, and the two arms' posteriors.
CONTEXT = [1.0, 0.5]
MEANS = np.array([[0.5, 0.0], [0.0, 0.5]])
SDS = np.sqrt([[0.1], [1.0]])


def two_posteriors(context: Any, arm: Any, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        weights = numpyro.sample("weights", dist.Normal(MEANS, SDS).to_event(1))
    numpyro.sample("y", dist.Normal(jnp.dot(weights[arm], context), 1.0))


def figure_1(args: Any) -> None:
    """Regret under a linear and a quadratic reward: our defaults, and the unit noise of the paper's equations."""
    figure, axes = common.panels(2)
    unit_noise = bb.models.linear(4, 20, noise_sd=1.0, prior_sd=1.0, intercept=False)
    planners = {
        "LinUCB": bb.UCB(),
        "LinTS": bb.Thompson(),
        "LinUCB, unit noise": (unit_noise, bb.UCB(1.0)),
        "LinTS, unit noise": (unit_noise, bb.Thompson(1.0)),
    }
    columns = {}
    for ax, (reward, rounds, runs) in zip(axes, [("linear", 500, 400), ("quadratic", 5000, 32)], strict=True):
        env = bb.envs.unit_ball(reward)
        rounds, runs = (rounds // 10, 4) if args.quick else (rounds, runs)
        result = bb.simulate(env, env.model, planners, rounds, runs, args.seed)
        bb.plot.regret(result, ax=ax).set_title(f"{reward} reward")
        columns[f"{reward}, {runs} runs of {rounds:,}"] = common.final_regrets(result)
    common.save_figure(args.out, "shumway_figure_1", figure)
    rows = [[name, *(column[name] for column in columns.values())] for name in planners]
    common.write_table(args.out, "shumway_figure_1", ["regret", *columns], rows)


def figure_3(args: Any) -> None:
    """Each arm's chance of being chosen in one decision."""
    model = bb.Model(two_posteriors, arms=2, context=2)
    figure, (ax,) = common.panels()
    rows = []
    for offset, (name, planner) in zip((-0.2, 0.2), [("LinUCB", bb.UCB(1.0)), ("LinTS", bb.Thompson())], strict=True):
        shares = bb.Agent(model, planner).probabilities([CONTEXT])[0]
        ax.bar_label(ax.bar(np.arange(2) + offset, shares, 0.4, label=name), fmt="%.3f")
        rows.append([name, *shares])
    arms = ["arm 0: higher mean", "arm 1: less certain"]
    ax.set_xticks([0, 1], arms)
    ax.set_ylabel("share of choices")
    ax.legend(frameon=False)
    common.save_figure(args.out, "shumway_figure_3", figure)
    common.write_table(args.out, "shumway_figure_3", ["share of choices", *arms], rows)


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__).parse_args(argv)
    figure_1(args)
    figure_3(args)


if __name__ == "__main__":
    main()
