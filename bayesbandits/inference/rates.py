"""Exact inference for independent rates."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.beta import BetaBelief
from bayesbandits.beliefs.gamma import GammaBelief
from bayesbandits.beliefs.gaussian import Params, Scalar
from bayesbandits.beliefs.rates import RateBelief
from bayesbandits.beliefs.structure import Hyper, RatePrior
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.evidence import Summing
from bayesbandits.inference.protocol import Density
from bayesbandits.numerics import compiled_method, pytree


@pytree
class Counts:
    """Each arm's weighted successes and failures, or its events and exposure."""

    table: Float[Array, "arms 2"]

    @property
    def weight(self) -> Scalar:
        """Above zero if anything was counted."""
        return self.table.sum()

    def __add__(self, other: Counts) -> Counts:
        with jax.enable_x64(True):
            return Counts(self.table + other.table)

    def __mul__(self, factor: Array | float) -> Counts:
        with jax.enable_x64(True):
            return Counts(self.table * factor)


class Counting[B: RateBelief](Summing[B, Counts]):
    """Adds up each arm's tallies."""

    exact = True

    def update(self, belief: B, row: Rows) -> B:
        return belief.counted(row.arm, _tally(belief, row))

    @compiled_method
    def summarise(self, belief: B, rows: Rows) -> Counts:
        return Counts(jax.ops.segment_sum(jax.vmap(_tally, (None, 0))(belief, rows), rows.arm, belief.n_arms))

    def evidence(self, belief: B) -> Counts:
        return Counts(belief.counts)

    def refit(self, belief: B, rows: Rows | None, folded: Counts) -> B:  # type: ignore[override]
        total = folded if rows is None else folded + self.summarise(belief, rows)
        return belief.replace(counts=jnp.array(total.table))

    def without_arms(self, belief: B, evidence: Counts, which: Bool[np.ndarray, " arms"]) -> Counts:
        return Counts(jnp.where(which[:, None], 0, evidence.table))

    def carried_to(self, belief: B, evidence: Counts, prior: B) -> Counts:
        return Counts(jnp.pad(evidence.table, [(0, prior.n_arms - belief.n_arms), (0, 0)]))

    def reuses_positions(self, prior: B, wider: B) -> bool:
        return bool((wider.prior == prior.prior[0]).all())

    def sample(self, belief: B, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        return jnp.zeros(0), Params(jnp.zeros(0), belief.unconstrained_draw(key)[:, None]), jnp.zeros(())


class BetaBernoulli(Counting[BetaBelief]):
    """Counts each arm's successes and failures."""

    name = "Beta-Bernoulli"

    def prior(self, density: Density, arms: ArmTable) -> BetaBelief:
        shapes, _, single_trials = cast(RatePrior, density.structure.conjugate)
        return BetaBelief(arms, self, density.structure, jnp.asarray(shapes), jnp.zeros(shapes.shape), single_trials)


class GammaPoisson(Counting[GammaBelief]):
    """Counts each arm's events and its exposure."""

    name = "Gamma-Poisson"
    failure = "in some row the exposure is negative, not finite, or zero though there were events; correct or drop it"

    def prior(self, density: Density, arms: ArmTable) -> GammaBelief:
        shapes = cast(RatePrior, density.structure.conjugate).shapes
        return GammaBelief(arms, self, density.structure, jnp.asarray(shapes), jnp.zeros(shapes.shape))


def _tally(belief: RateBelief, row: Rows) -> Float[Array, " 2"]:
    """What a row adds to its arm's parameters."""
    row, play = belief.structure.weighted_play(belief.arms, row)
    trials = belief.trials(play)
    is_possible = (trials > 0) | ((trials == 0) & (row.outcome == 0))
    return jnp.where(
        row.weight == 0, 0, row.weight * jnp.where(is_possible, belief.tally(row.outcome, trials), jnp.nan)
    )
