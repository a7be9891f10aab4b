"""Whatever is keyed by an arm, a level or a column's name is matched by that key."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import bayesbandits as bb
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms
from bayesbandits.data.labels import NOWHERE, Lookup
from bayesbandits.data.records import LiveArms

KEYED = {
    "mapping": lambda keys, values: dict(zip(keys, values, strict=True)),
    "series from a mapping": lambda keys, values: pd.Series(dict(zip(keys, values, strict=True))).rename_axis("arm"),
    "series": lambda keys, values: pd.Series(values, pd.Index(keys, object)),
    "categorical index": lambda keys, values: pd.Series(values, pd.CategoricalIndex(keys)),
    "index of text": lambda keys, values: pd.Series(values, [str(key) for key in keys]),
    "xarray": lambda keys, values: xr.DataArray(values, {"arm": keys}),
}


def test_payoffs_under_evenly_spaced_labels_go_to_their_arms():
    model = bb.models.bernoulli([49, 99], payoff=pd.Series({99: 99.0, 49: 49.0}))
    assert_allclose(bb.Agent(model).predict()["mean"], [24.5, 49.5])


@pytest.mark.parametrize("form", KEYED)
@pytest.mark.parametrize("labels", [[49, 99], [10, 20, 30, 40], [2, 0, 1], [9.99, 4.5, 20.0], ["b", "a", "c"]])
def test_any_keyed_form_in_any_order_gives_the_same_arms(form, labels):
    rng = np.random.default_rng(0)
    for order in (np.arange(len(labels)), np.arange(len(labels))[::-1], rng.permutation(len(labels))):
        keyed = KEYED[form]([labels[at] for at in order], 1.0 + order)
        table = Arms.of(labels, keyed, keyed).table
        assert_array_equal([table.payoff, *table.features.T], [1.0 + np.arange(len(labels))] * 2)


def test_rows_of_features_and_contexts_follow_a_range_of_labels():
    table = pd.DataFrame({"size": [3.0, 2.0, 1.0]}, pd.RangeIndex(30, 0, -10))
    assert Arms.of([10, 20, 30], table) == Arms.of([10, 20, 30], {"size": [1.0, 2.0, 3.0]})
    for schema in (Schema.of(1), Schema.of(table)):
        assert_array_equal(schema.encode_one(table, LiveArms.among((10, 20, 30)))[:, 0], [1, 2, 3])
        assert_array_equal(
            schema.encode_one(table.rename_axis("arm"), LiveArms.among((10, None, 30)))[[0, 2], 0], [1, 3]
        )
        assert_array_equal(schema.encode_many([table], LiveArms.among((10, 20, 30)))[0, :, 0], [1, 2, 3])


def test_columns_and_an_arm_column_are_keyed_too():
    keyed, expected = pd.Series({"b": 9.0, "a": 1.0}), Arms.of(["a", "b"], {"price": [1.0, 9.0]})
    assert Arms.of(["a", "b"], {"price": keyed}) == expected
    for context in ({"price": keyed, "age": 30}, pl.DataFrame({"arm": ["b", "a"], "price": [9, 1], "age": 30})):
        assert Schema.of({"price": [1], "age": [1]}).encode_one(context, LiveArms.among(("a", "b")))[:, 0].tolist() == [
            1,
            9,
        ]
    assert Arms.of(["Sport", "News"], {"news": [0, 1], "sport": [1, 0]}).feature_names == ("news", "sport")


def test_a_long_table_of_customers_is_never_cut_down_to_the_arms():
    customers = pd.DataFrame({"age": np.arange(200.0)})
    for table in (customers, customers.sample(frac=1, random_state=0)):
        with pytest.raises(ValueError, match="200 contexts for one round"):
            Schema.of(customers).encode_one(table, LiveArms.among((49, 99)))


def test_an_index_that_is_not_the_arms_is_read_in_order_or_refused():
    for index in (None, [2, 0, 1], [7, 3, 5], ["x", "y", "z"]):
        assert Arms.of([1, 2, 30], payoff=pd.Series([4, 5, 6], index)).table.payoff.tolist() == [4, 5, 6]
    for labels, index, message in [
        (["a", "b", "c"], ["c", "b", "typo"], "lacks arm 'a'"),
        (["a", "b"], ["b", "a", "a"], "an arm twice"),
        ([2, 1, 0], None, "may be a count or name the arms"),
        ([10, 20, 30], [30, 20, 5], "may be a count or name the arms"),
        ([1, 2], None, "one number for each of the 2 arms"),
    ]:
        with pytest.raises(ValueError, match=message):
            Arms.of(labels, payoff=pd.Series([4, 5, 6], index))


@pytest.mark.parametrize(
    ("levels", "value", "found"),
    [
        (("1", "2"), 2.0, 1),
        (("1", "2"), "2.0", 1),
        ((1, 2), "2.0", 1),
        ((9.99, 19.99), np.float32(19.99), 1),
        ((9.99, 19.99), float(np.float32(19.99)), 1),
        ((9.99, float(np.float32(19.99))), 19.99, 1),
        (("9.90", "19.90"), 19.9, 1),
        (("desk", "phone"), " Phone", 1),
        (("Phone", "phone"), "phone", 1),
        ((False, True), "TRUE", 1),
        (("Phone", "phone"), "PHONE", NOWHERE),
        (("1.1", "2.0"), "1.10", NOWHERE),
        (("02134", "10001"), 2134, NOWHERE),
        ((9.99, 19.99), 19.9900001, NOWHERE),
        ((2**53,), 2**53 + 1, NOWHERE),
    ],
)
def test_a_level_answers_to_its_other_spellings_and_to_no_other_level(levels, value, found):
    assert Lookup(levels).find_spelled(value) == found


def test_a_float32_price_is_the_same_arm_and_level():
    prices = np.float32([9.99, 19.99])
    assert Arms.of(prices) == Arms.of(pl.Series(prices)) == Arms.of([9.99, 19.99])
    arms = Arms.of([9.99, 19.99])
    for any_number in (False, True):
        for asked in (prices, prices.tolist(), pd.Series(prices)):
            assert_array_equal(arms.locate(asked, any_number), [[0, 1], [9.99, 19.99]])
    schema = Schema.of(pd.DataFrame({"price": pd.Categorical([9.99, 19.99])}))
    assert schema.encode_many({"price": prices})[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    "frame", [lambda ids: pd.DataFrame({"id": pd.array(ids, "Int64")}), lambda ids: pl.DataFrame({"id": ids})]
)
def test_large_integers_beside_an_empty_cell_stay_apart(frame):
    ids = [2**53, 2**53 + 1, None]
    schema = Schema.of(pd.DataFrame({"id": pd.array(ids, "Int64")}).astype("category"))
    assert schema.columns[0].levels == tuple(ids)
    assert schema.encode_many(frame(ids))[:, 0].tolist() == [0, 1, 2]
