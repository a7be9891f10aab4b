import io
import json
import os
import subprocess
import sys
from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayesbandits as bb

LABELS = ["007", "<b>$a^$</b>'; --", "=SUM(A1)", "NA"]
FIT = "fit log.csv --arm arm --outcome click --model logistic --state agent.db"
EVALUATE = "evaluate log.csv --arm arm --outcome click"
DEMAND = """
import jax.numpy as jnp, numpyro, numpyro.distributions as dist
print("loading")

def demand(context, price):
    base = numpyro.sample("base", dist.Normal(3.0, 1.0))
    slope = numpyro.sample("slope", dist.Normal(-0.01, 0.02))
    rate = jnp.exp(base + slope * price + 0.2 * context["weekend"])
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Poisson(rate))

def broken(context, price):
    return undefined
"""


def chance(arm, age):
    return expit(np.array([-1.5, -1, 0.5, -1])[arm] + (age - 40) / 20)


@pytest.fixture
def log(cli):
    rng = np.random.default_rng(0)
    arm, age = rng.integers(4, size=1000), rng.normal(40, 10, 1000).round(2)
    frame = pd.DataFrame(
        {"user_id": rng.integers(10**6, size=1000), "time": pd.date_range("2024-01-01", periods=1000, freq="h")}
        | {"arm": np.array(LABELS)[arm], "age": age, "<i>device": rng.choice(["phone", "desk"], 1000)}
        | {"propensity": 0.25, "click": 1 * (rng.random(1000) < chance(arm, age))}
    )
    frame.to_csv("log.csv", index=False)
    return frame


@pytest.fixture
def fitted(cli, log):
    result = cli(FIT)
    assert result.code == 0, result.err
    return result


def test_help_does_not_import_jax():
    script = "import sys\nfrom bayesbandits.cli import main\ntry: main()\nfinally: print('jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "fit", "--help"], capture_output=True, text=True, check=True)
    assert "--outcome" in done.stdout
    assert done.stdout.endswith("False\n")


def test_a_real_process_reads_a_pipe_and_keeps_its_compiles(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    line = "fit - --arm arm --outcome y --model bernoulli --state agent.db"
    done = subprocess.run(
        [sys.executable, "-m", "bayesbandits.cli", *line.split()],
        input="arm,y\nt,1\nf,0\n",
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Arms: 'f', 't'" in done.stdout
    assert list((tmp_path / "bayesbandits" / "jax").iterdir())


def test_fit_says_what_it_used_and_agrees_with_the_library(fitted, log):
    assert "Context: <i>device (2 levels), age (number)" in fitted.out
    assert "user_id (an id), time (a time), propensity (a propensity)" in fitted.err
    agent, context = bb.Agent(bb.models.logistic(LABELS, log[["<i>device", "age"]])), {"age": 50, "<i>device": "desk"}
    agent.update(log, log["arm"], log["click"])
    stored = bb.Agent.load("agent.db")
    assert list(stored.arms) == LABELS
    np.testing.assert_allclose(stored.predict(context)["mean"], agent.predict(context)["mean"], rtol=1e-6)


def test_a_log_as_people_save_it_gives_the_same_summary(cli, fitted, log):
    clean = cli("summary agent.db")
    assert len(clean.rows) == 26 and clean.rows[0]["parameter"].startswith("expected_reward")
    messy = log.assign(click=np.where(log["click"], "TRUE", "FALSE")).rename(columns={"click": "Click"}).iloc[:, ::-1]
    text = "\ufeffClicks in January;;;\r\n\r\n" + messy.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    Path("log.csv").write_bytes(f"{text};;;;;;\r\n".encode())
    log.to_parquet("log.parquet")
    for line in (FIT, FIT.replace("csv", "parquet")):
        assert cli(line).code == 0
        assert cli("summary agent.db").out == clean.out


def test_choose_and_observe(cli, fitted, monkeypatch):
    Path("visits.csv").write_text("extra,AGE,<i>device\n" + "x,30,phone\n" * 3 + "x,,watch\n")
    chosen = cli("choose agent.db visits.csv")
    chances = bb.Agent.load("agent.db").probabilities({"age": [30], "<i>device": ["phone"]})[0]
    printed = dict(zip([*LABELS[:2], "'=SUM(A1)", "NA"], chances, strict=True))
    for row in chosen.rows[:3]:
        assert float(row["propensity"]) == pytest.approx(printed[row["arm"]], abs=0.02)
    assert "'=SUM(A1)" in [row["arm"] for row in chosen.rows[:3]]
    assert "'watch'" in chosen.err
    one = json.loads(cli("choose agent.db --context age=30,<i>device=desk --available 007 --format json").out)
    assert (one["arm"], one["propensity"]) == ("007", 1)

    assert cli("observe agent.db", one["id"], "TRUE").code == 0
    assert "already" in cli("observe agent.db", one["id"], 1).err
    assert "0 or 1" in cli("observe agent.db", chosen.rows[0]["id"], -1).err
    lines = "id,click\n" + "".join(f"{row['id']},0\n" for row in chosen.rows)
    Path("outcomes.csv").write_text(lines[:-2] + "2\n")
    assert "line 5" in cli("observe agent.db outcomes.csv").err
    Path("outcomes.csv").write_text(f"{lines}stranger-1,1\n")
    assert "line 6 (data row 5), column 'id'" in cli("observe agent.db outcomes.csv").err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    assert cli("observe agent.db -").out == "Learned from 4 outcomes.\n"
    assert bb.Agent.load("agent.db").history.count == 1005

    # The ledger is a log in its turn, and its labels come back as they were typed.
    Path("ledger.csv").write_text(cli("decisions agent.db").out)
    assert cli("fit ledger.csv --arm arm --outcome outcome --state agent.db --update --planner ucb").code == 0
    assert "plans with UCB" in cli("choose agent.db visits.csv --planner thompson").err
    ledger = bb.read_log("ledger.csv", "arm", "outcome")
    assert set(ledger.arms) <= set(LABELS)
    assert set(ledger.context.names) == {"age", "<i>device"}
    assert bb.Agent.load("agent.db").history.count == 1005  # It had learned those rows.

    assert "--overwrite" in cli(FIT).err
    assert cli(FIT, "--overwrite").code == 0


def test_evaluate_splits_by_time_and_finds_the_true_value(cli, fitted, log):
    result = cli(EVALUATE, "--model", "logistic")
    assert "first 500 rows in order of 'time'" in result.err
    assert "more than the logging policy" in result.err
    for row in result.rows:
        assert float(row["lower"]) < chance(2, log["age"]).mean() < float(row["upper"])
    # Neither the order of the file nor an agent that knows every row changes what is learned first.
    log.sample(frac=1, random_state=0).to_csv("log.csv", index=False)
    again = cli(EVALUATE, "--state", "agent.db")
    assert float(again.rows[0]["value"]) == pytest.approx(float(result.rows[0]["value"]), abs=0.005)
    log.to_csv("log.csv", index=False)
    assert "has learned from these rows" in cli(EVALUATE, "--state", "agent.db", "--held-out").err


def test_evaluate_respects_what_was_available(cli, log):
    log.assign(offer=[json.dumps([arm]) for arm in log["arm"]], propensity=1).to_csv("log.csv", index=False)
    ips = cli(EVALUATE, "--model", "logistic", "--available", "offer").rows[0]
    assert float(ips["value"]) == pytest.approx(log["click"][500:].mean())


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("propensity", "0", "line 5 (data row 4), column 'propensity'"),
        ("propensity", "1.2", "line 5 (data row 4), column 'propensity'"),
        ("time", "01/02/2024", "--time-format"),
        ("click", "2", "line 5 (data row 4), column 'click'"),
    ],
)
def test_evaluate_names_a_bad_cell(cli, log, column, cell, message):
    log = log.astype(str)
    log.loc[3, column] = cell
    log.to_csv("log.csv", index=False)
    assert message in cli(EVALUATE, "--model", "logistic").err


def test_the_report_is_one_page_on_which_labels_stay_text(cli, fitted):
    tags, texts = [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    assert cli("report agent.db").out == "report.html\n"
    Page().feed(Path("report.html").read_text(encoding="utf-8"))
    links = [value for _, attributes in tags for name, value in attributes.items() if name in ("src", "href")]
    assert len(links) >= 6
    pictures = [ElementTree.fromstring(b64decode(link.removeprefix("data:image/svg+xml;base64,"))) for link in links]
    assert {LABELS[1], f"intercept[{LABELS[1]}]".replace("/", "∕")} <= {t for svg in pictures for t in svg.itertext()}
    assert not {"script", "link", "i"} & {tag for tag, _ in tags}
    assert f"intercept[{LABELS[1]}]" in texts
    assert set(bb.Agent.load("agent.db").diagnose()["finding"].values) <= set(texts)


def test_a_custom_model_learns_from_prices_that_are_no_longer_on_offer(cli):
    rng = np.random.default_rng(1)
    price, weekend = rng.uniform(40, 140, 1000).round(2), rng.integers(2, size=1000)
    sold = rng.poisson(np.exp(4 - price / 80 + 0.2 * weekend))
    pd.DataFrame({"price": price, "weekend": weekend, "sold": sold}).to_csv("sales.csv", index=False)
    Path("own.py").write_text(DEMAND)
    line = "fit sales.csv --arm price --outcome sold --state agent.db --model own.py:demand"
    assert "--arms" in cli(line).err
    assert "own.py, line 13: NameError" in cli(line.replace("demand", "broken"), "--arms", "1,2").err
    assert cli(line, "--arms", "40,80,120", "--planner", "ucb:alpha=1").code == 0
    assert "--model 'own.py:demand'" in cli("summary agent.db").err
    slope = {row["parameter"]: row for row in cli("summary agent.db --model own.py:demand").rows}["slope"]
    assert float(slope["mean"]) == pytest.approx(-1 / 80, abs=3 * float(slope["sd"]))
    assert cli("choose agent.db --model own.py:demand --context weekend=1").rows[0]["arm"] == "80"


@pytest.mark.parametrize("payoff", ["price", "worth", "10=10,30=30", "10,30"])
def test_payoffs_decide_between_arms(cli, payoff):
    Path("log.csv").write_text("price,worth,sold\n" + "10,10,1\n10,10,1\n30,30,1\n30,30,0\n" * 50)
    fit = cli(
        "fit log.csv --arm price --outcome sold --model logistic:pooled=false --context none --state a.db --payoff",
        payoff,
    )
    assert "Payoffs: 10.0, 30.0" in fit.out
    assert {row["arm"] for row in cli("choose a.db --count 20").rows} == {"30"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (FIT.replace("log.csv", "nothing.csv"), "no file nothing.csv"),
        (FIT.replace("click", "clicks"), "did you mean 'click'"),
        (FIT.replace("logistic", "probit"), "pass one of linear, logistic"),
        (FIT.replace("logistic", "logistic:sd=2"), "prior_sd"),
        (FIT.replace("logistic", "own.py:demand"), "no file own.py"),
        (FIT.replace("agent.db", "nowhere/agent.db"), "folder that exists"),
        (FIT.replace("agent.db", "log.csv"), "log.csv"),
        (FIT + " --planner best", "thompson"),
        (FIT + " --context click", "only once"),
        (FIT + " --arms 007,NA", "is not an arm"),
        (FIT + " --payoff 1,2", "each of the 4 arms"),
        (FIT + " --encoding klingon", "not a text encoding"),
        ("summary nothing.db", "bayesbandits fit"),
        ("summary log.csv", "log.csv"),
        ("choose nothing.db", "bayesbandits fit"),
        (EVALUATE + " --held-out", "--state"),
        (EVALUATE + " --model logistic --train 1", "between 0 and 1"),
    ],
)
def test_a_mistake_is_one_message_and_changes_nothing(cli, log, line, message):
    before = Path("log.csv").read_bytes()
    result = cli(line)
    assert (result.code, result.out) == (1, "")
    assert message in result.err.splitlines()[-1]
    assert os.listdir() == ["log.csv"]
    assert Path("log.csv").read_bytes() == before


def test_the_open_bandit_dataset_has_too_few_clicks_to_tell(cli, data_dir):
    line = "evaluate --arm item_id --outcome click --model logistic:shared_slope=true,pooled=false --context position"
    result = cli(line, "--planner", "thompson", data_dir / "obd" / "random_men.csv.gz")
    assert "first 5,000 rows in order of 'timestamp'" in result.err
    for row in result.rows:
        assert float(row["gain_lower"]) < 0 < float(row["gain_upper"])
        assert float(row["upper"]) > 2 * float(row["lower"])
    assert "cannot tell that from" in result.err
    assert "only 26 rewards other than 0 in 5,000 rows" in result.err
