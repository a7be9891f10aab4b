"""Built-in models from the plain data that a stored agent holds."""

import annotationlib
import functools
import inspect
from collections.abc import Callable

from bayesbandits import models
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.models.base import BaseModel, Recipe


def notes_given_settings[**P, M: BaseModel](build: Callable[P, M]) -> Callable[P, M]:
    """Have a built-in model remember which of its settings were given, and not left at their defaults."""
    signature = inspect.signature(build, annotation_format=annotationlib.Format.FORWARDREF)

    @functools.wraps(build)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> M:
        model, given = build(*args, **kwargs), signature.bind(*args, **kwargs).arguments
        model.given_settings = frozenset(name for name, value in given.items() if value is not None)
        return model

    return wrapped


def with_stored_defaults(model: BaseModel, stored: Recipe | None) -> BaseModel:
    """The model with the stored value of each setting that was left out, so that no new default changes an agent."""
    if model.recipe is None or stored is None or model.recipe[0] != stored[0]:
        return model
    name, settings = model.recipe
    merged = _completed(stored) | {
        setting: value for setting, value in settings.items() if setting in model.given_settings
    }
    if merged.get("prior_sd") is not None:
        merged["pooled"] = False
    return model if merged == settings else from_recipe((name, merged), model.arms, model.schema)


def from_recipe(recipe: Recipe, arms: Arms, schema: Schema) -> BaseModel:
    """The model that a `recipe` names, on these arms and this schema."""
    name, settings = recipe[0], _completed(recipe)
    if name not in ("bernoulli", "linear", "logistic", "poisson", "neural"):
        raise ValueError(f"{name!r} is not a built-in model of this version; upgrade bayesbandits")
    return getattr(models, name)(arms, *[schema] * (name != "bernoulli"), **settings)


def _completed(recipe: Recipe) -> dict[str, str | float | None]:
    """A stored regression that does not say whether it is pooled is not."""
    return {"pooled": False} | recipe[1] if "shared_slope" in recipe[1] else recipe[1]
