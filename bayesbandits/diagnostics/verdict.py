"""What one check found, and the xarray result that prints all findings as a verdict."""

import html
import textwrap
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr


class Finding(NamedTuple):
    """One check's result, with the figures behind it."""

    status: Literal["ok", "warning", "skipped"]
    finding: str
    advice: str = ""
    figures: Mapping[str, float | xr.DataArray] = {}


class Diagnosis(xr.Dataset):
    """An `xarray.Dataset` that prints as a short verdict.

    `ok` says whether no check warns. `status`, `finding` and `advice` run over `check`. The other variables are the
    figures behind them, NaN where a check did not apply.
    """

    __slots__ = ()

    @classmethod
    def of(cls, findings: Mapping[str, Finding], figures: Mapping[str, float | xr.DataArray]) -> Diagnosis:
        """Gather the findings; their figures replace those in `figures`."""
        variables: dict[str, object] = {"ok": all(found.status != "warning" for found in findings.values())}
        for field in ("status", "finding", "advice"):
            variables[field] = ("check", [getattr(found, field) for found in findings.values()])
        variables |= figures
        for found in findings.values():
            variables |= found.figures
        return cls(variables, {"check": list(findings)})

    def __repr__(self) -> str:
        fields = ("check", "status", "finding", "advice")
        if not set(fields) <= set(self.variables):
            return super().__repr__()
        checks = list(zip(*(np.atleast_1d(self[field]) for field in fields), strict=True))
        warned = sum(status == "warning" for _, status, _, _ in checks)
        lines = [f"Attention: {warned} of {len(checks)} checks found a problem." if warned else "No problem found."]
        for check, status, finding, advice in checks:
            label = f"  {status:<8} {check:<14} "
            lines += textwrap.wrap(finding, 100, initial_indent=label, subsequent_indent=" " * len(label))
            if advice:
                indent = " " * len(label)
                lines += textwrap.wrap(f"Next: {advice}", 100, initial_indent=indent, subsequent_indent=indent)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
