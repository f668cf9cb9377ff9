"""Runs of a stream's packets, as they go into rows."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from edgepool.inputs.source import MAX_ROW_BYTES
from edgepool.ops.errors import RowError
from edgepool.ops.rows.container import Packets
from edgepool.ops.rows.track import PacketRun

CHANGED = "The file changed while the job ran."


class Span(NamedTuple):
    """The packets from `first` up to `stop`, which hold `nbytes`."""

    first: int
    stop: int
    nbytes: int


def cut_short(seconds: float) -> str:
    return f"The file is damaged or cut short from {seconds:.3f} s on."


def too_large(span: Span) -> str | None:
    if span.nbytes <= MAX_ROW_BYTES:
        return None
    return f"{span.nbytes >> 20} MiB must be decoded in one go, of at most {MAX_ROW_BYTES >> 20}."


def contents(stream: Any, spans: Iterable[Span]) -> Iterator[PacketRun]:
    """The packets of each span. Spans may overlap, but none starts before the one before it."""
    packets = enumerate(Packets(stream))
    held: collections.deque[tuple[int, bytes]] = collections.deque()
    read = 0
    for first, stop, nbytes in spans:
        while held and held[0][0] < first:
            held.popleft()
        while read < stop and (found := next(packets, None)):
            if (read := found[0] + 1) > first:
                held.append((found[0], bytes(found[1])))
        own = [content for number, content in held if number < stop]
        if len(joined := b"".join(own)) != nbytes or len(own) != stop - first:
            raise RowError(CHANGED)
        yield PacketRun(joined, np.cumsum([0, *map(len, own)], dtype=np.int32))
