"""Merges steps so that fewer tensors pass through memory.

A rule looks at one step and at the producers that nothing else reads, and returns a step that does
the work of them all, or None.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from edgepool.ops import primitives as p
from edgepool.ops.formulas import ACTIVATIONS
from edgepool.ops.plan import Plan
from edgepool.ops.primitives import Elementwise, Function, Instruction, Step
from edgepool.ops.reference.functions import apply
from edgepool.ops.tensor import FLOAT32, Storage, Tensor

SoleProducer: TypeAlias = Callable[[Tensor], Step | None]
"""The step that wrote a tensor's storage, if only the step in hand reads it."""

Rule: TypeAlias = Callable[[Step, SoleProducer], Step | None]

MAX_INSTRUCTIONS = 24


def rewrite(plan: Plan, rules: Sequence[Rule]) -> Plan:
    """Applies the rules to each step until none fits. A fused step takes its last part's place."""
    readers = plan.readers()
    steps: dict[Storage, Step] = {}

    def sole_producer(tensor: Tensor) -> Step | None:
        return steps.get(tensor.storage) if readers[tensor.storage] == 1 else None

    def release(step: Step) -> None:
        for storage in {tensor.storage for tensor in step.inputs}:
            readers[storage] -= 1
            if not readers[storage] and storage in steps:
                release(steps.pop(storage))

    for step in plan.steps:
        while fused := next(filter(None, (rule(step, sole_producer) for rule in rules)), None):
            readers.update({tensor.storage for tensor in fused.inputs})
            release(step)
            step = fused
        steps[step.output.storage] = step
    return plan.with_steps(steps.values())


def fuse(plan: Plan) -> Plan:
    """The fusions that every backend gets."""
    return rewrite(rewrite(plan.pruned(), [_epilogue, _standardise_affine]), [_chain, _absorb_cast])


def single_instruction(step: Step) -> tuple[Instruction, list[Tensor]] | None:
    """The instruction and arguments of an elementwise step that has only one."""
    if not isinstance(step.primitive, Elementwise) or len(step.primitive.program) != 1:
        return None
    (instruction,) = step.primitive.program
    return instruction, [step.inputs[register] for register in instruction.arguments]


def as_function(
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


def _written_by(
    step: Step, producer: Step, primitive: p.Primitive, inputs: Sequence[Tensor]
) -> Step:
    """`producer`, changed, writing the output of `step`."""
    return Step(producer.id, primitive, tuple(inputs), step.output.viewed(producer.output.shape))


def _per_index(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """A constant as a vector, if in the shape [outer, length, inner] it varies only by length."""
    view = tensor.reshaped(shape) if tensor.is_constant else None
    if view is None or any(view.shape[axis] > 1 and view.strides[axis] for axis in (0, 2)):
        return None
    return Tensor(view.storage, view.shape[1:2], view.strides[1:2], view.offset)


def _folded(function: str, a: Tensor, b: Tensor) -> Tensor:
    return Tensor.of(apply(function, [a.array, b.array], 0, 0))


def _epilogue(step: Step, sole_producer: SoleProducer) -> Step | None:
    """A product adds its bias and residual, and applies activations, as it stores its result."""
    if not (single := single_instruction(step)) or step.output.dtype != FLOAT32:
        return None
    instruction, arguments = single
    for x, other in zip(reversed(arguments), arguments, strict=True):
        producer = sole_producer(x) if x.is_dense and x.dtype == FLOAT32 else None
        if producer is None or not isinstance(product := producer.primitive, p.Product):
            continue
        inputs, shape = list(producer.inputs), producer.output.shape
        if instruction.function == "Add" and not product.activations and other.storage != x.storage:
            if bias := _per_index(other, (x.size // shape[-1], shape[-1], 1)):
                inputs[2] = _folded("Add", inputs[2], bias)
                return _written_by(step, producer, product, inputs)
            if len(inputs) == 3 and other.is_dense and not other.is_constant:
                return _written_by(step, producer, product, [*inputs, other.viewed(shape)])
        if function := as_function(instruction, arguments, x):
            activated = replace(product, activations=(*product.activations, function))
            return _written_by(step, producer, activated, inputs)
    return None


def _standardise_affine(step: Step, sole_producer: SoleProducer) -> Step | None:
    """Standardising takes over a constant scale and shift that follow it."""
    if not (single := single_instruction(step)) or single[0].function not in ("Mul", "Add"):
        return None
    function, arguments = single[0].function, single[1]
    for x, other in zip(arguments, reversed(arguments), strict=True):
        producer = sole_producer(x) if x.is_dense else None
        if producer is None or not isinstance(producer.primitive, p.Standardise):
            continue
        if vector := _per_index(other, producer.output.shape):
            data, scale, shift = producer.inputs
            scale = _folded("Mul", scale, vector) if function == "Mul" else scale
            inputs = data, scale, _folded(function, shift, vector)
            return _written_by(step, producer, producer.primitive, inputs)
    return None


def _chain(step: Step, sole_producer: SoleProducer) -> Step | None:
    """An elementwise step computes an elementwise input itself."""
    if not isinstance(step.primitive, Elementwise):
        return None
    for x in step.inputs:
        producer = sole_producer(x) if x.is_dense else None
        if producer is None or not isinstance(producer.primitive, Elementwise):
            continue
        if any(other.storage is x.storage and not other.is_dense for other in step.inputs):
            continue
        for shape in (step.output.shape, producer.output.shape):
            if joined := _joined(producer, step, shape):
                return joined
    return None


def _absorb_cast(step: Step, sole_producer: SoleProducer) -> Step | None:
    """An instruction converts its own result, in place of a cast that alone reads it."""
    if not isinstance(step.primitive, Elementwise):
        return None
    program, first = step.primitive.program, len(step.inputs)
    types = [x.dtype for x in step.inputs] + [i.dtype for i in program]
    for index, (maker, cast) in enumerate(itertools.pairwise(program)):
        register = first + index
        readers = [i for i in program if register in i.arguments]
        if cast.function != "Cast" or cast.arguments != (register,) or len(readers) > 1:
            continue
        if maker.dtype == types[maker.arguments[-1]] and maker.dtype.name in ("float32", "int32"):
            later = [
                replace(i, arguments=tuple(n - (n > register) for n in i.arguments))
                for i in program[index + 2 :]
            ]
            merged = (*program[:index], replace(maker, dtype=cast.dtype), *later)
            return replace(step, primitive=Elementwise(merged))
    return None


def _joined(first: Step, second: Step, shape: Sequence[int]) -> Step | None:
    views = [[tensor.reshaped(shape) for tensor in step.inputs] for step in (first, second)]
    operands = [view for view in (*views[0], *views[1]) if view is not None]
    if len(operands) < len(first.inputs) + len(second.inputs):
        return None
    inputs = list(dict.fromkeys(x for x in operands if x.storage is not first.output.storage))
    program: list[Instruction] = []
    for step, own in zip((first, second), views, strict=True):
        assert isinstance(step.primitive, Elementwise)
        result = len(inputs) + len(program) - 1
        registers = [inputs.index(x) if x in inputs else result for x in own]
        for instruction in step.primitive.program:
            arguments = tuple(registers[register] for register in instruction.arguments)
            registers.append(len(inputs) + len(program))
            program.append(replace(instruction, arguments=arguments))
    if len(inputs) not in Elementwise.operands or len(program) > MAX_INSTRUCTIONS:
        return None
    return Step(second.id, Elementwise(tuple(program)), tuple(inputs), second.output.viewed(shape))
