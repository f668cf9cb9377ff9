"""Mends what a power cut leaves of Redis's append-only files."""

import logging
import mmap
import os
import re
import shutil
import subprocess
from pathlib import Path

from edgepool.ops.errors import Refused
from edgepool.ops.files import atomic_write
from edgepool.scheduler.broker.server import server_program

log = logging.getLogger("edgepool")
_COUNT = re.compile(rb"\*(\d{1,9})\r\n")
_LENGTH = re.compile(rb"\$(\d{1,12})\r\n")
_COMMAND = re.compile(rb"\*\d{1,9}\r\n\$\d{1,2}\r\n[A-Za-z]+\r\n")


def recover(data: Path) -> None:
    """Mends a torn tail or a torn manifest. Any other damage is refused."""
    folder = data / "appendonlydir"
    for unfinished_rewrite in data.glob("temp-rewriteaof-*.aof"):
        unfinished_rewrite.unlink()
    manifest = folder / "appendonly.aof.manifest"
    logs = sorted(folder.glob("*.incr.aof"), key=lambda path: (len(path.name), path.name))
    if not (manifest.exists() or any(path.stat().st_size for path in logs)):
        return  # Redis has stored nothing yet.
    listed = manifest.read_bytes() if manifest.exists() else b""
    if b"\0" in listed or not listed.endswith(b"\n"):
        _rewrite_manifest(manifest, logs)
    while damage := _first_damage(manifest):
        path, whole = damage
        if path not in logs or _has_commands_after(path, whole, logs[logs.index(path) + 1 :]):
            raise _refusal(path, f"is damaged after byte {whole:,}, and not only at its end")
        _cut(path, whole, data)


def _rewrite_manifest(manifest: Path, logs: list[Path]) -> None:
    """Redis starts empty without a manifest. One can be rebuilt unless a rewrite had begun."""
    bases = list(manifest.parent.glob("*.base.*"))
    if len(bases) != 1 or len(logs) != 1:
        raise _refusal(manifest, "is missing or damaged")
    with atomic_write(manifest, 0o600, exclusive=True) as file:
        for path, kind in (bases[0], "b"), (logs[0], "i"):
            file.write(f"file {path.name} seq {path.name.split('.')[-3]} type {kind}\n".encode())
    log.warning("%s was missing or torn, as after a power cut, and was written anew.", manifest)


def _first_damage(manifest: Path) -> tuple[Path, int] | None:
    """The file, and how many of its bytes are whole transactions, by Redis's own checker."""
    check = subprocess.run(
        ["redis-check-aof", manifest.resolve()],  # Under this name, redis-server checks a file.
        executable=shutil.which("redis-check-aof") or server_program(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if check.returncode == 0:
        return None
    if found := re.search(r"filename=(\S+), size=\d+, ok_up_to=(\d+),.* diff=[1-9]", check.stdout):
        return manifest.parent / found[1], int(found[2])
    last_line = (check.stdout + check.stderr).strip().rpartition("\n")[2]
    raise _refusal(manifest.parent, f"is damaged ({last_line})")


def _has_commands_after(path: Path, whole: int, later: list[Path]) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        while end := _command_end(content, whole):  # These belong to an unfinished transaction.
            whole = end
        if _COMMAND.search(content, whole + 1):
            return True
    return any(_COMMAND.search(other.read_bytes()) for other in later)


def _command_end(content: mmap.mmap, start: int) -> int | None:
    if not (count := _COUNT.match(content, start)):
        return None
    end = count.end()
    for _ in range(int(count[1])):
        if not (length := _LENGTH.match(content, end)):
            return None
        end = length.end() + int(length[1]) + 2
        if content[end - 2 : end] != b"\r\n":
            return None
    return end


def _cut(path: Path, whole: int, data: Path) -> None:
    copy, lost = data / f"{path.name}.before-cut-at-{whole}", path.stat().st_size - whole
    try:
        with path.open("rb") as original, atomic_write(copy, 0o600, exclusive=True) as file:
            shutil.copyfileobj(original, file)
    except OSError as error:
        raise Refused(
            f"{path} has a torn end, and no copy can be kept before it is cut: {error.strerror}. "
            "Make room, and start the broker again."
        ) from None
    os.truncate(path, whole)
    log.warning(
        "%s ended in %s bytes of an unfinished write, as after a power cut. They were cut off. "
        "A copy of the whole file is in %s, which may be deleted.",
        *(path, f"{lost:,}", copy),
    )


def _refusal(path: Path, problem: str) -> Refused:
    return Refused(
        f"{path} {problem}. Nothing was cut from it. Restore it from a backup, or copy the folder "
        "and run `redis-check-aof --fix` on appendonly.aof.manifest, which drops all that follows "
        "the damage. To start with no jobs, move appendonlydir away."
    )
