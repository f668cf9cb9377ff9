"""Small ops with random data, on which to check the kernels of large ones."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import Array, Storage, Tensor

_SMALL = 2**16
"""The elements in a tensor, or a sixteenth of the multiplications, that need no shrinking."""
_WIDEST_VECTOR = 16
_SHORTEST = 8
"""A shorter side would leave too much of a kernel's loops untried."""
_TAKE_ANY_STRIDES = (p.Elementwise, p.Copy, p.MatMul, p.Attention)


class _Dimension(NamedTuple):
    """One size of an op, as an axis of its output and of each input, or None where it has none.

    With each entry that leaves the output, `stride` entries leave the first input.
    """

    output: int | None
    inputs: tuple[int | None, ...]
    stride: int = 1


def shrunk(op: p.Op, is_alike: Callable[[p.Op], bool]) -> p.Op:
    """Halves the op's sizes in turn, until it is small or no half `is_alike`."""
    dimensions = _dimensions(op)
    while dimensions and not _is_small(op):
        dimension = dimensions.pop(0)
        half = _halved(op, dimension)
        if half and is_alike(half):
            op = half
            dimensions.append(dimension)
    return op


def randomised(op: p.Op, random: np.random.Generator) -> tuple[p.Op, list[Array]]:
    """The op with tame constants, and the elements of each input's storage.

    A model's own floats could hide a fault, or magnify rounding until it looks like one.
    """
    flats = [_values(op, index, random) for index in range(len(op.inputs))]
    inputs = tuple(
        replace(x, storage=replace(x.storage, constant=flat)) if x.is_constant else x
        for x, flat in zip(op.inputs, flats, strict=True)
    )
    primitive = op.primitive
    if isinstance(primitive, p.Elementwise):
        primitive = p.Elementwise(tuple(i._replace(a=1.3, b=-0.7) for i in primitive.program))
    elif isinstance(primitive, p.FloatProduct):
        tame = tuple(replace(f, a=1.3, b=-0.7) for f in primitive.activations)
        primitive = replace(primitive, activations=tame)
    return replace(op, primitive=primitive, inputs=inputs), flats


def _values(op: p.Op, index: int, random: np.random.Generator) -> Array:
    primitive, storage = op.primitive, op.inputs[index].storage
    dtype, size = storage.dtype, storage.size
    if index == 1 and isinstance(primitive, p.Gather | p.Scatter) and dtype.itemsize > 1:
        length = op.inputs[0].shape[-2]
        return random.integers(-length, length, size, dtype)
    is_exact = dtype.kind != "f" or isinstance(primitive, p.IntegerConvolution)
    if storage.constant is not None and is_exact:
        return storage.constant
    if dtype.kind == "f":
        # On this grid between -2 and 2, sums are exact, ties occur, and no number is whole.
        grid = (random.integers(-512, 512, size, np.int16) + np.float32(0.5)) / 256
        if index == 1 and isinstance(primitive, p.FloatProduct):
            grid /= math.sqrt(op.multiplications / op.output.size)
        return np.asarray(grid, dtype)
    if dtype.kind == "b":
        return random.random(size) < 0.5
    program = primitive.program if isinstance(primitive, p.Elementwise) else ()
    low, high = (0, 8) if any(i.function == "ShiftRight" for i in program) else (-128, 128)
    return random.integers(low, high, size, np.int8).astype(dtype)


def _is_small(op: p.Op) -> bool:
    sizes = [x.storage.size for x in (*op.inputs, op.output)]
    return max(op.multiplications // 16, *sizes) <= _SMALL


def _dimensions(op: p.Op) -> list[_Dimension]:
    """The sizes that can change without any change to the primitive."""
    count, rank, output = len(op.inputs), op.output.rank, op.output
    match op.primitive:
        case p.Elementwise():
            return [_Dimension(axis, (axis,) * count) for axis in range(rank)]
        case p.Copy(places):
            rows = {
                (x.shape[:1], strides[:1])
                for x, (strides, _) in zip(op.inputs, places, strict=True)
            }
            is_by_rows = rank and rows == {(output.shape[:1], output.strides[:1])}
            return [_Dimension(0, (0,) * count)] if is_by_rows else []
        case p.Convolution() | p.IntegerConvolution() | p.Pooling() as sliding:
            is_float = isinstance(sliding, p.Convolution)  # Its last input is a residual.
            found = [
                _Dimension(axis, (axis, None, None, axis if is_float else None), stride)
                for axis, stride in enumerate((1, *sliding.window.strides))
            ]
            if not isinstance(sliding, p.Pooling) and sliding.groups == 1:
                found += [
                    _Dimension(3, (None, 0, 0, 3 if is_float else 0)),
                    _Dimension(None, (3, 3, None, None)),
                ]
            return found
        case p.MatMul():
            return [
                *(_Dimension(axis, (axis, axis, None, axis)) for axis in range(rank - 2)),
                _Dimension(-2, (-2, None, None, -2)),
                _Dimension(-1, (None, -1, 0, -1)),
                _Dimension(None, (-1, -2, None, None)),
            ]
        case p.Attention():
            return [
                *(_Dimension(axis, (axis,) * 4) for axis in range(rank - 2)),
                _Dimension(-2, (-2, None, None, -2)),
                _Dimension(None, (None, -1, -2, -1)),
            ]
        case p.AlongAxis():
            return [_Dimension(axis, (axis, None, None)) for axis in (0, 2)]
        case p.Gather() if op.inputs[1].dtype.itemsize > 1:
            return [_Dimension(0, (0, 0)), _Dimension(2, (None, 1)), _Dimension(None, (2, None))]
        case p.Gather():
            return [_Dimension(0, (0, 0)), _Dimension(2, (None, 1))]
    return [_Dimension(0, (0,) * count)]


def _halved(op: p.Op, dimension: _Dimension) -> p.Op | None:
    tensors, axes = [op.output, *op.inputs], [dimension.output, *dimension.inputs]
    cut = {i: axis for i, axis in enumerate(axes[: len(tensors)]) if axis is not None}
    half = next(tensors[i].shape[axis] for i, axis in cut.items()) // 2
    # A side that keeps its remainder keeps the width of its vectors.
    dropped = half // _WIDEST_VECTOR * _WIDEST_VECTOR or half
    for i, axis in cut.items():
        side = tensors[i].shape[axis] - dropped * (dimension.stride if i == 1 else 1)
        if half < _SHORTEST or side < 1:
            return None
        tensors[i] = _cut(tensors[i], axis, side, isinstance(op.primitive, _TAKE_ANY_STRIDES))
    return replace(op, output=tensors[0], inputs=tuple(tensors[1:]))


def _cut(tensor: Tensor, axis: int, side: int, keeps_strides: bool) -> Tensor:
    """The first entries along an axis, on a storage that is no larger than they need."""
    view = tensor.sliced(axis, range(side))
    if tensor.is_dense or not keeps_strides:
        once = view if view.strides[0] else view.sliced(0, range(1))  # A batch may share it.
        dense = Tensor.of(once.array) if once.is_constant else Tensor.new(once.dtype, once.shape)
        return dense if once.shape == view.shape else dense.broadcast(view.shape)
    reaches = zip(view.shape, view.strides, strict=True)
    size = view.offset + 1 + sum((n - 1) * max(stride, 0) for n, stride in reaches)
    values = view.storage.constant
    storage = Storage(view.dtype, size, None if values is None else values[:size])
    return replace(view, storage=storage)
