"""Operators that work element by element, and reductions."""

import functools
import math
from typing import Any

from edgepool.ops import layers
from edgepool.scheduler.importers.context import Results, UnsupportedForm, integers
from edgepool.scheduler.importers.onnx.scope import NONSTANDARD, OnnxContext, operator
from edgepool.scheduler.importers.onnx.values import dtype_of

_RENAMED = {"Pow": "Power", "Max": "Maximum", "Min": "Minimum", "Sum": "Add", "Mean": "Add"}
_ACTIVATIONS = {
    "Relu": ("ReLu",),
    "Sigmoid": ("Sigmoid",),
    "Sqrt": ("Sqrt",),
    "Abs": ("Abs",),
    "HardSwish": ("HardSwish",),
    "Softplus": ("SoftReLu",),
    "Tanh": ("TanH", 1.0, 1.0),
    "LeakyRelu": ("LeakyReLu", 0.01),
    "Elu": ("Elu", 1.0),
    "HardSigmoid": ("HardSigmoid", 0.2, 0.5),
}
_RETIRED_ACTIVATIONS = {"Affine": ("Linear", 1.0), "ScaledTanh": ("TanH", 1.0, 1.0)}


def activation_named(name: str, alpha: float | None, beta: float | None) -> layers.Activation:
    if not (known := (_ACTIVATIONS | _RETIRED_ACTIVATIONS).get(name)):
        raise UnsupportedForm(f"with the activation {name}")
    usual = layers.Activation(*known)  # type: ignore[arg-type]
    a, b = usual.a if alpha is None else float(alpha), usual.b if beta is None else float(beta)
    return layers.Activation(usual.function, a, b)


def activated(ctx: OnnxContext, name: str, x: str, prefix: str = "") -> str:
    """Applies an activation whose parameters are the attributes that start with `prefix`."""

    def given(parameter: str, default: float | None = None) -> Any:
        return ctx.attribute(prefix + parameter, default)

    match name:
        case "Selu":
            y = ctx.activation("Elu", x, given("alpha", 1.6732632))
            return ctx.activation("Linear", y, given("gamma", 1.050701))
        case "Softsign":
            return ctx.binary("Div", x, ctx.activation("Linear", ctx.activation("Abs", x), 1, 1))
        case "ThresholdedRelu":
            above = ctx.binary("Greater", x, ctx.number(given("alpha", 1.0), x))
            return ctx.add(layers.Where(), above, x, ctx.number(0, x))
        case "ParametricSoftplus":
            y = ctx.activation("SoftReLu", ctx.activation("Linear", x, given("beta", 1.0)))
            return ctx.activation("Linear", y, given("alpha", 1.0))
    return ctx.add(activation_named(name, given("alpha"), given("beta")), x)


@operator(*_ACTIVATIONS)
@NONSTANDARD.register(*_RETIRED_ACTIVATIONS, "ThresholdedRelu", "ParametricSoftplus")
def _activation(ctx: OnnxContext) -> str:
    return activated(ctx, ctx.kind, ctx.input(0))


@operator("Gelu")
def _gelu(ctx: OnnxContext) -> str:
    if ctx.attribute("approximate") == "tanh":
        return ctx.unary("TanhGelu", *ctx.inputs)
    return ctx.activation("Gelu", ctx.input(0))


@operator("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "PRelu")
@operator("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
@operator("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _binary(ctx: OnnxContext) -> str:
    operation = _RENAMED.get(ctx.kind, ctx.kind.removeprefix("Bitwise"))
    y = functools.reduce(functools.partial(ctx.binary, operation), ctx.inputs)
    return ctx.activation("Linear", y, 1 / len(ctx.inputs)) if ctx.kind == "Mean" else y


@operator("Mod")
def _remainder(ctx: OnnxContext) -> str:
    return ctx.binary("Fmod" if ctx.attribute("fmod") else "Mod", *ctx.inputs)


@operator("BitShift")
def _shift(ctx: OnnxContext) -> str:
    return ctx.binary(f"Shift{ctx.attribute('direction').title()}", *ctx.inputs)


@operator("Erf", "Exp", "Expm1", "Log", "Log1p", "Neg", "Sign", "Floor", "Ceil", "Round")
@operator("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
@operator("Not", "BitwiseNot")
def _unary(ctx: OnnxContext) -> str:
    return ctx.unary(ctx.kind.removeprefix("Bitwise"), *ctx.inputs)


@operator("Reciprocal")
def _reciprocal(ctx: OnnxContext) -> str:
    return ctx.binary("Div", ctx.number(1, ctx.input(0)), ctx.input(0))


@operator("IsNaN")
def _is_nan(ctx: OnnxContext) -> str:
    return ctx.unary("Not", ctx.binary("Equal", ctx.input(0), ctx.input(0)))


@operator("IsInf")
def _is_infinite(ctx: OnnxContext) -> str:
    x, tests = ctx.input(0), []
    for name, value in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        sought = value if ctx.attribute(name, 1) else math.nan
        tests.append(ctx.binary("Equal", x, ctx.number(sought, x)))
    return ctx.binary("Or", *tests)


@operator("Clip")
def _clip(ctx: OnnxContext) -> str:
    if ctx.opset >= 11:
        return ctx.add(layers.Clip(), *ctx.inputs)
    bounds = ctx.attribute("max", math.inf), ctx.attribute("min", -math.inf)
    return ctx.activation("BoundedReLu", ctx.input(0), *bounds)


@operator("Where")
def _where(ctx: OnnxContext) -> str:
    return ctx.add(layers.Where(), *ctx.inputs)


@operator("Cast")
def _cast(ctx: OnnxContext) -> str:
    return ctx.cast(ctx.input(0), dtype_of(ctx.attribute("to")))


@operator("CastLike")
def _cast_like(ctx: OnnxContext) -> str:
    return ctx.add(layers.Cast(), *ctx.inputs)


def _reduced(ctx: OnnxContext, function: Any, x: str, keepdims: bool | None = None) -> str:
    keepdims = bool(ctx.attribute("keepdims", 1)) if keepdims is None else keepdims
    empty_is_all = not ctx.attribute("noop_with_empty_axes")
    layer = layers.Reduce(function, ctx.attribute("axes", ()), keepdims, empty_is_all)
    return ctx.add(layer, x, ctx.input(1))


@operator("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
@operator("ReduceL1", "ReduceL2", "ReduceSumSquare")
def _reduce(ctx: OnnxContext) -> str:
    function = ctx.kind.removeprefix("Reduce")
    return _reduced(ctx, "Product" if function == "Prod" else function, ctx.input(0))


@operator("ReduceLogSum")
def _log_sum(ctx: OnnxContext) -> str:
    return ctx.unary("Log", _reduced(ctx, "Sum", ctx.input(0)))


@operator("ReduceLogSumExp")
def _log_sum_exp(ctx: OnnxContext) -> str:
    """Subtracts the largest element first, if it is finite, so that no exponential overflows."""
    x = ctx.input(0)
    largest = _reduced(ctx, "Max", x, keepdims=True)
    finite = ctx.binary("Less", ctx.activation("Abs", largest), ctx.number(math.inf, x))
    base = ctx.add(layers.Where(), finite, largest, ctx.number(0, x))
    total = _reduced(ctx, "Sum", ctx.unary("Exp", ctx.binary("Sub", x, base)))
    return ctx.binary("Add", ctx.unary("Log", total), _reduced(ctx, "Max", base))


@operator("ArgMax", "ArgMin")
def _arg_reduce(ctx: OnnxContext) -> str:
    layer = layers.ArgMinMax(
        "Max" if ctx.kind == "ArgMax" else "Min",
        ctx.attribute("axis", 0),
        "int64",
        bool(ctx.attribute("keepdims", 1)),
        bool(ctx.attribute("select_last_index")),
    )
    return ctx.add(layer, *ctx.inputs)


@operator("CumSum", "CumProd")
def _cumulative(ctx: OnnxContext) -> str:
    flags = bool(ctx.attribute("exclusive")), bool(ctx.attribute("reverse"))
    layer = layers.Cumulative("Sum" if ctx.kind == "CumSum" else "Product", *flags)
    return ctx.add(layer, *ctx.inputs)


@operator("TopK")
def _top_k(ctx: OnnxContext) -> Results:
    layer = layers.TopK(ctx.attribute("axis", -1), bool(ctx.attribute("largest", 1)))
    return ctx.add_many(layer, 2, ctx.input(0), ctx.listed("k", 1))


@operator("Einsum")
def _einsum(ctx: OnnxContext) -> str:
    return ctx.add(layers.Einsum(ctx.attribute("equation")), *ctx.inputs)


@operator("DFT")
def _fourier(ctx: OnnxContext) -> str:
    layer = layers.Fourier(bool(ctx.attribute("inverse")), bool(ctx.attribute("onesided")))
    axis = ctx.input(2) or integers(ctx.attribute("axis", 1 if ctx.opset < 20 else -2))
    return ctx.add(layer, ctx.input(0), axis, ctx.input(1))


@operator("STFT")
def _short_time_fourier(ctx: OnnxContext) -> str:
    signal, step, window, length = map(ctx.input, range(4))
    if not window and not length:
        raise ctx.malformed("has neither a window nor a frame length")
    frames = ctx.add(layers.Frames(), signal, step, length or ctx.add(layers.ShapeOf(), window))
    frames = ctx.binary("Mul", frames, ctx.reshape(window, -1, 1)) if window else frames
    return ctx.add(layers.Fourier(False, bool(ctx.attribute("onesided", 1))), frames, integers(2))
