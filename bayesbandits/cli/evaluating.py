"""`evaluate`: learn from a log's earlier rows, and value the agent on its later ones."""

import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesbandits import evaluation
from bayesbandits.agent.agent import Agent
from bayesbandits.cli import fitting, inputs, output, states
from bayesbandits.cli.settings import Declared, Reading, Roles
from bayesbandits.data import BadCell, cells
from bayesbandits.data.cells import TableLike
from bayesbandits.data.labels import NOWHERE, Lookup, listed_in, loosely
from bayesbandits.data.ledger import ARM_CONTEXTS
from bayesbandits.data.records import Label
from bayesbandits.evaluation.ledger import with_arm_contexts
from bayesbandits.evaluation.logged import checked_propensities
from bayesbandits.logs.chunks import Chunk, title_in
from bayesbandits.logs.columns import Columns
from bayesbandits.logs.reader import ClosedDecisions, Log
from bayesbandits.logs.spelling import tidy
from bayesbandits.logs.survey import role_by_name

_MAX_CELLS = 30_000_000
_SAMPLE = 200


class Further(NamedTuple):
    """The columns that only evaluation reads. None means to look for one, or to do without."""

    propensity: str | None
    reward: str | None
    available: str | None
    empty_reward: float | None = None  # what an empty cell of `reward` earned


def evaluate(
    path: str,
    roles: Roles,
    reading: Reading,
    declared: Declared,
    columns: Further,
    state: Path | None,
    train: float | None,
) -> dict[str, Iterable[object]]:
    """The estimates as a table. With `train` None, the agent in `state` is valued as it is, on every row."""
    if train is None and state is None:
        raise ValueError("--held-out evaluates an agent as it is; pass its file as --state")
    if train is not None and not 0 < train < 1:
        raise ValueError(f"--train is {train:g}; pass a share between 0 and 1, such as 0.5")
    if columns.empty_reward is not None and not (columns.reward and np.isfinite(columns.empty_reward)):
        raise ValueError("--empty-reward is what an empty cell of --reward earned; pass a number, and that column too")
    named = [name for name in columns[:3] if name and name != "none"]
    with fitting.opened_log(path, roles, reading, declared, named) as log:
        propensity = columns.propensity or _propensity_column(log)
        available = None if columns.available == "none" else columns.available or _available_column(log)
        log = dataclasses.replace(log, reserved=(*log.reserved, *filter(None, [available])))
        if log.is_ledger:
            closed = functools.partial(ClosedDecisions, outcomes=tuple(log.outcomes.values()), propensity=propensity)
            log = dataclasses.replace(log, source=dataclasses.replace(log.source, through=closed))
        agent = fitting.new_agent(log, declared) if state is None else states.load(state, declared)
        context = (log if state is None else fitting.for_agent(log, agent)).context_for(agent.model)
        played = Columns(log.arm, log.outcomes_for(agent.model), context)
        time, is_lone = None if train is None else log.time_column(), len(agent.model.outcomes) == 1
        if not (is_lone or columns.reward):
            raise ValueError(
                f"the model has the outcomes {cells.listed(agent.model.outcomes)}, and does not say what a row earned; "
                "name the column of that in --reward"
            )
        per_arm = title_in(log.source.header, ARM_CONTEXTS) if context and log.is_ledger else None
        chunks = _loaded(log, [*played.names, *filter(None, [propensity, time, columns.reward, available, per_arm])])
        every = dataclasses.replace(log.source, through=None).count(log.arm) if log.is_ledger else 0
    contexts, arms, outcomes = map(
        inputs.joined, zip(*(played.cells(chunk, agent.model) for chunk in chunks), strict=True)
    )
    rows = np.arange(len(arms))
    names = played.roles | {"propensity": propensity, "available": available or ""}
    with inputs.located(chunks, rows, **names):
        propensities = checked_propensities(inputs.joined([chunk.numbers(propensity) for chunk in chunks]))
        payoffs = agent.model.arms.table.payoff[agent.model.arms.locate(arms)[0]]
        first = next(iter(outcomes.values()))
        rewards = _rewards(chunks, columns.reward, columns.empty_reward) if columns.reward else first * payoffs
        offered = available and [
            row for chunk in chunks for row in _offered(chunk, available, agent.arms, strict=bool(columns.available))
        ]
        times = rows if time is None else _times(chunks, time, roles.time_format)
    if every > len(rows):
        left_out = output.counted(every - len(rows), "decision")
        output.note(f"Left out {left_out} that the agent has not learned from, or that someone overrode.")
    if train is not None and time is None and roles.time is None and _is_grouped(first if is_lone else rewards):
        raise ValueError(
            f"the rows are grouped by {played.outcome if is_lone else columns.reward!r}, and no column of times was "
            "found; name one in --time, or pass --time none if this is the order of time"
        )
    earlier, later = (rows[:0], rows) if train is None else _split(times, train, time)
    if train is not None:
        if not len(earlier):
            raise ValueError(f"--train {train:g} leaves none of {len(rows)} rows to learn from; pass a longer log")
        if state is not None:
            output.note("The agent may know these rows, so it starts again from its prior. If not, pass --held-out.")
            agent = Agent(agent.model, agent.planner)
        with output.working("Learning from the earlier rows"), inputs.located(chunks, earlier, **names):
            agent.update(_taken(contexts, earlier), arms[earlier], _taken(outcomes, earlier))
        by = "in the file's order" if time is None else f"in order of {time!r}"
        output.note("\n".join(fitting.described(agent)))
        output.note(f"Learned from the first {len(earlier):,} rows {by}, and evaluated on the other {len(later):,}.")
    if not columns.reward and not agent.model.arms.has_payoff and agent.model.recipe is None:
        output.note(f"Valuing {played.outcome!r}. If the model maximises something else, name that column in --reward.")
    with output.working("Evaluating"), inputs.located(chunks, later, **names), warnings.catch_warnings():
        warnings.simplefilter("ignore", evaluation.WeakEvidenceWarning)
        logged = [_taken(part, later) for part in (contexts, arms, rewards, propensities)]
        if per_arm:
            schema, described = agent.model.schema, inputs.joined([chunk.texts(per_arm) for chunk in chunks])[later]
            logged[0] = with_arm_contexts(described, schema.encode_many(logged[0]), schema, agent.arms)
        result = evaluation.evaluate(agent, *logged, available=[offered[row] for row in later] if offered else None)
    output.note(result["verdict"].item())
    figures = result[["value", "lower", "upper", "logged", "gain", "gain_lower", "gain_upper", "ess"]].to_dataframe()
    rounded = {name: [float(f"{figure:.8g}") for figure in column] for name, column in figures.items()}
    return {"estimator": figures.index, **rounded, "supported": [result["supported"].item()] * len(figures)}


def _rewards(chunks: Sequence[Chunk], name: str, if_empty: float | None) -> np.ndarray:
    rewards = inputs.joined([chunk.outcomes([name], required=False)[:, 0] for chunk in chunks])
    for row in np.flatnonzero(np.isnan(rewards) & (if_empty is None))[:1].tolist():
        raise BadCell(row, name, "the cell is empty; fill it in, or pass --empty-reward 0 if such a row earned nothing")
    return np.where(np.isnan(rewards), if_empty or 0, rewards)


def _split(times: np.ndarray, share: float, name: str | None) -> list[np.ndarray]:
    """The earlier rows and the later ones. Rows of one time stay together, since their order says nothing."""
    order = np.argsort(times, kind="stable")
    cuts = np.flatnonzero(np.diff(times[order])) + 1
    if name is None:
        return np.split(order, [int(share * len(order))])
    if not len(cuts):
        raise ValueError(f"every row has the same {name!r}; pass --time none if the rows are in the order of time")
    return np.split(order, [cuts[np.argmin(np.abs(cuts - share * len(order)))]])


def _is_grouped(outcomes: np.ndarray) -> bool:
    """Whether high and low outcomes take turns far less often than in any order of time."""
    high = outcomes > np.mean(outcomes)
    expected = 2 * len(high) * high.mean() * (1 - high.mean())
    return bool(expected >= 20 and np.count_nonzero(np.diff(high)) < expected / 10)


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


def _taken(part: TableLike, rows: np.ndarray) -> TableLike:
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


def _available_column(log: Log) -> str | None:
    """The column `available`, if it lists the arms that were played."""
    for title in log.source.header:
        if loosely(title) == "available" and title not in (log.context_names or ()):
            for chunk in itertools.islice(log.source.chunks([title, log.arm]), 1):
                rows = list(zip(chunk.texts(title)[:_SAMPLE], chunk.texts(log.arm)[:_SAMPLE], strict=True))
                arms = Lookup([arm for _, arm in rows])
                lists = [(Lookup(listed_in(text, arms)), arm) for text, arm in rows if text]
                plays = sum(offer.find_spelled(arm) != NOWHERE for offer, arm in lists)
                # A flag of 0 or 1 may equal a numbered arm by chance.
                if plays > 0.9 * len(lists) and any(len(offer.positions) > 1 for offer, _ in lists):
                    return title
    return None


def _times(chunks: Sequence[Chunk], name: str, form: str) -> np.ndarray:
    """Something that sorts as the times do."""
    if form == "ISO8601" and chunks[0].spelling_of(name).plain_numbers(chunks[0].columns[name]) is not None:
        return inputs.joined([chunk.numbers(name) for chunk in chunks])
    texts = inputs.joined([chunk.texts(name) for chunk in chunks])
    if all(re.fullmatch(r"\d{4}-(W\d\d|Q\d)", text) for text in set(texts)):
        return np.unique(texts, return_inverse=True)[1]
    return inputs.joined([chunk.times(name, form) for chunk in chunks])


def _offered(chunk: Chunk, name: str, labels: Sequence[Label], strict: bool) -> list[list[Label] | None]:
    """Each row's arms on offer. An empty cell stands for all. Unless `strict`, other labels are ignored."""
    codes, texts = chunk.spelling.texts(chunk.columns[name])
    arms, lists = Lookup(labels), []
    for text in texts:
        found = chunk.spelling.matching([tidy(entry) for entry in listed_in(text, arms)], labels)
        lists.append([label for label in found if strict or label in labels] if text else None)
    return [lists[code] for code in codes]
