"""Operators that make, shape, pick and place elements."""

import zlib
from typing import Any

import numpy as np

from edgepool.ops import layers
from edgepool.ops.graph.builder import Source
from edgepool.scheduler.importers.onnx.scope import NodeSite, operator
from edgepool.scheduler.importers.onnx.values import computed, dtype_of
from edgepool.scheduler.importers.site import NotSupported, Results, integers

_COMBINATIONS = {"none": "Replace", "add": "Add", "mul": "Mul", "max": "Maximum", "min": "Minimum"}


@operator("Constant")
def _constant(site: NodeSite) -> str:
    name = site.node.attribute[0].name
    if "string" in name:
        raise NotSupported("of type string")
    dtype = np.float32 if "float" in name else np.int64 if "int" in name else None
    return site.builder.constant(np.asarray(site.attribute(name), dtype))


@operator("ConstantOfShape")
def _filled(site: NodeSite) -> str:
    value = site.attribute("value", np.zeros((), np.float32))
    return site.add(layers.Expand(), value.reshape(()), site.input(0))


@operator("RandomNormal", "RandomNormalLike")
def _noise(site: NodeSite) -> str:
    """Each node has one fixed draw, so a row's result does not depend on where or when it runs."""
    if site.scope.outer is not None:  # Every iteration of a loop would get the same values.
        raise NotSupported("in a subgraph")
    like, element = site.input(0), site.attribute("dtype")
    shape = site.add(layers.ShapeOf(), like) if like else integers(*site.attribute("shape"))
    seed = zlib.crc32(str(site.attribute("seed", site.node.output[0])).encode())
    spread = site.attribute("scale", 1.0), site.attribute("mean", 0.0)
    y = site.activation("Linear", site.add(layers.Noise(seed), shape), *spread)
    if element:
        return site.cast(y, computed(dtype_of(element)))
    return site.add(layers.Cast(), y, like) if like else y


@operator("Identity")
def _identity(site: NodeSite) -> str:
    return site.input(0)


@operator("Dropout")
def _dropout(site: NodeSite) -> Results:
    x, training = site.input(0), site.constant(2)
    if site.input(2) and (training is None or training.any()):
        raise NotSupported("in training mode")
    if not site.wants(1):
        return x
    kept = np.array(True) if site.opset >= 10 else site.number(1, x)
    return x, site.add(layers.Expand(), kept, site.add(layers.ShapeOf(), x))


@operator("Shape")
def _shape(site: NodeSite) -> str:
    return site.add(layers.ShapeOf(site.attribute("start", 0), site.attribute("end")), *site.inputs)


@operator("Size")
def _size(site: NodeSite) -> str:
    return site.add(layers.Reduce("Product"), site.add(layers.ShapeOf(), *site.inputs))


@operator("Reshape")
def _reshape(site: NodeSite) -> str:
    return site.add(layers.Reshape(bool(site.attribute("allowzero"))), *site.inputs)


@operator("Flatten", "Gather", "GatherElements", "Concat")
def _along_axis(site: NodeSite) -> str:
    axis = site.attribute("axis", int(site.kind == "Flatten"))
    return site.add(getattr(layers, site.kind)(axis), *site.inputs)


@operator("Squeeze", "Unsqueeze")
def _unit_axes(site: NodeSite) -> str:
    return site.add(getattr(layers, site.kind)(), site.input(0), site.listed("axes", 1))


@operator("Expand", "Tile", "Range")
def _plain(site: NodeSite) -> str:
    return site.add(getattr(layers, site.kind)(), *site.inputs)


@operator("Transpose")
def _transpose(site: NodeSite) -> str:
    return site.add(layers.Transpose(site.attribute("perm")), *site.inputs)


@operator("Slice")
def _slice(site: NodeSite) -> str:
    bounds = (site.listed(n, i) for i, n in enumerate(("starts", "ends", "axes", "steps"), 1))
    return site.add(layers.Slice(), site.input(0), *bounds)


@operator("Split")
def _split(site: NodeSite) -> Results:
    layer = layers.Split(len(site.node.output), site.attribute("axis", 0))
    return site.add_many(layer, layer.count, site.input(0), site.listed("split", 1))


@operator("Pad")
def _pad(site: NodeSite) -> str:
    x, value = site.input(0), site.attribute("value")
    fill = site.number(value, x) if value else site.input(2)
    layer = layers.Pad(site.attribute("mode", "constant"))
    return site.add(layer, x, site.listed("pads", 1), fill, site.input(3))


@operator("DepthToSpace", "SpaceToDepth")
def _blocks(site: NodeSite) -> str:
    layer = getattr(layers, site.kind)(site.attribute("blocksize"), site.attribute("mode", "DCR"))
    return site.add(layer, *site.inputs)


@operator("ReverseSequence")
def _reverse_sequence(site: NodeSite) -> str:
    axes = site.attribute("batch_axis", 1), site.attribute("time_axis", 0)
    return site.add(layers.ReverseSequence(*axes), *site.inputs)


@operator("GatherND")
def _gather_nd(site: NodeSite) -> str:
    return site.add(layers.GatherNd(site.attribute("batch_dims", 0)), *site.inputs)


@operator("Scatter", "ScatterElements", "ScatterND")
def _scatter(site: NodeSite) -> str:
    if (reduction := site.attribute("reduction", "none")) not in _COMBINATIONS:
        raise NotSupported(f"with the reduction {reduction!r}")
    function: Any = _COMBINATIONS[reduction]
    if site.kind == "ScatterND":
        return site.add(layers.ScatterNd(function), *site.inputs)
    return site.add(layers.ScatterElements(site.attribute("axis", 0), function), *site.inputs)


@operator("OneHot")
def _one_hot(site: NodeSite) -> str:
    indices, depth, values = site.inputs
    hot = site.add(layers.OneHot(site.attribute("axis", -1)), indices, depth)
    return site.add(layers.Where(), hot, site.entry(values, 1), site.entry(values, 0))


@operator("Trilu")
def _triangle(site: NodeSite) -> str:
    diagonal: Source = site.input(1) or integers(0)
    bounds = (diagonal, None) if site.attribute("upper", 1) else (None, diagonal)
    return site.add(layers.Band(), site.input(0), *bounds)


@operator("EyeLike")
def _eye(site: NodeSite) -> str:
    x, element, diagonal = site.input(0), site.attribute("dtype"), integers(site.attribute("k", 0))
    one: Source = np.ones((), computed(dtype_of(element))) if element else site.number(1, x)
    ones = site.add(layers.Expand(), one, site.add(layers.ShapeOf(), x))
    return site.add(layers.Band(), ones, diagonal, diagonal)


@operator("NonZero")
def _nonzero(site: NodeSite) -> str:
    return site.add(layers.Transpose(), site.indices_of_nonzero(site.input(0)))


@operator("Compress")
def _compress(site: NodeSite) -> str:
    x, axis = site.input(0), site.attribute("axis")
    places = site.add(layers.Squeeze(), site.places_of_nonzero(site.input(1)), integers(1))
    return site.add(layers.Gather(axis or 0), site.reshape(x, -1) if axis is None else x, places)
