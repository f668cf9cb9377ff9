"""Jobs that 0.1.0 was interrupted in resume, unless their rows are now read otherwise.

0.1.0 wrote the journals in `cases/format_1` for these jobs, and stopped after its first rows.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from edgepool.inputs import array_files

COUNT = 9000
"""Enough rows for several chunks of each format."""

VERSION = b"128 1 1"
"""Stands for the size and times of every array file, here and when the journals were made."""

NUMBERS = [(n * 7919 % 1000 / 7, -(n % 13) / 3) for n in range(COUNT)]
TEXTS = [" ".join(["red", "blue", "green"][: n % 3 + 1] * (n % 7 + 1)) for n in range(COUNT)]
BAD = {3: "x,1", 4000: "1", 4001: "", 8000: "1,2,3", 8001: "1e39,1", 8002: "1,2,,"}
PLAIN = [f"{a},{b}" for a, b in NUMBERS]
KEYED = [f'"k\n{n}";{a};{b}'.replace(".", ",") for n, (a, b) in enumerate(NUMBERS)]
OBJECTS = [json.dumps({"k": n, "x": row}) for n, row in enumerate(NUMBERS)]

SAME = {
    "plain.csv": (["a,b", *PLAIN], []),
    "keyed.csv": (["Title", "k;a;b", *KEYED], ["--id-column=k"]),
    "failed.csv": ([BAD.get(n, line) for n, line in enumerate(PLAIN)], []),
    "rows.jsonl": ([*OBJECTS, '{"x', "[]", '{"k": 1}'], ["--id-column=k"]),
    "rows.parquet": (None, ["--id-column=k"]),
    "rows.npy": (None, []),
    "text.txt": ([*TEXTS, "", "red"], ["--embed=mean"]),
    "text.csv": (["k,t", *map("{0},{0}".format, TEXTS)], ["--embed=mean", "--column=t"]),
}
CHANGED = {
    "units.csv": (["a,b", "1,%", *PLAIN[:50]], ["--column=a,b"]),
    "text_return.txt": (["red\rblue", *TEXTS[:50]], ["--embed=mean"]),
}


def write_job(name):
    """Writes the input, and gives the job's arguments."""
    lines, options = (SAME | CHANGED)[name]
    if lines:
        Path(name).write_bytes("\r\n".join(lines).encode())
    elif name.endswith(".npy"):
        Path("shards").mkdir()
        np.save(name := f"shards/{name}", NUMBERS)
    else:
        pq.write_table(pa.table({"k": TEXTS * 2, "x": NUMBERS * 2}), name, row_group_size=7000)
    return ["text.onnx" if name.startswith("text") else "numbers.onnx", name, *options]


@pytest.fixture
def interrupted(cases, monkeypatch):
    def interrupted(name):
        monkeypatch.setattr(array_files, "file_version", lambda status: VERSION)
        shutil.copytree(cases / "format_1", ".", dirs_exist_ok=True)
        Path(f"{name}.resume").rename("out.npz.resume")
        return write_job(name)

    return interrupted


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows_resume(run, interrupted, name):
    job, code = interrupted(name), 3 if name in ("failed.csv", "rows.jsonl", "text.txt") else 0
    assert run(*job, "-o", "out.npz", expect=code).summary["resumed"] > 0
    run(*job, "-o", "fresh.npz", expect=code)
    np.testing.assert_equal(dict(np.load("out.npz")), dict(np.load("fresh.npz")))


@pytest.mark.parametrize("name", CHANGED)
def test_rows_that_are_now_read_otherwise_are_refused(run, interrupted, name):
    assert "inputs have changed" in run(*interrupted(name), "-o", "out.npz", expect=2).message


def test_a_shard_that_could_be_another_is_refused(run, interrupted):
    job = interrupted("rows.npy")
    np.save("shards/other.npy", NUMBERS[::-1])
    assert "inputs have changed" in run(*job, "-o", "out.npz", expect=2).message
