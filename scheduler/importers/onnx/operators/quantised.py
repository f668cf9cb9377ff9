"""Quantised operators, as conversions around a layer on real numbers. A pass fuses them."""

import functools

import numpy as np
import onnx

from edgepool.ops import layers
from edgepool.ops.graph.builder import Source
from edgepool.scheduler.importers.context import Results, UnsupportedForm
from edgepool.scheduler.importers.onnx.operators.networks import convolution_of
from edgepool.scheduler.importers.onnx.scope import OnnxContext, operator
from edgepool.scheduler.importers.onnx.values import dtype_of


def real(ctx: OnnxContext, first: int, axis: int = 1) -> str:
    """Dequantises the input `first`, whose scale and zero point are the next two inputs."""
    x, scale, zero = (ctx.input(first + i) for i in range(3))
    return ctx.add(layers.Dequantize(axis), x, scale, zero)


def stored(ctx: OnnxContext, y: str, first: int, like: int = 0) -> str:
    """Quantises by the scale at the input `first` and the zero point after it.

    Without a zero point, the result has the type of the input `like`.
    """
    zero = ctx.input(first + 1) or ctx.number(0, ctx.input(like))
    return ctx.add(layers.Quantize(), y, ctx.input(first), zero)


def real_bias(ctx: OnnxContext, index: int, *scales: Source) -> str:
    """Dequantises an int32 bias, whose scale is the product of the factors' scales."""
    if not ctx.input(index):
        return ""
    scale = functools.reduce(functools.partial(ctx.binary, "Mul"), scales)
    return ctx.add(layers.Dequantize(-1), ctx.input(index), scale)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(ctx: OnnxContext) -> str:
    if ctx.attribute("precision") not in (None, 0, onnx.TensorProto.FLOAT):
        raise UnsupportedForm("in another precision than float32")
    dtype = dtype_of(ctx.attribute("output_dtype") or onnx.TensorProto.UINT8)
    layer = layers.Quantize(ctx.attribute("axis", 1), ctx.attribute("block_size", 0))
    return ctx.add(layer, ctx.input(0), ctx.input(1), ctx.input(2) or np.zeros((), dtype))


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(ctx: OnnxContext) -> str:
    dtype_of(ctx.attribute("output_dtype") or onnx.TensorProto.FLOAT)
    layer = layers.Dequantize(ctx.attribute("axis", 1), ctx.attribute("block_size", 0))
    return ctx.add(layer, *ctx.inputs)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(ctx: OnnxContext) -> Results:
    return ctx.add_many(layers.DynamicQuantize(), 3, *ctx.inputs)


@operator("ConvInteger", "MatMulInteger")
def _integer_product(ctx: OnnxContext) -> str:
    product = convolution_of(ctx) if ctx.kind == "ConvInteger" else layers.MatMul()
    return ctx.add(layers.IntegerProduct(product), *ctx.inputs)


@operator("QLinearConv", "com.microsoft.QLinearConv")
def _convolution(ctx: OnnxContext) -> str:
    bias = real_bias(ctx, 8, ctx.input(1), ctx.input(4))
    weights = ctx.input(3)
    if (layer := convolution_of(ctx)).layout == "NHWC":
        weights = ctx.add(layers.MoveAxis(1, -1), weights)
    weights = ctx.add(layers.Dequantize(0), weights, ctx.input(4), ctx.input(5))
    return stored(ctx, ctx.add(layer, real(ctx, 0), weights, bias), 6)


@operator("QLinearMatMul")
def _matmul(ctx: OnnxContext) -> str:
    return stored(ctx, ctx.add(layers.MatMul(), real(ctx, 0, -2), real(ctx, 3, -1)), 6)
