"""Resizing, sampling and choosing boxes."""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.context import UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.operators.networks import padding_of
from edgepool.scheduler.importers.onnx.scope import OnnxContext, operator


@operator("Resize", "Upsample")
def _resize(ctx: OnnxContext) -> str:
    mode = ctx.attribute("mode", "nearest")
    if ctx.opset < 11 or ctx.kind == "Upsample":
        scales = ctx.input(1) or np.array(ctx.attribute("scales"), np.float32)
        early = layers.Resize("linear" if mode == "bilinear" else mode, "asymmetric", "simple")
        return ctx.add(early, ctx.input(0), None, scales)
    layer = layers.Resize(
        mode,
        ctx.attribute("coordinate_transformation_mode", "half_pixel"),
        ctx.attribute("nearest_mode", "round_prefer_floor"),
        ctx.attribute("axes", ()),
        ctx.attribute("keep_aspect_ratio_policy", "stretch"),
        bool(ctx.attribute("antialias")),
        bool(ctx.attribute("exclude_outside")),
        ctx.attribute("cubic_coeff_a", -0.75),
        ctx.attribute("extrapolation_value", 0.0),
    )
    return ctx.add(layer, *ctx.inputs)


@operator("GridSample", "com.microsoft.GridSample")
def _grid_sample(ctx: OnnxContext) -> str:
    mode = ctx.attribute("mode", "linear").removeprefix("bi")
    if mode == "cubic":
        raise UnsupportedForm("in cubic mode")
    aligned = bool(ctx.attribute("align_corners", 0))
    return ctx.add(
        layers.GridSample(mode, ctx.attribute("padding_mode", "zeros"), aligned), *ctx.inputs
    )


@operator("RoiAlign")
def _roi_align(ctx: OnnxContext) -> str:
    if ctx.attribute("mode", "avg") != "avg":
        raise UnsupportedForm("in max mode")
    usual = "half_pixel" if ctx.opset >= 16 else "output_half_pixel"
    layer = layers.RoiAlign(
        (ctx.attribute("output_height", 1), ctx.attribute("output_width", 1)),
        ctx.attribute("sampling_ratio", 0),
        ctx.attribute("spatial_scale", 1.0),
        ctx.attribute("coordinate_transformation_mode", usual) == "half_pixel",
    )
    return ctx.add(layer, *ctx.inputs)


@operator("MaxUnpool")
def _unpool(ctx: OnnxContext) -> str:
    x, kernel = ctx.input(0), np.array(ctx.attribute("kernel_shape"), np.int64)
    strides = np.array(ctx.attribute("strides") or [1] * len(kernel), np.int64)
    margins = np.sum(padding_of(ctx), -1, np.int64)
    shape = ctx.binary("Mul", ctx.add(layers.ShapeOf(), x), integers(1, 1, *strides))
    shape = ctx.input(2) or ctx.binary("Add", shape, integers(0, 0, *(kernel - strides - margins)))
    zeros = ctx.reshape(ctx.add(layers.Expand(), ctx.number(0, x), shape), -1)
    y = ctx.add(layers.ScatterNd(), zeros, ctx.reshape(ctx.input(1), -1, 1), ctx.reshape(x, -1))
    return ctx.add(layers.Reshape(), y, shape)


@operator("NonMaxSuppression")
def _suppression(ctx: OnnxContext) -> str:
    kept = ctx.add(layers.NonMaxSuppression(bool(ctx.attribute("center_point_box"))), *ctx.inputs)
    found = ctx.indices_of_nonzero(ctx.binary("GreaterOrEqual", kept, np.zeros((), np.int32)))
    boxes = ctx.cast(ctx.add(layers.GatherNd(), kept, found), "int64")
    return ctx.add(layers.Stack(1), ctx.entry(found, 0, 1), ctx.entry(found, 1, 1), boxes)
