"""Resizing, sampling and choosing boxes."""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.onnx.operators.networks import padding_of
from edgepool.scheduler.importers.onnx.scope import NodeSite, operator
from edgepool.scheduler.importers.site import NotSupported, integers


@operator("Resize", "Upsample")
def _resize(site: NodeSite) -> str:
    mode = site.attribute("mode", "nearest")
    if site.opset < 11 or site.kind == "Upsample":
        scales = site.input(1) or np.array(site.attribute("scales"), np.float32)
        early = layers.Resize("linear" if mode == "bilinear" else mode, "asymmetric", "simple")
        return site.add(early, site.input(0), None, scales)
    layer = layers.Resize(
        mode,
        site.attribute("coordinate_transformation_mode", "half_pixel"),
        site.attribute("nearest_mode", "round_prefer_floor"),
        site.attribute("axes", ()),
        site.attribute("keep_aspect_ratio_policy", "stretch"),
        bool(site.attribute("antialias")),
        bool(site.attribute("exclude_outside")),
        site.attribute("cubic_coeff_a", -0.75),
        site.attribute("extrapolation_value", 0.0),
    )
    return site.add(layer, *site.inputs)


@operator("GridSample", "com.microsoft.GridSample")
def _grid_sample(site: NodeSite) -> str:
    mode = site.attribute("mode", "linear").removeprefix("bi")
    if mode == "cubic":
        raise NotSupported("in cubic mode")
    aligned = bool(site.attribute("align_corners", 0))
    return site.add(
        layers.GridSample(mode, site.attribute("padding_mode", "zeros"), aligned), *site.inputs
    )


@operator("RoiAlign")
def _roi_align(site: NodeSite) -> str:
    if site.attribute("mode", "avg") != "avg":
        raise NotSupported("in max mode")
    usual = "half_pixel" if site.opset >= 16 else "output_half_pixel"
    layer = layers.RoiAlign(
        (site.attribute("output_height", 1), site.attribute("output_width", 1)),
        site.attribute("sampling_ratio", 0),
        site.attribute("spatial_scale", 1.0),
        site.attribute("coordinate_transformation_mode", usual) == "half_pixel",
    )
    return site.add(layer, *site.inputs)


@operator("MaxUnpool")
def _unpool(site: NodeSite) -> str:
    x, kernel = site.input(0), np.array(site.attribute("kernel_shape"), np.int64)
    strides = np.array(site.attribute("strides") or [1] * len(kernel), np.int64)
    margins = np.sum(padding_of(site), -1, np.int64)
    shape = site.binary("Mul", site.add(layers.ShapeOf(), x), integers(1, 1, *strides))
    shape = site.input(2) or site.binary(
        "Add", shape, integers(0, 0, *(kernel - strides - margins))
    )
    zeros = site.reshape(site.add(layers.Expand(), site.number(0, x), shape), -1)
    y = site.add(layers.ScatterNd(), zeros, site.reshape(site.input(1), -1, 1), site.reshape(x, -1))
    return site.add(layers.Reshape(), y, shape)


@operator("NonMaxSuppression")
def _suppression(site: NodeSite) -> str:
    kept = site.add(
        layers.NonMaxSuppression(bool(site.attribute("center_point_box"))), *site.inputs
    )
    found = site.indices_of_nonzero(site.binary("GreaterOrEqual", kept, np.zeros((), np.int32)))
    boxes = site.cast(site.add(layers.GatherNd(), kept, found), "int64")
    return site.add(layers.Stack(1), site.entry(found, 0, 1), site.entry(found, 1, 1), boxes)
