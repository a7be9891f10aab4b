"""The pooled method for normal outcomes, which also learns the priors' origin and unit and a noise for each arm."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from bayesbandits.beliefs.gaussian import Block, Gaussian, Params, Quadratic, Scalar
from bayesbandits.beliefs.mixture import MixtureBelief
from bayesbandits.beliefs.normal import NormalBelief
from bayesbandits.beliefs.pooled import Factors, PooledLinearBelief, Tally
from bayesbandits.beliefs.structure import Hyper, Structure
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference import spreads
from bayesbandits.inference.history import checked
from bayesbandits.inference.likelihood import expansion
from bayesbandits.inference.pooled import Pooled, PooledEvidence
from bayesbandits.inference.protocol import Draws
from bayesbandits.numerics import compiled_method

type Component = PooledLinearBelief

# An arm's variance has the pooled one as a prior that is worth this many rows. That starts from this sd, in units.
NOISE_ROWS, FIRST_NOISE = 2, 0.5
# An arm whose n outcomes are all equal gets a further sd of this many times their distance from the mean outcome,
# over n + 2. It is then played about 45 times, enough to find a prize that comes one time in ten.
_DOUBT = 32.0
_NO_SPAN, _UPPER_NEGATED = np.array([1e300, -1e300]), np.array([1, -1])
# No mean is known more finely than this, in units, or rounding would lose the priors beside the rows.
_FINEST = 3e-7
_ROWS_AT_ONCE, _MOST_PASSES = 1024, 4


@dataclasses.dataclass(frozen=True)
class PooledLinear(Pooled[PooledLinearBelief]):
    """Given the noise, the rows' evidence is exact. So each pass over them only fits the noise again."""

    noise_sd: float | None = None  # if it is known

    name = "Gaussian with learned spreads"

    @compiled_method
    def summarise(self, belief: MixtureBelief, rows: Rows) -> PooledEvidence:
        leading = self._leading(belief)
        return PooledEvidence(_expanded(leading, rows), jnp.zeros_like(leading.retired), _tally(leading, rows))

    @compiled_method
    def reset_arms(self, belief: MixtureBelief, which: Bool[np.ndarray, " arms"]) -> MixtureBelief:
        evidence, stacked = self.without_arms(belief, self.evidence(belief), which), cast(Component, belief.stacked)
        stacked = stacked.replace(extremes=jnp.where(which[:, None], _NO_SPAN, stacked.extremes))
        return self.refit(belief.replace(stacked=stacked), None, evidence)

    @compiled_method
    def moved_to(self, belief: MixtureBelief, prior: MixtureBelief) -> MixtureBelief:
        old, new = self._leading(belief), self._leading(prior)
        new = _rescaled(new, old.origin, old.unit).replace(span=old.span)
        new = new.replace(
            hyper=new.hyper.at[: old.hyper.size].set(old.hyper),
            extremes=new.extremes.at[: old.n_arms].set(old.extremes),
        )
        evidence = self.carried_to(belief, self.evidence(belief), prior)
        return self._mixed(self._given(new.replace(retired=old.retired), evidence), evidence.quadratic)

    def fit_in_passes(
        self, belief: MixtureBelief, summarise_all: Callable[[MixtureBelief], PooledEvidence], start: MixtureBelief
    ) -> MixtureBelief:
        """Each pass weights the rows by the noise that the one before has found, until that stays."""
        for number in range(_MOST_PASSES):
            leading = self._leading(start)
            if number and jnp.abs(jnp.log(leading.noise / leading.fitted_noise)).max() < 0.01:
                break
            start = start.replace(stacked=start.each(lambda each: _weighted(each, each.noise).replace(arms=None)))  # type: ignore[arg-type,attr-defined]
            start = checked(self.refit(start, None, self.evidence(belief) + summarise_all(start)))
        return start

    def sample(self, belief: MixtureBelief, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        first, second = jax.random.split(key)
        (hyper, params, log_density), leading = super().sample(belief, first), self._leading(belief)
        if leading.hierarchy.learns_noise:
            half = (leading.tally.count + NOISE_ROWS) / 2
            hyper = jnp.append(hyper, jnp.log(leading.noise * half) - jax.random.loggamma(second, half + 1))
        return hyper, params, log_density

    def draws(self, belief: MixtureBelief, key: PRNGKeyArray, count: int) -> Draws:
        values, leading = super().draws(belief, key, count).values, self._leading(belief)
        return Draws(values | {name: leading.unit * values[name] for name in leading.hierarchy.names})

    def scale(self, belief: MixtureBelief) -> tuple[float, float, float]:
        """The origin, the unit and the pooled noise sd that the priors have taken from the outcomes."""
        leading = self._leading(belief)
        return float(leading.origin), float(leading.unit), float(_pooled_noise(leading)) ** 0.5

    def without_doubt(self, belief: MixtureBelief) -> MixtureBelief:
        """The posterior of the model as it is stated, without the spread that arms get for equal outcomes."""
        stacked = cast(Component, belief.stacked)
        return belief.replace(stacked=stacked.replace(doubt=0 * stacked.doubt))

    def _first(self, arms: ArmTable, structure: Structure) -> Component:
        plain, zero, none = super()._first(arms, structure), jnp.zeros(()), jnp.zeros(len(arms.value))
        hierarchy = plain.hierarchy
        # Without an intercept, outcomes count from zero.
        span = jnp.asarray(_NO_SPAN if hierarchy.has_origin else np.zeros(2))
        noise = none + (hierarchy.noise_sd or FIRST_NOISE) ** 2
        hyper = plain.hyper.at[len(hierarchy.bounds) :].set(np.log(FIRST_NOISE**2))
        extremes, tally = none[:, None] + _NO_SPAN, Tally(none, none, none)
        fields: dict[str, Any] = {"extremes": extremes, "tally": tally, "absorbed": none, "noise": noise, "doubt": none}
        first = PooledLinearBelief(**vars(plain.replace(hyper=hyper)), origin=zero, span=span, unit=zero + 1, **fields)
        return _rescaled(first, zero, zero + (hierarchy.noise_sd or 1))

    def _updated(self, component: Component, row: Rows) -> tuple[Component, Scalar]:
        row, play = component.structure.weighted_play(component.arms, row)
        belief, is_arm = _spanning(component, row), jnp.arange(component.n_arms) == row.arm
        marginal = NormalBelief.marginal(belief, play, belief.gaussian.block(row.arm))
        noise, variance = belief.fitted_noise[row.arm], marginal.covariance[0, 0]
        weight, residual = row.weight / noise, jnp.where(row.weight == 0, 0, row.outcome - marginal.mean[0])
        _, on_shared, on_own = marginal.design
        gaussian = belief.gaussian.tilted(row.arm, on_shared[0], on_own[0], weight * residual, weight)
        growth = 1 + weight * variance
        sums = Tally(row.weight, row.weight * row.outcome, row.weight * residual**2 / growth)
        tally = jax.tree.map(lambda old, new: old + is_arm * new, belief.tally, sums)
        belief = _with_noise(belief.replace(gaussian=gaussian, seen=belief.seen + row.weight, tally=tally))
        drift = jnp.maximum(belief.drift, jnp.abs(jnp.log(belief.noise[row.arm] / noise)) > np.log(2))
        return belief.replace(drift=drift), -(weight * residual**2 / growth + jnp.log(growth)) / 2

    @compiled_method
    def _ready(self, belief: MixtureBelief, rows: Rows | None, folded: PooledEvidence) -> Component:
        centre = self._leading(belief).replace(retired=folded.retired)
        centre = centre if rows is None else _remembering(_spanning(centre, rows), rows, folded.weight)
        unit = _unit_of(centre, centre.span)
        first = spreads.first_factors(centre.hierarchy, centre.origin, unit)
        is_fixed = jax.tree.map(lambda group: group < 0, centre.hierarchy.group)
        return centre.replace(
            unit=unit, prior=jax.tree.map(jnp.where, Factors(is_fixed, is_fixed), first, centre.prior)
        )

    @compiled_method
    def _given(self, centre: Component, evidence: PooledEvidence) -> Component:
        centre = _tallied(super()._given(centre, evidence), evidence.sums)
        # The weights of the rows behind the evidence cannot change, but an arm that has none takes the noise of now.
        return _weighted(centre, jnp.where(centre.tally.count > 0, centre.fitted_noise, centre.noise))

    def _passed(self, centre: Component, rows: Rows, folded: PooledEvidence) -> tuple[Component, Quadratic, Scalar]:
        centre, evidence = _reweighted(centre, rows, folded.quadratic)
        centre, change = _retallied(spreads.propagated(centre, evidence, centre.unit), rows, folded.sums)
        return centre, evidence, change

    def _unit(self, component: Component) -> Scalar:
        return component.unit

    def _sums(self, component: Component) -> Tally:
        return component.tally

    def _drawn(self, component: Component, key: PRNGKeyArray) -> Params:
        first, second = jax.random.split(key)
        shared, root, blocks, _ = component.gaussian
        blocks = blocks._replace(root=component.widening[:, None, None] * blocks.root)
        shared, own = Gaussian(shared, root, blocks).sample(first)[0]
        # An arm's first parameter is its intercept, in a model that has doubt.
        return Params(shared, own.at[:, 0].add(component.doubt * jax.random.normal(second, component.doubt.shape)))


def _expanded(belief: Component, rows: Rows) -> Quadratic:
    return expansion(belief.structure, belief.arms, rows)(belief.hyper, belief.gaussian.mean)


@jax.jit
def _reweighted(belief: Component, rows: Rows, folded: Quadratic) -> tuple[Component, Quadratic]:
    """The belief that weights rows by the noise of now, and the evidence under those weights."""
    belief = _weighted(belief, belief.noise)
    return belief, _expanded(belief, rows).plus(folded)


@jax.jit
def _retallied(belief: Component, rows: Rows, folded: Tally) -> tuple[Component, Scalar]:
    """The belief with the noise that its residuals show, and how far that is from the weights."""
    belief = _tallied(belief, jax.tree.map(jnp.add, _tally(belief, rows), folded))
    return belief, 2 * jnp.abs(jnp.log(belief.noise / belief.fitted_noise)).max()


def _tally(belief: Component, rows: Rows) -> Tally:
    """The rows' sums, with residuals from the belief's mean."""
    structure, mean = belief.structure, belief.gaussian.mean

    def terms(row: Rows) -> Array:
        row, play = structure.weighted_play(belief.arms, row)
        residual = row.outcome - structure.index(belief.hyper, mean.shared, mean.own[row.arm], play)[0]
        return jnp.where(row.weight == 0, 0, row.weight * jnp.array([1, row.outcome, residual**2]))

    found = jax.lax.map(terms, rows, batch_size=_ROWS_AT_ONCE)
    return Tally._make(jax.ops.segment_sum(found, rows.arm, belief.n_arms).T)


def _tallied(belief: Component, tally: Tally) -> Component:
    """The belief with this tally. Each parameter that the rows determine has taken one variance out of it."""
    shared, own = belief.gaussian.variance.times(belief.prior.precision)
    fitted = jnp.sum(1 - own, 1) + jnp.sum(1 - shared) * tally.count / jnp.maximum(tally.count.sum(), 1e-300)
    absorbed = belief.fitted_noise * jnp.clip(fitted, 0, tally.count)
    # Evidence that is a difference may have a sum that is a little below zero.
    tally = tally._replace(count=jnp.maximum(tally.count, 0), squares=jnp.maximum(tally.squares, 0))
    return _with_noise(belief.replace(tally=tally, absorbed=absorbed))


def _pooled_noise(belief: Component) -> Scalar:
    """The range is only a first guess, as arms may lie far apart. Its weight halves with each spare row."""
    (low, high), count = belief.extremes.T, belief.tally.count
    weight = 0.5 ** jnp.minimum(jnp.sum((high > low) * jnp.maximum(count - belief.structure.own, 0)), 200)
    squares = weight * (FIRST_NOISE * belief.unit) ** 2 + jnp.sum(belief.tally.squares + belief.absorbed)
    return squares / (weight + count.sum())


def _with_noise(belief: Component) -> Component:
    """The belief with the noise and the doubt that its tally gives."""
    if not belief.hierarchy.learns_noise:
        return belief
    count, total, squares = belief.tally
    noise = (NOISE_ROWS * _pooled_noise(belief) + squares + belief.absorbed) / (NOISE_ROWS + count)
    noise = jnp.maximum(noise, (1 + count) * (_FINEST * belief.unit) ** 2)
    if not belief.hierarchy.has_origin:
        return belief.replace(noise=noise)
    low, high = belief.extremes.T
    is_equal, is_repeated = low == high, count > 1.5
    # A single outcome other than zero is suspect only as far as other arms have repeated theirs.
    ties = (1 + jnp.sum(is_equal & is_repeated)) / (1 + jnp.sum(is_repeated))
    distance = jnp.where(is_equal, jnp.abs(low - total.sum() / jnp.maximum(count.sum(), 1e-300)), 0)
    distance *= jnp.where(is_repeated | (low == 0), 1, ties**2) * belief.has_unit
    return belief.replace(noise=noise, doubt=_DOUBT * distance / (count + 2))


def _weighted(belief: Component, noise: Array) -> Component:
    """The belief that weights rows by these variances."""
    if not belief.hierarchy.learns_noise:
        return belief
    return belief.replace(hyper=belief.hyper.at[len(belief.hierarchy.bounds) :].set(jnp.log(noise)))


def _unit_of(belief: Component, span: Array) -> Scalar:
    half, noise_sd = (span[1] - span[0]) / 2, belief.hierarchy.noise_sd
    return jnp.where(half > 0, half, 1) if noise_sd is None else jnp.maximum(half, noise_sd)


def _spanning(belief: Component, rows: Rows) -> Component:
    """The belief with spans that cover these rows, or this single one.

    While all outcomes are equal, its origin and unit only hold a place, so it takes those of the first that differ.
    """
    outcome, arm, counted = jnp.ravel(rows.outcome), jnp.ravel(rows.arm), jnp.ravel(rows.weight) > 0
    # With the upper end negated, one minimum widens both ends.
    ends = jnp.where(counted[:, None], outcome[:, None], _NO_SPAN) * _UPPER_NEGATED
    if len(arm) == 1:
        own = jnp.where((jnp.arange(belief.n_arms) == arm)[:, None], ends, _NO_SPAN[0])
    else:
        own = jax.ops.segment_min(ends, arm, belief.n_arms)
    extremes = jnp.minimum(belief.extremes * _UPPER_NEGATED, own) * _UPPER_NEGATED
    span = jnp.minimum(belief.span * _UPPER_NEGATED, ends.min(0)) * _UPPER_NEGATED
    is_empty = belief.span[0] > belief.span[1]
    origin = jnp.where(is_empty & counted.any(), outcome[jnp.argmax(counted)], belief.origin)
    unit = jnp.where(belief.has_unit, belief.unit, _unit_of(belief, span))
    return _rescaled(belief, origin, unit).replace(span=span, extremes=extremes)


def _remembering(belief: Component, rows: Rows, folded_weight: Scalar) -> Component:
    """The belief with the span of the outcomes that it has not forgotten, if these rows are nearly all of those."""
    freshness = jnp.where(rows.weight > 0, rows.weight / rows.count, 0)
    outcome, total = jnp.where(rows.weight > 0, rows.outcome, 0), rows.weight.sum()
    mean = jnp.sum(rows.weight * outcome) / total
    faded = mean + (outcome - mean) * jnp.sqrt(freshness / freshness.max())
    span = jnp.stack([faded.min(), faded.max()])
    is_usable = (
        (folded_weight < 1e-3 * total) & (span[1] - span[0] > 1e-9 * jnp.abs(mean)) & belief.hierarchy.has_origin
    )
    span = jnp.where(is_usable, span, belief.span)
    return belief.replace(span=span, origin=jnp.where(is_usable, jnp.clip(belief.origin, *span), belief.origin))


def _rescaled(belief: Component, origin: Scalar, unit: Scalar) -> Component:
    """A belief that has no residual yet, in another origin and unit."""
    ratio, (precision, pull) = unit / belief.unit, belief.prior
    shift = jax.tree.map(lambda mask: mask * (origin - belief.origin), belief.hierarchy.anchored)
    shared, root, blocks, _ = belief.gaussian
    blocks = Block(blocks.offset - jnp.sum(blocks.slope * shift.shared, -1), blocks.slope, ratio * blocks.root)
    gaussian = Gaussian(shared + shift.shared, ratio * root, blocks)
    prior = jax.tree.map(lambda part: part / ratio**2, Factors(precision, pull.plus(precision.times(shift))))
    belief = belief.replace(gaussian=gaussian, prior=prior, fitted=belief.fitted.plus(shift), origin=origin, unit=unit)
    if not belief.hierarchy.learns_noise:
        return belief
    hyper = belief.hyper + 2 * jnp.log(ratio) * (np.arange(belief.hyper.size) >= len(belief.hierarchy.bounds))
    return belief.replace(hyper=hyper, noise=belief.noise * ratio**2, absorbed=belief.absorbed * ratio**2)
