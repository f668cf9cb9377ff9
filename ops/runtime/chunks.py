"""Puts any number of rows through a plan, in chunks of the size that suits the backend."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Mapping

import numpy as np
from cachetools import LRUCache

from edgepool.ops.compiler.batching import batched, most_rows
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import Overflow
from edgepool.ops.multiples import ceil_div
from edgepool.ops.runtime.arena import Arena
from edgepool.ops.runtime.backend import Profiler
from edgepool.ops.runtime.planner import collector_paused
from edgepool.ops.runtime.program import Program

_CACHED_CHUNK_SIZES = 4
_CHUNKS_A_PROGRAM = 24
"""About how many chunks a GPU computes in the time that it takes to make a program."""
Arrays = Mapping[str, Array]


class Chunked:
    """Runs a plan for one row on many rows. It keeps a program for each recent chunk size.

    `may_cut` lets it run the plan's first ops in smaller chunks than the rest. `in_float32` makes
    the plan for the rows that overflow in a narrowed one.
    """

    def __init__(
        self,
        plan: Plan,
        arena: Arena,
        may_cut: bool = True,
        in_float32: Callable[[], Plan] | None = None,
    ) -> None:
        self._in_float32 = in_float32
        self.plan = plan
        self.arena = arena
        self._may_cut = may_cut
        self._programs: LRUCache[int, Program] = LRUCache(_CACHED_CHUNK_SIZES)
        self._padded_chunks = 0.0

    @functools.cached_property
    def batch_rows(self) -> int:
        if self._halves:
            return self._halves[1].batch_rows
        return min(self.arena.backend.batch_rows(self.plan), most_rows(self.plan))

    def program(self, rows: int) -> Program:
        if (program := self._programs.get(rows)) is None:
            with collector_paused():
                plan = batched(self.plan, rows) if rows > 1 else self.plan
                program = self._programs[rows] = Program(plan, self.arena)
        return program

    def map(self, inputs: Arrays, rows: int, profiler: Profiler | None) -> dict[str, Array]:
        outputs = {
            name: self.arena.result(TensorInfo(x.dtype, (rows, *x.shape)))
            for name, x in self.plan.outputs.items()
        }
        inputs = {name: inputs[name] for name in self.plan.inputs}
        if rows == 1 and not self.arena.backend.pads_chunks:
            self._run_row(inputs, outputs, profiler)
        elif profiler is None and self._is_enough_to_deal(rows):
            self._deal(inputs, outputs, rows)
        else:
            self._fill(inputs, outputs, rows, profiler)
        return outputs

    @functools.cached_property
    def _halves(self) -> tuple[Chunked, Chunked] | None:
        """The first ops and the rest, if the backend wants a chunk size for each."""
        if not (self._may_cut and (ops := self.arena.backend.head_ops(self.plan))):
            return None
        head, tail = self.plan.cut(ops)
        return Chunked(head, self.arena, False), Chunked(tail, self.arena, False)

    @functools.cached_property
    def _per_thread(self) -> list[Chunked]:
        return [
            Chunked(self.plan, arena, True, self._in_float32) for arena in self.arena.per_thread
        ]

    def _fill(self, inputs: Arrays, outputs: Arrays, rows: int, profiler: Profiler | None) -> None:
        parts = _parts(rows, ceil_div(rows, self.batch_rows))
        # A last part that is nearly full redoes a few rows, so it needs no program of its own.
        if len(parts[0]) - len(parts[-1]) <= rows // 32:
            parts[-1] = range(rows - len(parts[0]), rows)
        given = [_rows(inputs, part) for part in parts]
        for part, now, upcoming in zip(parts, given, [*given[1:], None], strict=True):
            results = _rows(outputs, part)
            try:
                if self._halves:
                    head, tail = self._halves
                    crossing = head.map(now, len(part), profiler)
                    tail.program(len(part)).run(crossing, results, profiler)
                else:
                    self._run_chunk(now, results, len(part), profiler, upcoming)
            except Overflow:
                if self._in_float32 is None:
                    raise
                # Only the rows that overflow alone go to float32, so none depends on another.
                for row in _parts(len(part), len(part)):
                    self._run_row(_rows(now, row), _rows(results, row), profiler)

    def _run_chunk(
        self,
        inputs: Arrays,
        outputs: Arrays,
        rows: int,
        profiler: Profiler | None,
        upcoming: Arrays | None,
    ) -> None:
        """Pads with copies of the last row, until that has wasted what a new program costs."""
        size = rows
        if self.arena.backend.pads_chunks and not profiler:
            size = min((n for n in self._programs if n >= rows), default=rows)
            self._padded_chunks += 1 - rows / size
            if self._padded_chunks > _CHUNKS_A_PROGRAM:
                self._padded_chunks, size = 0, rows
        if size == rows:
            self.program(rows).run(inputs, outputs, profiler, upcoming)
            return
        picked = np.arange(size).clip(max=rows - 1)
        padded = {name: np.empty((size, *x.shape[1:]), x.dtype) for name, x in outputs.items()}
        self.program(size).run({name: x[picked] for name, x in inputs.items()}, padded, None)
        for name, result in outputs.items():
            result[...] = padded[name][:rows]

    def _run_row(self, inputs: Arrays, outputs: Arrays, profiler: Profiler | None) -> None:
        try:
            self.program(1).run(inputs, outputs, profiler)
        except Overflow:
            if self._in_float32 is None:
                raise
            self._float32_program.run(inputs, outputs, profiler)

    @functools.cached_property
    def _float32_program(self) -> Program:
        assert self._in_float32 is not None
        return Program(self._in_float32(), self.arena)

    def _is_enough_to_deal(self, rows: int) -> bool:
        threads = self._per_thread if self._may_cut else []
        return bool(threads) and rows >= len(threads) * max(threads[0].batch_rows // 2, 1)

    def _deal(self, inputs: Arrays, outputs: Arrays, rows: int) -> None:
        """Each thread takes whole chunks, so threads never wait for each other within the plan."""
        threads = len(self._per_thread)
        count = min(threads * ceil_div(rows, threads * self._per_thread[0].batch_rows), rows)
        # Sizes differ by a row at most, the larger first, so that equal threads end together.
        edges = [part * (rows // count) + min(part, rows % count) for part in range(count + 1)]
        waiting = deque(itertools.starmap(range, itertools.pairwise(edges)))

        def work(own: Chunked) -> None:
            try:
                # A call ended by Ctrl-C may have left a thread at work here.
                with own.arena.in_use:
                    while part := _next(waiting):
                        own._fill(_rows(inputs, part), _rows(outputs, part), len(part), None)
            finally:
                waiting.clear()  # After an error or Ctrl-C the others stop too.

        self.arena.backend.side_by_side([functools.partial(work, s) for s in self._per_thread])


def _parts(rows: int, count: int) -> list[range]:
    size = ceil_div(rows, count)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


def _rows(arrays: Arrays, part: range) -> dict[str, Array]:
    return {name: x[part.start : part.stop] for name, x in arrays.items()}


def _next(waiting: deque[range]) -> range | None:
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return None
