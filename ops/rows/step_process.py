"""A child process that applies row steps, since one GIL cannot keep many decoders busy.

It is started by its module's name, because a fork is unsafe beside threads and a GPU's driver, and
`multiprocessing` would import the user's script again. Only its parent can write to its socket.
"""

import contextlib
import importlib
import os
import pickle
import select
import socket
import subprocess
import sys
import weakref
from typing import Any

import numpy as np

from edgepool.ops.rows.batch import Batch, RowStep

_IDLE_SECONDS = 60
_NICENESS = 5
"""The threads that feed a GPU must not wait for a core behind its decoders."""


class StepProcess:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # Whatever default timeout the user's program has set.
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | environment,
                process_group=0,  # Ctrl-C is for the parent, which would start another.
            )
        weakref.finalize(self, _end, process, self._socket, os.getpid())

    def apply(self, step: RowStep, batch: Batch) -> Batch:
        """Raises `OSError` if the process has ended, as it does on any error or when long idle."""
        _send(self._socket, (step, batch))
        done: Batch = _receive(self._socket)
        return done


def _end(process: subprocess.Popen[bytes], link: socket.socket, parent: int) -> None:
    link.close()
    if os.getpid() == parent:
        process.kill()
        process.wait()


def _send(link: socket.socket, value: object) -> None:
    """Arrays follow the pickle as they lie in memory, so neither side copies them under its GIL."""
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, 5, buffer_callback=arrays.append)
    parts = [memoryview(pickled), *(array.raw() for array in arrays)]
    link.sendall(np.array([len(parts), *map(len, parts)], np.int64).data)
    for part in parts:
        link.sendall(part)


def _receive(link: socket.socket) -> Any:
    def read(nbytes: int) -> memoryview:
        rest = whole = np.empty(nbytes, np.uint8).data
        while len(rest):
            if not (count := link.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            rest = rest[count:]
        return whole

    (count,) = read(8).cast("q")
    pickled, *arrays = map(read, read(8 * count).cast("q"))
    return pickle.loads(pickled, buffers=arrays)


def _serve() -> None:
    os.nice(_NICENESS)
    importlib.import_module("edgepool.ops.rows.pixels")  # Before the first photo waits for it.
    link = socket.socket(fileno=0)
    with contextlib.suppress(OSError):
        while select.select([link], [], [], _IDLE_SECONDS)[0]:
            step, batch = _receive(link)
            _send(link, step.apply(batch))


if __name__ == "__main__":
    _serve()
