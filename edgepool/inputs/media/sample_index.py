"""Where each packet of a recording ends, in samples of the whole."""

import array
import collections
import struct
from typing import Any, NamedTuple

import av
import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.container import Packets
from edgepool.ops.rows.track import Track, padded_packet

EDGE_PACKETS = 4
"""An encoder's delay and padding lie within so many packets of the start and of the end."""

_COUNTING_FORMATS = ("wav", "w64", "aiff", "flac", "mp3", "ogg")
_SKIP_SAMPLES = struct.Struct("<II")


class SampleIndex(NamedTuple):
    """The first `head` packets were decoded, to learn how much of their start a decoder drops.

    The `ends` of the others are sums of durations, which are right to the sample if `is_exact`.
    `trims` has the samples that are dropped from the end of a packet, by its number.
    `losses` has those that are missing before one, and `ends` counts them.
    """

    track: Track
    rate: int
    head: int
    ends: Array
    sizes: Array
    trims: dict[int, int]
    is_exact: bool
    is_cut_short: bool
    losses: dict[int, int]

    @property
    def seconds(self) -> float:
        return max(int(self.ends[-1]), 1) / self.rate


def sample_index(stream: Any) -> SampleIndex:
    context, packets, track = stream.codec_context, Packets(stream), Track.of(stream.codec_context)
    sizes, durations = array.array("i"), array.array("q")
    last: collections.deque[tuple[int, Any]] = collections.deque(maxlen=EDGE_PACKETS)
    vorbis = _VorbisDurations(track) if context.name == "vorbis" else None
    is_exact = stream.container.format.name in _COUNTING_FORMATS
    head = decoded = rate = 0
    for number, packet in enumerate(packets):
        sizes.append(packet.size)
        durations.append(vorbis.of(packet) if vorbis else packet.duration or 0)
        last.append((number, packet))
        if vorbis and packet.has_sidedata("new_extradata"):  # Two Ogg files were joined.
            is_exact = False
        if not decoded or number < EDGE_PACKETS:
            head = number + 1
            try:
                for frame in context.decode(packet):
                    decoded, rate = decoded + frame.samples, frame.sample_rate
            except av.FFmpegError:  # A stream that was joined late starts with a fragment.
                continue
    if not decoded:
        raise RowError(f"The file has no sound that can be decoded as {context.name}.")
    ends = np.frombuffer(durations, np.int64)
    ends[list(packets.losses)] += np.array(list(packets.losses.values()), np.int64)
    ends.cumsum(out=ends)
    ends -= ends[head - 1]
    if not vorbis:
        ends *= stream.time_base.numerator * rate
        ends //= stream.time_base.denominator
    ends += decoded
    # FLAC's header counts the samples, but may have that from a pipe or from a longer original.
    if stream.container.format.name == "flac" and ends[-1] < (stream.duration or 0):
        packets.is_cut_short |= not _decodes(track, last[-1][1])
    trims = {
        number: _SKIP_SAMPLES.unpack_from(packet.get_sidedata("skip_samples"))[1]
        for number, packet in last
        if packet.has_sidedata("skip_samples")
    }
    facts = trims, is_exact, packets.is_cut_short, packets.losses
    return SampleIndex(track, rate, head, ends, np.frombuffer(sizes, np.intc), *facts)


def _decodes(track: Track, packet: Any) -> bool:
    try:
        return bool(track.decoder().decode(packet))
    except av.FFmpegError:
        return False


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
                frames = [self._decoder.decode(padded_packet(bytes(packet))) for _ in range(2)][-1]
            except av.FFmpegError:
                frames = []
            if not frames:
                return 0
            self._quarters[mode] = frames[0].samples // 2
        before, self._before = self._before, self._quarters[mode]
        return before + self._before
