"""A traced model, and its inference method: conjugate where that can be proven, and Laplace otherwise."""

import functools
import uuid
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief, Context, Moments, PerArm
from bayesbandits.beliefs.structure import BetaPrior, Form, NoisePrior, Play, Values, outcome_moments, over_arms
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.inference.beta import BetaBernoulli
from bayesbandits.inference.laplace import Laplace
from bayesbandits.inference.linear import LinearGaussian, NormalInverseGamma
from bayesbandits.inference.protocol import Inference
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.forms import Forms, power_of
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.overruns import refuse_overruns
from bayesbandits.models.analysis.recorder import UNSEEN_SLOTS
from bayesbandits.models.analysis.roles import find_hypers
from bayesbandits.models.analysis.split import Local, Split, has_normal_prior, localise, structure_of
from bayesbandits.models.analysis.tracing import ModelFunction, plate_levels
from bayesbandits.models.base import EDITION, FIRST_EDITION, ONE_OUTCOME
from bayesbandits.numerics import in_float64, is_key, named_leaves, threefry_key

# This process's traced models by token, so that unpickling one that is already here does not trace it again.
_traced_models: weakref.WeakValueDictionary[str, TracedModel] = weakref.WeakValueDictionary()


class _Arguments(NamedTuple):
    """What a `TracedModel` was built from, which is all that a pickle of it holds."""

    function: ModelFunction
    schema: Schema
    arms: Arms
    anchor: str | None
    edition: int
    inference: Inference | None
    outcomes: tuple[str, ...]


class TracedModel:
    """A model's function, traced and analysed for one schema and one number of arms, whatever their labels.

    It is the `Density` that an inference method is given.
    """

    inference: Inference
    method: str  # the inference, in words

    @in_float64
    def __init__(
        self,
        function: ModelFunction,
        schema: Schema,
        arms: Arms,
        anchor: str | None = None,
        edition: int = EDITION,
        inference: Inference | None = None,
        outcomes: tuple[str, ...] = ONE_OUTCOME,
    ) -> None:
        """With `anchor`, the first outcomes set the priors' scale, and the location of the site of that name."""
        self._arguments = _Arguments(function, schema, arms, anchor, edition, inference, outcomes)
        self._token = uuid.uuid4().hex
        _traced_models[self._token] = self
        self.joint = joint = _with_unseen_levels(function, schema, arms, outcomes, edition)
        if inference is not None or joint.compound or not self._try_beta():
            hypers, rescaling = find_hypers(joint)
            self._use(localise(joint, hypers, joint.constrain))
            self._use_normal(rescaling, anchor, may_be_exact=inference is None)
        if inference not in (None, self.inference):
            self.inference, self.method = inference, repr(inference)

    def __reduce__(self) -> tuple[Callable[[str, _Arguments], TracedModel], tuple[str, _Arguments]]:
        # A traced program cannot be pickled, so another process traces the function again, once.
        return _restored, (self._token, self._arguments)

    @functools.cached_property
    @in_float64
    def prior(self) -> Belief:
        """The prior belief, on the arms that were traced. `Model.prior` replaces those with its own."""
        belief = self.inference.prior(self, self._arguments.arms.table)
        if not all(np.isfinite(leaf).all() for leaf in named_leaves(belief).values()):
            raise ValueError(
                f"the priors of {self.joint.latent} have no finite mode; check that their scales are positive "
                "and their covariances positive definite (add a small number to the diagonal)"
            )
        return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), belief)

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
        self, normalised: bool, *, normal_prior: bool, rescaling: bool, conjugate: BetaPrior | NoisePrior | None
    ) -> bool:
        """Set `structure`, and return whether the likelihood is a GLM's."""
        likelihood, is_glm = self.split.likelihood(self.joint, normalised)
        self.structure = structure_of(
            self.joint,
            self._local,
            self.split,
            payoff=self._arguments.arms.has_payoff,
            log_likelihood=likelihood,
            conjugate=conjugate,
            normal_prior=normal_prior,
            rescaling=rescaling,
            recipe=(getattr, (self, "structure")),
        )
        return is_glm

    def _try_beta(self) -> bool:
        """Choose Beta-Bernoulli if each arm's success rate has a Beta prior and is the only unknown."""
        joint, (name, *others) = self.joint, self.joint.latent
        prior, outcome = densities.core(joint.stated.priors[name]), densities.core(joint.stated.outcome)
        shaped = not others and not joint.stated.factors and np.prod(joint.sites[name].shape) == joint.n_arms
        if not (
            shaped
            and type(prior) in (dist.Beta, dist.Uniform)
            and type(outcome) in (dist.BernoulliProbs, dist.BinomialProbs)
        ):
            return False
        self._use(localise(joint, set(), lambda values: values))
        forms, (chance, reward) = (
            Forms(self._local.program, self._local.program.inputs[2]),
            (self.split.inner.probs, self.split.reward_atom),
        )
        if self.roles.sizes != (0, 0, 1) or forms[chance] != Form.COPY or forms[reward] > Form.AFFINE:
            return False
        first, second = (("low", "high"), ("concentration1", "concentration0"))[type(prior) is dist.Beta]
        law = densities.core(joint.prior(name, {}))
        pair = [np.broadcast_to(getattr(law, field), joint.sites[name].shape).ravel() for field in (first, second)]
        if type(prior) is dist.Uniform and not (np.all(pair[0] == 0) and np.all(pair[1] == 1)):
            return False
        shapes = np.stack(pair, 1).astype(float) if type(prior) is dist.Beta else np.ones((joint.n_arms, 2))
        single_trials = type(outcome) is dist.BernoulliProbs and joint.stated.weight is None
        self._build(True, normal_prior=False, rescaling=False, conjugate=BetaPrior(shapes, single_trials))
        self.inference, self.method = BetaBernoulli(), "conjugate Beta-Bernoulli (exact)"
        return True

    def _use_normal(self, rescaling: bool, anchor: str | None, may_be_exact: bool) -> None:
        """Choose a method with a normal belief: a conjugate one if the model is linear-Gaussian, or else Laplace."""
        normal_prior, hypers = has_normal_prior(self.joint, self.roles), list(self.roles.hyper)
        linear = may_be_exact and normal_prior and self.split.is_linear_normal
        noise = self._conjugate_noise(anchor) if linear and len(hypers) == 1 and not rescaling else None
        conjugate = linear and (not hypers or noise is not None)
        is_glm = self._build(not conjugate, normal_prior=normal_prior, rescaling=rescaling, conjugate=noise)
        if noise is not None:
            self.inference, self.method = NormalInverseGamma(), "conjugate normal-inverse-gamma (exact)"
        elif conjugate:
            self.inference, self.method = LinearGaussian(), "conjugate linear-Gaussian (exact)"
        else:
            self.inference = Laplace()
            self.method = "Laplace for a GLM" if is_glm and self.structure.indices == 1 else "general Laplace"
            self.method += f", with {', '.join(hypers)} fitted by marginal likelihood" if hypers else ""

    def _conjugate_noise(self, anchor: str | None) -> NoisePrior | None:
        """The noise's prior, if the one hyperparameter is a variance or a precision that scales all the rest."""
        joint, (name,) = self.joint, self.roles.hyper
        kind, base = type(joint.stated.priors[name]), joint.variables[name]
        if kind not in (dist.InverseGamma, dist.Gamma) or joint.sites[name].shape or joint.stated.factors:
            return None
        power = 1 if kind is dist.InverseGamma else -1
        others = [law for other, law in joint.stated.priors.items() if other != name]
        for law in map(densities.core, [*others, joint.stated.outcome]):
            if (
                type(law) is not dist.Normal
                or name in joint.parents(law.loc)
                or power_of(joint.program, law.scale, base) != power / 2
            ):
                return None
        if name in joint.parents(joint.stated.reward) or self.split.forms[self.split.reward_atom] > Form.AFFINE:
            return None
        law, anchored = joint.prior(name, {}), None
        if anchor is not None:
            marks = self.roles.pack(
                {site: jnp.full(shape.shape, site == anchor, float) for site, shape in joint.free_shapes.items()}
            )[1]
            anchored = tuple(marks.own[0].tolist()), tuple(marks.shared.tolist())
        return NoisePrior(float(law.concentration), float(law.rate), power, anchored)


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
