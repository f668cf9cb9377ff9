"""Keeps a slot's child process running, and finds which tasks it crashed or hung on."""

import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from edgepool.scheduler.planning.blame import Failure
from edgepool.scheduler.processes import die_with_parent
from edgepool.worker.board.probe import forking
from edgepool.worker.lease import Lease
from edgepool.worker.progress import Progress, Reporter

_SILENT_SECONDS = 120
"""A child that computes nothing and says nothing for this long is stuck."""
_FALSE_START_SECONDS = 2
_MOST_FALSE_STARTS = 30


class Watchdog:
    """The child is forked, which is quick and shares memory. That is safe because this process has
    no threads and never opens a backend."""

    def __init__(self, serve: Callable[[Reporter], None], lease: Lease) -> None:
        self._serve, self._lease = serve, lease
        self._false_starts = self._passed = 0
        self._start()

    def watch(self, seconds: float) -> None:
        """Waits a while for a failure, and then looks at the child's progress."""
        try:
            if self._child.poll(seconds):
                ticket, failure = self._child.recv()
                self._tasks_failed([ticket], failure)
                self._child.send(None)
        except (EOFError, ConnectionError):
            self._process.join()
            self._replace(list(self._progress.computing()), _death(self._process.exitcode or 0))
        else:
            self._note_passes()
            self._check_times(time.monotonic())

    def _check_times(self, now: float) -> None:
        if overdue := self._progress.computing(due_before=now):
            cause = f"it hung, and was stopped after {min(overdue.values()):.0f} s"
            self._replace(list(overdue), Failure("hung", cause))
        elif not self._progress.computing() and now - self._progress.heard_at > _SILENT_SECONDS:
            self._replace([], Failure("hung", "its process stopped answering"))

    def _note_passes(self) -> None:
        before, self._passed = self._passed, self._progress.passed
        self._lease.is_sound |= self._passed > before

    def _tasks_failed(self, tickets: list[str], failure: Failure) -> None:
        self._note_passes()
        self._lease.tasks_failed(tickets, failure)

    def _replace(self, tickets: list[str], failure: Failure) -> None:
        self._process.kill()
        self._process.join()
        self._child.close()
        self._tasks_failed(tickets, failure)
        is_false_start = not tickets and time.monotonic() - self._started_at < _FALSE_START_SECONDS
        self._false_starts = self._false_starts + 1 if is_false_start else 0
        if self._false_starts >= _MOST_FALSE_STARTS:
            self._lease.end(f"its Celery worker does not start: {failure.cause}")
        if not self._lease.is_over:
            self._start()

    def _start(self) -> None:
        self._child, parent = forking.Pipe()
        self._progress, self._passed = Progress.shared(), 0
        self._started_at = time.monotonic()
        self._process = forking.Process(target=self._run_child, args=(parent,))
        self._process.start()
        parent.close()

    def _run_child(self, parent: Connection) -> None:
        die_with_parent()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent drains the slot.
        self._serve(Reporter(self._progress, parent))


def _death(code: int) -> Failure:
    if code == -signal.SIGKILL:
        cause = "its process was killed with SIGKILL, as when the board runs out of memory"
        return Failure("killed", cause)
    names = {-number: number.name for number in signal.Signals}
    return Failure("crashed", f"it crashed its process with {names.get(code, f'the code {code}')}")
