"""A traced model's joint distribution, site by site, on the constrained and the unconstrained scale."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, PRNGKeyArray, PyTree

from bayesbandits.beliefs.structure import Play, Values
from bayesbandits.data import Schema, cells
from bayesbandits.data.arms import Arms
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.likelihood import Likelihood
from bayesbandits.models.analysis.lookups import looking_up_first
from bayesbandits.models.analysis.program import Atoms, Override, Program, Read, steady_power
from bayesbandits.models.analysis.tracing import REWARD, Inputs, ModelFunction, Statements, trace
from bayesbandits.models.base import FIRST_EDITION


class Joint:
    """The prior and the likelihood that a function states, as programs that need no NumPyro handler.

    Attributes:
        likelihood: The program from (values of the latent sites, `Inputs`) to a row's `Likelihood`.
        compound: Whether the likelihood has several outcomes, or a factor.
        order: The outcomes' places, in the order in which the function states them.
        unscored: The places of the outcomes that have no density in any row, such as a flag with `.mask(False)`.
        informative: The places of the outcomes whose distribution depends on a latent site.
    """

    def __init__(
        self, function: ModelFunction, schema: Schema, arms: Arms, outcomes: Sequence[str], widen: bool, edition: int
    ) -> None:
        self.schema, self.n_arms, self.example = schema, len(arms), Inputs.example(schema, arms, len(outcomes))
        self.outcomes, self.edition = tuple(outcomes), edition
        traced = trace(function, schema, arms, outcomes, widen, edition)
        self.program, self.sites, self.widened, self.ignores_handlers = traced[:4]
        self.order, self.unscored, self.row_factors = traced[4:]
        self.stated: Statements = self.program.outputs
        self.latent = [name for name, site in self.sites.items() if site.latent]
        self.variables: dict[str, Var] = {name: self.program.inputs[0][name] for name in self.latent}
        self._priors = {name: self.program.giving(self.stated.priors[name]) for name in self.latent}
        self._factors = self.program.giving(self.stated.factors)
        self.likelihood: Program = self.program.giving(self.stated.likelihood)
        self.compound = bool(self.stated.likelihood.weights)
        self.informative = frozenset(at for at, law in enumerate(self.stated.likelihood.laws) if self.parents(law))
        self._play = self.program.giving((self.stated.outcome, self.stated.reward))
        self._row = self.program.giving((self.stated.likelihood, self.stated.reward))
        free = {name: atom for name, atom in self.stated.deterministic.items() if not self.reads_play(atom)}
        self.derived: Program = self.program.giving(free)
        likelihood = self.program.giving((self.stated.likelihood, self.stated.scales))
        # The number columns that the likelihood reads without asking whether they are empty.
        self.needed_columns = tuple(
            at
            for at, (number, empty) in self.stated.numbers.items()
            if edition > FIRST_EDITION and likelihood.reads(number) and not likelihood.reads(empty)
        )
        self._check()
        self.free_shapes = jax.eval_shape(lambda: self.start())

    def parents(self, outputs: Atoms) -> set[str]:
        """The latent sites that these outputs of the program depend on."""
        part = self.program.giving(outputs)
        return {name for name in self.latent if part.reads(self.variables[name])}

    def reads_play(self, outputs: Atoms) -> bool:
        """Whether these outputs of the program depend on the context, the arm or an outcome."""
        return self.program.giving(outputs).reads(self.program.inputs[1])

    def read_outcomes(self, *outputs: Atoms) -> list[int]:
        """The places of the outcomes that these outputs of the program depend on."""
        part = self.program.giving(outputs)
        return [at for at, given in enumerate(self.stated.given) if part.reads(given)]

    def is_whole(self, outcome: int) -> bool:
        """Whether the outcome at this place is a whole number."""
        return self.stated.likelihood.laws[outcome].support.is_discrete

    def is_binary(self, outcome: int) -> bool:
        """Whether the outcome at this place is 0 or 1 in every play."""
        return not self.reads_play(self.stated.ranges[outcome]) and self.fixed_range(outcome)[:3] == (0, 1, True)

    def inputs(self, play: Play) -> Inputs:
        """A play as the programs take it. One that has no outcomes yet has them all absent."""
        absent = np.full(len(self.outcomes), np.nan)
        return Inputs.of(self.schema, play if play.outcomes is not None else play._replace(outcomes=absent))  # type: ignore[arg-type]

    def at(self, outputs: Atoms, values: Values, play: Play) -> PyTree:
        """Some outputs of the program, at these values of the latent sites."""
        return self.run(self.program.giving(outputs), values, self.inputs(play), {}, steady_power)

    def arm_axis(self, name: str) -> int | None:
        """The axis of a site that lies in the plate of arms."""
        site = self.sites[name]
        return next(
            (axis for axis, plate in site.plates.items() if plate == "arm" and site.shape[axis] == self.n_arms), None
        )

    def prior(self, name: str, values: Values) -> dist.Distribution:
        """A site's prior, given the sites before it."""
        return self._priors[name](values, None)

    def log_factors(self, values: Values) -> Array:
        """What `numpyro.factor` and other observed sites add to the log prior."""
        return sum(self._factors(values, None).values(), jnp.zeros(()))

    def play(self, values: Values, play: Play) -> tuple[dist.Distribution, Array]:
        """The first outcome's distribution and the expected reward."""
        return self.run(self._play, values, self.inputs(play), {}, steady_power)

    def row(self, values: Values, play: Play) -> tuple[Likelihood, Array]:
        """The likelihood of the play's outcomes, and the expected reward."""
        return self.run(self._row, values, self.inputs(play), {}, steady_power)

    def played(self, values: Values, inputs: Inputs) -> tuple[Likelihood, Array]:
        """Like `row`, but exactly as the function wrote it, with no lookup moved."""
        return self._row(values, inputs)

    @property
    def weighs_rows(self) -> bool:
        """Whether `weight` can be other than 1."""
        return self.stated.weight is not None or bool(self.needed_columns)

    def weight(self, play: Play) -> Array:
        """What a play's log likelihood is multiplied by. It is 0 if a number that the function needs is empty."""
        weight = jnp.ones(())
        if self.stated.weight is not None:
            weight = self.run(self.program.giving(self.stated.weight), {}, self.inputs(play), {})
        complete = ~jnp.isnan(play.context[np.array(self.needed_columns, int)]).any()
        return jnp.where(complete, jnp.where(weight >= 0, weight, jnp.nan), 0)

    def fixed_range(self, outcome: int) -> densities.Range:
        """The possible values of the outcome at this place, as Python numbers, if they do not depend on the play."""
        with jax.ensure_compile_time_eval():
            return self.program.giving(self.stated.ranges[outcome])(None, None).plain()

    def closed_range(self, outcome: int, play: Play) -> densities.Range:
        """An outcome's possible values, with each bound included if the log density is finite and its gradient right.

        The support cannot decide this: NumPyro's Beta includes 0 and 1, where its density is zero, infinite or flat.
        """
        stated = self.program.giving(self.stated.ranges[outcome])(None, self.inputs(play))
        possible = jax.tree.map(lambda bound: bound.reshape(()), stated)
        # Test away from the prior's centre, where a shape parameter of exactly 1 would give a finite density.
        start = self.start()

        def law(shift: Array | float) -> dist.Distribution:
            values = self.constrain(jax.tree.map(lambda at: at + 0.0123 + shift, start))
            return self.at(self.stated.likelihood.laws[outcome], values, play)

        def can_learn(bound: Array) -> Array:
            def density(shift: Array | float) -> Array:
                return law(shift).log_prob(bound.astype(float)).reshape(())

            slope = jax.jvp(density, (0.0,), (1.0,))[1]
            return jnp.isclose(slope, (density(1e-6) - density(-1e-6)) / 2e-6, 1e-2, 1e-4)

        if self.is_whole(outcome):
            return possible
        if self.compound and outcome in self.unscored:
            return possible._replace(has_lower=True, has_upper=True)
        has_lower, has_upper = map(can_learn, possible[:2])
        return possible._replace(has_lower=has_lower, has_upper=has_upper)

    def run(
        self,
        program: Program,
        values: Values,
        inputs: Inputs,
        played: Mapping[Var, tuple[int, Array]],
        others: Override | None = None,
    ) -> PyTree:
        """Run a part of the program with its lookups moved first, and with `others` tried on its other equations."""
        given = program.inputs[1]
        # An array may have an entry for the empty level, which is the last, or leave it out.
        counts = [
            (len(column.levels) - (column.has_empty and self.edition > FIRST_EDITION), len(column.levels))
            for column in self.schema.columns
            if column.levels
        ]
        levels = dict(zip(given.categories, counts, strict=True))
        lookups = looking_up_first(
            program, given.position, played, levels, self.n_arms * (self.edition > FIRST_EDITION)
        )

        def apply(equation: JaxprEqn, read: Read) -> Array | None:
            found = lookups(equation, read)
            return others(equation, read) if found is None and others else found

        return program(values, inputs, apply=apply)

    def pooled(self, context: Array) -> Array:
        """The context with each unseen category moved to the slot that learns from them all."""
        if not self.widened:
            return context
        unseen = [len(column.levels or ()) if column.name in self.widened else np.nan for column in self.schema.columns]
        return context + (context == np.array(unseen))

    def constrain(self, free: Values) -> Values:
        """The sites' values from their unconstrained ones."""
        values: Values = {}
        for name in self.latent:
            values[name] = dist.biject_to(self.prior(name, values).support)(free[name])
        return values

    def log_jacobian(self, free: Values, values: Values) -> Array:
        """The log density of the unconstrained values, less that of the constrained ones."""
        transforms = {name: dist.biject_to(self.prior(name, values).support) for name in self.latent}
        terms = (jnp.sum(each.log_abs_det_jacobian(free[name], values[name])) for name, each in transforms.items())
        return sum(terms, jnp.zeros(()))

    def log_prior(self, values: Values) -> Array:
        """The log prior density of the sites' values, exactly as stated."""
        return sum(
            (jnp.sum(self.prior(name, values).log_prob(values[name])) for name in self.latent), self.log_factors(values)
        )

    def smooth_log_prior(self, free: Values) -> Array:
        """The log density of the unconstrained values, made proper and smooth enough to have a mode."""
        values = self.constrain(free)
        total = self.log_factors(values) + self.log_jacobian(free, values)
        for name in self.latent:
            law = self.prior(name, values)
            if densities.is_flat(law):
                sd = densities.FLAT_SD if densities.is_unbounded(law) else densities.FLAT_CONSTRAINED_SD
                total -= jnp.sum((free[name] / sd) ** 2) / 2
            else:
                total += densities.smooth_log_density(law, values[name])
        return total

    def start(self) -> Values:
        """Unconstrained values near the middle of the prior."""
        free: Values = {}
        values: Values = {}
        for name in self.latent:
            law = self.prior(name, values)
            free[name] = densities.typical_value(law)
            values[name] = dist.biject_to(law.support)(free[name])
        return free

    def shifted_start(self, shift: Array | float) -> Values:
        """The sites' values when every entry of `start` is moved by `shift`."""
        return self.constrain(jax.tree.map(lambda at: at + shift, self.start()))

    def sample(self, key: PRNGKeyArray) -> Values:
        """One draw from the prior."""
        values: Values = {}
        for name, each in zip(self.latent, jax.random.split(key, len(self.latent)), strict=True):
            law = self.prior(name, values)
            if densities.is_flat(law):
                raise ValueError(f"site {name!r} has a flat prior, which cannot be drawn from; give it a proper one")
            values[name] = jnp.asarray(law.sample(each), float)
        if self.stated.factors:
            raise ValueError(
                f"the prior has the factor {next(iter(self.stated.factors))!r}, so it cannot be drawn from"
            )
        return values

    def _check(self) -> None:
        outcomes = cells.listed(self.outcomes)
        for at in self.read_outcomes(self.stated.reward)[:1]:
            raise ValueError(
                f"site {REWARD!r} reads the outcome {self.outcomes[at]!r}, which is not known when an arm is chosen; "
                f"state it from the parameters, such as price * rate in place of price * {self.outcomes[at]}"
            )
        for name, scale, possible in zip(self.outcomes, self.stated.scales, self.stated.ranges, strict=True):
            if self.parents(scale):
                raise ValueError(
                    f"the scale or mask of site {name!r} depends on a latent site, so it is no likelihood; compute it "
                    "from the context and the arm, or learn the outcome's noise in its place"
                )
            if self.parents(possible):
                raise ValueError(
                    f"the range of site {name!r} depends on a latent site, so its likelihood has no smooth mode; "
                    "use a distribution whose range is fixed, such as Gamma or LogNormal"
                )
        for name, statement in (self.stated.priors | self.stated.factors).items():
            if_observed = f"If {name!r} is observed, name it in outcomes=[...]"
            for at in self.read_outcomes(statement)[:1]:
                raise ValueError(
                    f"site {name!r} reads the outcome {self.outcomes[at]!r}, but one prior serves all rounds; move "
                    f"that dependence into a later outcome or a numpyro.factor. {if_observed}"
                )
            if self.reads_play(statement):
                raise ValueError(
                    f"the prior of site {name!r} depends on the context or the arm, but one prior serves all rounds; "
                    f"move that dependence into the distribution of {outcomes}, or put the site in "
                    f'numpyro.plate("arm", n_arms) with an array of priors. {if_observed}'
                )
        if not self.parents(self.stated.likelihood):
            raise ValueError(
                f"site {outcomes} depends on no latent site, so there is nothing to learn; declare the unknowns "
                "with numpyro.sample, and use them in its distribution"
            )
        if not self.parents(self.stated.reward):
            raise ValueError(
                f"the expected reward depends on no latent site, so no outcome could change a decision; state it with "
                f'numpyro.deterministic("expected_reward", ...), from the parameters and not from {outcomes}'
            )
        for name, site in self.sites.items():
            for axis, plate in site.plates.items():
                if plate == "arm" and site.shape[axis] != self.n_arms:
                    raise ValueError(
                        f"site {name!r} is in a plate of {site.shape[axis]} arms, but the model has {self.n_arms}; "
                        'add an argument named n_arms, and write numpyro.plate("arm", n_arms)'
                    )
