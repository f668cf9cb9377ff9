"""What the operators of `ai.onnx.ml` share: long attributes, post transforms and class labels."""

import math

import numpy as np
from numpy.typing import DTypeLike

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array
from edgepool.scheduler.importers.context import UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.scope import OnnxContext

_POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def numbers(ctx: OnnxContext, name: str, dtype: DTypeLike = np.float32) -> Array:
    """An attribute as a flat array, which is empty if it is absent. A tensor keeps its own type."""
    for attribute in ctx.node.attribute:
        if attribute.name in (name, f"{name}_as_tensor") and attribute.HasField("t"):
            return np.ravel(ctx.attribute(attribute.name))
        if attribute.name == name and (values := attribute.ints or attribute.floats):
            return np.array(values, dtype)
    return np.empty(0, dtype)


def rows(ctx: OnnxContext, dtype: DTypeLike = np.float32, index: int = 0) -> str:
    """An input in that type. One with a single axis is one row."""
    return as_matrix(ctx, ctx.cast(ctx.input(index), np.dtype(dtype).name))


def as_matrix(ctx: OnnxContext, x: str) -> str:
    return ctx.add(layers.Expand(), x, integers(1, 1))


def class_labels(ctx: OnnxContext) -> Array:
    labels = [numbers(ctx, f"classlabels_{kind}", np.int64) for kind in ("ints", "int64s")]
    if not any(map(len, labels)):
        raise ctx.malformed("has no class labels")
    return np.concatenate(labels)


def best_label(ctx: OnnxContext, scores: str) -> str:
    best = ctx.add(layers.ArgMinMax("Max", dtype="int64"), scores)
    return ctx.add(layers.Gather(), class_labels(ctx), best)


def both_classes(ctx: OnnxContext, score: str, total: float = 0.0) -> str:
    """Two scores that add up to `total`, from that of the second class."""
    return ctx.add(layers.Concat(1), ctx.binary("Sub", ctx.number(total, score), score), score)


def post_transformed(ctx: OnnxContext, scores: str) -> str:
    how = ctx.attribute("post_transform", "NONE")
    match dict(enumerate(_POST_TRANSFORMS)).get(how, how):
        case "NONE":
            return scores
        case "LOGISTIC":
            return ctx.activation("Sigmoid", scores)
        case "SOFTMAX":
            return ctx.add(layers.Softmax(-1), scores)
        case "SOFTMAX_ZERO":
            counts = ctx.binary("Greater", ctx.activation("Abs", scores), ctx.number(1e-7, scores))
            kept = ctx.add(layers.Where(), counts, scores, ctx.number(-math.inf, scores))
            return ctx.add(layers.Softmax(-1), kept)
        case "PROBIT":
            return _probit(ctx, scores)
    raise UnsupportedForm(f"with the post transform {how!r}")


def _probit(ctx: OnnxContext, p: str) -> str:
    """By Winitzki's approximation of the inverse error function, which ONNX's reference uses."""
    a, x = 0.147, ctx.activation("Linear", p, 2, -1)
    log = ctx.unary("Log1p", ctx.unary("Neg", ctx.activation("Square", x)))
    half = ctx.activation("Linear", log, 0.5, 2 / (math.pi * a))
    under = ctx.binary("Sub", ctx.activation("Square", half), ctx.activation("Linear", log, 1 / a))
    square = ctx.activation("Linear", ctx.binary("Sub", ctx.activation("Sqrt", under), half), 2)
    return ctx.binary("Mul", ctx.unary("Sign", x), ctx.activation("Sqrt", square))
