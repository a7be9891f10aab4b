"""`fit`: from a log to an agent's file."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from bayesbandits.agent.agent import Agent
from bayesbandits.cli import declaring, inputs, output, states
from bayesbandits.cli.settings import Declared, Reading, Roles
from bayesbandits.data import cells
from bayesbandits.data.titles import entry_order
from bayesbandits.logs import learning
from bayesbandits.logs.extras import require
from bayesbandits.logs.reader import Log, columns_by_outcome
from bayesbandits.models.analysis import limits
from bayesbandits.planners.protocol import Planner


def fit(
    path: str,
    roles: Roles,
    reading: Reading,
    declared: Declared,
    state: Path,
    *,
    update: bool,
    overwrite: bool,
    again: bool,
    scheduler: str | None,
) -> None:
    """Learn from the log, store the agent, and print what was used."""
    if not state.absolute().parent.is_dir() or state.is_dir():
        raise ValueError(f"{state} cannot be written; pass --state a file in a folder that exists")
    if state.exists() and Path(path).exists() and state.samefile(path):
        raise ValueError(f"--state is the log {path} itself; pass another file")
    with contextlib.ExitStack() as stack:
        client = (
            stack.enter_context(require("distributed", "dask", "--scheduler").Client(scheduler)) if scheduler else None
        )
        log = dataclasses.replace(stack.enter_context(opened_log(path, roles, reading, declared)), client=client)
        if update:
            agent = stack.enter_context(states.opened(state, declared, may_switch=True))
            report = learning.learn(
                agent, states.with_earlier_roles(for_agent(log, agent), agent), progress=True, again=again
            )
        else:
            with limits.storable():
                agent = new_agent(log, declared)
            report = learning.learn(agent, log, progress=True, again=again)
            try:
                agent.save(state, overwrite=overwrite)
            except ValueError as error:
                raise ValueError(str(error).replace("overwrite=True", "--overwrite")) from None
        lines = described(agent, states.built_in_planner(declared))
    roles_used = [f"{role}: from {column}" for role, column in report.columns.items() if column]
    skips = map(output.with_flags, report.skips)
    output.result(f"Learned from {output.counted(report.learned, 'row')}.", *skips, *lines, *roles_used)


@contextlib.contextmanager
def opened_log(
    path: str, roles: Roles, reading: Reading, declared: Declared, named: Sequence[str] = ()
) -> Iterator[Log]:
    """The log, where the columns `named` have some other role than context."""
    wanted = [
        roles.arm,
        *columns_by_outcome(roles.outcome).values(),
        *(roles.context or ()),
        *roles.categorical,
        *named,
        *filter(None, [roles.id, roles.trials, roles.weight]),
    ]
    with inputs.source(path, wanted, reading) as source:
        payoff = declaring.payoff_column(declared, source.header)
        context = () if roles.context is None and (declared.model or "").lower() == "bernoulli" else roles.context
        reserved = (*named, *filter(None, [payoff]))
        others = {name: getattr(roles, name) for name in ("time", "time_format", "id", "trials", "weight")}
        yield Log(source, roles.arm, roles.outcome, context, roles.categorical, reserved=reserved, **others)


def new_agent(log: Log, declared: Declared) -> Agent:
    """An agent that has learned nothing yet, built for this log."""
    planner = declaring.planner(declared.planner)
    with output.working("Reading the log's columns"):
        model = declaring.model(declared, log)
    agent = Agent(model, planner, half_life=declaring.half_life(declared.half_life))
    states.remember(agent, declared, log)
    if left_out := [f"{name} ({reason})" for name, reason in log.left_out.items() if name not in model.schema.names]:
        output.note(f"Left out of the context: {', '.join(left_out)}. To choose the columns, pass --context.")
    return agent


def for_agent(log: Log, agent: Agent) -> Log:
    """The log, with the context that an existing agent was built for."""
    known, named = states.context_names(agent), log.context_names
    if named is not None and len(named) == len(known):
        named = tuple(named[at] for at in entry_order(named, known))
    return dataclasses.replace(log, context_names=tuple(map(log.title_of, known)) if named is None else named)


def described(agent: Agent, planner: Planner | None = None) -> list[str]:
    """A line each for the arms, the payoffs, several outcomes, the context and the planner."""
    model, live = agent.model, agent.model.arms.live.positions
    levels = [column.levels for column in model.schema.columns] or [None] * model.schema.width
    kinds = ["number" if known is None else output.counted(len(known), "level") for known in levels]
    context = ", ".join(f"{name} ({kind})" for name, kind in zip(states.context_names(agent), kinds, strict=True))
    payoffs = [f"Payoffs: {cells.listed(model.arms.table.payoff[live].tolist())}"] if model.arms.has_payoff else []
    outcomes = [f"Outcomes: {', '.join(model.outcomes)}"] if len(model.outcomes) > 1 else []
    return [
        f"Arms: {cells.listed(agent.arms)}",
        *payoffs,
        *outcomes,
        f"Context: {context or 'none'}",
        f"Planner: {planner or agent.planner}",
    ]
