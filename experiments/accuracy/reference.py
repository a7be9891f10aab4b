"""The right answers, by NumPyro's NUTS or by quadrature in float64. Nothing here calls bayesbandits."""

import ast
import hashlib
import inspect
import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from jax.flatten_util import ravel_pytree
from numpyro import diagnostics, handlers
from numpyro.distributions import biject_to
from numpyro.infer.hmc import hmc
from numpyro.infer.reparam import LocScaleReparam
from scipy import special
from scipy.stats import qmc

from experiments.accuracy.case import Case, Contexts, Rows, labels

LEAST_ESS, MOST_R_HAT, MOST_DIVERGENT = 3000, 1.01, 0.002
MOST_SD_ERROR = 0.02  # a heavy tail leaves an sd uncertain even when the mean has draws enough
CHAINS, WARMUP, DRAWS = 6, 600, 3000
MOST_CHAINS, MOST_THINNING, MOST_ACCEPTANCE = 96, 27, 0.997
POINTS, SCRAMBLES, REFINEMENTS, BINS = 2**16, 8, 4, 1024


class Reference(NamedTuple):
    """Each arm's expected reward and chance of being best, and their Monte Carlo errors, shaped (contexts, arms)."""

    mean: np.ndarray
    sd: np.ndarray
    chance: np.ndarray
    mean_error: np.ndarray  # in sds
    sd_error: np.ndarray  # relative
    chance_error: np.ndarray
    ess: float  # the least over the rewards
    r_hat: float = 1.0
    divergent: float = 0.0  # the share of NUTS's trajectories

    def doubts(self) -> list[str]:
        sd_error = self.sd_error.max()
        checks = {
            f"an effective sample size of {self.ess:,.0f}": self.ess >= LEAST_ESS,
            f"an R-hat of {self.r_hat:.3f}": self.r_hat < MOST_R_HAT,
            f"{self.divergent:.2%} divergent trajectories": self.divergent <= MOST_DIVERGENT,
            f"an sd that is uncertain by {sd_error:.1%}": sd_error <= MOST_SD_ERROR,
        }
        return [doubt for doubt, passed in checks.items() if not passed]


def _columns(contexts: Contexts) -> Any:
    if not isinstance(contexts, pd.DataFrame):
        return contexts
    return {
        name: column.cat.codes.to_numpy(int) if column.dtype == "category" else column.to_numpy(float)
        for name, column in contexts.items()
    }


class Posterior:
    """A case's log density and rewards, as functions of one unconstrained vector."""

    def __init__(self, case: Case, rows: Rows) -> None:
        self.case, self.labels = case, labels(case.arms)
        # Equal rows are evaluated once, which makes a log of clicks or counts cheap.
        table = (_columns(rows.contexts), rows.arms, rows.outcomes)
        _, kept, self.repeats = np.unique(
            np.column_stack(jax.tree.leaves(table)), axis=0, return_index=True, return_counts=True
        )
        self.rows = jax.tree.map(lambda column: column[kept], table)
        self.first = jax.tree.map(lambda column: jnp.asarray(column[0]), table)
        shapes = {}

        def origin(name: str, shape: tuple[int, ...]) -> jax.Array:
            shapes[name] = shape
            return jnp.zeros(shape)

        jax.eval_shape(lambda: self._trace(origin, *self.first)["y"]["value"])
        self.shapes: dict[str, tuple[int, ...]] = shapes
        flat, self.unravel = ravel_pytree({name: np.zeros(shape) for name, shape in shapes.items()})
        self.size = flat.size

    def _trace(self, free: Callable[[str, tuple[int, ...]], jax.Array], context: Any, arm: Any, y: Any) -> Any:
        """Run the function for one row, with each latent site at the image of `free(name, shape)` in its support."""

        def value(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
                return None
            if site["name"] == "y":
                return jnp.asarray(y, int if site["fn"].support.is_discrete else float)
            transform = biject_to(site["fn"].support)
            point = free(site["name"], transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"])))
            image = transform(point)
            site["log_jacobian"] = jnp.sum(transform.log_abs_det_jacobian(point, image))
            return image

        case, position = self.case, jnp.argmax(self.labels == arm)
        offered = {"position": position, "n_arms": len(self.labels)}
        if case.arm_features is not None:
            offered["features"] = jnp.asarray(case.arm_features, float)[position]
        named = {name: offered[name] for name in list(inspect.signature(case.fn).parameters)[2:] if name in offered}
        fn = handlers.reparam(case.fn, {name: LocScaleReparam(0) for name in case.decentre})
        return handlers.trace(handlers.substitute(fn, substitute_fn=value)).get_trace(context, arm, **named)

    def _at(self, point: jax.Array, *row: Any) -> Any:
        values = self.unravel(point)
        return self._trace(lambda name, _: values[name], *row)

    def log_density(self, point: jax.Array) -> jax.Array:
        def term(site: dict[str, Any]) -> jax.Array:
            scale = 1.0 if site["scale"] is None else site["scale"]
            return jnp.sum(scale * site["fn"].log_prob(site["value"])) + site.get("log_jacobian", 0.0)

        sites = self._at(point, *self.first)
        prior = sum(term(site) for name, site in sites.items() if site["type"] == "sample" and name != "y")
        return prior + jnp.sum(self.repeats * jax.vmap(lambda *row: term(self._at(point, *row)["y"]))(*self.rows))

    def rewards(self, point: jax.Array) -> jax.Array:
        def reward(context: Any, arm: jax.Array) -> jax.Array:
            sites = self._at(point, context, arm, self.first[2])
            return sites["expected_reward"]["value"] if "expected_reward" in sites else sites["y"]["fn"].mean

        def of_arms(context: Any) -> jax.Array:
            return jax.vmap(lambda arm: reward(context, arm))(self.labels)

        judged, payoff = _columns(self.case.judged), self.case.payoff
        rewards = of_arms(None)[None] if judged is None else jax.vmap(of_arms)(judged)
        return rewards if payoff is None else rewards * np.asarray(payoff)


def _wins(rewards: np.ndarray) -> np.ndarray:
    best = rewards == rewards.max(-1, keepdims=True)
    return best / best.sum(-1, keepdims=True)


def _ess(draws: np.ndarray) -> np.ndarray:
    """The effective size of draws shaped (chains, draws, ...), which is infinite where they never vary."""
    varies, ess = np.ptp(draws, (0, 1)) > 0, np.full(draws.shape[2:], np.inf)
    if varies.any():
        ess[varies] = diagnostics.effective_sample_size(draws[:, :, varies])
    return ess


def _summary(rewards: np.ndarray, divergent: float) -> Reference:
    if not np.isfinite(rewards).all():
        raise RuntimeError("the reference has a reward that is not finite")
    mean, sd, wins = rewards.mean((0, 1)), rewards.std((0, 1)), _wins(rewards)
    varies = np.ptp(rewards, (0, 1)) > 0
    squares, ess = varies * ((rewards - mean) / np.where(varies, sd, 1)) ** 2, _ess(rewards)
    # Folding the draws shows chains that agree on the mean but not on the spread.
    r_hat = max(diagnostics.split_gelman_rubin(each[:, :, varies]).max() for each in (rewards, np.sqrt(squares)))
    sd_error, chance_error = (each.std((0, 1)) / np.sqrt(_ess(each)) for each in (squares / 2, wins))
    return Reference(mean, sd, wins.mean((0, 1)), ess**-0.5, sd_error, chance_error, ess.min(), r_hat, divergent)


def nuts(posterior: Posterior, seed: int) -> Reference:
    """Chains from dispersed starts, with smaller steps, more steps or more chains until no doubt is left."""

    # The length and the target are arguments of the compiled chain, so another attempt compiles nothing.
    @jax.jit
    def chain(key: jax.Array, start: jax.Array, acceptance: float, thinning: int) -> tuple[jax.Array, jax.Array]:
        begin, move = hmc(lambda point: -posterior.log_density(point), algo="NUTS")
        state = begin(start, WARMUP, dense_mass=posterior.case.dense, target_accept_prob=acceptance, rng_key=key)

        def step(index: jax.Array, carry: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, jax.Array, jax.Array]:
            state, points, divergences = move(carry[0]), *carry[1:]
            slot = jnp.maximum(index - WARMUP, 0) // thinning
            return state, points.at[slot].set(state.z), divergences + (state.diverging & (index >= WARMUP))

        carry = state, jnp.zeros((DRAWS, posterior.size)), jnp.zeros(())
        _, points, divergences = jax.lax.fori_loop(0, WARMUP + DRAWS * thinning, step, carry)
        return jax.vmap(posterior.rewards)(points), divergences / (DRAWS * thinning)

    rng, acceptance, thinning = np.random.default_rng(seed), posterior.case.acceptance, 1
    runs: list[tuple[jax.Array, jax.Array]] = []
    while True:
        starts = rng.uniform(-2, 2, (len(runs) or CHAINS, posterior.size))
        runs += [chain(jax.random.key(rng.integers(2**31)), start, acceptance, thinning) for start in starts]
        rewards, divergent = map(np.array, zip(*runs, strict=True))
        found = _summary(rewards, divergent.mean())
        if not found.doubts():
            return found
        if found.divergent > MOST_DIVERGENT:
            if acceptance > MOST_ACCEPTANCE:
                return found
            runs, acceptance = [], 1 - (1 - acceptance) / 5
        elif found.r_hat >= MOST_R_HAT or found.ess < 0.1 * DRAWS * len(runs):
            if thinning >= MOST_THINNING:
                return found
            runs, thinning = [], 3 * thinning
        elif len(runs) >= MOST_CHAINS:
            return found


def quadrature(posterior: Posterior, seed: int) -> Reference:
    """Sobol points over the case's whole box, so no mode is missed. Each axis is stretched to where the mass is.

    Unlike a grid, they never tie two arms, and independent scrambles give the error.
    """
    box, rng = posterior.case.box, np.random.default_rng(seed)
    low, high = (
        np.asarray(ravel_pytree({name: np.full(shape, box[name][end]) for name, shape in posterior.shapes.items()})[0])
        for end in (0, 1)
    )

    @jax.jit
    def evaluate(points: np.ndarray) -> tuple[jax.Array, jax.Array]:
        return jax.lax.map(lambda at: (posterior.log_density(at), posterior.rewards(at)), points, batch_size=256)

    def integrate(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weights and rewards of points that fill each axis's bins by `shares`, and what those bins matter."""
        cube = qmc.Sobol(posterior.size, rng=rng).random(POINTS).T
        edges = np.cumsum(np.pad(shares, ((0, 0), (1, 0))), 1)
        places = np.array([np.interp(*axis, np.arange(BINS + 1)) for axis in zip(cube, edges, strict=True)])
        bins = np.minimum(places.astype(int), BINS - 1)
        density, rewards = map(np.asarray, evaluate(low + (high - low) * places.T / BINS))
        weights = special.softmax(density - np.log(np.take_along_axis(shares, bins, 1)).sum(0))
        squares = (rewards - np.tensordot(weights, rewards, 1)) ** 2
        variance = np.tensordot(weights, squares, 1)
        # A bin matters for its mass, and for its part in any reward's variance.
        matter = weights * (1 + np.max(squares / np.where(variance > 0, variance, 1), (1, 2)))
        return weights, rewards, np.array([np.bincount(axis, matter, BINS) for axis in bins])

    shares = np.full((posterior.size, BINS), 1 / BINS)
    for _ in range(REFINEMENTS):
        # The root keeps points in the places that look unimportant so far.
        root = np.sqrt(integrate(shares)[2])
        shares = 0.2 * shares + 0.8 * root / root.sum(1, keepdims=True)
    estimates, ess = [], 0.0
    for _ in range(SCRAMBLES):
        weights, rewards, matter = integrate(shares)
        if matter[:, [0, -1]].max() > 1e-5:
            raise ValueError(f"the posterior of {posterior.case.name} reaches the edge of its box; widen it")
        mean = np.tensordot(weights, rewards, 1)
        sd = np.sqrt(np.tensordot(weights, (rewards - mean) ** 2, 1))
        estimates.append([mean, sd, np.tensordot(weights, _wins(rewards), 1)])
        ess += 1 / np.sum(weights**2)
    mean, sd, chance = np.mean(estimates, 0)
    errors, unit = np.std(estimates, 0, ddof=1) / np.sqrt(SCRAMBLES), np.where(sd > 0, sd, 1)
    return Reference(mean, sd, chance, errors[0] / unit, errors[1] / unit, errors[2], ess)


def _described(value: Any) -> str:
    """Text that changes with a function's code, helpers or constants, but not with its comments or layout."""
    if inspect.isfunction(value):
        if value.__module__.partition(".")[0] in ("jax", "numpy", "numpyro", "scipy"):
            return value.__qualname__
        outer = inspect.getclosurevars(value)
        code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(value))))
        return code + _described(outer.nonlocals | outer.globals)
    if isinstance(value, dict):
        return _described(sorted(value.items()))
    if isinstance(value, np.ndarray):
        return _described(value.tolist())
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_described, value))}]"
    if isinstance(value, float):
        return f"{value:.10g}"
    return repr(value) if isinstance(value, int | str | None) else type(value).__name__


def reference(case: Case, rows: Rows, seed: int, cache: Path) -> Reference:
    """The case's reference, from the folder `cache` if it is there. Raises if it cannot be trusted."""
    model = [case.fn, case.arms, case.payoff, case.arm_features, _columns(case.judged)]
    digest = hashlib.sha256(_described([*model, _columns(rows.contexts), *rows[1:]]).encode()).hexdigest()[:12]
    path = cache / f"{case.name}_{len(rows.arms)}_{seed}_{digest}.json"
    if path.is_file():
        found = Reference(**{name: np.array(value)[()] for name, value in json.loads(path.read_text()).items()})
        if not found.doubts():
            return found
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        found = (quadrature if case.box else nuts)(Posterior(case, rows), seed)
    if doubts := found.doubts():
        raise RuntimeError(f"the reference has {' and '.join(doubts)}")
    cache.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # so that another run never reads half a file
    partial.write_text(json.dumps({name: np.asarray(value).tolist() for name, value in found._asdict().items()}))
    partial.replace(path)
    return found
