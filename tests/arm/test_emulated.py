"""Real Neon code under qemu."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgepool
from tests.support.cluster import Cluster, wait_for

pytestmark = [pytest.mark.arm, pytest.mark.timeout(1500)]
CHECKOUT = Path(__file__).parents[2]
CORES = {"cortex-a53": "neon", "cortex-a76": "neon-dot", "max,sve=off,pauth=off": "neon-i8mm"}


@pytest.fixture(scope="module")
def suites(arm_python, tmp_path_factory):
    """The kernel suite on each core, side by side: the process, and its folder."""
    native = tmp_path_factory.mktemp("native") / "python"
    native.write_text(f'#!/bin/sh\nunset PYTHONHOME PYTHONPATH\nexec "{sys.executable}" "$@"\n')
    native.chmod(0o755)
    command = [arm_python, "-m", "pytest", "-qx", "-k", "neon"]
    command += ["-p", "tests.arm.native_compiler", "-p", "no:cacheprovider"]
    started = {}
    for core, instruction_set in CORES.items():
        folder = tmp_path_factory.mktemp(instruction_set)
        # i8mm changes only how bytes are multiplied.
        tests = "tests/ops/kernels/" + "test_integers.py" * (instruction_set == "neon-i8mm")
        settings = {"QEMU_CPU": core, "NATIVE_PYTHON": native, "EDGEPOOL_CACHE": folder}
        environment = {"EDGEPOOL_TEST_EXAMPLES": "10", **os.environ, **settings}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*command, tests], cwd=CHECKOUT, env=environment, stdout=log, stderr=log
            )
        started[core] = process, folder
    yield started
    for process, _ in started.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize(("core", "instruction_set"), CORES.items())
def test_kernel_suite(suites, core, instruction_set):
    process, folder = suites[core]
    assert process.wait() == 0, (folder / "log").read_text()[-4000:]
    assert [path.name for path in (folder / "neon").iterdir()] == [instruction_set]


def test_an_arm_worker_beside_a_native_one(arm_python, tmp_path):
    """The Arm worker compiles for itself. Each takes the job alone, and then they share it."""
    rng, graph = np.random.default_rng(0), edgepool.Graph()
    weights = rng.standard_normal((4, 3, 3, 4), np.float32)
    x = graph.convolution(graph.input("x", [1, 6, 6, 4]), weights, layout="NHWC", activation="ReLu")
    graph.output("y", graph.l2_normalization(x, layout="NHWC"))
    rows = {"x": rng.standard_normal((600, 6, 6, 4), np.float32)}
    expected = edgepool.Session(graph, "reference").map(rows)["y"]
    with Cluster(tmp_path) as cluster:
        cluster.start_broker()
        for name, python in (("arm", arm_python), ("native", sys.executable)):
            options = ["--name", name, "--tag", name, "--backends", "neon", "--threads", 1]
            cluster.start([python, "-m", "edgepool", "worker", *options], name)
        wait_for(lambda: cluster.names() == ["arm", "native"], 900)
        for tags in (["arm"], ["native"], []):
            job = cluster.pool.submit(graph, rows, require=tags, batch_size=2 if not tags else 300)
            np.testing.assert_allclose(job.result()["y"], expected, atol=1e-5)
            assert sorted(job.status()["workers"]) == (tags or ["arm", "native"])
        assert "neon-dot" in str(cluster.pool.workers()[0])
