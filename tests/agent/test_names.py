"""An agent matches columns, arms and decisions by their names, wherever they come with any."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayesbandits as bb


@pytest.fixture
def log():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"age": rng.uniform(20, 70, 300), "income": rng.uniform(100, 900, 300), "arm": [0, 1, 2] * 100})
    return log.assign(y=log["age"] + 0.01 * log["income"])


def test_a_vector_keeps_the_names_that_it_was_first_given(line, log, tmp_path):
    swapped = pd.DataFrame({"income": [500.0], "age": [30.0]})
    with bb.Agent.open(tmp_path / "a.db", line) as agent, bb.Agent.open(tmp_path / "a.db") as other:
        agent.update(log[["age", "income"]], log["arm"], log["y"])
        forms = swapped, swapped.iloc[0], pl.DataFrame(swapped.to_dict("list")), next(swapped.itertuples()), [30, 500]
        for reader in (agent, other, bb.Agent.load(tmp_path / "a.db")):
            for context in (*forms, dict.fromkeys(line.arms.labels, swapped.iloc[0])):
                assert_allclose(reader.predict(context)["mean"], 35, atol=0.01)
        other.choose_many([swapped.iloc[0], swapped.iloc[0, ::-1]])
        assert agent.decisions()[["x0", "x1"]].values.tolist() == [[30, 500]] * 2
        with pytest.raises(ValueError, match="knows them as 'age', 'income'"):
            agent.choose(swapped.rename(columns={"income": "pay"}))
    assert not line.schema.titles


def test_frames_that_repeat_a_column_or_a_row_label_are_read_in_order(line):
    agent, twice = bb.Agent(line), pd.concat([pd.DataFrame({"a": [1.0]}), pd.DataFrame({"a": [2.0]})], axis=1)
    mask = pd.DataFrame({0: [True] * 2, 1: False, 2: False}, index=[0, 0]).rename_axis("arm", axis=1)
    assert agent.choose_many(pd.concat([twice] * 2), available=mask).arm.tolist() == [0, 0]
    assert agent.decisions()[["x0", "x1"]].values.tolist() == [[1, 2]] * 2
    assert agent.predict(twice)["sd"].values == pytest.approx(5**0.5)


def test_logs_give_a_vector_its_names_too(line, log):
    agent = bb.Agent(line)
    for columns in (["age", "income"], ["income", "age"]):
        bb.learn_from_log(agent, bb.read_log(log, "arm", "y", columns))
    bb.learn_from_log(agent, bb.read_log(log.iloc[:, ::-1], "arm", "y"))
    assert_allclose(agent.predict(pd.Series({"income": 500, "age": 30}))["mean"], 35, atol=0.01)


def test_predict_takes_a_table_for_the_arms_only_if_they_label_it(tabular, people):
    agent, two = bb.Agent(tabular, seed=0), people[:2]
    agent.update(people, ["news", "sport"] * 30, people["age"])
    for table in (two, two.to_dict("list"), two.to_dict("records"), pl.DataFrame(two.to_dict("list")), people):
        with pytest.raises(ValueError, match="one round's context"):
            agent.predict(table)
    assert_allclose(agent.predict(two.set_axis(["sport", "news"]))["mean"], two["age"][::-1], atol=0.1)
    assert agent.choose(two).arm == ["news", "sport"][two["age"].argmax()]
    assert agent.to_arviz(draws=10, context=two, groups=[]).posterior["expected_reward"].sizes["context"] == 2


def test_masks_of_available_arms_are_matched_by_label(coins):
    agent, only_c = bb.Agent(coins), {"c": True, "a": False, "b": False}
    assert {agent.choose(available=form(only_c)).arm for form in (dict, pd.Series) for _ in range(20)} == {"c"}
    assert {
        agent.choose(available=form({"c": 1, "a": 0, "b": None})).arm for form in (dict, pd.Series) for _ in range(20)
    } == {"c"}
    with pytest.raises(ValueError, match="name them by the arms"):
        agent.choose_many(1, available=pd.DataFrame({"has_c": [True], "has_b": [False], "has_a": [False]}))
    rows = {"c": [True, False] * 10, "a": [False, True] * 10, "b": [False] * 20}
    for form in (dict, pd.DataFrame, pl.DataFrame):
        assert agent.choose_many(20, available=form(rows)).arm.tolist() == ["c", "a"] * 10


@pytest.mark.parametrize("form", [dict, pd.Series])
def test_outcomes_keyed_by_id_reach_their_decisions(coins, form):
    agent = bb.Agent(coins)
    batch = agent.choose_many(3)
    with pytest.raises(ValueError, match="differ in"):
        agent.observe(batch, form({batch.id[0]: 1}))
    agent.observe(batch, form(dict(zip(batch.id[::-1].tolist(), [1, 0, 0], strict=True))))
    assert agent.decisions()["outcome"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_rows_with_empty_numbers_do_not_bias_complete_ones(family):
    rng = np.random.default_rng(0)
    full = pd.DataFrame({"age": rng.normal(40, 10, 2000), "spend": rng.normal(50, 5, 2000)})
    model, typical = getattr(bb.models, family)(["a"], full), full.mean().to_dict()
    agent = bb.Agent(model)
    agent.update(full, ["a"] * 2000, rng.random(2000) < 0.2)
    before = agent.predict(typical)["mean"].item()
    assert "effect_if_empty" not in agent.to_arviz(draws=10, groups=[]).posterior
    for blank, rate in ((["age", "spend"], 0.8), (["age"], 0.5), (["spend"], 0.5)):
        agent.update(full.assign(**dict.fromkeys(blank, np.nan)), ["a"] * 2000, rng.random(2000) < rate)
    assert agent.predict(typical)["mean"].item() == pytest.approx(before, abs=0.015)
    assert agent.predict({"age": None, "spend": None})["mean"].item() == pytest.approx(0.8, abs=0.03)
    assert agent.to_arviz(draws=10, groups=[]).posterior["empty_column"].values.tolist() == ["age", "spend"]
