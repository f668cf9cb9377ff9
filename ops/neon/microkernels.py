"""Describes each GEMM microkernel, and chooses among them by the CPU's features."""

import functools
import math
from collections.abc import Container, Mapping

import numpy as np

from edgepool.ops.immutable import immutable
from edgepool.ops.neon.machine import InstructionSet

_TILES = {"neon": (8, 8, 6), "avx2": (8, 6, 4), "avx512": (8, 8, 8, 6)}
_BYTES = ("int8", "uint8")


@immutable(kw_only=True)
class Microkernel:
    name: str
    needs: tuple[str, ...] = ()
    """The extensions that the CPU must have."""
    only_a55: bool = False
    """Whether it is for the Cortex-A55, and slower than the next on any other core."""
    tiles: Mapping[str, tuple[int, ...]]
    """For each family that runs it, the rows of the register tile 1, 2, ... vectors wide."""
    elements: tuple[str, ...] = _BYTES
    """The types that the left factor may have."""
    reads_as: str = ""
    """The one type of byte that the instruction takes. It gets the other offset by 128."""
    accumulator: str = "int32"
    packed: str = "int8"
    """The type of the packed weights."""
    weights: tuple[float, float] = (-math.inf, math.inf)
    """The range of weights for which it is exact."""
    largest_sum: int = 0
    """Unless 0, the most that weights of one sign may add up to, among four that share a sum in
    int16. Larger ones are spread over extra steps."""
    interleave: tuple[tuple[int, ...], ...]
    """The packing of one step of the depth: for each packed row, the depths that a column has
    side by side in it."""
    reads_ahead: int = 0
    """How many packed rows it may load past the end of a panel."""

    def tile_rows(self, isa: InstructionSet) -> tuple[int, ...]:
        return self.tiles[isa.family]

    def lanes(self, isa: InstructionSet) -> int:
        """The columns in a vector of sums."""
        return 4 * isa.lanes // np.dtype(self.accumulator).itemsize

    @functools.cached_property
    def word(self) -> int:
        """The size of the unit that a depth counts: one float, or four bytes of integers."""
        return 2 if self.accumulator == "float16" else 4

    @functools.cached_property
    def word_bytes(self) -> int:
        """The bytes of a column's packed weights that a word of the left factor meets."""
        return self.word // np.dtype(self.elements[0]).itemsize * np.dtype(self.packed).itemsize

    @functools.cached_property
    def step_words(self) -> int:
        return sum(map(len, self.interleave)) * np.dtype(self.elements[0]).itemsize // self.word


_FASTEST_FIRST = (
    Microkernel(
        name="floats",
        tiles=_TILES,
        elements=("float32",),
        accumulator="float32",
        packed="float32",
        interleave=((0,),),
    ),
    Microkernel(
        name="halves",
        needs=("fp16",),
        tiles=_TILES,
        elements=("float16",),
        accumulator="float16",
        packed="float16",
        interleave=((0,),),
    ),
    Microkernel(
        name="smmla",
        needs=("i8mm",),
        tiles={"neon": (8, 8, 4, 4)},
        weights=(-128, 127),
        interleave=((0, 1, 2, 3, 4, 5, 6, 7),),
    ),
    Microkernel(
        name="sdot_a55",
        needs=("dotprod",),
        only_a55=True,
        tiles={"neon": (8, 8, 4, 4)},
        reads_as="int8",
        weights=(-128, 127),
        interleave=((0, 1, 2, 3),),
        reads_ahead=2,
    ),
    Microkernel(
        name="sdot",
        needs=("dotprod",),
        tiles={"neon": (8, 8, 6, 4)},
        reads_as="int8",
        weights=(-128, 127),
        interleave=((0, 1, 2, 3),),
    ),
    Microkernel(
        name="smull",
        tiles={"neon": (6, 4, 4, 3)},
        reads_as="int8",
        weights=(-127, 127),
        interleave=((0, 1), (2, 3)),
    ),
    Microkernel(
        name="smlal",
        tiles={"neon": (8, 8, 6, 4)},
        packed="int16",
        interleave=((0,), (1,), (2,), (3,)),
    ),
    Microkernel(
        name="vpdpbusd",
        needs=("avx512vnni",),
        tiles={"avx512": _TILES["avx512"]},
        reads_as="uint8",
        weights=(-128, 127),
        interleave=((0, 1, 2, 3),),
    ),
    Microkernel(
        name="vpmaddubsw",
        tiles={"avx2": (8, 4), "avx512": (8, 8, 6, 4)},
        reads_as="uint8",
        largest_sum=127,
        interleave=((0, 1, 2, 3),),
    ),
    Microkernel(
        name="vpmaddubsw_7_bits",
        tiles={"avx2": (8, 4), "avx512": (8, 8, 6, 4)},
        reads_as="uint8",
        weights=(-64, 64),
        interleave=((0, 1, 2, 3),),
    ),
    Microkernel(
        name="vpmaddwd",
        tiles={"avx2": (8, 4), "avx512": (8, 8, 6, 4)},
        packed="int16",
        interleave=((0, 2), (1, 3)),
    ),
    Microkernel(
        name="shorts",
        tiles={"avx2": (8, 6), "avx512": (8, 8, 6, 4)},
        elements=("int16",),
        packed="int16",
        interleave=((0, 1),),
    ),
)
MICROKERNELS = {one.name: one for one in _FASTEST_FIRST}

TABLE_PADDING = max(max(rows) for one in _FASTEST_FIRST for rows in one.tiles.values())
"""The entries that kernels write past an indirection buffer, so that it ends on a whole tile."""

ROUNDER_BITS = 0x4B400000
"""1.5 * 2**23 as a float32. Adding an integer below 2**22 to its bits adds it to the float."""

DEPTHWISE_ROWS = {"sdot": 4, "smull": 1, "smlal": 1, "vpmaddwd": 2}
"""The methods that depthwise convolution on bytes has too, and the lines that each sums at once."""


def depthwise_channels(isa: InstructionSet) -> list[int]:
    """The channels of bytes that depthwise convolution takes at once, in the order of its sums.

    x86 interleaves within each 128 bits, so the first four of every eight come first.
    """
    if isa.is_arm:
        return [*range(16)]
    return sorted(range(2 * isa.lanes), key=lambda channel: channel & 4)


def _runnable(isa: InstructionSet) -> list[Microkernel]:
    return [
        one
        for one in _FASTEST_FIRST
        if isa.family in one.tiles and set(one.needs) <= set(isa.extensions)
    ]


def fastest(
    isa: InstructionSet,
    element: str,
    low: float = 0,
    high: float = 0,
    among: Container[str] = MICROKERNELS,
    on_a55: bool = False,
) -> Microkernel:
    """The microkernel for this type of left factor, by weights from `low` to `high`."""
    return next(
        one
        for one in _runnable(isa)
        if one.name in among
        and (on_a55 or not one.only_a55)
        and element in one.elements
        and one.weights[0] <= low <= high <= one.weights[1]
    )
