"""The file under damage, other programs and crashes."""

import lzma
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits.storage import events, sqlite
from bayesbandits.storage.encoding import decode, encode
from bayesbandits.storage.log import EventLog
from tests.format_1.cases import FOLDER


@pytest.fixture(scope="module")
def model():
    return bb.models.bernoulli(["a", "b", "c"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.db"


@pytest.fixture
def impatient(monkeypatch):
    """Waiting for a lock fails at once."""
    monkeypatch.setattr(sqlite, "_PATIENCE_SECONDS", 0)


@pytest.fixture
def old(path):
    path.write_bytes(lzma.decompress((FOLDER / "beta-thompson-unseeded.opened.db.xz").read_bytes()))
    return path


def play(agent, rounds):
    for round in range(rounds):
        agent.observe(agent.choose(), round % 2)


def contents(agent):
    return agent.decisions().to_csv(), np.array(agent.belief.beta_counts()).tolist(), dict(agent.notes)


@pytest.mark.parametrize("opener", [bb.Agent.load, bb.Agent.open])
def test_one_flipped_bit_is_refused_or_changes_nothing(model, path, opener):
    with bb.Agent.open(path, model, bb.UCB(), seed=0) as agent:
        agent.observe(agent.choose_many(300), 1)
        agent.notes["owner"] = "pricing"
        play(agent, 15)
        expected = contents(agent)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    # Most of the file is payload, so its header and its tables' definitions get a share of their own.
    for at in [*rng.integers(len(whole), size=100), *rng.integers(100, size=25), *rng.integers(3600, 4096, size=25)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            with opener(path) as agent:
                assert contents(agent) == expected
        except bb.StorageError:
            refused += 1
    assert refused > 30


def test_an_empty_file_is_damage_to_open_and_a_place_to_save(model, path):
    path.touch()
    with pytest.raises(bb.StorageError, match="it is empty"):
        bb.Agent.open(path, model)
    assert path.stat().st_size == 0
    bb.Agent(model).save(path)
    assert bb.Agent.load(path).arms == ["a", "b", "c"]


def test_a_failed_creation_leaves_no_file(model, path):
    agent = bb.Agent(model)
    agent.notes["bad"] = object()
    with pytest.raises(ValueError, match="cannot be stored"):
        agent.save(path)
    assert not list(path.parent.iterdir())


def test_the_log_of_a_deleted_file_does_not_reach_a_new_one(model, path):
    with bb.Agent.open(path, model) as agent:
        play(agent, 3)
        left = path.with_name("agent.db-wal").read_bytes()
    path.unlink()
    path.with_name("agent.db-wal").write_bytes(left)
    assert bb.Agent.open(path, model).decisions().empty


def test_two_openers_keep_each_others_notes(model, path):
    first, second = bb.Agent.open(path, model), bb.Agent.open(path)
    ours, theirs = first.notes, second.notes
    ours["a"], theirs["b"], ours["list"], ours["gone"] = 1, 2, [], 0
    ours["list"].append(3)
    theirs.pop("gone", second.notes)
    theirs.update(c=3)
    with pytest.raises(ValueError, match="cannot be stored"):
        theirs.update(bad={1})
    assert bb.Agent.load(path).notes == {"a": 1, "b": 2, "c": 3, "list": []}
    first.close()
    assert bb.Agent.load(path).notes == second.notes == {"a": 1, "b": 2, "c": 3, "list": [3]}


def test_a_half_read_query_blocks_no_worker(model, path, impatient):
    agent = bb.Agent.open(path, model)
    play(agent, 3)
    with closing(sqlite3.connect(path)) as other:
        rows = other.execute("SELECT * FROM events")
        rows.fetchone()
        play(agent, 3)
        assert len(bb.Agent.open(path).decisions()) == 6
        agent.close()


@pytest.mark.parametrize(
    "read", [lambda agent, path: agent.save(path.with_name("backup.db")), lambda agent, _: agent.decisions()]
)
def test_a_backup_or_the_ledger_is_read_while_others_write(model, path, impatient, monkeypatch, read):
    agent, worker, pages = bb.Agent.open(path, model), bb.Agent.open(path), []
    play(agent, 5)
    original = agent._access.store.read

    def while_another_writes(first, last):
        pages.append(worker.choose())
        return original(first, last)

    monkeypatch.setattr("bayesbandits.storage.log._PAGE", 4)
    monkeypatch.setattr(agent._access.store, "read", while_another_writes)
    ledger = read(agent, path)
    assert (
        len(pages) == 3
        and len(bb.Agent.load(path.with_name("backup.db")).decisions() if ledger is None else ledger) == 5
    )


def test_closing_leaves_one_whole_file_that_is_synced_to_the_drive(model, path):
    with bb.Agent.open(path, model) as agent, bb.Agent.open(path):
        play(agent, 3)
        db = agent._access.store._db
        assert [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("fullfsync", "synchronous")] == [1, 3]
        agent.close()
        copy = shutil.copy(path, path.with_name("copy.db"))
    assert bb.Agent.load(copy).history.count == 3
    assert sorted(file.name for file in path.parent.iterdir()) == ["agent.db", "copy.db"]


def test_a_file_loads_from_a_folder_that_cannot_be_written(model, path, monkeypatch):
    with bb.Agent.open(path, model) as agent:
        play(agent, 3)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with sqlite.SQLiteStore.for_reading(path) as store, store.transaction(write=False):
        assert store.get("head") and [file.name for file in path.parent.iterdir()] == ["agent.db"]


def test_an_old_file_that_another_tool_put_in_wal_mode_opens(old):
    expected = contents(bb.Agent.load(old))
    with closing(sqlite3.connect(old, isolation_level=None)) as other:
        other.execute("PRAGMA journal_mode = WAL")
        other.execute("CREATE TABLE theirs AS SELECT zeroblob(100000)")
        assert contents(bb.Agent.load(old)) == contents(bb.Agent.open(old)) == expected
        assert other.execute("SELECT count(*) FROM theirs").fetchone() == (1,)


def test_a_migration_that_fails_leaves_the_old_file_whole(old, monkeypatch):
    whole = old.read_bytes()
    with pytest.raises(ValueError, match="stored one is"):
        bb.Agent.open(old, planner=bb.UCB())
    with monkeypatch.context() as patch:
        patch.setattr("bayesbandits.storage.format_1.drop_tables", lambda db: db.execute("SELECT zeroblob(1 << 40)"))
        with pytest.raises(bb.StorageError):
            bb.Agent.open(old)
    assert old.read_bytes() == whole
    bb.Agent.open(old).close()
    with closing(sqlite3.connect(old)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)


def test_a_process_that_dies_inside_the_migration_leaves_the_old_agent(old):
    expected = contents(bb.Agent.load(old))
    script = """
import os, sys
from bayesbandits.storage.sqlite import SQLiteStore
store = SQLiteStore.existing(sys.argv[1])
store._db.execute("PRAGMA cache_size = 1")  # so that its pages reach the file
with store.transaction(write=True):
    os._exit("jax" in sys.modules)
"""
    whole = old.read_bytes()
    subprocess.run([sys.executable, "-c", script, old], check=True)
    assert old.read_bytes() != whole
    assert contents(bb.Agent.open(old)) == expected


def test_an_event_from_a_newer_version_is_refused(model, path, monkeypatch):
    with bb.Agent.open(path, model) as agent, monkeypatch.context() as patch:
        patch.setattr(events.Decided, "version", 2)
        agent.choose()
    with pytest.raises(bb.StorageError, match="'decided' from a newer version"):
        bb.Agent.load(path)


def test_events_keep_slots_units_candidates_and_several_outcomes():
    outcomes = {"bought": [1.0], "value": [19.5]}
    columns = {"writers": ["w"], "numbers": [0], "times": [1.0], "rounds": [1], "arms": ["a"], "propensities": [0.5]}
    offered = {"slots": [1], "units": ["u1"], "candidates": {"arms": ["a", "b"], "price": [1.0, 2.0]}}
    for event in (
        events.Decided(**columns, **offered, contexts=np.ones((1, 2)), seen=0, seed=1),
        events.Observed(time=2.0, ids=["w-0"], statuses=["learned"], outcomes=outcomes, played=["b"]),
    ):
        np.testing.assert_equal(vars(type(event)(**decode(encode(event.fields())))), vars(event))


@pytest.mark.filterwarnings("ignore:the file holds 1 of the 2")
def test_of_two_writers_that_observe_one_decision_the_first_in_the_log_counts(model, path):
    agent = bb.Agent.open(path, model)
    decision = agent.choose(available=["a"])
    with closing(sqlite.SQLiteStore.existing(path)) as store, (log := EventLog(store)).transaction(write=True):
        log.append(
            events.Observed(time=0, ids=[decision.id], statuses=["learned"], outcomes={"y": [y]}) for y in (1, 0)
        )
        log.commit()
    for each in (agent, bb.Agent.load(path), bb.Agent.load(path, replay=True)):
        assert (each.history.rows.outcome.tolist(), each.decisions()["outcome"].tolist()) == ([1], [1])
