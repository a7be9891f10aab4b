"""Files written by earlier versions must go on opening. Never write `format-1.db` again: add a file for each format."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import bayesbandits as bb

CONTEXT = {"age": 40, "device": "phone"}


def test_a_file_of_format_1_still_opens_and_goes_on(tmp_path):
    """It was written under JAX 0.10, and holds a snapshot, later changes, a retired arm and a pending decision."""
    path = shutil.copy(Path(__file__).with_name("format-1.db"), tmp_path)
    with bb.Agent.open(path) as agent:
        assert (agent.arms, agent.planner, agent.notes) == (["news", "sport"], bb.UCB(1), {"release": 1})
        np.testing.assert_allclose(agent.predict(CONTEXT)["mean"], [0.5471, 0.804], atol=1e-3)
        ledger = agent.decisions()
        assert ledger[["arm", "status", "age"]].values.tolist() == [["sport", "learned", 30], ["food", "pending", 50]]
        with pytest.raises(bb.DuplicateOutcome):
            agent.observe(ledger["id"][0], 1)
        agent.observe(ledger["id"][1], 1)
        assert agent.history.rows.outcome.tolist() == [1, 0, 1, 0, 1, 1]
