"""Folders of documents, and passages."""

import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import edgepool
from tests.support.text import VECTORS, WORDS, tokens, unit

LONG = " ".join(np.random.default_rng(0).choice(WORDS[2:6], 500)).replace("red ", "red\n\n")


def mean(text):
    return unit(VECTORS[tokens(text)].mean(axis=0))


@pytest.fixture
def notes():
    os.makedirs("notes/deep")
    Path("notes/a.md").write_text("red green\nblue")
    Path("notes/deep/b.TXT").write_text("\ufeff" + LONG, newline="\r\n")
    Path("notes/bad.txt").write_bytes(b"caf\xe9")
    Path("notes/empty.txt").touch()
    Path("notes/picture.png").touch()


def test_each_file_is_a_row(run, encoder, notes, lines):
    outcome = run(encoder, "notes", "--embed=mean", "--max-tokens=600", "-o", "out.npz", expect=3)
    assert np.load("out.npz")["_ids"].tolist() == ["a.md", "deep/b.TXT"]
    expected = [mean("red green blue"), mean(LONG)]
    np.testing.assert_allclose(np.load("out.npz")["embedding"], expected, atol=1e-5)
    assert [error["id"] for error in lines("out.npz.errors.jsonl")] == ["bad.txt", "empty.txt"]
    assert outcome.summary["first_skipped"] == ["picture.png"]


@pytest.mark.parametrize(("chunk", "overlap"), [(1, 0), (7, 0), (7, 6), (64, 16), (500, 3)])
def test_passages_cover_the_text_and_each_gives_its_own_result(encoder, chunk, overlap):
    embed = edgepool.Pipeline(
        encoder, backends="reference", embed="mean", chunk=chunk, overlap=overlap
    )
    found = embed(["red", LONG])
    assert found.ids == [0] + [1] * (len(found.ids) - 1)
    starts, ends = found["start"][1:], found["end"][1:]
    texts = [LONG[start:end] for start, end in zip(starts, ends, strict=True)]
    assert (starts[0], ends[-1]) == (0, len(LONG))
    assert {len(tokens(text)) for text in texts[:-1]} <= {chunk}
    assert {len(tokens(LONG[a:b])) for a, b in zip(starts[1:], ends, strict=False)} <= {overlap}
    assert (starts[1:] <= ends[:-1]).all()
    np.testing.assert_allclose(found["embedding"][1:], list(map(mean, texts)), atol=1e-5)


@pytest.mark.parametrize(
    "text", ["鳥が鳴いている。" * 90, "aGVsbG8/+x" * 200, "unbelievably " * 150]
)
def test_no_token_is_cut_off_whatever_the_script(text):
    model = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    tokens = edgepool.Pipeline(model, chunk=24, overlap=4, prefix="passage: ").job_model.tokens
    source = tokens.source([([text], {}, None)])
    (parent,) = source.chunks(None)
    starts, ends = parent.columns["_key.start"][0], parent.columns["_key.end"][0]
    assert source.notes["truncated"] == 0
    assert max(map(len, parent.columns["input_ids"][0])) <= 24
    assert (starts[0], ends[-1]) == (0, len(text))
    assert (starts[1:] <= ends[:-1]).all()


def test_a_book_is_many_tasks_on_a_pool_and_is_replaced_whole(
    run, encoder, notes, pair, monkeypatch
):
    monkeypatch.setattr("edgepool.recipes.text._PARENT_TOKENS", 100)
    job = encoder, "notes", "--embed=mean", "--chunk=10", "--update", "--pool", pair.url
    assert run(*job, "-o", "out.parquet", "--batch-size=1", expect=3).summary["tasks"] >= 6
    table = pq.read_table("out.parquet").to_pydict()
    assert table["id"] == ["a.md"] + ["deep/b.TXT"] * 50
    expected = [mean(LONG[a:b]) for a, b in zip(table["start"][1:], table["end"][1:], strict=True)]
    np.testing.assert_allclose(table["embedding"][1:], expected, atol=1e-5)
    Path("notes/deep/b.TXT").write_text("blue")
    os.remove("notes/a.md")
    run(*job, "-o", "out.parquet", expect=3)
    assert pq.read_table("out.parquet")["id"].to_pylist() == ["a.md", "deep/b.TXT"]


def test_each_passage_of_a_column_has_its_rows_cells(run, encoder, lines):
    Path("a.csv").write_text("year,text\n1999,red green blue\n2001,blue\n")
    run(encoder, "a.csv", "--column=text", "--keep=year", "--chunk=2", "-o", "out.jsonl")
    found = [(x["id"], int(x["year"]), x["start"], x["end"]) for x in lines("out.jsonl")]
    assert found == [(0, 1999, 0, 10), (0, 1999, 10, 14), (1, 2001, 0, 4)]


def test_a_stream_numbers_its_texts(encoder):
    records = edgepool.Pipeline(encoder, embed="mean", chunk=1).stream(iter(["red blue"] * 9))
    assert [record["id"] for record in records] == sorted([*range(9)] * 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--overlap=2"], "Add --chunk"),
        (["--chunk=4", "--overlap=4"], "must be less"),
        (["--chunk=999999"], "Lower --chunk"),
        (["--column=text"], "no columns"),
    ],
)
def test_options_that_cannot_hold_are_refused(refusal, encoder, notes, options, cause):
    assert cause in refusal(encoder, "notes", *options)
