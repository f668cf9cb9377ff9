"""ONNX operators as layers."""

import functools
from typing import Any

import numpy as np
from onnx import helper

from edgepool.ops import layers
from edgepool.ops.building import Source
from edgepool.ops.layers.windows import Padding
from edgepool.scheduler.importers.onnx.site import NotSupported, Site, operator

_BINARY = {"Pow": "Power", "Max": "Maximum", "Min": "Minimum", "Sum": "Add"}


def _integers(site: Site, name: str, index: int) -> Source:
    """What was an attribute in early opsets, and is an input in later ones."""
    values = site.attribute(name)
    return site.input(index) if values is None else np.array(values, np.int64)


def _padding(site: Site) -> Padding:
    mode = site.attribute("auto_pad", "NOTSET")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        return "SameUpper" if mode == "SAME_UPPER" else "SameLower"
    pads = site.attribute("pads", ()) if mode != "VALID" else ()
    return tuple(zip(pads, pads[len(pads) // 2 :], strict=False))


@operator("Constant")
def _constant(site: Site) -> str:
    value = site.attribute(site.node.attribute[0].name)
    dtype = np.float32 if "float" in site.node.attribute[0].name else None
    return site.builder.constant(np.asarray(value, dtype))


@operator("Identity", "Dropout")
def _identity(site: Site) -> str:
    return site.input(0)


@operator("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Equal", "Less", "Greater")
def _binary(site: Site) -> str:
    layer = layers.ElementwiseBinary(_BINARY.get(site.node.op_type, site.node.op_type))
    return str(functools.reduce(lambda x, y: site.add(layer, x, y), site.inputs))


@operator("Erf", "Exp", "Log", "Neg", "Floor", "Ceil", "Not")
def _unary(site: Site) -> str:
    return site.add(layers.ElementwiseUnary(site.node.op_type), *site.inputs)


@operator("Relu", "Sigmoid", "Sqrt", "Abs", "HardSwish", "Tanh", "Softplus", "LeakyRelu", "Elu")
def _activation(site: Site) -> str:
    activation = {
        "Relu": layers.Activation("ReLu"),
        "Softplus": layers.Activation("SoftReLu"),
        "Tanh": layers.Activation("TanH", 1, 1),
        "LeakyRelu": layers.Activation("LeakyReLu", site.attribute("alpha", 0.01)),
        "Elu": layers.Activation("Elu", site.attribute("alpha", 1.0)),
    }.get(site.node.op_type)
    return site.add(activation or layers.Activation(site.node.op_type), *site.inputs)


@operator("Clip")
def _clip(site: Site) -> str:
    if site.opset >= 11:
        return site.add(layers.Clip(), *site.inputs)
    bounds = site.attribute("max", np.inf), site.attribute("min", -np.inf)
    return site.add(layers.Activation("BoundedReLu", *bounds), site.input(0))


@operator("Cast")
def _cast(site: Site) -> str:
    dtype = helper.tensor_dtype_to_np_dtype(site.attribute("to"))
    return site.add(layers.Cast(dtype.name), *site.inputs)


@operator("Conv")
def _convolution(site: Site) -> str:
    strides, dilations = site.attribute("strides", ()), site.attribute("dilations", ())
    layer = layers.Convolution(strides, dilations, _padding(site), site.attribute("group", 1))
    return site.add(layer, *site.inputs)


@operator("MaxPool", "AveragePool")
def _pooling(site: Site) -> str:
    if any(site.node.output[1:]):
        raise NotSupported("with indices")
    layer = layers.Pooling2d(
        "Max" if site.node.op_type == "MaxPool" else "Average",
        site.attribute("kernel_shape"),
        site.attribute("strides", ()),
        site.attribute("dilations", ()),
        _padding(site),
        "Ceiling" if site.attribute("ceil_mode") else "Floor",
        "IgnoreValue" if site.attribute("count_include_pad") else "Exclude",
    )
    return site.add(layer, *site.inputs)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pooling(site: Site) -> str:
    return site.add(
        layers.GlobalPooling("Max" if "Max" in site.node.op_type else "Mean"), *site.inputs
    )


@operator("MatMul")
def _matmul(site: Site) -> str:
    return site.add(layers.MatMul(), *site.inputs)


@operator("Gemm")
def _gemm(site: Site) -> str:
    x, bias = site.input(0), site.input(2)
    x = site.add(layers.Transpose(), x) if site.attribute("transA") else x
    if (alpha := site.attribute("alpha", 1)) != 1:
        x = site.add(layers.Activation("Linear", alpha), x)
    if bias and (beta := site.attribute("beta", 1)) != 1:
        bias = site.add(layers.Activation("Linear", beta), bias)
    return site.add(layers.FullyConnected(bool(site.attribute("transB"))), x, site.input(1), bias)


@operator("Softmax", "LogSoftmax")
def _softmax(site: Site) -> str:
    early = site.opset < 13
    layer = layers.Softmax(
        site.attribute("axis", 1 if early else -1), "Log" in site.node.op_type, early
    )
    return site.add(layer, *site.inputs)


@operator("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
def _reduce(site: Site) -> str:
    function: Any = site.node.op_type.removeprefix("Reduce")
    keepdims, noop = site.attribute("keepdims", 1), site.attribute("noop_with_empty_axes")
    layer = layers.Reduce(function, site.attribute("axes", ()), bool(keepdims), not noop)
    return site.add(layer, *site.inputs)


@operator("ArgMax", "ArgMin")
def _arg_reduce(site: Site) -> str:
    layer = layers.ArgMinMax(
        "Max" if site.node.op_type == "ArgMax" else "Min",
        site.attribute("axis", 0),
        "int64",
        bool(site.attribute("keepdims", 1)),
        bool(site.attribute("select_last_index")),
    )
    return site.add(layer, *site.inputs)


@operator("Shape")
def _shape(site: Site) -> str:
    return site.add(layers.ShapeOf(site.attribute("start", 0), site.attribute("end")), *site.inputs)


@operator("Reshape")
def _reshape(site: Site) -> str:
    return site.add(layers.Reshape(bool(site.attribute("allowzero"))), *site.inputs)


@operator("Flatten", "Gather", "Concat")
def _along_axis(site: Site) -> str:
    kind = getattr(layers, site.node.op_type)
    return site.add(kind(site.attribute("axis", int(kind is layers.Flatten))), *site.inputs)


@operator("Squeeze", "Unsqueeze")
def _unit_axes(site: Site) -> str:
    return site.add(getattr(layers, site.node.op_type)(), site.input(0), _integers(site, "axes", 1))


@operator("Expand", "Tile", "Where")
def _plain(site: Site) -> str:
    return site.add(getattr(layers, site.node.op_type)(), *site.inputs)


@operator("Transpose")
def _transpose(site: Site) -> str:
    return site.add(layers.Transpose(site.attribute("perm")), *site.inputs)


@operator("Slice")
def _slice(site: Site) -> str:
    bounds = (_integers(site, n, i) for i, n in enumerate(("starts", "ends", "axes", "steps"), 1))
    return site.add(layers.Slice(), site.input(0), *bounds)
