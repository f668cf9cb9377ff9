"""What a layer uses to express itself as primitives, once its shapes are known.

Transposing, slicing and broadcasting only change a view, and results keep the memory order of
their operands. So a network stays in NHWC between convolutions, whatever layout it was written in.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from edgepool.ops.compiler.evaluation import evaluate
from edgepool.ops.compiler.formulas import FORMULAS
from edgepool.ops.compiler.primitives import Copy, Elementwise, Instruction, Op, Primitive
from edgepool.ops.compiler.tensor import Array, Shape, Tensor, broadcast_shapes
from edgepool.ops.errors import RowError, ShapeError

MAX_FOLDED_ELEMENTS = 2**28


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
        self._derived: dict[tuple[object, Tensor], Tensor] = {}

    def values(self, tensor: Tensor) -> Array:
        """The values of one of the layer's own inputs. Ask before emitting anything."""
        if not tensor.is_constant:
            raise DependsOnData(tensor)
        return tensor.array

    def integers(self, tensor: Tensor) -> list[int]:
        if tensor.dtype.kind not in "iu" or tensor.size > np.iinfo(np.uint16).max:
            raise ShapeError(f"expected a short list of integers, not {describe(tensor)}")
        integers: list[int] = self.values(tensor).reshape(-1).tolist()
        return integers

    def number(self, tensor: Tensor) -> float:
        if tensor.size != 1:
            raise ShapeError(f"expected one number, not {describe(tensor)}")
        number: float = self.values(tensor).item()
        return number

    def integer(self, tensor: Tensor) -> int:
        if not math.isfinite(number := self.number(tensor)):
            raise ShapeError(f"expected an integer, not {number}")
        return int(number)

    def emit(
        self,
        primitive: Primitive,
        inputs: Sequence[Tensor],
        shape: Shape,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """Adds an op, whose output has the first input's type unless `dtype` is given."""
        output = Tensor.new(inputs[0].dtype if dtype is None else dtype, shape)
        if not output.size:
            return output
        op = Op(self.id, primitive, tuple(inputs), output)
        if not all(tensor.is_constant for tensor in inputs):
            self.ops.append(op)
            return output
        if op.multiplications > MAX_FOLDED_ELEMENTS * 16 or output.size > MAX_FOLDED_ELEMENTS:
            raise ShapeError(f"a constant of shape {list(shape)} is too large to compute")
        try:
            return Tensor.of(evaluate(op, [tensor.array for tensor in inputs]))
        except RowError as error:
            raise ShapeError(str(error)) from None

    def once(self, derive: Callable[[Tensor], Tensor], constant: Tensor) -> Tensor:
        """`derive(constant)`, computed once however many time steps or iterations ask for it."""
        if (derive, constant) not in self._derived:
            self._derived[derive, constant] = derive(constant)
        return self._derived[derive, constant]

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.is_dense:
            return tensor
        if tensor not in self._copies:
            place = Tensor.new(tensor.dtype, tensor.shape).strides, 0
            self._copies[tensor] = self.emit(Copy((place,)), [tensor], tensor.shape)
        return self._copies[tensor]

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if math.prod(shape) != tensor.size or any(side < 0 for side in shape):
            raise ShapeError(f"the shape {list(tensor.shape)} cannot become {list(shape)}")
        if view := tensor.reshaped(shape):
            return view
        order = _order_for_reshaping(tensor, shape)
        return self.dense(tensor.permuted(order)).unpermuted(order).viewed(shape)

    def apply(
        self, function: str, *operands: Tensor | float, a: float = 0.0, b: float = 0.0
    ) -> Tensor:
        """One of `FORMULAS`, with broadcasting. A number takes the type of the last tensor."""
        formula = FORMULAS[function]
        if len(operands) != formula.arity:
            raise ShapeError(f"{function} takes {formula.arity} inputs, not {len(operands)}")
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Tensor))
        inputs = [x if isinstance(x, Tensor) else Tensor.of(x, dtype) for x in operands]
        types = [x.dtype for x in inputs]
        expected = [np.dtype(bool), dtype, dtype] if function == "Where" else [dtype] * len(types)
        if types != expected or dtype.kind not in formula.kinds:
            raise ShapeError(f"{function} does not take {' and '.join(t.name for t in types)}")
        result = np.dtype(bool) if formula.is_test else dtype
        arguments = tuple(range(len(inputs)))
        return self._elementwise(Instruction(function, arguments, result, a, b), inputs)

    def cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self._elementwise(Instruction("Cast", (0,), np.dtype(dtype)), [tensor])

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
        order = _leading_order([piece for piece, _ in pieces])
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
        order = _leading_order([tensor])
        lead = next((i for i in order if i in axes and tensor.shape[i] > 1), None)
        split = len(order) if lead is None else order.index(lead)
        outer = [i for i in order[:split] if i not in axes]
        inner = [i for i in order[split:] if i not in axes]
        order = (*outer, *axes, *inner)
        sides = [math.prod(tensor.shape[i] for i in group) for group in (outer, axes, inner)]
        result = work(self.dense(tensor.permuted(order)).viewed(sides))
        reduced = result.shape[1] != sides[1]
        shape = [result.shape[1] if reduced and i in axes else tensor.shape[i] for i in order]
        return self.reshape(result, shape).unpermuted(order)

    def _elementwise(self, instruction: Instruction, inputs: Sequence[Tensor]) -> Tensor:
        shape = broadcast_shapes(*(tensor.shape for tensor in inputs))
        order = _leading_order([x for x in inputs if x.shape == shape]) or range(len(shape))
        views = [tensor.broadcast(shape).permuted(order) for tensor in inputs]
        output = self.emit(Elementwise((instruction,)), views, views[0].shape, instruction.dtype)
        return output.unpermuted(order)


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype.name} {list(tensor.shape)}"


def _order_for_reshaping(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    """The order nearest to the tensor's own that keeps together the axes which `shape` mixes.

    So shuffling the channels of an NHWC tensor leaves it in NHWC.
    """
    ends = set(itertools.accumulate(shape, operator.mul))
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


def _leading_order(tensors: Sequence[Tensor]) -> Shape:
    """The memory order of the tensor that would cost most to read in another order."""
    spread = [
        x for x in tensors if all(s or n == 1 for n, s in zip(x.shape, x.strides, strict=True))
    ]
    if not spread:
        return tuple(range(tensors[0].rank)) if tensors else ()
    return max(spread, key=lambda x: (not x.is_constant, x.size, not x.is_dense)).memory_order
