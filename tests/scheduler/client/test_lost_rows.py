"""A submitted job has each row once or says that it has not, whatever Redis loses or repeats."""

import numpy as np
import pytest

from edgepool.scheduler.errors import JobFailed, JobGone
from edgepool.scheduler.ledger.trips import add_batches
from tests.support.cluster import Cluster, script, wait_for


def finished(cluster):
    """A job of four batches, and the key of its results."""
    job = cluster.submit(script(8), batch_size=2)
    wait_for(lambda: job.status()["state"] == "done")
    return job, f"edgepool:job:{job.id}:results"


def test_results_with_rows_missing_are_an_error(pair):
    job, results = finished(pair)
    pair.redis.xtrim(results, 3, approximate=False)
    with pytest.raises(JobFailed, match="lost 2 of the rows"):
        job.result()
    with pytest.raises(JobFailed, match="lost 2 of the rows"):
        list(job.stream())


def test_a_batch_that_was_done_twice_is_streamed_once(pair):
    job, results = finished(pair)
    pair.redis.xadd(results, pair.redis.xrange(results)[0][1])
    assert sorted(np.concatenate([batch.rows for batch in job.stream()])) == list(range(8))


def test_a_job_is_dropped_if_a_batch_goes_missing_on_the_way_in(cluster):
    job, link = cluster.submit(script(2), batch_size=1, wait=True), cluster.pool.link
    add_batches(link, job.id, 2, [(1, [b"a repeat"])], volatile=False)
    with pytest.raises(JobGone):
        add_batches(link, job.id, 4, [(1, [b"one too far"])], volatile=False)
    with pytest.raises(JobGone):
        job.status()
    assert cluster.leftovers() == []


def test_an_accepted_job_outlives_a_crash_of_a_redis_whose_disk_is_slow(tmp_path):
    slow_syncs = ["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace=fdatasync"]
    slow_syncs += ["-e", "inject=fdatasync:delay_exit=1500ms"]
    with Cluster(tmp_path, prefix=slow_syncs) as cluster:
        cluster.start_broker()
        cluster.submit(script(1), wait=True)  # Loads what the next needs.

        def is_syncing():
            cluster.redis.incr("noise")
            return cluster.redis.info("persistence")["aof_pending_bio_fsync"]

        wait_for(is_syncing)
        job = cluster.submit(script(1), wait=True)
        cluster.kill(cluster.broker)
    with Cluster(tmp_path) as restarted:
        assert restarted.start_broker().pool.status(job.id)["state"] == "running"


def test_submit_returns_only_once_the_job_is_synced_to_the_disk(tmp_path):
    log = tmp_path / "calls"
    watching = ["strace", "-f", "--seccomp-bpf", "-y", "-o", log, "-e", "trace=write,fdatasync"]
    with Cluster(tmp_path, prefix=watching) as cluster:
        cluster.start_broker()
        for _ in range(2):  # Redis syncs at once after a pause, but not twice within a second.
            cluster.submit(script(1), wait=True)
            last = [line for line in log.read_text().splitlines() if ".incr.aof>" in line][-1]
            assert "fdatasync(" in last
