import doctest
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import bayesbandits as bb
from bayesbandits.evaluation import WeakEvidenceWarning, estimators, evaluate
from bayesbandits.evaluation.reward_model import cross_fitted

pytestmark = pytest.mark.filterwarnings("ignore::bayesbandits.evaluation.WeakEvidenceWarning")
SLOPES = np.array([[1.0, -0.5], [-1.0, 0.3], [0.2, 0.8]])
MEANS = {
    "clicks": lambda x: expit(x @ SLOPES.T),
    "rare clicks": lambda x: expit(x @ SLOPES.T - 4),
    "curved revenue": lambda x: 100 + 5 * np.abs(x @ SLOPES.T) + [0, 3, 1],
}


def target(x):
    return softmax(3 * x @ SLOPES.T, axis=1)


def simulated(kind, rng, rows=1000):
    x = rng.normal(size=(rows, 2))
    logging = 0.1 + 0.7 * softmax(-x @ SLOPES.T, axis=1)
    arms = (logging.cumsum(1) < rng.random((rows, 1))).sum(1)
    mean = MEANS[kind](x)[np.arange(rows), arms]
    rewards = mean + rng.normal(0, 3, rows) if kind == "curved revenue" else rng.random(rows) < mean
    return x, arms, rewards, logging[np.arange(rows), arms], logging


def test_two_rows_by_hand():
    with pytest.warns(WeakEvidenceWarning, match="cannot support an answer"):
        result = evaluate([[1, 0], [1, 0]], None, [0, 1], [1, 0], [0.4, 0.6])
    assert result["value"].sel(estimator=["ips", "snips"]).values == pytest.approx([1.25, 1])
    assert result["ess"] == 1
    assert not result["supported"]
    assert np.isinf(result["lower"]).all()


def test_the_logging_policy_gets_the_mean_reward():
    x, arms, rewards, propensities, logging = simulated("clicks", np.random.default_rng(0))
    result = evaluate(logging, x, arms, rewards, propensities)
    assert result["value"].sel(estimator=["ips", "snips"]).values == pytest.approx(rewards.mean())
    assert result["ess"] == pytest.approx(1000)
    assert "cannot tell that from" in result["verdict"].item()


@pytest.mark.parametrize("propensity", [0, 1.5, -0.1, np.nan, "often"])
def test_an_impossible_propensity_names_its_row(propensity):
    with pytest.raises(ValueError, match="row 1, column 'propensity'"):
        evaluate([1, 0], None, [0, 1, 0], [1, 0, 1], [0.5, propensity, 0.5])


@pytest.mark.parametrize("kind", MEANS)
def test_intervals_cover_a_known_value(kind):
    rng = np.random.default_rng(1)
    many = rng.normal(size=(1_000_000, 2))
    truth = np.mean(np.sum(target(many) * MEANS[kind](many), 1))
    covered, widths = [], []
    for _ in range(200):
        x, arms, rewards, propensities, _ = simulated(kind, rng)
        result = evaluate(target(x), x, arms, rewards, propensities)
        covered.append((result["lower"].values <= truth) & (truth <= result["upper"].values))
        widths.append(result["upper"].values - result["lower"].values)
    # Three standard errors of a share of 95% in 200.
    assert np.mean(covered, 0) == pytest.approx([0.95] * 3, abs=0.046)
    ips, _, dr = np.mean(widths, 0)
    assert dr < {"clicks": 0.7, "rare clicks": 1.05, "curved revenue": 0.1}[kind] * ips


def test_the_reward_model_never_sees_the_row_it_predicts():
    x, arms, rewards, *_ = simulated("curved revenue", np.random.default_rng(2), 100)
    changed = rewards.copy()
    changed[7] += 1000
    before, after = cross_fitted(x, arms, rewards, 3), cross_fitted(x, arms, changed, 3)
    np.testing.assert_array_equal(before[7], after[7])
    assert np.mean(np.any(before != after, 1)) == pytest.approx(0.8)


def test_doubly_robust_by_hand():
    result = evaluate([0.5, 0.5], None, [0, 1], [1, 0], [0.25, 0.5], predictions=[[0.6, 0.2], [0.6, 0.2]])
    assert result["value"].sel(estimator="dr") == pytest.approx(0.4 + (2 * 0.4 - 1 * 0.2) / 2)


def test_a_good_reward_model_survives_wrong_propensities():
    rng = np.random.default_rng(3)
    x, arms, *_ = simulated("clicks", rng, 4000)
    means = x @ SLOPES.T
    result = evaluate(target(x), x, arms, means[np.arange(4000), arms] + rng.normal(0, 0.1, 4000), np.full(4000, 1 / 3))
    ips, _, dr = result["value"].values - np.mean(np.sum(target(x) * means, 1))
    assert abs(dr) < 0.02 < 0.3 < abs(ips)
    assert "weights average" in result["verdict"].item()


def test_units_labels_and_forms_do_not_matter():
    x, arms, rewards, propensities, _ = simulated("curved revenue", np.random.default_rng(4))
    plain = evaluate(target(x), x, arms, rewards, propensities)
    labels = np.array([2, 1, 0])
    frame = pd.DataFrame(target(x), columns=labels)
    table = pd.DataFrame({"a": 1000 * x[:, 0], "b": x[:, 1], "constant": 0.1})
    other = evaluate(frame, table, labels[arms], 100 * rewards[:, None], list(propensities))
    per_arm = evaluate(target(x), np.repeat(x[:, None], 3, 1), labels[arms], rewards, propensities, labels=labels)
    for name in ("value", "lower", "gain_upper"):
        np.testing.assert_allclose(other[name], 100 * plain[name], rtol=1e-6)
        np.testing.assert_allclose(per_arm[name], plain[name], rtol=1e-6)


def test_verdicts():
    rng = np.random.default_rng(5)
    arms, half = rng.integers(2, size=2000), np.full(2000, 0.5)
    clicks = rng.random(2000) < np.array([0.1, 0.3])[arms]

    def verdict(policy, rewards=clicks):
        return evaluate(policy, None, arms, rewards, half)["verdict"].item()

    assert "more than the logging" in verdict([0, 1])
    assert "less than the logging" in verdict([1, 0])
    assert "never tried" in verdict([0.3, 0.3, 0.4])
    assert "none of the logged arms" in verdict([0, 0, 1])
    assert "3 rewards other than 0" in verdict([0.5, 0.5], np.arange(2000) < 3)
    assert "came from this policy's choices" in verdict([1, 0], clicks & (arms == 1))
    assert "0 rewards other than 0" in verdict([0.5, 0.5], np.zeros(2000))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy": [[1, 0], [0.5, 0.4]]}, "row 1, column 'policy'"),
        ({"policy": [[1, 0], [1.5, -0.5]]}, "row 1, column 'policy'"),
        ({"policy": [[1, 0]] * 3}, "shape"),
        ({"policy": "greedy"}, "pass an agent"),
        ({"arms": [0, 2]}, "row 1, column 'arm'"),
        ({"rewards": [1, np.inf]}, "row 1, column 'reward'"),
        ({"rewards": [1]}, "1 rewards"),
        ({"contexts": [[0.0], [np.nan]]}, "row 1"),
        ({"available": [[0], [0]]}, "row 1, column 'available': it lacks 1"),
        ({"available": [[0], [1]]}, "row 1, column 'policy'.*not available"),
        ({"available": [[True, False], [False, True]]}, "row 1, column 'policy'.*not available"),
        ({"available": [0, 1]}, "list of labels"),
        ({"level": 95}, "level"),
        ({"predictions": [1, 2]}, "predictions"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"policy": [1, 0], "contexts": None, "arms": [0, 1], "rewards": [1, 0], "propensities": [0.5, 0.5]}
    with pytest.raises(ValueError, match=message):
        evaluate(**good | change)


def test_the_docstring_example():
    assert doctest.testmod(estimators) == (0, 2)


def test_a_ledger_counts_only_closed_decisions_and_may_name_retired_arms():
    rng = np.random.default_rng(0)
    model = bb.models.logistic(["a", "b", "c"], {"time": [0.0, 1.0]}, pooled=False)
    live = bb.Agent(model, bb.EpsilonGreedy(1.0), seed=0, expire_after=1000, default_outcome=0)
    for _ in range(4):
        shown = live.choose_many({"time": rng.random(1000)})
        clicked = rng.random(1000) < np.where(shown.arm == "c", 0.8, 0.2)
        live.observe(shown.id[clicked], np.ones(clicked.sum()))
    ledger, candidate = live.decisions(), bb.Agent(model, bb.EpsilonGreedy(1.0))
    candidate.retire_arm("c")
    result = bb.evaluate(candidate, ledger, rewards=ledger["outcome"])
    assert result.attrs["rows"] < 3001 and (result["lower"] < 0.2).all() and (result["upper"] > 0.2).all()
    with pytest.raises(ValueError, match="rewards="):
        bb.evaluate(candidate, ledger)


def test_policies_masks_and_predictions_are_matched_by_label():
    rng = np.random.default_rng(0)
    arms = rng.choice([10, 20], 400)
    log = (None, arms, rng.normal(arms, 1), np.full(400, 0.5))
    forecast, mask = pd.DataFrame({20: [20.0] * 400, 10: 10.0}), pd.DataFrame({20: True, 10: arms == 10})
    policy = pd.DataFrame({20: np.where(mask[10], 0.75, 1), 10: np.where(mask[10], 0.25, 0)})
    arrays = [frame[[10, 20]].to_numpy() for frame in (policy, mask, forecast)]
    with warnings.catch_warnings(action="ignore"):
        expected = bb.evaluate(arrays[0], *log, labels=[10, 20], available=arrays[1], predictions=arrays[2])
        found = bb.evaluate(policy, *log, labels=[10, 20], available=mask, predictions=forecast)
    np.testing.assert_allclose(found["value"], expected["value"])
    for labels in (None, [10, 20]):
        for form in (dict, pd.Series):
            value = bb.evaluate(form({20: 1.0, 10: 0.0}), *log, labels=labels)["value"].sel(estimator="snips")
            assert value == pytest.approx(20, abs=0.2)
