"""Convolutions, pooling, products and normalisation."""

from typing import Any

import numpy as np

from edgepool.ops import layers
from edgepool.ops.layers.windows import Padding
from edgepool.scheduler.importers.onnx.scope import NodeSite, operator
from edgepool.scheduler.importers.site import NotSupported, Results


def padding_of(site: NodeSite) -> Padding:
    mode = site.attribute("auto_pad", "NOTSET")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        return "SameUpper" if mode == "SAME_UPPER" else "SameLower"
    pads = site.attribute("pads", ()) if mode != "VALID" else ()
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _window(site: NodeSite) -> tuple[tuple[int, ...], tuple[int, ...], Padding]:
    return site.attribute("strides", ()), site.attribute("dilations", ()), padding_of(site)


def convolution_of(site: NodeSite) -> layers.Convolution:
    return layers.Convolution(*_window(site), site.attribute("group", 1))


def pooling_of(site: NodeSite, pool: Any) -> layers.Pooling2d:
    counted: Any = "IgnoreValue" if site.attribute("count_include_pad", 0) else "Exclude"
    is_same = site.attribute("auto_pad", "").startswith("SAME")
    return layers.Pooling2d(
        pool,
        site.attribute("kernel_shape", ()),
        *_window(site),
        "Ceiling" if site.attribute("ceil_mode", 0) and not is_same else "Floor",
        "Total" if site.kind == "LpPool" else counted,
        "NHWC" if site.attribute("channels_last", 0) else "NCHW",
    )


@operator("Conv")
def _convolution(site: NodeSite) -> str:
    return site.add(convolution_of(site), *site.inputs)


@operator("ConvTranspose")
def _transposed(site: NodeSite) -> str:
    sides = site.attribute("output_shape", ())
    count = len(site.attribute("kernel_shape") or site.attribute("strides") or sides)
    layer = layers.TransposeConvolution(
        *_window(site),
        site.attribute("group", 1),
        extra=site.attribute("output_padding", ()),
        sides=sides[-count:],
    )
    return site.add(layer, *site.inputs)


@operator("AveragePool")
def _average_pooling(site: NodeSite) -> str:
    pooling = pooling_of(site, "Average")
    counts_overhang = (pooling.rounding, pooling.padding_method) == ("Ceiling", "IgnoreValue")
    if counts_overhang and max(pooling.dilations, default=1) > 1:
        # ONNX's own test and ONNX Runtime divide by different counts here.
        raise NotSupported("with dilations, ceil_mode and count_include_pad together")
    return site.add(pooling, *site.inputs)


@operator("MaxPool")
def _max_pooling(site: NodeSite) -> Results:
    pooling = pooling_of(site, "Max")
    if not site.wants(1):
        return site.add(pooling, *site.inputs)
    indices = layers.PoolingIndices(pooling, bool(site.attribute("storage_order")))
    return site.add(pooling, *site.inputs), site.add(indices, *site.inputs)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pooling(site: NodeSite) -> str:
    return site.add(layers.GlobalPooling("Max" if "Max" in site.kind else "Mean"), *site.inputs)


@operator("LpPool", "GlobalLpPool")
def _norm_pooling(site: NodeSite) -> str:
    """Unlike the L2 pooling of Arm NN, this does not divide by the window's size."""
    x, p = site.input(0), site.attribute("p", 2)
    if site.kind == "LpPool":
        layer: layers.Layer = pooling_of(site, "L2" if p == 2 else "Average")
    else:
        layer = layers.GlobalPooling("L2" if p == 2 else "Sum")
    if p == 2:
        return site.add(layer, x)
    total = site.add(layer, site.binary("Power", site.activation("Abs", x), np.array(p)))
    return site.binary("Power", total, np.array(1 / p))


@operator("MatMul")
def _matmul(site: NodeSite) -> str:
    return site.add(layers.MatMul(), *site.inputs)


def general_product(site: NodeSite, a: str, b: str, bias: str) -> str:
    """`alpha * a @ b + beta * bias`, as Gemm's attributes say."""
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    transposed = bool(site.attribute("transA", 0)), bool(site.attribute("transB", 0))
    if bias and beta != 1:
        bias = site.activation("Linear", bias, beta) if beta else ""
    if alpha == 1 and not transposed[0]:
        return site.add(layers.FullyConnected(transposed[1], keep_axes=True), a, b, bias)
    y = site.add(layers.MatMul(*transposed), a, b)
    y = y if alpha == 1 else site.activation("Linear", y, alpha)
    return site.binary("Add", y, bias) if bias else y


@operator("Gemm")
def _gemm(site: NodeSite) -> str:
    return general_product(site, site.input(0), site.input(1), site.input(2))


@operator("Softmax", "LogSoftmax")
def _softmax(site: NodeSite) -> str:
    early = site.opset < 13
    layer = layers.Softmax(site.attribute("axis", 1 if early else -1), "Log" in site.kind, early)
    return site.add(layer, *site.inputs)


@operator("Hardmax")
def _hardmax(site: NodeSite) -> str:
    x, early = site.input(0), site.opset < 13
    axis = site.attribute("axis", 1 if early else -1)
    rows, axis = (site.add(layers.Flatten(axis), x), 1) if early else (x, axis)
    depth = site.entry(site.add(layers.ShapeOf(), rows), axis)
    hot = site.add(layers.OneHot(axis, False), site.add(layers.ArgMinMax("Max", axis), rows), depth)
    return site.add(
        layers.Reshape(), site.add(layers.Cast(), hot, x), site.add(layers.ShapeOf(), x)
    )


@operator("BatchNormalization")
def _batch_normalization(site: NodeSite) -> str:
    if site.attribute("training_mode") or not site.attribute("spatial", 1):
        raise NotSupported("in training mode" if site.opset > 8 else "that is not spatial")
    scale, shift, mean, variance = (site.cast(x, "float64") for x in site.inputs[1:])
    spread = site.activation("Linear", variance, 1.0, site.attribute("epsilon", 1e-5))
    scale = site.binary("Div", scale, site.activation("Sqrt", spread))
    shift = site.binary("Sub", shift, site.binary("Mul", mean, scale))
    return site.add(layers.ChannelAffine(), site.input(0), scale, shift)


@operator("InstanceNormalization")
def _instance_normalization(site: NodeSite) -> str:
    y = site.add(layers.LayerNormalization(2, site.attribute("epsilon", 1e-5)), site.input(0))
    return site.add(layers.ChannelAffine(), y, *site.inputs[1:])


@operator("LayerNormalization")
def _layer_normalization(site: NodeSite) -> Results:
    if site.wants(1) or site.wants(2):
        return site.expand()
    layer = layers.LayerNormalization(site.attribute("axis", -1), site.attribute("epsilon", 1e-5))
    return site.add(layer, *site.inputs)


@operator("LpNormalization")
def _unit_norm(site: NodeSite) -> str:
    x, axis, p = site.input(0), site.attribute("axis", -1), site.attribute("p", 2)
    if p == 2:
        return site.add(layers.L2Normalization(0.0, axis=axis), x)
    if p != 1:
        raise NotSupported(f"with p = {p}")
    norm = site.add(layers.Reduce("L1", (axis,), True), x)
    is_zero = site.binary("Equal", norm, site.number(0, x))
    return site.binary("Div", x, site.add(layers.Where(), is_zero, site.number(1, x), norm))


@operator("LRN")
def _local_response(site: NodeSite) -> str:
    size = site.attribute("size")
    alpha, beta = site.attribute("alpha", 1e-4) / max(size, 1), site.attribute("beta", 0.75)
    layer = layers.Normalization(size, alpha, beta, site.attribute("bias", 1.0), exact_size=True)
    return site.add(layer, *site.inputs)
