"""This package's own objects under names that the file format fixes, so that their classes can move or be renamed."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.storage.encoding import Named, Plain, Unstorable

# The only classes that a store can have built. They are imported on demand, since some need Flax.
PLANNERS = {
    "DeepValueIteration": "deep.planner:DeepValueIteration",
    "EpsilonGreedy": "epsilon_greedy:EpsilonGreedy",
    "Gittins": "gittins:Gittins",
    "InformationDirected": "information_directed:InformationDirected",
    "Lookahead": "lookahead:Lookahead",
    "SoftLookahead": "soft_lookahead:SoftLookahead",
    "Thompson": "thompson:Thompson",
    "UCB": "ucb:UCB",
    "ValueIteration": "value_iteration.planner:ValueIteration",
}
CLASSES = PLANNERS | {
    "Axes": "value_iteration.ladder:Axes",
    "BetaIndex": "beta_index:BetaIndex",
    "DeepPlan": "deep.planner:Plan",
    "Directions": "value_iteration.directions:Directions",
    "Fixed": "value_iteration.fixed:Fixed",
    "Grid": "value_iteration.grid:Grid",
    "Ladder": "value_iteration.ladder:Ladder",
    "Lattice": "value_iteration.lattice:Lattice",
    "LookaheadPlan": "lookahead:_Plan",
}
_PACKAGE = "bayesbandits.planners."
_NAMES = {_PACKAGE + place: name for name, place in CLASSES.items()}
UNKNOWN = Named("Unknown", None)


def name_of(value: object) -> str | None:
    """The stored name of a value's class, if it has one."""
    return _NAMES.get(f"{type(value).__module__}:{type(value).__qualname__}")


def class_named(name: str) -> type:
    """The class with a stored name."""
    return pkgutil.resolve_name(_PACKAGE + CLASSES[name])


def fields_of(record: Any) -> dict[str, object]:
    """The arguments that build a dataclass or a named tuple again."""
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


def plain(value: object) -> Plain:
    """The value with this package's objects as `Named` ones. A belief is only marked."""
    if isinstance(value, Belief):
        return Named("Belief", None)
    if isinstance(value, Arms | Schema):
        return Named(type(value).__name__, value.to_data())
    if name := name_of(value):
        return Named(name, plain(fields_of(value)))
    return _inside(value, plain)


def built(value: Plain, belief: Belief | None = None) -> Any:
    """The inverse of `plain`, with `belief` wherever one was marked."""
    if type(value) is not Named:
        return _inside(value, lambda item: built(item, belief))
    if value.name == "Belief":
        return belief
    if value.name in ("Arms", "Schema"):
        return (Arms if value.name == "Arms" else Schema).from_data(value.fields)
    try:
        return class_named(value.name)(**built(value.fields, belief))
    except KeyError, TypeError:
        raise Unstorable(
            f"the store names a {value.name!r:.40}, which this version of bayesbandits cannot build"
        ) from None


def _inside(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: convert(item) for key, item in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
