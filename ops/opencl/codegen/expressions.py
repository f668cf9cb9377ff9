"""Renders the terms of `formulas` as OpenCL C functions.

A value is stored in the C type of its size. It is held in the same, except that a float16 is held
as a float, since few devices can compute on halves.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from edgepool.ops.compiler.formulas import FORMULAS, Operand
from edgepool.ops.compiler.tensor import FLOAT16, FLOAT32, DType

BOOL: DType = np.dtype(bool)

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_TESTS = {"less": "{0} < {1}", "less_equal": "{0} <= {1}", "equal": "{0} == {1}"}
_ANY = {
    **_TESTS,
    "where": "{0} ? {1} : {2}",
    "maximum": "{0} < {1} || {1} != {1} ? {1} : {0}",
    "minimum": "{0} > {1} || {1} != {1} ? {1} : {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_FLOAT = {
    **_ANY,
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "round": "rint({0})",
    # Some drivers stop one rounding error short of 1, which a large factor then magnifies.
    "tanh": "fabs({0}) > 10.0f ? sign({0}) : tanh({0})",
}
# Signed overflow is undefined in C, so these compute in the unsigned type `{u}`, which wraps.
_UNSIGNED = {
    **_ANY,
    "add": "({u}){0} + ({u}){1}",
    "sub": "({u}){0} - ({u}){1}",
    "mul": "({u}){0} * ({u}){1}",
    "neg": "-({u}){0}",
    "div": "{1} ? {0} / {1} : 0",
    "fmod": "{1} ? {0} % {1} : 0",
    "abs": "abs({0})",
    "not": "~{0}",
    "shift_left": "{1} < {bits} ? ({u}){0} << {1} : 0",
    "shift_right": "{1} < {bits} ? {0} >> {1} : 0",
}
_SIGNED = {
    **_UNSIGNED,
    "div": "{1} == -1 ? -({u}){0} : {1} ? {0} / {1} : 0",
    "fmod": "{1} && {1} != -1 ? {0} % {1} : 0",
}
_BOOLEAN = {**_ANY, "not": "!{0}", "add": _ANY["or"], "mul": _ANY["and"]}
_OPERATORS = {"f": _FLOAT, "u": _UNSIGNED, "i": _SIGNED, "b": _BOOLEAN}


def stored_type(dtype: DType) -> str:
    if dtype == FLOAT32:
        return "float"
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


def held_type(dtype: DType) -> str:
    return "float" if dtype == FLOAT16 else stored_type(dtype)


def widened(dtype: DType) -> DType:
    """A type of at least 32 bits with every value of `dtype`. Mesa crashes on loops over bytes."""
    if dtype.kind == "f":
        return FLOAT32
    return dtype if dtype.itemsize >= 4 else np.dtype(np.int32)


def loaded(expression: str, dtype: DType) -> str:
    """A stored value as it is held."""
    if dtype == BOOL:
        return f"({expression} != 0)"
    return f"from_half({expression})" if dtype == FLOAT16 else expression


def stored(expression: str, dtype: DType) -> str:
    """A held value as it is stored."""
    return f"to_half({expression})" if dtype == FLOAT16 else expression


def cast(expression: str, source: DType, target: DType) -> str:
    """Converts between held values. `expression` may be evaluated several times."""
    if target == BOOL:
        return f"({expression} != 0)"
    if target == FLOAT16:
        return f"from_half(to_half({expression}))"
    if source == target:
        return expression
    if source.kind == "f" and target.kind != "f":
        return _saturated(f"({expression})", target)
    return f"({held_type(target)})({expression})"


def _saturated(x: str, target: DType) -> str:
    """A float as an integer, with NaN as 0. Mesa crashes on this with `convert_char_sat`."""
    kind, info = held_type(target), np.iinfo(target)
    low, beyond = _literal(info.min, FLOAT32), _literal(info.max + 1, FLOAT32)
    within = f"({kind})({x} == {x} ? fmax({x}, {low}) : 0.0f)"
    return f"({x} >= {beyond} ? ({kind}){info.max}UL : {within})"


def function(name: str, formula: str, arguments: Sequence[DType], result: DType) -> str:
    """Defines `name(x, ..., a, b)`, which takes the formula's arguments and both parameters."""
    return _function(name, formula, tuple(arguments), result, held_type)


def vector_function(name: str, formula: str) -> str:
    """As `function`, on vectors of float32. A driver's `exp` and the like are faster on those."""
    return _function(name, formula, (FLOAT32,) * FORMULAS[formula].arity, FLOAT32, _vector_type)


def _vector_type(dtype: DType) -> str:
    return "VECTOR(int)" if dtype == BOOL else "VECTOR(float)"


@functools.cache
def _function(
    name: str,
    formula: str,
    arguments: tuple[DType, ...],
    result: DType,
    c_type: Callable[[DType], str],
) -> str:
    leaves = dict(zip("xyz", arguments, strict=False)) | {"a": FLOAT32, "b": FLOAT32}
    lines: list[str] = []

    def evaluate(term: Operand) -> tuple[str, DType]:
        if isinstance(term, int | float):
            return f"(({c_type(arguments[-1])}){_literal(term, arguments[-1])})", arguments[-1]
        if not term.arguments:
            return term.operator, leaves[term.operator]
        values, types = zip(*map(evaluate, term.arguments), strict=True)
        dtype = BOOL if term.operator in _TESTS else types[-1]
        value = _operation(term.operator, values, types[-1])
        lines.append(f"    const {c_type(dtype)} t{len(lines)} = {value};")
        return f"t{len(lines) - 1}", dtype

    value, dtype = evaluate(FORMULAS[formula].term)
    parameters = ", ".join(f"{c_type(kind)} {leaf}" for leaf, kind in leaves.items())
    head = f"INLINE {c_type(result)} {name}({parameters}) {{"
    return "\n".join([head, *lines, f"    return {cast(value, dtype, result)};", "}\n"])


def _operation(operator: str, values: Sequence[str], dtype: DType) -> str:
    template = _OPERATORS[dtype.kind].get(operator)
    if template is None:  # The rest have the names of OpenCL's built-in functions.
        return f"{operator}({', '.join(values)})"
    unsigned = "ulong" if dtype.itemsize == 8 else "uint"
    return template.format(*values, u=unsigned, bits=8 * dtype.itemsize)


def _literal(value: float, dtype: DType) -> str:
    return f"{float(value)!r}f" if dtype.kind == "f" else str(int(value))
