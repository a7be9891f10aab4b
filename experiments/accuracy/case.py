"""What a case is: a NumPyro function, rows to learn from, and the contexts at which it is judged."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import bayesbandits as bb

type Contexts = pd.DataFrame | np.ndarray | None  # a row for each round; an array's rows are vectors


class Rows(NamedTuple):
    """A log. `arms` holds each played arm's number if the case lists numbers, and its position otherwise."""

    contexts: Contexts
    arms: np.ndarray
    outcomes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Case:
    """A model and its data.

    Attributes:
        fn: The model, as `bb.Model` takes it. The reference calls it too.
        arms: A count, or a list of numbers.
        rows: Makes a log of this many rows, or all of a data set that has fewer.
        judged: One to three contexts. A category column is a `pd.Categorical` with all of its levels.
        example: The model's example table, if `judged` will not do.
        built_in: Makes the model in place of `bb.Model`, from the keyword `inference` or none. `fn` then restates it.
        box: Asks for quadrature in place of NUTS. It has each site's limits, on NumPyro's unconstrained scale.
        decentre: The sites that NUTS samples in their non-centred form, which removes a funnel.
        dense: Whether NUTS learns a dense mass matrix, which does not help if the posterior is curved or large.
        acceptance: NUTS's first target. It is raised if trajectories diverge.
    """

    name: str
    fn: Callable[..., None]
    arms: int | Sequence[float]
    rows: Callable[[np.random.Generator, int], Rows]
    judged: Contexts = None
    example: pd.DataFrame | None = None
    payoff: Sequence[float] | None = None
    arm_features: Sequence[Sequence[float]] | None = None
    built_in: Callable[..., bb.Model] | None = None
    box: Mapping[str, tuple[float, float]] | None = None
    decentre: Sequence[str] = ()
    dense: bool = True
    acceptance: float = 0.9

    def model(self, inference: Any = None) -> bb.Model:
        if self.built_in:
            return self.built_in(**({} if inference is None else {"inference": inference}))
        example = self.judged if self.example is None else self.example
        context = example.shape[1] if isinstance(example, np.ndarray) else example
        return bb.Model(self.fn, self.arms, context, self.arm_features, self.payoff, inference=inference)


def labels(arms: int | Sequence[float]) -> np.ndarray:
    return np.arange(arms) if isinstance(arms, int) else np.asarray(arms)


def simulated(
    name: str,
    fn: Callable[..., None],
    arms: int | Sequence[float],
    outcomes: Callable[[np.random.Generator, Any, np.ndarray], np.ndarray],
    contexts: Callable[[np.random.Generator, int], Contexts] | None = None,
    shares: Sequence[float] | np.ndarray | None = None,
    **options: Any,
) -> Case:
    """A case whose log is `outcomes(rng, contexts, arms)`. Arms are played equally often, or drawn by `shares`."""

    def rows(rng: np.random.Generator, count: int) -> Rows:
        if shares is None:
            played = rng.permutation(np.resize(labels(arms), count))
        else:
            played = rng.choice(labels(arms), count, p=np.divide(shares, np.sum(shares)))
        seen = contexts(rng, count) if contexts else None
        return Rows(seen, played, np.asarray(outcomes(rng, seen, played), float))

    return Case(name, fn, arms, rows, **options)


def normal_vectors(width: int) -> dict[str, Any]:
    """The `contexts` and `judged` of a simulated case whose context is a standard normal vector."""
    judged = np.random.default_rng(width).normal(size=(2, width))
    return {"contexts": lambda rng, count: rng.normal(size=(count, width)), "judged": judged}


def flag(column: str, chance: float) -> dict[str, Any]:
    """The `contexts` and `judged` of a simulated case whose context is one column of zeros and ones."""
    return {
        "contexts": lambda rng, count: pd.DataFrame({column: rng.binomial(1, chance, count)}),
        "judged": pd.DataFrame({column: [0, 1]}),
    }
