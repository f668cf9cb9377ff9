"""Drops the rows of a tensor that nothing reads.

A transformer's classifier reads one token of the last block, so that block's products and
normalisations need only that token.
"""

import math
from dataclasses import replace

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Storage, Tensor


def trimmed(plan: Plan) -> Plan:
    """Goes back from the outputs, since an op with fewer rows reads fewer of its inputs' rows."""
    whole = {x.storage for x in plan.outputs.values()}
    read: dict[Storage, list[Tensor]] = {}
    moves: dict[Storage, Tensor] = {}
    ops = []
    for op in reversed(plan.ops):
        if (storage := op.output.storage) not in whole and (cut := _cut(op, read[storage])):
            op, moves[storage] = cut, cut.output
        ops.append(op)
        for x in op.inputs:
            if x.is_constant or x.is_dense:
                whole.add(x.storage)
            else:
                read.setdefault(x.storage, []).append(x)
    return plan.with_ops(_relocated(ops[::-1], moves)) if moves else plan


def _by_row(op: Op) -> tuple[int, list[int]] | None:
    """The first axis that is longer than 1, and the inputs that have it, if rows are apart."""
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


def _cut(op: Op, views: list[Tensor]) -> Op | None:
    """The op on the run of rows that the views reach, if that is half or less of all its rows."""
    if not (found := _by_row(op)) or any(2 * x.size > x.storage.size for x in views):
        return None
    (axis, sliced), lows, highs = found, [], []
    for x in views:
        reaches = [(side - 1) * stride for side, stride in zip(x.shape, x.strides, strict=True)]
        lows.append(x.offset + sum(min(reach, 0) for reach in reaches))
        highs.append(x.offset + sum(max(reach, 0) for reach in reaches))
    size = math.prod(op.output.shape[axis + 1 :])
    first, last = min(lows) // size, max(highs) // size
    if 2 * (last + 1 - first) > op.output.shape[axis]:
        return None
    rows = axis, first, last + 1 - first
    inputs = [x.part(*rows) if index in sliced else x for index, x in enumerate(op.inputs)]
    return Op(op.id, op.primitive, tuple(inputs), op.output.part(*rows))


def _relocated(ops: list[Op], kept: dict[Storage, Tensor]) -> list[Op]:
    """Gives each of the `kept` views a storage of its own, and makes the cut ops' inputs dense."""
    lowering, new = Lowering(), {old: Tensor.new(x.dtype, x.shape) for old, x in kept.items()}

    def moved(x: Tensor) -> Tensor:
        if x.storage not in new:
            return x
        return replace(x, storage=new[x.storage].storage, offset=x.offset - kept[x.storage].offset)

    for op in ops:
        lowering.id, inputs = op.id, [moved(x) for x in op.inputs]
        if op.output.storage in new and isinstance(op.primitive, p.AlongAxis):
            inputs[0] = lowering.dense(inputs[0])
        if op.output.storage in new and isinstance(op.primitive, p.MatMul):
            inputs[3:] = map(lowering.dense, inputs[3:])
        lowering.ops.append(Op(op.id, op.primitive, tuple(inputs), moved(op.output)))
    return lowering.ops
