"""Posteriors against answers from outside: uniform ranks, published draws, and NUTS on real sales."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments import posteriors


@pytest.mark.parametrize("name", posteriors.BUILT_INS)
def test_built_in_models_pass_simulation_based_calibration(name):
    ranks = posteriors.calibration_ranks(posteriors.BUILT_INS[name], replications=100, rows=60, seed=1)
    assert posteriors.uniformity(ranks) > 0.01
    assert np.mean((ranks >= 5) & (ranks <= 95)) == pytest.approx(0.9, abs=0.04)


def test_calibration_fails_when_the_noise_is_understated():
    wrong = posteriors.BUILT_INS["linear"]._replace(outcomes=lambda rng, mean: rng.normal(mean, 1.0))
    assert posteriors.uniformity(posteriors.calibration_ranks(wrong, replications=100, rows=60, seed=1)) < 0.01


@pytest.mark.parametrize("name", posteriors.REFERENCES)
def test_the_belief_matches_the_published_posterior(name, data_dir):
    errors = posteriors.errors(posteriors.REFERENCES[name](data_dir), "belief", 4000)
    assert (errors < 0.1).all(axis=None)


@pytest.mark.parametrize("name", ["earnings", "eight schools, centred"])
def test_nuts_matches_the_published_posterior(name, data_dir):
    assert posteriors.errors(posteriors.REFERENCES[name](data_dir), "nuts", 2000)["mean"].max() < 0.1


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_the_tutorial_on_real_cheese_sales(data_dir, tmp_path, monkeypatch, capsys):
    sales = pd.read_csv(data_dir / "pricing" / "cheese.csv.gz")
    sales[sales["retailer"].isin(sales["retailer"].unique()[:12])].to_csv(tmp_path / "sales.csv", index=False)
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.S)[:4]:
        exec(block, names)
    about_poisson, passed, _ = capsys.readouterr().out.partition("No problem found")
    assert "overdispersed" in about_poisson and passed
    assert names["comparison"].index[0] == "negative binomial"
    belief = names["posterior"]["posterior"]["elasticity"]
    nuts = names["agent"].to_arviz(200, "nuts", groups="posterior", chains=1)["posterior"]["elasticity"]
    assert abs(belief.mean() - nuts.mean()) < 0.25 * nuts.std()
    assert belief.std().item() == pytest.approx(nuts.std().item(), rel=0.25)
