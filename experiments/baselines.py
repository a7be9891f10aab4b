"""The baselines of Duijndam, Koole and van der Mei, as planners for `bb.simulate`.

Each keeps its own statistics as its state and ignores the belief, so it runs on any environment's model. They
learn from rewards: `payoff` gives each arm's reward per unit of outcome, such as its price.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

import bayesbandits as bb
from bayesbandits.beliefs.protocol import PerArm


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Baseline(bb.Planner):
    payoff: tuple[float, ...] | None = None

    def solve(self, belief: bb.Belief, width: int, progress: bool) -> Float[Array, " width"]:
        """The plan is a blank context, which tells `start` the shapes."""
        return jnp.zeros(width)

    def reward(self, arm: Array, outcome: Array) -> Array:
        return outcome if self.payoff is None else jnp.asarray(self.payoff)[arm] * outcome


class _Cells(NamedTuple):
    pulls: Float[Array, "levels arms"]
    total: Float[Array, "levels arms"]
    squares: Float[Array, ""]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tabular(_Baseline):
    """Separate statistics for each arm in each context, which is a whole number below `levels`."""

    levels: int = 2

    def start(self, plan: Array, belief: bb.Belief) -> _Cells:
        empty = jnp.zeros((self.levels, belief.n_arms))
        return _Cells(empty, empty, jnp.zeros(()))

    def observe(self, situation: bb.Situation, arm: Array, outcome: Array) -> _Cells:
        cells, reward, cell = situation.state, self.reward(arm, outcome), (self.level(situation), arm)
        return _Cells(cells.pulls.at[cell].add(1), cells.total.at[cell].add(reward), cells.squares + reward**2)

    def level(self, situation: bb.Situation) -> Array:
        return situation.context[0].astype(int)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextualEpsilonGreedy(_Tabular):
    """The arm with the best average in this context, or with chance `epsilon` one of the others.

    As in the authors' notebook, an untried arm counts as paying nothing, and the first of tied arms is the best.
    """

    epsilon: float = 0.05

    def probabilities(self, situation: bb.Situation, key: PRNGKeyArray) -> PerArm:
        cells, level, available = situation.state, self.level(situation), situation.available
        average = cells.total[level] / (cells.pulls[level] + 0.1)
        best = jnp.arange(available.size) == jnp.argmax(jnp.where(available, average, -jnp.inf))
        chances = jnp.where(best, 1 - self.epsilon, self.epsilon * available / jnp.maximum(available.sum() - 1, 1))
        return chances / chances.sum()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextualThompson(_Tabular):
    """Thompson sampling with an independent normal for each arm in each context, after two pulls of each.

    The notebook's version counts a success only when the revenue is exactly 1, so it cannot learn prices.
    """

    def scores(self, situation: bb.Situation, key: PRNGKeyArray) -> PerArm:
        cells, level = situation.state, self.level(situation)
        pulls = jnp.maximum(cells.pulls, 1)
        noise = jnp.maximum(cells.squares - jnp.sum(cells.total**2 / pulls), 0) / jnp.maximum(jnp.sum(pulls - 1), 1)
        spread = jnp.sqrt(noise / pulls[level]) * jax.random.normal(key, situation.available.shape)
        return jnp.where(cells.pulls[level] < 2, jnp.inf, cells.total[level] / pulls[level] + spread)


class _Ridge(NamedTuple):
    weights: Float[Array, " features"]
    inverse: Float[Array, "features features"]  # of I + Σ φ φᵀ


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Linear(_Baseline):
    """Ridge regression of the reward on φ(x, a), with a unit penalty.

    `features="hybrid"` is the paper's φ = [x; e_a]. `"index"` is the notebook's φ = [1, x, a], which takes the
    arm's position for a number and so always favours the first or the last arm.
    """

    features: Literal["hybrid", "index"] = "hybrid"

    def design(self, context: Array, arms: int) -> Float[Array, "arms features"]:
        own = jnp.eye(arms) if self.features == "hybrid" else jnp.stack([jnp.ones(arms), jnp.arange(arms)], -1)
        return jnp.concatenate([jnp.broadcast_to(context, (arms, context.shape[-1])), own], -1)

    def start(self, plan: Array, belief: bb.Belief) -> _Ridge:
        size = self.design(plan, belief.n_arms).shape[1]
        return _Ridge(jnp.zeros(size), jnp.eye(size))

    def observe(self, situation: bb.Situation, arm: Array, outcome: Array) -> _Ridge:
        (weights, inverse), row = situation.state, self.design(situation.context, situation.belief.n_arms)[arm]
        spread = inverse @ row
        gain = spread / (1 + row @ spread)
        return _Ridge(weights + gain * (self.reward(arm, outcome) - row @ weights), inverse - jnp.outer(gain, spread))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinUCB(_Linear):
    """The estimate plus `alpha` √(φᵀ A⁻¹ φ)."""

    alpha: float = 1.0
    randomised = False

    def scores(self, situation: bb.Situation, key: PRNGKeyArray) -> PerArm:
        (weights, inverse), design = situation.state, self.design(situation.context, situation.belief.n_arms)
        return design @ weights + self.alpha * jnp.sqrt(jnp.sum(design @ inverse * design, -1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinTS(_Linear):
    """The best arm under weights drawn from N(estimate, `scale`² A⁻¹)."""

    scale: float = 1.0

    def scores(self, situation: bb.Situation, key: PRNGKeyArray) -> PerArm:
        (weights, inverse), design = situation.state, self.design(situation.context, situation.belief.n_arms)
        return design @ (weights + self.scale * jnp.linalg.cholesky(inverse) @ jax.random.normal(key, weights.shape))


class _Trees(NamedTuple):
    """A full binary tree for each arm, in heap order. A node that does not split sends every row to its left."""

    column: Int[Array, "arms nodes"]
    threshold: Float[Array, "arms nodes"]
    pulls: Float[Array, "arms leaves"]
    total: Float[Array, "arms leaves"]
    fitted: Int[Array, ""]  # the rows seen when the splits were chosen


class _Forest(NamedTuple):
    trees: _Trees
    rows: Float[Array, "capacity columns"]  # the context, then the arm and the reward
    seen: Int[Array, ""]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeUCB(_Baseline):
    """A regression tree for each arm, and the leaf's mean plus `alpha` √(log t / rows in the leaf).

    An arm with fewer than `least_split` rows is played first. The notebook regrows a tree after every row.
    Here leaves learn from every row, and the splits are chosen again, among `bins` even cuts of each column,
    whenever the rows have grown by a tenth. Set `capacity` to the number of rounds, or older rows are dropped.
    """

    capacity: int
    depth: int = 5
    least_split: int = 10
    alpha: float = 1.0
    bins: int = 32
    randomised = False

    def start(self, plan: Array, belief: bb.Belief) -> _Forest:
        shape, zero = (belief.n_arms, 2**self.depth), jnp.zeros((), int)
        trees = _Trees(jnp.zeros(shape, int), jnp.full(shape, jnp.inf), jnp.zeros(shape), jnp.zeros(shape), zero)
        return _Forest(trees, jnp.zeros((self.capacity, plan.size + 2)), zero)

    def scores(self, situation: bb.Situation, key: PRNGKeyArray) -> PerArm:
        trees, _, seen = situation.state
        arms = jnp.arange(situation.belief.n_arms)
        leaf = (arms, self._leaf(trees, arms, situation.context))
        pulls = jnp.maximum(trees.pulls[leaf], 1)
        bound = trees.total[leaf] / pulls + self.alpha * jnp.sqrt(jnp.log(seen + 2) / pulls)
        return jnp.where(trees.pulls.sum(-1) < self.least_split, jnp.inf, bound)

    def observe(self, situation: bb.Situation, arm: Array, outcome: Array) -> _Forest:
        (trees, rows, seen), reward = situation.state, self.reward(arm, outcome)
        rows = rows.at[seen % self.capacity].set(jnp.append(situation.context, jnp.stack([arm, reward])))
        leaf = (arm, self._leaf(trees, arm, situation.context))
        trees = trees._replace(pulls=trees.pulls.at[leaf].add(1), total=trees.total.at[leaf].add(reward))
        # Under vmap a cond would regrow the trees every round, where a loop runs only when they are due.
        # The rows gain a zero that depends on the loop's state, or XLA would lift the work out of the loop.
        trees = jax.lax.while_loop(
            lambda trees: seen + 1 >= 1.1 * trees.fitted + self.least_split,
            lambda trees: self._grow(trees, rows + (trees.fitted < 0), seen + 1),
            trees,
        )
        return _Forest(trees, rows, seen + 1)

    def _leaf(self, trees: _Trees, arm: Array, context: Array) -> Array:
        node = jnp.ones_like(arm)
        for _ in range(self.depth):
            node = 2 * node + (context[trees.column[arm, node]] > trees.threshold[arm, node])
        return node - 2**self.depth

    def _grow(self, trees: _Trees, rows: Array, seen: Array) -> _Trees:
        """Grow all trees a level at a time, each node taking the cut that most lowers its squared error."""
        context, arm, reward = rows[:, :-2], rows[:, -2].astype(int), rows[:, -1]
        (arms, _), width, row = trees.column.shape, context.shape[1], jnp.arange(self.capacity)
        weighted = jnp.stack([row < seen, reward], -1)
        low = context.min(0)
        step = jnp.maximum(context.max(0) - low, 1e-12) / self.bins
        binned = jnp.minimum(((context - low) / step).astype(int), self.bins - 1)
        node, column, threshold = jnp.zeros_like(arm), trees.column, trees.threshold
        for level in range(self.depth):
            cell = (arm[:, None], node[:, None], jnp.arange(width), binned)
            left = jnp.zeros((arms, 2**level, width, self.bins, 2)).at[cell].add(weighted[:, None]).cumsum(-2)
            right = left[..., -1:, :] - left
            fit = sum(side[..., 1] ** 2 / jnp.maximum(side[..., 0], 1) for side in (left, right))
            allowed = (left[..., 0] > 0) & (right[..., 0] > 0) & (left[..., -1:, 0] >= self.least_split)
            best, cut = jnp.divmod(jnp.where(allowed, fit, -1).reshape(arms, 2**level, -1).argmax(-1), self.bins)
            at = jnp.where(allowed.any((-2, -1)), low[best] + (cut + 1) * step[best], jnp.inf)
            nodes = slice(2**level, 2 ** (level + 1))
            column, threshold = column.at[:, nodes].set(best), threshold.at[:, nodes].set(at)
            node = 2 * node + (context[row, best[arm, node]] > at[arm, node])
        leaves = jnp.zeros((*trees.pulls.shape, 2)).at[arm, node].add(weighted)
        return _Trees(column, threshold, leaves[..., 0], leaves[..., 1], seen)
