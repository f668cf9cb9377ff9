"""`--workers N` and `Pool.local`, on real kernels."""

import contextlib
import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest

import edgepool
from tests.support.cluster import EDGEPOOL, command, doubling_model, script, wait_for


def marked_processes(mark):
    """Redis overwrites its environment with its title, so it is known by its folder instead."""
    return [pid for pid in psutil.pids() if folder_of(pid) == str(mark)]


def folder_of(pid):
    with contextlib.suppress(OSError):  # The process has just ended.
        return os.readlink(f"/proc/{pid}/cwd")


@pytest.fixture
def folders(tmp_path):
    for name in ("cwd", "temporary"):
        (tmp_path / name).mkdir()
    return tmp_path / "cwd", tmp_path / "temporary"


def test_mnist_scores_through_the_pool(data, fast_backend):
    with np.load(data / "corpus/data/mnist_1000.npz") as digits:
        rows, labels = (digits["x"] / 255).astype(np.float32)[:, np.newaxis], digits["y"]
    model = data / "corpus/models/mnist.onnx"
    with edgepool.Pool.local(workers=2, backends=fast_backend) as pool:
        for split in ("auto", "workload"):
            job = pool.submit(model, {"Input3": rows}, backends=fast_backend, split=split)
            (scores,) = job.result().values()
            assert (scores.argmax(axis=1) == labels).sum() == 994
            assert {b for w in job.status()["workers"].values() for b in w["backends"]} == {
                fast_backend
            }


def test_a_run_leaves_no_process_or_file(tmp_path, folders):
    cwd, temporary = folders
    rows = script(64)
    np.save(tmp_path / "rows.npy", rows)
    arguments = [doubling_model(tmp_path / "m.onnx"), tmp_path / "rows.npy", "--workers", 2]
    done = command(
        "run", *arguments, "-o", "out.npz", "--json", cwd=cwd, env={"TMPDIR": str(temporary)}
    )
    np.testing.assert_array_equal(np.load(cwd / "out.npz")["y"], 2 * rows + 1)
    assert set(json.loads(done.stdout)["workers"]) == {"local-1", "local-2"}
    assert marked_processes(cwd) == []
    assert [path.name for path in (*cwd.iterdir(), *temporary.iterdir())] == ["out.npz"]


@pytest.mark.parametrize(
    ("how", "processes"), [(signal.SIGINT, 3), (signal.SIGINT, 7), (signal.SIGKILL, 7)]
)
def test_an_interrupted_run_leaves_no_process(tmp_path, folders, how, processes):
    cwd, _ = folders
    np.save(tmp_path / "rows.npy", script(200_000))
    arguments = [doubling_model(tmp_path / "m.onnx"), tmp_path / "rows.npy", "-o", "out.npz"]
    options = ["--workers", "2", "--batch-size", "1", "--backends", "reference"]
    run = subprocess.Popen(
        [*EDGEPOOL, "run", *arguments, *options], cwd=cwd, stderr=subprocess.PIPE
    )
    wait_for(lambda: len(marked_processes(cwd)) >= processes)
    run.send_signal(how)
    assert b"Traceback" not in run.communicate()[1]
    if how == signal.SIGINT:
        assert (run.returncode, marked_processes(cwd)) == (130, [])
    wait_for(lambda: not marked_processes(cwd))


def test_a_pool_that_cannot_start_says_why(tmp_path):
    np.save(tmp_path / "rows.npy", script(1))
    run = ["run", doubling_model(tmp_path / "m.onnx"), tmp_path / "rows.npy", "--workers", 1]
    run += ["-o", tmp_path / "out.npz"]
    assert "install redis-server" in command(*run, code=2, env={"PATH": str(tmp_path)}).stderr
    no_driver = {"OCL_ICD_VENDORS": str(tmp_path)}
    assert "OpenCL" in command(*run, "--backends", "opencl", code=2, env=no_driver).stderr


def test_a_closed_pool_says_so(tmp_path):
    with edgepool.Pool.local(backends="reference") as pool:
        job = pool.submit(doubling_model(tmp_path / "m.onnx"), {"script": script(1)})
    with pytest.raises(edgepool.Error, match="closed"):
        job.result()


def test_a_redis_dump_in_the_users_folder_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "dump.rdb").write_text("of another Redis")
    monkeypatch.chdir(tmp_path)
    with edgepool.Pool.local(backends="reference") as pool:
        assert len(pool.workers()) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["of another Redis"]


def test_closing_a_pool_prints_nothing(capfd):
    with edgepool.Pool.local(workers=4, backends="reference"):
        pass
    assert capfd.readouterr().err == ""
