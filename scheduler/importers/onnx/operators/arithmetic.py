"""Operators that work element by element, and reductions."""

import functools
import math
from typing import Any

from edgepool.ops import layers
from edgepool.scheduler.importers.onnx.scope import NodeSite, operator
from edgepool.scheduler.importers.onnx.values import computed, dtype_of
from edgepool.scheduler.importers.site import NotSupported, Results, integers

_RENAMED = {
    "Pow": "Power",
    "Max": "Maximum",
    "Min": "Minimum",
    "Sum": "Add",
    "Mean": "Add",
}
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


def activation_named(name: str, alpha: float | None, beta: float | None) -> layers.Activation:
    if name not in _ACTIVATIONS:
        raise NotSupported(f"with the activation {name}")
    usual = layers.Activation(*_ACTIVATIONS[name])  # type: ignore[arg-type]
    a, b = usual.a if alpha is None else alpha, usual.b if beta is None else beta
    return layers.Activation(usual.function, a, b)


@operator(*_ACTIVATIONS)
def _activation(site: NodeSite) -> str:
    activation = activation_named(site.kind, site.attribute("alpha"), site.attribute("beta"))
    return site.add(activation, *site.inputs)


@operator("Gelu")
def _gelu(site: NodeSite) -> str:
    if site.attribute("approximate") == "tanh":
        return site.unary("TanhGelu", *site.inputs)
    return site.activation("Gelu", site.input(0))


@operator("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "PRelu")
@operator("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
@operator("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _binary(site: NodeSite) -> str:
    operation = _RENAMED.get(site.kind, site.kind.removeprefix("Bitwise"))
    y = functools.reduce(functools.partial(site.binary, operation), site.inputs)
    return site.activation("Linear", y, 1 / len(site.inputs)) if site.kind == "Mean" else y


@operator("Mod")
def _remainder(site: NodeSite) -> str:
    return site.binary("Fmod" if site.attribute("fmod") else "Mod", *site.inputs)


@operator("BitShift")
def _shift(site: NodeSite) -> str:
    return site.binary(f"Shift{site.attribute('direction').title()}", *site.inputs)


@operator("Erf", "Exp", "Expm1", "Log", "Log1p", "Neg", "Sign", "Floor", "Ceil", "Round")
@operator("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
@operator("Not", "BitwiseNot")
def _unary(site: NodeSite) -> str:
    return site.unary(site.kind.removeprefix("Bitwise"), *site.inputs)


@operator("Reciprocal")
def _reciprocal(site: NodeSite) -> str:
    return site.binary("Div", site.number(1, site.input(0)), site.input(0))


@operator("IsNaN")
def _is_nan(site: NodeSite) -> str:
    return site.unary("Not", site.binary("Equal", site.input(0), site.input(0)))


@operator("IsInf")
def _is_infinite(site: NodeSite) -> str:
    x, tests = site.input(0), []
    for name, value in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        sought = value if site.attribute(name, 1) else math.nan
        tests.append(site.binary("Equal", x, site.number(sought, x)))
    return site.binary("Or", *tests)


@operator("Clip")
def _clip(site: NodeSite) -> str:
    if site.opset >= 11:
        return site.add(layers.Clip(), *site.inputs)
    bounds = site.attribute("max", math.inf), site.attribute("min", -math.inf)
    return site.activation("BoundedReLu", site.input(0), *bounds)


@operator("Where")
def _where(site: NodeSite) -> str:
    return site.add(layers.Where(), *site.inputs)


@operator("Cast")
def _cast(site: NodeSite) -> str:
    return site.cast(site.input(0), computed(dtype_of(site.attribute("to"))))


@operator("CastLike")
def _cast_like(site: NodeSite) -> str:
    return site.add(layers.Cast(), *site.inputs)


def _reduced(site: NodeSite, function: Any, x: str, keepdims: bool | None = None) -> str:
    keepdims = bool(site.attribute("keepdims", 1)) if keepdims is None else keepdims
    empty_is_all = not site.attribute("noop_with_empty_axes")
    layer = layers.Reduce(function, site.attribute("axes", ()), keepdims, empty_is_all)
    return site.add(layer, x, site.input(1))


@operator("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
@operator("ReduceL1", "ReduceL2", "ReduceSumSquare")
def _reduce(site: NodeSite) -> str:
    function = site.kind.removeprefix("Reduce")
    return _reduced(site, "Product" if function == "Prod" else function, site.input(0))


@operator("ReduceLogSum")
def _log_sum(site: NodeSite) -> str:
    return site.unary("Log", _reduced(site, "Sum", site.input(0)))


@operator("ReduceLogSumExp")
def _log_sum_exp(site: NodeSite) -> str:
    """Measured from the largest element, so that nothing overflows, unless that is infinite."""
    x = site.input(0)
    largest = _reduced(site, "Max", x, keepdims=True)
    finite = site.binary("Less", site.activation("Abs", largest), site.number(math.inf, x))
    base = site.add(layers.Where(), finite, largest, site.number(0, x))
    total = _reduced(site, "Sum", site.unary("Exp", site.binary("Sub", x, base)))
    return site.binary("Add", site.unary("Log", total), _reduced(site, "Max", base))


@operator("ArgMax", "ArgMin")
def _arg_reduce(site: NodeSite) -> str:
    layer = layers.ArgMinMax(
        "Max" if site.kind == "ArgMax" else "Min",
        site.attribute("axis", 0),
        "int64",
        bool(site.attribute("keepdims", 1)),
        bool(site.attribute("select_last_index")),
    )
    return site.add(layer, *site.inputs)


@operator("CumSum", "CumProd")
def _cumulative(site: NodeSite) -> str:
    flags = bool(site.attribute("exclusive")), bool(site.attribute("reverse"))
    layer = layers.Cumulative("Sum" if site.kind == "CumSum" else "Product", *flags)
    return site.add(layer, *site.inputs)


@operator("TopK")
def _top_k(site: NodeSite) -> Results:
    layer = layers.TopK(site.attribute("axis", -1), bool(site.attribute("largest", 1)))
    return site.add_many(layer, 2, site.input(0), site.listed("k", 1))


@operator("Einsum")
def _einsum(site: NodeSite) -> str:
    return site.add(layers.Einsum(site.attribute("equation")), *site.inputs)


@operator("DFT")
def _fourier(site: NodeSite) -> str:
    layer = layers.Fourier(bool(site.attribute("inverse")), bool(site.attribute("onesided")))
    axis = site.input(2) or integers(site.attribute("axis", 1 if site.opset < 20 else -2))
    return site.add(layer, site.input(0), axis, site.input(1))


@operator("STFT")
def _short_time_fourier(site: NodeSite) -> str:
    signal, step, window, length = map(site.input, range(4))
    if not window and not length:
        raise site.malformed("has neither a window nor a frame length")
    frames = site.add(layers.Frames(), signal, step, length or site.add(layers.ShapeOf(), window))
    frames = site.binary("Mul", frames, site.reshape(window, -1, 1)) if window else frames
    return site.add(layers.Fourier(False, bool(site.attribute("onesided", 1))), frames, integers(2))
