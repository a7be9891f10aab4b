"""Each model in the gallery runs, and finds what its made-up world hides."""

import runpy
from pathlib import Path

import numpy as np
import pytest

GALLERY = Path(__file__).parents[2] / "models"
# For each file: a context, the best arms, and the true expected reward of the first of them.
TRUTHS = {
    "price_elasticity": ({"weekend": 0}, [3.0], 80.0),
    "click_rates": (None, ["article 19"], 0.1192),
    "dose_response": (None, [50], 1 + 50 / 7 - 2),
    "zero_inflated_revenue": (None, ["bulk deal"], 7 * 0.25 * 5),
    "smooth_prices": (None, [18, 17, 19], 18 * (3 + 17 / (1 + np.exp(-2)))),
    "purchase_value": (None, ["bundle"], 0.3 * 60 * np.exp(0.4**2 / 2)),
    "censored_demand": (None, [50], 5 * (50 - 10 / np.sqrt(2 * np.pi)) - 2.5 * 50),
    "user_factors": ({"user": "user 0"}, ["thriller"], 3 + 1.5),
}


def test_every_file_is_covered():
    assert {path.stem for path in GALLERY.glob("*.py")} == set(TRUTHS)


@pytest.mark.parametrize("name", TRUTHS)
def test_the_agent_finds_the_best_arm_and_its_reward(name):
    context, best, reward = TRUTHS[name]
    agent = runpy.run_path(str(GALLERY / f"{name}.py"))["main"]()
    predicted = agent.predict(context)
    assert predicted["mean"].idxmax().item() in best
    found = predicted.sel(arm=best[0])
    assert abs(found["mean"] - reward) < 3 * found["sd"] < 0.25 * reward
    assert agent.decisions()["arm"].mode().item() in best
