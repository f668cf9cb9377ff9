"""Recognises attention in a plan, for backends that have a kernel for the whole of it."""

import math
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.fusion import SoleProducer, rewrite, single_instruction
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import FLOAT32, Tensor, memoised
from edgepool.ops.compiler.trimming import trimmed

_PLAIN_PRODUCT = p.MatMul(())
_BOOL = np.dtype(bool)
_NAN_GUARD = (
    p.Instruction("Equal", (0, 0), _BOOL),
    p.Instruction("Not", (2,), _BOOL),
    p.Instruction("Where", (3, 1, 0), FLOAT32),
)


def fuse_attention(plan: Plan) -> Plan:
    rules = [_attention, _scaled_factor, _interleaved_heads]
    fused = rewrite(_with_masks_summed(plan), rules)
    return trimmed(fused) if len(fused.ops) < len(plan.ops) else fused


def _with_masks_summed(plan: Plan) -> Plan:
    """Where scores get a bias and then a mask, as in MPNet, adds those two once for all layers."""
    scores = {op.inputs[0].storage for op in plan.ops if isinstance(op.primitive, p.Softmax)}
    products = {op.output.storage for op in plan.ops if isinstance(op.primitive, p.MatMul)}
    lowering, sums = Lowering(), dict[tuple[Tensor, Tensor], Tensor]()
    for op in plan.ops:
        is_scores = op.output.storage in scores and op.output.dtype == FLOAT32
        if is_scores and (found := _last_two_terms(op.primitive, len(op.inputs))):
            (shorter, first, second), inputs = found, list(op.inputs)
            terms = inputs[first], inputs[second]
            if all(x.dtype == FLOAT32 and x.storage not in products for x in terms):
                lowering.id = op.id
                sums[terms] = sums.get(terms) or lowering.apply("Add", *terms)
                inputs[first] = inputs[second] = sums[terms]
                op = Op(op.id, shorter, tuple(inputs), op.output)
        lowering.ops.append(op)
    return plan.with_ops(lowering.ops) if sums else plan


def _is_all_float32(op: Op) -> bool:
    """Whether it is elementwise, and converts nothing. Any instruction may have absorbed a cast."""
    if not isinstance(op.primitive, p.Elementwise):
        return False
    return all(dtype == FLOAT32 for dtype in op.primitive.register_types(op.inputs))


@memoised
def _last_two_terms(primitive: p.Primitive, inputs: int) -> tuple[p.Elementwise, int, int] | None:
    """For a program that ends by adding two inputs: it without its last step, and those inputs."""
    if not isinstance(primitive, p.Elementwise) or len(program := primitive.program) < 2:
        return None
    (_, first), (total, second) = (i.arguments[:1] + i.arguments[-1:] for i in program[-2:])
    read = [register for i in program for register in i.arguments]
    if any(i.function != "Add" or i.dtype != FLOAT32 for i in program[-2:]):
        return None
    if total != inputs + len(program) - 2 or max(first, second) >= inputs:
        return None
    if read.count(first) > 1 or read.count(second) > 1:
        return None
    return p.Elementwise(program[:-1]), first, second


def _attention(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Fuses `softmax(q @ k * scale + mask) @ v` into one op."""
    if op.primitive != _PLAIN_PRODUCT or len(op.inputs) > 3 or op.output.dtype != FLOAT32:
        return None
    weights, v, bias = op.inputs
    softmax = sole_producer(weights) if weights.is_dense else None
    unguarded = _before_nan_guard(softmax) if softmax else None
    if unguarded is not None:
        softmax = sole_producer(unguarded)
    if softmax is None or not isinstance(softmax.primitive, p.Softmax) or softmax.primitive.log:
        return None
    if softmax.output.shape[1:] != (weights.shape[-1], 1) or not bias.is_zero():
        return None
    scale, mask, first = 1.0, Tensor.of(0, FLOAT32), sole_producer(softmax.inputs[0])
    if first is not None and _is_all_float32(first):
        if (found := _scaled_and_masked(first, sole_producer)) is None:
            return None
        first, scale, added = found
        if added is not None:
            if (view := added.reshaped(weights.shape)) is None:
                return None
            mask = view
    if first is None or not isinstance(first.primitive, p.MatMul):
        return None
    q, k, bias, *residual = first.inputs
    if first.output.shape != weights.shape or not bias.is_zero():
        return None
    for function in first.primitive.activations:
        if function.name != "Linear" or function.b:
            return None
        scale *= function.a
    if residual:
        if scale != 1 or mask.scalar != 0:
            return None
        mask = residual[0]
    attention = p.Attention(scale, clears_nan=unguarded is not None)
    return Op(op.id, attention, (q, k, v, mask.broadcast(weights.shape)), op.output)


def _before_nan_guard(op: Op) -> Tensor | None:
    """The `x` of `Where(IsNaN(x), 0, x)`, with which PyTorch gives a fully masked row zeros."""
    if not isinstance(op.primitive, p.Elementwise) or op.primitive.program != _NAN_GUARD:
        return None
    x, zero = op.inputs
    return x if x.is_dense and x.dtype == FLOAT32 and zero.scalar == 0 else None


def _scaled_and_masked(
    op: Op, sole_producer: SoleProducer
) -> tuple[Op, float, Tensor | None] | None:
    """Reads a program as `product * scale + mask`, where the mask is optional."""
    assert isinstance(op.primitive, p.Elementwise)
    for register, x in enumerate(op.inputs):
        product = sole_producer(x) if x.is_dense else None
        if product is None or not isinstance(product.primitive, p.MatMul):
            continue
        scale, mask = 1.0, None
        for index, instruction in enumerate(op.primitive.program):
            arguments, function = instruction.arguments, instruction.function
            if len(arguments) != 2 or arguments.count(register) != 1 or mask is not None:
                return None
            other = arguments[arguments[0] == register]
            if other >= len(op.inputs) or op.inputs[other].storage is x.storage:
                return None
            value = op.inputs[other].scalar
            if function == "Add":
                mask = op.inputs[other]
            elif value and function == "Mul":
                scale *= value
            elif value and function == "Div" and arguments[0] == register:
                scale /= value
            else:
                return None
            register = len(op.inputs) + index
        return (product, scale, mask) if math.isfinite(scale) else None
    return None


def _scaled_factor(op: Op, sole_producer: SoleProducer) -> Op | None:
    """PyTorch exports attention with its queries and keys each multiplied by the scale's root."""
    if not isinstance(op.primitive, p.Attention):
        return None
    for index, x in enumerate(op.inputs[:2]):
        scaling, order = sole_producer(x), x.memory_order
        if not (scaling and (single := single_instruction(scaling))):
            continue
        instruction, (source, *others) = single
        factor = others[0].scalar if instruction.function == "Mul" else None
        is_whole = x.permuted(order).is_dense and x.size == source.size
        is_alone = sum(y.storage is x.storage for y in op.inputs) == 1
        view = source.reshaped(x.permuted(order).shape) if is_whole and is_alone else None
        if view is None or view.dtype != FLOAT32 or not factor or not math.isfinite(factor):
            continue
        view = view.unpermuted(order)
        if view.strides[-1 - index] == x.strides[-1 - index]:  # Kernels read along the depth.
            inputs = *op.inputs[:index], view, *op.inputs[index + 1 :]
            scaled = replace(op.primitive, scale=op.primitive.scale * factor)
            return replace(op, primitive=scaled, inputs=inputs)
    return None


def _interleaved_heads(op: Op, sole_producer: SoleProducer) -> Op | None:
    """Has attention write its heads interleaved, which saves the transposing copy after it."""
    if not isinstance(op.primitive, p.Copy) or len(op.inputs) != 1:
        return None
    (x,) = op.inputs
    attention = sole_producer(x)
    if attention is None or not isinstance(attention.primitive, p.Attention):
        return None
    order = x.memory_order
    if not (attention.output.is_dense and x.permuted(order).is_dense):
        return None
    output = op.output.permuted(order).reshaped(attention.output.shape)
    if output is None or output.strides[-1] != 1:
        return None
    return replace(attention, output=output)
