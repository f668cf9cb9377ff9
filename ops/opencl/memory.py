"""The part of the backend that owns the device and moves tensors to and from it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import DeviceError
from edgepool.ops.mapped import address_of
from edgepool.ops.opencl.codegen.launch import Hardware
from edgepool.ops.runtime.backend import BYTE, Backend, Buffer

_WORTH_SENDING_AHEAD = 2**20


class DeviceBackend(Backend):
    def __init__(self, threads: int | None = None) -> None:
        from edgepool.ops.opencl.driver.device import OpenCLDevice
        from edgepool.ops.opencl.driver.programs import Programs

        super().__init__(threads)
        self.device = OpenCLDevice()
        self.programs = Programs(self.device)
        self._staging: Buffer | None = None
        self._staged: list[tuple[Array, Buffer]] = []
        self._ahead: dict[Buffer, Array] = {}
        self._spare: list[Buffer] = []
        self._overflow: Buffer | None = None
        self._may_have_overflowed = False

    @property
    def hardware(self) -> Hardware:
        """What to plan kernels for."""
        return replace(self.device.hardware, is_frugal=self.frugal)

    def holding(self, flat: Array) -> Buffer:
        """A new buffer of just a flat array's size, with its values."""
        return Buffer(self, self.device.holding(flat), flat.dtype, flat.size)

    def overflow_flag(self) -> Buffer:
        """All kernels share one, since reading a flag for each would take longer than most do."""
        self._overflow = self._overflow or self.holding(np.zeros(1, np.int32))
        return self._overflow

    def overflowed(self) -> bool:
        """Whether a kernel raised the flag since the last `write`. It answers so only once."""
        flag = np.zeros(1, np.int32)
        if self._may_have_overflowed:
            self.read(self.overflow_flag(), flag)
        self._may_have_overflowed = False
        return bool(flag[0])

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(self, self.device.allocate(nbytes), BYTE, nbytes)

    @contextlib.contextmanager
    def sent_ahead(self, arrays: Iterable[Array]) -> Iterator[None]:
        sent = []
        try:
            with contextlib.suppress(DeviceError):  # Computing will meet it too, and report it.
                for array in arrays:
                    if array.flags.c_contiguous and array.nbytes >= _WORTH_SENDING_AHEAD:
                        buffer = self._spare_buffer(array.nbytes)
                        self.device.upload(buffer.memory, 0, array)
                        self._ahead[buffer] = array
                        sent.append(buffer)
            yield
        finally:
            for buffer in sent:
                del self._ahead[buffer]
                self._spare.append(buffer)

    def _spare_buffer(self, nbytes: int) -> Buffer:
        """Freeing memory makes a card wait for its kernels, so buffers are used again."""
        with contextlib.suppress(IndexError):
            if (buffer := self._spare.pop()).nbytes >= nbytes:
                return buffer
        return self.allocate(nbytes)

    def _found_ahead(self, array: Array) -> Buffer | None:
        for buffer, whole in self._ahead.copy().items():
            offset = address_of(array) - address_of(whole)
            if array.size and 0 <= offset <= whole.nbytes - array.nbytes:
                return buffer.part(offset, BYTE, array.nbytes)
        return None

    def prefetch(self, arrays: Iterable[Array]) -> None:
        dense = [array for array in arrays if array.flags.c_contiguous and array.size]
        dense = [array for array in dense if not self._found_ahead(array)]
        nbytes = sum(array.nbytes for array in dense)
        self._staged = []
        if self._staging is None or self._staging.nbytes < nbytes:
            self._staging = self.allocate(nbytes)
        offset = 0
        for array in dense:
            self.device.upload(self._staging.memory, offset, array)
            self._staged.append((array, self._staging.part(offset, BYTE, array.nbytes)))
            offset += array.nbytes

    def write(self, buffer: Buffer, array: Array) -> None:
        staged = next((part for known, part in self._staged if known is array), None)
        self._staged = [entry for entry in self._staged if entry[1] is not staged]
        staged = staged or self._found_ahead(array)
        self.device.finish()
        if self._overflow:
            self.device.upload(self._overflow.memory, 0, np.zeros(1, np.int32))
            self._may_have_overflowed = True
        if staged is None:
            self.device.upload(buffer.memory, buffer.offset, array)
        else:
            self.device.copy(
                buffer.memory, buffer.offset, staged.memory, staged.offset, staged.nbytes
            )
            self.device.finish()  # The next prefetch will overwrite what was staged.

    def read(self, buffer: Buffer, array: Array) -> None:
        self.device.download(buffer.memory, buffer.offset, array)

    def finish(self) -> None:
        self.device.finish()
