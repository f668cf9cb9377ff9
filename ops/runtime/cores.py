"""The cores that this process computes on, and the sizes of their caches."""

import functools
import os
from pathlib import Path

from edgepool.ops.limits import cpu_quota

_CPUS = Path("/sys/devices/system/cpu")
_FAST_SHARE = 0.7
"""A core is fast if it has at least this share of the capacity of the fastest."""
_quota = functools.cache(cpu_quota)


@functools.cache
def fast_cores() -> tuple[int, ...]:
    """The cores that this process may use, without the little ones of a big.LITTLE chip."""
    return fastest(
        {core: _number(f"cpu{core}/cpu_capacity", 1) for core in os.sched_getaffinity(0)}
    )


def default_threads() -> int:
    """One for each fast core. More than a cgroup's CPU quota allows would only be throttled."""
    return len(fast_cores()[: _quota()])


def fastest(capacities: dict[int, int]) -> tuple[int, ...]:
    floor = _FAST_SHARE * max(capacities.values())
    return tuple(sorted(core for core, capacity in capacities.items() if capacity >= floor))


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of a fast core's first or second data cache. Many boards do not say."""
    index, usual_kilobytes = {1: (0, 32), 2: (2, 512)}[level]
    return 1024 * _number(f"cpu{fast_cores()[0]}/cache/index{index}/size", usual_kilobytes)


@functools.cache
def are_cortex_a55() -> bool:
    """Whether all the fast cores are of that kind, whatever their revision."""
    names = (f"cpu{core}/regs/identification/midr_el1" for core in fast_cores())
    return all(_number(name, 0) & 0xFF00FFF0 == 0x4100D050 for name in names)


def _number(path: str, default: int) -> int:
    try:
        return int((_CPUS / path).read_text().strip().removesuffix("K"), 0) or default
    except (OSError, ValueError):
        return default
