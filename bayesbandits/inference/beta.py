"""Exact inference for independent success rates."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.beta import BetaBelief
from bayesbandits.beliefs.gaussian import Params, Scalar
from bayesbandits.beliefs.structure import BetaPrior, Hyper
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.evidence import Summing
from bayesbandits.inference.protocol import Density
from bayesbandits.numerics import compiled_method, pytree


@pytree
class Counts:
    """Each arm's weighted successes and failures."""

    table: Float[Array, "arms 2"]

    @property
    def weight(self) -> Scalar:
        """The weighted number of trials."""
        return self.table.sum()

    def __add__(self, other: Counts) -> Counts:
        with jax.enable_x64(True):
            return Counts(self.table + other.table)

    def __mul__(self, factor: Array | float) -> Counts:
        with jax.enable_x64(True):
            return Counts(self.table * factor)


class BetaBernoulli(Summing[BetaBelief, Counts]):
    """Counts each arm's successes and failures."""

    exact = True

    def prior(self, density: Density, arms: ArmTable) -> BetaBelief:
        shapes, single_trials = cast(BetaPrior, density.structure.conjugate)
        return BetaBelief(arms, self, density.structure, jnp.asarray(shapes), jnp.zeros(shapes.shape), single_trials)

    def update(self, belief: BetaBelief, row: Rows) -> BetaBelief:
        return belief.counted(row.arm, _tally(belief, row))

    @compiled_method
    def summarise(self, belief: BetaBelief, rows: Rows) -> Counts:
        return Counts(jax.ops.segment_sum(jax.vmap(_tally, (None, 0))(belief, rows), rows.arm, belief.n_arms))

    def evidence(self, belief: BetaBelief) -> Counts:
        return Counts(belief.counts)

    def refit(self, belief: BetaBelief, rows: Rows | None, folded: Counts) -> BetaBelief:  # type: ignore[override]
        total = folded if rows is None else folded + self.summarise(belief, rows)
        return belief.replace(counts=jnp.array(total.table))

    def without_arms(self, belief: BetaBelief, evidence: Counts, which: Bool[np.ndarray, " arms"]) -> Counts:
        return Counts(jnp.where(which[:, None], 0, evidence.table))

    def carried_to(self, belief: BetaBelief, evidence: Counts, prior: BetaBelief) -> Counts:
        return Counts(jnp.pad(evidence.table, [(0, prior.n_arms - belief.n_arms), (0, 0)]))

    def reuses_positions(self, prior: BetaBelief, wider: BetaBelief) -> bool:
        return bool((wider.prior == prior.prior[0]).all())

    def sample(self, belief: BetaBelief, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        log_gammas = jax.random.loggamma(key, jnp.stack(belief.shapes))
        return jnp.zeros(0), Params(jnp.zeros(0), (log_gammas[0] - log_gammas[1])[:, None]), jnp.zeros(())


def _tally(belief: BetaBelief, row: Rows) -> Float[Array, " 2"]:
    """A row's weighted successes and failures."""
    row, play = belief.structure.weighted_play(belief.arms, row)
    return jnp.where(row.weight == 0, 0, row.weight * jnp.stack([row.outcome, belief.trials(play) - row.outcome]))
