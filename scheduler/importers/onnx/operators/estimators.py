"""The linear models and support vector machines of `ai.onnx.ml`."""

import itertools

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array, checked_size
from edgepool.scheduler.importers.context import Results, UnsupportedForm
from edgepool.scheduler.importers.onnx.operators.scoring import (
    best_label,
    both_classes,
    class_labels,
    numbers,
    post_transformed,
    rows,
)
from edgepool.scheduler.importers.onnx.scope import OnnxContext, ml_operator

_MAX_EXPANDED_EXPONENT = 100
"""Up to this, writing |x - v|² as |x|² - 2xv + |v|² costs an RBF kernel about 1e-5 of its value."""


def _matrix(ctx: OnnxContext, name: str, count: int) -> Array:
    values = numbers(ctx, name)
    if count < 1 or not len(values) or len(values) % count:
        raise ctx.malformed(f"has {len(values)} {name}, which do not make {count} rows")
    return values.reshape(count, -1)


def _affine(ctx: OnnxContext, x: str, weights: Array, bias: Array) -> str:
    """`weights` has a row for each output."""
    y = ctx.add(layers.MatMul(), x, np.ascontiguousarray(weights.T))
    return ctx.binary("Add", y, bias) if len(bias) else y


@ml_operator("LinearRegressor")
def _linear_regressor(ctx: OnnxContext) -> str:
    weights = _matrix(ctx, "coefficients", ctx.attribute("targets", 1))
    return post_transformed(ctx, _affine(ctx, rows(ctx), weights, numbers(ctx, "intercepts")))


@ml_operator("LinearClassifier")
def _linear_classifier(ctx: OnnxContext) -> Results:
    intercepts, classes = numbers(ctx, "intercepts"), len(class_labels(ctx))
    weights = _matrix(ctx, "coefficients", len(intercepts) or classes)
    scores = _affine(ctx, rows(ctx), weights, intercepts)
    if (len(weights), classes) == (1, 2):
        scores = both_classes(ctx, scores)
    elif len(weights) != classes:
        raise ctx.malformed(f"has {len(weights)} scores for {classes} classes")
    return best_label(ctx, scores), post_transformed(ctx, scores)


def _decisions(ctx: OnnxContext, weights: Array, bias: Array) -> str:
    """`weights` has a column for each support vector. A linear kernel folds into one product."""
    vectors = _matrix(ctx, "support_vectors", weights.shape[1])
    if (kind := ctx.attribute("kernel_type", "LINEAR")) == "LINEAR":
        folded = weights.astype(np.float64) @ vectors
        return _affine(ctx, rows(ctx), folded.astype(np.float32), bias)
    return _affine(ctx, _kernel(ctx, kind, rows(ctx), vectors), weights, bias)


def _kernel(ctx: OnnxContext, kind: str, x: str, vectors: Array) -> str:
    """[rows, support vectors]."""
    gamma, offset, degree = ctx.attribute("kernel_params", (0.0, 0.0, 0.0))
    if kind == "RBF":
        distances = _squared_distances(ctx, x, vectors, gamma)
        return ctx.unary("Exp", ctx.activation("Linear", distances, -gamma))
    products = ctx.activation("Linear", _affine(ctx, x, vectors, np.empty(0)), gamma, offset)
    if kind == "POLY":
        return ctx.binary("Power", products, np.array(degree, np.float32))
    if kind == "SIGMOID":
        return ctx.activation("TanH", products, 1, 1)
    raise UnsupportedForm(f"with the kernel {kind!r}")


def _squared_distances(ctx: OnnxContext, x: str, vectors: Array, gamma: float) -> str:
    centre = vectors.mean(axis=0)
    lengths = np.square(vectors - centre).sum(axis=1)
    if gamma * lengths.max() > _MAX_EXPANDED_EXPONENT:
        apart = ctx.binary("SqDiff", ctx.reshape(x, 0, 1, -1), vectors)
        return ctx.add(layers.Reduce("Sum", (-1,)), apart)
    x = ctx.binary("Sub", x, centre)
    own = ctx.add(layers.Reduce("SumSquare", (-1,), True), x)
    return ctx.binary("Add", _affine(ctx, x, -2 * (vectors - centre), lengths), own)


@ml_operator("SVMRegressor")
def _svm_regressor(ctx: OnnxContext) -> str:
    terms = _matrix(ctx, "coefficients", 1), numbers(ctx, "rho")[:1]
    has_vectors = ctx.attribute("n_supports", 0) > 0
    y = _decisions(ctx, *terms) if has_vectors else _affine(ctx, rows(ctx), *terms)
    if ctx.attribute("one_class", 0):
        is_inside = ctx.binary("Greater", y, ctx.number(0, y))
        y = ctx.add(layers.Where(), is_inside, ctx.number(1, y), ctx.number(-1, y))
    return post_transformed(ctx, y)


@ml_operator("SVMClassifier")
def _svm_classifier(ctx: OnnxContext) -> Results:
    """Each pair of classes has a score, which if it is positive is a vote for the first."""
    classes, rho = len(class_labels(ctx)), numbers(ctx, "rho")
    if not (counts := numbers(ctx, "vectors_per_class", np.int64)).any():
        scores = _affine(ctx, rows(ctx), _matrix(ctx, "coefficients", classes), rho[:1])
        return best_label(ctx, scores), post_transformed(ctx, scores)
    dual = _matrix(ctx, "coefficients", classes - 1)
    if (len(counts), counts.sum(), 2 * len(rho)) != (classes, dual.shape[1], classes * len(dual)):
        raise ctx.malformed(f"has vectors or offsets that do not suit its {classes} classes")
    checked_size((len(rho), max(dual.shape[1], classes)))
    owners, weights = np.repeat(np.arange(classes), counts), []
    for i, j in itertools.combinations(range(classes), 2):
        weights.append(dual[j - 1] * (owners == i) + dual[i] * (owners == j))
    scores = _decisions(ctx, np.array(weights), rho)
    first, second = (np.eye(classes, dtype=np.float32)[:, x] for x in np.triu_indices(classes, 1))
    wins = ctx.cast(ctx.binary("Greater", scores, ctx.number(0, scores)), "float32")
    label = best_label(ctx, _affine(ctx, wins, first - second, second.sum(axis=1)))
    if len(slopes := numbers(ctx, "prob_a")):
        odds = ctx.binary("Sub", ctx.binary("Mul", scores, -slopes), numbers(ctx, "prob_b"))
        pairs = ctx.activation("BoundedReLu", ctx.activation("Sigmoid", odds), 1 - 1e-7, 1e-7)
        scores = ctx.add(layers.PairwiseCoupling(classes), pairs)
    elif classes == 2:
        scores = both_classes(ctx, scores)
    return label, post_transformed(ctx, scores)
