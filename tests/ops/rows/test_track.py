"""Packets as decoders need them."""

import ctypes

import numpy as np

from edgepool.ops.rows.track import PacketRun

PADDING = 64
"""FFmpeg's AV_INPUT_BUFFER_PADDING_SIZE."""


def test_zeros_follow_each_packet():
    run = PacketRun(b"\xff" * 300, np.arange(0, 301, 3))
    for packet in [run.packet(place) for place in range(len(run))]:
        assert ctypes.string_at(packet.buffer_ptr, 3 + PADDING) == b"\xff" * 3 + bytes(PADDING)
