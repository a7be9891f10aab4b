"""`report`: one HTML page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from bayesbandits import __version__
from bayesbandits.agent.agent import Agent
from bayesbandits.cli import fitting, output, posterior
from bayesbandits.cli.arviz_plots import forest_plot, predictive_plot
from bayesbandits.diagnostics import posterior_plots

_MOST_INTERVALS = 40
_MOST_SITES = 8
_MOST_TABLE_ROWS = 2000
_MOST_ROWS = 1000
_DOTS_PER_PIXEL = 1.5


class Picture(NamedTuple):
    """A figure as PNG in base 64."""

    caption: str
    png: str
    width: int


def write(agent: Agent, state: Path, out: Path) -> None:
    """Write the agent's report."""
    if out.suffix.lower() not in (".html", ".htm") or not out.absolute().parent.is_dir():
        raise ValueError(f"{out} cannot be the report; pass --out an .html file in a folder that exists")
    with output.working("Checking and drawing"):
        diagnosis, data = agent.diagnose(), agent.to_arviz(groups="all", max_rows=_MOST_ROWS)
        parameters = list(zip(*posterior.summary(agent).values(), strict=True))
        checks = zip(*(diagnosis[field].values for field in ("check", "status", "finding", "advice")), strict=True)
        pages = jinja2.Environment(loader=jinja2.PackageLoader("bayesbandits.cli", "."), autoescape=True)
        page = pages.get_template("report.html").render(
            name=state.name,
            rows=output.counted(agent.history.count, "row"),
            facts=[line.split(": ", 1) for line in fitting.described(agent)],
            headline=repr(diagnosis).partition("\n")[0],
            ok=bool(diagnosis["ok"]),
            checks=list(checks),
            arms=list(_arm_pictures(agent)),
            fit=list(_fit_pictures(data)),
            sites=list(_site_pictures(data)),
            parameters=parameters[:_MOST_TABLE_ROWS],
            all_parameters=len(parameters),
            model=str(agent.model),
            version=__version__,
        )
    out.write_text(page, encoding="utf-8")


def _arm_pictures(agent: Agent) -> Iterator[Picture]:
    has_rows, has_context = len(agent.history.rows.arm) > 0, agent.model.schema.width > 0
    where = ", averaged over recent contexts" if has_context else ""
    if has_rows or not has_context:
        yield _picture(f"Each arm's expected reward{where}.", posterior_plots.expected_rewards(agent).figure)
        yield _picture(
            f"Each arm's probability of being the best{where}.", posterior_plots.probability_best(agent).figure
        )
    if has_rows:
        yield _picture("Each arm's share of the rows.", posterior_plots.pull_shares(agent).figure)


def _fit_pictures(data: Any) -> Iterator[Picture]:
    if hasattr(data, "posterior_predictive"):
        caption = "The logged outcomes beside copies that the model simulates. The two should look alike."
        yield _picture(caption, predictive_plot(data))


def _site_pictures(data: Any) -> Iterator[Picture]:
    """A forest plot for each site, since sites differ in scale."""
    for name, site in list(data.posterior.data_vars.items())[:_MOST_SITES]:
        shown, room = {}, _MOST_INTERVALS
        for dim in reversed(site.dims[2:]):
            shown[dim] = slice(max(room, 1))
            room //= min(site.sizes[dim], max(room, 1))
        part = site.isel(shown)
        count, total = part[0, 0].size, site[0, 0].size
        some = f" The first {count} of its {total:,} entries are shown." if count < total else ""
        # A label such as $5-$10 is not mathematics.
        with plt.rc_context({"text.parse_math": False}):
            picture = _picture(f"{name}: 50% and 90% intervals.{some}", forest_plot(part))
        yield picture


def _picture(caption: str, figure: Figure) -> Picture:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90 * _DOTS_PER_PIXEL, bbox_inches="tight")
    plt.close(figure)
    width = int.from_bytes(png.getvalue()[16:20])  # from the PNG header
    return Picture(caption, base64.b64encode(png.getvalue()).decode(), round(width / _DOTS_PER_PIXEL))
