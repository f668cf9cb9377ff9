"""Drops the rows of a tensor that nothing reads.

A transformer's classifier reads one token of the last block, so that block's attention, products
and normalisations need only that token. Only its keys and values need them all.
"""

import math
from typing import NamedTuple

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Storage, Tensor


class _Cut(NamedTuple):
    """`length` of the rows along one axis of a dense tensor, from the row `first` on."""

    whole: Tensor
    axis: int
    first: int
    length: int

    def of(self, x: Tensor) -> Tensor:
        return x.part(self.axis, self.first, self.length)

    def moved(self, x: Tensor, storage: Storage) -> Tensor:
        """A view of the whole tensor, as one of a storage that holds only these rows."""
        row = math.prod(self.whole.shape[self.axis + 1 :])
        old, new = self.whole.shape[self.axis] * row, self.length * row
        strides = tuple([n if n % old else n // old * new for n in x.strides])
        offset = x.offset // old * new + x.offset % old - self.first * row
        return Tensor(storage, x.shape, strides, offset)


def trimmed(plan: Plan) -> Plan:
    """Goes back from the outputs, since an op with fewer rows reads fewer of its inputs' rows."""
    whole = {x.storage for x in plan.outputs.values()}
    read: dict[Storage, list[Tensor]] = {}
    cuts: dict[Storage, _Cut] = {}
    ops = []
    for op in reversed(plan.ops):
        storage = op.output.storage
        axis, sliced = (None if storage in whole else _by_row(op)) or (0, [])
        if sliced and (cut := _rows_read(op.output, axis, read[storage])):
            inputs = [cut.of(x) if index in sliced else x for index, x in enumerate(op.inputs)]
            op, cuts[storage] = Op(op.id, op.primitive, tuple(inputs), cut.of(op.output)), cut
        ops.append(op)
        for x in op.inputs:
            if x.is_constant or x.is_dense:
                whole.add(x.storage)
            else:
                read.setdefault(x.storage, []).append(x)
    return plan.with_ops(_relocated(ops[::-1], cuts)) if cuts else plan


def _by_row(op: Op) -> tuple[int, list[int]] | None:
    """An axis whose rows the op computes apart from each other, and the inputs that have it."""
    if isinstance(op.primitive, p.Attention):
        return (op.output.rank - 2, [0, 3]) if op.output.is_dense else None
    axis = next((axis for axis, side in enumerate(op.output.shape) if side > 1), None)
    if axis is None:
        return None
    if isinstance(op.primitive, p.Elementwise):
        return axis, list(range(len(op.inputs)))
    if isinstance(op.primitive, p.Copy) and len(op.inputs) == 1:
        return axis, [0]
    if isinstance(op.primitive, p.AlongAxis) and axis == 0:
        return axis, [0]
    if isinstance(op.primitive, p.MatMul) and axis == 0 and op.output.rank == 2:
        return axis, [0, 3]
    return None


def _rows_read(whole: Tensor, axis: int, views: list[Tensor]) -> _Cut | None:
    """The run of rows that the views reach, if that is half or less of all the rows."""
    if any(2 * _reached(x) > x.storage.size for x in views):
        return None
    row = math.prod(whole.shape[axis + 1 :])
    span, lows, highs = whole.shape[axis] * row, [], []
    for x in views:  # A stride that is a multiple of the span moves only along earlier axes.
        reaches = [(side - 1) * n for side, n in zip(x.shape, x.strides, strict=True) if n % span]
        lows.append(x.offset % span + sum(min(reach, 0) for reach in reaches))
        highs.append(x.offset % span + sum(max(reach, 0) for reach in reaches))
    first, last = min(lows) // row, max(highs) // row
    if first < 0 or last >= whole.shape[axis] or 2 * (last + 1 - first) > whole.shape[axis]:
        return None
    return _Cut(whole, axis, first, last + 1 - first)


def _reached(x: Tensor) -> int:
    """How many elements a view has, without those that broadcasting repeats."""
    return math.prod([side for side, stride in zip(x.shape, x.strides, strict=True) if stride])


def _relocated(ops: list[Op], cuts: dict[Storage, _Cut]) -> list[Op]:
    """Gives each cut output a storage of its own, and makes the cut ops' inputs dense."""
    lowering = Lowering()
    new = {old: Tensor.new(old.dtype, cut.of(cut.whole).shape) for old, cut in cuts.items()}

    def moved(x: Tensor) -> Tensor:
        return cuts[x.storage].moved(x, new[x.storage].storage) if x.storage in cuts else x

    for op in ops:
        lowering.id, inputs = op.id, [moved(x) for x in op.inputs]
        if op.output.storage in new and isinstance(op.primitive, p.AlongAxis):
            inputs[0] = lowering.dense(inputs[0])
        if op.output.storage in new and isinstance(op.primitive, p.MatMul):
            inputs[3:] = map(lowering.dense, inputs[3:])
        lowering.ops.append(
            Op(op.id, op.primitive, tuple(inputs), new.get(op.output.storage, op.output))
        )
    return lowering.ops
