"""Reductions and normalisations along one axis, which all share the loop in `lines.cl`."""

from dataclasses import field

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT32, limits
from edgepool.ops.immutable import immutable
from edgepool.ops.multiples import ceil_div
from edgepool.ops.opencl.codegen import expressions
from edgepool.ops.opencl.codegen.launch import (
    LARGE,
    Arguments,
    Defines,
    Divisor,
    Hardware,
    Launch,
    Variant,
    bits_of,
    dense_constant,
    input_of,
    output_of,
)

COMBINING = {"Sum": "Add", "Mean": "Add", "Product": "Mul", "Max": "Maximum", "Min": "Minimum"}
_HELD = 8
_LONGEST_ALONE = 2**14
"""A longer line is shared even where teams are slow, since one long sum loses accuracy."""


@immutable
class _Fold:
    """What one reduction or normalisation adds to the launch of `lines.cl`."""

    file: str
    passes: int
    arguments: Arguments
    defines: Defines = field(default_factory=dict)
    generated: str = ""
    state_bytes: int = 4


def reduce(primitive: p.Reduce, op: p.Op, hardware: Hardware) -> list[Variant]:
    dtype, function = op.inputs[0].dtype, primitive.function
    wide = FLOAT32 if dtype.kind == "f" else np.dtype("u8" if dtype.kind == "u" else "i8")
    lowest, highest = limits(dtype)
    neutral = {"Max": lowest, "Min": highest, "Product": 1}.get(function, 0)
    divisor = op.inputs[0].shape[1] if function == "Mean" else 1
    result = op.output.dtype
    fold = _Fold(
        "reduce.cl",
        1,
        {"neutral": wide.type(neutral), "divisor": wide.type(divisor)},
        {"NUMBER": expressions.held_type(wide)},
        expressions.function("combine", COMBINING[function], [wide, wide], wide)
        + expressions.function("narrow", "Cast", [wide], result),
        wide.itemsize,
    )
    return _variants(fold, op, hardware)


def arg_reduce(primitive: p.ArgReduce, op: p.Op, hardware: Hardware) -> list[Variant]:
    dtype, is_max = op.inputs[0].dtype, primitive.function == "Max"
    held = expressions.widened(dtype)
    fold = _Fold(
        "arg_reduce.cl",
        1,
        {"neutral": held.type(limits(dtype)[not is_max])},
        {
            "NUMBER": expressions.held_type(held),
            "BITS": expressions.stored_type(bits_of(held)),
            "BEATS": ">" if is_max else "<",
        },
        state_bytes=2 * held.itemsize,
    )
    return _variants(fold, op, hardware)


def softmax(primitive: p.Softmax, op: p.Op, hardware: Hardware) -> list[Variant]:
    fold = _Fold("softmax.cl", 2, {}, {"LOG": int(primitive.log)}, state_bytes=8)
    return _variants(fold, op, hardware)


def unit_length(primitive: p.UnitLength, op: p.Op, hardware: Hardware) -> list[Variant]:
    return _variants(_Fold("unit_length.cl", 1, {"eps": float(primitive.eps)}), op, hardware)


def standardise(primitive: p.Standardise, op: p.Op, hardware: Hardware) -> list[Variant]:
    x, scale, shift = op.inputs
    arguments: Arguments = {
        "scale": dense_constant(scale),
        "shift": dense_constant(shift),
        "length": float(x.shape[1]),
        "eps": float(primitive.eps),
    }
    return _variants(_Fold("standardise.cl", 2, arguments), op, hardware)


def _variants(fold: _Fold, op: p.Op, hardware: Hardware) -> list[Variant]:
    outer, length, inner = op.inputs[0].shape
    is_large = op.multiplications >= LARGE
    side = length if inner == 1 else inner
    width = 4 if is_large and side % 4 == 0 else 1
    places, lines = (length // width, outer) if inner == 1 else (length, outer * inner // width)
    group = 1 << (hardware.group.bit_length() - 1)
    teams = [2**n for n in range(group.bit_length()) if 2**n <= max(places, 1)]
    if hardware.local_is_dedicated:
        # The smallest team that holds the line in registers and leaves the loads coalesced.
        best = min(ceil_div(places, _HELD), group if inner == 1 else max(group // 8, 1))
        best = max(best, hardware.full_items // lines)
    else:
        best = 1 if length <= _LONGEST_ALONE else group
    teams.sort(key=lambda team: team / best if team >= best else 3 * best / team)
    return [Variant(f"teams of {team}", (_launch(fold, op, width, team, group),)) for team in teams]


def _launch(fold: _Fold, op: p.Op, width: int, team: int, group: int) -> Launch:
    x = op.inputs[0]
    outer, length, inner = x.shape
    is_along = inner == 1
    columns = 1 if is_along else inner // width
    arguments: Arguments = {
        **fold.arguments,
        "x": input_of(op, 0),
        "y": output_of(op),
        "lines": outer * columns,
        "columns": Divisor(columns),
        "places": length // width if is_along else length,
        "step": width if is_along else inner,
        "team": Divisor(team),
        "abreast": Divisor(1 if is_along else group // team),
    }
    defines: Defines = {
        **fold.defines,
        "WIDTH": width,
        "ALONG": int(is_along and width > 1),
        "TEAMS": int(team > 1),
        "GROUP": group,
        "HELD": _HELD,
        "PASSES": fold.passes,
        "COLLAPSES": int(isinstance(op.primitive, p.Reduce | p.ArgReduce)),
        "INPUT": expressions.stored_type(x.dtype),
        "OUTPUT": expressions.stored_type(op.output.dtype),
        "LOADED(x)": expressions.loaded("x", x.dtype),
        "STORED(x)": expressions.stored("x", op.output.dtype),
    }
    local_bytes = fold.passes * (1 if is_along else width) * group * fold.state_bytes
    return Launch(
        (fold.file, "lines.cl"),
        arguments,
        outer * columns * team,
        group,
        defines,
        fold.generated,
        local_bytes if team > 1 else 0,
    )
