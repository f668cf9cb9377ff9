"""The matrices of Winograd's F(m, r), by Toom and Cook's construction."""

import functools
from typing import NamedTuple

import numpy as np

from edgepool.ops.tensor import Array

# Points come as pairs of opposite sign, which share half their arithmetic, and near 1 in size,
# which keeps rounding errors small. Infinity is always the last point.
_POINTS = {
    3: (1, -1),
    4: (1, -1, 0),
    5: (1, -1, 0.5, -0.5),
    6: (0.625, -0.625, 1.5, -1.5, 0),
    7: (1, -1, 0.5, -0.5, 2, -2),
    8: (1, -1, 0.5, -0.5, 2, -2, 0),
}
SIDES = tuple(_POINTS)


class Matrices(NamedTuple):
    """`out @ ((weights @ g) * (into @ d))` correlates `d` with `g`."""

    into: Array
    weights: Array
    out: Array
    pairs: int


@functools.cache
def matrices(outputs: int, taps: int) -> Matrices:
    side = outputs + taps - 1
    points = np.array(_POINTS[side], float)
    into = np.zeros((side, side))
    for index in range(side - 1):
        into[index, :-1] = np.poly(np.delete(points, index))[::-1]
    into[-1] = np.poly(points)[::-1]
    scales = np.append([np.prod(p - points[points != p]) for p in points], 1)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    weights = evaluation(taps) / scales[:, None]
    return Matrices(into.round(12), weights, evaluation(outputs).T, len(points) // 2)
