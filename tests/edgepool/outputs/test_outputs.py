"""The output formats, from batches in any order."""

import csv
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from edgepool import Error
from edgepool.jobs import flow
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.target import Target

COUNT = 3000
VALUES = np.random.default_rng(0).normal(size=(COUNT, 2, 150)).astype(np.float32)
FAILED = [0, 17, 18, COUNT - 1]
KEPT = [row for row in range(COUNT) if row not in FAILED]
FORM = ResultForm(("y",), count=COUNT)


def save(path, form, ids, batches):
    flow.save(Target(path, False), form, ids and list(ids), batches, False)


def shuffled():
    random = np.random.default_rng(1)
    nearby = np.array(KEPT)[np.argsort(KEPT + random.normal(0, 100, len(KEPT)))]
    batches = [Batch(rows, {"y": VALUES[rows]}) for rows in np.array_split(nearby, 40)]
    batches += [Batch(np.empty(0, np.int64), {}, {row: f"why {row}"}) for row in FAILED]
    return [batches[i] for i in random.permutation([*range(len(batches)), 3, 41])]


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("suffix", ["jsonl", "npz", "csv", "parquet"])
def test_rows_come_out_once_in_order_and_exact(lines, suffix):
    out = Path(f"out.{suffix}")
    save(out, FORM, (f"é{row}" for row in range(COUNT)), shuffled())
    readers = {
        "jsonl": lambda: zip(*[(x["id"], x["outputs"]["y"]) for x in lines(out)], strict=True),
        "npz": lambda: (np.load(out)["_ids"], np.load(out)["y"]),
        "csv": lambda: zip(*[(row[0], row[1:]) for row in read_csv(out)[1:]], strict=True),
        "parquet": lambda: pq.read_table(out).to_pydict().values(),
    }
    ids, values = readers[suffix]()
    assert list(ids) == [f"é{row}" for row in KEPT]
    np.testing.assert_array_equal(np.float32(values).reshape(-1, 2, 150), VALUES[KEPT])
    assert lines(f"{out}.errors.jsonl") == [{"id": f"é{r}", "error": f"why {r}"} for r in FAILED]


def test_collect():
    outputs = flow.collect(FORM, None, shuffled())
    np.testing.assert_array_equal(outputs["y"], VALUES[KEPT])
    assert (outputs.ids, list(outputs.failures)) == (KEPT, FAILED)


def test_an_output_with_rows_missing_never_appears():
    with pytest.raises(Error, match="without"):
        save(Path("out.npz"), FORM, None, shuffled()[:10])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("suffix", ["jsonl", "npz", "csv", "parquet"])
def test_every_row_failed(lines, suffix):
    batch = Batch(np.empty(0, np.int64), {}, {0: "broken"})
    save(Path(f"out.{suffix}"), ResultForm(("y",), count=1), None, [batch])
    assert lines(f"out.{suffix}.errors.jsonl") == [{"id": 0, "error": "broken"}]


def test_text_stays_text_in_a_spreadsheet():
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", 'a;=1,"b"\nc', "-5"]
    top = {"top_index": np.zeros((8, 1), np.int64), "top_score": np.full((8, 1), -0.5, np.float32)}
    form = ResultForm(tuple(top), True, ("=label",), 8)
    save(Path("out.csv"), form, ids, [Batch(np.arange(8), top)])
    header, *rows = read_csv("out.csv")
    assert header == ["id", "index_1", "label_1", "score_1"]
    assert [row[0] for row in rows] == [f"'{id}" for id in ids[:6]] + ids[6:]
    assert rows[0][1:] == ["0", "'=label", "-0.5"]
    save(Path("out.parquet"), form, ids, [Batch(np.arange(8), top)])
    first = pq.read_table("out.parquet").to_pylist()[0]
    assert first == {"id": "=1+1", "top": [{"index": 0, "label": "=label", "score": -0.5}]}


def test_every_type_and_odd_values(lines):
    columns = {
        "half": np.float16([[0.5, np.inf]]),
        "real": np.float32([np.nan]),
        "flag": np.array([True]),
        "id": np.uint64([2**63]),
        "none": np.zeros((1, 0, 4), np.float32),
    }
    form = ResultForm(tuple(columns), count=1)
    for suffix in ("jsonl", "npz", "csv", "parquet"):
        save(Path(f"out.{suffix}"), form, None, [Batch(np.arange(1), columns)])
    plain = {"half": [0.5, None], "real": None, "flag": True, "id": 2**63, "none": []}
    assert lines("out.jsonl")[0]["outputs"] == plain
    assert read_csv("out.csv")[1] == ["0", "0.5", "inf", "nan", "true", str(2**63)]
    assert pq.read_table("out.parquet").to_pylist()[0]["output_id"] == 2**63
    for name, column in columns.items():
        np.testing.assert_array_equal(np.load("out.npz")[name], column, strict=True)


def test_an_output_called_id_does_not_hide_the_ids():
    batch = Batch(np.arange(1), {"id": np.array([7])})
    save(Path("out.csv"), ResultForm(("id",), count=1), ["a"], [batch])
    assert read_csv("out.csv") == [["id", "output_id"], ["a", "7"]]
