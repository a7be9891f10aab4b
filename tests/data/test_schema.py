import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesbandits.data import MAX_LEVELS, Schema
from bayesbandits.data.records import LiveArms

EXAMPLE = {"age": [20, 30, 40, 50], "device": ["web", "ios", "web", "tv"], "member": [True, False, False, True]}
RAW = np.array([[20, 2, 1], [30, 0, 0], [40, 2, 0], [50, 1, 1]], float)
SCHEMA = Schema.of(EXAMPLE)


def records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def features(schema, contexts):
    return schema.features(schema.encode_many(contexts), np)


@pytest.mark.parametrize(
    "form", [dict, pd.DataFrame, pl.DataFrame, records, lambda t: pd.DataFrame(t).convert_dtypes()]
)
def test_every_form_of_table_is_matched_by_name(form):
    assert Schema.of(form(EXAMPLE)) == SCHEMA
    shuffled = {"note": list("abcd"), **dict(reversed(EXAMPLE.items()))}
    assert_array_equal(SCHEMA.encode_many(form(shuffled)), RAW)
    with pytest.raises(ValueError, match="lacks the column 'device'"):
        SCHEMA.encode_many(form({"age": [1], "member": [True]}))


@pytest.mark.parametrize(
    "row",
    [
        {"member": np.False_, "extra": [1, 2], "device": np.str_("ios"), "age": np.float32(30)},
        pd.DataFrame(EXAMPLE).iloc[1],
        pd.DataFrame(EXAMPLE).iloc[[1]],
        list(pd.DataFrame(EXAMPLE).itertuples())[1],
        pl.DataFrame(EXAMPLE)[1],
        pl.DataFrame(EXAMPLE).row(1),
        {"age": [30], "device": ["ios"], "member": [False]},
    ],
)
def test_every_form_of_row(row):
    assert_array_equal(SCHEMA.encode_one(row, LiveArms.among(("a", "b"))), RAW[1])


def test_a_missing_column_is_named_with_its_row():
    with pytest.raises(ValueError, match="lacks the column 'member'"):
        SCHEMA.encode_one({"age": 1, "device": "web"}, LiveArms.among(("a", "b")))
    with pytest.raises(ValueError, match="row 4 lacks the column 'age'"):
        SCHEMA.encode_many([*records(EXAMPLE), {"device": "web", "member": True}])


def test_features_are_standardised_and_one_hot():
    age = (RAW[:, 0] - 35) / np.sqrt(125)
    expected = np.column_stack([age, np.eye(3)[[2, 0, 2, 1]], [1, -1, -1, 1]])
    assert SCHEMA.feature_names == ("age", "device=ios", "device=tv", "device=web", "member")
    assert_allclose(features(SCHEMA, EXAMPLE), expected)
    assert_allclose(jax.jit(SCHEMA.features)(RAW), expected, atol=1e-6)


@pytest.mark.parametrize("income", [[2e4, 9e4, 4e4], [5e4] * 3])
def test_features_do_not_depend_on_the_unit_even_in_a_constant_column(income):
    dollars, cents = Schema.of({"income": income}), Schema.of({"income": np.array(income) * 100})
    assert_allclose(features(dollars, {"income": [7e4]}), features(cents, {"income": [7e6]}))
    assert abs(features(dollars, {"income": [7e4]})) < 1


@pytest.mark.parametrize("empty", [None, np.nan, pd.NA, ""])
def test_unseen_and_empty_cells_take_no_other_effect(empty):
    rows = [{"age": empty, "device": "watch", "member": empty}, {"age": 35, "device": empty, "member": 0.5}]
    assert_array_equal(features(SCHEMA, rows), np.zeros((2, 5)))
    assert_array_equal([SCHEMA.encode_one(row) for row in rows], SCHEMA.encode_many(rows))
    assert_array_equal(SCHEMA.filled(SCHEMA.encode_one(rows[0])), [35, 3, 0.5])


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame, lambda t: pd.DataFrame(t).convert_dtypes()])
def test_empty_cells_in_the_example_get_their_own_effect(form):
    table = form({"age": [1, None, 3], "device": ["web", None, "ios"], "member": [True, None, False]})
    schema = Schema.of(table)
    lit = np.array(schema.feature_names)[features(schema, table)[1] != 0]
    assert list(lit) == ["age=(empty)", "device=(empty)", "member=(empty)"]
    assert not features(schema, [{"age": 2, "device": "new", "member": 0.5}]).any()


def test_categoricals_are_read_by_value_and_not_by_code():
    schema = Schema.of(pd.DataFrame({"store": pd.Categorical([30, 10], categories=[30, 20, 10])}))
    assert schema.columns[0].levels == (10, 20, 30)
    other = pd.DataFrame({"store": pd.Categorical([10, 30, 5], categories=[5, 30, 10], ordered=True)})
    assert_array_equal(schema.encode_many(other)[:, 0], [0, 2, 3])
    assert schema.encode_one({"store": "20"}) == schema.encode_one({"store": 20.0}) == 1
    elsewhere = pl.Series(["unrelated"], dtype=pl.Categorical)
    polars = pl.DataFrame({"day": pl.Series(["sun", "mon"], dtype=elsewhere.dtype)})
    assert Schema.of(polars).columns[0].levels == ("mon", "sun")


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"user": [f"u{n}" for n in range(MAX_LEVELS + 1)]}, "'user' has more than 256"),
        ({"age": [1, "two", 3]}, "row 1, column 'age'"),
        ({"age": [1, np.inf]}, "row 1, column 'age'"),
        (pd.DataFrame({"when": pd.to_datetime(["2024-01-01"])}), "'when'"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        ({"a": []}, "no rows"),
        (np.zeros((3, 2)), "length of a context vector"),
        (-1, "length of a context vector"),
    ],
)
def test_unusable_examples(example, message):
    with pytest.raises(ValueError, match=message):
        Schema.of(example)


@pytest.mark.parametrize("cell", ["old", np.inf])
def test_a_bad_number_is_named(cell):
    with pytest.raises(ValueError, match="row 2, column 'age'"):
        SCHEMA.encode_many(EXAMPLE | {"age": [1, 2, cell, 4]})
    with pytest.raises(ValueError, match="column 'age'"):
        SCHEMA.encode_one({"age": cell, "device": "web", "member": 1})


def test_vectors():
    schema, clean = Schema.of(2), np.array([[1.0, 2.0], [3.0, 4.0]])
    assert schema.encode_many(clean) is clean
    assert not np.shares_memory(schema.encode_one(clean[0]), clean)
    for form in (clean.tolist(), clean.astype(int), clean.astype("f4"), pd.DataFrame(clean), pl.DataFrame(clean)):
        assert_array_equal(schema.encode_many(form), clean)
    assert schema.encode_many([]).shape == (0, 2)
    assert Schema.of(1).encode_many([1, 2, 3]).shape == (3, 1)
    assert Schema.of(1).encode_one(5) == [5]
    assert Schema.of(None).encode_many([None] * 3).shape == Schema.of(None).encode_many(None, rows=3).shape == (3, 0)


@pytest.mark.parametrize(
    ("contexts", "message"),
    [
        ([[1, 2], [3, np.nan]], "row 1, column 1"),
        ([[1, 2], [None, 4]], "row 1, column 0"),
        ([[1, "x"], [3, 4]], "row 0, column 1"),
        ([[1, 2], [3]], "differ"),
        (np.zeros((2, 3)), "length 2"),
        (np.zeros((3, 2)), "3 contexts for 2 rows"),
        (None, "no contexts"),
        ({"age": [1, 2]}, "example table"),
    ],
)
def test_bad_vectors(contexts, message):
    with pytest.raises(ValueError, match=message):
        Schema.of(2).encode_many(contexts, LiveArms.among((0, 1)), rows=2)


def test_vectors_for_each_arm_follow_labels_and_skip_spare_positions():
    schema, labels = Schema.of(2), (2, None, 0)
    for context in ([[1, 2], [3, 4]], {0: [3, 4], 2: [1, 2]}, pd.DataFrame([[3, 4], [1, 2]], index=["b", "a"])):
        names = ("a", None, "b") if isinstance(context, pd.DataFrame) else labels
        assert_array_equal(schema.encode_one(context, LiveArms.among(names))[[0, 2]], [[1, 2], [3, 4]])
    for contexts in ([[[1, 2], [3, 4]]], [{0: [3, 4], 2: [1, 2]}], {0: [[3, 4]], 2: [[1, 2]]}):
        assert_array_equal(schema.encode_many(contexts, LiveArms.among(labels))[:, [0, 2]], [[[1, 2], [3, 4]]])
    with pytest.raises(ValueError, match="no context for arm 0"):
        schema.encode_one({2: [1, 2]}, LiveArms.among(labels))
    with pytest.raises(ValueError, match="each of the 2 arms"):
        schema.encode_one(np.zeros((3, 2)), LiveArms.among(labels))


def test_table_rows_for_each_arm():
    labels, rows = tuple("wxyz"), records(EXAMPLE)
    by_label = dict(reversed(list(zip(labels, rows, strict=True))))
    for context in (rows, by_label, EXAMPLE, pl.DataFrame(EXAMPLE), pd.DataFrame(EXAMPLE, index=labels)[::-1]):
        assert_array_equal(SCHEMA.encode_one(context, LiveArms.among(labels)), RAW)
        assert_array_equal(SCHEMA.encode_many([context] * 2, LiveArms.among(labels)), [RAW, RAW])
    assert_array_equal(
        SCHEMA.encode_one(EXAMPLE | {"device": "tv"}, LiveArms.among(labels))[:, :2], np.c_[RAW[:, 0], np.ones(4)]
    )


def test_round_trips():
    schema = Schema.of(EXAMPLE | {"shop": ["a", None, "b", "a"]})
    restored = Schema.from_data(json.loads(json.dumps(schema.to_data())))
    assert restored == schema and hash(restored) == hash(schema)
    assert {name: list(cells) for name, cells in SCHEMA.decode(RAW).items()} == EXAMPLE
