"""Sequential Monte Carlo: carry a cloud of points from one density to another (Del Moral, Doucet and Jasra, 2006).

The steps between densities are chosen on the host, in NumPy, so a model compiles only its density and its gradient.
Points are columns, which lets those be computed on many at once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float

Points = Float[np.ndarray, "parameters particles"]
PerPoint = Float[np.ndarray, " particles"]

# Each step between densities keeps this share of the effective sample. The last may keep less, which saves one.
_KEPT, _KEPT_AT_LAST = 0.4, 0.2
_MOST_STEPS = 2000
# Moves go on until the points are this little correlated with where they were, or for this many sweeps: on the way,
# and at the end.
_PASSING, _SETTLED = (0.5, 6), (0.25, 12)
# They go on, this many times over at most, while the mean log density still rises by this many of its sds.
_DRIFT, _MOST_WALKS = 0.15, 300
# Up to this many parameters, moves without a gradient are tried first.
_FEW = 10
_LEAPFROGS, _ACCEPTANCE = 5, 0.6
_DEGREES = 6


class Form(NamedTuple):
    """One choice of coordinates for the points."""

    # The log density at a share of the way, which is -inf where a point is impossible; and the same with its gradient.
    value: Callable[[Points, float], PerPoint]
    with_gradient: Callable[[Points, float], tuple[PerPoint, Points]]
    # From the usual coordinates to these, and back.
    enter: Callable[[Points], Points] = np.asarray
    leave: Callable[[Points], Points] = np.asarray


class Bridge(NamedTuple):
    """The densities from an old one, at a share of 0, to a new one, at 1. Their logs are linear in the share."""

    # Moves are tried in each, since a funnel in one may be round in another.
    forms: Sequence[Form]
    # The new log density less the old.
    change: Callable[[Points], PerPoint]


class Failed(ArithmeticError):
    """No point has a finite density."""


def carried(points: Points, bridge: Bridge, rng: np.random.Generator, settle: bool = True) -> Points:
    """Equally weighted points from the new density, given such points from the old.

    Without `settle`, they are moved only as much as is needed where more bridges will follow.
    """
    share, mover = 0.0, _Mover(bridge.forms, len(points), rng)
    with np.errstate(all="ignore"):
        for _ in range(_MOST_STEPS):
            change = bridge.change(points)
            step = _longest_step(change, 1 - share)
            share = 1.0 if step == 1 - share else share + step
            points = points[:, resampled(normalised(step * change), points.shape[1], rng)]
            points = mover.moved(points, share, *(_SETTLED if settle and share == 1 else _PASSING))
            if share == 1:
                # Any part of the cloud is then a sample of the whole.
                return points[:, rng.permutation(points.shape[1])]
    raise Failed


def normalised(log_weights: PerPoint) -> PerPoint:
    """Weights that sum to one. A log weight that is not finite gives none."""
    finite = np.isfinite(log_weights)
    if not finite.any():
        raise Failed
    weights = np.exp(np.where(finite, log_weights - log_weights[finite].max(), -np.inf))
    return weights / weights.sum()


def resampled(weights: PerPoint, count: int, rng: np.random.Generator) -> np.ndarray:
    """Positions drawn in proportion to the weights, by systematic resampling."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + rng.random()) * (ends[-1] / count)).clip(max=len(ends) - 1)


def _longest_step(change: PerPoint, most: float) -> float:
    def kept(step: float) -> float:
        return 1 / np.sum(normalised(step * change) ** 2) / np.isfinite(change).sum()

    if kept(most) >= _KEPT_AT_LAST:
        return most
    # Bisect the logarithm, since the first steps from a vague prior are minute.
    low, high = -700.0, np.log(most)
    while high - low > 0.05:
        middle = (low + high) / 2
        low, high = (middle, high) if kept(np.exp(middle)) >= _KEPT else (low, middle)
    return float(np.exp(low))


class _Mover:
    """Moves points in one form after another, and remembers what has worked."""

    def __init__(self, forms: Sequence[Form], size: int, rng: np.random.Generator) -> None:
        self._forms, self._rng = forms, rng
        self._step_sizes = np.tile([0.8, 1.2], (len(forms), 1)) / size**0.25
        self._left = np.zeros(len(forms))  # the correlation that each form's last moves left

    def moved(self, points: Points, share: float, goal: float, sweeps: int) -> Points:
        """Points that have forgotten their start, and no longer drift as a whole.

        Reweighting cannot foresee a region that no point has reached. Under a very vague prior the mass can move
        there at one stroke, and the cloud must then walk after it.
        """
        for number in range(_MOST_WALKS):
            points, drift = self._mixed(points, share, goal, sweeps)
            if drift < _DRIFT and number == 0:
                return points
            if drift < _DRIFT:
                break
        # Proposals no longer suit those that the walk has left far behind, so they would never catch up.
        values = self._forms[0].value(points, share)
        low, middle, high = np.quantile(values, [0.16, 0.5, 0.84])
        is_kept = values > middle - 10 - 2 * (high - low)
        return points[:, resampled(is_kept / is_kept.sum(), len(values), self._rng)]

    def _mixed(self, points: Points, share: float, goal: float, sweeps: int) -> tuple[Points, float]:
        left, drift = 1.0, 0.0
        for at in np.argsort(self._left, kind="stable").tolist():
            form = self._forms[at]
            chain = _Chain(form.enter(points), form, share, self._step_sizes[at], self._rng)
            self._left[at] = chain.mix(goal / left, sweeps)
            moved, drift = form.leave(chain.points), max(drift, chain.drift)
            points, left = np.where(np.isfinite(moved).all(0), moved, points), left * max(self._left[at], 0)
            if left < goal:
                break
        return points, drift


class _Shape(NamedTuple):
    """The centre and covariance of some columns, which a few far out in a heavy tail do not sway."""

    middle: Points
    unit: Points  # each row's spread
    root: Float[np.ndarray, "parameters parameters"]  # of the covariance, in those units

    @classmethod
    def of(cls, columns: Points) -> _Shape:
        low, middle, high = np.quantile(columns[:, :: columns.shape[1] // 512], [0.05, 0.5, 0.95], 1, keepdims=True)
        shape = cls(middle, np.maximum((high - low) / 3.3, 1e-12 * np.abs(middle) + 1e-150), np.empty(0))
        standard = shape.standardised(columns)
        root = np.linalg.cholesky(np.atleast_2d(np.cov(standard)) + 1e-12 * np.eye(len(columns)))
        return cls(middle + shape.unit * standard.mean(1, keepdims=True), shape.unit, root)

    def standardised(self, columns: Points) -> Points:
        return np.clip((columns - self.middle) / self.unit, -4, 4)


class _Chain:
    """Metropolis moves of all points at one density, with proposals that take their shape from the cloud.

    `step_sizes` are those of the two kinds of `_glide`. They are adapted in place.
    """

    def __init__(
        self, points: Points, form: Form, share: float, step_sizes: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.points, self._step_sizes, self._rng = points, step_sizes, rng
        self._form, self._share, (self._size, self._count) = form, share, points.shape
        self._values, self._shape = form.value(points, share), _Shape.of(points)
        self._first = self._shape.standardised(points[:, ::4])
        self._first_values, self._gradient = self._values, cast(Points | None, None)

    @property
    def drift(self) -> float:
        """How far the log density has risen on average, in its sds."""
        low, high = np.quantile(self._first_values, [0.16, 0.84])
        return np.clip((self._values - self._first_values) / ((high - low) / 2 + 0.1), -6, 6).mean()

    def mix(self, goal: float, sweeps: int) -> float:
        """Move until the points' correlation with their start falls to the goal, and return it.

        The sweeps are limited, since some points never leave their mode.
        """
        if self._size <= _FEW:
            jumps = True
            for sweep in range(sweeps):
                jumps = jumps and self._jump() > 0.08
                if (left := self._correlation()) < goal:
                    return left
                for leap in range(2):
                    self._leap(whole=leap == 0 and sweep % 3 == 2)
            if (left := self._correlation()) < (1 + goal) / 2:
                return left
        for sweep in range(sweeps):
            self._glide(by_curvature=sweep % 2 == 0)
            if sweep % 4 == 3:
                self._leap(whole=sweep % 8 == 3)
            if (left := self._correlation()) < goal or (2 * sweep >= sweeps and left > 0.85):
                break
        return left

    def _jump(self) -> float:
        """Propose a fresh point from a Student's t in the cloud's shape. Returns the share accepted."""
        rng, (middle, unit, root) = self._rng, self._shape
        here = np.linalg.inv(root) @ ((self.points - middle) / unit)
        there = rng.standard_normal(here.shape) * np.sqrt(_DEGREES / rng.chisquare(_DEGREES, self._count))
        odds = (_DEGREES + np.sum(there**2, 0)) / (_DEGREES + np.sum(here**2, 0))
        return self._offer(middle + unit * (root @ there), (_DEGREES + self._size) / 2 * np.log(odds))

    def _leap(self, whole: bool) -> None:
        """Propose a move along the difference of two other points (ter Braak, 2006). A whole one can change modes."""
        rng, count = self._rng, self._count
        others = self.points[:, rng.permutation(count)]
        length = 1.0 if whole else 2.38 / np.sqrt(2 * self._size) * np.exp(rng.uniform(-1.5, 0.5, count))
        self._offer(self.points + length * (others - np.roll(others, 1, 1)), 0.0)

    def _glide(self, by_curvature: bool) -> None:
        """Hamiltonian Monte Carlo. Step sizes vary widely, so that points in a funnel's neck move too.

        The cloud's own shape suits long, straight directions. Along a curved ridge it would freeze the narrow ones,
        so every other glide is shaped by the mean curvature, which is the covariance of the gradients.
        """
        rng, points, kind = self._rng, self.points, int(by_curvature)
        if self._gradient is None:
            self._gradient = self._form.with_gradient(points, self._share)[1]
        _, unit, root = _Shape.of(self._gradient) if by_curvature else self._shape
        # Where the density is flat in some direction, the cloud's spread has to bound the step.
        floor = 0.01 * np.diag(self._shape.unit[:, 0] ** -2.0 / unit[:, 0] ** 2).clip(max=1e200)
        root = np.linalg.inv(np.linalg.cholesky(root @ root.T + floor)).T / unit if by_curvature else unit * root
        step = self._step_sizes[kind] * np.exp(-rng.exponential(0.6, self._count))
        start = rng.standard_normal(points.shape)
        momentum = start + step / 2 * (root.T @ self._gradient)
        for left in reversed(range(_LEAPFROGS)):
            points = points + step * (root @ momentum)
            values, gradient = self._form.with_gradient(points, self._share)
            momentum += step * (1 if left else 0.5) * (root.T @ gradient)
        accepted = self._offer(points, np.sum(start**2 - momentum**2, 0) / 2, values, gradient)
        self._step_sizes[kind] = min(self._step_sizes[kind] * np.exp(1.5 * (accepted - _ACCEPTANCE)), 1.0)

    def _offer(
        self, points: Points, log_odds: PerPoint | float, values: PerPoint | None = None, gradient: Points | None = None
    ) -> float:
        values = self._form.value(points, self._share) if values is None else values
        taken = values - self._values + log_odds > -self._rng.standard_exponential(self._count)
        self.points, self._values = np.where(taken, points, self.points), np.where(taken, values, self._values)
        self._gradient = None if gradient is None else np.where(taken, gradient, self._gradient)  # type: ignore[arg-type]
        return taken.mean()

    def _correlation(self) -> float:
        """Of the parameter that has moved least."""
        first, now = self._first, self._shape.standardised(self.points[:, ::4])
        covariance = np.mean(first * now, 1) - first.mean(1) * now.mean(1)
        return np.max(covariance / (first.std(1) * now.std(1) + 1e-100))
