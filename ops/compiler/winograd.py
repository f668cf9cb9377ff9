"""The matrices of Winograd's F(m, r) along one axis, by Toom and Cook's construction."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Points come as pairs of opposite sign, which share half their arithmetic, and near 1 in size,
# which keeps rounding errors small. Infinity is always the last point.
_POINTS: dict[int, tuple[float, ...]] = {
    3: (1, -1),
    4: (1, -1, 0),
    5: (1, -1, 0.5, -0.5),
    6: (0.625, -0.625, 1.5, -1.5, 0),
    7: (1, -1, 0.5, -0.5, 2, -2),
    8: (1, -1, 0.5, -0.5, 2, -2, 0),
}


class Matrices(NamedTuple):
    """`out @ ((weights @ g) * (into @ d))` correlates `d` with `g`."""

    into: NDArray[np.float64]
    weights: NDArray[np.float64]
    out: NDArray[np.float64]
    pairs: int


class Method(NamedTuple):
    """A strided correlation is the sum of `stride` plain ones, on every `stride`-th element.

    These phases share their points, so their products are summed before one output transform. A
    phase with a tap fewer has no product at infinity.
    """

    outputs: int
    taps: int
    stride: int

    @property
    def matrices(self) -> Matrices:
        taps = -(-self.taps // self.stride)
        return _matrices(self.outputs, taps, _POINTS[self.outputs + taps - 1])

    @property
    def inputs(self) -> int:
        """The number of inputs in a tile, which is also the number of multiplications.

        Product `i` belongs to the point `i // stride` of the phase `i % stride`.
        """
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def points(self) -> int:
        return -(-self.inputs // self.stride)

    @property
    def weights(self) -> NDArray[np.float64]:
        woven = np.kron(self.matrices.weights, np.eye(self.stride))
        return np.asarray(woven[: self.inputs, : self.taps], np.float64)

    @property
    def sums(self) -> list[list[tuple[int, int]]]:
        """For each pair of points in a square tile, the (column, row) of the products to add."""
        products = range(self.inputs)
        points = [products[at : at + self.stride] for at in products[:: self.stride]]
        return [list(itertools.product(*pair)) for pair in itertools.product(points, points)]


class IntegerMethod(Method):
    """F(4, 3) with whole numbers only, so that its result is exactly `FACTOR` times too large.

    In two dimensions, its transformed bytes and weights still fit int16.
    """

    FACTOR = 24

    @property
    def matrices(self) -> Matrices:
        into, weights, out, pairs = _matrices(self.outputs, self.taps, (1, -1, 2, -2, 0))
        fractions = np.append(weights[:-1, 0], 1)
        whole = weights / fractions[:, None], out * fractions * self.FACTOR
        return Matrices(into, whole[0].round(), whole[1].round(), pairs)


INTEGER_METHOD = IntegerMethod(4, 3, 1)


@functools.cache
def _matrices(outputs: int, taps: int, finite_points: tuple[float, ...]) -> Matrices:
    side, points = outputs + taps - 1, np.array(finite_points, float)
    into = np.zeros((side, side))
    for index in range(side - 1):
        into[index, :-1] = np.poly(np.delete(points, index))[::-1]
    into[-1] = np.poly(points)[::-1]
    scales = np.append([np.prod(p - points[points != p]) for p in points], 1)

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    weights = evaluation(taps) / scales[:, None]
    return Matrices(into.round(12), weights, evaluation(outputs).T, len(points) // 2)
