"""Seat pricing on fewer runs than the experiment plays, the paper's baselines, and the gallery."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import bayesbandits as bb
from experiments import seat_pricing

GALLERY = Path(__file__).parents[2] / "planners"


def regrets(env, names, runs):
    methods = {name: each for group in seat_pricing.methods(env, 500).values() for name, each in group.items()}
    return bb.simulate(env, None, {name: methods[name] for name in names}, 500, runs, chunk=50).regret.values[..., -1]


def error(samples):
    return samples.std(ddof=1) / np.sqrt(len(samples))


def test_planning_pays_on_random_instances():
    names = ["Lookahead", "ValueIteration", "ValueIteration, table zeroed"]
    lookahead, table, zeroed = regrets(bb.envs.seat_pricing("random"), names, 400)
    assert lookahead.mean() < 3800 + 2 * error(lookahead)
    assert table.mean() < 3900 + 2 * error(table)
    assert np.mean(zeroed - table) > 3 * error(zeroed - table)


def test_the_papers_configuration_has_its_published_regret(pricing):
    (cvi,) = regrets(pricing, ["CVI (paper)"], 600)
    assert cvi.mean() == pytest.approx(seat_pricing.PUBLISHED["CVI (paper)"], abs=3 * error(cvi))


def test_top_two_thompson_gathers_more_evidence_for_the_best_arm():
    evidence = runpy.run_path(str(GALLERY / "top_two.py"))["main"]()
    assert evidence["top two"] > 1.5 * evidence["Thompson"]


def test_the_floor_holds_and_the_best_arm_gets_the_rest():
    log = runpy.run_path(str(GALLERY / "probability_floor.py"))["main"]()
    assert log.propensity.min() == pytest.approx(0.05)
    shares = log.arm[500:].value_counts(normalize=True)
    assert shares.min() > 0.02 and shares["blue"] > 0.85
