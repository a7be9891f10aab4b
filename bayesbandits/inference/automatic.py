"""The default for a small model: particles, until a variational Gaussian is measured to decide as they do."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Self

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from bayesbandits.beliefs.particles import ParticleBelief
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Parametric, Structure
from bayesbandits.data.records import Rows
from bayesbandits.inference import agreement, coreset
from bayesbandits.inference.evidence import Evidence, EvidenceHistory, on_host
from bayesbandits.inference.history import History, checked, next_checkpoint, padded
from bayesbandits.inference.mixture import Mixture
from bayesbandits.inference.particles import KEPT_ROWS, Particles
from bayesbandits.inference.variational import Variational
from bayesbandits.numerics import in_float64, with_named_leaves

# Each pair is for most models, and for those that are near normal, which need particles less.
# A model with more parameters is left to the Gaussian from the start.
_MOST_PARAMETERS = (128, 32)
# Past this much `work`, a fit takes a minute or so, and the Gaussian takes over unmeasured.
_MOST_WORK = (2**16, 2**14)
# Below this much, particles cost no more than a Gaussian would.
_LEAST_WORK = 256
# A Gaussian that agrees on fewer rows than this may do so by chance.
FIRST_HANDOVER = next_checkpoint(1000)
_CONTEXTS = 32


class _Automatic:
    def history(self, belief: Parametric, width: int) -> AutomaticHistory:
        return AutomaticHistory(belief, width)


class AutomaticVariational(_Automatic, Variational):
    """The Gaussian that particles have handed over to."""


class AutomaticMixture(_Automatic, Mixture):
    """The same, for a model with hyperparameters."""


class AutomaticParticles(_Automatic, Particles):
    """Particles that may hand over."""

    def from_arrays(self, prior: ParticleBelief, arrays: Mapping[str, np.ndarray]) -> Parametric:  # type: ignore[override]
        return super().from_arrays(prior, arrays) if "points" in arrays else with_named_leaves(_like(prior), arrays)


_PARTICLES = AutomaticParticles()


def suits_particles(structure: Structure, parameters: int) -> bool:
    """Whether a model is small enough to start on particles."""
    return parameters <= _MOST_PARAMETERS[structure.is_near_normal]


def work(structure: Structure, rows: Rows) -> int:
    """What moving particles by these rows costs: parameters times distinct rows times the cost of each."""
    model = structure.unconstrained()
    return model.size * min(coreset.count_distinct(rows, model.is_normal), KEPT_ROWS) * model.row_cost


def can_afford_particles(structure: Structure, rows: Rows) -> bool:
    """Whether particles can be fitted to these rows in reasonable time."""
    return work(structure, rows) <= _MOST_WORK[structure.is_near_normal]


def gaussian_method(structure: Structure) -> Variational | Mixture:
    """The method that particles hand over to."""
    return AutomaticMixture() if structure.hypers else AutomaticVariational()


def gaussian_prior(belief: Belief) -> Belief:
    """The prior that a belief has, or would have after handing over."""
    if belief.inference != _PARTICLES or not isinstance(belief, Parametric):
        return belief
    return gaussian_method(belief.structure).started(belief.arms, belief.structure)


class AutomaticHistory(EvidenceHistory):
    """The Gaussian's history, which also says which of the two beliefs decides.

    That is chosen at the scheduled row counts. Particles are tried again only after arms have changed or rows have
    been forgotten, since more rows alone bring a posterior closer to normal.
    """

    refits_singly = True

    @in_float64
    def __init__(self, belief: Parametric, width: int) -> None:
        # Whether the Gaussian has been measured, and nothing since could have made it worse.
        self._trusted = False
        self._has_particles = isinstance(belief, ParticleBelief)
        if not isinstance(belief, ParticleBelief):
            super().__init__(gaussian_method(belief.structure), belief, width)
            return
        History.__init__(self, gaussian_method(belief.structure), width)
        self.due = _first_check(belief)
        # A Gaussian takes long to compile, so there is none until it is needed. The prior particles stand in.
        self._first, self._reference = belief, None  # type: ignore[assignment]
        self._folded = on_host(belief.target.folded * float(belief.target.share))
        if belief.count:
            fitted = self.inference.refit(gaussian_prior(belief), padded(belief.target.known), self._folded)
            self._reference, self._folded = on_host((fitted, self.inference.evidence(fitted)))

    def start(self, prior: Belief) -> Belief:
        if not self.folded.weight > 0:
            return prior
        return (
            self._particles(self._reference, self.rows.take(slice(0))) if self._has_particles else super().start(prior)
        )

    def refit_due(self, drifted: ArrayLike = False) -> bool:
        return (bool(drifted) or self.count >= self.due) if self._has_particles else super().refit_due(drifted)

    @in_float64
    def refit[B: Belief](self, belief: B) -> B:
        is_scheduled = self.count >= self.due
        if not self._has_particles:
            belief = super().refit(belief)
        elif _PARTICLES.drifted(belief):
            belief = checked(_PARTICLES.refit(belief, None, None))
        return self._chosen(belief) if is_scheduled else belief

    @in_float64
    def learn[B: Belief](self, belief: B, rows: Rows) -> B:
        is_scheduled = self.count + len(rows.arm) >= self.due
        if self._has_particles and is_scheduled:
            known = Rows.joined([belief.target.known, rows])
            if not can_afford_particles(belief.structure, known):
                twin = self.copy()  # If the Gaussian fails, the particles must go on as they were.
                twin._has_particles = False
                belief = EvidenceHistory.learn(twin, twin._start_of_gaussian(belief), rows)
                vars(self).update(vars(twin))
                return belief
        if not self._has_particles:
            belief = super().learn(belief, rows)
        elif len(rows.arm):
            belief = checked(_PARTICLES.learn(belief, rows))
            if self._leaving(len(rows.arm)):
                self._refit_reference(belief, Rows.joined([self.rows, rows]).take(slice(-self.capacity, None)))
            self._store(Rows._make(map(np.asarray, rows)), None)
        return self._chosen(belief) if is_scheduled else belief

    @in_float64
    def learn_in_passes(
        self, belief: Belief, summarise_all: Callable[[Belief], Evidence], count: int, sample: Rows, recent: Rows
    ) -> Belief:
        belief = super().learn_in_passes(self._handed_over(belief), summarise_all, count, sample, recent)
        return self._chosen(belief)

    def discount(self, factor: float) -> None:
        super().discount(factor)
        self._trusted &= factor == 1

    @in_float64
    def reset_arms[B: Belief](self, belief: B, which: np.ndarray) -> B:
        had_particles, self._trusted = self._has_particles, False
        if had_particles and not (which[self.rows.arm].any() or _holds_evidence(belief, which)):
            return belief
        belief = super().reset_arms(self._handed_over(belief), which)
        return self._chosen(belief, compare=False) if had_particles else belief

    @in_float64
    def moved_to[B: Belief](self, belief: B, prior: B) -> B:
        had_particles, self._trusted, structure = self._has_particles, False, prior.structure
        if had_particles and structure is belief.structure:
            return belief.replace(arms=prior.arms)
        if had_particles and isinstance(prior, ParticleBelief) and self.complete:
            moved = checked(_PARTICLES.moved_to(belief, prior))
            self._first, self._reference, self._folded = prior, None, on_host(prior.target.folded)
            return moved
        moved = super().moved_to(self._handed_over(belief), gaussian_prior(prior))
        # A new arm with a normal prior is in safe hands until the next check.
        is_safe = not had_particles and structure.normal_prior and not structure.multimodal
        return moved if is_safe else self._chosen(moved, compare=False)

    def load(self, arrays: Mapping[str, np.ndarray]) -> Self:
        if any(name.startswith("reference.") for name in arrays):
            self._reference = _like(self._first)
        return super().load(arrays)

    def _state(self) -> dict[str, PyTree]:
        return super()._state() | {"has_particles": self._has_particles, "trusted": self._trusted}

    def _set_state(self, state: dict[str, PyTree]) -> None:
        super()._set_state(state)
        self._has_particles, self._trusted = bool(state["has_particles"]), bool(state["trusted"])

    def _relearned[B: Belief](self, belief: B, prior: B, rows: Rows, factor: float) -> B:
        if self._has_particles and self.complete:
            return checked(_PARTICLES.learn(prior, rows))
        return self._chosen(super()._relearned(self._handed_over(belief), prior, rows, factor), False, rows)

    def _note_refit(self, belief: Belief, spent: int = 0) -> None:
        if isinstance(belief, ParticleBelief):
            History._note_refit(self, belief, spent)
            self.due = max(self.due, _first_check(belief))
        else:
            super()._note_refit(belief, spent)

    def _store(self, rows: Rows, belief: Belief | None) -> None:
        if self._reference is None and self._leaving(len(rows.arm)):
            self._refit_reference(self._first, self.rows)
        super()._store(rows, belief)

    def _chosen[B: Belief](self, belief: B, compare: bool = True, rows: Rows | None = None) -> B:
        """The belief that decides from here on: this one, or the other kind for the same rows."""
        rows, structure = self.rows if rows is None else rows, belief.structure
        compare &= self.count >= FIRST_HANDOVER
        if not isinstance(belief.inference, _Automatic) or (self._trusted and not self._has_particles):
            return belief
        if not self._has_particles:
            if not can_afford_particles(structure, rows):
                return belief
            try:
                particles, gaussian = self._particles(belief, rows), belief
            except ValueError:
                return belief
        else:
            self._note_refit(belief)
            known = belief.target.known
            must = not can_afford_particles(structure, known)
            if not (must or (compare and work(structure, known) >= _LEAST_WORK)):
                return belief
            particles, gaussian = belief, self._refit_reference(belief, rows)
            if must and gaussian is not None:
                self._has_particles = False
                self._note_refit(gaussian)
                return gaussian
        contexts = rows.context[np.linspace(0, len(rows.arm) - 1, _CONTEXTS * compare).astype(int)]
        self._trusted = compare and gaussian is not None and agreement.can_replace(gaussian, particles, contexts)
        self._has_particles = not self._trusted
        self._note_refit(gaussian if self._trusted else particles)
        return gaussian if self._trusted else particles  # type: ignore[return-value]

    def _particles(self, like: Parametric, rows: Rows) -> ParticleBelief:
        """Particles fitted afresh to these rows and the folded ones."""
        started = _PARTICLES.started(like.structure.unconstrained(), like.arms, rows, self.folded, self.count)
        return checked(_PARTICLES.learn(started, rows))

    def _refit_reference(self, belief: Belief, rows: Rows) -> Belief | None:
        """The Gaussian for these rows and the folded ones, which becomes the reference; None if it cannot be fitted."""
        with contextlib.suppress(ValueError):
            start = self._start_of_gaussian(belief)
            self._reference = on_host(checked(self.inference.refit(start, padded(rows), self.folded)))
            return self._reference
        return None

    def _start_of_gaussian(self, belief: Belief) -> Belief:
        """The last Gaussian that was fitted, or else its prior, on the belief's arms."""
        if self._reference is None:
            self._reference = on_host(gaussian_prior(belief))
        return self._reference.replace(arms=belief.arms)

    def _handed_over(self, belief: Belief) -> Belief:
        """The Gaussian, for a change that only it can make."""
        if not self._has_particles:
            return belief
        if (gaussian := self._refit_reference(belief, self.rows)) is None:
            raise ValueError(f"nothing was changed: {self.inference.failure}")
        self._has_particles = self._trusted = False
        return gaussian


def _first_check(belief: ParticleBelief) -> int:
    """The first row count at which particles could be too dear, or else may hand over."""
    model = belief.model
    affordable = _MOST_WORK[belief.structure.is_near_normal] // (model.size * model.row_cost)
    return min(next_checkpoint(affordable), FIRST_HANDOVER)


def _holds_evidence(belief: ParticleBelief, which: np.ndarray) -> bool:
    """Whether the particles may have learned of these arms from rows that have left the window."""
    return bool(which[belief.target.known.arm].any() or belief.target.folded.weight > 0)


def _like(belief: Belief) -> Belief:
    """A tree with the shapes of `gaussian_prior`, without compiling it."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(gaussian_prior, belief))
