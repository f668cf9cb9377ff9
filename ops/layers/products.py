"""Matrix products."""

import math

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor, broadcast_shapes
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.elementwise import Activation, activate


def multiply(lowering: Lowering, a: Tensor, b: Tensor) -> Tensor:
    """[..., m, k] by [..., k, n], with the leading axes broadcast."""
    if a.shape[-1] != b.shape[-2] or a.dtype != b.dtype or a.dtype.kind == "b":
        raise ShapeError(f"{describe(a)} cannot be multiplied by {describe(b)}")
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if k > 1 and a.strides[-1] != 1:
        a = lowering.dense(a)
    if math.prod(b.shape[:-2]) == 1:
        a, b = lowering.reshape(a, (math.prod(a.shape[:-1]), k)), b.viewed((k, n))
    else:
        a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    bias = Tensor.neutral(0, a.dtype, n)
    product = lowering.emit(primitives.MatMul(()), [a, b, bias], (*a.shape[:-1], n))
    return product.viewed((*batch, m, n))


@layer
class MatMul(Layer):
    """As `numpy.matmul`, after swapping the last two axes of either input if asked."""

    transpose_a: bool = False
    transpose_b: bool = False

    def oriented(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if not (a.rank and b.rank):
            raise ShapeError("a matrix product takes no scalars")
        a = a.moved(-1, -2) if self.transpose_a and a.rank > 1 else a
        return a, b.moved(-1, -2) if self.transpose_b and b.rank > 1 else b

    def lower(self, lowering: Lowering, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.oriented(a, b)
        left = a.viewed((1, *a.shape)) if a.rank == 1 else a
        product = multiply(lowering, left, b.viewed((*b.shape, 1)) if b.rank == 1 else b)
        *batch, m, n = product.shape
        return product.viewed((*batch, *[m] * (a.rank > 1), *[n] * (b.rank > 1)))


@layer
class FullyConnected(Layer):
    """The input flattened to [batch, K], by weights [K, out] or, transposed, [out, K].

    With `keep_axes`, K is the input's last axis and the others stay.
    """

    transpose_weights: bool = False
    activation: Activation | None = None
    keep_axes: bool = False

    def rows(self, lowering: Lowering, x: Tensor, weights: Tensor) -> Tensor:
        if weights.rank != 2:
            raise ShapeError(f"the weights must be a matrix, not {describe(weights)}")
        if self.keep_axes:
            return x
        depth = weights.shape[self.transpose_weights]
        if not depth or all(math.prod(x.shape[i:]) != depth for i in range(x.rank)):
            raise ShapeError(f"{describe(x)} does not flatten to rows of the {depth} inputs needed")
        return lowering.reshape(x, (x.size // depth, depth))

    def lower(
        self, lowering: Lowering, x: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        product = MatMul(transpose_b=self.transpose_weights)
        y = product.lower(lowering, self.rows(lowering, x, weights), weights)
        y = y if bias is None else lowering.apply("Add", y, bias.broadcast(y.shape))
        return activate(lowering, y, self.activation)
