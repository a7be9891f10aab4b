"""A traced model, and its inference method: conjugate where that can be proven, and else chosen by its structure."""

import dataclasses
import functools
import uuid
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, Context, Moments, PerArm
from bayesbandits.beliefs.structure import NoisePrior, Play, RatePrior, Structure, Values, outcome_moments, over_arms
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.automatic import AutomaticParticles, suits_particles
from bayesbandits.inference.laplace import Laplace
from bayesbandits.inference.linear import LinearGaussian, NormalInverseGamma
from bayesbandits.inference.mixture import Mixture
from bayesbandits.inference.particles import Particles
from bayesbandits.inference.pooled import Pooled
from bayesbandits.inference.protocol import INVALID_PRIOR, Inference
from bayesbandits.inference.rates import BetaBernoulli, GammaPoisson
from bayesbandits.inference.variational import Variational
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.conjugacy import noise_prior, rate_prior
from bayesbandits.models.analysis.hierarchy import hierarchy_of, scale_sites
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.overruns import refuse_overruns
from bayesbandits.models.analysis.recorder import UNSEEN_SLOTS
from bayesbandits.models.analysis.roles import find_hypers, has_funnel
from bayesbandits.models.analysis.scales import find_scales
from bayesbandits.models.analysis.split import Local, Split, has_normal_prior, localise, structure_of
from bayesbandits.models.analysis.tracing import ModelFunction, plate_levels
from bayesbandits.models.analysis.unconstrained import UnconstrainedModel
from bayesbandits.models.base import EDITION, FIRST_EDITION, LAPLACE_EDITION, ONE_OUTCOME
from bayesbandits.numerics import in_float64, is_key, threefry_key

METHODS = ("laplace", "variational", "particles")

# This process's traced models by token, so that unpickling one that is already here does not trace it again.
_traced_models: weakref.WeakValueDictionary[str, TracedModel] = weakref.WeakValueDictionary()


class _Arguments(NamedTuple):
    """What a `TracedModel` was built from, which is all that a pickle of it holds."""

    function: ModelFunction
    schema: Schema
    arms: Arms
    anchor: str | None
    edition: int
    inference: Inference | str | None
    outcomes: tuple[str, ...]


class TracedModel:
    """A model's function, traced and analysed for one schema and one number of arms, whatever their labels.

    It is the `Density` that an inference method is given.
    """

    structure: Structure
    inference: Inference
    method: str  # the inference, in words
    _is_funnel = False

    @in_float64
    def __init__(
        self,
        function: ModelFunction,
        schema: Schema,
        arms: Arms,
        anchor: str | None = None,
        edition: int = EDITION,
        inference: Inference | str | None = None,
        outcomes: tuple[str, ...] = ONE_OUTCOME,
    ) -> None:
        """With `anchor`, the first outcomes set the priors' scale, and the location of the site of that name."""
        self._arguments = _Arguments(function, schema, arms, anchor, edition, inference, outcomes)
        self._token = uuid.uuid4().hex
        _traced_models[self._token] = self
        self.joint = joint = _with_unseen_levels(function, schema, arms, outcomes, edition)
        is_exact = inference is None and self._use_rates()
        if isinstance(inference, Pooled):
            self._use(localise(joint, scale_sites(joint), joint.constrain))
            self._build(False, normal_prior=True, rescaling=False, conjugate=None)
            hierarchy = hierarchy_of(joint, self.roles, anchor, getattr(inference, "noise_sd", None))
            self.structure = dataclasses.replace(self.structure, hierarchy=hierarchy)
        elif not is_exact:
            is_laplace = inference == "laplace" or edition <= LAPLACE_EDITION
            hypers, rescaling = find_hypers(joint, any_number=not is_laplace)
            # Hyperparameters are fitted by way of the mode, so in a funnel all scales are ordinary parameters.
            self._is_funnel = not is_laplace and has_funnel(joint, hypers)
            hypers, rescaling = (set(), False) if self._is_funnel else (hypers, rescaling)
            self._use(localise(joint, hypers, joint.constrain))
            is_exact = self._use_normal(rescaling, anchor, may_be_exact=inference is None)
        if is_exact:
            self.method = f"conjugate {self.inference.name} (exact)"
        else:
            self.inference, reason = self._approximate(inference)
            self.method = f"{self.inference.name or repr(self.inference)}, {reason}"

    def __reduce__(self) -> tuple[Callable[[str, _Arguments], TracedModel], tuple[str, _Arguments]]:
        # A traced program cannot be pickled, so another process traces the function again, once.
        return _restored, (self._token, self._arguments)

    @functools.cached_property
    @in_float64
    def prior(self) -> Belief:
        """The prior belief, on the arms that were traced. `Model.prior` replaces those with its own."""
        belief = self.inference.prior(self, self._arguments.arms.table)
        if not all(np.isfinite(leaf).all() for leaf in self.inference.to_arrays(belief).values()):
            raise ValueError(INVALID_PRIOR)
        return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), belief)

    def no_rows(self) -> Rows[np.ndarray]:
        none = Rows.of(np.empty((0, self.joint.schema.width)), np.empty(0, int), np.empty(0), np.empty(0))
        return none._replace(outcomes=np.empty((0, len(self.joint.outcomes))))

    def sample_prior(self, key: PRNGKeyArray) -> Values:
        return self.joint.sample(threefry_key(key))

    def log_prior(self, values: Values) -> Array:
        return self.joint.log_prior(values)

    def log_likelihood(self, values: Values, arms: ArmTable, row: Rows) -> Array:
        row, play = self.structure.weighted_play(arms, row)
        density = self.joint.row(values, play)[0].total(row.outcomes, densities.smooth_log_density)
        return jnp.where(row.weight == 0, 0, row.weight * density)

    def forecast(self, values: Values, arms: ArmTable, context: Context) -> tuple[PerArm, Moments]:
        def one(play: Play) -> tuple[Array, Moments]:
            law, reward = self.joint.play(values, play)
            mean, variance = outcome_moments(law)
            return play.arm.payoff * reward.reshape(()), Moments(mean, jnp.sqrt(variance))

        return over_arms(one, arms, context)

    def _use(self, local: Local) -> None:
        self.roles, self.split = local.roles, Split(local)
        self._local, inputs = local, local.program.inputs[3]
        self.reads_position = local.program.reads(inputs.position)
        self.reads_features = local.program.reads(inputs.features)

    def _build(
        self, is_linear: bool, normal_prior: bool, rescaling: bool, conjugate: RatePrior | NoisePrior | None
    ) -> None:
        likelihood, is_glm = self.split.likelihood(self.joint, normalised=not is_linear)
        self.structure = structure = structure_of(
            self.joint,
            self._local,
            self.split,
            payoff=self._arguments.arms.has_payoff,
            log_likelihood=likelihood,
            conjugate=conjugate,
            normal_prior=normal_prior,
            rescaling=rescaling,
            is_glm=is_glm,
            is_funnel=self._is_funnel,
            unconstrained=functools.cache(self._unconstrained),
            recipe=(getattr, (self, "structure")),
        )
        if rescaling:
            scaling = find_scales(structure, self._arguments.arms.table, self.joint.schema)
            self.structure = dataclasses.replace(structure, scaling=scaling)

    @in_float64
    def _unconstrained(self) -> UnconstrainedModel:
        return UnconstrainedModel(self.joint, self.roles, self.structure)

    def _use_rates(self) -> bool:
        """Choose a conjugate belief about each arm's rate, if there is one."""
        local, prior = rate_prior(self.joint) or (None, None)
        if local is None or prior is None or (prior.of_events and self.joint.edition <= LAPLACE_EDITION):
            return False
        self._use(local)
        self._build(False, normal_prior=False, rescaling=False, conjugate=prior)
        self.inference = GammaPoisson() if prior.of_events else BetaBernoulli()
        return True

    def _use_normal(self, rescaling: bool, anchor: str | None, may_be_exact: bool) -> bool:
        """Build the structure, and choose a conjugate method if the model is linear-Gaussian."""
        normal_prior, hypers = has_normal_prior(self.joint, self.roles), self.roles.hyper
        linear = may_be_exact and normal_prior and self.split.is_linear_normal
        may_scale = linear and len(hypers) == 1 and not rescaling
        noise = noise_prior(self.joint, self.roles, self.split, anchor) if may_scale else None
        is_exact = linear and (not hypers or noise is not None)
        self._build(is_exact, normal_prior, rescaling, noise)
        if is_exact:
            self.inference = LinearGaussian() if noise is None else NormalInverseGamma()
        return is_exact

    def _approximate(self, asked: Inference | str | None) -> tuple[Inference, str]:
        """The method for a model that is not conjugate, or whose user has named one, and the reason for it."""
        structure, (hypers, shared, own) = self.structure, self.roles.sizes
        size, gaussian = hypers + shared + self.joint.n_arms * own, Mixture() if hypers else Variational()
        if isinstance(asked, Inference):
            return asked, "as the arms are pooled" if isinstance(asked, Pooled) else "as asked"
        if asked is not None:
            return {"laplace": Laplace(), "variational": gaussian, "particles": Particles()}[asked], "as asked"
        if self.joint.edition <= LAPLACE_EDITION:
            return Laplace(), "as it was when this agent was stored"
        if structure.is_glm and structure.normal_prior and not hypers:
            return gaussian, "as this is a GLM with normal priors"
        if not suits_particles(structure, size):
            return (
                gaussian,
                "as this is much like a GLM" if structure.is_near_normal else f"as there are {size:,} parameters",
            )
        return AutomaticParticles(), f"as there are only {size} parameters; a Gaussian takes over once it is as good"


def _restored(token: str, arguments: _Arguments) -> TracedModel:
    traced = _traced_models.get(token)
    if traced is None:
        traced = _traced_models[token] = _keep(TracedModel(*arguments))
        traced._token = token
    return traced


@functools.lru_cache(maxsize=16)
def _keep(traced: TracedModel) -> TracedModel:
    """Keep a worker's recent traced models alive between its tasks, and with them their compiled code."""
    return traced


def _with_unseen_levels(
    function: ModelFunction, schema: Schema, arms: Arms, outcomes: tuple[str, ...], edition: int
) -> Joint:
    """The joint with slots for unseen levels, unless the function's meaning would change with its plates' sizes."""
    plain = Joint(function, schema, arms, outcomes, widen=False, edition=edition)
    if edition > FIRST_EDITION:
        refuse_overruns(plain, arms)
    columns = plate_levels(schema)
    if not any(plate in columns for site in plain.sites.values() for plate in site.plates.values()):
        return plain
    try:
        wide = Joint(function, schema, arms, outcomes, widen=True, edition=edition)
    except ValueError, TypeError:  # The function has an array of its own with one entry for each level.
        return plain

    @jax.jit
    def agree(key: Array) -> Array:
        start = wide.start()
        keys = jax.random.split(key, len(start))
        values = wide.constrain(
            {
                name: at + 0.1 * jax.random.normal(key, at.shape)
                for key, (name, at) in zip(keys, start.items(), strict=True)
            }
        )
        seen = {name: value[tuple(map(slice, plain.sites[name].shape))] for name, value in values.items()}
        context = jnp.array(
            [len(column.levels) - 1 if column.levels else column.mean + column.sd for column in schema.columns], float
        )
        play = Play.at(arms.table, context, jnp.asarray(0))
        pairs = jax.tree.map(
            lambda a, b: jnp.allclose(a, b, equal_nan=True), wide.row(values, play), plain.row(seen, play)
        )
        return jnp.array(jax.tree.leaves(pairs)).all()

    grown = all(
        np.subtract(site.shape, plain.sites[name].shape).max(initial=0) <= UNSEEN_SLOTS
        for name, site in wide.sites.items()
    )
    return wide if grown and agree(jax.random.key(0)) else plain
