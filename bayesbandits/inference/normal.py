"""What the methods with a normal belief share: their evidence is a quadratic."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from bayesbandits.beliefs.gaussian import Block, Params, Precision, Quadratic, Scalar
from bayesbandits.beliefs.normal import NormalBelief
from bayesbandits.beliefs.structure import Hyper
from bayesbandits.data.records import Rows
from bayesbandits.inference.evidence import Summing
from bayesbandits.inference.likelihood import expansion
from bayesbandits.numerics import compiled_method


class NormalInference[B: NormalBelief](Summing[B, Quadratic]):
    """A method whose evidence is the log likelihood, to second order."""

    def healthy(self, belief: B) -> Bool[Array, ""]:
        # A failure in a root reaches the mean in the same step, so the roots need no pass of their own.
        return jnp.isfinite(belief.gaussian.shared.sum() + belief.gaussian.blocks.offset.sum() + belief.hyper.sum())

    @compiled_method
    def summarise(self, belief: B, rows: Rows) -> Quadratic:
        return expansion(belief.structure, belief.arms, rows)(belief.hyper, belief.gaussian.mean)

    @compiled_method
    def evidence(self, belief: B) -> Quadratic:
        # At the prior, the difference would be rounding error.
        learned = self._log_posterior(belief).plus(self.log_prior(belief), -1) * (belief.seen > 0)
        return Quadratic(learned.centre, learned.value, learned.gradient, learned.precision, belief.seen)

    @compiled_method
    def without_arms(self, belief: B, evidence: Quadratic, which: Bool[np.ndarray, " arms"]) -> Quadratic:
        prior, mask = self.log_prior(belief), jnp.asarray(which)
        return prior.plus(evidence).maximised_over(mask).plus(prior.maximised_over(mask), -1)

    def carried_to(self, belief: B, evidence: Quadratic, prior: B) -> Quadratic:
        place = {name: index for index, name in enumerate(prior.structure.shared_names)}
        if prior.structure.own != belief.structure.own or not place.keys() >= set(belief.structure.shared_names):
            raise ValueError(
                "the model's parameters change in kind with its arms; build a new agent and replay the log"
            )
        at, arms = np.array([place[name] for name in belief.structure.shared_names], int), slice(belief.n_arms)

        def inside(new: Params, old: Params) -> Params:
            return Params(jnp.asarray(new.shared).at[at].set(old.shared), new.own.at[arms].set(old.own))

        zero = Quadratic.zero(prior.gaussian.mean)
        precision = Precision(
            zero.precision.shared.at[np.ix_(at, at)].set(evidence.precision.shared),
            zero.precision.border.at[arms, :, at].set(evidence.precision.border),
            zero.precision.own.at[arms].set(evidence.precision.own),
        )
        centre, gradient = inside(zero.centre, evidence.centre), inside(zero.gradient, evidence.gradient)
        return Quadratic(centre, evidence.value, gradient, precision, evidence.weight)

    def reuses_positions(self, prior: B, wider: B) -> bool:
        layout = operator.attrgetter("structure.shared_names", "structure.own", "structure.hypers")
        if layout(wider) != layout(prior):
            return False
        first = prior.gaussian._replace(blocks=Block._make(part[0] for part in prior.gaussian.blocks))
        return jax.tree.all(jax.tree.map(functools.partial(np.allclose, rtol=1e-2), wider.gaussian, first))

    def sample(self, belief: B, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        return belief.hyper, *belief.gaussian.sample(key)

    def log_prior(self, belief: B) -> Quadratic:
        """The log prior, expanded around the mean of the belief."""
        return Quadratic.of(functools.partial(belief.structure.log_prior, belief.hyper), belief.gaussian.mean)

    def _log_posterior(self, belief: B) -> Quadratic:
        return belief.gaussian.log_density()
