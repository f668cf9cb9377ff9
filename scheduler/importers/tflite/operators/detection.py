"""Operators that choose among scores and boxes."""

import numpy as np
from flatbuffers import flexbuffers

from edgepool.ops import layers
from edgepool.scheduler.importers.context import Results, UnsupportedForm, integers
from edgepool.scheduler.importers.tflite.subgraph import TfliteContext, operator
from edgepool.scheduler.importers.tflite.tensors import vector


@operator("TOPK_V2")
def _top_k(ctx: TfliteContext) -> Results:
    return ctx.add_many(layers.TopK(dtype="int32"), 2, ctx.raw(0), ctx.raw(1))


@operator("TFLite_Detection_PostProcess")
def _post_process(ctx: TfliteContext) -> Results:
    options = flexbuffers.Loads(vector(ctx.table, "CustomOptions").tobytes())
    within_classes = bool(options.get("use_regular_nms", False))
    layer = layers.DetectionPostProcess(
        int(options["max_detections"]),
        int(options["num_classes"]),
        float(options["nms_iou_threshold"]),
        float(options["nms_score_threshold"]),
        tuple(float(options[f"{axis}_scale"]) for axis in "yxhw"),
        int(options["max_classes_per_detection"]),
        int(options.get("detections_per_class", 100)) if within_classes else None,
    )
    return ctx.add_many(layer, 4, ctx.real(0), ctx.real(1), ctx.real(2))


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppression(ctx: TfliteContext) -> Results:
    """The indices, in V5 their scores too, and a count. Unused places are zero."""
    with_scores, scores, limit = ctx.kind.endswith("5"), ctx.raw(1), ctx.raw(2)
    if with_scores and ctx.builder.constants.get(ctx.raw(5), np.ones(())).any():
        raise UnsupportedForm("with soft suppression")
    batch = ctx.reshape(ctx.raw(0), 1, -1, 4), ctx.reshape(scores, 1, 1, -1)
    kept = ctx.add(layers.NonMaxSuppression(), *batch, limit, ctx.raw(3), ctx.raw(4))
    kept, length = ctx.reshape(kept, -1), ctx.cast(ctx.reshape(limit, 1), "int64")
    spare = ctx.binary("Sub", length, ctx.add(layers.ShapeOf(), kept))
    pads = ctx.add(layers.Concat(0), integers(0), spare)
    kept, zero = ctx.add(layers.Pad(), kept, pads, np.array(-1, np.int32)), np.zeros((), np.int32)
    used = ctx.binary("GreaterOrEqual", kept, zero)
    indices = ctx.binary("Maximum", kept, zero)
    count = ctx.add(layers.Reduce("Sum"), ctx.cast(used, "int32"))
    if not with_scores:
        return indices, count
    chosen = ctx.add(layers.Gather(), scores, indices)
    return indices, ctx.add(layers.Where(), used, chosen, np.zeros((), np.float32)), count
