"""`Model`: a NumPyro function, its arms and its context."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution

from bayesbandits.arms import Arms
from bayesbandits.beliefs.history import History, chunks
from bayesbandits.beliefs.parametric import Parametric
from bayesbandits.beliefs.protocol import Belief, Rows
from bayesbandits.models import densities
from bayesbandits.models.base import BaseModel
from bayesbandits.models.draws import Draws, posterior_draws
from bayesbandits.models.engine import Engine
from bayesbandits.models.fingerprint import fingerprint
from bayesbandits.models.limits import TooLarge
from bayesbandits.models.recorder import OUTCOME
from bayesbandits.models.sites import Site, describe_sites, in_words
from bayesbandits.models.tracing import REWARD, Values
from bayesbandits.numerics import in_float64, threefry_key
from bayesbandits.tables import Schema, cells


class Model(BaseModel):
    """A reward model: a NumPyro function for one arm in one round.

    The site `"y"` is the outcome. Planners maximise the deterministic site `"expected_reward"`, or else the mean
    of `"y"`. Sites in `numpyro.plate("arm", n_arms)` are per-arm. The function is traced once, and its structure
    decides the belief: conjugate where that can be proven, and Laplace otherwise. Print the model to see which.

    Args:
        fn: takes `(context, arm)`, and may also name `position`, `n_arms` and `features`. `arm` is the arm's
            number where `arms` lists numbers, and its position otherwise.
        arms: a count, or a list of names or numbers.
        context: None, the length of a vector, or an example table. With a table, `fn` gets a mapping from column
            name to number, unscaled, with a category as its position among the sorted levels. Its `.empty`
            says which numbers were missing; without reading that, it learns nothing from a row that lacks one.
        arm_features: a row of numbers for each arm. A table is standardised, with an indicator for each level.
        payoff: each arm's value per unit of reward, such as its price.
        coords: labels for the entries of other plates, by the plate's name.

    Raises:
        ValueError: if the function cannot be supported. The message names the site and the fix.
    """

    @in_float64
    def __init__(
        self,
        fn: Callable[..., Any],
        arms: Any,
        context: Any = None,
        arm_features: Any = None,
        payoff: Any = None,
        coords: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        if not callable(fn):
            raise ValueError(f"fn is {fn!r:.80}; pass a NumPyro function of (context, arm)")
        self.fn, self.arms, self.schema = fn, Arms.of(arms, arm_features, payoff), Schema.of(context)
        self._coords = dict(coords or {})
        self._engines: dict[int, Engine] = {}
        self._check()

    @property
    def method(self) -> str:
        """How the belief is updated."""
        return self._engine.method

    @functools.cached_property
    @in_float64
    def sites(self) -> dict[str, Site]:
        """The latent sites, and the deterministic ones that do not depend on the context or the arm."""
        with jax.ensure_compile_time_eval():
            return describe_sites(self._engine.joint, self._coords)

    @property
    def any_number(self) -> bool:  # type: ignore[override]
        engine = self._engine
        per_arm = any(engine.joint.arm_axis(name) is not None for name in engine.joint.latent)
        return self.arms.numeric and not (per_arm or engine.reads_position or engine.reads_features)

    @functools.cached_property
    def interchangeable_arms(self) -> bool:  # type: ignore[override]
        if self.recipe is not None:
            return True
        if self._engine.reads_position:
            return False
        try:
            wider = self.with_arms(self.arms.padded(len(self.arms) + 1))._engine.prior
        except ValueError, TypeError:  # The function is written for this many arms.
            return False
        return wider.treats_arms_like(self._engine.prior)

    @functools.cached_property
    def needed_columns(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._engine.joint.needed_columns

    def prior(self) -> Parametric:
        """The belief before any outcome."""
        return self._engine.prior.replace(arms=self.arms.table)

    def with_arms(self, arms: Arms) -> Self:
        other = copy.copy(self)
        other.arms = arms
        vars(other).pop("sites", None)
        if len(arms) != len(self.arms):
            try:
                other._engine  # noqa: B018  Built now, so that a function written for fewer arms fails here.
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
        other.edition, other._engines = edition, {}
        for cached in ("sites", "needed_columns", "interchangeable_arms"):
            vars(other).pop(cached, None)
        if other._engine.joint.ignores_handlers:
            warnings.warn(
                "this agent was stored by a version that ignored handlers.scale and handlers.substitute, and keeps "
                "the model that it had; pass replay=True to learn its rows again with them",
                stacklevel=2,
            )
        return other

    @in_float64
    def weights(self, rows: Rows) -> np.ndarray:
        if self._engine.joint.stated.weight is None:
            return super().weights(rows)
        found = [_weights(self._engine, self.arms.table, piece) for piece in chunks(rows)]
        return np.hstack([np.empty(0), *found])[: len(rows.arm)]

    def idle_sites(self, rows: Rows) -> list[str]:
        """The sites that are kept for a case which these rows lack, and so are not worth showing."""
        return []

    def given(self, belief: Belief) -> Model:
        """This model with whatever its prior takes from the first outcomes filled in."""
        return self

    def outcome(
        self, values: Values, context: Array, position: Array, value: Array, arms: Array, fresh: bool = False
    ) -> tuple[Distribution, Array]:
        """One play's outcome distribution and expected reward, at these values of the latent sites.

        Unseen categories share one effect, as they do when rows are learned; with `fresh`, they get the prior's.
        """
        joint = self._engine.joint
        play = self._engine.structure.play(arms, context, position, value)
        law, reward = joint.play(values, play._replace(context=context) if fresh else play)
        return law, play.arm[1] * reward

    @in_float64
    def log_prior(self, values: Values) -> Array:
        """The log prior density of the latent sites' values."""
        return self._engine.joint.log_prior(values)

    @in_float64
    def derived(self, values: Values) -> Values:
        """The deterministic sites in `sites`."""
        return self._engine.joint.derived(values, None)

    def prior_model(self) -> Callable[[], Values]:
        """The prior alone, as a NumPyro function that returns the latent sites' values."""
        joint = self._engine.joint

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
        return _prior_draws(self._engine, threefry_key(key), count)

    @in_float64
    def posterior_draws(self, belief: Any, key: PRNGKeyArray, count: int, history: History | None = None) -> Draws:
        """Draws of every site from a belief. With its history, the hyperparameters are integrated over."""
        return posterior_draws(self._engine, belief, key, count, history)

    def outcome_problem(self, context: np.ndarray, arm: int, value: float, outcome: float) -> str | None:
        possible = self._fixed_range
        if possible is None:
            # The range of a row that is not learned would rest on a stand-in, such as a mean number of trials.
            if np.isnan(context[list(self.needed_columns)]).any() and math.isfinite(outcome):
                return None
            found = self._range_at(Rows(context[None], *np.array([[arm], [value], [0], [1]])))
            possible = densities.Range(*(np.asarray(part).item() for part in found))
        return None if possible.holds(float(outcome)) else f"must be {possible}"

    def possible_outcomes(self, rows: Rows) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            if self._fixed_range:
                return self._fixed_range.holds(np.asarray(rows.outcome))
            is_skipped = np.isnan(rows.context[:, list(self.needed_columns)]).any(1) & np.isfinite(rows.outcome)
            return self._range_at(rows).holds(np.asarray(rows.outcome)) | is_skipped

    @in_float64
    def fingerprint(self) -> dict[str, Any]:
        sites = {name: list(site.shape) for name, site in self.sites.items() if site.latent}
        return {"sites": sites} | fingerprint(self._engine, self.arms.table, is_custom=self.recipe is None)

    def __repr__(self) -> str:
        joint, live = self._engine.joint, [label for label in self.arms.labels if label is not None]
        name = self.recipe[0] if self.recipe else getattr(self.fn, "__name__", "custom")
        with jax.enable_x64(True):
            outcome = in_words(joint, joint.stated.outcome)
        objective = REWARD if REWARD in joint.stated.deterministic else f"the mean of {OUTCOME}"
        lines = [
            f"Model {name}",
            f"  arms: {cells.listed(live)}",
            f"  context: {cells.listed(self.schema.names) if self.schema.width else 'none'}",
            *(
                f"  {site.name}{'[' + ', '.join(site.dims) + ']' if site.dims else ''} ~ {site.prior}"
                for site in self.sites.values()
                if site.latent
            ),
            f"  {OUTCOME} ~ {outcome}",
            f"  maximises: {'payoff × ' * self.arms.has_payoff}{objective}",
            f"  update: {self.method}",
        ]
        return "\n".join(lines)

    @property
    def _engine(self) -> Engine:
        count = len(self.arms)
        if count not in self._engines:
            self._engines[count] = self._new_engine()
        return self._engines[count]

    def _new_engine(self) -> Engine:
        return Engine(self.fn, self.schema, self.arms, edition=self.edition)

    @functools.cached_property
    @in_float64
    def _fixed_range(self) -> densities.Range | None:
        joint = self._engine.joint
        if joint.reads_play(joint.stated.outcome_range):
            return None
        possible = densities.Range(*(np.asarray(part).item() for part in joint.outcome_range(None)))
        if possible.whole or np.isinf(possible[:2]).all():
            return possible
        found = self._range_at(Rows(self.schema.typical[None], *np.array([[0], [self.arms.table[0, 0]], [0], [1]])))
        return possible._replace(has_lower=found.has_lower.item(), has_upper=found.has_upper.item())

    @in_float64
    def _range_at(self, rows: Rows) -> densities.Range:
        found = np.hstack(
            [np.empty((5, 0)), *(_ranges(self._engine, self.arms.table, piece) for piece in chunks(rows))]
        )
        lower, upper, whole, *closed = found[:, : len(rows.arm)]
        return densities.Range(lower, upper, bool(whole.all()), *np.array(closed, bool))

    def _check(self) -> None:
        """Build the engine and its prior, so that a model that cannot work fails here."""
        self._engine.prior  # noqa: B018


@functools.partial(jax.jit, static_argnums=(0, 2))
def _prior_draws(engine: Engine, key: PRNGKeyArray, count: int) -> Values:
    values = jax.vmap(engine.joint.sample)(jax.random.split(key, count))
    return values | jax.vmap(lambda draw: engine.joint.derived(draw, None))(values)


@functools.partial(jax.jit, static_argnums=0)
def _ranges(engine: Engine, arms: Array, rows: Rows) -> Array:
    def one(row: Rows) -> Array:
        play = engine.structure.play(arms, row.context, row.arm.astype(int), row.value)
        return jnp.array(engine.joint.closed_range(play), float)

    return jax.vmap(one, out_axes=1)(rows)


@functools.partial(jax.jit, static_argnums=0)
def _weights(engine: Engine, arms: Array, rows: Rows) -> Array:
    structure = engine.structure
    return jax.vmap(lambda row: structure.weighted(row, structure.play(arms, *row[:3])).weight)(rows)
