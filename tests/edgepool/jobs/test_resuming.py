"""Kills, full disks, changed inputs and second tries, on real processes."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROWS = np.arange(20_000 * 8, dtype=np.float32).reshape(-1, 8)
JOB = "model.onnx", "rows.npy", "-o", "out.npz"
COMMAND = [sys.executable, "-m", "edgepool", "run", "--backends=reference", "--json"]
JOURNAL = Path("out.npz.resume")


@pytest.fixture
def scaling(model):
    def scaling(factor):
        nodes, constants = [("Mul", ["x", "f"], "y")], {"f": np.float32(factor)}
        return model({"x": ("float32", ["n", 8])}, nodes, constants=constants)

    scaling(2)
    np.save("rows.npy", ROWS)
    return scaling


@pytest.fixture
def midway(scaling):
    """A job that is frozen after it has saved some rows."""
    with subprocess.Popen([*COMMAND, *JOB, "--batch-size=1"], stderr=subprocess.PIPE) as process:
        while not (JOURNAL.exists() and JOURNAL.stat().st_size > 20_000):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        yield process
        process.kill()


@pytest.fixture
def killed(midway):
    midway.kill()
    midway.wait()


def assert_done(factor=2, rows=ROWS):
    np.testing.assert_array_equal(np.load("out.npz")["y"], rows * factor)
    assert sorted(os.listdir()) == ["model.onnx", "out.npz", "rows.npy"]


@pytest.mark.parametrize("tail", [b"", bytes(4096), b"\x40\0\0\0\0\0\0\0torn"])
def test_a_killed_job_redoes_only_what_was_not_saved(run, killed, tail):
    assert not Path("out.npz").exists()
    with JOURNAL.open("ab") as file:
        file.write(tail)
    summary = run(*JOB, "--batch-size=100").summary
    assert 50 < summary["resumed"] < len(ROWS)
    assert summary["tasks"] == -(-(len(ROWS) - summary["resumed"]) // 100)
    assert_done()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_is_tidy(run, midway, number):
    assert "Another run is writing" in run(*JOB, expect=2).message
    midway.send_signal(number)
    midway.send_signal(signal.SIGCONT)
    assert midway.wait() == 130
    assert b"Traceback" not in midway.stderr.read()
    assert run(*JOB, "--overwrite").summary["resumed"] > 0
    assert_done()


@pytest.mark.slow
def test_an_output_that_appears_meanwhile_is_not_replaced(run, midway):
    Path("out.npz").write_text("precious")
    midway.send_signal(signal.SIGCONT)
    assert midway.wait() == 1
    assert Path("out.npz").read_text() == "precious"
    assert run(*JOB, "--overwrite").summary["resumed"] == len(ROWS)
    assert_done()


def test_changes_are_never_mixed_in(run, scaling, killed):
    saved = JOURNAL.read_bytes()
    assert "the options have changed" in run(*JOB, "--top-k=1", expect=2).message
    assert "the inputs have changed" in run(*JOB, "--limit=19999", expect=2).message
    scaling(3)
    assert "the model" in run(*JOB, expect=2).message
    scaling(2)
    times = os.stat("rows.npy")
    np.save("rows.npy", -ROWS)
    os.utime("rows.npy", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "the inputs have changed" in run(*JOB, expect=2).message
    assert JOURNAL.read_bytes() == saved
    assert run(*JOB, "--overwrite").summary["resumed"] == 0
    assert_done(rows=-ROWS)


@pytest.mark.parametrize(("out", "room"), [("out.npz", 100_000), ("out.jsonl", 1_000_000)])
def test_a_full_disk_keeps_the_finished_rows(run, scaling, out, room):
    """The journal fills the first, and the output the second."""
    job = *JOB[:3], out

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = subprocess.run([*COMMAND, *job], capture_output=True, text=True, preexec_fn=limit)
    assert done.returncode == 1
    assert "finished rows are kept" in done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(os.listdir()) == ["model.onnx", f"{out}.resume", "rows.npy"]
    assert run(*job).summary["resumed"] >= (1000 if out == "out.npz" else len(ROWS))


def test_a_journal_of_the_first_version_still_opens(cases):
    from edgepool.outputs.journal import Journal

    with open(cases / "version_1.resume", "rb", buffering=0) as file:
        journal = Journal(file)
        journal.load()
        (batch,) = journal.in_order()
    assert batch.rows.tolist() == [0, 2]
    assert batch.columns["y"].tolist() == [[1, 2], [5, 6]]
    assert list(batch.failures) == [1]


def peak_megabytes(*arguments):
    """The child reports its own peak, since what `wait` gives includes this process's."""
    script = (
        "import atexit; from edgepool.cli import main; "
        "atexit.register(lambda: print(open('/proc/self/status').read())); main()"
    )
    command = [sys.executable, "-c", script, *COMMAND[3:], *arguments]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(out.partition("\n")[0])["rows"], int(out.split("VmHWM:")[1].split()[0]) / 1024


@pytest.mark.parametrize(("name", "out"), [("rows.npy", "npz"), ("rows.csv", "jsonl")])
def test_memory_stays_flat(identity, name, out):
    path, peaks = identity(32 if out == "npz" else 3), {}
    for count in (10_000, 1_000_000):
        np.lib.format.open_memmap("rows.npy", "w+", np.float32, (count, 32))
        Path("rows.csv").write_text("key,a,b,c\n" + "some key,1.5,2.5,3.5\n" * count)
        keys = ["--id-column=key"] if out == "jsonl" else []
        rows, peaks[count] = peak_megabytes(path, name, *keys, "-o", f"{count}.{out}")
        assert rows == count
    assert peaks[1_000_000] < peaks[10_000] + 20
