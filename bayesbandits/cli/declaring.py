"""Models and planners from their names on the command line."""

import ast
import contextlib
import datetime
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import bayesbandits as bb
from bayesbandits.cli.settings import Declared, is_custom, split
from bayesbandits.data import Schema, cells
from bayesbandits.data.arms import Arms
from bayesbandits.data.labels import loosely
from bayesbandits.data.records import Label
from bayesbandits.logs.reader import Log
from bayesbandits.logs.spelling import labels_from, tidy
from bayesbandits.models.base import ONE_OUTCOME, BaseModel
from bayesbandits.planners.protocol import Planner

_MODELS = ("linear", "logistic", "poisson", "bernoulli", "neural")
_PLANNERS = {
    "soft-lookahead": "SoftLookahead",
    "thompson": "Thompson",
    "ucb": "UCB",
    "epsilon-greedy": "EpsilonGreedy",
    "information-directed": "InformationDirected",
    "lookahead": "Lookahead",
    "gittins": "Gittins",
    "value-iteration": "ValueIteration",
    "deep-value-iteration": "DeepValueIteration",
}


def planner(spec: str | None) -> Planner | None:
    """The planner that `--planner` names, or None."""
    if spec is None:
        return None
    if not is_custom(spec):
        name, settings = _parsed(spec, list(_PLANNERS), "--planner")
        return _called(getattr(bb, _PLANNERS[name]), name, settings)
    with _from_file(spec) as found:
        found = found() if isinstance(found, type) else found
    if not isinstance(found, bb.Planner):
        raise ValueError(f"{spec} is not a planner; name a subclass of bb.Planner, or an instance of one")
    return found


def half_life(spec: str | None) -> int | datetime.timedelta | None:
    """The duration that `--half-life` names."""
    if spec is None or spec.strip().isdecimal():
        return None if spec is None else int(spec)
    units = {unit[:length]: unit for unit in ("weeks", "days", "hours", "seconds") for length in (1, -1, None)}
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([a-z]+)", spec.strip().lower())
    if not match or (unit := (units | dict.fromkeys(["min", "minute", "minutes"], "minutes")).get(match[2])) is None:
        raise ValueError(f"--half-life is {spec!r:.40}; pass a number of rows, or a time such as 2w, 14d, 12h or 30min")
    return datetime.timedelta(**{unit: float(match[1])})


def model(declared: Declared, log: Log) -> BaseModel:
    """The model that `--model` names, on this log's arms and context."""
    spec = declared.model
    if spec is None:
        raise ValueError("pass --model: logistic for 0 or 1, poisson for counts, linear for amounts, or FILE.py:NAME")
    if is_custom(spec):
        with _from_file(spec) as found:
            if isinstance(found, BaseModel):
                if declared.arms or declared.payoff:
                    raise ValueError(f"{spec} is a model with its own arms; leave --arms and --payoff out")
                return found
            return _for_log(found, spec, _arms(declared, log), log)
    name, settings = _parsed(spec, _MODELS, "--model")
    if name == "bernoulli":
        if log.context_names:
            raise ValueError("the bernoulli model has no context; leave --context out, or use --model logistic")
        return _called(bb.models.bernoulli, name, settings, _arms(declared, log))
    # Sorted, so that the order of a file's columns changes nothing.
    columns = tuple(sorted(log.context.columns, key=lambda column: loosely(column.name)))
    return _called(getattr(bb.models, name), name, settings, _arms(declared, log), Schema(len(columns), columns))


def stored_model(spec: str, stored: Mapping[str, Any] | None) -> BaseModel:
    """A custom model again. A plain function gets the arms and context that `fit` gave it."""
    with _from_file(spec) as found:
        if isinstance(found, BaseModel):
            return found
        if stored is None:
            raise ValueError(f"this agent was not made by `fit`, so {spec} must be a bb.Model; name one")
        arms, schema = Arms.from_data(stored["arms"]), Schema.from_data(stored["schema"])
        return _wrapped(found, spec, arms, schema, stored.get("sites", ONE_OUTCOME))


def payoff_column(declared: Declared, header: Sequence[str]) -> str | None:
    """The column that `--payoff` names, if it names one."""
    is_column = len(declared.payoff) == 1 and loosely(declared.payoff[0]) in map(loosely, header)
    return declared.payoff[0] if is_column else None


def _for_log(function: object, spec: str, arms: Arms, log: Log) -> BaseModel:
    """A plain function whose outcomes are those that `--outcome` names. A lone column is "y", or else its namesake."""
    if not isinstance(log.outcome, str):
        return _wrapped(function, spec, arms, log.context, list(log.outcome))
    try:
        return _wrapped(function, spec, arms, log.context, ONE_OUTCOME)
    except ValueError:
        with contextlib.suppress(ValueError):
            return _wrapped(function, spec, arms, log.context, [log.outcome])
        raise


def _wrapped(function: object, spec: str, arms: Arms, schema: Schema, outcomes: Sequence[str]) -> BaseModel:
    if not callable(function):
        raise ValueError(f"{spec} is not a model; name a NumPyro function of (context, arm), or a bb.Model")
    return bb.Model(function, arms, schema, outcomes=outcomes)


def _arms(declared: Declared, log: Log) -> Arms:
    texts = [tidy(text) for text in declared.arms]
    labels = log.arms if not texts else texts if log.is_categorical(log.arm) else labels_from(texts, log.spelling)
    return Arms.of(labels, payoff=_payoff(declared, log, labels))


def _payoff(declared: Declared, log: Log, labels: Sequence[Label]) -> Mapping[Label, float] | Sequence[Label] | None:
    spelling, column = log.spelling, payoff_column(declared, log.source.header)
    if column is not None and loosely(column) == loosely(log.arm):
        return labels
    if column is not None:
        payoffs: dict[Label, float] = {}
        for chunk in log.source.chunks([log.arm, column]):
            pairs = zip(chunk.labels(log.arm, labels), chunk.numbers(column).tolist(), strict=True)
            for row, (label, number) in enumerate(pairs):
                if payoffs.setdefault(label, number) != number:
                    raise ValueError(
                        f"{chunk.place(row)}: arm {label!r} pays {number:g} here and {payoffs[label]:g} above; "
                        "pass one payoff for each arm, as ARM=NUMBER"
                    )
        return payoffs
    if not declared.payoff:
        return None
    named, _, texts = zip(*(entry.rpartition("=") for entry in declared.payoff), strict=True)
    numbers = [spelling.number(text, "give --payoff a column, ARM=NUMBER pairs, or numbers") for text in texts]
    if not any(named):
        return numbers
    by_label = dict(zip(spelling.matching([tidy(name) for name in named], labels), numbers, strict=True))
    if set(by_label) != set(labels):
        raise ValueError(f"--payoff names {cells.listed(list(by_label))}; name exactly the arms {cells.listed(labels)}")
    return by_label


def _parsed(spec: str, names: Sequence[str], option: str) -> tuple[str, dict[str, object]]:
    """The name and settings in `name:key=value,key=value`."""
    typed, _, rest = spec.partition(":")
    name = {name.replace("-", ""): name for name in names}.get(typed.lower().replace("-", "").replace("_", ""))
    if name is None:
        raise ValueError(f"{option} is {typed!r}; pass one of {', '.join(names)}, or FILE.py:NAME")
    settings = {}
    for key, _, value in (entry.partition("=") for entry in split([rest])):
        try:
            settings[key.replace("-", "_")] = ast.literal_eval(value.capitalize())
        except ValueError, SyntaxError:
            settings[key.replace("-", "_")] = value
    return name, settings


def _called[T](make: Callable[..., T], name: str, settings: dict[str, object], *arguments: object) -> T:
    try:
        return make(*arguments, **settings)
    except TypeError as error:
        known = ", ".join(list(inspect.signature(make).parameters)[len(arguments) :]) or "none"
        raise ValueError(
            f"{name} cannot take {settings} ({error}); its settings, as {name}:KEY=VALUE, are {known}"
        ) from None


@contextlib.contextmanager
def _from_file(spec: str) -> Iterator[Any]:
    """Run a user's file and give one of its names. A fault in its code, now or while it is traced, names the line."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(f"{spec} names only a file; pass {spec}:NAME")
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file}; check the path")
    sys.path.append(str(Path(file).absolute().parent))
    try:
        # What the file prints must not end up among the results.
        with contextlib.redirect_stdout(sys.stderr):
            names = runpy.run_path(file, run_name=Path(file).stem + "_file")
            if name not in names:
                raise ValueError(f"{file} defines no {name!r}; check the name")
            yield names[name]
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        if isinstance(error, ValueError) and not lines:
            raise
        place = f"{file}, line {lines[-1]}" if lines else spec
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from None
