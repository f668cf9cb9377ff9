"""Every kernel that a workload can ask for. The set is finite, so `edgepool warm` compiles it."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, get_args, get_type_hints

import numpy as np

from edgepool.ops.compiler.formulas import FORMULAS
from edgepool.ops.compiler.primitives import Trees
from edgepool.ops.compiler.winograd import INTEGER_METHOD
from edgepool.ops.neon.jit.library import Variant
from edgepool.ops.neon.machine import InstructionSet
from edgepool.ops.neon.microkernels import DEPTHWISE_ROWS, MICROKERNELS, Microkernel, fastest
from edgepool.ops.neon.support import NUMBERS
from edgepool.ops.neon.workloads import depthwise, elementwise, pooling, trees, winograd_tiles

_FLOAT, _BYTES, _INDICES, _BOTH = ["float32"], ["int8", "uint8"], ["int32", "int64"], [0, 1]
_SIZES = [1, 2, 4, 8]
_TYPES = [*NUMBERS, "bool", "float16"]
_LONGEST_WINOGRAD_WINDOW = 11
_TREE_FUNCTIONS = get_args(get_type_hints(Trees)["function"])
_WITHOUT_VARIANTS = (
    "team.run",
    "copying.copy",
    "elementwise.interpret",
    "indirect_convolution.convolve",
    "depthwise.convolve",
    "bottleneck.run",
    "winograd.convolve",
    "ranking.suppress",
    "photos.resize",
    "quantised.look_up",
)


def all_kernels(isa: InstructionSet) -> list[tuple[str, Variant]]:
    """The slowest to compile come first, so that the compilers end together."""
    kernels: list[tuple[str, Variant]] = [(name, ()) for name in _WITHOUT_VARIANTS]
    for name, *choices in (*_products(isa), *_others(isa), *_formulas()):
        kernels += [(name, _flat(chosen)) for chosen in itertools.product(*choices)]
    return kernels


def _flat(chosen: Iterable[Any]) -> Variant:
    return tuple(x for part in chosen for x in (part if isinstance(part, tuple) else [part]))


def _products(isa: InstructionSet) -> Iterator[tuple[Any, ...]]:
    """A kernel's name, and the choices for each part of its variant."""
    byte_types = [(x, y) for x in _BYTES for y in (*_BYTES, "int32", f"{x} small")]
    for element in _floats(isa):
        one = fastest(isa, element)
        yield "microkernel.gemm", _widths(isa, one), [one.name], [element], [element]
    for one in _byte_methods(isa, MICROKERNELS):
        yield "integer_microkernel.gemm", _widths(isa, one), [one.name], byte_types
    yield "depthwise.lines", [*depthwise.FLOAT_WINDOWS, depthwise.ANY_WINDOW], _floats(isa)
    windows = [*depthwise.INTEGER_WINDOWS, depthwise.ANY_WINDOW]
    methods = [one.name for one in _byte_methods(isa, DEPTHWISE_ROWS)]
    yield "integer_depthwise.lines", windows, methods, byte_types
    yield "quantised.add", _BYTES, _BYTES, _BYTES
    yield "winograd.mix", _floats(isa)
    for stride, element in itertools.product((1, 2), _floats(isa)):
        for taps in range(stride + 1, _LONGEST_WINOGRAD_WINDOW):
            for name in ("winograd.into", "winograd.out_of"):
                yield name, winograd_tiles.methods(taps, stride, element), [element]
    if winograd_tiles.pays_on_bytes(isa):
        yield (
            "integer_microkernel.gemm",
            _widths(isa, MICROKERNELS["shorts"]),
            [("shorts", "int16", "int32")],
        )
        yield "winograd.into", [INTEGER_METHOD], _BYTES
        yield "winograd.out_of", [INTEGER_METHOD], sorted({result for _, result in byte_types})
    yield "attention.attend", [0, 1, -1], _floats(isa)


def _widths(isa: InstructionSet, method: Microkernel) -> range:
    return range(1, len(method.tile_rows(isa)) + 1)


def _byte_methods(isa: InstructionSet, among: Collection[str]) -> list[Microkernel]:
    """Those that some weights choose, whether or not they need too many extra steps."""
    plain = [name for name in among if not MICROKERNELS[name].largest_sum]
    choices = itertools.product((0, -127, -128, -255), (among, plain), (False, True))
    chosen = {fastest(isa, "int8", low, 0, names, on_a55).name for low, names, on_a55 in choices}
    return [MICROKERNELS[name] for name in sorted(chosen)]


def _floats(isa: InstructionSet) -> list[str]:
    return [*_FLOAT, *["float16"] * isa.has_float16]


def _alike(isa: InstructionSet) -> list[tuple[str, str]]:
    """Each type of float, as that of both an input and a result."""
    return [(name, name) for name in _floats(isa)]


def _others(isa: InstructionSet) -> Iterator[tuple[Any, ...]]:
    yield "pooling.pool", sorted(v for v in pooling.VARIANTS if v[1] in (*_floats(isa), *_BYTES))
    yield "reduction.run", ["Sum", "Max"], _alike(isa)[1:], _BOTH
    for function in ("Mean", "Softmax", "LogSoftmax", "UnitLength", "Standardise"):
        yield "reduction.run", [function], _alike(isa), _BOTH
    yield "reduction.run", ["Sum", "Product", "Max", "Min"], [(t, t) for t in NUMBERS], _BOTH
    yield "reduction.run", ["ArgMax", "ArgMin"], NUMBERS, _INDICES, _BOTH
    yield "reduction.accumulate", ["Sum", "Product"], NUMBERS
    yield "indexing.gather", _SIZES, [*_INDICES, *_BYTES], _BOTH
    yield "indexing.scatter", ["Replace"], [f"uint{8 * size}" for size in _SIZES], _INDICES
    yield "indexing.scatter", ["Add", "Mul", "Maximum", "Minimum"], NUMBERS, _INDICES
    yield "indexing.resample", [*_floats(isa), *_BYTES], _BOTH
    yield "trees.trees", _TREE_FUNCTIONS, range(trees.UNROLLED_WIDTH + 1), [trees.ROWS_AT_ONCE]
    yield "ranking.top_k", NUMBERS, _BOTH
    yield "copying.move", _SIZES, ["element", "turn"], _BOTH
    yield "copying.move", _SIZES, ["row"], [0, 1, 2]
    yield "copying.move", _SIZES, ["weave"], [2, 3, 4]


def _formulas() -> Iterator[tuple[Any, ...]]:
    for (name, formula), dtype in itertools.product(FORMULAS.items(), _TYPES):
        if np.dtype(dtype).kind in formula.kinds and name != "Cast":
            results = ["bool" if formula.is_test else dtype]
            results += _BYTES if elementwise.CONVERTING.get(name) == dtype else []
            arguments = ("bool", dtype, dtype) if name == "Where" else (dtype,) * formula.arity
            yield "elementwise.formula", [name], results, [arguments]
    yield "elementwise.by_rows", elementwise.ROW_PROGRAMS
    casts = itertools.permutations([*_TYPES, "float64"], 2)
    yield "elementwise.formula", ["Cast"], [p for p in casts if set(p) != {"float16", "float64"}]
