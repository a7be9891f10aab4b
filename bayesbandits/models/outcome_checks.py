"""Which outcomes a NumPyro model can have, and which it cannot learn from. This runs on the host."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayesbandits.beliefs.structure import Play
from bayesbandits.data import cells
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.history import chunks
from bayesbandits.models.analysis.densities import Range
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.traced import TracedModel
from bayesbandits.models.base import Impossible
from bayesbandits.numerics import in_float64

# Some numbers about a play, given the place of an outcome.
type _Measure = Callable[[Joint, int, Play], Array]


class OutcomeChecks:
    """The checks of one model on one table of arms. Ranges that are fixed need no compiled call."""

    def __init__(self, traced: TracedModel, arms: ArmTable) -> None:
        self._traced, self._arms = traced, arms
        joint, self._several = traced.joint, len(traced.joint.outcomes) > 1
        self._fixed = [self._fixed_range(at) for at in range(len(joint.outcomes))]
        terms = [*zip(joint.stated.likelihood.laws, joint.stated.scales, strict=True), *joint.stated.likelihood.factors]
        self._read = [joint.read_outcomes(term) for term in terms]

    def problem(self, context: np.ndarray, arm: int, value: float, outcome: float) -> str | None:
        """Why a model's only outcome is impossible, or None."""
        if (possible := self._fixed[0]) is not None:
            return None if possible.holds(float(outcome)) else f"must be {possible}"
        impossible = self.first_impossible(Rows.of(*(np.array([part]) for part in (context, arm, value, outcome))))
        return None if impossible is None else impossible.problem

    def possible(self, rows: Rows) -> Bool[np.ndarray, "rows outcomes"]:
        """Whether each outcome is possible. Of several, so is one that is absent, and any number that is masked."""
        found = np.empty(rows.outcomes.shape, bool)
        for at, (fixed, outcome) in enumerate(zip(self._fixed, np.asarray(rows.outcomes).T, strict=True)):
            with np.errstate(invalid="ignore"):
                holds = (fixed or self._range_at(at, rows)).holds(outcome) | (self._several & np.isnan(outcome))
            if fixed is None:
                # The range of a row that lacks a needed number would rest on a stand-in, and it is not learned anyway.
                holds |= np.isnan(rows.context[:, list(self._joint.needed_columns)]).any(-1) & np.isfinite(outcome)
            if self._several and at not in self._joint.unscored and not holds.all():
                weight = self._measured(_weight, at, rows.take(~holds))[:, 0]
                holds[~holds] = (weight == 0) & (np.abs(outcome[~holds]) < 1e100)
            found[:, at] = holds
        return found

    def first_impossible(self, rows: Rows) -> Impossible | None:
        """The first outcome in these rows that is not `possible`."""
        for row, at in np.argwhere(~self.possible(rows))[:1].tolist():
            possible = self._fixed[at] or self._range_at(at, rows.take(slice(row, row + 1))).plain()
            name = self._joint.outcomes[at] if self._several else "outcome"
            problem = f"must be {possible}" + ", or be left empty" * self._several
            return Impossible(row, name, rows.outcomes.item(row, at), problem)
        return None

    def warn_of_stranded(self, rows: Rows) -> None:
        """Say so if an outcome that is there cannot be learned from, because its term reads one that is absent."""
        absent, names = np.isnan(rows.outcomes), (*self._joint.outcomes, *self._joint.row_factors)
        for term, read in enumerate(self._read if self._several else ()):
            # A factor is missed only if it reads some outcome that is there.
            own = [term] if term < absent.shape[1] else read
            suspects = absent[:, read].any(1) & ~absent[:, own].all(1)
            if suspects.any() and self._measured(_stranded, term, rows.take(suspects)).any():
                lacking = [names[at] for at in read if absent[suspects, at].any()]
                warnings.warn(
                    f"{names[term]!r} is not learned from in rows that lack {cells.listed(lacking)}, since it reads "
                    f"that outcome; pass {cells.listed(lacking)} in those rows too",
                    stacklevel=2,
                )

    @property
    def _joint(self) -> Joint:
        # Not an attribute, since a model is pickled with its checks, and a program cannot be.
        return self._traced.joint

    @in_float64
    def _fixed_range(self, at: int) -> Range | None:
        """An outcome's possible values, or None if they depend on the context, the arm or another outcome."""
        joint = self._joint
        if joint.reads_play(joint.stated.ranges[at]):
            return None
        possible = joint.fixed_range(at)
        if possible.whole or np.isinf(possible[:2]).all():
            return possible
        outcomes = np.zeros((1, len(joint.outcomes)))
        typical = Rows.of(joint.schema.typical[None], np.zeros(1, int), self._arms.value[:1], outcomes)
        found = self._range_at(at, typical).plain()
        return possible._replace(has_lower=found.has_lower, has_upper=found.has_upper)

    def _range_at(self, at: int, rows: Rows) -> Range:
        lower, upper, whole, *closed = self._measured(_range, at, rows).reshape(-1, len(Range._fields)).T
        return Range(lower, upper, bool(whole.all()), *np.array(closed, bool))

    @in_float64
    def _measured(self, measure: _Measure, at: int, rows: Rows) -> Float[np.ndarray, "rows numbers"]:
        found = [_over_rows(self._traced, measure, at, self._arms, piece) for piece in chunks(rows)]
        return np.vstack(found or [np.empty((0, 1))])[: len(rows.arm)]


def _range(joint: Joint, at: int, play: Play) -> Array:
    return jnp.array(joint.closed_range(at, play), float)


def _weight(joint: Joint, at: int, play: Play) -> Array:
    return joint.at(joint.stated.likelihood.weights[at], {}, play)[None]


def _stranded(joint: Joint, term: int, play: Play) -> Array:
    return joint.at(joint.stated.stranded[term], {}, play)[None]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _over_rows(traced: TracedModel, measure: _Measure, at: int, arms: ArmTable, rows: Rows) -> Array:
    def one(row: Rows) -> Array:
        play = traced.structure.weighted_play(arms, row._replace(arm=row.arm.astype(int)))[1]
        return measure(traced.joint, at, play)

    return jax.vmap(one)(rows)
