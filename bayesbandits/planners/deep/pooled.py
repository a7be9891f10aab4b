"""The paper's form: one value for all arms' Beta counts and the context (Duijndam et al., section 2.2).

V(s, c) = fusion(head(mean over arms of embed(successes, failures)), context stream(c)), and the arm with the best
backup through V is played. As in the authors' notebook, the embedding is linear and the context does not change.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.beliefs.pending import Anticipated
from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.planners.backup import BetaArm, backup
from bayesbandits.planners.deep.form import Outlook, ValueForm
from bayesbandits.planners.deep.network import Architecture, BaseStream, Correction, Networks, pooled

Counts = Float[Array, "arms 2"]

# Pre-training draws a state's counts from below the first bound, or with this chance from between the two.
_LOW, _HIGH, _CHANCE_HIGH = 50, 101, 0.3


@dataclasses.dataclass(frozen=True)
class PooledForm(ValueForm):
    """It takes the counts from a Beta belief, and on any other belief counts each arm's outcomes itself."""

    discount: float
    arms: int
    width: int

    # A value is at most 1 / (1 - discount), which is 50 in the paper.
    tolerance = 25.0
    final_rate = 1.0
    extra_columns = 3

    def check(self, belief: Belief, width: int) -> None:
        reward, outcome = belief.predict(jnp.zeros(width))
        chance = np.asarray(outcome.mean)
        if not (np.allclose(outcome.sd**2, chance * (1 - chance), atol=0.02) and np.allclose(reward.mean, chance)):
            raise ValueError(
                "DeepValueIteration(form='pooled') counts successes, so it needs a model whose reward is an outcome "
                "of 0 or 1; the default form='per_arm' plans on this one"
            )

    def initial(self, seed: int) -> np.ndarray:
        return np.concatenate([self._base.initial(seed), self._correction.initial(seed)])

    def offline_residuals(self, weights: Weights, key: PRNGKeyArray, batch: int) -> Array:
        """With a context of zero. Both streams train in this phase."""
        networks = self.modules(weights[: self._base.size], weights[self._base.size :], self.width)
        available, context = jnp.ones(self.arms, bool), jnp.zeros(self.width)

        def residual(key: PRNGKeyArray) -> Array:
            which, draw = jax.random.split(key)
            high = jax.random.bernoulli(which, _CHANCE_HIGH)
            counts = jax.random.randint(draw, (self.arms, 2), jnp.where(high, _LOW, 1), jnp.where(high, _HIGH, _LOW))
            target = jnp.max(self._backups(networks, counts.astype(float), available, context))
            return networks.fused(_base_value(networks, counts, available), context) - jax.lax.stop_gradient(target)

        return jax.vmap(residual)(jax.random.split(key, batch))

    def split(self, trained: np.ndarray, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        return trained[: self._base.size], trained[self._base.size :]

    def modules(self, base: Weights, correction: Weights, width: int) -> Networks:
        return Networks(self._base.build(base), self._correction.build(correction))

    def action_values(self, outlook: Outlook) -> PerArm:
        return self._backups(outlook.networks, _counts(outlook), outlook.situation.available, _context(outlook))

    def transition(self, outlook: Outlook, arm: Array, outcome: Array, key: PRNGKeyArray) -> Float[Array, " columns"]:
        """The base stream is frozen, so its values before and after the outcome stand for the two states."""
        before = _counts(outlook)
        states = jnp.stack([before, self.count(before, arm, outcome)])
        values = _base_value(outlook.networks, states, outlook.situation.available)
        return jnp.concatenate([_context(outlook), values[:, 0], outcome[None]])

    def online_residuals(self, outlook: Outlook, rows: Float[Array, "batch columns"], key: PRNGKeyArray) -> Array:
        """V(s, c) - (r + γ V(s', c))."""
        before, after = outlook.networks.fused(rows[:, -3:-1, None], rows[:, None, :-3]).T
        return before - jax.lax.stop_gradient(rows[:, -1] + self.discount * after)

    def tally(self, belief: Belief) -> Counts:
        return jnp.ones((belief.n_arms, 2))

    def count(self, tally: Counts, arm: Array, outcome: Array) -> Counts:
        return tally + (jnp.arange(len(tally)) == arm)[:, None] * jnp.stack([outcome, 1 - outcome])

    def _backups(self, networks: Networks, counts: Counts, available: Array, context: Array) -> PerArm:
        embeddings, arms = networks.base.embed(counts), BetaArm(*counts.T)

        def value(following: BetaArm) -> Float[Array, "arms outcomes"]:
            # A pull changes one arm's embedding, and so moves their mean by a known step.
            change = networks.base.embed(jnp.stack(following, -1)) - embeddings[:, None]
            summary = pooled(embeddings, available) + change / jnp.sum(available, dtype=change.dtype)
            return networks.fused(networks.base.head(summary), context)

        return backup(arms.mean, arms.successors(), value, self.discount)

    @property
    def _base(self) -> Architecture[BaseStream]:
        return Architecture(BaseStream, (2, self.embedding), (self.embedding, self.hidden, 1), jax.nn.relu)

    @property
    def _correction(self) -> Architecture[Correction]:
        context, fusion = (self.width, self.embedding, self.hidden, 1), (2, self.fusion, self.fusion, 1)
        return Architecture(Correction, context, fusion, jax.nn.relu)


def _base_value(networks: Networks, counts: Float[Array, "*batch arms 2"], available: Array) -> Array:
    return networks.base.head(pooled(networks.base.embed(counts), available)[..., 0, :])


def _counts(outlook: Outlook) -> Counts:
    counts = outlook.situation.belief.beta_counts()
    if counts is not None:
        return jnp.stack(counts, -1)
    # The tally stands in for the belief, so it takes pending decisions at their means, as a belief's counts do.
    belief, tally = outlook.situation.belief, outlook.tally
    return tally * (1 + belief.pulls / tally.sum(-1))[:, None] if isinstance(belief, Anticipated) else tally


def _context(outlook: Outlook) -> Float[Array, " width"]:
    """The round's context, or the mean of the arms' contexts."""
    _, context, available, *_ = outlook.situation
    return context if context.ndim == 1 else pooled(context, available)[0]
