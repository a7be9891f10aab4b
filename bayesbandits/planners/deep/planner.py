"""`DeepValueIteration`: its settings, and how a round uses the form and the two phases of training."""

import dataclasses
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayesbandits.beliefs.neural.perceptron import Weights
from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.data.checks import one_of, positive_number, whole_number
from bayesbandits.numerics import in_float64, make_key, pytree, static
from bayesbandits.planners.deep.form import Outlook, ValueForm
from bayesbandits.planners.deep.online import OnlinePhase, OnlineState
from bayesbandits.planners.deep.per_arm import PerArmForm
from bayesbandits.planners.deep.pooled import PooledForm
from bayesbandits.planners.deep.training import Schedule, pretrain
from bayesbandits.planners.horizon import HorizonPlanner
from bayesbandits.planners.protocol import Situation, check_setting

# The least and the most that each whole-numbered setting may be.
_RANGES = {
    "embedding": (1, 1024),
    "hidden": (1, 1024),
    "fusion": (1, 1024),
    "pretrain_steps": (0, 10**6),
    "batch": (1, 4096),
    "online_batch": (2, 256),
    "replay": (2, 10**5),
    "warm_up": (0, 10**9),
    "seed": (0, 2**63 - 1),
}


@pytree
class Plan:
    """What pre-training leaves: the frozen base stream, the other weights as they start, and its curves."""

    base: Weights
    correction: Weights
    curves: Float[Array, "2 records"]
    width: int = static()


class State(NamedTuple):
    """One agent's own part. Without an online phase it has no learner and no replay."""

    counts: Int[Array, " 3"]  # decisions made, outcomes stored, and the outcome at which it next trains
    learner: Float[Array, " packed"] | None  # an `OnlineState`
    replay: Float[Array, "capacity columns"] | None
    tally: PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepValueIteration(HorizonPlanner):
    """Value iteration with a dual-stream network in place of the table (Duijndam et al., section 2.2).

    A base stream is trained offline against the Bellman backup, and then frozen. A context stream and a fusion
    block learn online from replay. It plans on any belief, for any number of arms. It draws nothing at random
    except among ties, so its propensities are exact.

    Attributes:
        horizon: The number of decisions left, if it is known.
        discount: The discount factor per decision, in place of a horizon. With neither, it plans
            for 2,000 decisions, or for half as many as it has made once that is more.
        form: `"per_arm"` values each arm against a common price, in units that no model changes. `"pooled"` is
            the paper's one value of all arms' Beta counts; see `paper`.
        embedding: The size of an arm's embedding, and of the context's.
        hidden: The size of the base stream's hidden layer.
        fusion: The size of the fusion block's hidden layers.
        pretrain_steps: Steps of offline training.
        batch: Synthetic beliefs in each of those steps.
        learning_rate: Adam's rate in that phase.
        online: Whether each agent goes on to train the context stream and the fusion block.
        context_stream: Whether the context stream reads the context, or only zeros.
        replay: The number of recent transitions kept.
        online_batch: Transitions in each online step. Training starts once the replay holds as many.
        online_rate: Adam's rate in that phase.
        warm_up: Pulls of each arm, on average, for which it first chooses at random while it trains.
        seed: Fixes the initial weights and the batches.

    Example:
        >>> import bayesbandits as bb
        >>> planner = bb.DeepValueIteration(horizon=5000)  # pre-trains when an agent or a simulation first uses it
        >>> planner.form
        'per_arm'
    """

    form: Literal["per_arm", "pooled"] = "per_arm"
    embedding: int = 8
    hidden: int = 16
    fusion: int = 16
    pretrain_steps: int = 3000
    batch: int = 64
    learning_rate: float = 0.01
    online: bool = True
    context_stream: bool = True
    replay: int = 256
    online_batch: int = 8
    online_rate: float = 0.02
    warm_up: int = 0
    seed: int = 0

    randomised = False
    sees_pending = True
    # Too long a horizon adds only logarithmic regret, while too short a one can lose the best arm for good.
    least_rounds = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self, "form", one_of, "per_arm", "pooled")
        if self.form == "pooled" and self.discount is None:
            raise ValueError("form='pooled' has no place for a horizon; pass discount=, or use form='per_arm'")
        for name, (least, most) in _RANGES.items():
            check_setting(self, name, whole_number, least, most)
        for name in ("learning_rate", "online_rate"):
            check_setting(self, name, positive_number)
        for name in ("online", "context_stream"):
            check_setting(self, name, one_of, True, False)

    @classmethod
    def paper(cls, **changes: object) -> Self:
        """The configuration of the paper's section 3.2 and its authors' notebook, with any setting changed.

        Args:
            **changes: Settings that replace the paper's.

        Returns:
            A planner of the pooled form, with a discount of 0.98.
        """
        sizes = {"embedding": 32, "hidden": 64, "fusion": 32, "batch": 32, "online_batch": 32, "replay": 1000}
        training = {"pretrain_steps": 500, "learning_rate": 0.001, "online_rate": 0.001, "warm_up": 100}
        return cls(**{"form": "pooled", "discount": 0.98, **sizes, **training, **changes})  # type: ignore[arg-type]

    def rounds_left(self, made: Array | int) -> Float[Array, ""]:
        """With no horizon or discount: `least_rounds`, or half the decisions made once that is more."""
        open_ended = self.horizon is None and self.discount is None
        return super().rounds_left(made // 2 if open_ended else made)

    def solve(self, belief: Belief, width: int, progress: bool) -> Plan:
        """Pre-train the network, unless this process has already."""
        form = self._form(belief.n_arms, width)
        form.check(belief, width)
        weights, curves = pretrain(form, self._schedule, progress)
        return Plan(*form.split(weights, width if self.online else 0, self.seed), curves, width)  # type: ignore[arg-type]

    @in_float64
    def start(self, plan: Plan, belief: Belief) -> State:
        """An empty replay, and the weights that pre-training left."""
        form = self._form(belief.n_arms, plan.width)
        state = State(jnp.array([0, 0, self.online_batch]), None, None, form.tally(belief))
        if not (self.online and plan.correction.size):
            return state
        replay = jnp.zeros((self.replay, plan.width + form.extra_columns), jnp.float32)
        return state._replace(learner=self._phase(plan).start(plan.correction), replay=replay)

    def scores(self, situation: Situation, key: PRNGKeyArray) -> PerArm:
        """The arms' values by the network; during the warm-up, a tie."""
        form, outlook = self._outlook(situation)
        warming = situation.state.counts[0] < self.warm_up * jnp.sum(situation.available)
        return jnp.where(warming, 0.0, form.action_values(outlook))

    def advance(self, situation: Situation, arm: Array) -> State:
        """One more decision has been made."""
        return situation.state._replace(counts=situation.state.counts + np.array([1, 0, 0]))

    def observe(self, situation: Situation, arm: Array, outcome: Array) -> State:
        """Store the transition, and take a step of training if one is due."""
        form, outlook = self._outlook(situation)
        state = situation.state._replace(tally=form.count(outlook.tally, arm, outcome))
        if state.learner is None:
            return state
        made, stored, due = state.counts
        keep, train = jax.random.split(make_key(self.seed))
        row = form.transition(outlook, arm, outcome, jax.random.fold_in(keep, stored))
        row = jnp.clip(row, -1e30, 1e30).astype(jnp.float32)
        replay, stored = jax.lax.dynamic_update_index_in_dim(state.replay, row, stored % self.replay, 0), stored + 1

        def residuals(online: OnlineState, rows: Array, key: PRNGKeyArray) -> Array:
            return form.online_residuals(self._outlook(situation, online)[1], rows, key)

        def step(carried: tuple[Array, Array]) -> tuple[Array, Array]:
            # `now` equals `stored`. Work that read `stored` would be hoisted out of the loop, into every round.
            learner, now = carried
            learner = self._phase(situation.plan).step(learner, replay, now, jax.random.fold_in(train, now), residuals)
            return learner, now + form.interval(now)

        # Under vmap a cond would train in every round, where a loop runs only when it is due.
        learner, due = jax.lax.while_loop(lambda carried: carried[1] <= stored, step, (state.learner, due))
        return state._replace(counts=jnp.stack([made, stored, due]), learner=learner, replay=replay)

    def check_context(self, plan: Plan, context: np.ndarray, state: State | None = None) -> None:
        """Raise an error that names online training, if that may have caused the failed round."""
        if state is None or state.learner is None:
            return
        # An agent undoes a failed round, and with it the step of training that was due.
        _, stored, due = np.asarray(state.counts)
        certain = not np.isfinite(np.asarray(state.learner)).all()
        if certain or stored + 1 >= due:
            raise ValueError(
                f"DeepValueIteration's online training diverged{'' if certain else ', or the context is extreme'}; "
                "set a new planner with a lower online_rate, or with online=False. The belief is unharmed"
            )

    @in_float64
    def describe(self, plan: Plan, state: State) -> xr.Dataset:
        """The Huber loss and the root mean square Bellman residual, over offline steps and over outcomes seen.

        Each is the mean since the coordinate before it.
        """
        loss, residual = np.asarray(plan.curves)
        totals = np.zeros((0, 3)) if state.learner is None else self._phase(plan).unpack(state.learner).totals
        trained = np.flatnonzero(totals[:, 2])
        online_loss, square, steps = np.asarray(totals, float)[trained].T
        return xr.Dataset(
            {
                "pretrain_loss": ("step", loss),
                "pretrain_residual": ("step", residual),
                "online_loss": ("outcomes", online_loss / steps),
                "online_residual": ("outcomes", np.sqrt(square / steps)),
            },
            {"step": self._schedule.records, "outcomes": np.minimum(2 ** (trained + 1) - 1, int(state.counts[1]))},
        )

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.pretrain_steps, self.batch, self.learning_rate, self.seed)

    def _form(self, arms: int, width: int) -> ValueForm:
        sizes = self.embedding, self.hidden, self.fusion
        if self.form == "pooled":
            return PooledForm(*sizes, self.gamma, arms, width)
        return PerArmForm(*sizes, self.discount is not None)

    def _phase(self, plan: Plan) -> OnlinePhase:
        return OnlinePhase(plan.correction.size, plan.width, self.online_batch, self.online_rate, self.context_stream)

    def _outlook(self, situation: Situation, online: OnlineState | None = None) -> tuple[ValueForm, Outlook]:
        """The round with the agent's own weights, or with those of `online`."""
        plan, state = situation.plan, situation.state
        form = self._form(situation.belief.n_arms, plan.width)
        if state.learner is None:
            networks = form.modules(plan.base, plan.correction, plan.width)
        else:
            online = online or self._phase(plan).unpack(state.learner)
            networks = form.modules(plan.base, online.weights, plan.width)
            networks = networks._replace(centre=online.centre, gain=online.gain)
        return form, Outlook(situation, networks, self.rounds_left(state.counts[0]), state.tally)
