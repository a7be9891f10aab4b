"""`report`: one HTML page that needs no other file, no script and no network."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.figure import Figure, SubFigure

from bayesbandits import __version__
from bayesbandits.agent.agent import Agent
from bayesbandits.cli import arviz_plots, fitting, output, posterior
from bayesbandits.diagnostics import posterior_plots
from bayesbandits.diagnostics.labelled import element_names
from bayesbandits.models.analysis import densities
from bayesbandits.models.model import Model

_MOST_INTERVALS = 30
_MOST_SITES = 8
_MOST_TABLE_ROWS = 2000
_MOST_ROWS = 1000
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class Picture(NamedTuple):
    """A figure as SVG in base 64."""

    caption: str
    svg: str


def write(agent: Agent, state: Path, out: Path) -> None:
    """Write the agent's report."""
    if out.suffix.lower() not in (".html", ".htm") or not out.absolute().parent.is_dir():
        raise ValueError(f"{out} cannot be the report; pass --out an .html file in a folder that exists")
    with output.working("Checking and drawing"):
        diagnosis, data = agent.diagnose(), agent.to_arviz(groups="all", max_rows=_MOST_ROWS)
        parameters = list(zip(*posterior.summary(agent).values(), strict=True))
        checks = zip(*(diagnosis[field].values for field in ("check", "status", "finding", "advice")), strict=True)
        with warnings.catch_warnings(action="ignore"):  # about fonts and the choice of plot, which are not the user's
            arms, fit, sites = map(
                list, (_arm_pictures(agent), _fit_pictures(agent, data), _site_pictures(agent, data))
            )
        pages = jinja2.Environment(loader=jinja2.PackageLoader("bayesbandits.cli", "."), autoescape=True)
        page = pages.get_template("report.html").render(
            name=state.name,
            rows=output.counted(agent.history.count, "row"),
            facts=[line.split(": ", 1) for line in fitting.described(agent)],
            headline=repr(diagnosis).partition("\n")[0],
            ok=bool(diagnosis["ok"]),
            checks=list(checks),
            arms=arms,
            fit=fit,
            sites=sites,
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


def _fit_pictures(agent: Agent, data: xr.DataTree) -> Iterator[Picture]:
    if not (isinstance(model := agent.model, Model) and hasattr(data, "posterior_predictive")):
        return
    laws = zip(model.outcomes, model.joint.stated.likelihood.laws, strict=True)
    censored = [name for name, law in laws if densities.censoring(law) is not None]
    for name in map(str, data.posterior_predictive.data_vars):
        which = f"{name}: " * (len(data.observed_data.data_vars) > 1)
        if np.isin(data.observed_data[name], (0, 1)).all():
            caption = "The rate in the log (the dot), and in copies that the model simulates."
            yield _picture(which + caption, arviz_plots.mean_plot(data, name))
        else:
            caption = "The logged outcomes (black) should look like the model's copies of them"
            caption += ", except that the copies are not censored." if name in censored else "."
            yield _picture(which + caption, arviz_plots.distribution_plot(data, name))


def _site_pictures(agent: Agent, data: xr.DataTree) -> Iterator[Picture]:
    """A forest plot for each site, since sites differ in scale."""
    for name, site in list(posterior.sites(agent, data).items())[:_MOST_SITES]:
        names = element_names(site.isel(chain=0, draw=0))
        draws = site.values.reshape(-1, len(names))
        # The angle ranks as |mean| / sd does, and allows an sd of zero.
        shown = np.sort(np.argsort(-np.arctan2(np.abs(draws.mean(0)), draws.std(0)))[:_MOST_INTERVALS])
        some = f", for the {len(shown)} of {len(names):,} entries most clearly not zero" * (len(shown) < len(names))
        # A label such as $5-$10 is not mathematics.
        with plt.rc_context({"text.parse_math": False, "font.size": 9}):
            figure = arviz_plots.forest_plot([names[at] for at in shown], draws[:, shown])
            picture = _picture(f"{name}: 50% and 90% intervals{some}.", figure)
        yield picture


def _picture(caption: str, drawn: Figure | SubFigure) -> Picture:
    svg, figure = io.StringIO(), drawn.get_figure(root=True)
    assert figure is not None
    # Text stays text, so that the browser's fonts draw labels in any script.
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    plt.close(figure)
    return Picture(caption, base64.b64encode(_NOT_XML.sub("", svg.getvalue()).encode()).decode())
