"""Operators that work element by element, and reductions."""

import functools
import math
from typing import Any

from edgepool.ops import layers
from edgepool.ops.layers.recurrent import SIGMOID
from edgepool.scheduler.importers.context import integers
from edgepool.scheduler.importers.tflite.subgraph import ACTIVATIONS, TfliteContext, operator

_CURVES = {
    **{name: activation for name, activation in ACTIVATIONS.items() if activation},
    "RELU_0_TO_1": layers.Activation("BoundedReLu", 1.0, 0.0),
    "LOGISTIC": SIGMOID,
    "ELU": layers.Activation("Elu", 1.0),
    "HARD_SWISH": layers.Activation("HardSwish"),
    **{name.upper(): layers.Activation(name) for name in ("Abs", "Sqrt", "Square")},
}
_UNARY = ("EXP", "LOG", "SIN", "COS", "NEG", "SIGN", "FLOOR", "CEIL", "ROUND", "RSQRT")
_BINARY = {
    "MAXIMUM": "Maximum",
    "MINIMUM": "Minimum",
    "POW": "Power",
    "PRELU": "PRelu",
    "SQUARED_DIFFERENCE": "SqDiff",
    "FLOOR_MOD": "Mod",
    "EQUAL": "Equal",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "BITWISE_XOR": "Xor",
    "RIGHT_SHIFT": "ShiftRight",
    "ADD_N": "Add",
}
_REDUCTIONS: dict[str, Any] = {
    "SUM": "Sum",
    "MEAN": "Mean",
    "REDUCE_PROD": "Product",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_ANY": "Max",
    "REDUCE_ALL": "Min",
}


@operator("QUANTIZE", "DEQUANTIZE")
def _convert(ctx: TfliteContext) -> str:
    return ctx.stored(ctx.real(0))


@operator("CAST")
def _cast(ctx: TfliteContext) -> str:
    """A complex number gives its real part."""
    output = ctx.output()
    output.check_type()
    is_complex = ctx.tensor(0).dtype == "complex64"
    return ctx.cast(_complex_part(ctx, 0) if is_complex else ctx.raw(0), output.dtype)


@operator(*_CURVES)
def _curve(ctx: TfliteContext) -> str:
    return ctx.stored(ctx.add(_CURVES[ctx.kind], ctx.real(0)))


@operator("LEAKY_RELU")
def _leaky(ctx: TfliteContext) -> str:
    return ctx.stored(ctx.activation("LeakyReLu", ctx.real(0), ctx.options("LeakyRelu").Alpha()))


@operator("GELU")
def _gelu(ctx: TfliteContext) -> str:
    return ctx.stored(
        ctx.unary("TanhGelu" if ctx.options("Gelu").Approximate() else "Gelu", ctx.real(0))
    )


@operator(*_UNARY, "LOGICAL_NOT")
def _unary(ctx: TfliteContext) -> str:
    return ctx.stored(ctx.unary(ctx.kind.removeprefix("LOGICAL_").title(), ctx.real(0)))


@operator("ADD", "SUB", "MUL", "DIV")
def _arithmetic(ctx: TfliteContext) -> str:
    name = ctx.kind.title()
    return ctx.stored(ctx.binary(name, ctx.real(0), ctx.real(1)), ctx.options(name))


@operator(*_BINARY)
def _binary(ctx: TfliteContext) -> str:
    operands = [ctx.real(place) for place in range(len(ctx.inputs))]
    return ctx.stored(functools.reduce(functools.partial(ctx.binary, _BINARY[ctx.kind]), operands))


@operator("NOT_EQUAL")
def _not_equal(ctx: TfliteContext) -> str:
    return ctx.unary("Not", ctx.binary("Equal", ctx.real(0), ctx.real(1)))


@operator("FLOOR_DIV")
def _floored_quotient(ctx: TfliteContext) -> str:
    x, y = ctx.raw(0), ctx.raw(1)
    if ctx.tensor(0).dtype.startswith("float"):
        return ctx.unary("Floor", ctx.binary("Div", x, y))
    return ctx.binary("Div", ctx.binary("Sub", x, ctx.binary("Mod", x, y)), y)


@operator("ATAN2")
def _angle(ctx: TfliteContext) -> str:
    y, x = ctx.raw(0), ctx.raw(1)
    zero, pi = ctx.number(0, x), ctx.number(math.pi, x)
    below = ctx.binary("Less", y, zero)
    turn = ctx.add(layers.Where(), below, ctx.number(-math.pi, x), pi)
    turn = ctx.add(layers.Where(), ctx.binary("Less", x, zero), turn, zero)
    slope = ctx.add(layers.Where(), ctx.binary("Equal", y, zero), zero, ctx.binary("Div", y, x))
    return ctx.binary("Add", ctx.unary("Atan", slope), turn)


@operator("SELECT", "SELECT_V2")
def _select(ctx: TfliteContext) -> str:
    condition, rank = ctx.raw(0), len(ctx.tensor(1).shape)
    if ctx.kind == "SELECT" and len(ctx.tensor(0).shape) == 1 < rank:
        condition = ctx.reshape(condition, -1, *[1] * (rank - 1))
    return ctx.stored(ctx.add(layers.Where(), condition, ctx.real(1), ctx.real(2)))


@operator(*_REDUCTIONS)
def _reduce(ctx: TfliteContext) -> str:
    layer = layers.Reduce(_REDUCTIONS[ctx.kind], (), ctx.options("Reducer").KeepDims(), False)
    return ctx.stored(ctx.add(layer, ctx.real(0), ctx.raw(1)))


@operator("ARG_MAX", "ARG_MIN")
def _arg_reduce(ctx: TfliteContext) -> str:
    (axis,) = ctx.axes(1)
    function: Any = ctx.kind.removeprefix("ARG_").title()
    dtype: Any = ctx.output().dtype
    return ctx.add(layers.ArgMinMax(function, axis, dtype), ctx.raw(0))


@operator("CUMSUM")
def _running_sum(ctx: TfliteContext) -> str:
    options = ctx.options("Cumsum")
    layer = layers.Cumulative("Sum", options.Exclusive(), options.Reverse())
    return ctx.stored(ctx.add(layer, ctx.real(0), ctx.raw(1)))


@operator("RFFT2D")
def _fourier(ctx: TfliteContext) -> str:
    """A complex tensor has its real and imaginary parts on a further axis."""
    y = ctx.add(layers.Stack(-1), ctx.raw(0))
    y = ctx.add(layers.Fourier(one_sided=True), y, integers(-2), ctx.entry(ctx.raw(1), 1))
    return ctx.add(layers.Fourier(), y, integers(-3), ctx.entry(ctx.raw(1), 0))


def _complex_part(ctx: TfliteContext, part: int) -> str:
    return ctx.entry(ctx.subgraph.stored(ctx.inputs[0]), part, -1)


@operator("COMPLEX_ABS", "REAL", "IMAG")
def _part(ctx: TfliteContext) -> str:
    real, imaginary = _complex_part(ctx, 0), _complex_part(ctx, 1)
    if ctx.kind != "COMPLEX_ABS":
        return real if ctx.kind == "REAL" else imaginary
    squares = (ctx.activation("Square", part) for part in (real, imaginary))
    return ctx.activation("Sqrt", ctx.binary("Add", *squares))
