"""The operators that ONNX Runtime's quantiser and optimiser write."""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.context import Results, UnsupportedForm
from edgepool.scheduler.importers.onnx.operators.arithmetic import activated, activation_named
from edgepool.scheduler.importers.onnx.operators.networks import (
    convolution_of,
    general_product,
    layout_of,
    pooling_of,
)
from edgepool.scheduler.importers.onnx.operators.quantised import real, real_bias, stored
from edgepool.scheduler.importers.onnx.operators.recurrent import unroll
from edgepool.scheduler.importers.onnx.scope import OnnxContext, microsoft


@microsoft("QLinearAdd", "QLinearMul")
def _binary(ctx: OnnxContext) -> str:
    operation = ctx.kind.removeprefix("QLinear")
    return stored(ctx, ctx.binary(operation, real(ctx, 0), real(ctx, 3)), 6)


@microsoft("QLinearSigmoid", "QLinearLeakyRelu")
def _activation(ctx: OnnxContext) -> str:
    alpha = ctx.attribute("alpha", 0.01) if "Leaky" in ctx.kind else None
    activation = activation_named(ctx.kind.removeprefix("QLinear"), alpha, None)
    return stored(ctx, ctx.add(activation, real(ctx, 0)), 3)


@microsoft("QLinearAveragePool")
def _average(ctx: OnnxContext) -> str:
    if ctx.attribute("ceil_mode", 0) and ctx.attribute("count_include_pad", 0):
        # ONNX Runtime counts what overhangs the padding here, but not in the float operator.
        raise UnsupportedForm("with ceil_mode and count_include_pad together")
    return stored(ctx, ctx.add(pooling_of(ctx, "Average"), real(ctx, 0)), 3)


@microsoft("QLinearGlobalAveragePool")
def _global_average(ctx: OnnxContext) -> str:
    layer = layers.GlobalPooling("Mean", layout_of(ctx))
    return stored(ctx, ctx.add(layer, real(ctx, 0)), 3)


@microsoft("QLinearSoftmax")
def _softmax(ctx: OnnxContext) -> str:
    layer = layers.Softmax(ctx.attribute("axis", -1), trailing=ctx.attribute("opset", 13) < 13)
    return stored(ctx, ctx.add(layer, real(ctx, 0)), 3)


@microsoft("QLinearConcat")
def _concat(ctx: OnnxContext) -> str:
    parts = [real(ctx, first) for first in range(2, len(ctx.inputs), 3)]
    return stored(ctx, ctx.add(layers.Concat(ctx.attribute("axis", 0)), *parts), 0, like=2)


@microsoft("QLinearWhere")
def _where(ctx: OnnxContext) -> str:
    y = ctx.add(layers.Where(), ctx.input(0), real(ctx, 1), real(ctx, 4))
    return stored(ctx, y, 7, like=1)


@microsoft("QGemm")
def _gemm(ctx: OnnxContext) -> str:
    alpha = np.array(ctx.attribute("alpha", 1.0), np.float32)
    bias = real_bias(ctx, 6, ctx.input(1), ctx.input(4), alpha)
    weights = real(ctx, 3, 0 if ctx.attribute("transB", 0) else 1)
    y = general_product(ctx, real(ctx, 0), weights, bias)
    return stored(ctx, y, 7) if ctx.input(7) else y


def scaled_product(ctx: OnnxContext, a: Results, b: Results, bias: str) -> str:
    """Each factor is its integers, its scale and its zero point."""
    total = ctx.add(layers.IntegerProduct(layers.MatMul()), a[0], b[0], a[2], b[2])
    y = ctx.binary("Mul", ctx.cast(total, "float32"), ctx.binary("Mul", a[1], b[1]))
    return ctx.biased(y, bias)


@microsoft("MatMulIntegerToFloat")
def _integer_matmul(ctx: OnnxContext) -> str:
    a, b = (tuple(map(ctx.input, range(first, 6, 2))) for first in (0, 1))
    return scaled_product(ctx, a, b, ctx.input(6))


@microsoft("DynamicQuantizeMatMul")
def _dynamic_matmul(ctx: OnnxContext) -> str:
    a = ctx.add_many(layers.DynamicQuantize(), 3, ctx.input(0))
    return scaled_product(ctx, a, tuple(map(ctx.input, (1, 2, 3))), ctx.input(4))


@microsoft("DynamicQuantizeLSTM")
def _dynamic_lstm(ctx: OnnxContext) -> Results:
    """The weights are [directions, inputs, gates], each with its scales and zero points."""
    weights, recurrent = (ctx.add(layers.Transpose((0, 2, 1)), ctx.input(i)) for i in (1, 2))
    return unroll(ctx, "LSTM", weights, recurrent, tuple(map(ctx.input, range(8, 12))))


@microsoft("GatherBlockQuantized")
def _blocked_gather(ctx: OnnxContext) -> str:
    table, is_four_bit = ctx.constant(0), ctx.node.input[0] in ctx.scope.four_bit
    if table is None or (not is_four_bit and ctx.attribute("bits", 4) != 8):
        raise UnsupportedForm("on a table that is packed in bytes, or not constant")
    zeros = ctx.input(3) or np.array(0 if is_four_bit else 128, table.dtype)
    layer = layers.Dequantize(ctx.attribute("quantize_axis", 1), ctx.attribute("block_size", 128))
    rows = ctx.add(layer, ctx.input(0), ctx.input(2), zeros)
    return ctx.add(layers.Gather(ctx.attribute("gather_axis", 0)), rows, ctx.input(1))


@microsoft("MatMulNBits")
def _blocked_matmul(ctx: OnnxContext) -> str:
    """Weights of a few bits in blocks, which are dequantised once."""
    bits, width = ctx.attribute("bits", 4), ctx.attribute("N", 0)
    packed, zeros = ctx.constant(1), ctx.constant(3)
    if bits not in (2, 4, 8) or packed is None or ctx.input(4) or (ctx.input(3) and zeros is None):
        raise UnsupportedForm("with these bits, a group index, or weights that are not constant")

    def unpacked(values: np.ndarray) -> np.ndarray:
        fields = values.reshape(width, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.reshape(fields & (2**bits - 1), (width, -1))

    depth, block = ctx.attribute("K", 0), ctx.attribute("block_size", 0)
    if zeros is None:
        zeros = np.array(2 ** (bits - 1), np.uint8)
    else:
        zeros = unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(width, -1)
        zeros = zeros[:, : -(-depth // block)]
    scales = ctx.reshape(ctx.input(2), width, -1)
    weights = ctx.add(layers.Dequantize(1, block), unpacked(packed)[:, :depth], scales, zeros)
    return ctx.add(layers.FullyConnected(True, keep_axes=True), ctx.input(0), weights, ctx.input(5))


@microsoft("Gelu", "BiasGelu", "FastGelu")
def _gelu(ctx: OnnxContext) -> str:
    x = ctx.biased(ctx.input(0), ctx.input(1))
    return ctx.unary("TanhGelu", x) if ctx.kind == "FastGelu" else ctx.activation("Gelu", x)


@microsoft("QuickGelu")
def _quick_gelu(ctx: OnnxContext) -> str:
    scaled = ctx.activation("Linear", ctx.input(0), ctx.attribute("alpha", 1.702))
    return ctx.binary("Mul", ctx.input(0), ctx.activation("Sigmoid", scaled))


@microsoft("FusedConv")
def _fused_convolution(ctx: OnnxContext) -> str:
    y = ctx.biased(ctx.add(convolution_of(ctx), *ctx.inputs[:3]), ctx.input(3))
    name, parameters = ctx.attribute("activation", ""), ctx.attribute("activation_params", ())
    if name == "Clip":
        return ctx.activation("BoundedReLu", y, float(parameters[1]), float(parameters[0]))
    alpha, beta = [*map(float, parameters), None, None][:2]
    return ctx.add(activation_named(name, alpha, beta), y)


@microsoft("FusedGemm")
def _fused_gemm(ctx: OnnxContext) -> str:
    y = general_product(ctx, ctx.input(0), ctx.input(1), ctx.input(2))
    return activated(ctx, ctx.required("activation", str), y, "activation_")


@microsoft("FusedMatMul", "TransposeMatMul")
def _fused_matmul(ctx: OnnxContext) -> str:
    """With `transBatchA`, the rows of A come before its batch axes; and likewise for B."""
    factors = (
        ctx.add(layers.MoveAxis(0, -2), x) if ctx.attribute(f"transBatch{name}", 0) else x
        for name, x in zip("AB", ctx.inputs, strict=True)
    )
    layer = layers.MatMul(bool(ctx.attribute("transA", 0)), bool(ctx.attribute("transB", 0)))
    return ctx.activation("Linear", ctx.add(layer, *factors), ctx.attribute("alpha", 1.0))
