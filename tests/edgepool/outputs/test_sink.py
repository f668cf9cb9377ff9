"""One writer for an output, which destroys nothing else."""

from pathlib import Path

import numpy as np
import pytest

from edgepool import Error
from edgepool.jobs.flow import save
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.target import Target

FORM = ResultForm(("y",), count=1)
TABLE = "a,b\n1,2\n"


def result(value):
    return Batch(np.arange(1), {"y": np.array([value])})


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_writer_is_refused(lines, overwrite):
    def batches():
        with pytest.raises(Error, match="Another run is writing"):
            save(Target(Path("out.jsonl"), overwrite), FORM, None, [result(2)], overwrite)
        yield result(1)

    save(Target(Path("out.jsonl"), overwrite), FORM, None, batches(), overwrite)
    assert lines("out.jsonl") == [{"id": 0, "outputs": {"y": 1}}]
    assert [path.name for path in Path().iterdir()] == ["out.jsonl"]


def test_a_writer_that_comes_just_too_late_is_refused(lines):
    late = Target(Path("out.jsonl"), False)
    save(Target(Path("out.jsonl"), False), FORM, None, [result(1)], False)
    with pytest.raises(Error, match="exists"):
        save(late, FORM, None, [result(2)], False)
    assert lines("out.jsonl") == [{"id": 0, "outputs": {"y": 1}}]


@pytest.mark.parametrize(
    "arguments",
    [
        "t.csv -o o.csv --trace t.csv",
        "t.csv -o o.csv --trace link.csv",
        "t.csv -o o.csv --trace model.onnx",
        "t.csv -o o.csv --trace o.csv",
        "t.csv -o o.csv --trace o.csv.resume",
        "t*.csv -o t.csv --overwrite",
        "link.csv -o t.csv --overwrite",
        "t.csv -o labels.csv --overwrite --top-k 1 --labels labels.csv",
        "o.csv.errors.jsonl --column a,b -o o.csv",
    ],
)
def test_no_file_that_a_job_reads_is_written(run, identity, arguments):
    path = identity(2)
    Path("t.csv").write_text(TABLE)
    Path("link.csv").symlink_to("t.csv")
    Path("labels.csv").write_text("cat\ndog\n")
    Path("o.csv.errors.jsonl").write_text('{"a": 1, "b": 2}\n')
    before = {file: file.read_bytes() for file in Path().iterdir()}
    message = run(path, *arguments.split(), expect=2).message
    assert "another name" in message or "also an input" in message
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_trace_replaces_a_trace(run, identity):
    Path("t.csv").write_text(TABLE)
    for _ in range(2):
        run(identity(2), "t.csv", "-o", "o.csv", "--overwrite", "--trace", "trace.json")
    assert Path("trace.json").read_text().count("traceEvents") == 1
