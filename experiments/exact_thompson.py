"""Thompson's regret on our belief, beside Thompson sampling from the exact posterior.

The exact posteriors are grids or closed forms in NumPy. Both sides play the same fixed truth.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

import bayesbandits as bb
from experiments import common
from experiments.accuracy import awkward

PRICES, DOSES = np.array([10.0, 20.0]), np.array([0.0, 2.5, 5.0, 7.5, 10.0])


def price_ladder(context: None, price: Array, position: Array) -> None:
    """No more people buy at the dearer price than at the cheaper."""
    cheap = numpyro.sample("cheap", dist.Uniform(0.0, 1.0))
    rate = jnp.stack([cheap, numpyro.sample("dear", dist.Uniform(0.0, cheap))])[position]
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Bernoulli(rate))


def vague_rates(context: None, arm: Array, n_arms: int) -> None:
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(0.1, 0.1))
    numpyro.sample("y", dist.Poisson(rate[arm]))


class Grid:
    """A posterior on a grid. `rewards` has a row for each point; the methods take each arm's pulls and sums."""

    rewards: np.ndarray

    def log_posterior(self, pulls: np.ndarray, sums: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def chances(self, pulls: np.ndarray, sums: np.ndarray) -> np.ndarray:
        density = self.log_posterior(pulls, sums)
        weights = np.bincount(self._best, np.exp(density - density.max()), len(pulls))
        return weights / weights.sum()

    def choose(self, pulls: np.ndarray, sums: np.ndarray, rng: np.random.Generator) -> int:
        return rng.choice(len(pulls), p=self.chances(pulls, sums))

    @functools.cached_property
    def _best(self) -> np.ndarray:
        return self.rewards.argmax(1)


class Ladder(Grid):
    def __init__(self) -> None:
        # The prior is uniform in the cheaper rate and in the dearer one's share of it.
        cheap, share = (axis.ravel() for axis in np.meshgrid(*[(np.arange(120) + 0.5) / 120] * 2))
        rates = np.column_stack([cheap, cheap * share])
        self.rewards, self._logs = rates * PRICES, np.log(np.hstack([rates, 1 - rates]))

    def log_posterior(self, pulls: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return self._logs @ np.r_[sums, pulls - sums]


class BellCurve(Grid):
    def __init__(self) -> None:
        best, top = (axis.ravel() for axis in np.meshgrid(np.arange(-7, 17, 0.05) + 0.025, np.linspace(-7, 7, 100)))
        self.rewards = top[:, None] * np.exp(-0.5 * ((DOSES - best[:, None]) / 1.5) ** 2)
        self._prior, self._squares = -(((best - 5) / 3) ** 2 + (top / 2) ** 2) / 2, self.rewards**2 / 2

    def log_posterior(self, pulls: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return self._prior + self.rewards @ sums - self._squares @ pulls


class Gamma:
    def choose(self, pulls: np.ndarray, sums: np.ndarray, rng: np.random.Generator) -> int:
        return int(np.argmax(rng.gamma(0.1 + sums, 1 / (0.1 + pulls))))


class Fixed(bb.Env):
    """Arms whose outcomes have these means in every run."""

    def __init__(self, model: bb.Model, means: Sequence[float], worth: Any, noise: Callable[..., Array]) -> None:
        self.model, self.means, self.noise = model, np.array(means), noise
        self.expected = self.means * worth

    def step(self, world: None, key: Array, round: Array) -> tuple[None, Array]:
        return world, jnp.zeros(0)

    def rewards(self, world: None, context: Array) -> Array:
        return jnp.asarray(self.expected)

    def outcome(self, world: None, context: Array, arm: Array, key: Array) -> Array:
        return self.noise(key, jnp.asarray(self.means)[arm])


class Task(NamedTuple):
    build: Callable[[], Fixed]
    exact: Callable[[], Grid | Gamma]
    noise: Callable[[np.random.Generator, float], float]

    @property
    @functools.cache  # noqa: B019  There are only three.
    def env(self) -> Fixed:
        return self.build()


def _normal(key: Array, mean: Array) -> Array:
    return mean + jax.random.normal(key)


TASKS = {
    "price ladder": Task(
        lambda: Fixed(bb.Model(price_ladder, [10, 20]), [0.5, 0.2], PRICES, jax.random.bernoulli),
        Ladder,
        lambda rng, rate: rng.random() < rate,
    ),
    "Gamma-Poisson": Task(
        lambda: Fixed(bb.Model(vague_rates, 4), [0.0, 0.6, 0.8, 1.0], 1.0, jax.random.poisson),
        Gamma,
        lambda rng, rate: rng.poisson(rate),
    ),
    "bell curve": Task(
        lambda: Fixed(
            bb.Model(awkward.bell_curve, DOSES.tolist()), 0.8 * np.exp(-0.5 * ((DOSES - 8.3) / 1.5) ** 2), 1.0, _normal
        ),
        BellCurve,
        lambda rng, mean: rng.normal(mean),
    ),
}


def exact_regrets(task: Task, rounds: int, runs: int, seed: int) -> np.ndarray:
    rng, exact, env, regrets = np.random.default_rng(seed), task.exact(), task.env, []
    for _ in range(runs):
        pulls, sums = np.zeros((2, len(env.means)))
        for _ in range(rounds):
            arm = exact.choose(pulls, sums, rng)
            pulls[arm] += 1
            sums[arm] += task.noise(rng, env.means[arm])
        regrets.append(pulls @ (env.expected.max() - env.expected))
    return np.array(regrets)


def main(argv: Sequence[str] | None = None) -> None:
    args = common.parser(__doc__).parse_args(argv)
    rounds, runs, lines = *((20, 2) if args.quick else (1000, 1500)), []
    for name, task in list(TASKS.items())[: 1 if args.quick else None]:
        model = task.env.model
        models = {"default": model} | (
            {} if args.quick else {"Laplace": bb.Model(model.fn, model.arms, inference="laplace")}
        )
        planners = {label: (each, bb.Thompson()) for label, each in models.items()}
        ours = bb.simulate(task.env, None, planners, rounds, runs, args.seed).regret.isel(round=-1).values
        lines.append([name, *map(common.estimate, [exact_regrets(task, rounds, runs, args.seed), *ours])])
    common.write_table(args.out, "exact_thompson", ["task", "exact", *models], lines)


if __name__ == "__main__":
    main()
