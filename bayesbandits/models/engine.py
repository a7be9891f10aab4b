"""Chooses the belief that a model's structure allows: conjugate where that can be proven, and Laplace otherwise."""

import functools
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.arms import Arms
from bayesbandits.beliefs.beta import BetaBernoulli
from bayesbandits.beliefs.laplace import Laplace
from bayesbandits.beliefs.linear import LinearGaussian, NoisePrior, NormalInverseGamma
from bayesbandits.beliefs.parametric import Parametric
from bayesbandits.beliefs.structure import Form, Play
from bayesbandits.models import densities
from bayesbandits.models.analysis import Local, Split, has_normal_prior, localise, structure_of
from bayesbandits.models.base import EDITION, FIRST_EDITION
from bayesbandits.models.forms import Forms, power_of
from bayesbandits.models.joint import Joint
from bayesbandits.models.overruns import refuse_overruns
from bayesbandits.models.recorder import UNSEEN_SLOTS
from bayesbandits.models.roles import find_hypers
from bayesbandits.numerics import in_float64
from bayesbandits.tables import Schema

_engines: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()


class Engine:
    """All that is worked out from a function, for one schema and one number of arms, whatever their labels."""

    method: str
    _prior: Callable[[Any], Parametric]

    @in_float64
    def __init__(
        self,
        function: Callable[..., Any],
        schema: Schema,
        arms: Arms,
        anchor: str | None = None,
        edition: int = EDITION,
    ) -> None:
        """`anchor` makes the priors' unit that of the first outcomes, and names the site that takes their origin."""
        self._arguments, self._token = (function, schema, arms, anchor, edition), uuid.uuid4().hex
        _engines[self._token] = self
        self.joint = joint = _with_unseen_levels(function, schema, arms, edition)
        self._facts: dict[str, Any] = {"payoff": arms.has_payoff, "recipe": (getattr, (self, "structure"))}
        if not self._try_beta():
            hypers, rescaling = find_hypers(joint)
            self._use(localise(joint, hypers, joint.constrain))
            self._use_normal(rescaling, anchor)

    def __reduce__(self) -> tuple[Any, ...]:
        # A traced program cannot be pickled, so another process traces the function again, once.
        return _restored, (self._token, self._arguments)

    @functools.cached_property
    @in_float64
    def prior(self) -> Parametric:
        """The prior belief, whose table of arms is a stand-in."""
        belief = self._prior(self._arguments[2].table)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(belief)):
            raise ValueError(
                f"the priors of {self.joint.latent} have no finite mode; check that their scales are positive "
                "and their covariances positive definite (add a small number to the diagonal)"
            )
        return jax.tree.map(np.asarray, belief)

    def _use(self, local: Local) -> None:
        self.layout, self.split = local.layout, Split(local)
        self._local, inputs = local, local.program.inputs[3]
        self.reads_position = local.program.reads(inputs.position)
        self.reads_features = local.program.reads(inputs.features)

    def _build(self, normalised: bool, **facts: Any) -> bool:
        likelihood, is_glm = self.split.likelihood(self.joint, normalised)
        self.structure = structure_of(
            self.joint, self._local, self.split, log_likelihood=likelihood, **facts, **self._facts
        )
        return is_glm

    def _try_beta(self) -> bool:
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
        if self.layout.sizes != (0, 0, 1) or forms[chance] != Form.COPY or forms[reward] > Form.AFFINE:
            return False
        first, second = (("low", "high"), ("concentration1", "concentration0"))[type(prior) is dist.Beta]
        law = densities.core(joint.prior(name, {}))
        pair = [np.broadcast_to(getattr(law, field), joint.sites[name].shape).ravel() for field in (first, second)]
        if type(prior) is dist.Uniform and not (np.all(pair[0] == 0) and np.all(pair[1] == 1)):
            return False
        shapes = np.stack(pair, 1).astype(float) if type(prior) is dist.Beta else np.ones((joint.n_arms, 2))
        self._build(True, normal_prior=False, rescaling=False)
        self.method = "conjugate Beta-Bernoulli (exact)"
        single = type(outcome) is dist.BernoulliProbs and joint.stated.weight is None
        self._prior = lambda table: BetaBernoulli(table, self.structure, shapes, np.zeros_like(shapes), single)  # type: ignore[arg-type]
        return True

    def _use_normal(self, rescaling: bool, anchor: str | None) -> None:
        normal_prior, hypers = has_normal_prior(self.joint, self.layout), list(self.layout.hyper)
        linear = normal_prior and self.split.is_linear_normal
        noise = self._conjugate_noise(anchor) if linear and len(hypers) == 1 and not rescaling else None
        conjugate = linear and (not hypers or noise is not None)
        is_glm = self._build(not conjugate, normal_prior=normal_prior, rescaling=rescaling)
        if noise is not None:
            self.method = "conjugate normal-inverse-gamma (exact)"
            self._prior = lambda table: NormalInverseGamma.around(LinearGaussian.of(self.structure, table), noise)
        elif conjugate:
            self.method, self._prior = (
                "conjugate linear-Gaussian (exact)",
                functools.partial(LinearGaussian.of, self.structure),
            )
        else:
            self.method = "Laplace for a GLM" if is_glm and self.structure.indices == 1 else "general Laplace"
            self.method += f", with {', '.join(hypers)} fitted by marginal likelihood" if hypers else ""
            self._prior = functools.partial(Laplace.of, self.structure)

    def _conjugate_noise(self, anchor: str | None) -> NoisePrior | None:
        """The noise's prior, if the one hyperparameter is a variance or a precision that scales all the rest."""
        joint, (name,) = self.joint, self.layout.hyper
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
            marks = self.layout.pack(
                {site: jnp.full(shape.shape, site == anchor, float) for site, shape in joint.free_shapes.items()}
            )[1]
            anchored = tuple(marks.own[0].tolist()), tuple(marks.shared.tolist())
        return NoisePrior(float(law.concentration), float(law.rate), power, anchored)


def _restored(token: str, arguments: tuple[Any, ...]) -> Engine:
    engine = _engines.get(token)
    if engine is None:
        engine = _engines[token] = _keep(Engine(*arguments))
        engine._token = token
    return engine


@functools.lru_cache(maxsize=16)
def _keep(engine: Engine) -> Engine:
    """Hold a worker's recent engines, and so their compiles, between its tasks."""
    return engine


def _with_unseen_levels(function: Callable[..., Any], schema: Schema, arms: Arms, edition: int) -> Joint:
    """The joint with slots for unseen levels, unless the function's meaning would change with its plates' sizes."""
    plain = Joint(function, schema, arms, widen=False, edition=edition)
    if edition > FIRST_EDITION:
        refuse_overruns(plain, arms)
    columns = {column.name for column in schema.columns if column.levels}
    if not any(plate in columns for site in plain.sites.values() for plate in site.plates.values()):
        return plain
    try:
        wide = Joint(function, schema, arms, widen=True, edition=edition)
    except ValueError, TypeError:  # It holds an array with an entry for each level.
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
        play = Play(context, jnp.asarray(0), jnp.asarray(arms.table[0]))
        pairs = jax.tree.map(
            lambda a, b: jnp.allclose(a, b, equal_nan=True), wide.play(values, play), plain.play(seen, play)
        )
        return jnp.array(jax.tree.leaves(pairs)).all()

    grown = all(
        np.subtract(site.shape, plain.sites[name].shape).max(initial=0) <= UNSEEN_SLOTS
        for name, site in wide.sites.items()
    )
    return wide if grown and agree(jax.random.key(0)) else plain
