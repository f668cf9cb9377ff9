"""Tells a detector's family from its outputs, and knows how that family takes photos."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.detectors import Head, grid_strides
from edgepool.ops.rows.framing import Framing, Size
from edgepool.options import JobOptions
from edgepool.recipes import heads
from edgepool.recipes.description import Description
from edgepool.recipes.photo_recipe import Recipe

_ANCHORS, _CHOSEN_BOXES, _MASK_SIDE = 3, 300, 64
_ULTRALYTICS = Recipe(1 / 255, framing=Framing(0, 0, "letterbox"))
_YOLOX = Recipe(framing=Framing(0, 0, "letterbox", rounding="down", anchor="corner"), bgr=True)

Shapes = Mapping[str, tuple[int, ...]]


class Detector(NamedTuple):
    """`classes` is 0 if it is unknown. A head that is `end_to_end` was trained to need no
    suppression. `recipe` is how every model of the family takes photos, if they agree.
    """

    head: Head
    outputs: tuple[str, ...]
    classes: int
    recipe: Recipe | None = None
    end_to_end: bool = False


def recognised(
    graph: FrozenGraph,
    tensors: Mapping[str, TensorInfo],
    frame: Size,
    description: Description,
    options: JobOptions,
) -> Detector:
    """`tensors` are those of the graph on a `frame` of this width and height."""
    shapes = {
        port.name: tensors[port.name].shape
        if port.name in tensors
        else tuple(n if isinstance(n, int) else 0 for n in port.dims or ())
        for port in graph.outputs
    }
    own, given = len(next(description.label_lists(), ())), len(heads.given_labels(options))
    found = _ssd(graph) or _detr(shapes, own or given, options)
    classes = own if description.ultralytics else given or own
    if found := found or _yolo(graph, shapes, frame, classes, description):
        return found
    listed = ", ".join(f"{name!r} {list(shape)}" for name, shape in list(shapes.items())[:6])
    raise InputError(
        f"--detect does not know a head that gives {listed}{' and more' * (len(shapes) > 6)}. It "
        "knows upright boxes from Ultralytics' exports, YOLOX, TFLite's detection post-process "
        "and DETR. Leave it out to get the outputs as they are, with --geometry to place them."
    )


def ultralytics_recipe(description: Description) -> Recipe:
    return Recipe(1 / 255) if _is_rt_detr(description) else _ULTRALYTICS


def without_pixel_mask(graph: FrozenGraph) -> FrozenGraph:
    """DETR's mask marks the padding in a batch, and a photo runs alone. The model resizes it."""
    for port in graph.inputs:
        if port.name == "pixel_mask" and port.dims and len(port.dims) == 3:
            sides = zip(port.dims, (1, _MASK_SIDE, _MASK_SIDE), strict=True)
            shape = [n if isinstance(n, int) else usual for n, usual in sides]
            return graph.with_constants({port.name: np.ones(shape, port.dtype)})
    return graph


def _ssd(graph: FrozenGraph) -> Detector | None:
    for node in graph.nodes:
        if isinstance(node.layer, layers.DetectionPostProcess):
            return Detector("ssd", node.outputs[:3], node.layer.classes)
    return None


def _detr(shapes: Shapes, names: int, options: JobOptions) -> Detector | None:
    """DETR has a last class for no object. Its successors score each class on its own."""
    logits, boxes = shapes.get("logits", ()), shapes.get("pred_boxes", ())
    if len(logits) != 3 or boxes != (*logits[:2], 4):
        return None
    how = options.scores or {logits[2] - 1: "softmax", logits[2]: "sigmoid"}.get(names)
    if how is None:
        raise InputError(
            f"The model gives {logits[2]} logits for a box, and does not say if the last is for no "
            "object. Put its config.json beside it, or give --scores softmax (if so) or sigmoid."
        )
    head: Head = "detr" if how == "softmax" else "detr_sigmoid"
    return Detector(head, ("logits", "pred_boxes"), logits[2] - (how == "softmax"), None, True)


def _yolo(
    graph: FrozenGraph, shapes: Shapes, frame: Size, classes: int, description: Description
) -> Detector | None:
    """`classes` is the number of names, if there are any."""
    metadata = description.ultralytics
    task = metadata.get("task", "detect")
    # Early exports of YOLOv5 also give each grid's raw values, in five axes.
    tables = [name for name, shape in shapes.items() if len(shape) == 3]
    has_more = any(len(shape) not in (3, 5) for shape in shapes.values())
    if len(tables) != 1 or task not in ("detect", "segment", "pose") or (has_more and not metadata):
        return None
    outputs, (_, rows, columns) = tuple(tables), shapes[tables[0]]
    arguments = metadata.get("args")
    suppresses = isinstance(arguments, dict) and bool(arguments.get("nms"))
    suppresses |= any(isinstance(node.layer, layers.NonMaxSuppression) for node in graph.nodes)
    if _is_rt_detr(description):
        # Every export picks its queries with a top-k. Later ones pick their boxes with a second.
        picks = sum(isinstance(node.layer, layers.TopK) for node in graph.nodes)
        if columns == 6 and (classes != 2 or picks > 1):
            return Detector("rt_detr", outputs, classes, None, True)
        is_known = columns == 4 + classes and (classes != 2 or picks == 1)
        return Detector("yolov8_rows", outputs, classes, None, True) if is_known else None
    is_chosen = (rows, columns) == (_CHOSEN_BOXES, 6)
    if is_chosen or (metadata and columns >= 6 and (suppresses or metadata.get("end2end"))):
        return Detector("chosen", outputs, classes, _ULTRALYTICS, not suppresses)
    if metadata and classes:
        if rows == 4 + classes or (task != "detect" and 4 + classes < rows < columns):
            return Detector("yolov8", outputs, classes, _ULTRALYTICS)
        if columns == 4 + classes:
            return Detector("yolov8_rows", outputs, classes, _ULTRALYTICS)
        if columns == 5 + classes or (has_more and 5 + classes < columns < rows):
            return Detector("yolov5", outputs, classes, _ULTRALYTICS)
        return None
    return _by_grids(graph, tables[0], shapes[tables[0]], frame, classes)


def _by_grids(
    graph: FrozenGraph, name: str, shape: tuple[int, ...], frame: Size, classes: int
) -> Detector | None:
    """Without metadata, the axis that counts the cells of YOLO's grids tells the family."""
    outputs, (_, rows, columns) = (name,), shape
    if rows > 4 and grid_strides(columns, *frame):
        return Detector("yolov8", outputs, rows - 4, _ULTRALYTICS)
    if columns > 5 and rows % _ANCHORS == 0 and grid_strides(rows // _ANCHORS, *frame):
        return Detector("yolov5", outputs, columns - 5, _ULTRALYTICS)
    if columns > 5 and grid_strides(rows, *frame):
        if _has_focus(graph):
            return Detector("yolox", outputs, columns - 5, _YOLOX)
        # Other families have these shapes too, with or without the chance of any object.
        if columns - classes in (4, 5):
            return Detector("yolox" if columns - classes == 5 else "yolov8_rows", outputs, classes)
        raise InputError(
            f"--detect cannot tell if {name!r} {list(shape)} has {columns - 4} "
            f"classes, or {columns - 5} after the chance of any object. Name them with --labels."
        )
    return None


def _is_rt_detr(description: Description) -> bool:
    names = (str(description.ultralytics.get(key)) for key in ("head", "description"))
    return any("RTDETR" in name.replace("-", "").upper() for name in names)


def _has_focus(graph: FrozenGraph) -> bool:
    """YOLOX stacks each square of four pixels, so its first convolution has 3 x 3 x 12 inputs."""
    kernels = (graph.constants.get(name) for node in graph.nodes for name in node.inputs)
    first = next((x for x in kernels if x is not None and x.ndim == 4 and x.size > 12), None)
    return first is not None and math.prod(first.shape[1:]) == 3 * 3 * 12
