"""A board's heat, throttling and free memory. A sensor that cannot be read is left out."""

import os
from pathlib import Path
from typing import Any

from edgepool.worker.settings import available_memory

_THROTTLED_NOW = 0b1110
"""The bits of a Raspberry Pi's firmware flags that say its clock is being held down."""
_PI_THROTTLES_FROM = 80
"""A Raspberry Pi's firmware lowers the clock from this temperature, unseen by cpufreq."""
_COLDEST = -100
"""A Jetson's zone that is powered down may read -256."""
_CAPPED_SHARE = 0.8
"""A ceiling above this share of the highest clock may only mean that boost is off."""


def vitals(root: Path = Path("/sys")) -> dict[str, Any]:
    """What changes from second to second. A board that has no sensor gives None."""
    readings = (value / 1000 for value in _numbers(root, "class/thermal/thermal_zone*/temp"))
    temperature = max((value for value in readings if value > _COLDEST), default=None)
    signs = [*_cpufreq_signs(root), *_raspberry_pi_signs(root, temperature)]
    return {
        "temperature": temperature,
        "throttled": any(signs) if signs else None,
        "free_memory": available_memory(),
    }


def _cpufreq_signs(root: Path) -> list[bool]:
    signs = [
        state > 0
        for device in root.glob("class/thermal/cooling_device*")
        if b"freq" in _read(device / "type")
        for state in _numbers(device, "cur_state")
    ]
    for policy in root.glob("devices/system/cpu/cpufreq/policy*"):
        match _numbers(policy, "scaling_max_freq") + _numbers(policy, "cpuinfo_max_freq"):
            case [ceiling, highest]:
                signs.append(ceiling < _CAPPED_SHARE * highest)
    return signs


def _raspberry_pi_signs(root: Path, temperature: float | None) -> list[bool]:
    """Only older kernels have `get_throttled`. All have the alarm for under-voltage."""
    firmware = _numbers(root, "devices/platform/soc*/soc*:firmware/get_throttled", base=16)
    signs = [bool(flags & _THROTTLED_NOW) for flags in firmware]
    for monitor in root.glob("class/hwmon/hwmon*"):
        if _read(monitor / "name").strip() == b"rpi_volt":
            signs += map(bool, _numbers(monitor, "in0_lcrit_alarm"))
            signs.append((temperature or 0) >= _PI_THROTTLES_FROM)
    return signs


def _numbers(root: Path, pattern: str, base: int = 10) -> list[int]:
    numbers = []
    for path in root.glob(pattern):
        try:
            numbers.append(int(_read(path), base))
        except ValueError:
            continue
    return numbers


def _read(path: Path) -> bytes:
    """A sleeping thermal zone answers EAGAIN, for which Python's `read` gives None."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return file.read(256) or b""
    except OSError:
        return b""
