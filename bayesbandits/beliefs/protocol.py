"""What every belief offers to planners and drivers."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.numerics import in_float64, pytree

# Either one vector for all arms, shaped (width,), or one for each, shaped (arms, width).
Context = Float[Array, "*arms width"]
PerArm = Float[Array, " arms"]


class Moments(NamedTuple):
    """Each arm's mean and standard deviation."""

    mean: PerArm
    sd: PerArm


class Scores(NamedTuple):
    """A joint normal over the arms' scores, on the scale where the belief is closest to normal (the link scale).

    `score[a] = mean[a] + shared[a] @ e + own[a] @ e_a`, where `e` and every `e_a` are independent standard
    normal vectors. They are the same vectors in every context, so the loadings also say how contexts inform
    each other. One pull of arm `a` tells about as much as seeing its score with variance `noise[a]`.
    """

    mean: PerArm
    shared: Float[Array, "arms shared"]
    own: Float[Array, "arms own"]
    noise: PerArm

    @property
    @in_float64
    def sd(self) -> PerArm:
        """Each score's standard deviation."""
        return jnp.sqrt(jnp.sum(self.shared**2, -1) + jnp.sum(self.own**2, -1))

    @property
    @in_float64
    def covariance(self) -> Float[Array, "arms arms"]:
        """The full covariance, whose size is quadratic in the number of arms."""
        return self.shared @ self.shared.T + jnp.diag(jnp.sum(self.own**2, -1))

    @in_float64
    def draw(self, key: PRNGKeyArray, scale: float = 1.0) -> PerArm:
        """One joint draw, with its spread multiplied by `scale`."""
        arms, shared = self.shared.shape
        noise = standard_normal(key, shared + arms)
        own_sd = jnp.sqrt(jnp.sum(self.own**2, -1))
        return self.mean + scale * (jnp.sum(self.shared * noise[:shared], -1) + own_sd * noise[shared:])


def standard_normal(key: PRNGKeyArray, size: int) -> Float[Array, " size"]:
    """Normal draws made in float32, which is three times as fast and fine enough for exploring."""
    return jax.random.normal(key, (size,), jnp.float32).astype(float)


class Rows(NamedTuple):
    """Observations, as NumPy or JAX arrays with a leading axis of rows; without that axis, a single one."""

    context: Any  # (rows, width): the context of the arm that was played
    arm: Any  # its position
    value: Any  # its number, which a logged row may take from outside the list of arms
    outcome: Any
    weight: Any  # 1 for a plain row, less once partly forgotten, 0 for padding

    def padded(self, size: int) -> Rows:
        """Extend to `size` rows of NumPy arrays, with weightless copies of the last row."""
        extra, mode = size - len(self.arm), "edge" if len(self.arm) else "constant"
        grown = [np.pad(np.asarray(part), [(0, extra)] + [(0, 0)] * (np.ndim(part) - 1), mode) for part in self[:-1]]  # type: ignore[call-overload]
        return Rows._make([*grown, np.pad(np.asarray(self.weight), (0, extra))])

    def take(self, index: Any) -> Rows:
        """The rows that a slice, a mask or an array of positions selects."""
        return Rows._make(part[index] for part in self)


@pytree
class Belief(abc.ABC):
    """An immutable snapshot of what is known about the arms' rewards.

    A belief is a JAX pytree whose shapes never change as it learns, and its methods are pure, so they run under
    `jit`, `vmap` and `scan`. Arms are positions here and contexts are encoded arrays; `Agent` translates labels
    and tables. A reward is what planners maximise, and an outcome is what is observed.
    """

    # A row for each arm: its number, its payoff per unit of reward, then its features.
    arms: Float[Array, "arms columns"]

    # Whether `update` is an approximation that `refit` improves from the history.
    relinearises: ClassVar[bool] = False
    # What to tell users when `healthy` is false.
    failure: ClassVar[str] = (
        "the posterior is not finite; check that the likelihood and its slopes are finite for these contexts, arms "
        "and outcomes (no log or root of zero, even inside jnp.where; no overflow), or narrow the priors"
    )

    def __init_subclass__(cls) -> None:
        # Users call beliefs directly too, outside any driver, where JAX would round them to float32.
        for name, member in list(vars(cls).items()):
            if callable(member) and not isinstance(member, staticmethod | type) and not name.startswith("_"):
                setattr(cls, name, in_float64(member))

    @property
    def n_arms(self) -> int:
        """The number of arms, including any that an agent holds in reserve."""
        return self.arms.shape[-2]

    # For planners.

    @abc.abstractmethod
    def moments(self, context: Context) -> Moments:
        """The posterior mean and standard deviation of each arm's expected reward."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        """One joint posterior draw of all arms' expected rewards, its spread multiplied by `scale`."""

    @abc.abstractmethod
    def scores(self, context: Context) -> Scores:
        """The joint normal summary of the arms on the link scale."""

    @abc.abstractmethod
    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        """Each arm's expected reward if its score were as given. It need not rise with the score."""

    @in_float64
    def best_rewards(self, context: Context, scores: PerArm, reach: PerArm) -> PerArm:
        """Each arm's highest expected reward over the scores within `reach` of these."""
        # A reward may fall as its score rises: a cost, or a negative margin.
        return jnp.maximum(self.rewards(context, scores + reach), self.rewards(context, scores - reach))

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        """The beliefs that may follow playing `arm`, stacked on a leading axis, and their probabilities."""
        raise NotImplementedError(f"{type(self).__name__} cannot list its successors; use UCB or Thompson with it")

    @in_float64
    def update(self, context: Context, arm: Array | int, outcome: Array | float, weight: Array | float = 1.0) -> Self:
        """The belief after one outcome. A weight of zero changes nothing."""
        context, arm = jnp.asarray(context, float), jnp.asarray(arm)
        played = context if context.ndim == 1 else context[arm]
        value = jnp.asarray(self.arms)[arm, 0]
        return self.condition(Rows(played, arm, value, jnp.asarray(outcome, float), jnp.asarray(weight, float)))

    def beta_counts(self) -> tuple[PerArm, PerArm] | None:
        """Each arm's Beta parameters, where arms are independent and a pull is one Bernoulli trial."""
        return None

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        """The log density of `outcome` for each arm, if its score were as given."""
        raise NotImplementedError(f"the outcomes of this {type(self).__name__} depend on more than one score")

    def ranking(self, context: Context) -> Scores | None:
        """A joint normal whose draws put the arms in the same order as `draw` does, where there is one."""
        return None

    def bracket(self, fine: bool) -> Callable[[], tuple[Self, Self]] | None:
        """For large batches: a pytree that, called, gives two cheaper beliefs whose draws and spreads enclose these."""
        return None

    @property
    def exact_scores(self) -> bool:
        """Whether `draw` is exactly `rewards` applied to a draw from `scores`."""
        return False

    @property
    def exploration(self) -> tuple[float, float]:
        """The `alpha` of `UCB` and the `scale` of `Thompson` that suit this kind of belief."""
        return 1.5, 1.0

    # For drivers.

    @abc.abstractmethod
    def condition(self, row: Rows) -> Self:
        """The belief after a single row."""

    @abc.abstractmethod
    def learn(self, rows: Rows) -> Self:
        """The belief after a batch of rows."""

    @abc.abstractmethod
    def forget(self, factor: Array | float) -> Self:
        """The belief with the weight of everything learned multiplied by `factor`."""

    @abc.abstractmethod
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        """The moments of each arm's expected reward, as accurately as possible, and those of its next outcome."""

    @abc.abstractmethod
    def reset_arms(self, which: Bool[Array, " arms"]) -> Self:
        """Return these arms to the prior, keeping what they taught about shared parameters."""

    @abc.abstractmethod
    def moved_to(self, prior: Self) -> Self:
        """What is known here, on the arms of `prior`: these arms, followed by new ones."""

    @property
    def drifted(self) -> Bool[Array, ""]:
        """Whether the data have moved a relinearising belief so far that it should be refitted early."""
        return jnp.asarray(False)

    @property
    def healthy(self) -> Bool[Array, ""]:
        """False after a numerical failure, which drivers turn into an error."""
        return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(self)]).all()

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)
