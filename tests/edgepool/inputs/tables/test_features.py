"""Numeric tables, as people really save them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

VALUES = [[1.5, -2.0, 1234.25], [0.125, 5.0, 6.0], [7.0, 8.5, 0.001]]
CLEAN = "key,a,b,c\n007,1.5,-2,1234.25\nx y,0.125,5,6\nz,7,8.5,1e-3\n"
GERMAN = "key;a;b;c\n007;1,5;-2;1.234,25\nx y;0,125;5;6\nz;7;8,5;1,0E-03\n"
SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": "".join(f'"{x}"\n'.replace(";", '","') for x in GERMAN.splitlines()),
    "grouped thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR alone": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "a title": "Readings, May 2024\n\n" + CLEAN,
    "a title with commas": "Readings, site B, north, 2024\n" + CLEAN,
    "a padded title": "Readings;;;\nExported;2024;;\n;;;\n" + GERMAN,
    "a declared delimiter": "sep=;\n" + GERMAN,
    "spaces": CLEAN.replace(",", ", "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "a minus sign": CLEAN.replace("-2", "\N{MINUS SIGN}2"),
    "a row of units": CLEAN.replace("\n", "\n,m/s,[kg],%\n", 1),
    "R's row names": "".join(
        f'"{n}",{line}' if n else line for n, line in enumerate(CLEAN.splitlines(True))
    ),
    "no last newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_result(read, form):
    assert read(SAVED[form], "--id-column=key") == dict(
        zip(["007", "x y", "z"], VALUES, strict=True)
    )
    chosen = read(SAVED[form], "--column=c", "--column=A", row=(2,))
    assert chosen == {number: [row[2], row[0]] for number, row in enumerate(VALUES)}
    without_keys = SAVED[form].replace("007", "w")
    assert read(without_keys) == dict(enumerate(VALUES))


@pytest.mark.parametrize("header", ["", "# a,b,c\n", "0,1,2\n"])
def test_a_header_is_told_from_a_row(read, header):
    assert read(header + "1.5,2,3\n4,5,6\n") == {0: [1.5, 2, 3], 1: [4, 5, 6]}


def test_the_index_that_pandas_saves_is_no_feature(read):
    assert read(",a,b,c\n0,1.5,2,3\n1,4,5,6\n") == {0: [1.5, 2, 3], 1: [4, 5, 6]}


def test_a_lone_column_with_decimal_commas(read):
    assert read("a\n1,5\n2\n3,25\n4,75\n5,5\n", row=(1,)) == dict(
        enumerate([[1.5], [2], [3.25], [4.75], [5.5]])
    )


@pytest.mark.parametrize(
    "bad", ["x", "", "N/A", "nan", "1_0", "1e999", "1e39", '"1,5"', "\udce9", "1,2"]
)
def test_one_bad_cell_is_one_error_row(read, lines, bad):
    rows = read(f"a,b,c\n1.5,{bad},3\n4.5,5.5,6\n7,8.5,9\n", expect=3)
    assert rows == {1: [4.5, 5.5, 6], 2: [7, 8.5, 9]}
    assert [error["id"] for error in lines("out.jsonl.errors.jsonl")] == [0]


def test_a_long_row_and_a_short_one_do_not_cancel(read):
    rows = read("a,b,c\n1,2,3\n1,2,3,4\n5,6\n7,8,9\n", expect=3)
    assert rows == {0: [1, 2, 3], 3: [7, 8, 9]}


def test_doubtful_marks_are_not_guessed(read, refusal, identity):
    Path("table.csv").write_text(content := "a;b;c\n1.234;2;3\n")
    assert "--decimal" in refusal(identity(3), "table.csv")
    assert read(content, "--decimal=,") == {0: [1234, 2, 3]}
    assert read(content, "--decimal=.") == {0: [1.234, 2, 3]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rows"),
        (b"a,b,c\n", "no rows"),
        (b"a,b\n1,2\n", "has 2 values, in 'a', 'b'"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b'a,b,c\n1,2,3\n"4,5,6\n7,8,9\n', "line 3"),
    ],
)
def test_unusable_tables_name_the_cause(refusal, identity, content, cause):
    Path("table.csv").write_bytes(content)
    assert cause in refusal(identity(3), "table.csv")


def test_a_wrong_column_is_told_the_right_ones(refusal, identity):
    Path("table.csv").write_text(CLEAN)
    assert "'key', 'a', 'b', 'c'" in refusal(identity(3), "table.csv", "--id-column=id")


def test_whole_numbers_are_exact(read):
    big = 2**53 + 1
    assert read(f"a\n{big}\n2.0\n2.5\n", row=(1,), dtype="int64", expect=3) == {0: [big], 1: [2]}
    assert read("a\n255\n256\n", row=(1,), dtype="uint8", expect=3) == {0: [255]}


def test_parquet_with_lists_and_nulls(read):
    columns = {"key": [5, 6, 7, 8], "a": [1, None, 3, 4], "b": [[1.5, 2], [3, 4], [5, 6], [7]]}
    pq.write_table(pa.table(columns), "table.parquet")
    rows = read(None, "--id-column=key", name="table.parquet", expect=3)
    assert rows == {5: [1, 1.5, 2], 7: [3, 5, 6]}


def test_json_lines(read):
    content = (
        '{"x": [1, 2, 3], "k": "a"}\n\n{"k": "b", "x": [4, "?", 6]}\n{"x"\n{"x": [7, 8, 9], "k": 1}'
    )
    rows = read(content, "--id-column=k", name="table.jsonl", expect=3)
    assert rows == {"a": [1, 2, 3], 1: [7, 8, 9]}


def test_the_order_of_json_keys_is_not_trusted(read, refusal, identity):
    content = '{"b": 2, "a": 1}\n{"a": 3, "b": 4}\n'
    assert read(content, "--column=a,b", name="table.jsonl", row=(2,)) == {0: [1, 2], 1: [3, 4]}
    assert "--column" in refusal(identity(2), "table.jsonl")


def test_columns_feed_the_inputs_of_their_names(run, model, lines):
    path = model({"a": ("float32", ["n", 1]), "b": ("float32", ["n"])}, [("Sub", ["a", "b"], "y")])
    Path("table.csv").write_text("b,other,a\n1,0,10\n2,0,20\n")
    run(path, "table.csv", "-o", "out.jsonl")
    assert [line["outputs"]["y"] for line in lines("out.jsonl")] == [[9], [18]]


@pytest.mark.parametrize("name", ["long.csv", "long.parquet"])
def test_long_tables_keep_rows_and_ids_together(run, identity, name):
    values = np.arange(40_000, dtype=np.float32).reshape(-1, 2) / 4
    columns = {"key": [f"r{i}" for i in range(len(values))], "a": values[:, 0], "b": values[:, 1]}
    pq.write_table(pa.table(columns), "long.parquet")
    Path("long.csv").write_text("key,a,b\n" + "".join(map("{},{},{}\n".format, *columns.values())))
    run(identity(2), name, name, "--id-column=key", "--limit=30000", "-o", "out.npz")
    out = np.load("out.npz")
    np.testing.assert_array_equal(out["y"], np.tile(values, (2, 1))[:30_000])
    assert out["_ids"].tolist() == (columns["key"] * 2)[:30_000]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("0,1,2,label", "{},cat"),
        ("id,0,1,2", "k,{}"),
        ('"","1","2","3"', '"1",{}'),
        ("country,2022,2023,2024", "fr,{}"),
        ("Run,7,2024\na,b,c", "{}"),
    ],
)
def test_a_header_or_title_with_numbers_is_no_row(read, header, row):
    assert read(f"{header}\n{row.format('1.5,2,3')}\n") == {0: [1.5, 2, 3]}


def test_whole_numbers_under_numbered_columns(read):
    assert read("0,1,2\n" + "10,20,30\n" * 20) == {row: [10, 20, 30] for row in range(20)}
    assert len(read("0,1,2\n" + "2,0,30\n" * 20, "--no-header")) == 21


def test_a_first_row_of_bad_cells_is_no_header(read):
    assert read("a,b,c\n5%,$2,(3)\n4,5,6\n", expect=3) == {1: [4, 5, 6]}


def test_a_missing_value_in_a_lone_column_keeps_its_place(read):
    assert read('a\n1\n""\n3\n', row=(1,), expect=3) == {0: [1], 2: [3]}


def test_parquet_with_times_in_nanoseconds(read):
    columns = {"time": pa.array([1], pa.timestamp("ns")), "x": [[1, 2, 3]]}
    pq.write_table(pa.table(columns), "table.parquet")
    rows = read(None, "--id-column=time", name="table.parquet")
    assert rows == {"1970-01-01 00:00:00.000000001": [1, 2, 3]}


@pytest.mark.parametrize("header", ["", "# a b c\n", "a b c\n"])
def test_spaces_between_numbers_do_not_group_thousands(read, header):
    rows = read(header + "100 200 300\n  4   5 6.5\n", row=("k",))
    assert rows == {0: [100, 200, 300], 1: [4, 5, 6.5]}


def test_quotation_marks_in_a_tsv_swallow_no_rows(read):
    keys = ['"open', "plain", 'is 5"', '"So" he said', '"last']
    content = 'a\tkey\n0\t"two\nlines"\n' + "".join(f"1\t{key}\n" for key in keys)
    assert list(read(content, "--id-column=key", name="t.tsv", row=(1,))) == ["two\nlines", *keys]


def test_a_json_key_may_first_come_late(read):
    content = '{"a": 1}\n' * 5000 + '{"a": 2, "b": [3, 4]}\n'
    assert read(content, "--column=a,b", name="t.jsonl", expect=3) == {5000: [2, 3, 4]}


@pytest.mark.parametrize("dims", [[6], [2, 3]])
def test_a_row_fills_an_input_with_no_batch_axis(run, model, lines, dims):
    path = model({"x": ("float32", dims)}, [("Neg", ["x"], "y")])
    values = np.arange(12).reshape(2, 6) / 2
    np.savetxt("table.txt", values)
    run(path, "table.txt", "-o", "out.jsonl")
    assert [line["outputs"]["y"] for line in lines("out.jsonl")] == (
        -values.reshape(2, *dims)
    ).tolist()


def test_quoted_lines_may_cross_the_end_of_a_block(read):
    keys = [f'{n} "a", b\n' * 300 for n in range(200)]
    content = "".join('"{}",{}\n'.format(key.replace('"', '""'), 1.5) for key in keys)
    assert list(read("key,a\n" + content, "--id-column=key", row=(1,))) == keys


def test_a_stray_quotation_mark_is_text(read):
    assert read('k,a\n"So" he said,1\n5",2\n', "--id-column=k", row=(1,)) == {
        '"So" he said': [1],
        '5"': [2],
    }
