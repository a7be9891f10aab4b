"""The gallery's inference method, which uses public names alone, through every driver."""

import copy
import dataclasses
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesbandits as bb
from inference import importance_sampling
from inference.importance_sampling import ImportanceSampling, model

ROWS = (None, [10, 10, 20, 20], [1, 0, 1, 0])
COUNTS = np.array([6, 4, 2, 8])


def by_quadrature(counts):
    """Each price's expected reward, as its mean and sd, on a grid over the two rates."""
    cheap, share = np.meshgrid(*[(np.arange(500) + 0.5) / 500] * 2)
    dear = cheap * share
    weights = cheap ** counts[0] * (1 - cheap) ** counts[1] * dear ** counts[2] * (1 - dear) ** counts[3]
    means = [np.average(reward, weights=weights) for reward in (10 * cheap, 20 * dear)]
    squares = [np.average(reward**2, weights=weights) for reward in (10 * cheap, 20 * dear)]
    return np.array([means, np.sqrt(squares - np.square(means))])


def assert_posterior(agent, counts):
    np.testing.assert_allclose(agent.predict()[["mean", "sd"]].to_dataarray()[:, :2], by_quadrature(counts), rtol=0.05)


def test_it_imports_only_the_public_package():
    assert re.findall(r"(?:from|import) bayesbandits.*", Path(importance_sampling.__file__).read_text()) == [
        "import bayesbandits as bb"
    ]


def test_batches_live_rounds_and_forgetting_give_the_posterior():
    batch, live = bb.Agent(model), bb.Agent(model, half_life=10**9)
    batch.update(*ROWS, weights=COUNTS)
    for arm, outcome in zip(np.repeat(ROWS[1], COUNTS), np.repeat(ROWS[2], COUNTS), strict=True):
        live.observe(live.choose(available=[arm]), outcome)
    assert_posterior(batch, COUNTS)
    assert_posterior(live, COUNTS)
    batch.belief = batch.belief.inference.forget(batch.belief, 0.5)
    assert_posterior(batch, COUNTS / 2)


def test_it_is_stored_takes_new_arms_and_goes_to_arviz(tmp_path):
    with bb.Agent.open(tmp_path / "agent.db", model, bb.UCB()) as agent:
        agent.update(*ROWS, weights=COUNTS)
        agent.add_arm(30)
    loaded = bb.Agent.load(tmp_path / "agent.db", model)
    assert_posterior(loaded, COUNTS)
    posterior = loaded.to_arviz(groups="posterior").posterior
    assert 10 * posterior["cheap"].mean() == pytest.approx(by_quadrature(COUNTS)[0, 0], rel=0.05)
    for inference in (None, ImportanceSampling(100)):
        with pytest.raises(ValueError, match="differs in inference"):
            bb.Agent.load(tmp_path / "agent.db", bb.Model(model.fn, [10, 20], inference=inference))
    loaded.belief = loaded.belief
    with pytest.raises(ValueError, match="does not hold them all"):
        copy.deepcopy(loaded).add_arm(40)


def test_planners_learn_with_it_in_a_simulation():
    small = bb.Model(model.fn, [10, 20], inference=ImportanceSampling(300))
    planners = {"lookahead": bb.Lookahead(horizon=200), "thompson": bb.Thompson(), "random": bb.EpsilonGreedy(1.0)}
    regret = bb.simulate(bb.envs.from_model(small), small, planners, 200, 16).regret.isel(round=-1).mean("run")
    assert (regret[:2] < regret[2] / 3).all()


def test_a_method_that_refits_is_called_on_schedule_by_both_drivers():
    @dataclasses.dataclass(frozen=True)
    class OnlyRefits(ImportanceSampling):
        refits = True

        def update(self, belief, row):
            return belief

        def refit(self, belief, rows, folded):
            wins, pulls = jnp.sum(rows.weight * rows.outcome), jnp.sum(rows.weight)
            rate = belief.values["rate"]
            return belief.replace(log_weights=wins * jnp.log(rate) + (pulls - wins) * jnp.log1p(-rate))

    def coin(context, sign):
        rate = numpyro.sample("rate", dist.Beta(1.0, 1.0))
        numpyro.deterministic("expected_reward", sign * (rate - 0.5))
        numpyro.sample("y", dist.Bernoulli(rate))

    refitted = bb.Model(coin, [-1, 1], inference=OnlyRefits(2000))
    agent = bb.Agent(refitted, seed=0)
    for _ in range(8):  # The refits come after 2, 3, 4, 6 and 9 rows.
        agent.observe(agent.choose(), 1)
    assert agent.predict()["outcome_mean"][0] == pytest.approx(7 / 8, abs=0.01)
    result = bb.simulate(bb.envs.from_model(refitted), refitted, bb.Thompson(), 200, 8)
    assert result.regret.isel(round=-1).mean() < 10


def test_laplace_can_be_asked_for_and_other_names_are_refused():
    def mean(context, arm):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0))

    agent = bb.Agent(bb.Model(mean, 1, inference="laplace"))
    agent.update(None, [0], [2.0], weights=[3])
    assert "Laplace" in agent.model.method and agent.predict()["mean"].item() == pytest.approx(1.5)
    with pytest.raises(ValueError, match="pass one of 'laplace'"):
        bb.Model(mean, 1, inference="nuts")
