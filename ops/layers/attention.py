"""Self-attention as one layer, for models that an optimiser has fused."""

import numpy as np

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions, require_floats
from edgepool.ops.layers.indexing import entry
from edgepool.ops.layers.normalisation import Softmax
from edgepool.ops.layers.products import multiply
from edgepool.ops.layers.sources import Band


@layer
class SelfAttention(Layer):
    """Takes the queries, keys and values side by side, as [batch, length, 3 * width].

    A mask holds each sequence's length, or is zero for the keys to leave out, whose scores then
    get `penalty`. A `scale` of 0 stands for 1 / sqrt(a head's width).
    """

    heads: int
    causal: bool = False
    scale: float = 0.0
    penalty: float = -10000.0

    def lower(self, lowering: Lowering, x: Tensor, mask: Tensor | None = None) -> Tensor:
        require_floats(x)
        if x.rank != 3 or not x.size or self.heads < 1 or x.shape[2] % (3 * self.heads):
            raise ShapeError(f"{describe(x)} does not split into 3 times {self.heads} heads")
        apply, (batch, length, width) = lowering.apply, x.shape
        depth = width // 3 // self.heads
        split = lowering.reshape(x, (batch, length, 3, self.heads, depth))
        queries, keys, values = (entry(split, 2, part).moved(1, 2) for part in range(3))
        scores = apply(
            "Mul", multiply(lowering, queries, keys.moved(2, 3)), self.scale or depth**-0.5
        )
        seen = Tensor.of(True) if mask is None else self._seen(lowering, mask, batch, length)
        if self.causal:
            everything = Tensor.of(True).broadcast((length, length))
            seen = apply("And", seen, Band().lower(lowering, everything, None, Tensor.of(0)))
        if seen.scalar is not True:
            scores = apply("Add", scores, apply("Where", seen, Tensor.of(0, x.dtype), self.penalty))
        mixed = multiply(lowering, Softmax().lower(lowering, scores), values)
        return lowering.reshape(mixed.moved(1, 2), (batch, length, width // 3))

    def _seen(self, lowering: Lowering, mask: Tensor, batch: int, length: int) -> Tensor:
        if mask.shape == (batch,):
            lengths = lowering.cast(mask, np.int64).viewed((batch, 1, 1, 1))
            return lowering.apply("Less", Tensor.of(positions(length)), lengths)
        if mask.shape not in ((batch, length), (batch, length, length)):
            raise ShapeError(f"{describe(mask)} is no mask for {batch} sequences of {length}")
        rows = length if mask.rank == 3 else 1
        return lowering.apply("Greater", mask, 0).viewed((batch, 1, rows, length))
