"""Picks the method for a convolution by its shape."""

from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.workloads import gemm
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.depthwise import depthwise, is_depthwise
from edgepool.ops.neon.workloads.integer_gemm import integer_convolution
from edgepool.ops.neon.workloads.winograd import integer_winograd, winograd
from edgepool.ops.neon.workloads.winograd_tiles import best_tiles


def convolution(
    builder: WorkloadBuilder, primitive: Convolution | IntegerConvolution
) -> list[Call]:
    if is_depthwise(builder.op):
        return depthwise(builder)
    tiles = None if builder.frugal else best_tiles(builder.op)
    if isinstance(primitive, IntegerConvolution):
        calls = integer_winograd(builder, primitive, tiles) if tiles else []
        return calls or integer_convolution(builder, primitive)
    return (
        winograd(builder, primitive, tiles) if tiles else gemm.float_convolution(builder, primitive)
    )
