"""A link with a speed, a delay and losses, for kernels without `netem`.

As a program, it carries frames between the two TAP devices whose descriptors it is given. Each line
of its input sets new conditions, and it ends with that input.
"""

import collections
import contextlib
import fcntl
import os
import random
import select
import struct
import subprocess
import sys
import time
from typing import NamedTuple

_TUNSETIFF, _PLAIN_TAP = 0x400454CA, 0x1002
_FRAME_BYTES = 2048
_QUEUE_SECONDS = 0.2
"""A frame that would wait longer than this for the wire is dropped, as by a router."""


class Conditions(NamedTuple):
    """`mbit` is for each direction, and `loss` the share of frames that are dropped."""

    mbit: float = 20
    round_trip_ms: float = 30
    loss: float = 0


WIFI = Conditions(mbit=20, round_trip_ms=30, loss=0.002)


class SlowLink:
    """Makes two devices of these names in the calling thread's network namespace."""

    def __init__(self, near, far, conditions):
        devices = [os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK) for _ in range(2)]
        for device, name in zip(devices, (near, far), strict=True):
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_TAP))
        command = [sys.executable, "-S", __file__, *map(str, devices)]
        self._relay = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=devices)
        for device in devices:
            os.close(device)
        self.set(conditions)

    def set(self, conditions):
        self._relay.stdin.write(b"%f %f %f\n" % conditions)

    def close(self):
        self._relay.kill()
        self._relay.communicate()


class Direction:
    def __init__(self, source, target):
        self.source, self._target = source, target
        self._wire_is_free_at = 0.0
        self.arrivals = collections.deque()

    def take(self, conditions):
        now = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            while frame := os.read(self.source, _FRAME_BYTES):
                start = max(self._wire_is_free_at, now)
                if start - now < _QUEUE_SECONDS and random.random() >= conditions.loss:
                    self._wire_is_free_at = start + 8e-6 * len(frame) / conditions.mbit
                    due = self._wire_is_free_at + conditions.round_trip_ms / 2e3
                    self.arrivals.append((due, frame))

    def deliver(self):
        while self.arrivals and self.arrivals[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # The device is down.
                os.write(self._target, self.arrivals.popleft()[1])


def relay(one, other):
    ways, conditions = (Direction(one, other), Direction(other, one)), Conditions()
    while True:
        due = [way.arrivals[0][0] - time.monotonic() for way in ways if way.arrivals]
        ready = select.select([0, one, other], [], [], max(min(due), 0.001) if due else None)[0]
        if 0 in ready:
            if not (lines := os.read(0, 4096).splitlines()):
                return
            conditions = Conditions(*map(float, lines[-1].split()))
        for way in ways:
            if way.source in ready:
                way.take(conditions)
            way.deliver()


if __name__ == "__main__":
    relay(*map(int, sys.argv[1:]))
