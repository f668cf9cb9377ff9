"""Starts Redis. It loads little, so that a private pool's Redis is up before anything else."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping
from typing import IO

from edgepool.ops.errors import Refused
from edgepool.scheduler.processes import die_with_parent

NEWER_REDIS = (
    "Debian 12 and Ubuntu 24.04 have it; on older systems, install it from packages.redis.io, "
    "or with `conda install -c conda-forge redis-server`."
)


def server_program() -> str:
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    raise Refused(
        "Redis is not installed: there is no redis-server on the PATH. "
        "Install it, as with `sudo apt install redis-server`."
    )


def checked_program() -> str:
    """Redis 6 lacks what the ledger's script needs."""
    program = server_program()
    said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    if (version := re.search(r"v=((\d+)[\d.]*)", said)) and int(version[2]) < 7:
        raise Refused(
            f"{program} is Redis {version[1]}, and edgepool needs Redis 7 or later. {NEWER_REDIS}"
        )
    return program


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
    with contextlib.suppress(BrokenPipeError), server.stdin:  # The caller sees that it has ended.
        server.stdin.write("".join(lines).encode())
    return server


def _escaped(value: object) -> str:
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(str(value)))
