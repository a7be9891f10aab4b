"""What a planner is: frozen settings, a shared plan, and each agent's own state."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Concatenate, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from bayesbandits.beliefs.best import share_of_best, summed_over_draws
from bayesbandits.beliefs.pending import Pending
from bayesbandits.beliefs.protocol import Belief, Context, PerArm
from bayesbandits.data.records import Request

if TYPE_CHECKING:
    from bayesbandits.models.base import BaseModel

# An estimated propensity p has a standard error of sqrt(p (1 - p) / PROPENSITY_DRAWS), at most 0.008.
PROPENSITY_DRAWS = 4096


class Memory(NamedTuple):
    """What a driver carries from round to round, beside the belief."""

    state: PyTree
    pending: Pending | None = None


class Situation(NamedTuple):
    """All that a planner may look at in one round.

    Attributes:
        belief: What is known about the rewards.
        context: The encoded context: one for all arms, or one for each.
        available: Whether each arm may be played.
        plan: What `Planner.solve` returned.
        state: What `Planner.start`, `advance` or `observe` returned last.
        key: A random key for this round. It is set only for `advance`.
        pending: For a planner that `sees_pending`, the decisions that wait for their outcomes; `pending.count` has
            each arm's. It is None where there can be none.
    """

    belief: Belief
    context: Context
    available: Bool[Array, " arms"]
    plan: PyTree = None
    state: PyTree = None
    key: PRNGKeyArray | None = None
    pending: Pending | None = None

    @classmethod
    def of(cls, belief: Belief, request: Request, plan: PyTree, memory: Memory) -> Situation:
        """The situation in which a request arrives."""
        return cls(belief, request.context, request.available, plan, memory.state, None, memory.pending)

    @property
    def memory(self) -> Memory:
        """The part that a decision may change."""
        return Memory(self.state, self.pending)

    def remembering(self, memory: Memory) -> Situation:
        """This situation with that part replaced."""
        return self._replace(state=memory.state, pending=memory.pending)


@dataclasses.dataclass(frozen=True)
class Planner:
    """A way to choose arms. Subclass it as a frozen dataclass, and define `scores` or `probabilities`.

    The fields are settings: they are hashed, and equal planners share compiled code. `solve` runs in plain
    Python. Every other method is traced by JAX in float64, so it must be pure and keep the shapes of its state.

    Attributes:
        randomised: A class variable. Set it to False if `scores` ignores its key, which makes propensities exact.
        sees_pending: A class variable. Set it to True to give `scores` and `probabilities` the belief as it will be
            once the pending decisions have come out as predicted, so that a batch does not all try the same arm.

    Example:
        >>> import dataclasses
        >>> import bayesbandits as bb
        >>> @dataclasses.dataclass(frozen=True)
        ... class Greedy(bb.Planner):
        ...     randomised = False
        ...
        ...     def scores(self, situation, key):
        ...         return situation.belief.moments(situation.context).mean
        >>> agent = bb.Agent(bb.models.bernoulli(["a", "b"]), Greedy())
        >>> _ = agent.update(None, ["a", "b"], [0, 1])
        >>> agent.choose().arm
        'b'
    """

    randomised: ClassVar[bool] = True
    sees_pending: ClassVar[bool] = False

    def for_model(self, model: "BaseModel") -> Planner:
        """This planner, with any contexts or labels among its settings encoded as the model encodes them."""
        return self

    def check_context(self, plan: PyTree, context: np.ndarray, state: PyTree = None) -> None:
        """Called in plain Python after a round in which no arm could be chosen. Raise `ValueError` to say why."""

    def solve(self, belief: Belief, width: int, progress: bool) -> PyTree:
        """Solve or train what agents on this belief can share, as a pytree; `width` is a context's length.

        Raise `ValueError`, naming a planner that would work, if this one cannot plan on the belief.
        """
        return None

    def continuing(self, belief: Belief, state: PyTree) -> Planner:
        """The planner to solve again when an arm is added to an agent in this state, say with a shorter horizon."""
        return self

    def start(self, plan: PyTree, belief: Belief) -> PyTree:
        """One agent's initial state, as a pytree of arrays."""
        return None

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        """Rank the arms: the available one with the highest score is played, and ties are broken at random."""
        if type(self).probabilities is Planner.probabilities:
            raise NotImplementedError(f"{type(self).__name__} must define scores() or probabilities()")
        return drawn_scores(self.probabilities(situation, key), key)

    def probabilities(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        """The chance of playing each arm, zero where it is not available. Override it where there is a formula."""

        def shares(key: PRNGKeyArray) -> PerArm:
            return share_of_best(self.scores(situation, key), situation.available)

        if not self.randomised:
            return shares(key)
        # The decision's own draw is one of the draws. So the played arm's estimate is never zero, and its inverse,
        # the importance weight of a logged row, is nearly unbiased.
        others = jax.random.split(jax.random.fold_in(key, 2), PROPENSITY_DRAWS - 1)
        return (shares(key) + summed_over_draws(shares, others, situation.belief.values_per_draw)) / PROPENSITY_DRAWS

    def advance(self, situation: Situation, arm: Array) -> PyTree:
        """The state after a decision, whether or not its outcome ever comes."""
        return situation.state

    def observe(self, situation: Situation, arm: Array, outcome: Array) -> PyTree:
        """The state after an outcome. The situation has that decision's context, and the belief before the update."""
        return situation.state

    def describe(self, plan: PyTree, state: PyTree) -> xr.Dataset:
        """What was solved and learned, for people to inspect."""
        return xr.Dataset()


def drawn_scores(chances: PerArm, key: PRNGKeyArray) -> PerArm:
    """Random scores, of which each arm's is the highest with its chance."""
    return jnp.log(jnp.maximum(chances, 1e-300)) + jax.random.gumbel(jax.random.fold_in(key, 1), chances.shape)


def check_setting[**P](
    planner: Planner, name: str, check: Callable[Concatenate[object, str, P], object], *args: P.args, **kwargs: P.kwargs
) -> None:
    """Validate a planner's field with a function from `data.checks`, and store the plain value that it returns."""
    value = check(getattr(planner, name), f"{type(planner).__name__}'s {name}", *args, **kwargs)
    object.__setattr__(planner, name, value)
