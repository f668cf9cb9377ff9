"""Shares a job's batches between this process's CPU and its GPU, by what each is measured to do."""

import contextlib
import time
from collections.abc import Callable, Sequence

from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.rows.stage import StageRunner
from edgepool.ops.runtime.registry import DEVICE
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.planning.fleet import WORTH_A_CPU
from edgepool.scheduler.planning.task_size import (
    USUAL_SPEED,
    device_rows,
    first_local_rows,
    local_rows,
)

HEAD_START_SECONDS = 3.0
"""The CPU computes only after this long, by when a GPU with a warm cache has shown its speed."""
_MOST_DEPTH = 12


class Lane:
    """A pipeline's stages on the CPU or on a GPU. One job's batch size is where the next starts."""

    def __init__(
        self, request: JobRequest, runners: Sequence[StageRunner], fixed_rows: int | None
    ) -> None:
        self.runners, self._fixed_rows = runners, fixed_rows
        self.opened_at = time.monotonic()
        self.batch_size, self.is_growing = fixed_rows or 1, not fixed_rows
        pipeline, survey, first = request.pipeline, request.pipeline.survey, runners[0]
        self.usual_pace = survey.multiplications / (USUAL_SPEED * first.threads)
        self._input_bytes = sum(survey.tensors[port.name].nbytes for port in pipeline.graph.inputs)
        if first.is_on_device and not (fixed_rows or pipeline.splitter):
            rows = first.backends[DEVICE].filling_work / max(survey.multiplications, 1)
            self.batch_size = device_rows(rows, request.source.row_bytes, self._input_bytes)
        elif not fixed_rows and _is_surveyed_whole(pipeline):  # Each smaller size costs a program.
            scale = request.source.row_bytes / max(self._input_bytes, 1)
            results = sum(survey.tensors[port.name].nbytes for port in pipeline.graph.outputs)
            row_bytes = max(self._input_bytes, results)
            self.batch_size = first_local_rows(scale * self.usual_pace, scale * row_bytes)

    @property
    def is_on_device(self) -> bool:
        return any(runner.is_on_device for runner in self.runners)

    @property
    def depth(self) -> int:
        """How many batches to keep under way. Many cores decode on while their GPU loads."""
        threads = self.runners[0].threads
        return min(max(3 * threads // 4, 3), _MOST_DEPTH) if self.is_on_device else min(threads, 2)

    @property
    def pace(self) -> float:
        """The fewest seconds that the graph has taken for a row, or infinity before its first."""
        return self.runners[0].pace

    def timed(self, run: Callable[[Batch], Batch], batch: Batch) -> Batch:
        """Sizes later batches by this one. On the CPU, it has all cores for its row steps too."""
        is_on_device = self.is_on_device
        with contextlib.nullcontext() if is_on_device else self.runners[0].backends.turn:
            start = time.perf_counter()
            result = run(batch)
            seconds = time.perf_counter() - start
        size, rows, nbytes = self.batch_size, len(batch), max(batch.nbytes, result.nbytes)
        if self._fixed_rows:
            return result
        if is_on_device:  # A new size costs a device a new program, so it never shrinks for time.
            wanted = max(size, local_rows(size, rows, seconds, 0))
            self.batch_size = device_rows(wanted, nbytes / rows, self._input_bytes)
        else:
            self.batch_size = local_rows(size, rows, seconds, nbytes)
            self.is_growing &= self.batch_size > size
        return result


def _is_surveyed_whole(pipeline: RowPipeline) -> bool:
    """Whether the survey shows all of a row's work: its one step only shapes it for the graph."""
    has_more = pipeline.splitter or pipeline.then or pipeline.survey.depends_on_data
    return len(pipeline.before) == 1 and not has_more


def paying(cpu: Lane, gpu: Lane) -> list[Lane]:
    """The lanes that should get batches now, the faster first.

    The cores decode for the GPU. They also compute if they have kept it busy, and are not far
    slower than it.
    """
    cpu_pace = min(cpu.pace, cpu.usual_pace)
    if not gpu.is_on_device:
        return [cpu]
    if time.monotonic() - gpu.opened_at < HEAD_START_SECONDS:
        return [gpu]
    if cpu.pace < gpu.pace:
        return [cpu, gpu]
    pays = gpu.runners[0].is_backed_up and gpu.pace >= WORTH_A_CPU * cpu_pace
    return [gpu, cpu] if pays else [gpu]
