"""Where each packet of a recording ends, in samples of the whole."""

import array
import struct
from typing import Any, NamedTuple

import av
import numpy as np

from edgepool.inputs.media.container import Packets, opened
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.track import Track

_HEAD_PACKETS, _ALL = 4, 2**31
_COUNTING_FORMATS = ("wav", "w64", "aiff", "flac", "mp3", "ogg")
_SKIP_SAMPLES = struct.Struct("<II")


class SampleIndex(NamedTuple):
    """The first `head` packets were decoded, to learn how much of their start a decoder drops.

    The `ends` of the others are sums of durations, which are right to the sample if `is_exact`.
    `trims` has the samples that are dropped from the end of a packet, by its number.
    A file that `is_chained` sets its decoder up anew along the way.
    """

    track: Track
    rate: int
    head: int
    ends: Array
    sizes: Array
    trims: dict[int, int]
    is_exact: bool
    is_chained: bool
    is_cut_short: bool


def sample_index(path: str) -> SampleIndex:
    with opened(path, "audio") as stream:
        context, packets = stream.codec_context, Packets(stream)
        track, sizes, durations = Track.of(context), array.array("i"), array.array("q")
        head = decoded = rate = 0
        trims, is_chained = {}, False
        vorbis = _VorbisDurations(track) if context.name == "vorbis" else None
        for number, packet in enumerate(packets):
            sizes.append(packet.size)
            durations.append(vorbis.of(packet) if vorbis else packet.duration or 0)
            is_chained |= packet.has_sidedata("new_extradata")
            if packet.has_sidedata("skip_samples"):
                trims[number] = _SKIP_SAMPLES.unpack_from(packet.get_sidedata("skip_samples"))[1]
            if decoded and packet.is_discard:
                trims[number] = _ALL
            if not decoded or number < _HEAD_PACKETS:
                head = number + 1
                try:
                    for frame in context.decode(packet):
                        decoded, rate = decoded + frame.samples, frame.sample_rate
                except av.FFmpegError:  # A stream that was joined late starts with a fragment.
                    continue
        if not decoded:
            raise RowError(f"The file has no sound that can be decoded as {context.name}.")
        ends = np.cumsum(durations)
        ends -= ends[head - 1]
        if not vorbis:
            ends *= stream.time_base.numerator * rate
            ends //= stream.time_base.denominator
        ends += decoded
        is_exact = stream.container.format.name in _COUNTING_FORMATS and not any(
            trim for number, trim in trims.items() if number < len(ends) - _HEAD_PACKETS
        )
    facts = trims, is_exact, is_chained, packets.is_cut_short
    return SampleIndex(track, rate, head, ends, np.frombuffer(sizes, np.intc), *facts)


class _VorbisDurations:
    """Ogg's own are wrong at the start of a page.

    A packet gives a quarter of its block and a quarter of the one before. Its first byte fixes the
    block's size, which decoding it twice in a row shows.
    """

    def __init__(self, track: Track) -> None:
        self._decoder, self._before = track.decoder(), 0
        self._quarters: dict[int, int] = {}

    def of(self, packet: Any) -> int:
        if (mode := memoryview(packet)[0]) not in self._quarters:
            try:
                frames = [self._decoder.decode(av.Packet(bytes(packet))) for _ in range(2)][-1]
            except av.FFmpegError:
                frames = []
            if not frames:
                return 0
            self._quarters[mode] = frames[0].samples // 2
        before, self._before = self._before, self._quarters[mode]
        return before + self._before
