"""From a model's joint distribution to the `Structure` that beliefs work on."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, PyTree

from bayesbandits.beliefs.gaussian import Params
from bayesbandits.beliefs.particles import Unconstrained
from bayesbandits.beliefs.structure import Form, Hyper, Indices, NoisePrior, Play, RatePrior, Structure, Values
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.forms import Forms, frontier, is_monotone, rises_with
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.likelihood import Likelihood, weighted
from bayesbandits.models.analysis.limits import check_size
from bayesbandits.models.analysis.program import Atom, Atoms, Program, steady_power
from bayesbandits.models.analysis.roles import Roles
from bayesbandits.models.analysis.signals import signals
from bayesbandits.models.analysis.tracing import Inputs

MAX_INDICES = 200
# Heavy-tailed and mixture outcomes, under which an outlier can give the posterior a second mode.
_ROBUST = (dist.StudentT, dist.Cauchy, dist.MixtureSameFamily, dist.MixtureGeneral)


class Local(NamedTuple):
    """A program from (hyper, shared, one arm's own, `Inputs`) to (the row's `Likelihood`, the reward)."""

    roles: Roles
    program: Program


def localise(joint: Joint, hypers: set[str], constrain: Callable[[Values], Values]) -> Local:
    """Give each arm a block of its own if both the prior and the likelihood allow that, and otherwise share all."""
    shapes = joint.free_shapes
    example = {name: np.zeros(shape.shape) for name, shape in shapes.items()}
    whole = Program.trace(lambda free, inputs: joint.played(constrain(free), inputs), example, joint.example)
    prior_reads = joint.parents([joint.stated.priors, joint.stated.factors])
    for by_arm in (True, False):
        roles = Roles.of(joint, hypers, by_arm)
        if not prior_reads.isdisjoint(roles.own):
            continue

        def play(
            hyper: Hyper, shared: Array, own: Array, inputs: Inputs, others: Values, roles: Roles = roles
        ) -> tuple[Likelihood, Array]:
            values, entries = roles.split(hyper, shared, own)
            played = {whole.inputs[0][name]: (axis, entries[name]) for name, (_, axis) in roles.own.items()}
            return joint.run(whole, values | (entries if joint.n_arms == 1 else others), inputs, played)

        all_arms = {name: example[name] for name in roles.own}
        program = Program.trace(play, *map(np.zeros, roles.sizes), joint.example, all_arms)
        if not program.reads(program.inputs[4]):
            break
    check_size(roles)
    return Local(roles, program.giving(program.outputs, program.inputs[:4]))


def has_normal_prior(joint: Joint, roles: Roles) -> bool:
    """Whether the parameters are jointly normal, given the hyperparameters."""
    names = [*roles.shared, *roles.own]
    forms = Forms(joint.program, [joint.variables[name] for name in names])

    def normal(name: str) -> bool:
        law = joint.stated.priors[name]
        inner = densities.core(law)
        if densities.is_flat(law):
            return densities.is_unbounded(law)
        spread = [atom for atom in jax.tree.leaves(inner) if atom is not getattr(inner, "loc", None)]
        return (
            type(inner) in (dist.Normal, dist.MultivariateNormal)
            and forms[inner.loc] <= Form.AFFINE
            and not forms[spread]
        )

    return (
        all(map(normal, names))
        and not forms[[joint.stated.factors, [joint.stated.priors[name] for name in roles.hyper]]]
    )


class Split:
    """A `Local` program, cut where it stops being affine in the parameters.

    The `head` computes the indices from the parameters. The `tail` computes the likelihood and the reward from the
    indices. Only the tail reads the row's outcomes, so a play has the same indices before and after they are known.
    """

    def __init__(self, local: Local) -> None:
        program = local.program
        hyper, shared, own, inputs = program.inputs
        self.stated: Likelihood = program.outputs[0]
        self.law, self.reward_atom = self.stated.laws[0], program.outputs[1]
        cut = frontier(program, (shared, own), inputs.outcomes)
        rewarding = program.giving(self.reward_atom, (cut,))
        self.cut = sorted(cut, key=lambda variable: not rewarding.reads(variable))
        self.sizes = [variable.aval.size for variable in self.cut]
        self.reward_indices = sum(variable.aval.size for variable in cut if rewarding.reads(variable))
        self.head = program.giving(self.cut)
        self.tail = program.giving(program.outputs, (hyper, self.cut, inputs))
        self.forms = Forms(self.tail, self.cut)
        self.inner = densities.core(self.law)
        if sum(self.sizes) > MAX_INDICES:
            raise ValueError(
                f"the likelihood is a nonlinear function of {sum(self.sizes):,} quantities, and the limit is "
                f"{MAX_INDICES}; use a smaller model, or bb.models.neural for a network"
            )

    def part(self, outputs: Atoms, joint: Joint) -> Callable[[Hyper, Indices, Play], PyTree]:
        """Some atoms of the tail, as a function of the indices."""
        program, ends = self.tail.giving(outputs), np.cumsum(self.sizes)

        def run(hyper: Hyper, indices: Indices, play: Play) -> PyTree:
            pieces = zip(self.cut, ends - self.sizes, ends, strict=True)
            cut = [
                jax.lax.slice_in_dim(indices, start, end).reshape(variable.aval.shape)
                for variable, start, end in pieces
            ]
            given = hyper if program.reads(program.inputs[0]) else None
            return program(given, cut, joint.inputs(play), apply=steady_power)

        return run

    def before(self, operation: str, atom: Atom) -> Atom | None:
        """The operand of `operation`, if that is what made the atom."""
        name, operands = self.tail.made_by(self.tail.original(atom))
        return operands[0] if name == operation else None

    @property
    def is_linear_normal(self) -> bool:
        """Whether the one outcome is normal around an affine mean, with a scale that no parameter moves."""
        inner = self.inner
        if self.stated.weights or type(inner) is not dist.Normal:
            return False
        return self.forms[inner.loc] <= Form.AFFINE and not self.forms[inner.scale]

    def location_and_scale(self, joint: Joint) -> Callable[[Hyper, Indices, Play], tuple[Array, Array]] | None:
        """The `loc` and `scale` of the first outcome that has them, and whose scale depends on the indices."""
        for at, law in enumerate(self.stated.laws):
            fields = vars(densities.core(law))
            if "loc" not in fields and "base_dist" in fields:
                fields = vars(fields["base_dist"])
            if "loc" in fields and self.forms[fields.get("scale")]:
                if not joint.compound:
                    return self.part((fields["loc"], fields["scale"]), joint)
                parameters = self.part((self.stated.weights[at], fields["loc"], fields["scale"]), joint)
                return lambda *arguments: _if_counted(*parameters(*arguments))
        return None

    def likelihood(self, joint: Joint, normalised: bool) -> tuple[Callable[..., Array], bool]:
        """The log likelihood, and whether it is a GLM's.

        A GLM's is computed from the linear predictor, without the inverse link, which keeps the far tails accurate.
        Unless `normalised` is set, a normal outcome's may leave out the log of its scale.
        """
        if not joint.compound:
            return self._term(self.law, joint, normalised)
        terms = [self._term(law, joint, True)[0] for law in self.stated.laws]
        factors: list[Callable[..., Array]] = [self.part(atom, joint) for atom in self.stated.factors]
        weights = self.part(self.stated.weights, joint)

        def total(hyper: Hyper, indices: Indices, play: Play, _: Array) -> Array:
            outcomes = joint.inputs(play).outcomes
            parts = [functools.partial(term, play=play, outcome=outcomes[at]) for at, term in enumerate(terms)]
            parts += [functools.partial(factor, play=play) for factor in factors]
            pairs = zip(weights(hyper, indices, play), parts, strict=True)
            return sum((weighted(weight, part, hyper, indices) for weight, part in pairs), jnp.zeros(()))

        return total, False

    def _term(self, law: dist.Distribution, joint: Joint, normalised: bool) -> tuple[Callable[..., Array], bool]:
        """`likelihood`, for one outcome."""
        inner, natural = densities.core(law), None

        def given(density: Callable[..., Array], *atoms: Atoms) -> Callable[..., Array]:
            parameters = self.part(atoms, joint)
            return lambda hyper, indices, play, outcome: density(*parameters(hyper, indices, play), outcome)

        if type(inner) is dist.Normal and not normalised:
            return given(_squares, inner.loc, inner.scale), True
        if type(inner) is dist.Poisson and (natural := self.before("exp", inner.rate)) is not None:
            return given(_poisson, natural), self.forms[natural] <= Form.AFFINE
        if type(inner) in (dist.BernoulliLogits, dist.BinomialLogits):
            natural = inner.logits
        elif type(inner) in (dist.BernoulliProbs, dist.BinomialProbs):
            natural = self.before("logistic", inner.probs)
        if natural is not None:
            return given(_binomial, natural, vars(inner).get("total_count")), self.forms[natural] <= Form.AFFINE
        return given(densities.smooth_log_density, law), self.is_linear_normal


def _if_counted(weight: Array, location: Array, scale: Array) -> tuple[Array, Array]:
    """A location that no index moves where the row lacks that outcome."""
    return jnp.where(weight == 0, 0, location), jnp.where(weight == 0, 1, scale)


def _squares(mean: Array, sd: Array, outcome: Array) -> Array:
    return -jnp.sum(((outcome - mean) / sd) ** 2) / 2


def _poisson(log_rate: Array, count: Array) -> Array:
    return jnp.sum(count * log_rate - jnp.exp(log_rate))


def _binomial(logit: Array, trials: Array | None, successes: Array) -> Array:
    return densities.binomial_logit(logit, 1 if trials is None else trials, successes)


def structure_of(
    joint: Joint,
    local: Local,
    split: Split,
    *,
    payoff: bool,
    log_likelihood: Callable[..., Array],
    conjugate: RatePrior | NoisePrior | None,
    normal_prior: bool,
    rescaling: bool,
    is_glm: bool,
    is_funnel: bool,
    unconstrained: Callable[[], Unconstrained],
    recipe: tuple[Callable[..., Structure], tuple[object, ...]],
) -> Structure:
    """Assemble the structure. `payoff` says whether the arms have one; the other keywords are its fields."""
    roles, reward = local.roles, split.part(split.reward_atom, joint)

    def index(hyper: Hyper, shared: Array, own: Array, play: Play) -> Indices:
        return jnp.concatenate([part.ravel() for part in split.head(hyper, shared, own, joint.inputs(play))])

    def sites(hyper: Hyper, params: Params) -> tuple[Values, Array]:
        free = roles.unpack(hyper, params)
        values = joint.constrain(free)
        return values, joint.log_jacobian(free, values)

    return Structure(
        shared_names=roles.shared_names,
        own=roles.sizes[2],
        hypers=roles.sizes[0],
        indices=sum(split.sizes),
        reward_indices=split.reward_indices,
        index=index,
        outcome=split.part(split.law, joint),
        reward=(lambda hyper, indices, play: play.arm.payoff * reward(hyper, indices, play)) if payoff else reward,
        location_and_scale=split.location_and_scale(joint),
        signals=functools.partial(signals, joint, split.part(split.stated, joint)) if joint.compound else None,
        log_prior=lambda hyper, params: joint.smooth_log_prior(roles.unpack(hyper, params)),
        start=lambda: roles.pack(joint.start()),
        sites=sites,
        pooled=joint.pooled,
        weight=joint.weight if joint.weighs_rows else None,
        multimodal=split.reward_indices > 1
        or any(isinstance(densities.core(law), _ROBUST) for law in split.stated.laws),
        reward_form=split.forms[split.reward_atom],
        ranked_by_index=not payoff
        and split.reward_indices == 1
        and rises_with(split.tail, split.reward_atom, split.cut[0]),
        monotone=split.reward_indices == 1 and is_monotone(split.tail, split.reward_atom, split.cut[0]),
        log_likelihood=log_likelihood,
        conjugate=conjugate,
        normal_prior=normal_prior,
        rescaling=rescaling,
        is_glm=is_glm and sum(split.sizes) == 1,
        is_funnel=is_funnel,
        unconstrained=unconstrained,
        recipe=recipe,
    )
