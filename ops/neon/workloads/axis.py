"""Reductions, normalisations and running sums along an axis."""

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.neon.jit.arguments import Lines
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Floats
from edgepool.ops.neon.machine import cache_bytes, instruction_set
from edgepool.ops.neon.workloads.site import Site, ceil_div, evened, round_up

_WIDEST_STRIP, _NARROWEST_STRIP = 2048, 64
_SCRATCH_ROWS, _STATISTIC_BYTES = 4, 8


def _function(primitive: p.AlongAxis) -> str:
    match primitive:
        case p.Reduce(function):
            return function
        case p.ArgReduce(function):
            return f"Arg{function}"
        case p.Softmax(log=True):
            return "LogSoftmax"
    return type(primitive).__name__


def along_axis(site: Site, primitive: p.AlongAxis) -> list[Call]:
    """A strip is as wide as lets its second pass come from the cache."""
    (x, *vectors), y, lanes = site.op.inputs, site.op.output, instruction_set().lanes
    outer, length, inner = x.shape
    cached = _WIDEST_STRIP if isinstance(primitive, p.Reduce) else cache_bytes(2) // (32 * length)
    most = min(max(cached, _NARROWEST_STRIP), _WIDEST_STRIP, site.per_part(outer * inner, length))
    strip = round_up(evened(inner, most), lanes)
    strips = outer * ceil_div(inner, strip)
    each = site.per_part(strips, length * min(strip, inner))
    scale, shift = [Floats(np.ascontiguousarray(v.array)) for v in vectors] or [Floats()] * 2
    eps = getattr(primitive, "eps", 0.0)
    lines = Lines(
        site.input(0),
        site.output(),
        scale,
        shift,
        length,
        inner,
        strip,
        strips,
        each,
        eps,
        site.outgrows_caches and inner > 1,
    )
    code = kernel("axis.run", _function(primitive), x.dtype.name, y.dtype.name, int(inner > 1))
    return [Call(code, lines, ceil_div(strips, each), _SCRATCH_ROWS * _STATISTIC_BYTES * strip)]


def accumulate(site: Site, primitive: p.Accumulate) -> list[Call]:
    outer, length, inner = site.op.output.shape
    each = site.per_part(outer, length * inner)
    lines = Lines(
        site.input(0), site.output(), Floats(), Floats(), length, inner, inner, outer, each
    )
    code = kernel("axis.accumulate", primitive.function, site.op.output.dtype.name)
    return [Call(code, lines, ceil_div(outer, each))]
