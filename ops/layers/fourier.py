"""Fourier transforms, as products with constant matrices."""

import math

import numpy as np

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Array, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions, require_floats
from edgepool.ops.layers.movement import framed
from edgepool.ops.layers.products import multiply
from edgepool.ops.layers.windows import slide

_LONG = 256
"""From this length on, a transform is factored: that saves most of the multiplications."""


@layer
class Fourier(Layer):
    """The discrete transform along an axis, of a signal cut or padded with zeros to `length`.

    The last axis has a real part, or a real and an imaginary one. `one_sided` gives half of the
    spectrum, or with `inverse` takes half and gives a real signal.
    """

    inverse: bool = False
    one_sided: bool = False

    def lower(
        self, lowering: Lowering, x: Tensor, along: Tensor, length: Tensor | None = None
    ) -> Tensor:
        require_floats(x)
        axis = x.axis(lowering.integer(along))
        side, parts = x.shape[axis], x.shape[-1]
        from_half = self.inverse and self.one_sided
        n = lowering.integer(length) if length else 2 * (side - 1) if from_half else side
        if parts not in (1, 2) or axis == x.rank - 1 or n < 1:
            raise ShapeError(f"{describe(x)} has no transform of length {n} along axis {axis}")
        side = min(side, n // 2 + 1 if from_half else n)
        outputs = n // 2 + 1 if self.one_sided and not self.inverse else n
        if n == side == 1 and parts == 2 and not from_half:
            return x.sliced(axis, range(1))
        x = x.sliced(axis, range(side)).moved(axis, -2)
        rows = lowering.reshape(x, (math.prod(x.shape[:-2]), side, parts))
        radix = max(p for p in range(1, min(math.isqrt(n), 256) + 1) if n % p == 0)
        if n >= _LONG and radix > 1 and not from_half and x.size:
            y = self._factored(lowering, rows, radix, n // radix, outputs)
        else:
            basis = self._basis(side, outputs, n, parts)
            if from_half:
                basis[1 : (n + 1) // 2] *= 2  # These frequencies count for their mirrors too.
            y = _applied(lowering, rows, basis[..., :1] if from_half else basis)
        return lowering.reshape(y, (*x.shape[:-2], *y.shape[1:])).moved(-2, axis)

    def _factored(self, lowering: Lowering, x: Tensor, p: int, q: int, outputs: int) -> Tensor:
        """One Cooley-Tukey step for a length of `p * q`, on [rows, inputs, parts].

        Input `a * q + b` is summed over `a` for each `c`, then over `b` for output `c + d * p`.
        The first product has its basis on the left, so that neither needs a transposed input.
        """
        (rows, side, parts), n, each = x.shape, p * q, -(-outputs // p)
        x = framed(lowering, x, {1: (0, n - side)}, Tensor.of(0, x.dtype)) if side < n else x
        x = lowering.reshape(x, (rows, p, q, parts)).moved(3, 2)
        first = Tensor.of(self._basis(p, p, p, parts).reshape(p * parts, 2 * p).T, x.dtype)
        y = multiply(lowering, first, lowering.reshape(x, (rows, p * parts, q)))
        second = self._basis(q, each * p, n, 2) * (p if self.inverse else 1)
        second = second.reshape(q, 2, each, p, 2).transpose(3, 1, 0, 2, 4)
        y = _applied(lowering, y.viewed((rows, p, 2, q)).moved(1, 0), second).moved(0, 2)
        return lowering.reshape(y, (rows, each * p, 2)).sliced(1, range(outputs))

    def _basis(self, inputs: int, outputs: int, n: int, parts: int) -> Array:
        """The transform's matrix as [inputs, their parts, outputs, their two parts]."""
        rows, columns = np.divmod(positions(inputs * outputs).reshape(inputs, outputs), outputs)
        turns = np.exp((2j if self.inverse else -2j) * np.pi * (rows * columns % n) / n)
        turns = np.stack([turns, turns * 1j][:parts], 1) / (n if self.inverse else 1)
        return np.stack([turns.real, turns.imag], -1)


def _applied(lowering: Lowering, x: Tensor, basis: Array) -> Tensor:
    """Multiplies the last two axes of `x` by a basis, or by a stack of them."""
    depth, sides = math.prod(x.shape[-2:]), basis.shape[-2:]
    matrix = Tensor.of(basis.reshape(*basis.shape[:-4], depth, math.prod(sides)), x.dtype)
    y = multiply(lowering, lowering.reshape(x, (*x.shape[:-2], depth)), matrix)
    return y.viewed((*x.shape[:-2], *sides))


@layer
class Frames(Layer):
    """[batch, time, parts] as overlapping [batch, frames, length, parts]."""

    def lower(self, lowering: Lowering, x: Tensor, step: Tensor, length: Tensor) -> Tensor:
        kernel, stride = lowering.integer(length), lowering.integer(step)
        x = x.viewed((*x.shape, 1)) if x.rank == 2 else x
        (travel,) = slide((x.shape[x.axis(1)],), (kernel,), (stride,), (), ())
        return travel.taps(x, 1).moved(-1, 2)
