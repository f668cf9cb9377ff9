"""Retypes a float32 plan to compute in float16 where that is safe. Its ports keep their types.

Products compute in float16, and so does the work between one product and the next. What comes
before the first or after the last stays in float32, such as scaling pixels or decoding boxes.

An op computes in float16 if its output has that type. Its parameters stay in float32, for the
backend to convert as it packs them: a product's constant weights and its bias, the constants of an
`AlongAxis`, and attention's mask. Its other inputs are float16.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from edgepool.ops import mapped
from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.formulas import ACTIVATIONS
from edgepool.ops.compiler.fusion import fuse
from edgepool.ops.compiler.lowering import Lowering, derived
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.replay.tape import opaque
from edgepool.ops.compiler.tensor import FLOAT16, FLOAT32, Array, Storage, Tensor, memoised

_NARROW_FORMULAS = frozenset(
    {*ACTIVATIONS, "Add", "Sub", "Mul", "Div", "Maximum", "Minimum", "PRelu", "Neg"}
    | {"Erf", "TanhGelu"}
)
"""Powers, logarithms and the like need float32's range."""

_SENSITIVE_FORMULAS = frozenset({"Floor", "Ceil", "Round", "Fmod", "Mod", "Sin", "Cos", "Log"})
"""These take coordinates, phases or spectra, whose last digits matter."""

_PRODUCTS = p.FloatProduct, p.Attention
_LEAST, _MOST = 2.0**-10, 2.0**12
"""The range for a constant's largest value, which leaves its other values and its results room."""

_HEAD_PERCENT = 1
"""The last products stay in float32, up to this share of the work. No later sum averages out their
rounding, which is a third of the squared error in ResNet-18."""

_LEAST_DEPTH = 8
"""A shallower matrix product is geometry, such as a transform of points, and gains nothing."""


def narrowed(plan: Plan, takes: Callable[[Op], bool], kept: Collection[str] = ()) -> Plan:
    """`takes` says if the backend has a float16 kernel for an op. `kept` are ids to leave alone.

    If nothing can be narrowed, the result is the same plan.
    """
    masks = _masks(plan)
    allowed = {
        op.output.storage
        for op in plan.ops
        if op.id not in kept and _is_safe(op, masks) and takes(op)
    }
    allowed -= _sensitive(plan)
    wanted = _leading_to_products(plan, allowed)
    others = [op for op in plan.ops if not (_is_product(op) and op.output.storage in wanted)]
    read_by_others = plan.with_ops(others).readers()
    retyping = _Retyping()
    for op in plan.ops:
        variables = [x.storage for x in _operands(op) if not x.is_constant]
        follows = bool(variables) and retyping.narrow.issuperset(variables)
        # A copy that only products read moves half as much if it comes after the conversion.
        feeds = isinstance(op.primitive, p.Copy) and not read_by_others[op.output.storage]
        retyping.add(op, op.output.storage in wanted and (follows or feeds or _is_product(op)))
    if not retyping.narrow:
        return plan
    outputs = {name: retyping.converted(x, False) for name, x in plan.outputs.items()}
    return fuse(Plan(plan.inputs, outputs, tuple(retyping.lowering.ops), is_narrowed=True))


def _is_product(op: Op) -> bool:
    return isinstance(op.primitive, _PRODUCTS)


def _is_parameter(op: Op, index: int) -> bool:
    match op.primitive:
        case p.FloatProduct():
            return index in (1, 2) and op.inputs[index].is_constant
        case p.Attention():
            return index == 3
        case p.AlongAxis():
            return index > 0
    return op.inputs[index].dtype != FLOAT32


def _operands(op: Op) -> list[Tensor]:
    """The inputs that are float16 if the op is."""
    return [x for index, x in enumerate(op.inputs) if not _is_parameter(op, index)]


def _magnitude(constant: Storage) -> float:
    """The largest finite size among the values. A cached model is not read for it again."""

    def largest(values: Array) -> Array:
        size = np.maximum(values.max(initial=0), -values.min(initial=0))
        if not np.isfinite(size):
            size = np.abs(values[np.isfinite(values)]).max(initial=0)
        mapped.release(values)
        return np.array([size])

    def stored(whole: Tensor) -> Tensor:
        return Tensor.of(mapped.derived(whole.array, "magnitude", largest).view(FLOAT32).copy())

    return float(derived(constant.whole, "magnitude", stored).array[0])


def _is_huge(x: Tensor) -> bool:
    return x.is_constant and x.dtype == FLOAT32 and _is_above_range(x.storage)


@opaque
def _is_above_range(constant: Storage) -> bool:
    return _magnitude(constant) > _MOST


@opaque
def _is_in_range(constant: Storage) -> bool:
    return _fits(_magnitude(constant))


@opaque
def _is_uniform(constant: Tensor) -> bool:
    return not np.ptp(constant.array)


@opaque
def _as_halves(constant: Storage) -> Tensor:
    return derived(constant.whole, FLOAT16, lambda whole: Tensor.of(whole.array, FLOAT16))


def _fits(size: float) -> bool:
    return size in (0, math.inf) or _LEAST <= size <= _MOST


def _masks(plan: Plan) -> set[Storage]:
    """The tensors that may hold a huge constant, as the masks of attention do."""
    masks: set[Storage] = set()
    for op in plan.ops:
        carries = isinstance(op.primitive, p.Elementwise | p.Copy)
        if carries and any(x.storage in masks or _is_huge(x) for x in op.inputs):
            masks.add(op.output.storage)
    return masks


def _is_safe(op: Op, masks: set[Storage]) -> bool:
    primitive, operands = op.primitive, _operands(op)
    if op.output.dtype != FLOAT32 or any(x.storage in masks for x in operands):
        return False
    if any(x.dtype != FLOAT32 for x in operands):
        return False
    constants = [x for x in operands if x.is_constant]
    parameters: list[p.Function | p.Instruction] = []
    if isinstance(primitive, p.FloatProduct):
        is_shallow = isinstance(primitive, p.MatMul) and op.inputs[0].shape[-1] < _LEAST_DEPTH
        if is_shallow or _is_huge(op.inputs[2]):
            return False
        constants += [x for x in op.inputs[1:2] if x.is_constant]
        parameters += primitive.activations
    elif isinstance(primitive, p.Elementwise):
        if len(operands) < len(op.inputs) or not all(map(_is_narrow_formula, primitive.program)):
            return False
        parameters += primitive.program
    sizes = [abs(n) for f in parameters for n in (f.a, f.b)]
    return all(map(_fits, sizes)) and all(_is_in_range(x.storage) for x in constants)


def _is_narrow_formula(i: p.Instruction) -> bool:
    """A square is the start of a variance or a length, which needs float32's range."""
    squares = i.function == "Square" or (i.function == "Mul" and len(set(i.arguments)) == 1)
    return i.dtype == FLOAT32 and i.function in _NARROW_FORMULAS and not squares


def _sensitive(plan: Plan) -> set[Storage]:
    """The floats that indices, phases or logarithms come from, back to a layer of the network."""
    found: set[Storage] = set()
    for op in reversed(plan.ops):
        primitive = op.primitive
        passes = op.output.storage in found
        if isinstance(primitive, p.Elementwise):
            passes |= any(map(_is_sensitive_formula, primitive.program))
        elif isinstance(primitive, p.MatMul):  # Without a learnt bias, it is a fixed transform.
            passes = passes and _is_uniform(op.inputs[2])
        elif isinstance(primitive, (*_PRODUCTS, p.Softmax, p.Standardise)):
            passes = False
        if passes:
            found.update(x.storage for x in op.inputs if x.dtype == FLOAT32)
    return found


def _is_sensitive_formula(i: p.Instruction) -> bool:
    return i.function in _SENSITIVE_FORMULAS or (i.dtype.kind == "i" and i.dtype.itemsize >= 4)


def _leading_to_products(plan: Plan, allowed: set[Storage]) -> set[Storage]:
    """The outputs of the allowed products, and of the allowed ops on the way to one."""
    needed: set[Storage] = set()
    spare = _HEAD_PERCENT * plan.multiplications // 100
    for op in reversed(plan.ops):
        is_last = _is_product(op) and op.output.storage not in needed
        if is_last and op.multiplications <= spare:
            spare -= op.multiplications
        elif op.output.storage in allowed and (is_last or op.output.storage in needed):
            needed.update(x.storage for x in (op.output, *_operands(op)))
    return needed & allowed


class _Retyping:
    """Collects the new ops. A tensor is converted once, when it is first read in the other type."""

    def __init__(self) -> None:
        self.lowering = Lowering()
        self.narrow: set[Storage] = set()
        self._versions: dict[tuple[Storage, bool], Storage] = {}

    def add(self, op: Op, is_narrow: bool) -> None:
        self.lowering.id, primitive, output = op.id, op.primitive, op.output
        inputs = [
            self.converted(x, is_narrow and not _is_parameter(op, index))
            for index, x in enumerate(op.inputs)
        ]
        if is_narrow:
            self.narrow.add(output.storage)
            output = replace(output, storage=Storage(FLOAT16, output.storage.size))
            self._versions[op.output.storage, True] = output.storage
            if isinstance(primitive, p.Elementwise):
                primitive = _narrow_program(primitive)
        self.lowering.ops.append(Op(op.id, primitive, tuple(inputs), output))

    def converted(self, x: Tensor, is_narrow: bool) -> Tensor:
        if not is_narrow and x.storage not in self.narrow:
            return x
        if (key := (x.storage, is_narrow)) not in self._versions:
            source = self._versions.get((x.storage, True), x.storage)
            self._versions[key] = (
                _as_halves(source)
                if x.is_constant
                else self.lowering.cast(source.whole, FLOAT16 if is_narrow else FLOAT32)
            ).storage
        return replace(x, storage=self._versions[key])


@memoised
def _narrow_program(primitive: p.Elementwise) -> p.Elementwise:
    return p.Elementwise(tuple(i._replace(dtype=FLOAT16) for i in primitive.program))
