"""`fit` learns each row once, at its time and with its count; `observe` takes what it can."""

import gzip
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesbandits as bb
from bayesbandits.inference import history

FIT = "--arm arm --outcome y --state agent.db"
NEW, UPDATE = f"{FIT} --model bernoulli", f"{FIT} --update"


def counts():
    return (np.array(bb.Agent.load("agent.db").belief.beta_counts()) - 1).T


def log(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {"arm": rng.choice(["a", "b"], rows), "y": rng.integers(2, size=rows), "user": np.arange(rows) % 7}
    )


def test_a_file_is_known_by_its_content_and_a_grown_one_by_its_start(cli):
    whole = log(500, 0)
    whole[:300].to_csv("log.csv", index=False)
    assert "Learned from 300 rows" in cli(f"fit log.csv {NEW}").out
    Path("days").mkdir()
    Path("days/copy.csv.gz").write_bytes(gzip.compress(Path("log.csv").read_bytes().replace(b"\n", b"\r\n").rstrip()))
    log(40, 1).to_parquet("days/next.parquet")
    whole.to_csv("grown.csv", index=False)
    for source, learned, skipped in [("log.csv", 0, 300), ("days", 40, 300), ("days", 0, 340), ("grown.csv", 200, 300)]:
        out = cli(f"fit {source} {UPDATE}").out
        assert f"Learned from {learned} rows.\nSkipped {skipped} rows of files that were already learned (" in out
    expected = pd.crosstab(*pd.concat([whole, log(40, 1)])[["arm", "y"]].values.T)[[1, 0]]
    np.testing.assert_array_equal(counts(), expected)
    assert "Learned from 300 rows.\nArms" in cli(f"fit log.csv {UPDATE} --again").out


def test_each_interface_names_its_own_options(cli):
    log(300, 0).to_csv("log.csv", index=False)
    cli(f"fit log.csv {NEW}")
    assert "; --again learns them" in cli(f"fit log.csv {UPDATE}").out
    with pytest.warns(UserWarning, match="; `again=True` learns them"):
        bb.learn_from_log(bb.Agent.load("agent.db"), bb.read_log("log.csv", "arm", "y"))
    log(300, 1).to_csv("log.csv", index=False)
    assert "row ids in --id\n" in cli(f"fit log.csv {UPDATE}").err
    Path("dated.csv").write_text("arm,y,day\na,1,01/02/2024\n")
    assert "--time-format '%d/%m/%Y %H:%M', or --time none" in cli(f"fit dated.csv {UPDATE} --time day").err
    with pytest.raises(ValueError, match="`time_format='%d/%m/%Y %H:%M'`, or `time='none'`"):
        bb.learn_from_log(bb.Agent.load("agent.db"), bb.read_log("dated.csv", "arm", "y", time="day"))


def test_small_tables_count_once_each_and_a_rewritten_file_is_named(cli):
    Path("days").mkdir()
    for day, learned in [(1, 2), (2, 2), (3, 2), (3, 0)]:
        Path(f"days/{day}.csv").write_text("arm,y,n\na,1,10\nb,0,10\n")
        # The first fit's --trials holds for the later ones.
        assert f"Learned from {learned} rows" in cli(f"fit days {UPDATE if day > 1 else NEW + ' --trials n'}").out
    assert counts().tolist() == [[3, 27], [0, 30]]
    Path("days/3.csv").write_text("arm,y,n\na,1,10\nb,0,10\nb,5,5\n")
    assert "Learned from 1 row" in cli(f"fit days {UPDATE}").out
    Path("days/3.csv").write_text("arm,y,n\na,0,1\n")
    assert "'days/3.csv' was learned before with other content" in cli(f"fit days {UPDATE}").err


def test_a_ledgers_context_may_be_named_like_its_own_columns_and_its_arms_be_retired(cli):
    rows = pd.DataFrame({"status": ["new", "old"] * 20, "time": np.arange(40.0)})
    model = bb.models.linear(["a", "b", "c"], rows, noise_sd=1.0, pooled=False)
    with bb.Agent.open("live.db", model, bb.EpsilonGreedy(1.0), seed=0) as live:
        live.observe(live.choose_many(rows), rows["time"] * (rows["status"] == "new"))
        expected = live.predict(rows.iloc[0])["mean"][:2]
    Path("ledger.csv").write_text(cli("decisions live.db").out)
    with bb.Agent.open("agent.db", model) as agent:
        agent.retire_arm("c")
        assert cli("fit ledger.csv --arm arm --outcome outcome --state agent.db --update").code == 0
        np.testing.assert_allclose(agent.predict(rows.iloc[0])["mean"], expected)


def test_files_that_begin_alike_by_chance_are_both_learned(cli):
    Path("short.csv").write_text("arm,y\n" + "a,1\nb,0\n" * 20)
    Path("long.csv").write_text("arm,y\n" + "a,1\nb,0\n" * 30)
    cli(f"fit short.csv {NEW}")
    assert "Learned from 60 rows" in cli(f"fit long.csv {UPDATE}").out


@pytest.mark.parametrize("capacity", [2**17, 64])
def test_ids_count_only_when_they_are_named(cli, monkeypatch, capacity):
    monkeypatch.setattr(history, "_MOST_ROWS", capacity)
    rows = log(200, 0).rename(columns={"user": "id"}).assign(id=np.arange(200) + 10**17)
    pd.concat([rows[:150], rows[:150]]).to_csv("twice.csv", index=False)
    rows[100:].to_parquet("later.parquet")
    assert "Learned from 300 rows.\nArms" in cli(f"fit twice.csv {NEW}").out
    assert "150 rows.\nSkipped 150 rows whose ids were already learned" in cli(f"fit twice.csv {NEW} --id id").out
    assert "50 rows.\nSkipped 50 rows whose ids" in cli(f"fit later.parquet {UPDATE} --id id").out
    np.testing.assert_array_equal(counts(), pd.crosstab(rows["arm"], rows["y"])[[1, 0]])


def test_an_agents_own_ledger_teaches_it_nothing_and_another_agent_all_that_is_closed(cli):
    with bb.Agent.open("agent.db", bb.models.bernoulli(["a", "b"]), seed=0) as agent:
        agent.observe(agent.choose_many(30).id[:20], 1)
    Path("ledger.csv").write_text(cli("decisions agent.db").out)
    out = cli("fit ledger.csv --arm arm --outcome outcome --state agent.db --update").out
    assert "0 rows.\nSkipped 20 rows whose ids were already learned.\nSkipped 10 rows of decisions without a" in out
    other, ledger = bb.Agent(bb.models.bernoulli(["a", "b"])), bb.Agent.load("agent.db").decisions()
    for expected in (20, 0):
        with pytest.warns(UserWarning, match="Skipped 10 rows of decisions"):
            assert bb.learn_from_log(other, bb.read_log(ledger, "arm", "outcome")) == expected
    assert counts().sum() == 20


@pytest.mark.parametrize("capacity", [2**17, 2])
@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S %z", "ms"])
def test_aggregated_rows_count_by_their_trials_and_their_age(cli, monkeypatch, form, capacity):
    monkeypatch.setattr(history, "_MOST_ROWS", capacity)
    moments = [datetime.now(UTC) - timedelta(days=days) for days in (28, 0, 14)]
    times = [int(each.timestamp() * 1000) if form == "ms" else each.strftime(form) for each in moments]
    table = {"timestamp": times, "arm": ["a", "a", "b"], "views": [4000, 10, 1000], "y": [400, 10, 0]}
    pd.DataFrame(table).to_csv("daily.csv", index=False)
    out = cli(f"fit daily.csv {NEW} --trials views --half-life 2w").out
    assert "Learned from 3 rows" in out and "Times: from timestamp" in out
    np.testing.assert_allclose(counts(), [[110, 900], [0, 500]], 1e-4, 1e-6)


def test_totals_of_counts_are_exact_for_poisson_and_refused_for_other_outcomes(cli):
    Path("totals.csv").write_text("arm,y,n\na,23,5\nb,4,3\n")
    Path("single.csv").write_text("arm,y,n\na,0,2\na,1,1\na,11,2\nb,4,1\nb,0,2\n")
    means = []
    for options in ("totals.csv --trials n", "single.csv --weight n"):
        assert cli(f"fit {options} {FIT} --model poisson:pooled=false").code == 0
        means.append(bb.Agent.load("agent.db").predict()["mean"])
    np.testing.assert_allclose(*means, 1e-5)
    totals = np.random.default_rng(0).poisson([[40], [40_000]], (2, 10))
    pd.DataFrame({"arm": np.repeat(["a", "b"], 10), "y": totals.ravel(), "n": 20}).to_csv("many.csv", index=False)
    cli(f"fit many.csv --trials n {FIT} --model poisson:pooled=false")
    rows = bb.Agent.load("agent.db").history.rows
    np.testing.assert_allclose(np.bincount(rows.arm, rows.count * rows.outcome), totals.sum(1), 1e-7)
    spread = np.bincount(rows.arm, rows.count * (rows.outcome - totals.mean(1)[rows.arm] / 20) ** 2)
    np.testing.assert_allclose(spread, totals.sum(1), 0.1)
    assert "says nothing of the spread" in cli(f"fit totals.csv --trials n {FIT} --model linear").err
    assert "line 2 (data row 1), column 'y': 23 cannot come of 5" in cli(f"fit totals.csv --trials n {NEW}").err


def test_doubtful_times_stop_only_a_fit_that_needs_them(cli):
    Path("log.csv").write_text("date,arm,y\n01/02/2026,a,1\n03/02/2026,b,0\n")
    assert cli(f"fit log.csv {NEW}").code == 0
    assert "line 2" in (err := cli(f"fit log.csv {NEW} --half-life 14d").err) and "--time-format" in err
    assert cli(f"fit log.csv {NEW} --half-life 14d --time-format %d/%m/%Y").code == 0
    assert np.diff(bb.Agent.load("agent.db").history.rows.time).item() == 2 * 86_400


def test_observe_takes_the_rest_of_a_file_and_overrides(cli):
    with bb.Agent.open("agent.db", bb.models.bernoulli(["a", "b"]), expire_after=3) as agent:
        late, done, new, changed, single = agent.choose_many(5, available=["a"]).id
        agent.observe(done, 1)
        agent.choose()
    Path("out.csv").write_text(f"id,outcome,shown\n{late},1,\n{done},1,\n{new},1,\n{new},0,\n{changed},0,B\n")
    lines = cli("observe agent.db out.csv --arm shown").out.splitlines()
    assert [line.split(" (")[0] for line in lines] == [
        "Learned from 2 outcomes.",
        "Skipped 2 outcomes",
        "Skipped 1 outcome",
    ]
    assert cli(f"observe agent.db {single} 1 --arm b").code == 0
    assert counts().tolist() == [[2, 0], [1, 1]]


def test_evaluate_reads_each_arms_context_from_an_exported_ledger(cli):
    rng, model = np.random.default_rng(0), bb.models.linear(["a", "b", "c"], 1, noise_sd=1.0, pooled=False)
    with bb.Agent.open("agent.db", model, bb.EpsilonGreedy(1.0), seed=0) as agent:
        contexts = rng.normal(size=(1600, 3, 1))
        batch = agent.choose_many(contexts)
        agent.observe(batch, contexts[np.arange(1600), np.searchsorted(["a", "b", "c"], batch.arm), 0])
        agent.observe(agent.choose(contexts[0], ["a"]), 0.0, arm="b")
    Path("ledger.csv").write_text(cli("decisions agent.db").out)
    result = cli(
        "evaluate ledger.csv --arm arm --outcome outcome --model linear:pooled=false --planner ucb:alpha=0 --time none"
    )
    assert float(result.rows[-1]["value"]) == pytest.approx(0.846, abs=0.06) and "Left out 1 decision" in result.err
