"""Decodes a piece of a recording into the windows that a model hears."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field, replace
from typing import Any, ClassVar

import numpy as np

from edgepool.ops import wire
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Column
from edgepool.ops.rows.children import KEY
from edgepool.ops.rows.resampling import part_of, resampled, sliding, with_gaps_filled
from edgepool.ops.rows.track import MEDIA, PacketRun, Track, damaged

START, END = "start", "end"
_SAMPLES_AT_ONCE, _WINDOWS_AT_ONCE = 2**19, 64


@wire.travels
@immutable(eq=False)
class Coded:
    """Packets of sound. Positions count the samples of the whole recording, at its own rate.

    The first `lead` packets may only prime the decoder, and they end at `lead_end`. The last one
    ends at `end`, which is None where the recording does. Resampling starts at `origin`, where
    a sample at the model's rate falls exactly. `trims` says how many samples to drop from the end
    of a packet, by its place.
    """

    track: Track
    lead: int
    lead_end: int
    origin: int
    end: int | None
    trims: Mapping[int, int] = field(default_factory=dict)
    packets: PacketRun | None = None


@wire.travels
@immutable(eq=False)
class SoundPiece:
    """Up to `count` windows of a recording from its window `first` on, or all that are left.

    They start `offset` samples into `sound`, at the model's rate. That is a whole file, some of
    its packets, or samples. `seconds` are the times at which the piece starts and ends.
    """

    first: int
    count: int | None
    seconds: tuple[float, float]
    offset: int = 0
    sound: bytes | Coded | Array | None = None

    def limited(self, count: int) -> "SoundPiece":
        return replace(self, count=count)


@wire.travels
@immutable
class SoundWindows:
    """Gives mono float32 windows of the given `shape` in the column `name`, `hop` samples apart."""

    name: str
    rate: int
    shape: tuple[int, ...]
    hop: int
    needs: ClassVar[tuple[str, ...]] = ("av",)

    @property
    def length(self) -> int:
        return max(self.shape)

    def children(self, parent: Mapping[str, Any]) -> Iterator[Mapping[str, Column]]:
        piece = wire.unpack(parent[MEDIA])
        blocks = self._decoded(piece)
        every = sliding(blocks, self.length, self.hop, piece.offset)
        windows, first = itertools.islice(every, piece.count), piece.first
        at_once = min(_SAMPLES_AT_ONCE // self.length + 1, _WINDOWS_AT_ONCE)
        while run := list(itertools.islice(windows, at_once)):
            padded = np.zeros((len(run), self.length), np.float32)
            for row, window in zip(padded, run, strict=True):
                row[: len(window)] = window
            starts = np.arange(first, first := first + len(run)) * self.hop
            yield {
                self.name: padded.reshape(len(run), *self.shape),
                KEY + START: starts / self.rate,
                KEY + END: (starts + [len(window) for window in run]) / self.rate,
            }
        for _ in blocks:  # Only the last packet shows whether samples were lost.
            pass

    def _decoded(self, piece: SoundPiece) -> Iterator[Array]:
        import av

        from edgepool.ops.rows.container import opened

        try:
            if isinstance(piece.sound, Coded):
                yield from resampled(_from_origin(piece.sound), self.rate)
            elif isinstance(piece.sound, bytes):
                gaps: list[tuple[float, float]] = []
                with opened(piece.sound, "audio") as stream:
                    yield from resampled(with_gaps_filled(stream, gaps), self.rate)
                if gaps:
                    raise damaged("sound", *piece.seconds)
            elif piece.sound is not None:
                yield piece.sound
        except (av.FFmpegError, ValueError) as error:
            if isinstance(error, MemoryError):
                raise
            raise damaged("sound", *piece.seconds) from None


def _from_origin(coded: Coded) -> Iterator[Any]:
    """A `ValueError` says that the packets hold other numbers of samples than their file said."""
    assert coded.packets
    decoder = coded.track.decoder()
    lead = list(_frames(decoder, coded, range(coded.lead)))
    position = coded.lead_end - sum(frame.samples for frame in lead)
    if position > coded.origin:
        raise ValueError
    rest = _frames(decoder, coded, range(coded.lead, len(coded.packets)))
    for frame in itertools.chain(lead, rest):
        early, position = coded.origin - position, position + frame.samples
        if early < frame.samples:
            yield part_of(frame, early, frame.samples) if early > 0 else frame
    if coded.end not in (None, position):
        raise ValueError


def _frames(decoder: Any, coded: Coded, places: Iterable[int]) -> Iterator[Any]:
    """A packet that primes the decoder may fail. So may a file's last, which is often a tag."""
    import av

    assert coded.packets
    last = len(coded.packets) - 1 if coded.end is None else None
    for place in places:
        try:
            frames = decoder.decode(coded.packets.packet(place))
        except av.FFmpegError:
            if place < coded.lead - 1 or place == last:
                continue
            raise
        for frame in frames:
            if (kept := frame.samples - coded.trims.get(place, 0)) > 0:
                yield frame if kept == frame.samples else part_of(frame, 0, kept)
