"""Elementwise programs, and copies as programs of no instructions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT16, FLOAT32, DType, Shape
from edgepool.ops.immutable import immutable
from edgepool.ops.opencl.codegen import expressions
from edgepool.ops.opencl.codegen.launch import (
    LARGE,
    OVERFLOW,
    Arguments,
    DevicePointer,
    Hardware,
    Launch,
    Variant,
    bits_of,
    input_of,
    output_of,
)
from edgepool.ops.opencl.workloads.strides import Walk

_GENERAL_RANK = 4
_EACH_LANE = "FOR_EACH(lane, WIDTH) "
# Quantised models round what they compute, so a fused multiply-add would change their bytes.
_EXACT = "#pragma OPENCL FP_CONTRACT OFF\n"


@immutable
class StridedOperand:
    """Strided memory, or one number for all positions."""

    first: DevicePointer | np.generic
    strides: Shape


def elementwise(primitive: p.Elementwise, op: p.Op, hardware: Hardware) -> list[Variant]:
    inputs = [_view(op, index, x.dtype) for index, x in enumerate(op.inputs)]
    output = StridedOperand(output_of(op), op.output.strides)
    launch = mapping(primitive.program, op.output.shape, inputs, output, hardware)
    return [Variant("map", (launch,))]


def copy(primitive: p.Copy, op: p.Op, hardware: Hardware) -> list[Variant]:
    bits = bits_of(op.output.dtype)
    launches = []
    for index, (strides, offset) in enumerate(primitive.places):
        place = StridedOperand(replace(output_of(op, bits), offset=offset), strides)
        piece = _view(op, index, bits)
        launches.append(mapping((), op.inputs[index].shape, [piece], place, hardware))
    return [Variant("map", tuple(launch for launch in launches if launch.items))]


def mapping(
    program: Sequence[p.Instruction],
    shape: Shape,
    inputs: Sequence[StridedOperand],
    output: StridedOperand,
    hardware: Hardware,
) -> Launch:
    views = {f"x{index}": view for index, view in enumerate(inputs)} | {"y": output}
    walk = Walk.over(
        shape, {n: v.strides for n, v in views.items() if isinstance(v.first, DevicePointer)}
    )
    width = hardware.width(walk.shape[-1])
    if math.prod(shape) < LARGE // 4:
        walk, width = walk.padded(_GENERAL_RANK), 1
    elif not _is_whole(output, walk.strides["y"], width):
        width = 1
    arguments: Arguments = {name: view.first for name, view in views.items()}
    arguments |= {f"{name}_step": strides[-1] for name, strides in walk.strides.items()}
    for index, instruction in enumerate(program):
        arguments |= {f"a{index}": float(instruction.a), f"b{index}": float(instruction.b)}
    if program and FLOAT16 in [*(x.first.dtype for x in inputs), *(i.dtype for i in program)]:
        arguments["overflow"] = OVERFLOW
    compute = _compute(program, inputs, output.first.dtype, walk, width)
    walk = walk.by_vectors(width)
    items = math.prod(walk.shape)
    return Launch(
        ("elementwise.cl",),
        {**arguments, **walk.arguments, "items": items},
        items,
        hardware.group,
        {"WIDTH": width, "OUTPUT": expressions.stored_type(output.first.dtype)},
        _EXACT + walk.source + compute,
    )


def _view(op: p.Op, index: int, dtype: DType) -> StridedOperand:
    tensor = op.inputs[index]
    if tensor.scalar is None or tensor.size < LARGE // 4:
        return StridedOperand(input_of(op, index, dtype), tensor.strides)
    return StridedOperand(tensor.array.flat[0].view(dtype), tensor.strides)


def _is_whole(view: StridedOperand, strides: Shape, width: int) -> bool:
    """Whether the view's last axis is made of vectors that `LOAD` and `STORE` can take."""
    assert isinstance(view.first, DevicePointer)
    is_aligned = not any(n % width for n in (view.first.offset, *strides[:-1]))
    return strides[-1] == 1 and (is_aligned or width > 4)


def _compute(
    program: Sequence[p.Instruction],
    inputs: Sequence[StridedOperand],
    result: DType,
    walk: Walk,
    width: int,
) -> str:
    """Defines `compute`, which gives one vector of the output. `rN` is register N."""
    types = [view.first.dtype for view in inputs] + [i.dtype for i in program]
    functions = []
    lines = [f"LANES({expressions.held_type(dtype)}) r{n};" for n, dtype in enumerate(types)]
    for index, view in enumerate(inputs):
        lines += _load(index, view, walk.strides.get(f"x{index}"), width)
    for index, i in enumerate(program):
        taken = [types[register] for register in i.arguments]
        if {*taken, i.dtype} == {FLOAT32}:
            functions.append(expressions.vector_function(f"f{index}", i.function))
            loop, part = "", "all"
        else:
            functions.append(expressions.function(f"f{index}", i.function, taken, i.dtype))
            loop, part = _EACH_LANE, "at[lane]"
        registers = ", ".join(f"r{register}.{part}" for register in i.arguments)
        call = f"f{index}({registers}, o.a{index}, o.b{index})"
        lines.append(f"{loop}r{len(inputs) + index}.{part} = {call};")
    for n, dtype in enumerate(types):
        if dtype == FLOAT16 and program:
            lines.append(f"{_EACH_LANE}if (!isfinite(r{n}.at[lane])) *o.overflow = 1;")
    last = expressions.stored(f"r{len(types) - 1}.at[lane]", result)
    lines += ["LANES(OUTPUT) y;", f"{_EACH_LANE}y.at[lane] = {last};", "return y.all;"]
    head = "INLINE VECTOR(OUTPUT) compute(Operands o, Offsets at) {"
    return "\n".join([*functions, head, *lines, "}\n"])


def _load(index: int, view: StridedOperand, strides: Shape | None, width: int) -> list[str]:
    """Fills an input's register."""
    name, dtype, lines = f"x{index}", view.first.dtype, []
    if strides is None:
        value = f"o.{name}"
    elif width == 1 or strides[-1] == 0:
        value = f"o.{name}[at.{name}]"
    elif _is_whole(view, strides, width):
        kind, value = expressions.stored_type(dtype), f"{name}.at[lane]"
        lines.append(f"const LANES({kind}) {name} = {{LOAD({kind}, o.{name} + at.{name})}};")
    else:
        value = f"o.{name}[at.{name} + lane * o.{name}_step]"
    return [*lines, f"{_EACH_LANE}r{index}.at[lane] = {expressions.loaded(value, dtype)};"]
