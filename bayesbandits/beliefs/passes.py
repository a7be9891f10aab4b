"""Fitting a belief to a log that does not fit in memory, one pass at a time."""

from collections.abc import Callable
from typing import Any

import jax

from bayesbandits.beliefs.arrow import Params
from bayesbandits.beliefs.laplace import Laplace
from bayesbandits.beliefs.newton import Probe, maximise
from bayesbandits.beliefs.parametric import Evidence
from bayesbandits.numerics import in_float64


@in_float64
def fit_in_passes(belief: Any, summarise_all: Callable[[Any], Evidence], start: Any = None) -> Any:
    """The belief after a whole log, where `summarise_all(b)` sums `b.summarise` over the log's rows.

    A conjugate belief needs one pass. A Laplace belief takes a damped Newton step for each pass, until it has
    converged. `start` is the same belief after a sample of the log: it saves passes, and it supplies what
    passes do not fit, which is the hyperparameters and a default linear model's origin and unit.
    """
    known, start = belief.evidence(), belief if start is None else start
    if not isinstance(start, Laplace):
        fitted = start.refit(None, known + summarise_all(start))
    else:

        def probe(point: Params, _: Any) -> Probe:
            here = start.centred_on(point)
            evidence = summarise_all(here).plus(known)
            total = here.log_prior().plus(evidence)
            step = _newton_step(total)
            return Probe(total.value, step, total.gradient.dot(step), evidence)

        point, found = maximise(probe, start.gaussian.mean, known, tolerance=1e-4, while_loop=_python_loop)
        fitted = start.centred_on(point).refit(None, found.extra) if found.value > -float("inf") else None
    if fitted is None or not fitted.healthy:
        raise ValueError(f"nothing was learned: {belief.failure}")
    return fitted


_newton_step = jax.jit(lambda total: total.normalised()[1])


def _python_loop(unfinished: Callable[[Any], Any], attempt: Callable[[Any], Any], state: Any) -> Any:
    while unfinished(state):
        state = attempt(state)
    return state
