"""The report's ArviZ plots, as Matplotlib figures."""

import arviz as az
import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.figure import Figure

_COPIES = 50
_LONGEST_LABEL = 40
_SIZE = (6.4, 3.6)


def forest_plot(names: list[str], draws: Float[np.ndarray, "draws entries"]) -> Figure:
    """A row with the median and the 50% and 90% intervals for each entry."""
    # With a variable for each entry, a row is labelled by its name alone.
    entries = {name: (("chain", "draw"), draws[None, :, at]) for at, name in enumerate(_shortened(names))}
    data, size = xr.DataTree.from_dict({"posterior": xr.Dataset(entries)}), (5.4, 0.6 + 0.22 * len(names))
    plot = az.plot_forest(data, combined=True, ci_probs=(0.5, 0.9), point_estimate="median", **_sized(size))
    labels, intervals = (figure := plot.viz["figure"].item()).axes
    # As drawn, a long label runs under the intervals and the last row lies on the axis.
    labels.set_axis_off()
    for text in labels.texts:
        text.set(x=1, horizontalalignment="right", transform=labels.get_yaxis_transform())
    low, high = intervals.get_ylim()
    intervals.set_ylim(low - (gap := (high - low) / len(names) / 2), high + gap)
    return figure


def distribution_plot(data: xr.DataTree, name: str) -> Figure:
    """The outcomes' cumulative distribution beside those of the model's copies of them."""
    plot = az.plot_ppc_dist(_outcomes(data, name), kind="ecdf", num_samples=_COPIES, **_sized(_SIZE))
    return plot.viz["figure"].item()


def mean_plot(data: xr.DataTree, name: str) -> Figure:
    """The outcomes' mean beside the means of the model's copies of them."""
    return az.plot_ppc_tstat(_outcomes(data, name), t_stat="mean", **_sized(_SIZE)).viz["figure"].item()


def _sized(size: tuple[float, float]) -> dict[str, object]:
    return {"backend": "matplotlib", "figure_kwargs": {"figsize": size}}


def _outcomes(data: xr.DataTree, name: str) -> xr.DataTree:
    """As floats, since ArviZ would give large counts a bin for every integer."""
    groups = ("observed_data", "posterior_predictive")
    return xr.DataTree.from_dict({group: xr.Dataset({name: data[group][name].astype(float)}) for group in groups})


def _shortened(names: list[str]) -> list[str]:
    """Names that fit beside a plot and still differ. `DataTree` would read a slash as a path."""
    short = [name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 8]}…{name[-7:]}" for name in names]
    short = [name.replace("/", "∕") for name in short]
    return [name + " " * short[:at].count(name) for at, name in enumerate(short)]
