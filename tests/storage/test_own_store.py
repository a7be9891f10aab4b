"""A store of the test's own, on the public protocol alone, against one agent in memory."""

import contextlib
import copy
import threading

import numpy as np
import pandas as pd
import pytest

import bayesbandits as bb


class ListStore(bb.Store):
    def __init__(self):
        self.log, self.latest, self.lock, self.is_down = [], {}, threading.Lock(), False

    @contextlib.contextmanager
    def transaction(self, write):
        with self.lock:
            before = copy.copy(self.log), copy.copy(self.latest)
            try:
                yield
                if write and self.is_down:
                    raise bb.StorageError("the store is down")
            except BaseException:
                self.log, self.latest = before
                raise

    def append(self, records):
        self.log.extend(records)

    def read(self, first, last):
        return self.log[first - 1 : last]

    def find(self, keys):
        return [record.position for record in self.log if not set(keys).isdisjoint(record.keys)]

    def put(self, record):
        self.latest[record.kind] = record

    def get(self, kind):
        return self.latest.get(kind)

    def clear(self):
        self.log, self.latest = [], {}


@pytest.fixture(scope="module")
def model():
    return bb.models.bernoulli(["a", "b", "c"])


def test_workers_on_it_act_as_one_agent_and_move_to_a_file_and_back(model, tmp_path):
    store, rng, settings = ListStore(), np.random.default_rng(0), {"seed": 3, "half_life": 50, "clock": lambda: 1e9}
    workers, alone = [bb.Agent.open(store, model, **settings) for _ in range(2)], bb.Agent(model, **settings)
    for turn in range(30):
        one, other = rng.choice(workers, 2)
        shared, own = one.choose(), alone.choose()
        other.observe(shared.id, turn % 2, arm="c" if turn % 7 == 0 else None)
        alone.observe(own, turn % 2, arm="c" if turn % 7 == 0 else None)
    for agent in (workers[0], alone):
        agent.update(None, ["a", "b"], [1, 0], weights=[5, 7], ids=[1, 2])
    workers[1].save(tmp_path / "agent.db")
    bb.Agent.load(tmp_path / "agent.db").save(back := ListStore())
    loaded = [bb.Agent.load(each, clock=settings["clock"]) for each in (store, back)]
    for agent in [*workers, *loaded]:
        np.testing.assert_allclose(agent.belief.beta_counts(), alone.belief.beta_counts())
        pd.testing.assert_frame_equal(agent.decisions().drop(columns="id"), alone.decisions().drop(columns="id"))
        with pytest.raises(bb.DuplicateOutcome):
            agent.observe(shared.id, 1)
        with pytest.warns(UserWarning, match="skipped 1 of 1"):
            assert agent.update(None, ["a"], [1], ids=["2"]) == {"2": "duplicate"}
    for each in (store, back):
        np.testing.assert_allclose(bb.Agent.load(each, replay=True).belief.beta_counts(), alone.belief.beta_counts())
    assert {record.kind for record in store.log} >= {"decided", "observed", "aged", "rows_learned", "rows_identified"}


def test_a_call_that_it_fails_has_had_no_effect(model):
    agent = bb.Agent.open(store := ListStore(), model)
    decision = agent.choose()
    store.is_down = True
    with pytest.raises(bb.StorageError, match="down"):
        agent.observe(decision, 1)
    store.is_down = False
    assert agent.history.count == 0
    agent.observe(decision, 1)
    assert bb.Agent.load(store).history.count == 1


def test_a_record_that_it_loses_or_changes_is_noticed(model):
    agent = bb.Agent.open(store := ListStore(), model)
    agent.observe(agent.choose(), 1)
    whole = store.log
    for store.log in (whole[:-1], [*whole[:-1], whole[-1]._replace(kind="closed")], [whole[0], whole[2], whole[1]]):
        with pytest.raises(bb.StorageError, match="damaged"):
            bb.Agent.load(store)
    with pytest.raises(bb.StorageError, match="no head"):
        bb.Agent.open(ListStore())
