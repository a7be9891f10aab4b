"""The method of the built-in pooled models: a variational Gaussian whose spreads are integrated out.

The rows are reduced to a quadratic, and the spreads are then fitted to that alone. So a refit passes over the rows a
few times, where `Mixture` passes over them for every value of the spreads that it tries.
"""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from bayesbandits.beliefs.gaussian import Params, Quadratic, Scalar
from bayesbandits.beliefs.mixture import MixtureBelief
from bayesbandits.beliefs.pooled import OverSpreads, PooledBelief
from bayesbandits.beliefs.structure import Hyper, HyperEvidence, Structure
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference import spreads
from bayesbandits.inference.evidence import Summing
from bayesbandits.inference.newton import python_loop
from bayesbandits.inference.protocol import Density
from bayesbandits.inference.variational import Variational, in_passes
from bayesbandits.numerics import compiled_method, in_float64, pytree

# The rows are expanded again until the belief moves by less than this many sds.
_SETTLED, _MOST_PASSES = 0.3, 8
# An effect that has moved by this many of its prior's sds calls the spreads into question.
_SURPRISE = 3.0

# A component, its evidence, how far from settled it is, and the number of passes so far.
type _Passes[C] = tuple[C, Quadratic, Array, int]


@pytree
class PooledEvidence:
    """What rows say of the parameters, what retired arms said of the spreads, and any other sums over the rows."""

    quadratic: Quadratic
    retired: OverSpreads
    sums: PyTree = None

    @property
    def weight(self) -> Scalar:
        """The rows' total weight."""
        return self.quadratic.weight

    @in_float64
    def __add__(self, other: PooledEvidence) -> PooledEvidence:
        rest = jax.tree.map(jnp.add, (self.retired, self.sums), (other.retired, other.sums))
        return PooledEvidence(self.quadratic + other.quadratic, *rest)

    @in_float64
    def __mul__(self, factor: Array | float) -> PooledEvidence:
        rest = jax.tree.map(lambda part: factor * part, (self.retired, self.sums))
        return PooledEvidence(self.quadratic * factor, *rest)


class GivenFactors(Variational):
    """The method of one component."""

    def log_prior(self, belief: PooledBelief) -> Quadratic:  # type: ignore[override]
        return belief.prior.around(belief.gaussian.mean)

    def _truncation(self, belief: PooledBelief) -> float:  # type: ignore[override]
        # Added curvature counts against a wide spread, and the more so the more effects there are.
        return 0.4 if spreads.mixed_groups(belief) else 0.1


GIVEN_FACTORS = GivenFactors()


class Pooled[C: PooledBelief](Summing[MixtureBelief, PooledEvidence]):
    """Each row updates every component and its weight. `refit` fits the spreads again."""

    name = "variational Gaussian with learned spreads"
    refits = True

    def prior(self, density: Density, arms: ArmTable) -> MixtureBelief:
        return self._started(arms, density.structure)

    def update(self, belief: MixtureBelief, row: Rows) -> MixtureBelief:
        def updated(component: C) -> tuple[C, Scalar]:
            component, log_density = self._updated(component, row)
            offset, slope, _ = component.gaussian.block(row.arm)
            move = offset + jnp.sum(slope * component.gaussian.shared, -1) - jnp.asarray(component.fitted.own)[row.arm]
            surprise = jnp.sum(move**2 * jnp.asarray(component.prior.precision.own)[row.arm] > _SURPRISE**2)
            return component.replace(drift=jnp.maximum(component.drift, surprise)), log_density

        return belief.with_components(*belief.each(updated))  # type: ignore[arg-type]

    def healthy(self, belief: MixtureBelief) -> Bool[Array, ""]:
        return belief.each(GIVEN_FACTORS.healthy).all() & jnp.isfinite(belief.weights.sum())

    def drifted(self, belief: MixtureBelief) -> Bool[Array, ""]:
        return belief.has_drifted(GIVEN_FACTORS.drifted)

    def refit(self, belief: MixtureBelief, rows: Rows | None, folded: PooledEvidence) -> MixtureBelief:  # type: ignore[override]
        """Its parts are compiled apart, so that a longer buffer of rows compiles only those that read rows."""
        centre = self._ready(belief, rows, folded)
        if rows is None:
            return self._mixed(self._given(centre, folded), folded.quadratic)

        def again(state: _Passes[C]) -> _Passes[C]:
            return *self._passed(state[0], rows, folded), state[3] + 1

        def unsettled(state: _Passes[C]) -> Array:
            return (state[2] > _SETTLED) & (state[3] < _MOST_PASSES)

        loop = jax.lax.while_loop if isinstance(centre.seen, jax.core.Tracer) else python_loop
        centre, evidence, *_ = loop(unsettled, again, (centre, folded.quadratic, jnp.asarray(np.inf, float), 0))
        return self._mixed(centre.replace(drift=np.zeros(())), evidence)

    @compiled_method
    def summarise(self, belief: MixtureBelief, rows: Rows) -> PooledEvidence:
        leading = self._leading(belief)
        return PooledEvidence(GIVEN_FACTORS.summarise(leading, rows), jnp.zeros_like(leading.retired))

    @compiled_method
    def evidence(self, belief: MixtureBelief) -> PooledEvidence:
        leading = self._leading(belief)
        return PooledEvidence(GIVEN_FACTORS.evidence(leading), leading.retired, self._sums(leading))

    @compiled_method
    def without_arms(
        self, belief: MixtureBelief, evidence: PooledEvidence, which: Bool[np.ndarray, " arms"]
    ) -> PooledEvidence:
        leading = self._leading(belief)
        (shared, own), unit = leading.gaussian.mean, self._unit(leading)
        theirs = Params(jnp.zeros_like(shared), jnp.broadcast_to(which[:, None], own.shape))
        retired = evidence.retired + spreads.log_likelihood(leading, unit, theirs)
        sums = jax.tree.map(lambda part: part * ~which, evidence.sums)
        return PooledEvidence(GIVEN_FACTORS.without_arms(leading, evidence.quadratic, which), retired, sums)

    @compiled_method
    def carried_to(self, belief: MixtureBelief, evidence: PooledEvidence, prior: MixtureBelief) -> PooledEvidence:
        quadratic = GIVEN_FACTORS.carried_to(self._leading(belief), evidence.quadratic, self._leading(prior))
        sums = jax.tree.map(lambda part: jnp.pad(part, (0, prior.n_arms - belief.n_arms)), evidence.sums)
        return PooledEvidence(quadratic, evidence.retired, sums)

    def fit_in_passes(
        self, belief: MixtureBelief, summarise_all: Callable[[MixtureBelief], PooledEvidence], start: MixtureBelief
    ) -> MixtureBelief:
        return in_passes(self, belief, summarise_all, start, lambda belief: belief.leading.gaussian)

    def sample(self, belief: MixtureBelief, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        which, within, levels = jax.random.split(key, 3)
        at, marginals = belief.drawn(which), self._leading(belief).spreads
        params = jax.tree.map(lambda part: part[at], belief.each(lambda each: self._drawn(each, within)))  # type: ignore[arg-type]
        shares = jax.vmap(spreads.quantiles)(marginals, jax.random.uniform(levels, (len(marginals),)))
        return jax.scipy.special.logit(jnp.minimum(shares, 1 - 1e-9)), params, jnp.zeros(())

    @jax.jit(static_argnums=(0, 2))
    def _started(self, arms: ArmTable, structure: Structure) -> MixtureBelief:
        """Without rows, each component is its own factors, so nothing need be fitted."""
        return self._mixed(self._first(arms, structure), None)

    def _first(self, arms: ArmTable, structure: Structure) -> C:
        assert structure.hierarchy is not None
        factors, zero = spreads.first_factors(structure.hierarchy, 0.0, 1.0), jnp.zeros(())
        gaussian, flat = factors.normal(), jnp.zeros((len(structure.hierarchy.bounds), len(spreads.EDGES) - 1))
        first = PooledBelief(
            arms,
            GIVEN_FACTORS,
            structure,
            gaussian,
            hyper=jnp.zeros(structure.hypers),
            seen=zero,
            hyper_root=jnp.zeros((structure.hypers, 0)),
            fitted=gaussian.mean,
            prior_variance=gaussian.variance._replace(own=gaussian.variance.own[:1]),
            drift=zero,
            prior=factors,
            spreads=flat + spreads.LOG_PRIOR,
            retired=flat,
        )
        return cast(C, first)

    @compiled_method
    def _mixed(self, centre: C, evidence: Quadratic | None) -> MixtureBelief:
        stacked, weights = spreads.components(centre.replace(fitted=centre.gaussian.mean), evidence, self._unit(centre))
        mixing = jnp.asarray(weights), jnp.zeros(len(weights))
        return MixtureBelief(centre.arms, self, centre.structure, stacked, *mixing, HyperEvidence.none(0))

    def _leading(self, belief: MixtureBelief) -> C:
        return cast(C, belief.leading)

    def _updated(self, component: C, row: Rows) -> tuple[C, Scalar]:
        """A component after a row, and the row's log density before."""
        return GIVEN_FACTORS.updated(component, row)  # type: ignore[return-value]

    @compiled_method
    def _ready(self, belief: MixtureBelief, rows: Rows | None, folded: PooledEvidence) -> C:
        """The belief from which a refit to these rows starts."""
        return self._leading(belief).replace(retired=folded.retired)

    def _given(self, centre: C, evidence: PooledEvidence) -> C:
        """The belief from this evidence alone."""
        return spreads.propagated(centre, evidence.quadratic, self._unit(centre))

    def _passed(self, centre: C, rows: Rows, folded: PooledEvidence) -> tuple[C, Quadratic, Scalar]:
        """The belief after the rows have been expanded again, their evidence, and how far from settled that is."""
        expanded = cast(C, GIVEN_FACTORS.refit(centre, rows, folded.quadratic))
        evidence = GIVEN_FACTORS.evidence(expanded)
        centre = spreads.propagated(expanded, evidence, self._unit(expanded))
        return centre, evidence, spreads.distance(expanded.gaussian, centre.gaussian)

    def _unit(self, component: C) -> Array | float:
        """What the spreads' bounds are multiplied by."""
        return 1.0

    def _sums(self, component: C) -> PyTree:
        return None

    def _drawn(self, component: C, key: PRNGKeyArray) -> Params:
        return component.gaussian.sample(key)[0]
