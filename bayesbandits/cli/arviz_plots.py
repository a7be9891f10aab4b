"""The report's two ArviZ plots, as Matplotlib figures under ArviZ 0.23 and 1.x alike."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from bayesbandits.diagnostics.arviz_versions import import_arviz, inference_data
from bayesbandits.diagnostics.labelled import element_names

_COPIES = 50
_LONGEST_LABEL = 48
_MOST_BARS = 100


def forest_plot(site: xr.DataArray) -> Figure:
    """A row with the median and two intervals for each entry of a site."""
    arviz, entries = import_arviz(), site.values.reshape(*site.shape[:2], -1)
    # A variable for each entry makes both versions label the rows alike.
    names = _shortened(element_names(site.isel(chain=0, draw=0)))
    posterior = xr.Dataset({name: (("chain", "draw"), entries[..., at]) for at, name in enumerate(names)})
    data, size = inference_data({"posterior": posterior}), (6.4, 0.8 + 0.22 * len(names))
    if arviz.__version__.startswith("0."):
        axes = arviz.plot_forest(data, combined=True, hdi_prob=0.9, figsize=size, textsize=9, markersize=5)[0]
        axes.set_title("")
        return axes.figure
    plot = arviz.plot_forest(data, combined=True, ci_probs=(0.5, 0.9), figure_kwargs={"figsize": size})
    return plot.viz["figure"].item()


def predictive_plot(data: Any) -> Figure:
    """The distribution of the outcomes beside those of the model's copies of them."""
    arviz, outcomes = import_arviz(), data.observed_data["y"].values
    is_few = len(np.unique(outcomes)) <= _MOST_BARS and np.array_equal(outcomes, np.round(outcomes))
    kind = int if is_few and np.ptp(data.posterior_predictive["y"].values) <= _MOST_BARS else float
    groups = {
        name: xr.Dataset({"y": data[name]["y"].astype(kind)}) for name in ("observed_data", "posterior_predictive")
    }
    if arviz.__version__.startswith("0."):
        axes = arviz.plot_ppc(
            inference_data(groups),
            kind="cumulative",
            num_pp_samples=_COPIES,
            random_seed=0,
            figsize=(6.4, 3.6),
            textsize=10,
        )
        return axes.figure
    plot = arviz.plot_ppc_dist(
        inference_data(groups), kind="ecdf", num_samples=_COPIES, figure_kwargs={"figsize": (6.4, 3.6)}
    )
    return plot.viz["figure"].item()


def _shortened(names: list[str]) -> list[str]:
    """Names that fit beside a plot and still differ. `DataTree` would read a slash as a path."""
    half = _LONGEST_LABEL // 2
    short = [name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[-half:]}" for name in names]
    short = [name.replace("/", "∕") for name in short]
    return [name + " " * short[:at].count(name) for at, name in enumerate(short)]
