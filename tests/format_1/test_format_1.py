"""Files that a release has written must go on opening, whole."""

import functools
import json
import lzma
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

import bayesbandits as bb
from tests.format_1.cases import CASES, FOLDER, NAMES, going_on, reading

CONTEXT = {"age": 40, "device": "phone"}
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
CUSTOM = ("glm", "laplace", "tempered", "own-network", "custom-planner")


def then():
    """Soon after the files were written."""
    return datetime(2027, 1, 6, tzinfo=UTC)


@functools.cache
def built_once(build):
    """A custom model is compiled for each object, so a case's two files share one."""
    return functools.cache(build)


def unpacked(name, folder):
    path = folder / f"{name}.db"
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.db.xz").read_bytes()))
    return path


def assert_same(found, expected, name):
    # A network trains in float32, whose rounding differs between processors.
    tolerance = 1e-2 if "neural" in name else 1e-6
    for key, value in expected.items():
        if key in ("sizes", "predictions", "means"):
            np.testing.assert_allclose(found[key], value, tolerance, tolerance / 10, err_msg=key)
        else:
            assert found[key] == value, key


@pytest.mark.filterwarnings("ignore:this agent was stored")
@pytest.mark.parametrize("name", EXPECTED)
def test_every_kind_of_agent_opens_whole_and_goes_on(name, tmp_path, monkeypatch):
    """The model and planner are passed again, as the program that wrote the file would pass them."""
    case, expected, path = CASES[name.partition(".")[0]], EXPECTED[name], unpacked(name, tmp_path)
    case = case._replace(model=built_once(case.model))
    assert {"pending", "held"} <= set(expected["held"]["statuses"])
    written, again = path.read_bytes(), tmp_path / "again.db"
    bb.Agent.load(path, case.model(), case.planner, clock=then).save(again)
    assert path.read_bytes() == written
    # The recorded decisions are those of planners that ignore what is pending.
    monkeypatch.setattr(type(case.planner), "sees_pending", False)
    for file in (path, again):
        agent = bb.Agent.load(file, case.model(), case.planner, clock=then)
        assert_same(reading(agent, case), expected["held"], name)
        found = going_on(agent, case)
        # Lookahead values uncertain arms otherwise than it did when these decisions were recorded.
        if not isinstance(case.planner, bb.Lookahead):
            assert_same(found, expected["then"], name)
    monkeypatch.undo()
    passed = (case.model(), case.planner) if any(word in name for word in CUSTOM) else ()
    with bb.Agent.open(path, *passed, clock=then) as agent:
        assert_same(reading(agent, case), expected["held"], name)
        going_on(agent, case)
        means = agent.predict(case.contexts[0])["mean"]
    np.testing.assert_allclose(bb.Agent.load(path, *passed, clock=then).predict(case.contexts[0])["mean"], means, 1e-5)


def test_an_old_file_keeps_a_misread_model_and_says_so_until_it_is_replayed(tmp_path):
    case, path = CASES["beta-payoff-series"], unpacked("beta-payoff-series.opened", tmp_path)
    with pytest.warns(UserWarning, match="another order.*replay=True"):
        assert bb.Agent.load(path, case.model()).model.arms.table.payoff.tolist() == [99, 49]
    bb.Agent.open(path, case.model(), replay=True).close()
    assert bb.Agent.load(path).model.arms.table.payoff.tolist() == [49, 99]

    case, path = CASES["gaussian-tempered"], unpacked("gaussian-tempered.opened", tmp_path)
    with pytest.warns(UserWarning, match="ignored handlers.scale.*replay=True"):
        pulls = np.bincount(bb.Agent.load(path, case.model()).history.rows.arm)
    replayed = bb.Agent.load(path, case.model(), replay=True)
    np.testing.assert_allclose(replayed.predict()["sd"], (1 + 0.01 * pulls) ** -0.5)


def test_an_old_file_still_refuses_a_changed_model(tmp_path):
    with pytest.raises(ValueError, match="has changed"):
        bb.Agent.load(unpacked("gaussian-deep.saved", tmp_path), bb.models.linear(NAMES, 2, noise_sd=2.0))


def test_a_file_from_another_version_of_jax_opens_and_goes_on(tmp_path):
    """It was written under JAX 0.10, and holds a snapshot, later changes, a retired arm and a pending decision."""
    path = shutil.copy(FOLDER / "jax-0.10.db", tmp_path)
    with bb.Agent.open(path) as agent:
        assert (agent.arms, agent.planner, agent.notes) == (["news", "sport"], bb.UCB(1), {"release": 1})
        np.testing.assert_allclose(agent.predict(CONTEXT)["mean"], [0.5471, 0.804], atol=1e-3)
        ledger = agent.decisions()
        assert ledger[["arm", "status", "age"]].values.tolist() == [["sport", "learned", 30], ["food", "pending", 50]]
        with pytest.raises(bb.DuplicateOutcome):
            agent.observe(ledger["id"][0], 1)
        agent.observe(ledger["id"][1], 1)
        assert agent.history.rows.outcome.tolist() == [1, 0, 1, 0, 1, 1]
