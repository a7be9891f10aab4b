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
from bayesbandits.data import TableLike, cells
from bayesbandits.data.keyed import in_arm_order
from bayesbandits.envs import noise
from bayesbandits.envs.protocol import Env
from bayesbandits.inference.history import History
from bayesbandits.models.analysis.replicates import censored_outcomes, censoring_flag, drawn_outcomes, sample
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

    def __init__(self, model: Model, contexts: np.ndarray, draws: Values | None, limits: dict[int, np.ndarray]) -> None:
        self.model, self.contexts, self.draws, self.limits = model, contexts, draws, limits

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
        limits = {at: jnp.asarray(limit)[arm] for at, limit in self.limits.items()}
        drawn = drawn_outcomes(self.model.joint, world, play, key, _draw, limits)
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


def _limits(model: Model, censor_at: TableLike) -> dict[int, np.ndarray]:
    """Each arm's limit, by the place of each censored outcome."""
    joint, live = model.joint, model.arms.live
    censored = censored_outcomes(joint)
    if not censored:
        if censor_at is not None:
            raise ValueError("censor_at is the limit of a censored outcome, and this model has none; leave it out")
        return {}
    names = cells.listed([model.outcomes[at] for at in censored])
    if len(censored) > 1 or censoring_flag(joint, censored[0]) is None:
        raise ValueError(
            f"cannot censor {names}: that takes one censored outcome, whose flag is another outcome with no chance "
            "of its own, such as dist.Bernoulli(0.5).mask(False); state it so, or write a bb.Env"
        )
    if censor_at is None:
        raise ValueError(
            f"the outcome {names} is censored, but the model does not say at what limit; pass censor_at=, with one "
            "number or one for each arm, such as its stock, or math.inf for a world that never censors"
        )
    given = [censor_at] * len(live.labels) if cells.is_cell(censor_at) else censor_at
    column = cells.as_column(in_arm_order(given, live.labels, "censor_at"), "censor_at")
    is_limit = [cells.is_number(cell) and not cells.is_empty(cell) for cell in column.tolist()]
    if len(column) != len(live.labels) or not all(is_limit):
        raise ValueError(
            f"censor_at is {censor_at!r:.80}; pass one number, or one for each of the {len(live.labels)} arms"
        )
    limits = np.full(len(model.arms), np.inf)
    limits[live.positions] = column
    if joint.is_whole(censored[0]) and (limits != np.floor(limits)).any():
        raise ValueError(f"censor_at is {censor_at!r:.80}, but {names} is a count; pass whole numbers")
    return {censored[0]: limits}


@in_float64
def from_model(model: Model | AgentLike, contexts: object = None, *, censor_at: TableLike = None) -> Rehearsal:
    """Draw each run's truth from a model's prior, or from an agent's posterior, and its outcomes from the model.

    Of several outcomes, each is drawn given the earlier ones, and one that is masked is absent.

    Args:
        model: A NumPyro model, or an agent on one.
        contexts: A table or an array, from whose rows each round draws one. By default, an agent's past contexts.
        censor_at: For a model with a censored outcome, the limit, which its likelihood does not state: one number, or
            one for each arm, in their order or by label. A draw beyond it is reported as the limit, with its flag
            set. An infinite limit never censors.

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
    limits = _limits(source, censor_at)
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
        return Rehearsal(source, rows, None, limits)
    draws = source.posterior_draws(agent.belief, make_key(0), POSTERIOR_DRAWS).values
    return Rehearsal(source, rows, draws, limits)
