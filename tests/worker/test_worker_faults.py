"""Workers and kernels that die, freeze, crash, hang, dawdle, come and go."""

import json
import signal

import numpy as np
import psutil
import pytest

from edgepool.scheduler.errors import JobFailed, RowsFailed
from edgepool.scheduler.ledger import slots
from tests.support.cluster import kernel_processes, script, signal_tree, wait_for
from tests.support.scripted_worker import CRASH, HANG, LARGE, RAISE

YEAR = 365 * 86400


def redis_time(cluster):
    seconds, microseconds = cluster.redis.time()
    return seconds + microseconds / 1e6


def test_the_tasks_of_killed_and_frozen_workers_run_elsewhere(cluster):
    """The spare has no measured pace, so only the leases can move the tasks."""
    killed = cluster.worker("killed", env={"SLOWNESS": "1000"})
    frozen = cluster.worker("frozen", env={"SLOWNESS": "30"})
    rows = script(2, seconds=0.1)
    job = cluster.submit(rows, batch_size=1)
    wait_for(lambda: len(cluster.ran()) == 2)
    cluster.kill(killed)
    signal_tree(frozen, signal.SIGSTOP)
    struck = redis_time(cluster)
    cluster.worker("spare")
    wait_for(lambda: cluster.ran("spare"))
    assert redis_time(cluster) - struck < 10
    wait_for(lambda: job.status()["state"] == "done")
    signal_tree(frozen, signal.SIGCONT)
    wait_for(lambda: "ignored" in cluster.log("frozen") and "frozen" in cluster.names())
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
    assert job.status()["workers"] == {"spare": {"tasks": 2, "backends": ["reference"]}}
    assert cluster.leftovers() == []


@pytest.mark.slow
def test_a_long_task_runs_once_on_boards_whose_clocks_are_years_off(cluster):
    cluster.worker("past", env={"CLOCK_SHIFT": str(-30 * YEAR)})
    cluster.worker("future", env={"CLOCK_SHIFT": str(9 * YEAR)})
    rows = script(1, seconds=19)
    job = cluster.submit(rows)
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
    assert cluster.ran() == [0]
    assert 19 < job.status()["seconds"] < 600
    assert cluster.names() == ["future", "past"]


@pytest.mark.parametrize(
    ("fault", "reason"), [(CRASH, "SIGSEGV"), (HANG, "hung"), (RAISE, "MemoryError")]
)
def test_only_the_guilty_rows_fail(cluster, fault, reason):
    worker = cluster.worker("w", "--task-timeout", 1)
    (first,) = kernel_processes(worker)
    count, guilty = (1, [0]) if fault == HANG else (16, [3, 12])
    rows = script(count, faults=dict.fromkeys(guilty, fault))
    job = cluster.submit(rows, batch_size=count, split="workload")
    with pytest.raises(RowsFailed, match=reason):
        job.result()
    assert list(job.failures) == guilty
    others = job.result(partial=True)["y"].reshape(-1, 4)
    np.testing.assert_array_equal(others, 2 * np.delete(rows, guilty, 0) + 1)
    assert reason in job.status()["row_error"]
    assert first.is_running() == (fault == RAISE)
    assert cluster.leftovers() == []


def test_a_stage_that_fails_on_every_row_fails_the_job(cluster):
    cluster.worker("w", env={"ALWAYS": str(RAISE)})
    with pytest.raises(JobFailed, match=r"every row.*MemoryError"):
        cluster.submit(script(1000)).result()
    assert cluster.leftovers() == []


@pytest.mark.parametrize(("fault", "batch_size"), [(CRASH, 1), (CRASH, 4), (RAISE, 4)])
def test_broken_boards_fail_no_good_row_and_are_taken_out(cluster, fault, batch_size):
    for name in ("a", "b"):
        cluster.worker(name, env={"ALWAYS": str(fault)}, wait=False)
    cluster.worker("sound")
    wait_for(lambda: len(cluster.names()) == 3)
    rows = script(120, seconds=0.03, faults={50: fault})
    job = cluster.submit(rows, batch_size=batch_size)
    assert list(job.failures) == [50]
    np.testing.assert_array_equal(job.result(partial=True)["y"], 2 * np.delete(rows, 50, 0) + 1)
    if fault == RAISE:  # They lack memory, and so stay for smaller jobs.
        assert cluster.names() == ["a", "b", "sound"]
        return
    wait_for(
        lambda: len(absent := cluster.pool.workers(absent=True)[1:]) == 2 and "since" in absent[0]
    )
    listed = cluster.command("workers").stdout
    assert "a/cpu was taken out" in listed
    assert "b/cpu was taken out" in listed
    assert "SIGSEGV" in listed
    assert cluster.names() == ["sound"]


def test_a_row_that_runs_out_of_memory_is_tried_on_a_larger_board(cluster):
    for name in ("small", "smaller"):
        cluster.worker(name, prefix=["prlimit", f"--as={2**31 - len(name)}"])
    rows = script(8, faults={5: LARGE})
    assert "ran out of memory" in cluster.submit(rows).failures[5]
    cluster.worker("large", env={"SLOWNESS": "100"})
    earlier = cluster.submit(script(3, seconds=0.03), batch_size=1)  # It keeps the large one busy.
    job = cluster.submit(rows, batch_size=8)
    np.testing.assert_array_equal(job.result(60)["y"], 2 * rows + 1)
    assert cluster.ran("large").count(5) == 1
    earlier.cancel()


def test_an_endless_task_timeout_is_refused(cluster):
    for seconds in ("inf", "nan", "1e308"):
        refusal = cluster.command("worker", "--task-timeout", seconds, code=2)
        assert "--task-timeout" in refusal.stderr


def test_a_process_killed_from_outside_costs_no_row(cluster):
    worker = cluster.worker("w")
    rows = script(30, seconds=0.05)
    job = cluster.submit(rows, batch_size=4)
    wait_for(cluster.ran)
    kernel_processes(worker)[0].kill()
    wait_for(lambda: job.status()["rows"] >= 8)
    psutil.Process(worker.pid).children()[0].kill()
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)


def test_a_stragglers_last_task_is_duplicated(cluster):
    cluster.worker("slow", env={"SLOWNESS": "10000"})
    cluster.worker("fast")
    rows = script(6, seconds=0.05)
    job = cluster.submit(rows, batch_size=1)
    np.testing.assert_array_equal(job.result(timeout=60)["y"], 2 * rows + 1)
    assert len(cluster.ran("slow")) == 1
    assert sorted(cluster.ran("fast")) == list(range(6))


def test_workers_join_and_drain_in_the_middle_of_a_job(cluster):
    rows = script(400, seconds=0.1)
    job = cluster.submit(rows, batch_size=2, wait=True)
    assert "no live worker" in job.status()["waiting"]
    drained, stopped = cluster.workers("drained", "stopped")
    wait_for(lambda: cluster.ran("drained") and cluster.ran("stopped"))
    cluster.command("drain", "drained")
    stopped.terminate()
    assert (drained.wait(60), stopped.wait(60), cluster.names()) == (0, 0, [])
    assert job.status()["rows"] == len(cluster.ran()) < 400
    cluster.worker("late", env={"SLOWNESS": "0"})
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
    assert sorted(cluster.ran()) == list(range(400))


def test_a_worker_of_another_wire_version_is_refused_by_name(cluster):
    rows = script(4)
    job = cluster.submit(rows, wait=True)
    assert cluster.worker("newer", env={"WIRE_VERSION": "99"}, wait=False).wait(60) == 2
    assert "The worker newer is refused" in cluster.log("newer")
    listed = cluster.command("workers", "--json")
    assert json.loads(listed.stdout) == []
    assert "'newer' was refused: it speaks wire version 99" in listed.stderr
    cluster.worker("w")
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)


def test_a_lost_message_is_sent_again_and_one_that_comes_twice_runs_once(cluster):
    cluster.worker("w")
    rows = script(3)
    rows[0, 1] = 3  # The other two wait in their queue meanwhile.
    job = cluster.submit(rows, batch_size=1)
    (queue,) = wait_for(
        lambda: cluster.ran() and cluster.redis.keys("edgepool:queue:*MB.????????????")
    )
    wait_for(lambda: cluster.redis.llen(queue) == 2)
    assert json.loads(cluster.redis.rpop(queue))["headers"]["task"] == "edgepool.stage"
    cluster.redis.rpush(queue, cluster.redis.lindex(queue, -1))
    np.testing.assert_array_equal(job.result(timeout=60)["y"], 2 * rows + 1)
    assert sorted(cluster.ran()) == [0, 1, 2]


def test_a_worker_that_the_pool_gave_up_on_can_be_stopped(cluster):
    worker = cluster.worker("w")
    (slot,) = cluster.redis.zrange("edgepool:slots", 0, -1)
    (process,) = psutil.Process(worker.pid).children()
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
    slots.remove(cluster.pool.link, slot.decode())
    process.terminate()
    worker.terminate()
    process.resume()
    assert worker.wait(30) == 0


def test_a_dead_worker_is_noticed_after_the_brokers_clock_is_set_back(cluster):
    dead = cluster.worker("dead")
    rows = script(1)
    signal_tree(dead, signal.SIGSTOP)
    job = cluster.submit(rows)
    cluster.kill(dead)
    (slot,) = cluster.redis.zrange("edgepool:slots", 0, -1)
    then = redis_time(cluster) + YEAR
    cluster.redis.zadd("edgepool:slots", {slot: then})
    cluster.redis.hset("edgepool:pool", mapping={"tick": then, "patient": then})
    cluster.worker("spare")
    np.testing.assert_array_equal(job.result(30)["y"], 2 * rows + 1)
    assert cluster.names() == ["spare"]
    wait_for(lambda: cluster.redis.zscore("edgepool:slots", slot) is None)
