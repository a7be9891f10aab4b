"""What every planning planner must do, and what the ones without a table are for."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits.numerics import make_key
from bayesbandits.planners.information_directed import least_ratio

PLANNERS = [bb.Lookahead(), bb.Gittins(), bb.InformationDirected(), bb.ValueIteration(horizon=8)]
each_planner = pytest.mark.parametrize("planner", PLANNERS, ids=lambda planner: type(planner).__name__)


@pytest.fixture(scope="module")
def models():
    return {"beta": bb.models.bernoulli(3), "normal": bb.models.linear(3, noise_sd=1.0, pooled=False)}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@dataclasses.dataclass(frozen=True)
class Normal:
    """Just enough of a belief, about rewards with these means and shared loadings."""

    mean: np.ndarray
    shared: np.ndarray
    noise: np.ndarray | float = 1.0

    n_arms = property(lambda self: len(self.mean))

    def moments(self, context):
        return bb.Moments(jnp.asarray(self.mean), self.scores(context).sd)

    def rows_seen(self, context):
        return None

    def scores(self, context):
        noise = jnp.broadcast_to(self.noise, self.n_arms)
        return bb.Scores(jnp.asarray(self.mean), jnp.asarray(self.shared), jnp.zeros((self.n_arms, 0)), noise)

    def rewards(self, context, scores):
        return scores

    def chances(self, planner):
        plan = planner.solve(self, 0, False)
        situation = bb.Situation(self, jnp.zeros(0), jnp.ones(self.n_arms, bool), plan, planner.start(plan, self))
        return np.asarray(jax.jit(lambda: planner.probabilities(situation, make_key(0)))())


@each_planner
@pytest.mark.parametrize("kind", ["beta", "normal"])
def test_tied_arms_are_played_evenly(models, kind, planner):
    decisions = [bb.Agent(models[kind], planner, seed=seed).choose() for seed in range(30)]
    assert {decision.arm for decision in decisions} == {0, 1, 2}
    assert [decision.propensity for decision in decisions] == pytest.approx([1 / 3] * 30)
    only = bb.Agent(models[kind], planner).choose(available=[2])
    assert (only.arm, only.propensity) == (2, 1)


@each_planner
def test_a_batch_is_spread_over_the_arms_in_doubt_and_ties_are_broken_at_random(models, planner):
    agent = bb.Agent(models["beta"], planner, seed=0)
    agent.update(None, [0] * 12 + [1, 2], [1] * 6 + [0] * 8)
    decisions = agent.choose_many(40)
    assert set(decisions.arm) == {0, 1, 2} and decisions.propensity.min() < 0.6
    agent.observe(decisions, 0)
    assert agent.history.count == 54


@pytest.mark.parametrize("planner", [bb.Lookahead(horizon=1000), bb.InformationDirected()])
def test_an_arm_is_played_for_what_it_tells_about_others(planner):
    """Arm 2 can never be the best, but it shows the sign of the one parameter that decides between the others."""
    belief = Normal(np.array([0.0, -0.02, -0.3]), np.array([[0.0], [0.05], [0.05]]), noise=np.array([1, 1, 1e-4]))
    assert belief.chances(planner)[2] > 0
    assert dataclasses.replace(belief, noise=1.0).chances(planner)[2] == 0


def test_lookahead_ignores_uncertainty_that_all_arms_share_and_is_greedy_at_the_end():
    assert Normal(np.array([0.0, -0.01]), np.array([[5.0], [5.0]])).chances(bb.Lookahead())[0] == 1
    unsure = Normal(np.array([0.0, -0.5]), np.array([[0.0], [1.0]]))
    assert unsure.chances(bb.Lookahead(horizon=100))[1] == 1
    assert unsure.chances(bb.Lookahead(horizon=1))[0] == 1


def test_the_information_ratio_is_the_least_over_all_pairs():
    rng, shares = np.random.default_rng(0), np.linspace(0, 1, 2001)[:, None]
    regret, information = rng.exponential(size=(2, 200, 7)) ** 2
    one, other, share = map(np.asarray, jax.jit(jax.vmap(least_ratio))(regret, information, np.ones((200, 7), bool)))
    chances = one * (1 - share[:, None]) + other * share[:, None]
    found = np.sum(chances * regret, -1) ** 2 / np.sum(chances * information, -1)

    def ratio(i, j):
        cost, gain = (part[:, i] + shares * (part[:, j] - part[:, i]) for part in (regret, information))
        return (cost**2 / gain).min(0)

    assert np.all(found <= np.min([ratio(*pair) for pair in itertools.combinations(range(7), 2)], 0) * (1 + 1e-6))


def test_lookahead_settles_on_a_good_arm_among_hundreds():
    """Trying each of 200 uniform arms once would alone cost 100."""
    result = bb.simulate(bb.envs.from_model(bb.models.bernoulli(200)), None, bb.Lookahead(), 500, runs=8)
    assert result.regret[..., -1].mean() < 50
