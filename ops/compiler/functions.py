"""The specification of each elementwise function, in plain NumPy."""

import math
from collections.abc import Callable

import numpy as np

from edgepool.ops.compiler.tensor import Array, DType

_erf = np.vectorize(math.erf, otypes=[np.float64])


def cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    whole = np.trunc(np.nan_to_num(x.astype(np.float64)))
    low, high = whole <= limits.min, whole >= limits.max
    result = np.where(low | high, 0, whole).astype(dtype)
    result[low], result[high] = limits.min, limits.max
    return result


def _divide(x: Array, y: Array) -> Array:
    quotient: Array = x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y
    return quotient


_WITH_PARAMETERS: dict[str, Callable[[Array, float, float], Array]] = {
    "Linear": lambda x, a, b: a * x + b,
    "BoundedReLu": lambda x, a, b: np.minimum(a, np.maximum(b, x)),
    "LeakyReLu": lambda x, a, b: np.where(x > 0, x, a * x),
    "TanH": lambda x, a, b: a * np.tanh(b * x),
    "Elu": lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)),
    "HardSigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
}

_PLAIN: dict[str, Callable[..., Array]] = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "ReLu": lambda x: np.maximum(0, x),
    "SoftReLu": lambda x: np.logaddexp(0, x),
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Square": np.square,
    "HardSwish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "Gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Exp": np.exp,
    "Log": np.log,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "TanhGelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "Erf": _erf,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Neg": np.negative,
    "Not": np.invert,
    "Sign": np.sign,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Power": np.float_power,
    "SqDiff": lambda x, y: np.square(x - y),
    "PRelu": lambda x, y: np.where(x < 0, x * y, x),
    "Fmod": np.fmod,
    "Mod": np.mod,
    "And": np.bitwise_and,
    "Or": np.bitwise_or,
    "Xor": np.bitwise_xor,
    "ShiftLeft": np.left_shift,
    "ShiftRight": np.right_shift,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "MulAdd": lambda x, y, z: x * y + z,
    "Clamp": lambda x, y, z: np.minimum(np.maximum(x, y), z),
    "RoundedProduct": lambda x, y, z: np.rint(x * y) + z,
    "RoundedQuotient": lambda x, y, z: np.rint(x / y) + z,
    "Where": np.where,
    "Cast": np.asarray,
}

UNWIDENED = frozenset({"RoundedProduct", "RoundedQuotient"})
"""These decide the bytes of a quantised tensor, so they round as their own type does."""


def apply(function: str, arguments: list[Array], a: float, b: float) -> Array:
    if function in _WITH_PARAMETERS:
        return np.asarray(_WITH_PARAMETERS[function](arguments[0], a, b))
    return np.asarray(_PLAIN[function](*arguments))
