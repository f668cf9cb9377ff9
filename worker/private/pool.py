"""Starts and stops a private pool. It loads little, so the pool boots while the model loads."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from edgepool.ops.errors import InputError, Refused

_MOST_WORKERS = 256
_STOP_SECONDS = 10


class PrivatePool:
    """A Redis on loopback that stores nothing, and a worker for each entry of `workers`.

    An entry names that worker's backends, or is None for all that are present.
    """

    def __init__(
        self,
        workers: Sequence[Sequence[str] | None],
        threads: int | None = None,
        tags: Sequence[str] = (),
        memory: int | None = None,
    ) -> None:
        port, password = _free_port(), secrets.token_hex(16)
        self.url = f"redis://:{password}@127.0.0.1:{port}/0"
        self._is_ready = False
        # The keeper has its own session, so Ctrl-C does not end it before it has cleaned up.
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "edgepool.worker.private.keeper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            start_new_session=True,
        )
        order = {"workers": workers, "threads": threads, "tags": tags, "memory": memory}
        self._tell(json.dumps({**order, "port": port, "password": password}))

    def wait_until_ready(self) -> None:
        if self._is_ready:
            return
        assert self._keeper.stdout is not None
        answer = self._keeper.stdout.readline()
        if problem := json.loads(answer) if answer else "Its processes ended at once.":
            raise Refused(f"The private pool did not start. {problem}")
        self._is_ready = True

    def close(self) -> None:
        if self._keeper.returncode is not None:
            return
        self._tell("stop")
        try:
            self._keeper.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.wait()

    def _tell(self, line: str) -> None:
        assert self._keeper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._keeper.stdin.write(line.encode() + b"\n")


def checked_count(workers: int) -> int:
    if not 1 <= workers <= _MOST_WORKERS:
        raise InputError(f"A private pool has 1 to {_MOST_WORKERS} workers, not {workers}.")
    return workers


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
