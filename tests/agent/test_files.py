"""Saving, loading and opening, within one process."""

import dataclasses
import datetime
import shutil
import sqlite3
from contextlib import closing

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesbandits as bb
from bayesbandits import DuplicateOutcome, step
from bayesbandits.agent import access, named, saving
from bayesbandits.storage import encoding


@dataclasses.dataclass(frozen=True)
class Cyclic(bb.Planner):
    stride: int = 1

    def solve(self, belief, width, progress):
        return {"order": np.arange(belief.n_arms)}

    def start(self, plan, belief):
        return jnp.zeros((), int)

    def scores(self, situation, key):
        return 1.0 * (situation.plan["order"] == situation.state % situation.available.size)

    def advance(self, situation, arm):
        return situation.state + self.stride


@pytest.fixture
def path(tmp_path):
    return tmp_path / "an agent?#%.db"


def play(agent, rounds, seed):
    rng, width, played = np.random.default_rng(seed), agent.model.schema.width, []
    for _ in range(rounds):
        decision = agent.choose(rng.integers(2, size=width))
        agent.observe(decision, rng.integers(2))
        played.append((decision.arm, decision.propensity))
    return played


def sql(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [db.execute(statement).fetchall() for statement in statements]


@pytest.mark.parametrize(
    ("name", "planner", "settings"),
    [
        ("line", bb.Thompson(), {"half_life": 40}),
        ("demand", bb.Thompson(), {}),
        ("coins", bb.Thompson(), {"expire_after": 40, "default_outcome": 0}),
        ("coins", Cyclic(), {}),
        ("coins", bb.ValueIteration(horizon=12), {}),
        ("line", bb.Lookahead(horizon=50), {}),
        ("neural", bb.UCB(), {}),
    ],
)
def test_save_load_and_go_on_as_if_there_had_been_no_stop(
    request, path, monkeypatch, assert_same, name, planner, settings
):
    model = bb.models.neural(2, 2, outcome="binary") if name == "neural" else request.getfixturevalue(name)
    stopped, steady = (bb.Agent(model, planner, seed=1, **settings) for _ in range(2))
    pending = [agent.choose(np.ones(model.schema.width)) for agent in (stopped, steady)]
    assert play(stopped, 7, 0) == play(steady, 7, 0)
    stopped.notes["owner"] = ["pricing", 7]
    stopped.save(path)
    monkeypatch.setattr(step, "plan_for", None)  # A plan is read back, not solved again.
    loaded = bb.Agent.load(path, model, planner if isinstance(planner, Cyclic) else None)
    assert loaded.planner == planner and loaded.notes == saving.read_notes(path) == {"owner": ["pricing", 7]}
    pd.testing.assert_frame_equal(loaded.decisions(), stopped.decisions())
    loaded.observe(pending[0].id, 1)
    steady.observe(pending[1].id, 1)
    assert play(loaded, 45, 1) == play(steady, 45, 1)
    assert_same(loaded.belief, steady.belief)
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_a_built_in_model_needs_no_code_and_names_stay_text(path):
    names = ["x'); DROP TABLE decisions; --", "007", "=SUM(A1)"]
    example = pd.DataFrame({'a "b";': [1.0, 3.0], "arm": ["NA", "t"]})
    agent = bb.Agent(bb.models.linear(names[:2], example, noise_sd=1.0, pooled=False), bb.UCB(0.5), seed=0)
    agent.add_arm(names[2])
    agent.observe(agent.choose_many(example, available=[names[::2], ["007"]]), [1, 2])
    agent.retire_arm("007")
    agent.save(path)
    loaded = bb.Agent.load(path)
    assert loaded.arms == names[::2] and loaded.planner == bb.UCB(0.5)
    assert loaded.predict(example.iloc[0]).equals(agent.predict(example.iloc[0]))
    pd.testing.assert_frame_equal(loaded.decisions(), agent.decisions())
    assert loaded.decisions()["context_arm"].tolist() == ["NA", "t"]


def test_servers_that_load_one_snapshot_get_their_own_streams_and_ids(coins, path):
    bb.Agent(coins, seed=0).save(path)
    first, same, other = (bb.Agent.load(path, coins, seed=seed).choose_many(50) for seed in (None, None, 2))
    assert first.arm.tolist() == same.arm.tolist() != other.arm.tolist()
    assert len({*first.id, *same.id, *other.id}) == 150


def test_a_changed_model_is_noticed_and_the_rows_can_be_replayed_into_it(demand, demand_with, path):
    agent = bb.Agent.open(path, demand, seed=0)
    agent.update([[0], [1]], [75.5, 80], [9, 7])
    play(agent, 5, 0)
    pending, changed = agent.choose([1]), demand_with(0.1)
    with pytest.raises(ValueError, match="pass the model"):
        bb.Agent.load(path)
    with pytest.raises(ValueError, match=r"has changed.*replay=True"):
        bb.Agent.load(path, changed)
    with pytest.raises(ValueError, match="arms"):
        bb.Agent.load(path, bb.Model(demand.fn, [60, 80], context=1))
    rows, direct = agent.history.rows, bb.Agent(changed)
    direct.update(rows.context, rows.value, rows.outcome)
    for replayed in (bb.Agent.load(path, changed, replay=True), bb.Agent.open(path, changed, replay=True)):
        np.testing.assert_allclose(replayed.predict([1])["mean"], direct.predict([1])["mean"])
        replayed.observe(pending.id, 3)
    assert bb.Agent.load(path, changed).history.count == 8
    with pytest.raises(ValueError, match="has changed"):
        agent.choose([1])


def test_a_replay_can_drop_a_column(tabular, people, path):
    agent, narrow = (
        bb.Agent(tabular, bb.UCB()),
        bb.models.linear(["news", "sport"], people[["device"]], noise_sd=1.0, pooled=False),
    )
    batch = agent.choose_many(people)
    agent.observe(batch.id[:50], people["age"][:50])
    agent.save(path)
    bb.Agent.open(path, narrow, replay=True).observe(batch.id[50:], people["age"][50:])
    direct, row = bb.Agent(narrow), {"device": "phone"}
    direct.update(people, batch.arm, people["age"])
    loaded = bb.Agent.load(path, narrow, replay=True)
    np.testing.assert_allclose(loaded.predict(row)["mean"], direct.predict(row)["mean"])
    assert loaded.decisions()["device"].tolist() == people["device"].tolist()


def test_the_model_check_rests_on_densities_and_not_on_the_program(demand, path):
    def rewritten(context, price):
        return demand.fn(jnp.exp(jnp.log(context + 1e3)) - 1e3, (price * 3) / 3)

    bb.Agent(demand).save(path)
    assert bb.Agent.load(path, bb.Model(rewritten, [60, 80, 100, 120], context=1)).arms == [60, 80, 100, 120]


def test_a_custom_planner_is_passed_again_and_checked(coins, path):
    bb.Agent(coins, Cyclic(2)).save(path)
    for planner, message in [(None, "pass it as planner="), (Cyclic(1), "stored one is"), (bb.UCB(), "stored one is")]:
        with pytest.raises(ValueError, match=message):
            bb.Agent.load(path, coins, planner)


@pytest.mark.parametrize("opener", [bb.Agent.load, bb.Agent.open])
def test_a_damaged_or_newer_file_gets_a_clear_error_and_is_left_alone(coins, path, tmp_path, opener):
    agent = bb.Agent(coins, seed=0)
    agent.choose_many(300)
    agent.save(path)
    whole, broken = path.read_bytes(), tmp_path / "broken.db"
    for content in (whole[:1], whole[:50], whole[: len(whole) // 2], whole[:-10], b"arm,outcome\na,1\n" * 99):
        broken.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, truncated or not an agent"):
            opener(broken, coins)
        with pytest.raises(ValueError, match="overwrite=True"):
            agent.save(broken)
        assert broken.read_bytes() == content
    agent.save(broken, overwrite=True)
    sql(broken, "UPDATE latest SET data = zeroblob(length(data)) WHERE kind = 'snapshot'")
    with pytest.raises(ValueError, match="checksum"):
        opener(broken, coins)
    sql(path, "PRAGMA user_version = 3")
    with pytest.raises(ValueError, match="newer version"):
        opener(path, coins)
    with pytest.raises(FileNotFoundError, match="no file"):
        opener(tmp_path / "absent.db")


def test_decoding_builds_nothing_but_plain_data_and_this_packages_records():
    value = {"a": (1, [2.5, None]), 3: datetime.timedelta(days=1), "planner": bb.UCB(2), "bytes": b"\0"}
    value |= {"$array": {"$tuple": "\n"}, "keyed": {(1, 2): {}}}
    assert named.built(encoding.decode(encoding.encode(named.plain(value)))) == value
    for text in (b'{"$named":["pathlib:Path",{}]}', b'{"$named":["UCB",{"odd":1}]}', b'{"$array":["|O",[1],0]}'):
        with pytest.raises(encoding.Unstorable):
            named.built(encoding.decode(text + b"\n" + bytes(8)))
    assert all(named.class_named(name) for name in named.CLASSES)
    with pytest.raises(ValueError, match="cannot be stored"):
        encoding.encode(print)


def test_a_full_disk_loses_nothing_that_was_acknowledged(coins, path, monkeypatch):
    with bb.Agent.open(path, coins, seed=0) as agent:
        play(agent, 3, 0)
    loaded, whole, connect = bb.Agent.load(path, coins), path.read_bytes(), sqlite3.connect

    def cramped(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.execute("PRAGMA max_page_count = 1")  # SQLite then reports a full disk as soon as the file must grow.
        return db

    monkeypatch.setattr(sqlite3, "connect", cramped)
    loaded.choose_many(500)
    with pytest.raises(OSError, match="disk is full"):
        loaded.save(path)
    assert path.read_bytes() == whole
    agent, acknowledged = bb.Agent.open(path, coins), 3
    with pytest.raises(OSError, match="disk is full"):
        while True:
            agent.observe(agent.choose(), 1)
            acknowledged += 1
    assert agent.history.count == bb.Agent.load(path, coins).history.count == acknowledged


def test_saving_onto_an_open_file_loses_nothing_silently(coins, path):
    worker = bb.Agent.open(path, coins)
    pending, loaded = worker.choose(), bb.Agent.load(path, coins)
    with pytest.raises(ValueError, match="in use"):
        bb.Agent(coins).save(path)
    loaded.observe(pending, 1)
    loaded.save(path)  # Nothing has happened in the file since it was loaded, so the worker carries on from here.
    with pytest.raises(DuplicateOutcome):
        worker.observe(pending, 1)
    play(worker, 1, 0)
    with pytest.raises(ValueError, match="has not seen"):
        loaded.save(path)
    worker.save(path)
    worker.save(path.with_name("backup.db"))
    for file in (path, path.with_name("backup.db")):
        assert bb.Agent.load(file, coins, replay=True).history.count == 2
    bb.Agent(coins).save(path, overwrite=True)
    with pytest.raises(ValueError, match="saved over"):
        worker.choose()


def test_workers_on_one_file_act_as_one_agent(pair, path, clock, monkeypatch, assert_same):
    """A random mix of calls, dealt among three openers, against one agent in memory."""
    monkeypatch.setattr(access, "_MOST_BACKLOG", 25)
    model, rng = pair, np.random.default_rng(0)
    settings = {"expire_after": datetime.timedelta(seconds=30), "default_outcome": 0, "half_life": 100}
    workers = [bb.Agent.open(path, model, Cyclic(), seed=5, **settings) for _ in range(3)]
    alone, pending = bb.Agent(model, Cyclic(), seed=5, **settings), []

    def on_both(call, *each):
        results = []
        for agent, *arguments in zip((workers[rng.choice(3, p=[0.6, 0.35, 0.05])], alone), *each, strict=True):
            try:
                results.append(call(agent, *arguments))
            except ValueError as error:
                results.append(type(error))
        assert results[0] == results[1] or not any(isinstance(result, type) for result in results)
        return results

    for turn in range(150):
        clock.now += rng.integers(3)
        kind, outcome = rng.integers(10), rng.integers(2)
        if turn in (50, 80, 110):
            on_both(lambda agent, turn=turn: agent.retire_arm("c") if turn == 80 else agent.add_arm("c"))
        elif kind < 4 or not pending:
            pending.append(on_both(lambda agent: agent.choose()))
        elif kind < 8:
            on_both(lambda agent, it, y=outcome: agent.observe(it.id, y), pending[-rng.integers(min(len(pending), 9))])
        elif kind == 8:
            pending += zip(*on_both(lambda agent, size=2 + 28 * outcome: agent.choose_many(size)), strict=True)
        else:
            on_both(lambda agent, y=outcome: agent.update(None, ["a", "b"], [y, 1]))
    for agent in [*workers, bb.Agent.load(path, model, Cyclic())]:
        assert_same(agent.belief, alone.belief, rtol=1e-12)
        pd.testing.assert_frame_equal(agent.decisions().drop(columns="id"), alone.decisions().drop(columns="id"))
    replayed = bb.Agent.load(path, model, bb.UCB(), replay=True)
    assert_same(replayed.belief, alone.belief, rtol=1e-9)


def test_an_opened_file_keeps_its_settings_planner_and_notes(coins, path):
    first = bb.Agent.open(path, coins, expire_after=5)
    with pytest.raises(ValueError, match="created with 5"):
        bb.Agent.open(path, coins, expire_after=6)
    second = bb.Agent.open(path, coins)
    assert first.choose_many(40).arm.tolist() != second.choose_many(40).arm.tolist()
    first.planner = bb.UCB(0)
    first.notes["release"] = 3
    first.close()
    assert second.planner == bb.UCB(0) and second.notes == {"release": 3}
    with pytest.raises(ValueError, match="closed"):
        first.choose()
    second.update(None, ["c"], [1])
    second.close()
    assert bb.Agent.load(shutil.copy(path, path.with_name("copy.db")), coins).choose().arm == "c"


@pytest.mark.parametrize("change", ["cost", "prior", "level"])
def test_a_change_to_any_one_arm_or_level_is_noticed(change, path):
    def build(change):
        bump = {
            name: np.zeros(12) + 0.1 * (np.arange(12) == 6) * (name == change) for name in ("cost", "prior", "level")
        }

        def model(context, arm, n_arms):
            with numpyro.plate("arm", n_arms):
                mean = numpyro.sample("mean", dist.Normal(0.0, 1.0 + bump["prior"]))
            score = mean[arm] + jnp.asarray(bump["level"])[context["shop"]]
            numpyro.deterministic("expected_reward", score - jnp.asarray(bump["cost"])[arm])
            numpyro.sample("y", dist.Normal(score, 1.0))

        return bb.Model(model, 12, {"shop": list("abcdefghijkl")})

    bb.Agent(build(None)).save(path)
    with pytest.raises(ValueError, match="has changed"):
        bb.Agent.load(path, build(change))


@pytest.mark.parametrize(
    "term",
    [
        lambda context, mean, changed: jnp.minimum(context["spend"], 50 if changed else 100),
        lambda context, mean, changed: jnp.minimum(jnp.exp(mean), 5 if changed else 50),
        lambda context, mean, changed: changed * context.empty["spend"],
        lambda context, mean, changed: changed * (context["device"] == 1) * (context["day"] == 0),
    ],
)
def test_a_changed_cap_or_a_change_to_rare_rows_is_noticed(term, path):
    def build(changed):
        def model(context, arm):
            mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
            numpyro.sample("y", dist.Normal(mean + term(context, mean, changed), 1.0))

        return bb.Model(model, 2, {"spend": [10, 20, 30], "device": list("abc"), "day": list("xyz")})

    bb.Agent(build(False)).save(path)
    with pytest.raises(ValueError, match="has changed"):
        bb.Agent.load(path, build(True))


def test_a_replay_learns_the_prices_that_are_off_the_list(demand, path):
    prices, contexts = np.r_[60, np.linspace(61.1, 79.1, 99)], np.zeros((100, 1))
    agent = bb.Agent(demand)
    agent.update(contexts, prices, np.full(100, 9))
    agent.save(path)
    assert bb.Agent.load(path, demand, replay=True).history.count == 100
    per_arm = bb.models.poisson(agent.arms, 1, shared_slope=True, payoff=agent.arms, pooled=False)
    bb.Agent.open(path, per_arm, replay=True).close()
    replayed = bb.Agent.load(path, per_arm)
    assert (replayed.history.count, replayed.arms) == (100, [60, 80, 100, 120])
    with pytest.raises(ValueError, match="pass `payoff`"):
        replayed.add_arm(61.1)
    with pytest.warns(UserWarning, match="99 of the 100 stored rows were not replayed"):
        agent.save(path, overwrite=True)
        bb.Agent.load(path, bb.models.poisson(agent.arms, 1, arm_features=agent.arms), replay=True)


def test_notes_hold_arrays_and_refuse_what_a_file_cannot(coins, path):
    with bb.Agent.open(path, coins) as agent, bb.Agent.open(path) as other:
        agent.notes["weights"] = np.array([1.0, np.nan])
        agent.choose(), agent.choose()
        agent.notes["weights"][0] = 2
        agent.notes["list"] = []
        agent.choose(), other.choose()
        np.testing.assert_array_equal(other.notes["weights"], [2, np.nan])
        with pytest.raises(ValueError, match="cannot be stored"):
            agent.notes["bad"] = object()
        agent.notes["list"].append({1})
        with pytest.raises(ValueError, match="back as they were"):
            agent.choose()
        assert (len(agent.decisions()), agent.notes["list"]) == (4, [])
