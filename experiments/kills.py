"""Kill writers at random moments, and check that no acknowledged outcome is lost or counted twice.

Two processes share one opened file. Each chooses, observes, and reports the outcome once `observe` has returned;
now and then it saves a snapshot. After every `kill -9`, the file and the snapshot are loaded and checked.
Other processes are killed while they migrate a file of format 1, which must then open as it did before.
"""

import contextlib
import dataclasses
import itertools
import lzma
import multiprocessing
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np

import bayesbandits as bb
from experiments import common

ARMS = ["a", "b", "c"]
LEDGER = 10**6  # A loaded snapshot is checked against its ledger, so that must hold every decision.
FORMAT_1 = Path(__file__).parents[1] / "tests/format_1/beta-thompson-unseeded.opened.db.xz"


@dataclasses.dataclass
class Tally:
    """What a run found."""

    kills: int = 0
    acknowledged: int = 0
    lost: int = 0
    miscounted: int = 0
    kills_of_a_migration: int = 0
    left_a_migration_half_written: int = 0
    changed_by_a_migration: int = 0


def write(folder: Path, slot: int, seed: int, reports: Connection) -> None:
    """Play until killed."""
    _share_compiles(folder)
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


def migrate(folder: Path, reports: Connection) -> None:
    """Open the old file, and say when that starts and ends."""
    _share_compiles(folder)
    bb.Agent(bb.models.bernoulli(ARMS))
    reports.send(None)
    bb.Agent.open(folder / "old.db")
    reports.send(None)
    time.sleep(60)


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
        writers = [_started(context, write, folder, slot, int(rng.integers(2**31))) for slot in range(2)]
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
        for snapshot in folder.glob("snapshot-*.db"):
            tally.miscounted += _miscounted(bb.Agent.load(snapshot, model))
        with bb.Agent.open(folder / "agent.db", model) as agent:
            stored = agent.decisions().query("status == 'learned'").set_index("id")["outcome"].to_dict()
            tally.lost = max(tally.lost, sum(stored.get(id) != outcome for id, outcome in acknowledged.items()))
            tally.miscounted += _miscounted(agent)
        tally.acknowledged = len(acknowledged)
        if tally.kills % 20 == 0:
            print(tally, file=sys.stderr, flush=True)
    _kill_migrations(context, folder, max(kills // 4, 1), rng, tally)
    return tally


def _kill_migrations(context: Any, folder: Path, kills: int, rng: np.random.Generator, tally: Tally) -> None:
    path = folder / "old.db"
    path.write_bytes(lzma.decompress(FORMAT_1.read_bytes()))
    # With many more decisions, the migration's pages reach the file long before it commits.
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        first = db.execute("SELECT * FROM decisions WHERE status = 'defaulted'").fetchone()
        db.executemany(f"INSERT INTO decisions VALUES (?{', ?' * 11})", ((n, *first[1:]) for n in range(100, 30_000)))
        db.execute("UPDATE head SET made = 30000, round = round + 30000 - made")
    old, expected, duration = path.read_bytes(), None, None
    for _ in range(kills + 1):  # The first is left to finish.
        path.write_bytes(old)
        process, reports = _started(context, migrate, folder)
        reports.recv()
        start = time.perf_counter()
        reports.poll(None if duration is None else rng.uniform(0, duration))
        duration = duration or time.perf_counter() - start
        process.kill()
        process.join()
        tally.kills_of_a_migration += expected is not None
        tally.left_a_migration_half_written += path.read_bytes() != old and path.with_name("old.db-journal").exists()
        with bb.Agent.open(path) as agent:
            found = agent.decisions().to_csv(), np.array(agent.belief.beta_counts()).tolist(), repr(agent.notes)
        expected = expected or found
        tally.changed_by_a_migration += found != expected


def _share_compiles(folder: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _started(context: Any, target: Callable[..., None], *arguments: object) -> tuple[Any, Connection]:
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(*arguments, theirs), daemon=True)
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
    """Kill 200 writers and 50 migrations, and fail if any outcome is lost."""
    args = common.parser(__doc__).parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        tally = run(Path(folder), 2 if args.quick else 200, args.seed)
    header = [field.name.replace("_", " ") for field in dataclasses.fields(tally)]
    common.write_table(args.out, "kills", header, [dataclasses.astuple(tally)])
    if tally.lost or tally.miscounted or tally.changed_by_a_migration:
        raise SystemExit("outcomes were lost or miscounted")


if __name__ == "__main__":
    main()
