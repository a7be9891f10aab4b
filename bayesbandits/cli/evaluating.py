"""`evaluate`: learn from a log's earlier rows, and value the agent on its later ones."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandits import evaluation
from bayesbandits.agent.agent import Agent
from bayesbandits.cli import fitting, inputs, output, states
from bayesbandits.cli.settings import Declared, Reading, Roles
from bayesbandits.evaluation.logged import checked_propensities
from bayesbandits.logs.chunks import Chunk
from bayesbandits.logs.reader import Log
from bayesbandits.logs.spelling import tidy
from bayesbandits.logs.survey import is_time, role_by_name
from bayesbandits.tables import BadCell, cells

_MAX_CELLS = 30_000_000


class Columns(NamedTuple):
    """The columns that only evaluation reads. None means to look for one, or to do without."""

    propensity: str | None
    time: str | None
    reward: str | None
    available: str | None
    time_format: str


def evaluate(
    path: str,
    roles: Roles,
    reading: Reading,
    declared: Declared,
    columns: Columns,
    state: Path | None,
    train: float | None,
) -> dict[str, Any]:
    """The estimates as a table. With `train` None, the agent in `state` is valued as it is, on every row."""
    if train is None and state is None:
        raise ValueError("--held-out evaluates an agent as it is; pass its file as --state")
    if train is not None and not 0 < train < 1:
        raise ValueError(f"--train is {train:g}; pass a share between 0 and 1, such as 0.5")
    named = [name for name in columns[:4] if name and name != "none"]
    with fitting.opened_log(path, roles, reading, declared, named) as log:
        propensity = columns.propensity or _propensity_column(log)
        agent = fitting.new_agent(log, declared) if state is None else states.load(state, declared)
        layout = (log if state is None else fitting.for_agent(log, agent)).layout(agent.model)
        time = None if train is None or columns.time == "none" else columns.time or _time_column(log)
        chunks = _loaded(log, [*layout.names, *filter(None, [propensity, time, columns.reward, columns.available])])
    contexts, arms, outcomes = map(
        inputs.joined, zip(*(layout.cells(chunk, agent.model) for chunk in chunks), strict=True)
    )
    rows = np.arange(len(arms))
    names = {"arm": log.arm, "outcome": log.outcome, "propensity": propensity, "available": columns.available or ""}
    with inputs.located(chunks, rows, **names):
        propensities = checked_propensities(inputs.joined([chunk.numbers(propensity) for chunk in chunks]))
        payoffs = agent.model.arms.table[agent.model.arms.locate(arms)[0], 1]
        rewards = (
            inputs.joined([chunk.numbers(columns.reward) for chunk in chunks]) if columns.reward else outcomes * payoffs
        )
        offered = columns.available and [
            row for chunk in chunks for row in _offered(chunk, columns.available, agent.arms)
        ]
        order = rows if time is None else np.argsort(_times(chunks, time, columns.time_format), kind="stable")
    earlier, later = np.split(order, [int((train or 0) * len(rows))])
    if train is not None:
        if not len(earlier):
            raise ValueError(f"--train {train:g} leaves none of {len(rows)} rows to learn from; pass a longer log")
        if state is not None:
            output.note("The agent may know these rows, so it starts again from its prior. If not, pass --held-out.")
            agent = Agent(agent.model, agent.planner)
        with output.working("Learning from the earlier rows"), inputs.located(chunks, earlier, **names):
            agent.update(_taken(contexts, earlier), arms[earlier], outcomes[earlier])
        by = "in the file's order" if time is None else f"in order of {time!r}"
        output.note("\n".join(fitting.described(agent)))
        output.note(f"Learned from the first {len(earlier):,} rows {by}, and evaluated on the other {len(later):,}.")
    if not columns.reward and not agent.model.arms.has_payoff and agent.model.recipe is None:
        output.note(f"Valuing {log.outcome!r}. If the model maximises something else, name that column in --reward.")
    with output.working("Evaluating"), inputs.located(chunks, later, **names), warnings.catch_warnings():
        warnings.simplefilter("ignore", evaluation.WeakEvidenceWarning)
        logged = (_taken(part, later) for part in (contexts, arms, rewards, propensities))
        result = evaluation.evaluate(agent, *logged, available=[offered[row] for row in later] if offered else None)
    output.note(result["verdict"].item())
    figures = result[["value", "lower", "upper", "logged", "gain", "gain_lower", "gain_upper", "ess"]].to_dataframe()
    rounded = {name: [float(f"{figure:.8g}") for figure in column] for name, column in figures.items()}
    return {"estimator": figures.index, **rounded, "supported": [result["supported"].item()] * len(figures)}


def _loaded(log: Log, names: Sequence[str]) -> list[Chunk]:
    chunks, count = [], 0
    for chunk in log.source.chunks(names):
        chunks.append(chunk)
        count += chunk.size
        if count * len(names) > _MAX_CELLS:
            raise ValueError(
                f"evaluate holds the log in memory, at most {_MAX_CELLS:,} cells; pass a sample of its rows"
            )
    if not count:
        raise ValueError(f"{log.source.name} has a header but no rows; pass a log with some")
    return chunks


def _taken(part: Any, rows: np.ndarray) -> Any:
    if isinstance(part, dict):
        return {name: column[rows] for name, column in part.items()}
    return None if part is None else part[rows]


def _propensity_column(log: Log) -> str:
    found = [title for title in log.source.header if role_by_name(title) == "a propensity"]
    if len(found) != 1:
        raise ValueError(
            "evaluation needs the chance that each logged arm had of being played; name its column in --propensity "
            f"({log.source.name} has {cells.listed(found or log.source.header)})"
        )
    return found[0]


def _time_column(log: Log) -> str | None:
    """The one column that holds times, by its name or by its first cell."""
    titles = [title for title in log.source.header if log.source.header.count(title) == 1]
    first = next(log.source.chunks(titles), None)
    found = [t for t in titles if role_by_name(t) == "a time" or (first and is_time(tidy(first.columns[t][0])))]
    if len(found) > 1:
        raise ValueError(
            f"{cells.listed(found)} all hold times; name that of the decision in --time, or pass --time none"
        )
    return found[0] if found else None


def _times(chunks: Sequence[Chunk], name: str, form: str) -> np.ndarray:
    """Something that sorts as the times do."""
    if form == "ISO8601" and chunks[0].spelling.plain_numbers(chunks[0].columns[name]) is not None:
        return inputs.joined([chunk.numbers(name) for chunk in chunks])
    texts = inputs.joined([chunk.texts(name) for chunk in chunks])
    times = pd.to_datetime(texts, format=form, utc=True, errors="coerce")
    for row in np.flatnonzero(times.isna())[:1]:
        fix = "pass its form, such as --time-format '%d/%m/%Y %H:%M', or --time none if the rows are in order"
        raise BadCell(int(row), name, f"{texts[row]!r} is not a time in the form {form}; {fix}")
    return times.asi8


def _offered(chunk: Chunk, name: str, labels: Sequence[Any]) -> list[list[Any] | None]:
    """Each row's arms on offer. An empty cell stands for all."""
    codes, texts = chunk.spelling.texts(chunk.columns[name])
    lists = []
    for code, text in enumerate(texts):
        try:
            entries = json.loads(text) if text.startswith("[") else text.split("|")
            lists.append(chunk.spelling.matching([tidy(entry) for entry in entries], labels) if text else None)
        except ValueError:
            place = f"{chunk.place(int(np.argmax(codes == code)))}, column {name!r}"
            raise ValueError(f'{place}: {text!r:.60} is not a list of arms; write a|b or ["a", "b"]') from None
    return [lists[code] for code in codes]
