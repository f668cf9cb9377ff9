"""A real broker and real workers, started as a user starts them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import redis

import edgepool
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.server import server_program
from edgepool.scheduler.errors import Unavailable
from edgepool.scheduler.processes import die_with_parent

EDGEPOOL = [sys.executable, "-m", "edgepool"]
SCRIPTED = [sys.executable, str(Path(__file__).with_name("scripted_worker.py"))]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.05)
    return value


def script(count, seconds=0.0, faults=None, width=4):
    """Rows for `doubling_model` on a scripted worker."""
    rows = np.zeros((count, width), np.float32)
    rows[:, 0], rows[:, 1], rows[:, 3] = np.arange(count), seconds, np.sqrt(np.arange(count))
    for row, fault in (faults or {}).items():
        rows[row, 2] = fault
    return rows


def doubling_model(path):
    """y = 2 * script + 1, in two workloads."""
    text = """<ir_version: 8, opset_import: ["": 17]>
        doubling (float[rows, width] script) => (float[rows, width] y) <float one = {1}> {
            twice = Add(script, script)
            y = Add(twice, one)
        }"""
    onnx.save(onnx.parser.parse_model(text), path)
    return str(path)


def faketime(folder, seconds):
    """A prefix for the broker that sets its Redis's clock this far ahead, until `set_clock`."""
    set_clock(folder, seconds)
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    (wrapper := folder / "redis-server").write_text(
        # The C library comes before jemalloc, whose start would deadlock with libfaketime's.
        f"""#!/bin/sh
        export FAKETIME_TIMESTAMP_FILE={folder}/clock FAKETIME_NO_CACHE=1 DONT_FAKE_MONOTONIC=1
        LD_PRELOAD='{library} libc.so.6' exec {server_program()} "$@"
        """
    )
    wrapper.chmod(0o755)
    return ["env", f"PATH={folder}:{os.environ['PATH']}"]


def set_clock(folder, seconds):
    (folder / "next-clock").write_text(f"{seconds:+d}\n")
    (folder / "next-clock").replace(folder / "clock")


def signal_tree(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def kernel_processes(worker):
    """The children of a worker's slots."""
    return [child for slot in psutil.Process(worker.pid).children() for child in slot.children()]


class Cluster:
    def __init__(self, folder, *broker_options, prefix=()):
        self.folder = Path(folder)
        self.model = doubling_model(self.folder / "doubling.onnx")
        self._processes = []
        self._broker_command = [*prefix, *EDGEPOOL, "broker", *broker_options]
        self.url = self.pool = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.pool:
            self.pool.close()
        for process in self._processes:
            self.kill(process)

    def start(self, command, name, env=None, stdout=None):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdout=stdout or log,
                stderr=log,
                text=True,
                env={**os.environ, "EDGEPOOL_URL": self.url or "", **(env or {})},
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        self._processes.append(process)
        return process

    def kill(self, process):
        if process.returncode is None:
            signal_tree(process, signal.SIGKILL)
            process.wait()
        if process.stdout:
            process.stdout.close()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start_broker(self):
        port = Address.of(self.url).port if self.url else 0
        command = [*self._broker_command, "--port", port, "--data", self.folder / "data"]
        self.broker = self.start(command, "broker", stdout=subprocess.PIPE)
        url = self.broker.stdout.readline().strip()
        assert url.startswith("redis"), self.log("broker")
        self.use(url)
        return self

    def use(self, url):
        address = Address.of(url)
        self.url, self.pool = url, self.pool or edgepool.Pool(url)
        self.redis = redis.Redis.from_url(address.server_url, **address.tls_options)

    def worker(self, name, *options, backends="reference", env=None, prefix=(), wait=True):
        command = [*prefix, *SCRIPTED, "worker", "--name", name, "--threads", 1, *options]
        env = {"RAN": str(self.folder / f"{name}.ran"), **(env or {})}
        process = self.start([*command, "--backends", backends], name, env)
        if wait:
            wait_for(lambda: name in self.names() or process.poll() is not None, 300)
            assert process.poll() is None, self.log(name)
        return process

    def workers(self, *names, options=()):
        processes = [self.worker(name, *options, wait=False) for name in names]
        wait_for(lambda: set(names) <= set(self.names()))
        return processes

    def names(self):
        with contextlib.suppress(Unavailable):
            return [worker["name"] for worker in self.pool.workers()]
        return []

    def ran(self, name="*"):
        """The rows that tasks have started on, with repeats."""
        files = self.folder.glob(f"{name}.ran")
        return [int(line) for file in files for line in file.read_text().split()]

    def submit(self, rows, **options):
        return self.pool.submit(self.model, {"script": rows}, **options)

    def start_run(self, rows, *options):
        """`edgepool run` in the background. The same rows make the same command."""
        if not (self.folder / "rows.npy").exists():
            np.save(self.folder / "rows.npy", rows)
        arguments = [self.model, self.folder / "rows.npy", "-o", self.folder / "out.npz", "--json"]
        return self.start([*EDGEPOOL, "run", *arguments, *options], "run", stdout=subprocess.PIPE)

    def finish_run(self, process, rows):
        """Checks every value, and gives the summary."""
        printed = process.communicate(timeout=180)[0]
        assert process.returncode == 0, self.log("run")
        with np.load(self.folder / "out.npz") as out:
            np.testing.assert_array_equal(out["y"], 2 * rows + 1)
        return json.loads(printed)

    def command(self, *arguments, code=0):
        return command(*arguments, code=code, env={"EDGEPOOL_URL": self.url})

    def leftovers(self):
        """Keys other than those of live slots and of jobs' summaries."""
        kept = {
            "pool",
            "slots",
            "slot",
            "queues",
            "queue",
            "priorities",
            "jobs",
            "refused",
            "absent",
        }
        summary = [], ["tally"], ["failures"], ["names"]
        names = [key.decode().split(":")[1:] for key in self.redis.scan_iter()]
        return [
            name
            for name in names
            if name[0] not in kept and not (name[0] == "job" and name[2:] in summary)
        ]


def command(*arguments, code=0, env=None, cwd=None):
    done = subprocess.run(
        [*EDGEPOOL, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done
