"""Values that emit LLVM IR as they are used, and the basic arithmetic on them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.extending import models, register_model

from edgepool.ops.neon.machine import INSTRUCTION_SETS

ISA = INSTRUCTION_SETS[os.environ["EDGEPOOL_COMPILE_FOR"]]
LANES = ISA.lanes
DISGUISE = "disguised."
"""Numba also generates code, for a plain CPU of this machine's kind. That would abort on another
CPU's intrinsics, and rewrite masked ones as scalar code in the IR that is kept. So each passes as
the call of a function with this prefix, which the compiler takes off."""

ROUNDER = 1.5 * 2**23
"""Adding it to a float32 rounds to even, and leaves the integer in the low bits."""

BUILDERS: list[Any] = []
"""A stack of IR builders. Instructions are emitted into the last one."""


class _HalfType(types.Float):  # type: ignore[misc]
    """Numba has no float16 on CPUs."""


@register_model(_HalfType)
class _HalfModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, half: _HalfType) -> None:
        super().__init__(manager, half, ir.HalfType())


HALF = _HalfType("float16")
for symbol in ("__extendhfsf2", "__truncsfhf2"):  # Only in Numba's own code, which never runs.
    binding.add_symbol(symbol, 1)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(llvm_type(vector.element), vector.lanes))


def llvm_type(kind: Any) -> Any:
    return default_manager[kind].get_value_type()


def element_type(name: str) -> Any:
    """Numba's type for a NumPy name."""
    return {"bool": types.boolean, "float16": HALF}.get(name) or getattr(types, name)


def lanes_of(element: Any) -> int:
    """The lanes that kernels compute on at once. A register holds twice as many halves."""
    return 2 * LANES if str(element) == "float16" else LANES


def emit() -> Any:
    return BUILDERS[-1]


def _method(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda x, y: operate(name, y, x) if reflected else operate(name, x, y)


class Value:
    """A scalar, a vector or a pointer. A number or scalar that meets a vector is broadcast."""

    def __init__(self, code: Any, kind: Any) -> None:
        self.code, self.kind = code, kind

    @property
    def element(self) -> Any:
        return getattr(self.kind, "element", self.kind)

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return getattr(self.kind, "lanes", 0)

    def like(self, element: Any) -> Any:
        """The type with these lanes and another element."""
        return VectorType(element, self.lanes) if self.lanes else element

    def __getitem__(self, index: Any) -> Value:
        return Value(emit().load((self + index).code), self.kind.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        emit().store(as_type(value, self.kind.dtype).code, (self + index).code)

    def __neg__(self) -> Value:
        return operate("neg", self)

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __and__, __or__, __xor__ = _method("and"), _method("or"), _method("xor")
    __lshift__, __rshift__ = _method("shift_left"), _method("shift_right")
    __lt__, __gt__ = _method("less"), _method("less", True)
    __le__, __ge__ = _method("less_equal"), _method("less_equal", True)


Scalar: TypeAlias = Value | int
"""An integer field of a record, which inside an intrinsic is a `Value`."""


def is_float(element: Any) -> bool:
    return isinstance(element, types.Float)


def _suffix(kind: Any) -> str:
    if isinstance(kind, types.CPointer):
        return "p0"
    if isinstance(kind, VectorType):
        return f"v{kind.lanes}{_suffix(kind.element)}"
    return f"{'f' if is_float(kind) else 'i'}{getattr(kind, 'bitwidth', 1)}"


def call_llvm(name: str, result: Any, arguments: Sequence[Value], *overloads: Any) -> Value:
    """Calls an intrinsic of LLVM's, whose full name ends in the types that it is overloaded on."""
    returned = ir.VoidType() if result is None else llvm_type(result)
    signature = ir.FunctionType(returned, [x.code.type for x in arguments])
    full_name = ".".join([name, *map(_suffix, overloads)])
    if name.startswith("llvm."):
        full_name = DISGUISE + full_name
        binding.add_symbol(full_name, 1)
    function = cgutils.get_or_insert_function(emit().module, signature, full_name)
    return Value(emit().call(function, [x.code for x in arguments]), result)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Lanes of `a`, and beyond its width of `b`."""
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), list(picks))
    return Value(emit().shuffle_vector(a.code, b.code, mask), VectorType(a.element, len(picks)))


def as_type(x: Any, kind: Any) -> Value:
    """Converts a number or a value, spreading a scalar over a vector's lanes."""
    element, lanes = getattr(kind, "element", kind), getattr(kind, "lanes", 0)
    if not isinstance(x, Value):
        x = Value(llvm_type(element)(float(x) if is_float(element) else int(x)), element)
    converted = convert(x, element)
    if converted.lanes or not lanes:
        return converted
    first = emit().insert_element(llvm_type(kind)(ir.Undefined), converted.code, ir.IntType(32)(0))
    return shuffle(Value(first, kind), Value(first, kind), [0] * lanes)


def convert(x: Value, element: Any) -> Value:
    """Floats become integers towards zero, saturating."""
    source, kind = x.element, x.like(element)
    if source == element:
        return x
    if HALF in (source, element) and types.float32 not in (source, element):
        return convert(convert(x, types.float32), element)
    if element == types.boolean:
        return operate("not", operate("equal", x, 0))
    signed = getattr(source, "signed", False)
    wider = getattr(element, "bitwidth", 64) > getattr(source, "bitwidth", 1)
    if is_float(source) and not is_float(element):
        return _saturated(x, element)
    if is_float(element):
        resize = "fpext" if wider else "fptrunc"
        instruction = resize if is_float(source) else "sitofp" if signed else "uitofp"
    else:
        instruction = ("sext" if signed else "zext") if wider else "trunc"
    return Value(getattr(emit(), instruction)(x.code, llvm_type(kind)), kind)


def widened(x: Value) -> Value:
    """Halves as float32, and any other type as it is."""
    return convert(x, types.float32) if x.element == HALF else x


def _saturated(x: Value, element: Any) -> Value:
    kind = x.like(element)
    if element.bitwidth < 32:  # Clamping first is far cheaper than LLVM's general form.
        number = operate("where", operate("equal", x, x), x, 0)
        return convert(whole(clamp(number, element.minval, element.maxval)), element)
    return call_llvm(f"llvm.fpto{'s' if element.signed else 'u'}i.sat", kind, [x], kind, x.kind)


def whole(x: Value) -> Value:
    """Converts floats to int32 without saturating. The caller knows that they fit."""
    kind = x.like(types.int32)
    return Value(emit().fptosi(x.code, llvm_type(kind)), kind)


def reinterpret(x: Value, kind: Any) -> Value:
    return Value(emit().bitcast(x.code, llvm_type(kind)), kind)


def unified(*operands: Any) -> list[Value]:
    """The operands, converted to the type of the last vector among them, or of the last value."""
    values = [x for x in operands if isinstance(x, Value)]
    kind = next((x for x in reversed(values) if x.lanes), values[-1]).kind
    return [as_type(x, kind) for x in operands]


def fma(x: Any, y: Any, z: Any) -> Value:
    """`x * y + z`, rounded once. Nothing else is ever contracted, so results are reproducible."""
    a, b, c = unified(x, y, z)
    if a.element == HALF and not ISA.is_arm:  # LLVM would call a library for each lane.
        return convert(fma(*map(widened, (a, b, c))), HALF)
    return call_llvm("llvm.fma", a.kind, [a, b, c], a.kind)


def at_least(x: Value, bound: Any) -> Value:
    """The maximum, in one instruction. It keeps a NaN in `x`, but may lose one in `bound`."""
    if ISA.is_arm or not is_float(x.element):
        return operate("maximum", x, bound)
    return operate("where", x < bound, bound, x)


def at_most(x: Value, bound: Any) -> Value:
    if ISA.is_arm or not is_float(x.element):
        return operate("minimum", x, bound)
    return operate("where", x > bound, bound, x)


def clamp(x: Value, low: Any, high: Any) -> Value:
    return at_most(at_least(x, low), high)


_FLOAT_INSTRUCTIONS = {name: f"f{name}" for name in ("add", "sub", "mul", "div", "neg")}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}
_INTEGER_INSTRUCTIONS = {"and": "and_", "or": "or_", "not": "not_"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}


def operate(name: str, *operands: Any) -> Value:
    """One of the operators of `formulas`. Those that LLVM has no instruction for call libm."""
    first = operands[0]
    if isinstance(first, Value) and isinstance(first.kind, types.CPointer):
        offset = as_type(operands[1], types.int64)
        return Value(emit().gep(first.code, [offset.code]), first.kind)
    if name == "where":
        return _where(*operands)
    values = unified(*operands)
    x, codes = values[0], [value.code for value in values]
    if name in _COMPARISONS:
        signed = "icmp_signed" if getattr(x.element, "signed", False) else "icmp_unsigned"
        compare = getattr(emit(), "fcmp_ordered" if is_float(x.element) else signed)
        return Value(compare(_COMPARISONS[name], *codes), x.like(types.boolean))
    return _on_floats(name, values) if is_float(x.element) else _on_integers(name, values)


def _where(condition: Value, yes: Any, no: Any) -> Value:
    x, y = unified(yes, no)
    if condition.lanes:
        x, y = (as_type(value, condition.like(x.element)) for value in (x, y))
    return Value(emit().select(condition.code, x.code, y.code), x.kind)


def _on_floats(name: str, values: list[Value]) -> Value:
    x, y = values[0], values[-1]
    if name in _FLOAT_INSTRUCTIONS:
        instruction = getattr(emit(), _FLOAT_INSTRUCTIONS[name])
        return Value(instruction(*(value.code for value in values)), x.kind)
    if name in ("maximum", "minimum") and not ISA.is_arm:  # LLVM's own takes twice as long on x86.
        bounded = at_least(x, y) if name == "maximum" else at_most(x, y)
        return _where(operate("equal", y, y), bounded, y)
    if name in ("maximum", "minimum", "abs", "round", "floor", "ceil", "sqrt"):
        return call_llvm(f"llvm.{_FLOAT_INTRINSICS.get(name, name)}", x.kind, values, x.kind)
    result = llvm_type(x.kind)(ir.Undefined)
    for lane in map(ir.IntType(32), range(x.lanes)):
        scalars = [Value(emit().extract_element(v.code, lane), x.element) for v in values]
        result = emit().insert_element(result, call_llvm(f"{name}f", x.element, scalars).code, lane)
    return Value(result, x.kind)


def _on_integers(name: str, values: list[Value]) -> Value:
    x, y = values[0], values[-1]
    signed = getattr(x.element, "signed", False)
    if name in ("maximum", "minimum"):
        return call_llvm(f"llvm.{'s' if signed else 'u'}{name[:3]}", x.kind, values, x.kind)
    if name == "abs":
        return _where(x < 0, -x, x)
    if name == "neg":
        return 0 - x
    if name in ("div", "fmod"):
        return _divided(x, y, "div" if name == "div" else "rem", signed)
    if name in ("shift_left", "shift_right"):
        shift = emit().shl if name == "shift_left" else emit().ashr if signed else emit().lshr
        return _where(y < x.element.bitwidth, Value(shift(x.code, y.code), x.kind), 0)
    instruction = getattr(emit(), _INTEGER_INSTRUCTIONS.get(name, name))
    return Value(instruction(*(value.code for value in values)), x.kind)


def _divided(x: Value, y: Value, part: str, signed: bool) -> Value:
    """Integer division that avoids the traps: a divisor of 0, and the lowest integer over -1."""
    zero = operate("equal", y, 0)
    traps = zero | operate("equal", y, -1) if signed else zero
    divide = getattr(emit(), f"{'s' if signed else 'u'}{part}")
    result = Value(divide(x.code, _where(traps, 1, y).code), x.kind)
    return _where(zero, 0, _where(traps, -result, result))
