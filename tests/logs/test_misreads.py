"""Logs that could be read wrongly without a word: each gives its right value, or an error that names the cause."""

import subprocess
import sys
from compression import zstd
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayesbandits as bb
from bayesbandits.logs import csv_files


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads lines of cells, in chunks so small that no one of them shows the whole column."""
    monkeypatch.setattr(csv_files, "CELLS", 90)

    def read(rows, separator=",", **options):
        (tmp_path / "log.csv").write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
        return bb.read_log(tmp_path / "log.csv", "arm", "y", **options)

    return read


def levels(log):
    return {column.name: column.levels for column in log.context.columns}


SMALL, LARGE = [("a", 800 + n) for n in range(50)], [("b", f"1.{200 + n}") for n in range(50)]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("rows", [SMALL + LARGE, LARGE + SMALL, SMALL * 50 + LARGE], ids=["after", "before", "late"])
def test_points_that_may_part_thousands_need_the_decimal_mark(read, separator, rows):
    with pytest.raises(ValueError, match=r"column 'y': '1\.200'.*`decimal="):
        read([("arm", "y"), *rows], separator).table()
    means = read([("arm", "y"), *rows], separator, decimal=",").table().groupby("arm")["y"].mean()
    assert means.tolist() == [824.5, 1224.5]


@pytest.mark.parametrize(("last", "first"), [("0,5", 1200), ("0.5", 1.2), ("1.000.000", 1200)])
def test_a_columns_last_cell_settles_its_first(read, last, first):
    assert read([("arm", "y"), *LARGE, *SMALL, ("a", last)], "\t").table()["y"][0] == first


def test_other_columns_and_files_do_not_hide_the_doubt(read, tmp_path):
    with pytest.raises(ValueError, match="`decimal="):
        read([("arm", "y", "share"), *[(*row, 0.25) for row in SMALL + LARGE]], "\t").table()
    (folder := tmp_path / "days").mkdir()
    for name, rows in (("1.tsv", LARGE), ("2.tsv", SMALL)):
        pd.DataFrame(rows, columns=["arm", "y"]).to_csv(folder / name, sep="\t", index=False)
    for source in (folder, pd.DataFrame(LARGE + SMALL, columns=["arm", "y"], dtype=str)):
        with pytest.raises(ValueError, match="`decimal="):
            bb.read_log(source, "arm", "y").table()


def test_prices_as_they_are_written_in_germany(read):
    assert read([("arm", "y"), ("a", "800,-"), ("b", "1.200,–")], ";").table()["y"].tolist() == [800, 1200]
    for rows in ([("a", "1.299", "x"), ("b", "2.350", "x")], [("a", "800", "2.1"), ("b", "1.234", "2.2")]):
        with pytest.raises(ValueError, match="`decimal="):
            read([("arm", "y", "version"), *rows], ";").table()


def test_plain_decimals_need_no_option(read):
    assert read([("arm", "y"), ("a", 1), ("a", 2.125)]).table()["y"].tolist() == [1, 2.125]
    assert read([("arm", "y"), ("a", "1.000"), ("a", "2.125")], "\t").table()["y"].tolist() == [1, 2.125]
    typed = pd.DataFrame({"arm": "a", "y": [Decimal("1.200"), Decimal(0)]})
    assert bb.read_log(typed, "arm", "y").table()["y"].tolist() == [1.2, 0]


@pytest.mark.parametrize("separator", ",\t")
def test_a_stray_quotation_mark_merges_no_rows(read, separator):
    rows = [("arm", "query", "y"), ("a", "tv", 0), ("a", '"big tv', 1), *[("b", "tv", 0)] * 50, ("a", 'tv 55"', 1)]
    with pytest.raises(ValueError, match="line 3: a quotation mark there joins lines 3 to 54"):
        read(rows, separator).table()
    address = f'"Main Street\n12{separator} second floor{separator} left"'
    assert read([("arm", "y", "address"), ("a", 1, address), ("b", 0, "here")], separator).count == 2
    assert read([("arm", "address", "y"), ("a", '"Main St, 12\nLeeds, UK"', 1)], separator).count == 1


def test_a_second_header_hides_no_rows_above_it(read):
    with pytest.raises(ValueError, match="line 4"):
        read([("arm", "y"), ("a", 1), ("b", 0), ("arm", "y", "age"), ("a", 1, 30)]).table()


PLAYS = [("a", 3), ("b", 5)] * 20


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ([*PLAYS, ("Total", 160), ("Average", 4)], 42),
        ([*PLAYS, ("Average", 4)], 42),
        ([*PLAYS, ("Summe", 160)], 42),
        ([*PLAYS, ("Overall average", 4)], 42),
        ([*PLAYS, ("Total", 160), *PLAYS, ("Total", 160), ("a", 1)], 42),
        ([("Total", 160), *PLAYS, ("Total", 160)], 2),
        ([*PLAYS, ("Yhteensä", 160)], 42),
        ([*PLAYS[::2], ("a Total", 60), *PLAYS[1::2], ("b Total", 100)], 22),
    ],
)
def test_a_row_of_totals_is_no_arm(read, rows, line):
    with pytest.raises(ValueError, match=f"line {line}.*holds totals"):
        _ = read([("arm", "y"), *rows]).arms
    with pytest.raises(ValueError, match=f"row {line - 1}.*holds totals"):
        _ = bb.read_log(pd.DataFrame(rows, columns=["arm", "y"]), "arm", "y").arms


def test_arms_that_only_sound_like_totals_stay(read):
    rows = [("arm", "y"), *PLAYS, ("Colgate Total", 4), ("Average", 4), ("Average", 2), ("new", 7)]
    assert read(rows).arms == ["Average", "Colgate Total", "a", "b", "new"]
    assert read([("arm", "y"), *[*PLAYS[:2], ("Total", 9)] * 9, ("Pro Max", 2)]).arms == ["Pro Max", "Total", "a", "b"]
    assert read([("arm", "y", "area"), ("a", 1, "Mission"), ("a", 1, "SoMa")]).count == 2
    agent = bb.Agent(bb.models.linear(["a", "b", "Total"], pooled=False))
    assert bb.learn_from_log(agent, read([("arm", "y"), *PLAYS, ("Total", 4)])) == 41


def test_parquet_gives_the_files_own_column(tmp_path):
    (folder := tmp_path / "y=2026" / "city=New%20York").mkdir(parents=True)
    nested = [{"inner": [1]}] * 2
    pd.DataFrame({"extra": nested, "arm": ["a", "b"], "Y": [7, 8], "y": [0, 1]}).to_parquet(folder / "log.parquet")
    for outcome, expected in (("y", [0, 1]), ("Y", [7, 8])):
        table = bb.read_log(tmp_path, "arm", outcome, ["city"]).table()
        assert (table[outcome].tolist(), table["city"][0]) == (expected, "New York")


def test_no_file_of_a_folder_is_skipped_or_read_twice_in_silence(tmp_path):
    (tmp_path / "1.csv").write_text("arm,y\na,1\n")
    (tmp_path / "2.csv.zst").write_bytes(zstd.compress(b"arm,y\nb,0\n"))
    assert bb.read_log(tmp_path, "arm", "y").arms == ["a", "b"]
    with pytest.raises(ValueError, match=r"1\.csv is in the log twice"):
        bb.read_log([tmp_path, tmp_path / "1.csv"], "arm", "y")
    (tmp_path / "3.txt").write_text("arm,y\nc,1\n")
    with pytest.warns(UserWarning, match=r"'3\.txt'.*left out"):
        bb.read_log(tmp_path, "arm", "y")
    (tmp_path / "4.csv.zip").touch()
    with pytest.raises(ValueError, match=r"4\.csv\.zip is of a kind that cannot be read"):
        bb.read_log(tmp_path, "arm", "y")


def test_long_numbers_named_like_ids_are_left_out(read):
    rng = np.random.default_rng(0)
    names = ["userid", "sessionid", "shopid", "customer", "Kundennummer", "amountpaid", "avg_order", "maxbid"]
    log = read([("arm", "y", *names), *[("a", 1, *rng.integers(10**6, 10**7, len(names))) for _ in range(100)]])
    assert log.left_out == dict.fromkeys(names[:5], "an id")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_numbers_that_a_frame_declares_to_be_names_are_categories(library):
    large = [2**53, 2**53 + 1, None]
    columns = {"arm": ["a", "b", "a"], "y": [1, 0, 1], "zip": ["02134", "10001", "94110"], "floor": ["1", "2", "1"]}
    if library == "pandas":
        frame = pd.DataFrame(columns | {"store": pd.Categorical([3, 17, 42]), "big": pd.array(large, "Int64")})
    else:
        frame = pl.DataFrame(columns | {"store": pl.Series(["3", "17", "42"], dtype=pl.Categorical), "big": large})
    log = bb.read_log(frame, "arm", "y")
    assert levels(log) == {
        "zip": ("02134", "10001", "94110"),
        "floor": ("1", "2"),
        "store": (3, 17, 42),
        "big": (str(2**53), str(2**53 + 1), None),
    }
    assert log.context.encode_many(frame).tolist() == log.context.encode_many(log.table()).tolist()
    assert log.context.encode_many(frame).T.tolist() == [[0, 1, 2], [0, 1, 0], [0, 1, 2], [0, 1, 2]]


def test_parquet_keeps_the_categories_of_pandas_and_lists_are_no_obstacle(tmp_path):
    frame = pd.DataFrame({"arm": ["a", "b"], "y": [1, 0], "store": pd.Categorical([17, 3]), "tags": [["x"], ["y"]]})
    frame.to_parquet(tmp_path / "log.parquet")
    for source in (frame, tmp_path / "log.parquet"):
        assert levels(bb.read_log(source, "arm", "y"))["store"] == (3, 17)
    assert bb.read_log(pl.DataFrame({"arm": ["a"], "y": [1], "vector": np.ones((1, 3))}), "arm", "y", []).count == 1


def test_postcodes_in_a_file_are_names_and_hours_are_numbers(read):
    log = read([("arm", "y", "zip", "hour"), ("a", 1, "02134", "08"), ("a", 0, "10001", "17")])
    assert levels(log) == {"zip": ("02134", "10001"), "hour": None}


def test_float32_prices_in_parquet_are_the_prices(tmp_path):
    pd.DataFrame({"arm": np.float32([9.99, 19.99]), "y": [1, 0]}).to_parquet(tmp_path / "log.parquet")
    assert bb.read_log(tmp_path / "log.parquet", "arm", "y").table()["arm"].tolist() == [9.99, 19.99]


def test_a_polars_frame_needs_no_pyarrow():
    script = """
import sys; sys.modules["pyarrow"] = None
import datetime, polars as pl, bayesbandits as bb
frame = pl.DataFrame({"arm": ["a", "b"], "y": [True, False], "age": [3, None], "day": [datetime.date.today()] * 2})
log = bb.read_log(frame.with_columns(kind=pl.col("arm").cast(pl.Categorical)), "arm", "y")
assert log.table().fillna(0).values.tolist() == [["a", 1, 3, "a"], ["b", 0, 0, "b"]], log.table()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
