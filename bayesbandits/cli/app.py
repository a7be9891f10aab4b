"""The commands and their options. Each imports its work when it runs, so that `--help` answers at once."""

import os
import sqlite3
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from bayesbandits import __version__
from bayesbandits.cli import compile_cache, output
from bayesbandits.cli.settings import Declared, Reading, Roles, outcome_columns, split

app = typer.Typer(
    help="Bayesian contextual bandits: fit an agent to a log, inspect it, let it choose, and evaluate it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(text: str, metavar: str | None = None, panel: str | None = None) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel)


_FILE, _MODEL = "Reading files", "Model"
LogFile = Annotated[
    str, typer.Argument(help="A CSV or Parquet file, a folder or glob of them, or - for standard input.")
]
State = Annotated[Path, typer.Argument(help="The agent's file, as written by fit.")]
Arm = Annotated[str, _option("The column of arms that were played.", "COLUMN")]
Outcome = Annotated[
    list[str],
    _option("The column of outcomes. For a custom model's several: A,B, or NAME=COLUMN where those differ.", "COLUMN"),
]
Context = Annotated[
    list[str] | None,
    _option(
        "The context's columns, or 'none'. By default the others, less ids, times and propensities.", "A,B", _MODEL
    ),
]
Categorical = Annotated[list[str] | None, _option("Columns whose numbers are names.", "A,B", _MODEL)]
Model = Annotated[
    str | None,
    _option(
        "linear, logistic, poisson, bernoulli, neural, or FILE.py:NAME. Settings: logistic:prior_sd=2", "NAME", _MODEL
    ),
]
Arms = Annotated[list[str] | None, _option("The arms on offer. By default those in the log.", "A,B", _MODEL)]
Payoff = Annotated[
    list[str] | None,
    _option("Each arm's value per unit of outcome: a column, ARM=NUMBER pairs, or numbers in order.", "SPEC", _MODEL),
]
Planner = Annotated[
    str | None,
    _option("Such as soft-lookahead:explore=0.2, thompson, ucb:alpha=2, or FILE.py:NAME.", "NAME", _MODEL),
]
OwnModel = Annotated[str | None, _option("A custom model, again: the agent's file holds no code.", "FILE.py:NAME")]
OwnPlanner = Annotated[str | None, _option("A custom planner, again.", "FILE.py:NAME")]
Encoding = Annotated[str, _option("The encoding of CSV files, such as cp1252.", "NAME", _FILE)]
Decimal = Annotated[str | None, _option("The decimal mark, . or , where the cells leave doubt.", "MARK", _FILE)]
Missing = Annotated[list[str] | None, _option("Words that stand for an empty cell, such as NA.", "A,B", _FILE)]
Time = Annotated[str | None, _option("The column of times, or 'none'. By default found by name.", "COLUMN")]
TimeFormat = Annotated[str, _option("How times are written, such as %d/%m/%Y.", "FORMAT", _FILE)]
Format = Annotated[Literal["csv", "json"], _option("CSV, or one JSON object a line.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


@app.command()
def demo(out: Annotated[Path, _option("The folder for the figures.", "DIR")] = Path("output")) -> None:
    """Play Iris and seat pricing, print the regrets and draw two figures."""
    from bayesbandits.demo import run

    run(out)


@app.command()
def fit(
    log: LogFile,
    arm: Arm,
    outcome: Outcome,
    state: Annotated[Path, _option("The file to write the agent to.", "FILE")],
    model: Model = None,
    context: Context = None,
    categorical: Categorical = None,
    arms: Arms = None,
    payoff: Payoff = None,
    planner: Planner = None,
    half_life: Annotated[
        str | None,
        _option("The age at which a row counts half: such as 14d or 12h, or a number of rows.", "AGE", _MODEL),
    ] = None,
    time: Time = None,
    time_format: TimeFormat = "ISO8601",
    id: Annotated[str | None, _option("A column of row ids. Each is learned only once.", "COLUMN")] = None,
    trials: Annotated[
        str | None, _option("For aggregated rows: the column of trials, whose total is the outcome.", "COLUMN")
    ] = None,
    weight: Annotated[str | None, _option("The column of how many equal rows each stands for.", "COLUMN")] = None,
    again: Annotated[bool, typer.Option("--again", help="Learn a file although its content was learned.")] = False,
    update: Annotated[bool, typer.Option("--update", help="Add these rows to the agent already in --state.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an agent that has made decisions.")] = False,
    scheduler: Annotated[str | None, _option("A Dask scheduler, whose workers read the log.", "ADDRESS")] = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    missing: Missing = None,
) -> None:
    """Learn from a log of any size, and save the agent."""
    from bayesbandits.cli import fitting

    roles = Roles.of(arm, outcome_columns(outcome, model), context, categorical, time, time_format, id, trials, weight)
    declared, reading = (
        Declared(model, planner, split(arms), split(payoff), half_life),
        Reading(encoding, decimal, split(missing)),
    )
    fitting.fit(
        log, roles, reading, declared, state, update=update, overwrite=overwrite, again=again, scheduler=scheduler
    )


@app.command()
def summary(state: State, model: OwnModel = None, planner: OwnPlanner = None, format: Format = "csv") -> None:
    """Print each parameter's posterior mean, sd and 90% interval, the same on every run."""
    from bayesbandits.cli import posterior, states

    output.table(posterior.summary(states.load(state, Declared(model, planner))), format)


@app.command()
def choose(
    state: State,
    contexts: Annotated[str | None, typer.Argument(help="A file with a context in each row, or -.")] = None,
    context: Annotated[list[str] | None, _option("One context, instead of a file.", "NAME=VALUE,...")] = None,
    count: Annotated[int, typer.Option(help="The number of decisions, without a file.", min=1, max=10**6)] = 1,
    available: Annotated[list[str] | None, _option("The arms to choose among.", "A,B")] = None,
    model: OwnModel = None,
    planner: OwnPlanner = None,
    format: Format = "csv",
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    missing: Missing = None,
) -> None:
    """Choose arms, store the decisions, and print their ids, arms and propensities."""
    from bayesbandits.cli import deciding, states

    reading = Reading(encoding, decimal, split(missing))
    with states.opened(state, Declared(model, planner)) as agent:
        output.table(deciding.choose(agent, contexts, split(context), count, split(available), reading), format)


# Unknown options pass as arguments, so that an outcome may be negative.
@app.command(context_settings={"ignore_unknown_options": True})
def observe(
    state: State,
    id: Annotated[str, typer.Argument(help="A decision's id; or a file, or -, with the columns id and outcome.")],
    outcome: Annotated[
        list[str] | None, typer.Argument(help="That decision's outcome, or NAME=NUMBER for each of several.")
    ] = None,
    arm: Annotated[
        str | None, _option("The arm that was really played, if it was overridden; for a file, their column.", "ARM")
    ] = None,
    model: OwnModel = None,
    planner: OwnPlanner = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    missing: Missing = None,
) -> None:
    """Learn from the outcomes of earlier decisions. A file's repeated and expired ones are skipped."""
    from bayesbandits.cli import deciding, states

    with states.opened(state, Declared(model, planner)) as agent:
        lines = deciding.observe(agent, id, outcome, arm, Reading(encoding, decimal, split(missing)))
    output.result(*lines)


@app.command()
def decisions(state: State, model: OwnModel = None, planner: OwnPlanner = None, format: Format = "csv") -> None:
    """Print the ledger of decisions, with their propensities and outcomes."""
    from bayesbandits.cli import states

    with states.opened(state, Declared(model, planner)) as agent:
        names = dict(zip(agent.model.schema.names, states.context_names(agent), strict=True))
        output.table(agent.decisions().rename(columns=names).to_dict("list"), format)


@app.command()
def evaluate(
    log: LogFile,
    arm: Arm,
    outcome: Outcome,
    propensity: Annotated[
        str | None, _option("The column of propensities. By default found by name.", "COLUMN")
    ] = None,
    state: Annotated[Path | None, _option("Take the model and planner from this agent.", "FILE")] = None,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="The agent has seen none of these rows: evaluate it as it is, on all.")
    ] = False,
    train: Annotated[float, _option("The share of the rows, earliest first, to learn from.", "SHARE")] = 0.5,
    time: Time = None,
    time_format: TimeFormat = "ISO8601",
    reward: Annotated[
        str | None, _option("The column to value. By default outcome times payoff; needed for several.", "COLUMN")
    ] = None,
    empty_reward: Annotated[
        float | None, _option("What an empty cell of --reward earned, such as 0.", "NUMBER")
    ] = None,
    available: Annotated[
        str | None,
        _option("The column of arms on offer, as a|b or a JSON list, or 'none'. By default 'available'.", "COLUMN"),
    ] = None,
    model: Model = None,
    context: Context = None,
    categorical: Categorical = None,
    arms: Arms = None,
    payoff: Payoff = None,
    planner: Planner = None,
    format: Format = "csv",
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    missing: Missing = None,
) -> None:
    """Learn from the earlier part of a log, and estimate what the agent would have earned on the later part."""
    from bayesbandits.cli import evaluating

    roles, reading = (
        Roles.of(arm, outcome_columns(outcome, model), context, categorical, time, time_format),
        Reading(encoding, decimal, split(missing)),
    )
    declared = Declared(model, planner, split(arms), split(payoff))
    columns = evaluating.Further(propensity, reward, available, empty_reward)
    share = None if held_out else train
    output.table(evaluating.evaluate(log, roles, reading, declared, columns, state, share), format)


@app.command()
def report(
    state: State,
    out: Annotated[Path, _option("The page to write.", "FILE")] = Path("report.html"),
    model: OwnModel = None,
    planner: OwnPlanner = None,
) -> None:
    """Write one self-contained HTML page with the posterior, its plots and the verdict of the checks."""
    from bayesbandits.cli import reporting, states

    reporting.write(states.load(state, Declared(model, planner)), state, out)
    output.result(str(out))


def run(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A user's mistake is one message, without a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _warn(str(message))
        # Two damaged entries may give the same warning, and each must be seen.
        warnings.filterwarnings("always", "Error reading persistent compilation cache")
        try:
            app(arguments, prog_name="bayesbandits")
        except (ValueError, OSError, ImportError, sqlite3.Error) as error:
            output.note(f"Error: {output.with_flags(str(error))}")
            sys.exit(1)
        except (MemoryError, RuntimeError) as error:
            # JAX's own error for this is a RuntimeError.
            if not (
                isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
            ):
                raise
            output.note("Error: the memory has run out; use fewer arms, context columns or levels, or a larger machine")
            sys.exit(1)


def _warn(message: str) -> None:
    if not compile_cache.heal(message):
        output.note(f"Warning: {output.with_flags(message)}")


def main() -> None:
    """Set the process up for the command line, and run it."""
    compile_cache.set_up()
    os.environ["MPLBACKEND"] = "agg"
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    run()
