"""Transcendental functions on float32 vectors, to a few units in the last place.

`erf` and `one_plus_exp_of_minus` also take halves.

The polynomials are fitted here, at compile time, to the functions that they stand for.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.polynomial import Chebyshev, Polynomial

from edgepool.ops.neon.jit.simd import Cell, when
from edgepool.ops.neon.jit.value import (
    HALF,
    ROUNDER,
    Value,
    as_type,
    at_least,
    call_llvm,
    clamp,
    convert,
    fma,
    operate,
    reinterpret,
    whole,
)

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**12) / 2**12  # Short enough that its multiples are exact.
_MANTISSA_BITS, _BIAS = 23, 127
_SIGN = -(2**31)
_SMALLEST_NORMAL = 2.0**-126

where = functools.partial(operate, "where")
equal = functools.partial(operate, "equal")


def _fit(function: Callable[[Any], Any], low: float, high: float, degree: int) -> list[float]:
    fitted = Chebyshev.interpolate(function, degree, domain=[low, high])
    return [float(c) for c in fitted.convert(kind=Polynomial).coef]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = as_type(coefficients[-1], x.kind)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _bits(x: Value) -> Value:
    return reinterpret(x, x.like(types.int32))


def _from_bits(bits: Value) -> Value:
    return reinterpret(bits, bits.like(types.float32))


def _two_to(n: Value) -> Value:
    return _from_bits((n + _BIAS) << _MANTISSA_BITS)


def _near_zero_expm1(r: Value) -> Value:
    """`expm1(r) / r`, within half of ln 2 from zero."""
    return _polynomial(r, _fit(lambda r: np.expm1(r) / r, -0.35, 0.35, 5))


def _split_exp(x: Value) -> tuple[Value, Value]:
    """`(m, n)` with `exp(x) = m * 2**n`."""
    shifted = fma(x, 1 / _LN2, ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, _LN2_HIGH - _LN2, fma(n, -_LN2_HIGH, x))
    return fma(_near_zero_expm1(r), r, 1), _bits(shifted) - int(np.float32(ROUNDER).view(np.int32))


def _scaled(mantissa: Value, n: Value) -> Value:
    """`mantissa * 2**n`, by two factors so that it overflows and underflows correctly."""
    half = n >> 1
    return mantissa * _two_to(half) * _two_to(n - half)


def exp(x: Value) -> Value:
    return _scaled(*_split_exp(clamp(x, -105, 89)))


def exp_of_negative(x: Value) -> Value:
    """A quicker `exp` for `x <= 0`. A result that would be subnormal is 0."""
    mantissa, n = _split_exp(at_least(x, -88))
    return mantissa * _two_to(n)


def one_plus_exp_of_minus(x: Value) -> Value:
    """`1 + exp(-x)`, the divisor of a sigmoid, in half the instructions that `exp` takes.

    The sum hides an underflow, so one power of two serves: it is 0 at one bound of `x`, and
    infinite at the other.
    """
    is_half = x.element == HALF
    low, high, degree = (-11, 10.3, 2) if is_half else (-88.7, 88, 4)
    bits, bias, integer = (10, 15, types.int16) if is_half else (_MANTISSA_BITS, _BIAS, types.int32)
    x, rounder = clamp(x, low, high), 1.5 * 2**bits + bias
    shifted = fma(x, -1 / _LN2, rounder)
    r = fma(x, -1 / _LN2, rounder - shifted)
    mantissa = _polynomial(r, [1, *_fit(lambda r: np.expm1(r * _LN2) / r, -0.5, 0.501, degree)])
    return fma(mantissa, reinterpret(reinterpret(shifted, x.like(integer)) << bits, x.kind), 1)


def expm1(x: Value) -> Value:
    return where(operate("abs", x) < 0.34, x * _near_zero_expm1(x), exp(x) - 1)


def _split_normal(x: Value) -> tuple[Value, Value]:
    """`(n, l)` with `log(x) = n * ln 2 + l`, for a positive, finite and normal `x`."""
    n = (_bits(x) - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> _MANTISSA_BITS
    f = _from_bits(_bits(x) - (n << _MANTISSA_BITS)) - 1
    tail = _polynomial(f, _fit(lambda f: (np.log1p(f) - f) / f**2, -0.293, 0.415, 8))
    return convert(n, types.float32), fma(f * f, tail, f)


def _split_log(x: Value) -> tuple[Value, Value]:
    subnormal = x < _SMALLEST_NORMAL
    n, rest = _split_normal(where(subnormal, x * 2.0**24, x))
    return where(subnormal, n - 24, n), rest


def log(x: Value) -> Value:
    n, rest = _split_log(x)
    special = where(equal(x, 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), fma(n, _LN2, rest), special)


def log1p(x: Value) -> Value:
    """`log(1 + x)`, times a quotient that corrects for the rounding of `1 + x`."""
    rounded = x + 1
    return where(equal(rounded, 1) | equal(x, math.inf), x, log(rounded) * (x / (rounded - 1)))


def power(x: Value, y: Value) -> Value:
    """C's `powf`, with a fast path for vectors of positive bases and normal results."""
    exponent, rest = _split_normal(x)
    log2_rest = rest * (1 / _LN2)
    shifted = fma(y, exponent + log2_rest, ROUNDER)
    n = shifted - ROUNDER
    r = fma(y, log2_rest, fma(y, exponent, -n)) * _LN2
    result = Cell(
        _from_bits(_bits(fma(_near_zero_expm1(r), r, 1)) + (_bits(shifted) << _MANTISSA_BITS))
    )
    ordinary = (x >= _SMALLEST_NORMAL) & (x < math.inf) & (operate("abs", n) < 125)
    all_ordinary = call_llvm("llvm.vector.reduce.and", types.boolean, [ordinary], ordinary.kind)
    with when(operate("not", all_ordinary), likely=False):
        result.value = _any_power(x, y)
    return result.value


def _any_power(x: Value, y: Value) -> Value:
    """`powf` with all its special cases, such as a negative base with a whole exponent."""
    size = operate("abs", x)
    exponent, rest = _split_log(size)
    log2_rest = rest * (1 / _LN2)
    estimate = y * (exponent + log2_rest)
    n = operate("round", clamp(where(equal(estimate, estimate), estimate, 0), -152, 130))
    r = clamp(fma(y, log2_rest, fma(y, exponent, -n)) * _LN2, -0.4, 0.4)
    result = _scaled(fma(_near_zero_expm1(r), r, 1), whole(n))
    unbounded = equal(size, 0) | equal(size, math.inf) | equal(operate("abs", y), math.inf)
    result = where(unbounded, where((size > 1) ^ (y < 0), math.inf, as_type(0, x.kind)), result)
    is_whole = equal(operate("round", y), y)
    is_odd = is_whole & operate("not", equal(operate("round", y * 0.5) * 2, y))
    result = where(equal(x, x) & equal(y, y), result, math.nan)
    result = where(equal(size, 1) & (equal(y, y) | (x > 0)) | equal(y, 0), 1, result)
    result = where(is_odd, _from_bits(_bits(result) | (_bits(x) & _SIGN)), result)
    return where((x < 0) & (size < math.inf) & operate("not", is_whole), math.nan, result)


@functools.cache
def _odd_ratio(function: Callable[[float], float], limit: float, degree: int) -> list[list[float]]:
    """`p, q` with `function(x) = x p(x²) / q(x²)` up to `limit`, by reweighted least squares."""
    x = limit * np.sin(np.linspace(0.001, np.pi / 2, 400))
    target = np.array([function(value) / value for value in x])
    powers = np.vander((x / limit) ** 2, degree + 1, increasing=True)
    system, denominator = np.hstack([powers, -target[:, None] * powers[:, 1:]]), np.ones_like(x)
    for _ in range(8):
        weights = 1 / (target * denominator)
        solution = np.linalg.lstsq(system * weights[:, None], target * weights, rcond=1e-15)[0]
        p, q = solution[: degree + 1], np.append(1, solution[degree + 1 :])
        denominator = powers @ q
    return [(c / limit ** (2.0 * np.arange(degree + 1))).tolist() for c in (p, q)]


def _saturating(x: Value, function: Callable[[float], float], limit: float, degree: int) -> Value:
    """An odd function that is 1 in float32 from `limit` on."""
    p, q = _odd_ratio(function, limit, degree)
    square = x * x
    ratio = x * _polynomial(square, p) / _polynomial(square, q)
    return clamp(where(square > limit**2, x, ratio), -1, 1)


def erf(x: Value) -> Value:
    if x.element == HALF:  # The bound keeps the square from overflowing.
        return _saturating(clamp(x, -3, 3), math.erf, 2.6, 2)
    return _saturating(x, math.erf, 3.85, 5)


def tanh(x: Value) -> Value:
    return _saturating(x, math.tanh, 8.7, 4)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "pow": power,
    "erf": erf,
    "tanh": tanh,
}
