import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.stats
import xarray as xr

import bayesbandits as bb

REGRET = np.random.default_rng(0).random((2, 6, 2000)).cumsum(-1) * np.array([2, 1])[:, None, None]
NAMES = ["$5 or $_10", "_second"]
RESULT = xr.Dataset({"regret": (("planner", "run", "round"), REGRET)}, {"planner": NAMES, "round": range(1, 2001)})
FINAL = REGRET[..., -1]
INTERVALS = np.transpose(scipy.stats.t.interval(0.9, 5, FINAL.mean(1), scipy.stats.sem(FINAL, axis=1)))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_curves_are_means_in_confidence_bands():
    ax = bb.plot.regret(RESULT, level=0.9)
    ax.figure.canvas.draw()  # names that look like formulas stay text
    assert len(ax.get_legend().get_texts()) == 2
    for line, band, runs, interval in zip(ax.lines, ax.collections, REGRET, INTERVALS, strict=True):
        np.testing.assert_allclose(line.get_ydata(), runs.mean(0)[line.get_xdata() - 1])
        corners = band.get_paths()[0].vertices
        np.testing.assert_allclose(np.unique(corners[corners[:, 0] == 2000, 1]), interval)


def test_final_regret_puts_the_best_on_top_with_its_interval():
    ax = bb.plot.final_regret(RESULT, level=0.9)
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[-1].get_text() == "_second"
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], FINAL.mean(1))
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], INTERVALS)


@pytest.mark.parametrize("draw", [bb.plot.regret, bb.plot.final_regret])
def test_selections_and_mistakes(draw):
    _, ax = plt.subplots()
    assert draw(RESULT.isel(planner=0, run=0), ax=ax) is ax
    with pytest.raises(ValueError, match=r"pass the result of bb\.simulate"):
        draw(REGRET)
    with pytest.raises(ValueError, match="level is 95"):
        draw(RESULT, level=95)
