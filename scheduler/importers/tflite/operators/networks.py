"""Convolutions, pooling, products, normalisation and resizing."""

import struct
from typing import Any

import tflite

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Shape
from edgepool.ops.layers.windows import Padding
from edgepool.scheduler.importers.context import UnsupportedForm
from edgepool.scheduler.importers.tflite.subgraph import TfliteContext, operator
from edgepool.scheduler.importers.tflite.tensors import vector

_POOLS: dict[str, Any] = {"MAX_POOL_2D": "Max", "AVERAGE_POOL_2D": "Average", "L2_POOL_2D": "L2"}


def _padding(options: Any) -> Padding:
    return "SameUpper" if options.Padding() == tflite.Padding.SAME else ()


def _each(options: Any, field: str, axes: str = "HW") -> tuple[int, ...]:
    return tuple(getattr(options, field.format(axis))() for axis in axes)


def _convolved(
    ctx: TfliteContext, options: Any, axes: str, groups: int, order: tuple[int, ...] | None
) -> str:
    window = _each(options, "Stride{}", axes), _each(options, "Dilation{}Factor", axes)
    layer = layers.Convolution(*window, _padding(options), groups, "NHWC")
    inputs = ctx.real(0), ctx.real(1, order), ctx.bias(2, 0, 1)
    return ctx.stored(ctx.add(layer, *inputs), options)


@operator("CONV_2D")
def _convolution(ctx: TfliteContext) -> str:
    channels, each = ctx.tensor(0).shape[3:], ctx.tensor(1).shape[3:]
    groups = max(channels[0] // each[0], 1) if channels and each else 1
    return _convolved(ctx, ctx.options("Conv2D"), "HW", groups, None)


@operator("DEPTHWISE_CONV_2D")
def _depthwise(ctx: TfliteContext) -> str:
    return _convolved(
        ctx, ctx.options("DepthwiseConv2D"), "HW", ctx.tensor(0).shape[3], (3, 1, 2, 0)
    )


@operator("CONV_3D")
def _convolution_3d(ctx: TfliteContext) -> str:
    return _convolved(ctx, ctx.options("Conv3D"), "DHW", 1, (4, 0, 1, 2, 3))


@operator("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transposed(ctx: TfliteContext) -> str:
    """The output's shape decides how much is cropped, whatever the padding is called."""
    if ctx.kind == "TRANSPOSE_CONV":
        options, weights = ctx.options("TransposeConv"), ctx.real(1)
        window: tuple[Shape, Shape] = _each(options, "Stride{}"), ()
    else:
        options, weights = ctx.options("Conv3D"), ctx.real(1, (3, 0, 1, 2, 4))
        window = _each(options, "Stride{}", "DHW"), _each(options, "Dilation{}Factor", "DHW")
    layer = layers.TransposeConvolution(*window, "SameUpper", layout="NHWC")
    return ctx.stored(ctx.add(layer, ctx.real(2), weights, ctx.bias(3, 2, 1), ctx.raw(0)), options)


@operator("Convolution2DTransposeBias")
def _transposed_with_bias(ctx: TfliteContext) -> str:
    """MediaPipe's options are a C struct, in which padding 1 is SAME."""
    padding, across, down = struct.unpack_from("<3i", vector(ctx.table, "CustomOptions").tobytes())
    layer = layers.TransposeConvolution(
        (down, across), (), "SameUpper" if padding == 1 else (), layout="NHWC"
    )
    return ctx.stored(ctx.add(layer, ctx.real(0), ctx.real(1), ctx.bias(2, 0, 1)))


@operator(*_POOLS)
def _pooling(ctx: TfliteContext) -> str:
    options = ctx.options("Pool2D")
    window = (options.FilterHeight(), options.FilterWidth()), _each(options, "Stride{}"), ()
    layer = layers.Pooling2d(_POOLS[ctx.kind], *window, _padding(options), layout="NHWC")
    return ctx.stored(ctx.add(layer, ctx.real(0)), options)


@operator("FULLY_CONNECTED")
def _fully_connected(ctx: TfliteContext) -> str:
    options, x = ctx.options("FullyConnected"), ctx.real(0)
    if options.WeightsFormat():
        raise UnsupportedForm("with shuffled weights")
    depth, shape = ctx.tensor(1).shape[-1], ctx.tensor(0).shape
    x = x if options.KeepNumDims() or shape[-1:] == (depth,) else ctx.reshape(x, -1, depth)
    layer = layers.FullyConnected(True, keep_axes=options.KeepNumDims())
    return ctx.stored(ctx.add(layer, x, ctx.real(1), ctx.bias(2, 0, 1)), options)


@operator("BATCH_MATMUL")
def _matmul(ctx: TfliteContext) -> str:
    options = ctx.options("BatchMatMul")
    return ctx.stored(
        ctx.add(layers.MatMul(options.AdjX(), options.AdjY()), ctx.real(0), ctx.real(1))
    )


@operator("SOFTMAX", "LOG_SOFTMAX")
def _softmax(ctx: TfliteContext) -> str:
    log = ctx.kind == "LOG_SOFTMAX"
    layer = layers.Softmax(log=log, beta=1.0 if log else ctx.options("Softmax").Beta())
    return ctx.stored(ctx.add(layer, ctx.real(0)))


@operator("L2_NORMALIZATION")
def _unit_length(ctx: TfliteContext) -> str:
    y = ctx.add(layers.L2Normalization(layout="NHWC"), ctx.real(0))
    return ctx.stored(y, ctx.options("L2Norm"))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(ctx: TfliteContext) -> str:
    options = ctx.options("LocalResponseNormalization")
    parameters = 2 * options.Radius() + 1, options.Alpha(), options.Beta(), options.Bias()
    return ctx.stored(ctx.add(layers.Normalization(*parameters, layout="NHWC"), ctx.real(0)))


@operator("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(ctx: TfliteContext) -> str:
    linear = ctx.kind == "RESIZE_BILINEAR"
    options = ctx.options("ResizeBilinear" if linear else "ResizeNearestNeighbor")
    if options.AlignCorners() and options.HalfPixelCenters():
        raise UnsupportedForm("with both aligned corners and half-pixel centres")
    coordinates: Any = "align_corners" if options.AlignCorners() else "asymmetric"
    if options.HalfPixelCenters():
        coordinates = "half_pixel" if linear else "tf_half_pixel_for_nn"
    layer = layers.Resize(
        "linear" if linear else "nearest",
        coordinates,
        "round_prefer_ceil" if options.AlignCorners() else "floor",
        axes=(1, 2),
        by_reciprocal=True,
    )
    return ctx.stored(ctx.add(layer, ctx.real(0), None, None, ctx.raw(1)))
