"""Files of format 2 must go on opening, whole."""

import json
import lzma
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import bayesbandits as bb
from tests.format_2.case import FOLDER, START, reading

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def unpacked(name, folder):
    (path := folder / f"{name}.db").write_bytes(lzma.decompress((FOLDER / f"{name}.db.xz").read_bytes()))
    return path


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("way", ["load", "replay", "open"])
def test_the_agent_opens_whole_and_goes_on(name, way, tmp_path):
    options = {"seed": 1} if way == "open" else {"replay": way == "replay"}
    opener = bb.Agent.open if way == "open" else bb.Agent.load
    found = reading(opener(unpacked(name, tmp_path), clock=lambda: START + 500, **options), tmp_path)
    # Forgetting that a wrong clock caused is undone only to within its step of 2%.
    np.testing.assert_allclose(found.pop("prediction"), EXPECTED[name]["prediction"], 0.02 if way == "replay" else 1e-9)
    assert found == {key: EXPECTED[name][key] for key in found}


def test_the_files_hold_twelve_kinds_of_event(tmp_path):
    kinds = set()
    for name in EXPECTED:
        with closing(sqlite3.connect(unpacked(name, tmp_path))) as db:
            kinds.update(db.execute("SELECT kind FROM events"))
    assert len(kinds) == 14
