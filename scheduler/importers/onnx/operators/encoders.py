"""The operators of `ai.onnx.ml` that prepare features. Their text has become codes by now."""

import numpy as np

from edgepool.ops import layers
from edgepool.scheduler.importers.context import UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.operators.scoring import as_matrix, numbers, rows
from edgepool.scheduler.importers.onnx.scope import OnnxContext, ml_operator


@ml_operator("Scaler")
def _scaler(ctx: OnnxContext) -> str:
    y = ctx.cast(ctx.input(0), "float32")
    for operation, name in (("Sub", "offset"), ("Mul", "scale")):
        if len(values := numbers(ctx, name)):
            y = ctx.binary(operation, y, values)
    return y


@ml_operator("Normalizer")
def _normalizer(ctx: OnnxContext) -> str:
    x, norm = ctx.cast(ctx.input(0), "float32"), ctx.attribute("norm", "MAX")
    size = ctx.add(layers.Reduce("Max" if norm == "MAX" else norm, (-1,), True), x)
    return ctx.normalised(x, size)


@ml_operator("Imputer")
def _imputer(ctx: OnnxContext) -> str:
    x, values = ctx.input(0), numbers(ctx, "imputed_value_floats")
    replaced = ctx.attribute("replaced_value_float", 0.0)
    if not len(values):
        values = numbers(ctx, "imputed_value_int64s", np.int64)
        replaced = ctx.attribute("replaced_value_int64", 0)
    imputed = ctx.add(layers.Cast(), values, x)
    if np.isnan(replaced):
        return ctx.add(layers.Where(), ctx.binary("Equal", x, x), x, imputed)
    return ctx.add(layers.Where(), ctx.binary("Equal", x, ctx.number(replaced, x)), imputed, x)


@ml_operator("Binarizer")
def _binarizer(ctx: OnnxContext) -> str:
    x = ctx.input(0)
    above = ctx.binary("Greater", x, ctx.number(ctx.attribute("threshold", 0.0), x))
    return ctx.add(layers.Cast(), above, x)


@ml_operator("ArrayFeatureExtractor")
def _columns(ctx: OnnxContext) -> str:
    return as_matrix(ctx, ctx.add(layers.Gather(-1), ctx.input(0), ctx.reshape(ctx.input(1), -1)))


@ml_operator("FeatureVectorizer")
def _side_by_side(ctx: OnnxContext) -> str:
    """Each input is cut to its width, or padded to it with zeros."""
    if len(widths := ctx.attribute("inputdimensions", ())) != len(ctx.inputs):
        raise ctx.malformed("lacks a width for each input")
    parts = []
    for index, width in enumerate(widths):
        flat = ctx.add(layers.Flatten(1), rows(ctx, index=index))
        padded = ctx.add(layers.Pad("constant"), flat, integers(0, 0, 0, width))
        parts.append(ctx.add(layers.Slice(), padded, integers(0), integers(width), integers(1)))
    return ctx.add(layers.Concat(1), *parts)


@ml_operator("OneHotEncoder")
def _one_hot(ctx: OnnxContext) -> str:
    """Without `zeros`, an unknown category fails its row."""
    if not len(categories := numbers(ctx, "cats_int64s", np.int64)):
        raise UnsupportedForm("without categories, or on text in a subgraph")
    places = ctx.add(layers.Lookup(), ctx.input(0), categories)
    if not ctx.attribute("zeros", 1):
        places = ctx.add(layers.Gather(), np.arange(len(categories)), places)
    hot = ctx.add(layers.OneHot(wraps=False), places, integers(len(categories)))
    return ctx.cast(hot, "float32")


@ml_operator("LabelEncoder", "CategoryMapper")
def _mapped(ctx: OnnxContext) -> str:
    """A `CategoryMapper` of the main graph has become a `LabelEncoder` by now."""
    keys, values = (
        max(
            numbers(ctx, f"{side}_int64s", np.int64),
            numbers(ctx, f"{side}_floats"),
            numbers(ctx, f"{side}_tensor"),
            key=len,
        )
        for side in ("keys", "values")
    )
    if not len(keys) == len(values) > 0:
        raise UnsupportedForm("without a value for each key, or on text in a subgraph")
    name, usual = ("default_float", -0.0) if values.dtype.kind == "f" else ("default_int64", -1)
    default = np.ravel(ctx.attribute("default_tensor", ctx.attribute(name, usual)))
    table = np.append(values, default[:1].astype(values.dtype))
    return ctx.add(layers.Gather(), table, ctx.add(layers.Lookup(), ctx.input(0), keys))


@ml_operator("ZipMap")
def _zip_map(ctx: OnnxContext) -> str:
    """The scores stay a tensor, and their port has the names of the classes."""
    return ctx.input(0)
