import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import bayesbandits as bb

GROUPS = {
    "posterior",
    "prior",
    "log_likelihood",
    "posterior_predictive",
    "prior_predictive",
    "observed_data",
    "constant_data",
}


def groups_of(data):
    return set(data.children)


def rates(sites, sales):
    """The demand model's rate for every draw and row, from the labelled draws alone."""
    region, price, heat = (xr.DataArray(sales[name].to_numpy(), dims="row") for name in ("region", "price", "heat"))
    return np.exp(sites["base"].sel(region=region) + sites["slope"] * price + sites["warmth"] * heat).values


@pytest.fixture(scope="module")
def data(shop):
    return shop.to_arviz(context={"region": "west", "heat": 1.0})


def test_every_group_has_the_models_names_and_labels(data, sales):
    assert groups_of(data) == GROUPS
    assert set(data["posterior"].data_vars) == {"base", "slope", "warmth", "expected_reward"}
    assert data["posterior"]["base"].region.values.tolist() == ["east", "west"]
    assert data["posterior"]["expected_reward"].arm.values.tolist() == [4, 8, 16]
    assert data["observed_data"]["y"].dtype.kind == "i"
    np.testing.assert_array_equal(data["observed_data"]["y"], sales.units)
    np.testing.assert_array_equal(data["constant_data"]["region"], sales.region)
    np.testing.assert_array_equal(data["constant_data"]["arm"], sales.price)


def test_log_likelihood_and_rewards_belong_to_the_exported_draws(data, sales):
    sites = data["posterior"]
    expected = stats.poisson.logpmf(sales.units.to_numpy(), rates(sites, sales))
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-9)
    revenue = np.exp(sites["base"].sel(region="west") + sites["slope"] * sites["arm"] + sites["warmth"]) * sites["arm"]
    np.testing.assert_allclose(sites["expected_reward"], revenue, rtol=1e-9)


@pytest.mark.parametrize("side", ["prior", "posterior"])
def test_predictive_outcomes_are_independent_draws_at_their_own_parameters(data, sales, side):
    rate = rates(data[side], sales)
    moderate = (rate > 1) & (rate < 1e5)
    z = ((data[f"{side}_predictive"]["y"].values - rate) / np.sqrt(rate))[moderate]
    assert abs(z.mean()) < 0.01 and abs(z.var() - 1) < 0.02
    assert abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 0.01


def test_the_prior_group_is_the_prior(data):
    assert stats.kstest(data["prior"]["slope"].values.ravel(), stats.norm(-0.1, 0.2).cdf).pvalue > 0.001


def test_arviz_summarises_and_plots_it(data, coins):
    assert {"base[east]", "slope", "expected_reward[16]"} <= set(az.summary(data).index)
    assert any("[red]" in name for name in az.summary(coins.to_arviz()).index)
    az.plot_forest(data)
    az.plot_pair(data, var_names=["slope", "warmth"])
    az.plot_trace(data, var_names=["base"])
    az.plot_ppc_dist(data, kind="ecdf", num_samples=5)


def test_loo_matches_the_exact_leave_one_out_of_beta_counts(coins):
    wins, losses = np.array([30, 12, 2]), np.array([30, 18, 18])
    others = wins + losses + 1
    exact = np.sum(wins * np.log(wins / others) + losses * np.log(losses / others))
    loo = az.loo(coins.to_arviz())
    assert loo.elpd == pytest.approx(exact, abs=0.4)


@pytest.mark.parametrize("which", ["shop", "coins"])
def test_it_survives_netcdf(which, data, coins, tmp_path):
    pytest.importorskip("h5py", reason="h5py has no build for this Python")
    before = data if which == "shop" else coins.to_arviz()
    before.to_netcdf(str(tmp_path / "posterior.nc"), engine="h5netcdf")
    after = az.from_netcdf(str(tmp_path / "posterior.nc"), engine="h5netcdf")
    assert groups_of(after) == GROUPS
    for group in GROUPS:
        xr.testing.assert_identical(after[group], before[group])


def test_nuts_finds_the_exact_beta_posteriors_and_reports_its_statistics(coins):
    data = coins.to_arviz(method="nuts", groups="log_likelihood")
    site = next(iter(data["posterior"].data_vars.values()))
    exact = stats.beta([31, 13, 3], [31, 19, 19])
    np.testing.assert_allclose((site.mean(("chain", "draw")) - exact.mean()) / exact.std(), 0, atol=0.1)
    np.testing.assert_allclose(site.std(("chain", "draw")), exact.std(), rtol=0.1)
    assert {"diverging", "energy", "lp", "tree_depth"} <= set(data["sample_stats"].data_vars)
    assert data["log_likelihood"]["y"].shape == (2, 1000, 110)
    assert not data["sample_stats"]["diverging"].any()


def test_many_contexts_add_a_dimension(shop, sales):
    reward = shop.to_arviz(context=sales[:5], groups="posterior")["posterior"]["expected_reward"]
    assert reward.sizes["context"] == 5
    predicted = shop.predict(sales.iloc[3])
    np.testing.assert_allclose(reward.isel(context=3).mean(("chain", "draw")), predicted["mean"], rtol=0.01)


def test_a_fresh_agent_exports_its_prior(fit_coins):
    assert groups_of(fit_coins([0, 0, 0], [0, 0, 0]).to_arviz()) == {"posterior", "prior"}


def test_the_seed_fixes_the_draws(coins):
    first, again, other = (coins.to_arviz(groups="posterior", seed=seed)["posterior"] for seed in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)


def test_a_long_history_is_sampled_with_a_warning(fit_coins):
    agent = fit_coins([900, 600, 300], [300, 600, 900])
    with pytest.warns(UserWarning, match="sample of 2,000 of the 3,600 rows"):
        assert agent.to_arviz()["log_likelihood"].sizes["row"] == 2000
    assert agent.to_arviz(groups="observed_data")["observed_data"].sizes["row"] == 3600


def test_retired_and_added_arms_keep_their_labels(fit_coins):
    agent = fit_coins([30, 12, 2], [30, 18, 18])
    agent.add_arm("green")
    agent.retire_arm("red")
    means = next(iter(agent.to_arviz(groups="posterior")["posterior"].data_vars.values())).mean(("chain", "draw"))
    assert means.to_series().to_dict() == pytest.approx({"$5 off$": 13 / 32, "blue": 3 / 22, "green": 0.5}, abs=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"draws": 0}, "draws is 0"),
        ({"method": "vi"}, "'belief' or 'nuts'"),
        ({"groups": "posterior_pred"}, "choose from"),
        ({"draws": 10**8}, "2 GB"),
        ({"context": {"region": "east"}}, "heat"),
    ],
)
def test_bad_arguments_are_refused(shop, arguments, message):
    with pytest.raises(ValueError, match=message):
        shop.to_arviz(**arguments)


def test_nuts_and_loo_say_when_they_see_only_the_window(fit_coins):
    agent = fit_coins([30_000] * 3, [20_000] * 3)
    with pytest.warns(UserWarning, match="LOO .* only the window"):
        agent.to_arviz(groups="log_likelihood", max_rows=100)
    with pytest.warns(UserWarning, match="NUTS sees only the window"):
        agent.to_arviz(2, "nuts", groups="posterior", chains=1)


def test_the_default_linear_prior_is_in_the_outcomes_unit():
    agent = bb.Agent(bb.models.linear(2), bb.Thompson())
    agent.update(None, [0, 1] * 20, np.random.default_rng(0).normal(1e6, 100, 40))
    prior = agent.to_arviz(groups="prior")["prior"]
    assert prior["intercept"].median() == pytest.approx(1e6, abs=1000)
    assert 20 < prior["noise_sd"].median() < 300


def test_a_binomial_with_exposure_and_a_flat_prior():
    def sign_ups(context, arm):
        log_odds = numpyro.sample("draw", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Binomial(context[0], logits=log_odds))

    agent = bb.Agent(bb.Model(sign_ups, arms=1, context=1), bb.Thompson())
    agent.update([[50], [500]], [0, 0], [20, 200])
    data = agent.to_arviz()
    assert groups_of(data) == GROUPS - {"prior", "prior_predictive"}
    assert "draw_" in data["posterior"]
    np.testing.assert_allclose(data["posterior_predictive"]["y"].mean(("chain", "draw")), [20, 200], rtol=0.03)
    with pytest.raises(ValueError, match="flat prior"):
        agent.to_arviz(groups="prior")
