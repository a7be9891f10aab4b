"""Kill writers at random moments, and check that no acknowledged outcome is lost or counted twice.

Two processes share one opened file. Each chooses, observes, and reports the outcome once `observe` has returned;
now and then it saves a snapshot. After every `kill -9`, the file and the snapshot are loaded and checked.
"""

import dataclasses
import itertools
import multiprocessing
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np

import bayesbandits as bb
from experiments import common

ARMS = ["a", "b", "c"]
LEDGER = 10**6  # A loaded snapshot is checked against its ledger, so that must hold every decision.


@dataclasses.dataclass
class Tally:
    """What a run found."""

    kills: int = 0
    left_a_write_to_undo: int = 0
    acknowledged: int = 0
    lost: int = 0
    miscounted: int = 0


def write(folder: Path, slot: int, seed: int, reports: Connection) -> None:
    """Play until killed."""
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rng = np.random.default_rng(seed)
    agent = bb.Agent.open(folder / "agent.db", bb.models.bernoulli(ARMS), bb.EpsilonGreedy(), ledger_size=LEDGER)
    for round in itertools.count():
        decision, outcome = agent.choose(), int(rng.integers(2))
        agent.observe(decision, outcome)
        reports.send((decision.id, outcome))
        if round == 0:
            reports.recv()  # Wait for the other writer, so that both are killed at work.
        if rng.random() < 0.05:
            agent.save(folder / f"snapshot-{slot}.db")


def run(folder: Path, kills: int, seed: int) -> Tally:
    """Make this many kills, two at a time."""
    rng, tally, model = np.random.default_rng(seed), Tally(), bb.models.bernoulli(ARMS)
    # The server has imported JAX and never run it, so its forks start quickly and are safe.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["experiments.common", "bayesbandits.agent.agent", "bayesbandits.models.builtin"])
    acknowledged: dict[str, int] = {}
    for slot in range(2):
        bb.Agent(model).save(folder / f"snapshot-{slot}.db")
    while tally.kills < kills:
        writers = [_started(context, folder, slot, int(rng.integers(2**31))) for slot in range(2)]
        for _, reports in writers:
            acknowledged.update([reports.recv()])
        for _, reports in writers:
            reports.send(None)
        for process, reports in writers:
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
            process.join()
            acknowledged.update(_drained(reports))
            tally.kills += 1
        # Only the second of a pair can be seen to have left a live journal: the first one's is rolled back at once.
        tally.left_a_write_to_undo += any(any(file.read_bytes()[:8]) for file in folder.glob("*-journal"))
        for snapshot in folder.glob("snapshot-*.db"):
            tally.miscounted += _miscounted(bb.Agent.load(snapshot, model))
        with bb.Agent.open(folder / "agent.db", model) as agent:
            stored = agent.decisions().query("status == 'learned'").set_index("id")["outcome"].to_dict()
            tally.lost = max(tally.lost, sum(stored.get(id) != outcome for id, outcome in acknowledged.items()))
            tally.miscounted += _miscounted(agent)
        tally.acknowledged = len(acknowledged)
        if tally.kills % 20 == 0:
            print(tally, file=sys.stderr, flush=True)
    return tally


def _started(context: Any, folder: Path, slot: int, seed: int) -> tuple[Any, Connection]:
    ours, theirs = context.Pipe()
    process = context.Process(target=write, args=(folder, slot, seed, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _drained(reports: Connection) -> list[tuple[str, int]]:
    received = []
    try:
        while True:
            received.append(reports.recv())
    except EOFError, ConnectionResetError:
        return received


def _miscounted(agent: bb.Agent) -> int:
    """By how many outcomes the belief differs from the ledger."""
    learned = agent.decisions().query("status == 'learned'")
    counts = [[np.sum((learned["arm"] == arm) & (learned["outcome"] == y)) for arm in ARMS] for y in (1, 0)]
    return int(np.abs(np.array(agent.belief.beta_counts()) - 1 - counts).sum())


def main(argv: list[str] | None = None) -> None:
    """Run 200 kills, and fail if any outcome is lost."""
    args = common.parser(__doc__).parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        tally = run(Path(folder), 2 if args.quick else 200, args.seed)
    header = [field.name.replace("_", " ") for field in dataclasses.fields(tally)]
    common.write_table(args.out, "kills", header, [dataclasses.astuple(tally)])
    if tally.lost or tally.miscounted:
        raise SystemExit("outcomes were lost or miscounted")


if __name__ == "__main__":
    main()
