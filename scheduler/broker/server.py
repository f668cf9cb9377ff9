"""Starts Redis. It loads little, so that a private pool's Redis is up before anything else."""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping
from typing import IO

from edgepool.ops.errors import Refused
from edgepool.scheduler.processes import die_with_parent


def server_program() -> str:
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    raise Refused(
        "Redis is not installed: there is no redis-server on the PATH. "
        "Install it, as with `sudo apt install redis-server`."
    )


def machine_memory() -> int:
    """The machine's memory in bytes, or this container's limit if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        with open("/sys/fs/cgroup/memory.max", encoding="ascii") as limit:
            return min(total, int(limit.read()))
    except (OSError, ValueError):
        return total


def start_server(settings: Mapping[str, object], log: int | IO[str]) -> subprocess.Popen[bytes]:
    """The settings go through a pipe, so the password is in no file and no list of processes."""
    safe = {"save": "", "maxmemory-policy": "noeviction", "loglevel": "warning"}
    lines = (f'{name} "{_escaped(value)}"\n' for name, value in {**safe, **settings}.items())
    server = subprocess.Popen(
        [server_program(), "-"],
        stdin=subprocess.PIPE,
        stdout=log,
        preexec_fn=lambda: die_with_parent(signal.SIGTERM),
    )
    assert server.stdin is not None
    with server.stdin:
        server.stdin.write("".join(lines).encode())
    return server


def _escaped(value: object) -> str:
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(str(value)))
