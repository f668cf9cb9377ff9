"""Merges ops so that fewer tensors pass through memory.

A rule looks at one op and at the producers that nothing else reads, and returns an op that does
the work of them all, or None.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.formulas import ACTIVATIONS
from edgepool.ops.compiler.functions import apply
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Elementwise, Function, Instruction, Op
from edgepool.ops.compiler.tensor import FLOAT32, DType, Storage, Tensor, memoised
from edgepool.ops.compiler.trimming import trimmed
from edgepool.ops.compiler.upsampling import convolve_before_upsampling

SoleProducer: TypeAlias = Callable[[Tensor], Op | None]
"""The op that wrote a tensor's storage, if only the op in hand reads it."""

Rule: TypeAlias = Callable[[Op, SoleProducer], Op | None]

_MOST_INSTRUCTIONS = 24
_MOST_PIECES = 16
_SHORTEST_RUN = 8
"""Pieces that are narrower than a vector are transposed more quickly once they are joined."""


def rewrite(plan: Plan, rules: Sequence[Rule]) -> Plan:
    """Applies the rules to each op until none fits. A fused op takes its last part's place."""
    readers = plan.readers()
    ops: dict[Storage, Op] = {}

    def sole_producer(tensor: Tensor) -> Op | None:
        return ops.get(tensor.storage) if readers[tensor.storage] == 1 else None

    def release(op: Op) -> None:
        for storage in {tensor.storage for tensor in op.inputs}:
            readers[storage] -= 1
            if not readers[storage] and storage in ops:
                release(ops.pop(storage))

    for op in plan.ops:
        untried = list(rules)
        while untried:
            if fused := untried.pop(0)(op, sole_producer):
                for storage in {tensor.storage for tensor in fused.inputs}:
                    readers[storage] += 1
                release(op)
                op, untried = fused, list(rules)
        ops[op.output.storage] = op
    return plan.with_ops(ops.values())


def fuse(plan: Plan) -> Plan:
    """The fusions that every backend gets."""
    plan = convolve_before_upsampling(rewrite(plan.pruned(), [_epilogue, _standardise_affine]))
    return trimmed(rewrite(plan, [_chain, _absorb_cast, _copy_into_place]))


def single_instruction(op: Op) -> tuple[Instruction, list[Tensor]] | None:
    """The instruction and arguments of an elementwise op that has only one."""
    if not isinstance(op.primitive, Elementwise) or len(op.primitive.program) != 1:
        return None
    (instruction,) = op.primitive.program
    return instruction, [op.inputs[register] for register in instruction.arguments]


def _as_function(
    instruction: Instruction, arguments: Sequence[Tensor], x: Tensor
) -> Function | None:
    """The instruction as an activation of `x`, where any other argument is one number."""
    name = instruction.function
    if all(argument == x for argument in arguments):
        if name in ACTIVATIONS:
            return Function(name, instruction.a, instruction.b)
        return Function("Square") if name == "Mul" else None
    value = arguments[arguments[0] == x].scalar if len(arguments) == 2 else None
    if value is None or not math.isfinite(value):
        return None
    sign = 1.0 if arguments[0] == x else -1.0
    functions = {
        "Add": Function("Linear", 1.0, value),
        "Sub": Function("Linear", sign, -sign * value),
        "Mul": Function("Linear", value, -0.0),
        "Maximum": Function("BoundedReLu", math.inf, value),
        "Minimum": Function("BoundedReLu", value, -math.inf),
    }
    return functions.get(name)


def _written_by(op: Op, producer: Op, primitive: p.Primitive, inputs: Sequence[Tensor]) -> Op:
    """A new op in place of `producer` and `op`, with the id of one and the output of the other."""
    return Op(producer.id, primitive, tuple(inputs), op.output.viewed(producer.output.shape))


def _per_index(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """A constant as a vector, if in the shape [outer, length, inner] it varies only by length."""
    view = tensor.reshaped(shape) if tensor.is_constant else None
    if view is None or any(view.shape[axis] > 1 and view.strides[axis] for axis in (0, 2)):
        return None
    return Tensor(view.storage, view.shape[1:2], view.strides[1:2], view.offset)


def _folded(function: str, a: Tensor, b: Tensor) -> Tensor:
    """The sum or product of two constant vectors."""
    is_neutral = a is Tensor.neutral(function == "Mul", a.dtype, a.size)
    if is_neutral and b.is_dense and b.dtype == a.dtype:
        return b
    return Tensor.of(apply(function, [a.array, b.array], 0, 0))


def _epilogue(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Fuses a bias, a residual or an activation into the GEMM or convolution before it."""
    if not (single := single_instruction(op)) or op.output.dtype != FLOAT32:
        return None
    instruction, arguments = single
    for x, other in zip(reversed(arguments), arguments, strict=True):
        producer = sole_producer(x) if x.is_dense and x.dtype == FLOAT32 else None
        if producer is None or not isinstance(product := producer.primitive, p.FloatProduct):
            continue
        inputs, shape = list(producer.inputs), producer.output.shape
        if instruction.function == "Add" and not product.activations and other.storage != x.storage:
            if bias := _per_index(other, (x.size // shape[-1], shape[-1], 1)):
                inputs[2] = _folded("Add", inputs[2], bias)
                return _written_by(op, producer, product, inputs)
            if len(inputs) == 3 and other.is_dense and not other.is_constant:
                return _written_by(op, producer, product, [*inputs, other.viewed(shape)])
        if function := _as_function(instruction, arguments, x):
            activated = replace(product, activations=(*product.activations, function))
            return _written_by(op, producer, activated, inputs)
    return None


def _standardise_affine(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Fuses a constant scale or shift into the `Standardise` before it."""
    if not (single := single_instruction(op)) or single[0].function not in ("Mul", "Add"):
        return None
    function, arguments = single[0].function, single[1]
    for x, other in zip(arguments, reversed(arguments), strict=True):
        producer = sole_producer(x) if x.is_dense and x.dtype == op.output.dtype else None
        if producer is None or not isinstance(producer.primitive, p.Standardise):
            continue
        vector = _per_index(other, producer.output.shape)
        if vector and (function == "Add" or np.isfinite(vector.array).all()):
            data, scale, shift = producer.inputs
            scale = _folded("Mul", scale, vector) if function == "Mul" else scale
            inputs = data, scale, _folded(function, shift, vector)
            return _written_by(op, producer, producer.primitive, inputs)
    return None


def _copy_into_place(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Fuses two copies, of which one joins pieces, so each piece goes straight to its place."""
    if not isinstance(op.primitive, p.Copy) or len(op.inputs) > _MOST_PIECES:
        return None
    for index, x in enumerate(op.inputs):
        first, (strides, offset) = sole_producer(x), op.primitive.places[index]
        if first is None or not isinstance(first.primitive, p.Copy):
            continue
        order, between = x.memory_order, first.output
        if len(op.inputs) == len(first.inputs) == 1 or not x.permuted(order).is_dense:
            continue
        place = Tensor(op.output.storage, x.shape, strides, offset)
        target = place.permuted(order).reshaped(between.shape)
        if target is None or any(own != between.strides for own, _ in first.primitive.places):
            continue
        axes = list(zip(between.shape, between.strides, target.strides, strict=True))
        runs = [axis for axis, (_, old, new) in enumerate(axes) if new == 1 != old]
        if any(1 < x.shape[axis] < _SHORTEST_RUN for x in first.inputs for axis in runs):
            continue
        places, inputs = list(op.primitive.places), list(op.inputs)
        places[index : index + 1] = [
            (target.strides, offset + sum(at // old % side * new for side, old, new in axes))
            for _, at in first.primitive.places
        ]
        inputs[index : index + 1] = first.inputs
        if len(inputs) <= _MOST_PIECES:
            return Op(op.id, p.Copy(tuple(places)), tuple(inputs), op.output)
    return None


def _chain(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Fuses two elementwise ops into one program."""
    if not isinstance(op.primitive, Elementwise):
        return None
    for x in op.inputs:
        producer = sole_producer(x) if x.is_dense else None
        if producer is None or not isinstance(producer.primitive, Elementwise):
            continue
        if any(other.storage is x.storage and not other.is_dense for other in op.inputs):
            continue
        for shape in (op.output.shape, producer.output.shape):
            if joined := _joined(producer, op, shape):
                return joined
    return None


def _absorb_cast(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Drops a cast by having the instruction before it convert its own result."""
    if not isinstance(op.primitive, Elementwise):
        return None
    primitive = _without_cast(op.primitive, *[x.dtype for x in op.inputs])
    return Op(op.id, primitive, op.inputs, op.output) if primitive else None


@memoised
def _without_cast(primitive: Elementwise, *inputs: DType) -> Elementwise | None:
    program, first = primitive.program, len(inputs)
    types = [*inputs, *(i.dtype for i in program)]
    for index, (maker, cast) in enumerate(itertools.pairwise(program)):
        register = first + index
        if cast.function != "Cast" or cast.arguments != (register,):
            continue
        if sum(register in i.arguments for i in program) > 1:
            continue
        keeps_type = maker.dtype == types[maker.arguments[-1]]
        if keeps_type and maker.dtype.name in ("float32", "int32"):
            later = [
                i._replace(arguments=tuple(n - (n > register) for n in i.arguments))
                for i in program[index + 2 :]
            ]
            merged = (*program[:index], maker._replace(dtype=cast.dtype), *later)
            return Elementwise(merged)
    return None


def _joined(first: Op, second: Op, shape: Sequence[int]) -> Op | None:
    numbers: dict[Tensor, int] = {}
    operands: list[int | None] = []  # None stands for the first op's result.
    for tensor in (*first.inputs, *second.inputs):
        if (view := tensor.reshaped(shape)) is None:
            return None
        is_result = view.storage is first.output.storage
        operands.append(None if is_result else numbers.setdefault(view, len(numbers)))
    if len(numbers) not in Elementwise.operands:
        return None
    assert isinstance(first.primitive, Elementwise)
    assert isinstance(second.primitive, Elementwise)
    primitive = _chained(first.primitive, second.primitive, len(first.inputs), *operands)
    output = second.output.viewed(shape)
    return Op(second.id, primitive, tuple(numbers), output) if primitive else None


@memoised
def _chained(
    first: Elementwise, second: Elementwise, split: int, *operands: int | None
) -> Elementwise | None:
    """`operands` are the new registers of the first's `split` inputs, and then of the second's."""
    inputs, program = len(set(operands) - {None}), list[Instruction]()
    for primitive, own in ((first, operands[:split]), (second, operands[split:])):
        start = inputs + len(program)
        registers = [start - 1 if number is None else number for number in own]
        registers += range(start, start + len(primitive.program))
        program += [
            i._replace(arguments=tuple(registers[n] for n in i.arguments))
            for i in primitive.program
        ]
    return Elementwise(tuple(program)) if len(program) <= _MOST_INSTRUCTIONS else None
