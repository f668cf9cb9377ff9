"""Text to embeddings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import edgepool
from edgepool.jobs.flow import run_to_memory
from edgepool.jobs.local import LocalEngine
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.options import JobOptions
from tests.support.text import VECTORS, WORDS, library_tokenizer, tokens, unit

TEXTS = ["red green blue", "café , red", 'blue ; " green "', "red " * 21, "green"]
MEANS = [unit(VECTORS[tokens(text)].mean(axis=0)) for text in TEXTS]


def write(name):
    keys = [f"k{i}" for i in range(len(TEXTS))]
    quoted = ['"' + text.replace('"', '""').replace(" ", "\n", 1) + '"' for text in TEXTS]
    if name.endswith("parquet"):
        pq.write_table(pa.table({"key": keys, "text": TEXTS}), name)
        return
    rows = {
        "a.csv": ["key,text", *map("{},{}".format, keys, quoted)],
        "excel.csv": ["\ufeffReviews;", ";", "Key;Text", *map("{};{}".format, keys, quoted), ";"],
        "a.jsonl": [json.dumps({"text": t, "key": k}) for k, t in zip(keys, TEXTS, strict=True)],
    }
    Path(name).write_text("\n".join(rows[name]), newline="\r\n")


@pytest.mark.parametrize("name", ["a.csv", "excel.csv", "a.jsonl", "a.parquet"])
def test_a_column_of_text(run, encoder, name):
    write(name)
    run(encoder, name, "--column=text", "--id-column=key", "--embed=mean", "-o", "out.npz")
    out = np.load("out.npz")
    np.testing.assert_allclose(out["embedding"], MEANS, atol=1e-6)
    assert out["_ids"].tolist() == ["k0", "k1", "k2", "k3", "k4"]


def test_lines_keep_their_numbers(run, encoder, lines):
    Path("a.txt").write_bytes(
        b"\xef\xbb\xbfred blue\r\n\r\ncaf\xe9\r\ngreen\xe2\x80\xa8red\r\n\r\n"
    )
    assert run(encoder, "a.txt", "--embed=cls", "-o", "out.npz", expect=3).summary["rows"] == 4
    out = np.load("out.npz")
    assert out["_ids"].tolist() == [0, 3]
    np.testing.assert_allclose(out["embedding"], [unit(VECTORS[2]), unit(VECTORS[3])], atol=1e-6)
    assert "UTF-8" in lines("out.npz.errors.jsonl")[1]["error"]


def test_a_lone_column_may_hold_bare_commas(run, encoder):
    Path("a.csv").write_text("text\ncafé , red\nred , green\n")
    run(encoder, "a.csv", "--column=text", "--embed=mean", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["embedding"][0], MEANS[1], atol=1e-6)


def test_two_columns_are_a_pair(run, encoder, model, lines):
    inputs = dict.fromkeys(["input_ids", "token_type_ids"], ("int64", ["n", "length"]))
    path = model(inputs, [("Concat", list(inputs), "y", {"axis": 1})])
    Path("a.csv").write_text("answer,question\nblue,red green\n")
    run(path, "a.csv", "--column=question", "--column=answer", "-o", "out.jsonl")
    assert lines("out.jsonl")[0]["outputs"]["y"] == [2, 3, 4, 0, 0, 1]


def test_truncated_rows_are_counted(run, encoder):
    Path("a.txt").write_text("red green blue\nred green blue red\n")
    outcome = run(encoder, "a.txt", "--embed=mean", "--max-tokens=3", "-o", "out.npz")
    assert outcome.summary["truncated"] == 1
    assert "truncated to 3 tokens: 1." in outcome.message
    np.testing.assert_allclose(np.load("out.npz")["embedding"], [MEANS[0]] * 2, atol=1e-6)


def test_results_for_each_token_hold_no_padding(run, encoder, lines):
    Path("a.txt").write_text("\n".join(TEXTS))
    run(encoder, "a.txt", "-o", "out.jsonl")
    run(encoder, "a.txt", "-o", "out.parquet")
    columns = pq.read_table("out.parquet").to_pydict()
    for text, line, stored in zip(TEXTS, lines("out.jsonl"), columns["y"], strict=True):
        np.testing.assert_array_equal(np.float32(line["outputs"]["y"]), VECTORS[tokens(text)])
        np.testing.assert_array_equal(stored, VECTORS[tokens(text)])
    assert "Write .jsonl or .parquet" in run(encoder, "a.txt", "-o", "out.npz", expect=1).message
    assert not Path("out.npz").exists()


def test_rows_are_grouped_by_length_and_come_back_in_order(run, encoder):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS[2:], n)) for n in random.integers(1, 60, 10_000)]
    expected = [unit(VECTORS[tokens(text)].mean(axis=0)) for text in texts]
    Path("a.txt").write_text("\n".join(texts))
    run(encoder, "a.txt", "--embed=mean", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["embedding"], expected, atol=1e-4)
    loaded = JobModel(encoder, JobOptions.of(embed="mean", backends="reference"))
    source = open_inputs(loaded, {"text": texts}).source
    masks = [batch.columns["attention_mask"] for batch in source.batches(16)]
    assert np.concatenate([row for mask in masks for row in mask]).mean() > 0.93
    assert np.mean([isinstance(mask, np.ndarray) for mask in masks]) > 0.9
    collected = run_to_memory(LocalEngine(loaded.options), loaded, {"text": texts})
    np.testing.assert_allclose(collected["embedding"], expected, atol=1e-4)


def test_what_text_needs_is_named(refusal, encoder):
    write("a.csv")
    assert "--column" in refusal(encoder, "a.csv")
    assert "'key', 'text'" in refusal(encoder, "a.csv", "--column=body")
    Path("tokenizer.json").write_text("{}")
    assert "not a tokenizer.json" in refusal(encoder, "a.csv", "--column=text")
    Path("tokenizer.json").unlink()
    assert "--tokenizer" in refusal(encoder, "a.csv", "--column=text")


def test_a_model_from_the_hub_agrees_with_onnx_runtime(run, refusal):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    repository = "Xenova/all-MiniLM-L6-v2"
    texts = ["A dog runs.", "Où est la gare, s'il vous plaît ?", "", "and so on " * 200]
    Path("a.txt").write_text("\n".join(texts))
    arguments = f"hf://{repository}/onnx/model.onnx", "a.txt", "--embed=mean"
    summary = run(*arguments, "-o", "out.npz", backends=None).summary
    assert (summary["truncated"], summary["max_tokens"]) == (1, 512)
    spec = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())
    tokenizer = library_tokenizer(spec, 512)
    oracle = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"))
    for text, got in zip(texts, np.load("out.npz")["embedding"], strict=True):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        np.testing.assert_allclose(got, unit(oracle.run(None, inputs)[0][0].mean(0)), atol=1e-5)
    assert "Lower --max-tokens" in refusal(*arguments, "--max-tokens=600")


@pytest.mark.parametrize("inputs", [["input_ids"], ["input_ids", "attention_mask"]])
def test_tokens_need_no_batch_axis(text_model, results, inputs):
    path = text_model(inputs=inputs, dims=["length"])
    np.testing.assert_allclose(results(path, TEXTS, embed="mean"), MEANS, atol=1e-6)
    last = [unit(VECTORS[tokens(text)[-1]]) for text in TEXTS]
    np.testing.assert_allclose(results(path, TEXTS, embed="last"), last, atol=1e-6)
    np.testing.assert_array_equal(results(path, ["red"]), [VECTORS[[2]]])


@pytest.mark.parametrize(
    ("case", "resumes"),
    [
        ("mean", True),
        ("masked_sum", True),
        ("fixed_masked_sum", True),
        ("own_embedding", False),
        ("dense", False),
        ("last_place", False),
    ],
)
def test_rows_saved_by_the_first_release_are_kept_unless_they_were_wrong(run, cases, case, resumes):
    shutil.copytree(cases / "text_journals" / case, ".", dirs_exist_ok=True)
    job = "model.onnx", cases / "text_journals/texts.txt", "--embed=mean"
    if not resumes:
        assert "changed since" in run(*job, "-o", "out.npz", expect=2).message
        return
    assert run(*job, "-o", "out.npz").summary["resumed"] == 6
    run(*job, "-o", "new.npz")
    np.testing.assert_allclose(
        *(np.load(f)["embedding"] for f in ("out.npz", "new.npz")), atol=1e-6
    )


@pytest.mark.parametrize("choice", [("--column", "text"), ("--drop", "key"), ()])
def test_a_kept_column_goes_with_its_text(run, lines, encoder, choice):
    write("a.csv")
    run(encoder, "a.csv", "-o", "out.jsonl", "--embed", "mean", "--keep", "key", *choice)
    assert [line["key"] for line in lines("out.jsonl")] == [f"k{i}" for i in range(len(TEXTS))]
    found = [line["outputs"]["embedding"] for line in lines("out.jsonl")]
    np.testing.assert_allclose(found, MEANS, atol=1e-6)


def test_texts_in_a_table_in_memory(encoder):
    table = pa.table({"key": list("abcde"), "text": TEXTS, "stars": range(5)})
    options = {"column": "text", "id_column": "key", "keep": "stars", "backends": "reference"}
    results = edgepool.Pipeline(encoder, embed="mean", **options)(table)
    assert (results.ids, results["stars"].tolist()) == (list("abcde"), [0, 1, 2, 3, 4])
    np.testing.assert_allclose(results["embedding"], MEANS, atol=1e-6)
