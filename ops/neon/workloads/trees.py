"""Decision trees. A block of rows goes through one tree after another, so a tree stays cached."""

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.mapped import identity
from edgepool.ops.neon.jit.arguments import Forest
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Floats, Ints
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import ceil_div

ROWS_AT_ONCE = 8
"""Each step waits for a load. This many rows hide that wait, and still fit in the registers."""

_BLOCK_BYTES, _RECORD_BYTES = 2**18, 16
UNROLLED_WIDTH = 4


def trees(builder: WorkloadBuilder, primitive: p.Trees) -> list[Call]:
    x, branches, thresholds, roots, values, targets = builder.op.inputs
    (rows, features), outputs = x.shape, builder.op.output.shape[1]
    (leaves, width), count = values.shape, thresholds.size
    nodes = builder.packed(
        branches,
        ("trees", identity(thresholds.array), features, leaves),
        lambda table: _records(table, thresholds.array, features, leaves),
    )
    group_bytes = ROWS_AT_ONCE * (4 * features + 8 * outputs)
    shared = builder.per_part(ceil_div(rows, ROWS_AT_ONCE), 64 * roots.size)
    groups = min(shared, max(_BLOCK_BYTES // group_bytes, 1))
    arguments = Forest(
        Floats.of(builder.input(0)),
        Floats.of(builder.output()),
        Bytes(nodes, count * _RECORD_BYTES),
        Ints(2 * (roots.array - np.int32(count))),
        Floats.of(builder.input(4)),
        Ints(np.ascontiguousarray(targets.array)),
        roots.size,
        features,
        outputs,
        width,
        rows,
        groups * ROWS_AT_ONCE,
    )
    unrolled = width if width <= UNROLLED_WIDTH else 0
    code = kernel("trees.trees", primitive.function, unrolled, ROWS_AT_ONCE)
    return [Call(code, arguments, ceil_div(rows, groups * ROWS_AT_ONCE), groups * group_bytes)]


def _records(branches: Array, thresholds: Array, features: int, leaves: int) -> Array:
    """(feature, threshold, no, yes) for each node. A leaf is its own child.

    A child counts 8-byte words from the first leaf, so it is negative only if it is a branch.
    """
    count = len(branches)
    records = np.zeros((count + leaves, 4), np.int32)
    records[:count, 0] = branches[:, 0] % features * ROWS_AT_ONCE
    records[:count, 1] = thresholds.view(np.int32)
    records[:count, 2:] = 2 * (branches[:, :0:-1] - count)
    records[count:, 2:] = 2 * np.arange(leaves)[:, np.newaxis]
    return records
