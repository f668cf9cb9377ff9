"""The operators that ONNX Runtime's quantiser and optimiser write."""

from collections.abc import Callable

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.onnx.operators.arithmetic import activation_named
from edgepool.scheduler.importers.onnx.operators.networks import (
    convolution_of,
    general_product,
    pooling_of,
)
from edgepool.scheduler.importers.onnx.operators.quantised import real, real_bias, stored
from edgepool.scheduler.importers.onnx.operators.recurrent import unroll
from edgepool.scheduler.importers.onnx.scope import NodeSite, operator
from edgepool.scheduler.importers.site import NotSupported, Operator, Results


def microsoft(*kinds: str) -> Callable[[Operator[NodeSite]], Operator[NodeSite]]:
    return operator(*(f"com.microsoft.{kind}" for kind in kinds))


@microsoft("QLinearAdd", "QLinearMul")
def _binary(site: NodeSite) -> str:
    operation = site.kind.removeprefix("QLinear")
    return stored(site, site.binary(operation, real(site, 0), real(site, 3)), 6)


@microsoft("QLinearSigmoid", "QLinearLeakyRelu")
def _activation(site: NodeSite) -> str:
    alpha = site.attribute("alpha", 0.01) if "Leaky" in site.kind else None
    activation = activation_named(site.kind.removeprefix("QLinear"), alpha, None)
    return stored(site, site.add(activation, real(site, 0)), 3)


@microsoft("QLinearAveragePool")
def _average(site: NodeSite) -> str:
    if site.attribute("ceil_mode", 0) and site.attribute("count_include_pad", 0):
        # ONNX Runtime counts what overhangs the padding here, but not in the float operator.
        raise NotSupported("with ceil_mode and count_include_pad together")
    return stored(site, site.add(pooling_of(site, "Average"), real(site, 0)), 3)


@microsoft("QLinearGlobalAveragePool")
def _global_average(site: NodeSite) -> str:
    layer = layers.GlobalPooling("Mean", "NHWC" if site.attribute("channels_last", 0) else "NCHW")
    return stored(site, site.add(layer, real(site, 0)), 3)


@microsoft("QLinearSoftmax")
def _softmax(site: NodeSite) -> str:
    layer = layers.Softmax(site.attribute("axis", -1), trailing=site.attribute("opset", 13) < 13)
    return stored(site, site.add(layer, real(site, 0)), 3)


@microsoft("QLinearConcat")
def _concat(site: NodeSite) -> str:
    parts = [real(site, first) for first in range(2, len(site.inputs), 3)]
    return stored(site, site.add(layers.Concat(site.attribute("axis", 0)), *parts), 0, like=2)


@microsoft("QLinearWhere")
def _where(site: NodeSite) -> str:
    y = site.add(layers.Where(), site.input(0), real(site, 1), real(site, 4))
    return stored(site, y, 7, like=1)


@microsoft("QGemm")
def _gemm(site: NodeSite) -> str:
    alpha = np.array(site.attribute("alpha", 1.0), np.float32)
    bias = real_bias(site, 6, site.input(1), site.input(4), alpha)
    weights = real(site, 3, 0 if site.attribute("transB", 0) else 1)
    y = general_product(site, real(site, 0), weights, bias)
    return stored(site, y, 7) if site.input(7) else y


def scaled_product(site: NodeSite, a: Results, b: Results, bias: str) -> str:
    """Each factor is its integers, its scale and its zero point."""
    total = site.add(layers.IntegerProduct(layers.MatMul()), a[0], b[0], a[2], b[2])
    y = site.binary("Mul", site.cast(total, "float32"), site.binary("Mul", a[1], b[1]))
    return site.binary("Add", y, bias) if bias else y


@microsoft("MatMulIntegerToFloat")
def _integer_matmul(site: NodeSite) -> str:
    a, b = (tuple(map(site.input, range(first, 6, 2))) for first in (0, 1))
    return scaled_product(site, a, b, site.input(6))


@microsoft("DynamicQuantizeMatMul")
def _dynamic_matmul(site: NodeSite) -> str:
    a = site.add_many(layers.DynamicQuantize(), 3, site.input(0))
    return scaled_product(site, a, tuple(map(site.input, (1, 2, 3))), site.input(4))


@microsoft("DynamicQuantizeLSTM")
def _dynamic_lstm(site: NodeSite) -> Results:
    """The weights are [directions, inputs, gates], each with its scales and zero points."""
    weights, recurrent = (site.add(layers.Transpose((0, 2, 1)), site.input(i)) for i in (1, 2))
    return unroll(site, "LSTM", weights, recurrent, tuple(map(site.input, range(8, 12))))


@microsoft("GatherBlockQuantized")
def _blocked_gather(site: NodeSite) -> str:
    table = site.constant(0)
    if table is None or (
        site.node.input[0] not in site.scope.nibbles and site.attribute("bits", 4) != 8
    ):
        raise NotSupported("on a table that is packed in bytes, or not constant")
    zeros = site.input(3) or np.array(
        0 if site.node.input[0] in site.scope.nibbles else 128, table.dtype
    )
    layer = layers.Dequantize(site.attribute("quantize_axis", 1), site.attribute("block_size", 128))
    rows = site.add(layer, site.input(0), site.input(2), zeros)
    return site.add(layers.Gather(site.attribute("gather_axis", 0)), rows, site.input(1))


@microsoft("MatMulNBits")
def _blocked_matmul(site: NodeSite) -> str:
    """Weights of a few bits in blocks, which are dequantised once."""
    bits, width = site.attribute("bits", 4), site.attribute("N", 0)
    packed, zeros = site.constant(1), site.constant(3)
    if (
        bits not in (2, 4, 8)
        or packed is None
        or site.input(4)
        or (site.input(3) and zeros is None)
    ):
        raise NotSupported("with these bits, a group index, or weights that are not constant")

    def unpacked(values: np.ndarray) -> np.ndarray:
        fields = values.reshape(width, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.reshape(fields & (2**bits - 1), (width, -1))

    depth, block = site.attribute("K", 0), site.attribute("block_size", 0)
    if zeros is None:
        zeros = np.array(2 ** (bits - 1), np.uint8)
    else:
        zeros = unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(width, -1)
        zeros = zeros[:, : -(-depth // block)]
    scales = site.reshape(site.input(2), width, -1)
    weights = site.add(layers.Dequantize(1, block), unpacked(packed)[:, :depth], scales, zeros)
    return site.add(
        layers.FullyConnected(True, keep_axes=True), site.input(0), weights, site.input(5)
    )


@microsoft("Gelu", "BiasGelu", "FastGelu")
def _gelu(site: NodeSite) -> str:
    x = site.binary("Add", *site.inputs) if site.input(1) else site.input(0)
    return site.unary("TanhGelu", x) if site.kind == "FastGelu" else site.activation("Gelu", x)


@microsoft("QuickGelu")
def _quick_gelu(site: NodeSite) -> str:
    scaled = site.activation("Linear", site.input(0), site.attribute("alpha", 1.702))
    return site.binary("Mul", site.input(0), site.activation("Sigmoid", scaled))


@microsoft("FusedConv")
def _fused_convolution(site: NodeSite) -> str:
    y = site.add(convolution_of(site), *site.inputs[:3])
    y = site.binary("Add", y, site.input(3)) if site.input(3) else y
    name, parameters = site.attribute("activation", ""), site.attribute("activation_params", ())
    if name == "Clip":
        return site.activation("BoundedReLu", y, float(parameters[1]), float(parameters[0]))
    alpha, beta = [*map(float, parameters), None, None][:2]
    return site.add(activation_named(name, alpha, beta), y)


@microsoft("FusedGemm")
def _fused_gemm(site: NodeSite) -> str:
    parameters = site.attribute("activation_alpha"), site.attribute("activation_beta")
    y = general_product(site, site.input(0), site.input(1), site.input(2))
    return site.add(activation_named(site.attribute("activation", ""), *parameters), y)


@microsoft("FusedMatMul")
def _fused_matmul(site: NodeSite) -> str:
    if site.attribute("transBatchA", 0) or site.attribute("transBatchB", 0):
        raise NotSupported("with transposed batches")
    layer = layers.MatMul(bool(site.attribute("transA", 0)), bool(site.attribute("transB", 0)))
    return site.activation("Linear", site.add(layer, *site.inputs), site.attribute("alpha", 1.0))
