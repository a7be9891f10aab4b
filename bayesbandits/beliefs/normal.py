"""What planners ask of a normal belief about the parameters, exact or approximate."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from bayesbandits.beliefs import spread_bounds
from bayesbandits.beliefs.best import share_of_best
from bayesbandits.beliefs.gaussian import Block, Gaussian, Scalar
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Scores, standard_normal
from bayesbandits.beliefs.structure import Design, Form, Hyper, Indices, Parametric, Play, outcome_moments, over_arms
from bayesbandits.linalg import root_and_inverse, times, transposed_times
from bayesbandits.numerics import normal_quadrature, pytree

Rule = tuple[np.ndarray, np.ndarray]  # nodes, shaped (nodes, dimensions), and their weights
_SUCCESSORS = 8
_NUMBERS_AT_ONCE = 2**16
# A peak of the reward is sought on a grid with this many points on each side, and again around the best of them.
_SIDE, _NARROWINGS = 16, 3


class Marginal(NamedTuple):
    """One play's indices: mean + shared @ e + own @ e_arm, for standard normal e and e_arm."""

    design: Design
    through: Float[Array, "indices shared"]  # their slope in the shared parameters, also via the arm's own
    mean: Indices
    shared: Float[Array, "indices shared"]
    own: Float[Array, "indices own"]

    @property
    def covariance(self) -> Float[Array, "indices indices"]:
        """The indices' covariance."""
        return _gram(self.shared) + _gram(self.own)


@pytree
class NormalBelief(Parametric):
    """A normal over the unconstrained parameters, which makes each play's indices normal too.

    With one index behind the reward, that index is the score. With more, the reward itself is.
    """

    gaussian: Gaussian
    hyper: Hyper
    seen: Scalar  # the total weight of the rows learned

    def moments(self, context: Context) -> Moments:
        return self._per_arm(context, lambda play, marginal: self._reward_moments(play, marginal, fine=False))

    def draw(self, key: PRNGKeyArray, context: Context, scale: Array | float = 1.0) -> PerArm:
        count, shared = max(self.structure.reward_indices, 1), self.gaussian.shared.size
        noise = scale * standard_normal(key, shared + self.n_arms * count)
        move = times(self.gaussian.root, noise[:shared])

        def one(play: Play, marginal: Marginal, noise: Array) -> Scalar:
            own = times(root_and_inverse(_gram(marginal.own[:count]))[0], noise)
            return self._reward_near(play, marginal)(times(marginal.through[:count], move) + own)

        return self._per_arm(context, one, noise[shared:].reshape(-1, count))

    def scores(self, context: Context) -> Scores:
        return self._per_arm(context, self._score)

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self.rewards_at_index(self.hyper, context, scores) if self.exact_scores else scores

    def best_rewards(self, context: Context, scores: PerArm, reach: PerArm) -> PerArm:
        if self.structure.monotone or not self.exact_scores:
            return super().best_rewards(context, scores, reach)

        def narrowed(search: tuple[PerArm, PerArm], _: None) -> tuple[tuple[PerArm, PerArm], PerArm]:
            centre, half = search
            grid = jnp.clip(centre + np.linspace(-1, 1, 2 * _SIDE + 1)[:, None] * half, scores - reach, scores + reach)
            rewards = jax.vmap(self.rewards, (None, 0))(context, grid)
            best = jnp.nanargmax(rewards, 0)
            return (jnp.take_along_axis(grid, best[None], 0)[0], half / _SIDE), jnp.nanmax(rewards, 0)

        return jax.lax.scan(narrowed, (scores, reach), length=_NARROWINGS)[1][-1]

    def ranking(self, context: Context) -> Scores | None:
        if self.structure.ranked_by_index:
            return self.scores(context)
        if not self.exact_scores or self.structure.reward_form > Form.AFFINE:
            return None
        mean, shared, own, noise = self.scores(context)
        mean, slope = jax.jvp(lambda scores: self.rewards(context, scores), (mean,), (jnp.ones_like(mean),))
        return Scores(mean, slope[:, None] * shared, slope[:, None] * own, slope**2 * noise)

    def estimated_chances(
        self, key: PRNGKeyArray, context: Context, available: Bool[Array, " arms"], scale: float, count: int
    ) -> PerArm:
        if not self.exact_scores:
            return super().estimated_chances(key, context, available, scale, count)
        scores, by_index = self._per_arm(context, self._score), self.structure.ranked_by_index
        # In pieces, so that the draws fit a cache however many arms there are.
        pieces = min(math.ceil(count * self.n_arms / _NUMBERS_AT_ONCE), count // 2)

        def piece(key: PRNGKeyArray) -> PerArm:
            first, second = jax.random.split(key)
            moves = scores.moves(first, math.ceil(count / pieces / 2))
            drawn = scores.mean + scale * self._spread_factors(second, len(moves)) * moves
            drawn = drawn if by_index else jax.vmap(self.rewards, (None, 0))(context, drawn)
            return jax.vmap(share_of_best, (0, None))(drawn, available).mean(0)

        return jax.lax.map(piece, jax.random.split(key, pieces)).mean(0)

    def _spread_factors(self, key: PRNGKeyArray, count: int) -> Float[Array, "draws 1"] | float:
        """What each of some draws from the normal is widened by."""
        return 1.0

    def spread_bounds(self, fine: bool) -> Callable[[], tuple[Self, Self]] | None:
        structure = self.structure
        monotone = structure.ranked_by_index or structure.reward_form <= Form.EXPONENTIAL
        pays = structure.indices == 1 and structure.own > 8 and monotone
        return spread_bounds.enclosing(self, fine) if pays else None

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        context, arm = jnp.asarray(context, float), jnp.asarray(arm)
        play = Play.at(self.arms, context if context.ndim == 1 else context[arm], arm)
        marginal = self.marginal(play, self.gaussian.block(arm))
        signal, variance = self.signal(play, marginal)
        direction = [transposed_times(part, signal) for part in marginal.design[1:]]
        weight = pulls * self.structure.worth(play) / variance
        spread = jnp.sqrt(weight * (1 + weight * jnp.sum(signal * times(marginal.covariance, signal))))

        def after(node: Array) -> Gaussian:
            return self.gaussian.tilted(arm, direction[0], direction[1], spread * node, weight)

        nodes, weights = normal_quadrature(_SUCCESSORS)
        return jax.vmap(lambda node: self.replace(gaussian=after(node)))(jnp.asarray(nodes)), jnp.asarray(weights)

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self.log_likelihood_at_index(self.hyper, context, scores, outcome)

    def rows_seen(self, context: Context) -> Scalar:
        return self.seen

    @property
    def exact_scores(self) -> bool:
        return self.structure.reward_indices <= 1

    @property
    def values_per_draw(self) -> int:
        return self.gaussian.shared.shape[-1] + self.n_arms * max(self.structure.reward_indices, 1)

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        def one(play: Play, marginal: Marginal) -> tuple[Moments, Moments]:
            nodes, weights = quadrature(self.structure.indices, fine=True)
            moves = times(root_and_inverse(marginal.covariance)[0], nodes)
            noise = jax.vmap(lambda move: self.outcome_moments(play, marginal.mean + move)[1])(moves) @ weights
            signal = self._near(
                lambda indices: self.outcome_moments(play, indices)[0], marginal, self.structure.indices
            )
            mean, sd = _weighted(jax.vmap(signal)(moves), weights)
            return self._reward_moments(play, marginal, fine=True), Moments(mean, jnp.sqrt(sd**2 + noise))

        return self._per_arm(context, one)

    def marginal(self, play: Play, block: Block) -> Marginal:
        """The distribution of a play's indices, given its arm's block."""
        design = self.structure.design(self.hyper, play)
        through = design.on_shared + transposed_times(block.slope, design.on_own)
        mean = design.offset + times(design.on_own, block.offset) + times(through, self.gaussian.shared)
        if isinstance(block.root, spread_bounds.Bound):
            own = block.root.loadings(self.gaussian.common_root, design.on_own)
        else:
            own = transposed_times(block.root, design.on_own)
        return Marginal(design, through, mean, transposed_times(self.gaussian.root, through), own)

    def _per_arm[T](self, context: Context, function: Callable[..., T], *more: PyTree) -> T:
        def one(play: Play, block: Block, *entries: PyTree) -> T:
            return function(play, self.marginal(play, block), *entries)

        return over_arms(one, self.arms, context, self.gaussian.blocks, *more)

    def _near(self, function: Callable[[Indices], Scalar], marginal: Marginal, count: int) -> Callable[[Array], Scalar]:
        """A function of the indices, as one of a move in the first `count` of them from their mean."""
        return lambda move: function(marginal.mean + jnp.pad(move, (0, self.structure.indices - count)))

    def _reward_near(self, play: Play, marginal: Marginal) -> Callable[[Array], Scalar]:
        count = max(self.structure.reward_indices, 1)
        return self._near(lambda indices: self.structure.reward(self.hyper, indices, play), marginal, count)

    def _reward_moments(self, play: Play, marginal: Marginal, fine: bool) -> Moments:
        count, form = max(self.structure.reward_indices, 1), self.structure.reward_form
        reward, covariance = self._reward_near(play, marginal), marginal.covariance[:count, :count]
        if form == Form.OTHER or (form == Form.EXPONENTIAL and count > 1):
            nodes, weights = quadrature(count, fine)
            return _weighted(jax.vmap(reward)(times(root_and_inverse(covariance)[0], nodes)), weights)
        centre, slope = jax.value_and_grad(reward)(jnp.zeros(count))
        if form <= Form.AFFINE:
            return Moments(centre, jnp.sqrt(jnp.sum(slope * times(covariance, slope))))
        variance = jnp.where(centre == 0, 0, slope[0] / centre) ** 2 * covariance[0, 0]
        mean = centre * jnp.exp(variance / 2)
        return Moments(mean, jnp.abs(mean) * jnp.sqrt(jnp.expm1(variance)))

    def outcome_moments(self, play: Play, indices: Indices) -> tuple[Scalar, Scalar]:
        """The outcome's mean and variance at these indices."""
        return outcome_moments(self.structure.outcome(self.hyper, indices, play))

    def signal(self, play: Play, marginal: Marginal) -> tuple[Indices, Scalar]:
        """A pull as a noisy observation of `signal @ indices`: the signal, and the variance of its noise."""
        if self.structure.signals is None:
            signal, variance = jax.grad(functools.partial(self.outcome_moments, play), has_aux=True)(marginal.mean)
        else:
            signals = self.structure.signals(self.hyper, marginal.mean, play)
            signal, variance = self._blended(signals, play, marginal), jnp.ones(())
        # An outcome without moments is taken to halve the variance of the first index.
        known = jnp.isfinite(variance + signal.sum())
        signal = jnp.where(known, signal, np.arange(signal.size) == 0)
        return signal, jnp.maximum(jnp.where(known, variance, marginal.covariance[0, 0]), 1e-100)

    def _blended(self, signals: Float[Array, "signals indices"], play: Play, marginal: Marginal) -> Indices:
        """One signal with unit noise that tells as much about the reward as all of these; NaN if they tell nothing.

        With signals G, covariance Σ and the reward's slope s, the blend is (GΣG' + I)⁻¹ GΣs, as in a Kalman gain.
        """
        slope = jax.grad(lambda indices: self.structure.reward(self.hyper, indices, play))(marginal.mean)
        moved = times(marginal.covariance, signals)
        inverse = root_and_inverse(times(signals, moved) + jnp.eye(len(signals)))[1]
        blend = transposed_times(inverse, times(inverse, times(moved, slope)))
        return transposed_times(signals, blend / jnp.sqrt(jnp.sum(blend**2)))

    def _score(self, play: Play, marginal: Marginal) -> Scores:
        signal, variance = self.signal(play, marginal)
        variance = variance / self.structure.worth(play)
        if self.structure.indices == 1:
            noise = variance / jnp.maximum(signal[0] ** 2, 1e-12 * variance * variance.clip(max=1) + 1e-200)
            return Scores(marginal.mean[0], marginal.shared[0], marginal.own[0], noise)
        count = self.structure.reward_indices
        if count <= 1:
            mean, slope, rest = marginal.mean[0], jnp.eye(signal.size)[0], jnp.zeros(0)
        else:
            # The reward's regression on the indices. What that leaves unexplained counts as the arm's own.
            root, inverse = root_and_inverse(marginal.covariance[:count, :count])
            nodes, weights = quadrature(count, fine=False)
            rewards = jax.vmap(self._reward_near(play, marginal))(times(root, nodes))
            (mean, sd), loading = _weighted(rewards, weights), jnp.sum(nodes.T * weights * rewards, -1)
            slope = jnp.pad(transposed_times(inverse, loading), (0, signal.size - count))
            rest = jnp.sqrt(jnp.maximum(sd**2 - jnp.sum(loading**2), 0))[None]
        shared, own = transposed_times(marginal.shared, slope), jnp.append(transposed_times(marginal.own, slope), rest)
        total, moved = jnp.sum(shared**2) + jnp.sum(own**2), times(marginal.covariance, signal)
        explained = (jnp.sum(slope * moved) ** 2 + jnp.sum(rest**2) * jnp.sum(signal * moved)) / jnp.maximum(
            total, 1e-300
        )
        share = jnp.clip(explained / (jnp.sum(signal * moved) + variance), 1e-12, 1 - 1e-12)
        return Scores(mean, shared, own, jnp.maximum(total, 1e-100) * (1 / share - 1))


def _gram(loadings: Float[Array, "n columns"]) -> Float[Array, "n n"]:
    if len(loadings) == 1:  # Broadcasting would make a batch copy its largest array.
        return jnp.sum(loadings[0] ** 2)[None, None]
    return jnp.sum(loadings[:, None] * loadings, -1)


def _weighted(values: Array, weights: np.ndarray) -> Moments:
    mean = jnp.sum(weights * values)
    return Moments(mean, jnp.sqrt(jnp.sum(weights * (values - mean) ** 2)))


@functools.cache
def quadrature(dimensions: int, fine: bool) -> Rule:
    """Nodes and weights for an expectation under a standard normal: few for a round, or `fine` for a report."""
    if dimensions == 1 and not fine:
        nodes, weights = normal_quadrature(12)
        return nodes[:, None], weights
    if dimensions == 1:
        # Unlike Gauss-Hermite nodes, an even grid resolves a sigmoid that is narrow beside a vague prior.
        nodes = np.linspace(-12, 12, 241)
        return nodes[:, None], scipy.stats.norm.pdf(nodes) / scipy.stats.norm.pdf(nodes).sum()
    count = max(2048 if fine else 16, 1 << (2 * dimensions).bit_length())
    nodes = scipy.stats.norm.ppf(scipy.stats.qmc.Sobol(dimensions, seed=0).random(count))
    nodes = nodes @ np.linalg.inv(np.linalg.cholesky(nodes.T @ nodes / count)).T
    return np.vstack([nodes, -nodes]), np.full(2 * count, 0.5 / count)
