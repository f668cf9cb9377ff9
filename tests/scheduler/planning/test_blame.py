"""What becomes of a task that failed, without a cluster."""

from dataclasses import replace

from edgepool.scheduler.planning.blame import Failure, Task, sentence
from edgepool.scheduler.planning.fleet import Slot

A, B = (Slot(id, id, "cpu", {"neon": 1}, 100, board={"total_memory": 1000}) for id in "ab")
LARGE = replace(B, id="large", board={"total_memory": 4000})
CRASH, NO_MEMORY = Failure("crashed", "it crashed"), Failure("memory", "it ran out")
BATCH, ROW = Task(0, "blob", 4, 5), Task(0, "blob", 4, 1)


def test_a_batch_is_halved_only_by_a_slot_that_has_shown_that_it_works_or_is_the_last():
    halves = [replace(BATCH, count=2), replace(BATCH, first=6, count=3)]
    assert sentence(BATCH, CRASH, A, True, [A, B]) == (halves, None)
    assert sentence(BATCH, CRASH, A, False, [A]) == (halves, None)
    (whole,), target = sentence(BATCH, CRASH, A, False, [A, B])
    assert (whole.count, whole.suspects, target) == (5, ["a"], B)
    assert sentence(whole, CRASH, B, False, [A, B]) == (halves, None)


def test_a_row_fails_on_its_second_strike_and_never_on_broken_boards_alone():
    (once,), target = sentence(ROW, CRASH, A, True, [A, B, LARGE])
    assert (once.verdict, target) == (None, B)
    assert sentence(once, CRASH, B, True, [A, B, LARGE]).parts[0].verdict == "it crashed"
    (twice,), target = sentence(once, CRASH, B, False, [A, B, LARGE])
    assert (twice.verdict, target) == (None, LARGE)


def test_a_row_that_lacked_memory_goes_to_a_larger_board_before_it_fails():
    (task,), target = sentence(replace(ROW, strikes=1), NO_MEMORY, A, True, [A, B, LARGE])
    assert (task.verdict, target) == (None, LARGE)
    assert sentence(task, NO_MEMORY, LARGE, True, [A, B, LARGE]).parts[0].verdict == "it ran out"
