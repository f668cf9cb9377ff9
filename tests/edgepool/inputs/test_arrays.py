"""Arrays in, and the options that shape what comes out."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from edgepool.inputs import array_files
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.options import JobOptions

ROWS = np.random.default_rng(0).normal(size=(700, 5, 200)).astype(np.float32)
"""Larger than the pieces in which arrays are read."""


@pytest.mark.parametrize(
    "stored", [ROWS, np.asfortranarray(ROWS), ROWS.astype(">f4"), ROWS.astype(np.float64)]
)
@pytest.mark.parametrize("name", ["rows.npy", "rows.npz", "PACKED.NPZ"])
def test_arrays_however_stored(run, identity, stored, name):
    save = {"rows.npy": np.save, "rows.npz": np.savez, "PACKED.NPZ": np.savez_compressed}[name]
    with open(name, "wb") as file:
        save(file, stored)
    run(identity(5, 200), name, "-o", "out.npz")
    out = np.load("out.npz")
    np.testing.assert_array_equal(out["y"], ROWS, strict=True)
    np.testing.assert_array_equal(out["_ids"], np.arange(700))


def test_several_files_follow_one_another(run, identity):
    for number in range(3):
        np.save(f"part{number}.npy", ROWS[number * 4 : number * 4 + 4])
    run(identity(5, 200), "part*.npy", "-o", "out.npz", "--limit", "7")
    np.testing.assert_array_equal(np.load("out.npz")["y"], ROWS[:7])


def test_keys_constants_outputs_and_ids(run, refusal, model, lines):
    inputs = {"a": ("float32", ["n", 2]), "b": ("float32", ["n", 2]), "c": ("float32", [])}
    nodes = [("Sub", ["a", "b"], "y"), ("Mul", ["y", "c"], "z")]
    path = model(inputs, nodes, ["y", "z"])
    np.savez("rows.npz", b=[[1.0, 2.0]], a=[[5.0, 9.0]], key=["first"])
    assert "--constant" in refusal(path, "rows.npz")
    run(path, "rows.npz", "-o", "out.jsonl", "--constant=c=2", "--outputs=z", "--id-column=key")
    assert lines("out.jsonl") == [{"id": "first", "outputs": {"z": [8, 14]}}]
    np.save("b.npy", [1.0, 1.0])
    run(path, "rows.npz", "-o", "two.jsonl", "--constant=c=0.5", "--constant=b=b.npy")
    assert lines("two.jsonl")[0]["outputs"] == {"y": [4, 8], "z": [2, 4]}


def test_damaged_and_oversized_files_are_refused(refusal, identity):
    np.save("short.npy", ROWS)
    Path("short.npy").write_bytes(Path("short.npy").read_bytes()[:-4])
    assert "cut short" in refusal(identity(5, 200), "short.npy")
    Path("text.npz").write_text("1,2,3")
    assert "not a whole NumPy file" in refusal(identity(5, 200), "text.npz")
    np.lib.format.open_memmap("wide.npy", "w+", np.float32, (1, 2**27))
    assert "the limit is 256 MiB" in refusal(identity("width"), "wide.npy")


def test_a_bad_value_fails_only_its_row(run, model, lines):
    table = np.float32([10, 11, 12])
    path = model({"x": ("int32", ["n"])}, [("Gather", ["t", "x"], "y")], constants={"t": table})
    np.save("rows.npy", np.array([0, 7, 2, 2**40, 1]))
    assert run(path, "rows.npy", "-o", "out.jsonl", expect=3).summary["failed"] == 2
    assert [(x["id"], x["outputs"]["y"]) for x in lines("out.jsonl")] == [(0, 10), (2, 12), (4, 11)]
    assert [error["id"] for error in lines("out.jsonl.errors.jsonl")] == [1, 3]


def test_an_array_that_changes_under_a_job_is_noticed(identity):
    np.save("rows.npy", ROWS)
    batches = open_inputs(JobModel(identity(5, 200), JobOptions()), "rows.npy").source.batches(10)
    next(batches)
    np.save("rows.npy", ROWS[::-1])
    with pytest.raises(Exception, match="changed while the job ran"):
        list(batches)


@pytest.fixture
def logits():
    np.save("logits.npy", np.float32([[1, 3, 3, 0], [np.nan, -1, 2, -np.inf]]))


def test_top_k_keeps_the_models_scores(run, identity, logits, lines):
    Path("labels.txt").write_bytes("\ufeffant\r\nbee\r\ncat, tabby\r\ndog\r\n\r\n".encode())
    run(identity(4), "logits.npy", "-o", "out.jsonl", "--top-k", "2", "--labels", "labels.txt")
    first, second = lines("out.jsonl")
    assert first["top"] == [
        {"index": 1, "label": "bee", "score": 3},
        {"index": 2, "label": "cat, tabby", "score": 3},
    ]
    assert [entry["index"] for entry in second["top"]] == [2, 1]
    run(identity(4), "logits.npy", "-o", "all.npz", "--top-k", "9", "--limit", "1")
    assert np.load("all.npz")["top_index"].tolist() == [[1, 2, 0, 3]]


def test_scores(run, identity, model, logits):
    row = np.float32([1, 3, 3, 0])
    expected = {"softmax": np.exp(row) / np.exp(row).sum(), "sigmoid": 1 / (1 + np.exp(-row))}
    for how, scores in expected.items():
        run(identity(4), "logits.npy", "-o", f"{how}.npz", "--scores", how)
        np.testing.assert_allclose(np.load(f"{how}.npz")["y"][0], scores, rtol=1e-5)
        ending = model({"x": ("float32", ["n", 4])}, [(how.title(), ["x"], "y")])
        run(ending, "logits.npy", "-o", f"once_{how}.npz", "--scores", how)
        np.testing.assert_allclose(np.load(f"once_{how}.npz")["y"][0], scores, rtol=1e-5)


def test_labels_must_match_the_classes(run, refusal, identity, logits, lines):
    options = "--top-k", "1", "--labels"
    Path("long.txt").write_text("background\nant\nbee\ncat\ndog\n")
    assert "has 5 labels" in refusal(identity(4), "logits.npy", *options, "long.txt")
    Path("config.json").write_text(json.dumps({"id2label": {3: "d", 2: "c", 1: "b", 0: "a"}}))
    run(identity(4), "logits.npy", "-o", "out.jsonl", *options, "config.json")
    assert lines("out.jsonl")[0]["top"][0]["label"] == "b"


def test_top_k_needs_a_list_of_scores(refusal, identity):
    np.save("maps.npy", ROWS[:1])
    assert "one score for each class" in refusal(identity(5, 200), "maps.npy", "--top-k", "1")


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_shards_are_told_apart_by_content(identity, monkeypatch, suffix):
    monkeypatch.setattr(array_files, "file_version", lambda status: b"equal size and times")
    other = ROWS.copy()
    other[350, 2, 7] += 1
    for name, rows in {"a": ROWS, "b": other, "copy": ROWS}.items():
        (np.save if suffix == "npy" else np.savez)(name, rows)
    model = JobModel(identity(5, 200), JobOptions())
    a, b, copy = (
        open_inputs(model, f"{name}.{suffix}").source.fingerprint for name in ("a", "b", "copy")
    )
    assert a == copy != b


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("claimed", [200, 2**20])
def test_a_member_that_understates_its_size(refusal, identity, order, claimed):
    np.savez_compressed("rows.npz", np.zeros((2**20, 4), np.float32, order))
    content = bytearray(Path("rows.npz").read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, claimed)
    Path("rows.npz").write_bytes(content)
    assert re.search("cut short|not a whole", refusal(identity(4), "rows.npz"))
