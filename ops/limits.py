"""The memory and CPU time that this process may use, under its cgroups and its ulimits."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path


def machine_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the lowest limit on this process if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    for group in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
    return min(limit for limit in limits if limit > 0)


def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many cores' worth of time this process may take, rounded up, if that is limited."""
    quotas = []
    for group in _cgroups(root, "cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match [number for name in names for number in _numbers(group / name)]:
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in version 2 and in version 1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """A limit that is not set reads `max` or -1, and is left out."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
