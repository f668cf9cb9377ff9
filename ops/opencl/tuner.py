"""Picks each op's fastest variant by timing a few, and remembers it by device and driver."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Array, Storage
from edgepool.ops.errors import BuildError
from edgepool.ops.opencl.codegen.launch import Hardware, Variant
from edgepool.ops.opencl.driver import settings
from edgepool.ops.opencl.memory import DeviceBackend
from edgepool.ops.opencl.verification import Verifier, agree
from edgepool.ops.opencl.workload import OpenCLWorkload, create
from edgepool.ops.opencl.workloads import variants
from edgepool.ops.runtime.backend import Buffer

_log = logging.getLogger("edgepool")
_WORTH_TUNING = 2**22
_REFILL = 0.05
"""A spent budget grows back by this share of the time that passes, for models loaded later."""
_SAMPLE = 65_521


class Choice(NamedTuple):
    """`cut_short_by` is the budget that ran out before every candidate was timed, if one did."""

    variant: str
    cut_short_by: float | None


class Tuner:
    def __init__(self, hardware: Hardware) -> None:
        self._verifier = Verifier()
        self._budget = settings.seconds(settings.TUNING, 2 if hardware.is_cpu else 20)
        self._candidates = 2 if hardware.is_cpu else 8
        self._spent_until = time.monotonic()

    def workload(self, backend: DeviceBackend, op: Op) -> OpenCLWorkload:
        found = variants(op, backend.hardware)
        first_right = self._verifier.first_right
        if len(found) == 1 or op.multiplications < _WORTH_TUNING:
            return first_right(backend, op, found)
        key = f"{_signature(op)} {sorted(variant.name for variant in found)}"
        name = backend.programs.entry_name("tuning", key)
        entry = read_entry(name)
        choice = Choice(*json.loads(entry)) if entry else None
        if choice and (choice.cut_short_by is None or choice.cut_short_by >= self._budget):
            found.sort(key=lambda variant: variant.name != choice.variant)
            return first_right(backend, op, found)
        best, is_complete = self._fastest(first_right(backend, op, found), backend, found)
        made = Choice(best.variant.name, None if is_complete else self._budget)
        write_entry(name, json.dumps(made).encode())
        return create(backend, op, best.variant) or best

    def _fastest(
        self, default: OpenCLWorkload, backend: DeviceBackend, found: Sequence[Variant]
    ) -> tuple[OpenCLWorkload, bool]:
        """The best workload, and whether there was time to try every candidate."""
        start = time.monotonic()
        debt = max(self._spent_until - start, 0) * _REFILL
        deadline = start + self._budget - debt
        if deadline - start <= self._budget / 20:
            return default, False
        rivals = [v for v in found[: self._candidates] if v is not default.variant]
        trial = Trial(backend, default.op, max(v.scratch_bytes for v in found))
        best, (least, expected) = default, trial.run(default)
        while rivals and time.monotonic() < deadline:
            rival = None
            with contextlib.suppress(BuildError):
                rival = create(backend, default.op, rivals.pop(0))
            if rival is None:
                continue
            seconds, sample = trial.run(rival)
            if not agree(sample, expected):
                _log.warning("%s: not using %s, which disagrees.", rival.id, rival.variant.name)
            elif seconds < least and self._verifier.is_right(backend, rival.op, rival.variant):
                best, least = rival, seconds
        self._spent_until = max(self._spent_until, start) + (time.monotonic() - start) / _REFILL
        return best, not rivals


class Trial:
    """Buffers of random values, on which to time the variants of one op."""

    def __init__(self, backend: DeviceBackend, op: Op, scratch_bytes: int) -> None:
        self._backend = backend
        self._inputs = [None if x.is_constant else self._random(x.storage) for x in op.inputs]
        self._output = self._random(op.output.storage)
        self._scratch = backend.allocate(scratch_bytes)

    def run(self, workload: OpenCLWorkload) -> tuple[float, Array]:
        """The best time of a few, and the end of the output."""
        workload.bind(self._inputs, self._output, self._scratch)
        times = [self._backend.device.time(workload.commands)]
        while len(times) < 2 or (len(times) < 5 and sum(times) < 0.01):
            times.append(self._backend.device.time(workload.commands))
        sample = np.empty(min(self._output.size, _SAMPLE), self._output.dtype)
        end = self._output.part(self._output.nbytes - sample.nbytes, sample.dtype, sample.size)
        self._backend.read(end, sample)
        return min(times), sample

    def _random(self, storage: Storage) -> Buffer:
        """Uploads one block of random values, and copies it on the device to fill the buffer."""
        buffer = self._backend.allocate(storage.nbytes).part(0, storage.dtype, storage.size)
        values = np.random.default_rng(0).random(min(storage.size, _SAMPLE))
        block = (values if storage.dtype.kind == "f" else values * 100).astype(storage.dtype)
        self._backend.write(buffer, block)
        filled = block.nbytes
        while more := min(filled, storage.nbytes - filled):
            self._backend.device.copy(buffer.memory, filled, buffer.memory, 0, more)
            filled += more
        return buffer


def _signature(op: Op) -> str:
    """What decides the best variant. Sizes that vary from task to task count by their magnitude."""
    shapes = [x.shape if x.is_constant else (x.size.bit_length(), x.shape[-1]) for x in op.inputs]
    window = getattr(op.primitive, "window", None)
    return f"{op.kind} {window} {op.inputs[0].dtype} {shapes} {op.output.size.bit_length()}"
