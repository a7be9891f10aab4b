"""The policy map: the arm that value iteration plays in each state."""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

_PULLS = 10
_PANELS = 6


def policy_map(solution: object, round: int | None = None, **where: ArrayLike) -> Figure:
    """Draw the best arm over two axes of a solved table, with a panel for each context and contours of the value.

    Args:
        solution: An agent that plans by `ValueIteration`, or what `ValueIteration.solution` returned.
        round: The decision to show, counted from 1; by default one part way in. Bernoulli arms are shown by the
            successes of the first two, when those have shared the earlier rounds evenly.
        **where: Values for axes that are not to be drawn, such as `gap_0=-20` or `context=["1"]`. Axes past the
            first two are held where the belief starts.

    Returns:
        The figure.
    """
    table = solution.planning() if hasattr(solution, "planning") else solution
    if not (isinstance(table, xr.Dataset) and {"policy", "value"} <= set(table)):
        raise ValueError("there is no policy to map; pass an agent whose planner is bb.ValueIteration, or its solution")
    arms = table.arm.values.tolist()
    table = table.sel(context=np.atleast_1d(where.pop("context", table.context.values[:_PANELS])))
    plane = _counts_plane(table, round) if "state" in table.dims else _grid_plane(table, round, where)
    across, up = (dim for dim in plane.policy.dims if dim != "context")

    colours = plt.get_cmap("tab10" if len(arms) <= 10 else "turbo", max(len(arms), 10))(np.arange(len(arms)))
    count = plane.sizes["context"]
    figure, panels = plt.subplots(1, count, figsize=(4.5 * count + 1, 4), layout="constrained", squeeze=False)
    for ax, context in zip(panels[0], plane.context.values, strict=True):
        panel = plane.sel(context=context).transpose(up, across, ...)
        best = (panel.policy.values[..., None] == plane.arm.values).argmax(-1)
        ax.pcolormesh(panel[across], panel[up], best, cmap=ListedColormap(colours), vmin=-0.5, vmax=len(arms) - 0.5)
        if across != "round" and min(best.shape) > 1:
            ax.clabel(ax.contour(panel[across], panel[up], panel.value, 5, colors="white", linewidths=0.6), fontsize=7)
        title = "" if context == "none" else f"context {context}", plane.attrs.get("title")
        ax.set_title(", ".join(filter(None, title)), parse_math=False)
        ax.set_xlabel(panel[across].attrs.get("long_name", across), parse_math=False)
        ax.set_ylabel(panel[up].attrs.get("long_name", up), parse_math=False)
    patches = [Patch(color=colour) for colour in colours]
    legend = figure.legend(patches, list(map(str, arms)), title="best arm", loc="outside right center")
    plt.setp(legend.get_texts(), parse_math=False)
    return figure


def _grid_plane(table: xr.Dataset, round: int | None, where: dict[str, ArrayLike]) -> xr.Dataset:
    axes = [str(dim) for dim in table.policy.dims if dim not in ("round", "context")]
    if not set(where) <= set(axes):
        raise ValueError(f"the table has no axis {sorted(set(where) - set(axes))}; its axes are {axes}")
    drawn = [axis for axis in axes if axis not in where][:2]
    held = {axis: where.get(axis, table[axis].attrs["start"]) for axis in axes if axis not in drawn}
    table = table.sel(held, method="nearest")
    if "round" in table.dims and len(drawn) == 2:
        table = table.sel(round=round or table["round"].median().item(), method="nearest")
        table = table.assign_attrs(title=f"round {table['round'].item()}")
    if table.policy.ndim != 3:
        raise ValueError("a policy map needs two axes to draw; plot this table's `policy` with xarray")
    # The outermost points of a crowded grid lie far out, and would squeeze the rest into a few pixels.
    edge = table.sizes[drawn[0]] // 5 if table.attrs["table"] == "ladder" else 0
    return table.isel({axis: slice(edge, -edge or None) for axis in drawn})


def _counts_plane(table: xr.Dataset, round: int | None) -> xr.Dataset:
    successes = table.successes.values
    pulls = successes + table.failures.values
    deepest = int(pulls[-1].sum())
    made = min(2 * _PULLS, deepest // 2) if round is None else round - 1
    if table.sizes["arm"] < 2 or not 0 <= made <= deepest:
        raise ValueError(f"a policy map needs two arms, and a round from 1 to {deepest + 1}")
    split = np.pad([made - made // 2, made // 2], (0, table.sizes["arm"] - 2))
    states = np.flatnonzero((pulls == split).all(-1))
    cells = states[np.lexsort(successes[states, 1::-1].T)].reshape(split[:2] + 1)
    coords = {
        axis: (axis, np.arange(count + 1), {"long_name": f"successes in {count} pulls of arm {arm}"})
        for axis, count, arm in zip(("first", "second"), split, table.arm.values, strict=False)
    }
    plane = table.drop_vars(["successes", "failures"]).isel(state=xr.DataArray(cells, coords, tuple(coords)))
    return plane.assign_attrs(title=f"round {made + 1}")
