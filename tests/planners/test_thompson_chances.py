"""Thompson's propensities against quadrature and against plain draws."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesbandits as bb


def exact_chances(laws, payoff):
    """Each arm's chance of the highest payoff × rate, integrated over its own quantiles."""
    edges = stats.norm.cdf(np.linspace(-6, 6, 801))
    chances = []
    for arm, worth in enumerate(payoff):
        rewards = worth * laws.ppf((edges[1:, None] + edges[:-1, None]) / 2)[:, arm : arm + 1]
        below = np.where(payoff > 0, laws.cdf(rewards / payoff), laws.sf(rewards / payoff))
        chances.append(np.diff(edges) @ np.delete(below, arm, 1).prod(1))
    return np.array(chances)


def visits(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(1.0, 2.0))
    numpyro.sample("y", dist.Poisson(rate[arm]))


@pytest.mark.parametrize("family", ["beta", "gamma"])
def test_independent_rates_get_their_chances_by_quadrature(family):
    rng, payoff = np.random.default_rng(0), np.ones(5)
    model = bb.models.bernoulli(5, payoff=payoff) if family == "beta" else bb.Model(visits, 5, payoff=payoff)
    prior, chances = model.prior(), jax.jit(lambda belief: belief.chances_of_best(np.zeros(0), np.ones(5, bool)))
    for _ in range(25):
        pulls = np.floor(10 ** rng.uniform(-1, rng.choice([1, 3, 7]), 5))
        won = rng.binomial(pulls.astype(int), 10 ** rng.uniform(-3, 0) * rng.uniform(0.8, 1, 5))
        payoff = rng.uniform(1, rng.choice([1.001, 3]), 5) * rng.choice([1, 1, -1])
        counts = np.column_stack([won, pulls - won * (family == "beta")])
        laws = stats.beta(1 + won, 1 + pulls - won) if family == "beta" else stats.gamma(1 + won, scale=1 / (2 + pulls))
        with jax.enable_x64(True):
            found = chances(prior.replace(counts=counts, arms=prior.arms._replace(payoff=payoff)))
        np.testing.assert_allclose(found, exact_chances(laws, payoff), atol=0.008)


def test_arms_with_a_fixed_reward_share_their_ties():
    agent = bb.Agent(bb.models.bernoulli(4, payoff=[0, 0, -1, 1]), bb.Thompson())
    np.testing.assert_allclose(
        agent.probabilities(2, [[0, 1, 2], [0, 1, 3]]), [[0.5, 0.5, 0, 0], [0, 0, 0, 1]], atol=1e-3
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: bb.models.linear(4, 6, shared_slope=True, pooled=False, payoff=[1, 2, 1, 1]),
        lambda: bb.models.logistic(4, 6),
    ],
)
def test_a_normal_beliefs_quick_estimate_agrees_with_its_decisions(build):
    rng, agent = np.random.default_rng(0), bb.Agent(build(), bb.Thompson(), seed=0)
    agent.update(rng.normal(size=(12, 6)), np.arange(12) % 4, rng.random(12) < 0.5)
    arms = agent.choose_many(np.ones((20_000, 6))).arm
    np.testing.assert_allclose(agent.probabilities(np.ones((8, 6))).mean(0), np.bincount(arms) / 20_000, atol=0.015)
