"""Operators that make, shape, pick and place elements."""

import numpy as np
import tflite

from edgepool.ops import layers
from edgepool.ops.graph.builder import Source
from edgepool.scheduler.importers.context import Results
from edgepool.scheduler.importers.tflite.subgraph import TfliteContext, operator
from edgepool.scheduler.importers.tflite.tensors import vector

_PLAIN = {
    "EXPAND_DIMS": layers.Unsqueeze(),
    "BROADCAST_TO": layers.Expand(),
    "TILE": layers.Tile(),
    "SLICE": layers.Crop(),
    "REVERSE_V2": layers.Reverse(),
    "GATHER_ND": layers.GatherNd(),
    "BATCH_TO_SPACE_ND": layers.BatchToSpace(),
    "RANGE": layers.Range(),
    "DYNAMIC_UPDATE_SLICE": layers.Paste(),
}


def _on_stored(ctx: TfliteContext, layer: layers.Layer) -> str:
    return ctx.add(layer, *map(ctx.raw, range(len(ctx.inputs))))


@operator(*_PLAIN)
def _plain(ctx: TfliteContext) -> str:
    return _on_stored(ctx, _PLAIN[ctx.kind])


@operator("DENSIFY")
def _densify(ctx: TfliteContext) -> str:
    return ctx.raw(0)


@operator("RESHAPE")
def _reshape(ctx: TfliteContext) -> str:
    shape: Source = vector(ctx.options("Reshape"), "NewShape")
    if ctx.has(1) and len(ctx.tensor(1).shape) == 1:
        shape = ctx.raw(1)
    if ctx.tensor(0).dtype == "complex64":
        shape = ctx.add(layers.Concat(0), shape, np.array([2], np.int32))
    return ctx.add(layers.Reshape(allow_zero=True), ctx.subgraph.stored(ctx.inputs[0]), shape)


@operator("SQUEEZE")
def _squeeze(ctx: TfliteContext) -> str:
    axes = vector(ctx.options("Squeeze"), "SqueezeDims")
    axes = np.where(axes < 0, axes + len(ctx.tensor(0).shape), axes)
    return ctx.add(
        layers.Squeeze(), ctx.subgraph.stored(ctx.inputs[0]), axes if axes.size else None
    )


@operator("TRANSPOSE")
def _transpose(ctx: TfliteContext) -> str:
    return ctx.add(layers.Transpose(tuple(ctx.axes(1))), ctx.raw(0))


@operator("STRIDED_SLICE")
def _strided_slice(ctx: TfliteContext) -> str:
    options = ctx.options("StridedSlice")
    masks = ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    bits = [getattr(options, f"{name}Mask")() for name in masks]
    return _on_stored(ctx, layers.StridedSlice(*bits, options.Offset()))  # type: ignore[call-arg]


@operator("CONCATENATION", "PACK")
def _join(ctx: TfliteContext) -> str:
    parts = [ctx.real(place) for place in range(len(ctx.inputs))]
    if ctx.kind == "PACK":
        return ctx.stored(ctx.add(layers.Stack(ctx.options("Pack").Axis()), *parts))
    options = ctx.options("Concatenation")
    return ctx.stored(ctx.add(layers.Concat(options.Axis()), *parts), options)


@operator("SPLIT", "SPLIT_V")
def _split(ctx: TfliteContext) -> Results:
    axis, inputs = (0, [1]) if ctx.kind == "SPLIT" else (2, [0, 1])
    layer = layers.Split(len(ctx.outputs), ctx.axes(axis)[0])
    return ctx.add_many(layer, layer.count, *map(ctx.raw, inputs))


@operator("UNPACK")
def _unpack(ctx: TfliteContext) -> Results:
    axis = ctx.options("Unpack").Axis()
    return tuple(ctx.entry(ctx.raw(0), index, axis) for index in range(len(ctx.outputs)))


@operator("PAD", "PADV2", "MIRROR_PAD")
def _pad(ctx: TfliteContext) -> str:
    pads = ctx.add(layers.Transpose(), ctx.raw(1))
    if ctx.kind == "MIRROR_PAD":
        repeats = ctx.options("MirrorPad").Mode() == tflite.MirrorPadMode.SYMMETRIC
        return ctx.add(layers.Pad("symmetric" if repeats else "reflect"), ctx.raw(0), pads)
    return ctx.add(layers.Pad(), ctx.raw(0), pads, ctx.raw(2) or _zero(ctx))


def _zero(ctx: TfliteContext) -> Source:
    quantisation = ctx.tensor(0).quantisation
    return quantisation.arrays()[1] if quantisation else None


@operator("SPACE_TO_BATCH_ND")
def _space_to_batch(ctx: TfliteContext) -> str:
    return ctx.add(layers.SpaceToBatch(), ctx.raw(0), ctx.raw(1), ctx.raw(2), _zero(ctx))


@operator("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(ctx: TfliteContext) -> str:
    name = ctx.kind.title().replace("_", "")
    return _on_stored(ctx, getattr(layers, name)(ctx.options(name).BlockSize(), "DCR", "NHWC"))


@operator("REVERSE_SEQUENCE")
def _reverse_sequence(ctx: TfliteContext) -> str:
    options = ctx.options("ReverseSequence")
    return _on_stored(ctx, layers.ReverseSequence(options.BatchDim(), options.SeqDim()))


@operator("GATHER")
def _gather(ctx: TfliteContext) -> str:
    options = ctx.options("Gather")
    return _on_stored(ctx, layers.Gather(options.Axis(), options.BatchDims()))


@operator("EMBEDDING_LOOKUP")
def _embedding(ctx: TfliteContext) -> str:
    return ctx.stored(ctx.add(layers.Gather(), ctx.real(1), ctx.raw(0)))


@operator("SCATTER_ND")
def _scatter(ctx: TfliteContext) -> str:
    zeros = ctx.add(layers.Expand(), ctx.number(0, ctx.raw(1)), ctx.raw(2))
    return ctx.add(layers.ScatterNd("Add"), zeros, ctx.raw(0), ctx.raw(1))


@operator("ONE_HOT")
def _one_hot(ctx: TfliteContext) -> str:
    hot = ctx.add(layers.OneHot(ctx.options("OneHot").Axis(), False), ctx.raw(0), ctx.raw(1))
    return ctx.add(layers.Where(), hot, ctx.raw(2), ctx.raw(3))


@operator("WHERE")
def _nonzero(ctx: TfliteContext) -> str:
    return ctx.indices_of_nonzero(ctx.raw(0))


@operator("SHAPE", "RANK")
def _shape(ctx: TfliteContext) -> str:
    y = ctx.add(layers.ShapeOf(), ctx.raw(0))
    y = ctx.entry(ctx.add(layers.ShapeOf(), y), 0) if ctx.kind == "RANK" else y
    return ctx.cast(y, ctx.output().dtype)


@operator("BROADCAST_ARGS")
def _broadcast_shape(ctx: TfliteContext) -> str:
    spread = ctx.add(
        layers.Expand(), ctx.add(layers.Expand(), np.array(False), ctx.raw(0)), ctx.raw(1)
    )
    return ctx.cast(ctx.add(layers.ShapeOf(), spread), ctx.output().dtype)


@operator("FILL")
def _fill(ctx: TfliteContext) -> str:
    return ctx.add(layers.Expand(), ctx.raw(1), ctx.raw(0))


@operator("ZEROS_LIKE")
def _zeros(ctx: TfliteContext) -> str:
    x = ctx.raw(0)
    return ctx.add(layers.Expand(), ctx.number(0, x), ctx.add(layers.ShapeOf(), x))
