"""Elementwise functions, written once as terms that each fast backend renders.

A backend renders the operators in `OPERATORS` for the type of their arguments. Integer `div` rounds
towards zero, and it and `fmod` give 0 for a zero divisor. `maximum` and `minimum` keep a NaN.
Casts from float to integer round towards zero and saturate, with NaN as 0; between integers they
wrap. A shift of a signed number is defined only for counts within its width.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import TypeAlias

from edgepool.ops.immutable import immutable

OPERATORS = frozenset(
    "add sub mul div neg fmod pow maximum minimum abs less less_equal equal where "  # noqa: SIM905
    "and or xor not shift_left shift_right floor ceil round sqrt exp expm1 log log1p tanh erf "
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh".split()
)


@immutable
class Term:
    """An operator on terms and numbers, or a leaf: `x`, `y`, `z` and the parameters `a`, `b`.

    A number takes the type of the instruction's last argument.
    """

    operator: str
    arguments: tuple[Operand, ...] = ()

    def __add__(self, other: Operand) -> Term:
        return Term("add", (self, other))

    def __radd__(self, other: float) -> Term:
        return Term("add", (other, self))

    def __sub__(self, other: Operand) -> Term:
        return Term("sub", (self, other))

    def __mul__(self, other: Operand) -> Term:
        return Term("mul", (self, other))

    def __truediv__(self, other: Operand) -> Term:
        return Term("div", (self, other))

    def __rtruediv__(self, other: float) -> Term:
        return Term("div", (other, self))

    def __neg__(self) -> Term:
        return Term("neg", (self,))

    def __lt__(self, other: Operand) -> Term:
        return Term("less", (self, other))

    def __gt__(self, other: Operand) -> Term:
        return Term("less", (other, self))


Operand: TypeAlias = Term | float


@immutable
class Formula:
    """`kinds` lists the NumPy kinds of type that it takes: float, int, unsigned, bool."""

    term: Term
    arity: int
    kinds: str
    is_test: bool = False


def call(operator: str, *arguments: Operand) -> Term:
    assert operator in OPERATORS, operator
    return Term(operator, arguments)


def _formula(kinds: str, write: Callable[..., Term], is_test: bool = False) -> Formula:
    names = list(inspect.signature(write).parameters)
    arity = sum(name in "xyz" for name in names)
    return Formula(write(*map(Term, names)), arity, kinds, is_test)


def _plain(operator: str, arity: int, kinds: str, is_test: bool = False) -> Formula:
    return Formula(call(operator, *map(Term, "xyz"[:arity])), arity, kinds, is_test)


def _clamp(x: Term, low: Operand, high: Operand) -> Term:
    return call("minimum", call("maximum", x, low), high)


def _floored_remainder(x: Term, y: Term) -> Term:
    rest = call("fmod", x, y)
    opposite = call("or", call("and", rest < 0, y > 0), call("and", rest > 0, y < 0))
    return call("where", opposite, rest + y, rest)


def _tanh_gelu(x: Term) -> Term:
    """`x * (1 + tanh(u)) / 2` is `x * sigmoid(2 * u)`, which is quicker."""
    return x / (1 + call("exp", -((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))))


_F, _NUMBER, _BITS, _ANY = "f", "fiu", "iub", "fiub"

ACTIVATIONS = {
    "Linear": _formula(_F, lambda x, a, b: a * x + b),
    "Sigmoid": _formula(_F, lambda x: 1 / (1 + call("exp", -x))),
    "ReLu": _formula(_NUMBER, lambda x: call("maximum", x, 0)),
    "BoundedReLu": _formula(_F, lambda x, a, b: _clamp(x, b, a)),
    "SoftReLu": _formula(
        _F, lambda x: call("maximum", x, 0) + call("log1p", call("exp", -call("abs", x)))
    ),
    "LeakyReLu": _formula(_F, lambda x, a: call("where", x > 0, x, a * x)),
    "Abs": _plain("abs", 1, _NUMBER),
    "Sqrt": _plain("sqrt", 1, _F),
    "Square": _formula(_NUMBER, lambda x: x * x),
    "TanH": _formula(_F, lambda x, a, b: a * call("tanh", b * x)),
    "Elu": _formula(_F, lambda x, a: call("where", x < 0, a * call("expm1", x), x)),
    "HardSwish": _formula(_F, lambda x: x * _clamp(x + 3, 0, 6) * (1 / 6)),
    "Gelu": _formula(_F, lambda x: x * 0.5 * (1 + call("erf", x * math.sqrt(0.5)))),
    "Swish": _formula(_F, lambda x: x / (1 + call("exp", -x))),
    "HardSigmoid": _formula(_F, lambda x, a, b: _clamp(a * x + b, 0, 1)),
}
"""The functions that a GEMM or convolution can apply as it stores its result."""

FORMULAS = {
    **ACTIVATIONS,
    **{
        name: _plain(name.lower(), 1, _F)
        for name in (
            *("Floor", "Ceil", "Round", "Exp", "Log", "Expm1", "Log1p", "Erf", "Sin", "Cos", "Tan"),
            *("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
        )
    },
    "Rsqrt": _formula(_F, lambda x: 1 / call("sqrt", x)),
    "TanhGelu": _formula(_F, _tanh_gelu),
    "Neg": _plain("neg", 1, _NUMBER),
    "Not": _plain("not", 1, _BITS),
    "Sign": _formula(_NUMBER, lambda x: call("where", x > 0, 1, call("where", x < 0, -1, x))),
    "Add": _plain("add", 2, _NUMBER),
    "Sub": _plain("sub", 2, _NUMBER),
    "Mul": _plain("mul", 2, _NUMBER),
    "Div": _plain("div", 2, _NUMBER),
    "Maximum": _plain("maximum", 2, _NUMBER),
    "Minimum": _plain("minimum", 2, _NUMBER),
    "Power": _plain("pow", 2, _F),
    "SqDiff": _formula(_NUMBER, lambda x, y: (x - y) * (x - y)),
    "PRelu": _formula(_NUMBER, lambda x, y: call("where", x < 0, x * y, x)),
    "Fmod": _plain("fmod", 2, _NUMBER),
    "Mod": _formula(_NUMBER, _floored_remainder),
    "And": _plain("and", 2, _BITS),
    "Or": _plain("or", 2, _BITS),
    "Xor": _plain("xor", 2, _BITS),
    "ShiftLeft": _plain("shift_left", 2, "u"),
    "ShiftRight": _plain("shift_right", 2, "iu"),
    "Equal": _plain("equal", 2, _ANY, is_test=True),
    "Less": _plain("less", 2, _NUMBER, is_test=True),
    "LessOrEqual": _plain("less_equal", 2, _NUMBER, is_test=True),
    "Greater": _formula(_NUMBER, lambda x, y: x > y, is_test=True),
    "GreaterOrEqual": _formula(_NUMBER, lambda x, y: call("less_equal", y, x), is_test=True),
    "MulAdd": _formula("iu", lambda x, y, z: x * y + z),
    "Clamp": _formula("iu", lambda x, y, z: _clamp(x, y, z)),
    "RoundedProduct": _formula(_F, lambda x, y, z: call("round", x * y) + z),
    "RoundedQuotient": _formula(_F, lambda x, y, z: call("round", x / y) + z),
    "Where": _plain("where", 3, _ANY),
    "Cast": Formula(Term("x"), 1, _ANY),
}
"""Every elementwise function. `Cast` is the identity, as each result is converted to its type."""
