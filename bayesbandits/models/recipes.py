"""Built-in models from the plain data that a stored agent holds."""

from typing import Any

from bayesbandits import models
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.models.base import BaseModel


def from_recipe(recipe: tuple[str, dict[str, Any]], arms: Arms, schema: Schema) -> BaseModel:
    """The model that a `recipe` names, on these arms and this schema."""
    name, settings = recipe
    if name == "bernoulli":
        return models.bernoulli(arms)
    if name not in ("linear", "logistic", "poisson", "neural"):
        raise ValueError(f"{name!r} is not a built-in model of this version; upgrade bayesbandits")
    return getattr(models, name)(arms, schema, **settings)
