"""The default form: the value of a belief is a sum over arms, each valued against a common price.

The base stream (`one_armed`) says how far above its mean the price may be before an arm is no longer worth a pull.
The arm with the highest such price is played. The context stream and the fusion block learn online what share
of the remaining rounds can use information from this context, and the base stream plans for that share.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.beliefs.protocol import PerArm, Scores
from bayesbandits.planners.deep import one_armed
from bayesbandits.planners.deep.form import Outlook, ValueForm
from bayesbandits.planners.deep.network import Architecture, BaseStream, Correction, Networks, pooled, soft_sign
from bayesbandits.planners.gaps import TINY, Gaps, gaps_to_leader

# Before any online training, the logit of the share of rounds that can use information: nearly all.
_INITIAL_LOGIT = 3.0


@dataclasses.dataclass(frozen=True)
class PerArmForm(ValueForm):
    """Its base stream does not depend on the model, the unit or the number of arms, so one pre-training serves all."""

    discounted: bool

    tolerance = 0.2
    final_rate = 0.01

    def initial(self, seed: int) -> np.ndarray:
        return self._base.initial(seed)

    def offline_residuals(self, weights: Weights, key: PRNGKeyArray, batch: int) -> Array:
        return one_armed.bellman_residuals(self._base.build(weights), key, batch, self.discounted)

    def split(self, trained: np.ndarray, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        # Without a context all information carries over in full, and there is nothing to learn online.
        return trained, self._correction(width).initial(seed) if width else trained[:0]

    def modules(self, base: Weights, correction: Weights, width: int) -> Networks:
        return Networks(self._base.build(base), self._correction(width).build(correction) if correction.size else None)

    def action_values(self, outlook: Outlook) -> PerArm:
        """Each arm's index less the leader's, in units of reward."""
        belief, context, available, *_ = outlook.situation
        gaps = gaps_to_leader(belief, context, available)
        sd, seen = _sides(gaps)
        later = outlook.rounds.astype(jnp.float32) - 1
        if outlook.networks.correction is not None:
            later *= _with_leader(gaps, _carried_share(outlook, _pulls_seen(gaps.scores), context))
        own, leaders = sd * one_armed.bonus(outlook.networks.base, seen, 1 + later)
        # The network works in float32, whose rounding must not break a tie between equal arms.
        lead = jnp.where(jnp.abs(own - leaders) < 1e-5 * own, 0, own - leaders)
        return jnp.where(gaps.leader, 0, gaps.mean + lead)

    def transition(self, outlook: Outlook, arm: Array, outcome: Array, key: PRNGKeyArray) -> Float[Array, " columns"]:
        """Only the context. The backup averages over outcomes, and uses the belief at the time of replay."""
        _, context, available, *_ = outlook.situation
        return context if context.ndim == 1 else context[jax.random.categorical(key, jnp.log(available))]

    def online_residuals(self, outlook: Outlook, rows: Float[Array, "batch columns"], key: PRNGKeyArray) -> Array:
        """The share predicted in each context, against its backup with the batch's other contexts as the next one.

        What a pull adds to the base stream's value is, to first order, proportional to the variance that it
        removes. So in the next context it adds ρ² of that, where ρ is the correlation of the two scores.
        """
        belief, context, available, *_ = outlook.situation
        batch, contexts = len(rows), rows.astype(float)
        if context.ndim == 2:
            contexts = contexts[
                (jnp.arange(batch)[:, None] + jax.random.randint(key, (len(context),), 0, batch)) % batch
            ]
        scores = jax.vmap(belief.scores)(contexts)
        # What moves all arms alike changes no decision.
        loadings = jnp.concatenate([scores.shared - pooled(scores.shared, available), scores.own], -1)
        length = jnp.linalg.norm(loadings, axis=-1)
        known = available & (length > 1e-6 * scores.sd) & jnp.isfinite(length)
        direction = jnp.where(known[..., None], loadings / length[..., None], 0).astype(jnp.float32)
        overlap = jnp.sum(jnp.einsum("iak,jak->ija", direction, direction) ** 2, 1)
        target = jnp.clip((overlap - 1) / (batch - 1), 0, 1)
        share = _carried_share(outlook, _pulls_seen(scores), contexts if context.ndim == 2 else contexts[:, None])
        # The bonus follows the logarithm of the share, so errors in small shares count for more.
        return jnp.where(known, (share - target) * jax.lax.rsqrt(jax.lax.stop_gradient(share) + 0.02), 0)

    def interval(self, stored: Array) -> Array:
        """Training gets less frequent as the belief settles, which keeps its cost to a fraction of a round's."""
        return jnp.clip(stored // 16, 1, 128)

    @property
    def _base(self) -> Architecture[BaseStream]:
        embed, head = (one_armed.FEATURES, self.hidden, self.embedding), (self.embedding, one_armed.OUTPUTS)
        return Architecture(BaseStream, embed, head, soft_sign)

    def _correction(self, width: int) -> Architecture[Correction]:
        return Architecture(
            Correction, (width, self.fusion, self.embedding), (3 * self.embedding, self.fusion, 1), soft_sign
        )


def _sides(gaps: Gaps) -> tuple[Float[Array, "2 arms"], Float[Array, "2 arms"]]:
    """Split each gap into two independent arms, the challenger and the leader: their sds, and their pulls seen.

    They share the gap's variance in proportion to their own, so what moves both alike earns no bonus, and only
    adds to the noise of a pull. For independent arms this gives just their own sds, and noise / sd².
    """
    variance = _with_leader(gaps, gaps.slope**2 * gaps.scores.sd**2)
    noise = _with_leader(gaps, gaps.slope**2 * gaps.scores.noise)
    part = gaps.variance * (variance / jnp.maximum(variance.sum(0), TINY))
    return jnp.sqrt(part), _bounded((variance + noise) / jnp.maximum(part, TINY) - 1)


def _with_leader(gaps: Gaps, values: PerArm) -> Float[Array, "2 arms"]:
    return jnp.stack([values, jnp.full_like(values, gaps.at_leader(values))])


def _pulls_seen(scores: Scores) -> Array:
    return _bounded(scores.noise / jnp.maximum(scores.sd**2, TINY))


def _bounded(seen: Array) -> Array:
    """Counts of pulls that are safe in float32; one that is undefined belongs to an arm with nothing to learn."""
    return jnp.clip(jnp.nan_to_num(seen, nan=1e12), 1e-6, 1e12).astype(jnp.float32)


def _carried_share(outlook: Outlook, seen: Float[Array, "*batch arms"], context: Array) -> Array:
    """For each arm, the share of later rounds that can use information from this context."""
    embeddings = one_armed.embed(outlook.networks.base, seen, outlook.rounds.astype(jnp.float32))
    everyone = jnp.broadcast_to(pooled(embeddings, outlook.situation.available), embeddings.shape)
    return jax.nn.sigmoid(_INITIAL_LOGIT + outlook.networks.fused(jnp.concatenate([embeddings, everyone], -1), context))
