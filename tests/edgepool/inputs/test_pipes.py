"""Pipes give the rows that the same bytes give in a file."""

import io
import os
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from edgepool.inputs.kinds import checked_paths
from edgepool.inputs.tables.opening import Tables
from edgepool.inputs.texts import texts_in_tables
from edgepool.options import JobOptions

ROWS = np.random.default_rng(0).integers(0, 1000, (20_000, 2)).astype(np.float32) / 4
WRITERS = {
    "csv": lambda file: np.savetxt(file, ROWS, "%g", ",", header="a,b", comments=""),
    "jsonl": lambda file: np.savetxt(file, ROWS, '{"x": [%g, %g]}'),
    "parquet": lambda file: pq.write_table(pa.table({"a": ROWS[:, 0], "b": ROWS[:, 1]}), file),
    "npy": lambda file: np.save(file, ROWS),
    "npz": lambda file: np.savez(file, x=ROWS),
}


def content(kind):
    WRITERS[kind](file := io.BytesIO())
    return file.getvalue()


def command(model, *arguments, **keywords):
    argv = [sys.executable, "-m", "edgepool", "run", model, *arguments, "--backends=reference"]
    return subprocess.run(argv, capture_output=True, check=False, **keywords)


def pipe_of(data):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[data], daemon=True).start()
    return "pipe"


@pytest.mark.parametrize("kind", WRITERS)
def test_a_named_pipe_of_any_format(run, identity, kind):
    run(identity(2), pipe_of(content(kind)), "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], ROWS)


@pytest.mark.parametrize("name", ["a.png", "list", "a.tar", "a.tar.gz"])
def test_photos_from_a_pipe(run, identity, name):
    Image.new("L", (4, 4), 7).save("a.png")
    Path("list").write_text("a.png\n")
    for packed, mode in {"a.tar": "w", "a.tar.gz": "w:gz"}.items():
        with tarfile.open(packed, mode) as archive:
            archive.add("a.png")
    run(identity(1, 1, 1), pipe_of(Path(name).read_bytes()), "--preprocess=raw", "-o", "out.npz")
    assert np.load("out.npz")["y"].ravel().tolist() == [7]


def test_lines_of_text_from_a_pipe():
    tables = Tables(checked_paths(pipe_of(b"red, blue\n{green}\n")), JobOptions())
    (chunk,) = texts_in_tables(tables, JobOptions())
    assert chunk.entries == ["red, blue", "{green}"]


def test_a_message_names_the_descriptor_of_a_process_substitution(refusal, identity):
    reading, writing = os.pipe()
    os.write(writing, b"a,b,c\n1,2,3\n")
    os.close(writing)
    assert f"a row of /dev/fd/{reading} has 3" in refusal(identity(2), f"/dev/fd/{reading}")
    os.close(reading)


def test_standard_input(identity):
    done = command(identity(2), "-", "-o", "out.npz", input=content("csv"))
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load("out.npz")["y"], ROWS)


def test_the_output_may_not_be_the_file_behind_standard_input(identity):
    Path("rows.csv").write_bytes(content("csv"))
    with open("rows.csv", "rb") as file:
        done = command(identity(2), "-", "-o", "rows.csv", "--overwrite", stdin=file)
    assert b"also an input" in done.stderr
    assert Path("rows.csv").read_bytes() == content("csv")
