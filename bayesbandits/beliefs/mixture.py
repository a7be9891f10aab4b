"""A mixture of normal beliefs, each for one value of the spreads and the noise."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayesbandits.beliefs.approximate import ApproximateBelief
from bayesbandits.beliefs.protocol import Context, Moments, PerArm, Scores
from bayesbandits.beliefs.structure import HyperEvidence, Parametric
from bayesbandits.numerics import pytree


@pytree
class MixtureBelief(Parametric):
    """The components sit at quadrature nodes of the hyperparameters' posterior, as in INLA."""

    stacked: ApproximateBelief  # the components on a leading axis, without their arms
    node_weights: Float[Array, " components"]
    gained: Float[Array, " components"]  # each one's log density of the rows since the nodes were placed
    retired: HyperEvidence  # from arms whose positions have been reused

    @property
    def weights(self) -> Float[Array, " components"]:
        """The components' probabilities."""
        return jax.nn.softmax(self._log_weights)

    @property
    def leading(self) -> ApproximateBelief:
        """The most probable component."""
        return self.component(jnp.argmax(self.weights) if len(self.gained) > 1 else 0)

    def rows_seen(self, context: Context) -> Float[Array, ""]:
        return self.stacked.seen[0]

    @property
    def values_per_arm(self) -> int:
        return self.gained.shape[-1] * (self.stacked.gaussian.shared.shape[-1] + self.structure.own)

    @property
    def values_per_draw(self) -> int:
        return self.gained.shape[-1] * self.stacked.replace(arms=self.arms).values_per_draw

    def component(self, index: Int[Array, ""] | int) -> ApproximateBelief:
        """One of the components."""
        return jax.tree.map(lambda part: jnp.asarray(part)[index], self.stacked).replace(arms=self.arms)

    def drawn(self, key: PRNGKeyArray) -> Int[Array, ""]:
        """The position of a component, drawn by its weight."""
        return jax.random.categorical(key, self._log_weights) if len(self.gained) > 1 else jnp.zeros((), int)

    def with_components(self, stacked: ApproximateBelief, log_density: Float[Array, " components"]) -> Self:
        """The belief after a row, from the components after it and its log density under each before."""
        gained = self.gained + log_density
        return self.replace(stacked=stacked.replace(arms=None), gained=gained - gained.max())

    def has_drifted(self, drifted: Callable[[ApproximateBelief], Bool[Array, ""]]) -> Bool[Array, ""]:
        """Whether that is true of most components, or the hyperparameters have moved about an sd."""
        weights = jax.nn.softmax(jnp.log(self.node_weights) + self.gained)
        return (weights @ self.each(drifted) > 0.5) | (jnp.sum(weights**2 / self.node_weights) > 2.5)

    def each[T](self, function: Callable[[ApproximateBelief], T]) -> T:
        """`function` of every component, stacked."""
        return jax.vmap(lambda component: function(component.replace(arms=self.arms)))(self.stacked)

    def moments(self, context: Context) -> Moments:
        return self._mixed(self.each(lambda component: component.moments(context)))

    @jax.jit
    def predict(self, context: Context) -> tuple[Moments, Moments]:
        reward, outcome = jax.lax.map(lambda each: each.replace(arms=self.arms).predict(context), self.stacked)
        return self._mixed(reward), self._mixed(outcome)

    def draw(self, key: PRNGKeyArray, context: Context, scale: float = 1.0) -> PerArm:
        first, second = jax.random.split(key)
        # Every component draws, so that the rows of a batch need no copies of their components.
        return self.each(lambda component: component.draw(second, context, scale))[self.drawn(first)]

    def estimated_chances(
        self, key: PRNGKeyArray, context: Context, available: Bool[Array, " arms"], scale: float, count: int
    ) -> PerArm:
        size = len(self.gained)
        share = min(count, 2 * count // size)  # Twice an even share, since their weights differ.

        def of(pair: tuple[ApproximateBelief, PRNGKeyArray]) -> PerArm:
            return pair[0].replace(arms=self.arms).estimated_chances(pair[1], context, available, scale, share)

        return self.weights @ jax.lax.map(of, (self.stacked, jax.random.split(key, size)))

    def scores(self, context: Context) -> Scores:
        weights, found = self.weights, self.each(lambda component: component.scores(context))
        mean = jnp.sum(weights[:, None] * found.mean, 0)

        def side_by_side(*loadings: Array) -> Array:
            weighted = jnp.sqrt(weights)[:, None, None] * jnp.concatenate(loadings, -1)
            return weighted.swapaxes(0, 1).reshape(self.n_arms, -1)

        shared, own = side_by_side(found.shared, (found.mean - mean)[..., None]), side_by_side(found.own)
        return Scores(mean, shared, own, jnp.exp(jnp.sum(weights[:, None] * jnp.log(found.noise), 0)))

    def rewards(self, context: Context, scores: PerArm) -> PerArm:
        return self.leading.rewards(context, scores)

    def best_rewards(self, context: Context, scores: PerArm, reach: PerArm) -> PerArm:
        return self.leading.best_rewards(context, scores, reach)

    def log_likelihood(self, context: Context, scores: PerArm, outcome: Array | float) -> PerArm:
        return self.leading.log_likelihood(context, scores, outcome)

    def successors(self, context: Context, arm: Array, pulls: float = 1.0) -> tuple[Self, Float[Array, " nodes"]]:
        following, chances = self.each(lambda component: component.successors(context, arm, pulls))
        return jax.vmap(lambda each: self.replace(stacked=each), 1)(following.replace(arms=None)), chances[0]

    @property
    def _log_weights(self) -> Float[Array, " components"]:
        # Among many hyperparameters, one node would soon have all the weight, though most of its values were wrong.
        return jnp.log(self.node_weights) + (0 if self.structure.has_many_hypers else self.gained)

    def _mixed(self, found: Moments) -> Moments:
        weights = self.weights[:, None]
        mean = jnp.sum(weights * found.mean, 0)
        return Moments(mean, jnp.sqrt(jnp.sum(weights * (found.sd**2 + (found.mean - mean) ** 2), 0)))
