"""What `simulate` needs from an environment."""

import abc
from collections.abc import Hashable, Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from bayesbandits.beliefs.protocol import Context, PerArm
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.models.base import ONE_OUTCOME, BaseModel

# An environment without its arrays: the structure of its attributes, and each leaf's value, or None for an array.
type _Settings = tuple[PyTreeDef, tuple[Hashable, ...]]


class Env(abc.ABC):
    """An environment for `simulate`. Subclass it, give it a `model`, and define `step`, `rewards` and `outcome`.

    The methods are traced by JAX in float64, so they must be pure. A *world* is any pytree of arrays: one run's
    hidden truth and whatever changes from round to round. Unless it defines `react`, it never sees the arm that
    was played, so every planner faces the same instances, contexts and noise. Arms are positions, and contexts are
    encoded.

    Attributes that are arrays reach compiled code as data. All others are settings: environments of one class
    whose settings are equal share their compiled code.

    Attributes:
        model: The model that suits this environment, as an attribute or a property.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> import bayesbandits as bb
        >>> class Coins(bb.Env):
        ...     model = bb.models.bernoulli(2)
        ...
        ...     def step(self, world, key, round):
        ...         return world, jnp.zeros(0)
        ...
        ...     def rewards(self, world, context):
        ...         return jnp.array([0.3, 0.6])
        ...
        ...     def outcome(self, world, context, arm, key):
        ...         return jax.random.bernoulli(key, self.rewards(world, context)[arm])
        >>> bb.simulate(Coins(), None, bb.UCB(), rounds=10, runs=1).regret.shape
        (1, 1, 10)
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    model: BaseModel

    @property
    def arms(self) -> Arms:
        """The arms on offer."""
        return self.model.arms

    @property
    def schema(self) -> Schema:
        """How the contexts are encoded."""
        return self.model.schema

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The names of what is observed of a decision."""
        return self.model.outcomes if hasattr(self, "model") else ONE_OUTCOME

    def start(self, key: PRNGKeyArray) -> PyTree:
        """Draw one run's world."""
        return None

    def start_run(self, key: PRNGKeyArray, run: Array) -> PyTree:
        """The world of the run with this number, counted from 0. Define it in place of `start` to play listed cases."""
        return self.start(key)

    @abc.abstractmethod
    def step(self, world: PyTree, key: PRNGKeyArray, round: Array) -> tuple[PyTree, Context]:
        """Move to a round, counted from 0. Returns the world, in unchanged shapes, and that round's context."""

    @abc.abstractmethod
    def rewards(self, world: PyTree, context: Context) -> PerArm:
        """Each arm's true expected reward, from which regret is measured."""

    @abc.abstractmethod
    def outcome(self, world: PyTree, context: Context, arm: Array, key: PRNGKeyArray) -> Array | Mapping[str, Array]:
        """Draw the outcome of playing `arm`. Several go in a mapping by name, with NaN for one that is absent."""

    def react(self, world: PyTree, context: Context, arm: Array, outcome: Array | Mapping[str, Array]) -> PyTree:
        """The world after a play, such as with less stock or a more tired audience. By default it is unchanged.

        Regret is then against the best arm in the world that each planner has made, so compare planners by `reward`.
        """
        return world

    def available(self, world: PyTree, context: Context) -> Bool[Array, " arms"]:
        """The arms that may be played in this round."""
        return jnp.ones(len(self.arms), bool)

    def encoded_for(self, schema: Schema) -> Env:
        """This environment with its contexts as a model of that schema reads them. Runs in plain Python."""
        ours, theirs = ([(column.name, column.levels) for column in each.columns] for each in (self.schema, schema))
        if schema.width != self.schema.width or (ours and theirs and ours != theirs):
            raise ValueError(
                f"the environment's contexts have {_describe(self.schema)}, but the model takes {_describe(schema)}; "
                "use env.model, or build the model with context=env.schema"
            )
        return self

    def _flatten(self) -> tuple[list[Array | np.ndarray], _Settings]:
        leaves, structure = jax.tree.flatten(vars(self))
        is_data = [isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind in "biuf" for leaf in leaves]
        settings = tuple(None if data else leaf for leaf, data in zip(leaves, is_data, strict=True))
        return [leaf for leaf, data in zip(leaves, is_data, strict=True) if data], (structure, settings)

    @classmethod
    def _unflatten(cls, static: _Settings, arrays: Iterable[Array | np.ndarray]) -> Self:
        structure, settings = static
        data, env = iter(arrays), object.__new__(cls)
        vars(env).update(structure.unflatten(next(data) if setting is None else setting for setting in settings))
        return env


def _describe(schema: Schema) -> str:
    names = [f"{column.name}{list(column.levels) if column.levels else ''}" for column in schema.columns]
    return f"the columns {', '.join(names)}" if names else f"length {schema.width}"
