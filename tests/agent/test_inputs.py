"""What callers pass: the odd forms that mean the same, and the bad ones that change nothing."""

import numpy as np
import pandas as pd
import pytest

import bayesbandits as bb


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 2.5, "many", None, [1, 2]])
def test_an_impossible_count_is_refused_and_the_decision_still_waits(demand, assert_same, bad):
    agent = bb.Agent(demand, seed=0)
    decision, before = agent.choose([1.0]), agent.belief
    with pytest.raises(ValueError, match="outcome"):
        agent.observe(decision, bad)
    if np.ndim(bad) == 0:
        with pytest.raises(ValueError, match="row 1, column 'outcome'"):
            agent.update([[0], [1], [0]], [60, 80, 100], [3, bad, 4])
    assert_same(agent.belief, before)
    agent.observe(decision, 9)
    assert agent.history.count == 1


def test_bad_contexts_and_rows_are_named_and_change_nothing(line, coins, assert_same):
    agent, twin = bb.Agent(line, seed=0), bb.Agent(line, seed=0)
    for call, message in [
        (lambda: agent.choose([1, np.nan]), "column 1"),
        (lambda: agent.choose([1, 2, 3]), "length 2"),
        (lambda: agent.choose(), "no context"),
        (lambda: agent.choose([1, 2], available=[]), "no arm is available"),
        (lambda: agent.choose([1, 2], available=[7]), "7 is not an arm"),
        (lambda: agent.choose([1, 2], available=[True, False, True]), "labels"),
        (lambda: agent.choose_many([[1, 2], [np.inf, 0]]), "row 1, column 0"),
        (lambda: agent.choose_many([[1, 2], [1, 0]], available=[[0], []]), "row 1: no arm"),
        (lambda: agent.update([[1, 2], [0, np.nan]], [0, 1], [1, 1]), "row 1, column 1"),
        (lambda: agent.update([[1, 2], [0, 1]], [0, 5], [1, 1]), "row 1, column 'arm'"),
        (lambda: agent.rank([1, 2], 4), "only 3 arms"),
        (lambda: setattr(agent, "belief", coins.prior()), "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same(agent.belief, line.prior())
    assert [agent.choose([1, 2]).arm for _ in range(20)] == [twin.choose([1, 2]).arm for _ in range(20)]
    binary = bb.Agent(coins)
    with pytest.raises(ValueError, match="0 or 1"):
        binary.observe(binary.choose(), 2)


def test_an_outcome_that_breaks_the_belief_is_dropped_with_an_error(line, assert_same):
    agent = bb.Agent(line, seed=0)
    agent.observe(agent.choose([1, 0], available=[0]), 1.0)
    decision, before = agent.choose([1e200, 1], available=[0]), agent.belief
    with pytest.raises(ValueError, match=f"{decision.id}' could not be learned"):
        agent.observe(decision, 1.0)
        agent.choose([1, 1])
    with pytest.raises(ValueError, match="nothing was learned"):
        agent.update([[1e200, 1]] * 20, [0] * 20, [1] * 20)
    assert_same(agent.belief, before)
    agent.observe(agent.choose([1, 1]), 2.0)
    assert agent.history.rows.outcome.tolist() == [1, 2]
    assert agent.decisions()["status"].tolist() == ["learned", "pending", "learned"]


def test_odd_forms_mean_the_same_as_the_clean_one(line, assert_same):
    xs, arms, ys = np.array([[1.0, 2], [0, 1], [3, -1]]), [2, 0, 2], np.array([1.0, 0, 1])
    clean = bb.Agent(line, seed=0)
    clean.update(xs, arms, ys)
    for rows in [
        (xs.tolist(), arms, ys.tolist()),
        (xs.astype(int), np.array(arms), ys[:, None]),
        (xs.astype(np.float32), pd.Series(arms), ys.astype(bool)),
    ]:
        agent = bb.Agent(line, seed=0)
        agent.update(*rows)
        agent.update([], [], [])
        agent.update(np.empty((0, 2)), np.empty(0), np.empty(0))
        assert len(agent.choose_many([])) == len(agent.choose_many(np.empty((0, 2))).propensity) == 0
        assert_same(agent.belief, clean.belief)
    single = bb.Agent(line, seed=0)
    for x, arm, y in zip([[1, 2], (0, 1), np.float32([3, -1])], arms, [True, np.int8(0), np.ones((1, 1))], strict=True):
        single.observe(single.choose(x, available=[arm]), y)
    np.testing.assert_allclose(single.predict([1, 1]).to_dataarray(), clean.predict([1, 1]).to_dataarray())


def test_labels_are_never_read_as_positions(line):
    agent = bb.Agent(line, bb.UCB(0), seed=0)
    agent.update([[1, 0]] * 20, [0] * 20, [5] * 20)
    assert agent.predict([1, 0])["mean"].idxmax() == 0 and agent.predict([1, 0])["mean"].argmax("arm") == 2
    assert agent.choose([1, 0]).arm == 0 and agent.choose_many([[1, 0]]).arm.tolist() == [0]
    assert agent.choose([1, 0], available=[2]).arm == 2
    tens = bb.Agent(bb.models.bernoulli([10, 20, 30]))
    with pytest.raises(ValueError, match="1 is not an arm"):
        tens.update(None, [1], [1])


def trained(model, people):
    agent = bb.Agent(model, bb.UCB(), seed=0)
    agent.update(people, ["news", "sport"] * 30, np.arange(60) % 7 + 5.0 * (people["device"] == "phone"))
    return agent


def test_table_columns_are_matched_by_name(tabular, people, assert_same):
    shuffled = people[["device", "income", "age"]].assign(extra="x")
    agent, other = trained(tabular, people), trained(tabular, shuffled)
    assert_same(agent.belief, other.belief)
    assert agent.choose_many(people).arm.tolist() == other.choose_many(shuffled).arm.tolist()
    assert agent.choose(people.iloc[3]).arm == other.choose(shuffled.iloc[3].to_dict()).arm
    pd.testing.assert_frame_equal(agent.decisions()[list(people)].head(60), people, check_dtype=False)
    with pytest.raises(ValueError, match="'income'"):
        agent.choose({"age": 30, "device": "phone"})


def test_an_unseen_category_and_an_empty_cell_follow_their_rules(tabular, people):
    agent, row = trained(tabular, people), {"age": 30, "income": 5e4}
    phone, laptop, tablet = (agent.predict(row | {"device": name})["mean"] for name in ("phone", "laptop", "tablet"))
    assert ((laptop + 1 < tablet) & (tablet < phone - 1)).all()
    empty, typical = (row | {"device": "phone", "age": age} for age in (None, people["age"].mean()))
    np.testing.assert_allclose(agent.predict(empty)["mean"], agent.predict(typical)["mean"])
    agent.observe(agent.choose(empty | {"device": "tablet"}), 3)
    assert agent.history.count == 61


def test_the_units_of_a_tables_columns_do_not_matter(tabular, people):
    standard = people.assign(
        **{name: (people[name] - people[name].mean()) / people[name].std() for name in ("age", "income")}
    )
    raw, scaled = (
        trained(tabular, people),
        trained(bb.models.linear(["news", "sport"], standard, noise_sd=1.0, pooled=False), standard),
    )
    arms = raw.choose_many(people).arm.tolist()
    assert arms == scaled.choose_many(standard).arm.tolist() and len(set(arms)) == 2


def test_each_arm_may_have_its_own_context(line, ridge):
    agent, contexts = bb.Agent(line, bb.UCB(), seed=0), {2: [0.1, 0], 1: [3, 1], 0: [0, 0.1]}
    decision = agent.choose(contexts)
    assert (decision.arm, decision.propensity) == (1, 1)
    agent.observe(decision, 2.0)
    agent.observe(agent.choose_many([list(contexts.values())], available=[0]), [1.0])
    at = np.ones(2)
    expected = [0, ridge(at, [3, 1], [2.0])[0], ridge(at, [0, 0.1], [1.0])[0]]
    np.testing.assert_allclose(agent.predict(at)["mean"], expected, atol=1e-12)


def test_batches_of_200_sizes_need_few_compiles(line, compiles):
    rng, agent = np.random.default_rng(0), bb.Agent(line, seed=0)
    for size in rng.permutation(np.arange(1, 1400, 7)):
        batch = agent.choose_many(xs := rng.normal(size=(size, 2)))
        agent.observe(batch, xs[:, 0]) if size % 2 else agent.update(xs, batch.arm, xs[:, 0])
    assert len(compiles) <= 16, compiles
    before = len(compiles)
    bb.Agent(line, seed=1).choose_many(np.ones((777, 2)))
    assert len(compiles) == before
