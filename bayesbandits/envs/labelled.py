"""Labelled rows as a bandit."""

import copy
import functools
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike

from bayesbandits import models
from bayesbandits.beliefs.protocol import Context, PerArm
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Label
from bayesbandits.envs.protocol import Env
from bayesbandits.models.model import Model

World = tuple[Array, Array]  # the order of the rows, and the current row's class


@functools.lru_cache(maxsize=16)
def _model(labels: tuple[Label, ...], schema: Schema) -> Model:
    return models.logistic(list(labels), schema)


def _schema_and_rows(features: object) -> tuple[Schema, np.ndarray]:
    """The schema of a table or an array of features, and its encoded rows."""
    if hasattr(features, "columns") or isinstance(features, dict):
        schema = Schema.of(features)
    elif len(shape := np.asarray(features).shape) == 2:
        schema = Schema.of(shape[1])
    else:
        raise ValueError(f"features have shape {shape}; pass a table, or an array of rows by columns")
    return schema, schema.encode_many(features)


class Classification(Env):
    """Each class is an arm, and the right one pays 1."""

    def __init__(self, features: object, labels: ArrayLike) -> None:
        self._schema, self.features = _schema_and_rows(features)
        labels = np.asarray(labels)
        if labels.shape not in [(len(self.features),), (len(self.features), 1)]:
            raise ValueError(f"got {len(self.features)} rows but labels of shape {labels.shape}; pass one for each row")
        self.classes, names = pd.factorize(labels.ravel(), sort=True)
        for row in np.flatnonzero(self.classes < 0)[:1]:
            raise ValueError(f"row {row} has no label; label or drop that row")
        if len(names) < 2:
            raise ValueError(f"the labels hold only {names.tolist()}; a bandit needs at least two classes")
        self.labels = tuple(names.astype(int).tolist() if names.dtype == bool else names.tolist())

    @property
    def model(self) -> Model:  # type: ignore[override]
        """The logistic model, built on first use."""
        return _model(self.labels, self.schema)

    @property
    def arms(self) -> Arms:
        return Arms.of(list(self.labels))

    @property
    def schema(self) -> Schema:
        return self._schema

    def encoded_for(self, schema: Schema) -> Env:
        if schema == self.schema or not (schema.columns and self.schema.columns):
            return super().encoded_for(schema)
        env = copy.copy(self)
        env._schema, env.features = schema, schema.encode_many(self.schema.decode(self.features), self.arms.live)
        return env

    def start(self, key: PRNGKeyArray) -> World:
        return jax.random.permutation(key, jnp.arange(len(self.classes), dtype=jnp.int32)), jnp.zeros((), int)

    def step(self, world: World, key: PRNGKeyArray, round: Array) -> tuple[World, Context]:
        order = world[0]
        row = order[jnp.where(round < order.size, round, jax.random.randint(key, (), 0, order.size))]
        return (order, jnp.asarray(self.classes, int)[row]), jnp.asarray(self.features)[row]

    def rewards(self, world: World, context: Context) -> PerArm:
        return (jnp.arange(len(self.labels)) == world[1]).astype(float)

    def outcome(self, world: World, context: Context, arm: Array, key: PRNGKeyArray) -> Array:
        return (arm == world[1]).astype(float)


def classification(features: object, labels: ArrayLike) -> Classification:
    """Guess each row's label, and learn only whether the guess was right. Regret counts the mistakes.

    Each run goes once through the rows in an order of its own, and then draws them with replacement.

    Args:
        features: An array of rows by columns, or a table (pandas, Polars, a dict of columns).
        labels: Each row's class. The sorted classes are the arms.

    Returns:
        An environment with a logistic `.model`, which scales a table's columns and takes an array's as they are.

    Example:
        >>> import bayesbandits as bb
        >>> bb.envs.classification([[0.0], [1.0], [2.0]], ["low", "low", "high"]).arms.labels
        ('high', 'low')
    """
    return Classification(features, labels)


def iris() -> Classification:
    """Name the species of an iris from four measurements: `classification` on 150 flowers.

    The measurements are Edgar Anderson's, published by R. A. Fisher (1936). The copy that ships here is
    scikit-learn's (BSD 3-Clause), which follows Fisher's paper.

    Returns:
        An environment with an arm for each species.

    Example:
        >>> import bayesbandits as bb
        >>> bb.envs.iris().arms.labels
        ('setosa', 'versicolor', 'virginica')
    """
    with resources.files(__package__).joinpath("iris.csv").open() as file:
        flowers = pd.read_csv(file)
    return Classification(flowers.drop(columns="species"), flowers["species"])
