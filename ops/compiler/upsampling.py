"""Moves part of a pointwise convolution before the upsampling that feeds it.

A feature pyramid enlarges a coarse map by repeating its pixels, joins it to a fine map, and mixes
the channels. Mixing the coarse map's channels first takes a quarter of their multiplications.
"""

from collections.abc import Mapping
from dataclasses import replace

from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Convolution, Copy, Op, Window
from edgepool.ops.compiler.tensor import Storage, Tensor

_POINTWISE = Window((1, 1))
_LEAST_CHANNELS = 16


def joined_channels(op: Op, producer: Op | None) -> list[Tensor]:
    """The images whose channels `producer` joins, in order, if `op` is a pointwise convolution."""
    primitive, x = op.primitive, op.inputs[0]
    if not (producer and isinstance(producer.primitive, Copy)):
        return []
    if not isinstance(primitive, Convolution) or not op.inputs[1].is_constant:
        return []
    if primitive.window != _POINTWISE or primitive.groups > 1:
        return []
    whole, images, channel = producer.output, [], 0
    for piece, place in zip(producer.inputs, producer.primitive.places, strict=True):
        if place != (whole.strides, channel) or piece.shape[:-1] != whole.shape[:-1]:
            return []
        if whole.shape[-1] != x.shape[-1] or piece.is_constant:
            return []
        if not (image := piece.reshaped((*x.shape[:-1], piece.shape[-1]))):
            return []
        images.append(image)
        channel += piece.shape[-1]
    return images


def convolve_before_upsampling(plan: Plan) -> Plan:
    copies = {op.output.storage: op for op in plan.ops if isinstance(op.primitive, Copy)}
    ops = [new for op in plan.ops for new in _split(op, copies) or [op]]
    return plan.with_ops(ops).pruned() if len(ops) > len(plan.ops) else plan


def _split(op: Op, copies: Mapping[Storage, Op]) -> list[Op]:
    """The coarse map's share of the sum is upsampled, as the residual of the other maps' share."""
    images = joined_channels(op, copies.get(op.inputs[0].storage))
    if len(images) < 2 or len(op.inputs) > 3:
        return []
    is_first = bool(repeated := _repeated(images[0], copies))
    if not (repeated := repeated or _repeated(images[-1], copies)):
        return []
    (_, weights, bias), lowering = op.inputs, Lowering()
    batch, height, down, width, across, channels = repeated.shape
    outputs, total = op.output.shape[-1], weights.shape[-1]
    own = range(channels) if is_first else range(total - channels, total)
    others = range(channels, total) if is_first else range(total - channels)
    lowering.id = op.id
    coarse = repeated.sliced(2, range(1)).sliced(4, range(1))
    inputs = [lowering.dense(coarse.viewed((batch, height, width, channels)))]
    inputs += weights.sliced(3, own), bias
    share = lowering.emit(Convolution((), _POINTWISE, 1), inputs, (batch, height, width, outputs))
    share = share.viewed((batch, height, 1, width, 1, outputs))
    residual = lowering.dense(share.broadcast((batch, height, down, width, across, outputs)))
    fine = lowering.dense(lowering.concatenate(images[1:] if is_first else images[:-1], 3))
    zeros = Tensor.neutral(0, bias.dtype, outputs)
    last = fine, weights.sliced(3, others), zeros, residual.viewed(op.output.shape)
    return [*lowering.ops, replace(op, inputs=last)]


def _repeated(image: Tensor, copies: Mapping[Storage, Op]) -> Tensor | None:
    """The view [batch, height, repeats, width, repeats, channels] that an image is a copy of."""
    copy = copies.get(image.storage)
    if copy is None or len(copy.inputs) > 1 or (x := copy.inputs[0]).rank != 6:
        return None
    batch, height, down, width, across, channels = x.shape
    if not image.is_dense or image.shape != (batch, height * down, width * across, channels):
        return None
    repeats = down * across > 1 and not x.strides[2] and not x.strides[4]
    return x if repeats and channels >= _LEAST_CHANNELS else None
