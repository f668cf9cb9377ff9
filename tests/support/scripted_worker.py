"""`edgepool worker`, with kernels that wait, crash or hang when a row says so.

A row is [number, seconds, fault, anything]. SLOWNESS multiplies the seconds, and the numbers of the
rows that each task starts on are appended to the file RAN.
"""

import ctypes
import os
import time

import numpy as np

from edgepool.cli import main
from edgepool.ops import wire
from edgepool.ops.errors import DeviceError
from edgepool.ops.runtime.executor import Executor
from edgepool.worker import supervisor

CRASH, HANG, RAISE, DEVICE, LARGE = 1, 2, 3, 4, 5
real_map = Executor.map


def scripted_map(self, columns, count, profiler=None):
    if "script" in columns:
        rows = np.asarray(columns["script"]).reshape(count, -1)
        if path := os.environ.get("RAN"):
            with open(path, "a") as file:
                file.write("".join(f"{number:.0f}\n" for number in rows[:, 0]))
        time.sleep(float(rows[:, 1].sum()) * float(os.environ.get("SLOWNESS", 1)))
        faults = {*rows[:, 2].tolist(), int(os.environ.get("ALWAYS", 0))}
        if CRASH in faults:
            ctypes.string_at(0)
        if HANG in faults:
            time.sleep(3600)
        if RAISE in faults:
            raise MemoryError
        if LARGE in faults:
            np.empty(3 * 2**30, np.uint8)
        if DEVICE in faults:
            raise DeviceError("The device is out of memory.")
    return real_map(self, columns, count, profiler)


if __name__ == "__main__":
    Executor.map = scripted_map
    wire.VERSION = int(os.environ.get("WIRE_VERSION", wire.VERSION))
    if seconds := os.environ.get("COOL_DOWN"):
        supervisor._COOL_DOWN_SECONDS = float(seconds)
    if shift := float(os.environ.get("CLOCK_SHIFT", 0)):
        real_time = time.time
        time.time = lambda: real_time() + shift
    main()
