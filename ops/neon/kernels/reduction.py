"""Reductions and normalisations along an axis, each written once for both ways of walking it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from edgepool.ops.neon.jit.arguments import Lines
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, intrinsic, loop
from edgepool.ops.neon.jit.value import Value, at_least, at_most, convert, fma, operate
from edgepool.ops.neon.jit.vectors import load, pointer_to, splat, store, sweep
from edgepool.ops.neon.kernels.folding import Across, Along, Place, Term, Walk
from edgepool.ops.neon.kernels.maths import equal, exp_of_negative, log, where
from edgepool.ops.neon.kernels.tiling import ceil_div, share

_REDUCING = ("Sum", "Mean", "Product", "Max", "Min", "ArgMax", "ArgMin")
_STATISTIC_BYTES = 8


def _summed_type(x: Value) -> str:
    return str(x.kind.dtype).replace("float16", "float32")


def _extreme(
    walk: Walk, function: str, combine: Callable[[Value, Value], Value], x: Value
) -> Value:
    element = _summed_type(x)
    limits: Any = np.iinfo(element) if element != "float32" else None
    lowest, highest = (limits.min, limits.max) if limits else (-math.inf, math.inf)
    neutral = splat(lowest if function.endswith("Max") else highest, element)
    return walk.fold(combine, neutral, lambda place: place.load(x))


def _reduce(walk: Walk, function: str, x: Value, out: Value, lines: Lines) -> None:
    if function in ("Max", "Min"):
        total = _extreme(walk, function, functools.partial(operate, f"{function.lower()}imum"), x)
    else:
        combine, neutral = (operator.mul, 1) if function == "Product" else (operator.add, 0)
        total = walk.fold(combine, splat(neutral, _summed_type(x)), lambda place: place.load(x))
    walk.give(out, lambda total: total / lines.length if function == "Mean" else total, total)


def _arg_reduce(walk: Walk, function: str, x: Value, out: Value, lines: Lines) -> None:
    """Finds the extreme and then its first index. A NaN's index is made negative, so it wins."""
    combine = at_least if function == "ArgMax" else at_most
    best, nowhere = _extreme(walk, function, combine, x), np.iinfo(np.int32).max

    def found(place: Place) -> Value:
        value = place.fetch_next(x).load(x)
        hit = where(equal(value, place.read(best)), place.indices(), nowhere)
        return where(equal(value, value), hit, place.indices() | ~nowhere)

    first = walk.fold(functools.partial(operate, "minimum"), splat(nowhere, "int32"), found)
    walk.give(out, lambda first: convert(first & nowhere, out.kind.dtype), first)


def _softmax(walk: Walk, function: str, x: Value, out: Value, lines: Lines) -> None:
    """The maximum may drop a NaN, but the sum keeps it, so the whole line still becomes NaN."""
    top = walk.fold(at_least, splat(-math.inf), lambda p: p.load(x))

    def exponential(p: Place) -> Value:
        return exp_of_negative(p.fetch_next(x).load(x) - p.read(top))

    if function == "Softmax":
        total = walk.fold(operator.add, splat(0), lambda p: p.store(out, exponential(p)))
        scale = walk.derive(lambda total: 1 / total, total)
        walk.each(lambda p: p.store(out, p.load(out) * p.read(scale)))
        return
    shift = walk.derive(log, walk.fold(operator.add, splat(0), exponential))
    walk.each(lambda p: p.store(out, p.load(x) - p.read(top) - p.read(shift)))


def _sum_of_squares(walk: Walk, term: Term) -> Value:
    return walk.fold(operator.add, splat(0), lambda place: (value := term(place)) * value)


def _unit_length(walk: Walk, function: str, x: Value, out: Value, lines: Lines) -> None:
    def inverse(squares: Value) -> Value:
        length = operate("sqrt", at_least(squares, lines.eps))
        return where(equal(length, 0), 0, 1 / length)

    scale = walk.derive(inverse, _sum_of_squares(walk, lambda place: place.load(x)))
    walk.each(lambda p: p.store(out, p.fetch_next(x).load(x) * p.read(scale), lines.past_cache))


def _standardise(walk: Walk, function: str, x: Value, out: Value, lines: Lines) -> None:
    total = walk.fold(operator.add, splat(0), lambda place: place.load(x))
    mean = walk.derive(lambda total: total / lines.length, total)

    def centred(place: Place) -> Value:
        return place.load(x) - place.read(mean)

    squares = _sum_of_squares(walk, centred)
    inverse = walk.derive(lambda s: 1 / operate("sqrt", s / lines.length + lines.eps), squares)
    scale, shift = pointer_to(lines.scale, "float32"), pointer_to(lines.shift, "float32")
    walk.each(
        lambda p: p.store(out, fma(centred(p) * p.read(inverse), p.pick(scale), p.pick(shift)))
    )


_ALGORITHMS = {
    "ArgMax": _arg_reduce,
    "ArgMin": _arg_reduce,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "UnitLength": _unit_length,
    "Standardise": _standardise,
}


def run(function: str, element: str, result: str, is_across: int) -> Callable[..., None]:
    @intrinsic
    def strip(lines: Lines, outer: Value, column: Value, scratch: Value) -> None:
        walk: Walk = Along(lines.length)
        if is_across:
            width = operate("minimum", lines.strip, lines.inner - column)
            walk = Across(lines.length, lines.inner, width, scratch, lines.strip * _STATISTIC_BYTES)
        start = outer * lines.length * lines.inner + column
        first = outer * lines.inner + column if function in _REDUCING else start
        x, out = pointer_to(lines.x, element) + start, pointer_to(lines.out, result) + first
        _ALGORITHMS.get(function, _reduce)(walk, function, x, out, lines)

    def kernel(lines: Lines, part: int, scratch: Bytes) -> None:
        across = ceil_div(lines.inner, lines.strip) if is_across else 1
        for index in share(part, lines.strips_per_part, lines.strips):
            strip(lines, index // across, index % across * lines.strip, scratch)

    return kernel


def accumulate(function: str, element: str) -> Callable[..., None]:
    """Running sums or products. Each needs the one before, so only `inner` is vectorised."""

    @intrinsic
    def strip(lines: Lines, outer: Value) -> None:
        start = outer * lines.length * lines.inner
        x, out = pointer_to(lines.x, element) + start, pointer_to(lines.out, element) + start
        for at, count in sweep(lines.inner):
            total = Cell(splat(function == "Product", element))
            for row in loop(at, at + lines.length * lines.inner, lines.inner):
                combine = operator.mul if function == "Product" else operator.add
                total.value = combine(total.value, load(x + row, count))
                store(out + row, total.value, count)

    def kernel(lines: Lines, part: int, scratch: Bytes) -> None:
        for outer in share(part, lines.strips_per_part, lines.strips):
            strip(lines, outer)

    return kernel
