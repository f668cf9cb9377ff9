"""What a layer uses to express itself as primitives, once its shapes are known.

Transposing, slicing and broadcasting only change a view, and results keep the memory order of
their operands. So a network stays in NHWC between convolutions, whatever layout it was written in.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from edgepool.ops.compiler.evaluation import evaluate
from edgepool.ops.compiler.formulas import FORMULAS
from edgepool.ops.compiler.primitives import Copy, Elementwise, Instruction, Op, Primitive
from edgepool.ops.compiler.replay.tape import opaque
from edgepool.ops.compiler.tensor import (
    Array,
    DType,
    Shape,
    Storage,
    Tensor,
    TensorInfo,
    broadcast_shapes,
    dense_strides,
    memoised,
    memory_order,
)
from edgepool.ops.errors import RowError, ShapeError

_MOST_FOLDED_ELEMENTS = 2**28
_MOST_INTEGERS = 2**16 - 1
_derived: weakref.WeakKeyDictionary[Storage, dict[object, Tensor]] = weakref.WeakKeyDictionary()


class DependsOnData(Exception):
    """A layer needs the values of `tensor` to know its shapes, and only a run can give them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Lowering:
    """Collects ops under the id of the node being lowered, and folds those on constants."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.id = ""
        self._copies: dict[Tensor, Tensor] = {}

    def values(self, tensor: Tensor) -> Array:
        """The values of one of the layer's own inputs. Ask before emitting anything."""
        return _known(tensor).array

    def numbers(self, tensor: Tensor) -> list[Any]:
        return list(_known(tensor).listed())

    def integers(self, tensor: Tensor) -> list[int]:
        if tensor.dtype.kind not in "iu" or tensor.size > _MOST_INTEGERS:
            raise ShapeError(f"expected a short list of integers, not {describe(tensor)}")
        return self.numbers(tensor)

    def number(self, tensor: Tensor) -> float:
        if tensor.size != 1:
            raise ShapeError(f"expected one number, not {describe(tensor)}")
        number: float = self.numbers(tensor)[0]
        return number

    def integer(self, tensor: Tensor) -> int:
        number: Any = self.number(tensor)
        if tensor.dtype.kind == "f" and not math.isfinite(number):
            raise ShapeError(f"expected an integer, not {number}")
        return number if tensor.dtype.kind in "iu" else int(number)

    def emit(
        self,
        primitive: Primitive,
        inputs: Sequence[Tensor],
        shape: Shape,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """Adds an op, whose output has the first input's type unless `dtype` is given."""
        output = Tensor.new(inputs[0].dtype if dtype is None else dtype, shape)
        if not output.storage.size:
            return output
        for tensor in inputs:
            if tensor.storage.constant is None:
                self.ops.append(Op(self.id, primitive, tuple(inputs), output))
                return output
        return _evaluated(self.id, primitive, tuple(inputs), output.info)

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.is_dense:
            return tensor
        if tensor.is_constant and tensor.size == tensor.storage.size:
            return derived(tensor, Copy, self._copy)
        if tensor not in self._copies:
            self._copies[tensor] = self._copy(tensor)
        return self._copies[tensor]

    def _copy(self, tensor: Tensor) -> Tensor:
        return self.emit(Copy(((dense_strides(tensor.shape), 0),)), [tensor], tensor.shape)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if math.prod(shape) != tensor.size or min(shape, default=0) < 0:
            raise ShapeError(f"the shape {list(tensor.shape)} cannot become {list(shape)}")
        if view := tensor.reshaped(shape):
            return view
        order = _order_for_reshaping(tensor, shape)
        return self.dense(tensor.permuted(order)).unpermuted(order).viewed(shape)

    def apply(
        self, function: str, *operands: Tensor | float, a: float = 0.0, b: float = 0.0
    ) -> Tensor:
        """One of `FORMULAS`, with broadcasting. A number takes the type of the last tensor."""
        last = next(x for x in reversed(operands) if isinstance(x, Tensor)).storage.dtype
        inputs = [x if isinstance(x, Tensor) else Tensor.of(x, last) for x in operands]
        primitive = _single(
            function, float(a).hex(), float(b).hex(), last, *[x.storage.dtype for x in inputs]
        )
        return self._elementwise(primitive, inputs)

    def cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self._elementwise(_cast(np.dtype(dtype)), [tensor])

    def assemble(self, shape: Shape, pieces: Sequence[tuple[Tensor, Shape]]) -> Tensor:
        """A tensor made of pieces that tile it, each given with the index of its first corner."""
        dtype = pieces[0][0].dtype
        if any(piece.dtype != dtype for piece, _ in pieces):
            raise ShapeError("the inputs are of different types")
        pieces = [(piece, corner) for piece, corner in pieces if piece.size]
        if not pieces:
            return Tensor.new(dtype, shape)
        if len(pieces) == 1:
            return pieces[0][0]
        if len(pieces) not in Copy.operands:
            raise ShapeError(f"{len(pieces):,} pieces are too many to join")
        order = _leading_order(*[_layout(piece) for piece, _ in pieces])
        whole = Tensor.new(dtype, [shape[axis] for axis in order])
        places = tuple(
            (whole.strides, sum(corner[i] * n for i, n in zip(order, whole.strides, strict=True)))
            for _, corner in pieces
        )
        inputs = [piece.permuted(order) for piece, _ in pieces]
        return self.emit(Copy(places), inputs, whole.shape).unpermuted(order)

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        first = tensors[0]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        pieces, length = [], 0
        for x in tensors:
            if x.rank != first.rank or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
                raise ShapeError(f"{describe(first)} and {describe(x)} differ beyond axis {axis}")
            pieces.append((x, (0,) * axis + (length,) + (0,) * len(after)))
            length += x.shape[axis]
        return self.assemble((*before, length, *after), pieces)

    def along(
        self, tensor: Tensor, axes: Sequence[int], work: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Calls `work` on the tensor as dense [outer, length, inner], with `axes` as the middle.

        The result has the tensor's own axes again, with `axes` of size 1 if `work` reduced them.
        A single axis may take any new length.
        """
        order, sides = _around(_layout(tensor), tuple(axes))
        result = work(self.dense(tensor.permuted(order)).viewed(sides))
        reduced = result.shape[1] != sides[1]
        shape = [result.shape[1] if reduced and i in axes else tensor.shape[i] for i in order]
        return self.reshape(result, shape).unpermuted(order)

    def _elementwise(self, primitive: Elementwise, inputs: Sequence[Tensor]) -> Tensor:
        shape, order, strides = _walk(*map(_layout, inputs))
        views = [
            Tensor(x.storage, shape, s, x.offset) for x, s in zip(inputs, strides, strict=True)
        ]
        return self.emit(primitive, views, shape, primitive.program[0].dtype).unpermuted(order)


def _known(tensor: Tensor) -> Tensor:
    if not tensor.is_constant:
        raise DependsOnData(tensor)
    return tensor


@opaque
def _evaluated(id: str, primitive: Primitive, inputs: tuple[Tensor, ...], to: TensorInfo) -> Tensor:
    op = Op(id, primitive, inputs, Tensor.new(*to))
    if op.multiplications > _MOST_FOLDED_ELEMENTS * 16 or op.output.size > _MOST_FOLDED_ELEMENTS:
        raise ShapeError(f"a constant of shape {list(to.shape)} is too large to compute")
    try:
        return Tensor.of(evaluate(op, [tensor.array for tensor in inputs]))
    except RowError as error:
        raise ShapeError(str(error)) from None


def derived(constant: Tensor, form: object, derive: Callable[[Tensor], Tensor]) -> Tensor:
    """A new constant, made once for each `form` however many time steps and plans ask for it.

    It lasts as long as the storage of `constant`, so it must not be a view of that.
    """
    constant.storage.reads += 1
    known = _derived.setdefault(constant.storage, {})
    key = form, constant.shape, constant.strides, constant.offset
    if key not in known:
        known[key] = derive(constant)
    return known[key]


@memoised
def _cast(dtype: DType) -> Elementwise:
    return Elementwise((Instruction("Cast", (0,), dtype),))


@memoised
def _single(function: str, a: str, b: str, dtype: DType, *types: DType) -> Elementwise:
    """The parameters come in hexadecimal, since as numbers -0.0 and 0.0 would be one key."""
    formula = FORMULAS[function]
    if len(types) != formula.arity:
        raise ShapeError(f"{function} takes {formula.arity} inputs, not {len(types)}")
    expected = (np.dtype(bool), dtype, dtype) if function == "Where" else (dtype,) * len(types)
    if types != expected or dtype.kind not in formula.kinds:
        raise ShapeError(f"{function} does not take {' and '.join(t.name for t in types)}")
    result = np.dtype(bool) if formula.is_test else dtype
    parameters = float.fromhex(a), float.fromhex(b)
    return Elementwise((Instruction(function, tuple(range(len(types))), result, *parameters),))


_Layout = tuple[Shape, Shape, bool, bool]
_NOWHERE = Storage(np.dtype(bool), 0)


def _layout(x: Tensor) -> _Layout:
    return x.shape, x.strides, x.storage.constant is None, x.is_dense


@memoised
def _walk(*layouts: _Layout) -> tuple[Shape, Shape, list[Shape]]:
    """How an elementwise op walks its inputs: the shape, the order of axes, and their strides."""
    shape = broadcast_shapes(*[own for own, *_ in layouts])
    order = _leading_order(*[x for x in layouts if x[0] == shape]) or tuple(range(len(shape)))
    views = [Tensor(_NOWHERE, *x[:2]).broadcast(shape).permuted(order) for x in layouts]
    return views[0].shape, order, [view.strides for view in views]


@memoised
def _around(layout: _Layout, axes: Shape) -> tuple[Shape, Shape]:
    """The order nearest to a tensor's own that has `axes` together, and the three sizes in it."""
    order, shape = _leading_order(layout), layout[0]
    lead = next((i for i in order if i in axes and shape[i] > 1), None)
    split = len(order) if lead is None else order.index(lead)
    outer = [i for i in order[:split] if i not in axes]
    inner = [i for i in order[split:] if i not in axes]
    sides = tuple(math.prod(shape[i] for i in group) for group in (outer, axes, inner))
    return (*outer, *axes, *inner), sides


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype.name} {list(tensor.shape)}"


def _order_for_reshaping(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    """The order nearest to the tensor's own that keeps together the axes which `shape` mixes.

    So shuffling the channels of an NHWC tensor leaves it in NHWC.
    """
    ends = list(itertools.accumulate(shape, operator.mul))
    runs: list[list[int]] = [[]]
    for axis, size in enumerate(itertools.accumulate(tensor.shape, operator.mul)):
        runs[-1].append(axis)
        if size in ends:
            runs.append([])

    def finest_stride(run: list[int]) -> float:
        moving = (abs(tensor.strides[i]) for i in run if tensor.shape[i] > 1)
        return min(moving, default=math.inf)

    if tensor.is_constant or any(
        n > 1 and not s for n, s in zip(tensor.shape, tensor.strides, strict=True)
    ):
        return list(range(tensor.rank))
    return [axis for run in sorted(runs, key=finest_stride, reverse=True) for axis in run]


@memoised
def _leading_order(*layouts: _Layout) -> Shape:
    """The memory order of the tensor that would cost most to read in another order."""
    spread = [
        ((is_variable, math.prod(shape), not is_dense), memory_order(shape, strides))
        for shape, strides, is_variable, is_dense in layouts
        if all(s or n == 1 for n, s in zip(shape, strides, strict=True))
    ]
    if not spread:
        return tuple(range(len(layouts[0][0]))) if layouts else ()
    return max(spread, key=operator.itemgetter(0))[1]
