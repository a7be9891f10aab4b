"""The column names that come with a vector context, so that a later table in another order is matched to them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from bayesbandits.data import cells
from bayesbandits.data.cells import TableLike
from bayesbandits.data.keyed import keys_of
from bayesbandits.data.labels import NOWHERE, Lookup

_POLARS_DEFAULT = re.compile(r"column_\d+")


def titles_in(given: TableLike) -> tuple[str, ...]:
    """The names in a frame, a pandas row, an xarray or a named tuple, or in the first of several of those."""
    kind = type(given)
    if kind is float or kind is np.ndarray:
        return ()
    if kind is list or kind is tuple:
        return titles_in(given[0]) if given else ()
    if isinstance(given, Mapping):
        return titles_in(next(iter(given.values()), None))
    if isinstance(given, xr.DataArray):
        names = tuple(keys_of(given.T) or ())
    else:
        names = tuple(cells.header(given) or cells.as_mapping(given) or ())
    titles = tuple(name for name in names if isinstance(name, str) and not _POLARS_DEFAULT.fullmatch(name))
    return titles if len(set(titles)) == len(names) else ()


def entry_order(found: Sequence[str], *known: Sequence[str]) -> list[int]:
    """The index in `found` of each entry of the vector, by the first list of `known` names that is all there.

    If no list is all there, the columns keep their order. A known name in the wrong place is then an error.
    """
    lookup = Lookup(found)
    orders = [[lookup.find_spelled(name) for name in names] for names in known if names]
    for order in orders:
        if NOWHERE not in order:
            return order
    if any(place not in (at, NOWHERE) for order in orders for at, place in enumerate(order)):
        names = next(filter(None, known))
        raise ValueError(
            f"the context has the columns {cells.listed(found)}, but this agent knows them as {cells.listed(names)}; "
            "use those names, or pass an array in that order"
        )
    return list(range(len(found)))


def in_entry_order(given: TableLike, *known: Sequence[str]) -> TableLike:
    """Contexts that come with names, as numbers in the order of the `known` names."""
    if type(given) in (list, tuple):
        return [in_entry_order(part, *known) for part in given]
    found = titles_in(given)
    return np.asarray(given)[..., entry_order(found, *known)] if found else given
