"""Arrays of draws and rows as xarray, with the model's site names, the arms' labels and the table's columns."""

import itertools
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike

from bayesbandits.data.records import Label, Rows
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model


def arm_coordinate(model: BaseModel) -> np.ndarray:
    """The labels of the live arms."""
    return coordinate(model.arms.live.labels)


def coordinate(labels: Iterable[Label | None]) -> np.ndarray:
    """Labels as an array of one type, which netCDF can store: text, unless all of them are numbers."""
    return np.array(["(empty)" if label is None else label for label in labels])


def variable_name(name: Hashable) -> str:
    """A name that netCDF and `xarray.DataTree` accept: they read a slash as a path."""
    return str(name).replace("/", "_")


def site_dataset(
    model: Model, values: Mapping[str, ArrayLike], leading: tuple[str, ...], rows: Rows | None = None
) -> xr.Dataset:
    """The sites' arrays, with their first axes named by `leading`. Spare arms and `hidden_sites` are left out."""
    variables, coords, hidden = {}, {}, model.hidden_sites(rows)
    for name, site in model.sites.items():
        if name in hidden:
            continue
        dims = [variable_name(dim) for dim in site.dims]
        variables[variable_name(name) + "_" * (name in ("chain", "draw", "arm"))] = (
            (*leading, *dims),
            site.visible(np.asarray(values[name])),
        )
        for dim, original, size in zip(dims, site.dims, site.shape, strict=True):
            if dim != "arm":
                coords[dim] = coordinate(site.coords.get(original, range(size)))
    dataset = xr.Dataset(variables, coords)
    if "arm" in dataset.dims:
        live = model.arms.live.positions
        # A slice avoids a copy of what may be hundreds of megabytes.
        dataset = dataset.isel(arm=slice(len(live)) if live[-1] < len(live) else live)
        dataset = dataset.assign_coords(arm=arm_coordinate(model))
    return dataset


def element_names(site: xr.DataArray) -> list[str]:
    """A name such as `slope[news, age]` for each scalar in the array, in the order that flattening gives."""
    if not site.dims:
        return [str(site.name)]
    labels = itertools.product(*(site[dim].values.tolist() for dim in site.dims))
    return [f"{site.name}[{', '.join(map(str, label))}]" for label in labels]


def _labels_by_position(model: BaseModel) -> np.ndarray:
    live = model.arms.live
    # A spare position has the index -1, and so takes the last of these labels.
    return coordinate(live.labels if live.mask.all() else [*live.labels, "(retired)"])[model.arms.live_index]


def row_dataset(model: BaseModel, rows: Rows) -> xr.Dataset:
    """What was known before each outcome: the context, the arm, and the weight that the row has now."""
    if model.schema.columns:
        decoded = model.schema.decode(rows.context)
        variables = {variable_name(name): xr.Variable("row", coordinate(cells)) for name, cells in decoded.items()}
    else:
        variables = {"context": xr.Variable(("row", "column"), rows.context)} if model.schema.width else {}
    played = rows.value if model.arms.numeric else _labels_by_position(model)[rows.arm]
    ours = {"arm": xr.Variable("row", played), "row_weight": xr.Variable("row", rows.weight)}
    taken = {"row", *ours}
    return xr.Dataset({f"context_{name}" if name in taken else name: cells for name, cells in variables.items()} | ours)
