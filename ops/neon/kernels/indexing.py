"""Kernels that read or write through indices."""

from collections.abc import Callable

import numpy as np
from numba import types

from edgepool.ops.neon.jit.arguments import Picking, Resampling
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, intrinsic, jit, loop
from edgepool.ops.neon.jit.value import (
    ISA,
    ROUNDER,
    Value,
    clamp,
    convert,
    lanes_of,
    operate,
    reinterpret,
)
from edgepool.ops.neon.jit.vectors import copy_run, load, pointer_to, splat, store, sweep, typed
from edgepool.ops.neon.kernels.tiling import ceil_div, share


@jit
def _checked(p: Picking, index: int) -> int:
    """The index counted from the start. One out of range sets the fault flag and gives -1."""
    if -p.length <= index < p.length:
        return index + p.length if index < 0 else index
    p.fault[0] = 1
    return -1


def gather(itemsize: int, index_type: str, is_scalar: int) -> Callable[..., None]:
    elements, integers = typed(f"uint{8 * itemsize}"), typed(index_type)
    is_byte = np.dtype(index_type).itemsize == 1

    def kernel(p: Picking, part: int, scratch: Bytes) -> None:
        row, piece = divmod(part, ceil_div(p.picks, p.picks_per_part))
        for line in share(row, p.lines_per_part, p.lines):
            batch, outer = divmod(line, p.outer)
            table = elements(p.table + batch * p.table_stride) + outer * p.length * p.inner
            indices = integers(p.indices + batch * p.index_stride)
            out = elements(p.out) + line * p.picks * p.inner
            for pick in share(piece, p.picks_per_part, p.picks):
                index = int(indices[pick]) & 255 if is_byte else _checked(p, int(indices[pick]))
                if index >= 0 and is_scalar:
                    out[pick] = table[index]
                elif index >= 0:
                    copy_run(out + pick * p.inner, table + index * p.inner, p.inner)

    return kernel


def scatter(function: str, element: str, index_type: str) -> Callable[..., None]:
    elements, integers = typed(element), typed(index_type)

    @intrinsic
    def update(target: Value, source: Value, length: Value) -> None:
        for at, count in sweep(length):
            new = load(source + at, count)
            if function != "Replace":
                new = operate(function.lower(), load(target + at, count), new)
            store(target + at, new, count)

    def kernel(p: Picking, batch: int, scratch: Bytes) -> None:
        out = elements(p.out) + batch * p.length * p.inner
        copy_run(out, elements(p.table + batch * p.table_stride), p.length * p.inner)
        indices = integers(p.indices + batch * p.index_stride)
        updates = elements(p.updates + batch * p.update_stride)
        for pick in range(p.picks):
            index = _checked(p, int(indices[pick]))
            if index >= 0:
                update(out + index * p.inner, updates + pick * p.inner, p.inner)

    return kernel


def resample(result: str, is_scalar: int) -> Callable[..., None]:
    @intrinsic
    def entry(r: Resampling, outer: Value, index: Value) -> None:
        element = result if result == "float16" else "float32"
        x = pointer_to(r.x, element) + outer * r.length * r.inner
        out = pointer_to(r.out, result) + (outer * r.entries + index) * r.inner
        lanes = 1 if is_scalar else lanes_of(element) * (2 if ISA.is_arm else 1)
        for at, count in [(0, None)] if is_scalar else sweep(r.inner, lanes):
            total = Cell(splat(0, element, lanes))
            for tap in loop(index * r.taps, (index + 1) * r.taps):
                place = convert(r.places[tap], types.int64)
                total.value += load(x + (place * r.inner + at), count, lanes) * r.weights[tap]
            value = total.value
            if result != element:
                rounded = clamp(value, np.iinfo(result).min, np.iinfo(result).max) + ROUNDER
                value = convert(reinterpret(rounded, value.like(types.int32)), out.kind.dtype)
            store(out + at, value, count)

    def kernel(r: Resampling, part: int, scratch: Bytes) -> None:
        outer, index = divmod(part * r.entries_per_part, r.entries)
        for _ in share(part, r.entries_per_part, r.total):
            entry(r, outer, index)
            outer, index = (outer, index + 1) if index + 1 < r.entries else (outer + 1, 0)

    return kernel
