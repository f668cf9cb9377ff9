"""Makes a strided convolution on few channels into a plain one that Winograd's method suits.

Each block of stride by stride pixels becomes one pixel with that many times the channels.
"""

from dataclasses import replace

import numpy as np

from edgepool.ops.compiler.lowering import derived
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Convolution, Copy, Op, Window
from edgepool.ops.compiler.replay.tape import opaque
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.neon.workloads.layout import ceil_div
from edgepool.ops.neon.workloads.winograd_tiles import best_tiles, direct_cost

_FEW_CHANNELS = 4


def gather_strides(plan: Plan) -> Plan:
    producers = {op.output.storage: op for op in plan.ops}
    ops = []
    for op in plan.ops:
        pays = _is_stem(op) and _is_cheaper_gathered(op)
        ops += _gathered(op, producers.get(op.inputs[0].storage)) if pays else [op]
    return plan.with_ops(ops).pruned() if len(ops) > len(plan.ops) else plan


def _is_stem(op: Op) -> bool:
    if not isinstance(primitive := op.primitive, Convolution):
        return False
    (x, weights), (down, across) = op.inputs[:2], primitive.window.strides
    plain = primitive.groups == 1 and primitive.window.dilations == (1, 1) and down == across > 1
    return plain and weights.is_constant and x.shape[3] <= _FEW_CHANNELS


@opaque
def _is_cheaper_gathered(stem: Op) -> bool:
    """One decision for the tape, so a stem that never gains is replayed at odd and even sizes."""
    assert isinstance(stem.primitive, Convolution)
    if any(side % stem.primitive.window.strides[0] for side in stem.inputs[0].shape[1:3]):
        return False
    tiles = best_tiles(_gathered(stem, None)[-1])
    return tiles is not None and tiles.cost <= 0.8 * direct_cost(stem)


def _gathered(op: Op, producer: Op | None) -> list[Op]:
    """A copy that regroups the pixels, and the plain convolution."""
    primitive = op.primitive
    assert isinstance(primitive, Convolution)
    (x, weights, *rest), window = op.inputs, primitive.window
    (images, height, width, channels), stride = x.shape, window.strides[0]
    is_copy = producer and isinstance(producer.primitive, Copy)
    if producer and is_copy and producer.inputs[0].shape == x.shape == producer.output.shape:
        x = producer.inputs[0]  # One copy can change the layout too.
    # Zeros are put before the window, so that the padding is a whole number of blocks.
    leads = [-before % stride for before in window.before]
    kernel = [
        ceil_div(lead + side, stride) for lead, side in zip(leads, window.kernel, strict=True)
    ]
    margins = [
        (n, k * stride - n - side) for n, k, side in zip(leads, kernel, window.kernel, strict=True)
    ]
    order = (2, 4, 5) if x.strides[3] == 1 else (5, 2, 4)  # Keeps neighbours in memory together.

    def regrouped(weights: Tensor) -> Tensor:
        padded = np.pad(weights.array, [(0, 0), *margins, (0, 0)])
        blocks = padded.reshape(-1, kernel[0], stride, kernel[1], stride, channels)
        return Tensor.of(blocks.transpose(0, 1, 3, *order).reshape(len(padded), *kernel, -1))

    source = x.viewed(
        (images, height // stride, stride, width // stride, stride, channels)
    ).permuted((0, 1, 3, *order))
    copied = Tensor.new(x.dtype, source.shape)
    before = ceil_div(window.before[0], stride), ceil_div(window.before[1], stride)
    inputs = (
        copied.viewed((*source.shape[:3], stride**2 * channels)),
        derived(weights, ("stem", stride, *leads, *order), regrouped),
    )
    plain_window = Window((kernel[0], kernel[1]), before=before)
    gathered = replace(
        op, primitive=replace(primitive, window=plain_window), inputs=(*inputs, *rest)
    )
    return [Op(op.id, Copy(((copied.strides, 0),)), (source,), copied), gathered]
