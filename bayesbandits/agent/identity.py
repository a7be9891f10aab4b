"""What a file says of its model and planner: enough to rebuild a built-in one, and to notice a changed one."""

import contextlib
import math
import warnings

import numpy as np

from bayesbandits import models
from bayesbandits.agent import named
from bayesbandits.data import Schema, cells
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Label
from bayesbandits.models.analysis.fingerprint import FAR
from bayesbandits.models.base import FIRST_EDITION, BaseModel
from bayesbandits.models.recipes import with_stored_defaults
from bayesbandits.planners.protocol import Planner
from bayesbandits.storage.encoding import Named, Plain, Unstorable, encode

_REPLAY = "or pass replay=True to learn the stored rows again with this one"


class ChangedModel(ValueError):
    """The model or planner that was passed is not the one that the file was written with."""


def check_model(model: object) -> BaseModel:
    """Refuse what is not a model."""
    if not isinstance(model, BaseModel):
        raise ValueError(
            f"model is {model!r:.80}; pass bb.Model(fn, arms), or a built-in such as bb.models.linear(...)"
        )
    return model


def check_planner(planner: object) -> Planner:
    """Refuse what is not a planner."""
    if not isinstance(planner, Planner):
        raise ValueError(f"planner is {planner!r:.80}; pass an instance, such as bb.Thompson() or bb.UCB()")
    try:
        hash(planner)
    except TypeError:
        raise ValueError(
            f"{type(planner).__name__} cannot be hashed; make it a frozen dataclass, with tuples in place of lists"
        ) from None
    return planner


def describe_model(model: BaseModel) -> dict[str, Plain]:
    """Plain data that stand for a model."""
    described = {
        "recipe": model.recipe,
        "arms": model.arms.to_data(),
        "schema": model.schema.to_data(),
        "edition": model.edition,
    }
    return described | {"fingerprint": model.fingerprint()}


def stored_model(described: dict[str, Plain], passed: object, labels: set[Label], replay: bool) -> BaseModel:
    """The model for a file, on the arms that its agent began with. `labels` are those on offer now."""
    arms, schema, edition = (
        Arms.from_data(described["arms"]),
        Schema.from_data(described["schema"]),
        described["edition"],
    )
    if passed is None:
        if described["recipe"] is None:
            raise ValueError("this agent has a custom model, and a file holds no code; pass the model as model=")
        model = models.from_recipe(described["recipe"], arms, schema)
    else:
        model = check_model(passed)
        model = model if replay else with_stored_defaults(model, described["recipe"])
    if not replay and model.edition != edition:
        model = model.in_edition(edition)
    if edition == FIRST_EDITION and model.arms != arms and _is_misread(arms, model.arms, replay):
        model = model.with_arms(arms)
    if model.arms != arms and set(model.arms.labels) == labels != set(arms.labels):
        model = model.with_arms(arms)
    if model.arms.labels != arms.labels or model.arms.numeric != arms.numeric:
        raise ChangedModel(
            f"the model has the arms {cells.listed(model.arms.labels)}, but the stored one has "
            f"{cells.listed(arms.labels)}; pass those, in that order, and change them with add_arm and retire_arm"
        )
    if not replay:
        found = {"arms' features or payoffs": model.arms.to_data(), "context": model.schema.to_data()}
        stored = {"arms' features or payoffs": arms.to_data(), "context": schema.to_data()}
        where = _difference(stored, found) or _difference(described["fingerprint"], model.fingerprint())
        if where:
            raise ChangedModel(
                f"the model has changed since the agent was stored (it differs in {' / '.join(where[:-1])}); "
                f"pass the model as it was, {_REPLAY}"
            )
    return model


def _is_misread(stored: Arms, passed: Arms, replay: bool) -> bool:
    """Whether the first edition could have made the stored arms from what gives the passed ones now.

    It kept a float32's rounding in a label, and it took payoffs and features by position if their index was a range.
    """
    if [stored.lookup.find(label) for label in passed.labels] != list(range(len(stored))):
        return False
    before, now = np.column_stack(stored.table), np.column_stack(passed.table)
    if before.shape != now.shape or stored.has_payoff != passed.has_payoff:
        return False
    if np.allclose(before, now, 1e-7, 0):
        return True
    is_range = (
        all(type(label) is int for label in stored.labels) and len(set(np.diff(np.sort(stored.live.labels)))) == 1
    )
    if replay or not (is_range and np.allclose(np.sort(before, 0), np.sort(now, 0))):
        return False
    warnings.warn(
        "this agent was stored with its payoffs or arm features in another order than the model now has, and keeps "
        "them so. An earlier version misread an index of evenly spaced labels; pass replay=True to correct that",
        stacklevel=2,
    )
    return True


def describe_planner(planner: Planner) -> dict[str, Plain]:
    """Plain data that stand for a planner. A setting that is not plain data is left out."""
    fields, settings = named.fields_of(planner), {}
    for field, value in fields.items():
        with contextlib.suppress(Unstorable):
            encode(plain := named.plain(value))
            settings[field] = plain
    built_in = named.name_of(planner) in named.PLANNERS and len(settings) == len(fields)
    name = named.name_of(planner) or type(planner).__name__
    return {"name": name, "settings": settings, "built_in": built_in, "shown": f"{planner!r:.200}"}


def stored_planner(described: dict[str, Plain], passed: object) -> Planner:
    """The planner for a file."""
    rebuilt = named.built(Named(described["name"], described["settings"])) if described["built_in"] else None
    if passed is None:
        if rebuilt is None:
            raise ValueError(
                f"this agent has the custom planner {described['shown']}, and a file holds no code; pass it as planner="
            )
        return rebuilt
    passed = check_planner(passed)
    found = describe_planner(passed)
    if passed != rebuilt and len({encode([each["name"], each["settings"]]) for each in (found, described)}) > 1:
        raise ChangedModel(
            f"the planner is {found['shown']}, but the stored one is {described['shown']}; "
            f"{'leave it out' if rebuilt else 'pass that'} and then assign agent.planner, {_REPLAY}"
        )
    return passed


def _difference(stored: Plain, found: Plain) -> list[str]:
    """The keys that lead to the first difference, then an empty one; nothing if there is none but rounding."""
    stored, found = (
        value.tolist() if isinstance(value, np.ndarray | np.generic) else value for value in (stored, found)
    )
    if isinstance(stored, dict) and isinstance(found, dict):
        for key in {**stored, **found}:
            if below := (_far_difference if key == FAR else _difference)(stored.get(key, ()), found.get(key, ())):
                return [str(key), *below]
        return []
    if isinstance(stored, list | tuple) and isinstance(found, list | tuple) and len(stored) == len(found):
        return next(filter(None, map(_difference, stored, found, strict=True)), [])
    if isinstance(stored, float) and isinstance(found, float):
        same = math.isclose(stored, found, rel_tol=1e-7, abs_tol=1e-10) or (math.isnan(stored) and math.isnan(found))
        return [] if same else [""]
    return [] if stored == found else [""]


def _far_difference(stored: Plain, found: Plain) -> list[str]:
    """The same for numbers that may be ill-conditioned, of which any that has overflowed is None."""
    pairs = [pair for pair in zip(stored, found, strict=False) if None not in pair]
    return [""] * (not all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-6) for pair in pairs))
