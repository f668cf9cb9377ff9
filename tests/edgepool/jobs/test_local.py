"""Overlap in one process, and the choice between its CPU and its GPU."""

import io
import itertools
import math
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

import edgepool
from edgepool.jobs import lanes, local
from edgepool.ops.errors import DeviceError
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.driver.device import OpenCLDevice
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.row_axis import Leave
from edgepool.ops.rows.stage import StageRunner
from edgepool.ops.rows.step_process import StepProcess


def doubling(*shape):
    graph = edgepool.Graph()
    x = graph.input("x", ["rows", *shape])
    graph.output("y", graph.activation(x, "Linear", 2.0))
    return graph


def png(level):
    Image.new("RGB", (9, 7), (level, 0, 255 - level)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def backends_used(pipeline):
    (opened,) = pipeline._engine._opened.values()
    return {x for lane in (opened.own, opened.gpu) if lane for x in lane.runners[0].executor.used}


ROWS = np.arange(300, dtype=np.float32).reshape(100, 3)


@pytest.mark.parametrize(("threads", "overlaps"), [(1, False), (2, True)])
def test_only_several_cores_compute_beside_the_callers_thread(monkeypatch, threads, overlaps):
    seen, run = set(), StageRunner.run
    monkeypatch.setattr(StageRunner, "run", lambda *x: seen.add(threading.get_ident()) or run(*x))
    pipeline = edgepool.Pipeline(doubling(3), backends="reference", threads=threads, batch_size=8)
    np.testing.assert_array_equal(pipeline(ROWS)["y"], 2 * ROWS)
    assert (threading.get_ident() not in seen) == overlaps


def test_a_batch_that_runs_out_of_memory_beside_others_loses_only_the_row_that_never_fits(
    monkeypatch,
):
    run = StageRunner.run

    def short_of_memory(runner, batch):
        if threading.current_thread() is not threading.main_thread() or 41 in batch.rows:
            raise MemoryError
        return run(runner, batch)

    monkeypatch.setattr(StageRunner, "run", short_of_memory)
    pipeline = edgepool.Pipeline(doubling(3), backends="reference", threads=2, batch_size=8)
    results = pipeline(ROWS, partial=True)
    np.testing.assert_array_equal(results["y"], 2 * np.delete(ROWS, 41, 0))
    assert "out of memory" in results.failures[41]


def test_few_batches_overtake_one_that_stalls(monkeypatch):
    started, all_started = [], threading.Event()

    def stalling(lane, work, batch):
        started.append(batch.rows[0])
        if len(started) == len(ROWS):
            all_started.set()
        if batch.rows[0] == 0:
            all_started.wait(0.5)
            started.append("ended")
        return work(batch)

    monkeypatch.setattr(lanes.Lane, "timed", stalling)
    monkeypatch.setattr(local, "_MOST_EARLY_BYTES", 5000)
    pipeline = edgepool.Pipeline(doubling(3), backends="reference", threads=2, batch_size=1)
    assert [record["id"] for record in pipeline.stream(ROWS)] == list(range(len(ROWS)))
    assert started.index("ended") <= 6


def test_many_cores_decode_for_a_device_in_processes_with_the_same_results():
    photos = [*map(png, range(40)), b"no photo", *map(png, range(40, 70))]
    options = {"preprocess": "raw", "batch_size": 32}
    alone = edgepool.Pipeline(doubling(3, 4, 4), backends="reference", threads=1, **options)
    many = edgepool.Pipeline(doubling(3, 4, 4), backends="opencl", threads=7, **options)
    expected = alone(photos, partial=True)
    for _ in range(2):
        results = many(photos, partial=True)
        np.testing.assert_array_equal(results["y"], expected["y"])
        assert results.failures == expected.failures != {}
        decoders = [x for x in psutil.Process().children() if "step_process" in str(x.cmdline())]
        assert decoders
        assert os.getpgrp() not in {os.getpgid(x.pid) for x in decoders}  # Ctrl-C spares them.
        for decoder in decoders:  # The second round must do without these.
            decoder.kill()
    many(photos, partial=True)
    many.close()
    assert not [x for x in psutil.Process().children() if "step_process" in str(x.cmdline())]


def test_a_decoding_process_works_whatever_the_program_has_set(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path("lib")])
    socket.setdefaulttimeout(1e-3)
    try:
        process = StepProcess()
    finally:
        socket.setdefaulttimeout(None)
    done = process.apply(Leave(("x",)), Batch(np.arange(100), {"x": ROWS[:, np.newaxis]}))
    np.testing.assert_array_equal(done.columns["x"], ROWS)


def test_a_script_may_end_while_its_thread_runs_photos(identity):
    Path("a.png").write_bytes(png(1))
    Path("script.py").write_text(f"""
import threading, edgepool
pipeline = edgepool.Pipeline(
    {str(identity(3, 4, 4))!r}, preprocess="raw", backends="reference", threads=2, batch_size=4
)
pipeline(["a.png"] * 9)
def work():
    threading.main_thread().join()
    print(len(pipeline(["a.png"] * 9).ids), len(list(pipeline.stream(iter(["a.png"] * 9)))))
threading.Thread(target=work).start()
""")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("9 9\n", "")


def test_threads_share_a_pipeline():
    pipeline = edgepool.Pipeline(doubling(3), backends="reference", threads=2, batch_size=8)
    with ThreadPoolExecutor(4) as callers:
        for n, results in enumerate(callers.map(pipeline, [ROWS + n for n in range(8)])):
            np.testing.assert_array_equal(results["y"], 2 * (ROWS + n))


@pytest.mark.parametrize(
    ("method", "good_calls"), [("__init__", 0), ("allocate", 0), ("launch", 3)]
)
def test_a_gpu_that_fails_unasked_loses_no_row(monkeypatch, caplog, method, good_calls):
    calls, works = itertools.count(), getattr(OpenCLDevice, method)

    def failing(*given):
        if next(calls) >= good_calls:
            raise DeviceError("The device is lost.")
        return works(*given)

    monkeypatch.setattr(OpenCLDevice, method, failing)
    monkeypatch.setattr(OpenCLBackend, "is_present", lambda: True)
    monkeypatch.setattr(local, "WORTH_A_GPU_SECONDS", 0)
    monkeypatch.setattr(lanes, "HEAD_START_SECONDS", math.inf)
    pipeline = edgepool.Pipeline(doubling(3), batch_size=8)
    np.testing.assert_array_equal(pipeline(ROWS)["y"], 2 * ROWS)
    assert "Taking opencl out of use" in caplog.text


@pytest.mark.parametrize(
    ("worth", "named", "used"),
    [(0, None, "opencl"), (math.inf, None, "neon"), (0, "neon", "neon")],
)
def test_a_long_job_goes_to_the_gpu_unless_backends_are_named(monkeypatch, worth, named, used):
    monkeypatch.setattr(OpenCLBackend, "is_present", lambda: True)  # Here the device may be a CPU.
    monkeypatch.setattr(local, "WORTH_A_GPU_SECONDS", worth)
    monkeypatch.setattr(lanes, "HEAD_START_SECONDS", math.inf)
    pipeline = edgepool.Pipeline(doubling(3), backends=named, batch_size=8)
    np.testing.assert_array_equal(pipeline(ROWS)["y"], 2 * ROWS)
    assert backends_used(pipeline) == {used}


def test_the_cpu_shares_a_job_that_keeps_the_gpu_busy(monkeypatch):
    cpu_started, timed = threading.Event(), lanes.Lane.timed

    def busy_until_the_cpu_starts(lane, work, batch):
        if lane.is_on_device:
            assert cpu_started.wait(60)
        cpu_started.set()
        return timed(lane, work, batch)

    monkeypatch.setattr(lanes.Lane, "timed", busy_until_the_cpu_starts)
    monkeypatch.setattr(OpenCLBackend, "is_present", lambda: True)
    monkeypatch.setattr(local, "WORTH_A_GPU_SECONDS", 0)
    monkeypatch.setattr(lanes, "HEAD_START_SECONDS", 0)
    pipeline = edgepool.Pipeline(doubling(3), threads=1, batch_size=4)
    np.testing.assert_array_equal(pipeline(ROWS)["y"], 2 * ROWS)
    assert backends_used(pipeline) == {"opencl", "neon"}


@pytest.mark.parametrize(
    ("gpu_pace", "is_backed_up", "expected"),
    [
        (0.0002, True, ["gpu"]),
        (0.02, True, ["gpu", "cpu"]),
        (0.02, False, ["gpu"]),
        (0.5, True, ["cpu", "gpu"]),
        (math.inf, True, ["cpu", "gpu"]),
    ],
)
def test_cores_compute_only_if_they_keep_the_gpu_busy_and_are_not_far_slower(
    gpu_pace, is_backed_up, expected
):
    cpu = SimpleNamespace(name="cpu", pace=0.05, usual_pace=0.1)
    gpu = SimpleNamespace(name="gpu", pace=gpu_pace, is_on_device=True, opened_at=-math.inf)
    gpu.runners = [SimpleNamespace(is_backed_up=is_backed_up)]
    assert [lane.name for lane in lanes.paying(cpu, gpu)] == expected


@pytest.mark.parametrize(("width", "first"), [(3, 16), (2**17, 4), (2**20, 1)])
def test_the_first_batch_of_tensors_is_as_large_as_is_safe(monkeypatch, width, first):
    sizes, run = [], StageRunner.run
    monkeypatch.setattr(StageRunner, "run", lambda *x: sizes.append(len(x[1])) or run(*x))
    pipeline = edgepool.Pipeline(doubling(width), backends="reference", threads=1)
    pipeline(np.zeros((first + 1, width), np.float32))
    assert sizes == [first, 1]
