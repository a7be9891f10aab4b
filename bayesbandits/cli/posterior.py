"""`summary`: the posterior as a table."""

import math

import numpy as np
import xarray as xr

from bayesbandits.agent.agent import Agent
from bayesbandits.data.cells import ColumnName
from bayesbandits.diagnostics.labelled import element_names
from bayesbandits.models.model import Model

_DRAWS = 4000
_FEWEST_DRAWS = 500
_MOST_NUMBERS = 20_000_000


def summary(agent: Agent) -> dict[str, list[object]]:
    """The agent's posterior, from draws with a fixed seed."""
    size = len(agent.arms) * (len(agent.model.schema.feature_names) + 1)
    draws = int(np.clip(_MOST_NUMBERS // size, _FEWEST_DRAWS, _DRAWS))
    return table(sites(agent, agent.to_arviz(draws=draws, groups=[])))


def sites(agent: Agent, data: xr.DataTree) -> dict[ColumnName, xr.DataArray]:
    """Each site's draws. A network has no sites, and gives each arm's reward averaged over recent contexts."""
    found = dict(data.posterior.data_vars)
    if isinstance(agent.model, Model):
        return found
    return {name: site.mean(set(site.dims) - {"chain", "draw", "arm"}) for name, site in found.items()}


def table(posterior: dict[ColumnName, xr.DataArray]) -> dict[str, list[object]]:
    """Each scalar's mean, sd and 5% and 95% quantiles, to the digits that its sd makes worth showing."""
    rows = []
    for site in posterior.values():
        draws = site.values.reshape(site.sizes["chain"] * site.sizes["draw"], -1)
        figures = np.column_stack([draws.mean(0), draws.std(0, ddof=1), *np.quantile(draws, [0.05, 0.95], axis=0)])
        for name, row in zip(element_names(site.isel(chain=0, draw=0)), figures.tolist(), strict=True):
            rows.append([name, *(_rounded(figure, row[1]) for figure in row)])
    return {name: [row[at] for row in rows] for at, name in enumerate(("parameter", "mean", "sd", "q05", "q95"))}


def _rounded(figure: float, sd: float) -> float:
    """To the place of the sd's third significant digit, however large or small the figure is."""
    return round(figure, 2 - math.floor(math.log10(sd))) if 0 < sd < math.inf else figure
