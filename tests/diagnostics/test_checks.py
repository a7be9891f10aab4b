import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import bayesbandits as bb
from bayesbandits.diagnostics.reference import pareto_smoothed


def said(diagnosis, check):
    found = diagnosis.sel(check=check)
    return f"{found['status'].item()}: {found['finding'].item()} {found['advice'].item()}"


def test_a_right_model_passes_and_prints_a_short_verdict(shop):
    diagnosis = shop.diagnose()
    assert isinstance(diagnosis, xr.Dataset) and diagnosis["ok"]
    assert diagnosis["pareto_k"] < 0.7
    assert diagnosis["coverage"] == pytest.approx(0.9, abs=0.04)
    assert diagnosis["dispersion"] == pytest.approx(1, abs=0.2)
    assert str(diagnosis).startswith("No problem found") and len(str(diagnosis).splitlines()) < 10


def test_right_models_seldom_raise_an_alarm(fit_sales, sales):
    rng = np.random.default_rng(1)
    assert sum(not fit_sales(rng.poisson(sales.rate)).diagnose()["ok"] for _ in range(10)) == 0


def test_overdispersed_counts_are_measured_and_given_a_fix(fit_sales, sales):
    rng = np.random.default_rng(0)
    diagnosis = fit_sales(rng.poisson(sales.rate * rng.gamma(4, 1 / 4, len(sales)))).diagnose()
    assert not diagnosis["ok"]
    assert "overdispersed" in said(diagnosis, "dispersion") and "negative binomial" in said(diagnosis, "dispersion")
    assert diagnosis["dispersion"] == pytest.approx(1 + sales.rate.mean() / 4, rel=0.25)


def test_underdispersed_counts_are_flagged(fit_sales, sales):
    assert "underdispersed" in said(fit_sales(sales.rate.round()).diagnose(), "dispersion")


@pytest.mark.parametrize(
    ("factor", "where"),
    [
        (lambda sales: np.where(sales.price == 8, 1.5, 1), "for arm"),
        (lambda sales: np.where(sales.index >= 300, 1.5, 1), "last quarter"),
        (lambda sales: np.where(sales.heat.abs() < 0.25, 1.6, 1), "'heat' is between"),
    ],
)
def test_miscalibration_is_located(fit_sales, sales, factor, where):
    verdict = said(fit_sales(np.random.default_rng(0).poisson(sales.rate * factor(sales))).diagnose(), "calibration")
    assert verdict.startswith("warning") and where in verdict


def test_a_poor_approximation_is_flagged():
    def squared(context, arm):
        root = numpyro.sample("root", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(root**2, 1.0))

    agent = bb.Agent(bb.Model(squared, arms=1, inference="laplace"), bb.Thompson())
    agent.update(None, [0] * 2, [1.0, 1.5])  # two overlapping modes
    verdict = said(agent.diagnose(), "approximation")
    assert verdict.startswith("warning") and "leave inference='laplace' out" in verdict


@pytest.mark.parametrize("k", [0.2, 1.0])
def test_pareto_k_is_the_shape_of_the_upper_tail(k):
    ratios = stats.genpareto(k).rvs(20_000, random_state=0)
    weights, found = pareto_smoothed(np.log(ratios))
    assert found == pytest.approx(k, abs=0.15)
    assert weights.sum() == pytest.approx(1) and weights[ratios.argmax()] == weights.max()


def test_an_arm_with_few_rows_is_a_problem_only_if_it_may_be_best(fit_coins):
    promising = fit_coins([30, 30, 2], [70, 70, 1]).diagnose()
    assert said(promising, "exploration").startswith("warning") and "'blue'" in said(promising, "exploration")
    assert promising["pulls"].values.tolist() == [100, 100, 3]
    assert promising["hardly_explored"].values.tolist() == [False, False, True]
    assert fit_coins([80, 80, 0], [20, 20, 6]).diagnose()["ok"]


def test_an_arm_that_the_model_alone_rules_out_is_named(fit_sales, sales):
    assert "Unexplored" in said(fit_sales(rows=sales.price < 16).diagnose(), "exploration")


def test_an_exact_belief_and_binary_outcomes_need_no_check(coins):
    assert coins.diagnose()["status"].values.tolist() == ["ok", "ok", "skipped", "ok"]


def test_a_fresh_agent_skips_what_needs_rows(fit_sales):
    diagnosis = fit_sales(rows=slice(0)).diagnose()
    assert diagnosis["status"].values.tolist() == ["skipped", "skipped", "skipped", "warning"]


def test_labels_stay_text_in_a_notebook():
    html = bb.Agent(bb.models.bernoulli(["<b>", "b", "c"]), bb.Thompson()).diagnose()._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html


def test_a_few_outliers_are_not_called_overdispersion(fit_sales, sales):
    verdict = said(fit_sales(sales.units + 90 * sales.index.isin([5, 250])).diagnose(), "dispersion")
    assert verdict.startswith("warning") and "outliers" in verdict and "overdispersed" not in verdict
