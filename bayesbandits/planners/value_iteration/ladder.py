"""Value iteration for a normal belief whose covariance shrinks: a grid of means on each rung of a ladder.

The grid spans only the directions that move the gaps between arms. A rung has the covariance that evenly spread
pulls would leave, and its backup plays one arm until the next rung. A decision takes its first step, a short block
of pulls, with the agent's true covariance, and only then reads the table.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import xarray as xr
from jaxtyping import Array, Bool, Float, Int

from bayesbandits.beliefs.protocol import Belief, PerArm
from bayesbandits.numerics import normal_quadrature, pytree, static
from bayesbandits.planners.backup import backup
from bayesbandits.planners.gaps import TINY, Gaps, alike, first, gaps_to_leader
from bayesbandits.planners.lookahead import block_of_pulls, worth_of_arms
from bayesbandits.planners.protocol import Situation, best_arms
from bayesbandits.planners.value_iteration.contexts import long_run_shares
from bayesbandits.planners.value_iteration.grid import Grid
from bayesbandits.planners.value_iteration.problem import Problem, Settings, Step, Table, refuse_if_large

_POINTS = {1: 401, 2: 101, 3: 31}
_FEWEST_POINTS = 13
_NODES = 6
_GROWTH = 0.5  # of the decisions made, from one rung to the next
# A rung's covariance does not depend on the arms played, so a table that expects to learn at the true rate puts off
# exploring. With more pulls a rung, less is left to learn later.
_PULLS_A_ROUND = 3
_REACH = 10  # without a horizon, the ladder ends at this many times the rounds first planned for
_NEGLIGIBLE = 1e-3  # a direction's sd, beside the largest
_INSTEAD = "bb.Lookahead, which needs no table"


class Axes(NamedTuple):
    """How the gaps in all contexts map to a point of the grid: x = projection · (gaps / unit - origin)."""

    contexts: Float[Array, "contexts width"]
    projection: Float[Array, "dimensions contexts arms"]
    origin: Float[Array, "contexts arms"]
    unit: Float[Array, " contexts"]  # `_unit` at the start
    shares: Float[Array, " contexts"]  # of the rounds, as the table assumes them


@pytree
class Ladder(Table):
    """V on each rung. Past the last one, arms are ranked as `Lookahead` ranks them."""

    values: Float[Array, "rows contexts"]  # the cells of the first rung, then of the second, and so on
    policy: Int[Array, "rows contexts"]
    axes: Axes
    grid: Grid
    rungs: tuple[int, ...] = static()  # decisions made
    coordinates: tuple[tuple[int, int, float], ...] = static()  # each axis's context and arm, and its starting gap
    scale_free: bool = static()
    residual: float = static()

    def action_values(self, situation: Situation, step: Step) -> PerArm:
        belief, axes, live = situation.belief, self.axes, np.array(self.live)
        everywhere = _gaps(belief, axes.contexts, live)
        scale = jax.vmap(lambda gaps: _unit(gaps, self.scale_free))(everywhere) / axes.unit
        here: Gaps = jax.tree.map(lambda part: part[step.here], everywhere)
        point = jnp.sum(axes.projection * (everywhere.mean / scale[:, None] - axes.origin), (1, 2))

        weights, scores = axes.projection * everywhere.slope / scale[:, None], here.scores
        shared = jnp.sum(weights[..., None] * everywhere.scores.shared, (1, 2))
        own = jnp.sum(weights * jnp.sum(everywhere.scores.own * scores.own, -1), 1)
        pulls = block_of_pulls(scores, step.rounds_left - 1)
        spread = jnp.sqrt(jnp.maximum(scores.sd**2 + scores.noise / pulls, TINY))
        move = (jnp.sum(scores.shared[:, None] * shared, -1) + own.T) / spread[:, None]
        # The table cannot resolve a move within one cell. It takes a longer one, whose worth grows as its square.
        shrink = jnp.clip(jnp.abs(move / self.grid.spacing(point)).max(-1), 1e-30, 1)
        nodes, chances = normal_quadrature(_NODES)
        rung = jnp.minimum(jnp.sum(np.array(self.rungs) <= step.made), len(self.rungs) - 1)

        def value(at: Array) -> Array:
            return self.grid.read(jnp.asarray(self.values), at, rung * math.prod(self.grid.shape))

        successors = point + (move / shrink[:, None])[:, None] * nodes[:, None], chances
        lesson = backup(0, successors, lambda at: value(at) - value(point), self.discount, step.kernel)
        worth = here.mean + lesson / pulls * shrink**2 * (scale * step.share / axes.shares)[step.here]
        best = first(best_arms(worth, situation.available))
        worth = jnp.where(alike(scores, here.reward, best), jnp.sum(jnp.where(best, worth, 0)), worth)

        later = (step.rounds_left - 1) * step.share
        beyond = (step.made >= self.rungs[-1]) | ~jnp.isfinite(worth).all()
        return jnp.where(beyond, worth_of_arms(belief, situation.context, situation.available, later), worth)

    def describe(self, arms: Sequence[Any], contexts: Sequence[str]) -> xr.Dataset:
        coords: dict[str, Any] = {"round": np.array(self.rungs) + 1}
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
    """Back the values up from the last rung to the first."""
    settings, kernel, available = problem.settings, problem.kernel, np.array(problem.live)
    count, arms, rungs = len(kernel), available.size, _rungs(settings)
    pairs = count * arms
    refuse_if_large(f"the covariance of {arms} arms in {count} contexts", pairs**2, 256 * pairs**2, _INSTEAD)
    gaps = jax.tree.map(np.asarray, jax.jit(_gaps)(problem.belief, problem.contexts, available))
    shared, own = gaps.scores.shared.reshape(pairs, -1), gaps.scores.own.reshape(pairs, -1)
    covariance = shared @ shared.T + own @ own.T * np.tile(np.eye(arms), (count, count))
    # From the scores to each arm's reward less the mean over arms, in its context.
    centring = np.kron(np.eye(count), available[:, None] * (np.eye(arms) - available / available.sum()))
    to_gaps, origin = centring * gaps.slope.ravel(), centring @ gaps.mean.ravel()
    chosen, basis, projection = _directions(to_gaps @ covariance @ to_gaps.T, count)

    dimensions = len(chosen)
    points = settings.points or _POINTS.get(dimensions, _FEWEST_POINTS)
    cells = points**dimensions
    need = 8 * cells * (count * (len(rungs) + arms) + arms * _NODES * (dimensions + 2))
    what = f"a grid of {points} points in each of {dimensions} directions, on {len(rungs)} rungs"
    refuse_if_large(what, cells * count * len(rungs), need, _INSTEAD)

    shares, to_grid = long_run_shares(kernel, settings.first_rounds), projection @ to_gaps
    noise = np.clip(gaps.scores.noise.ravel(), TINY, 1 / TINY)
    root = np.sqrt(_PULLS_A_ROUND * np.outer(shares, available / available.sum()).ravel() / noise)
    strength, directions = np.linalg.eigh(root[:, None] * covariance * root)
    informed = (covariance * root) @ directions

    def after(pulls: float) -> np.ndarray:
        return covariance - (informed * pulls / (1 + pulls * np.maximum(strength, 0))) @ informed.T

    first_sd, last_sd = (
        np.sqrt(np.abs(np.sum(to_grid @ after(n) * to_grid, -1))) + TINY for n in (0, settings.first_rounds)
    )
    centre = np.clip(-projection @ origin, -2 * first_sd, 2 * first_sd)  # where the arms come closest to a tie
    reach = np.abs(centre) + settings.span * first_sd
    grid = Grid.around(centre, reach, np.minimum(np.sqrt(first_sd * last_sd), reach), points, settings.interpolate)
    level = np.sum(gaps.reward * gaps.leader, -1, keepdims=True) + gaps.mean
    rewards = (level.ravel() + grid.cells @ basis.T).reshape(cells, count, arms).transpose(1, 0, 2)
    rewards = np.where(available, rewards, -np.inf)

    forever = (
        np.linalg.inv(np.eye(count) - _discount(settings, rungs[-1]) * kernel) if not settings.horizon else 0 * kernel
    )
    values, policy = [forever @ rewards.max(-1)], [rewards.argmax(-1)]
    for made, following in problem.shown(list(zip(rungs[-2::-1], rungs[:0:-1], strict=True))):
        pulls, known, discount = following - made, after(made), _discount(settings, made)
        moves = (to_grid @ known / np.sqrt(np.abs(np.diag(known)) + noise / pulls)).T.reshape(count, arms, -1)
        paid = pulls if discount == 1 else (1 - discount**pulls) / (1 - discount)
        expected = np.linalg.matrix_power(kernel, pulls) @ values[-1]
        value, best = _sweep(grid, grid.cells, paid * rewards, moves, expected, discount**pulls)
        values.append(np.asarray(value))
        policy.append(np.asarray(best))

    # What is cut off is at most the worth of knowing every gap from the last rung on.
    doubt = math.sqrt(abs(np.trace(to_gaps @ after(rungs[-1]) @ to_gaps.T)))
    weight = math.prod(_discount(settings, a) ** (b - a) for a, b in zip(rungs, rungs[1:], strict=False))
    scale_free = bool(np.abs(basis @ projection @ origin - origin).max() <= _NEGLIGIBLE * first_sd.max())
    unit = jax.vmap(lambda gaps: _unit(gaps, scale_free))(gaps)
    axes = Axes(problem.contexts, projection.reshape(-1, count, arms), gaps.mean, unit, shares)
    return Ladder(
        problem.live,
        settings.gamma,
        jnp.asarray(np.concatenate(values[::-1], 1).T),
        jnp.asarray(np.concatenate(policy[::-1], 1).T.astype(np.int16)),
        jax.tree.map(jnp.asarray, axes),
        grid,
        rungs,
        tuple((*divmod(int(pair), arms), float(origin[pair])) for pair in chosen),
        scale_free,
        float(weight * doubt * forever.sum(-1).max()),
    )


@jax.jit
def _sweep(grid: Grid, cells: Array, rewards: Array, moves: Array, following: Array, discount: Array) -> Any:
    """One rung's values and policy, a context at a time. `following` is already averaged over the next context."""
    nodes, chances = normal_quadrature(_NODES)

    def one(context: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, move, table = context
        successors = cells[:, None, None] + move[:, None] * nodes[:, None], chances
        worth = backup(reward, successors, lambda at: grid.read(table[:, None], at)[..., 0], discount)
        return worth.max(-1), worth.argmax(-1)

    return jax.lax.map(one, (rewards, moves, following))


def _gaps(belief: Belief, contexts: Array, available: Bool[Array, " arms"]) -> Gaps:
    return jax.vmap(lambda context: gaps_to_leader(belief, context, jnp.asarray(available)))(contexts)


def _unit(gaps: Gaps, scale_free: bool) -> Array:
    """What a context's gaps are measured in, so that one table serves whatever level the rewards turn out to have.

    Where the arms can all tie, the table looks the same at every scale, and the noise of a pull can be the unit.
    """
    unit = gaps.at_leader(jnp.abs(gaps.slope) * (jnp.sqrt(gaps.scores.noise) if scale_free else 1))
    return jnp.where((unit > 0) & jnp.isfinite(unit), unit, 1)


def _directions(covariance: np.ndarray, contexts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A few gaps that determine the rest: their positions, the map from them to all gaps, and its inverse."""
    largest = np.diag(covariance).reshape(contexts, -1).max(-1).repeat(len(covariance) // contexts)
    weight = np.maximum(largest, 1e-12 * largest.max() + TINY) ** -0.5
    _, order, rank, _ = scipy.linalg.lapack.dpstrf(weight[:, None] * covariance * weight, _NEGLIGIBLE**2)
    chosen = np.sort(order[: max(rank, 1)] - 1)
    basis = np.linalg.lstsq(covariance[np.ix_(chosen, chosen)], covariance[chosen], rcond=None)[0].T
    return chosen, basis, np.linalg.pinv(weight[:, None] * basis) * weight


def _rungs(settings: Settings) -> tuple[int, ...]:
    """Numbers of decisions made, close together at the start and before a horizon."""
    end, rungs = settings.horizon or math.ceil(_REACH * settings.first_rounds), [0]
    while rungs[-1] < end:
        room = min(rungs[-1], end - rungs[-1]) if settings.horizon else rungs[-1]
        rungs.append(rungs[-1] + max(int(_GROWTH * room), 1))
    return tuple(rungs)


def _discount(settings: Settings, made: int) -> float:
    """An open-ended run plans for as many rounds again as it has made."""
    if settings.horizon or settings.discount is not None:
        return settings.gamma
    return 1 - 1 / max(made, settings.least_rounds)
