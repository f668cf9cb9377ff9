"""What whole commands cost. Each runs in a network namespace that has only loopback."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.timing import Comparison, alternate

RUN = [sys.executable, "-m", "edgepool", "run", "--overwrite"]
SCRIPTS = Path(__file__).with_name("job_scripts.py")
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
OFFLINE = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
COMPILED = {"PYTHONDONTWRITEBYTECODE": ""}
"""The peers are installed with their bytecode, so a checkout may keep its own."""

Command = Sequence[str | Path]


class Cost(NamedTuple):
    """The megabytes are the peak of the largest single process."""

    seconds: float
    cpu_seconds: float
    megabytes: float


def keep_to_one_core() -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def cost(command: Command, folder: Path | None = None, **settings: str) -> Cost:
    start = time.perf_counter()
    with _running(command, folder, **settings) as process:
        _, process.returncode, used = os.wait4(process.pid, 0)
    return Cost(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


def peak_of_all_processes(command: Command) -> float:
    """In MB of PSS. Sampling slows the command, so it is not timed."""
    peak = 0
    with _running(command) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.1)
    return peak / 1e6


def race(ours: Command, peer: Command, rounds: int) -> Comparison:
    return alternate(functools.partial(cost, ours), functools.partial(cost, peer), rounds)


@contextlib.contextmanager
def _running(
    command: Command, folder: Path | None = None, **settings: str
) -> Iterator[subprocess.Popen]:
    environment = os.environ | OFFLINE | COMPILED | settings
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*ISOLATED, *command], cwd=folder, env=environment, stdout=log, stderr=log
        )
        yield process
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-2000:]}")
