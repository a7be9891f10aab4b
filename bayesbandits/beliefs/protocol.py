"""What every belief offers to planners."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.best import PerArm as PerArm
from bayesbandits.beliefs.best import share_of_best, summed_over_draws
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.linalg import fewest_columns
from bayesbandits.numerics import in_float64, pytree, static, wrap_in_float64

if TYPE_CHECKING:
    from bayesbandits.inference.protocol import Inference

# Either one vector for all arms, shaped (width,), or one for each, shaped (arms, width).
Context = Float[Array, "*arms width"]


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

    @in_float64
    def moves(self, key: PRNGKeyArray, pairs: int) -> Float[Array, "draws arms"]:
        """Many joint draws of the scores' deviations from their means, in opposite pairs."""
        loadings, has_own = fewest_columns(self.shared), self.own.size > 0
        arms, shared = loadings.shape
        noise = standard_normal(key, pairs * (shared + arms * has_own)).reshape(pairs, -1)
        moves = noise[:, :shared] @ loadings.T
        moves += noise[:, shared:] * jnp.sqrt(jnp.sum(self.own**2, -1)) if has_own else 0
        return (moves * np.array([1.0, -1.0])[:, None, None]).reshape(2 * pairs, arms)


def standard_normal(key: PRNGKeyArray, size: int) -> Float[Array, " size"]:
    """Normal draws made in float32, which is three times as fast and fine enough for exploring."""
    return jax.random.normal(key, (size,), jnp.float32).astype(float)


@pytree
class Belief(abc.ABC):
    """An immutable snapshot of what is known about the arms' rewards.

    A belief is a JAX pytree whose shapes never change as it learns, and its methods are pure, so they run under
    `jit`, `vmap` and `scan`. Arms are positions here and contexts are encoded arrays; `Agent` translates labels
    and tables. A reward is what planners maximise, and an outcome is what is observed.

    A subclass defines `predict` and `draw`. The other methods have defaults, or serve only some planners.

    Attributes:
        arms: Each arm's value, payoff and features.
        inference: The method that learns, forgets and refits this belief.
    """

    arms: ArmTable
    inference: Inference = static()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        wrap_in_float64(cls)

    @property
    def n_arms(self) -> int:
        """The number of arms, including any that an agent holds as spare positions."""
        return self.arms.value.shape[-1]

    @abc.abstractmethod
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        """The moments of each arm's expected reward, as accurately as possible, and those of its next outcome.

        Of several outcomes, that is the first.
        """

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        """One joint posterior draw of all arms' expected rewards, its spread multiplied by `scale`."""

    @in_float64
    def moments(self, context: Context) -> Moments:
        """The posterior mean and standard deviation of each arm's expected reward, cheaply enough for a round."""
        return self.predict(context)[0]

    @in_float64
    def scores(self, context: Context) -> Scores:
        """The joint normal summary of the arms on the link scale; by default their rewards, taken as independent."""
        reward, outcome = self.predict(context)
        noise = jnp.maximum((self.arms.payoff * outcome.sd) ** 2 - reward.sd**2, 1e-6 * reward.sd**2 + 1e-200)
        return Scores(reward.mean, jnp.zeros((self.n_arms, 0)), reward.sd[:, None], noise)

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        """Each arm's expected reward if its score were as given. It need not rise with the score."""
        return scores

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
        """The belief after one outcome, or a vector of a model's several. A weight of zero changes nothing."""
        context, outcomes = jnp.asarray(context, float), jnp.asarray(outcome, float).reshape(-1)
        return self.inference.update(self, self.row(context, jnp.asarray(arm), outcomes, jnp.asarray(weight, float)))

    def row(self, context: Context, arm: Array, outcomes: Array, weight: Array, time: Array | float = jnp.nan) -> Rows:
        """The row that records one decision in this context, with its outcomes."""
        played, value = context if context.ndim == 1 else context[arm], jnp.asarray(self.arms.value)[arm]
        return Rows(played, arm, value, outcomes, weight, jnp.ones(()), jnp.asarray(time, float))

    def beta_counts(self) -> tuple[PerArm, PerArm] | None:
        """Each arm's Beta parameters, where arms are independent and a pull is one Bernoulli trial."""
        return None

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        """The log density of `outcome` for each arm, if its score were as given."""
        raise NotImplementedError(f"the outcomes of this {type(self).__name__} depend on more than one score")

    def ranking(self, context: Context) -> Scores | None:
        """A joint normal whose draws put the arms in the same order as `draw` does, where there is one."""
        return None

    def chances_of_best(self, context: Context, available: Bool[Array, " arms"], scale: float = 1.0) -> PerArm | None:
        """The chance that each available arm is the best in `draw`, where that can be had without drawing."""
        return None

    @in_float64
    def estimated_chances(
        self, key: PRNGKeyArray, context: Context, available: Bool[Array, " arms"], scale: float, count: int
    ) -> PerArm:
        """The same chances, as precise as this many draws make them."""

        def shares(key: PRNGKeyArray) -> PerArm:
            return share_of_best(self.draw(key, context, scale), available)

        return summed_over_draws(shares, jax.random.split(key, count), self.values_per_draw) / count

    def spread_bounds(self, fine: bool) -> Callable[[], tuple[Self, Self]] | None:
        """A callable pytree that gives two cheaper beliefs, with less and more spread than this, to prune batches."""
        return None

    def rows_seen(self, context: Context) -> Float[Array, ""] | None:
        """How many plays like this it has learned and not forgotten, if it knows. Planners expect as many again."""
        return None

    @property
    def exact_scores(self) -> bool:
        """Whether `draw` is exactly `rewards` applied to a draw from `scores`."""
        return False

    @property
    def values_per_arm(self) -> int:
        """How many numbers for each arm the methods above hold at once, which limits the size of a batch."""
        return 1

    @property
    def values_per_draw(self) -> int:
        """How many numbers `draw` holds at once, which limits how many draws are made together."""
        return self.n_arms

    @property
    def exploration(self) -> tuple[float, float]:
        """The `alpha` of `UCB` and the `scale` of `Thompson` that suit this kind of belief."""
        return 1.5, 1.0

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]
