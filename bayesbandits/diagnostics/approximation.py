"""Whether the belief decides as the true posterior would: in each arm's expected reward and chance of being best."""

import warnings
from typing import cast

import numpy as np
from jaxtyping import PRNGKeyArray

from bayesbandits.beliefs.mixture import MixtureBelief
from bayesbandits.beliefs.particles import ParticleBelief
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Values
from bayesbandits.diagnostics.labelled import arm_coordinate
from bayesbandits.diagnostics.reference import Reference, find_reference
from bayesbandits.diagnostics.rewards import Contexts, RewardDraws, count_parameters, rewards_from_sites, shares_of_best
from bayesbandits.diagnostics.verdict import Finding
from bayesbandits.inference import agreement, smc
from bayesbandits.inference.agreement import Summary
from bayesbandits.inference.history import History
from bayesbandits.inference.laplace import Laplace
from bayesbandits.inference.pooled_linear import PooledLinear
from bayesbandits.models.model import Model

# For a mean in sds, an sd and a chance. They are a fifth under the limits that we state, since the reference is noisy.
_LIMITS = (0.2, 0.2, 0.04)
_FIGURES = ("mean_shift", "sd_error", "chance_error")
_CONTEXTS = 16
_NUMBERS_IN_MEMORY = 20_000_000
# Up to this many parameters, particles are worth advising.
_MOST_FOR_PARTICLES = 512
_RELEARN = "A stored agent takes that on with Agent.load(..., replay=True)."


def check_approximation(
    model: Model, belief: Belief, history: History, contexts: Contexts, key: PRNGKeyArray
) -> tuple[Finding, Values | None]:
    """The finding, and draws from the true posterior if the belief is far from it."""
    if belief.inference.exact:
        return Finding("ok", "The posterior is exact."), None
    if not history.rows.weight.any():
        return Finding("skipped", "There are no rows to check the belief against."), None
    scope = ""
    if not history.complete:
        # Older rows are gone, so check a fit to those that are kept. Fewer rows are usually harder to approximate.
        window, history = history.rows, model.history()
        belief = history.learn(model.prior(), window)
        scope = f" Checked on a fit to the window of the latest {len(window.arm):,} rows."
    model = model.given(belief)
    if isinstance(belief.inference, PooledLinear):
        if not np.ptp(history.rows.outcome):
            return Finding("skipped", "All outcomes are equal, so the priors have no scale yet."), None
        belief = belief.inference.without_doubt(cast(MixtureBelief, belief))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A few divergences leave it good enough.
        reference, k = find_reference(model, belief, history, key)
    if reference is None:
        return Finding("skipped", "The model has too many parameters to sample.", "", {"pareto_k": k}), None
    errors, excess = _compared(model, belief, reference, contexts)
    figures = {"pareto_k": k} | {name: np.abs(error).max() for name, error in zip(_FIGURES, errors, strict=True)}
    if excess.max() <= 1:
        mean, sd, chance = (figures[name] for name in _FIGURES)
        finding = (
            f"As good as {reference.method}: means differ by {mean:.2f} sd at most, sds by {sd:.0%}, and chances of "
            f"being best by {chance:.3f}."
        )
        return Finding("ok", finding + scope, "", figures), None
    kind, context, arm = np.unravel_index(np.argmax(excess), excess.shape)
    error, label = errors[kind][context, arm], arm_coordinate(model).tolist()[arm]
    size = (f"{abs(error):.2f} sd", f"{abs(error):.0%}", f"{abs(error):.3f}")[kind]
    what = ("expected reward", "sd of the expected reward", "chance of being best")[kind]
    finding = (
        f"Against {reference.method}, the belief's {what} for arm {label!r} is {size} too "
        f"{'high' if error > 0 else 'low'}{' in some context' * bool(model.schema.width)}.{scope}"
    )
    chosen = np.random.default_rng(0).permutation(smc.resampled(reference.weights, 1000, np.random.default_rng(0)))
    values = {name: np.asarray(draws)[chosen] for name, draws in reference.values.items()}
    return Finding("warning", finding, _advice(model, belief), figures), None if scope else values  # type: ignore[return-value]


def _compared(model: Model, belief: Belief, reference: Reference, contexts: Contexts) -> tuple[Summary, np.ndarray]:
    """The belief's errors, and each as a multiple of the most that its limit or Monte Carlo error would allow."""
    live = model.arms.live
    count = np.clip(_NUMBERS_IN_MEMORY // (len(reference.weights) * len(live.mask)), 1, _CONTEXTS)
    contexts = np.unique(contexts[-count:], axis=0)
    truth, kurtosis = _summarised(rewards_from_sites(model, reference.values, contexts), reference.weights)
    found = Summary._make(part[:, live.positions] for part in agreement.summary(belief, contexts, live.mask))
    errors, variance = found.errors(truth), 1 / reference.effective
    variance += 2 * np.sum(np.square(belief.weights)) if isinstance(belief, ParticleBelief) else 0
    variances = np.ones_like(kurtosis), (kurtosis - 1) / 4, truth.chance * (1 - truth.chance)
    noise = np.sqrt(2 * np.log(2 * truth.mean.size) * variance * np.array(variances))
    return errors, np.abs(errors) / np.maximum(np.reshape(_LIMITS, (3, 1, 1)), noise)


def _summarised(draws: RewardDraws, weights: np.ndarray) -> tuple[Summary, np.ndarray]:
    """The summary of weighted draws, and their kurtosis."""
    mean, chance = np.tensordot(weights, draws, 1), np.tensordot(weights, shares_of_best(draws), 1)
    with np.errstate(all="ignore"):
        sd = np.sqrt(np.tensordot(weights, (draws - mean) ** 2, 1))
        kurtosis = np.tensordot(weights, ((draws - mean) / sd) ** 4, 1)
    return Summary(mean, sd, chance.clip(0, 1)), np.fmax(kurtosis, 1)


def _advice(model: Model, belief: Belief) -> str:
    if isinstance(belief, ParticleBelief):
        return (
            "two sets of particles disagree, as they do where a few far draws make most of a reward's spread. Give "
            "the spreads and rates priors with lighter tails, such as half-normal in place of half-Cauchy."
        )
    if type(belief.inference) is Laplace:
        return f"leave inference='laplace' out, and the method is chosen for you. {_RELEARN}"
    if count_parameters(model) <= _MOST_FOR_PARTICLES and not isinstance(belief.inference, PooledLinear):
        return f"build the model with inference='particles', which is slower. {_RELEARN}"
    return (
        "the rows say too little about so many parameters. Drop columns, share slopes between arms or narrow the "
        "priors; until then, report from to_arviz(method='nuts')."
    )
