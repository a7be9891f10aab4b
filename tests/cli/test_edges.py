"""Commands on inputs that invite a wrong answer, or a traceback."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayesbandits as bb
from bayesbandits.cli import compile_cache

FIT = "fit log.csv --arm arm --outcome y --state agent.db"


def test_an_update_finds_its_levels_in_any_case_and_names_new_ones(cli):
    Path("log.csv").write_text("arm,device,y\na,phone,1\na,desk,0\n")
    assert cli(FIT, "--model", "logistic:pooled=false").code == 0
    Path("log.csv").write_text("arm,device,y\nA,Phone,1\na,Desk,0\na,Watch,0\n")
    assert "'Watch' in 'device' is new" in cli(FIT, "--update").err
    assert bb.Agent.load("agent.db").history.rows.context[:, 0].tolist() == [1, 0, 1, 0, 2]
    Path("visits.csv").write_text("device,note\nphone,x\n,\ndesk,y\n\n")
    assert "1 empty row among the contexts got no decision" in cli("choose agent.db visits.csv").err
    Path("visits.csv").write_text("device,visits\nphone,1\nTotal,1\n")
    assert "line 3 (data row 2): the row 'Total' holds totals" in cli("choose agent.db visits.csv").err


def test_control_characters_in_names_never_reach_the_terminal(cli):
    name = "age\x1b[2J\x9b"
    Path("log.csv").write_text(f"arm,{name},{name} id,y\na\x1b[0m,1,5,1\nb,2,6,0\n")
    lines = [
        f"{FIT} --model logistic:pooled=false",
        "summary agent.db",
        "choose agent.db",
        "summary agent.db --format json",
    ]
    results = [cli(line) for line in lines]
    for result in results:
        assert not {"\x1b", "\x9b"} & set(result.out + result.err)
    assert r"age\u001b[2J\u009b (number)" in results[0].out
    assert json.loads(results[-1].out.splitlines()[-1])["parameter"] == f"slope[b, {name}]"


def test_a_model_that_is_too_large_is_refused_before_it_is_built(cli, monkeypatch):
    rows = np.arange(1000)
    columns = {f"c{n}": [f"l{level}" for level in np.roll(rows, n) % 250] for n in range(4)}
    log = pd.DataFrame({"arm": rows % 130, "y": rows % 2, **columns})
    log.to_csv("log.csv", index=False)
    assert "130 arms with 1,001 parameters each" in cli(FIT, "--model", "logistic").err
    monkeypatch.setattr("bayesbandits.models.analysis.limits._memory", lambda: 7e9)
    with pytest.raises(ValueError, match=r"27.2 GB of memory to learn, and there are 7.0.*shared_slope"):
        bb.models.logistic(130, log[list(columns)])


def test_evaluate_never_splits_inside_a_day(cli):
    day = pd.DataFrame({"arm": ["a", "b"] * 1000, "y": [1] * 200 + [0] * 1800, "propensity": 0.5})
    log = pd.concat([day.assign(date=f"2026-03-0{n}") for n in (1, 2, 3)])
    log.to_csv("log.csv", index=False)
    line = "evaluate log.csv --arm arm --outcome y --model bernoulli"
    for row in cli(line).rows:
        assert float(row["value"]) == pytest.approx(0.1, abs=1e-3)
    log[:2000].to_csv("log.csv", index=False)
    assert "every row has the same 'date'" in cli(line).err
    for name, form in (("dt", "2026050{}"), ("month", "2026-0{}"), ("week", "2026-W0{}"), ("day", "{}")):
        pd.concat([day.assign(**{name: form.format(n)}) for n in (1, 2, 3)]).to_csv("log.csv", index=False)
        if name == "day":
            assert "grouped by 'y', and no column of times was found" in cli(line).err
        assert float(cli(line, *["--time", name] * (name == "day")).rows[0]["value"]) == pytest.approx(0.1, abs=1e-3)


def test_evaluate_reads_our_own_ledger_with_no_flag(cli):
    """Only the logging policy's offers explain its propensities: the best arm is on offer half of the time."""
    rng = np.random.default_rng(0)
    with bb.Agent.open("agent.db", bb.models.bernoulli(["a", "b", "c"]), bb.EpsilonGreedy(1), seed=0) as agent:
        for _ in range(8):
            batch = agent.choose_many(500, available=[["a", "b"], ["b", "c"]] * 250)
            agent.observe(batch, rng.random(500) < pd.Series(batch.arm).map({"a": 0.8, "b": 0.1, "c": 0.2}))
        agent.choose_many(7)
        ledger = agent.decisions()
    Path("log.csv").write_text(cli("decisions agent.db").out)
    ledger.assign(available=ledger["available"].map(list)).to_parquet("log.parquet")
    ledger.to_csv("pandas.csv", index=False)
    for file in ("log.csv", "log.parquet", "pandas.csv"):
        result = cli(f"evaluate {file} --arm arm --outcome outcome --model bernoulli")
        assert "Left out 7 decisions" in result.err
        for row in result.rows:
            assert float(row["value"]) == pytest.approx(0.5, abs=0.04)
    trained = bb.Agent.load("agent.db")
    trained.planner = bb.UCB()
    for arguments in (
        (ledger, ledger["arm"], ledger["outcome"], ledger["propensity"]),
        (ledger.sort_values("arm").assign(revenue=1), None, ledger["outcome"]),
        (pd.read_csv("log.csv"), None, ledger["outcome"]),
        (pl.read_parquet("log.parquet"), None, pl.Series(ledger["outcome"])),
    ):
        with warnings.catch_warnings(action="ignore"):
            np.testing.assert_allclose(bb.evaluate(trained, *arguments)["value"], 0.5, atol=0.04)


def test_a_damaged_compile_cache_heals_without_a_word(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    bb.Agent(bb.models.bernoulli(2)).save(tmp_path / "agent.db")

    def sizes_after_a_command():
        done = subprocess.run(
            [sys.executable, "-m", "bayesbandits.cli", "choose", tmp_path / "agent.db"],
            capture_output=True,
            text=True,
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
        )
        assert (done.returncode, done.stderr) == (0, "")
        return {path: path.stat().st_size for path in (tmp_path / "bayesbandits" / "jax").iterdir()}

    for path in sizes_after_a_command():
        os.truncate(path, 20)
    assert min(sizes_after_a_command().values()) > 20


def test_the_compile_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 250)
    for age, name in enumerate("cabd"):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1e9 - age, 1e9 - age))
    compile_cache.trim(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a", "c"]
