"""Operators that make, shape, pick and place elements."""

import zlib
from typing import Any

import numpy as np

from edgepool.ops import layers
from edgepool.ops.graph.builder import Source
from edgepool.scheduler.importers.context import Results, UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.scope import OnnxContext, operator
from edgepool.scheduler.importers.onnx.values import dtype_of

_COMBINATIONS = {"none": "Replace", "add": "Add", "mul": "Mul", "max": "Maximum", "min": "Minimum"}


@operator("Constant")
def _constant(ctx: OnnxContext) -> str:
    name = ctx.node.attribute[0].name
    if "string" in name:
        raise UnsupportedForm("of type string")
    dtype = np.float32 if "float" in name else np.int64 if "int" in name else None
    return ctx.builder.constant(np.asarray(ctx.attribute(name), dtype))


@operator("ConstantOfShape")
def _filled(ctx: OnnxContext) -> str:
    value = ctx.attribute("value", np.zeros((), np.float32))
    return ctx.add(layers.Expand(), value.reshape(()), ctx.input(0))


@operator("RandomNormal", "RandomNormalLike")
def _noise(ctx: OnnxContext) -> str:
    """Each node has one fixed draw, so a row's result does not depend on where or when it runs."""
    if ctx.scope.outer is not None:  # Every iteration of a loop would get the same values.
        raise UnsupportedForm("in a subgraph")
    like, element = ctx.input(0), ctx.attribute("dtype")
    shape = ctx.add(layers.ShapeOf(), like) if like else integers(*ctx.attribute("shape"))
    seed = zlib.crc32(str(ctx.attribute("seed", ctx.node.output[0])).encode())
    spread = ctx.attribute("scale", 1.0), ctx.attribute("mean", 0.0)
    y = ctx.activation("Linear", ctx.add(layers.Noise(seed), shape), *spread)
    if element:
        return ctx.cast(y, dtype_of(element))
    return ctx.add(layers.Cast(), y, like) if like else y


@operator("Identity")
def _identity(ctx: OnnxContext) -> str:
    return ctx.input(0)


@operator("Dropout")
def _dropout(ctx: OnnxContext) -> Results:
    x, training = ctx.input(0), ctx.constant(2)
    if ctx.input(2) and (training is None or training.any()):
        raise UnsupportedForm("in training mode")
    if not ctx.wants(1):
        return x
    kept = np.array(True) if ctx.opset >= 10 else ctx.number(1, x)
    return x, ctx.add(layers.Expand(), kept, ctx.add(layers.ShapeOf(), x))


@operator("Shape")
def _shape(ctx: OnnxContext) -> str:
    return ctx.add(layers.ShapeOf(ctx.attribute("start", 0), ctx.attribute("end")), *ctx.inputs)


@operator("Size")
def _size(ctx: OnnxContext) -> str:
    return ctx.add(layers.Reduce("Product"), ctx.add(layers.ShapeOf(), *ctx.inputs))


@operator("Reshape")
def _reshape(ctx: OnnxContext) -> str:
    return ctx.add(layers.Reshape(bool(ctx.attribute("allowzero"))), *ctx.inputs)


@operator("Flatten", "Gather", "GatherElements", "Concat")
def _along_axis(ctx: OnnxContext) -> str:
    axis = ctx.attribute("axis", int(ctx.kind == "Flatten"))
    return ctx.add(getattr(layers, ctx.kind)(axis), *ctx.inputs)


@operator("Squeeze", "Unsqueeze")
def _unit_axes(ctx: OnnxContext) -> str:
    return ctx.add(getattr(layers, ctx.kind)(), ctx.input(0), ctx.listed("axes", 1))


@operator("Expand", "Tile", "Range", "com.microsoft.Range")
def _plain(ctx: OnnxContext) -> str:
    return ctx.add(getattr(layers, ctx.kind)(), *ctx.inputs)


@operator("Transpose")
def _transpose(ctx: OnnxContext) -> str:
    return ctx.add(layers.Transpose(ctx.attribute("perm")), *ctx.inputs)


@operator("Slice")
def _slice(ctx: OnnxContext) -> str:
    bounds = (ctx.listed(n, i) for i, n in enumerate(("starts", "ends", "axes", "steps"), 1))
    return ctx.add(layers.Slice(), ctx.input(0), *bounds)


@operator("Split")
def _split(ctx: OnnxContext) -> Results:
    layer = layers.Split(len(ctx.node.output), ctx.attribute("axis", 0))
    return ctx.add_many(layer, layer.count, ctx.input(0), ctx.listed("split", 1))


@operator("Pad", "com.microsoft.Pad")
def _pad(ctx: OnnxContext) -> str:
    x, value = ctx.input(0), ctx.attribute("value")
    fill = ctx.number(value, x) if value else ctx.input(2)
    layer = layers.Pad(ctx.attribute("mode", "constant"))
    return ctx.add(layer, x, ctx.listed("pads", 1), fill, ctx.input(3))


@operator("DepthToSpace", "SpaceToDepth")
def _blocks(ctx: OnnxContext) -> str:
    layer = getattr(layers, ctx.kind)(ctx.attribute("blocksize"), ctx.attribute("mode", "DCR"))
    return ctx.add(layer, *ctx.inputs)


@operator("ReverseSequence")
def _reverse_sequence(ctx: OnnxContext) -> str:
    axes = ctx.attribute("batch_axis", 1), ctx.attribute("time_axis", 0)
    return ctx.add(layers.ReverseSequence(*axes), *ctx.inputs)


@operator("GatherND", "com.microsoft.GatherND")
def _gather_nd(ctx: OnnxContext) -> str:
    return ctx.add(layers.GatherNd(ctx.attribute("batch_dims", 0)), *ctx.inputs)


@operator("Scatter", "ScatterElements", "ScatterND")
def _scatter(ctx: OnnxContext) -> str:
    if (reduction := ctx.attribute("reduction", "none")) not in _COMBINATIONS:
        raise UnsupportedForm(f"with the reduction {reduction!r}")
    function: Any = _COMBINATIONS[reduction]
    if ctx.kind == "ScatterND":
        return ctx.add(layers.ScatterNd(function), *ctx.inputs)
    return ctx.add(layers.ScatterElements(ctx.attribute("axis", 0), function), *ctx.inputs)


@operator("OneHot")
def _one_hot(ctx: OnnxContext) -> str:
    indices, depth, values = ctx.inputs
    hot = ctx.add(layers.OneHot(ctx.attribute("axis", -1)), indices, depth)
    return ctx.add(layers.Where(), hot, ctx.entry(values, 1), ctx.entry(values, 0))


@operator("Trilu", "com.microsoft.Trilu")
def _triangle(ctx: OnnxContext) -> str:
    diagonal: Source = ctx.input(1) or integers(0)
    bounds = (diagonal, None) if ctx.attribute("upper", 1) else (None, diagonal)
    return ctx.add(layers.Band(), ctx.input(0), *bounds)


@operator("EyeLike")
def _eye(ctx: OnnxContext) -> str:
    x, element, diagonal = ctx.input(0), ctx.attribute("dtype"), integers(ctx.attribute("k", 0))
    one: Source = np.ones((), dtype_of(element)) if element else ctx.number(1, x)
    ones = ctx.add(layers.Expand(), one, ctx.add(layers.ShapeOf(), x))
    return ctx.add(layers.Band(), ones, diagonal, diagonal)


@operator("NonZero")
def _nonzero(ctx: OnnxContext) -> str:
    return ctx.add(layers.Transpose(), ctx.indices_of_nonzero(ctx.input(0)))


@operator("Compress")
def _compress(ctx: OnnxContext) -> str:
    x, axis = ctx.input(0), ctx.attribute("axis")
    places = ctx.add(layers.Squeeze(), ctx.places_of_nonzero(ctx.input(1)), integers(1))
    return ctx.add(layers.Gather(axis or 0), ctx.reshape(x, -1) if axis is None else x, places)
