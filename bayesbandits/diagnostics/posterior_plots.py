"""Figures of what an agent believes, and of how that changed."""

import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bayesbandits.data import TableLike
from bayesbandits.diagnostics import outcomes, rewards
from bayesbandits.diagnostics.labelled import element_names
from bayesbandits.diagnostics.path import belief_path, pulls_over_time, snapshot
from bayesbandits.envs.rehearsal import AgentLike
from bayesbandits.numerics import in_float64, make_key

_MAX_PANELS = 12
_MAX_BANDS = 6
_MAX_LINES = 10  # as many as Matplotlib has colours
_MAX_ROWS = 30


def posterior_over_time(source: AgentLike | xr.Dataset, var_names: str | Sequence[str] | None = None) -> Figure:
    """Each site's median and 90% interval against the number of outcomes.

    A panel shows up to six of a site's elements, from the best arms if there are more. To see others, select them
    from the path with `.sel`.

    Args:
        source: An agent, or a path from `Agent.path` or `simulated_path`.
        var_names: The sites to draw, which may include `"expected_reward"`. By default the first twelve.

    Returns:
        A new figure with a panel for each site.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["red", "blue"]), bb.Thompson(), seed=0)
        >>> _ = agent.update(None, ["red", "blue", "red"], [1, 0, 1])
        >>> figure = bb.plot.posterior_over_time(agent, "expected_reward")
        >>> figure.axes[0].get_title()
        'expected_reward'
    """
    path = _path(source, None)
    known = [str(name) for name, variable in path.items() if "statistic" in variable.dims]
    names = [var_names] if isinstance(var_names, str) else list(var_names or known[:_MAX_PANELS])
    for name in names:
        if name not in known:
            raise ValueError(f"there is no site {name!r}; choose from {', '.join(known)}")
    columns = 2 if len(names) == 4 else min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = plt.figure(figsize=(max(4.4 * columns, 6.4), 3.1 * rows + 0.3), layout="constrained")
    for index, name in enumerate(names):
        site = path[name]
        if "arm" in site.dims and site.sizes["arm"] > _MAX_BANDS and "expected_reward" in known:
            final = path["expected_reward"].isel(round=-1).sel(statistic="median")
            site = site.isel(arm=np.argsort(-final.values, kind="stable")).transpose("arm", ...)
        _draw_bands(figure.add_subplot(rows, columns, index + 1), site)
    figure.suptitle("Posterior median and 90% interval")
    return figure


def expected_rewards(source: AgentLike | xr.Dataset, context: TableLike = None, ax: Axes | None = None) -> Axes:
    """Each arm's expected reward, as its posterior median and 90% interval. Up to 30 leading arms are shown.

    Args:
        source: An agent, or a path from `Agent.path` or `simulated_path`, whose last round is drawn.
        context: For an agent, the context of the rewards. By default they are averaged over recent contexts.
        ax: The axes to draw on. By default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["red", "blue"]), bb.Thompson(), seed=0)
        >>> _ = agent.update(None, ["red", "blue", "red"], [1, 0, 1])
        >>> tuple(label.get_text() for label in bb.plot.expected_rewards(agent).get_yticklabels())
        ('red', 'blue')
    """
    summary = _latest(source, context)
    shown = _leading(summary["expected_reward"].sel(statistic="upper"), _MAX_ROWS)
    lower, median, upper = summary["expected_reward"].isel(arm=shown).sel(statistic=["lower", "median", "upper"])
    axes = _arm_rows(summary, shown, ax)
    axes.hlines(range(len(shown)), lower, upper, linewidth=2)
    axes.plot(median, range(len(shown)), "o")
    axes.set(xlabel="expected reward (median and 90% interval)")
    return axes


def probability_best(source: AgentLike | xr.Dataset, context: TableLike = None, ax: Axes | None = None) -> Axes:
    """Each arm's probability of having the highest expected reward: now for an agent, and over time for a path.

    Args:
        source: An agent, or a path from `Agent.path` or `simulated_path`.
        context: For an agent, the context of the rewards. By default the probability is averaged over recent contexts.
        ax: The axes to draw on. By default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["red", "blue"]), bb.Thompson(), seed=0)
        >>> _ = agent.update(None, ["red", "blue", "red"], [1, 0, 1])
        >>> red, blue = bb.plot.probability_best(agent).patches
        >>> bool(red.get_width() > blue.get_width())
        True
    """
    if isinstance(source, xr.Dataset):
        return _stacked(_path(source, context)["probability_best"], "probability of being best", ax)
    summary = _latest(source, context)
    shown = _leading(summary["probability_best"], _MAX_ROWS)
    chances = summary["probability_best"].values[shown]
    axes = _arm_rows(summary, shown, ax)
    axes.bar_label(axes.barh(range(len(shown)), chances), [f"{chance:.1%}" for chance in chances], padding=3)
    axes.set(xlabel="probability of being best", xlim=(0, 1.15 * chances.max()))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return axes


def pull_shares(source: AgentLike | xr.Dataset, ax: Axes | None = None) -> Axes:
    """Each arm's share of all pulls so far, against the number of outcomes.

    Args:
        source: An agent, or a path from `Agent.path` or `simulated_path`.
        ax: The axes to draw on. By default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import bayesbandits as bb
        >>> agent = bb.Agent(bb.models.bernoulli(["red", "blue"]), bb.Thompson(), seed=0)
        >>> _ = agent.update(None, ["red", "blue", "red"], [1, 0, 1])
        >>> bb.plot.pull_shares(agent).get_ylabel()
        'share of pulls so far'
    """
    pulls = source["pulls"] if isinstance(source, xr.Dataset) else pulls_over_time(source.model, source.history)
    return _stacked(pulls / pulls.sum("arm").clip(min=1), "share of pulls so far", ax)


def _path(source: AgentLike | xr.Dataset, context: TableLike) -> xr.Dataset:
    if not isinstance(source, xr.Dataset):
        return belief_path(source.model, source.history, context=context)
    if "statistic" not in source.dims:
        raise ValueError("this Dataset is not a belief's path; pass an agent, agent.path() or bb.simulated_path(...)")
    if context is not None:
        raise ValueError("a path's context is fixed when it is made; pass `context` to the call that made it")
    return source


@in_float64
def _latest(source: AgentLike | xr.Dataset, context: TableLike) -> xr.Dataset:
    if isinstance(source, xr.Dataset):
        return _path(source, context).isel(round=-1)
    model, history = source.model, source.history
    contexts = rewards.contexts_or_recent(model, context, outcomes.counted_rows(history.rows))
    return snapshot(model, source.belief, contexts, make_key(0))


def _leading(merit: xr.DataArray, most: int) -> np.ndarray:
    """The positions of the arms with the most merit, in their own order."""
    return np.sort(np.argsort(-merit.values, kind="stable")[:most])


def plain_text(label: object) -> str:
    """A user's label, escaped so that Matplotlib does not read the text between dollar signs as a formula."""
    return str(label).replace("$", r"\$")


def _arm_rows(summary: xr.Dataset, shown: np.ndarray, ax: Axes | None) -> Axes:
    axes = ax or plt.subplots(figsize=(6.4, 1.3 + 0.28 * len(shown)), layout="constrained")[1]
    axes.set_yticks(range(len(shown)), [plain_text(label) for label in summary["arm"].values[shown]])
    some = f" (the leading {len(shown)} of {summary.sizes['arm']:,})" if len(shown) < summary.sizes["arm"] else ""
    axes.set(ylim=(len(shown) - 0.4, -0.6), ylabel=f"arm{some}", axisbelow=True)
    axes.grid(axis="x", alpha=0.3)
    return axes


def _draw_bands(axes: Axes, site: xr.DataArray) -> None:
    rounds, name = site["round"].values, str(site.name)
    labels = [label[len(name) + 1 : -1] for label in element_names(site.isel(round=0, statistic=0))]
    bands = site.sel(statistic=["lower", "median", "upper"]).transpose("statistic", "round", ...)
    lower, median, upper = bands.values.reshape(3, len(rounds), -1)[..., :_MAX_BANDS]
    lines = axes.plot(rounds, median)
    for line, low, high in zip(lines, lower.T, upper.T, strict=True):
        axes.fill_between(rounds, low, high, color=line.get_color(), alpha=0.2 / len(lines) ** 0.3, linewidth=0)
    # Leave the first intervals out of the y limits. They are nearly the prior's, and would dwarf the rest.
    settled = rounds >= rounds[0] + 0.03 * (rounds[-1] - rounds[0])
    low, high = lower[settled].min(), upper[settled].max()
    if np.isfinite(high - low) and high > low:
        axes.set_ylim(low - 0.15 * (high - low), high + 0.15 * (high - low))
    some = f" ({len(lines)} of {len(labels):,})" if len(lines) < len(labels) else ""
    axes.set(title=plain_text(name) + some, xlabel="outcomes")
    axes.margins(x=0)
    if len(labels) > 1:
        axes.legend(lines, map(plain_text, labels[: len(lines)]), fontsize="x-small", ncols=math.ceil(len(lines) / 3))


def _stacked(shares: xr.DataArray, title: str, ax: Axes | None) -> Axes:
    shown = _leading(shares.isel(round=-1), _MAX_LINES)
    layers = list(shares.transpose("arm", "round").values[shown])
    labels, colours = [plain_text(label) for label in shares["arm"].values[shown]], [f"C{i}" for i in range(len(shown))]
    if len(shown) < shares.sizes["arm"]:
        layers.append(shares.sum("arm").values - np.sum(layers, 0))
        labels, colours = [*labels, f"{shares.sizes['arm'] - len(shown):,} others"], [*colours, "0.88"]
    axes = ax or plt.subplots(figsize=(7.2, 3.8), layout="constrained")[1]
    areas = axes.stackplot(shares["round"].values, *layers, colors=colours, alpha=0.9)
    axes.legend(areas[::-1], labels[::-1], title="arm", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set(xlabel="outcomes", ylabel=title, ylim=(0, 1))
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes
