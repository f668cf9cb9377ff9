"""Operators that choose among scores and boxes."""

import numpy as np
from flatbuffers import flexbuffers

from edgepool.ops import layers
from edgepool.scheduler.importers.site import NotSupported, Results, integers
from edgepool.scheduler.importers.tflite.subgraph import (
    OperatorSite,
    operator,
)
from edgepool.scheduler.importers.tflite.tensors import vector


@operator("TOPK_V2")
def _top_k(site: OperatorSite) -> Results:
    return site.add_many(layers.TopK(dtype="int32"), 2, site.raw(0), site.raw(1))


@operator("TFLite_Detection_PostProcess")
def _post_process(site: OperatorSite) -> Results:
    options = flexbuffers.Loads(vector(site.table, "CustomOptions").tobytes())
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
    return site.add_many(layer, 4, site.real(0), site.real(1), site.real(2))


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppression(site: OperatorSite) -> Results:
    """The indices, in V5 their scores too, and a count. Unused places are zero."""
    with_scores, scores, limit = site.kind.endswith("5"), site.raw(1), site.raw(2)
    if with_scores and site.builder.constants.get(site.raw(5), np.ones(())).any():
        raise NotSupported("with soft suppression")
    batch = site.reshape(site.raw(0), 1, -1, 4), site.reshape(scores, 1, 1, -1)
    kept = site.add(layers.NonMaxSuppression(), *batch, limit, site.raw(3), site.raw(4))
    kept, length = site.reshape(kept, -1), site.cast(site.reshape(limit, 1), "int64")
    spare = site.binary("Sub", length, site.add(layers.ShapeOf(), kept))
    pads = site.add(layers.Concat(0), integers(0), spare)
    kept, zero = site.add(layers.Pad(), kept, pads, np.array(-1, np.int32)), np.zeros((), np.int32)
    used = site.binary("GreaterOrEqual", kept, zero)
    indices = site.binary("Maximum", kept, zero)
    count = site.add(layers.Reduce("Sum"), site.cast(used, "int32"))
    if not with_scores:
        return indices, count
    chosen = site.add(layers.Gather(), scores, indices)
    return indices, site.add(layers.Where(), used, chosen, np.zeros((), np.float32)), count
