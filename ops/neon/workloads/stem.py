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
        ops += _gathered(op, producers.get(op.inputs[0].storage)) or [op]
    return plan.with_ops(ops).pruned() if len(ops) > len(plan.ops) else plan


def _gathered(op: Op, producer: Op | None) -> list[Op]:
    if not isinstance(primitive := op.primitive, Convolution):
        return []
    (x, weights, *rest), window = op.inputs, primitive.window
    (images, height, width, channels), stride = x.shape, window.strides[0]
    plain = primitive.groups == 1 and window.dilations == (1, 1) and window.strides[1] == stride > 1
    if not (plain and weights.is_constant) or channels > _FEW_CHANNELS:
        return []
    if height % stride or width % stride:
        return []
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
    copy = Op(op.id, Copy(((copied.strides, 0),)), (source,), copied)
    return [copy, gathered] if _is_cheaper(gathered, op) else []


@opaque
def _is_cheaper(gathered: Op, direct: Op) -> bool:
    tiles = best_tiles(gathered)
    return tiles is not None and tiles.cost <= 0.8 * direct_cost(direct)
