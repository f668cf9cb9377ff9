"""Orders of events that real workers meet only by chance, played here call by call."""

from dataclasses import replace

import numpy as np
import pytest

from edgepool.scheduler.ledger import chores, jobs, queues, slots, tasks
from edgepool.scheduler.ledger.pool import keep_time
from edgepool.scheduler.ledger.status import read_fleet, read_status
from edgepool.scheduler.planning import turns
from edgepool.scheduler.planning.blame import Failure
from edgepool.scheduler.planning.fleet import Slot
from edgepool.worker.consumer.app import celery_app
from edgepool.worker.consumer.inbox import Inbox
from edgepool.worker.consumer.sender import Sender
from edgepool.worker.lease import Lease
from edgepool.worker.settings import SlotPlan, WorkerSettings
from tests.support.cluster import script

SLOT = Slot("s", "played", "cpu", {"neon": 1e10}, 2**30)
OUTCOME = tasks.Outcome(1, {}, "neon", 0.1, 0.1, traced=False)
ROWS = script(2)


def taken(cluster):
    """A job, and the messages that a sender has taken for it but has not sent."""
    link, job = cluster.pool.link, cluster.submit(ROWS, batch_size=1, wait=True)
    (capability,) = queues.read_capabilities(link)
    (queue,) = queues.look(link, SLOT.id, [capability.queue]).queues
    messages = queues.take(link, queue, turns.window(queue, 1), turns.next_turns(queue, 1))
    assert len(messages) == len(ROWS)
    return job, messages


def test_a_sender_dies_with_a_whole_window_taken(cluster):
    job, _ = taken(cluster)
    cluster.worker("w")
    np.testing.assert_array_equal(job.result(60)["y"], 2 * ROWS + 1)
    assert sorted(cluster.ran()) == [0, 1]
    assert not cluster.redis.keys("edgepool:queue:*:sent")


@pytest.mark.parametrize("other", [{"require": "camera"}, {"priority": -1}])
def test_lost_messages_are_sent_again_while_another_job_keeps_every_slot_busy(cluster, other):
    job, _ = taken(cluster)
    long = cluster.submit(script(400, seconds=0.25), batch_size=1, wait=True, **other)
    cluster.worker("w", "--tag", "camera")
    np.testing.assert_array_equal(job.result(30)["y"], 2 * ROWS + 1)
    assert long.status()["state"] == "running"


def test_a_repeated_claim_or_commit_changes_nothing_and_a_second_message_gets_no_task(cluster):
    link, (job, (message, _)) = cluster.pool.link, taken(cluster)
    slots.join(link, SLOT)
    first, again = (tasks.claim(link, SLOT, "ticket", message, 0, 0) for _ in range(2))
    assert first.task == again.task
    assert tasks.claim(link, SLOT, "another", message, 0, 0) is None
    counted = [tasks.commit(link, first, OUTCOME, first.pieces, False) for _ in range(2)]
    assert counted == [True, False]
    assert read_status(link, job.id).done == 1


def test_a_slot_that_commits_while_it_is_removed_has_to_join_again(cluster):
    link, (_, (message, later)) = cluster.pool.link, taken(cluster)
    slots.join(link, SLOT)
    claim = tasks.claim(link, SLOT, "ticket", message, 0, 0)
    cluster.redis.delete(f"edgepool:slot:{SLOT.id}")  # The first step of `slots.remove`.
    cluster.redis.zadd("edgepool:slots", {SLOT.id: 0})
    assert tasks.commit(link, claim, OUTCOME, claim.pieces, False)
    assert tasks.claim(link, SLOT, "another", later, 0, 0) is None
    assert not chores.beat(link, SLOT.id, {}).is_known
    assert read_fleet(link).slots == []


def test_a_queue_stays_while_it_has_messages_of_a_job_that_was_routed_anew(cluster):
    link, (job, _) = cluster.pool.link, taken(cluster)
    needs = replace(read_status(link, job.id).needs, barred=["a GPU"])
    jobs.set_routes(link, job.id, needs, read_fleet(link))
    both = cluster.redis.zrange("edgepool:queues", 0, -1)
    assert len(both) == 2
    for queue in both:
        cluster.redis.zincrby("edgepool:queues", -601, queue)
    keep_time(link)
    cluster.worker("w")
    np.testing.assert_array_equal(job.result(60)["y"], 2 * ROWS + 1)


def test_a_lost_worker_can_be_forgotten_before_anyone_has_removed_its_slot(cluster):
    slots.join(cluster.pool.link, SLOT)
    cluster.redis.hset("edgepool:pool", "patient", 1e12)  # So the broker leaves the slot alone.
    cluster.redis.zincrby("edgepool:slots", -10, SLOT.id)
    assert [worker["name"] for worker in cluster.pool.workers(absent=True)] == [SLOT.worker]
    cluster.pool.drain(SLOT.worker)
    assert cluster.pool.workers(absent=True) == []


@pytest.mark.parametrize("shift", [-10, 100], ids=["lapsed", "from before the clock was set back"])
def test_a_slot_that_chose_its_queues_without_a_lease_chooses_again_when_it_beats(cluster, shift):
    """Leases are not on disk, so a restart of Redis leaves them lapsed until the next heartbeat."""
    link, slot, chosen = cluster.pool.link, replace(SLOT, speeds={"reference": 1e8}), []
    cluster.submit(ROWS, wait=True)
    (capability,) = queues.read_capabilities(link)
    slots.join(link, slot)
    cluster.redis.hset("edgepool:pool", "patient", 1e12)
    cluster.redis.zincrby("edgepool:slots", shift, slot.id)
    sender = Sender(celery_app(link.address, slot.id), link, slot, Inbox(2**30, 1), chosen.append)
    sender.look_after(None)
    chores.beat(link, slot.id, {})
    sender.look_after(None)
    assert chosen[-1] == [capability.queue]


def test_a_heartbeat_in_time_has_no_slot_choose_its_queues_again(cluster):
    link = cluster.pool.link
    slots.join(link, SLOT)
    before = queues.look(link, SLOT.id, []).revision
    chores.beat(link, SLOT.id, {})
    assert queues.look(link, SLOT.id, []).revision == before


@pytest.mark.parametrize("kind", ["crashed", "unsupported"])
def test_nothing_is_blamed_for_lack_of_other_slots_while_one_may_yet_return(cluster, kind):
    link, (job, (message, _)) = cluster.pool.link, taken(cluster)
    for slot in (SLOT, replace(SLOT, id="silent", worker="other")):
        slots.join(link, slot)
    cluster.redis.hset("edgepool:pool", "patient", 1e12)
    cluster.redis.zincrby("edgepool:slots", -10, "silent")
    lease = Lease(link.address, SLOT, SlotPlan(WorkerSettings("played", 2**30), "cpu", ("neon",)))
    for ticket in "ab":
        assert tasks.claim(link, SLOT, ticket, message, 0, 0)
        lease.tasks_failed([ticket], Failure(kind, "it broke"))
        assert read_status(link, job.id).state == "running"
        (queue,) = queues.look(link, SLOT.id, [message.queue]).queues
        (message,) = queues.take(link, queue, turns.window(queue, 2), queue.heads)
    assert tasks.claim(link, SLOT, "c", message, 0, 0).task.verdict is None
