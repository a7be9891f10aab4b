"""Exact backward induction over the successes and failures of Beta-Bernoulli arms.

A state's 2K counts are held as their partial sums p₁ ≤ … ≤ p₂ₖ, and its row is Σᵢ C(pᵢ + i - 1, i). That numbers the
states without gaps, in the order of their total.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from bayesbandits.beliefs.protocol import PerArm
from bayesbandits.data.records import Label
from bayesbandits.numerics import pytree, static
from bayesbandits.planners.backup import BetaArm, backup
from bayesbandits.planners.beta_index import BetaIndex, table_for
from bayesbandits.planners.gittins import beta_indices
from bayesbandits.planners.protocol import Situation
from bayesbandits.planners.value_iteration.problem import Problem, Step, Table, refuse_if_large

# Without a horizon the lattice has no end. It is cut at this total discount, or at this many states.
_TAIL, _OPEN_STATES, _LEAST_DEPTH = 1e-5, 2**21, 16
_STATES_DESCRIBED = 2**20


@pytree
class Lattice(Table):
    """V for every way that `depth` pulls can go. Off the lattice, arms are ranked by their Gittins index."""

    values: Float[Array, "states contexts"]
    policy: Int[Array, "described contexts"]
    index: BetaIndex
    origin: tuple[float, ...] = static()  # each live arm's two Beta parameters at the start
    depth: int = static()
    trusted: int = static()  # the deepest layer at which the table decides
    residual: float = static()

    def action_values(self, situation: Situation, step: Step) -> PerArm:
        belief, live = situation.belief, np.flatnonzero(self.live)
        a, b = (shapes[live] for shapes in belief.beta_counts())  # type: ignore[union-attr]
        learned = jnp.stack([b, a], -1).ravel() - np.array(self.origin)
        counts = jnp.round(learned).astype(int)
        # Forgetting makes counts fractional, and a late outcome leaves fewer rounds than its layer stands for.
        on_lattice = jnp.all((jnp.abs(learned - counts) < 1e-6) & (counts >= 0)) & (counts.sum() <= self.trusted)
        on_lattice &= (counts.sum() + step.rounds_left == self.depth + 1) | (self.discount < 1)

        later = np.triu(np.ones((counts.size,) * 2, int))
        sums = jnp.clip(jnp.sum(later * counts[:, None], 0), 0, self.depth)
        terms = jnp.asarray(_row_terms(counts.size, self.depth + 1))[
            np.arange(counts.size), sums + np.arange(2)[:, None]
        ]
        rows = (terms[0].sum() + jnp.sum(later * (terms[1] - terms[0]), -1)).reshape(-1, 2)
        successors = rows, BetaArm(a, b).successors()[1]
        reward = belief.moments(situation.context).mean[live]
        discount = jnp.where(counts.sum() < self.depth, self.discount, 0)
        exact = backup(reward, successors, jnp.asarray(self.values).__getitem__, discount, step.kernel)
        indices = beta_indices(self.index, belief, situation.context, step.rounds_left)
        return jnp.where(on_lattice, exact[np.maximum(np.cumsum(self.live) - 1, 0)], indices)

    def describe(self, arms: Sequence[Label], contexts: Sequence[str]) -> xr.Dataset:
        size, shown = len(self.origin), len(self.policy)
        depth = next(depth for depth in range(self.depth + 1) if math.comb(depth + size, size) == shown)
        counts = np.diff(_partial_sums(size, depth), axis=0, prepend=0).astype(np.int16)
        table, each = ("state", "context"), ("state", "arm")
        values = np.asarray(self.values)[:shown]
        return xr.Dataset(
            {
                "value": (table, values),
                "policy": (table, np.asarray(self.policy)),
                "start_value": ("context", values[0]),
                "residual": self.residual,
            },
            {"successes": (each, counts[1::2].T), "failures": (each, counts[::2].T)},
            {"table": "lattice", "sweeps": self.depth + 1, "states": self.values.size},
        )


def solve_lattice(problem: Problem) -> Lattice:
    """Back the values up from the last layer of counts to the first."""
    settings, belief, live = problem.settings, problem.belief, np.flatnonzero(problem.live)
    size, rounds, kernel = 2 * len(live), settings.first_rounds, problem.kernel
    discount = 1.0 if settings.horizon else 1 - 1 / rounds
    depth = settings.horizon - 1 if settings.horizon else _open_depth(size, discount, len(kernel))
    states = math.comb(depth + size, size)
    need = 9 * states * len(kernel) + 8 * (size + 6 * len(kernel)) * math.comb(depth + size - 1, size - 1)
    instead = "bb.Gittins, which is all but optimal on Bernoulli arms, or a shorter horizon"
    refuse_if_large(f"every outcome of {depth + 1:,} pulls of {len(live)} arms", states * len(kernel), need, instead)

    a, b = (np.asarray(shapes) for shapes in belief.beta_counts())  # type: ignore[union-attr]
    # A reward is linear in its arm's rate, so the rates 0 and 1 give it.
    rewards = jax.jit(jax.vmap(belief.rewards, (0, None)))
    none, all_ = (np.asarray(rewards(problem.contexts, np.full(a.size, logit)))[:, live] for logit in (-100.0, 100.0))
    sums, terms = _partial_sums(size - 1, depth), _row_terms(size, depth + 1)
    counts, moves = np.diff(sums, axis=0, prepend=0), np.zeros((size, sums.shape[1]), np.int32)
    for term in reversed(range(size - 1)):
        moves[term] = moves[term + 1] + np.diff(terms[term])[sums[term]]
    moves += np.arange(sums.shape[1], dtype=np.int32)

    values, policy = np.empty((states, len(kernel))), np.zeros((states, len(kernel)), np.int16)
    for pulls in problem.shown(range(depth, -1, -1)):
        start, stop = terms[-1, pulls], terms[-1, pulls + 1]
        layer = [*counts[:, : stop - start], pulls - sums[-1, : stop - start]]
        best, following = np.full((len(kernel), stop - start), -np.inf), values[stop:]
        for arm, position in enumerate(live):
            here = BetaArm(a[position] + layer[2 * arm + 1], b[position] + layer[2 * arm])
            worth = none[:, [arm]] + (all_ - none)[:, [arm]] * here.mean
            if pulls < depth:
                successors = moves[2 * arm : 2 * arm + 2, : stop - start].T, here.successors()[1]
                worth = backup(worth, successors, following.__getitem__, discount, kernel[:, None])
            policy[start:stop].T[worth > best + 1e-12] = position
            best = np.maximum(best, worth)
        # Where an endless lattice is cut, learning stops and the best arm is played for ever.
        values[start:stop] = (
            best
            if pulls < depth or settings.horizon
            else np.linalg.solve(np.eye(len(kernel)) - discount * kernel, best)
        ).T

    shown = terms[-1, np.searchsorted(terms[-1], max(_STATES_DESCRIBED // size * 4, 1), "right") - 1]
    trusted = depth if settings.horizon else depth - math.ceil(max(depth, rounds) / 2)
    # Cutting the lattice loses at most the value of knowing every rate from then on.
    doubt = np.abs(all_ - none).max(0) * np.sqrt(a * b / (a + b + 1))[live] / (a + b)[live]
    residual = 0.0 if settings.horizon else discount**depth * rounds * float(np.linalg.norm(doubt))
    origin = tuple(np.stack([b, a], -1)[live].ravel().tolist())
    index = table_for(a, b, settings.discount)
    tables = jnp.asarray(values), jnp.asarray(policy[:shown])
    return Lattice(problem.live, discount, *tables, index, origin, depth, trusted, residual)


def _open_depth(size: int, discount: float, contexts: int) -> int:
    wanted = math.ceil(math.log(_TAIL) / math.log(max(discount, _TAIL)))
    depth = min(wanted, _LEAST_DEPTH)
    while depth < wanted and contexts * math.comb(depth + 1 + size, size) <= _OPEN_STATES:
        depth += 1
    return depth


def _row_terms(size: int, depth: int) -> Int[np.ndarray, "size sums"]:
    """C(p + i - 1, i), for i from 1 to `size` and p from 0 to `depth`."""
    return np.array([[math.comb(total + i, i + 1) for total in range(depth + 1)] for i in range(size)])


def _partial_sums(size: int, depth: int) -> Int[np.ndarray, "size states"]:
    """All rising sequences of `size` whole numbers up to `depth`, in the order of their rows."""
    terms, rest = _row_terms(size, depth), np.arange(math.comb(depth + size, size))
    sums = np.empty((size, rest.size), np.int16)
    for term in reversed(range(size)):
        sums[term] = np.searchsorted(terms[term], rest, "right") - 1
        rest -= terms[term, sums[term]]
    return sums
