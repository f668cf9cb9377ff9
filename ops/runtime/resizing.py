"""The weights with which a backend may resize photos, to the very pixels that Pillow gives."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from edgepool.ops.compiler.tensor import Array

_ONE = 2**22


class AxisWeights(NamedTuple):
    """Entry `i` sums the pixels from `firsts[i]` on, by `weights[i]` in units of 2 ** -22."""

    firsts: Array
    weights: Array


Resizer: TypeAlias = Callable[[Array, AxisWeights, AxisWeights], Array]
"""Resizes uint8 [height, width, 3] across, rounds that to bytes, and resizes it down."""


def _triangle(x: Array) -> Array:
    return np.where(x < 1, 1 - x, 0)


def _cubic(x: Array) -> Array:
    """Keys' spline, with a = -1/2."""
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return np.where(x < 1, near, far * (x < 2))


FILTERS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2)}
"""Each filter's weight at a distance, and the distance at which it ends."""


@functools.lru_cache(64)
def axis_weights(filter: str, length: int, start: float, stop: float, entries: int) -> AxisWeights:
    """For the part from `start` to `stop` of `length` pixels. Pillow holds those two in float32."""
    weight_at, reach = FILTERS[filter]
    step = float(np.float32(stop) - np.float32(start)) / entries
    centres = float(np.float32(start)) + (np.arange(entries)[:, np.newaxis] + 0.5) * step
    blur = max(step, 1.0)
    low = np.maximum((centres - reach * blur + 0.5).astype(int), 0)
    high = np.minimum((centres + reach * blur + 0.5).astype(int), length)
    taps = int((high - low).max())
    places = np.minimum(low, length - taps) + np.arange(taps)
    weights = weight_at(np.abs((places - centres + 0.5) * (1 / blur)))
    weights *= (low <= places) & (places < high)
    weights /= weights.cumsum(axis=1)[:, -1:]  # `sum` would add in another order.
    whole = np.trunc(weights * _ONE + np.copysign(0.5, weights))
    return AxisWeights(places[:, 0].astype(np.int32), whole.astype(np.float32))
