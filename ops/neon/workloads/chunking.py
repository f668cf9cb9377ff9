"""How many rows to compute at once.

Rows share the fetching of weights, and crowd each other out of the cache. So the early layers of an
image model, with large tensors and small weights, go a row or so at a time, and the rest many.
"""

import math

from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Convolution, FloatProduct, IntegerConvolution, Op
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.workloads.bottleneck import Bottleneck
from edgepool.ops.neon.workloads.winograd_tiles import has_methods
from edgepool.ops.runtime.cores import cache_bytes

_MOST_ROWS = 4096
_MOST_BYTES = 2**24
_AMPLE_USES, _FEW_USES = 600, 100
"""Multiplications per fetched weight at which fetching costs nothing, and at which it hurts."""

_BOARD_FACTOR = 2.5
"""A board's cores share 2 to 5 bytes a cycle, so each needs this many times the ample uses."""

_WINOGRAD_FACTOR = 4
"""Winograd's weights are several times larger, and each is used several times less often."""


def _weight_bytes(op: Op) -> int:
    primitive = op.primitive
    if isinstance(primitive, Bottleneck):
        return sum(map(_weight_bytes, primitive.parts))
    if not isinstance(primitive, FloatProduct | IntegerConvolution) or not op.inputs[1].is_constant:
        return 0
    if isinstance(primitive, IntegerConvolution) and has_methods(op):
        return 4 * op.inputs[1].size * _WINOGRAD_FACTOR
    is_plain = isinstance(primitive, Convolution) and primitive.groups == 1
    windowed = is_plain and math.prod(op.inputs[1].shape[1:3]) > 1
    return op.inputs[1].storage.nbytes * (_WINOGRAD_FACTOR if windowed else 1)


def batch_rows(plan: Plan, threads: int) -> int:
    working = max(plan.working_bytes, 1)
    uses = _AMPLE_USES * (_BOARD_FACTOR if instruction_set().is_arm else 1)
    sharing = uses * sum(map(_weight_bytes, plan.ops)) / (4 * max(plan.multiplications, 1))
    rows = max(min(int(sharing), _MOST_BYTES // working), cache_bytes(2) // working, 1)
    return min(rows * threads, _MOST_ROWS)


def head_ops(plan: Plan) -> int:
    """The number of leading ops that should run on few rows at a time.

    They end with the last op that outgrows the cache, before the first whose weights are large and
    seldom used within one row.
    """
    count = 0
    for index, op in enumerate(plan.ops):
        weights, tensors = _weight_bytes(op), (op.inputs[0], op.output)
        if weights > cache_bytes(2) and 4 * op.multiplications < _FEW_USES * weights:
            return count
        if sum(x.storage.nbytes for x in tensors if not x.is_constant) > cache_bytes(2) // 2:
            count = index + 1
    return 0
