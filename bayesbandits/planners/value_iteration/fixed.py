"""Value iteration with the covariance held at its start: Duijndam, Koole and van der Mei, section 3.1.

The state is the parameters' mean e, in starting sds, and a score is z = z₀ + l · e. An outcome y moves it by one
extended Kalman step, e' = e + l ∂log p(y | z) / (1 - |l|² ∂²log p(y | z)). The planner follows that filter, and
not the agent's belief.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from bayesbandits.beliefs.protocol import Belief, Context, PerArm, standard_normal
from bayesbandits.data.records import Label
from bayesbandits.numerics import normal_quadrature, pytree, static
from bayesbandits.planners.backup import backup
from bayesbandits.planners.protocol import Situation
from bayesbandits.planners.value_iteration.grid import Grid
from bayesbandits.planners.value_iteration.problem import Problem, Step, Table, refuse_if_large

_POINTS, _NODES = 9, 7
_TOLERANCE = 1e-8  # on a sweep's largest change, relative to the largest value

# The means that may follow each arm's pull, and their probabilities.
type _Successors = tuple[Float[Array, "*batch arms nodes parameters"], Float[Array, "*batch arms nodes"]]


@pytree
class Fixed(Table):
    """Q in every cell of a grid over the parameters."""

    worth: Float[Array, "rows arms"]  # the cells of the first context, then of the second, and so on
    scores: Float[Array, "contexts arms"]
    loadings: Float[Array, "contexts arms parameters"]
    grid: Grid
    jitter: float = static()
    changes: tuple[float, ...] = static()  # the largest in each sweep

    def start(self) -> Array:
        return jnp.zeros(self.loadings.shape[-1])

    def action_values(self, situation: Situation, step: Step) -> PerArm:
        return self.grid.read(jnp.asarray(self.worth), step.memory, step.here * (len(self.worth) // len(self.scores)))

    def advance(self, situation: Situation, step: Step) -> Array:
        if not self.jitter or situation.key is None:
            return step.memory
        return step.memory + (step.made == 0) * self.jitter * standard_normal(situation.key, step.memory.size)

    def observe(self, situation: Situation, step: Step, arm: Array, outcome: Array) -> Array:
        loadings = jnp.asarray(self.loadings)[step.here]
        scores = jnp.asarray(self.scores)[step.here] + jnp.sum(loadings * step.memory, -1)
        return step.memory + loadings[arm] * _gain(situation.belief, situation.context, scores, loadings, outcome)[arm]

    def describe(self, arms: Sequence[Label], contexts: Sequence[str]) -> xr.Dataset:
        coords = {
            f"mean_{axis}": (f"mean_{axis}", points, {"long_name": f"parameter {axis}, in starting sds", "start": 0.0})
            for axis, points in enumerate(self.grid.axes)
        }
        dims = (*coords, "context")
        worth = np.moveaxis(np.asarray(self.worth).reshape(len(contexts), *self.grid.shape, -1), 0, -2)
        start = self.grid.read(jnp.asarray(worth.max(-1).reshape(-1, len(contexts))), self.start())
        return xr.Dataset(
            {
                "value": (dims, worth.max(-1)),
                "policy": (dims, worth.argmax(-1)),
                "start_value": ("context", np.asarray(start)),
                "change": ("sweep", np.array(self.changes)),
                "residual": self.changes[-1] * self.discount / (1 - self.discount),
            },
            {**coords, "sweep": np.arange(len(self.changes)) + 1},
            {"table": "fixed covariance", "sweeps": len(self.changes), "states": len(self.worth)},
        )


def solve_fixed(problem: Problem) -> Fixed:
    """Sweep the Bellman backup over the grid until it settles, or for the most sweeps allowed."""
    settings, belief, contexts = problem.settings, problem.belief, problem.contexts
    scores = jax.tree.map(np.asarray, jax.jit(jax.vmap(belief.scores))(contexts))
    count, arms, own = scores.own.shape
    dimensions, points = scores.shared.shape[-1] + arms * own, settings.points or _POINTS
    states, nodes = count * points**dimensions, _NODES if settings.max_count is None else settings.max_count + 1
    what = f"a grid of {points} points for each of {dimensions} parameters"
    refuse_if_large(what, states, 8 * states * arms * nodes * (dimensions + count + 1), "bb.Lookahead, or fewer points")

    apart = (np.eye(arms)[..., None] * scores.own[:, :, None]).reshape(count, arms, -1)
    loadings, span = np.concatenate([scores.shared, apart], -1), np.full(dimensions, settings.span)
    grid = Grid.around(np.zeros(dimensions), span, span, points, settings.interpolate)

    def outlook(
        context: Context, start: PerArm, loadings: Array, noise: PerArm, mean: Array
    ) -> tuple[Array, _Successors]:
        """Each arm's plug-in reward, and the means that may follow its pull with their probabilities."""
        at = start + loadings @ mean
        if settings.max_count is None:
            draws, weights = normal_quadrature(_NODES)
            gains = draws * jax.lax.rsqrt(jnp.sum(loadings**2, -1) + noise)[:, None]
            chances = jnp.broadcast_to(weights, gains.shape)
        else:
            outcomes = jnp.arange(nodes, dtype=float)
            gains = jax.vmap(lambda y: _gain(belief, context, at, loadings, y), out_axes=-1)(outcomes)
            below = jnp.exp(jax.vmap(lambda y: belief.log_likelihood(context, at, y), out_axes=-1)(outcomes[:-1]))
            chances = jnp.append(below, 1 - below.sum(-1, keepdims=True), -1)
        return belief.rewards(context, at), (mean + gains[..., None] * loadings[:, None], chances)

    everywhere = jax.vmap(jax.vmap(outlook, (None, None, None, None, 0)), (0, 0, 0, 0, None))
    try:
        rewards, successors = jax.jit(everywhere)(contexts, scores.mean, loadings, scores.noise, grid.cells)
    except NotImplementedError as error:
        raise ValueError(f"covariance='fixed' cannot work here: {error}; leave covariance at its default") from None
    if not (np.isfinite(rewards).all() and np.isfinite(successors[0]).all() and np.min(successors[1]) > -1e-6):
        raise ValueError(
            f"the outcomes 0 to max_count={settings.max_count} are not this model's, or its rewards overflow on the "
            "grid; pass max_count=1 for binary outcomes or None for continuous ones, or a smaller span"
        )
    rewards = jnp.where(np.array(problem.live), rewards, -1e300)
    values, changes = np.zeros((states // count, count)), []
    for _ in problem.shown(range(settings.sweeps)):
        worth = np.asarray(_sweep(grid, rewards, successors, values, settings.gamma, problem.kernel))
        before, values = values, worth.max(-1).T
        changes.append(float(np.abs(values - before).max()))
        if changes[-1] <= _TOLERANCE * np.abs(values).max():
            break
    tables = jnp.asarray(worth.reshape(-1, arms)), jnp.asarray(scores.mean), jnp.asarray(loadings)
    return Fixed(problem.live, settings.gamma, *tables, grid, settings.jitter, tuple(changes))


@jax.jit
def _sweep(grid: Grid, rewards: Array, successors: _Successors, values: Array, discount: Array, kernel: Array) -> Array:
    return backup(rewards, successors, lambda at: grid.read(values, at), discount, kernel[:, None, None])


def _gain(belief: Belief, context: Context, scores: PerArm, loadings: Array, outcome: Array) -> PerArm:
    """How far along its loadings each arm's outcome would move the mean."""
    slope = jax.grad(lambda scores: belief.log_likelihood(context, scores, outcome).sum())
    gradient, curvature = jax.jvp(slope, (scores,), (jnp.ones_like(scores),))
    return gradient / (1 + jnp.abs(curvature) * jnp.sum(loadings**2, -1))
