"""Operators of the default domain that ONNX has retired, or defines only from a later opset, and
that ONNX Runtime runs. Windows ML and Core ML conversions have them, as do optimised models.

The retired activations are with the others, in `arithmetic`.
"""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.context import integers
from edgepool.scheduler.importers.onnx.operators.networks import layer_normalization
from edgepool.scheduler.importers.onnx.scope import NONSTANDARD, OnnxContext

nonstandard = NONSTANDARD.register
nonstandard("LayerNormalization")(layer_normalization)


@nonstandard("Scale")
def _scale(ctx: OnnxContext) -> str:
    return ctx.activation("Linear", ctx.input(0), ctx.attribute("scale", 1.0))


@nonstandard("ImageScaler")
def _image_scaler(ctx: OnnxContext) -> str:
    y = ctx.activation("Linear", ctx.input(0), ctx.attribute("scale", 1.0))
    bias = np.array(ctx.attribute("bias", ()), np.float32).reshape(-1, 1, 1)
    return ctx.binary("Add", y, bias) if bias.size else y


@nonstandard("Crop")
def _crop(ctx: OnnxContext) -> str:
    """`scale` is the height and width to keep. Without it, all four borders are cut off."""
    left, top, right, bottom = ctx.required("border", tuple)
    if sides := ctx.attribute("scale", ()):
        starts, sizes = integers(0, 0, top, left), integers(-1, -1, *sides)
        return ctx.add(layers.Crop(), ctx.input(0), starts, sizes)
    ends = integers(*(-margin or np.iinfo(np.int64).max for margin in (bottom, right)))
    return ctx.add(layers.Slice(), ctx.input(0), integers(top, left), ends, integers(2, 3))


@nonstandard("DynamicSlice")
def _dynamic_slice(ctx: OnnxContext) -> str:
    return ctx.add(layers.Slice(), *ctx.inputs)


@nonstandard("MemcpyFromHost", "MemcpyToHost")
def _copy(ctx: OnnxContext) -> str:
    return ctx.add(layers.Identity(), *ctx.inputs)


@nonstandard("MeanVarianceNormalization")
def _mean_variance_normalization(ctx: OnnxContext) -> str:
    axes = (0, 1, 2, 3) if ctx.attribute("across_channels", 0) else (0, 2, 3)
    mean = layers.Reduce("Mean", axes, True)
    centred = ctx.binary("Sub", ctx.input(0), ctx.add(mean, ctx.input(0)))
    if not ctx.attribute("normalize_variance", 1):
        return centred
    variance = ctx.add(mean, ctx.activation("Square", centred))
    return ctx.binary("Div", centred, ctx.activation("Sqrt", variance))


@nonstandard("SimplifiedLayerNormalization")
def _rms_normalization(ctx: OnnxContext) -> str:
    layer = layers.RmsNormalization(ctx.attribute("axis", -1), ctx.attribute("epsilon", 1e-5))
    return ctx.add(layer, *ctx.inputs)
