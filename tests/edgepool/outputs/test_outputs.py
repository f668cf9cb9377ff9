"""The output formats, from batches in any order."""

import csv
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from edgepool import Error
from edgepool.jobs.results import ResultForm, collect, save
from edgepool.ops.rows.batch import Batch

COUNT = 3000
VALUES = np.random.default_rng(0).normal(size=(COUNT, 2, 150)).astype(np.float32)
FAILED = [0, 17, 18, COUNT - 1]
KEPT = [row for row in range(COUNT) if row not in FAILED]
FORM = ResultForm(COUNT, ("y",))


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
    assert save(out, FORM, (f"é{row}" for row in range(COUNT)), shuffled(), False) == (COUNT, 4)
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
    outputs, rows, failures = collect(FORM, shuffled())
    np.testing.assert_array_equal(outputs["y"], VALUES[KEPT])
    assert (rows.tolist(), list(failures)) == (KEPT, FAILED)


def test_an_output_with_rows_missing_never_appears():
    with pytest.raises(Error, match="without"):
        save(Path("out.npz"), FORM, None, shuffled()[:10], False)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("suffix", ["jsonl", "npz", "csv", "parquet"])
def test_every_row_failed(lines, suffix):
    batch = Batch(np.empty(0, np.int64), {}, {0: "broken"})
    assert save(Path(f"out.{suffix}"), ResultForm(1, ("y",)), None, [batch], False) == (1, 1)
    assert lines(f"out.{suffix}.errors.jsonl") == [{"id": 0, "error": "broken"}]


def test_text_stays_text_in_a_spreadsheet():
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", 'a;=1,"b"\nc', "-5"]
    top = {"top_index": np.zeros((8, 1), np.int64), "top_score": np.full((8, 1), -0.5, np.float32)}
    form = ResultForm(8, tuple(top), True, ("=label",))
    save(Path("out.csv"), form, ids, [Batch(np.arange(8), top)], False)
    header, *rows = read_csv("out.csv")
    assert header == ["id", "index_1", "label_1", "score_1"]
    assert [row[0] for row in rows] == [f"'{id}" for id in ids[:6]] + ids[6:]
    assert rows[0][1:] == ["0", "'=label", "-0.5"]
    save(Path("out.parquet"), form, ids, [Batch(np.arange(8), top)], False)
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
    form = ResultForm(1, tuple(columns))
    for suffix in ("jsonl", "npz", "csv", "parquet"):
        save(Path(f"out.{suffix}"), form, None, [Batch(np.arange(1), columns)], False)
    plain = {"half": [0.5, None], "real": None, "flag": True, "id": 2**63, "none": []}
    assert lines("out.jsonl")[0]["outputs"] == plain
    assert read_csv("out.csv")[1] == ["0", "0.5", "inf", "nan", "true", str(2**63)]
    assert pq.read_table("out.parquet").to_pylist()[0]["output_id"] == 2**63
    for name, column in columns.items():
        np.testing.assert_array_equal(np.load("out.npz")[name], column, strict=True)


def test_an_output_called_id_does_not_hide_the_ids():
    batch = Batch(np.arange(1), {"id": np.array([7])})
    save(Path("out.csv"), ResultForm(1, ("id",)), ["a"], [batch], False)
    assert read_csv("out.csv") == [["id", "output_id"], ["a", "7"]]
