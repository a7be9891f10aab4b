import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import bayesbandits as bb


def beta_after(arms, outcomes):
    return stats.beta(1 + np.bincount(arms, outcomes, 3), 1 + np.bincount(arms, 1 - outcomes, 3))


def assert_follows_the_counts(path, arms, outcomes):
    for end in path["round"].values:
        exact, found = beta_after(arms[:end], outcomes[:end]), path["expected_reward"].sel(round=end)
        np.testing.assert_allclose((found.sel(statistic="mean") - exact.mean()) / exact.std(), 0, atol=0.13)
        np.testing.assert_allclose(exact.cdf(found.sel(statistic="upper")), 0.95, atol=0.03)
        np.testing.assert_array_equal(path["pulls"].sel(round=end), np.bincount(arms[:end], minlength=3))


def test_an_agents_path_follows_the_beta_counts(coins):
    path, rows = coins.path(points=8), coins.history.rows
    assert path["round"][-1] == 110
    assert_follows_the_counts(path, rows.arm, rows.outcome)
    draws = beta_after(rows.arm, rows.outcome).rvs((20_000, 3), random_state=0)
    np.testing.assert_allclose(path["probability_best"][-1], np.bincount(draws.argmax(1), minlength=3) / 2e4, atol=0.05)


def test_a_simulated_runs_path_follows_its_own_outcomes(coins):
    result = bb.simulate(bb.envs.from_model(coins.model), coins.model, bb.Thompson(), rounds=60, runs=2, record=True)
    played = result.isel(planner=0, run=1)
    path = bb.simulated_path(result, coins.model, run=1, points=5)
    assert_follows_the_counts(path, played["position"].values, played["outcome"].values)
    with pytest.raises(ValueError, match="record=True"):
        bb.simulated_path(result[["regret"]], coins.model)


def test_a_laplace_path_narrows_to_the_agents_belief(shop):
    context = {"region": "east", "heat": 0.0}
    path = shop.path(context, points=4)
    assert (path["slope"].sel(statistic="sd").diff("round") < 0).all()
    last = path["expected_reward"].isel(round=-1)
    np.testing.assert_allclose(last.sel(statistic="mean"), shop.predict(context)["mean"], rtol=0.005)
    np.testing.assert_allclose(last.sel(statistic="sd"), shop.predict(context)["sd"], rtol=0.1)
    figure = bb.plot.posterior_over_time(path)
    assert [axes.get_title() for axes in figure.axes] == ["base", "slope", "warmth", "expected_reward"]
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["east", "west"]


def test_there_is_no_path_without_outcomes(fit_coins):
    with pytest.raises(ValueError, match="observe some outcomes"):
        fit_coins([0, 0, 0], [0, 0, 0]).path()


def test_plots_show_the_posterior_and_keep_labels_as_text(coins):
    axes = bb.plot.expected_rewards(coins)
    np.testing.assert_allclose(axes.lines[0].get_xdata(), stats.beta([31, 13, 3], [31, 19, 19]).median(), atol=0.015)
    assert axes.get_yticklabels()[1].get_text() == r"\$5 off\$"
    own = plt.subplots()[1]
    assert bb.plot.probability_best(coins, ax=own) is own
    assert sum(bar.get_width() for bar in own.patches) == pytest.approx(1)
    lowest_layer = bb.plot.pull_shares(coins).collections[0].get_paths()[0].vertices
    assert lowest_layer[lowest_layer[:, 0] == 110, 1].max() == pytest.approx(60 / 110)


def test_an_unknown_site_lists_the_known_ones(coins):
    with pytest.raises(ValueError, match="expected_reward"):
        bb.plot.posterior_over_time(coins.path(points=2), "slope")
