"""Resizes a photo for the row step that decodes it."""

from collections.abc import Callable

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.mapped import address_of
from edgepool.ops.neon.jit.arguments import Resampling
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Floats, Ints
from edgepool.ops.runtime.resizing import AxisWeights

_PAGE_BYTES = 4096


def resized(
    run: Callable[[Call], None], pixels: Array, across: AxisWeights, down: AxisWeights
) -> Array:
    """Only the lines that `down` reads are resized across."""
    top = down.firsts[0]
    lines = np.ascontiguousarray(pixels[top : down.firsts[-1] + down.weights.shape[1]])
    narrow = _along(run, lines, across)
    tall = _along(run, narrow.reshape(1, len(narrow), -1), down._replace(firsts=down.firsts - top))
    return tall.reshape(-1, *narrow.shape[1:])


def _along(run: Callable[[Call], None], x: Array, axis: AxisWeights) -> Array:
    """Resizes the middle one of three axes."""
    (outer, length, inner), (entries, taps) = x.shape, axis.weights.shape
    if not (address_of(x) + x.nbytes) % _PAGE_BYTES:  # The kernel reads a byte past the end.
        x = np.append(x, np.uint8(0))
    out = np.empty((outer, entries, inner), np.uint8)
    pointers = Bytes(x), Bytes(out), Ints(axis.firsts), Floats(axis.weights)
    arguments = Resampling(*pointers, taps, length, entries, inner, outer, outer * entries)
    run(Call(kernel("photos.resize"), arguments, 1))
    return out
