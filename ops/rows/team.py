"""Applies row steps, the slow ones on several cores."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from edgepool.ops.rows.batch import Batch, RowStep

if TYPE_CHECKING:
    from edgepool.ops.rows.step_process import StepProcess

_PARTS_A_THREAD = 4
THREADS_A_GIL = 6
"""About a tenth of decoding a photo is Python, so more threads would queue for the GIL."""

_idle: list[StepProcess] = []


def apply_steps(
    steps: Sequence[RowStep], batch: Batch, threads: int = 1, may_spawn: bool = False
) -> Batch:
    """With `may_spawn`, many threads hand the parts of a large batch to a process each."""
    for step in steps:
        parts = min(len(batch), threads * _PARTS_A_THREAD)
        if min(parts, threads) < 2 or not getattr(step, "is_slow", False):
            batch = step.apply(batch) if parts else batch
            continue
        apply = step.apply
        if may_spawn and threads > THREADS_A_GIL and len(batch) >= threads:
            apply, parts = functools.partial(_in_process, step), threads
        bounds = np.linspace(0, len(batch), parts + 1, dtype=int).tolist()
        pieces = list(map(batch.part, bounds, bounds[1:]))
        try:
            done = _team(threads).map(apply, pieces)
        except RuntimeError:  # The main thread has ended, or there is no room for another.
            done = map(step.apply, pieces)
        batch = Batch.join([*done, batch.only_failures()])
    return batch


def spawn_early(steps: Sequence[RowStep], threads: int) -> None:
    """Starts the processes that `apply_steps` will want, so that they load while a GPU does."""
    if threads > THREADS_A_GIL and any(getattr(step, "is_slow", False) for step in steps):
        with contextlib.suppress(RuntimeError):
            for _ in range(threads - len(_idle)):
                _team(threads).submit(lambda: _idle.append(_new_process()))


def end_idle_processes() -> None:
    _idle.clear()


@functools.cache
def _team(threads: int) -> ThreadPoolExecutor:
    """All batches share one queue, so the oldest ends first and no core waits between two."""
    return ThreadPoolExecutor(threads, "row steps")


def _in_process(step: RowStep, batch: Batch) -> Batch:
    """What a process fails at is done here, so that errors are the same either way."""
    try:
        process = _idle_process()
        done = process.apply(step, batch)
    except OSError:
        return step.apply(batch)
    _idle.append(process)
    return done


def _idle_process() -> StepProcess:
    with contextlib.suppress(IndexError):
        return _idle.pop()
    return _new_process()


def _new_process() -> StepProcess:
    from edgepool.ops.rows.step_process import StepProcess  # Sockets are slow to import.

    return StepProcess()


os.register_at_fork(after_in_child=_team.cache_clear)
os.register_at_fork(after_in_child=end_idle_processes)
