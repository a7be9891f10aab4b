"""A reward model as the parametric beliefs see it."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayesbandits.beliefs.arrow import Params, Scalar
from bayesbandits.beliefs.protocol import Rows

Hyper = Float[Array, " hypers"]
Indices = Float[Array, " indices"]


class Form(enum.IntEnum):
    """How a quantity depends on some variables, as proven from the operations that compute it."""

    CONSTANT = 0
    COPY = 1  # some of their entries, rearranged
    AFFINE = 2
    EXPONENTIAL = 3  # a constant times the exponential of an affine function
    OTHER = 4


class Play(NamedTuple):
    """One arm in one context."""

    context: Float[Array, " width"]
    position: Array
    arm: Float[Array, " columns"]  # its number, its payoff, then its features


class Design(NamedTuple):
    """indices = offset + on_shared @ shared + on_own @ own[arm]."""

    offset: Indices
    on_shared: Float[Array, "indices shared"]
    on_own: Float[Array, "indices own"]


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Parameters reach a play only through a few affine functions of them, its *indices*.

    A GLM has one index. *Hyperparameters* (spreads, noise scales) are held apart from the other parameters, since
    the joint mode would collapse them. Beliefs hold a structure as static data, so its identity keys their compiles.
    """

    # The site and the entry behind each shared parameter, which match them up when arms are added.
    shared_names: tuple[Any, ...]
    own: int
    hypers: int
    # The first `reward_indices` of the indices are those that the reward depends on.
    indices: int
    reward_indices: int

    index: Callable[[Hyper, Array, Array, Play], Indices]
    outcome: Callable[[Hyper, Indices, Play], Any]  # a NumPyro distribution
    reward: Callable[[Hyper, Indices, Play], Scalar]
    # Up to terms in the outcome alone.
    log_likelihood: Callable[[Hyper, Indices, Play, Array], Scalar]
    # The outcome's location and scale, if the scale depends on the indices.
    location_and_scale: Callable[[Hyper, Indices, Play], tuple[Array, Array]] | None
    log_prior: Callable[[Hyper, Params], Scalar]
    # A point inside the prior's support, to start a search from.
    start: Callable[[], tuple[Hyper, Params]]
    # Moves categories that the model has not seen to a slot of their own, to be learned from.
    pooled: Callable[[Array], Array]
    # What the model multiplies a play's log likelihood by, unless that is always 1.
    weight: Callable[[Play], Scalar] | None

    reward_form: Form
    # Whether the reward is one increasing function of the first index, for all arms.
    ranked_by_index: bool
    # Whether the reward depends on one index, and only rises or only falls with it.
    monotone: bool
    # Whether the log prior is quadratic, given the hyperparameters.
    normal_prior: bool
    # Whether a hyperparameter multiplies other parameters, so that a change in it changes what they mean.
    rescaling: bool
    # Whether the posterior is likely to have more than one mode.
    multimodal: bool
    # A function and its arguments that give this structure in another process, where programs cannot be sent.
    recipe: tuple[Callable[..., Any], tuple[Any, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe

    def design(self, hyper: Hyper, play: Play) -> Design:
        """The affine map from parameters to this play's indices."""
        zeros = jnp.zeros(len(self.shared_names)), jnp.zeros(self.own)
        offset, transposed = jax.vjp(lambda shared, own: self.index(hyper, shared, own, play), *zeros)
        if self.indices == 1:
            return Design(offset, *(part[None] for part in transposed(np.ones(1))))
        return Design(offset, *jax.vmap(transposed)(np.eye(self.indices)))

    def row_likelihood(self, hyper: Hyper, row: Rows, play: Play) -> Callable[[Indices], Scalar]:
        """A row's log likelihood, as a function of its indices."""
        return lambda indices: self.log_likelihood(hyper, indices, play, row.outcome)

    def weighted(self, row: Rows, play: Play) -> Rows:
        """A row with the weight that it has in the model's likelihood."""
        return (
            row
            if self.weight is None
            else row._replace(weight=jnp.where(row.weight == 0, 0, row.weight * self.weight(play)))
        )

    def worth(self, play: Play) -> Scalar | float:
        """How much one pull teaches, in plain pulls. It is above zero, so that planners may divide by it."""
        return 1.0 if self.weight is None else jnp.maximum(self.weight(play), 1e-12)

    def play(self, arms: Array, context: Array, arm: Array, value: Array) -> Play:
        """The play behind a logged row."""
        row = jax.lax.dynamic_index_in_dim(jnp.asarray(arms), arm, keepdims=False)
        return Play(self.pooled(context), arm, jnp.where(np.arange(row.size) == 0, value, row))


def over_arms(function: Callable[..., Any], arms: Array, context: Array, *per_arm: Any) -> Any:
    """Map `function(play, *entries)` over the arms. What depends on a common context alone is computed once."""
    context = jnp.asarray(context, float)
    plays = Play(context, jnp.arange(len(arms)), jnp.asarray(arms))
    axes = Play(0 if context.ndim == 2 else None, 0, 0)  # type: ignore[arg-type]
    return jax.vmap(function, (axes, *[0] * len(per_arm)))(plays, *per_arm)
