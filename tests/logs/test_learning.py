import os
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import expit

import bayesbandits as bb
from bayesbandits.cli.app import run
from bayesbandits.inference import history
from bayesbandits.logs import csv_files
from bayesbandits.logs.learning import learn_from_log
from bayesbandits.logs.reader import read_log

ROWS, WINDOW = 6000, 1024
CONTEXT = {"age": 50, "device": "phone"}


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(history, "_MOST_ROWS", WINDOW)
    monkeypatch.setattr(csv_files, "CELLS", 4000)


@pytest.fixture(scope="module")
def frame():
    """Sorted by arm, so that neither the first rows nor the last tell the whole story."""
    rng = np.random.default_rng(0)
    arm, age, phone = np.sort(rng.integers(3, size=ROWS)), rng.normal(40, 10, ROWS), rng.integers(2, size=ROWS)
    score = 0.5 * arm - 2 + 0.05 * (age - 40) * (arm - 1) + phone
    return pd.DataFrame(
        {"arm": np.array(["a", "b", "c"])[arm], "age": age, "device": np.array(["desk", "phone"])[phone]}
        | {"linear": 500 + 20 * score + rng.normal(0, 5, ROWS), "logistic": 1 * (rng.random(ROWS) < expit(score))}
    )


@pytest.fixture(scope="module")
def folder(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    for at in range(12):
        frame[500 * at : 500 * (at + 1)].to_parquet(folder / f"part.{at}.parquet")
    return folder


@pytest.fixture(scope="module")
def models(frame):
    return {
        name: getattr(bb.models, name)(["a", "b", "c"], frame[["age", "device"]]) for name in ("linear", "logistic")
    }


def assert_as_in_memory(agent, frame, outcome, rtol=0.01):
    whole = bb.Agent(agent.model)
    whole.update(frame, frame["arm"], frame[outcome])
    found, expected = agent.predict(CONTEXT), whole.predict(CONTEXT)
    np.testing.assert_allclose((found["mean"] - expected["mean"]) / expected["sd"], 0, atol=0.02)
    np.testing.assert_allclose(found["sd"], expected["sd"], rtol=rtol)
    assert agent.history.count == len(frame)


@pytest.mark.parametrize("name", ["linear", "logistic"])
def test_a_log_longer_than_the_window_is_learned_as_if_in_memory(frame, models, name, tmp_path):
    frame.to_csv(tmp_path / "log.csv", index=False)
    agent = bb.Agent(models[name])
    assert learn_from_log(agent, read_log(tmp_path / "log.csv", "arm", name)) == ROWS
    # In memory, a linear fit stops once its rows' weights are near the noise.
    assert_as_in_memory(agent, frame, name, rtol=0.04 if name == "linear" else 0.01)
    np.testing.assert_allclose(agent.history.rows.outcome[-500:], frame[name][-500:])
    # The window and the folded rows add up to the whole again when the belief is refitted. The folded rows keep
    # the curvature that they had at the earlier mode.
    agent.update(frame[::8], frame["arm"][::8], frame[name][::8])
    assert_as_in_memory(agent, pd.concat([frame, frame[::8]]), name, rtol=0.04)


def test_summed_statistics_give_the_closed_form(frame, folder):
    def regression(context, arm):
        weights = numpyro.sample("weights", dist.Normal(0, 100).expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(weights[0] + weights[1] * context[0], 5))

    agent = bb.Agent(bb.Model(regression, ["a", "b", "c"], context=1))
    learn_from_log(agent, read_log(folder, "arm", "linear", ["age"]))
    x = np.column_stack([np.ones(ROWS), frame["age"]])
    covariance = np.linalg.inv(x.T @ x / 25 + np.eye(2) / 100**2)
    found = agent.predict([50.0]).sel(arm="a")
    assert found["mean"] == pytest.approx([1, 50] @ covariance @ x.T @ frame["linear"] / 25, rel=1e-9)
    assert found["sd"] == pytest.approx(np.sqrt([1, 50] @ covariance @ [1, 50]), rel=1e-9)


def test_a_fault_in_the_last_row_leaves_the_agent_as_it_was(frame, models, tmp_path):
    frame.assign(logistic=[*frame["logistic"][:-1], 2]).to_csv(tmp_path / "log.csv", index=False)
    agent = bb.Agent(models["logistic"])
    before = agent.predict(CONTEXT)
    with pytest.raises(ValueError, match=r"log.csv, line 6001 \(data row 6000\), column 'logistic'"):
        learn_from_log(agent, read_log(tmp_path / "log.csv", "arm", "logistic"))
    assert agent.history.count == 0
    assert agent.predict(CONTEXT).equals(before)


def test_a_dask_frame_needs_no_cluster(frame, folder, models):
    dd = pytest.importorskip("dask.dataframe")
    agent = bb.Agent(models["linear"])
    rows = dd.read_parquet(folder)
    learn_from_log(agent, read_log(rows[rows["arm"] != "b"], "arm", "linear"))  # which leaves some partitions empty
    # An arm without rows has only the prior, whose unit comes from a sample of a long log.
    assert_as_in_memory(agent, frame[frame["arm"] != "b"], "linear", rtol=0.2)


def test_a_cluster_survives_the_loss_of_a_worker(frame, folder, models, tmp_path):
    distributed, dd = pytest.importorskip("distributed"), pytest.importorskip("dask.dataframe")

    def die_on_the_second_pass(partition, partition_info=None):
        """The first pass checks the rows, and the second sums their evidence."""
        if partition_info and partition_info["number"] == 7:
            visits = len(list(tmp_path.glob("visit*")))
            Path(tmp_path, f"visit{visits}").write_text(str(os.getpid()))
            if visits == 1:
                os._exit(1)
        return partition

    settings = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        rows = dd.read_parquet(folder)
        agent = bb.Agent(models["logistic"])
        rows = rows.map_partitions(die_on_the_second_pass, meta=rows)
        learn_from_log(agent, read_log(rows, "arm", "logistic", client=client))
        assert_as_in_memory(agent, frame, "logistic")
        assert (tmp_path / "visit1").read_text() != (tmp_path / "visit2").read_text()

        with pytest.raises(ValueError, match=r"parquet, row 1, column 'linear'"):
            learn_from_log(agent, read_log(folder, "arm", "linear", client=client))

        options = f"--arm arm --outcome logistic --model bernoulli --scheduler {cluster.scheduler_address}"
        with pytest.raises(SystemExit, match="0"):
            run(["fit", str(folder), "--state", str(tmp_path / "agent.db"), *options.split()])
        counts = frame.groupby("arm")["logistic"].agg(["sum", "size"])
        found = bb.Agent.load(tmp_path / "agent.db").predict()["mean"]
        np.testing.assert_allclose(found, (counts["sum"] + 1) / (counts["size"] + 2), rtol=1e-12)
