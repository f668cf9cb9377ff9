"""Attention and rotary embedding as whole layers, for models that an optimiser has fused."""

import numpy as np

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions, require_floats
from edgepool.ops.layers.generators import Band
from edgepool.ops.layers.indexing import Gather, entry
from edgepool.ops.layers.movement import Concat, Stack
from edgepool.ops.layers.normalisation import Softmax
from edgepool.ops.layers.products import multiply
from edgepool.ops.layers.slices import Split


@layer
class MultiHeadAttention(Layer):
    """Takes queries, keys and values as [batch, length, width], and gives the result in that form.

    Also gives the keys and values after any past ones, as [batch, heads, length, depth]. They may
    come in that form too. A mask holds each sequence's length, or is zero for the keys to leave
    out, whose scores then get `penalty`. A `scale` of 0 stands for 1 / sqrt(depth).
    """

    heads: int
    causal: bool = False
    scale: float = 0.0
    penalty: float = -10000.0

    def lower(
        self,
        lowering: Lowering,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        past_keys: Tensor | None = None,
        past_values: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        require_floats(queries, keys, values)
        apply, queries = lowering.apply, _by_head(lowering, queries, self.heads)
        keys, values = (
            self._after(lowering, *x) for x in ((past_keys, keys), (past_values, values))
        )
        (batch, _, length, depth), total = queries.shape, keys.shape[2]
        scores = multiply(lowering, queries, keys.moved(2, 3))
        scores = apply("Mul", scores, self.scale or depth**-0.5)
        scores = scores if bias is None else apply("Add", scores, bias)
        seen = Tensor.of(True) if mask is None else _seen(lowering, mask, batch, length, total)
        if self.causal:
            everything = Tensor.of(True).broadcast((length, total))
            last = Tensor.of(0 if past_keys is None else past_keys.shape[2])
            seen = apply("And", seen, Band().lower(lowering, everything, None, last))
        if seen.scalar is not True:
            zero = Tensor.of(0, scores.dtype)
            scores = apply("Add", scores, apply("Where", seen, zero, self.penalty))
        mixed = multiply(lowering, Softmax().lower(lowering, scores), values)
        width = self.heads * values.shape[3]
        return lowering.reshape(mixed.moved(1, 2), (batch, length, width)), keys, values

    def _after(self, lowering: Lowering, past: Tensor | None, x: Tensor) -> Tensor:
        x = x if x.rank == 4 else _by_head(lowering, x, self.heads)
        return x if past is None else Concat(2).lower(lowering, past, x)


@layer
class SelfAttention(Layer):
    """`MultiHeadAttention` on queries, keys and values that lie side by side in one tensor."""

    heads: int
    causal: bool = False
    scale: float = 0.0
    penalty: float = -10000.0

    def lower(self, lowering: Lowering, x: Tensor, mask: Tensor | None = None) -> Tensor:
        queries, keys, values = Split(3, -1).lower(lowering, x)
        attention = MultiHeadAttention(self.heads, self.causal, self.scale, self.penalty)
        return attention.lower(lowering, queries, keys, values, mask)[0]


@layer
class RotaryEmbedding(Layer):
    """Turns pairs of each head's first elements by the angles that two tables give each position.

    Takes [batch, heads, length, depth], or [batch, length, width] with `heads`, where 0 means heads
    as deep as the tables cover. `places` is [batch, length], or the first position alone. A pair
    is two neighbours if `interleaved`, and otherwise one element from each half.
    """

    heads: int = 0
    interleaved: bool = False

    def lower(
        self, lowering: Lowering, x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor
    ) -> Tensor:
        require_floats(x, cosines, sines)
        if cosines.rank != 2 or not cosines.size or x.rank not in (3, 4):
            raise ShapeError(f"{describe(cosines)} is no table of angles for {describe(x)}")
        apply, turned = lowering.apply, 2 * cosines.shape[1]
        y = x if x.rank == 4 else _by_head(lowering, x, self.heads or x.shape[2] // turned)
        length, depth = y.shape[2:]
        if places.rank < 2:
            places = apply("Add", places, Tensor.of(positions(length)[None], places.dtype))
        if turned > depth or places.shape[1:] != (length,):
            raise ShapeError(
                f"{describe(places)} and {describe(cosines)} do not suit {describe(x)}"
            )
        places = places.viewed((places.shape[0], 1, length))
        cos, sin = (Gather().lower(lowering, table, places) for table in (cosines, sines))
        axis, sides = (4, (turned // 2, 2)) if self.interleaved else (3, (2, turned // 2))
        pairs = lowering.reshape(y.sliced(3, range(turned)), (*y.shape[:3], *sides))
        a, b = entry(pairs, axis, 0), entry(pairs, axis, 1)
        first = apply("Sub", apply("Mul", a, cos), apply("Mul", b, sin))
        second = apply("Add", apply("Mul", b, cos), apply("Mul", a, sin))
        if first.shape != a.shape:
            raise ShapeError(f"{describe(places)} has more sequences than {describe(x)}")
        pairs = lowering.reshape(Stack(axis).lower(lowering, first, second), (*y.shape[:3], turned))
        y = Concat(3).lower(lowering, pairs, y.sliced(3, range(turned, depth)))
        return y if x.rank == 4 else lowering.reshape(y.moved(1, 2), x.shape)


def _by_head(lowering: Lowering, x: Tensor, heads: int) -> Tensor:
    """[batch, length, width] as [batch, heads, length, depth]."""
    if x.rank != 3 or not x.size or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"{describe(x)} does not split into {heads} heads")
    return lowering.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)).moved(1, 2)


def _seen(lowering: Lowering, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    if mask.shape == (batch,):
        lengths = lowering.cast(mask, np.int64).viewed((batch, 1, 1, 1))
        return lowering.apply("Less", Tensor.of(positions(keys)), lengths)
    if mask.shape not in ((batch, keys), (batch, queries, keys)):
        raise ShapeError(f"{describe(mask)} is no mask for {batch} sequences of {keys}")
    rows = queries if mask.rank == 3 else 1
    return lowering.apply("Greater", mask, 0).viewed((batch, 1, rows, keys))
