"""Quantised operators, as conversions around a layer on real numbers. A pass fuses them."""

import functools

import numpy as np
import onnx

from edgepool.ops import layers
from edgepool.ops.graph.builder import Source
from edgepool.scheduler.importers.onnx.operators.networks import convolution_of
from edgepool.scheduler.importers.onnx.scope import NodeSite, operator
from edgepool.scheduler.importers.onnx.values import dtype_of
from edgepool.scheduler.importers.site import NotSupported, Results


def real(site: NodeSite, first: int, axis: int = 1) -> str:
    """The real values of an input that its scale and zero point follow."""
    x, scale, zero = (site.input(first + i) for i in range(3))
    return site.add(layers.Dequantize(axis), x, scale, zero)


def stored(site: NodeSite, y: str, first: int, like: int = 0) -> str:
    """Quantises by a scale and zero point among the inputs, or without that as the input `like`."""
    zero = site.input(first + 1) or site.number(0, site.input(like))
    return site.add(layers.Quantize(), y, site.input(first), zero)


def real_bias(site: NodeSite, index: int, *scales: Source) -> str:
    """An int32 bias counts in the product of the factors' scales."""
    if not site.input(index):
        return ""
    scale = functools.reduce(functools.partial(site.binary, "Mul"), scales)
    return site.add(layers.Dequantize(-1), site.input(index), scale)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(site: NodeSite) -> str:
    if site.attribute("precision") not in (None, 0, onnx.TensorProto.FLOAT):
        raise NotSupported("in another precision than float32")
    dtype = dtype_of(site.attribute("output_dtype") or onnx.TensorProto.UINT8)
    layer = layers.Quantize(site.attribute("axis", 1), site.attribute("block_size", 0))
    return site.add(layer, site.input(0), site.input(1), site.input(2) or np.zeros((), dtype))


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(site: NodeSite) -> str:
    dtype_of(site.attribute("output_dtype") or onnx.TensorProto.FLOAT)
    layer = layers.Dequantize(site.attribute("axis", 1), site.attribute("block_size", 0))
    return site.add(layer, *site.inputs)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(site: NodeSite) -> Results:
    return site.add_many(layers.DynamicQuantize(), 3, *site.inputs)


@operator("ConvInteger", "MatMulInteger")
def _integer_product(site: NodeSite) -> str:
    product = convolution_of(site) if site.kind == "ConvInteger" else layers.MatMul()
    return site.add(layers.IntegerProduct(product), *site.inputs)


@operator("QLinearConv")
def _convolution(site: NodeSite) -> str:
    bias = real_bias(site, 8, site.input(1), site.input(4))
    return stored(site, site.add(convolution_of(site), real(site, 0), real(site, 3, 0), bias), 6)


@operator("QLinearMatMul")
def _matmul(site: NodeSite) -> str:
    return stored(site, site.add(layers.MatMul(), real(site, 0, -2), real(site, 3, -1)), 6)
