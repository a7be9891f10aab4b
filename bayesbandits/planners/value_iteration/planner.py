"""`ValueIteration`: its settings, the context kernel that it learns, and the choice of table."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.data.checks import one_of, positive_number, real_number, whole_number
from bayesbandits.data.records import Label, LiveArms
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Situation, check_setting
from bayesbandits.planners.value_iteration import contexts as finite
from bayesbandits.planners.value_iteration.fixed import solve_fixed
from bayesbandits.planners.value_iteration.ladder import solve_ladder
from bayesbandits.planners.value_iteration.lattice import solve_lattice
from bayesbandits.planners.value_iteration.problem import Problem, Settings, Step, Table

if TYPE_CHECKING:
    from bayesbandits.models.base import BaseModel

# Contexts are autocorrelated, so their observed frequencies are shrunk toward uniform by this many pseudo-rounds.
_EVEN_ROUNDS = 100


class _State(NamedTuple):
    made: Int[Array, ""]
    last: Int[Array, ""] | None  # the last decision's context, when the kernel is learned
    counts: Float[Array, "contexts contexts"] | None  # its rows' Dirichlet parameters
    memory: PyTree


@dataclasses.dataclass(frozen=True)
class ValueIteration(Settings):
    """Solve the belief MDP of a small problem once, and play the arm with the highest backed-up value.

        V(s, c) = max_a { R(s, c, a) + γ E[V(s', c') | s, c, a] }

    Beta-Bernoulli arms are solved exactly, on the lattice of counts. Any other belief is solved on a grid.

    Attributes:
        horizon: The number of decisions left, if that is known.
        discount: The discount factor per decision, in place of a horizon.
        contexts: The contexts that can occur, as a table or a list; None for a model without context.
        transition: Their Markov kernel. If left out, it is learned from consecutive decisions.
        transition_prior: The Dirichlet parameter of every entry of a learned kernel.
        covariance: `"shrinking"` plans on the agent's full posterior. `"fixed"` is the paper's filter, which keeps
            the starting covariance and moves the mean by one Kalman step an outcome; it needs a discount.
        points: The grid's points along each axis. The default is smaller when there are more axes.
        span: How many starting sds the grid reaches.
        interpolate: Whether to read the table between its points, or at the nearest.
        max_count: With a fixed covariance, back up over the outcomes from 0 to this, with the tail lumped there.
            By default the next mean is normal, and nothing is cut off.
        jitter: With a fixed covariance, move the mean by this many sds at random, at the first decision.
        sweeps: With a fixed covariance, the limit on sweeps of the Bellman backup.

    Example:
        >>> import bayesbandits as bb
        >>> round(bb.ValueIteration(horizon=10).solution(bb.models.bernoulli(2)).start_value.item(), 4)
        6.0218
    """

    # These two are replaced by nested tuples, which can be hashed.
    contexts: Any = None
    transition: Sequence[Sequence[float]] | np.ndarray | None = None
    transition_prior: float = dataclasses.field(default=1.0, kw_only=True)
    # What `for_model` found: the contexts as the model encodes them, and the arms' labels.
    bound: tuple[finite.Listed, tuple[Label | None, ...]] | None = dataclasses.field(
        default=None, kw_only=True, repr=False
    )

    randomised: ClassVar[bool] = False
    sees_pending: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.contexts is not None:
            object.__setattr__(self, "contexts", finite.listed(self.contexts))
        if self.transition is not None:
            object.__setattr__(self, "transition", finite.checked_kernel(self.transition, len(self.contexts or ())))
        check_setting(self, "span", positive_number)
        check_setting(self, "transition_prior", positive_number)
        check_setting(self, "jitter", real_number)
        check_setting(self, "sweeps", whole_number)
        check_setting(self, "covariance", one_of, "shrinking", "fixed")
        for name, least in [("points", 2), ("max_count", 1)]:
            if getattr(self, name) is not None:
                check_setting(self, name, whole_number, least)
        if self.covariance == "fixed" and self.discount is None:
            raise ValueError("covariance='fixed' never stops learning, so it needs a discount; pass discount=0.99")
        if self.covariance != "fixed" and (self.max_count or self.jitter):
            raise ValueError("max_count and jitter belong to the paper's filter; pass covariance='fixed' with them")

    def __repr__(self) -> str:
        changed = [f for f in dataclasses.fields(self) if f.repr and getattr(self, f.name) != f.default]
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"

    @classmethod
    def paper(
        cls, contexts: object = None, transition: Sequence[Sequence[float]] | np.ndarray | None = None, **changes: Any
    ) -> Self:
        """Contextual value iteration as Duijndam, Koole and van der Mei ran it on seat pricing.

        Args:
            contexts: The contexts that can occur.
            transition: Their Markov kernel. If left out, it is learned.
            **changes: Settings that replace the paper's.

        Returns:
            A planner with a fixed covariance and a discount of 0.99.
        """
        grid = {"points": 5, "span": 1.5, "interpolate": False, "max_count": 12, "jitter": 0.5, "sweeps": 250}
        return cls(contexts, transition, **{"discount": 0.99, "covariance": "fixed", **grid, **changes})

    @in_float64
    def solution(self, model: "BaseModel", progress: bool = False) -> xr.Dataset:
        """Solve from a model's prior, and describe the result. `Agent.planning()` describes an agent's.

        Args:
            model: The model to plan for.
            progress: Whether to show a progress bar.

        Returns:
            The dataset that `describe` gives.
        """
        planner, belief = self.for_model(model), model.prior()
        plan = planner.solve(belief, model.schema.width, progress)
        return planner.describe(plan, planner.start(plan, belief))

    def for_model(self, model: "BaseModel") -> Self:
        rows: finite.Listed = ((),)
        if self.contexts is not None:
            try:
                encoded = [model.schema.encode_one(row, model.arms.live) for row in finite.as_given(self.contexts)]
            except ValueError as error:
                raise ValueError(f"ValueIteration's contexts do not fit the model: {error}") from None
            rows = tuple(tuple(row.tolist()) for row in encoded)
        return dataclasses.replace(self, bound=(rows, tuple(model.arms.labels)))

    def solve(self, belief: Belief, width: int, progress: bool) -> Table:
        contexts = self._encoded
        if contexts.shape[1] != width:
            raise ValueError(
                f"the model's context has length {width}, but ValueIteration lists contexts of length "
                f"{contexts.shape[1]}; pass every context that can occur as contexts=, or use bb.Lookahead"
            )
        kernel = np.ones((len(contexts),) * 2) if self.transition is None else np.array(self.transition)
        live = tuple(self._live(belief.n_arms).mask.tolist())
        problem = Problem(self, belief, contexts, kernel / kernel.sum(-1, keepdims=True), live, progress)
        if self.covariance == "fixed":
            return solve_fixed(problem)
        return solve_ladder(problem) if belief.beta_counts() is None else solve_lattice(problem)

    def continuing(self, belief: Belief, state: _State) -> Self:
        # A lattice is exact only for the horizon that it was solved for. A grid covers every remaining horizon.
        if self.horizon is None or belief.beta_counts() is None:
            return self
        return dataclasses.replace(self, horizon=max(self.horizon - int(state.made), 1))

    def start(self, plan: Table, belief: Belief) -> _State:
        count, made = len(self._encoded), jnp.zeros((), int)
        if self.transition is not None or count == 1:
            return _State(made, None, None, plan.start())
        return _State(made, made - 1, jnp.full((count, count), self.transition_prior, float), plan.start())

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        step = self._step(situation)
        return jnp.where(step.here < 0, jnp.nan, situation.plan.action_values(situation, step))

    def advance(self, situation: Situation, arm: Array) -> _State:
        step, (made, last, counts, _) = self._step(situation), situation.state
        if counts is not None:
            positions = jnp.arange(len(counts))
            last, counts = step.here, counts + jnp.outer(positions == last, positions == step.here)
        return _State(made + 1, last, counts, situation.plan.advance(situation, step))

    def observe(self, situation: Situation, arm: Array, outcome: Array) -> _State:
        return situation.state._replace(memory=situation.plan.observe(situation, self._step(situation), arm, outcome))

    def check_context(self, plan: Table, context: np.ndarray, state: _State | None = None) -> None:
        if not finite.matches(self._encoded, np.asarray(context)).any():
            raise ValueError(
                f"this context (encoded as {np.asarray(context).tolist()!r:.80}) is not among the contexts that "
                f"ValueIteration lists ({'; '.join(finite.names(self.contexts)):.200}); add it to contexts=, "
                "or use bb.Lookahead, which takes any context"
            )

    @in_float64
    def describe(self, plan: Table, state: _State) -> xr.Dataset:
        """`value` and `policy` over the table's states, the `start_value`, and the kernel.

        `residual` bounds what further sweeps could add to a value. It is zero with a horizon.
        """
        live, names = self._live(len(plan.live)), finite.names(self.contexts or ((),))
        # The label at each position. A policy never picks a spare one, so the first label can fill those.
        labels = [live.labels[rank] for rank in np.where(live.mask, np.cumsum(live.mask) - 1, 0)]
        found = plan.describe(labels, names).assign_coords(context=names, arm=list(live.labels))
        found["policy"] = found.policy.copy(data=np.array(labels)[found.policy])
        found.attrs["converged"] = int(found.residual <= 1e-3 * np.abs(found.start_value).max())
        if len(names) == 1:
            return found
        dims, found = ("context", "next_context"), found.assign_coords(next_context=names)
        if state.counts is None:
            return found.assign(transition=(dims, np.array(self.transition)))
        counts = np.asarray(state.counts)
        return found.assign(transition=(dims, counts / counts.sum(-1, keepdims=True)), transition_counts=(dims, counts))

    @property
    def _encoded(self) -> Float[np.ndarray, "contexts width"]:
        return np.array(self.bound[0] if self.bound else self.contexts or ((),), float)

    def _live(self, arms: int) -> LiveArms:
        return LiveArms.among(self.bound[1] if self.bound else range(arms))

    def _step(self, situation: Situation) -> Step:
        (made, _, counts, memory), here = situation.state, finite.position(self._encoded, situation.context)
        if counts is None:
            kernel = np.array(self.transition or [[1.0]])
            shares = finite.long_run_shares(kernel, self.first_rounds)
        else:
            kernel = counts / counts.sum(-1, keepdims=True)
            shares = (counts.sum(0) + _EVEN_ROUNDS / len(counts)) / (counts.sum() + _EVEN_ROUNDS)
        return Step(made, self.rounds_left(made), here, jnp.asarray(kernel)[here], jnp.asarray(shares)[here], memory)
