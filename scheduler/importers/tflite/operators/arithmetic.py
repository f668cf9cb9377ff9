"""Operators that work element by element, and reductions."""

import functools
import math
from typing import Any

from edgepool.ops import layers
from edgepool.ops.layers.recurrent import SIGMOID
from edgepool.scheduler.importers.site import NotSupported, integers
from edgepool.scheduler.importers.tflite.subgraph import (
    ACTIVATIONS,
    OperatorSite,
    operator,
)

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
def _convert(site: OperatorSite) -> str:
    return site.stored(site.real(0))


@operator("CAST")
def _cast(site: OperatorSite) -> str:
    output = site.output()
    output.check_type()
    return site.cast(site.raw(0), "float32" if output.dtype == "float16" else output.dtype)


@operator(*_CURVES)
def _curve(site: OperatorSite) -> str:
    return site.stored(site.add(_CURVES[site.kind], site.real(0)))


@operator("LEAKY_RELU")
def _leaky(site: OperatorSite) -> str:
    return site.stored(
        site.activation("LeakyReLu", site.real(0), site.options("LeakyRelu").Alpha())
    )


@operator("GELU")
def _gelu(site: OperatorSite) -> str:
    return site.stored(
        site.unary("TanhGelu" if site.options("Gelu").Approximate() else "Gelu", site.real(0))
    )


@operator(*_UNARY, "LOGICAL_NOT")
def _unary(site: OperatorSite) -> str:
    return site.stored(site.unary(site.kind.removeprefix("LOGICAL_").title(), site.real(0)))


@operator("ADD", "SUB", "MUL", "DIV")
def _arithmetic(site: OperatorSite) -> str:
    name = site.kind.title()
    return site.stored(site.binary(name, site.real(0), site.real(1)), site.options(name))


@operator(*_BINARY)
def _binary(site: OperatorSite) -> str:
    operands = [site.real(place) for place in range(len(site.inputs))]
    return site.stored(
        functools.reduce(functools.partial(site.binary, _BINARY[site.kind]), operands)
    )


@operator("NOT_EQUAL")
def _not_equal(site: OperatorSite) -> str:
    return site.unary("Not", site.binary("Equal", site.real(0), site.real(1)))


@operator("FLOOR_DIV")
def _floored_quotient(site: OperatorSite) -> str:
    x, y = site.raw(0), site.raw(1)
    if site.tensor(0).dtype.startswith("float"):
        return site.unary("Floor", site.binary("Div", x, y))
    return site.binary("Div", site.binary("Sub", x, site.binary("Mod", x, y)), y)


@operator("ATAN2")
def _angle(site: OperatorSite) -> str:
    y, x = site.raw(0), site.raw(1)
    zero, pi = site.number(0, x), site.number(math.pi, x)
    below = site.binary("Less", y, zero)
    turn = site.add(layers.Where(), below, site.number(-math.pi, x), pi)
    turn = site.add(layers.Where(), site.binary("Less", x, zero), turn, zero)
    slope = site.add(layers.Where(), site.binary("Equal", y, zero), zero, site.binary("Div", y, x))
    return site.binary("Add", site.unary("Atan", slope), turn)


@operator("SELECT", "SELECT_V2")
def _select(site: OperatorSite) -> str:
    condition, rank = site.raw(0), len(site.tensor(1).shape)
    if site.kind == "SELECT" and len(site.tensor(0).shape) == 1 < rank:
        condition = site.reshape(condition, -1, *[1] * (rank - 1))
    return site.stored(site.add(layers.Where(), condition, site.real(1), site.real(2)))


@operator(*_REDUCTIONS)
def _reduce(site: OperatorSite) -> str:
    layer = layers.Reduce(_REDUCTIONS[site.kind], (), site.options("Reducer").KeepDims(), False)
    return site.stored(site.add(layer, site.real(0), site.raw(1)))


@operator("ARG_MAX", "ARG_MIN")
def _arg_reduce(site: OperatorSite) -> str:
    if (axis := site.builder.constants.get(site.raw(1))) is None:
        raise NotSupported("along an axis that is not constant")
    function: Any = site.kind.removeprefix("ARG_").title()
    dtype: Any = site.output().dtype
    return site.add(layers.ArgMinMax(function, int(axis.item()), dtype), site.raw(0))


@operator("CUMSUM")
def _running_sum(site: OperatorSite) -> str:
    options = site.options("Cumsum")
    layer = layers.Cumulative("Sum", options.Exclusive(), options.Reverse())
    return site.stored(site.add(layer, site.real(0), site.raw(1)))


@operator("RFFT2D")
def _fourier(site: OperatorSite) -> str:
    """A complex tensor has its real and imaginary parts on a further axis."""
    y = site.add(layers.Stack(-1), site.raw(0))
    y = site.add(layers.Fourier(one_sided=True), y, integers(-2), site.entry(site.raw(1), 1))
    return site.add(layers.Fourier(), y, integers(-3), site.entry(site.raw(1), 0))


@operator("COMPLEX_ABS", "REAL", "IMAG")
def _part(site: OperatorSite) -> str:
    pairs = site.subgraph.stored(site.inputs[0])
    real, imaginary = (site.entry(pairs, part, -1) for part in (0, 1))
    if site.kind != "COMPLEX_ABS":
        return real if site.kind == "REAL" else imaginary
    squares = (site.activation("Square", part) for part in (real, imaginary))
    return site.activation("Sqrt", site.binary("Add", *squares))
