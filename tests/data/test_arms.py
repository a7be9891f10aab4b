import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesbandits.data.arms import Arms


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pl.Series, pd.Categorical, lambda x: np.c_[x]])
@pytest.mark.parametrize("labels", [[10, 20, 30], [2, 1, 0], [0.5, 1.5, 0.0], ["1", "007", "NA"]])
def test_labels_are_never_read_as_positions(form, labels):
    arms = Arms.of(labels)
    positions, numbers = arms.locate(form([labels[2], labels[0], labels[2]]))
    assert_array_equal(positions, [2, 0, 2])
    assert_array_equal(numbers, np.array(labels)[positions] if arms.numeric else positions)
    assert [arms.position(label) for label in np.array(labels)] == [0, 1, 2]


@pytest.mark.parametrize("stranger", [1, None, "10", np.nan])
def test_an_unknown_label_is_named(stranger):
    with pytest.raises(ValueError, match=r"row 1, column 'arm'.*10, 20"):
        Arms.of([10, 20]).locate([10, stranger])
    with pytest.raises(ValueError, match="is not an arm"):
        Arms.of([10, 20]).padded(4).position(stranger)


def test_past_prices_need_not_be_on_the_list():
    arms = Arms.of([30, 10, 20])
    positions, numbers = arms.locate([20, 12.5, 10, 99], any_number=True)
    assert_array_equal(positions, [2, 0, 1, 0])
    assert_array_equal(numbers, [20, 12.5, 10, 99])
    with pytest.raises(ValueError, match="row 1, column 'arm'"):
        arms.locate([20, np.nan], any_number=True)
    with pytest.raises(ValueError, match="7 is not an arm"):
        Arms.of(3).locate([7], any_number=True)


@pytest.mark.parametrize("arms", [0, -1, 2.5, True, "abc", [], ["a", "a"], [1, 1.0], [None], [np.nan], {1, 2}, 10**9])
def test_unusable_arms(arms):
    with pytest.raises(ValueError, match="arm"):
        Arms.of(arms)


def test_features_and_payoffs_in_order_or_by_label():
    expected = Arms.of([1, 0], features=[[5, 6], [7, 8]], payoff=[2, 3])
    assert_array_equal(np.column_stack(expected.table), [[1, 2, 5, 6], [0, 3, 7, 8]])
    assert Arms.of([1, 0], features={0: [7, 8], 1: [5, 6]}, payoff={0: 3, 1: 2}) == expected
    assert_array_equal(Arms.of(3, features=[-1, 0, 1]).table.features[:, 0], [-1, 0, 1])
    for bad in ({"features": [[1], [2], [3]]}, {"features": [1, np.nan]}, {"payoff": [1]}, {"payoff": {0: 1}}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            Arms.of(2, **bad)


def test_a_table_of_features_keeps_its_scale_for_new_arms():
    table = pd.DataFrame({"price": [30, 10], "kind": ["tea", "gin"]}, index=["b", "a"])
    arms = Arms.of(["a", "b"], features=table)
    assert (
        arms == Arms.of(["a", "b"], features=table.to_dict("index")) == Arms.of(["a", "b"], pl.from_pandas(table[::-1]))
    )
    assert arms.feature_names == ("price", "kind=gin", "kind=tea")
    grown = arms.with_arm(2, "c", {"kind": "rum", "price": 40})
    assert_allclose(grown.table.features, [[-1, 1, 0], [1, 0, 1], [2, 0, 0]])
    with pytest.raises(ValueError, match="pass `features`"):
        arms.with_arm(2, "c")


def test_spare_positions_are_reused_and_stored():
    arms = Arms.of([10, 20], payoff=[1, 2]).padded(4).without(0).with_arm(0, 40, payoff=4)
    assert arms.labels == (40, 20, None, None)
    assert_array_equal(np.column_stack(arms.table.take(slice(2))), [[40, 4], [20, 2]])
    assert Arms.from_data(json.loads(json.dumps(arms.to_data()))) == arms
    for label, message in ((20, "already"), ("big", "numbers"), (50, "payoff")):
        with pytest.raises(ValueError, match=message):
            arms.with_arm(2, label)
