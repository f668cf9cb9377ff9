"""The command line's frame, and what it refuses."""

import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest

from edgepool.cli import app
from edgepool.jobs.progress import progress_bar
from edgepool.options import JobOptions
from edgepool.scheduler.options import flag


@pytest.fixture
def rows():
    np.save("rows.npy", rows := np.arange(12, dtype=np.float32).reshape(4, 3))
    return rows


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "edgepool", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "numba", "celery", "redis", "onnx", "PIL", "rich", "pydantic"}
    assert all(flag(option.name) in done.stdout for option in dataclasses.fields(JobOptions))


def test_the_help_cuts_no_summary_short():
    listed = click.Context(app, terminal_width=78).get_help().partition("Commands:")[2]
    assert "dashboard" in listed
    assert "..." not in listed


def test_a_mistyped_option_is_a_refusal_for_scripts_too(run):
    summary = run("model.onnx", "rows.npy", "--topk", "1", expect=2).summary
    assert summary["state"] == "refused"
    assert "--topk" in summary["error"]


def test_summary_and_default_backends(run, identity, rows, lines):
    summary = run(identity(3), "rows.npy", "-o", "out.jsonl", backends=None).summary
    assert lines("out.jsonl") == [{"id": i, "outputs": {"y": list(x)}} for i, x in enumerate(rows)]
    assert summary.keys() >= {"job", "seconds", "tasks", "workers"}
    assert [summary[key] for key in ("state", "rows", "failed", "resumed")] == ["done", 4, 0, 0]
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "out.jsonl", "rows.npy"]


def test_a_refusal_has_no_traceback_in_a_real_process(identity):
    command = [sys.executable, "-m", "edgepool", "run", identity(3), "no.npy", "-o", "out.npz"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert (
        done.stderr == "edgepool: Cannot read no.npy: No such file or directory. Check the path.\n"
    )


def test_bad_models_are_refused(refusal, model, rows):
    assert "absent.onnx: No such file" in refusal("absent.onnx", "rows.npy")
    Path("notes.onnx").write_text("These are notes, and no model.")
    assert "notes.onnx" in refusal("notes.onnx", "rows.npy")
    strange = model({"x": ("float32", ["n", 3])}, [("Levitate", ["x"], "y")])
    assert "Levitate" in refusal(strange, "rows.npy")
    assert "hf://OWNER/REPO/FILE" in refusal("hf://owner/repo", "rows.npy")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((2, 4), np.float32), "Reshape"),
        (np.zeros((2, 3), np.uint8), "astype('float32')"),
        (np.array([["a"] * 3]), "must be float32"),
        (np.array([[{}] * 3]), "must be float32"),
        (np.zeros((0, 3), np.float32), "no rows"),
        (np.float32(1), "first axis"),
    ],
)
def test_unsuitable_arrays_are_refused(refusal, identity, array, cause):
    np.save("bad.npy", array)
    assert cause in refusal(identity(3), "bad.npy")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--top-k", "0"], "--top-k must be"),
        (["--limit", "-1"], "--limit must be"),
        (["--split", "layers"], "--split is one of"),
        (["--outputs", "z"], "no output 'z'"),
        (["--constant", "z=1"], "the inputs are ['x']"),
        (["--constant", "z"], "NAME=VALUE"),
        (["--labels", "rows.npy"], "Add --top-k"),
        (["--preprocess", "imagenet"], "does not apply to arrays"),
        (["--size", "big"], "480x640"),
        (["--require", "gpu"], "--pool"),
        (["--trace", "absent/trace.json"], "absent/trace.json"),
    ],
)
def test_unsuitable_options_are_refused(refusal, identity, rows, options, cause):
    assert cause in refusal(identity(3), "rows.npy", *options)


def test_an_unknown_backend_is_refused(refusal, identity, rows):
    assert "no backend 'cuda'" in refusal(identity(3), "rows.npy", backends="cuda")


def test_an_output_is_replaced_only_on_request(run, identity, rows, lines):
    Path("out.jsonl").write_text("precious")
    assert "--overwrite" in run(identity(3), "rows.npy", "-o", "out.jsonl", expect=2).message
    run(identity(3), "rows.npy", "-o", "out.jsonl", "--retry-failed", expect=2)
    run(identity(4), "rows.npy", "-o", "out.jsonl", "--overwrite", expect=2)
    assert Path("out.jsonl").read_text() == "precious"
    run(identity(3), "rows.npy", "-o", "out.jsonl", "--overwrite")
    assert len(lines("out.jsonl")) == 4


def test_unsuitable_outputs_are_refused(run, identity, rows):
    np.savez("rows.npz", x=rows)
    for out, cause in [("a.txt", ".jsonl"), ("no/a.npz", "no folder"), ("rows.npz", "an input")]:
        assert cause in run(identity(3), "rows.npz", "-o", out, "--overwrite", expect=2).message


def test_split_batch_size_and_trace(run, model, rows):
    path = model({"x": ("float32", [1, 3])}, [("Neg", ["x"], "a"), ("Exp", ["a"], "y")])
    options = "--split", "workload", "--batch-size", "3", "--trace", "trace.json"
    assert run(path, "rows.npy", "-o", "out.npz", *options).summary["tasks"] == 4
    np.testing.assert_allclose(np.load("out.npz")["y"], np.exp(-rows), rtol=1e-6)
    assert "stage 1" in json.dumps(json.loads(Path("trace.json").read_text()))


def test_the_bar_shows_rate_and_time_left(monkeypatch):
    terminal, now = io.StringIO(), [0.0]
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("rich.console.monotonic", lambda: now[0])
    with progress_bar(10_000, 1_000) as advance:
        for now[0] in (30.0, 32.0):
            advance(200)
    assert "1,400/10,000 rows  100 rows/s  0:01:26 left" in terminal.getvalue()
