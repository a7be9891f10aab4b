import gzip
import sys

import numpy as np
import pandas as pd
import pytest

from bayesbandits.logs import csv_files, typed_parts
from bayesbandits.logs.reader import read_log
from bayesbandits.logs.spelling import Spelling

CLEAN = "arm,age,device,click\na,25.13,phone,1\nb,1234.5,café,0\nb,-4,phone,1\na,,,0\n"
EXPECTED = pd.DataFrame(
    {
        "arm": list("abba"),
        "click": [1.0, 0, 1, 0],
        "age": [25.13, 1234.5, -4, np.nan],
        "device": ["phone", "café", "phone", ""],
    }
)
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(text, arm="arm", outcome="click", name="log [1].csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_log(tmp_path / name, arm, outcome, **options)

    return read


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "empty rows": CLEAN.replace("\nb", "\n\n  \n,,,\n,\nb") + "\n\n",
    "truth values": CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",FALSE\n"),
    "names in another case": CLEAN.replace("arm", "ARM ").replace("click", "Click"),
    "bare title": 'Clicks, by arm; 5" screens\n\n' + CLEAN,
    "padded title": "Clicks;;;\n;;;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"$1,234.50"'),
    "accountants' minus": CLEAN.replace("-4", "(4)"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("variant", SAME)
def test_a_log_as_people_save_it_reads_like_the_clean_one(read, variant):
    pd.testing.assert_frame_equal(read(SAME[variant]).table(), EXPECTED)


def test_encodings_compression_parquet_and_frames(read, tmp_path):
    typed = EXPECTED.astype({"click": bool, "device": "category"})
    typed.to_parquet(tmp_path / "it's [1].parquet")
    for log in (
        read(CLEAN.encode("cp1252"), name="a.csv", encoding="cp1252"),
        read(CLEAN.encode("utf-16"), name="b.csv", encoding="utf-16"),
        read(gzip.compress(CLEAN.encode()), name="c.csv.gz"),
        read(CLEAN.replace("a,,,", "a,NA,NA,"), name="d.csv", missing=["NA"]),
        read_log(tmp_path / "it's [1].parquet", "arm", "click"),
        read_log(typed, "arm", "click"),
    ):
        pd.testing.assert_frame_equal(log.table(), EXPECTED)


@pytest.mark.parametrize(
    ("typed", "labels"),
    [
        (["f", "t"], ["f", "t"]),
        (["007", "7"], ["007", "7"]),
        (["007", "=SUM(A1)", "NA", "null"], ["007", "=SUM(A1)", "NA", "null"]),
        (["FALSE", "TRUE"], ["FALSE", "TRUE"]),
        (["12345678901234567890", "12345678901234567891"], ["12345678901234567890", "12345678901234567891"]),
        (["100", "9.90", "20"], [9.9, 20, 100]),
        (["9,99", "1\xa0250,00"], [9.99, 1250]),
        (["1.25E+01", "１５"], [12.5, 15]),
    ],
)
def test_labels_stay_as_typed(read, typed, labels):
    log = read("arm;click\n" + "".join(f"{label};1\n" for label in typed))
    assert log.arms == labels
    assert sorted(log.table()["arm"]) == labels


def test_labels_that_are_one_number_are_not_merged_silently(read):
    text = "arm,click\n1.1,0\n1.10,1\n"
    with pytest.raises(ValueError, match="same number"):
        _ = read(text).arms
    assert read(text, categorical=["arm"]).table()["arm"].tolist() == ["1.1", "1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SEMICOLONS.replace("25.13", "25,13"), r"line 2 \(data row 1\), column 'age': '25,13'.*`decimal="),
        ("arm;age;click\na;1,234;1\n", "line 2.*'1,234'.*`decimal="),
        ("arm;age;click\na;950;1\na;1.200;1\n", "line 3.*'1.200'.*`decimal="),
        (CLEAN.replace("-4", "unknown"), "line 4.*column 'age': 'unknown' is not a number"),
        (CLEAN.replace("-4", "NaN"), "line 4.*column 'age'.*`missing="),
        (CLEAN.replace("-4", "1e999"), "line 4.*too large"),
        ("arm,age,click\n" + "a,NA,1\n" * 9 + "a,3,1\na,4,1\n", "line 2.*'NA'.*`missing="),
        (
            "Title\n\n" + CLEAN.replace("\nb,-4,phone", '\n\nb,1,"two\nlines",0\nb,-4'),
            "line 9: .* 4 cells and this row 3",
        ),
        (CLEAN.replace("25.13", "25,13"), "line 2: .* 4 cells and this row 5"),
        (CLEAN.replace("café", '"café'), "line 3.*quotation marks"),
        (CLEAN.replace("phone,1", "phone,"), "line 2.*column 'click': the cell is empty"),
        (CLEAN.replace("\nb,-4", "\n,-4"), "line 4.*column 'arm': the cell is empty"),
        (CLEAN + "Total,1255.63,,2\n", "line 6.*totals"),
        (CLEAN.encode("cp1252"), "`encoding="),
        (CLEAN.encode("utf-16"), "`encoding="),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "`encoding="),
        (CLEAN.replace("click", "clicks"), "no column 'click'.*did you mean 'clicks'"),
        (CLEAN.replace("device", "age"), "2 columns named 'age'"),
        ("arm,click\n" + "10,1\n20,0\n" * 9 + "n/a,1\n", "line 20.*column 'arm': 'n/a' is not a number"),
        ("arm,click\n", "no rows"),
        ("", "empty"),
        (b"PAR1 cut short", "cannot be read as Parquet"),
    ],
)
def test_a_fault_is_named_with_its_place(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text).table()


def test_the_decimal_option_settles_doubt(read):
    text = "arm;age;click\na;1,234;1\n"
    assert [read(text, decimal=mark).table()["age"][0] for mark in ",."] == [1.234, 1234]


def test_any_number_survives_any_spelling():
    rng = np.random.default_rng(0)
    numbers = np.round(rng.normal(size=200) * 10.0 ** rng.integers(-1, 9, 200), 2)
    for form, thousands, mark in [("{:,.2f}", t, m) for t, m in (",.", ".,", "\xa0,", "'.")] + [("{:.12E}", "", ",")]:
        texts = np.array([form.format(n).translate({44: thousands, 46: mark}) for n in numbers], object)
        np.testing.assert_array_equal(Spelling().fitted([texts], ";").numbers(texts, "x"), numbers)


def test_the_default_context_leaves_out_ids_times_and_propensities(read):
    count = np.arange(30)
    frame = pd.DataFrame(
        {"n": count, "userId": count % 7, "when": "2024-01-02 10:00", "created_at": 1.7e9, "propensity_score": 0.5}
        | {"token": [f"x{n}" for n in count], "blank": "", "arm": "a", "click": 1, "time_on_site": count**2}
        | {"paid": count % 2, "store_id": count % 3, "age group": ["18_24", "25_34"] * 15}
    )
    log = read(frame.to_csv(), categorical=["STORE_ID"])
    assert {column.name: column.levels for column in log.context.columns} == {
        "time_on_site": None,
        "paid": None,
        "store_id": ("0", "1", "2"),
        "age group": ("18_24", "25_34"),
    }
    assert list(log.left_out) == ["n", "userId", "when", "created_at", "propensity_score", "token", "blank"]


def test_two_spellings_of_a_word_are_pointed_out(read):
    with pytest.warns(UserWarning, match="'Phone' and 'phone'"):
        read(CLEAN.replace("phone", "Phone", 1)).table()


def test_chunks_and_parts_add_up_to_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "CELLS", 400)
    monkeypatch.setattr(typed_parts, "_PART_ROWS", 170)
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"arm": np.sort(rng.integers(5, size=3300)), "y": 1.0, 'x"; --': rng.normal(1e6, 1, 3300)})
    for at in range(11):
        rows = frame[300 * at : 300 * (at + 1)]
        rows.to_csv(tmp_path / f"part.{at}.csv", index=False) if at % 2 else rows.to_parquet(tmp_path / f"part.{at}.pq")
    log = read_log(tmp_path, "arm", "y")
    pd.testing.assert_frame_equal(log.table(), frame)
    column = log.context.columns[0]
    assert (log.count, column.mean, column.sd) == pytest.approx(
        (3300, frame.iloc[:, 2].mean(), frame.iloc[:, 2].std(ddof=0))
    )


def test_folder_names_of_a_partitioned_log_are_text_columns(tmp_path):
    pd.DataFrame({"arm": ["007", "t"], "y": [1, 0]}).to_parquet(tmp_path, partition_cols=["arm"])
    assert read_log(tmp_path, "arm", "y").arms == ["007", "t"]


def test_parquet_names_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(ImportError, match=r"bayesbandits\[logs\]"):
        read(b"PAR1")
    assert read(CLEAN).count == 4
