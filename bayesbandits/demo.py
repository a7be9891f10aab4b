"""A tour in a minute: two bandits on the compiled path, and one agent's posterior in ArviZ."""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from rich.console import Console
from rich.table import Table

from bayesbandits import envs, plot
from bayesbandits.agent.agent import Agent
from bayesbandits.planners.epsilon_greedy import EpsilonGreedy
from bayesbandits.planners.soft_lookahead import SoftLookahead
from bayesbandits.planners.thompson import Thompson
from bayesbandits.planners.ucb import UCB
from bayesbandits.simulation import simulate

ROUNDS = 500
RUNS = 100


def run(out_dir: str | Path = "output") -> dict[str, xr.Dataset]:
    """Print a table of regrets, and write `regret.png` and `posterior.png` to `out_dir`. Returns the results."""
    out = Path(out_dir)
    out.mkdir(parents=True, exist_ok=True)
    planners = {
        "SoftLookahead (default)": SoftLookahead(),
        "UCB": UCB(),
        "Thompson": Thompson(),
        "EpsilonGreedy": EpsilonGreedy(),
    }
    pricing = envs.seat_pricing()
    tasks = {"Iris: mistakes": envs.iris(), "Seat pricing: revenue lost": pricing}
    results = {name: simulate(env, env.model, planners, ROUNDS, RUNS, record=True) for name, env in tasks.items()}

    console = Console(markup=False, highlight=False)
    console.print(_table(results))
    _draw_regret(results, out / "regret.png")
    # An agent that learns from one simulated run holds the posterior that this run ended with.
    played = results["Seat pricing: revenue lost"].isel(planner=0, run=0)
    agent = Agent(pricing.model, seed=0)
    agent.update(played.context.values, played.arm.values, played.outcome.values)
    _draw_posterior(agent, out / "posterior.png")
    console.print(f"Wrote {out / 'regret.png'} and {out / 'posterior.png'}", soft_wrap=True)
    return results


def _table(results: dict[str, xr.Dataset]) -> Table:
    table = Table("planner", title=f"Regret after {ROUNDS} rounds", caption=f"mean ± standard error of {RUNS} runs")
    columns = []
    for name, result in results.items():
        table.add_column(name, justify="right")
        final = result.regret.values[..., -1]
        means, errors = final.mean(1), final.std(1, ddof=1) / np.sqrt(RUNS)
        digits = int(means.max() < 1000)
        columns.append([f"{mean:,.{digits}f} ± {error:,.{digits}f}" for mean, error in zip(means, errors, strict=True)])
    for row in zip(result.planner.values, *columns, strict=True):
        table.add_row(*row)
    return table


def _draw_regret(results: dict[str, xr.Dataset], path: Path) -> None:
    figure, axes = plt.subplots(1, len(results), figsize=(11, 4), layout="constrained")
    for ax, (name, result) in zip(axes, results.items(), strict=True):
        plot.regret(result, ax=ax).set_title(name)
    figure.savefig(path, dpi=130)
    plt.close(figure)


def _draw_posterior(agent: Agent, path: Path) -> None:
    with plt.rc_context({"figure.constrained_layout.use": True}):
        az.plot_pair(agent.to_arviz(), var_names=list(envs.pricing.SITES))
    figure = plt.gcf()
    figure.set_size_inches(12, 9)
    for ax in figure.axes:
        # A slope's tick labels are long, and more of them would run into each other.
        ax.locator_params(nbins=3, axis="x")
    figure.suptitle(f"Seat pricing: the posterior after {ROUNDS} rounds of the default planner")
    figure.savefig(path, dpi=130)
    plt.close(figure)
