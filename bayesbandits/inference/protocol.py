"""The interface of an inference method, through which all rows change a belief."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, Context, Moments, PerArm
from bayesbandits.beliefs.structure import Structure, Values
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.history import History
from bayesbandits.numerics import (
    compiled_method,
    in_float64,
    named_leaves,
    padded_rows,
    with_named_leaves,
    wrap_in_float64,
)

if TYPE_CHECKING:
    from bayesbandits.inference.evidence import Evidence

INVALID_PRIOR = (
    "the priors have no finite density; check that their scales are positive and their covariances positive definite "
    "(add a small number to the diagonal)"
)


class Density(Protocol):
    """A NumPyro model as an inference method sees it. `values` holds one value for each latent site, by name.

    Its methods are pure, and it may be a static field of a belief.
    """

    # The parameters' blocks and linear parts, on which the built-in methods work.
    structure: Structure

    def no_rows(self) -> Rows[np.ndarray]:
        """An empty table of rows, with this model's columns."""

    def sample_prior(self, key: PRNGKeyArray) -> Values:
        """One draw of the latent sites from the prior."""

    def log_prior(self, values: Values) -> Float[Array, ""]:
        """Their log prior density."""

    def log_likelihood(self, values: Values, arms: ArmTable, row: Rows) -> Float[Array, ""]:
        """A single row's log likelihood, times its weight."""

    def forecast(self, values: Values, arms: ArmTable, context: Context) -> tuple[PerArm, Moments]:
        """Each arm's expected reward, and the mean and standard deviation of its outcome."""


class Draws(NamedTuple):
    """Draws of the latent sites, and their log density under the belief up to a constant, if that is known."""

    values: Values
    log_density: Float[Array, " draws"] | None = None


@dataclasses.dataclass(frozen=True)
class Inference[B: Belief, Source = Density](abc.ABC):
    """A way to learn. Subclass it as a frozen dataclass, and pass an instance to `bb.Model` as `inference=`.

    Define `prior`, `update`, `forget` and `draws`; the rest is optional. The fields are settings: they are hashed,
    and equal methods share compiled code. Every method runs in float64. One that is marked as traced runs under
    `jit`, so it must be pure and keep the belief's shapes.
    """

    # The method in words, for printing; by default its class and settings.
    name: ClassVar[str] = ""
    # Whether the belief is the posterior itself, which `diagnose` then need not check.
    exact: ClassVar[bool] = False
    # Whether `update` is an approximation that `refit` improves from the history.
    refits: ClassVar[bool] = False
    # Whether a belief that has `drifted` must be refitted at once. `simulate` then plays one run at a time.
    wears_out: ClassVar[bool] = False
    # What to tell users when a belief is not `healthy`.
    failure: ClassVar[str] = (
        "the posterior is not finite; check that the likelihood and its slopes are finite for these contexts, arms "
        "and outcomes (no log or root of zero, even inside jnp.where; no overflow), or narrow the priors"
    )

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        wrap_in_float64(cls)

    @abc.abstractmethod
    def prior(self, density: Source, arms: ArmTable) -> B:
        """The belief before any outcome. It serves other arms of this number too, once its `arms` are replaced."""

    @abc.abstractmethod
    def update(self, belief: B, row: Rows) -> B:
        """The belief after a single row. A weight of zero must change nothing. Traced."""

    @abc.abstractmethod
    def forget(self, belief: B, factor: Array | float) -> B:
        """The belief with the weight of all that it has learned multiplied by `factor`. Traced."""

    @abc.abstractmethod
    def draws(self, belief: B, key: PRNGKeyArray, count: int) -> Draws:
        """Draws of the latent sites, for ArviZ and the checks."""

    @in_float64
    def learn(self, belief: B, rows: Rows[np.ndarray]) -> B:
        """The belief after a batch of rows; by default `update` for each in turn."""
        return self._in_turn(belief, rows.padded(padded_rows(len(rows.arm))), len(rows.arm))

    def refit(self, belief: B, rows: Rows, folded: Evidence | None) -> B:
        """If `refits` is set: the belief fitted afresh to the history's rows, which are padded. Traced.

        It is called at row counts that grow by half each time, for as long as the history is complete. `folded` is
        None, unless the method keeps the evidence of older rows.
        """
        raise NotImplementedError(f"{type(self).__name__} sets `refits`, so it must define refit()")

    def healthy(self, belief: B) -> Bool[Array, ""]:
        """False after a numerical failure, which becomes an error; by default, if any number is not finite. Traced."""
        return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(belief)]).all()

    def drifted(self, belief: B) -> Bool[Array, ""]:
        """Whether the rows have moved the belief so far that it should be refitted early. Traced."""
        return jnp.asarray(False)

    def moved_to(self, belief: B, prior: B) -> B | None:
        """The belief extended to the arms of `prior`, whose new ones come last. None has the history learned again."""
        return None

    def reuses_positions(self, prior: B, wider: B) -> bool:
        """Whether a new arm may take a retired one's position by `reset_arms`. `wider` has one more arm."""
        return False

    def reset_arms(self, belief: B, which: Bool[np.ndarray, " arms"]) -> B:
        """Return these arms to the prior, keeping what they taught about shared parameters."""
        raise NotImplementedError(f"{type(self).__name__} reuses positions, so it must define reset_arms()")

    @in_float64
    def history(self, belief: B, width: int) -> History:
        """An empty history that starts from this belief, for contexts of this width."""
        return History(self, width)

    def to_arrays(self, belief: B) -> dict[str, np.ndarray]:
        """The belief's arrays by name, to be stored."""
        return named_leaves(belief)

    def from_arrays(self, prior: B, arrays: Mapping[str, np.ndarray]) -> B:
        """The inverse of `to_arrays`. It raises `KeyError` if an array is missing."""
        return with_named_leaves(prior, arrays)

    @compiled_method
    def _in_turn(self, belief: B, rows: Rows, count: int) -> B:
        return jax.lax.fori_loop(0, count, lambda row, belief: self.update(belief, rows.take(row)), belief)
