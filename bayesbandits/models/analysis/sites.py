"""A model's sites as people see them: named dimensions, coordinates, and priors in words."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import Literal
from jaxtyping import ArrayLike

from bayesbandits.data.records import Label
from bayesbandits.models.analysis import densities
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.program import Atoms
from bayesbandits.models.analysis.recorder import UNSEEN_SLOTS
from bayesbandits.models.analysis.tracing import plate_levels


@dataclasses.dataclass(frozen=True)
class Site:
    """A latent site, or a deterministic one that does not depend on the context or the arm."""

    name: str
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coords: dict[str, Sequence[Label | None]]
    prior: str
    latent: bool

    def visible(self, values: np.ndarray) -> np.ndarray:
        """Values of this site, on any leading axes, without the slots that are kept for unseen categories."""
        leading = values.shape[: values.ndim - len(self.shape)]
        return values[tuple(map(slice, (*leading, *self.shape)))]


def describe_sites(joint: Joint, coords: Mapping[str, Sequence[Label | None]]) -> dict[str, Site]:
    """The sites, in the order in which the function states them."""
    coords = {**plate_levels(joint.schema), **coords}
    sites: dict[str, Site] = {}
    for name, declared in joint.sites.items():
        if not declared.latent and name not in joint.derived.outputs:
            continue
        plates = declared.plates
        if not declared.latent and not plates:
            # Outside any plate, it takes the dimensions of a parent that has its shape.
            parents = sorted(joint.parents(joint.stated.deterministic[name]))
            plates = next(
                (joint.sites[each].plates for each in parents if joint.sites[each].shape == declared.shape), {}
            )
        dims = tuple(plates.get(axis, f"{name}_dim_{axis}") for axis in range(len(declared.shape)))
        shape = tuple(
            size - UNSEEN_SLOTS * (dim in joint.widened) for dim, size in zip(dims, declared.shape, strict=True)
        )
        named = {dim: coords[dim] for dim, size in zip(dims, shape, strict=True) if len(coords.get(dim, ())) == size}
        prior = in_words(joint, joint.stated.priors[name]) if declared.latent else "deterministic"
        sites[name] = Site(name, shape, dims, named, prior, declared.latent)
    return sites


def in_words(joint: Joint, law: dist.Distribution) -> str:
    """A traced distribution, such as `Normal(loc=0, scale=f(spread))`."""
    inner = densities.core(law)
    fields = {name: vars(inner)[name] for name in type(inner).arg_constraints if jax.tree.leaves(vars(inner).get(name))}
    return f"{type(inner).__name__}({', '.join(f'{name}={_argument(joint, atom)}' for name, atom in fields.items())})"


def likelihood_in_words(joint: Joint) -> list[str]:
    """A line for each outcome, and for each factor that reads the row."""
    stated, lines = joint.stated, []
    for at in joint.order:
        law = stated.likelihood.laws[at]
        line = f"{joint.outcomes[at]} ~ {in_words(joint, densities.uncensored(law))}"
        if (censored := densities.censoring(law)) is not None:
            line += f", censored where {_argument(joint, censored.censored)}"
        if at in joint.unscored:
            line += ", not scored"
        elif joint.read_outcomes(stated.scales[at]):
            line += f", weighted by {_argument(joint, stated.scales[at])}"
        lines.append(line)
    factors = zip(joint.row_factors, stated.likelihood.factors, strict=True)
    return lines + [f"{name} adds {_argument(joint, atom)} to each row's log likelihood" for name, atom in factors]


def _argument(joint: Joint, atom: Atoms) -> str:
    program = joint.program
    while program.made_by(atom)[0] in ("broadcast_in_dim", "reshape", "convert_element_type"):
        atom = program.made_by(atom)[1][0]
    if isinstance(atom, Literal) or atom in program.constants:
        return _span(atom.val if isinstance(atom, Literal) else program.constants[atom])
    parents = [name for name in joint.latent if name in joint.parents(atom)]
    if len(parents) == 1 and atom is joint.variables[parents[0]]:
        return parents[0]
    if parents or joint.reads_play(atom):
        read = parents + [joint.outcomes[at] for at in joint.read_outcomes(atom)]
        return f"f({', '.join(read) or 'context, arm'})"
    return _span(program.giving(atom)(None, None))


def _span(numbers: ArrayLike) -> str:
    """The one value that these numbers have, or their least and greatest."""
    values = np.unique(numbers)
    return f"{values[0]:.4g}" if len(values) == 1 else f"{values[0]:.4g}…{values[-1]:.4g}"
