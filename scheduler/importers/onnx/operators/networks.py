"""Convolutions, pooling, products and normalisation."""

from typing import Any

import numpy as np

from edgepool.ops import layers
from edgepool.ops.layers.base import Layout
from edgepool.ops.layers.windows import Padding
from edgepool.scheduler.importers.context import Results, UnsupportedForm
from edgepool.scheduler.importers.onnx.scope import OnnxContext, operator


def padding_of(ctx: OnnxContext) -> Padding:
    mode = ctx.attribute("auto_pad", "NOTSET")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        return "SameUpper" if mode == "SAME_UPPER" else "SameLower"
    pads = ctx.attribute("pads", ()) if mode != "VALID" else ()
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def layout_of(ctx: OnnxContext) -> Layout:
    return "NHWC" if ctx.attribute("channels_last", 0) or "Nhwc" in ctx.kind else "NCHW"


def _window(ctx: OnnxContext) -> tuple[tuple[int, ...], tuple[int, ...], Padding]:
    return ctx.attribute("strides", ()), ctx.attribute("dilations", ()), padding_of(ctx)


def convolution_of(ctx: OnnxContext) -> layers.Convolution:
    return layers.Convolution(*_window(ctx), ctx.attribute("group", 1), layout_of(ctx))


def pooling_of(ctx: OnnxContext, pool: Any) -> layers.Pooling2d:
    counted: Any = "IgnoreValue" if ctx.attribute("count_include_pad", 0) else "Exclude"
    is_same = ctx.attribute("auto_pad", "").startswith("SAME")
    return layers.Pooling2d(
        pool,
        ctx.attribute("kernel_shape", ()),
        *_window(ctx),
        "Ceiling" if ctx.attribute("ceil_mode", 0) and not is_same else "Floor",
        "Total" if ctx.kind == "LpPool" else counted,
        layout_of(ctx),
    )


@operator("Conv")
def _convolution(ctx: OnnxContext) -> str:
    return ctx.add(convolution_of(ctx), *ctx.inputs)


@operator("ConvTranspose")
def _transposed(ctx: OnnxContext) -> str:
    sides = ctx.attribute("output_shape", ())
    count = len(ctx.attribute("kernel_shape") or ctx.attribute("strides") or sides)
    layer = layers.TransposeConvolution(
        *_window(ctx),
        ctx.attribute("group", 1),
        extra=ctx.attribute("output_padding", ()),
        sides=sides[-count:],
    )
    return ctx.add(layer, *ctx.inputs)


@operator("AveragePool")
def _average_pooling(ctx: OnnxContext) -> str:
    pooling = pooling_of(ctx, "Average")
    counts_overhang = (pooling.rounding, pooling.padding_method) == ("Ceiling", "IgnoreValue")
    if counts_overhang and max(pooling.dilations, default=1) > 1:
        # ONNX's own test and ONNX Runtime divide by different counts here.
        raise UnsupportedForm("with dilations, ceil_mode and count_include_pad together")
    return ctx.add(pooling, *ctx.inputs)


@operator("MaxPool", "com.microsoft.NhwcMaxPool")
def _max_pooling(ctx: OnnxContext) -> Results:
    pooling = pooling_of(ctx, "Max")
    if not ctx.wants(1):
        return ctx.add(pooling, *ctx.inputs)
    indices = layers.PoolingIndices(pooling, bool(ctx.attribute("storage_order")))
    return ctx.add(pooling, *ctx.inputs), ctx.add(indices, *ctx.inputs)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pooling(ctx: OnnxContext) -> str:
    return ctx.add(layers.GlobalPooling("Max" if "Max" in ctx.kind else "Mean"), *ctx.inputs)


@operator("LpPool", "GlobalLpPool")
def _norm_pooling(ctx: OnnxContext) -> str:
    """Unlike the L2 pooling of Arm NN, this does not divide by the window's size."""
    x, p = ctx.input(0), ctx.attribute("p", 2)
    if ctx.kind == "LpPool":
        layer: layers.Layer = pooling_of(ctx, "L2" if p == 2 else "Average")
    else:
        layer = layers.GlobalPooling("L2" if p == 2 else "Sum")
    if p == 2:
        return ctx.add(layer, x)
    total = ctx.add(layer, ctx.binary("Power", ctx.activation("Abs", x), np.array(p)))
    return ctx.binary("Power", total, np.array(1 / p))


@operator("MatMul")
def _matmul(ctx: OnnxContext) -> str:
    return ctx.add(layers.MatMul(), *ctx.inputs)


def general_product(ctx: OnnxContext, a: str, b: str, bias: str) -> str:
    """`alpha * a @ b + beta * bias`, as Gemm's attributes say."""
    alpha, beta = ctx.attribute("alpha", 1.0), ctx.attribute("beta", 1.0)
    transposed = bool(ctx.attribute("transA", 0)), bool(ctx.attribute("transB", 0))
    if bias and beta != 1:
        bias = ctx.activation("Linear", bias, beta) if beta else ""
    if alpha == 1 and not transposed[0]:
        return ctx.add(layers.FullyConnected(transposed[1], keep_axes=True), a, b, bias)
    y = ctx.add(layers.MatMul(*transposed), a, b)
    y = y if alpha == 1 else ctx.activation("Linear", y, alpha)
    return ctx.biased(y, bias)


@operator("Gemm")
def _gemm(ctx: OnnxContext) -> str:
    return general_product(ctx, ctx.input(0), ctx.input(1), ctx.input(2))


@operator("Softmax", "LogSoftmax")
def _softmax(ctx: OnnxContext) -> str:
    early = ctx.opset < 13
    layer = layers.Softmax(ctx.attribute("axis", 1 if early else -1), "Log" in ctx.kind, early)
    return ctx.add(layer, *ctx.inputs)


@operator("Hardmax")
def _hardmax(ctx: OnnxContext) -> str:
    x, early = ctx.input(0), ctx.opset < 13
    axis = ctx.attribute("axis", 1 if early else -1)
    rows, axis = (ctx.add(layers.Flatten(axis), x), 1) if early else (x, axis)
    depth = ctx.entry(ctx.add(layers.ShapeOf(), rows), axis)
    hot = ctx.add(layers.OneHot(axis, False), ctx.add(layers.ArgMinMax("Max", axis), rows), depth)
    return ctx.add(layers.Reshape(), ctx.add(layers.Cast(), hot, x), ctx.add(layers.ShapeOf(), x))


@operator("BatchNormalization")
def _batch_normalization(ctx: OnnxContext) -> str:
    """Without `spatial`, each place has its own weights, but MXNet writes one for each channel."""
    if ctx.attribute("training_mode"):
        raise UnsupportedForm("in training mode")
    scale, shift, mean, variance = (ctx.cast(x, "float64") for x in ctx.inputs[1:])
    spread = ctx.activation("Linear", variance, 1.0, ctx.attribute("epsilon", 1e-5))
    scale = ctx.binary("Div", scale, ctx.activation("Sqrt", spread))
    shift = ctx.binary("Sub", shift, ctx.binary("Mul", mean, scale))
    x, weights = ctx.input(0), ctx.constant(1)
    if ctx.attribute("spatial", 1) or (weights is not None and weights.ndim == 1):
        return ctx.add(layers.ChannelAffine(), x, scale, shift)
    scale, shift = (ctx.add(layers.Cast(), factor, x) for factor in (scale, shift))
    return ctx.binary("Add", ctx.binary("Mul", x, scale), shift)


@operator("InstanceNormalization")
def _instance_normalization(ctx: OnnxContext) -> str:
    y = ctx.add(layers.LayerNormalization(2, ctx.attribute("epsilon", 1e-5)), ctx.input(0))
    return ctx.add(layers.ChannelAffine(), y, *ctx.inputs[1:])


@operator("LayerNormalization")
def layer_normalization(ctx: OnnxContext) -> Results:
    if ctx.wants(1) or ctx.wants(2):
        return ctx.expand()
    layer = layers.LayerNormalization(ctx.attribute("axis", -1), ctx.attribute("epsilon", 1e-5))
    return ctx.add(layer, *ctx.inputs)


@operator("LpNormalization")
def _unit_norm(ctx: OnnxContext) -> str:
    x, axis, p = ctx.input(0), ctx.attribute("axis", -1), ctx.attribute("p", 2)
    if p == 2:
        return ctx.add(layers.L2Normalization(0.0, axis=axis), x)
    if p != 1:
        raise UnsupportedForm(f"with p = {p}")
    return ctx.normalised(x, ctx.add(layers.Reduce("L1", (axis,), True), x))


@operator("LRN")
def _local_response(ctx: OnnxContext) -> str:
    size = ctx.attribute("size")
    alpha, beta = ctx.attribute("alpha", 1e-4) / max(size, 1), ctx.attribute("beta", 0.75)
    layer = layers.Normalization(size, alpha, beta, ctx.attribute("bias", 1.0), exact_size=True)
    return ctx.add(layer, *ctx.inputs)
