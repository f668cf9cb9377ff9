"""Has a pointwise convolution read the pieces of a concatenation, or a split, where they lie.

The pieces are cut into runs of equally many channels, and each run is one tap of the GEMM.
"""

import math
from dataclasses import replace

from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Convolution, Copy, Op, Window
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.compiler.upsampling import joined_channels
from edgepool.ops.immutable import immutable
from edgepool.ops.neon.jit.arguments import TapSource
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.workloads import gemm
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import geometry

_LEAST_RUN = 16
"""Starting a tap of fewer channels takes longer than copying them."""


@immutable
class JoinedConvolution(Convolution):
    """Its inputs are the first piece, the weights, the bias and the other pieces.

    A piece is an image with adjacent channels, whose pixels are spread evenly over its storage.
    """

    operands = range(3, Copy.operands.stop + 2)


def read_pieces_in_place(plan: Plan) -> Plan:
    copies = {op.output.storage: op for op in plan.ops if isinstance(op.primitive, Copy)}
    joined = [_joined(op, copies.get(op.inputs[0].storage)) for op in plan.ops]
    if not any(joined):
        return plan
    return plan.with_ops(new or op for new, op in zip(joined, plan.ops, strict=True)).pruned()


def _joined(op: Op, producer: Op | None) -> Op | None:
    pieces = joined_channels(op, producer)
    if not pieces or len(op.inputs) > 3 or not all(map(_is_spread_evenly, pieces)):
        return None
    if math.gcd(*[x.shape[3] for x in pieces]) < _LEAST_RUN:
        return None
    assert isinstance(op.primitive, Convolution)
    primitive = JoinedConvolution(op.primitive.activations, op.primitive.window, 1)
    return replace(op, primitive=primitive, inputs=(pieces[0], *op.inputs[1:], *pieces[1:]))


def _is_spread_evenly(image: Tensor) -> bool:
    matrix = image.reshaped((pixels := math.prod(image.shape[:3]), image.shape[3]))
    if matrix is None:
        return False
    return matrix.strides[1] == 1 and matrix.strides[0] * pixels == image.storage.size


def joined_convolution(builder: WorkloadBuilder, primitive: JoinedConvolution) -> list[Call]:
    inputs, pixels = builder.op.inputs, math.prod(builder.op.output.shape[:3])
    pieces = {index: x for index, x in enumerate(inputs) if index not in (1, 2)}
    run = math.gcd(*[x.shape[3] for x in pieces.values()])
    sources = tuple(
        TapSource(builder.input(index).at(channel * x.dtype.itemsize), x.storage.nbytes // pixels)
        for index, x in pieces.items()
        for channel in range(0, x.shape[3], run)
    )
    taps = geometry((1, 1, pixels, 0), (1, 1, pixels), Window((1, len(sources))))
    return gemm.float_convolution(
        builder, primitive, gemm.LeftMatrix(taps, 1, 0, pixels, 0, sources)
    )
