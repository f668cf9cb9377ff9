"""A board's CPU and GPU side by side, and a GPU that fails. PoCL stands in for the GPU."""

import numpy as np
import psutil
import pytest

from edgepool.scheduler.errors import JobFailed
from tests.support.cluster import script, wait_for
from tests.support.scripted_worker import CRASH, DEVICE, HANG


def kinds(cluster):
    return [slot["kind"] for worker in cluster.pool.workers() for slot in worker["slots"]]


def test_cpu_and_gpu_of_one_board_work_at_once(cluster):
    worker = cluster.worker("board", backends="neon,opencl")
    wait_for(lambda: kinds(cluster) == ["cpu", "gpu0"], 300)
    assert len(psutil.Process(worker.pid).children()) == 2
    rows = script(2, seconds=2)
    job = cluster.submit(rows, batch_size=1)
    assert [slot["job"] for slot in cluster.pool.workers()[0]["slots"]] == [job.id, job.id]
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
    assert job.status()["workers"]["board"]["backends"] == ["neon", "opencl"]


@pytest.mark.parametrize("sabotage", ["-Dkernel=broken", "-Dif(c)=if(1)"])
def test_a_gpu_that_cannot_build_or_answers_wrongly_is_not_advertised(cluster, tmp_path, sabotage):
    env = {"PYOPENCL_BUILD_OPTIONS": sabotage, "EDGEPOOL_CACHE": str(tmp_path / "cache")}
    cluster.worker("board", backends="opencl,reference", env=env)
    wait_for(lambda: "gpu0 is taken out: opencl does not work" in cluster.log("board"), 300)
    assert cluster.pool.workers()[0]["backends"] == ["reference"]
    absence = cluster.pool.workers(absent=True)[1]
    assert (absence["slot"], absence["state"]) == ("gpu0", "taken out")
    assert "opencl does not work" in absence["reason"]


@pytest.mark.parametrize(
    ("fault", "reason"), [(DEVICE, "out of memory"), (HANG, "hung"), (CRASH, "crashed")]
)
def test_a_gpu_that_fails_in_a_job_is_taken_out_and_the_job_finishes(cluster, fault, reason):
    cluster.worker("cpu", wait=False)
    timeout = 1 if fault == HANG else 60
    gpu = cluster.worker(
        "gpu", "--task-timeout", timeout, backends="opencl", env={"ALWAYS": str(fault)}
    )
    wait_for(lambda: cluster.names() == ["cpu", "gpu"])
    rows = script(8)
    np.testing.assert_array_equal(cluster.submit(rows).result()["y"], 2 * rows + 1)
    assert gpu.wait(60) == 2
    assert "gpu/gpu0 is taken out" in cluster.log("gpu")
    assert reason in cluster.log("gpu")


def test_a_gpu_that_was_taken_out_is_tested_again_and_rejoins(cluster):
    cluster.worker("board", backends="opencl,reference", env={"COOL_DOWN": "1"})
    wait_for(lambda: kinds(cluster) == ["cpu", "gpu0"], 300)
    rows = script(1)
    rows[0, 2] = DEVICE
    with pytest.raises(JobFailed, match="out of memory"):
        cluster.submit(rows, backends=["opencl"]).result()
    wait_for(lambda: "gpu0 is taken out" in cluster.log("board"))
    wait_for(lambda: kinds(cluster) == ["cpu", "gpu0"], 300)
    rows = script(4)
    result = cluster.submit(rows, backends=["opencl"]).result()
    np.testing.assert_array_equal(result["y"], 2 * rows + 1)
    assert [worker["name"] for worker in cluster.pool.workers(absent=True)] == ["board"]


def test_a_job_fails_with_the_reason_when_its_only_gpu_does(cluster):
    cluster.worker("gpu", backends="opencl", env={"ALWAYS": str(DEVICE)})
    with pytest.raises(JobFailed, match=r"No other worker.*out of memory"):
        cluster.submit(script(8)).result()
