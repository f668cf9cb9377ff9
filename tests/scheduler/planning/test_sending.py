"""What is sent next, to which queue, and when a slot asks for it. None of it needs a cluster."""

import collections
import math
from dataclasses import replace
from hashlib import sha256

import pytest

from edgepool.scheduler.planning.capability import Capability, capabilities
from edgepool.scheduler.planning.fleet import Abilities, Need, Needs, Slot
from edgepool.scheduler.planning.prefetch import InHand, guessed_seconds, seconds_to_next
from edgepool.scheduler.planning.stragglers import Running, straggler
from edgepool.scheduler.planning.task_size import tasks_per_slot
from edgepool.scheduler.planning.turns import (
    LEVELS,
    Head,
    Message,
    QueueState,
    leaves_work,
    level,
    lost_messages,
    next_turns,
    window,
    window_share,
)

MB = 2**20
CPU = Slot("cpu", "a", "cpu", {"neon": 1e10, "reference": 1e8}, 100 * MB)
GPU = Slot("gpu", "a", "gpu0", {"opencl": 1e10}, 100 * MB)
PLAIN = Slot("plain", "b", "cpu", {"reference": 1e8}, 100 * MB)
EMPTY = QueueState("q", [], 1, {}, {}, {})


def servers(capability, slots):
    return [slot.id for slot in slots if capability.is_served_by(slot, lambda: slots)]


def test_small_jobs_with_the_same_needs_share_a_queue_whose_name_says_them():
    def queue(weights, **more):
        return capabilities(Needs([Need(["neon"], weights, work=weights)], **more), [CPU])[0].queue

    assert queue(1000) == queue(5000) != queue(5 * MB)
    assert queue(5 * MB, tags=["cam:era"]).startswith("v1.neon+cam_era.5MB.")
    assert queue(0) != queue(0, abilities=Abilities(frozenset({"NewLayer"})))


def test_a_slot_serves_the_queues_that_it_satisfies():
    def served(slots, backends=("neon", "opencl", "reference"), weights=0, **more):
        (capability,) = capabilities(Needs([Need(backends, weights)], **more), slots)
        assert Capability.from_json(capability.to_json()).queue == capability.queue
        return servers(Capability.from_json(capability.to_json()), slots)

    assert served([CPU, GPU, PLAIN]) == ["cpu", "gpu"]
    assert served([PLAIN]) == ["plain"]
    assert served([CPU, GPU], ["opencl"]) == ["gpu"]
    assert served([CPU, GPU], barred=["gpu"]) == ["cpu"]
    assert served([CPU, replace(GPU, tags=["x"])], tags=["x"]) == ["gpu"]
    assert served([CPU, replace(GPU, memory=200 * MB)], weights=150 * MB) == ["gpu"]


def test_a_queue_keeps_its_name_on_a_board_that_does_not_know_one_of_its_keys():
    (capability,) = capabilities(Needs([Need(["neon"])]), [])
    later = capability.to_json().replace("{", '{"later": 1, ', 1)
    assert Capability.from_json(later).queue.endswith(sha256(later.encode()).hexdigest()[:12])


def test_quick_tasks_are_kept_and_sent_in_groups():
    assert [tasks_per_slot(seconds) for seconds in (None, 0.4, 0.012, 1e-9)] == [3, 3, 12, 32]
    assert (window(EMPTY, share=1), window(EMPTY, share=6)) == ((2, 2), (7, 12))


def test_a_fast_slot_need_not_read_the_fleet():
    (capability,) = capabilities(Needs([Need(["neon", "reference"])]), [])
    assert capability.is_served_by(CPU, pytest.fail)


def test_stages_get_queues_of_their_own_only_if_they_do_not_fit_together():
    slots = [CPU, replace(CPU, id="other")]
    assert len({x.queue for x in capabilities(Needs([Need(["neon"], 40 * MB)] * 2), slots)}) == 1
    spread = capabilities(Needs([Need(["neon"], 60 * MB)] * 2), slots)
    assert [servers(capability, slots) for capability in spread] == [["cpu"], ["other"]]
    assert [servers(capability, slots[1:]) for capability in spread] == [["other"], ["other"]]


def test_only_the_highest_priority_is_sent_and_it_has_a_window_of_its_own():
    heads = [Head("high", 0, -1e9, 1, 1, ready=1), Head("low", 0, 0, 0, 1, ready=9)]
    assert [x.job for x in next_turns(replace(EMPTY, heads=heads, sent={0: 2}), 1)] == ["high"]
    assert next_turns(replace(EMPTY, heads=heads, sent={1: 2}), 1) == []
    assert [level(priority, [20, 10, -3]) for priority in (20, 10, 0, -3)] == [0, 1, 2, 2]


def test_equal_jobs_get_equal_time_whatever_their_tasks_take():
    heads = [Head("long", 0, 0, 0, 0.4, ready=99), Head("short", 0, 0, 0, 0.1, ready=99)]
    chosen = next_turns(replace(EMPTY, heads=heads), share=19)
    assert collections.Counter(head.job for head in chosen) == {"long": 4, "short": 16}


def test_the_window_is_short_unless_tasks_are_quick_beside_the_link():
    assert (window_share(1e-4, 0.4), window_share(0.03, 0.4), window_share(0, math.inf)) == (1,) * 3
    assert window_share(0.03, 0.001) == 6
    crowded = replace(EMPTY, heads=[Head("j", 0, 0, 0, 1, ready=5000)], subscribers=1000)
    assert len(next_turns(crowded, 1)) == 2
    assert leaves_work(crowded, window(crowded, 1), next_turns(crowded, 1))
    assert not leaves_work(crowded, window(EMPTY, 1), next_turns(crowded, 1))
    assert next_turns(replace(crowded, sent={0: 1001}), 1) == []


def test_a_message_is_lost_only_if_it_should_have_come():
    old, new = Message("j", 0, "1", "q"), Message("j", 0, "2", "q")
    queue = replace(EMPTY, oldest={old: 100, new: 199})

    def lost(queue, first_level, in_use=(0,)):
        return lost_messages(queue, 200, in_use, lambda: first_level)

    assert lost(queue, 0) == lost(queue, 1, in_use=(0, 5)) == []
    assert lost(queue, 1) == lost(queue, LEVELS) == [old]
    assert lost(replace(queue, delivered={0: 150}), 0) == [old]
    assert lost(replace(queue, delivered={1: 150}), 0) == []


def test_a_straggler_is_copied_if_that_ends_it_sooner_or_it_is_long_overdue():
    def copies(theirs, due, mine=0.1, lead=0):
        paces = {("j", 0): mine} if mine else {}
        return bool(straggler([Running("j", 0, "b", 10, theirs, due)], paces.get, lead, now=100))

    assert copies(1, due=108)
    assert not copies(1, due=108, lead=9)
    assert not copies(1, due=108, mine=None)
    assert not copies(0.1, due=101)
    assert not copies(0, due=99)
    assert copies(0, due=95)


def test_a_slot_asks_for_a_task_just_in_time():
    def wait(*tasks, lead=0.1, **more):
        return seconds_to_next(tasks, 10, lead, MB, **more)

    assert wait() == wait(InHand(5, is_computed=True)) == 0
    assert wait(InHand()) == wait(InHand(), at_once=2) == math.inf
    assert wait(InHand(5, started=9)) == pytest.approx(3.78)
    assert wait(InHand(5, started=9), at_once=2) == 0
    assert wait(*[InHand(0.3)] * 3, lead=0.5) == 0
    assert wait(*[InHand(0.3)] * 8, lead=50) == wait(InHand(0, 2 * MB)) == math.inf


def test_a_new_stage_is_fetched_ahead_only_in_a_busy_pool_or_over_a_slow_link():
    assert guessed_seconds(0.01, lead=0.005, is_busy_pool=False) == math.inf
    assert guessed_seconds(0.01, lead=0.005, is_busy_pool=True) == 0.01
    assert guessed_seconds(0.01, lead=0.5, is_busy_pool=False) == 0.5


@pytest.mark.parametrize(
    ("speed", "backends", "worker", "is_served"),
    [
        (2e10, ("neon", "opencl"), "board", True),
        (1e12, ("neon", "opencl"), "board", False),
        (1e12, ("neon", "opencl"), "other", True),
        (1e12, ("neon",), "board", True),
    ],
)
def test_cores_leave_work_to_their_own_gpu_if_it_is_far_faster(speed, backends, worker, is_served):
    cpu = Slot("a", "board", "cpu", {"neon": 1e10}, 2**30, board={"beside_a_gpu": True})
    gpu = Slot("b", worker, "gpu0", {"opencl": speed}, 2**30, device="GPU")
    capability = Capability(Needs([Need(backends)]))
    assert capability.is_served_by(cpu, lambda: [cpu, gpu]) == is_served
    assert capability.is_served_by(cpu, lambda: [cpu])
