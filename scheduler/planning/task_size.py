"""How many rows go in a task, and how many may be in the pool at once. Pure functions."""

import math
from collections.abc import Sequence

from edgepool.ops.immutable import immutable
from edgepool.scheduler.planning.fleet import Slot
from edgepool.scheduler.planning.placement import Placed
from edgepool.scheduler.planning.routing import capable

TASK_SECONDS = 0.4
"""Long enough to hide a task's fixed cost, short enough that little is lost with a board."""

TASKS_PER_SLOT = 3
"""A run keeps this many in the pool: one at work, and the rest ready or on their way back."""

_UNTIMED_TASKS_PER_SLOT = _MOST_TASKS_PER_SLOT = 32
_QUEUED_SECONDS = 0.15
_LOCAL_BYTES = 2**21
_LOCAL_GROWTH = 4
_MOST_FIRST_ROWS, _FIRST_SECONDS = 16, 1.0
_DEVICE_INPUT_BYTES = 2**26
_DEVICE_READ_BYTES = 14 * 2**20
"""A little less than a source puts in a batch, so that it does not cut one to an odd size."""
_TASK_BYTES = 2**23
_UNPACKED_BYTES = 2**25
_WINDOW_BYTES = 2**27
_ROW_NUMBER_BYTES = 8
_MOST_ROWS = 2**13
DECODED_BYTES_A_SECOND = 3e7
USUAL_SPEED = 1e10


@immutable
class Sizing:
    """`row_bytes` is the most that one row takes in Redis, at any stage, and `resting_bytes`
    the most before its first stage or after its last.

    `pace` is the seconds a row that a task is expected to take, until one has been timed.
    """

    row_bytes: int
    resting_bytes: int
    most_rows: int
    pace: float
    fixed: int | None

    def rows(
        self, left: float, slots: int = 1, pace: float | None = None, window: int | None = None
    ) -> int:
        """For the next task, with `left` rows unfinished and at most `window` in the pool.

        Tasks shrink towards the end, so that slots finish together. Sizes are powers of two,
        because a backend plans anew for each size.
        """
        if self.fixed:
            return self.fixed
        slots = max(slots, 1)
        usual = min(self.most_rows, TASK_SECONDS / max(pace or self.pace, 1e-9))
        if window:
            usual = min(usual, window / (2 * slots))
            if pace is None:  # Until a task is timed the pace is a guess, so tasks stay small.
                usual = min(usual, left / (_UNTIMED_TASKS_PER_SLOT * slots))
        share = left / (2 * TASKS_PER_SLOT * slots)
        smallest = min(usual / 4, 2 * share)
        return _power_of_two(usual, max(share, smallest))

    def window(self, slots: int, free_bytes: float) -> int:
        """The most rows in the pool at once. A task's result lies beside its input for a moment."""
        return max(1, int(min(_WINDOW_BYTES * max(1, slots / 8), free_bytes / 3) / self.row_bytes))


def _power_of_two(*limits: float) -> int:
    """The largest that is within all the limits, and at least 1."""
    return 1 << int(math.log2(max(1, min(limits))))


def first_local_rows(pace: float, row_bytes: float) -> int:
    """The batch size to start at in this process, by a row's expected seconds and its bytes."""
    fitting = _FIRST_SECONDS / max(pace, 1e-9), _LOCAL_BYTES / max(row_bytes, 1)
    return _power_of_two(_MOST_FIRST_ROWS, *fitting)


def tasks_per_slot(task_seconds: float | None) -> int:
    """How many a run keeps in the pool for each slot. Tiny tasks then move in groups."""
    queued = _QUEUED_SECONDS / max(task_seconds or TASK_SECONDS, 1e-6)
    return min(max(TASKS_PER_SLOT, int(queued)), _MOST_TASKS_PER_SLOT)


def local_rows(size: int, rows: int, seconds: float, nbytes: int) -> int:
    """The batch size that follows `size` in this process, by what the last `rows` took."""
    row_bytes = max(nbytes // rows, 1)
    most_rows = min(_MOST_ROWS, _LOCAL_BYTES // row_bytes, _LOCAL_GROWTH * size)
    return Sizing(row_bytes, row_bytes, most_rows, seconds / rows, None).rows(math.inf)


def device_rows(wanted: float, row_bytes: float, input_bytes: int) -> int:
    """A batch size for a GPU in this process, by a row's bytes as read and as computed."""
    fitting = _DEVICE_READ_BYTES / max(row_bytes, 1), _DEVICE_INPUT_BYTES / max(input_bytes, 1)
    return _power_of_two(wanted, _MOST_ROWS, *fitting)


def sizing(
    placed: Sequence[Placed],
    slots: Sequence[Slot],
    sent_bytes: float,
    input_bytes: int,
    result_bytes: int,
    fixed: int | None,
    children: float = 1.0,
) -> Sizing:
    """`sent_bytes` is the size of a row as it is sent, and `input_bytes` as the graph takes it.

    The graph runs `children` times for a row, as for each frame of a stretch of video.
    """
    between = [int(stage.bytes_out * children) for stage in placed[:-1]]
    resting_bytes = int(max(sent_bytes, result_bytes * children)) + _ROW_NUMBER_BYTES
    row_bytes = max([resting_bytes, *between])
    unpacked = max(input_bytes, *(stage.bytes_out for stage in placed), 1)
    seconds, room = sent_bytes / DECODED_BYTES_A_SECOND, float(_UNPACKED_BYTES)
    for stage in placed:
        able = capable(stage.need, slots)
        speeds = [stage.need.speed_on(slot) for slot in able] or [USUAL_SPEED]
        seconds += children * stage.need.work * len(speeds) / sum(speeds)
        # Rows in and rows out share what the weights leave of the budget.
        room = min([room, *((slot.memory - stage.need.memory) / 2 for slot in able)])
    most_rows = min(_MOST_ROWS, _TASK_BYTES // row_bytes, int(room) // unpacked)
    return Sizing(row_bytes, resting_bytes, max(most_rows, 1), seconds / len(placed), fixed)
