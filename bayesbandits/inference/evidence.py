"""What the conjugate methods and the Gaussian ones share: rows reduce to evidence, which can be added and scaled."""

import abc
from collections.abc import Callable
from typing import Protocol, Self, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from bayesbandits.beliefs.gaussian import Params, Scalar
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Hyper, Parametric, Values
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History, checked, chunks, padded
from bayesbandits.inference.protocol import Draws, Inference
from bayesbandits.numerics import compiled_method, in_float64, padded_size


class Evidence(Protocol):
    """What some rows say about the parameters, as a pytree."""

    @property
    def weight(self) -> Scalar:
        """The rows' total weight."""

    def __add__(self, other: Self) -> Self: ...

    def __mul__(self, factor: Array | float) -> Self: ...


class Summing[B: Parametric, E: Evidence](Inference[B]):
    """A method whose belief is the prior times some evidence."""

    @abc.abstractmethod
    def summarise(self, belief: B, rows: Rows) -> E:
        """The rows' sufficient statistics, or else their log likelihood's expansion around the belief's mode."""

    @abc.abstractmethod
    def evidence(self, belief: B) -> E:
        """All that the belief has learned."""

    @abc.abstractmethod
    def refit(self, belief: B, rows: Rows | None, folded: E) -> B:  # type: ignore[override]
        """The posterior from the prior, some rows and some evidence. `belief` is only where the search starts."""

    @abc.abstractmethod
    def without_arms(self, belief: B, evidence: E, which: Bool[np.ndarray, " arms"]) -> E:
        """What the evidence says once these arms' own parameters are integrated out."""

    @abc.abstractmethod
    def carried_to(self, belief: B, evidence: E, prior: B) -> E:
        """The same evidence on the arms of `prior`."""

    @abc.abstractmethod
    def sample(self, belief: B, key: PRNGKeyArray) -> tuple[Hyper, Params, Scalar]:
        """A draw, and its log density up to a constant where the belief is approximate and has no hyperparameters."""

    def prepared_for(self, belief: B, rows: Rows) -> B:
        """The belief, ready to summarise rows that it is about to learn."""
        return belief

    def crediting_hypers(self, before: B, rows: Rows, folded: E, after: B, folded_after: E) -> B:
        """The belief `after` some arms were reset, with what their rows and folded evidence said of hyperparameters."""
        return after

    def fit_in_passes(self, belief: B, summarise_all: Callable[[B], E], start: B) -> B:
        """The belief after a whole log, where `summarise_all(b)` sums `summarise(b, rows)` over the log.

        `start` is the same belief after a sample of the log. It supplies what the passes do not fit: the
        hyperparameters, and a default linear model's origin and unit.
        """
        return checked(self.refit(start, None, self.evidence(belief) + summarise_all(start)))

    @compiled_method
    def absorb(self, belief: B, evidence: E) -> B:
        """The belief after more evidence."""
        return self.refit(belief, None, self.evidence(belief) + evidence)

    @compiled_method
    def forget(self, belief: B, factor: Array | float) -> B:
        return self.refit(belief, None, self.evidence(belief) * factor)

    @compiled_method
    def reset_arms(self, belief: B, which: Bool[np.ndarray, " arms"]) -> B:
        return self.refit(belief, None, self.without_arms(belief, self.evidence(belief), which))

    def moved_to(self, belief: B, prior: B) -> B:
        return self.refit(prior, None, self.carried_to(belief, self.evidence(belief), prior))

    def draws(self, belief: B, key: PRNGKeyArray, count: int) -> Draws:
        values, log_density = _sampled(belief, key, count)
        return Draws(values, None if belief.structure.hypers else log_density)

    def history(self, belief: B, width: int) -> EvidenceHistory:
        return EvidenceHistory(self, belief, width)


@jax.jit(static_argnums=2)
def _sampled(belief: Parametric, key: PRNGKeyArray, count: int) -> tuple[Values, Array]:
    """Draws of the sites, with their log density on that scale."""
    hyper, params, log_density = jax.vmap(belief.inference.sample, (None, 0))(belief, jax.random.split(key, count))  # type: ignore[attr-defined]
    values, log_jacobian = jax.vmap(belief.structure.sites)(hyper, params)
    return values, log_density - log_jacobian


class EvidenceHistory(History):
    """A history that folds the rows which leave its window into evidence, and so loses none."""

    inference: Summing
    _folded: Evidence

    @in_float64
    def __init__(self, inference: Summing, belief: Parametric, width: int) -> None:
        super().__init__(inference, width)
        self._folded = on_host(inference.evidence(belief))
        # The belief at whose mode the rows that leave the window are linearised.
        self._reference: Belief = on_host(belief)

    @property
    def summing(self) -> Self:
        return self

    @property
    def complete(self) -> bool:
        return self._held == self.count and not self._folded.weight > 0

    def start(self, prior: Belief) -> Belief:
        return self.inference.refit(self._reference, None, self.folded)

    def summed(self, belief: Belief, rows: Rows, total: Evidence | None = None) -> Evidence | None:
        """`total` plus the evidence of these rows; None if there is neither."""
        for piece in chunks(rows):
            evidence = self.inference.summarise(belief, piece)
            # Block, so that each piece reuses the memory of the last.
            total = jax.block_until_ready(evidence if total is None else total + evidence)
        return total

    @in_float64
    def learn_in_passes(
        self, belief: Belief, summarise_all: Callable[[Belief], Evidence], count: int, sample: Rows, recent: Rows
    ) -> Belief:
        """The belief after a log of `count` rows, of which the `recent` ones enter the window.

        `summarise_all(b)` is the sum of `summarise(b, rows)` over the log, and `sample` is from all over it.
        """
        start = EvidenceHistory.learn(self.copy(), belief, sample)
        belief = self.inference.fit_in_passes(belief, summarise_all, start)
        kept = Rows.joined([self.rows, recent]).take(slice(-self.capacity, None))
        self._keep(kept, padded_size(len(kept.arm)))
        self.count += count
        self._fold_all_but_window(belief)
        self._note_refit(belief)
        return belief

    @in_float64
    def reset_arms(self, belief: Belief, which: np.ndarray) -> Belief:
        if not (belief.structure.own or belief.arms.features.size):  # type: ignore[attr-defined]
            # The model reads only an arm's value, which each row records, so the rows stay valid.
            return checked(self.inference.reset_arms(belief, which))
        theirs = self.rows.take(which[self.rows.arm])
        folded = on_host(self.inference.without_arms(belief, self.summed(belief, theirs, self.folded), which))
        after = super().reset_arms(belief, which)
        belief = self.inference.crediting_hypers(belief, padded(theirs), self._folded, after, folded)
        self._folded, self._reference = folded, on_host(belief)
        return belief

    @in_float64
    def moved_to(self, belief: Belief, prior: Belief) -> Belief:
        folded = self.inference.carried_to(belief, self.folded, prior)
        old, new = (cast(Parametric, each).structure for each in (belief, prior))
        if new.hypers == old.hypers or new.hierarchy is not None:
            moved = super().moved_to(belief, prior)
        else:
            moved = checked(self.inference.refit(prior, padded(self.rows), folded))
        self._folded, self._reference = on_host((folded, moved))
        return moved

    def _fold_all_but_window(self, belief: Belief) -> None:
        """Set the folded evidence to what the belief has learned from rows outside the window."""
        evidence, window = self.inference.evidence(belief), self.summed(belief, self.rows)
        rest = evidence if window is None else evidence + window * -1.0
        self._folded = on_host(rest * float(rest.weight > 1e-9 * evidence.weight))

    def _state(self) -> dict[str, PyTree]:
        return super()._state() | {"folded": self.folded, "reference": self._reference}

    def _set_state(self, state: dict[str, PyTree]) -> None:
        super()._set_state(state)
        self._folded, self._reference = state["folded"], state["reference"]

    def _can_refit(self, more: int) -> bool:
        return self.inference.refits

    def _added(self, belief: Belief, rows: Rows) -> Belief:
        if self.inference.refits:
            return super()._added(belief, rows)
        for piece in chunks(rows._replace(context=rows.context[:, :0])):
            belief = self.inference.prepared_for(belief, piece)
        # The new rows that go straight through the window are summed once, for the belief and for the history.
        folded, passing, passed = self._folding(belief, rows)
        belief = checked(self.inference.absorb(belief, self.summed(belief, rows.take(slice(passing, None)), passed)))
        super()._store(rows, belief)
        self._folded, self._reference = folded, on_host(belief)
        return belief

    def _relearned(self, belief: Belief, prior: Belief, rows: Rows, factor: float) -> Belief:
        # If even the window's oldest row was learned after the forgetting, so were some of the folded ones.
        all_new = (self.rows.weight[:1] / factor > 2 * rows.count[:1]).any()
        folded = self._folded if all_new else on_host(self._folded * (1 / factor))
        belief = checked(self.inference.refit(belief, padded(rows), folded))
        self._folded = folded
        self._note_refit(belief)
        return belief

    def _note_refit(self, belief: Belief, spent: int = 0) -> None:
        super()._note_refit(belief, spent)
        self._reference = on_host(belief)

    def _store(self, rows: Rows, belief: Belief | None) -> None:
        folded = self._folding(self._reference if belief is None else belief, rows)[0]
        super()._store(rows, belief)
        self._folded = folded

    @in_float64
    def _folding(self, belief: Belief, rows: Rows) -> tuple[Evidence, int, Evidence | None]:
        """The folded evidence once these rows are stored, how many of them are in it, and their part of it."""
        self._settle()
        if not (leaving := self._leaving(len(rows.arm))):
            return self._folded, 0, None
        passing = max(leaving - self._held, 0)
        passed = self.summed(belief, rows.take(slice(passing)))
        folded = self.summed(belief, self.rows.take(slice(leaving)), self._folded) or self._folded
        return on_host(folded if passed is None else folded + passed), passing, passed


def on_host[T](tree: T) -> T:
    """A copy in NumPy arrays, which stays valid when a driver donates the original to a compiled call."""
    return jax.tree.map(np.array, tree)
