"""Boards in network namespaces of their own, joined over TLS."""

import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.cluster import EDGEPOOL, script, wait_for
from tests.support.network import Network

ARM_PYTHON = Path(__file__).parents[3] / "build" / "arm" / "python"


def test_the_task_of_a_board_that_is_cut_off_runs_elsewhere(tmp_path):
    with Network(["near", "far"]) as network, network.cluster(tmp_path) as cluster:
        cluster.worker("far", env={"SLOWNESS": "20"}, prefix=network.inside("far"))
        rows = script(1, seconds=0.1)
        job = cluster.submit(rows)
        wait_for(cluster.ran)
        network.cut("far")
        struck = time.monotonic()
        cluster.worker("near", prefix=network.inside("near"))
        wait_for(lambda: cluster.ran("near"))
        assert time.monotonic() - struck < 10
        wait_for(lambda: job.status()["state"] == "done")
        network.mend("far")
        wait_for(lambda: "ignored" in cluster.log("far") and "far" in cluster.names())
        np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
        assert list(job.status()["workers"]) == ["near"]

        cluster.pool.drain("near")
        np.testing.assert_array_equal(cluster.submit(rows).result()["y"], 2 * rows + 1)
        assert cluster.leftovers() == []


@pytest.mark.slow
def test_three_boards_one_of_them_arm_join_as_the_manual_says(tmp_path):
    assert ARM_PYTHON.exists(), "run `make build/arm/python`"
    boards = {"one": EDGEPOOL, "two": EDGEPOOL, "arm": [ARM_PYTHON, "-m", "edgepool"]}
    with Network(boards) as network, network.cluster(tmp_path) as cluster:
        for name, edgepool in boards.items():
            join = ["worker", "--pool", cluster.url, "--name", name, "--tag", name]
            env = {"PYTHONPATH": str(ARM_PYTHON.parents[3])}
            cluster.start([*network.inside(name), *edgepool, *join], name, env)
        wait_for(lambda: len(cluster.names()) == 3, 550)
        arm = cluster.pool.workers()[0]
        assert (arm["machine"], arm["backends"][0]) == ("aarch64", "neon")
        rows = script(4000)
        for options in (*({"require": name} for name in boards), {"batch_size": 8}):
            job = cluster.submit(rows, split="workload", **options)
            np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
        assert {name: w["backends"] for name, w in job.status()["workers"].items()} == {
            name: ["neon"] for name in boards
        }
