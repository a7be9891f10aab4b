"""Variational Gaussians at a few values of the hyperparameters, which carries their uncertainty into decisions.

Its evidence is about the *centred* parameters, those times their `Structure.scales`. So it keeps its meaning when a
spread that multiplies them moves.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits.beliefs.approximate import ApproximateBelief
from bayesbandits.beliefs.gaussian import Params, Quadratic, Scalar
from bayesbandits.beliefs.mixture import MixtureBelief
from bayesbandits.beliefs.normal import Marginal
from bayesbandits.beliefs.structure import Hyper, HyperEvidence, Structure
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference import hyper as hyperparameters
from bayesbandits.inference import hyper_slopes, laplace
from bayesbandits.inference.evidence import Summing
from bayesbandits.inference.protocol import Density
from bayesbandits.inference.variational import Variational, in_passes
from bayesbandits.jax_internals import FOR_LONG_LOOPS
from bayesbandits.linalg import times
from bayesbandits.numerics import compiled_method, normal_quadrature, padded_size, stratified_noise

_ONE = Variational()
# A belief with more numbers than this has a single component, since memory is then what limits it.
_MOST_NUMBERS = 2**20
# The least scattered nodes, which are also enough to place more.
_FEWEST = 16
_FEW_ROWS = 128
# The share of the hyperparameters' sd that `sample` draws smoothly, so that they do not come in a few values.
_SMOOTHING = 0.45


class Mixture(Summing[MixtureBelief, Quadratic]):
    """Each row updates every component and its weight. `refit` places the components anew."""

    name = "variational Gaussians"
    refits = True

    def prior(self, density: Density, arms: ArmTable) -> MixtureBelief:
        return self.started(arms, density.structure)

    @jax.jit(static_argnums=(0, 2))
    def started(self, arms: ArmTable, structure: Structure) -> MixtureBelief:
        """The prior belief."""
        central = laplace.Laplace().started(arms, structure, not _follows_slope(structure)).replace(inference=_ONE)
        return self._around(central, None, Quadratic.zero(central.gaussian.mean), HyperEvidence.none(structure.hypers))

    def update(self, belief: MixtureBelief, row: Rows) -> MixtureBelief:
        stacked, log_density = belief.each(lambda component: _ONE.updated(component, row))
        belief = belief.with_components(stacked, log_density)
        keeps_weights = belief.structure.has_many_hypers and belief.structure.indices == 1
        return _as_if_reweighted(belief, row, jax.nn.softmax(log_density)) if keeps_weights else belief

    def healthy(self, belief: MixtureBelief) -> Bool[Array, ""]:
        return belief.each(_ONE.healthy).all() & jnp.isfinite(belief.weights.sum())

    def drifted(self, belief: MixtureBelief) -> Bool[Array, ""]:
        return belief.has_drifted(_ONE.drifted)

    def refit(self, belief: MixtureBelief, rows: Rows | None, folded: Quadratic) -> MixtureBelief:  # type: ignore[override]
        # Only an outermost program takes options.
        is_inner = isinstance(belief.gained, jax.core.Tracer)
        return self._refitted(belief, rows, folded) if is_inner else _refitted(self, belief, rows, folded)

    def _refitted(self, belief: MixtureBelief, rows: Rows | None, folded: Quadratic) -> MixtureBelief:
        if rows is None:
            return _in_turn(belief, lambda each: _ONE.refit(each, None, _uncentred(each, folded)))
        central = laplace.at_mode(belief.leading, rows, folded, True, centred=True, retired=belief.retired)
        return self._around(central, rows, folded, belief.retired, belief.stacked.hyper)

    @compiled_method
    def forget(self, belief: MixtureBelief, factor: Array | float) -> MixtureBelief:
        faded = belief.replace(gained=belief.gained * factor, retired=belief.retired.scaled(factor))
        return _in_turn(faded, lambda each: _ONE.forget(each, factor))

    @compiled_method
    def reset_arms(self, belief: MixtureBelief, which: Bool[np.ndarray, " arms"]) -> MixtureBelief:
        return _in_turn(belief, lambda each: _ONE.reset_arms(each, which))

    @compiled_method
    def crediting_hypers(
        self, before: MixtureBelief, rows: Rows, folded: Quadratic, after: MixtureBelief, folded_after: Quadratic
    ) -> MixtureBelief:
        def lost(at: Array) -> Hyper:
            return hyper_slopes.slope(before.component(at), rows, folded) - hyper_slopes.slope(
                after.component(at), None, folded_after
            )

        slopes = jax.lax.map(lost, jnp.arange(len(before.gained)))
        return after.replace(
            retired=hyper_slopes.with_more(before.retired, before.stacked.hyper, before.weights, slopes)
        )

    @compiled_method
    def moved_to(self, belief: MixtureBelief, prior: MixtureBelief) -> MixtureBelief:
        moved = _in_turn(belief, lambda each: _ONE.moved_to(each, prior.leading))
        prior = prior.replace(retired=belief.retired)
        if len(prior.gained) == len(moved.gained):
            return prior.replace(stacked=moved.stacked, node_weights=moved.node_weights, gained=moved.gained)
        # A belief of the new size has another number of components. The likeliest serve until the next refit.
        kept = jnp.resize(jnp.argsort(-moved.weights), prior.gained.shape)
        return prior.replace(stacked=jax.tree.map(lambda part: part[kept], moved.stacked))

    @compiled_method
    def summarise(self, belief: MixtureBelief, rows: Rows) -> Quadratic:
        return _centred(belief.leading, _ONE.summarise(belief.leading, rows))

    @compiled_method
    def evidence(self, belief: MixtureBelief) -> Quadratic:
        return _centred(belief.leading, _ONE.evidence(belief.leading))

    @compiled_method
    def without_arms(self, belief: MixtureBelief, evidence: Quadratic, which: Bool[np.ndarray, " arms"]) -> Quadratic:
        leading = belief.leading
        return _centred(leading, _ONE.without_arms(leading, _uncentred(leading, evidence), which))

    def carried_to(self, belief: MixtureBelief, evidence: Quadratic, prior: MixtureBelief) -> Quadratic:
        return _ONE.carried_to(belief.leading, evidence, prior.leading)

    def reuses_positions(self, prior: MixtureBelief, wider: MixtureBelief) -> bool:
        return _ONE.reuses_positions(prior.leading, wider.leading)

    def fit_in_passes(
        self, belief: MixtureBelief, summarise_all: Callable[[MixtureBelief], Quadratic], start: MixtureBelief
    ) -> MixtureBelief:
        return in_passes(self, belief, summarise_all, start, lambda belief: belief.leading.gaussian)

    def sample(self, belief: MixtureBelief, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        which, within, smooth = jax.random.split(key, 3)
        at, weights, nodes = belief.drawn(which), belief.weights, jnp.asarray(belief.stacked.hyper)
        mean, noise = weights @ nodes, jax.random.normal(smooth, (max(nodes.shape),))
        if len(nodes) == 1:
            hyper = mean + times(root := belief.stacked.hyper_root[0], noise[: root.shape[1]])
        else:
            smoothing = (jnp.sqrt(weights) * noise[: len(nodes)]) @ (nodes - mean)
            hyper = mean + (1 - _SMOOTHING**2) ** 0.5 * (nodes[at] - mean) + _SMOOTHING * smoothing
        params, log_density = jax.tree.map(
            lambda part: part[at], belief.each(lambda each: each.gaussian.sample(within))
        )
        return *belief.structure.with_hyper(nodes[at], params, hyper), log_density

    def _around(
        self,
        central: ApproximateBelief,
        rows: Rows | None,
        folded: Quadratic,
        retired: HyperEvidence,
        earlier: Float[Array, "nodes hypers"] | None = None,
    ) -> MixtureBelief:
        """The mixture around a Laplace belief, which for a few hyperparameters is at their mode."""
        numbers = sum(part.size for part in jax.tree.leaves(central.gaussian))
        fit, first = laplace.fitter(central, rows, folded, True, retired), laplace.current_fit(central)

        # It is a long way from an inner product's mode to its fixed point, so all components share that walk.
        walks_once = central.structure.has_inner_product and rows is not None
        near = _ONE.from_mode(central, rows, _uncentred(central, folded)) if walks_once else None

        def component(hyper: Hyper) -> ApproximateBelief:
            if near is not None:
                return _ONE.refined(belief := near.replace(hyper=hyper), rows, _uncentred(belief, folded))
            found = fit(hyper, first)
            belief = central.replace(hyper=hyper, gaussian=found.gaussian, fitted=found.gaussian.mean)
            # Far in a tail the fit may fail.
            belief = jax.tree.map(functools.partial(jnp.where, jnp.isfinite(found.log_marginal)), belief, central)
            return _ONE.from_mode(belief, rows, _uncentred(belief, folded))

        def slope(hyper: Hyper) -> Hyper:
            return hyper_slopes.slope(component(hyper), rows, folded) + jax.grad(retired.at)(hyper)

        hypers, weights = central.hyper[None], np.ones(1)
        earlier, frozen = hypers if earlier is None else earlier, laplace.frozen_by(central, folded, True)
        if _follows_slope(central.structure):
            standard = _scattered_nodes(central.structure, numbers)
            # Few rows leave the marginal far from normal, and make each fit cheap.
            is_short = rows is not None and len(standard) > 1 and jnp.count_nonzero(rows.weight) <= _FEW_ROWS
            fewest = stratified_noise(_FEWEST, central.hyper.size)
            noise = jnp.where(is_short, standard, np.resize(fewest, (max(len(standard), len(fewest)), fewest.shape[1])))
            mean, sd = hyper_slopes.fitted(slope, earlier, noise, jnp.where(is_short, len(noise), len(fewest)), frozen)
            hypers = mean + sd * standard
            weights = np.full(len(hypers), 1 / len(hypers))
        elif numbers <= _MOST_NUMBERS:
            standard, weights = _nodes(central.hyper.size)
            levels = scipy.stats.norm.cdf(standard)
            hypers = hyperparameters.quantiles(fit, central.hyper, central.hyper_root, first, levels)
            hypers = jnp.where(frozen, central.hyper, hypers)
        stacked = jax.lax.map(lambda hyper: component(hyper).replace(arms=None), hypers)
        return MixtureBelief(
            central.arms, self, central.structure, stacked, jnp.asarray(weights), jnp.zeros(len(weights)), retired
        )


_refitted = jax.jit(Mixture._refitted, static_argnums=0, compiler_options=FOR_LONG_LOOPS)


def _as_if_reweighted(belief: MixtureBelief, row: Rows, weights: Array) -> MixtureBelief:
    """The belief with all components tilted, so that the row's index has the mean that these weights would give it."""
    play = belief.structure.weighted_play(belief.arms, row)[1]

    def marginal(component: ApproximateBelief) -> Marginal:
        return component.marginal(play, component.gaussian.block(row.arm))

    mean, variance = belief.each(lambda each: (marginal(each).mean[0], marginal(each).covariance[0, 0]))
    pull = jnp.nan_to_num((weights @ mean - mean.mean()) / variance.mean(), posinf=0, neginf=0)

    def tilted(component: ApproximateBelief) -> ApproximateBelief:
        _, on_shared, on_own = marginal(component).design
        gaussian = component.gaussian.tilted(row.arm, on_shared[0], on_own[0], pull, jnp.zeros(()))
        return component.replace(gaussian=gaussian, arms=None)

    return belief.replace(stacked=belief.each(tilted))


def _in_turn(belief: MixtureBelief, change: Callable[[ApproximateBelief], ApproximateBelief]) -> MixtureBelief:
    """The belief with each component changed. One at a time, as a batch of factorisations may deadlock."""
    stacked = jax.lax.map(lambda each: change(each.replace(arms=belief.arms)).replace(arms=None), belief.stacked)
    return belief.replace(stacked=stacked)


def _centred(component: ApproximateBelief, evidence: Quadratic) -> Quadratic:
    return evidence.of_scaled(jax.tree.map(jnp.reciprocal, component.structure.scales(component.hyper)))


def _uncentred(component: ApproximateBelief, evidence: Quadratic) -> Quadratic:
    return evidence.of_scaled(component.structure.scales(component.hyper))


def _follows_slope(structure: Structure) -> bool:
    """Whether the hyperparameters are too many for Laplace's marginal, or it may not exist, for want of curvature."""
    return structure.has_many_hypers or structure.has_inner_product


def _scattered_nodes(structure: Structure, numbers: int) -> np.ndarray:
    """Equally weighted points with the mean and variances of a standard normal.

    The more hyperparameters, the more points it takes to keep them from moving together by chance.
    """
    if numbers > _MOST_NUMBERS:
        return np.zeros((1, structure.hypers))
    pairs = min(64 if structure.hypers > 64 else 32 if structure.has_many_hypers else 0, _MOST_NUMBERS // numbers)
    return stratified_noise(max(2 * pairs, _FEWEST), structure.hypers)


def _nodes(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights with the mean and covariance of a standard normal."""
    if dimensions > 2:
        signs = scipy.linalg.hadamard(padded_size(dimensions + 1, 8))[:, -dimensions:]
        return signs.astype(float), np.full(len(signs), 1 / len(signs))
    nodes, weights = normal_quadrature(5 if dimensions == 1 else 3)
    grid = np.array(list(itertools.product(range(len(nodes)), repeat=dimensions)), int)
    return nodes[grid], weights[grid].prod(1)
