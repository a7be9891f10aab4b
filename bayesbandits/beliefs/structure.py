"""A reward model as the parametric beliefs see it."""

import dataclasses
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpyro.distributions import Distribution

from bayesbandits.beliefs.gaussian import Params, Scalar
from bayesbandits.beliefs.protocol import Belief, Context, PerArm
from bayesbandits.data.records import ArmTable, Rows
from bayesbandits.numerics import pytree, static

if TYPE_CHECKING:
    from bayesbandits.beliefs.particles import Unconstrained

Hyper = Float[Array, " hypers"]
Indices = Float[Array, " indices"]
# A value for each of some sites, by name.
Values = dict[str, Array]
# Up to this many hyperparameters, their marginal is explored by finite differences, at a cost quadratic in the number.
FEW_HYPERS = 12


class HyperEvidence(NamedTuple):
    """A log likelihood of the hyperparameters h, as pull · h - precision · h² / 2."""

    pull: Hyper
    precision: Hyper

    @classmethod
    def none(cls, hypers: int) -> Self:
        """That of no rows."""
        return cls._make(np.zeros((2, hypers)))

    def at(self, hyper: Hyper) -> Scalar:
        """Its value."""
        return jnp.sum(hyper * (self.pull - self.precision * hyper / 2))

    def scaled(self, factor: Array | float) -> Self:
        """That of the same rows at a share of their weight."""
        return self._replace(pull=self.pull * factor, precision=self.precision * factor)


class Form(enum.IntEnum):
    """How a quantity depends on some variables, as proven from the operations that compute it."""

    CONSTANT = 0
    COPY = 1  # some of their entries, rearranged
    AFFINE = 2
    EXPONENTIAL = 3  # a constant times the exponential of an affine function
    OTHER = 4


class Play(NamedTuple):
    """One arm in one context, with its outcomes once they are known."""

    context: Float[Array, " width"]
    position: Array
    arm: ArmTable
    outcomes: Float[Array, " outcomes"] | None = None  # NaN where absent

    @classmethod
    def at(cls, arms: ArmTable, context: Array, position: Array) -> Play:
        """The play of the arm at this position."""
        arm = (jax.lax.dynamic_index_in_dim(jnp.asarray(part), position, keepdims=False) for part in arms)
        return cls(context, position, ArmTable._make(arm))


class RatePrior(NamedTuple):
    """Each arm's rate ~ Beta(*shapes[arm]), or Gamma(*shapes[arm]) if it is a rate of events."""

    shapes: Float[np.ndarray, "arms 2"]
    of_events: bool
    single_trials: bool  # whether a pull is one Bernoulli trial


class NoisePrior(NamedTuple):
    """σ² ~ InverseGamma(shape, rate), where the model's own site is σ² raised to `power`."""

    shape: float
    rate: float
    power: int
    # For a model without a scale: masks of the own and the shared parameters whose prior mean is the first outcome.
    # The rate is then in units of the first outcomes' variance; see `linear.Opening`.
    anchored: tuple[tuple[float, ...], tuple[float, ...]] | None = None


class Hierarchy(NamedTuple):
    """Independent normal priors, of which some have a spread that is uniform up to a bound. Arrays are NumPy's."""

    names: tuple[str, ...]  # of the spreads, which are the first hyperparameters
    bounds: Float[np.ndarray, " spreads"]
    group: Params  # each parameter's spread, or -1 if its sd is fixed
    sd: Params  # that sd; 1 where it has a spread
    anchored: Params  # a mask of those whose prior mean is the origin of the outcomes
    learns_noise: bool  # whether the other hyperparameters are the arms' log noise variances
    noise_sd: float | None  # if that is known

    @property
    def has_origin(self) -> bool:
        """Whether any prior follows the origin of the outcomes, which takes an intercept."""
        return any(part.any() for part in self.anchored)


class Design(NamedTuple):
    """indices = offset + on_shared @ shared + on_own @ own[arm]."""

    offset: Indices
    on_shared: Float[Array, "indices shared"]
    on_own: Float[Array, "indices own"]


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Parameters reach a play only through a few affine functions of them, its *indices*.

    A GLM has one index. *Hyperparameters* (spreads, noise scales) are held apart from the other parameters, since
    the joint mode would collapse them. Beliefs hold a structure as static data, so its identity keys their compiles.
    """

    # The site and the entry behind each shared parameter, which match them up when arms are added.
    shared_names: tuple[tuple[str, tuple[int, ...]], ...]
    own: int
    hypers: int
    # The first `reward_indices` of the indices are those that the reward depends on.
    indices: int
    reward_indices: int

    index: Callable[[Hyper, Array, Array, Play], Indices]
    outcome: Callable[[Hyper, Indices, Play], Distribution]  # of the first outcome
    reward: Callable[[Hyper, Indices, Play], Scalar]
    # The whole row's, up to terms in the outcomes alone. It is given the first; the play holds them all.
    log_likelihood: Callable[[Hyper, Indices, Play, Array], Scalar]
    # The outcome's location and scale, if the scale depends on the indices.
    location_and_scale: Callable[[Hyper, Indices, Play], tuple[Array, Array]] | None
    # Only where a row has several outcomes, or a factor: a pull is like seeing each of these rows times the indices,
    # with standard normal noise.
    signals: Callable[[Hyper, Indices, Play], Float[Array, "signals indices"]] | None
    log_prior: Callable[[Hyper, Params], Scalar]
    # A point inside the prior's support, to start a search from.
    start: Callable[[], tuple[Hyper, Params]]
    # The latent sites' values at some parameters, and the log Jacobian of that map.
    sites: Callable[[Hyper, Params], tuple[Values, Scalar]]
    # Moves categories that the model has not seen to a level of their own, so that they are learned too.
    pooled: Callable[[Array], Array]
    # What the model multiplies a play's log likelihood by, unless that is always 1.
    weight: Callable[[Play], Scalar] | None

    # What a conjugate method needs to know of the prior, beyond its log density.
    conjugate: RatePrior | NoisePrior | None
    reward_form: Form
    # Whether the reward is one increasing function of the first index, for all arms.
    ranked_by_index: bool
    # Whether the reward depends on one index, and only rises or only falls with it.
    monotone: bool
    # Whether the log prior is quadratic, given the hyperparameters.
    normal_prior: bool
    # Whether a hyperparameter multiplies other parameters, so that a change in it changes what they mean.
    rescaling: bool
    # Whether the posterior is likely to have more than one mode.
    multimodal: bool
    # Whether the likelihood is a GLM's, in the one index.
    is_glm: bool
    # Whether a prior's spread is among the parameters, so that the posterior has no mode to start from.
    is_funnel: bool
    # The same model on one vector, which is analysed when it is first asked for.
    unconstrained: Callable[[], Unconstrained]
    # A function and its arguments that give this structure in another process, where programs cannot be sent.
    recipe: tuple[Callable[..., Structure], tuple[object, ...]]
    # With `rescaling`: the factor on each parameter, if that is all that the hyperparameters do to the indices.
    scaling: Callable[[Hyper], Params] | None = None
    hierarchy: Hierarchy | None = None  # of a pooled built-in model

    def __reduce__(self) -> tuple[Callable[..., Structure], tuple[object, ...]]:
        return self.recipe

    @property
    def is_near_normal(self) -> bool:
        """Whether this is a GLM or much like one, with a few spreads at most, so that a Gaussian is seldom far off."""
        return self.indices == 1 and self.normal_prior and self.monotone and not self.multimodal and self.hypers <= 3

    @property
    def has_many_hypers(self) -> bool:
        """Whether there are too many hyperparameters to explore one by one."""
        return self.hypers > FEW_HYPERS and self.hierarchy is None

    @property
    def has_inner_product(self) -> bool:
        """Whether the reward has enough indices for a product of two vectors, as in a factor model."""
        return self.reward_indices >= 4

    def design(self, hyper: Hyper, play: Play) -> Design:
        """The affine map from parameters to this play's indices."""
        zeros = jnp.zeros(len(self.shared_names)), jnp.zeros(self.own)
        offset, transposed = jax.vjp(lambda shared, own: self.index(hyper, shared, own, play), *zeros)
        if self.indices == 1:
            return Design(offset, *(part[None] for part in transposed(np.ones(1))))
        return Design(offset, *jax.vmap(transposed)(np.eye(self.indices)))

    def scales(self, hyper: Hyper) -> Params:
        """What the parameters are multiplied by to give *centred* ones, whose meaning no hyperparameter changes."""
        ones = Params(jnp.ones(len(self.shared_names)), jnp.ones((1, self.own)))
        return ones if self.scaling is None else self.scaling(hyper)

    def with_hyper(self, hyper: Hyper, params: Params, other: Hyper) -> tuple[Hyper, Params]:
        """Other hyperparameters, with the parameters that give the same indices; these, if there are none such."""
        if self.rescaling and self.scaling is None:
            return hyper, params
        return other, params.times(self.scales(hyper)).over(self.scales(other))

    def row_likelihood(self, hyper: Hyper, row: Rows, play: Play) -> Callable[[Indices], Scalar]:
        """A row's log likelihood, as a function of its indices."""
        return lambda indices: self.log_likelihood(hyper, indices, play, row.outcome)

    def worth(self, play: Play) -> Scalar | float:
        """A pull's weight in the likelihood, kept above zero so that planners may divide by it."""
        return 1.0 if self.weight is None else jnp.maximum(self.weight(play), 1e-12)

    def play(self, arms: ArmTable, context: Array, arm: Array, value: Array) -> Play:
        """The play behind a logged row."""
        play = Play.at(arms, self.pooled(context), arm)
        return play._replace(arm=play.arm._replace(value=jnp.asarray(value, float)))

    def weighted_play(self, arms: ArmTable, row: Rows) -> tuple[Rows, Play]:
        """A row with the weight that it has in the model's likelihood, and the play behind it, with its outcomes."""
        play = self.play(arms, row.context, row.arm, row.value)._replace(outcomes=row.outcomes)
        if self.weight is None:
            return row, play
        return row._replace(weight=jnp.where(row.weight == 0, 0, row.weight * self.weight(play))), play


@pytree
class Parametric(Belief):
    """A belief about the parameters of a `Structure`."""

    structure: Structure = static()

    def rewards_at_index(self, hyper: Hyper, context: Context, index: PerArm) -> PerArm:
        """Each arm's expected reward, where that depends on one index."""

        def one(play: Play, index: Array) -> Scalar:
            return self.structure.reward(hyper, jnp.full(self.structure.indices, index), play)

        return over_arms(one, self.arms, context, jnp.asarray(index, float))

    def log_likelihood_at_index(self, hyper: Hyper, context: Context, index: PerArm, outcome: Array | float) -> PerArm:
        """The log density of `outcome` for each arm, where that depends on one index."""
        if self.structure.indices > 1 or self.structure.signals is not None:
            return Belief.log_likelihood(self, context, index, outcome)

        def one(play: Play, index: Array) -> Scalar:
            return self.structure.outcome(hyper, index[None], play).log_prob(outcome).reshape(())

        return over_arms(one, self.arms, context, jnp.asarray(index, float))


def outcome_moments(law: Distribution) -> tuple[Scalar, Scalar]:
    """An outcome's mean and variance; NaN where its distribution does not state them."""
    try:
        return jnp.asarray(law.mean, float).reshape(()), jnp.asarray(law.variance, float).reshape(())
    except NotImplementedError:
        return jnp.full((), jnp.nan), jnp.full((), jnp.nan)


def over_arms[T](function: Callable[..., T], arms: ArmTable, context: Array, *per_arm: PyTree) -> T:
    """Map `function(play, *entries)` over the arms. What depends on a common context alone is computed once."""
    context = jnp.asarray(context, float)
    plays = Play(context, jnp.arange(len(arms.value)), jax.tree.map(jnp.asarray, arms))
    axes = Play(0 if context.ndim == 2 else None, 0, 0)  # type: ignore[arg-type]
    return jax.vmap(function, (axes, *[0] * len(per_arm)))(plays, *per_arm)
