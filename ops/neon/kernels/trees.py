"""Walks decision trees with several rows at once, and with no branch that depends on a test."""

import functools
import math
import operator
from collections.abc import Callable

from numba import types

from edgepool.ops.neon.jit.arguments import Forest
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, intrinsic, loop
from edgepool.ops.neon.jit.value import Value, as_type, emit, operate
from edgepool.ops.neon.jit.vectors import floats, longs, pointer_to


def trees(function: str, width: int, together: int) -> Callable[..., None]:
    """A `width` of 0 is read from the arguments.

    The scratch has the rows' totals, and then their features as [groups, features, together].
    """
    start = 0.0 if function == "Sum" else -math.inf
    doubles = intrinsic(lambda pointer: pointer_to(pointer, "float64"))

    def child(f: Forest, node: Value, x: Value) -> Value:
        record = pointer_to(longs(f.nodes) + node, "int32")
        passes = x[record[0]] <= floats(record)[1]
        return as_type((record + 2)[as_type(passes, types.int64)], types.int64)

    @intrinsic
    def walk(f: Forest, root: Value, x: Value, totals: Value) -> None:
        nodes = [Cell(as_type(root, types.int64)) for _ in range(together)]
        down, arrived = (emit().append_basic_block() for _ in range(2))
        emit().branch(down)
        emit().position_at_end(down)
        for row, node in enumerate(nodes):
            node.value = child(f, node.value, x + row)
        has_branch = functools.reduce(operator.or_, (node.value for node in nodes)) < 0
        emit().cbranch(has_branch.code, down, arrived)
        emit().position_at_end(arrived)
        for row, node in enumerate(nodes):
            leaf = node.value >> 1
            own = totals + row * f.outputs + f.targets[leaf]
            for place in range(width) if width else loop(0, f.width):
                value = as_type(f.values[leaf * (width or f.width) + place], types.float64)
                if function == "Sum":
                    own[place] += value
                else:
                    own[place] = operate("where", value > own[place], value, own[place])

    def kernel(f: Forest, part: int, scratch: Bytes) -> None:
        first = part * f.rows_per_part
        rows = min(f.rows_per_part, f.rows - first)
        padded = (rows + together - 1) // together * together
        totals, x = doubles(scratch), floats(scratch + 8 * padded * f.outputs)
        for row in range(padded):
            given = f.x + (first + min(row, rows - 1)) * f.features
            own = x + (row - row % together) * f.features + row % together
            for feature in range(f.features):
                own[feature * together] = given[feature]
        for place in range(padded * f.outputs):
            totals[place] = start
        for tree in range(f.trees):
            for row in range(0, padded, together):
                walk(f, f.roots[tree], x + row * f.features, totals + row * f.outputs)
        for place in range(rows * f.outputs):
            f.out[first * f.outputs + place] = totals[place]

    return kernel
