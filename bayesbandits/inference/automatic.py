"""The default for a small model: particles, until a variational Gaussian is measured to decide as they do."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Self, cast

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from bayesbandits.beliefs.gaussian import Quadratic
from bayesbandits.beliefs.mixture import MixtureBelief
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
_MOST_PARAMETERS = (128, 12)
# On few rows a Gaussian is far off for a product of parameters, so such a model has particles up to this size.
_MOST_IN_PRODUCTS = 256
# Past this much `_work`, a fit may take a minute, and the Gaussian takes over unmeasured.
_MOST_WORK = (2**16, 2**14)
# Below this much, particles cost no more than a Gaussian would.
_LEAST_WORK = 256
# A Gaussian that agrees on fewer rows than this may do so by chance.
_FIRST_COMPARISON = next_checkpoint(1000)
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

    def from_arrays(self, prior: ParticleBelief, arrays: Mapping[str, np.ndarray]) -> Belief:  # type: ignore[override]
        return super().from_arrays(prior, arrays) if "points" in arrays else with_named_leaves(_like(prior), arrays)


_PARTICLES = AutomaticParticles()


def suits_particles(structure: Structure, parameters: int) -> bool:
    """Whether a model is small enough to start on particles."""
    if structure.reward_indices > 1:
        return parameters <= _MOST_IN_PRODUCTS
    if structure.is_near_normal and parameters <= _MOST_PARAMETERS[1]:
        parameters *= structure.unconstrained().row_cost
    return parameters <= _MOST_PARAMETERS[structure.is_near_normal]


def can_afford_particles(structure: Structure, rows: Rows) -> bool:
    """Whether particles can be fitted to these rows in reasonable time."""
    return _work(structure, rows) <= _MOST_WORK[structure.is_near_normal]


def gaussian_prior(belief: Belief) -> Belief:
    """For particles that may hand over, the Gaussian's prior; any other belief as it is."""
    if not isinstance(belief, ParticleBelief) or belief.inference != _PARTICLES:
        return belief
    return _gaussian_method(belief.structure).started(belief.arms, belief.structure)


class AutomaticHistory(EvidenceHistory):
    """A history that also chooses, at its scheduled row counts, which kind of belief decides.

    Particles hold what they have learned themselves, so no row is folded while they decide. They are tried again
    only after arms have changed or rows have been forgotten, since more rows alone bring a posterior closer to normal.
    """

    refits_singly = True

    @in_float64
    def __init__(self, belief: Parametric, width: int) -> None:
        self._first = belief
        # Whether a Gaussian decides, and nothing has happened that could have made it worse.
        self._trusted = True
        # The most weight that the rows have had under the Gaussian, since forgetting last called for a check.
        self._most_weight = 0.0
        # Whether the particles have learned rows that are neither in the window nor folded.
        self._lacks_rows = isinstance(belief, ParticleBelief) and bool(belief.target.held)
        if not isinstance(belief, ParticleBelief):
            super().__init__(_gaussian_method(belief.structure), belief, width)
            return
        History.__init__(self, _gaussian_method(belief.structure), width)
        self._folded = on_host(belief.target.folded * float(belief.target.share))
        self._note_refit(belief)

    @property
    def complete(self) -> bool:
        return super().complete and self.from_prior

    @in_float64
    def start(self, prior: Belief) -> Belief:
        if self._lacks_rows or not self._folded.weight > 0:
            return prior
        if not self._has_particles:
            return super().start(prior)
        return self._from_folded(prior, self.rows)

    def refit_due(self, drifted: ArrayLike = False) -> bool:
        return (bool(drifted) or self.count >= self.due) if self._has_particles else super().refit_due(drifted)

    @in_float64
    def refit(self, belief: Belief) -> Belief:
        is_scheduled = self.count >= self.due
        if not isinstance(belief, ParticleBelief):
            belief = super().refit(belief)
        elif _PARTICLES.drifted(belief):
            belief = checked(_PARTICLES.moved(belief))
        return self._chosen(belief) if is_scheduled else belief

    @in_float64
    def learn(self, belief: Belief, rows: Rows) -> Belief:
        rows, is_scheduled = Rows._make(map(np.asarray, rows)), self.count + len(rows.arm) >= self.due
        if not isinstance(belief, ParticleBelief):
            belief = super().learn(belief, rows)
        elif is_scheduled and not can_afford_particles(belief.structure, Rows.joined([belief.target.known, rows])):
            twin = self.copy()  # If the Gaussian fails, the particles must go on as they were.
            belief = EvidenceHistory.learn(twin, twin._as_gaussian(belief), rows)
            vars(self).update(vars(twin))
        elif len(rows.arm):
            belief = checked(_PARTICLES.learn(belief, rows))
            self._store(rows, belief)
        return self._chosen(belief) if is_scheduled else belief

    @in_float64
    def learn_in_passes(
        self, belief: Belief, summarise_all: Callable[[Belief], Evidence], count: int, sample: Rows, recent: Rows
    ) -> Belief:
        return self._chosen(super().learn_in_passes(self._as_gaussian(belief), summarise_all, count, sample, recent))

    def discount(self, factor: float) -> None:
        if factor == 1 or self._has_particles:
            super().discount(factor)
            return
        self._most_weight = max(self._most_weight, weight := self.rows.weight.sum() + float(self._folded.weight))
        super().discount(factor)
        self._trusted = False
        # After a lull the posterior is back near the prior, however many rows there have been.
        if weight * factor < self._most_weight / 2:
            self.due, self._most_weight = self.count, 0.0

    @in_float64
    def reset_arms(self, belief: Belief, which: np.ndarray) -> Belief:
        if not isinstance(belief, ParticleBelief):
            return super().reset_arms(belief, which)
        if not (which[belief.target.known.arm].any() or which[self.rows.arm].any() or belief.target.folded.weight > 0):
            return belief
        # Only a Gaussian can keep what these arms have taught about the shared parameters without their rows.
        return self._as_particles(super().reset_arms(self._as_gaussian(belief), which), self.rows)

    @in_float64
    def moved_to(self, belief: Belief, prior: Belief) -> Belief:
        self._trusted, structure = False, cast(Parametric, prior).structure
        had_particles = isinstance(belief, ParticleBelief)
        if isinstance(belief, ParticleBelief) and isinstance(prior, ParticleBelief):
            if structure is belief.structure:
                return _PARTICLES.moved_to(belief, prior)
            if not belief.target.folded.weight > 0:
                self._folded = on_host(prior.target.folded)
                return checked(_PARTICLES.moved_to(belief, prior))
        moved = super().moved_to(self._as_gaussian(belief), gaussian_prior(prior))
        return self._as_particles(moved, self.rows) if had_particles or not structure.is_near_normal else moved

    def load(self, arrays: Mapping[str, np.ndarray]) -> Self:
        if any(name.startswith("reference.") for name in arrays):
            self._reference = _like(self._first)
        return super().load(arrays)

    @property
    def _has_particles(self) -> bool:
        return self._reference is None

    def _state(self) -> dict[str, PyTree]:
        return super()._state() | {
            "trusted": self._trusted,
            "lacks_rows": self._lacks_rows,
            "most_weight": self._most_weight,
        }

    def _set_state(self, state: dict[str, PyTree]) -> None:
        super()._set_state(state)
        self._trusted, self._lacks_rows = bool(state["trusted"]), bool(state["lacks_rows"])
        self._most_weight = float(state["most_weight"])

    def _relearned(self, belief: Belief, prior: Belief, rows: Rows, factor: float) -> Belief:
        if isinstance(belief, ParticleBelief) and self.complete:
            return checked(prior.inference.learn(prior, rows))
        return self._as_particles(super()._relearned(self._as_gaussian(belief), prior, rows, factor), rows)

    def _note_refit(self, belief: Belief, spent: int = 0) -> None:
        if not isinstance(belief, ParticleBelief):
            super()._note_refit(belief, spent)
            return
        History._note_refit(self, belief, spent)
        # There is nothing to choose until particles could be too dear, or a Gaussian could be trusted.
        affordable = _MOST_WORK[belief.structure.is_near_normal] // (belief.model.size * belief.model.row_cost)
        self.due = max(self.due, min(next_checkpoint(affordable), _FIRST_COMPARISON))
        self._reference, self._trusted = None, False  # type: ignore[assignment]

    def _store(self, rows: Rows, belief: Belief | None) -> None:
        self._lacks_rows |= self._has_particles and self._leaving(len(rows.arm)) > 0
        (History._store if self._has_particles else EvidenceHistory._store)(self, rows, belief)

    def _chosen(self, belief: Belief) -> Belief:
        """The belief that decides from here on: this one, or the other kind for the same rows."""
        if not isinstance(belief, ParticleBelief):
            particles = belief if self._trusted else self.copy()._as_particles(belief, self.rows)
            if isinstance(particles, ParticleBelief) and not self._can_replace(belief, particles):
                self._note_refit(particles)
                return particles
            self._trusted = True
            return belief
        self._note_refit(belief)
        work, most = _work(belief.structure, belief.target.known), _MOST_WORK[belief.structure.is_near_normal]
        if work > most or (work >= _LEAST_WORK and self.count >= _FIRST_COMPARISON):
            with contextlib.suppress(ValueError):  # The particles stay if no Gaussian can be fitted.
                gaussian = _fitted_gaussian(belief)
                if work > most or self._can_replace(gaussian, belief):
                    self._hand_over(gaussian)
                    self._trusted = True
                    return gaussian
        return belief

    def _can_replace(self, gaussian: Belief, particles: ParticleBelief) -> bool:
        contexts = self.rows.context
        if self.count < _FIRST_COMPARISON or not len(contexts):
            return False
        return agreement.can_replace(
            gaussian, particles, contexts[np.linspace(0, len(contexts) - 1, _CONTEXTS, dtype=int)]
        )

    def _as_gaussian(self, belief: Belief) -> Belief:
        """The belief, handed over if it has particles."""
        if isinstance(belief, ParticleBelief):
            self._hand_over(belief := _fitted_gaussian(belief))
        return belief

    def _hand_over(self, gaussian: Belief) -> None:
        if self._lacks_rows:
            self._fold_all_but_window(gaussian)
        self._lacks_rows = False
        self._note_refit(gaussian)

    def _as_particles(self, gaussian: Belief, rows: Rows) -> Belief:
        """Particles for these rows and the folded ones; the Gaussian, if they would cost too much or fail."""
        structure = cast(Parametric, gaussian).structure
        if isinstance(gaussian.inference, _Automatic) and can_afford_particles(structure, rows):
            with contextlib.suppress(ValueError):
                started = self._from_folded(gaussian, rows)
                self._note_refit(particles := checked(_PARTICLES.learn(started, rows)))
                return particles
        return gaussian

    def _from_folded(self, like: Belief, rows: Rows) -> ParticleBelief:
        """Particles that have learned the folded rows alone, and can learn rows with these columns."""
        # They would run off along any direction in which the evidence curves upward.
        model, folded = cast(Parametric, like).structure.unconstrained(), cast(Quadratic, self.folded).concave()
        retired = on_host(like.retired) if isinstance(like, MixtureBelief) else None
        return _PARTICLES.started(model, like.arms, rows, folded, retired, self.count)


def _gaussian_method(structure: Structure) -> Variational | Mixture:
    return AutomaticMixture() if structure.hypers else AutomaticVariational()


def _work(structure: Structure, rows: Rows) -> int:
    """What moving particles by these rows costs: parameters, times distinct rows, times the cost of each."""
    model = structure.unconstrained()
    return model.size * min(len(coreset.distinct(rows, model.is_normal).arm), KEPT_ROWS) * model.row_cost


def _fitted_gaussian(belief: ParticleBelief) -> Belief:
    """The Gaussian for all that the particles have learned."""
    target, prior = belief.target, gaussian_prior(belief)
    if isinstance(prior, MixtureBelief):
        prior = prior.replace(retired=target.retired.scaled(float(target.share)))
    return checked(prior.inference.refit(prior, padded(target.known), on_host(target.folded * float(target.share))))


def _like(belief: Belief) -> Belief:
    """A tree with the shapes of `gaussian_prior`, without compiling it."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(gaussian_prior, belief))
