"""Packs weights in the order that the GEMM microkernel reads: contiguous panels of columns."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler.tensor import Array, DType, memoised, type_name
from edgepool.ops.neon.jit.arguments import Finish, Panels, PanelSlice
from edgepool.ops.neon.jit.calls import RecordList
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.microkernels import MICROKERNELS, Microkernel, fastest
from edgepool.ops.neon.workloads.layout import ceil_div, evened, filled, padding, round_up
from edgepool.ops.runtime.cores import cache_bytes

ROW_MULTIPLE = 24
"""A multiple of the height of every microkernel's tile."""

_SLICES_IN_CACHE = 8
_LONGEST_HALF_SUM = 256
"""A sum of halves starts afresh after this many terms, so that its rounding stays small."""


class Strip(NamedTuple):
    """A panel's columns, of which `width` are real and the rest of `padded` zeros."""

    column: int
    width: int
    padded: int


class Form(NamedTuple):
    """The packed form of a matrix [taps, depth, columns]. `depth` counts input words."""

    taps: int
    depth: int
    columns: int
    method: str = "floats"
    most_vectors: int = 0
    spare: int = 0
    """The room after each panel's weights, in words."""

    @staticmethod
    @memoised
    def of_floats(dtype: DType, taps: int, depth: int, columns: int) -> "Form":
        return Form(taps, depth, columns, fastest(instruction_set(), type_name(dtype)).name)

    @property
    def microkernel(self) -> Microkernel:
        return MICROKERNELS[self.method]

    @property
    def is_integer(self) -> bool:
        return self.microkernel.accumulator == "int32"

    @property
    def word(self) -> int:
        return self.microkernel.word

    @property
    def lanes(self) -> int:
        return self.microkernel.lanes(instruction_set())

    @property
    @memoised
    def strips(self) -> list[Strip]:
        """As few panels as can be, and equally wide, since a narrow tile is slower.

        Bytes fill a vector only in the widest tile, so all their panels but the last have that.
        """
        lanes, widest = self.lanes, len(self.microkernel.tile_rows(instruction_set()))
        vectors = ceil_div(self.columns, lanes)
        count = ceil_div(vectors, self.most_vectors or widest)
        edges = [ceil_div(vectors * index, count) * lanes for index in range(count + 1)]
        if self.is_integer:
            edges = [*range(0, self.columns, widest * lanes), vectors * lanes]
        return [Strip(a, min(b, self.columns) - a, b - a) for a, b in itertools.pairwise(edges)]

    @property
    def padded_columns(self) -> int:
        return round_up(self.columns, self.lanes)

    @property
    def column_bytes(self) -> int:
        return (self.taps * self.depth + self.spare) * self.microkernel.word_bytes

    @property
    @memoised
    def nbytes(self) -> int:
        return self.padded_columns * self.column_bytes

    def panels(self, finish: Finish, element: str = "", result: str = "") -> Panels:
        """`element` and `result` are for bytes. Other microkernels read and store one type each."""
        own = self.microkernel
        return Panels(
            *_panels(self, element or own.elements[0], result or own.accumulator)[:-1], finish
        )

    def pack(self, weights: Array, held_as: str = "") -> Array:
        """Packs [groups, ..., columns], and for integers a last axis of those that lie together.

        With `held_as` the order is the same, but the values have that type.
        """
        weights = weights if self.is_integer else weights[..., np.newaxis]
        groups, *outer, _, lane = weights.shape
        size = np.dtype(dtype := self.microkernel.packed).itemsize
        packed = filled(groups * self.nbytes // size, dtype=held_as or dtype).reshape(groups, -1)
        for column, width, padded in self.strips:
            start = column * self.column_bytes // size
            stop = start + math.prod(outer) * padded * lane
            panel = packed[:, start:stop].reshape(groups, *outer, padded, lane)
            panel[..., :width, :] = weights[..., column : column + width, :]
        return packed

    def cuts(self) -> list[tuple[int, int, int, int]]:
        """Slices of the depth that fit the cache, as (first tap, taps, first word, words).

        An integer GEMM has only one, since it requantises its sums as it stores them.
        """
        most = max(cache_bytes(2) // (_SLICES_IN_CACHE * self.word * self.strips[0].padded), 1)
        most = min(most, _LONGEST_HALF_SUM) if self.method == "halves" else most
        if self.is_integer or self.taps * self.depth <= most:
            return [(0, self.taps, 0, self.depth)]
        if self.depth <= most:
            each = evened(self.taps, most // self.depth)
            return [(t, min(each, self.taps - t), 0, self.depth) for t in range(0, self.taps, each)]
        each = evened(self.depth, most, 16)
        words = range(0, self.depth, each)
        return [(t, 1, w, min(each, self.depth - w)) for t in range(self.taps) for w in words]


@functools.lru_cache(maxsize=1024)
def _panels(form: Form, element: str, result: str) -> Panels:
    """Cached, since every new batch size or text length asks for the same again."""
    strips, cuts, lanes = form.strips, form.cuts(), form.lanes
    source = "integer_microkernel.gemm" if form.is_integer else "microkernel.gemm"
    slices = []
    for column, width, padded in strips:
        code = kernel(source, padded // lanes, form.method, element, result)
        at, bias = column * form.column_bytes, column * (8 if form.is_integer else form.word)
        for tap, taps, word, depth in cuts:
            nbytes = taps * depth * padded * form.microkernel.word_bytes
            slices.append(
                PanelSlice(
                    code, column, width, tap, taps, form.word * word, depth, at, nbytes, bias
                )
            )
            at += nbytes
    zeros, unfinished = Bytes(padding(8 * form.padded_columns)), Finish(0, 0, 0, [], 0)
    return Panels(
        RecordList(slices),
        len(strips),
        len(cuts),
        np.dtype(result.split()[0]).itemsize,
        zeros,
        unfinished,
    )


def padded_vector(values: Array, groups: int = 1) -> Array:
    """A bias, with each group's part filled to whole vectors."""
    form = Form(1, 1, len(values) // groups, "halves" if values.itemsize == 2 else "floats")
    padded = filled(groups * form.padded_columns, dtype=values.dtype).reshape(groups, -1)
    padded[:, : form.columns] = values.reshape(groups, -1)
    return padded
