"""No first row vanishes, and no header, row of units or row of totals runs as data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = [[1.5, 2.25, 0.5], [0.25, 1.5, 2.5], [2.5, 0.75, 1.25], [1.25, 2.5, 0.75], [0.5, 1.25, 2.25]]
BODY = "".join(",".join(map(str, row)) + "\n" for row in ROWS)


@pytest.mark.parametrize("first", ["400,450,500", "400.5,450.5,500.5", "1,2,3", "9,3,7"])
def test_a_first_row_in_doubt_needs_the_option(read, refusal, identity, first):
    Path("table.csv").write_text(f"{first}\n{BODY}")
    assert "--header or --no-header" in refusal(identity(3), "table.csv")
    assert read(None, "--header") == dict(enumerate(ROWS))
    assert read(None, "--no-header") == dict(enumerate([list(map(float, first.split(","))), *ROWS]))


@pytest.mark.parametrize("first", ["a,2,b", "1.5,oops,2"])
def test_a_first_row_of_words_and_numbers_is_in_doubt(refusal, identity, first):
    Path("table.csv").write_text(f"{first}\n{BODY}")
    assert "--header" in refusal(identity(3), "table.csv")


@pytest.mark.parametrize("first", ["1.5,,", ",,1.5", "NA,NA,NA", "nan,nan,1", "1.5", "?,,"])
def test_a_first_row_with_gaps_keeps_its_place(read, first):
    assert read(f"{first}\n{BODY}", expect=3) == dict(enumerate(ROWS, 1))


def test_a_first_row_of_gaps_is_no_row_of_units(read):
    assert read(f"a,b,c\nN/A,N/A,N/A\n{BODY}", expect=3) == dict(enumerate(ROWS, 1))


def test_a_table_as_r_writes_it_by_default(read):
    content = '"a" "b"\n"1" 1.5 2\n"2" 3 4.5\n'
    assert read(content, name="t.txt", row=("n",)) == {0: [1.5, 2], 1: [3, 4.5]}


def test_points_that_may_group_thousands_between_tabs(refusal, identity):
    Path("t.tsv").write_text("a\tb\n1.234\t2,5\n5.678\t3\n")
    assert "--decimal" in refusal(identity(2), "t.tsv")


def test_rows_that_count_up_are_no_header(read):
    assert read("0,1,2\n3,4,5\n6,7,8\n") == {0: [0, 1, 2], 1: [3, 4, 5], 2: [6, 7, 8]}


def test_columns_named_by_number_do_not_make_a_row_the_header(read):
    assert read("5,6,7\n1,2,3\n", "--column=2,1", row=(2,)) == {0: [6, 5], 1: [2, 1]}


@pytest.mark.parametrize("units", ["kg,m,s", "1,%,1", "[a],(b),", "°C,km/h,mm"])
def test_a_row_of_units_is_passed_over(read, units):
    assert read(f"a,b,c\n{units}\n{BODY}", "--column=a,b,c") == dict(enumerate(ROWS))


def test_a_second_row_of_words_is_in_doubt(read, refusal, identity):
    Path("table.csv").write_text(f"a,b,c\nstone,furlong,fortnight\n{BODY}")
    assert "both look like a header" in refusal(identity(3), "table.csv")
    assert read(None, "--header", expect=3) == dict(enumerate(ROWS, 1))


@pytest.mark.parametrize(
    "end", ["Total,6,8.25,7.25\n", ",6,8.25,7.25\n", "Mean,1.2,1.65,1.45\n\n", "All,6,8.25,7.25"]
)
def test_a_row_of_totals_is_an_error_row(read, lines, end):
    keyed = "".join(f"k{n},{line}" for n, line in enumerate(BODY.splitlines(True)))
    assert read(f"name,a,b,c\n{keyed}{end}", expect=3) == dict(enumerate(ROWS))
    assert "totals" in lines("out.jsonl.errors.jsonl")[0]["error"]


def test_a_category_called_total_is_data(read):
    assert len(read("sex,a\nmale,1.5\ntotal,4\nmale,2.5\ntotal,7\n", row=(1,))) == 4


def test_a_header_that_comes_again_does_not_run(read):
    assert list(read(f"0,1,2\n{BODY}" * 2, expect=3).values()) == ROWS * 2


def test_a_short_header_is_not_guessed_at(refusal, identity):
    Path("table.csv").write_text(f"a,b\n{BODY}")
    assert "has 2 names" in refusal(identity(2), "table.csv")


@pytest.mark.parametrize("first", ["0.000,1.000,2.000", "1.0,2.0,3.0", "300.5,100.25,500.5"])
def test_a_first_row_of_measurements_is_no_header(read, first):
    assert list(read(f"{first}\n{BODY}").values()) == [list(map(float, first.split(","))), *ROWS]


def test_a_long_table_that_counts_keeps_its_first_row(read):
    rows = [[n, n + 1, n + 2] for n in range(0, 90, 3)]
    assert list(read("".join("{},{},{}\n".format(*row) for row in rows)).values()) == rows


@pytest.mark.parametrize(
    "end", [",18,24.7,21.8\n", "Total,18,24.75,21.75\nAvg,1.2,1.65,1.45\n", "Total (15),1,2,3\n"]
)
def test_totals_may_be_rounded_or_several(read, end):
    keyed = "".join(f"k,{line}" for line in BODY.splitlines(True) * 3)
    assert list(read(f"name,a,b,c\n{keyed}{end}", expect=3).values()) == ROWS * 3


def test_pandas_names_stay_a_header_above_rows_that_count(read):
    rows = [[n, n + 1, n + 2] for n in range(100, 190, 3)]
    text = "".join("{},{},{}\n".format(*row) for row in [range(3), *rows])
    assert list(read(text).values()) == rows


KEYED = "".join(f"k,{line}" for line in BODY.splitlines(True))
SUMS = "6,8.25,7.25\n"


@pytest.mark.parametrize(
    "table",
    [
        f"Total,12,16.5,14.5\n{KEYED}{KEYED}",
        f"{KEYED}{KEYED}All,12,16.5,14.5\n\nSource: the census\n",
        f"{KEYED}Subtotal,1,2,3\n{KEYED}Subtotal,4,5,6\n",
        f"{KEYED}East,{SUMS}{KEYED}West,{SUMS}Both,12,16.5,14.5\n",
        f"{KEYED}East Total,6,1.65,99\n{KEYED}West Total,6,1.65,99\n",
    ],
)
def test_totals_may_stand_anywhere(read, table):
    assert list(read(f"name,a,b,c\n{table}", expect=3).values()) == ROWS * 2


@pytest.mark.parametrize("count", [5, 50_000])
def test_totals_in_parquet(read, refusal, identity, count):
    rows = np.random.default_rng(0).normal(size=(count, 3))
    for name, parts in {"last": [rows, rows.sum(0)], "first": [rows.sum(0), rows]}.items():
        pq.write_table(pa.table(list(np.vstack(parts).T), list("abc")), f"{name}.parquet")
    assert list(read(None, name="last.parquet", expect=3)) == list(range(count))
    assert "--no-totals" in refusal(identity(3), "first.parquet")


def test_a_row_that_only_looks_like_totals_runs(read):
    assert len(read(f"word,a,b,c\n{KEYED}mean,0.5,2,1\n")) == 6
    assert len(read(f"word,a,b,c\n{KEYED}Total,{SUMS}", "--no-totals")) == 6


def test_small_numbers_that_add_up_by_chance_run(read):
    assert len(read("a\n" + "1\n-1\n2\n" * 3 + "6\n1\n", row=(1,))) == 11


def test_every_group_of_fractions_has_its_subtotal_known(read):
    groups = np.random.default_rng(0).random((100, 3, 3))
    np.savetxt(
        "table.csv", np.hstack([groups, groups.sum(1)[:, None]]).reshape(-1, 3), delimiter=","
    )
    assert list(read(None, expect=3)) == [row for row in range(400) if row % 4 < 3]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "indexed.parquet"])
@pytest.mark.parametrize(
    ("label", "row", "repeats", "runs"),
    [
        ("Mean", [1.2, 1.65, 1.45], 1, False),
        ("Mean", [1.2, 1.65, 1.45], 2500, False),
        ("Total", [1.0, 2.0, 3.0], 1, False),
        ("mean", [0.5, 2.0, 1.0], 1, True),
    ],
)
def test_labels_of_totals_count_in_every_format(read, name, label, row, repeats, runs):
    frame = pd.DataFrame([*ROWS * repeats, row], columns=list("abc"))
    frame.insert(0, "word", ["k"] * (len(frame) - 1) + [label])
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet")
    frame.set_index("word").to_parquet("indexed.parquet")
    found = read(None, "--column", "a,b,c", name=name, expect=0 if runs else 3)
    assert list(found) == list(range(len(frame) - (not runs)))
