"""A row's likelihood: a term for each outcome and for each factor that reads the row, and which of them count."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, Bool, Float, PyTree

from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.program import Atom, Atoms, Program, variables

type LogDensity = Callable[[dist.Distribution, Array], Array]


class Likelihood(NamedTuple):
    """What a function states of one row. As a program's outputs, it holds atoms in place of the arrays.

    It is *compound* if it has several outcomes, or a factor.
    """

    laws: tuple[dist.Distribution, ...]  # one for each outcome, given the row's earlier ones
    factors: tuple[PyTree[Array], ...] = ()  # the log densities of factors and other observed sites that read the row
    # What each term is multiplied by, outcomes first: 0 if it is masked, or needs an absent outcome. There are none
    # unless the likelihood is compound, since a lone term's weight is the row's.
    weights: tuple[PyTree[Array], ...] = ()

    def terms(self, outcomes: Float[Array, " outcomes"], density: LogDensity = densities.log_density) -> Array:
        """Each term's weighted log density, outcomes first."""
        if not self.weights:
            return density(self.laws[0], outcomes[0])[None]
        terms: list[tuple] = [(density, law, outcomes[at]) for at, law in enumerate(self.laws)]
        terms += [(jnp.sum, factor) for factor in self.factors]
        return jnp.stack([weighted(weight, *term) for weight, term in zip(self.weights, terms, strict=True)])

    def total(self, outcomes: Float[Array, " outcomes"], density: LogDensity = densities.log_density) -> Array:
        """The row's log likelihood, exact by default, before the weight that `Structure.weighted_play` gives it."""
        return self.terms(outcomes, density).sum()


def weighted(weight: Array, term: Callable[..., Array], *arguments: PyTree) -> Array:
    """`weight * term(*arguments)`. With a weight of 0, it and its slopes are 0 even where the term is NaN."""
    counts = weight != 0
    guarded = jax.tree.map(lambda leaf: jnp.where(counts, leaf, jax.lax.stop_gradient(leaf)), arguments)
    return jnp.where(counts, weight * term(*guarded), 0)


def need_absent(
    program: Program, outcomes: Sequence[Var], parts: Sequence[Atoms], inputs: PyTree
) -> list[Bool[Array, ""]]:
    """Whether each of some parts of a program depends on an outcome that this row lacks.

    This follows the branches that the row takes: `where(bought, f(value), 0)` and `bought * f(value)` need no value
    where nothing was bought.

    Args:
        program: From the latent sites' values and the inputs.
        outcomes: The variables that hold the outcomes as they were given, NaN if absent.
        parts: The atoms that are asked about.
        inputs: The row's inputs to the program.
    """

    def known(atom: Atom) -> Array | None:
        """The atom's value, if it is one number that no latent site moves."""
        part, size = program.giving(atom), atom.aval.size  # type: ignore[attr-defined]
        return part(None, inputs).reshape(()) if size == 1 and not part.reads(program.inputs[0]) else None

    def need(atoms: Atoms) -> Array:
        # In the pytree's order, so that the traced program is the same in every process.
        found = [needs[atom] for atom in jax.tree.leaves(atoms) if isinstance(atom, Var) and atom in needs]
        return functools.reduce(jnp.logical_or, found, jnp.asarray(False))

    def result_needs(equation: JaxprEqn) -> Array:
        name, operands, result = equation.primitive.name, equation.invars, need(equation.invars)
        if name == "select_n" and (which := known(operands[0])) is not None:
            return need(operands[0]) | jax.lax.select_n(which, *map(need, operands[1:]))
        for operand in operands if name in ("mul", "and") else ():
            if (number := known(operand)) is not None:
                result &= need(operand) | (number != 0)
        return result

    needs = {variable: jnp.isnan(known(variable)) for variable in outcomes}  # type: ignore[arg-type]
    for equation in program.giving(list(parts)).equations:
        if not variables(equation.invars).isdisjoint(needs):
            needs.update(dict.fromkeys(equation.outvars, result_needs(equation)))
    return list(map(need, parts))
