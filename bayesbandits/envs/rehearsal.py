"""An environment that takes a model as the truth, to try planners on it before going live."""

import warnings
from typing import Protocol, TypeIs

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Bool, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, Context, PerArm
from bayesbandits.beliefs.structure import Values
from bayesbandits.data import cells
from bayesbandits.envs import noise
from bayesbandits.envs.protocol import Env
from bayesbandits.inference.history import History
from bayesbandits.models.analysis.replicates import drawn_outcomes, sample
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model
from bayesbandits.numerics import in_float64, make_key, threefry_key

POSTERIOR_DRAWS = 4096


class AgentLike(Protocol):
    """What simulations and plots read from an `Agent`."""

    @property
    def model(self) -> BaseModel: ...
    @property
    def belief(self) -> Belief: ...
    @property
    def history(self) -> History: ...


def is_agent(candidate: object) -> TypeIs[AgentLike]:
    """Whether this is an agent. `Agent` is in a higher layer, so it cannot be imported here."""
    return all(hasattr(type(candidate), part) or hasattr(candidate, part) for part in ("model", "belief", "history"))


class Rehearsal(Env):
    """Outcomes from a model, at parameters drawn for each run."""

    model: Model

    def __init__(self, model: Model, contexts: np.ndarray, draws: Values | None) -> None:
        self.model, self.contexts, self.draws = model, contexts, draws

    def start(self, key: PRNGKeyArray) -> Values:
        if self.draws is None:
            return {name: draws[0] for name, draws in self.model.prior_draws(threefry_key(key), 1).items()}
        which = jax.random.randint(key, (), 0, POSTERIOR_DRAWS)
        return {name: jnp.asarray(draws)[which] for name, draws in self.draws.items()}

    def step(self, world: Values, key: PRNGKeyArray, round: Array) -> tuple[Values, Context]:
        return world, jnp.asarray(self.contexts)[jax.random.randint(key, (), 0, len(self.contexts))]

    def rewards(self, world: Values, context: Context) -> PerArm:
        return jax.vmap(lambda arm: self._play(world, context, arm)[1])(jnp.arange(len(self.arms)))

    def outcome(self, world: Values, context: Context, arm: Array, key: PRNGKeyArray) -> Array | dict[str, Array]:
        if len(self.outcomes) == 1:
            return _draw(self._play(world, context, arm)[0], key)
        table, played = self.arms.table, context if context.ndim == 1 else context[arm]
        play = self.model.density.structure.play(table, played, arm, jnp.asarray(table.value)[arm])
        drawn = drawn_outcomes(self.model.joint, world, play, key, _draw)
        return dict(zip(self.outcomes, jnp.where(drawn.is_masked, jnp.nan, drawn.outcomes), strict=True))

    def available(self, world: Values, context: Context) -> Bool[Array, " arms"]:
        return jnp.asarray(self.arms.live.mask)

    def _play(self, world: Values, context: Context, arm: Array) -> tuple[dist.Distribution, Array]:
        table, played = self.arms.table, context if context.ndim == 1 else context[arm]
        return self.model.outcome(world, played, arm, jnp.asarray(table.value)[arm], table)


def _draw(law: dist.Distribution, key: PRNGKeyArray) -> Array:
    if isinstance(law, dist.Poisson):
        return noise.poisson(key, jnp.asarray(law.rate, float))
    if isinstance(law, dist.BernoulliProbs | dist.BernoulliLogits):
        return noise.bernoulli(key, jnp.asarray(law.probs))
    return jnp.asarray(sample(law, threefry_key(key)), float)


@in_float64
def from_model(model: Model | AgentLike, contexts: object = None) -> Rehearsal:
    """Draw each run's truth from a model's prior, or from an agent's posterior, and its outcomes from the model.

    Of several outcomes, each is drawn given the earlier ones, and one that is masked is absent. A flag of censoring
    that has no distribution of its own says "not censored", since the model does not state the limit.

    Args:
        model: A NumPyro model, or an agent on one.
        contexts: A table or an array, from whose rows each round draws one. By default, an agent's past contexts.

    Returns:
        An environment with the same arms and contexts as the model.

    Example:
        The ten-armed Bernoulli task with uniform priors:

        >>> import bayesbandits as bb
        >>> len(bb.envs.from_model(bb.models.bernoulli(10)).arms)
        10
    """
    agent = model if is_agent(model) else None
    source = agent.model if agent else model
    if not isinstance(source, Model):
        raise ValueError(
            f"cannot draw a truth from a {type(source).__name__}; pass a NumPyro model, or an agent on one"
        )
    if factors := source.joint.row_factors:
        warnings.warn(
            f"outcomes are drawn from their sites' distributions alone, but the likelihood also has "
            f"{cells.listed(factors)}, so planners may not learn this truth; for a faithful one, write a bb.Env",
            stacklevel=3,
        )
    history = agent.history.copy() if agent else None
    if contexts is not None or not source.schema.width:
        rows = source.schema.encode_many(contexts, source.arms.live, rows=1 if contexts is None else None)
    else:
        rows = np.array(history.rows.context if history else [])
    if not len(rows):
        raise ValueError("this model takes a context, and there are none to draw from; pass rows as contexts=")
    if agent is None:
        jax.eval_shape(lambda key: source.prior_draws(key, 1), threefry_key(make_key(0)))  # refuses an improper prior
        return Rehearsal(source, rows, None)
    draws = source.posterior_draws(agent.belief, make_key(0), POSTERIOR_DRAWS, history).values
    return Rehearsal(source.given(agent.belief), rows, draws)
