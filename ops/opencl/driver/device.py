"""One device's memory and queues. Whatever the driver raises leaves here as a `DeviceError`."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import cast

import pyopencl as cl

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import DeviceError
from edgepool.ops.opencl.codegen.launch import Hardware
from edgepool.ops.opencl.driver import settings
from edgepool.ops.opencl.driver.pacing import Command, Pacer
from edgepool.ops.opencl.driver.pinned import CHUNK_BYTES, PinnedMemory
from edgepool.ops.opencl.driver.platforms import chosen_device

_PROFILING = cl.command_queue_properties.PROFILING_ENABLE
_DOT_EXTENSIONS = {"cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8"}
_HALF_NEEDS = cl.device_fp_config.ROUND_TO_NEAREST | cl.device_fp_config.INF_NAN
"""`cl_khr_fp16` also allows rounding to zero with no infinity, which would hide an overflow."""
_DEFAULT_TIMEOUT = 120.0
_EAGER_SECONDS = 3e-4
"""A wait polls without sleeping for this long, since a small model ends sooner than a sleep."""


class OpenCLDevice:
    def __init__(self) -> None:
        self.handle, self.info = chosen_device()
        self._timeout = settings.seconds(settings.TIMEOUT, _DEFAULT_TIMEOUT)
        with self.reporting("start"):
            self.context = cl.Context([self.handle])
            self._queue = cl.CommandQueue(self.context)
            self._side_queue = _profiling_queue(self.context)
            self.hardware = _hardware(self.handle)
            self.shares_memory = bool(self.handle.host_unified_memory)
        self.identity = f"{self.info.name}, {self.handle.version}, {self.info.driver}"
        self._pinning = threading.Lock()
        self._last: cl.Event | None = None
        self.is_paced = self.shares_memory and not self.hardware.is_cpu
        """Whether this is a board's GPU, whose launches must be short."""
        self._pacer = Pacer(self.hardware.units, self._wait, self._overran)

    @functools.cached_property
    def _pinned(self) -> PinnedMemory:
        return PinnedMemory(cl.CommandQueue(self.context))

    def failure(self, what: str) -> DeviceError:
        return DeviceError(f"The OpenCL device {self.info.name} {what}")

    @contextlib.contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            reason = "is out of memory, so it " if isinstance(error, cl.MemoryError) else ""
            raise self.failure(f"{reason}cannot {action}: {_gist(str(error))}.") from None

    def allocate(self, nbytes: int) -> cl.Buffer:
        if nbytes > self.hardware.allocation_limit:
            raise self.failure(
                f"is out of memory: {nbytes:,} bytes are needed in one block, "
                f"and it has at most {self.hardware.allocation_limit:,}."
            )
        flags = cl.mem_flags.ALLOC_HOST_PTR if self.shares_memory else 0
        with self.reporting(f"allocate {nbytes:,} bytes"):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | flags, max(nbytes, 1))

    def holding(self, array: Array) -> cl.Buffer:
        """New memory with a dense array's bytes in it."""
        memory = self.allocate(array.nbytes)
        self.upload(memory, 0, array)
        return memory

    def upload(self, memory: cl.Buffer, offset: int, array: Array) -> None:
        """Copies at once, beside any kernels that are running. They must not use that memory."""
        if not array.size:
            return
        with self.reporting("take data"):
            if self.shares_memory:
                access = cl.map_flags.WRITE_INVALIDATE_REGION
                with self._mapped(memory, offset, array, access) as mapped:
                    mapped[...] = array
            elif array.nbytes >= 2 * CHUNK_BYTES:
                with self._pinning:
                    self._pinned.upload(memory, offset, array)
            else:
                cl.enqueue_copy(self._side_queue, memory, array, dst_offset=offset)

    def download(self, memory: cl.Buffer, offset: int, array: Array) -> None:
        """Waits for the kernels, then copies."""
        self.finish()
        if not array.size:
            return
        with self.reporting("give data back"):
            if self.shares_memory:
                with self._mapped(memory, offset, array, cl.map_flags.READ) as mapped:
                    array[...] = mapped
            else:
                cl.enqueue_copy(self._side_queue, array, memory, src_offset=offset)

    def copy(self, target: cl.Buffer, to: int, source: cl.Buffer, at: int, nbytes: int) -> None:
        """Copies within the device, in turn with the kernels."""
        with self.reporting("copy data"):
            self._last = cl.enqueue_copy(
                self._queue, target, source, byte_count=nbytes, src_offset=at, dst_offset=to
            )

    def launch(self, commands: Sequence[Command]) -> None:
        with self.reporting("start a kernel"):
            if events := self._enqueue(self._queue, commands):
                self._last = events[-1]
            self._queue.flush()

    def time(self, commands: Sequence[Command]) -> float:
        """Runs the commands alone, and gives the seconds that the device spent on them."""
        self.finish()
        with self.reporting("time a kernel"):
            start = time.perf_counter()
            events = self._enqueue(self._side_queue, commands)
            self._pacer.finish()
            self._wait(self._side_queue, events[-1])
            if not self._side_queue.properties & _PROFILING:
                return time.perf_counter() - start
            return sum(event.profile.end - event.profile.start for event in events) * 1e-9

    def finish(self) -> None:
        if self._last is not None:
            with self.reporting("finish its work"):
                self._pacer.finish()
                self._wait(self._queue, self._last)
            self._last = None

    def _enqueue(self, queue: cl.CommandQueue, commands: Sequence[Command]) -> list[cl.Event]:
        if self.is_paced:
            return self._pacer.enqueue(queue, commands)
        return [command.enqueue(queue, 0, command.groups) for command in commands]

    def _overran(self, seconds: float) -> None:
        if "Panfrost" in self.info.name:
            raise self.failure(
                f"took {seconds:.1f} seconds over one job, "
                "so Linux may have reset it before its results were whole."
            )

    def _wait(self, queue: cl.CommandQueue, event: cl.Event) -> float:
        """Gives the seconds for which the event was seen to be incomplete.

        It polls, because OpenCL's own waits have no time limit, and Ctrl-C cannot end them.
        """
        queue.flush()
        waited, then = 0.0, time.perf_counter()
        while event.command_execution_status > cl.command_execution_status.COMPLETE:
            now = time.perf_counter()
            waited, then = waited + min(now - then, 1.0), now  # A suspended process is no hang.
            if waited > self._timeout:
                raise self.failure(
                    f"hangs: it has not answered for {self._timeout:g} seconds. "
                    f"If it is only slow, raise {settings.TIMEOUT}."
                )
            if waited < _EAGER_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 50, 0.002))
        event.wait()  # It raises if the work failed, and makes the results visible to other queues.
        return waited

    @contextlib.contextmanager
    def _mapped(
        self, memory: cl.Buffer, offset: int, like: Array, access: cl.map_flags
    ) -> Iterator[Array]:
        queue = self._side_queue
        mapped, event = cl.enqueue_map_buffer(
            queue, memory, access, offset, (like.size,), like.dtype, is_blocking=False
        )
        self._wait(queue, event)
        yield mapped.reshape(like.shape)
        self._wait(queue, cast(cl.MemoryMap, mapped.base).release(queue))


def _profiling_queue(context: cl.Context) -> cl.CommandQueue:
    """A queue that times its kernels, or a plain one where the GPU has no timestamps.

    OpenCL requires profiling, but rusticl refuses it then, as on Panfrost before Linux 6.13.
    """
    try:
        return cl.CommandQueue(context, properties=_PROFILING)
    except cl.Error:
        return cl.CommandQueue(context)


def _hardware(device: cl.Device) -> Hardware:
    is_cpu = device.type == cl.device_type.CPU
    lanes = device.native_vector_width_float
    extensions = set(device.extensions.split())
    return Hardware(
        is_cpu=is_cpu,
        units=device.max_compute_units,
        lanes=lanes if is_cpu and lanes in (8, 16) else 4,
        group_limit=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        local_is_dedicated=device.local_mem_type == cl.device_local_mem_type.LOCAL and not is_cpu,
        allocation_limit=device.max_mem_alloc_size,
        has_float16="cl_khr_fp16" in extensions and not _HALF_NEEDS & ~device.half_fp_config,
        has_dot=bool(extensions & _DOT_EXTENSIONS),
    )


def _gist(text: str) -> str:
    """A compiler's log can run to pages, and its first error says enough."""
    lines = text.splitlines()
    return next((line for line in lines if "error" in line), lines[0])
