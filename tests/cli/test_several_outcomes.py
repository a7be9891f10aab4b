"""The commands on a plain function with two outcomes."""

from pathlib import Path

import numpy as np

import bayesbandits as bb
from bayesbandits.cli import declaring

FUNCTION = """
import numpyro, numpyro.distributions as dist

def visit(context, arm):
    mean = numpyro.deterministic("expected_reward", numpyro.sample("mean", dist.Normal(0.0, 1.0)))
    numpyro.sample("time", dist.Normal(mean, 1.0))
    numpyro.sample("value", dist.Normal(mean, 1.0))
"""


def test_outcomes_are_named_in_logs_arguments_and_files(cli, monkeypatch):
    Path("shop.py").write_text(FUNCTION)
    Path("log.csv").write_text("offer,stay,value,propensity\na,1,,0.5\nb,,2,0.5\n")
    models = {}

    def built_once(function, spec, arms, schema, outcomes):
        if tuple(outcomes) not in models:
            models[*outcomes] = bb.Model(function, arms, schema, outcomes=outcomes, inference="laplace")
        return models[*outcomes]

    monkeypatch.setattr(declaring, "_wrapped", built_once)
    log, own = "log.csv --arm offer --outcome value,time=stay", "--model shop.py:visit"
    assert "Outcomes: value, time" in cli(f"fit {log} {own} --state agent.db").out
    ids = [row["id"] for row in cli(f"choose agent.db --count 2 {own}").rows]
    assert "pass value=... time=..." in cli(f"observe agent.db {ids[0]} 3 {own}").err
    assert cli(f"observe agent.db {ids[0]} time=-3,value=4 {own}").code == 0
    Path("late.csv").write_text(f"id,stay,value\n{ids[1]},5,NA\n")
    assert "name it in --missing" in cli(f"observe agent.db late.csv {own}").err
    assert cli(f"observe agent.db late.csv --missing NA {own}").code == 0
    ledger = cli(f"decisions agent.db {own}").rows
    assert [(row["outcome_time"], row["value"]) for row in ledger] == [("-3.0", "4.0"), ("5.0", "")]
    # Five numbers that sum to 9, each of unit variance, and a standard normal prior.
    belief = bb.Agent.load("agent.db", *models.values()).belief
    np.testing.assert_allclose(belief.moments(np.zeros(0)).mean, 9 / 6)

    assert "name the column of that in --reward" in cli(f"evaluate {log} {own}").err
    assert "--empty-reward 0" in cli(f"evaluate {log} {own} --reward value").err
    assert cli(f"evaluate {log} {own} --reward value --empty-reward 0").rows[0]["logged"] == "2.0"
