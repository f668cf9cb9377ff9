"""A client at the far end of a slow link. What is counted is round trips and bytes, never time."""

import threading

import numpy as np

import edgepool
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from tests.support.cluster import script, wait_for
from tests.support.slow_link import Conditions


def test_a_small_job_takes_few_round_trips(site, far, trips):
    rows = script(1)
    with edgepool.Pipeline(site.cluster.model, far) as warm:
        warm(rows)
        trips.clear()
        np.testing.assert_array_equal(warm(rows)["y"], 2 * rows + 1)
        waits = trips.naming("XREAD")  # A busy machine needs more of these.
        assert len(trips) - len(waits) in (3, 4)
    trips.clear()
    job = far.submit(site.cluster.model, {"script": script(40)}, batch_size=1)
    assert len(trips) - len(trips.naming("persistence")) <= 7
    job.cancel()


def test_tiny_tasks_share_round_trips(site, far, trips):
    rows = script(400)
    found = far.run(site.cluster.model, {"script": rows}, batch_size=1)
    np.testing.assert_array_equal(found["y"], 2 * rows + 1)
    assert 0 < len(trips.naming("task_from_upload")) < len(rows) / 2


def test_batches_that_overtake_each_other_all_count(site, far):
    site.network.links["far"].set(Conditions(mbit=100, round_trip_ms=10, loss=0.01))
    rows = script(60, width=12_500)
    job = far.submit(site.cluster.model, {"script": rows}, batch_size=3)
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
    assert job.status()["tasks"] == 20


def test_a_transfer_that_moves_outlasts_the_time_limit(site, far):
    site.network.links["far"].set(Conditions(mbit=4, round_trip_ms=10))
    link, payload = Link(Address.of(site.cluster.url), timeout=1.5), bytes(2**20)
    assert link.command("ECHO", payload) == payload
    link.close()


def test_no_thread_outlives_a_stream_that_is_dropped(site, far):
    with edgepool.Pipeline(site.cluster.model, far, batch_size=1) as pipeline:
        records = pipeline.stream(script(300, seconds=0.01))
        next(records)
        records.close()
    wait_for(lambda: all(thread.name != "edgepool client" for thread in threading.enumerate()))
