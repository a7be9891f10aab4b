"""Several outcomes for one decision, from the density to ledgers, files, logs, simulations and exports."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import special, stats

import bayesbandits as bb
from bayesbandits.diagnostics import fit

NAMES, ARMS, SPREAD = ["bought", "value"], ["plain", "coupon"], 0.5


def purchase(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        logit = numpyro.sample("logit", dist.Normal(0.0, 1.0))
        size = numpyro.sample("size", dist.Normal(0.0, 1.0))
    bought = numpyro.sample("bought", dist.Bernoulli(logits=logit[arm]))
    with numpyro.handlers.mask(mask=bought == 1):
        numpyro.sample("value", dist.LogNormal(size[arm], SPREAD))
    numpyro.deterministic("expected_reward", size[arm])  # so that `predict` has a closed form


@pytest.fixture(scope="module")
def model():
    return bb.Model(purchase, ARMS, outcomes=NAMES, inference="laplace")


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    bought = rng.random(200) < 0.4
    value = np.where(bought, rng.lognormal(1.0, SPREAD, 200), np.nan)
    return pd.DataFrame({"arm": rng.choice(ARMS, 200), "bought": bought.astype(int), "value": value})


@pytest.fixture(scope="module")
def taught(model, visits):
    agent = bb.Agent(model)
    agent.update(None, visits["arm"], visits)
    return agent


def assert_knows(agent, table):
    """Each arm's `size` is a normal mean with a known spread, learned from the logs of the values that were paid."""
    logs = np.log(table["value"][table["bought"] == 1].astype(float)).groupby(table["arm"])
    total, count = (figure.reindex(ARMS, fill_value=0) for figure in (logs.sum(), logs.count()))
    precision = 1 + count / SPREAD**2
    assert_allclose(agent.belief.predict(np.zeros(0))[0], [total / SPREAD**2 / precision, precision**-0.5], atol=1e-6)


def test_the_likelihood_is_numpyros_without_the_sites_that_a_row_lacks():
    def trial(context, dose):
        a, b, c = numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([3]))
        numpyro.sample("marker", dist.Normal(c, 1.0), obs=context[0])
        toxic = numpyro.sample("toxic", dist.Bernoulli(logits=a * dose))
        time = numpyro.sample("time", dist.Exponential(jnp.exp(b + c * toxic)))
        numpyro.factor("late", jnp.where(toxic, -(a**2) * time, b))
        numpyro.deterministic("expected_reward", a * dose)

    model = bb.Model(trial, [1.0, 2.0], 1, outcomes=["time", "toxic"], inference="laplace")
    given = {"toxic": [1, 1, 0, None], "time": [0.7, None, None, 0.7]}
    with pytest.warns(UserWarning, match="is not learned from in rows that lack") as caught:
        rows = model.rows([[0.3]] * 4, [2.0] * 4, given)
    assert [str(each.message).split()[0] for each in caught] == ["'time'", "'late'"]
    with jax.enable_x64(True):
        values = {"weights": np.array([0.2, -0.4, 0.9])}
        ours = jax.jit(jax.vmap(lambda row: model.density.log_likelihood(values, model.arms.table, row)))(rows)

        @jax.jit
        def theirs():
            hidden = [[], ["time", "late"], ["time"], ["toxic", "time", "late"]]
            parts = [numpyro.handlers.substitute(trial, values | {"toxic": x, "time": 0.7}) for x in (1, 1, 0, 0)]
            parts = [numpyro.handlers.block(f, hide=["weights", *hide]) for f, hide in zip(parts, hidden, strict=True)]
            return [log_density(part, ([0.3], 2.0), {}, {})[0] for part in parts]

        assert_allclose(ours, theirs(), rtol=1e-10)


def test_what_cannot_work_is_refused_with_the_fix(model):
    with pytest.raises(ValueError, match=r"does not say what to maximise.*expected_reward"):
        bb.Model(numpyro.handlers.block(lambda c, a: purchase(c, a, 2), hide=["expected_reward"]), 2, outcomes=NAMES)
    with pytest.raises(ValueError, match=r"'bought' is discrete.*outcomes=\['y', 'bought'\]"):
        bb.Model(purchase, 2)
    with pytest.raises(ValueError, match="each once"):
        bb.Model(purchase, 2, outcomes=["value", "value"])
    for default, message in [(0, "pass a mapping"), ({"bought": 2}, "'bought' must be 0 or 1")]:
        with pytest.raises(ValueError, match=message):
            bb.Agent(model, expire_after=1, default_outcome=default)


def test_a_batch_matches_the_closed_form(taught, visits):
    assert_knows(taught, visits)
    predicted, logit = taught.predict(), np.linspace(-5, 5, 1001)
    # A value is forecast given a purchase.
    exact = np.exp(predicted["mean"] + (predicted["sd"] ** 2 + SPREAD**2) / 2)
    assert_allclose(predicted["outcome_mean"].sel(outcome="value"), exact, rtol=0.01)
    bought, chance = visits["bought"][visits["arm"] == "plain"], special.expit(logit)
    weights = stats.norm.pdf(logit) * stats.binom.pmf(bought.sum(), len(bought), chance)
    assert_allclose(predicted["outcome_mean"].sel(arm="plain", outcome="bought"), np.average(chance, 0, weights), 0.02)
    # One pull tells about a value only as often as someone buys. A log-normal's variance over its squared mean:
    relative = np.expm1(SPREAD**2)
    noise = jax.jit(lambda belief: belief.scores(np.zeros(0)).noise)
    with jax.enable_x64(True):
        assert_allclose(noise(taught.belief), relative / predicted["outcome_mean"].sel(outcome="bought"), rtol=0.02)


def test_live_outcomes_in_every_form_are_learned_stored_and_replayed(model, tmp_path):
    path, settings = tmp_path / "agent.db", {"expire_after": 40, "default_outcome": {"bought": 0}}
    agent = bb.Agent(model, seed=0, **settings)
    made = [agent.choose() for _ in range(12)]
    bad = {"names 'valeu'": {"valeu": 1}, "pass a mapping": 1.0, r"'value' is 0.*above 0": {"bought": 1, "value": 0}}
    for message, outcome in bad.items():
        with pytest.raises(ValueError, match=message):
            agent.observe(made[0], outcome)
    with pytest.raises(ValueError, match="row 1, column 'bought'"):
        agent.observe(made[:2], {"bought": [1, 2]})
    agent.observe(made[0], {"bought": True, "value": 2.0})
    agent.observe(made[1], {"bought": 0, "value": 0})
    agent.observe(made[2:4], [{"bought": 0}, {"bought": 1, "value": 3.0}])
    agent.observe(made[4:6], {made[5].id: {"bought": 1, "value": 5.0}, made[4].id: {"bought": 1, "value": None}})
    agent.observe(made[6:8], pd.DataFrame({"value": [7.0, 6.0], "bought": 1}, [made[7].id, made[6].id]))
    agent.observe(made[8:10], {"bought": 0})
    agent.save(path)
    with bb.Agent.open(path, model, **settings) as stored, bb.Agent.open(path, model) as follower:
        for _ in range(42):
            stored.choose()
        ledger = follower.decisions()
        assert_allclose(ledger["value"][:8], [2, 0, np.nan, 3, np.nan, 5, 6, 7])
        assert ledger["status"][9:12].tolist() == ["learned", "defaulted", "defaulted"] and ledger["bought"][11] == 0
        assert_knows(follower, ledger)
    assert_knows(bb.Agent.load(path, model, replay=True), ledger)

    fresh = bb.Agent(model)
    with pytest.warns(UserWarning, match="no outcome"):
        fresh.update(ledger, ledger["arm"], ledger[NAMES])
    assert_knows(fresh, ledger)
    with pytest.raises(ValueError, match="one number a row"):
        bb.evaluate(fresh, ledger, rewards=ledger[NAMES])


def test_a_replay_matches_the_default_outcome_as_it_does_the_rows(model, tmp_path):
    def lone(name):
        def coins(context, arm, n_arms):
            with numpyro.plate("arm", n_arms):
                rate = numpyro.sample("rate", dist.Beta(1.0, 1.0))
            numpyro.sample(name, dist.Bernoulli(rate[arm]))

        return bb.Model(coins, ARMS, outcomes=[name])

    def saved(model, default):
        agent = bb.Agent(model, expire_after=1, default_outcome=default)
        agent.choose()
        agent.save(path := tmp_path / "agent.db")
        return path

    bought, ordered = lone("bought"), lone("ordered")
    for old, default, new, column in [
        (bought, {"bought": 0}, ordered, "outcome"),
        (bought, 0, model, "bought"),
        (model, {"bought": 0, "value": 0}, bought, "outcome"),
    ]:
        bb.Agent.open(path := saved(old, default), new, replay=True).close()
        agent = bb.Agent.load(path, new)
        agent.choose_many(2)
        assert agent.decisions().loc[0, ["status", column]].tolist() == ["defaulted", 0]
        path.unlink()
    with pytest.raises(ValueError, match=r"default_outcome is for 'value'.*give its sites the stored names"):
        bb.Agent.load(saved(model, {"value": 1}), bought, replay=True)


def test_a_ledgers_outcomes_do_not_reach_the_reward_model(visits):
    ledger = visits.assign(id="", time=0, propensity=0.5, status="learned", available=[ARMS] * len(visits))
    earned, policy = visits["value"].fillna(0), {"plain": 1.0, "coupon": 0.0}
    plain = bb.evaluate(policy, None, visits["arm"], earned, ledger["propensity"])
    assert_allclose(bb.evaluate(policy, ledger, rewards=earned)["value"], plain["value"])


def test_a_log_is_matched_by_name(model, visits, tmp_path):
    visits.rename(columns={"value": "basket"}).to_csv(path := tmp_path / "visits.csv", index=False)
    agent = bb.Agent(model)
    with pytest.raises(ValueError, match="NAME=COLUMN or a mapping"):
        bb.learn_from_log(agent, bb.read_log(path, "arm", ["bought", "basket"]))
    with pytest.raises(ValueError, match="lack the column 'value'"):
        agent.update(None, visits["arm"], pd.read_csv(path))
    assert bb.learn_from_log(agent, bb.read_log(path, "arm", {"value": "basket", "bought": "bought"})) == len(visits)
    assert_knows(agent, visits)


def test_a_ledger_is_known_in_any_letter_case(model, tmp_path):
    live, fresh, path = bb.Agent(model), bb.Agent(model), tmp_path / "ledger.csv"
    live.observe(live.choose_many(3)[0], {"bought": 1, "value": 2.0})
    live.decisions().rename(columns=str.upper).to_csv(path, index=False)
    log = bb.read_log(path, "arm", NAMES)
    assert not log.context.width
    with pytest.warns(UserWarning, match="2 rows of decisions without a final outcome"):
        assert bb.learn_from_log(fresh, log) == 1
    with pytest.warns(UserWarning, match="1 row whose ids were already learned"):
        assert bb.learn_from_log(live, log) == 0


def test_arviz_has_each_outcome_in_the_rows_that_have_it(taught, visits):
    data, paid = taught.to_arviz(draws=400, groups=["log_likelihood", "observed_data"]), visits.dropna()
    assert data.observed_data["value_row"].values.tolist() == paid.index.tolist()
    size = data.posterior["size"].sel(arm=paid["arm"].values).values
    assert_allclose(data.log_likelihood["value"], stats.lognorm.logpdf(paid["value"], SPREAD, scale=np.exp(size)))
    assert data.log_likelihood["bought"].sizes["row"] == len(visits)
    assert 1 < az.loo(data, var_name="value").p < 3


def test_a_simulation_draws_a_value_only_with_a_purchase(model):
    result = bb.simulate(bb.envs.from_model(model), model, bb.Thompson(), rounds=2, runs=1, record=True, seed=1)
    assert (result["value"].notnull() == (result["bought"] == 1)).all() and "outcome" not in result
    with pytest.raises(ValueError, match="gives the outcomes 'bought', 'value', but the model takes 'y'"):
        bb.simulate(bb.envs.from_model(model), bb.models.bernoulli(ARMS), bb.UCB())


def test_censored_rows_raise_no_false_alarm_and_hide_no_true_one():
    def demand(context, arm):
        mean = numpyro.deterministic("expected_reward", numpyro.sample("mean", dist.Normal(0.0, 10.0)))
        numpyro.sample("sales", dist.RightCensoredDistribution(dist.Normal(mean, 2.0), censored=context[0] > 0))

    model, rng = bb.Model(demand, 1, 1, outcomes=["sales"], inference="laplace"), np.random.default_rng(0)
    for sd, status in [(2.0, "ok"), (5.0, "warning")]:
        wanted = rng.normal(10, sd, 500)
        rows = model.rows((wanted > 10)[:, None], [0] * 500, {"sales": np.minimum(wanted, 10)})
        with jax.enable_x64(True):
            found = fit.check_model(model, {"mean": rng.normal(10, 0.1, 200)}, rows, jax.random.key(0))
        assert [finding.status for finding in found.values()] == [status] * 2


def test_a_misspelt_name_in_one_row_of_a_batch_is_refused(model):
    agent = bb.Agent(model)
    with pytest.raises(ValueError, match=r"row 1.*'valu'"):
        agent.update(None, ARMS[:1] * 2, [{"bought": 1, "value": 5.0}, {"bought": 1, "valu": 3.0}])
    assert agent.history.count == 0
