"""`Model`: a NumPyro function, its arms and its context."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import jax
import numpy as np
import numpyro
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution

from bayesbandits.beliefs.gamma import GammaBelief
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Values
from bayesbandits.data import Schema, TableLike, cells
from bayesbandits.data.arms import Arms, ArmsLike
from bayesbandits.data.outcomes import checked_names
from bayesbandits.data.records import ArmTable, Label, Rows
from bayesbandits.inference.automatic import gaussian_prior
from bayesbandits.inference.history import chunks
from bayesbandits.inference.protocol import Density, Draws, Inference
from bayesbandits.models.analysis.fingerprint import fingerprint
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.likelihood import Likelihood
from bayesbandits.models.analysis.limits import TooLarge
from bayesbandits.models.analysis.sites import Site, describe_sites, likelihood_in_words
from bayesbandits.models.analysis.traced import METHODS, TracedModel
from bayesbandits.models.analysis.tracing import REWARD, ModelFunction
from bayesbandits.models.base import ONE_OUTCOME, BaseModel, Impossible
from bayesbandits.models.exposures import check_exposures
from bayesbandits.models.outcome_checks import OutcomeChecks
from bayesbandits.numerics import in_float64, threefry_key


class Model(BaseModel):
    """A reward model: a NumPyro function for one arm in one round.

    The site `"y"` is the outcome. Planners maximise the deterministic site `"expected_reward"`, or else the mean
    of `"y"`. Sites in `numpyro.plate("arm", n_arms)` are per-arm. The function is traced once, and its structure
    decides the belief: conjugate where that can be proven, and otherwise particles or a variational Gaussian. Print
    the model to see which, and why.

    Args:
        fn: takes `(context, arm)`, and may also name `position`, `n_arms` and `features`. `arm` is the arm's
            number where `arms` lists numbers, and its position otherwise.
        arms: a count, or a list of names or numbers.
        context: None, the length of a vector, or an example table. With a table, `fn` gets a mapping from column
            name to number, unscaled, with a category as its position among the sorted levels. Its `.empty`
            says which cells were missing. If `fn` reads a number but not its `.empty`, rows that lack the number
            are not learned from.
        arm_features: a row of numbers for each arm. A table is standardised, with an indicator for each level.
        payoff: each arm's value per unit of reward, such as its price.
        coords: labels for the entries of other plates, by the plate's name.
        outcomes: the sites that are observed. With several, `observe` takes a mapping and `update` a table, one that
            is absent or empty is left out of its row's likelihood, and `fn` must state `"expected_reward"`. A
            `numpyro.factor` or a site with `obs=` is part of the likelihood too, if it reads the context, the arm
            or an outcome.
        inference: how rows become a belief: `"particles"`, `"variational"`, `"laplace"`, or an instance of your own
            `bb.Inference`. By default it is exact where the model is conjugate, and otherwise the cheapest method
            that is accurate.

    Raises:
        ValueError: if the function cannot be supported. The message names the site and the fix.

    Example:
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import bayesbandits as bb
        >>> def clicks(context, arm, n_arms):
        ...     with numpyro.plate("arm", n_arms):
        ...         rate = numpyro.sample("rate", dist.Beta(1.0, 9.0))
        ...     numpyro.sample("y", dist.Bernoulli(rate[arm]))
        >>> bb.Model(clicks, ["red", "blue"]).method
        'conjugate Beta-Bernoulli (exact)'
    """

    @in_float64
    def __init__(
        self,
        fn: ModelFunction,
        arms: ArmsLike,
        context: TableLike = None,
        arm_features: TableLike = None,
        payoff: TableLike = None,
        coords: Mapping[str, Sequence[Label]] | None = None,
        *,
        outcomes: Sequence[str] = ONE_OUTCOME,
        inference: Inference | str | None = None,
    ) -> None:
        if not callable(fn):
            raise ValueError(f"fn is {fn!r:.80}; pass a NumPyro function of (context, arm)")
        self.fn, self.arms, self.schema = fn, Arms.of(arms, arm_features, payoff), Schema.of(context)
        self.outcomes = checked_names(outcomes)
        self._coords, self._inference = dict(coords or {}), _checked_inference(inference)
        self._traced_models: dict[tuple[int, int], TracedModel] = {}  # by the number of arms and the edition
        self._check()

    @property
    def method(self) -> str:
        """The inference method, in words."""
        return self._traced.method

    @property
    def density(self) -> Density:
        """The model as an inference method sees it."""
        return self._traced

    @property
    def joint(self) -> Joint:
        """The prior and the likelihood, as the function states them."""
        return self._traced.joint

    @functools.cached_property
    @in_float64
    def sites(self) -> dict[str, Site]:
        """The latent sites, and the deterministic ones that do not depend on the context or the arm."""
        with jax.ensure_compile_time_eval():
            return describe_sites(self._traced.joint, self._coords)

    @property
    def any_number(self) -> bool:  # type: ignore[override]
        traced = self._traced
        per_arm = any(traced.joint.arm_axis(name) is not None for name in traced.joint.latent)
        return self.arms.numeric and not (per_arm or traced.reads_position or traced.reads_features)

    @functools.cached_property
    def interchangeable_arms(self) -> bool:  # type: ignore[override]
        if self.recipe is not None:
            return True
        if self._traced.reads_position:
            return False
        try:
            wider = self.with_arms(self.arms.padded(len(self.arms) + 1))._traced.prior
        except ValueError, TypeError:  # The function is written for this many arms.
            return False
        prior, wider = map(in_float64(gaussian_prior), (self._traced.prior, wider))
        return wider.inference.reuses_positions(prior, wider)

    @functools.cached_property
    def needed_columns(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._traced.joint.needed_columns

    def prior(self) -> Belief:
        """The belief before any outcome."""
        return self._traced.prior.replace(arms=self.arms.table)

    def with_arms(self, arms: Arms) -> Self:
        other = copy.copy(self)
        other.arms = arms
        for cached in ("sites", "_checks", "_may_read_exposure"):
            vars(other).pop(cached, None)
        if len(arms) != len(self.arms):
            try:
                other._traced  # noqa: B018  Trace now, so that a function written for fewer arms fails here.
            except TooLarge:
                raise
            except (ValueError, TypeError, IndexError) as error:
                raise ValueError(
                    f"the model's function is written for {len(self.arms)} arms, and fails on {len(arms)} "
                    f"({str(error).partition('\n')[0]}). Size its arrays by `n_arms`, as in prior_means[:n_arms] from "
                    "a list with entries for arms to come, or move what differs between arms into arm_features"
                ) from error
        return other

    def in_edition(self, edition: int) -> Self:
        other = copy.copy(self)
        other.edition = edition
        for cached in ("sites", "needed_columns", "interchangeable_arms", "_checks", "_may_read_exposure"):
            vars(other).pop(cached, None)
        if other._traced.joint.ignores_handlers:
            warnings.warn(
                "this agent was stored by a version that ignored handlers.scale and handlers.substitute, and keeps "
                "the model that it had; pass replay=True to learn its rows again with them",
                stacklevel=2,
            )
        return other

    @in_float64
    def weights(self, rows: Rows) -> np.ndarray:
        if self._traced.joint.stated.weight is None:
            return super().weights(rows)
        found = [_weights(self._traced, self.arms.table, piece) for piece in chunks(rows)]
        return np.hstack([np.empty(0), *found])[: len(rows.arm)]

    def hidden_sites(self, rows: Rows | None) -> list[str]:
        """The sites to leave out of exports: those that others restate, or that model a case which these rows lack."""
        return []

    def given(self, belief: Belief) -> Model:
        """This model with fixed priors, if they take their scale from the outcomes that this belief saw."""
        return self

    def outcome(
        self, values: Values, context: Array, position: Array, value: Array, arms: ArmTable, fresh: bool = False
    ) -> tuple[Distribution, Array]:
        """One play's distribution of its first outcome, and its expected reward, at these values of the latent sites.

        Unseen categories share one effect, as they do when rows are learned; with `fresh`, they get the prior's.
        """
        joint = self._traced.joint
        play = self._traced.structure.play(arms, context, position, value)
        law, reward = joint.play(values, play._replace(context=context) if fresh else play)
        return law, play.arm.payoff * reward

    def likelihood(self, values: Values, row: Rows, arms: ArmTable) -> Likelihood:
        """What the function states of a single row, at these values of the latent sites."""
        return self.joint.row(values, self._traced.structure.weighted_play(arms, row)[1])[0]

    @in_float64
    def log_prior(self, values: Values) -> Array:
        """The log prior density of the latent sites' values."""
        return self._traced.joint.log_prior(values)

    @in_float64
    def derived(self, values: Values) -> Values:
        """The deterministic sites in `sites`."""
        return self._traced.joint.derived(values, None)

    def prior_model(self) -> Callable[[], Values]:
        """The prior alone, as a NumPyro function that returns the latent sites' values."""
        joint = self._traced.joint

        def prior() -> Values:
            values: Values = {}
            for name in joint.latent:
                values[name] = numpyro.sample(name, joint.prior(name, values))
            numpyro.factor("log_prior_factors", joint.log_factors(values))
            return values

        return prior

    @in_float64
    def prior_draws(self, key: PRNGKeyArray, count: int) -> Values:
        """Draws of every site from the prior, as stated and not as approximated."""
        return _prior_draws(self._traced, threefry_key(key), count)

    @in_float64
    def posterior_draws(self, belief: Belief, key: PRNGKeyArray, count: int) -> Draws:
        """Draws of every site from a belief."""
        draws = belief.inference.draws(belief, threefry_key(key), count)
        return draws._replace(values=draws.values | _derived(self._traced, draws.values))

    def check_contexts(self, contexts: np.ndarray, available: np.ndarray) -> None:
        if self._may_read_exposure:
            rounds = (contexts[None], available[None]) if available.ndim == 1 else (contexts, available)
            check_exposures(cast(GammaBelief, self._traced.prior), self.arms, *rounds)

    def outcome_problem(self, context: np.ndarray, arm: int, value: float, outcome: float) -> str | None:
        return self._checks.problem(context, arm, value, outcome)

    def possible_outcomes(self, rows: Rows) -> np.ndarray:
        return self._checks.possible(rows).all(1)

    def first_impossible(self, rows: Rows) -> Impossible | None:
        return self._checks.first_impossible(rows)

    def warn_of_unlearned(self, rows: Rows) -> None:
        super().warn_of_unlearned(rows)
        self._checks.warn_of_stranded(rows)

    @in_float64
    def fingerprint(self) -> dict[str, Any]:
        sites = {name: list(site.shape) for name, site in self.sites.items() if site.latent}
        chosen = {} if self._inference is None else {"inference": _described(self._inference)}
        if self.outcomes != ONE_OUTCOME:
            chosen = {"outcomes": list(self.outcomes)} | chosen  # type: ignore[assignment]
        return {"sites": sites} | chosen | fingerprint(self._traced, self.arms.table, is_custom=self.recipe is None)

    def __repr__(self) -> str:
        joint = self._traced.joint
        name = self.recipe[0] if self.recipe else getattr(self.fn, "__name__", "custom")
        with jax.enable_x64(True):
            likelihood = likelihood_in_words(joint)
        objective = REWARD if REWARD in joint.stated.deterministic else f"the mean of {self.outcomes[0]}"
        lines = [
            f"Model {name}",
            f"  arms: {cells.listed(self.arms.live.labels)}",
            f"  context: {cells.listed(self.schema.names) if self.schema.width else 'none'}",
            *(
                f"  {site.name}{'[' + ', '.join(site.dims) + ']' if site.dims else ''} ~ {site.prior}"
                for site in self.sites.values()
                if site.latent
            ),
            *(f"  {line}" for line in likelihood),
            f"  maximises: {'payoff × ' * self.arms.has_payoff}{objective}",
            f"  update: {self.method}",
        ]
        return "\n".join(lines)

    @property
    def _traced(self) -> TracedModel:
        key = (len(self.arms), self.edition)
        if key not in self._traced_models:
            self._traced_models[key] = self._new_traced()
        return self._traced_models[key]

    def _new_traced(self) -> TracedModel:
        return TracedModel(
            self.fn, self.schema, self.arms, edition=self.edition, inference=self._inference, outcomes=self.outcomes
        )

    @functools.cached_property
    def _checks(self) -> OutcomeChecks:
        return OutcomeChecks(self._traced, self.arms.table)

    @functools.cached_property
    def _may_read_exposure(self) -> bool:
        return self.schema.width > 0 and isinstance(self._traced.prior, GammaBelief)

    def _check(self) -> None:
        """Trace the function and build its prior, so that a model that cannot work fails here."""
        self._traced.prior  # noqa: B018


def _described(inference: Inference | str) -> dict[str, object]:
    """A method's name, and those of its settings that are numbers or text."""
    if isinstance(inference, str):
        return {"name": inference.title(), "settings": {}}
    settings = {name: value for name, value in vars(inference).items() if isinstance(value, int | float | str)}
    return {"name": type(inference).__name__, "settings": settings}


def _checked_inference(inference: object) -> Inference | str | None:
    if inference is None or isinstance(inference, Inference) or (isinstance(inference, str) and inference in METHODS):
        return inference
    raise ValueError(
        f"inference is {inference!r:.80}; pass one of {cells.listed(METHODS)}, an instance of a bb.Inference, or None"
    )


@functools.partial(jax.jit, static_argnums=(0, 2))
def _prior_draws(traced: TracedModel, key: PRNGKeyArray, count: int) -> Values:
    values = jax.vmap(traced.joint.sample)(jax.random.split(key, count))
    return values | _derived(traced, values)


@jax.jit(static_argnums=0)
def _derived(traced: TracedModel, values: Values) -> Values:
    return jax.vmap(lambda draw: traced.joint.derived(draw, None))(values)


@functools.partial(jax.jit, static_argnums=0)
def _weights(traced: TracedModel, arms: ArmTable, rows: Rows) -> Array:
    return jax.vmap(lambda row: traced.structure.weighted_play(arms, row)[0].weight)(rows)
