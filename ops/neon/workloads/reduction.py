"""Reductions, normalisations and running sums along an axis."""

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import type_name
from edgepool.ops.neon.jit.arguments import Lines
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Floats
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import ceil_div, evened, round_up
from edgepool.ops.runtime.cores import cache_bytes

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


def along_axis(builder: WorkloadBuilder, primitive: p.AlongAxis) -> list[Call]:
    """Strips are narrow enough that a second pass over one finds it in the cache."""
    (x, *vectors), y, lanes = builder.op.inputs, builder.op.output, instruction_set().lanes
    outer, length, inner = x.shape
    cached = _WIDEST_STRIP if isinstance(primitive, p.Reduce) else cache_bytes(2) // (32 * length)
    most = min(
        max(cached, _NARROWEST_STRIP), _WIDEST_STRIP, builder.per_part(outer * inner, length)
    )
    strip = round_up(evened(inner, most), lanes)
    strips = outer * ceil_div(inner, strip)
    each = builder.per_part(strips, length * min(strip, inner))
    scale, shift = [Floats(builder.dense(v)) for v in vectors] or [Floats()] * 2
    eps = getattr(primitive, "eps", 0.0)
    lines = Lines(
        builder.input(0),
        builder.output(),
        scale,
        shift,
        length,
        inner,
        strip,
        strips,
        each,
        eps,
        builder.outgrows_caches and inner > 1,
    )
    code = kernel(
        "reduction.run",
        _function(primitive),
        type_name(x.dtype),
        type_name(y.dtype),
        int(inner > 1),
    )
    return [Call(code, lines, ceil_div(strips, each), _SCRATCH_ROWS * _STATISTIC_BYTES * strip)]


def accumulate(builder: WorkloadBuilder, primitive: p.Accumulate) -> list[Call]:
    outer, length, inner = builder.op.output.shape
    each = builder.per_part(outer, length * inner)
    lines = Lines(
        builder.input(0), builder.output(), Floats(), Floats(), length, inner, inner, outer, each
    )
    code = kernel("reduction.accumulate", primitive.function, type_name(builder.op.output.dtype))
    return [Call(code, lines, ceil_div(outer, each))]
