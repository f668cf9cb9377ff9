"""Redis's work for one task, as the pool grows.

    python -m benchmarks.ledger [SLOTS...]

Redis is real, and so are the ledger's calls and Celery's messages. The slots are simulated: one
thread plays each in turn, with the product's own sender, and nothing is computed. Each slot beats
and looks at its queues once for every 2.5 tasks, as it does when tasks take 0.4 s. The job runs
to its end, where every idle slot looks for stragglers.
"""

import argparse
import base64
import contextlib
import json
import math
import secrets
import tempfile
from pathlib import Path

import msgpack

from edgepool.scheduler.ledger import chores, jobs, slots, tasks
from edgepool.scheduler.ledger.queues import celery_name
from edgepool.scheduler.ledger.script import key
from edgepool.scheduler.ledger.status import read_status
from edgepool.scheduler.planning.fleet import Slot
from edgepool.scheduler.planning.task_size import TASK_SECONDS
from edgepool.scheduler.planning.turns import Message
from edgepool.worker.consumer.app import celery_app
from edgepool.worker.consumer.inbox import Inbox
from edgepool.worker.consumer.sender import Sender
from tests.support.cluster import Cluster, script

TASKS_A_SLOT = 3


class SimulatedSlot:
    def __init__(self, cluster, app, number):
        self.redis, self.link = cluster.redis, cluster.pool.link
        self.slot = Slot(f"s{number}", f"w{number}", "cpu", {"neon": 1e10}, 2**30)
        self.inbox, self.queues, self.claim = Inbox(2**30, 1), (), None
        self.hand = contextlib.ExitStack()
        self.sender = Sender(app, self.link, self.slot, self.inbox, self.subscribed)
        slots.join(self.link, self.slot)

    def subscribed(self, queues):
        self.queues = queues

    def once_a_second(self):
        chores.beat(self.link, self.slot.id, {})
        self.sender.look_after(None)

    def take_a_task(self):
        (queue,) = self.queues
        if self.redis.lpop(key(self.link, "queue", queue, "bell")):
            self.sender.look_after(queue)
        if popped := self.redis.rpop(self.link.address.prefix + celery_name(queue)):
            arguments, route, _ = msgpack.unpackb(base64.b64decode(json.loads(popped)["body"]))
            message = Message(*arguments, **route)
            ticket = secrets.token_hex()
            self.hand.enter_context(self.inbox.holding(ticket, message[:2]))
            self.claim = tasks.claim(self.link, self.slot, ticket, message, 0, 60)
            self.inbox.paces[message[:2]] = 60

    def finish_its_task(self):
        if claim := self.claim:
            outcome = tasks.Outcome(1, {}, "neon", TASK_SECONDS, TASK_SECONDS, False)
            tasks.commit(self.link, claim, outcome, claim.pieces, volatile=False)
        self.hand.close()
        self.claim = None


def measure(cluster, count, fewest_tasks=400):
    """Commands and microseconds of Redis's CPU for each task."""
    link, total = cluster.pool.link, max(fewest_tasks, TASKS_A_SLOT * count)
    job = cluster.submit(script(total), batch_size=1, wait=True)
    app = celery_app(link.address, "simulated")
    fleet = [SimulatedSlot(cluster, app, number) for number in range(count)]
    for slot in fleet:
        slot.sender.look_after(None)
    cluster.redis.config_resetstat()
    before, seconds, turns = cpu_seconds(cluster), 0.0, 0
    while read_status(link, job.id).state == "running":
        # One thread is slower than so many boards, and their leases must not lapse for that.
        cluster.redis.hset(key(link, "pool"), "patient", 1e12)
        for slot in fleet:
            slot.finish_its_task()
            slot.take_a_task()
            seconds += TASK_SECONDS
            if math.floor(seconds) > turns:
                fleet[turns % count].once_a_second()
                turns += 1
    used = cpu_seconds(cluster) - before
    assert read_status(link, job.id).tasks == total
    jobs.forget(link, job.id)
    calls = sum(each["calls"] for each in cluster.redis.info("commandstats").values())
    return calls / total, used / total * 1e6


def cpu_seconds(cluster):
    used = cluster.redis.info("cpu")
    return used["used_cpu_user_main_thread"] + used["used_cpu_sys_main_thread"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slots", nargs="*", type=int, default=[8, 64, 250, 1000])
    for count in parser.parse_args().slots:
        with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as started:
            calls, microseconds = measure(started.start_broker(), count)
        print(
            f"{count:5} slots: {calls:.0f} commands and {microseconds:.0f} us of CPU a task,"
            f" so one core serves {TASK_SECONDS / microseconds * 1e6:.0f} slots",
            flush=True,
        )
