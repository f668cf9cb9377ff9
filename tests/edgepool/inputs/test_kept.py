"""`--keep` and `--drop`."""

import csv
import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import edgepool

TABLE = """key,a,b,zip,count,price,note,ok
k0,1,2,007,3,-1.50,=1+1,true
k1,oops,2,010,4,2,lost,false
k2,3,4,123,,2.25,"x, y",false
"""
KEPT = {
    "zip": ["007", "123"],
    "count": [3, None],
    "price": [-1.5, 2.25],
    "note": ["=1+1", "x, y"],
    "ok": [True, False],
}
OPTIONS = "--id-column", "key", "--keep", ",".join(KEPT)


@pytest.fixture
def job(identity):
    Path("in.csv").write_text(TABLE)
    return identity(2), "in.csv"


def columns(rows):
    return {name: [row[name] for row in rows] for name in KEPT}


def test_each_format_has_the_names_and_types(run, lines, job):
    for suffix in ("jsonl", "parquet", "csv", "npz"):
        run(*job, *OPTIONS, "-o", f"out.{suffix}", expect=3)
    assert json.dumps(columns(lines("out.jsonl"))) == json.dumps(KEPT)
    assert list(lines("out.jsonl")[1]) == ["id", *KEPT, "outputs"]
    assert json.dumps(columns(pq.read_table("out.parquet").to_pylist())) == json.dumps(KEPT)
    with open("out.csv", newline="") as file:
        _, first, second = csv.reader(file)
    assert first == ["k0", "007", "3", "-1.50", "'=1+1", "true", "1.0", "2.0"]
    assert second[:5] == ["k2", "123", "", "2.25", "x, y"]
    arrays = np.load("out.npz")
    for name, values in (KEPT | {"count": [3, np.nan]}).items():
        np.testing.assert_array_equal(arrays[name], np.array(values), strict=True)


def test_parquet_keeps_its_types(run, lines, identity):
    kept = {
        "small": pa.array([1, None], pa.int8()),
        "real": pa.array([5.1, 2], pa.float32()),
        "day": [datetime.date(2024, 2, 29), None],
        "moment": pa.array([1, 2], pa.timestamp("ns")),
        "money": [decimal.Decimal("1.10"), decimal.Decimal("-2.00")],
        "tags": [["a"], []],
        "nothing": [None, None],
    }
    pq.write_table(pa.table({"x": [1.0, 2.0], **kept}), "in.parquet")
    for suffix in ("jsonl", "parquet", "csv", "npz"):
        run(identity(1), "in.parquet", "--column", "x", "--keep", "all", "-o", f"out.{suffix}")
    assert pq.read_table("out.parquet").select(list(kept)) == pa.table(kept)
    wanted = [1, 5.1, "2024-02-29", "1970-01-01 00:00:00.000000001", "1.10", ["a"], None]
    assert [lines("out.jsonl")[0][name] for name in kept] == wanted
    assert np.load("out.npz")["day"][0] == np.datetime64("2024-02-29")


def test_a_type_holds_for_every_chunk_and_file(run, lines, identity):
    Path("a.csv").write_text("x,code,n\n" + "".join(f"0.5,{i},{i}\n" for i in range(30_000)))
    Path("b.csv").write_text("n,x,code\n0.5,0.5,A1\n\n7,0.5,A2\n")
    options = "--column", "x", "--keep", "code", "--keep", "n", "--limit", 30_001
    run(identity(1), "a.csv", "b.csv", *options, "-o", "out.jsonl")
    found = [(line["code"], line["n"]) for line in lines("out.jsonl")]
    assert found == [*((str(i), i) for i in range(30_000)), ("A1", 0.5)]


def test_json_lines_of_mixed_types(run, lines, identity):
    rows = [{"x": 1, "v": 1, "w": [1]}, {"x": 2, "v": "two"}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run(identity(1), "in.jsonl", "--drop", "v,w", "--keep", "all", "-o", "out.jsonl")
    assert [(line["v"], line["w"]) for line in lines("out.jsonl")] == [("1", [1]), ("two", None)]


def test_dropped_columns_leave_the_input_and_kept_ones_stay_if_needed(run, lines, job):
    run(*job, "--drop", "key,a,zip,count,note", "--drop", "ok", "--keep", "b", "-o", "o.jsonl")
    assert lines("o.jsonl")[0] == {"id": 0, "b": 2, "outputs": {"y": [2, -1.5]}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--keep", "y"], "field 'y' of their own"),
        (["--keep", "all"], "Give it to --id-column"),
        (["--keep", "label_1", "--top-k", "1"], "field 'label_1' of their own"),
        (["--keep", "nope"], "no column 'nope'"),
        (["--drop", "nope"], "no column 'nope'"),
        (["--drop", "a"], "both name 'a'"),
        (["--id-column", "id", "--id-column", "y"], "names one column"),
    ],
)
def test_refusals(refusal, identity, options, message):
    Path("in.csv").write_text("id,a,b,y,label_1\n1,2,3,4,5\n")
    assert message in refusal(identity(2), "in.csv", "--column", "a,b", *options)


def test_a_retry_of_only_the_mended_row_keeps_the_others_cells(run, lines, job):
    run(*job, *OPTIONS, "-o", "out.jsonl", expect=3)
    Path("in.csv").write_text(TABLE.split("\n")[0] + "\nk1,5,2,999,4,2,found,false\n")
    run(*job, *OPTIONS, "-o", "out.jsonl", "--retry-failed")
    found = [(line["id"], line["zip"], line["note"]) for line in lines("out.jsonl")]
    assert found == [("k0", "007", "=1+1"), ("k1", "999", "found"), ("k2", "123", "x, y")]


def test_an_update_takes_a_changed_cell_without_running_its_row(run, lines, job):
    run(*job, *OPTIONS, "-o", "out.jsonl", "--update", expect=3)
    Path("in.csv").write_text(TABLE.replace("x, y", "new"))
    assert run(*job, *OPTIONS, "-o", "out.jsonl", "--update", expect=3).summary["resumed"] == 2
    assert lines("out.jsonl")[1]["note"] == "new"


def test_a_data_frame_in_results_and_in_a_stream(identity):
    frame = pandas.DataFrame(
        {0: [1.0, None, 3.0], "when": pandas.date_range("2024", periods=3), "any": [1, "b", None]},
        pandas.Index(["p", "q", "r"], name="key"),
    )
    options = {"column": "0", "id_column": "key", "keep": ["when", "any"], "backends": "reference"}
    pipeline = edgepool.Pipeline(identity(1), **options)
    results = pipeline(frame, partial=True)
    assert results.failures == {"q": "The column '0' is empty."}
    table = results.to_pandas()
    assert list(table) == ["id", "when", "any", "y"]
    assert table["when"].tolist() == frame["when"].tolist()[::2]
    assert [record.get("any", "failed") for record in pipeline.stream(frame)] == [
        "1",
        "failed",
        None,
    ]


def test_a_submitted_job_has_them_for_whoever_collects_it(pair, lines, job):
    model, rows = map(Path.resolve, map(Path, job))
    id = pair.command("submit", model, rows, *OPTIONS).stdout.strip()
    pair.command("results", id, "-o", Path("out.jsonl").resolve(), "--keep", code=3)
    assert columns(lines("out.jsonl")) == KEPT
    with edgepool.Pool(pair.url) as pool:
        assert pool.job(id).result(partial=True)["zip"].tolist() == KEPT["zip"]
