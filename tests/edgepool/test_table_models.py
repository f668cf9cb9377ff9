"""Real exports of scikit-learn, XGBoost and LightGBM, against their own predictions."""

import csv
from pathlib import Path

import numpy as np
import onnx
import pandas
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import edgepool
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.ops import wire
from edgepool.options import JobOptions
from tests.support.table_models import ml, model_of

EXPORTS = Path(__file__).parent / "cases" / "exports"
PEOPLE = "age,fare (usd),sex,port,deck\n"


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def predicted(name):
    return [row[name] for row in table(EXPORTS / "predicted.csv")]


@pytest.mark.parametrize("name", sorted(path.stem for path in EXPORTS.glob("*.onnx")))
def test_the_classes_are_the_librarys_own(run, lines, name):
    job = EXPORTS / f"{name}.onnx", EXPORTS / f"{name.split('_')[0]}.csv"
    run(*job, "-o", "all.jsonl", backends="neon")
    labels = [next(iter(line["outputs"].values())) for line in lines("all.jsonl")]
    assert list(map(str, labels)) == predicted(name)
    run(*job, "-o", "top.jsonl", "--top-k", 2, backends="neon")
    assert [line["top"][0]["label"] for line in lines("top.jsonl")] == predicted(name)
    assert list(lines("top.jsonl")[0]) == ["id", "top"]


def test_text_classes_in_each_format_and_from_parquet(run):
    pq.write_table(pyarrow.csv.read_csv(EXPORTS / "people.csv"), "people.parquet")
    for suffix in ("csv", "npz", "parquet"):
        run(EXPORTS / "people_forest.onnx", "people.parquet", "-o", f"out.{suffix}")
    wanted = predicted("people_forest")
    assert np.load("out.npz")["output_label"].tolist() == wanted
    assert pq.read_table("out.parquet")["output_label"].to_pylist() == wanted
    assert [row["output_label"] for row in table("out.csv")] == [
        x.replace("=", "'=") for x in wanted
    ]


def test_only_the_gaps_and_categories_that_the_model_handles_pass(run, lines):
    rows = {
        ",1,f,,1": None,
        "NA,1,f,NA,1": None,
        "0,1,f,Oslo,1": None,
        "0,,f,Cork,1": "The column 'fare (usd)' is empty.",
        "0,1,,Cork,1": "The column 'sex' is empty.",
        "inf,1,f,Cork,1": "The column 'age' holds 'inf', not a number.",
        "0,1,x,Cork,1": "The column 'sex' holds a category that is not among 'f', 'm'.",
        "0,1,f,Cork,9": "The column 'deck' holds a category that is not among 1, 2, 3.",
    }
    Path("in.csv").write_text(PEOPLE + "\n".join(rows))
    run(EXPORTS / "people_forest.onnx", "in.csv", "-o", "out.jsonl", expect=3)
    assert [line["error"] for line in lines("out.jsonl.errors.jsonl")] == [*rows.values()][3:]
    empty, marked, _ = (line["outputs"] for line in lines("out.jsonl"))
    assert empty == marked


def test_a_forest_whose_export_lost_its_way_for_gaps_fails_those_rows(run):
    np.save("rows.npy", np.array([[0, 1, 2], [0, np.nan, 2]], np.float32))
    for rows, count in (("rows.npy", 1), (EXPORTS / "gaps.csv", None)):
        outcome = run(EXPORTS / "numbers_forest.onnx", rows, "-o", "o.npz", "--overwrite", expect=3)
        gaps = count or sum("" in row.values() for row in table(rows))
        assert outcome.summary["failed"] == gaps


def test_a_session_takes_and_gives_text():
    session = edgepool.Session(EXPORTS / "people_forest.onnx")
    columns = pyarrow.csv.read_csv(EXPORTS / "people.csv").columns
    inputs = {p.name: x.to_numpy()[:, None] for p, x in zip(session.inputs, columns, strict=True)}
    assert str(session.inputs[2]) == "text [?, 1]"
    for results in (session.run(inputs), session.map(inputs)):
        assert results["output_label"].tolist() == predicted("people_forest")


def test_workers_get_no_text():
    model = JobModel(EXPORTS / "people_forest.onnx", JobOptions())
    pipeline, source, _ = open_inputs(model, EXPORTS / "people.csv")
    sent = wire.pack([pipeline.graph, pipeline.before, pipeline.after, *source.batches(500)])
    assert b"Cork" not in sent
    assert b"=high" not in sent


@pytest.mark.parametrize("kind", [object, "category", "string"])
def test_a_data_frame(kind):
    frame = pandas.read_csv(EXPORTS / "people.csv").astype({"sex": kind, "port": kind})
    results = edgepool.Pipeline(EXPORTS / "people_forest.onnx")(frame, out="out.jsonl")
    assert results["output_label"].tolist() == predicted("people_forest")
    assert results.to_pandas()["output_label"].tolist() == predicted("people_forest")


@pytest.mark.parametrize("header", ["", "colour,size\n"])
def test_the_categories_tell_a_header_from_a_row_of_text(run, header):
    node = ml("LabelEncoder", keys_strings=["red", "big"], values_int64s=[1, 2])
    onnx.save(model_of([node], {"x": np.array([["", ""]], object)}), "model.onnx")
    Path("in.csv").write_text(header + "red,small\nblue,big\n")
    run("model.onnx", "in.csv", "-o", "out.npz")
    assert np.load("out.npz")["y"].tolist() == [[1, -1], [-1, 2]]


def test_a_stream_of_dicts():
    rows = iter(pandas.read_csv(EXPORTS / "people.csv").to_dict("records"))
    records = edgepool.Pipeline(EXPORTS / "people_forest.onnx").stream(rows)
    assert [record["outputs"]["output_label"] for record in records] == predicted("people_forest")


def test_pandas_own_gap_in_a_dict_is_missing():
    forest = edgepool.Pipeline(EXPORTS / "people_forest.onnx")
    row = {"fare (usd)": 1.5, "sex": "f", "deck": 1}
    found = [dict(forest([row | {"age": gap, "port": gap}])) for gap in (None, pandas.NA)]
    np.testing.assert_equal(*found)


def test_a_table_model_takes_counts_as_integers():
    forest, rows = edgepool.Pipeline(EXPORTS / "numbers_forest.onnx"), np.array([[1, 0, -2]])
    np.testing.assert_equal(dict(forest(rows)), dict(forest(rows.astype(np.float32))))
