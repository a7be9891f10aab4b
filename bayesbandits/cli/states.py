"""Agents' files, with what the command line keeps in them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from bayesbandits.agent import saving
from bayesbandits.agent.agent import Agent
from bayesbandits.cli import declaring
from bayesbandits.cli.settings import Declared, is_custom
from bayesbandits.data import ledger
from bayesbandits.data.labels import loosely
from bayesbandits.data.times import ISO
from bayesbandits.logs.reader import Log
from bayesbandits.models.base import ONE_OUTCOME, BaseModel
from bayesbandits.planners.protocol import Planner

_KEY = "command_line"
_COUNT_ROLES = ("trials", "weight")
_ROLES = ("time", "id", *_COUNT_ROLES)


def load(path: Path, declared: Declared) -> Agent:
    """A snapshot of the agent, with the built-in planner that `--planner` names, if it names one."""
    agent = Agent.load(path, *_passed_again(path, declared))
    if (planner := built_in_planner(declared)) is not None:
        agent.planner = planner
    return agent


@contextlib.contextmanager
def opened(path: Path, declared: Declared, may_switch: bool = False) -> Iterator[Agent]:
    """The agent, storing all that it does, and safe beside other processes. A switch of planner comes last."""
    with contextlib.closing(Agent.open(path, *_passed_again(path, declared))) as agent:
        planner = built_in_planner(declared) or agent.planner
        if planner != agent.planner and not may_switch:
            raise ValueError(f"the agent in {path} plans with {agent.planner}; change that with fit --update --planner")
        yield agent
        if planner != agent.planner:
            agent.planner = planner


def built_in_planner(declared: Declared) -> Planner | None:
    """The planner that `--planner` names, unless that is a custom one."""
    return None if is_custom(declared.planner) else declaring.planner(declared.planner)


def remember(agent: Agent, declared: Declared, log: Log) -> None:
    """Keep what later commands need: the log's columns, and how to build a custom model again."""
    columns = log.outcomes_for(agent.model)
    outcome = columns if len(agent.model.outcomes) > 1 else next(iter(columns.values()))
    notes: dict[str, object] = {"outcome": outcome, "context": list(log.context_for(agent.model))}
    notes |= {role: getattr(log, role) for role in (*_ROLES, "time_format")}
    if is_custom(declared.model):
        notes |= {"model": declared.model, "arms": agent.model.arms.to_data(), "schema": agent.model.schema.to_data()}
        notes |= {} if agent.model.outcomes == ONE_OUTCOME else {"sites": list(agent.model.outcomes)}
    if is_custom(declared.planner):
        notes["planner"] = declared.planner
    agent.notes = agent.notes | {_KEY: notes}


def with_earlier_roles(log: Log, agent: Agent) -> Log:
    """The log, with the columns that the first `fit` named for times, ids and counts, if it has them too."""
    notes, titles = agent.notes.get(_KEY, {}), {"none", *map(loosely, log.source.header)}
    # Trials and weights exclude each other, so naming either one sets both aside.
    replaced = _COUNT_ROLES if log.trials or log.weight else ()
    open_roles = [role for role in _ROLES if role not in replaced and getattr(log, role) is None]
    earlier = {role: notes[role] for role in open_roles if notes.get(role) and loosely(notes[role]) in titles}
    form = notes.get("time_format", ISO) if log.time_format == ISO else log.time_format
    return dataclasses.replace(log, time_format=form, **earlier)


def context_names(agent: Agent) -> tuple[str, ...]:
    """The columns that hold the context. A vector has `x0`, `x1` and so on, unless `fit` named its entries."""
    return tuple(agent.notes.get(_KEY, {}).get("context") or map(str, agent.model.schema.names))


def outcome_columns(agent: Agent, header: Sequence[str]) -> dict[str, str]:
    """Each outcome's column in a file: named as in the ledger, as in the log that `fit` read, or as in the model."""
    names, titles, noted = agent.model.outcomes, set(map(loosely, header)), agent.notes.get(_KEY, {}).get("outcome")
    fitted, columns = noted if isinstance(noted, dict) else {names[0]: noted}, {}
    for name, own in zip(names, ledger.outcome_columns(names), strict=True):
        choices = [own, fitted.get(name) or own, name]
        columns[name] = next((choice for choice in choices if loosely(choice) in titles), choices[1])
    return columns


def _passed_again(path: Path, declared: Declared) -> tuple[BaseModel | None, Planner | None]:
    if not path.is_file():
        raise ValueError(f"there is no agent's file {path}; make one with `bayesbandits fit`")
    if declared.arms or declared.payoff:
        raise ValueError(f"the agent in {path} has its own arms; leave --arms and --payoff out")
    if declared.half_life is not None:
        raise ValueError(f"the agent in {path} keeps the half-life that it was made with; leave --half-life out")
    notes = saving.read_notes(path).get(_KEY, {})
    for option, spec in (("model", declared.model), ("planner", declared.planner)):
        # The stored name is only shown: running it would let a file choose what code runs.
        if option in notes and spec is None:
            raise ValueError(
                f"{path} has a custom {option}, and holds no code; pass --{option} {notes[option]!r} again"
            )
    if declared.model is not None and not is_custom(declared.model):
        raise ValueError(f"the agent in {path} has its own model; pass --model only for a custom one, as FILE.py:NAME")
    model = declaring.stored_model(declared.model, notes if "arms" in notes else None) if declared.model else None
    return model, declaring.planner(declared.planner) if is_custom(declared.planner) else None
