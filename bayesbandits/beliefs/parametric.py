"""Beliefs about a NumPyro model's parameters, whose rows can be summed up as evidence."""

import abc
from typing import Any, Self

import jax
from jaxtyping import Array, Bool, PRNGKeyArray

from bayesbandits.beliefs.arrow import Params, Scalar
from bayesbandits.beliefs.protocol import Belief, Rows
from bayesbandits.beliefs.structure import Hyper, Structure
from bayesbandits.numerics import pytree, static

# What rows say about the parameters: a pytree that adds with `+`, scales with `*`, and has a total `weight`.
Evidence = Any


@pytree
class Parametric(Belief):
    """The prior of a `Structure`, times some evidence."""

    structure: Structure = static()

    @abc.abstractmethod
    def summarise(self, rows: Rows) -> Evidence:
        """The rows' sufficient statistics, or else their log likelihood's expansion around this belief's mode."""

    @abc.abstractmethod
    def evidence(self) -> Evidence:
        """All that this belief has learned."""

    @abc.abstractmethod
    def refit(self, rows: Rows | None, folded: Evidence) -> Self:
        """The posterior from the prior, some evidence and some rows. This belief is only where the search starts."""

    @abc.abstractmethod
    def without_arms(self, evidence: Evidence, which: Bool[Array, " arms"]) -> Evidence:
        """What the evidence says once these arms' own parameters are integrated out."""

    @abc.abstractmethod
    def carried_to(self, evidence: Evidence, prior: Self) -> Evidence:
        """The same evidence on the arms of `prior`."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        """A draw of the parameters, and its log density up to a constant where the belief is approximate."""

    @abc.abstractmethod
    def treats_arms_like(self, other: Self) -> bool:
        """Whether every arm here has the same prior as the first arm of the other prior, and the rest agrees too."""

    def prepared_for(self, rows: Rows) -> Self:
        """This belief, ready to summarise rows that it is about to learn."""
        return self

    @jax.jit
    def absorb(self, evidence: Evidence) -> Self:
        """The belief after more evidence. It is exact for a conjugate belief, and one Newton step for Laplace."""
        return self.refit(None, self.evidence() + evidence)

    @jax.jit
    def learn(self, rows: Rows) -> Self:
        return self.prepared_for(rows).refit(rows, self.evidence())

    @jax.jit
    def forget(self, factor: Array | float) -> Self:
        return self.refit(None, self.evidence() * factor)

    @jax.jit
    def reset_arms(self, which: Bool[Array, " arms"]) -> Self:
        return self.refit(None, self.without_arms(self.evidence(), which))

    def moved_to(self, prior: Self) -> Self:
        return prior.refit(None, self.carried_to(self.evidence(), prior))
