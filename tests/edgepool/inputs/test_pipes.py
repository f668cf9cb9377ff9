"""Pipes give the rows that the same bytes give in a file."""

import io
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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


@pytest.mark.parametrize("kind", WRITERS)
def test_a_named_pipe_of_any_format(run, identity, kind):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[content(kind)], daemon=True).start()
    run(identity(2), "pipe", "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], ROWS)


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
