"""Elementwise work on quantised tensors, as tables and fixed-point sums of one pass each.

Where the input comes from a convolution, the pass runs on each block of its output, in the cache.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler.evaluation import evaluate
from edgepool.ops.compiler.fusion import SoleProducer
from edgepool.ops.compiler.primitives import Elementwise, Gather, IntegerConvolution, Op, Primitive
from edgepool.ops.compiler.tensor import Tensor, limits, type_name
from edgepool.ops.immutable import immutable
from edgepool.ops.neon.jit.arguments import Formulas, Operation
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Code
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.copying import rectangles, tiling, view
from edgepool.ops.neon.workloads.elementwise import operand_view
from edgepool.ops.neon.workloads.layout import ceil_div

_BLOCK_BYTES = 4096
_SUM = ("Cast", "MulAdd", "Cast", "MulAdd", "ShiftRight", "Clamp")


class BytePass(NamedTuple):
    """A look-up in a table, or a sum. The kernels in `kernels/quantised.py` define `constants`."""

    constants: bytes
    types: tuple[str, ...]
    """Those of the inputs, and then of the result."""

    @property
    def is_sum(self) -> bool:
        return len(self.types) == 3

    @property
    def code(self) -> Code:
        return kernel("quantised.add", *self.types) if self.is_sum else kernel("quantised.look_up")

    def swapped(self) -> "BytePass":
        """The same sum, with its inputs in the other order."""
        constants, (first, second, result) = self
        return BytePass(constants[4:8] + constants[:4] + constants[8:], (second, first, result))


@immutable
class Bytewise(Primitive):
    """Inputs of any strides, in the output's shape."""

    operands = range(1, 3)
    rows = ("stack",)
    only: BytePass


@immutable
class FusedIntegerConvolution(IntegerConvolution):
    """A fifth input is the residual, which is the second input of the one sum among `passes`."""

    operands = range(4, 6)
    passes: tuple[BytePass, ...] = ()


def _is_bytes(tensor: Tensor) -> bool:
    return type_name(tensor.dtype) in ("int8", "uint8")


def _bytewise(op: Op, constants: np.ndarray, inputs: list[Tensor]) -> Op:
    types = tuple(type_name(x.dtype) for x in (*inputs, op.output))
    only = BytePass(constants.tobytes(), types)
    return Op(op.id, Bytewise(only), tuple(inputs), op.output.viewed(inputs[0].shape))


def as_table(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Any function from one byte to another is a table, however many steps compute it."""
    if not _is_bytes(op.output):
        return None
    if isinstance(op.primitive, Gather):
        table, x = op.inputs
        is_table = table.is_constant and table.shape == (1, 1, 256, 1) and _is_bytes(x)
        return _bytewise(op, table.array, [x]) if is_table else None
    if not isinstance(op.primitive, Elementwise) or len(op.primitive.program) == 1:
        return None
    varying = list({x for x in op.inputs if x.scalar is None})
    if len(varying) != 1 or not _is_bytes(x := varying[0]):
        return None
    every = np.arange(256, dtype=np.uint8).view(x.dtype)
    values = [every if y == x else np.full(256, y.scalar, y.dtype) for y in op.inputs]
    entries = evaluate(replace(op, output=Tensor.new(op.output.dtype, (256,))), values)
    return _bytewise(op, entries, [x])


def as_sum(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Recognises the fixed-point program that a quantised `Add` or `Sub` lowers to."""
    if not isinstance(op.primitive, Elementwise) or not _is_bytes(op.output):
        return None
    program, count = op.primitive.program, len(op.inputs)
    if tuple(i.function for i in program) != _SUM or any(i.dtype != "i4" for i in program[:-1]):
        return None
    x, x_cast, a, offset, y, y_cast, b, part, total, shift, shifted, low, high = (
        register for i in program for register in i.arguments
    )
    operands = x, y, a, b, offset, shift, low, high
    is_chain = [x_cast, part, y_cast, total, shifted] == [*range(count, count + 5)]
    if not is_chain or max(operands) >= count:
        return None
    inputs, numbers = [op.inputs[x], op.inputs[y]], [op.inputs[i].scalar for i in operands[2:]]
    if None in numbers or not all(map(_is_bytes, inputs)):
        return None
    constants, (lowest, highest) = np.array(numbers, np.int32), limits(op.output.dtype)
    is_plain = 0 <= constants[3] < 32 and lowest <= constants[4] <= constants[5] <= highest
    return _bytewise(op, constants, inputs) if is_plain else None


def _then(passes: tuple[BytePass, ...], last: BytePass) -> tuple[BytePass, ...]:
    """Two tables in a row become one."""
    if not passes or passes[-1].is_sum or last.is_sum:
        return (*passes, last)
    table = passes[-1].constants.translate(last.constants)
    return (*passes[:-1], BytePass(table, (passes[-1].types[0], last.types[1])))


def fuse_pass(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Joins a pass to the table or the convolution before it."""
    if not isinstance(op.primitive, Bytewise) or not all(x.is_dense for x in op.inputs):
        return None
    last = op.primitive.only
    for index, x in enumerate(op.inputs):
        if (producer := sole_producer(x)) is None:
            continue
        before, shape, others = producer.primitive, producer.output.shape, [*op.inputs]
        others.pop(index)
        if isinstance(before, Bytewise) and not before.only.is_sum and not others:
            before = Bytewise(*_then((before.only,), last))
        elif isinstance(before, IntegerConvolution):
            adds_freely = before.groups == 1 and len(producer.inputs) == 4
            if any(y.is_constant or y.storage is x.storage or not adds_freely for y in others):
                continue
            fused = FusedIntegerConvolution(**vars(before))
            before = replace(fused, passes=_then(fused.passes, last.swapped() if index else last))
        else:
            continue
        inputs = (*producer.inputs, *(y.viewed(shape) for y in others))
        return Op(producer.id, before, inputs, op.output.viewed(shape))
    return None


def bytewise(builder: WorkloadBuilder, primitive: Bytewise) -> list[Call]:
    """The interpreter sees the constants as one more input, which is the same for every block."""
    tensors, count = (*builder.op.inputs, builder.op.output), len(builder.op.inputs)
    sides, strides, is_turned = rectangles(tensors[0].shape, *[x.strides for x in tensors])
    tiles = tiling(builder, sides, is_turned, _BLOCK_BYTES)
    views = [operand_view(builder, index, tiles, own) for index, own in enumerate(strides)]
    constants = Bytes(np.frombuffer(primitive.only.constants, np.uint8))
    views.insert(count, view(constants, (0,) * len(sides), 1, Code()))
    operation = Operation(primitive.only.code, count + 1, 0, count - 1, count, 0, 0)
    arguments = Formulas(tiles, views, count + 1, [operation], 1, count + 2, 2 * _BLOCK_BYTES)
    parts = ceil_div(tiles.tiles, tiles.tiles_per_part)
    return [Call(kernel("elementwise.interpret"), arguments, parts, (count + 3) * 2 * _BLOCK_BYTES)]
