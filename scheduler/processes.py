"""Makes sure that no process outlives the one that started it."""

import contextlib
import ctypes
import os
import signal
import sys

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def end_descendants(sparing: int | None = None) -> None:
    """Kills and reaps all that this process started, parents first so that none is replaced."""
    while descendants := [p for p in psutil.Process().children(recursive=True) if p.pid != sparing]:
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in descendants:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, 0)


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    _control_process(_PR_SET_PDEATHSIG, by)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent dies."""
    _control_process(_PR_SET_CHILD_SUBREAPER, 1)


def _control_process(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
