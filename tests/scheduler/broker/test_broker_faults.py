"""A Redis that dies, forgets or fills up, and a client that is killed."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from edgepool.ops.errors import Refused
from edgepool.scheduler.errors import JobFailed
from tests.support.cluster import Cluster, script, signal_tree, wait_for


def test_jobs_and_workers_outlive_a_restart_of_redis(cluster):
    cluster.workers("a", "b")
    submitted, streamed = script(120, seconds=0.03), script(121, seconds=0.03)
    run = cluster.start_run(streamed, "--batch-size", 2)
    wait_for(cluster.ran)
    job = cluster.submit(submitted, batch_size=2)
    cluster.kill(cluster.broker)
    url = cluster.url
    assert cluster.start_broker().url == url
    np.testing.assert_array_equal(job.result()["y"], 2 * submitted + 1)
    cluster.finish_run(run, streamed)
    assert cluster.names() == ["a", "b"]
    assert cluster.leftovers() == []


def test_a_worker_can_be_stopped_while_redis_is_away(cluster):
    worker = cluster.worker("w")
    cluster.kill(cluster.broker)
    wait_for(lambda: "Cannot reach" in cluster.log("w"))
    worker.terminate()
    assert worker.wait(60) == 0


def test_run_sends_again_what_an_empty_redis_lacks(cluster):
    cluster.worker("w")
    rows = script(100, seconds=0.03)
    run = cluster.start_run(rows, "--batch-size", 2)
    job = cluster.submit(script(1), require="absent", wait=True)
    wait_for(lambda: len(cluster.ran()) > 20)
    cluster.kill(cluster.broker)
    shutil.rmtree(cluster.folder / "data" / "appendonlydir")
    cluster.start_broker()
    cluster.finish_run(run, rows)
    assert len(cluster.ran()) <= 100 + 8
    assert "is gone" in cluster.command("status", job.id, code=2).stderr


def test_a_killed_run_resumes_and_no_row_runs_twice(cluster):
    cluster.worker("w")
    rows = script(100, seconds=0.03)
    run = cluster.start_run(rows, "--batch-size", 4)
    wait_for(lambda: len(cluster.ran()) > 30)
    cluster.kill(run)
    summary = cluster.finish_run(cluster.start_run(rows, "--batch-size", 4), rows)
    assert sorted(cluster.ran()) == list(range(100))
    assert 16 <= summary["resumed"] < 100
    assert cluster.leftovers() == []


def test_an_abandoned_run_stops_at_its_window_and_expires(cluster):
    cluster.worker("w")
    run = cluster.start_run(script(1000, seconds=0.02), "--batch-size", 2)
    wait_for(cluster.ran)
    cluster.kill(run)
    started = len(cluster.ran())
    wait_for(lambda: not cluster.redis.keys("edgepool:job:*:tasks"))
    # A busy machine measures loopback as a slow link, for which the window has 4 more batches.
    assert len(cluster.ran()) <= started + 2 * (3 + 4)
    ((job, expiry),) = cluster.redis.zrange("edgepool:jobs", 0, -1, withscores=True)
    assert expiry - cluster.redis.time()[0] <= 61
    cluster.redis.zadd("edgepool:jobs", {job: expiry - 60})  # A minute later.
    wait_for(lambda: not cluster.redis.keys("edgepool:job*"))
    assert cluster.leftovers() == []


def test_an_interrupted_run_leaves_nothing_in_the_pool(cluster):
    cluster.worker("w")
    run = cluster.start_run(script(1000, seconds=0.02), "--batch-size", 2)
    wait_for(cluster.ran)
    signal_tree(run, signal.SIGINT)
    assert run.wait(60) == 130
    assert cluster.leftovers() == []


def test_a_small_redis_refuses_a_large_submit_and_streams_the_run(cluster):
    cluster.workers("a", "b")
    cluster.redis.config_set("maxmemory", "12mb")
    rows = script(160, width=2**16)
    with pytest.raises(Refused, match=r"too large.*edgepool run"):
        cluster.submit(rows)
    assert cluster.pool.jobs() == []
    cluster.finish_run(cluster.start_run(rows, "--split", "workload"), rows)


def test_a_run_waits_while_redis_is_full(cluster):
    worker = cluster.worker("w")
    rows = script(100, seconds=0.02)
    run = cluster.start_run(rows, "--batch-size", 2)
    wait_for(cluster.ran)
    cluster.redis.config_set("maxmemory", "1")
    wait_for(lambda: cluster.redis.info("errorstats").get("errorstat_OOM", {}).get("count", 0) > 3)
    assert cluster.names() == ["w"]
    cluster.redis.config_set("maxmemory", "100mb")
    cluster.finish_run(run, rows)
    assert worker.poll() is None


@pytest.mark.slow
def test_a_run_ends_with_its_rows_kept_if_redis_stays_full(cluster):
    cluster.worker("w")
    rows = script(100, seconds=0.02)
    run = cluster.start_run(rows, "--batch-size", 2)
    wait_for(lambda: len(cluster.ran()) > 20)
    cluster.redis.config_set("maxmemory", "1")
    assert run.wait(120) == 1
    assert "the same command resumes" in cluster.log("run")
    cluster.redis.config_set("maxmemory", "100mb")
    assert cluster.finish_run(cluster.start_run(rows, "--batch-size", 2), rows)["resumed"] >= 14


def test_jobs_wait_while_the_brokers_disk_is_full(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("mounting a small disk needs root")
    (disk := tmp_path / "data").mkdir()
    mount = f'mount -t tmpfs -o size=80m tmpfs {disk} && exec "$@"'
    with Cluster(tmp_path, prefix=["unshare", "--mount", "sh", "-c", mount, "sh"]) as cluster:
        cluster.start_broker().worker("w")
        assert cluster.redis.info("memory")["maxmemory"] <= 20 * 2**20
        rows = script(100, seconds=0.02)
        job = cluster.submit(rows, batch_size=2)
        filler = Path(f"/proc/{cluster.broker.pid}/root{disk}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(2**27))
        wait_for(lambda: "cannot write to its disk" in cluster.log("w"))
        with pytest.raises(Refused, match="cannot write to its disk"):
            cluster.submit(rows, wait=True)
        filler.unlink()
        np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)


def test_a_batch_that_redis_lost_fails_the_job_and_not_silently(cluster):
    job = cluster.submit(script(4), wait=True, batch_size=1)
    lost = [key for key in cluster.redis.keys("*:blob:*") if not key.endswith(b"form")]
    cluster.redis.delete(lost[0])
    cluster.worker("w")
    with pytest.raises(JobFailed, match="lost"):
        job.result()


def test_a_run_keeps_its_tensors_off_the_brokers_disk(cluster):
    cluster.worker("w")
    rows = script(100, width=2**15)
    cluster.pool.run(cluster.model, {"script": rows}, split="workload")
    written = cluster.redis.info("persistence")["aof_current_size"]
    assert written < rows.nbytes / 20
    cluster.submit(rows).result()
    assert cluster.redis.info("persistence")["aof_current_size"] > written + rows.nbytes
