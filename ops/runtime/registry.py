"""The backends by name. Each is imported when it is first asked for."""

import importlib
import logging
import numbers
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator

from edgepool.ops.errors import DeviceError, InputError
from edgepool.ops.runtime.backend import Backend

_CLASSES = {"neon": "NeonBackend", "opencl": "OpenCLBackend", "reference": "ReferenceBackend"}
NAMES = tuple(_CLASSES)
DEVICE = "opencl"
"""The backend that leaves the cores free while it computes."""


def backend_class(name: str) -> type[Backend]:
    module = importlib.import_module(f"edgepool.ops.{name}.backend")
    found: type[Backend] = getattr(module, _CLASSES[name])
    return found


def checked_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """A user's list, or names joined by commas, in the user's order but with `reference` last."""
    listed = [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]
    unknown = [name for name in listed if name not in NAMES]
    if unknown or not listed:
        raise InputError(
            f"There is no backend {''.join(unknown[:1])!r}. Choose from {', '.join(NAMES)}."
        )
    return tuple(sorted(dict.fromkeys(listed), key=lambda name: name == "reference"))


def present() -> Iterator[str]:
    """The default backends of this machine. It is lazy, because finding a GPU is slow."""
    return (name for name in NAMES if backend_class(name).is_present())


class Backends:
    """Opens each backend once, so that all stages share its device and its packed weights.

    Threads that share it hold `turn` while they compute.
    """

    def __init__(
        self,
        threads: int | None = None,
        frugal: bool = False,
        may_grow: Callable[[Hashable, int], bool] | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, numbers.Integral) and threads >= 1):
            raise InputError(f"threads must be a whole number from 1, not {threads!r}.")
        self.threads = threads
        self._frugal, self._may_grow = frugal, may_grow
        self._open: dict[str, Backend] = {}
        self.failed: dict[str, str] = {}
        self.turn = threading.RLock()

    def __getitem__(self, name: str) -> Backend:
        if name not in self._open:
            with self.turn:
                if name not in self._open:
                    backend = backend_class(name)(self.threads)
                    backend.frugal, backend.may_grow = self._frugal, self._may_grow
                    self._open[name] = backend
        return self._open[name]

    def works(self, name: str) -> bool:
        """Whether the backend is usable. It is opened if need be, which may show that it is not."""
        try:
            if name not in self.failed:
                self[name]
        except DeviceError as error:
            self.take_out(name, error)
        return name not in self.failed

    def take_out(self, name: str, error: DeviceError) -> None:
        """Gives no more work to a backend whose device has failed. `failed` keeps the reason."""
        logging.getLogger("edgepool").warning("%s Taking %s out of use.", error, name)
        self.failed[name] = str(error)
        self._open.pop(name, None)
