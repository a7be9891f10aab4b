"""Times as users give them, turned into seconds since 1970."""

import datetime
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from bayesbandits.data import cells
from bayesbandits.data.cells import BadCell

# Seconds past this would lie beyond the year 5000, so they are in some finer unit.
MOST_SECONDS = 1e11
ISO = "ISO8601"
_ZONE = r"\d:\d\d(?:[:.,]\d+)*\s*(?:[zZ]|UTC|[+-]\d\d(?::?\d\d)?)$"


def seconds_of(times: object, name: str, form: str = ISO) -> np.ndarray:
    """A column of datetimes, of text in this form, or of seconds. A time without a zone is this machine's."""
    frame = cells.as_frame(times.to_frame()) if hasattr(times, "to_frame") and not isinstance(times, pd.Index) else None
    if isinstance(times, pd.Series | pd.Index | np.ndarray) and times.ndim == 1:
        column = pd.Series(times.array if isinstance(times, pd.Series) else times)
    else:
        column = pd.Series(frame[:, 0].to_list() if frame is not None else list(times))  # type: ignore[call-overload]
    for row in np.flatnonzero(column.isna())[:1].tolist():
        raise BadCell(row, name, "the cell is empty; give every row its time")
    column = column.infer_objects()
    if column.dtype.kind in "iuf" or column.empty:
        seconds = column.to_numpy(float)
        if len(seconds) and ((seconds % 1 == 0) & (seconds > 19e6) & (seconds < 22e6)).all():
            days = column.astype(int).astype(str)  # such as 20260301
            if _parsed(days, "%Y%m%d").notna().all():
                return seconds_of(days, name)
        for row in np.flatnonzero(~(np.abs(seconds) < MOST_SECONDS))[:1].tolist():
            raise BadCell(row, name, f"{seconds[row]:g} is not in seconds since 1970; pass those, or datetimes")
        return seconds
    if column.dtype.kind == "M":
        parsed, has_zone = pd.to_datetime(column, utc=True, cache=False), np.full(len(column), column.dt.tz is not None)
    else:
        texts = column.astype(str).str.strip()
        parsed = _parsed(texts, form)
        parsed = _guessed(texts, name, parsed) if form == ISO and pd.isna(parsed[0]) else parsed
        has_zone = texts.str.contains(_ZONE).to_numpy(bool)
    for row in np.flatnonzero(parsed.isna())[:1].tolist():
        wanted = "in a known form, such as 2026-03-01 14:30" if form == ISO else f"in the form {form}"
        raise BadCell(row, name, f"{column[row]!r:.60} is not a time {wanted}")
    seconds = (parsed - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)
    return np.where(has_zone, seconds, _as_local(seconds))


def _parsed(texts: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(texts, format=form, utc=True, errors="coerce")


def _guessed(texts: pd.Series, name: str, otherwise: pd.Series) -> pd.Series:
    """Times in the form of the first, unless all of them can be read with the day first and with the month first."""
    with warnings.catch_warnings(action="ignore"):
        forms = {guess_datetime_format(texts[0], dayfirst=dayfirst) for dayfirst in (False, True)}
    # Where points stand between the parts, the day comes first. A year that comes first is followed by its month.
    usual = [
        form
        for form in forms
        if form and "%Y" in form and not form.startswith("%m.") and form[3:5] + form[:2] != "%d%Y"
    ]
    readings = sorted((_parsed(texts, form) for form in usual), key=lambda times: times.isna().sum())
    if len(readings) == 2 and readings[1].notna().all():
        for row in np.flatnonzero(readings[0] != readings[1])[:1].tolist():
            raise BadCell(row, name, f"{texts[row]!r:.60} may have the day or the month first; put the year first")
    return readings[0] if readings else otherwise


def _as_local(seconds: np.ndarray) -> np.ndarray:
    """Times that were read as UTC, read in this machine's zone instead."""
    hours, which = np.unique(seconds // 3600 * 3600, return_inverse=True)
    epoch = datetime.datetime(1970, 1, 1)
    known = np.clip(hours, 86_400, MOST_SECONDS).tolist()
    return seconds + np.array([(epoch + datetime.timedelta(seconds=at)).timestamp() - at for at in known])[which]
