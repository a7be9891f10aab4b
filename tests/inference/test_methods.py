"""Particles, the variational Gaussian and Gamma-Poisson through everything that an agent does."""

import copy
import datetime

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesbandits as bb
from bayesbandits import step
from bayesbandits.beliefs.particles import ParticleBelief
from bayesbandits.data.records import Rows
from bayesbandits.inference import coreset, smc

NOTHING = np.zeros(0)


def events(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 4.0))
    numpyro.deterministic("expected_reward", 3 * rate[arm])
    numpyro.sample("y", dist.Poisson(rate[arm] * context[0] / 2))


def rates(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.sample("y", dist.Poisson(rate[arm]))


def waits(context, arm, n_arms):
    """Conjugate, though not in a way that is recognised, so the posterior is known."""
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(1.0, 1.0))
    numpyro.deterministic("expected_reward", rate[arm])
    numpyro.sample("y", dist.Exponential(rate[arm]))


def pooled(context, arm, n_arms):
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", n_arms):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(spread * z[arm], 1.0))


MODELS = {
    "gamma": bb.Model(rates, 2),
    "particles": bb.Model(waits, 2),
    "mixture": bb.Model(pooled, 12),
}


def assert_gamma(belief, shape, rate, within=0.08):
    mean, sd = (np.asarray(part)[: len(shape)] for part in belief.predict(NOTHING)[0])
    np.testing.assert_allclose((mean * rate - shape) / np.sqrt(shape), 0, atol=within)
    np.testing.assert_allclose(sd * rate / np.sqrt(shape), 1, atol=within)


def pooled_posterior(pulls, sums):
    """The means and sds of the effects, and the mean of the spread."""
    spread = np.linspace(1e-3, 5, 2000)[:, None]
    variance = 1 / (spread**-2 + pulls)
    mean = variance * sums
    log_weights = np.sum(mean * sums / 2 + np.log(variance / spread**2) / 2, 1) - spread[:, 0] ** 2 / 2
    weights = smc.normalised(log_weights)
    return weights @ mean, np.sqrt(weights @ (variance + mean**2) - (weights @ mean) ** 2), weights @ spread[:, 0]


def test_gamma_poisson_with_exposure_is_exact():
    model = bb.Model(events, 2, 1)
    agent = bb.Agent(model)
    agent.update([[2.0], [6.0], [0.0], [1.0]], [0, 0, 1, 1], [1, 4, 0, 2])
    shape, rate = np.array([7.0, 4.0]), np.array([8.0, 4.5])
    found = agent.predict([4.0])
    assert model.method == "conjugate Gamma-Poisson (exact)"
    np.testing.assert_allclose([found["mean"], found["sd"]], [3 * shape / rate, 3 * shape**0.5 / rate])
    law = stats.nbinom(shape, rate / (rate + 2))
    np.testing.assert_allclose([found["outcome_mean"], found["outcome_sd"]], [law.mean(), law.std()])
    following, chances = agent.belief.successors(np.array([4.0]), 0)
    counts = np.asarray(following.counts)[:, 0, 0] - 5
    np.testing.assert_allclose(
        [np.asarray(chances) @ counts**n for n in (1, 2, 3)], [law.moment(n)[0] for n in (1, 2, 3)]
    )
    with pytest.raises(ValueError, match="exposure"):
        agent.update([[0.0]], [0], [1])


def test_a_rate_that_is_not_just_multiplied_is_not_taken_for_conjugate():
    def with_background(context, arm):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0)) + 0.5))

    assert bb.Model(with_background, 1).method.startswith("particles")


@pytest.mark.parametrize("name", MODELS)
def test_every_planner_runs_on_every_method(name):
    model = MODELS[name]
    agent = bb.Agent(model)
    agent.update(None, [0, 1] * 30, [1, 3] * 30)
    better, belief = 0 if name == "particles" else 1, agent.belief
    planners = [
        bb.Thompson(0.9),
        bb.UCB(),
        bb.EpsilonGreedy(),
        bb.Lookahead(horizon=9),
        bb.Gittins(),
        bb.InformationDirected(),
    ]
    planners += [bb.ValueIteration(horizon=9), bb.DeepValueIteration(horizon=9)] * (name != "mixture")
    plans = [step.plan_for(planner, belief, 0) for planner in planners]

    @jax.jit
    def choices(belief, plans):
        situations = [
            bb.Situation(belief, NOTHING, jnp.arange(belief.n_arms) < 2, plan, planner.start(plan, belief))
            for planner, plan in zip(planners, plans, strict=True)
        ]
        return [step.act(*pair, jax.random.key(1))[0].arm for pair in zip(planners, situations, strict=True)]

    with jax.enable_x64(True):
        assert [int(arm) for arm in choices(belief, plans)] == [better] * len(planners)


@pytest.mark.parametrize("name", ["particles", "mixture"])
def test_successors_average_to_the_present_belief(name):
    @jax.jit
    def means(belief):
        following, chances = belief.successors(NOTHING, jnp.asarray(0))
        return chances, jax.vmap(lambda each: each.moments(NOTHING).mean)(following), belief.moments(NOTHING)

    with jax.enable_x64(True):
        chances, later, now = jax.tree.map(np.asarray, means(MODELS[name].prior()))
    np.testing.assert_allclose(chances @ later, now.mean, atol=1e-9)
    assert 0.1 * now.sd[0] < np.sqrt(chances @ (later[:, 0] - now.mean[0]) ** 2) < now.sd[0]


def test_an_agent_makes_the_decisions_of_a_simulation_and_a_stored_copy_follows(tmp_path):
    model = MODELS["particles"]
    run = bb.simulate(bb.envs.from_model(model), model, bb.Thompson(), 60, 1, record=True).isel(planner=0, run=0)
    agent = bb.Agent(model, bb.Thompson(), seed=int(run.agent_seed))
    for round, (arm, outcome) in enumerate(zip(run.arm.values, run.outcome.values, strict=True)):
        if round == 25:
            agent.save(tmp_path / "agent.db")
            agent, other = (bb.Agent.open(tmp_path / "agent.db", model, seed=int(run.agent_seed)) for _ in range(2))
        decision = agent.choose()
        assert decision.arm == arm
        agent.observe(decision, outcome)
    np.testing.assert_array_equal(other.belief.points, agent.belief.points)
    assert_gamma(agent.belief, 1 + np.bincount(run.arm, None, 2), 1 + np.bincount(run.arm, run.outcome, 2))
    last = agent.path(points=2)["expected_reward"].isel(round=-1)
    np.testing.assert_allclose(last.sel(statistic="mean"), agent.predict()["mean"], rtol=0.06)


def test_particles_forget_and_take_a_new_arm():
    now = [0.0]
    agent = bb.Agent(MODELS["particles"], half_life=datetime.timedelta(days=1), clock=lambda: now[0])
    agent.update(None, [0, 1] * 200, [0.5, 2.0] * 200)
    now[0] += 6 * 86400
    assert_gamma(agent.belief, 1 + np.array([200, 200]) / 64, 1 + np.array([100, 400]) / 64)
    agent.add_arm(2)
    assert_gamma(agent.belief, 1 + np.array([200, 200, 0]) / 64, 1 + np.array([100, 400, 0]) / 64)


def test_particles_hand_over_only_to_a_gaussian_that_agrees():
    rng, now = np.random.default_rng(0), [0.0]
    agent = bb.Agent(MODELS["particles"], half_life=datetime.timedelta(days=1), clock=lambda: now[0])
    y = rng.exponential(size=6000)
    agent.update(None, [0] * 3000, y[:3000])
    shape, rate = np.array([3001, 3001, 1]), 1 + np.array([y[:3000].sum(), y[3000:].sum(), 0])
    assert isinstance(agent.belief, ParticleBelief) and agent.belief.target.held <= 1024
    assert_gamma(agent.belief, shape[[0, 2]], rate[[0, 2]])
    agent.update(None, [1] * 3000, y[3000:])
    twin = copy.deepcopy(agent)
    assert twin.belief.inference.name == "variational Gaussian" and "variational Gaussian" in repr(twin)
    assert_gamma(twin.belief, shape[:2], rate[:2], within=0.02)
    twin.add_arm(2)  # Its prior is far from normal.
    assert isinstance(twin.belief, ParticleBelief)
    assert_gamma(twin.belief, shape, rate)
    now[0] += 13 * 86400  # And so is the posterior, once nearly all is forgotten.
    assert_gamma(agent.belief, 1 + (shape[:2] - 1) / 2**13, 1 + (rate[:2] - 1) / 2**13)


def test_particles_keep_what_replaced_arms_taught_about_a_shared_parameter():
    def shifted(context, arm, n_arms):
        slope = numpyro.sample("slope", dist.Normal(0.0, 2.0))
        with numpyro.plate("arm", n_arms):
            level = numpyro.sample("level", dist.Gamma(2.0, 1.0))
        numpyro.sample("y", dist.StudentT(5.0, level[arm] + slope * context[0], 1.0))

    model, rng = bb.Model(shifted, 2, 1), np.random.default_rng(0)
    belief, history = model.prior(), model.history()
    for arm in (0, 1, 1, 1, 1):
        x = rng.normal(size=(40, 1))
        belief = history.learn(belief, model.rows(x, [arm] * 40, 2 + 0.7 * x[:, 0] + rng.standard_t(5, 40)))
        belief = history.reset_arms(belief, np.array([False, True]))
    drawn = jax.tree.map(np.asarray, model.posterior_draws(belief, jax.random.key(0), 4000).values)
    # A row of Student's t with 5 degrees of freedom has an information of 3/4.
    assert isinstance(belief, ParticleBelief) and drawn["slope"].std() == pytest.approx(150**-0.5, rel=0.2)
    assert drawn["slope"].mean() == pytest.approx(0.7, abs=0.25)
    np.testing.assert_allclose([drawn["level"].mean(0), drawn["level"].std(0)], [[2, 2], [30**-0.5, 2**0.5]], rtol=0.25)


def test_a_mixture_carries_the_doubt_about_a_spread_into_decisions_and_arviz():
    rng, agent = np.random.default_rng(0), bb.Agent(MODELS["mixture"])
    arm = rng.integers(10, size=24)
    y = rng.normal(rng.normal(0, 0.7, 12)[arm])
    agent.update(None, arm[:20], y[:20])
    for row in range(20, 24):
        agent.update(None, arm[row : row + 1], y[row : row + 1])
    mean, sd, spread = pooled_posterior(np.bincount(arm, None, 12), np.bincount(arm, y, 12))
    found, drawn = agent.predict(), agent.to_arviz(4000, groups="posterior").posterior
    for ours, theirs in [
        (found["mean"], found["sd"]),
        (drawn.expected_reward.mean(("chain", "draw")), drawn.expected_reward.std(("chain", "draw"))),
    ]:
        np.testing.assert_allclose([(ours - mean) / sd, theirs / sd - 1], 0, atol=0.12)
    assert drawn.spread.mean() == pytest.approx(spread, rel=0.1) and len(np.unique(drawn.spread)) == 4000


@pytest.mark.parametrize("count", [12, 3])
def test_replaced_arms_go_on_informing_the_spread(count):
    model, rng = MODELS["mixture"] if count == 12 else bb.Model(pooled, count), np.random.default_rng(0)
    belief, history, sums = model.prior(), model.history(), []
    # The arms that are replaced differ far more than those that stay.
    for effect, arm in [
        *zip(rng.normal(0, 0.1, count), range(count), strict=True),
        *((1.5 * (-1) ** n, 0) for n in range(5)),
    ]:
        if len(sums) >= count:
            belief = history.reset_arms(belief, np.arange(count) == arm)
        sums.append((y := rng.normal(effect, 1, 30)).sum())
        belief = history.learn(belief, model.rows(None, [arm] * 30, y))
    drawn = model.posterior_draws(history.refit(belief), jax.random.key(0), 1000).values["spread"]
    assert isinstance(belief, ParticleBelief) == (count == 3)
    assert np.mean(np.asarray(drawn)) == pytest.approx(pooled_posterior(30, np.array(sums))[2], rel=0.1)


def test_a_spread_for_each_of_many_brands_is_learned_and_takes_a_new_brand():
    def branded(context, arm, n_arms):
        with numpyro.plate("brand", (n_arms + 9) // 10):
            spread = numpyro.sample("spread", dist.HalfNormal(1.0))
        with numpyro.plate("arm", n_arms):
            z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(spread[arm // 10] * z[arm], 1.0))

    rng, agent = np.random.default_rng(0), bb.Agent(bb.Model(branded, 140))
    arm = rng.integers(130, size=400)
    y = rng.normal(rng.normal(0, np.repeat(np.abs(rng.normal(size=14)), 10))[arm])
    agent.update(None, arm[:390], y[:390])
    agent.update(None, arm[390:], y[390:])
    agent.add_arm(140)
    brands = zip(*(np.bincount(arm, weights, 150).reshape(15, 10) for weights in (None, y)), strict=True)
    mean, sd = np.hstack([pooled_posterior(*brand)[:2] for brand in brands])[:, :141]
    found = agent.predict()
    np.testing.assert_allclose([(found["mean"] - mean) / sd, found["sd"] / sd - 1], 0, atol=0.15)


def test_a_mixture_that_outgrows_its_components_keeps_what_it_knew(monkeypatch):
    model = MODELS["mixture"]
    belief = (history := model.history()).learn(model.prior(), model.rows(None, [0] * 100, [2.0] * 100))
    monkeypatch.setattr("bayesbandits.inference.mixture._MOST_NUMBERS", 0)
    moved = history.moved_to(belief, bb.Model(pooled, 13).prior())
    mean, sd = map(np.asarray, moved.predict(NOTHING)[0])
    assert len(moved.gained) == 1 and mean[[0, 12]] == pytest.approx([2, 0], abs=0.03)
    assert sd[0] == pytest.approx(0.1, rel=0.05)


def test_a_non_centred_spread_is_still_learned_once_rows_are_folded():
    model, rng = MODELS["mixture"], np.random.default_rng(0)
    belief, history = model.prior(), model.history()
    history.capacity, effects = 512, np.r_[0.1, -0.1, rng.normal(0, 2, 10)]
    arms = np.r_[rng.integers(2, size=800), rng.integers(12, size=1200)]
    y = rng.normal(effects[arms])
    for start in range(0, 2000, 200):
        belief = history.learn(belief, model.rows(None, arms[start : start + 200], y[start : start + 200]))
    mean, sd, spread = pooled_posterior(np.bincount(arms), np.bincount(arms, y))
    drawn = model.posterior_draws(belief, jax.random.key(0), 1000).values["spread"]
    assert not history.complete and np.mean(np.asarray(drawn)) == pytest.approx(spread, rel=0.05)
    np.testing.assert_allclose((np.asarray(belief.predict(NOTHING)[0].mean) - mean) / sd, 0, atol=0.05)


@pytest.mark.parametrize("clicks", [0, 1, 3])
def test_a_variational_gaussian_has_the_mean_and_sd_of_a_rare_rate(clicks):
    logit = np.linspace(-20, 5, 5001)
    weights = smc.normalised(clicks * logit - 150 * np.logaddexp(0, logit) - logit**2 / 18)
    rate = 1 / (1 + np.exp(-logit))
    mean, sd = weights @ rate, np.sqrt(weights @ rate**2 - (weights @ rate) ** 2)
    agent = bb.Agent(bb.models.logistic(1, prior_sd=3))
    agent.update(None, [0] * 150, np.arange(150) < clicks)
    found = agent.predict()
    assert found["mean"].item() == pytest.approx(mean, abs=0.06 * sd) and found["sd"].item() == pytest.approx(
        sd, rel=0.12
    )


def test_a_built_in_model_keeps_its_method_in_a_file(tmp_path):
    bb.Agent(bb.models.logistic(1, prior_sd=3, inference="laplace")).save(tmp_path / "agent.db")
    assert bb.Agent.load(tmp_path / "agent.db").model.method == "Laplace, as asked"
    with pytest.raises(ValueError, match="'laplace', 'variational', 'particles'"):
        bb.models.logistic(2, inference="nuts")


def test_condensed_rows_have_the_likelihood_of_all_at_other_draws():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 4))
    rows = Rows.of(x, np.arange(20_000) < 3, np.zeros(20_000), x.sum(1) + rng.standard_t(3, 20_000))
    fitted, held_out = 1 + rng.normal(size=(2, 400, 5)) * [0.01, 0.01, 0.01, 0.01, 3]

    def terms(rows, draws=fitted):
        residuals = rows.outcome[:, None] - np.column_stack([rows.context, rows.arm]) @ draws.T
        return -2 * np.log1p(residuals**2 / 3)

    few = coreset.condensed(rows, 256, terms, rng)
    assert len(few.arm) <= 256 and few.weight.min() > 0
    assert np.std(few.weight @ terms(few, held_out) - terms(rows, held_out).sum(0)) < 0.02


def test_pairs_have_the_normal_likelihood_of_their_rows():
    rng = np.random.default_rng(0)
    arm = np.r_[rng.integers(3, size=50), 3]
    rows = Rows.of(np.zeros((51, 0)), arm, arm, rng.normal(size=51))._replace(weight=rng.random(51))
    few, means = coreset.paired(rows), rng.normal(size=4)
    totals = [each.weight @ stats.norm.logpdf(each.outcome, means[each.arm], 0.7) for each in (rows, few)]
    assert len(few.arm) == 7 and totals[0] == pytest.approx(totals[1])


def test_tempering_finds_both_modes_in_their_proportions():
    def change(points):
        modes = [np.log(share) + stats.norm.logpdf(points[0], at, 0.05) for share, at in [(0.3, -4), (0.7, 4)]]
        return np.logaddexp(*modes)

    form = smc.Form(
        lambda points, share: share * change(points) - points[0] ** 2 / 50,
        lambda points, share: (form.value(points, share), 0 * points),
    )
    rng = np.random.default_rng(0)
    points = smc.carried(rng.normal(0, 5, (1, 4096)), smc.Bridge([form], change), rng)[0]
    assert np.mean(points > 0) == pytest.approx(0.7, abs=0.03) and np.abs(points).std() == pytest.approx(0.05, rel=0.06)
