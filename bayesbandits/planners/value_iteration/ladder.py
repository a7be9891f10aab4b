"""Value iteration for a normal belief whose covariance shrinks: a grid of means for each stage of the run.

The grid spans only the directions that move the gaps between arms. A stage has the covariance that evenly spread
pulls would leave by then, and its backup plays one arm until the next stage. A decision takes its first step, a
short block of pulls, with the agent's true covariance, and only then reads the table.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from bayesbandits.beliefs.best import best_arms
from bayesbandits.beliefs.protocol import PerArm
from bayesbandits.data.records import Label
from bayesbandits.numerics import normal_quadrature, pytree, static
from bayesbandits.planners.backup import backup
from bayesbandits.planners.gaps import TINY, Gaps, alike, first, gaps_to_leader
from bayesbandits.planners.lookahead import DISCOUNTED_GAIN, block_of_pulls, worth_of_arms
from bayesbandits.planners.protocol import Situation
from bayesbandits.planners.value_iteration.contexts import long_run_shares
from bayesbandits.planners.value_iteration.directions import Directions, gaps_everywhere
from bayesbandits.planners.value_iteration.grid import Grid
from bayesbandits.planners.value_iteration.problem import Problem, Settings, Step, Table, refuse_if_large

_POINTS = {1: 401, 2: 101, 3: 31}
_FEWEST_POINTS = 13
_NODES = 6
_GROWTH = 0.5  # a stage's length, as a share of the decisions made before it
# A stage's covariance does not depend on the arms played, so a table that assumed the true rate of learning would
# postpone exploring. Assuming this many pulls in each round leaves less to be learned later.
_PULLS_A_ROUND = 3
_OPEN_GAIN = 0.5  # a run of unknown length may end at any time, and leave information unused
_REACH = 10  # without a horizon, the stages end at this many times the rounds first planned for
_INSTEAD = "bb.Lookahead, which needs no table"


class Axes(NamedTuple):
    """How the gaps in all contexts map to a point of the grid: x = projection · (gaps / unit - origin)."""

    contexts: Float[Array, "contexts width"]
    projection: Float[Array, "dimensions contexts arms"]
    origin: Float[Array, "contexts arms"]
    unit: Float[Array, " contexts"]  # `_units` at the start
    shares: Float[Array, " contexts"]  # each context's share of the rounds, as the table assumes it


@pytree
class Ladder(Table):
    """V at each stage. Past the last one, arms are ranked as `Lookahead` ranks them."""

    values: Float[Array, "rows contexts"]  # the cells of the first stage, then of the second, and so on
    policy: Int[Array, "rows contexts"]
    axes: Axes
    grid: Grid
    rungs: tuple[int, ...] = static()  # the decisions made when each stage starts; saved plans hold this name
    coordinates: tuple[tuple[int, int, float], ...] = static()  # each axis's context and arm, and its starting gap
    scale_free: bool = static()
    gain: float = static()  # multiplies the first step's value of information
    residual: float = static()

    def action_values(self, situation: Situation, step: Step) -> PerArm:
        belief, axes, live = situation.belief, self.axes, np.array(self.live)
        everywhere = gaps_everywhere(belief, axes.contexts, live)
        scale = _units(everywhere, self.scale_free) / axes.unit
        here: Gaps = jax.tree.map(lambda part: part[step.here], everywhere)
        point = jnp.sum(axes.projection * (everywhere.mean / scale[:, None] - axes.origin), (1, 2))

        weights, scores = axes.projection * everywhere.slope / scale[:, None], here.scores
        shared = jnp.sum(weights[..., None] * everywhere.scores.shared, (1, 2))
        own = jnp.sum(weights * jnp.sum(everywhere.scores.own * scores.own, -1), 1)
        pulls = block_of_pulls(scores, step.rounds_left - 1)
        spread = jnp.sqrt(jnp.maximum(scores.sd**2 + scores.noise / pulls, TINY))
        move = (jnp.sum(scores.shared[:, None] * shared, -1) + own.T) / spread[:, None]
        # The table cannot resolve a move within one cell. So use a longer one, and scale its value quadratically.
        shrink = jnp.clip(jnp.abs(move / self.grid.spacing(point)).max(-1), 1e-30, 1)
        nodes, chances = normal_quadrature(_NODES)
        stage = jnp.minimum(jnp.sum(np.array(self.rungs) <= step.made), len(self.rungs) - 1)

        def value(at: Array) -> Array:
            return self.grid.read(jnp.asarray(self.values), at, stage * math.prod(self.grid.shape))

        successors = point + (move / shrink[:, None])[:, None] * nodes[:, None], chances
        information = backup(0, successors, lambda at: value(at) - value(point), self.discount, step.kernel)
        worth = here.mean + self.gain * information / pulls * shrink**2 * (scale * step.share / axes.shares)[step.here]
        best = first(best_arms(worth, situation.available))
        worth = jnp.where(alike(scores, here.reward, best), jnp.sum(jnp.where(best, worth, 0)), worth)

        later = (step.rounds_left - 1) * step.share
        gaps = gaps_to_leader(belief, situation.context, situation.available)
        beyond = (step.made >= self.rungs[-1]) | ~jnp.isfinite(worth).all()
        return jnp.where(beyond, worth_of_arms(gaps, situation.available, later, max(self.gain, 1)), worth)

    def describe(self, arms: Sequence[Label], contexts: Sequence[str]) -> xr.Dataset:
        coords: dict[str, object] = {"round": np.array(self.rungs) + 1}
        for axis, (points, (context, arm, gap)) in enumerate(zip(self.grid.axes, self.coordinates, strict=True)):
            name = f"arm {arms[arm]} less the mean arm" + f", context {contexts[context]}" * (len(contexts) > 1)
            coords[f"gap_{axis}"] = (f"gap_{axis}", points + gap, {"long_name": name, "start": gap})
        dims, shape = (*coords, "context"), (len(self.rungs), *self.grid.shape, -1)
        start = self.grid.read(jnp.asarray(self.values), jnp.zeros(len(self.coordinates)))
        return xr.Dataset(
            {
                "value": (dims, np.asarray(self.values).reshape(shape)),
                "policy": (dims, np.asarray(self.policy).reshape(shape)),
                "start_value": ("context", np.asarray(start)),
                "residual": self.residual,
            },
            coords,
            {"table": "ladder", "sweeps": len(self.rungs), "states": self.values.size},
        )


def solve_ladder(problem: Problem) -> Ladder:
    """Back the values up from the last stage to the first."""
    settings, kernel, live = problem.settings, problem.kernel, np.array(problem.live)
    count, arms, stages = len(kernel), live.size, _stages(settings)
    entries = (count * arms) ** 2
    refuse_if_large(f"the covariance of {arms} arms in {count} contexts", entries, 256 * entries, _INSTEAD)
    gaps = jax.tree.map(np.asarray, jax.jit(gaps_everywhere)(problem.belief, problem.contexts, live))
    shares = long_run_shares(kernel, settings.first_rounds)
    directions = Directions(gaps, live, _PULLS_A_ROUND * np.outer(shares, live / live.sum()))
    grid = _grid(settings, directions, count, arms)

    level = np.sum(gaps.reward * gaps.leader, -1, keepdims=True) + gaps.mean
    rewards = (level.ravel() + grid.cells @ directions.basis.T).reshape(-1, count, arms).swapaxes(0, 1)
    rewards = np.where(live, rewards, -np.inf)
    # Without a horizon, learning stops at the last stage, and the best arm is played for ever.
    forever = (
        0 * kernel if settings.horizon else np.linalg.inv(np.eye(count) - _discount(settings, stages[-1]) * kernel)
    )
    values, policy = [forever @ rewards.max(-1)], [rewards.argmax(-1)]
    # That loses at most the value of knowing every gap from then on.
    residual = forever.sum(-1).max() * np.linalg.norm(directions.gap_sd(stages[-1]))
    for following, made in problem.shown(list(itertools.pairwise(reversed(stages)))):
        pulls, discount = following - made, _discount(settings, made)
        paid = pulls if discount == 1 else (1 - discount**pulls) / (1 - discount)
        moves = directions.moves(made, pulls).reshape(count, arms, -1)
        expected = np.linalg.matrix_power(kernel, pulls) @ values[-1]
        value, best = _sweep(grid, grid.cells, paid * rewards, moves, expected, discount**pulls)
        values.append(np.asarray(value))
        policy.append(np.asarray(best, np.int16))
        residual *= discount**pulls

    scale_free = directions.can_all_tie
    unit = jax.jit(_units, static_argnums=1)(gaps, scale_free)
    axes = problem.contexts, directions.projection.reshape(-1, count, arms), gaps.mean, unit, shares
    return Ladder(
        live=problem.live,
        discount=settings.gamma,
        values=jnp.asarray(np.concatenate(values[::-1], 1).T),
        policy=jnp.asarray(np.concatenate(policy[::-1], 1).T),
        axes=Axes._make(map(jnp.asarray, axes)),
        grid=grid,
        rungs=stages,
        coordinates=tuple((*divmod(int(pair), arms), float(directions.origin[pair])) for pair in directions.chosen),
        scale_free=scale_free,
        gain=1.0 if settings.horizon else _OPEN_GAIN if settings.discount is None else DISCOUNTED_GAIN,
        residual=float(residual),
    )


def _grid(settings: Settings, directions: Directions, contexts: int, arms: int) -> Grid:
    """A grid that holds the starting belief, and crowds around the ties, if its table fits."""
    dimensions, stages = len(directions.chosen), len(_stages(settings))
    points = settings.points or _POINTS.get(dimensions, _FEWEST_POINTS)
    cells = points**dimensions
    need = 8 * cells * (contexts * (stages + arms) + arms * _NODES * (dimensions + 2))
    what = f"a grid of {points} points in each of {dimensions} directions, at {stages} stages"
    refuse_if_large(what, cells * contexts * stages, need, _INSTEAD)
    first_sd, last_sd = directions.sd(0), directions.sd(settings.first_rounds)
    centre = np.clip(directions.tie, -2 * first_sd, 2 * first_sd)
    reach = np.abs(centre) + settings.span * first_sd
    return Grid.around(centre, reach, np.minimum(np.sqrt(first_sd * last_sd), reach), points, settings.interpolate)


@jax.jit
def _sweep(
    grid: Grid, cells: Array, rewards: Array, moves: Array, following: Array, discount: Array
) -> tuple[Array, Array]:
    """One stage's values and policy, a context at a time. `following` is already averaged over the next context."""
    nodes, chances = normal_quadrature(_NODES)

    def one(context: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, move, table = context
        successors = cells[:, None, None] + move[:, None] * nodes[:, None], chances
        worth = backup(reward, successors, lambda at: grid.read(table[:, None], at)[..., 0], discount)
        return worth.max(-1), worth.argmax(-1)

    return jax.lax.map(one, (rewards, moves, following))


def _units(gaps: Gaps, scale_free: bool) -> Float[Array, " contexts"]:
    """What each context's gaps are measured in, so that one table serves whatever level the rewards turn out to have.

    Where the arms can all tie, the table looks the same at every scale, and the noise of a pull can be the unit.
    """
    unit = gaps.at_leader(jnp.abs(gaps.slope) * (jnp.sqrt(gaps.scores.noise) if scale_free else 1))
    return jnp.where((unit > 0) & jnp.isfinite(unit), unit, 1)


def _stages(settings: Settings) -> tuple[int, ...]:
    """Numbers of decisions made, close together at the start and before a horizon."""
    end, stages = settings.horizon or math.ceil(_REACH * settings.first_rounds), [0]
    while stages[-1] < end:
        room = min(stages[-1], end - stages[-1]) if settings.horizon else stages[-1]
        stages.append(stages[-1] + max(int(_GROWTH * room), 1))
    return tuple(stages)


def _discount(settings: Settings, made: int) -> float:
    """An open-ended run plans for as many rounds again as it has made."""
    if settings.horizon or settings.discount is not None:
        return settings.gamma
    return 1 - 1 / max(made, settings.least_rounds)
