"""Convolutions, pooling, products, normalisation and resizing."""

import struct
from typing import Any

import tflite

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Shape
from edgepool.ops.layers.windows import Padding
from edgepool.scheduler.importers.site import NotSupported
from edgepool.scheduler.importers.tflite.subgraph import (
    OperatorSite,
    operator,
)
from edgepool.scheduler.importers.tflite.tensors import vector

_POOLS: dict[str, Any] = {"MAX_POOL_2D": "Max", "AVERAGE_POOL_2D": "Average", "L2_POOL_2D": "L2"}


def _padding(options: Any) -> Padding:
    return "SameUpper" if options.Padding() == tflite.Padding.SAME else ()


def _each(options: Any, field: str, axes: str = "HW") -> tuple[int, ...]:
    return tuple(getattr(options, field.format(axis))() for axis in axes)


def _convolved(
    site: OperatorSite, options: Any, axes: str, groups: int, order: tuple[int, ...] | None
) -> str:
    window = _each(options, "Stride{}", axes), _each(options, "Dilation{}Factor", axes)
    layer = layers.Convolution(*window, _padding(options), groups, "NHWC")
    inputs = site.real(0), site.real(1, order), site.bias(2, 0, 1)
    return site.stored(site.add(layer, *inputs), options)


@operator("CONV_2D")
def _convolution(site: OperatorSite) -> str:
    channels, each = site.tensor(0).shape[3:], site.tensor(1).shape[3:]
    groups = max(channels[0] // each[0], 1) if channels and each else 1
    return _convolved(site, site.options("Conv2D"), "HW", groups, None)


@operator("DEPTHWISE_CONV_2D")
def _depthwise(site: OperatorSite) -> str:
    return _convolved(
        site, site.options("DepthwiseConv2D"), "HW", site.tensor(0).shape[3], (3, 1, 2, 0)
    )


@operator("CONV_3D")
def _convolution_3d(site: OperatorSite) -> str:
    return _convolved(site, site.options("Conv3D"), "DHW", 1, (4, 0, 1, 2, 3))


@operator("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transposed(site: OperatorSite) -> str:
    """The output's shape decides how much is cropped, whatever the padding is called."""
    if site.kind == "TRANSPOSE_CONV":
        options, weights = site.options("TransposeConv"), site.real(1)
        window: tuple[Shape, Shape] = _each(options, "Stride{}"), ()
    else:
        options, weights = site.options("Conv3D"), site.real(1, (3, 0, 1, 2, 4))
        window = _each(options, "Stride{}", "DHW"), _each(options, "Dilation{}Factor", "DHW")
    layer = layers.TransposeConvolution(*window, "SameUpper", layout="NHWC")
    return site.stored(
        site.add(layer, site.real(2), weights, site.bias(3, 2, 1), site.raw(0)), options
    )


@operator("Convolution2DTransposeBias")
def _transposed_with_bias(site: OperatorSite) -> str:
    """MediaPipe's options are a C struct, in which padding 1 is SAME."""
    padding, across, down = struct.unpack_from("<3i", vector(site.table, "CustomOptions").tobytes())
    layer = layers.TransposeConvolution(
        (down, across), (), "SameUpper" if padding == 1 else (), layout="NHWC"
    )
    return site.stored(site.add(layer, site.real(0), site.real(1), site.bias(2, 0, 1)))


@operator(*_POOLS)
def _pooling(site: OperatorSite) -> str:
    options = site.options("Pool2D")
    window = (options.FilterHeight(), options.FilterWidth()), _each(options, "Stride{}"), ()
    layer = layers.Pooling2d(_POOLS[site.kind], *window, _padding(options), layout="NHWC")
    return site.stored(site.add(layer, site.real(0)), options)


@operator("FULLY_CONNECTED")
def _fully_connected(site: OperatorSite) -> str:
    options, x = site.options("FullyConnected"), site.real(0)
    if options.WeightsFormat():
        raise NotSupported("with shuffled weights")
    depth, shape = site.tensor(1).shape[-1], site.tensor(0).shape
    x = x if options.KeepNumDims() or shape[-1:] == (depth,) else site.reshape(x, -1, depth)
    layer = layers.FullyConnected(True, keep_axes=options.KeepNumDims())
    return site.stored(site.add(layer, x, site.real(1), site.bias(2, 0, 1)), options)


@operator("BATCH_MATMUL")
def _matmul(site: OperatorSite) -> str:
    options = site.options("BatchMatMul")
    return site.stored(
        site.add(layers.MatMul(options.AdjX(), options.AdjY()), site.real(0), site.real(1))
    )


@operator("SOFTMAX", "LOG_SOFTMAX")
def _softmax(site: OperatorSite) -> str:
    log = site.kind == "LOG_SOFTMAX"
    layer = layers.Softmax(log=log, beta=1.0 if log else site.options("Softmax").Beta())
    return site.stored(site.add(layer, site.real(0)))


@operator("L2_NORMALIZATION")
def _unit_length(site: OperatorSite) -> str:
    y = site.add(layers.L2Normalization(layout="NHWC"), site.real(0))
    return site.stored(y, site.options("L2Norm"))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(site: OperatorSite) -> str:
    options = site.options("LocalResponseNormalization")
    parameters = 2 * options.Radius() + 1, options.Alpha(), options.Beta(), options.Bias()
    return site.stored(site.add(layers.Normalization(*parameters, layout="NHWC"), site.real(0)))


@operator("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(site: OperatorSite) -> str:
    linear = site.kind == "RESIZE_BILINEAR"
    options = site.options("ResizeBilinear" if linear else "ResizeNearestNeighbor")
    if options.AlignCorners() and options.HalfPixelCenters():
        raise NotSupported("with both aligned corners and half-pixel centres")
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
    return site.stored(site.add(layer, site.real(0), None, None, site.raw(1)))
