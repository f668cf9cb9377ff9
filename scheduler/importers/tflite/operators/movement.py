"""Operators that make, shape, pick and place elements."""

import numpy as np
import tflite

from edgepool.ops import layers
from edgepool.ops.graph.builder import Source
from edgepool.scheduler.importers.site import NotSupported, Results
from edgepool.scheduler.importers.tflite.subgraph import (
    OperatorSite,
    operator,
)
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


def _on_stored(site: OperatorSite, layer: layers.Layer) -> str:
    return site.add(layer, *map(site.raw, range(len(site.inputs))))


def _constant(site: OperatorSite, place: int) -> list[int]:
    if (values := site.builder.constants.get(site.raw(place))) is None:
        raise NotSupported("with axes that are not constant")
    return [int(value) for value in values.reshape(-1)]


@operator(*_PLAIN)
def _plain(site: OperatorSite) -> str:
    return _on_stored(site, _PLAIN[site.kind])


@operator("DENSIFY")
def _densify(site: OperatorSite) -> str:
    return site.raw(0)


@operator("RESHAPE")
def _reshape(site: OperatorSite) -> str:
    shape: Source = vector(site.options("Reshape"), "NewShape")
    if site.has(1) and len(site.tensor(1).shape) == 1:
        shape = site.raw(1)
    if site.tensor(0).dtype == "complex64":
        shape = site.add(layers.Concat(0), shape, np.array([2], np.int32))
    return site.add(layers.Reshape(allow_zero=True), site.subgraph.stored(site.inputs[0]), shape)


@operator("SQUEEZE")
def _squeeze(site: OperatorSite) -> str:
    axes = vector(site.options("Squeeze"), "SqueezeDims")
    axes = np.where(axes < 0, axes + len(site.tensor(0).shape), axes)
    return site.add(
        layers.Squeeze(), site.subgraph.stored(site.inputs[0]), axes if axes.size else None
    )


@operator("TRANSPOSE")
def _transpose(site: OperatorSite) -> str:
    return site.add(layers.Transpose(tuple(_constant(site, 1))), site.raw(0))


@operator("STRIDED_SLICE")
def _strided_slice(site: OperatorSite) -> str:
    options = site.options("StridedSlice")
    masks = ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    bits = [getattr(options, f"{name}Mask")() for name in masks]
    return _on_stored(site, layers.StridedSlice(*bits, options.Offset()))  # type: ignore[call-arg]


@operator("CONCATENATION", "PACK")
def _join(site: OperatorSite) -> str:
    parts = [site.real(place) for place in range(len(site.inputs))]
    if site.kind == "PACK":
        return site.stored(site.add(layers.Stack(site.options("Pack").Axis()), *parts))
    options = site.options("Concatenation")
    return site.stored(site.add(layers.Concat(options.Axis()), *parts), options)


@operator("SPLIT", "SPLIT_V")
def _split(site: OperatorSite) -> Results:
    axis, inputs = (0, [1]) if site.kind == "SPLIT" else (2, [0, 1])
    layer = layers.Split(len(site.outputs), _constant(site, axis)[0])
    return site.add_many(layer, layer.count, *map(site.raw, inputs))


@operator("UNPACK")
def _unpack(site: OperatorSite) -> Results:
    axis = site.options("Unpack").Axis()
    return tuple(site.entry(site.raw(0), index, axis) for index in range(len(site.outputs)))


@operator("PAD", "PADV2", "MIRROR_PAD")
def _pad(site: OperatorSite) -> str:
    pads = site.add(layers.Transpose(), site.raw(1))
    if site.kind == "MIRROR_PAD":
        repeats = site.options("MirrorPad").Mode() == tflite.MirrorPadMode.SYMMETRIC
        return site.add(layers.Pad("symmetric" if repeats else "reflect"), site.raw(0), pads)
    return site.add(layers.Pad(), site.raw(0), pads, site.raw(2) or _zero(site))


def _zero(site: OperatorSite) -> Source:
    quantisation = site.tensor(0).quantisation
    return quantisation.arrays()[1] if quantisation else None


@operator("SPACE_TO_BATCH_ND")
def _space_to_batch(site: OperatorSite) -> str:
    return site.add(layers.SpaceToBatch(), site.raw(0), site.raw(1), site.raw(2), _zero(site))


@operator("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(site: OperatorSite) -> str:
    name = site.kind.title().replace("_", "")
    return _on_stored(site, getattr(layers, name)(site.options(name).BlockSize(), "DCR", "NHWC"))


@operator("REVERSE_SEQUENCE")
def _reverse_sequence(site: OperatorSite) -> str:
    options = site.options("ReverseSequence")
    return _on_stored(site, layers.ReverseSequence(options.BatchDim(), options.SeqDim()))


@operator("GATHER")
def _gather(site: OperatorSite) -> str:
    options = site.options("Gather")
    return _on_stored(site, layers.Gather(options.Axis(), options.BatchDims()))


@operator("EMBEDDING_LOOKUP")
def _embedding(site: OperatorSite) -> str:
    return site.stored(site.add(layers.Gather(), site.real(1), site.raw(0)))


@operator("SCATTER_ND")
def _scatter(site: OperatorSite) -> str:
    zeros = site.add(layers.Expand(), site.number(0, site.raw(1)), site.raw(2))
    return site.add(layers.ScatterNd("Add"), zeros, site.raw(0), site.raw(1))


@operator("ONE_HOT")
def _one_hot(site: OperatorSite) -> str:
    hot = site.add(layers.OneHot(site.options("OneHot").Axis(), False), site.raw(0), site.raw(1))
    return site.add(layers.Where(), hot, site.raw(2), site.raw(3))


@operator("WHERE")
def _nonzero(site: OperatorSite) -> str:
    return site.indices_of_nonzero(site.raw(0))


@operator("SHAPE", "RANK")
def _shape(site: OperatorSite) -> str:
    y = site.add(layers.ShapeOf(), site.raw(0))
    y = site.entry(site.add(layers.ShapeOf(), y), 0) if site.kind == "RANK" else y
    return site.cast(y, site.output().dtype)


@operator("BROADCAST_ARGS")
def _broadcast_shape(site: OperatorSite) -> str:
    spread = site.add(
        layers.Expand(), site.add(layers.Expand(), np.array(False), site.raw(0)), site.raw(1)
    )
    return site.cast(site.add(layers.ShapeOf(), spread), site.output().dtype)


@operator("FILL")
def _fill(site: OperatorSite) -> str:
    return site.add(layers.Expand(), site.raw(1), site.raw(0))


@operator("ZEROS_LIKE")
def _zeros(site: OperatorSite) -> str:
    x = site.raw(0)
    return site.add(layers.Expand(), site.number(0, x), site.add(layers.ShapeOf(), x))
