"""Lets Numba kernels call intrinsics that are written as plain Python.

Numba's own loops do not keep a tile in registers. An `@intrinsic` function runs once, at compile
time, on `Value`s, so its Python loops and lists unroll into registers. LLVM then lowers the same
vector IR to each instruction set.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from edgepool.ops.neon.jit.memory import Code, HostPointer, field_types, listed
from edgepool.ops.neon.jit.value import BUILDERS, Scalar, Value, as_type, emit, llvm_type

F = TypeVar("F", bound=Callable[..., Any])
_PLAIN_FIELDS = {int: types.int64, Code: types.int64, float: types.float64, type(None): types.none}


def jit(function: F) -> F:
    """Compiles a function that allocates nothing and raises nothing, to be inlined."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: F = numba.njit(
        function, error_model="numpy", forceinline=True, _nrt=False, **wrappers
    )
    return compiled


def numba_type(field: Any) -> Any:
    """Numba's type for a field of a record."""
    if record := listed(field):
        return types.CPointer(numba_type(record))
    if issubclass(field, HostPointer):
        return types.CPointer(getattr(types, field.element))
    if issubclass(field, tuple):
        return types.BaseTuple.from_types([numba_type(f) for f in field_types(field)], field)
    return _PLAIN_FIELDS[field]


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Numba code call the function. Other intrinsics call it as ordinary Python."""
    _register(function, function, lambda kinds: True, types.VarArg(types.Any))
    return function


def _register(
    key: Any, function: Callable[..., Any], accepts: Callable[[Any], bool], *pattern: Any
) -> None:
    results: dict[Any, Any] = {}

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, kinds: Any, keywords: Any) -> Any:
            kinds = tuple(map(types.unliteral, kinds))
            if not accepts(kinds):
                return None
            if kinds not in results:  # A trial run in a throwaway function gives the type.
                signature = ir.FunctionType(ir.VoidType(), [llvm_type(kind) for kind in kinds])
                rehearsal = ir.Function(ir.Module(), signature, "rehearsal")
                builder = ir.IRBuilder(rehearsal.append_basic_block())
                result = _run(function, builder, kinds, rehearsal.args)
                results[kinds] = types.none if result is None else result.kind
            return results[kinds](*kinds)

    Template.key = key
    infer_global(key, types.Function(Template))

    @lower_builtin(key, *pattern)  # type: ignore[untyped-decorator]
    def lower(context: Any, builder: Any, signature: Any, codes: Any) -> Any:
        result = _run(function, builder, signature.args, codes)
        return context.get_dummy_value() if result is None else result.code


def _run(function: Callable[..., Any], builder: Any, kinds: Sequence[Any], codes: Any) -> Any:
    BUILDERS.append(builder)
    try:
        return function(*map(_unpacked, codes, kinds))
    finally:
        BUILDERS.pop()


def _unpacked(code: Any, kind: Any) -> Any:
    if not isinstance(kind, types.BaseNamedTuple):
        return Value(code, kind)
    fields = (_unpacked(emit().extract_value(code, i), field) for i, field in enumerate(kind))
    return kind.instance_class(*fields)


def _offsets_a_pointer(kinds: Any) -> bool:
    return isinstance(kinds[0], types.CPointer) and isinstance(kinds[-1], types.Integer)


_register(operator.add, operator.add, _offsets_a_pointer, types.CPointer, types.Integer)


class Cell:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, value: Value) -> None:
        self._kind = value.kind
        self._slot = cgutils.alloca_once_value(emit(), value.code)

    @property
    def value(self) -> Value:
        return Value(emit().load(self._slot), self._kind)

    @value.setter
    def value(self, value: Value) -> None:
        emit().store(as_type(value, self._kind).code, self._slot)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """`range` at run time: the body of a `for` over it is emitted once."""
    bounds = (as_type(bound, types.int64).code for bound in (start, stop, step))
    with cgutils.for_range_slice(emit(), *bounds) as (index, _):
        yield Value(index, types.int64)


@contextmanager
def when(condition: Scalar, likely: bool | None = None) -> Iterator[None]:
    with emit().if_then(as_type(condition, types.boolean).code, likely):
        yield


def either(condition: Scalar) -> Iterator[bool]:
    """`if` and `else` at run time: the body of a `for` over it is emitted for True, then False."""
    with emit().if_else(as_type(condition, types.boolean).code) as branches:
        for truth, branch in zip((True, False), branches, strict=True):
            with branch:
                yield truth


def _fields(record: Any) -> Iterator[Any]:
    for kind, value in zip(field_types(type(record)), record, strict=True):  # type: ignore[arg-type]
        if isinstance(value, tuple):
            yield from _fields(value)
        else:
            is_number = kind in _PLAIN_FIELDS
            yield (as_type(value, _PLAIN_FIELDS[kind]) if is_number else value).code


@intrinsic
def call(code: Value, arguments: Any, part: Any = 0, scratch: Value | None = None) -> None:
    """Calls another kernel, with a record or with the address of one."""
    address = ir.IntType(8).as_pointer()
    if isinstance(arguments, tuple):
        packed = cgutils.make_anonymous_struct(emit(), list(_fields(arguments)))
        record = cgutils.alloca_once_value(emit(), packed)
    else:
        record = emit().inttoptr(arguments.code, address)
    unused = cgutils.alloca_once(emit(), address)  # For Numba's result and exception.
    memory = address(None) if scratch is None else scratch.code
    codes = [unused, unused, record, as_type(part, types.int64).code, memory]
    signature = ir.FunctionType(ir.IntType(32), [value.type for value in codes])
    emit().call(emit().inttoptr(code.code, signature.as_pointer()), codes)
