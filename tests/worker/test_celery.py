"""Celery carries every task: its monitors see them, and its queues are named for what they need."""

import threading

import numpy as np

from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.ledger.pool import keep_time
from edgepool.worker.consumer.app import celery_app
from tests.support.cluster import script, wait_for


def test_a_monitor_sees_each_task_with_its_arguments_and_its_queue(cluster):
    app = celery_app(Address.of(cluster.url), "monitor")
    state = app.events.State()

    def stages():
        return [task for task in state.tasks.values() if task.name == "edgepool.stage"]

    def capture():
        with app.connection_for_read() as connection:
            for _ in app.events.Receiver(connection, {"*": state.event}).itercapture(wakeup=False):
                if sum(task.ready for task in stages()) == 4:
                    return

    (monitor := threading.Thread(target=capture, daemon=True)).start()
    wait_for(cluster.redis.pubsub_numpat)
    cluster.worker("w", "--events", "--tag", "camera")
    rows = script(4)
    job = cluster.submit(rows, batch_size=2, split="workload", require="camera")
    np.testing.assert_array_equal(job.result(60)["y"], 2 * rows + 1)
    monitor.join(60)
    assert not monitor.is_alive()
    seen = stages()
    assert sorted(task.args.split(", ")[:2] for task in seen) == [
        [f"('{job.id}'", stage] for stage in "0011"
    ]
    assert {(task.state, task.worker.hostname) for task in seen} == {("SUCCESS", "cpu@w")}
    assert all("reference+camera" in task.queue for task in seen)


def test_a_priority_holds_between_queues(cluster):
    low = cluster.submit(script(40, seconds=0.02), batch_size=1, priority=10, wait=True)
    rows = script(20, seconds=0.1)
    high = cluster.submit(rows, batch_size=1, priority=20, require="camera", wait=True)
    cluster.worker("w", "--tag", "camera")
    wait_for(lambda: high.status()["rows"] >= 15)
    assert low.status()["rows"] <= 4
    assert len(low.result(60)["y"]) == 40


def test_tasks_go_on_when_redis_is_too_full_for_a_message(cluster):
    rows = script(6)
    job = cluster.submit(rows, batch_size=2, wait=True)
    cluster.redis.config_set("maxmemory", "1")
    cluster.worker("w")
    np.testing.assert_array_equal(job.result(60)["y"], 2 * rows + 1)


def test_a_joining_board_stores_nothing_for_each_job_and_unused_queues_go(cluster):
    cluster.submit(script(1), require="absent", wait=True)
    (absent,) = cluster.redis.zrange("edgepool:queues", 0, -1)

    def of_jobs():
        return {key: cluster.redis.dump(key) for key in cluster.redis.keys("edgepool:job:*")}

    before = of_jobs()
    cluster.worker("w")
    assert of_jobs() == before
    cluster.submit(script(1)).result(60)
    for queue in cluster.redis.zrange("edgepool:queues", 0, -1):
        cluster.redis.zincrby("edgepool:queues", -601, queue)
    keep_time(cluster.pool.link)
    assert cluster.redis.zrange("edgepool:queues", 0, -1) == [absent]
    assert len(cluster.submit(script(1)).result(60)["y"]) == 1
