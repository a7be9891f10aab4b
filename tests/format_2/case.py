"""The agent behind the files of format 2, which hold every kind of event.

The files and `expected.json` were written by `python -m tests.format_2.case` when the format was introduced. They stand
for what users have saved, so never write them again. The arrays of each kind of belief and plan have the same names as
in format 1, whose files cover those.
"""

import hashlib
import json
import lzma
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np

import bayesbandits as bb

FOLDER = Path(__file__).parent
START = 1.8e9
SETTINGS = {"expire_after": 6, "default_outcome": 0, "half_life": timedelta(hours=1)}
LOG = "arm,y,age,spend\n2,1.5,0.3,1\n1,-0.5,2,0.1\n"


def model():
    return bb.models.linear([2, 1, 0], context=2, noise_sd=1.0, prior_sd=1.0, intercept=False)


def play(agent, clock, folder):
    Path(folder, "log.csv").write_text(LOG)
    agent.notes["release"] = {"number": 7, "weights": np.arange(2.0), "since": timedelta(hours=1)}
    bb.learn_from_log(agent, bb.read_log(Path(folder, "log.csv"), "arm", "y"))
    agent.update([[1, 0], [0, 1]], [0, 1], [2, 1], times=[START - 3600, START], weights=[3, 2], ids=["x", 7])
    agent.add_arm(5)
    for round in range(10):
        clock[0] += 50 if round != 4 else 1e6
        decision = agent.choose(np.eye(4, 2) + round if round % 3 else [1, round], [0, 1] if round == 2 else None)
        clock[0] -= 1e6 * (round == 4)
        if round % 2:
            agent.observe(decision, round / 4, arm=2 if round in (1, 7) else None)
    first, _ = agent.rank([1, 1], 2)
    agent.update([[1, 1]], [first.arm], [3], ids=[first.id])
    agent.retire_arm(0)


def reading(agent, folder):
    """All that an agent holds, and what it does next, as plain data."""
    ledger = agent.decisions().astype({"time": str})
    Path(folder, "log.csv").write_text(LOG)
    with warnings.catch_warnings(action="ignore"):
        again = bb.learn_from_log(agent, bb.read_log(Path(folder, "log.csv"), "arm", "y"))
        skipped = agent.update([[1, 0]] * 2, [1, 1], [0, 0], ids=["7", ledger["id"][0]])
    held = [agent.arms, repr(agent.notes), agent.model.schema.titles, agent.history.count, again, len(skipped)]
    return {
        "held": repr(held),
        "ledger": hashlib.sha256(repr(ledger.to_numpy().tolist()).encode()).hexdigest(),
        "prediction": agent.predict([1, 2]).to_dataarray().values.tolist(),
        "then": [agent.choose([1, turn]).arm for turn in range(8)],
    }


def _write():
    expected = {}
    for name in ("saved", "opened"):
        with tempfile.TemporaryDirectory() as folder:
            path, clock = Path(folder, "agent.db"), [START]
            arguments = {"seed": 1, "clock": lambda clock=clock: clock[0]} | SETTINGS
            with (
                bb.Agent(model(), **arguments)
                if name == "saved"
                else bb.Agent.open(path, model(), **arguments) as agent
            ):
                play(agent, clock, folder)
                agent.save(path)
            (FOLDER / f"{name}.db.xz").write_bytes(lzma.compress(path.read_bytes()))
            expected[name] = reading(bb.Agent.load(path, clock=lambda: START + 500), folder)
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    _write()
